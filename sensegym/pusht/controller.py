"""The built-in controller: it pushes the T, as it believes it lies, towards a goal pose.

Of 18 spots on the outline it takes the one whose frictionless push best reduces the pose error, keeps that
spot while it still helps, and circles the T to reach it.
"""

import math
from typing import Any

import numpy as np

from sensegym.pusht.contacts import MOMENT
from sensegym.pusht.geometry import (
    ARENA,
    CENTRE,
    PUSHER_RADIUS,
    clamp,
    inlined,
    rotate,
    to_local,
    to_world,
    wrap,
)

LONGEST_PUSH = 25.0  # How far past the T's surface the pusher aims.
LONGEST_MOVE = 70.0
ORBIT = 100.0  # The radius about the T's centre at which the pusher clears every corner.
LANE = 10.0  # How far the pusher may be off a spot's normal and still push there.
STILL_HELPS = 0.2  # The least cosine between a push and the pose error.
GYRATION = math.sqrt(MOMENT)  # Pixels per radian.
NO_SPOT = -1

# Spots as (x, y, inward normal), about the T's centre: eight, their mirror images, and two between.
_SIDE = [
    (50, -45, 0, 1),
    (25, -45, 0, 1),
    (60, -30, -1, 0),
    (50, -15, 0, -1),
    (35, -15, 0, -1),
    (15, 10, -1, 0),
    (15, 40, -1, 0),
    (15, 65, -1, 0),
]
SPOTS = np.array(
    [*_SIDE, *((-x, y, -nx, ny) for x, y, nx, ny in _SIDE), (0, -45, 0, 1), (0, 75, 0, -1)], "f8"
)
_TWISTS = np.column_stack([SPOTS[:, 2:], (SPOTS[:, 0] * SPOTS[:, 3] - SPOTS[:, 1] * SPOTS[:, 2]) / GYRATION])
LEVERAGE = np.linalg.norm(_TWISTS, axis=1)  # How far a spot moves, per pixel of pose that it corrects.
TWISTS = _TWISTS / LEVERAGE[:, None]


@inlined
def _gain(spot: int, error: tuple[float, float, float]) -> float:
    return TWISTS[spot, 0] * error[0] + TWISTS[spot, 1] * error[1] + TWISTS[spot, 2] * error[2]


@inlined
def _choose_spot(spot: int, error: tuple[float, float, float]) -> int:
    if spot != NO_SPOT:
        gain = _gain(spot, error)
        if gain > 0 and gain * gain > STILL_HELPS**2 * (error[0] ** 2 + error[1] ** 2 + error[2] ** 2):
            return spot
    best = -math.inf
    for other in range(len(SPOTS)):
        gain = _gain(other, error)
        if gain > best:
            spot, best = other, gain
    return spot


@inlined
def _approach(spot: int, depth: float, x: float, y: float) -> tuple[float, float]:
    """Where a pusher at (x, y) about the centre aims, to push `depth` into the T at a spot."""
    spot_x, spot_y, normal_x, normal_y = SPOTS[spot, 0], SPOTS[spot, 1], SPOTS[spot, 2], SPOTS[spot, 3]
    ahead = (spot_x - x) * normal_x + (spot_y - y) * normal_y
    aside = (spot_x - x) * normal_y - (spot_y - y) * normal_x
    if ahead > 0 and abs(aside) < LANE + 0.3 * (ahead - PUSHER_RADIUS):
        return spot_x + (depth - PUSHER_RADIUS) * normal_x, spot_y + (depth - PUSHER_RADIUS) * normal_y
    # Head for the mouth of the spot's lane: straight there if it is near, and else round the orbit.
    arm = spot_x * normal_y - spot_y * normal_x
    back = math.sqrt(ORBIT**2 - arm * arm)
    mouth_x, mouth_y = arm * normal_y - back * normal_x, -arm * normal_x - back * normal_y
    radius = math.sqrt(x * x + y * y) + 1e-9
    if x * mouth_x + y * mouth_y > 0.85 * radius * ORBIT:
        return mouth_x, mouth_y
    turn = math.copysign(clamp((radius - 0.7 * ORBIT) * 0.03, 0.0, 0.7), x * mouth_y - y * mouth_x)
    return rotate(1.1 * ORBIT / radius, turn * ORBIT / radius, x, y)


@inlined
def steer(pusher: Any, belief: Any, goal: Any, spot: int) -> int:
    """Set the pusher's target, and return the spot to remember for the next call."""
    goal_x, goal_y = to_local(belief, *to_world(goal, *CENTRE))
    error = goal_x - CENTRE[0], goal_y - CENTRE[1], GYRATION * wrap(goal.angle - belief.angle)
    spot = _choose_spot(spot, error)
    x, y = to_local(belief, pusher.x, pusher.y)
    depth = clamp(_gain(spot, error) * LEVERAGE[spot], 0.0, LONGEST_PUSH)
    aim_x, aim_y = _approach(spot, depth, x - CENTRE[0], y - CENTRE[1])
    dx, dy = rotate(belief.cos, belief.sin, aim_x + CENTRE[0] - x, aim_y + CENTRE[1] - y)
    length = dx * dx + dy * dy
    scale = LONGEST_MOVE / math.sqrt(length) if length > LONGEST_MOVE**2 else 1.0
    pusher.target_x = clamp(pusher.x + scale * dx, 0.0, ARENA)
    pusher.target_y = clamp(pusher.y + scale * dy, 0.0, ARENA)
    return spot
