"""Scalar Gaussian error that may switch, once and for good, to a faster growth."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

LARGEST_VARIANCE = 1e100


def variance_path(growth: float, noise: float, horizon: int, start: float = 0.0) -> np.ndarray:
    """Follow a variance that grows as P' = growth² P + noise².

    Args:
        growth: The factor by which an error grows in a step.
        noise: The standard deviation that each step adds.
        horizon: The number of steps.
        start: The variance before the first step.

    Returns:
        The variance after each step.

    Examples:
        >>> from sensegym.toolkit import variance_path
        >>> variance_path(growth=1.0, noise=0.5, horizon=3).tolist()
        [0.25, 0.5, 0.75]
    """
    powers = np.exp(np.minimum(2 * np.log(growth) * np.arange(horizon + 1), np.log(LARGEST_VARIANCE)))
    return start * powers[1:] + noise**2 * np.cumsum(powers[:-1])


def union_deadline(variances: np.ndarray, alpha: float) -> int:
    """Find a deadline for a Gaussian error, by a union bound.

    Args:
        variances: The error's variance on each coasting step, in tolerances squared.
        alpha: The level.

    Returns:
        The longest coast whose steps' chances of a violation sum to at most `alpha`.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import union_deadline
        >>> union_deadline(np.array([0.1, 0.2, 0.3, 0.4]), alpha=0.1)
        3
    """
    return int(np.searchsorted(np.cumsum(2 * ndtr(-(variances**-0.5))), alpha, side="right"))


@dataclass(frozen=True)
class SwitchModel:
    """A Gaussian error that may switch, once and for good, to a faster growth.

    A task publishes these fields as `knowledge["switch_model"]`. Its cue is the chance that an interval is
    of the risky type.

    Attributes:
        growth: The factor by which the error grows in a step, before the switch.
        expansive_growth: The same after it.
        noise: The standard deviation that each step adds, in tolerances.
        onsets: The chance of the switch on each coasting step, with one row for safe intervals and one
            for risky ones.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import SwitchModel
        >>> model = SwitchModel(1.0, 2.0, 0.1, onsets=np.array([[0.0, 0.0], [0.5, 0.5]]))
        >>> weights, variances = model.branches(cues=np.array([0.5]), age=2)
        >>> weights.tolist()
        [[0.25, 0.25, 0.5]]
    """

    growth: float
    expansive_growth: float
    noise: float
    onsets: np.ndarray

    @property
    def horizon(self) -> int:
        """The number of coasting steps that it describes."""
        return self.onsets.shape[1]

    def onset_chances(self, cues: np.ndarray, age: int) -> np.ndarray:
        """The chance of the switch on each step up to `age`, with one row per cue."""
        safe, risky = self.onsets[:, :age]
        return safe + cues[:, None] * (risky - safe)

    def branches(self, cues: np.ndarray, age: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights (cues, age + 1) and variances (age + 1,) of a switch at 1, ..., `age`, and of none."""
        calm = np.append(0.0, variance_path(self.growth, self.noise, age))
        carried = variance_path(self.expansive_growth, 0.0, age, start=1.0)[::-1]
        added = variance_path(self.expansive_growth, self.noise, age)[::-1]
        onsets = self.onset_chances(cues, age)
        weights = np.column_stack([onsets, np.maximum(1 - onsets.sum(axis=1), 0)])
        return weights, np.append(calm[:-1] * carried + added, calm[-1])

    def moment_matched(self, cues: np.ndarray) -> np.ndarray:
        """The paper's single variance, which blends both growths on each step, as (horizon, cues)."""
        switched = np.cumsum(self.onset_chances(cues, self.horizon), axis=1).T
        variances = (1 - switched) * self.growth**2 + switched * self.expansive_growth**2
        previous = np.zeros(len(cues))
        for row in variances:
            previous = row[:] = np.minimum(row * previous + self.noise**2, LARGEST_VARIANCE)
        return variances
