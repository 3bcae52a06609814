"""Coast a frozen model from every step of some tosses, and compute the features and cue of each sense."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sensegym.core.seeds import Split
from sensegym.stats.logistic import fit_logistic
from sensegym.traces.format import Traces
from sensegym.vnjepa.frozen import FrozenModel
from sensegym.vnjepa.networks import split
from sensegym.vnjepa.tosses import MOVE_UNIT, Tosses

LOWEST_CORNERS = 4
TRAVEL_STEPS = np.array([1, 2, 3, 4, 6, 8, 12, 16])

HORIZON = 16
TOLERANCE = 7.0  # On the fitting shard, about a tenth of 3-step coasts pass it.
RESOLUTION = 1 / 16  # Distances are rounded up to this: they compress well, and no violation is lost.


def compute_features(model: FrozenModel, latents: np.ndarray, travel: np.ndarray) -> np.ndarray:
    """(n, 28) numbers of order 1, from sensed latents and their predicted step lengths. Heading changes none.

    Columns 0-3 are the decoded heights of the lowest corners and 4-7 their vertical speeds; 8-11 the centre's
    height, its vertical and horizontal speed, and the spin; 12-19 the latent's invariants; and 20-27 the
    log(1 + length) of the predicted steps `TRAVEL_STEPS`.
    """
    corners, moves = model.decode(latents)
    heights, speeds = corners[:, :, 2], moves / MOVE_UNIT
    lowest = np.argsort(heights, axis=1)[:, :LOWEST_CORNERS]
    centre_speed = speeds.mean(axis=1)
    columns = [
        np.take_along_axis(heights, lowest, axis=1),
        np.take_along_axis(speeds[:, :, 2], lowest, axis=1),
        heights.mean(axis=1),
        centre_speed[:, 2],
        np.hypot(*centre_speed[:, :2].T),
        np.sqrt(np.square(speeds - centre_speed[:, None]).mean(axis=(1, 2))),
        split(latents)[1],
        np.log1p(travel[:, TRAVEL_STEPS - 1], dtype=np.float32),
    ]
    return np.column_stack(columns)


def compute_cue(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A logistic model whose last weight is the intercept."""
    return 0.5 + 0.5 * np.tanh((features @ weights[:-1] + weights[-1]) / 2)


def fit_cue(traces: Traces) -> np.ndarray:
    """Ridge logistic regression, on the share of the horizon that lies at or after the first violation."""
    violated = np.logical_or.accumulate(traces.errors > traces.tolerance, axis=1).mean(axis=1)
    inputs = np.column_stack([traces.features, np.ones(len(violated))])
    return fit_logistic(inputs, violated, np.zeros(inputs.shape[1]), precision=1e-12)


def _rounded(distances: np.ndarray) -> np.ndarray:
    return (np.ceil(distances / RESOLUTION) * RESOLUTION).astype(np.float16)


def trace(
    model: FrozenModel,
    tosses: Tosses,
    shard: Split | None = None,
    norm: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Traces:
    """Errors and predicted step lengths, by default in the block norm and dealt among the splits."""
    norm = norm or model.norm
    predicted = latents = model.encode(tosses.vectors())
    steps_left = tosses.steps_left
    errors, travel = np.zeros((2, len(latents), HORIZON))
    for column in range(HORIZON):
        before, predicted = predicted, model.predict(predicted)
        travel[:, column] = norm(predicted - before)
        rows = np.flatnonzero(steps_left > column)
        errors[rows, column] = norm(predicted[rows] - latents[rows + column + 1])
    shards = None if shard is None else np.full(len(tosses.lengths), shard, np.int8)
    return Traces(tosses.ends, _rounded(errors), _rounded(travel), shards=shards, tolerance=TOLERANCE)


def with_senses(traces: Traces, model: FrozenModel, tosses: Tosses, cue_weights: np.ndarray | None) -> Traces:
    """Add what each sense returns. It is large and quick to compute, so no file holds it."""
    latents = model.encode(tosses.vectors())
    features = compute_features(model, latents, traces.travel)
    cue = None if cue_weights is None else compute_cue(features, cue_weights)
    return replace(traces, belief=latents, features=features, cue=cue)
