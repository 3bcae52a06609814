"""Replay of a user's own traces."""

import math
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sensegym.core import drawing
from sensegym.core.world import World
from sensegym.errors import SenseGymError
from sensegym.evaluation.rollout import get_watchdog_age
from sensegym.report.notices import warn_once
from sensegym.traces.format import Traces, load_traces
from sensegym.traces.model_replay import ModelReplayWorld
from sensegym.traces.replay import Playlists, Replay, read_miss

SIZEABLE = 0.01  # With more of the coasts still clean at the horizon, calling them violated bends a score.

WIDTH, HEIGHT, MARGIN = 384, 288, 16
STATE_STRIP, ERROR_STRIP = (150, 32), (HEIGHT - MARGIN, 186)  # Bottom and top, in pixels.
COORDINATES_SHOWN = 3
MAX_DRAWN_MISS = 2.0


@lru_cache(maxsize=1)
def _load(path: Path, *revision: int) -> Traces:
    """Scoring builds the world several times, so the file is read again only once it has changed."""
    return load_traces(path)


def _traces_at(path: str | Path | None) -> Traces:
    if not isinstance(path, str | Path):
        raise SenseGymError("this task replays a file of sensegym.record_traces: give it path=...")
    if not Path(path).is_file():
        raise SenseGymError(f"{path} is not a file")
    status = Path(path).stat()
    return _load(Path(path), status.st_ino, status.st_mtime_ns, status.st_size)


def draw_coast(states: np.ndarray, sensed: int, misses: list[float]) -> Image.Image:
    """Two strips over time: the episode's `states`, and the `misses` since the step `sensed`."""
    image = Image.new("RGB", (WIDTH, HEIGHT), drawing.PAPER)
    pen = ImageDraw.Draw(image)
    times = np.linspace(MARGIN, WIDTH - MARGIN, len(states))
    now = sensed + len(misses)

    def line(xs: np.ndarray, ys: np.ndarray, colour: str) -> None:
        pen.line(list(zip(xs.tolist(), ys.tolist(), strict=True)), colour, width=2)

    for values in states[:, :COORDINATES_SHOWN].T.astype(float):
        heights = np.asarray(np.interp(values, (values.min(), values.max()), STATE_STRIP))
        line(times, heights, drawing.FAINT)
        line(times[: now + 1], heights[: now + 1], drawing.TRUTH)
    limit = sum(ERROR_STRIP) / 2
    pen.line((MARGIN, limit, WIDTH - MARGIN, limit), drawing.VIOLATION)
    pen.line((MARGIN, ERROR_STRIP[0], WIDTH - MARGIN, ERROR_STRIP[0]), drawing.FAINT)
    pen.line((times[sensed], STATE_STRIP[1], times[sensed], ERROR_STRIP[0]), drawing.SENSE)
    heights = np.interp([0, *misses], (0, MAX_DRAWN_MISS), ERROR_STRIP)
    line(times[sensed : now + 1], heights, drawing.BELIEF)
    pen.ellipse((times[now] - 4, heights[-1] - 4, times[now] + 4, heights[-1] + 4), drawing.BELIEF)
    drawing.write(image, MARGIN, STATE_STRIP[1] - 12, "recorded state", drawing.TRUTH)
    drawing.write(image, MARGIN, ERROR_STRIP[1] - 12, "belief's error", drawing.BELIEF)
    drawing.write(image, WIDTH - MARGIN, limit - 9, "tolerance", drawing.VIOLATION, align=1)
    return image


class _Trace(Replay):
    @cached_property
    def clean_at_horizon(self) -> float:
        """Of the coasts that could go on past the horizon, the share that are still within the tolerance."""
        could_go_on = self.traces.steps_left > self.traces.horizon
        clean = self.traces.single_precision[0].max(axis=1) <= self.tolerance
        return float(clean[could_go_on].mean()) if could_go_on.any() else 0.0

    def check_budget(self, budget: float) -> None:
        """Refuse a budget at which every scheduler coasts past the horizon, and warn if only some may."""
        horizon, lengths = self.traces.horizon, self.traces.lengths
        min_budget = np.ceil(lengths / (horizon + 1)).sum() / lengths.sum()
        required_horizon = int(min(get_watchdog_age(budget), lengths.max() - 1))
        if budget < min_budget and self.clean_at_horizon > SIZEABLE:
            raise SenseGymError(
                f"at budget {budget:g} coasts outlast the {horizon} recorded steps, after which "
                f"{self.clean_at_horizon:.0%} are still within the tolerance: use a budget of at least "
                f"{math.ceil(1e4 * min_budget) / 1e4:g}, or record with horizon={required_horizon}"
            )
        if horizon < required_horizon and self.clean_at_horizon > SIZEABLE:
            warn_once(
                f"At budget {budget:g} a scheduler may coast past the {horizon} recorded steps, which counts "
                f"as a violation. Traces recorded with horizon={required_horizon} would cover every coast."
            )

    def draw(self, row: int) -> Image.Image:
        first, last, sensed, now = self.cursors.item(row)
        errors = self.traces.single_precision[0]
        misses = [read_miss(errors, sensed, age, self.tolerance) for age in range(1, now - sensed + 1)]
        return draw_coast(self.traces.belief[first : last + 1], sensed - first, misses)


def make_trace_world(
    num_envs: int,
    path: str | Path | Traces | None = None,
    tolerance: float | None = None,
    model: Any = None,
    distance: Any = None,
    cue: Any = None,
) -> World:
    """A replay of your own model's traces, from `sensegym.record_traces`.

    Episodes keep their recorded lengths. Fitting, calibration and test episodes each cycle evenly through
    their own split of the traces. Any other seed, as in training, plays the training and fitting splits. A
    recording counts once in every upper bound, however often it is replayed.

    A trace keeps a prediction's error and not the prediction. So `belief`, `prediction` and `features` hold
    what the last sense returned, and `motion` is the model's predicted travel.

    Coasting past the traces' horizon is a violation. If over 1% of coasts are still within the tolerance
    there, a budget whose steady clock would pass the horizon is refused. If only a longer coast could pass
    it, the `sensegym` logger warns. Both messages name the horizon to record.

    Traces that were recorded with `update_state`, `ground_truth`, `delay` or `free_keys` keep their episodes.
    The model then runs on those under the recorded actions, with the keys of a live task and no horizon.

    Args:
        path: A trace file, or a `Traces`.
        tolerance: The largest acceptable error, in place of the traces' own.
        model: The model of traces that keep their episodes, if they come from a file.
        distance: Its distance, if `record_traces` was given one.
        cue: Its cue, if `record_traces` was given one.
    """
    traces = path if isinstance(path, Traces) else _traces_at(path)
    if traces.replay is None:
        if any(function is not None for function in (model, distance, cue)):
            raise SenseGymError("these traces hold their model's errors: give no model, distance or cue")
        return _Trace(num_envs, traces, tolerance)
    replay = traces.replay.bind(model, distance, cue, traces.tolerance if tolerance is None else tolerance)
    return ModelReplayWorld(num_envs, replay, Playlists(traces))
