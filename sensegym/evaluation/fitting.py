"""The handle through which a scheduler learns before it is scored."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sensegym.core.records import Episodes, Intervals, Recording
from sensegym.core.seeds import Split, episode_seeds
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_count
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.hypothesis_test import Prover
from sensegym.evaluation.recording import record_episodes
from sensegym.evaluation.rollout import get_watchdog_age, run_episodes, run_with_watchdog
from sensegym.evaluation.scoring import match_budget
from sensegym.evaluation.thresholds import ThresholdSearch
from sensegym.scheduling.policy import Policy
from sensegym.scheduling.registry import SchedulerLike, make_scheduler
from sensegym.scheduling.running import Threshold
from sensegym.scheduling.scheduler import CertifiedClock, FittingData, Scheduler, YesNo

SensingPolicy = Policy | SchedulerLike | Callable[[Observation], np.ndarray]

EXPLORING_BUDGET = 0.1  # Where there is no target budget.
MIN_TUNING_EPISODES, TUNING_EPISODES = 32, 256
SCORING_MISS = 0.05  # The share by which a scored run may miss the budget.
TUNING_TOLERANCE = 0.15
PRICING_MARGIN = 0.08
SHORTEST_WINDOW = 16
MAX_SHARED_WIDTH = 32  # Up to this many values a step, one shared rollout records every key.
GUARDING_EPISODES = 8, TUNING_EPISODES  # The fewest and most that measure a clock's mean period.


class _Coin(Scheduler):
    def urgency(self, obs: Observation) -> np.ndarray:
        return self.random()


class _Staggered(Scheduler):
    """A fixed period, at a random phase in each episode."""

    threshold = 1

    def __init__(self, period: int, phases: int) -> None:
        self.period, self.phases = period, phases

    def reset(self, mask: np.ndarray) -> None:
        self._phase: np.ndarray | None = None

    def urgency(self, obs: Observation) -> np.ndarray:
        if self._phase is None:
            self._phase = np.floor(self.random() * self.phases)
        return obs["step"][:, 0] % self.period == self._phase


def _as_scheduler(policy: Any) -> Scheduler:
    return YesNo(policy) if callable(policy) and not isinstance(policy, type) else make_scheduler(policy)


def _anonymous(episodes: Episodes) -> Episodes:
    """With numbers in place of the worlds' seeds."""
    _, clusters = np.unique(episodes.clusters, return_inverse=True)
    return replace(episodes, seeds=np.arange(len(clusters)), clusters=clusters)


