"""A picture of a user's task: the env's own frame if it has one, above the truth and the belief as marks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sensegym.core.drawing import BELIEF, FAINT, PAPER, TRUTH, font
from sensegym.errors import SenseGymError
from sensegym.models.nested import to_array
from sensegym.report.notices import warn_once
from sensegym.wrappers.env_worlds import VectorEnvWorld

WIDTH, LINE, MARGIN, MAX_LINES = 360, 14, 36, 12


def _render_env(world: VectorEnvWorld, row: int) -> Image.Image | None:
    if world.envs.render_mode != "rgb_array":
        return None
    try:
        frame = Image.fromarray(np.asarray(world.envs.render()[row]))  # type: ignore[index]
    except Exception as error:  # As MuJoCo does with no display.
        warn_once(f"The env cannot draw itself here, so only its numbers are shown: {error}")
        return None
    return frame.convert("RGB").resize((WIDTH, round(frame.height * WIDTH / frame.width)))


def draw_row(world: VectorEnvWorld, row: int, draw: Callable[[Any, Any], Any] | None) -> Image.Image:
    truth = world.model.layout.split(world.get_true_belief())[""][row].copy()
    belief = world.read_key("belief")[row]
    if draw is None:
        return _draw_marks(_render_env(world, row), truth.ravel(), belief.ravel())
    picture = to_array(draw(truth, belief))
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
        raise SenseGymError(
            f"draw must return a (height, width, 3) array of uint8, got {picture.shape} of {picture.dtype}"
        )
    return Image.fromarray(picture)


def _draw_marks(frame: Image.Image | None, truths: np.ndarray, beliefs: np.ndarray) -> Image.Image:
    lines = min(len(truths), MAX_LINES)
    top = frame.height if frame else 0
    image = Image.new("RGB", (WIDTH, top + LINE * (lines + 2)), PAPER)
    if frame:
        image.paste(frame)
    pen = ImageDraw.Draw(image)
    pen.text((MARGIN, top + 2), "truth", TRUTH, font(11))
    pen.text((MARGIN + 40, top + 2), "belief", BELIEF, font(11))
    for line in range(lines):
        y = top + LINE * (line + 1.75)
        pen.text((8, y), str(line), TRUTH, font(11), anchor="lm")
        pen.line((MARGIN, y, WIDTH - 8, y), FAINT)
        for value, colour, radius in ((truths[line], TRUTH, 5), (beliefs[line], BELIEF, 3)):
            # Any number fits: linear near zero, and squeezed beyond one.
            x = MARGIN + (WIDTH - 8 - MARGIN) * (0.5 + np.arctan(np.arcsinh(float(value))) / np.pi)
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
    return image
