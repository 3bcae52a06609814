import numpy as np

import sensegym


@sensegym.register_scheduler("uniform")
class Uniform(sensegym.Scheduler):
    """Senses at even intervals."""

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        # Every step ties, so the tie-break puts sense n at step ceil(n / budget).
        return np.zeros(len(obs["age"]))
