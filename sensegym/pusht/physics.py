"""One step of gym-pusht's physics, for use inside kernels: the pusher's path, and the T's answer to it."""

import math
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.pusht.contacts import (
    CONTACT,
    CONTACT_SLOTS,
    MEMORY,
    SUBSTEP_SECONDS,
    pusher_touches,
    solve_contacts,
    solve_push,
    touches_wall,
)
from sensegym.pusht.geometry import BAR, POSE, PUSHER_RADIUS, STEM, inlined, rotate, set_pose, to_local

SUBSTEPS = 10
STIFFNESS, DAMPING = 100.0, 20.0
SMALL_TURN = 0.05  # Radians in a substep.

# Nothing deflects the pusher, so its path follows from its targets alone.
PUSHER = np.dtype([(name, "f8") for name in ("x", "y", "vx", "vy", "target_x", "target_y")], align=True)
BLOCK = np.dtype(
    [
        ("pose", POSE),
        ("cog_x", "f8"),  # The centre of gravity, in the T's frame.
        ("cog_y", "f8"),
        ("vx", "f8"),  # The twist that the last contacts left. It lasts one substep.
        ("vy", "f8"),
        ("spin", "f8"),
        ("clock", "i8"),  # Substeps.
        ("pushed", "?"),  # Whether the pusher touched it during the last step.
        ("contacts", CONTACT, (CONTACT_SLOTS,)),
    ],
    align=True,
)


def _path_weights() -> np.ndarray:
    """Per substep, the pusher's (shift, velocity) as weights on its first (way to the target, velocity)."""
    shift, velocity = np.zeros(2), np.array([0.0, 1.0])
    weights = []
    for _ in range(SUBSTEPS):
        velocity = velocity + SUBSTEP_SECONDS * (STIFFNESS * ([1, 0] - shift) - DAMPING * velocity)
        shift = shift + SUBSTEP_SECONDS * velocity
        weights.append([*shift, *velocity])
    return np.array(weights)


PATH = _path_weights()
_NOW = SUBSTEPS  # One more row, for the pusher as it is.
_PATH = np.vstack([PATH, (0, 0, 0, 1)])
_MOST_PULL, _MOST_GLIDE = PATH[:, :2].max(axis=0)


@inlined
def pusher_at(pusher: Any, substep: int) -> tuple[float, float, float, float]:
    """The pusher's position and velocity after a substep of the coming step."""
    way_x, way_y = pusher.target_x - pusher.x, pusher.target_y - pusher.y
    return (
        pusher.x + (_PATH[substep, 0] * way_x + _PATH[substep, 1] * pusher.vx),
        pusher.y + (_PATH[substep, 0] * way_y + _PATH[substep, 1] * pusher.vy),
        _PATH[substep, 2] * way_x + _PATH[substep, 3] * pusher.vx,
        _PATH[substep, 2] * way_y + _PATH[substep, 3] * pusher.vy,
    )


@inlined
def advance_pusher(pusher: Any) -> None:
    pusher.x, pusher.y, pusher.vx, pusher.vy = pusher_at(pusher, SUBSTEPS - 1)


@inlined
def _within_reach(pose: Any, pusher: Any) -> bool:
    """Whether a box around the pusher's coming path meets the T."""
    x, y = to_local(pose, pusher.x, pusher.y)
    way_x, way_y = rotate(pose.cos, -pose.sin, pusher.target_x - pusher.x, pusher.target_y - pusher.y)
    vx, vy = rotate(pose.cos, -pose.sin, pusher.vx, pusher.vy)
    pull, glide = _MOST_PULL / 2, _MOST_GLIDE / 2
    x, y = x + pull * way_x + glide * vx, y + pull * way_y + glide * vy
    reach_x = PUSHER_RADIUS + pull * abs(way_x) + glide * abs(vx)
    reach_y = PUSHER_RADIUS + pull * abs(way_y) + glide * abs(vy)
    near = False
    for left, top, right, bottom in (BAR, STEM):
        near |= (
            (left - reach_x <= x) & (x <= right + reach_x) & (top - reach_y <= y) & (y <= bottom + reach_y)
        )
    return near


