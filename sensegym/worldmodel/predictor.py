"""The contact-gated predictor: geometry says whether the pusher meets the T, and networks say what follows.

With the gate closed the T stays where it is. With it open, the push network moves the T. If that leaves it on
a wall, the wall network corrects the move. Both work in the T's frame, mirrored to put the touch at x >= 0.
"""

import math
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.network import Layers, forward_row
from sensegym.pusht.contacts import WALL_HIGH, WALL_LOW, WALL_MIDDLE, WALL_RADIUS, pusher_touch
from sensegym.pusht.geometry import (
    BAR,
    CENTRE,
    OUTLINE,
    PUSHER_RADIUS,
    STEM,
    clamp,
    copy_pose,
    inlined,
    rotate,
    set_pose,
    to_local,
    to_world,
)
from sensegym.pusht.physics import SUBSTEPS, pusher_at

FREE, PUSH, WALL = 0, 1, 2
PUSH_SIZES, WALL_SIZES = (16, 64, 64, 64, 3), (32, 128, 128, 128, 3)
OUTPUT = len(PUSH_SIZES) - 1  # The row of the scratch array that holds a network's answer.
SCRATCH = (len(WALL_SIZES), max(WALL_SIZES))  # Its shape.
LEVER = 50.0  # Pixels. It turns angles into lengths, and scales the inputs.
CLEAR_OF_WALLS = 170.0  # While the T's centre is this near the middle, no corner can reach a wall.

Experts = tuple[Layers, Layers]  # The push and the wall network.

# What the gate found. A network's answer is a move of the T's centre and a turn, in units of `scale`.
GATE = np.dtype([("mode", "f8"), ("clearance", "f8"), ("scale", "f8"), ("mirror", "f8")])


@inlined
def _squared_gap(x: float, y: float) -> float:
    """From a point to the T, in its frame."""
    least = math.inf
    for left, top, right, bottom in (BAR, STEM):
        dx, dy = clamp(x, left, right) - x, clamp(y, top, bottom) - y
        least = min(least, dx * dx + dy * dy)
    return least


@inlined
def _describe_touch(pose: Any, pusher: Any, substep: int, gate: Any, inputs: np.ndarray) -> None:
    """Where the pusher first meets the T, and how it goes on from there."""
    at_x, at_y, vx, vy = pusher_at(pusher, substep)
    end_x, end_y, _, _ = pusher_at(pusher, SUBSTEPS - 1)
    x, y = to_local(pose, at_x, at_y)
    way_x, way_y = rotate(pose.cos, -pose.sin, end_x - at_x, end_y - at_y)
    vx, vy = rotate(pose.cos, -pose.sin, 0.1 * vx, 0.1 * vy)
    gate.mirror = mirror = math.copysign(1.0, x)
    x, way_x, vx = mirror * x, mirror * way_x, mirror * vx
    on_bar, on_stem = pusher_touch(BAR, x, y), pusher_touch(STEM, x, y)
    normal_x, normal_y, depth = on_bar if on_bar[2] > on_stem[2] else on_stem
    y -= CENTRE[1]
    gate.scale = 0.5 + depth + math.sqrt(way_x * way_x + way_y * way_y + 0.04 * (vx * vx + vy * vy))
    unit = 1 / gate.scale
    inputs[0], inputs[1], inputs[2], inputs[3] = 2 * x / LEVER - 1.5, 2 * y / LEVER, normal_x, normal_y
    inputs[4], inputs[5] = (x * normal_y - y * normal_x) / LEVER, 3 * depth * unit
    inputs[6], inputs[7], inputs[8], inputs[9] = way_x * unit, way_y * unit, vx * unit, vy * unit
    inputs[10] = (way_x * normal_x + way_y * normal_y) * unit
    inputs[11] = (way_x * normal_y - way_y * normal_x) * unit
    inputs[12] = (vx * normal_x + vy * normal_y) * unit
    inputs[13], inputs[14] = 2 * substep / SUBSTEPS, math.sqrt(gate.scale) / 2 - 2
    inputs[15] = clamp(min(on_bar[2], on_stem[2]) * unit, -2.0, 1.0)


