import numpy as np

import sensegym
from sensegym.toolkit import check_range

POWERS = (0.0, 0.12, 0.25, 0.4, 0.6, 1.0, 1.5, 3.0)
FLOOR = 0.05  # Of the usual signal. Members that agree can still be wrong together, so age always counts.


@sensegym.register_scheduler("disagreement")
class Disagreement(sensegym.Scheduler):
    """Senses when the age, weighted by the model's own uncertainty, is high.

    Where the model has no `uncertainty`, `motion` stands in for it.

    Args:
        power: The weight is the uncertainty to this power. By default it is fitted, from 0 to 3.
    """

    power: float

    def __init__(self, power: float | None = None) -> None:
        self.powers = POWERS if power is None else (check_range("power", power, low=0),)

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        rehearsal = sensegym.Rehearsal(data)
        steps = rehearsal.recording
        unsure = "uncertainty" in steps.obs and steps.obs["uncertainty"][steps.running].any()
        self.key = "uncertainty" if unsure else "motion"
        signals = steps.obs[self.key][steps.running]
        self.usual = float(np.median(signals[signals > 0])) if signals.any() else 1.0
        rehearsal.tune(self, power=self.powers if signals.any() else self.powers[:1])

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        return obs["age"][:, 0] * (obs[self.key][:, 0].astype(float) / self.usual + FLOOR) ** self.power
