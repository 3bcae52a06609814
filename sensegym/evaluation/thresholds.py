"""The search for thresholds that spend a budget. It reads urgencies and sense counts, and never an error.

Write P = 1 / budget for the mean period, and call the highest urgency of an interval so far its *peak*. A
threshold ends an interval at the first peak that reaches it. So if a run had N intervals, and C(level) of
its coasting steps had a peak below some level, then lowering the threshold to that level gives about

    P(level) = 1 + C(level) / N.

The period is linear in the rank of the level among the peaks, whatever the urgency's scale. Between an eager
trial and a lazy one, the next level is therefore the quantile of the lazy one's peaks at

    share = (P_aim - P_eager) / (P_lazy - P_eager),

which is regula falsi. A threshold breaks ties by pace, so a peak is the pair (urgency, pace). It is held as a
complex number, which numpy orders in just that way.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from sensegym.core.records import Episodes
from sensegym.core.rollout import Batch
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.rollout import run_episodes
from sensegym.evaluation.scoring import add_adjustments, cluster_ratio, match_budget
from sensegym.scheduling.running import ALWAYS, Running, Threshold, clone_scheduler
from sensegym.scheduling.scheduler import Scheduler

MAX_TRIALS, NEAR_TRIALS = 14, 6
SAMPLED_EPISODES, SAMPLED_PEAKS = 256, 1_000_000
PROBED_SHARE = 0.2
ROUNDING = 1e-9
# Between budgets that miss the target by the shares u and o, the chord runs above a frontier S ~ budget^-k
# by k (k + 1) u o / 2 of the score. So each may miss by 1 / sqrt(episodes): far below the score's own noise.
MIN_MISS, MAX_MISS = 0.03, 0.07
USUAL_TRIALS, LATE_WIDENING = 3, 1.6  # After these trials noise or ties are in the way, and more is allowed.
# The bracketing runs are too close to show the frontier's slope through their noise. So two more, on the
# first episodes, aim at budget * SLOPE_FACTOR and budget / SLOPE_FACTOR. A miss is measured in log(budget).
SLOPE_FACTOR, MAX_SLOPE_MISS, MAX_SLOPE_RUNS = 1.4, 0.2, 2
MIN_SLOPE_EPISODES, MAX_SLOPE_EPISODES = 128, 1000


def check_reachable(budget: float, episode_steps: float) -> None:
    if budget * episode_steps < 1 - ROUNDING:
        raise SenseGymError(
            f"budget {budget:g} is below 1/T = {1 / episode_steps:.4g}: episodes last {episode_steps:.4g} "
            "steps, and the reset is always a sense"
        )


class _Peaks:
    """Watches a rollout, and keeps the peak of each coasting step of its first episodes."""

    def __init__(self) -> None:
        self._kept, self._room = [np.zeros(0, complex)], SAMPLED_PEAKS
        self._rows = SAMPLED_EPISODES
        self._playing: np.ndarray | None = None

    def __call__(self, batch: Batch, running: Running, obs: Observation | None) -> None:
        if self._rows <= 0 or self._room <= 0:
            return
        if self._playing is None:
            self._peaks = np.full(min(self._rows, running.rows), -np.inf)
        else:
            sensed = running.choices[: self._rows]
            pairs = running.urgencies[: self._rows] + 1j * running.paces[: self._rows]
            self._peaks = np.where(sensed, -np.inf, np.maximum(self._peaks, pairs))
            self._kept.append(self._peaks[self._playing & ~sensed])
            self._room -= len(self._kept[-1])
        if obs is None:
            self._rows, self._playing = self._rows - running.rows, None
        else:
            self._playing = batch.get_running()[: self._rows]

    def sorted(self) -> np.ndarray:
        return np.sort(np.concatenate(self._kept))


@dataclass(frozen=True)
class Trial:
    threshold: Threshold
    episodes: Episodes
    peaks: np.ndarray

    @property
    def budget(self) -> float:
        return self.episodes.budget


class ThresholdSearch:
    """Tries thresholds on the same episodes each time, with the watchdog at the age `watchdog`."""

    def __init__(
        self, env_runner: EnvRunner, scheduler: Scheduler, seeds: np.ndarray, watchdog: float
    ) -> None:
        self.env_runner, self.scheduler, self.seeds, self.watchdog = env_runner, scheduler, seeds, watchdog
        self.trials: list[Trial] = []
        self._few_seeds = seeds[: min(math.ceil(PROBED_SHARE * len(seeds)), SAMPLED_EPISODES)]
        self._probes: dict[float, Trial] = {}
        self._streak = 0  # How many trials in a row overspent their aim; negative if they underspent it.

    def _play(self, threshold: Threshold, seeds: np.ndarray) -> Trial:
        peaks, threshold = _Peaks(), threshold._replace(watchdog=self.watchdog)
        episodes = run_episodes(self.env_runner, clone_scheduler(self.scheduler), threshold, seeds, peaks)
        return Trial(threshold, episodes, peaks.sorted())

    def _try(self, threshold: Threshold) -> Trial:
        for trial in self.trials:
            if trial.threshold == threshold._replace(watchdog=self.watchdog):
                return trial
        self.trials.append(self._play(threshold, self.seeds))
        return self.trials[-1]

    def _probe(self) -> Trial:
        """The lazy end of every search: a few episodes in which only the watchdog senses."""
        if self.watchdog not in self._probes:
            self._probes[self.watchdog] = self._play(Threshold(math.inf), self._few_seeds)
        return self._probes[self.watchdog]

    def _grain(self) -> float:
        """1 / T while every episode has T steps and spends alike, since budgets are then its multiples."""
        totals = [trial.episodes.totals for trial in self.trials or [self._probe()]]
        alike = all(np.ptp(each["senses"]) == np.ptp(each["played_steps"]) == 0 for each in totals)
        return 1 / totals[0]["played_steps"][0] if alike else 0.0

    def _guess(self, aim: float, trials: list[Trial], streak: int = 0) -> Threshold:
        """Regula falsi between the nearest of `trials` on either side of the budget `aim`."""
        ordered = sorted(trials, key=lambda trial: trial.threshold)
        eagers = [trial for trial in ordered if trial.budget > aim + ROUNDING]
        eager, eager_period = (eagers[-1].threshold, 1 / eagers[-1].budget) if eagers else (ALWAYS, 1.0)
        lazies = [trial for trial in ordered if trial.budget < aim - ROUNDING and trial.threshold > eager]
        lazy = lazies[0] if lazies else self._probe()
        # The Illinois rule: after two misses on one side, each further one leans harder to the other.
        lean = 4.0 ** (streak - np.clip(streak, -2, 2))
        too_short, too_long = lean * (1 / aim - eager_period), 1 / lazy.budget - 1 / aim
        peaks = lazy.peaks[np.searchsorted(lazy.peaks, complex(eager.level, eager.pace), "right") :]
        if too_long <= 0 or not len(peaks):
            return lazy.threshold
        peak = peaks[int(too_short / (too_short + too_long) * (len(peaks) - 1))]
        # A plain clock always ties, and the pace 1 / aim then spends evenly. So that pace goes first.
        even = Threshold(float(peak.real), 1 / aim)
        untried = all(trial.threshold.level != even.level for trial in self.trials)
        always_ties = np.ptp(self._probe().peaks.real) == 0
        if (untried or always_ties or self._grain()) and eager[:2] < even[:2] < lazy.threshold[:2]:
            return even
        return even._replace(pace=float(peak.imag))

    def attempt(self, aim: float) -> Trial:
        """One more trial, at the best guess for the budget `aim`. With no new guess, it is an old one."""
        if aim >= 1:
            return self._try(ALWAYS)
        # The probe alone can mislead by half, so the first guess is corrected on its few episodes.
        known = self.trials or [self._play(self._guess(aim, []), self._few_seeds)]
        threshold = self._guess(aim, known, self._streak)
        trial = self._try(threshold if self.trials else threshold._replace(pace=1 / aim))
        side = 1 if trial.budget > aim else -1
        self._streak = self._streak + side if self._streak * side > 0 else side
        return trial

    def _nearest(self, budget: float, side: int) -> tuple[Trial | None, float]:
        """The closest trial at or under (-1) or over (1) a budget, and the share by which it misses."""
        misses = [(trial, side * (trial.budget / budget - 1)) for trial in self.trials]
        on_side = [(trial, miss if miss > ROUNDING else 0.0) for trial, miss in misses if miss > -ROUNDING]
        return min(on_side, key=lambda pair: pair[1], default=(None, math.inf))

    def _approach(self, budget: float, side: int, distance: float) -> bool:
        """Aim to miss `budget` by the share `distance` on one side, and say whether that was a new trial."""
        aim, count = budget * (1 + side * distance), len(self.trials)
        if grain := self._grain():
            aim = max(side * math.ceil(side * budget / grain - ROUNDING), 1) * grain
        if not any(math.isclose(trial.budget, aim) for trial in self.trials):
            self.attempt(aim)
        return count < len(self.trials) < MAX_TRIALS

    def _settled(self, budget: float, side: int) -> Trial:
        """The closest trial on one side; failing that, the laziest or the most eager threshold of all."""
        trial = self._nearest(budget, side)[0] or self._try(Threshold(-side * math.inf))
        if side < 0 and trial.budget > budget:
            check_reachable(budget, trial.episodes.totals["steps"].mean())
        return trial

    def at_most(self, budget: float, shortfall: float) -> Trial:
        """A trial that spends `budget`, less at most the share `shortfall` where that is possible."""
        while self._nearest(budget, -1)[1] > shortfall and self._approach(budget, -1, shortfall / 2):
            pass
        return self._settled(budget, -1)

    def near(self, budget: float, miss: float) -> Trial:
        """A trial that misses `budget` either way by at most the share `miss`, if a few tries get there."""
        for _ in range(NEAR_TRIALS):
            if abs((trial := self.attempt(budget)).budget / budget - 1) <= miss:
                return trial
        return min(self.trials[-NEAR_TRIALS:], key=lambda trial: abs(trial.budget / budget - 1))

    def bracket(self, budget: float) -> list[Episodes]:
        """Runs at or under and at or over `budget`, close enough to interpolate between."""
        while True:
            allowed = min(max(len(self.seeds) ** -0.5, MIN_MISS), MAX_MISS)
            allowed *= LATE_WIDENING if len(self.trials) > USUAL_TRIALS else 1
            under, over = (self._nearest(budget, side)[1] for side in (-1, 1))
            if min(under, over) == 0 or max(under, over) <= allowed:
                break
            if not self._approach(budget, -1 if under >= over else 1, allowed / 2):
                break
        return [self._settled(budget, side).episodes for side in (-1, 1)]

    def _find_slope_run(self, aim: float, count: int) -> Episodes:
        """A run of the first `count` episodes near the budget `aim`, from a trial if one is near enough."""
        trials = [replace(trial, episodes=trial.episodes.select(slice(count))) for trial in self.trials]

        def compute_miss(trial: Trial) -> float:
            return abs(math.log(trial.budget / aim))

        for _ in range(MAX_SLOPE_RUNS):
            if min(map(compute_miss, trials)) <= MAX_SLOPE_MISS:
                break
            threshold = self._guess(aim, trials)._replace(watchdog=self.watchdog)
            if any(trial.threshold == threshold for trial in trials):
                break
            trials.append(self._play(threshold, self.seeds[:count]))
        return min(trials, key=compute_miss).episodes

    def match_budget(self, budget: float) -> Episodes:
        """Interpolate to `budget`, with the adjustments for a threshold that depends on these episodes."""
        matched = match_budget(self.bracket(budget), budget)
        senses, steps = cluster_ratio(matched, "budget")
        if abs(matched.budget - budget) > ROUNDING or np.allclose(senses, budget * steps, rtol=ROUNDING):
            return matched  # The threshold is at an extreme, or every episode spends alike.
        count = int(np.clip(PROBED_SHARE * len(self.seeds), MIN_SLOPE_EPISODES, MAX_SLOPE_EPISODES))
        count = min(count, math.ceil(len(self.seeds) / 2))  # Both runs together cost at most one pass.
        center = matched.select(slice(count)).budget
        lazy = self._find_slope_run(center / SLOPE_FACTOR, count)
        eager = self._find_slope_run(min(center * SLOPE_FACTOR, 1), count)
        return add_adjustments(matched, lazy, eager) if lazy.budget < eager.budget else matched