@inlined
def _move(pose: Any, gate: Any, x: float, y: float, turn: float, to: Any) -> None:
    centre_x, centre_y = to_world(pose, CENTRE[0] + gate.mirror * gate.scale * x, CENTRE[1] + gate.scale * y)
    set_pose(to, 0.0, 0.0, pose.angle + gate.mirror * gate.scale * turn / LEVER)
    x, y = to_world(to, *CENTRE)
    to.x, to.y = centre_x - x, centre_y - y


@inlined
def _off_middle(pose: Any) -> float:
    x, y = to_world(pose, *CENTRE)
    return max(abs(x - WALL_MIDDLE), abs(y - WALL_MIDDLE))


@kernel
def _wall_gap(pose: Any, axis: int, wall: float, side: float) -> tuple[float, float, float, float]:
    """The T's gap to a wall, the wall's normal in the T's frame, and its arm at the nearest corner."""
    normal_x, normal_y = (side * pose.sin, side * pose.cos) if axis else (side * pose.cos, -side * pose.sin)
    gap, arm = math.inf, 0.0
    for corner in range(len(OUTLINE)):
        x, y = OUTLINE[corner, 0], OUTLINE[corner, 1]
        if x * normal_x + y * normal_y < gap:
            gap, arm = x * normal_x + y * normal_y, x * normal_y - (y - CENTRE[1]) * normal_x
    return gap + side * ((pose.y if axis else pose.x) - wall) - WALL_RADIUS, normal_x, normal_y, arm


@kernel
def _describe_walls(pose: Any, moved: Any, gate: Any, inputs: np.ndarray) -> bool:
    """Add the nearer wall on each axis, the deeper one first, and say whether the move meets either."""
    centre, unit, start = to_world(pose, *CENTRE), 1 / gate.scale, PUSH_SIZES[0]
    meets = False
    for axis in range(2):
        wall = WALL_LOW if centre[axis] < WALL_MIDDLE else WALL_HIGH
        side = math.copysign(1.0, centre[axis] - wall)
        gap, normal_x, normal_y, arm = _wall_gap(pose, axis, wall, side)
        gap_after, _, _, arm_after = _wall_gap(moved, axis, wall, side)
        meets |= min(gap, gap_after) < 0
        at = start + 6 * axis
        inputs[at], inputs[at + 1] = clamp(3 * gap_after * unit, -6.0, 1.0), clamp(3 * gap * unit, -3.0, 3.0)
        inputs[at + 2], inputs[at + 3] = gate.mirror * normal_x, normal_y
        inputs[at + 4], inputs[at + 5] = gate.mirror * arm / LEVER, gate.mirror * arm_after / LEVER
    if inputs[start + 6] < inputs[start]:
        for at in range(start, start + 6):
            inputs[at], inputs[at + 6] = inputs[at + 6], inputs[at]
    inputs[start + 12] = (_off_middle(pose) - 200) / 20
    return meets


@kernel
def predict_pose(pose: Any, pusher: Any, experts: Experts, scratch: np.ndarray, gate: Any, to: Any) -> None:
    """Write into `to` where the coming step takes the T. Row 0 of `scratch` keeps the networks' inputs."""
    substep, nearest = 0, math.inf
    while substep < SUBSTEPS:
        x, y, _, _ = pusher_at(pusher, substep)
        nearest = min(nearest, _squared_gap(*to_local(pose, x, y)))
        if nearest <= PUSHER_RADIUS**2:
            break
        substep += 1
    if substep == SUBSTEPS:
        gate.mode, gate.clearance = FREE, math.sqrt(nearest) - PUSHER_RADIUS
        copy_pose(to, pose)
        return
    gate.mode, gate.clearance = PUSH, 0.0
    inputs, answer = scratch[0], scratch[OUTPUT]
    _describe_touch(pose, pusher, substep, gate, inputs)
    forward_row(experts[0], scratch)
    x, y, turn = answer[0], answer[1], answer[2]
    _move(pose, gate, x, y, turn, to)
    if max(_off_middle(pose), _off_middle(to)) > CLEAR_OF_WALLS and _describe_walls(pose, to, gate, inputs):
        gate.mode = WALL
        inputs[29], inputs[30], inputs[31] = x, y, turn
        forward_row(experts[1], scratch)
        _move(pose, gate, x + answer[0], y + answer[1], turn + answer[2], to)
