"""Fit the heads of both frozen models: error quantiles by the pinball loss, and the linear pose decoder."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from sensegym.core.descent import batch_of, descend, export, perceptron, tensors
from sensegym.core.network import Layers
from sensegym.worldmodel.decoder import nudged
from sensegym.worldmodel.latent import (
    CERTIFICATE_QUANTILE,
    CERTIFICATE_SIZES,
    advance,
    make_latents,
    poses_of,
    summarise_paths,
)
from sensegym.worldmodel.predictor import Experts
from sensegym.worldmodel.selfsupervised.dynamics import Dynamics
from sensegym.worldmodel.selfsupervised.dynamics import advance as advance_self_supervised
from sensegym.worldmodel.selfsupervised.latent import (
    HEAD_SIZES,
    QUANTILES,
    as_records,
    decoder_inputs,
    head_inputs,
)
from sensegym.worldmodel.table import corner_errors
from sensegym.worldmodel.training.dynamics import moves_between
from sensegym.worldmodel.training.trajectories import STEPS, EncodedTrajectories, simulate_trajectories

HORIZONS = (1, 4, 8, 16, 24)
START_NOISE = 0.3  # Pixels: about the decoder's error on each axis.
BATCH_EPISODES = 2000

STARTS, MAX_COAST_STEPS = range(0, 32, 4), 32
JITTER = 0.5  # Pixels, a tenth of a frame's own. Without poses, the encoder's error cannot be measured.


def _make_examples(generator: np.random.Generator, experts: Experts) -> list[tuple[np.ndarray, np.ndarray]]:
    trajectories, examples = simulate_trajectories(generator, BATCH_EPISODES), []
    start = generator.integers(STEPS - HORIZONS[-1] + 1)
    poses = nudged(trajectories.before[start, :, 2:], generator.normal(0, START_NOISE, (BATCH_EPISODES, 3)))
    path = [make_latents(trajectories.before[start, :, :2], trajectories.velocity[start], poses)]
    worst = np.zeros(BATCH_EPISODES)
    for step in range(start, start + HORIZONS[-1]):
        path.append(advance(experts, path[-1], trajectories.target[step]))
        worst = np.maximum(worst, corner_errors(poses_of(path[-1]), trajectories.after[step, :, 2:]))
        if len(path) - 1 in HORIZONS:
            examples.append((summarise_paths(np.stack(path, axis=1)), np.log(worst)))
    return examples


def train_certificate(generator: np.random.Generator, experts: Experts, effort: float) -> dict[str, Layers]:
    parts = [part for _ in range(math.ceil(40 * effort)) for part in _make_examples(generator, experts)]
    inputs, errors = map(np.concatenate, zip(*parts, strict=True))
    steps = math.ceil(8000 * effort)
    return {
        "certificate": fit_quantiles(
            inputs, errors[:, None], [CERTIFICATE_QUANTILE], CERTIFICATE_SIZES["certificate"], steps
        )
    }


def fit_quantiles(
    inputs: np.ndarray, errors: np.ndarray, quantiles: Sequence[float], sizes: Sequence[int], steps: int
) -> Layers:
    """A network whose output k is quantile k of column k of `errors`."""
    *columns, levels = tensors(inputs, errors, np.array(quantiles))
    network = perceptron(sizes)

    def pinball() -> torch.Tensor:
        x, error = batch_of(512, *columns)
        excess = error - network(x)
        return torch.maximum(levels * excess, (levels - 1) * excess).mean()

    descend(network, pinball, steps, rate=5e-3)
    return export(network)


def train_head(encoded: EncodedTrajectories, dynamics: Dynamics, effort: float) -> Layers:
    """The error is the distance from a predicted latent to the one that the encoder then gives."""
    inputs, errors = [], []
    for start in STARTS:
        latents, worst = encoded.latents[start], np.zeros(encoded.latents.shape[1])
        for seen, targets in zip(
            encoded.latents[start:][:MAX_COAST_STEPS], encoded.targets[start:], strict=False
        ):
            x, y, turn = moves_between(latents, seen).T
            error = np.hypot(np.hypot(x, y) + np.abs(turn), JITTER)
            worst = np.maximum(worst, error)
            inputs.append(head_inputs(latents))
            errors.append(np.log([error, worst]).T)
            latents = advance_self_supervised(dynamics, latents, targets)
    steps = math.ceil(12_000 * effort)
    return fit_quantiles(np.concatenate(inputs), np.concatenate(errors), QUANTILES, HEAD_SIZES, steps)


def fit_decoder(latents: np.ndarray, poses: np.ndarray) -> Layers:
    """Least squares, on the frames that the sprite redraws best."""
    misfits = as_records(latents)["misfit"]
    kept = misfits <= np.quantile(misfits, 0.9)
    inputs = np.column_stack([decoder_inputs(latents), np.ones(len(latents))])
    answers = np.column_stack([poses[:, :2], np.cos(poses[:, 2]), np.sin(poses[:, 2])])
    return (np.ascontiguousarray(np.linalg.lstsq(inputs[kept], answers[kept])[0], np.float32),)
