"""The one scoring function: from per-episode totals to a result at a matched budget."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from sensegym.core.records import Episodes
from sensegym.errors import check_choice
from sensegym.scheduling.registry import is_pretrained, scheduler_name
from sensegym.scheduling.scheduler import Scheduler
from sensegym.stats.bounds import BOUNDS, by_cluster, interval, ratio_influence
from sensegym.stats.paired import Ratio

VALIDITY_LINE = 0.15
"""The paper's pre-registered limit on an upper bound."""

# Each share's numerator and denominator among the totals.
SHARES = {
    "weighted_icv": ("violated_interval_steps", "steps"),
    "icv": ("violated_intervals", "intervals"),
    "eventful_icv": ("violated_eventful_intervals", "eventful_intervals"),
    "violated_time": ("violated_steps", "steps"),
}
RATIOS = SHARES | {"budget": ("senses", "played_steps"), "lost_time": ("lost_steps", "steps")}
# The fields of a result that every release has stored.
REQUIRED_FIELDS = (
    *("scheduler", "env", "episodes", "target_budget", "budget", "outcomes", "certified", "overspent"),
    *("weighted_icv", "weighted_icv_u95", "icv", "icv_u95", "eventful_icv", "eventful_icv_u95"),
    "violated_time",
)


@dataclass(frozen=True)
class Result:
    """One scheduler's figures on the test episodes.

    Without a tolerance there are no violations to count, and their shares are NaN.

    The default upper bound takes episodes as its unit, and a recording counts once however often it is
    replayed. To the K episodes that have an interval to count, it adds a fully violated one of average size.
    With numerators v and denominators n, let m = Σv / Σn and s² = (K + 1) / (K + 2) · Σ(v - m n)² / (Σn)².
    The bound is the 0.95 quantile of the Beta distribution with mean m and variance s². For equal
    all-or-nothing episodes that is Clopper-Pearson, and with no violations it is 1 - 0.05^(1/K).

    At a matched budget, the threshold is found on the test episodes. Each v then includes its episode's
    effect on that threshold, in the default bound, in `interval` and in paired tests.

    Attributes:
        scheduler: The scheduler's name.
        env: The task's name.
        episodes: The number of test episodes.
        target_budget: The budget that was asked for, if any.
        budget: The senses per step that were spent.
        weighted_icv: The share of steps that lie in violated intervals. Ranks are by this.
        weighted_icv_u95: Its upper bound.
        icv: The share of intervals that are violated. For a fixed period it equals the weighted ICV.
        icv_u95: Its upper bound.
        eventful_icv: The event ICV: the ICV of the intervals that the task's rare event struck. It is None
            if no event occurred.
        eventful_icv_u95: Its upper bound.
        violated_time: The share of steps that are violations.
        lost_time: The share of steps whose error is above 5 tolerances.
        longest_coast: The most steps that any test episode went without a sense.
        forced_sense_fraction: Of the senses after each episode's reset, the share that the scheduler did not
            choose: those that the watchdog forced, or a chunk that ran out.
        outcomes: The task's own results, such as return or goals reached.
        pretrained: Whether the scheduler brought weights that it did not learn from its fitting episodes.
        certified: Whether a certificate holds for this run.
        guarantee: What that certificate proves, in words, or None.
        overspent: Whether it passed the budget. The excess has then been counted as violated.
        per_episode: The episodes' `seeds`, and each one's `totals` and `outcomes`.

    Examples:
        >>> import sensegym
        >>> result = sensegym.evaluate("uniform", "SenseGym/Switch-Coast-v0", budget=0.1, episodes=20)
        >>> low, high = result.interval("weighted_icv")
        >>> low <= result.weighted_icv <= high
        True
    """

    scheduler: str
    env: str
    episodes: int
    target_budget: float | None
    budget: float
    weighted_icv: float
    weighted_icv_u95: float
    icv: float
    icv_u95: float
    eventful_icv: float | None
    eventful_icv_u95: float | None
    violated_time: float
    lost_time: float
    longest_coast: int
    forced_sense_fraction: float
    outcomes: dict[str, float]
    pretrained: bool
    certified: bool
    guarantee: str | None
    overspent: bool
    per_episode: Episodes = field(repr=False, compare=False)

    @property
    def valid(self) -> bool:
        """Whether the upper bounds of the weighted ICV and the ICV are both at most the paper's 0.15."""
        return max(self.weighted_icv_u95, self.icv_u95) <= VALIDITY_LINE

    def figure(self, name: str) -> float:
        """A share, the budget or an outcome, by its name."""
        figures = {ratio: getattr(self, ratio) for ratio in RATIOS} | self.outcomes
        known = {key: value for key, value in figures.items() if value is not None and not math.isnan(value)}
        return known[check_choice("metric", name, known)]

    def interval(self, name: str = "weighted_icv") -> tuple[float, float]:
        """A two-sided 95% interval for that figure, over episodes."""
        self.figure(name)
        episodes = self.per_episode
        columns = *_get_columns(episodes, name), episodes.get_adjustments(name)
        return interval(*by_cluster(episodes.clusters, *columns))

    def to_dict(self) -> dict[str, Any]:
        """Everything but the per-episode totals, ready for JSON."""
        plain = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        return {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for name, value in plain.items()
        }


