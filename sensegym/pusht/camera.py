"""gym-pusht's 96x96 frames, compiled, with no pygame and no OpenCV.

gym-pusht draws at 512x512 and shrinks by linear interpolation, so a pixel mixes just four of those drawn. We
paint only those, as palette indices on a canvas of 192x192 samples, and mix the pixels that have changed.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from sensegym.core.compiled import across_rows, compiled, kernel, thread_count
from sensegym.errors import SenseGymError
from sensegym.pusht.contacts import WALL_HIGH, WALL_LOW
from sensegym.pusht.geometry import ARENA, BAR, GOAL, PUSHER_RADIUS, STEM, clamp, inlined, rotate

SIDE = 96
FRAME = (SIDE, SIDE, 3)

WHITE, GREEN, WALL, PUSHER_RIM, PUSHER_FACE, BLOCK_RIM, BLOCK_FACE = np.arange(7, dtype=np.uint8)
PALETTE = np.array(
    [
        (255, 255, 255),
        (144, 238, 144),
        (211, 211, 211),
        (65, 105, 225),
        (78, 126, 255),
        (119, 136, 153),
        (143, 163, 184),
    ]
)
RIM = 4  # The width of an outline.

_CENTRES = (np.arange(SIDE) + 0.5) * ARENA / SIDE - 0.5
SAMPLES = (_CENTRES.astype(int)[:, None] + [0, 1]).ravel()  # Where the canvas's rows and columns lie.
SIXTHS = np.rint(6 * (_CENTRES % 1)).astype(int)  # The weight of each pixel's second sample.
_FIRST_SAMPLE = np.searchsorted(SAMPLES, np.arange(ARENA + 1))
_PACKED = (PALETTE << [0, 16, 32]).sum(axis=1)  # One sum then mixes all three colours.


@inlined
def _between(low: float, high: float) -> tuple[int, int]:
    """The range of samples from one whole coordinate to another, both included."""
    return _FIRST_SAMPLE[np.uint32(clamp(low, 0.0, ARENA))], _FIRST_SAMPLE[
        np.uint32(clamp(high + 1, 0.0, ARENA))
    ]


@inlined
def _span(canvas: np.ndarray, touched: np.ndarray, row: int, left: float, right: float, colour: Any) -> None:
    """Paint part of a row. `touched` holds the range of samples painted in each row of pixels."""
    line, (start, stop) = canvas[np.uint32(row)], _between(left, right)
    for column in range(start, stop):
        if line[np.uint32(column)] != WALL:  # The walls are drawn last.
            line[np.uint32(column)] = colour
    reach = touched[np.uint32(row >> 1)]
    reach[0], reach[1] = min(reach[0], start), max(reach[1], stop)


@kernel
def _polygon(canvas: np.ndarray, touched: np.ndarray, xs: Any, ys: Any, colour: Any) -> None:
    """Fill a convex polygon with four whole-numbered corners."""
    for row in range(*_between(min(ys), max(ys))):
        y, left, right = SAMPLES[row], math.inf, -math.inf
        for corner in range(4):
            x0, y0, x1, y1 = xs[corner - 1], ys[corner - 1], xs[corner], ys[corner]
            if y0 != y1 and min(y0, y1) <= y <= max(y0, y1):
                x = np.floor(x0 + (y - y0) * (x1 - x0) / (y1 - y0))
                left, right = min(left, x), max(right, x)
        _span(canvas, touched, row, left, right, colour)


@kernel
def _disc(canvas: np.ndarray, touched: np.ndarray, x: float, y: float, radius: float, colour: Any) -> None:
    for row in range(*_between(y - radius, y + radius - 1)):
        half = np.rint(math.sqrt(radius**2 - (SAMPLES[row] + 0.5 - y) ** 2) - 0.3)
        _span(canvas, touched, row, x - half, x + half - 1, colour)


@kernel
def _edge(
    canvas: np.ndarray, touched: np.ndarray, x0: float, y0: float, x1: float, y1: float, colour: Any
) -> None:
    """gym-pusht's thick segment: a line that is `RIM` thick along one axis, a strip, and a round end."""
    dx, dy = x1 - x0, y1 - y0
    if abs(dx) <= abs(dy):
        for row in range(*_between(min(y0, y1), max(y0, y1))):
            x = np.rint(x0 + (SAMPLES[row] - y0) * dx / dy)
            _span(canvas, touched, row, x - 1, x + 2, colour)
    else:
        for row in range(*_between(min(y0, y1) - 1, max(y0, y1) + 2)):
            one, other = (
                x0 + (SAMPLES[row] - 2.499 - y0) * dx / dy,
                x0 + (SAMPLES[row] + 1.499 - y0) * dx / dy,
            )
            left, right = max(min(one, other), min(x0, x1)), min(max(one, other), max(x0, x1))
            _span(canvas, touched, row, np.ceil(left), np.floor(right), colour)
    scale = RIM / 2 / math.sqrt(dx * dx + dy * dy)
    a, b = np.rint(abs(dy) * scale), np.rint(abs(dx) * scale)
    _polygon(canvas, touched, (x0 - a, x0 + a, x1 + a, x1 - a), (y0 - b, y0 + b, y1 + b, y1 - b), colour)
    _disc(canvas, touched, x1, y1, RIM / 2, colour)


