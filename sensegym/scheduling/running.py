"""A scheduler at work on one batch of episodes: urgencies in, sensing choices out."""

import copy
import math
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.draws import fill_uniform
from sensegym.core.seeds import draw_keys
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.scheduling.registry import scheduler_name
from sensegym.scheduling.scheduler import Scheduler

PACE_SLACK = 1e-9  # Lets step 20 of 3 senses reach a pace of 1 / 0.15 despite rounding.


class Threshold(NamedTuple):
    """Sense when urgency exceeds `level`, or equals it while `step / senses` is at least `pace`.

    From the age `watchdog` on, sense whatever the urgency.
    """

    level: float
    pace: float = 0.0
    watchdog: float = math.inf


ALWAYS = Threshold(-math.inf)


def clone_scheduler(scheduler: Scheduler) -> Scheduler:
    """A copy with memory of its own, so that one pass over some episodes tells the next nothing."""
    twin = copy.copy(scheduler)
    inherited = {name: value for cls in type(twin).__mro__[::-1] for name, value in vars(cls).items()}
    containers = {
        name: value
        for name, value in inherited.items()
        if isinstance(value, dict | list | set | deque | np.ndarray) and not name.startswith("__")
    }
    copies = {id(scheduler): twin}
    for name, value in (containers | vars(scheduler)).items():
        with suppress(TypeError, RuntimeError):  # An open file or a lock cannot be copied, and stays shared.
            vars(twin)[name] = copy.deepcopy(value, copies)
    return twin


@kernel
def _decide(choices: np.ndarray, urgencies: np.ndarray, paces: np.ndarray, level: float, pace: float) -> bool:
    """Fill `choices`, and say whether every urgency is finite."""
    finite = True
    for row in range(len(choices)):
        finite &= math.isfinite(urgencies[row])
        choices[row] = (urgencies[row] > level) | (
            (urgencies[row] == level) & (paces[row] >= pace - PACE_SLACK)
        )
    return finite


class Running:
    """A fresh copy of a scheduler, with one row per entry of `seeds`. It is shown none of them."""

    def __init__(self, scheduler: Scheduler, threshold: Threshold, seeds: np.ndarray) -> None:
        self.scheduler = copy.copy(scheduler)
        self.scheduler._draw = self._draw
        self.threshold = Threshold(*map(float, threshold))
        self.rows = len(seeds)
        self.urgencies = self.paces = self._steps = np.zeros(self.rows)
        self.choices = np.zeros(self.rows, bool)
        self.own_choices = np.zeros(self.rows, bool)  # Without those that only the watchdog made.
        self._keys = np.zeros(self.rows, np.int64)
        self._draws_this_step = 0
        self.restart(np.ones(self.rows, bool), seeds)

    def restart(self, mask: np.ndarray, seeds: np.ndarray) -> None:
        self._keys[mask] = draw_keys(seeds)
        self.scheduler.reset(mask)

    def _draw(self) -> np.ndarray:
        draws = np.empty(self.rows)
        fill_uniform(draws, self._keys, self._steps, self._draws_this_step)
        self._draws_this_step += 1
        return draws

    def choose(self, obs: Observation) -> np.ndarray:
        self._steps = obs["step"][:, 0].astype(np.float64)
        level, pace, watchdog = self.threshold
        self.paces, overdue = self._steps / obs["senses"][:, 0], obs["age"][:, 0] >= watchdog
        self._draws_this_step = 0
        try:
            returned = self.scheduler.urgency(obs)
        except KeyError as error:
            error.add_note(f"This env's observations have the keys {', '.join(obs)}.")
            raise
        try:
            self.urgencies = np.array(returned, np.float64)
        except (TypeError, ValueError) as error:
            raise self._fault(f"must return numbers, got {type(returned).__name__}") from error
        if self.urgencies.shape != (self.rows,):
            got = "None" if returned is None else f"shape {self.urgencies.shape}"
            raise self._fault(
                f"must return shape ({self.rows},), one number per row, got {got}; "
                'scalar keys are (n, 1), so take obs["age"][:, 0]'
            )
        if not _decide(self.own_choices, self.urgencies, self.paces, level, pace):
            row = int(np.argmin(np.isfinite(self.urgencies)))
            raise self._fault(f"must be finite, got {self.urgencies[row]} at step {self._steps[row]:.0f}")
        self.choices = self.own_choices | overdue
        return self.choices

    def _fault(self, complaint: str) -> SenseGymError:
        return SenseGymError(f"the urgency of {scheduler_name(self.scheduler)!r} {complaint}")


def replay_urgencies(scheduler: Scheduler, threshold: Threshold, seed: int, steps: Observation) -> np.ndarray:
    """A scheduler's urgencies on one episode alone, whose `steps` have a row for each step."""
    running, urgencies = Running(clone_scheduler(scheduler), threshold, np.array([seed])), []
    for step in range(len(steps["age"])):
        running.choose({key: values[step : step + 1].copy() for key, values in steps.items()})
        urgencies.append(running.urgencies[0])
    return np.array(urgencies)


def are_urgencies_close(actual: np.ndarray, expected: np.ndarray, tolerance: float = 1e-4) -> bool:
    """Whether they are the same but for rounding, which in float32 depends on the size of the batch."""
    return np.allclose(actual, expected, tolerance, tolerance * float(np.median(np.abs(expected))))
