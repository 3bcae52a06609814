import math

import numpy as np

import sensegym
from sensegym.toolkit import (
    DEFAULT_ALPHA,
    LARGEST_ERROR,
    Recording,
    audit_recording,
    check_level,
    check_positive,
    check_range,
)

WINDOW_PERIODS = 2  # A fitting window's length, in mean sensing periods.
SLACKS = np.linspace(0.9, 0, 16)
LARGEST_EXPONENT = 30.0
SLOWEST_NAIVE_RATE = 1e-6  # A rate-only horizon is endless otherwise, and could meet no budget.
AGE_WEIGHT = 1e-9  # Where the bound is flat, the older belief goes first.


@sensegym.register_scheduler("spectral-clock")
class SpectralClock(sensegym.CertifiedClock):
    """Coasts while the measured drift, plus the growth of what the last sense left, is within the tolerance.

    That is equation 2 of the sensing-clocks paper, with the bound b_h + C exp(rate h) e_0 + eta at age h. e_0
    is the error that the last sense left: the task's `reset_fraction` of its residual. The drift b_h is the 1
    - `alpha` quantile of the running maximum of the error that the middle term leaves unexplained. eta is the
    least slack that can be certified. Where a sense clears the error, at a matched budget it senses as
    `uniform` does.

    Args:
        alpha: The level at which it is certified when no budget is given.
        rate: The error's rate of growth. By default, a 95% upper bound from least squares of each squared
            error on the one before.
        gain: C in the bound.
        naive: Ignore the drift, and grow the first step's error by the rate alone. This coasts too long, and
            is never reported as certified.
    """

    def __init__(
        self, alpha: float = DEFAULT_ALPHA, rate: float | None = None, gain: float = 1.0, naive: bool = False
    ) -> None:
        self.alpha = check_level("alpha", alpha)
        self.given_rate = rate if rate is None else check_range("rate", rate)
        self.gain = check_positive("gain", gain)
        self.naive = naive

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        horizon = math.ceil(WINDOW_PERIODS / budget) if budget else max(data.windows().coasted.max(), 1)
        steps = data.rollout(data.periodic(horizon), keys=["residual"])
        self.rate = audit_recording(steps).upper if self.given_rate is None else self.given_rate
        self.kept = self.gain * data.knowledge.get("reset_fraction", 0.0)
        self.envelope = self._envelope(steps, horizon)
        self.threshold = 0.0 if self.naive and budget is None else None

    def _carried(self, age: np.ndarray, residual: np.ndarray) -> np.ndarray:
        return self.kept * residual * np.exp(np.minimum(self.rate * age, LARGEST_EXPONENT))

    def _envelope(self, steps: Recording, horizon: int) -> np.ndarray:
        """b_1 to b_horizon, as far as any episode lasts. Window k holds the steps from k (horizon + 1) on."""
        residual = steps.obs["residual"][..., 0]
        drift = np.fmin(steps.error - self._carried(steps.obs["age"][..., 0], residual), LARGEST_ERROR)
        # A window that starts beyond the tolerance says nothing of drift.
        drift[~steps.running | (self.kept * residual > 1)] = np.nan
        drift = np.pad(drift, ((0, -len(drift) % (horizon + 1)), (0, 0)), constant_values=np.nan)
        worst = np.maximum.accumulate(drift.reshape(-1, horizon + 1, drift.shape[1]), axis=1)
        by_age = (worst[:, index] for index in range(min(horizon, len(steps.error))))
        quantiles = [np.quantile(at[~np.isnan(at)], 1 - self.alpha, method="higher") for at in by_age]
        return np.maximum.accumulate(np.maximum(quantiles, 0))

    def certify(self, data: sensegym.FittingData) -> float:
        return data.certified_level(self, 1 - SLACKS)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        age, residual = obs["age"][:, 0].astype(int), obs["residual"][:, 0]
        if self.naive:
            first_error = np.maximum(self.envelope[0] + self._carried(np.ones(1), residual), 1e-12)
            return np.log(first_error) + max(self.rate, SLOWEST_NAIVE_RATE) * (age - 1)
        # Nothing is known past the windows, so a sense there outranks every other.
        known = self.envelope.take(age - 1, mode="clip") + AGE_WEIGHT * age
        bound = np.where(age > len(self.envelope), LARGEST_ERROR + age, known)
        return bound + self._carried(age, residual) if self.kept else bound
