"""Fit the push network, and then the wall network to what the push network gets wrong."""

import numpy as np
import torch

from sensegym.core.descent import batch_of, descend, export, perceptron, tensors
from sensegym.core.network import Layers
from sensegym.pusht.contacts import WALL_MIDDLE
from sensegym.pusht.geometry import rotate, wrap
from sensegym.worldmodel.latent import advance_latents, as_records, make_latents
from sensegym.worldmodel.predictor import (
    CLEAR_OF_WALLS,
    LEVER,
    PUSH,
    PUSH_SIZES,
    SCRATCH,
    WALL,
    WALL_SIZES,
    Experts,
)
from sensegym.worldmodel.training.trajectories import STEPS, centres, simulate_trajectories

EPISODES_AT_ONCE = 512
JOLT = 0.7
BATCH = 512


def _examples(generator: np.random.Generator, experts: Experts, mode: int, episodes: int) -> list[np.ndarray]:
    """The inputs, true answers and scales of the steps of some play that fall to one network."""
    trajectories = simulate_trajectories(generator, episodes, 80 if mode == WALL else 220, JOLT)
    before, velocity, target, after = (
        array.reshape(STEPS * episodes, -1) for array in vars(trajectories).values()
    )
    latents = as_records(make_latents(before[:, :2], velocity, before[:, 2:]))
    predicted, inputs = latents.copy(), np.empty((len(latents), WALL_SIZES[0]), np.float32)
    scratch = np.zeros((episodes, *SCRATCH), np.float32)
    for step in range(STEPS):
        part = slice(step * episodes, (step + 1) * episodes)
        advance_latents(latents[part], target[part], experts, scratch, predicted[part])
        inputs[part] = scratch[:, 0, : WALL_SIZES[0]]
    start, end = centres(before[:, 2:]), centres(after[:, 2:])
    off_middle = np.abs(np.hstack([start, end]) - WALL_MIDDLE).max(axis=1)
    kept = (predicted["gate"]["mode"] == mode) & (off_middle < (300 if mode == WALL else CLEAR_OF_WALLS))
    gate, angle, inputs = predicted["gate"][kept], before[kept, 4], inputs[kept]
    x, y = rotate(np.cos(angle), -np.sin(angle), *(end - start)[kept].T)
    turn = LEVER * wrap(after[kept, 4] - angle)
    answers = np.column_stack([gate["mirror"] * x, y, gate["mirror"] * turn]) / gate["scale"][:, None]
    if mode == WALL:
        return [inputs, answers - inputs[:, -3:], gate["scale"]]
    return [inputs[:, : PUSH_SIZES[0]], answers, gate["scale"]]


def _fit(generator: np.random.Generator, experts: Experts, mode: int, episodes: int, steps: int) -> Layers:
    parts = [
        _examples(generator, experts, mode, EPISODES_AT_ONCE) for _ in range(0, episodes, EPISODES_AT_ONCE)
    ]
    inputs, answers, scales = tensors(*map(np.concatenate, zip(*parts, strict=True)))
    weights = scales.sqrt()  # Halfway between the error in pixels and the error relative to the push.
    network = perceptron(WALL_SIZES if mode == WALL else PUSH_SIZES)

    def loss() -> torch.Tensor:
        x, answer, weight = batch_of(BATCH, inputs, answers, weights)
        return torch.linalg.vector_norm(network(x) - answer, dim=1) @ weight / BATCH

    descend(network, loss, steps, rate=4e-3)
    return export(network)


def train_predictor(generator: np.random.Generator, effort: float) -> dict[str, Layers]:
    push, wall = (export(perceptron(sizes)) for sizes in (PUSH_SIZES, WALL_SIZES))
    push = _fit(generator, (push, wall), PUSH, int(150_000 * effort), int(150_000 * effort))
    wall = _fit(generator, (push, wall), WALL, int(300_000 * effort), int(60_000 * effort))
    return {"push": push, "wall": wall}