class RunnerFittingData(FittingData):
    """`FittingData` on the episodes that `seed` picks from one split of an env."""

    def __init__(
        self,
        env_runner: EnvRunner,
        budget: float | None,
        episodes: int,
        seed: int,
        split: Split,
        watchdog: bool = True,
        alpha: float | None = None,
    ) -> None:
        self.alpha = alpha
        self.budget = EXPLORING_BUDGET if budget is None else budget
        self.episodes = episodes
        self.tuning_episodes = min(episodes, max(episodes // 2, MIN_TUNING_EPISODES), TUNING_EPISODES)
        self.episode_steps = env_runner.world.episode_steps
        self.has_tolerance = env_runner.world.has_tolerance
        self.replays = env_runner.world.replays
        self.task = env_runner.name
        self.settings = env_runner.settings
        self.observation_space = env_runner.observation_space
        self.knowledge = env_runner.world.knowledge()
        self._env_runner = env_runner
        self._seeds = lambda count, start: episode_seeds(seed, split, count, start)
        self._used = self.tuning_episodes
        self._watchdog = watchdog
        self._guarding_seeds = episode_seeds(seed, Split.FIT, int(np.clip(episodes // 4, *GUARDING_EPISODES)))
        self._searches: list[tuple[Prover, Threshold] | None] = []  # None for one that proves nothing.

    @property
    def _watchdog_age(self) -> float:
        return get_watchdog_age(self.budget, self._watchdog)

    def _fresh_seeds(self, episodes: int | None) -> np.ndarray:
        count = self.episodes if episodes is None else check_count("episodes", episodes)
        self._used += count
        return self._seeds(count, self._used - count)

    def _frozen(self, policy: SensingPolicy | None) -> tuple[Scheduler, Threshold]:
        if policy is None:
            return _Coin(), Threshold(1 - self.budget)
        if isinstance(policy, Policy):
            return policy.scheduler, policy.threshold
        scheduler = _as_scheduler(policy)
        if scheduler.threshold is not None:
            return scheduler, Threshold(scheduler.threshold)
        return scheduler, self._search(scheduler).at_most(self.budget, TUNING_TOLERANCE).threshold

    def _search(self, scheduler: Scheduler) -> ThresholdSearch:
        return ThresholdSearch(
            self._env_runner, scheduler, self._seeds(self.tuning_episodes, 0), self._watchdog_age
        )

    def rollout(
        self,
        policy: SensingPolicy | None = None,
        episodes: int | None = None,
        keys: Sequence[str] | None = None,
    ) -> Recording:
        keys = [keys] if isinstance(keys, str) else keys
        (scheduler, threshold), seeds = self._frozen(policy), self._fresh_seeds(episodes)
        # Random and evenly spaced senses are the same whoever asks, so schedulers and budgets share them.
        cache_key, recorded_keys = None, keys
        if self._env_runner.shared and isinstance(scheduler, _Coin | _Staggered):
            shapes = {key: space.shape for key, space in self.observation_space.items()}  # type: ignore[attr-defined]
            widths = {key: shape[0] for key, shape in shapes.items() if len(shape) == 1}
            if sum(widths.values()) <= MAX_SHARED_WIDTH and widths.keys() >= set(keys or ()):
                recorded_keys = None
            cache_key = repr((vars(scheduler), threshold, seeds[0], len(seeds), recorded_keys))
        recording = self._env_runner.get_cached_recording(
            cache_key, lambda: record_episodes(self._env_runner, scheduler, threshold, seeds, recorded_keys)
        )
        obs = {
            key: values
            for key, values in recording.obs.items()
            if keys is None or key in ("age", "cue", *keys)
        }
        return replace(recording, obs=obs, episodes=_anonymous(recording.episodes))

    def totals(self, policy: SensingPolicy, episodes: int | None = None) -> Episodes:
        return _anonymous(run_episodes(self._env_runner, *self._frozen(policy), self._fresh_seeds(episodes)))

    def windows(self, horizon: int | None = None) -> Intervals:
        deadline = SHORTEST_WINDOW if horizon is None else check_count("horizon", int(horizon))
        while True:
            phases = min(deadline + 1, (self.episode_steps or math.inf) - 1)
            windows = self.rollout(_Staggered(deadline + 1, int(phases)), keys=()).intervals()
            follows = np.diff(windows.episode) == 0
            kept = (windows.coasted == deadline) | ~np.append(follows, False)
            if self.knowledge.get("reset_fraction"):  # No deadline could save an inherited violation.
                kept[1:] &= ~follows | np.isinf(windows.first_violation[:-1])
            windows = Intervals(**{name: column[kept] for name, column in vars(windows).items()})
            if (
                horizon
                or windows.coasted.max() < deadline
                or np.isfinite(windows.first_violation).mean() >= 0.5
            ):
                return windows
            deadline *= 2

    def _guarded(self, scheduler: Scheduler, level: float) -> Threshold:
        """The level with its watchdog, which a few fitting episodes set, so that no proof depends on it."""
        if not self._watchdog:
            return Threshold(level)
        return run_with_watchdog(self._env_runner, scheduler, level, self._guarding_seeds, None, True)[0]

    def certified_level(self, clock: CertifiedClock, levels: Iterable[float]) -> float:
        unseen = not self._searches and (self._used == self.tuning_episodes or not self.replays)
        prover = Prover(self._env_runner, self._fresh_seeds(None), clock.alpha)
        passed = prover.last_to_pass(clock, (self._guarded(clock, float(level)) for level in levels))
        self._searches.append((prover, passed) if unseen else None)
        return passed.level

    def certified_policy(self, clock: CertifiedClock) -> Policy:
        """Freeze a clock at the level that its `certify` returns, with a proof if it passes the test."""
        level = float(clock.certify(self))
        match self._searches:
            case [(prover, passed)] if passed.level == level and prover.alpha == clock.alpha:
                return prover.policy(clock, passed)
        # The level was chosen in some other way, so it is tested alone, on episodes that had no part in that.
        threshold = self._guarded(clock, level)
        policy = Prover(self._env_runner, self._fresh_seeds(None), clock.alpha).policy(clock, threshold)
        return Policy(clock, threshold, policy.budget) if self.replays else policy

    def score(self, policy: SensingPolicy) -> float:
        scheduler = None if isinstance(policy, Policy) else _as_scheduler(policy)
        if scheduler is not None and scheduler.threshold is None:
            search = self._search(scheduler)
            run = search.near(self.budget, SCORING_MISS).episodes
            # Close to the budget, a score goes about inversely with it.
            close = abs(run.budget / self.budget - 1) <= SCORING_MISS
            run, factor = (
                (run, run.budget / self.budget)
                if close
                else (match_budget(search.bracket(self.budget), self.budget), 1)
            )
        else:
            scheduler, threshold = self._frozen(policy)
            threshold = threshold._replace(watchdog=min(threshold.watchdog, self._watchdog_age))
            played = run_episodes(
                self._env_runner, scheduler, threshold, self._seeds(self.tuning_episodes, 0)
            )
            run, factor = match_budget([played], self.budget), 1
        if self.has_tolerance:
            return factor * run.weighted_icv
        return -float(run.outcomes.get("success", run.outcomes["return"])[:, 0].mean())

    def shadow_price(self, scheduler: Scheduler) -> tuple[float, float]:
        self._env_runner.require_errors("a shadow price")
        search = self._search(scheduler)
        lazy = search.at_most((1 - PRICING_MARGIN) * self.budget, TUNING_TOLERANCE)
        eager = search.at_most(
            min((1 + PRICING_MARGIN) * self.budget / (1 - TUNING_TOLERANCE), 1), TUNING_TOLERANCE
        )
        levels = [trial.threshold.level for trial in (lazy, eager)]
        if lazy.budget >= eager.budget or not np.isfinite(levels).all():
            return levels[0], 0.0
        saved = lazy.episodes.weighted_icv - eager.episodes.weighted_icv
        level = float(np.interp(self.budget, [lazy.budget, eager.budget], levels))
        return level, saved / (eager.budget - lazy.budget)

    def tune(self, scheduler: Scheduler, **choices: Sequence[Any]) -> None:

        def score_with(values: tuple[Any, ...]) -> float:
            candidate = copy.copy(scheduler)
            vars(candidate).update(zip(choices, values, strict=True))
            return self.score(candidate)

        combinations = list(itertools.product(*choices.values()))
        if not combinations:
            raise SenseGymError(f"tune needs at least one value for each of {', '.join(choices)}")
        best = min(combinations, key=score_with) if len(combinations) > 1 else combinations[0]
        vars(scheduler).update(zip(choices, best, strict=True))
