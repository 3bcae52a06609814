"""Score fixed deadlines, and test them in an order fixed beforehand, up to the first failure.

A wrong certificate needs the first wrong deadline in that order to pass, and that has chance at most 5%.

On a large file, a deadline may pass on a cheap test of part of the data, and fails only on all of it. The
tests share the one 5%, by Ville's inequality for the maximum of a supermartingale:
- With many episodes, the tests take ever more of them. Each episode multiplies the evidence by a factor whose
  expectation is at most 1.
- With few, the one test takes a random sample of each episode's intervals. The evidence is linear in each
  episode's share, so given the data, the sample's evidence has that of all the data as its expectation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from sensegym.certification.windows import Part
from sensegym.stats.bounds import padded_bound
from sensegym.stats.guarantee import episodes_needed, proves, refutes
from sensegym.stats.paired import Ratio
from sensegym.traces.coasts import spans_to_rows

MAX_DEADLINE = 5000
LAST_DENSE_RUNG, GROWTH = 64, 1.03
LARGE_ROWS = 100_000
MANY_EPISODES, FIRST_LOOK, LOOK_GROWTH = 8, 1.5, 3  # The first two in multiples of the episodes needed.
SAMPLED_INTERVALS = 8

Look = tuple[Part, int | None]  # Some episodes, and the most intervals to sample from each.


def _intervals(part: Part, period: int, most: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A clock's intervals: the stretch of each, its start, and how many intervals it stands for.

    With `most`, that many are drawn from a stretch that has more before its last.
    """
    before_last = (part.lengths - 1) // period
    taken = before_last if most is None else np.minimum(before_last, most)
    stretch = np.repeat(np.arange(len(taken)), taken)
    numbers, drawn = spans_to_rows(np.zeros_like(taken), taken), (taken < before_last)[stretch]
    numbers[drawn] = np.random.default_rng(period).integers(before_last[stretch[drawn]])
    weights = np.append((before_last / np.maximum(taken, 1))[stretch], np.ones(len(taken)))
    stretch, numbers = np.append(stretch, np.arange(len(taken))), np.append(numbers, before_last)
    return stretch, part.firsts[stretch] + period * numbers, weights


def clock_ratios(
    part: Part, tolerance: float, deadlines: Sequence[int], most: int | None = None
) -> list[list[Ratio]]:
    """Per deadline and episode: (steps in violated intervals, steps) and (violated intervals, intervals).

    Each episode starts with a sense, and its last, cut-off interval counts.
    """
    stretches, starts, weights = zip(*(_intervals(part, steps + 1, most) for steps in deadlines), strict=True)
    limits = [
        np.minimum(part.ends[stretch] - 1 - rows, deadline)
        for stretch, rows, deadline in zip(stretches, starts, deadlines, strict=True)
    ]
    violated = part.violated(np.concatenate(starts), np.concatenate(limits), tolerance)
    by_deadline = np.split(violated, np.cumsum([len(rows) for rows in starts])[:-1])
    episode = np.unique(part.clusters, return_inverse=True)[1]
    ratios = []
    for stretch, weight, limit, bad in zip(stretches, weights, limits, by_deadline, strict=True):
        owner, sizes = episode[stretch], (weight * (limit + 1), weight)
        ratios.append([(np.bincount(owner, size * bad), np.bincount(owner, size)) for size in sizes])
    return ratios


@dataclass(frozen=True)
class Score:
    """What a clock scores. The violated shares are None where no episode was held out to measure them on."""

    deadline: int  # For a scheduler, its longest coast.
    budget: float  # Senses per step.
    sensing_saved: float  # The share of rows that are never read.
    icv: float | None = None
    icv_u95: float | None = None
    weighted_icv: float | None = None


def clock_cost(part: Part, deadline: int, history: int) -> Score:
    period, rows = deadline + 1, part.lengths + history - 1
    read = rows // period * min(history, period) + np.minimum(rows % period, history)
    senses = -(-part.lengths // period)
    return Score(deadline, float(senses.sum() / part.lengths.sum()), float(1 - read.sum() / rows.sum()))


def with_violations(cost: Score, ratios: list[Ratio]) -> Score:
    weighted_icv, icv = (float(violated.sum() / whole.sum()) for violated, whole in ratios)
    return replace(cost, icv=icv, icv_u95=padded_bound(*ratios[1]), weighted_icv=weighted_icv)


def refutation(ratios: list[Ratio], alpha: float, subject: str) -> str | None:
    """The reason, if these held-out episodes refute a certificate."""
    if not refutes(ratios, alpha):
        return None
    worst = max(max(bad.sum() / whole.sum(), np.mean(bad / whole)) for bad, whole in ratios)
    return (
        f"the held-out episodes refute {subject}: their violated share is {worst:.1%}, and the level "
        f"allows {100 * alpha:g}%. They may differ from the rest, so record more episodes"
    )


def ladder(longest: int) -> list[int]:
    """Every deadline up to `LAST_DENSE_RUNG`, and then steps of 3%."""
    rungs, rung = [], 1
    while rung <= longest:
        rungs.append(rung)
        rung = rung + 1 if rung < LAST_DENSE_RUNG else min(round(rung * GROWTH), max(MAX_DEADLINE, rung + 1))
    return rungs


def _looks(part: Part, alpha: float) -> list[Look]:
    """The last is at everything."""
    labels, needed = part.shuffled_clusters(), episodes_needed(alpha)
    if part.lengths.sum() <= LARGE_ROWS:
        return [(part, None)]
    if len(labels) < MANY_EPISODES * needed:
        return [(part, SAMPLED_INTERVALS), (part, None)]
    looks: list[Look] = []
    count = int(FIRST_LOOK * needed)
    while 2 * count <= len(labels):
        looks.append((part.select(np.isin(part.clusters, labels[:count])), None))
        count *= LOOK_GROWTH
    return [*looks, (part, None)]


def _tester(look: Look, tolerance: float, alpha: float, at_once: Sequence[int]) -> Callable[[int], bool]:
    """Whether a deadline passes on this look. Those `at_once` are run together, and share their coasts."""
    part, most = look
    ready = dict(zip(at_once, clock_ratios(part, tolerance, at_once, most), strict=True)) if at_once else {}

    @cache
    def passes(deadline: int) -> bool:
        return proves(ready.get(deadline) or clock_ratios(part, tolerance, [deadline], most)[0], alpha)

    return passes


def proved_deadline(calibration: Part, tolerance: float, alpha: float, longest: int) -> int:
    """The longest deadline before the first failure that passes on all the data. 0 cannot be violated."""
    rungs = ladder(longest)
    first, *later = _looks(calibration, alpha)
    testers = [
        _tester(first, tolerance, alpha, rungs),
        *(_tester(look, tolerance, alpha, []) for look in later),
    ]
    passed = []
    for rung in rungs:
        if not any(passes(rung) for passes in testers):
            break
        passed.append(rung)
    return next(filter(testers[-1], reversed(passed)), 0)
