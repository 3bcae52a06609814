import numpy as np

import sensegym
from sensegym.toolkit import check_range

AGE_WEIGHTS = (0.0, 0.3, 1.0, 3.0, 10.0, 100.0)  # The last is nearly a fixed period.


@sensegym.register_scheduler("variance-trigger")
class VarianceTrigger(sensegym.Scheduler):
    """Senses when the model's predicted error variance passes a threshold, as in event-based estimation.

    The variance is the square of `uncertainty`, or the key that a task names as its `variance_key`. Under
    delay it stays high until a sense is delivered, so a step with a sense in flight ranks below all others.
    Where the model has no variance, it senses as `uniform` does.

    Args:
        age_weight: Adds variance that the model omits, in proportion to the age. At 1, a mean period adds
            the model's mean variance, and 0 is the plain trigger. By default it is fitted, from 0 to 100.
    """

    age_weight: float

    def __init__(self, age_weight: float | None = None) -> None:
        self.age_weights = (
            AGE_WEIGHTS if age_weight is None else (check_range("age_weight", age_weight, low=0),)
        )

    def _get_variance(self, obs: sensegym.Observation) -> np.ndarray:
        values = obs[self.key][..., 0].astype(float)
        return values**2 if self.key == "uncertainty" else values

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        self.key, self.delay = (
            data.knowledge.get("variance_key", "uncertainty"),
            data.knowledge.get("delay", 0),
        )
        self.budget, self.mean_variance = data.budget, 0.0
        if self.key not in getattr(data.observation_space, "spaces", ()):
            return
        rehearsal = sensegym.Rehearsal(data)
        recording = rehearsal.recording
        self.mean_variance = float(self._get_variance(recording.obs)[recording.running].mean())
        if self.mean_variance:
            rehearsal.tune(self, age_weight=self.age_weights)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        age = obs["age"][:, 0]
        if not self.mean_variance:
            return np.zeros(len(age))
        variance = self._get_variance(obs) / self.mean_variance + self.age_weight * self.budget * age
        return np.where(age > self.delay, variance, age - self.delay - 1)
