"""Deadlines that hold over a whole interval, from windows of coasting error.

A window is summed up by its first violation: the first coasting step h (from 1) at which the running
maximum of its error exceeds the tolerance, or infinity.
"""

import math

import numpy as np

from sensegym.errors import SenseGymError, check_level
from sensegym.stats.bounds import by_cluster
from sensegym.stats.guarantee import require_episodes

DEFAULT_ALPHA = 0.1
"""The usual level of a certificate."""


def first_violations(errors: np.ndarray, tolerance: float = 1.0) -> np.ndarray:
    """Sum up (windows, horizon) errors, whose column 0 is h = 1. NaN counts as a violation."""
    violated = ~(errors <= tolerance)
    return np.where(violated.any(axis=1), violated.argmax(axis=1) + 1, np.inf)


def conformal_points_needed(alpha: float) -> int:
    return math.ceil(1 / check_level("alpha", alpha) - 1 - 1e-9)


def conformal_quantile(scores: np.ndarray, alpha: float) -> float:
    """The split-conformal bound: a fresh exchangeable score exceeds it with probability at most `alpha`."""
    if len(scores) == 0:
        raise SenseGymError("a conformal bound needs scores, got none")
    require_episodes(len(scores), conformal_points_needed(alpha), alpha)
    rank = math.ceil((len(scores) + 1) * (1 - alpha) - 1e-9)
    return float(np.partition(scores, rank - 1)[rank - 1])


def conformal_risk(first_violation: np.ndarray, clusters: np.ndarray, horizon: int) -> np.ndarray:
    """Bound the chance of a violation within each deadline, from windows of coasting.

    The bound is the share of windows violated by then, with one fully violated episode of average size added.
    That is split conformal for one window an episode, and conformal risk control for several.

    Args:
        first_violation: Each window's first violated step, from 1, or infinity.
        clusters: Each window's episode.
        horizon: The longest deadline.

    Returns:
        For each deadline from 1 to `horizon`, the smallest level at which it holds. With no windows it is 1.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import conformal_risk
        >>> conformal_risk(np.array([2, 3, np.inf]), np.arange(3), horizon=3).tolist()
        [0.25, 0.5, 0.75]
    """
    (windows,) = by_cluster(clusters, np.ones(len(clusters)))
    padding = windows.mean() if len(windows) else 1.0
    violated = np.searchsorted(np.sort(first_violation), np.arange(1, horizon + 1), side="right")
    return (violated + padding) / (len(clusters) + padding)


def quantile_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Split values into bins of about equal counts, keeping equal values together.

    Args:
        values: The values, such as cues.
        bins: The most bins to make.

    Returns:
        Edges, such that `np.searchsorted(edges, value)` is a value's bin.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import quantile_edges
        >>> quantile_edges(np.arange(8), bins=4).tolist()
        [1, 3, 5]
    """
    edges = np.unique(np.quantile(values, np.arange(1, bins) / bins, method="lower"))
    return edges[edges < np.max(values)]
