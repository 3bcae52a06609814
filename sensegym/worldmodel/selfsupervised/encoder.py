"""The encoder: where a learned sprite must lie, on a learned background, to redraw the frame.

It assumes one rigid thing that slides in the picture's plane, and is told nothing of its shape or colour.
The answer is a placement (x, y, angle), whose origin and zero angle are wherever training left them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sensegym.core.compiled import compiled, kernel
from sensegym.pusht.camera import FRAME, SIDE
from sensegym.pusht.geometry import ARENA, clamp, inlined, rotate

PITCH = ARENA / SIDE  # Of a frame's pixels. Every length is in the units of the pusher's position.
WINDOW = 112  # The sprite has a cell per unit of length, this far each way from its origin.
TURNS = 24  # The angles tried, before Gauss-Newton steps on the blurred sprite and then on the sharp one.
BLURRED_STEPS, SHARP_STEPS = 3, 4
INKED = 0.3
_PIXELS = (np.arange(SIDE) + 0.5) * PITCH
_COS, _SIN = (
    np.array([wave(turn * math.tau / TURNS) for turn in range(TURNS)]) for wave in (math.cos, math.sin)
)


class Encoder(NamedTuple):
    background: np.ndarray  # (96, 96, 3).
    unmixing: np.ndarray  # (96, 96, 3): from a pixel less the background, to how much of the sprite it shows.
    blind_spot: np.ndarray  # (1,): the radius about the pusher within which it hides the table.
    sprites: np.ndarray  # (2, 2 * WINDOW, 2 * WINDOW): blurred, and sharp.


SHAPES = [FRAME, FRAME, (1,), (2, 2 * WINDOW, 2 * WINDOW)]


@inlined
def _near(at: float, radius: float) -> range:
    """The pixels along an axis that may be within a radius of a place."""
    return range(
        int(clamp((at - radius) / PITCH, 0.0, SIDE)), int(clamp((at + radius) / PITCH + 1, 0.0, SIDE))
    )


@kernel
def find_ink(encoder: Encoder, frame: np.ndarray, pusher: np.ndarray, ink: np.ndarray) -> None:
    """Fill (96, 96) `ink` with how much of the sprite each pixel shows, and NaN where the pusher hides it."""
    radius = encoder.blind_spot[0]
    for i in range(SIDE):
        seen, usual = frame[i].reshape(-1), encoder.background[i].reshape(-1)
        weights, line = encoder.unmixing[i].reshape(-1), ink[i]
        for j in range(SIDE):
            total = np.float32(0)
            for colour in range(3):
                k = np.uint64(3 * j + colour)
                total += (np.float32(seen[k]) - usual[k]) * weights[k]
            line[j] = total
    for i in _near(pusher[1], radius):
        for j in _near(pusher[0], radius):
            if math.hypot(_PIXELS[j] - pusher[0], _PIXELS[i] - pusher[1]) < radius:
                ink[i, j] = np.nan


@inlined
def _cell(x: float, y: float) -> tuple[Any, float, float]:
    """The index into a flattened sprite, and how far down and across that cell the point lies."""
    x, y = clamp(x + WINDOW, 0.0, 2 * WINDOW - 1.001), clamp(y + WINDOW, 0.0, 2 * WINDOW - 1.001)
    row, column = np.floor(y), np.floor(x)
    return np.uint32(np.int32(row * (2 * WINDOW) + column)), y - row, x - column


@kernel
def _guess(sprite: np.ndarray, ink: np.ndarray, points: np.ndarray) -> tuple[float, float, float]:
    """The middle of the ink, and the angle at which most of it falls on the sprite."""
    count = 0
    for i in range(SIDE):
        inked = 0
        for j in range(SIDE):
            inked += ink[i, j] > INKED
        for j in range(SIDE if inked else 0):
            if ink[i, j] > INKED:
                points[count, 0], points[count, 1] = _PIXELS[j], _PIXELS[i]
                count += 1
    if count == 0:
        return ARENA / 2, ARENA / 2, 0.0
    x, y, best, angle = points[:count, 0].mean(), points[:count, 1].mean(), -math.inf, 0.0
    for turn in range(TURNS):
        cos, sin, score = _COS[turn], _SIN[turn], 0.0
        for point in range(0, count, 5):
            cell, _, _ = _cell(*rotate(cos, -sin, points[point, 0] - x, points[point, 1] - y))
            score += sprite[cell]
        if score > best:
            best, angle = score, turn * math.tau / TURNS
    return x, y, angle


@kernel
def _gather(
    sprite: np.ndarray, ink: np.ndarray, at: np.ndarray, points: np.ndarray, cells: np.ndarray
) -> int:
    """List the x, y and ink of the visible pixels on or near the sprite, and count them."""
    count, at_x, at_y, cos, sin = 0, at[0], at[1], math.cos(at[2]), math.sin(at[2])
    columns = _near(at_x, WINDOW)
    xs = _PIXELS[columns.start : columns.stop]
    for i in _near(at_y, WINDOW):
        y, line = _PIXELS[i], ink[i, columns.start :]
        for j in range(len(xs)):
            cells[j] = _cell(*rotate(cos, -sin, xs[j] - at_x, y - at_y))[0]
        for j in range(len(xs)):
            if (line[j] > INKED) | ((sprite[cells[j]] > 0.05) & (line[j] <= INKED)):
                points[count, 0], points[count, 1], points[count, 2] = xs[j], y, line[j]
                count += 1
    return count


@kernel
def _compare(
    sprite: np.ndarray, points: np.ndarray, at: np.ndarray, out: np.ndarray, cells: np.ndarray
) -> None:
    """At each point, the redrawing's error and its slopes by the placement's x, y and angle."""
    at_x, at_y, cos, sin = at[0], at[1], math.cos(at[2]), math.sin(at[2])
    by_xs, by_ys, by_ts, errors = out[0], out[1], out[2], out[3]
    for point in range(len(points)):  # In a loop of its own, this runs in vector lanes.
        x, y = rotate(cos, -sin, points[point, 0] - at_x, points[point, 1] - at_y)
        by_xs[point], by_ys[point] = x, y
        cells[point], by_ts[point], errors[point] = _cell(x, y)
    # So far `out` holds each point as the sprite sees it, and its place in its cell.
    right, under, beyond = sprite[1:], sprite[2 * WINDOW :], sprite[2 * WINDOW + 1 :]
    for point in range(len(points)):
        x, y, down, across = by_xs[point], by_ys[point], by_ts[point], errors[point]
        cell = cells[point]
        above, below = right[cell] - sprite[cell], beyond[cell] - under[cell]
        top, bottom = sprite[cell] + across * above, under[cell] + across * below
        by_x, by_y = above + down * (below - above), bottom - top
        by_xs[point], by_ys[point], by_ts[point] = by_x, by_y, x * by_y - y * by_x
        errors[point] = top + down * by_y - points[point, 2]


@kernel
def _improve(
    sprite: np.ndarray, points: np.ndarray, at: np.ndarray, scratch: np.ndarray, cells: np.ndarray
) -> None:
    """One Gauss-Newton step on the squared error of the redrawing. `at[3]` gets that error's root mean."""
    _compare(sprite, points, at, scratch, cells)
    cos, sin = math.cos(at[2]), math.sin(at[2])
    xx, yy, tt = 0.05, 0.05, 100.0  # The normal equations, damped.
    xy = xt = yt = pull_x = pull_y = pull_t = squares = 0.0
    for point in range(len(points)):
        by_x, by_y, by_t, error = scratch[0, point], scratch[1, point], scratch[2, point], scratch[3, point]
        xx, yy, tt = xx + by_x * by_x, yy + by_y * by_y, tt + by_t * by_t
        xy, xt, yt = xy + by_x * by_y, xt + by_x * by_t, yt + by_y * by_t
        pull_x, pull_y, pull_t = pull_x + by_x * error, pull_y + by_y * error, pull_t + by_t * error
        squares += error * error
    # Eliminate the turn, and solve for the shift.
    xx, xy, yy = xx - xt * xt / tt, xy - xt * yt / tt, yy - yt * yt / tt
    pull_x, pull_y = pull_x - xt * pull_t / tt, pull_y - yt * pull_t / tt
    determinant = xx * yy - xy * xy
    x, y = (yy * pull_x - xy * pull_y) / determinant, (xx * pull_y - xy * pull_x) / determinant
    at[2] += (pull_t - xt * x - yt * y) / tt
    x, y = rotate(cos, sin, x, y)
    at[0], at[1], at[3] = at[0] + x, at[1] + y, math.sqrt((squares + 1) / (len(points) + 1))


@compiled
def place(encoder: Encoder, frames: np.ndarray, pushers: np.ndarray) -> np.ndarray:
    """(n, 4) rows of x, y, angle and misfit, from (n, 96, 96, 3) frames and the pusher's (n, 2) positions."""
    out = np.empty((len(frames), 4))
    ink, points = np.empty((SIDE, SIDE), np.float32), np.empty((SIDE * SIDE, 3))
    blurred, sharp = encoder.sprites[0].ravel(), encoder.sprites[1].ravel()
    scratch, cells = np.empty((4, SIDE * SIDE + 8)), np.empty(SIDE * SIDE, np.uint32)
    for row in range(len(frames)):
        at = out[row]
        find_ink(encoder, frames[row], pushers[row], ink)
        at[0], at[1], at[2] = _guess(blurred, ink, points)
        near = points[: _gather(blurred, ink, at, points, cells)]
        for _ in range(BLURRED_STEPS):
            _improve(blurred, near[::3], at, scratch, cells)
        for _ in range(SHARP_STEPS):
            _improve(sharp, near, at, scratch, cells)
    return out