def restore_result(stored: dict[str, Any], episodes: Episodes) -> Result:
    """Build a result from a file's fields. One that `Result` gained after the file was written is None."""
    optional = (item.name for item in fields(Result) if item.name not in REQUIRED_FIELDS)
    values: dict[str, Any] = dict.fromkeys(optional) | stored | {"per_episode": episodes}
    return Result(**values)


def _get_columns(episodes: Episodes, name: str) -> Ratio:
    """Each episode's numerator and denominator, for one of `RATIOS` or for an outcome."""
    if name in RATIOS:
        numerator, denominator = RATIOS[name]
        return episodes.totals[numerator], episodes.totals[denominator]
    return episodes.outcomes[name][:, 0], episodes.outcomes[name][:, 1]


def cluster_ratio(
    episodes: Episodes, name: str = "weighted_icv", *, adjusted: bool = True, flat: bool = False
) -> Ratio:
    """The numerators and denominators of one of `RATIOS`, or of an outcome.

    If `adjusted`, the numerators include the episodes' adjustments, as bounds and tests need. With `flat`,
    those are taken at the flat end of their slope's error bar.
    """
    numerators, denominators = _get_columns(episodes, name)
    if adjusted:
        scale = episodes.flat_scales.get(name, 1.0) if flat else 1.0
        numerators = numerators + scale * episodes.get_adjustments(name)
    numerators, denominators = by_cluster(episodes.clusters, numerators, denominators)
    return numerators, denominators


def _mix(sparing: Episodes, spending: Episodes, weight: float) -> Episodes:
    """The expected totals of tossing a coin per episode, which picks `spending` with chance `weight`."""

    def blend(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: first[name] + weight * (second[name] - first[name]) for name in first}

    sparing, spending = sparing.with_outcomes(spending.outcomes), spending.with_outcomes(sparing.outcomes)
    totals, outcomes = blend(sparing.totals, spending.totals), blend(sparing.outcomes, spending.outcomes)
    longest_coast = max(sparing.longest_coast, spending.longest_coast)
    return replace(sparing, totals=totals, outcomes=outcomes, longest_coast=longest_coast)


def _charge(episodes: Episodes, affordable: float) -> Episodes:
    """Count all but the `affordable` share of every episode as violated."""
    totals = dict(episodes.totals)
    for violated, whole in SHARES.values():
        totals[violated] = totals[whole] - affordable * (totals[whole] - totals[violated])
    return replace(episodes, totals=totals)


def match_budget(runs: Sequence[Episodes], budget: float | None) -> Episodes:
    """Interpolate runs on the same episodes to exactly `budget`, if there is one, and never extrapolate."""
    sparing, spending = min(runs, key=lambda run: run.budget), max(runs, key=lambda run: run.budget)
    if budget is None or spending.budget <= budget:
        return spending
    if sparing.budget >= budget:
        return _charge(sparing, budget / sparing.budget)
    # The weight w that makes (1 - w) * (senses saved) equal w * (senses in excess).
    saved = budget * sparing.totals["played_steps"].sum() - sparing.totals["senses"].sum()
    excess = spending.totals["senses"].sum() - budget * spending.totals["played_steps"].sum()
    return _mix(sparing, spending, saved / (saved + excess))


def _estimate_derivative(center: Episodes, lazy: Episodes, eager: Episodes, name: str) -> tuple[float, float]:
    """The derivative of a metric by the log of the mean period at `center`, and its standard error.

    The metric is taken as linear in the period, since frontiers are convex much as 1 / budget is.
    """
    ratios = [cluster_ratio(run, name) for run in (lazy, eager)]
    if not all(denominators.any() for _, denominators in ratios):
        return 0.0, 0.0
    values = [numerators.sum() / denominators.sum() for numerators, denominators in ratios]
    periods = [center.budget / run.budget for run in (lazy, eager)]
    slope = (values[0] - values[1]) / (periods[0] - periods[1])
    center_influence, *influences = (
        ratio_influence(*cluster_ratio(run, "budget")) / run.budget for run in (center, lazy, eager)
    )
    residuals = [
        ratio_influence(*ratio) - slope * period * (center_influence - influence)
        for ratio, period, influence in zip(ratios, periods, influences, strict=True)
    ]
    standard_error = np.linalg.norm(residuals[0] - residuals[1]) / (periods[0] - periods[1])
    return float(slope), float(standard_error)


