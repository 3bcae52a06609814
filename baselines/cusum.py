import itertools
from collections.abc import Iterable

import numpy as np

import sensegym
from sensegym.toolkit import DeliveryQueue, check_positive, check_range, pair_residuals

GAINS = (0.03, 0.06, 0.1, 0.2, 0.4, 0.8)
MEMORIES = ((0.4, 3.0), (0.0, 10.0), (1.0, 10.0))  # Allowance, and the ceiling of the statistic.
MONITOR_TUNINGS = ((0.03, 0.25), (0.5, 1.0))  # Gain and allowance: for slow drifts, and for sudden surprises.
FREE_GAINS = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0)
FREE_ALLOWANCES = (0.25, 1.0, 2.0)  # Standard deviations of `free_residual`.
FREE_CEILING = 20.0
FREE_RETENTIONS = (0.0, 0.5, 1.0)  # The share of the free statistic that outlasts a sense.
SMALLEST_RESIDUAL, LARGEST_RESIDUAL = 0.01, 100.0  # Tolerances.
QUIET_MONITOR = np.sqrt(2 / np.pi)  # The mean size of a monitor that reads only its own noise.


def log_residual(residuals: np.ndarray) -> np.ndarray:
    return np.log(np.fmin(residuals, LARGEST_RESIDUAL) + SMALLEST_RESIDUAL)


@sensegym.register_scheduler("cusum")
class Cusum(sensegym.Scheduler):
    """Senses more often while recent senses have revealed surprisingly large errors.

    The urgency is age * (1 + `gain` * S). Each delivery sets S to max(0, S + z - `allowance`), up to a
    fitted ceiling, where z is the log residual, standardised for the length of the interval that it measured.
    Where a task has a free monitor, as HazardCart does, z is that signal's excess on every step, and a sense
    clears S.

    With free keys, a second such statistic accumulates the standardised `free_residual` on every step, and
    is added to S. Its gain, its allowance and the share of it that outlasts a sense are fitted.

    Args:
        gain: How much S speeds the clock up. By default it is fitted, from 0.03 to 0.8.
        allowance: The surprise that is let pass. By default it is fitted, from 0 to 1.
    """

    ceiling = 10.0  # Without one, a run of surprises would never be forgotten.
    delay = 0
    free_gain = 0.0

    def __init__(self, gain: float | None = None, allowance: float | None = None) -> None:
        self.gain = gain if gain is None else check_positive("gain", gain)
        self.allowance = allowance if allowance is None else check_range("allowance", allowance, low=0)
        self.tuning = self._tunings(MONITOR_TUNINGS)[0]

    def _tunings(self, usual: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
        """The usual gains and allowances, each replaced where one was given."""
        tunings = (
            (self.gain or gain, allowance if self.allowance is None else self.allowance)
            for gain, allowance in usual
        )
        return list(dict.fromkeys(tunings))

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        self.monitor_key = data.knowledge.get("monitor_key")
        self.delay, self.free_gain = data.knowledge.get("delay", 0), 0.0
        if self.monitor_key:
            data.tune(self, tuning=self._tunings(MONITOR_TUNINGS))
            return
        rehearsal = sensegym.Rehearsal(data, lasting=True)
        steps = rehearsal.recording
        measured, errors = steps.running, steps.error
        if self.delay:  # `error` is that of `delay` steps after the request, so it exceeds the residual.
            requested, residuals = pair_residuals(steps, self.delay)
            if requested.any():
                measured, errors = requested, residuals
        log_ages = np.log(steps.obs["age"][measured, 0], dtype=float)
        residuals = log_residual(errors[measured])
        design = np.column_stack([np.ones_like(log_ages), log_ages])
        self.intercept, self.slope = line = np.linalg.lstsq(design, residuals)[0]
        self.spread = max(np.std(residuals - design @ line), 1e-6)

        ages, scores = steps.obs["age"][..., 0], {}
        for usual_allowance, ceiling in MEMORIES:
            tunings = self._tunings((gain, usual_allowance) for gain in GAINS)
            # The urgency is linear in the gain, so one replay serves every gain.
            self.tuning, self.ceiling = (1.0, tunings[0][1]), ceiling
            haste = rehearsal.urgencies(self) - ages
            for gain, allowance in tunings:
                scores[(gain, allowance), ceiling] = rehearsal.score(ages + gain * haste)
        self.tuning, self.ceiling = min(scores, key=scores.__getitem__)
        if "free_residual" in steps.obs:
            self._fit_free_statistic(rehearsal)

    def _fit_free_statistic(self, rehearsal: sensegym.Rehearsal) -> None:
        steps = rehearsal.recording
        free_residuals = steps.obs["free_residual"][steps.running].astype(float)
        self.free_mean, self.free_spread = free_residuals.mean(), max(free_residuals.std(), 1e-9)
        base_urgencies, scores = rehearsal.urgencies(self), {}
        for memory in itertools.product(FREE_ALLOWANCES, FREE_RETENTIONS):
            self.free_gain, self.free_memory = 1.0, memory
            increase = rehearsal.urgencies(self) - base_urgencies
            for gain in FREE_GAINS:
                scores[gain, memory] = rehearsal.score(base_urgencies + gain * increase)
        self.free_gain, self.free_memory = min(scores, key=scores.__getitem__)

    def reset(self, mask: np.ndarray) -> None:
        if mask.all():
            self.statistic, self.free_statistic = np.zeros((2, len(mask)))
            self._deliveries = DeliveryQueue(len(mask), self.delay)
        self.statistic[mask] = self.free_statistic[mask] = 0
        self._deliveries.reset(mask)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        (gain, allowance), age = self.tuning, obs["age"][:, 0]
        if self.monitor_key:
            self._add(slice(None), np.abs(obs[self.monitor_key][:, 0]) - QUIET_MONITOR - allowance)
            self.statistic[age == 1] = 0
        else:
            delivered, interval_lengths = self._deliveries.update(age, age)
            rows = delivered.nonzero()[0]
            expected = self.intercept + self.slope * np.log(interval_lengths[rows], dtype=float)
            self._add(rows, (log_residual(obs["residual"][rows, 0]) - expected) / self.spread - allowance)
        if self.free_gain:
            self._update_free_statistic(age, obs["free_residual"][:, 0])
        return age * (1 + gain * self.statistic + self.free_gain * self.free_statistic)

    def _update_free_statistic(self, age: np.ndarray, free_residual: np.ndarray) -> None:
        allowance, retention = self.free_memory
        excess = (free_residual - self.free_mean) / self.free_spread - allowance
        statistic = np.clip(self.free_statistic + excess, 0, FREE_CEILING)
        self.free_statistic = np.where(age == 1, retention * statistic, statistic)

    def _add(self, rows: np.ndarray | slice, excess: np.ndarray) -> None:
        self.statistic[rows] = np.minimum(np.maximum(self.statistic[rows] + excess, 0), self.ceiling)
