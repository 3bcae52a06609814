"""Paired tests between two pooled ratios measured on the same clusters."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtr, stdtrit

from sensegym.stats.bounds import ratio_influence

SIGNIFICANCE = 0.05

Ratio = tuple[np.ndarray, np.ndarray]  # Numerators and denominators, one entry per cluster.


@dataclass(frozen=True)
class Difference:
    value: float
    standard_error: float
    p_value: float


def _append_outcomes(ratio: Ratio, outcomes: list[int]) -> Ratio:
    sizes = np.full(len(outcomes), ratio[1].mean())
    return np.append(ratio[0], sizes * outcomes), np.append(ratio[1], sizes)


def paired_difference(first: Ratio, second: Ratio) -> Difference:
    """First minus second, with a two-sided t-test."""
    value = float(first[0].sum() / first[1].sum() - second[0].sum() / second[1].sum())
    count = len(first[0])
    if count < 2:
        return Difference(value, float("inf"), 1.0)
    pulls = ratio_influence(*first) - ratio_influence(*second)
    error = float(np.sqrt(count / (count - 1) * np.sum(pulls**2)))
    if error < 1e-12:
        return Difference(value, error, float(abs(value) < 1e-12))
    return Difference(value, error, float(2 * stdtr(count - 1, -abs(value) / error)))


def paired_interval(first: Ratio, second: Ratio, alpha: float = SIGNIFICANCE) -> tuple[float, float, float]:
    """First minus second, and the ends of a two-sided t interval with confidence 1 - `alpha`.

    Binary outcomes get two pseudo-observations, one of each discordant kind. That is Bonett and Price's
    adjustment, without which equal success rates near 1 would get an interval of width 0.
    """
    value = paired_difference(first, second).value
    if all(np.all((numerators == 0) | (numerators == totals)) for numerators, totals in (first, second)):
        first, second = _append_outcomes(first, [1, 0]), _append_outcomes(second, [0, 1])
    adjusted = paired_difference(first, second)
    half_width = float(stdtrit(max(len(first[0]) - 1, 1), 1 - alpha / 2)) * adjusted.standard_error
    return value, adjusted.value - half_width, adjusted.value + half_width


def holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down adjustment, which controls the chance of any false rejection."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1.0)


def compute_widest_difference(versions: Sequence[dict[str, Ratio]], first: str, second: str) -> Difference:
    """`first` minus `second`, in the version that gives the largest standard error.

    `versions` split the same totals among clusters in different ways.
    """
    differences = (paired_difference(ratios[first], ratios[second]) for ratios in versions)
    return max(differences, key=lambda difference: difference.standard_error)


def all_pairs(*versions: dict[str, Ratio]) -> dict[tuple[str, str], Difference]:
    """Each ratio's widest difference from each later one, with Holm's p-values over all the pairs."""
    pairs = list(itertools.combinations(versions[0], 2))
    differences = [compute_widest_difference(versions, first, second) for first, second in pairs]
    p_values = holm(np.array([difference.p_value for difference in differences]))
    return {
        pair: replace(difference, p_value=float(p_value))
        for pair, difference, p_value in zip(pairs, differences, p_values, strict=True)
    }
