"""The least budget at which any scheduler can be certified.

A few trials on fitting episodes estimate that budget. Thresholds that step down past it are interpolated
between those trials, and the calibration episodes then test them in order.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from sensegym.core.seeds import Split, episode_seeds
from sensegym.core.world import Observation
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import (
    EXPLORING_BUDGET,
    MIN_TUNING_EPISODES,
    TUNING_EPISODES,
    RunnerFittingData,
)
from sensegym.evaluation.hypothesis_test import Prover, guaranteed_ratios
from sensegym.evaluation.rollout import get_watchdog_age, run_with_watchdog
from sensegym.evaluation.thresholds import ThresholdSearch, Trial
from sensegym.scheduling.policy import Policy
from sensegym.scheduling.running import ALWAYS, Threshold
from sensegym.scheduling.scheduler import Scheduler
from sensegym.stats.guarantee import headroom

# Periods to test, in strides from the estimate: far apart while a pass is nearly sure, then close.
OFFSETS = (-24, -12, -7, -4.5, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6.5, 8)
LATER_OFFSET = 2
STRIDE = 0.6  # In log periods, over the root of the episodes: about the noise of the limit itself.
STRIDE_RANGE = 0.015, 0.06
SAFE_SHARE = 0.25  # Of the estimate: the first period tested.
OVERSHOOT = 1.12  # A trial aims this far past the estimate, so that two of them enclose it.
NARROW, MAX_NARROWINGS = 1.45, 3  # The ratio of two trials' periods that is close enough to interpolate.
USUAL_GAIN = 1.4  # A first guess at a scheduler's period, in those of a plain clock.
REFIT_RATIO = 1.6  # A scheduler fitted for a budget this far from the estimated one is fitted again.
MAX_PERIOD = 1e6


class _Clock(Scheduler):
    def urgency(self, obs: Observation) -> np.ndarray:
        return obs["age"][:, 0]


class _Ladder(ThresholdSearch):
    """A fitted scheduler's thresholds by mean period, each with its watchdog, from fitting episodes."""

    def __init__(self, scheduler: Scheduler, env_runner: EnvRunner, seeds: np.ndarray, guarded: bool) -> None:
        super().__init__(env_runner, scheduler, seeds, math.inf)
        self._guarded = guarded

    def _trial(self, period: float) -> Trial:
        self.watchdog = get_watchdog_age(1 / period, self._guarded)
        return self.attempt(1 / period)

    def estimate(self, prover: Prover, aim: float) -> float:
        """About the longest period that would pass on as many episodes as the prover has."""
        # Each is a log period and the log of its headroom, which falls about twice as fast.
        passed: tuple[float, float] | None = None
        failed: tuple[float, float] | None = None
        narrowings = 0
        while not (passed and failed) or narrowings < MAX_NARROWINGS:
            narrowings += bool(passed and failed)
            episodes = self._trial(aim).episodes
            room = math.log(headroom(guaranteed_ratios(episodes), prover.alpha, len(prover.seeds)))
            point = -math.log(episodes.budget), room
            if room > 0:
                passed = max(point, passed or point)
            else:
                failed = min(point, failed or point)
            if passed and failed:
                width, share = failed[0] - passed[0], passed[1] / (passed[1] - failed[1])
                estimate = math.exp(passed[0] + share * width)
                if width <= math.log(NARROW):
                    break
                aim = estimate * (OVERSHOOT if share < 0.5 else 1 / OVERSHOOT)
            elif passed:
                estimate = 1 / episodes.budget
                aim = max(aim, estimate) * math.exp(room / 2) * OVERSHOOT
                if episodes.totals["senses"].max() == 1 or aim > MAX_PERIOD:
                    break
            elif aim > 1:
                aim = max(min(aim, 1 / episodes.budget) * math.exp(room / 2) / OVERSHOOT, 1)
            else:
                return 1.0
        return estimate

    def _threshold(self, period: float) -> Threshold:
        if all(trial.budget > 1 / period for trial in self.trials):
            self._trial(period * OVERSHOOT**2)
        self._streak = 0
        threshold = self._guess(1 / period, self.trials)
        return threshold._replace(watchdog=get_watchdog_age(1 / period, self._guarded))

    def thresholds(self, estimate: float, episodes: int) -> Iterator[Threshold]:
        """Ever lazier ones. They are made as they are asked for, but from fitting episodes alone."""
        stride = float(np.clip(STRIDE / math.sqrt(episodes), *STRIDE_RANGE))
        offsets = itertools.chain(OFFSETS, itertools.count(OFFSETS[-1] + LATER_OFFSET, LATER_OFFSET))
        shares = (share for offset in offsets if (share := math.exp(stride * offset)) > SAFE_SHARE)
        last = ALWAYS
        for share in itertools.chain([SAFE_SHARE], shares):
            if (period := share * estimate) > MAX_PERIOD:
                return
            if period > 1 and (threshold := self._threshold(period)) > last:
                yield (last := threshold)


def cheapest_certificate(
    scheduler: Scheduler, env_runner: EnvRunner, alpha: float, episodes: int, seed: int, watchdog: bool
) -> Policy:
    """Fit in place, and freeze. A fixed policy is tested at its own threshold alone, and may not pass."""
    prover = Prover(env_runner, episode_seeds(seed, Split.THRESHOLD, episodes), alpha)
    trial_episodes = min(episodes, max(episodes // 3, MIN_TUNING_EPISODES), TUNING_EPISODES)
    seeds = episode_seeds(seed, Split.FIT, trial_episodes)
    longest = (env_runner.world.episode_steps or math.inf) / 2
    period = min(1 / EXPLORING_BUDGET, longest)
    learns = type(scheduler).fit is not Scheduler.fit
    if learns:
        clock = _Ladder(_Clock(), env_runner, seeds[: max(len(seeds) // 2, MIN_TUNING_EPISODES)], watchdog)
        period = min(USUAL_GAIN * clock.estimate(prover, period), longest)
    for _ in range(2):
        data = RunnerFittingData(env_runner, 1 / period, episodes, seed, Split.FIT, watchdog, alpha)
        scheduler.fit(data.budget, data)
        if scheduler.threshold is not None:
            threshold, _ = run_with_watchdog(
                env_runner, scheduler, scheduler.threshold, seeds, None, watchdog
            )
            return prover.policy(scheduler, threshold)
        ladder = _Ladder(scheduler, env_runner, seeds, watchdog)
        period = ladder.estimate(prover, 1 / data.budget)
        if not learns or 1 / REFIT_RATIO < period * data.budget < REFIT_RATIO:
            break
    return prover.laziest_policy(scheduler, ladder.thresholds(period, len(prover.seeds)))