@inlined
def _corners(rectangle: Any, x: float, y: float, angle: float) -> Any:
    left, top, right, bottom = rectangle
    cos, sin = math.cos(angle), math.sin(angle)
    a, b = rotate(cos, sin, left, top), rotate(cos, sin, right, top)
    c, d = rotate(cos, sin, right, bottom), rotate(cos, sin, left, bottom)
    xs = np.rint(x + a[0]), np.rint(x + b[0]), np.rint(x + c[0]), np.rint(x + d[0])
    return xs, (np.rint(y + a[1]), np.rint(y + b[1]), np.rint(y + c[1]), np.rint(y + d[1]))


@kernel
def _outline(canvas: np.ndarray, touched: np.ndarray, xs: Any, ys: Any, colour: Any) -> None:
    for corner in range(4):
        _edge(canvas, touched, xs[corner - 1], ys[corner - 1], xs[corner], ys[corner], colour)


@kernel
def _mix(canvas: np.ndarray, touched: np.ndarray, empty: np.ndarray, frame: np.ndarray) -> None:
    """Write the touched pixels into `frame`, and wipe the canvas back to `empty`."""
    for i in range(SIDE):
        upper, lower, down = canvas[2 * i], canvas[2 * i + 1], SIXTHS[i]
        for j in range(np.uint32(touched[i, 0] >> 1), np.uint32((touched[i, 1] + 1) >> 1)):
            left, right, across = np.uint32(2 * j), np.uint32(2 * j + 1), SIXTHS[j]
            above = (6 - across) * _PACKED[upper[left]] + across * _PACKED[upper[right]]
            below = (6 - across) * _PACKED[lower[left]] + across * _PACKED[lower[right]]
            total = (6 - down) * above + down * below
            for channel in range(3):
                frame[i, j, channel] = ((total >> 16 * channel & 0xFFFF) + 18) // 36
            upper[left], upper[right] = empty[2 * i, left], empty[2 * i, right]
            lower[left], lower[right] = empty[2 * i + 1, left], empty[2 * i + 1, right]
        touched[i, 0], touched[i, 1] = 2 * SIDE, 0


@cache
def _empty_table() -> tuple[np.ndarray, np.ndarray]:
    """The canvas and the frame with only the goal and the walls."""
    canvas, frame = np.full((2 * SIDE, 2 * SIDE), WHITE), np.empty(FRAME, np.uint8)
    touched = np.tile([0, 2 * SIDE], (SIDE, 1))
    for rectangle in (BAR, STEM):
        xs, ys = _corners(rectangle, *GOAL)
        _polygon(canvas, touched, xs, ys, GREEN)
    xs, ys = _corners((WALL_LOW, WALL_LOW, WALL_HIGH, WALL_HIGH), 0, 0, 0)
    _outline(canvas, touched, xs, ys, WALL)
    _mix(canvas, touched, canvas, frame)
    return canvas, frame


@compiled
def _paint(start: int, stop: int, states: np.ndarray, empty: np.ndarray, out: np.ndarray) -> None:
    canvas, touched = empty.copy(), np.zeros((SIDE, 2), np.int64)
    touched[:, 0] = 2 * SIDE
    for row in range(start, stop):
        state = states[row]
        for rectangle in (BAR, STEM):
            xs, ys = _corners(rectangle, state[2], state[3], state[4])
            _polygon(canvas, touched, xs, ys, BLOCK_FACE)
            _outline(canvas, touched, xs, ys, BLOCK_RIM)
        x, y = np.rint(state[0]), np.rint(state[1])
        _disc(canvas, touched, x, y, PUSHER_RADIUS, PUSHER_RIM)
        _disc(canvas, touched, x, y, PUSHER_RADIUS - RIM, PUSHER_FACE)
        _mix(canvas, touched, empty, out[row])


def frames(states: Any) -> np.ndarray:
    """Draw gym-pusht's images of some states. It is compiled, and needs neither gym-pusht nor pygame.

    It leaves out gym-pusht's tiny marks at contact points.

    Args:
        states: The pusher's x and y, then the T's x, y and angle, of shape (n, 5).

    Returns:
        The uint8 frames, of shape (n, 96, 96, 3).

    Examples:
        >>> from sensegym.pusht.camera import frames
        >>> frames([[100, 400, 300, 200, 2.0]]).shape
        (1, 96, 96, 3)
    """
    try:
        states = np.ascontiguousarray(states, np.float64)
    except (TypeError, ValueError) as error:
        raise SenseGymError(f"states must be an (n, 5) array of numbers: {error}") from error
    if states.ndim != 2 or states.shape[1] != 5:
        raise SenseGymError(f"states must have shape (n, 5), got {states.shape}")
    if not np.isfinite(states).all():
        raise SenseGymError("states must be finite, got NaN or infinity")
    canvas, frame = _empty_table()
    out = np.repeat(frame[None], len(states), axis=0)
    across_rows(_paint, len(states), thread_count(len(states)), states, canvas, out)
    return out
