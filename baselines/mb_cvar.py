from functools import partial

import numpy as np

import sensegym
from sensegym.scheduling.mixture import MixtureScheduler, Objective, entropy
from sensegym.toolkit import check_level

TAILS = (0.5, 0.15)


def tail_entropy(weights: np.ndarray, variances: np.ndarray, tail: float) -> np.ndarray:
    within_tail = np.diff(np.minimum(np.cumsum(weights, axis=-1), tail), prepend=0)
    return np.sum(within_tail * entropy(variances), axis=-1) / tail


@sensegym.register_scheduler("mb-cvar")
class ConditionalValueAtRisk(MixtureScheduler):
    """Senses when the worst cases in its model of the error are bad on average.

    It reads a weighted mixture of error variances, and its urgency is the mean entropy of the largest ones:
    their conditional value at risk.

    Args:
        tail: The share of the mixture's weight that counts as worst. By default it is fitted: 0.5 or 0.15.
    """

    def __init__(self, tail: float | None = None) -> None:
        self.tails = TAILS if tail is None else (check_level("tail", tail),)

    def objectives(self) -> list[Objective]:
        return [partial(tail_entropy, tail=tail) for tail in self.tails]
