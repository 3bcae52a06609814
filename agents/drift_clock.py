import numpy as np

import sensegym
from sensegym.toolkit import DEFAULT_ALPHA, check_level

# Every sensing period up to 25, and then steps of 4%.
PERIODS = np.unique(np.floor(2 * 1.04 ** np.arange(335)))


@sensegym.register_scheduler("drift-clock")
class DriftClock(sensegym.CertifiedClock):
    """Keeps one certified deadline for every interval, from the errors measured while coasting.

    It ignores the cue, so at a matched budget it senses as `uniform` does.

    Args:
        alpha: The level at which it is certified when no budget is given.
    """

    def __init__(self, alpha: float = DEFAULT_ALPHA) -> None:
        self.alpha = check_level("alpha", alpha)
        self.deadline: int | None = None

    def certify(self, data: sensegym.FittingData) -> float:
        period = data.certified_level(self, PERIODS)
        self.deadline = int(max(period, 1)) - 1
        return period

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        return obs["age"][:, 0]
