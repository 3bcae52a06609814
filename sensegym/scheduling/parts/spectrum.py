"""The audit of a model's expansion rate from recorded coasting errors."""

from dataclasses import dataclass

import numpy as np

from sensegym.core.records import Recording
from sensegym.stats.bounds import CONFIDENCE, RESAMPLES, by_cluster

SLOWEST_GROWTH = 0.01  # Per step. It keeps the rate finite where the fitted slope is not positive.
MOST_GROUPS = 250  # More clusters than this are resampled in groups, to bound the work.
LARGEST_ERROR = 1e3
"""The error, in tolerances, beyond which a model has diverged or a trace has ended."""


@dataclass(frozen=True)
class Expansion:
    """Rates per step: an error grows by exp(rate)."""

    rate: float
    upper: float  # The 95% bootstrap bound.


def audit_rate(before: np.ndarray, after: np.ndarray, clusters: np.ndarray) -> Expansion:
    """OLS of the squared error on the previous one, bootstrapped over clusters.

    Under e' = a e + noise the slope is a², and the intercept takes up the noise. With nothing to fit, a is 1.
    """
    if not len(before):
        return Expansion(0.0, 0.0)
    x, y = before**2, after**2
    groups = np.unique(clusters, return_inverse=True)[1] % MOST_GROUPS
    sums = np.array(by_cluster(groups, np.ones_like(x), x, y, x * x, x * y))
    size = sums.shape[1]
    picks = np.random.default_rng(0).integers(size, size=(RESAMPLES, size))
    count, sum_x, sum_y, sum_xx, sum_xy = sums[:, np.vstack([np.arange(size), picks])].sum(axis=-1)
    spread = count * sum_xx - sum_x**2
    varied = spread > 1e-12 * count * sum_xx
    slopes = np.divide(count * sum_xy - sum_x * sum_y, spread, out=np.ones_like(spread), where=varied)
    rates = 0.5 * np.log(np.maximum(slopes, SLOWEST_GROWTH**2))
    return Expansion(float(rates[0]), float(np.quantile(rates[1:], CONFIDENCE)))


def audit_recording(recording: Recording) -> Expansion:
    """Estimate how fast recorded errors grow while coasting.

    It fits each squared error to the one before by least squares, where that one is within the tolerance.

    Args:
        recording: What `FittingData.rollout` returned.

    Returns:
        The `rate`, such that an error grows by exp(rate) a step, and `upper`, its 95% bootstrap bound.

    Examples:
        >>> import sensegym
        >>> from sensegym.toolkit import audit_recording
        >>> class Audited(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         self.growth = audit_recording(data.rollout())
        ...
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> policy = sensegym.calibrate(Audited, "SenseGym/Switch-Coast-v0", 0.1, episodes=8)
        >>> policy.scheduler.growth
        Expansion(rate=..., upper=...)
    """
    before, after = recording.error[:-1], recording.error[1:]
    usable = recording.running[1:] & ~recording.sensed[:-1] & (before <= 1) & (after <= LARGEST_ERROR)
    return audit_rate(before[usable], after[usable], recording.episodes.clusters[usable.nonzero()[1]])
