"""Which coordinate causes most of a model's error."""

import numpy as np

from sensegym.traces.coasts import ModelCoasts

COASTS, MAX_STEP_COUNT = 2000, 200_000
WORST_SHARE = 0.1


def main_error(coasts: ModelCoasts, deadline: int) -> str | None:
    """The coordinate with the largest share of the worst errors, one step past the deadline.

    None where there is only one, where nothing errs, or where the distance is not made of coordinates.
    """
    data, model, values = coasts.data, coasts.model, coasts.data.steps.observations
    if model.is_latent or model.distance or data.metric is None or values[0].size == 1:
        return None
    age = min(deadline + 1, int(np.median(coasts.ends - coasts.firsts)) - 1)
    counts = np.maximum(coasts.ends - coasts.firsts - age, 0).cumsum()
    picks = np.random.default_rng(0).integers(counts[-1], size=min(COASTS, MAX_STEP_COUNT // age))
    episodes = np.searchsorted(counts, picks, side="right")
    starts = coasts.ends[episodes] - age - (counts[episodes] - picks)
    beliefs = coasts.begin(starts)
    for step in range(1, age + 1):
        beliefs, errors = coasts.advance(beliefs, starts, step)
    known = np.flatnonzero(np.isfinite(errors) & (errors > 0))
    if not len(known):
        return None
    worst = known[errors[known] >= np.quantile(errors[known], 1 - WORST_SHARE)]
    parts = data.metric.parts(
        model.get_belief(model.compute_estimate(beliefs))[worst], values[starts[worst] + age]
    )
    shares = np.mean((parts / errors[worst, None]) ** 2, axis=0)
    label = data.metric.label(int(shares.argmax()), data.reading.columns)
    return f"{label}, with {shares.max():.0%} of the worst errors"
