"""A reference that sees what no scheduler may: the error of the coming step."""

import numpy as np

from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.scheduling.scheduler import FittingData, Scheduler

NAME = "clairvoyant"
RULES = ("longest intervals", "largest errors", "even intervals")
LARGEST_ERROR = 1e6
KEY = "coming_error"  # The evaluator adds it for this very class, and for no subclass.
UNDEPLOYABLE = "the clairvoyant is a reference for evaluate, compare and sweep, and cannot be deployed"


class Clairvoyant(Scheduler):
    """Is shown the coming step's error, and senses just before a violation.

    It shows how much room is left, so it is never ranked and cannot be made into a policy. With too few
    senses to prevent every violation, it takes the best of three rules on the fitting episodes: to save the
    longest intervals, to sense at the largest errors, or to sense evenly. So it is no proved optimum.
    """

    _registered_name = NAME
    rule = RULES[0]

    def fit(self, budget: float | None, data: FittingData) -> None:
        data.tune(self, rule=RULES)

    def reset(self, mask: np.ndarray) -> None:
        if mask.all():
            self.violated = np.zeros(len(mask), bool)

    def urgency(self, obs: Observation) -> np.ndarray:
        if KEY not in obs:
            raise SenseGymError(UNDEPLOYABLE)
        error, age = np.fmin(obs[KEY][:, 0], LARGEST_ERROR), obs["age"][:, 0]
        violated = self.violated & (age > 1)
        self.violated = violated | (error > 1)
        if (
            self.rule == "longest intervals"
        ):  # The steps that coasting would spoil, or else how near it comes.
            return np.where(violated, 1.5, np.where(error <= 1, error, age + 1))
        return error if self.rule == "largest errors" else 0 * error
