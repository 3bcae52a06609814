from pathlib import Path

import numpy as np

import sensegym

GAIN = np.load(Path(__file__).parent / "gain.npy")


@sensegym.register_scheduler("released-odometer")
class Odometer(sensegym.Scheduler):
    """Senses once the model has moved far, or coasted long."""

    weight_files = ("gain.npy",)

    def urgency(self, obs):
        return obs["motion"][:, 0] + GAIN * obs["age"][:, 0]
