import numpy as np

import sensegym
from sensegym.scheduling.mixture import MixtureScheduler, Objective, entropy


def expected_entropy(weights: np.ndarray, variances: np.ndarray) -> np.ndarray:
    return np.sum(weights * entropy(variances), axis=-1)


@sensegym.register_scheduler("mb-eig")
class ExpectedInformationGain(MixtureScheduler):
    """Senses when its model of the error expects a sense to be most informative.

    It reads a weighted mixture of error variances, and its urgency is their mean entropy.

    Args:
        moment_matched: First collapse the mixture to one variance. This is a diagnostic, and no baseline.
    """

    def __init__(self, moment_matched: bool = False) -> None:
        self.moment_matched = moment_matched

    def objectives(self) -> list[Objective]:
        return [expected_entropy]
