import copy

import numpy as np

import sensegym
from sensegym.toolkit import (
    DEFAULT_ALPHA,
    AdaptiveDeadlines,
    DeliveryQueue,
    check_level,
    check_positive,
    longest_deadline,
    pair_residuals,
)

RATES = (0.2, 0.02, 0.05, 0.1, 0.5)  # The first is that of `OnlineClock`.
LEAST_LEVEL = 0.01
MAX_SCORE_RATIO = 0.9  # A smaller gain over a fixed period is within the noise of the tuning episodes.


@sensegym.register_scheduler("adaptive-conformal")
class AdaptiveConformal(sensegym.Scheduler):
    """Keeps a deadline that shrinks when a sense finds the tolerance passed, and grows otherwise.

    With no budget it is `OnlineClock`, started anew in each episode. It then has that clock's guarantee and
    no certificate, and opens each episode with about 1 / `alpha` senses in a row. At a budget it has no
    guarantee: its period starts at 1 / budget, and moves towards the share of passed tolerances that
    `uniform` meets there.

    Under delay it learns from each sense on its delivery, and the guarantee does not hold. A residual then
    understates the error, so at a budget its limit is lowered until that share of the residuals exceed it.

    Args:
        alpha: The share of senses that may find the tolerance passed, when no budget is given.
        rate: How far one sense moves the deadline. By default it is fitted, from 0.02 to 0.5. Under delay
            it is 0, which senses as `uniform` does, unless the fitted rate scores 10% better.
    """

    delay = 0
    residual_limit = 1.0  # Tolerances.

    def __init__(self, alpha: float = DEFAULT_ALPHA, rate: float | None = None) -> None:
        self.alpha = check_level("alpha", alpha)
        self.rates = RATES if rate is None else (check_positive("rate", rate),)

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        self.matched, self.rate = budget is not None, self.rates[0]
        self.delay, self.residual_limit = data.knowledge.get("delay", 0), 1.0
        self.threshold = None if self.matched else 1.0
        if budget is None:
            windows = data.windows()
            violated_at = np.quantile(windows.first_violation, self.alpha, method="lower")
            self.level, self.deadline = self.alpha, max(min(violated_at - 2, windows.coasted.max()), 0)
            return
        rehearsal = sensegym.Rehearsal(data, lasting=True)
        # A random sense at a steady clock's age finds what that clock's would.
        steps = rehearsal.recording
        on_time = steps.running & (np.abs(steps.obs["age"][..., 0] - 1 / budget) < 1)
        passed = ~(steps.error[on_time] <= 1)
        self.level = np.clip(passed.sum() / max(len(passed), 1), LEAST_LEVEL, 1 - LEAST_LEVEL)
        if self.delay:
            requested, residuals = pair_residuals(steps, self.delay)
            if np.any(requested & on_time):
                self.residual_limit = float(np.quantile(residuals[requested & on_time], 1 - self.level))
        self.deadline = 1 / budget - 1
        rehearsal.tune(self, rate=self.rates)
        if self.delay and len(self.rates) > 1:
            # The rehearsal assumes that a change outlasts the delay, so its choice is checked in closed loop.
            fixed_period = copy.copy(self)
            fixed_period.rate = 0.0
            if data.score(self) >= MAX_SCORE_RATIO * data.score(fixed_period):
                self.rate = 0.0

    def reset(self, mask: np.ndarray) -> None:
        if mask.all():
            longest = longest_deadline(int(self.deadline))
            self._rule = AdaptiveDeadlines(len(mask), self.level, self.deadline, longest, self.rate)
            self._deliveries = DeliveryQueue(len(mask), self.delay)
        self._rule.reset(mask)
        self._deliveries.reset(mask)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        age = obs["age"][:, 0]
        delivered, _ = self._deliveries.update(age, age)
        self._rule.update(delivered, obs["residual"][:, 0] > self.residual_limit, on_credit=not self.matched)
        return age / (self._rule.periods if self.matched else self._rule.deadlines + 1)
