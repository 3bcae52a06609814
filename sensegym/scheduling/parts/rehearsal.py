"""Score urgencies on one recording of random sensing, so that trying a setting plays no episode.

Random senses cut intervals short whatever their state. So the recorded steps of one age, weighted up to the
number of intervals, stand for all that would have got there. Call an interval's highest urgency so far its
peak. A threshold coasts through the steps whose peak is below it, and that gives the intervals' lengths L
and their violations at every threshold at once.

Random intervals start anywhere, but a scheduler's own crowd where they are short. So each counts L^-crowding
times: 0 is exact where every sense draws a fresh state, and 1 where states outlast many intervals. On the
shipped tasks, 2/3 orders the settings much as their scores in closed loop do.
"""

import copy
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError
from sensegym.scheduling.running import ALWAYS, Running
from sensegym.scheduling.scheduler import FittingData, Scheduler

RECORDED_STEPS = 200_000
SAMPLED_EPISODES = 100  # With no errors to score, the recording only shows the keys' usual sizes.
LONGEST_PERIODS = 3  # Few recorded intervals get further, and the watchdog ends a coast there.
USUAL_CROWDING = 2 / 3


class _Recorded(dict[str, np.ndarray]):
    def __missing__(self, key: str) -> np.ndarray:
        raise SenseGymError(
            f"a rehearsal has only the keys of one number ({', '.join(self)}), not {key!r}: use data.tune"
        )


class Rehearsal:
    """Tries many settings of a scheduler on one recording, without playing more episodes.

    It records the fitting episodes once under random sensing, and estimates any urgency's weighted ICV from
    that. The estimate orders settings well, but is no score to report. Most baselines are tuned this way.

    Args:
        data: What `fit` was handed.
        lasting: Set it for a scheduler that reacts only to changes that outlast many intervals.

    Attributes:
        recording (Recording): The recorded steps, with every key that is a single number.

    Examples:
        >>> import sensegym
        >>> class Wary(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         sensegym.Rehearsal(data).tune(self, gain=[0, 1, 3, 10])
        ...
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0] * (1 + self.gain * obs["cue"][:, 0])
        >>> policy = sensegym.calibrate(Wary, "SenseGym/Switch-Coast-v0", 0.1, episodes=32)
        >>> policy.scheduler.gain > 0
        True
    """

    def __init__(self, data: FittingData, lasting: bool = False) -> None:
        spaces = getattr(data.observation_space, "spaces", {})
        keys = [key for key, space in spaces.items() if space.shape == (1,)]
        episodes = min(data.episodes, -(-RECORDED_STEPS // (data.episode_steps or 1)))
        if not data.has_tolerance:
            episodes = min(episodes, SAMPLED_EPISODES)
        self.recording = data.rollout(episodes=episodes, keys=keys)
        self._data, self._crowding = data, 1.0 if lasting else USUAL_CROWDING
        self._ages = self.recording.obs["age"][..., 0].astype(int)
        self._kept = self.recording.running & (self._ages < LONGEST_PERIODS / data.budget)

    def _peaks(self, values: np.ndarray) -> np.ndarray:
        peaks, continues = values.copy(), self._ages > 1
        for step in range(1, len(peaks)):
            np.maximum(peaks[step], peaks[step - 1], out=peaks[step], where=continues[step])
        return peaks

    @cached_property
    def _additions(self) -> np.ndarray:
        """What coasting through each kept step adds to the senses, the steps and the violated steps."""
        violated = self._peaks(~(self.recording.error <= 1))
        already = np.roll(violated, 1, axis=0) & (self._ages > 1)
        ages = self._ages[self._kept]
        before, after = ages**-self._crowding, (ages + 1) ** -self._crowding
        steps_before, steps_after = ages * before, (ages + 1) * after
        spoiled = steps_after * violated[self._kept] - steps_before * already[self._kept]
        # An episode's end would stop any scheduler's interval too, so only the senses are made up for.
        counts, cut = np.bincount(ages - 1), np.bincount(ages - 1, self.recording.sensed[self._kept])
        uncut = counts[0] * np.cumprod(np.append(1, 1 - cut / counts))
        return np.array([after - before, steps_after - steps_before, spoiled]) / uncut[ages - 1]

    def score(self, urgencies: np.ndarray) -> float:
        """An estimate of the weighted ICV at the budget, from an urgency for each recorded step."""
        _, ranks = np.unique(self._peaks(urgencies)[self._kept], return_inverse=True)
        senses, steps, spoiled = (np.append(0, np.bincount(ranks, each).cumsum()) for each in self._additions)
        budgets, scores = (1 + senses) / (1 + steps), spoiled / (1 + steps)
        return float(np.interp(-self._data.budget, -budgets, scores))

    def urgencies(self, scheduler: Scheduler) -> np.ndarray:
        """What a scheduler says when it is shown the recording, with shape (steps, episodes)."""
        running = Running(scheduler, ALWAYS, self.recording.episodes.seeds)
        urgencies = np.empty(self._ages.shape)
        for step in range(len(urgencies)):
            running.choose(_Recorded({key: values[step] for key, values in self.recording.obs.items()}))
            urgencies[step] = running.urgencies
        return urgencies

    def tune(self, scheduler: Scheduler, **choices: Sequence[Any]) -> None:
        """Set the named attributes of a scheduler to the combination with the best estimate.

        Without a tolerance there are no errors to score, so `FittingData.tune` plays every other value.
        """
        if not self._data.has_tolerance:
            self._data.tune(scheduler, **{name: values[::2] for name, values in choices.items()})
            return

        def score_with(settings: dict[str, Any]) -> float:
            candidate = copy.copy(scheduler)
            vars(candidate).update(settings)
            return self.score(self.urgencies(candidate))

        combinations = [
            dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())
        ]
        vars(scheduler).update(min(combinations, key=score_with))