def add_adjustments(matched: Episodes, lazy: Episodes, eager: Episodes) -> Episodes:
    """Account for a threshold that was found on the `matched` episodes, by the delta method.

    An episode that spends more than the budget raises the threshold, and so lengthens the period P of all.
    To first order, it moves a metric m by dm / d(log P) times its influence on log(budget). `lazy` and
    `eager` are runs of the first episodes at a lower and a higher budget, which give that derivative. It
    is moved one standard error away from 0, because one that is too small costs coverage.
    """
    center = matched.select(slice(len(lazy.seeds)))
    lazy, eager = lazy.with_outcomes(matched.outcomes), eager.with_outcomes(matched.outcomes)
    influence = ratio_influence(*_get_columns(matched, "budget")) / matched.budget
    adjustments, flat_scales = {}, {}
    for name in [*RATIOS, *matched.outcomes]:
        if name == "budget":
            slope, error = -matched.budget, 0.0
        else:
            slope, error = _estimate_derivative(center, lazy, eager, name)
        _, denominators = _get_columns(matched, name)
        adjustments[name] = (slope + np.sign(slope) * error) * influence * denominators.sum()
        flat_scales[name] = round((abs(slope) - error) / (abs(slope) + error), 3) if slope else 1.0
    return replace(matched, adjustments=adjustments, flat_scales=flat_scales)


def _compute_upper_bound(episodes: Episodes, name: str, bound: str) -> float:
    """The paper's bootstrap stays as published, without adjustments."""
    return BOUNDS[bound](*cluster_ratio(episodes, name, adjusted=bound != "bootstrap"))


def _figures(episodes: Episodes, bound: str, has_tolerance: bool) -> dict[str, Any]:
    """The fields of a result that follow from its episodes."""
    shares: dict[str, Any] = {name: episodes.ratio(*RATIOS[name]) for name in ("violated_time", "lost_time")}
    for name in ("weighted_icv", "icv", "eventful_icv"):
        occurred = episodes.totals[SHARES[name][1]].any()
        shares[name] = episodes.ratio(*SHARES[name]) if occurred else None
        shares[f"{name}_u95"] = _compute_upper_bound(episodes, name, bound) if occurred else None
    if not has_tolerance:
        shares = {name: None if value is None else math.nan for name, value in shares.items()}
    sums = {name: pairs.sum(axis=0) for name, pairs in episodes.outcomes.items()}
    choices = episodes.totals["senses"].sum() - len(episodes.seeds)
    return shares | {
        "forced_sense_fraction": float(episodes.totals["forced_senses"].sum() / choices) if choices else 0.0,
        "episodes": len(episodes.seeds),
        "budget": round(episodes.budget, 12),
        "longest_coast": episodes.longest_coast,
        "outcomes": {name: float(total / count) for name, (total, count) in sums.items() if count},
        "per_episode": episodes,
    }


def score(
    episodes: Episodes,
    budget: float | None,
    bound: str,
    scheduler: Scheduler,
    env: str,
    proved: str | None,
    has_tolerance: bool,
) -> Result:
    """Score episodes that are matched to `budget`. `proved` is their certificate's guarantee, if any."""
    overspent = budget is not None and episodes.budget > budget + 1e-9
    return Result(
        scheduler=scheduler_name(scheduler),
        env=env,
        target_budget=budget,
        pretrained=is_pretrained(scheduler),
        certified=proved is not None and not overspent,
        guarantee=None if overspent else proved,
        overspent=overspent,
        **_figures(episodes, bound, has_tolerance),
    )


def pooled(results: Sequence[Result]) -> Result:
    """One scheduler's results on several seeds, as one on all of their episodes."""
    first, *others = results
    if not others:
        return first
    figures = _figures(
        Episodes.joined([result.per_episode for result in results]), "padded", not math.isnan(first.icv)
    )
    certified = all(result.certified for result in results)
    overspent = any(result.overspent for result in results)
    return replace(
        first,
        **figures,
        certified=certified,
        guarantee=first.guarantee if certified else None,
        overspent=overspent,
    )


def with_outcomes(result: Result, names: Iterable[str]) -> Result:
    """With a 0 for any of these that none of its episodes reported, as happens with success."""
    episodes = result.per_episode.with_outcomes(names)
    return replace(result, per_episode=episodes, outcomes=dict.fromkeys(names, 0.0) | result.outcomes)
