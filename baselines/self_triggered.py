import numpy as np

import sensegym
from sensegym.toolkit import FreeResidualHistory, check_range

STEP_PRICES = (0.03, 0.07, 0.15, 0.3, 0.6, 2.0, 10.0)  # In mean steps of travel. The last is nearly a clock.
FREE_GAINS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0)  # At 1, both terms are about equal after a mean period.


@sensegym.register_scheduler("self-triggered")
class SelfTriggered(sensegym.Scheduler):
    """Senses when the predicted motion, plus a price on the age, is high.

    With free keys, it adds the `free_residual` accumulated since the last sense, times a gain that is fitted
    when `per_step` is.

    Args:
        per_step: That price, in the units of `motion`. By default it is fitted, from 0.03 to 10 times a
            step's mean motion.
    """

    free_gain = 0.0

    def __init__(self, per_step: float | None = None) -> None:
        self.fitted = per_step is None
        self.per_step = check_range("per_step", per_step or 0.0, low=0)

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        self.free_gain = 0.0
        if self.fitted:
            rehearsal = sensegym.Rehearsal(data)
            steps = rehearsal.recording
            travel = float(np.mean(steps.obs["motion"][steps.running] / steps.obs["age"][steps.running]))
            rehearsal.tune(self, per_step=[price * travel for price in STEP_PRICES] if travel else [1.0])
            if "free_residual" in steps.obs and steps.obs["free_residual"].any():
                mean_square = np.square(steps.obs["free_residual"][steps.running], dtype=float).mean()
                scale = (travel + self.per_step) / np.sqrt(mean_square * data.budget)
                rehearsal.tune(self, free_gain=[gain * float(scale) for gain in FREE_GAINS])

    def reset(self, mask: np.ndarray) -> None:
        if mask.all():
            self._free_history = FreeResidualHistory(len(mask))
        self._free_history.reset(mask)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        urgency = obs["motion"][:, 0] + self.per_step * obs["age"][:, 0]
        if self.free_gain:
            _, accumulated, _, _ = self._free_history(obs)
            return urgency + self.free_gain * accumulated
        return urgency
