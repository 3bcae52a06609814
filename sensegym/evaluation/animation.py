"""One episode as a GIF: the task's own picture above a timeline of error and senses."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

from sensegym.core.drawing import BELIEF, FAINT, INK, PAPER, SENSE, VIOLATION, font, frame
from sensegym.core.rollout import NativeBatch, run_rollout
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_count
from sensegym.evaluation.env_runner import EnvLike, resolve_env
from sensegym.scheduling.policy import Policy
from sensegym.storage import replacing
from sensegym.wrappers.stack import find_sensing_layer

TIMELINE_HEIGHT = 110
MARGIN = 8
TOP_ERROR = 2.0  # Tolerances at the top of the timeline.
MAX_FRAMES = 400
FRAME_MILLISECONDS = 80
SMOOTHING = 2


@dataclass(frozen=True)
class Episode:
    """One entry per step, the reset included."""

    errors: np.ndarray
    sensed: np.ndarray
    frames: dict[int, np.ndarray]  # By step; a long episode keeps only some.
    totals: dict[str, Any]


def play(task: EnvLike, policy: Policy, seed: int, settings: dict[str, Any]) -> Episode:
    if callable(task := resolve_env(task)):
        raise SenseGymError("only an id, or a task from make_task, can be watched")
    with closing(gym.make(task, **settings)) as env:
        sensing = find_sensing_layer(env).sensing
        if sensing.has_control:
            raise SenseGymError(f"{task} needs control too, so a policy alone cannot play it")
        stride = -(-(sensing.world.episode_steps or 1) // MAX_FRAMES)
        statuses: list[np.ndarray] = []
        frames: dict[int, np.ndarray] = {}

        def record_step() -> None:
            if len(statuses) % stride == 0 or sensing.ended_count:
                frames[len(statuses)] = frame(sensing, 0)
            statuses.append(sensing.status.copy())

        def choose(obs: Observation) -> np.ndarray:
            record_step()
            return policy(obs)

        run_rollout(NativeBatch(sensing), np.array([check_count("seed", seed, least=0) % 2**63]), choose)
        record_step()
    status = np.concatenate(statuses)
    return Episode(status["error"], status["sensed"], frames, sensing.get_first_totals())


def _timeline(episode: Episode, width: int, through: int) -> Image.Image:
    image = Image.new("RGB", (width * SMOOTHING, TIMELINE_HEIGHT * SMOOTHING), PAPER)
    pen = ImageDraw.Draw(image)
    floor, ceiling = (TIMELINE_HEIGHT - 3 * MARGIN) * SMOOTHING, 2.5 * MARGIN * SMOOTHING
    across = np.linspace(MARGIN, width - MARGIN, len(episode.errors)) * SMOOTHING
    heights = np.interp(episode.errors, [0, TOP_ERROR], [floor, ceiling])
    tolerance = floor + (ceiling - floor) / TOP_ERROR
    for level in (floor, tolerance):
        pen.line((across[0], level, across[-1], level), FAINT, SMOOTHING)
    pen.line(list(zip(across[: through + 1], heights, strict=False)), BELIEF, 3)
    for step, left in enumerate(across[: through + 1]):
        if episode.sensed[step]:
            pen.line((left, floor + 4 * SMOOTHING, left, floor + 16 * SMOOTHING), SENSE, SMOOTHING)
        if episode.errors[step] > 1:
            pen.ellipse((left - 4, heights[step] - 4, left + 4, heights[step] + 4), VIOLATION)
    small = font(11 * SMOOTHING)
    left = across[0]
    for label, colour in (("error", BELIEF), ("violation", VIOLATION), ("senses", SENSE)):
        pen.text((left, 2 * SMOOTHING), label, colour, small)
        left += pen.textlength(label + "    ", small)
    pen.text((across[-1], tolerance), "tolerance", INK, small, anchor="rd")
    return image.reduce(SMOOTHING)


def save_gif(episode: Episode, path: Path) -> None:
    height, width, _ = episode.frames[0].shape
    empty, whole = _timeline(episode, width, 0), _timeline(episode, width, len(episode.errors) - 1)

    def picture(step: int) -> Image.Image:
        image = Image.new("RGB", (width, height + TIMELINE_HEIGHT))
        image.paste(Image.fromarray(episode.frames[step]))
        image.paste(empty, (0, height))
        shown = MARGIN + 1 + round((width - 2 * MARGIN) * step / (len(episode.errors) - 1))
        image.paste(whole.crop((0, 0, shown, TIMELINE_HEIGHT)), (0, height))
        return image

    # One palette for all frames keeps the file small, and its colours steady.
    steps = list(episode.frames)
    samples = [np.asarray(picture(step)) for step in (*steps[:: max(1, len(steps) // 6)], steps[-1])]
    palette = Image.fromarray(np.concatenate(samples)).quantize(96, Image.Quantize.MAXCOVERAGE)
    first, *rest = (picture(step).quantize(palette=palette, dither=Image.Dither.NONE) for step in steps)
    with replacing(path) as scratch:
        first.save(scratch, "GIF", save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0)
