import numpy as np

import sensegym


@sensegym.register_scheduler("random")
class Random(sensegym.Scheduler):
    """Senses with the same chance on every step."""

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        return self.random()
