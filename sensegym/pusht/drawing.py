"""A picture of one Push-T scene: the goal, the true T, the believed T and the pusher."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from sensegym.core.drawing import BELIEF, FAINT, GOAL, INK, PAPER, SENSE, TRUTH, write
from sensegym.pusht.contacts import WALL_HIGH, WALL_LOW, WALL_RADIUS
from sensegym.pusht.geometry import ARENA, PUSHER_RADIUS, corners, rotate

SIZE = 384
OVERSAMPLING = 3
_ZOOM = SIZE * OVERSAMPLING / ARENA
LEGEND = (("truth", TRUTH), ("belief", BELIEF), ("goal", GOAL), ("pusher", SENSE))


def _disc(pen: ImageDraw.ImageDraw, centre: np.ndarray, radius: float, colour: str) -> None:
    pen.ellipse([*(centre - _ZOOM * radius), *(centre + _ZOOM * radius)], colour)


@cache
def _empty_table() -> tuple[Image.Image, Image.Image]:
    """Oversampled, and as it is shown."""
    image = Image.new("RGB", (SIZE * OVERSAMPLING,) * 2, PAPER)
    low, high = _ZOOM * (WALL_LOW - WALL_RADIUS), _ZOOM * (WALL_HIGH + WALL_RADIUS)
    ImageDraw.Draw(image).rectangle((low, low, high, high), None, FAINT, round(2 * WALL_RADIUS * _ZOOM))
    return image, image.reduce(OVERSAMPLING)


def _draw_bodies(pen: ImageDraw.ImageDraw, points: np.ndarray) -> None:
    """`points` are the outlines of goal, belief and truth, then the centre of gravity and the pusher."""
    goal, believed, true = points[:-2].reshape(3, -1).tolist()
    pen.polygon(goal, GOAL)
    pen.polygon(believed, BELIEF + "46")
    pen.polygon(true, TRUTH)
    pen.line(believed + believed[:4], BELIEF, round(2.5 * _ZOOM), joint="curve")
    _disc(pen, points[-2], 4.5, INK)
    _disc(pen, points[-2], 3, PAPER)
    _disc(pen, points[-1], PUSHER_RADIUS, SENSE)


def draw_scene(scene: np.void) -> Image.Image:
    """The white dot on the true T is its hidden centre of gravity."""
    truth, pusher = scene["truth"], scene["pusher"]
    x, y, _, cos, sin = truth["pose"].item()
    dx, dy = rotate(cos, sin, truth["cog_x"], truth["cog_y"])
    outlines = corners([pose.item()[:3] for pose in (scene["goal"], scene["belief"], truth["pose"])])
    points = _ZOOM * np.vstack([*outlines, (x + dx, y + dy), (pusher["x"], pusher["y"])])
    # Only the part of the table that has something on it is oversampled.
    margin = _ZOOM * (PUSHER_RADIUS + 1)
    box = (
        (np.array([points.min(0) - margin, points.max(0) + margin]) // OVERSAMPLING).clip(0, SIZE).astype(int)
    )
    oversampled, shown = _empty_table()
    image = shown.copy()
    patch = oversampled.crop((OVERSAMPLING * box).ravel().tolist())
    _draw_bodies(ImageDraw.Draw(patch, "RGBA"), points - OVERSAMPLING * box[0])
    image.paste(patch.reduce(OVERSAMPLING), box[0].tolist())
    for index, (label, colour) in enumerate(LEGEND):
        left = 14 + 60 * index
        image.paste(colour, (left, 14, left + 10, 24))
        write(image, left + 14, 19, label, INK, 12)
    return image