@inlined
def small_turn(cos: float, sin: float, angle: float) -> tuple[float, float]:
    """Add an angle of at most `SMALL_TURN`, by a series that is exact to rounding there."""
    square = angle * angle
    fourth = square * square
    even = (1 - square * (1 / 2)) + fourth * ((1 / 24 - square * (1 / 720)) + fourth * (1 / 40320))
    odd = (1 - square * (1 / 6)) + fourth * (1 / 120 - square * (1 / 5040))
    return rotate(even, angle * odd, cos, sin)


@inlined
def drift(block: Any, cos: float, sin: float) -> None:
    """Move the T for a substep by the twist that it has, which turns it to this cosine and sine."""
    pose = block.pose
    swing_x, swing_y = rotate(cos - pose.cos, sin - pose.sin, block.cog_x, block.cog_y)
    pose.x += SUBSTEP_SECONDS * block.vx - swing_x
    pose.y += SUBSTEP_SECONDS * block.vy - swing_y
    pose.angle += SUBSTEP_SECONDS * block.spin
    pose.cos, pose.sin = cos, sin
    block.clock += 1


@inlined
def local_pusher(pose: Any, pusher: Any, substep: int) -> tuple[float, float, float, float]:
    """`pusher_at`, in the T's frame."""
    x, y, vx, vy = pusher_at(pusher, substep)
    x, y = to_local(pose, x, y)
    vx, vy = rotate(pose.cos, -pose.sin, vx, vy)
    return x, y, vx, vy


@inlined
def _substep(block: Any, pusher: Any, substep: int) -> None:
    """Move the T by the twist that it has, and find the next one from the contacts there."""
    pose, turn = block.pose, SUBSTEP_SECONDS * block.spin
    if abs(turn) > SMALL_TURN:
        cos, sin = rotate(math.cos(turn), math.sin(turn), pose.cos, pose.sin)
    else:
        cos, sin = small_turn(pose.cos, pose.sin, turn)
    drift(block, cos, sin)
    x, y, vx, vy = local_pusher(pose, pusher, substep)
    on_bar, on_stem = pusher_touches(BAR, x, y), pusher_touches(STEM, x, y)
    block.pushed |= on_bar | on_stem
    if touches_wall(pose) | (on_bar & on_stem):
        vx, vy, spin = solve_contacts(block, x, y, vx, vy)
    elif on_bar:
        vx, vy, spin = solve_push(block, 0, x, y, vx, vy)
    elif on_stem:
        vx, vy, spin = solve_push(block, 1, x, y, vx, vy)
    else:
        block.vx = block.vy = block.spin = 0.0
        return
    block.vx, block.vy = rotate(cos, sin, vx, vy)
    block.spin = spin


@inlined
def sleeps(block: Any, pusher: Any) -> bool:
    """Begin a step. If nothing can move the T, end the step too and return True."""
    block.pushed = False
    moving = (block.vx != 0) | (block.vy != 0) | (block.spin != 0)
    asleep = not (moving | _within_reach(block.pose, pusher) | touches_wall(block.pose))
    block.clock += SUBSTEPS * asleep
    return asleep


@kernel
def run_substeps(block: Any, pusher: Any, first: int, stop: int) -> None:
    for substep in range(first, stop):
        _substep(block, pusher, substep)


@inlined
def advance_block(block: Any, pusher: Any) -> None:
    """Move the T through the coming step. Call it before `advance_pusher`."""
    if not sleeps(block, pusher):
        run_substeps(block, pusher, 0, SUBSTEPS)


@inlined
def place_pusher(pusher: Any, x: float, y: float) -> None:
    pusher.x, pusher.y, pusher.vx, pusher.vy, pusher.target_x, pusher.target_y = x, y, 0.0, 0.0, x, y


@inlined
def place_block(block: Any, pusher: Any, x: float, y: float, angle: float) -> None:
    """Put the T down. A pusher or wall that it touches leaves a push pending, as in gym-pusht."""
    set_pose(block.pose, x, y, angle)
    block.vx = block.vy = block.spin = 0.0
    block.pushed = False
    block.clock += MEMORY  # Forget every contact.
    run_substeps(block, pusher, _NOW, _NOW + 1)
