"""Step many tables at once, in the processor's vector lanes, to the same bits as one at a time.

Nearly every step that moves a T is a plain push: one contact at a time, far from the walls. That needs no
branch, so LLVM vectorises it. A table that turns out to need more is stepped again by itself.
"""

from typing import Any

import numpy as np

from sensegym.core.compiled import USES_NUMBA_INTERNALS, kernel
from sensegym.pusht.contacts import SUBSTEP_SECONDS, clear_of_walls, push, pusher_touches, stale_impulse
from sensegym.pusht.geometry import BAR, POSE, STEM, copy_pose, inlined, rotate
from sensegym.pusht.physics import (
    PUSHER,
    SMALL_TURN,
    SUBSTEPS,
    advance_block,
    drift,
    local_pusher,
    run_substeps,
    sleeps,
    small_turn,
)

if USES_NUMBA_INTERNALS:
    from sensegym.core.numba_internals import allocate_record, get_lane

LANES = 128
VECTOR = 8  # The float64 values in the widest register.


def _spread(dtype: np.dtype) -> np.dtype:
    """The same record of 8-byte fields, with room after each for its copies in the other lanes."""
    if dtype.fields is None:
        return dtype
    formats = [_spread(field[0]) for field in dtype.fields.values()]
    offsets = [field[1] * LANES for field in dtype.fields.values()]
    layout = {
        "names": dtype.names,
        "formats": formats,
        "offsets": offsets,
        "itemsize": dtype.itemsize * LANES,
    }
    return np.dtype(layout)  # type: ignore[call-overload]


_MEMORY = [("touched", "i8"), ("impulse", "f8")]
LANE = _spread(
    np.dtype(
        [
            ("pose", POSE),
            ("pusher", PUSHER),
            *((name, "f8") for name in ("cog_x", "cog_y", "vx", "vy", "spin")),
            *((name, "i8") for name in ("clock", "pushed", "row", "plain")),
            ("bar", _MEMORY),
            ("stem", _MEMORY),
        ]
    )
)


@inlined
def _copy_motion(to: Any, block: Any) -> None:
    copy_pose(to.pose, block.pose)
    to.vx, to.vy, to.spin, to.clock, to.pushed = block.vx, block.vy, block.spin, block.clock, block.pushed


@inlined
def _copy_memory(to: Any, contact: Any) -> None:
    to.touched, to.impulse = contact.touched, contact.impulse


@inlined
def _load(lane: Any, block: Any, pusher: Any) -> None:
    _copy_motion(lane, block)
    _copy_memory(lane.bar, block.contacts[0])
    _copy_memory(lane.stem, block.contacts[1])
    lane.cog_x, lane.cog_y, lane.plain = block.cog_x, block.cog_y, 1
    own = lane.pusher
    own.x, own.y, own.vx, own.vy = pusher.x, pusher.y, pusher.vx, pusher.vy
    own.target_x, own.target_y = pusher.target_x, pusher.target_y


@inlined
def _remember(contact: Any, touching: bool, clock: int, impulse: float) -> None:
    """By products, since LLVM makes a branch here into a choice of addresses, which it cannot vectorise."""
    contact.touched += touching * (clock - contact.touched)
    contact.impulse = touching * impulse + (not touching) * contact.impulse


@inlined
def _plain_substep(lane: Any, substep: int) -> None:
    """The physics' substep for at most one contact. `plain` turns 0 where that is not enough."""
    turn = SUBSTEP_SECONDS * lane.spin
    cos, sin = small_turn(lane.pose.cos, lane.pose.sin, turn)
    drift(lane, cos, sin)
    x, y, vx, vy = local_pusher(lane.pose, lane.pusher, substep)
    on_bar, on_stem = pusher_touches(BAR, x, y), pusher_touches(STEM, x, y)
    lane.plain &= (abs(turn) <= SMALL_TURN) & clear_of_walls(lane.pose) & (not (on_bar & on_stem))
    stale = on_bar * stale_impulse(lane.bar, lane.clock) + on_stem * stale_impulse(lane.stem, lane.clock)
    (vx, vy, spin), impulse = push(lane, STEM if on_stem else BAR, stale, x, y, vx, vy)
    _remember(lane.bar, on_bar, lane.clock, impulse)
    _remember(lane.stem, on_stem, lane.clock, impulse)
    vx, vy = rotate(cos, sin, vx, vy)
    lane.vx, lane.vy, lane.spin = (vx, vy, spin) if on_bar | on_stem else (0.0, 0.0, 0.0)
    lane.pushed |= on_bar | on_stem


@kernel
def _advance_in_lanes(scenes: np.ndarray, rows: np.ndarray, hidden: bool) -> None:
    """Step the true or the modelled T of up to `LANES` scenes."""
    lanes, awake = allocate_record(LANE), 0
    for row in rows:
        scene = scenes[row]
        if not scene.over:
            get_lane(lanes, awake).row = row
            awake += not sleeps(scene.truth if hidden else scene.model, scene.pusher)
    width = -(-awake // VECTOR) * VECTOR if awake > 1 else 0  # Spare lanes repeat the last scene.
    for index in range(width):
        scene = scenes[get_lane(lanes, min(index, awake - 1)).row]
        _load(get_lane(lanes, index), scene.truth if hidden else scene.model, scene.pusher)
    for substep in range(SUBSTEPS if width else 0):
        for index in range(width):
            _plain_substep(get_lane(lanes, index), substep)
    for index in range(awake):
        lane = get_lane(lanes, index)
        scene = scenes[lane.row]
        block = scene.truth if hidden else scene.model
        if width and lane.plain:
            _copy_motion(block, lane)
            _copy_memory(block.contacts[0], lane.bar)
            _copy_memory(block.contacts[1], lane.stem)
        else:
            run_substeps(block, scene.pusher, 0, SUBSTEPS)


@kernel
def _advance_sequentially(scenes: np.ndarray, rows: np.ndarray, hidden: bool) -> None:
    for row in rows:
        scene = scenes[row]
        if not scene.over:
            advance_block(scene.truth if hidden else scene.model, scene.pusher)


advance_blocks = _advance_in_lanes if USES_NUMBA_INTERNALS else _advance_sequentially
