from functools import partial

import numpy as np

import sensegym
from sensegym.scheduling.mixture import MixtureScheduler, Objective, entropy
from sensegym.toolkit import check_level

LEAST_WEIGHTS = (0.011, 0.03)  # The first is the paper's admission threshold on the switch bench.


def worst_entropy(weights: np.ndarray, variances: np.ndarray, least_weight: float) -> np.ndarray:
    admitted = weights >= np.minimum(least_weight, weights.max(axis=-1, keepdims=True))
    return entropy(np.max(variances * admitted, axis=-1))


@sensegym.register_scheduler("mb-worst-case")
class WorstCase(MixtureScheduler):
    """Senses when the worst plausible case in its model of the error is bad.

    It reads a weighted mixture of error variances, and its urgency is the entropy of the largest that has
    enough weight. Without that floor, the worst case would not depend on the cue.

    Args:
        least_weight: The weight from which a case is plausible. By default it is fitted: 0.011, which is the
            paper's value on Switch, or 0.03.
    """

    def __init__(self, least_weight: float | None = None) -> None:
        self.floors = LEAST_WEIGHTS if least_weight is None else (check_level("least_weight", least_weight),)

    def objectives(self) -> list[Objective]:
        return [partial(worst_entropy, least_weight=floor) for floor in self.floors]
