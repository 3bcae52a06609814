"""The one rule for ties, in comparisons and on the leaderboard."""

import math
from collections.abc import Mapping, Sequence

from sensegym.evaluation.scoring import SHARES, Result, cluster_ratio
from sensegym.stats.paired import SIGNIFICANCE, Ratio, all_pairs

FLOOR = 0.01  # Added to both sides of a ratio, so that two scores near zero count as alike.
MARGIN = 0.01  # A score within this share of the one above it shares its rank.


def _beyond_margin(score: float, above: float) -> bool:
    return score > (1 + math.copysign(MARGIN, above)) * above


def shared_ranks(scores: Mapping[str, float], *versions: dict[str, Ratio]) -> dict[str, int]:
    """Ranks as in a race, such as 1, 1, 3, with the lowest score first.

    A name shares the rank above it unless its score is over `MARGIN` worse than the one just above. Given
    `versions` of their data, it must also be significantly worse than some holder of that rank in
    `all_pairs`.
    """
    ordered = sorted(scores, key=lambda name: (scores[name], name))
    tests = (
        all_pairs(*({name: ratios[name] for name in ordered} for ratios in versions)) if versions else None
    )
    ranks: dict[str, int] = {}
    tied: list[str] = []
    for name in ordered:
        apart = tied and _beyond_margin(scores[name], scores[tied[-1]])
        if apart and (tests is None or any(tests[other, name].p_value < SIGNIFICANCE for other in tied)):
            tied = []
        ranks[name] = len(ranks) + 1 - len(tied)
        tied.append(name)
    return ranks


def list_ratio_versions(results: Sequence[Result], metric: str) -> list[dict[str, Ratio]]:
    """The data of paired tests by scheduler, at both ends of the error bar of the adjustments' slope.

    Two schedulers' variances can cancel, so either end may give the larger error.
    """
    return [
        {each.scheduler: cluster_ratio(each.per_episode, metric, flat=flat) for each in results}
        for flat in (False, True)
    ]


def result_ranks(
    results: Sequence[Result], metric: str = "weighted_icv", higher_is_better: bool = False
) -> dict[str, int]:
    """By scheduler, best first, among results on the same episodes."""
    sign, floor = -1 if higher_is_better else 1, FLOOR if metric in SHARES else 0
    scores = {each.scheduler: sign * each.figure(metric) + floor for each in results}
    return shared_ranks(scores, *list_ratio_versions(results, metric))
