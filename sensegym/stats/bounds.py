"""Upper confidence bounds on a pooled ratio, sum(numerators) / sum(denominators), one entry per cluster."""

import math

import numpy as np
from scipy.special import betaincinv, stdtrit

from sensegym.errors import SenseGymError

CONFIDENCE = 0.95
RESAMPLES = 1000
# Only adjusted numerators give a smaller first shape, where a Beta quantile falls as the variance rises.
MIN_BETA_SHAPE = 0.1


def by_cluster(clusters: np.ndarray, *columns: np.ndarray) -> list[np.ndarray]:
    """Sum each column within clusters."""
    _, index = np.unique(clusters, return_inverse=True)
    return [np.bincount(index, column) for column in columns]


def _pooled(numerators: np.ndarray, denominators: np.ndarray) -> float:
    if np.sum(denominators) <= 0:
        raise SenseGymError("a bound needs at least one interval")
    return float(np.sum(numerators) / np.sum(denominators))


def ratio_influence(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Each cluster's first-order pull on the ratio; their root sum of squares is its standard error."""
    return (numerators - _pooled(numerators, denominators) * denominators) / np.sum(denominators)


def padded_bound(numerators: np.ndarray, denominators: np.ndarray, confidence: float = CONFIDENCE) -> float:
    """A moment-matched Bayesian bootstrap, after adding one fully violated cluster of average size.

    It is Clopper-Pearson for equal all-or-nothing clusters, and 1 - 0.05 ** (1 / K) for K clean ones.
    Adjusted numerators may lie outside [0, denominator], as long as their sum does not.
    """
    if _pooled(numerators, denominators) >= 1:
        return 1.0
    nonempty = denominators > 0
    padding, count = np.mean(denominators[nonempty]), np.count_nonzero(nonempty) + 1
    numerators, denominators = np.append(numerators, padding), np.append(denominators, padding)
    mean = _pooled(numerators, denominators)
    variance = count / (count + 1) * np.sum(ratio_influence(numerators, denominators) ** 2)
    strength = mean * (1 - mean) / variance - 1
    if mean * strength < MIN_BETA_SHAPE:
        return 1.0
    return float(betaincinv(mean * strength, (1 - mean) * strength, confidence))


def interval(
    numerators: np.ndarray, denominators: np.ndarray, adjustments: np.ndarray | float = 0.0
) -> tuple[float, float]:
    """Two-sided: the default bound from each end for a share, and Student's interval for any other ratio.

    `adjustments` are added to the numerators, once those have shown whether the ratio is a share.
    """
    one_side = (1 + CONFIDENCE) / 2
    is_share = np.all((numerators >= 0) & (numerators <= denominators + 1e-9))
    numerators = numerators + adjustments
    if is_share:
        low = 1 - padded_bound(denominators - numerators, denominators, one_side)
        return low, padded_bound(numerators, denominators, one_side)
    mean, count = _pooled(numerators, denominators), len(numerators)
    if count < 2:
        return -math.inf, math.inf
    error = math.sqrt(count / (count - 1) * np.sum(ratio_influence(numerators, denominators) ** 2))
    half = float(stdtrit(count - 1, one_side)) * error
    return mean - half, mean + half


def bootstrap_bound(numerators: np.ndarray, denominators: np.ndarray) -> float:
    """The paper's percentile cluster bootstrap. It under-covers with few clusters or few violations."""
    _pooled(numerators, denominators)
    generator = np.random.default_rng(0)
    picks = (generator.integers(len(numerators), size=len(numerators)) for _ in range(RESAMPLES))
    sums = np.array([(numerators[pick].sum(), denominators[pick].sum()) for pick in picks])
    sums = sums[sums[:, 1] > 0]
    return float(np.quantile(sums[:, 0] / sums[:, 1], CONFIDENCE))


BOUNDS = {"padded": padded_bound, "bootstrap": bootstrap_bound}
