"""The T's shape and poses, in gym-pusht's convention: pixels, with the origin at the top of the bar."""

import math
from typing import Any

import numpy as np

from sensegym.core.compiled import inlined

ARENA = 512.0
PUSHER_RADIUS = 15.0
# Rectangles in the T's frame, as (left, top, right, bottom).
Rectangle = tuple[float, float, float, float]
BAR = (-60.0, 0.0, 60.0, 30.0)
STEM = (-15.0, 30.0, 15.0, 120.0)
OUTLINE = np.array([(-60, 0), (60, 0), (60, 30), (15, 30), (15, 120), (-15, 120), (-15, 30), (-60, 30)], "f8")
AREA = 6300.0
CENTRE = (0.0, 45.0)
"""gym-pusht's centre of gravity of the T, in pixels in the T's own frame."""
GOAL = (256.0, 256.0, math.pi / 4)  # gym-pusht's own goal.
SUCCESS_COVERAGE = 0.95

# The angle is not wrapped, and its cosine and sine are kept beside it.
POSE = np.dtype([(name, "f8") for name in ("x", "y", "angle", "cos", "sin")], align=True)


def pack_poses(values: Any) -> np.ndarray:
    """`POSE` records from (..., 3) rows of x, y and angle."""
    x, y, angle = np.moveaxis(np.asarray(values, np.float64), -1, 0)
    return np.stack([x, y, angle, np.cos(angle), np.sin(angle)], axis=-1).view(POSE)[..., 0]


def unpack_poses(poses: np.ndarray) -> np.ndarray:
    """(..., 3) rows of x, y and an angle in [0, 2 pi), as gym-pusht reports them."""
    return np.stack([poses["x"], poses["y"], poses["angle"] % math.tau], axis=-1)


def corners(values: Any) -> np.ndarray:
    """The (..., 8, 2) outlines of the T at (..., 3) poses."""
    x, y, angle = np.moveaxis(np.asarray(values, np.float64), -1, 0)[..., None]
    return np.stack(rotate(np.cos(angle), np.sin(angle), *OUTLINE.T), axis=-1) + np.stack([x, y], axis=-1)


@inlined
def clamp(value: float, low: float, high: float) -> float:
    value = value if value > low else low
    return value if value < high else high


@inlined
def wrap(angle: float) -> float:
    """The same direction, in [-pi, pi)."""
    return angle - math.tau * np.floor(angle * (1 / math.tau) + 0.5)


@inlined
def rotate(cos: Any, sin: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Rotate a point about the origin, in Python or in numba code.

    Args:
        cos: The cosine of the angle.
        sin: Its sine.
        x: The point's x, as a number or an array.
        y: Its y.

    Returns:
        The new x and y.

    Examples:
        >>> from sensegym.toolkit import rotate
        >>> rotate(0.0, 1.0, 2.0, 0.0)
        (0.0, 2.0)
    """
    return cos * x - sin * y, sin * x + cos * y


@inlined
def to_world(pose: Any, x: float, y: float) -> tuple[float, float]:
    x, y = rotate(pose.cos, pose.sin, x, y)
    return pose.x + x, pose.y + y


@inlined
def to_local(pose: Any, x: float, y: float) -> tuple[float, float]:
    return rotate(pose.cos, -pose.sin, x - pose.x, y - pose.y)


@inlined
def set_pose(pose: Any, x: float, y: float, angle: float) -> None:
    pose.x, pose.y, pose.angle, pose.cos, pose.sin = x, y, angle, math.cos(angle), math.sin(angle)


@inlined
def copy_pose(to: Any, pose: Any) -> None:
    to.x, to.y, to.angle, to.cos, to.sin = pose.x, pose.y, pose.angle, pose.cos, pose.sin


@inlined
def corner_distance(first: Any, second: Any) -> float:
    """The distance between two poses: that of the corner which they put furthest apart."""
    dx, dy = first.x - second.x, first.y - second.y
    cos, sin = first.cos - second.cos, first.sin - second.sin
    worst = 0.0
    for x, y in ((60.0, 0.0), (60.0, 30.0), (15.0, 120.0)):  # The convex hull: these and their mirror images.
        middle_x, middle_y = dx - sin * y, dy + cos * y
        across = 2 * x * abs(middle_x * cos + middle_y * sin) + x * x * (cos * cos + sin * sin)
        worst = max(middle_x * middle_x + middle_y * middle_y + across, worst)
    return math.sqrt(worst)


@inlined
def _area_under(rectangle: Rectangle, x0: float, y0: float, x1: float, y1: float) -> float:
    """The signed area of the part of a rectangle that lies between a segment and the rectangle's top."""
    left, top, right, bottom = rectangle
    start, stop = clamp(x0, left, right), clamp(x1, left, right)
    if start == stop:
        return 0.0
    slope = (y1 - y0) / (x1 - x0)
    y0, y1 = y0 + slope * (start - x0), y0 + slope * (stop - x0)
    first, last = clamp(y0, top, bottom), clamp(y1, top, bottom)
    height = first
    if first != last:  # Level until the segment enters, a ramp while it is inside, and level again.
        height += (last - first) * (1 - ((first + last) / 2 - y0) / (y1 - y0))
    return (stop - start) * (height - top)


@inlined
def coverage(pose: Any, goal: Any) -> float:
    """The share of the goal's area that the T covers, by Green's theorem along the T's outline."""
    area = 0.0
    x0, y0 = to_local(goal, *to_world(pose, OUTLINE[-1, 0], OUTLINE[-1, 1]))
    for corner in range(len(OUTLINE)):
        x1, y1 = to_local(goal, *to_world(pose, OUTLINE[corner, 0], OUTLINE[corner, 1]))
        area -= _area_under(BAR, x0, y0, x1, y1) + _area_under(STEM, x0, y0, x1, y1)
        x0, y0 = x1, y1
    return clamp(area / AREA, 0.0, 1.0)
