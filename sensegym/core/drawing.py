"""The colours that every task draws with, and the caption under its picture."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sensegym.core.sensing import Sensing

PAPER = "#ffffff"
INK = "#22272e"
FAINT = "#d5d9de"
TRUTH = "#778899"
BELIEF = "#e07b00"
SENSE = "#1f6fd0"
VIOLATION = "#d1242f"
GOAL = "#bfe8c3"

CAPTION_HEIGHT = 32


@cache
def font(size: int = 14) -> Any:
    return ImageFont.load_default(size)


@lru_cache(maxsize=4096)
def _stencil(word: str, size: int) -> tuple[Image.Image, float]:
    """A word's ink, about the middle of the height, and how far it advances."""
    length = font(size).getlength(word)
    stencil = Image.new("L", (round(length) + size, 2 * size))
    ImageDraw.Draw(stencil).text((0, size), word, 255, font(size), anchor="lm")
    return stencil, length


def write(
    image: Image.Image, x: float, y: float, text: str, colour: str, size: int = 14, align: float = 0
) -> None:
    """Write a line whose middle is at height `y`, with the share `align` of its length left of `x`.

    Setting type costs more than the rest of a frame, so each word is set once.
    """
    words, space = [_stencil(word, size) for word in text.split(" ")], _stencil(" ", size)[1]
    x -= align * (sum(length + space for _, length in words) - space)
    for stencil, length in words:
        if length:
            image.paste(colour, (round(x), round(y) - size), stencil)
        x += length + space


def frame(sensing: Sensing, row: int) -> np.ndarray:
    """The world's picture as (height, width, 3) uint8, outlined on a sense or a violation."""
    scene = sensing.world.draw(row)
    entry, status = sensing.ledger[row], sensing.status[row]
    if status["sensed"]:
        label, colour = "sense", SENSE
    elif sensing.world.has_tolerance and status["error"] > 1:
        label, colour = "violation", VIOLATION
    else:
        label, colour = "coast", INK
    image = Image.new("RGB", (scene.width, scene.height + CAPTION_HEIGHT), PAPER)
    image.paste(scene)
    if colour != INK:
        ImageDraw.Draw(image).rectangle((0, 0, scene.width - 1, scene.height - 1), outline=colour, width=4)
    middle = scene.height + CAPTION_HEIGHT // 2
    counts = f"step {entry['steps'] - 1}   senses {entry['senses']}"
    if sensing.world.has_tolerance:
        counts += f"   error {status['error']:.2f}"
    write(image, 8, middle, counts, INK)
    write(image, scene.width - 8, middle, label, colour, align=1)
    return np.array(image)
