"""Train the flow-matching policy on demonstrations of the built-in controller. Needs the extra `learn`."""

from pathlib import Path
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.descent import batch_of, export, perceptron, seeded_torch, tensors, torch
from sensegym.core.seeds import BLOCK as SEED_BLOCK
from sensegym.pusht.controller import steer
from sensegym.pusht.geometry import CENTRE
from sensegym.pusht.physics import advance_block, advance_pusher, place_block
from sensegym.report.progress import progress, spinner
from sensegym.tasks.pusht_chunks.env import POSE, PushTVectorEnv
from sensegym.tasks.pusht_chunks.policy import (
    CHUNK_LENGTH,
    EULER_STEPS,
    LENGTH_UNIT,
    NAME,
    SIZES,
    compute_features,
    to_block_frame,
)
from sensegym.worldmodel.weights import save_part

EPISODES, MAX_STEPS = 14_000, 200
MAX_ACTION_NOISE, NOISE_CORRELATION = 25.0, 0.8  # A standard deviation in pixels; between adjacent steps.
BUMP_PROBABILITY, BUMP_STD = 0.02, 5.0  # In addition to the env's own bumps.
UPDATES, BATCH_SIZE = 8000, 1536
MUON_RATE, ADAM_RATE, MOMENTUM, WEIGHT_DECAY = 0.02, 0.003, 0.95, 0.02
HUBER_DELTA = 0.04  # In `LENGTH_UNIT`s.


@kernel
def _label_scenes(chunks: np.ndarray, rows: np.ndarray, scenes: np.ndarray, scratch: Any) -> None:
    """Fill `chunks` with the controller's next targets, from the measured pose and on the nominal physics."""
    pusher, block = scratch.pusher, scratch.model
    block.cog_x, block.cog_y = CENTRE
    for index, row in enumerate(rows):
        scene = scenes[row]
        scratch.pusher = scene.pusher
        place_block(block, pusher, scene.measured.x, scene.measured.y, scene.measured.angle)
        spot = scene.spot
        for step in range(CHUNK_LENGTH):
            spot = steer(pusher, block.pose, scene.goal, spot)
            if step == 0:
                scene.spot = spot
            chunks[index, step, 0], chunks[index, step, 1] = pusher.target_x, pusher.target_y
            advance_block(block, pusher)
            advance_pusher(pusher)


def collect_demonstrations(episodes: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The features and the clean chunk of each state that the controller visits under noise and bumps."""
    envs = PushTVectorEnv(episodes)
    observations, _ = envs.reset(seed=generator.integers(SEED_BLOCK, size=episodes).tolist())
    scenes, scratch = envs.world.scenes, envs.world.scenes[:1].copy()
    noise_stds = MAX_ACTION_NOISE * generator.random((episodes, 1)) ** 2
    noise, targets = np.zeros((2, episodes, 2))
    features, labels = [], []
    for _ in range(MAX_STEPS):
        rows = np.flatnonzero(~envs.world.report["done"])
        chunks = np.empty((len(rows), CHUNK_LENGTH, 2))
        _label_scenes(chunks, rows, scenes, scratch[0])
        features.append(compute_features(observations[rows]))
        labels.append(np.float32(to_block_frame(observations[rows, POSE], chunks) / LENGTH_UNIT))
        noise = NOISE_CORRELATION * noise + generator.normal(
            0, (1 - NOISE_CORRELATION**2) ** 0.5, noise.shape
        )
        targets[rows] = chunks[:, 0]
        is_bumped = generator.random(episodes) < BUMP_PROBABILITY
        for axis in "xy":
            scenes["truth"]["pose"][axis] += is_bumped * generator.normal(0, BUMP_STD, episodes)
        observations, *_ = envs.step(targets + noise_stds * noise)
    return np.concatenate(features), np.concatenate(labels).reshape(-1, 2 * CHUNK_LENGTH)


def _orthogonalize_matrix(matrix: torch.Tensor) -> torch.Tensor:
    """Muon's Newton-Schulz iteration. `torch.optim.Muon` runs it in bfloat16, which most CPUs emulate."""
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(5):
        gram = matrix.T @ matrix
        matrix = 3.4445 * matrix + matrix @ (2.0315 * gram @ gram - 4.775 * gram)
    return matrix


def fit_network(features: torch.Tensor, chunks: torch.Tensor, updates: int) -> torch.nn.Sequential:
    """Regress the clean chunk at the sampler's flow times, with Muon on hidden weights and Adam elsewhere."""
    network = perceptron(SIZES)
    hidden_weights: list[Any] = [layer.weight for layer in network[:-1:2]]
    momenta = {weight: torch.zeros_like(weight) for weight in hidden_weights}
    adam = torch.optim.Adam([part for part in network.parameters() if part not in momenta], betas=(0.9, 0.99))
    loss_weights = 1 / (1 + torch.arange(CHUNK_LENGTH) / 8)  # Early targets are played most often.
    for update in progress(range(updates), "Training"):
        inputs, clean = batch_of(BATCH_SIZE, features, chunks)
        times = torch.randint(EULER_STEPS, (BATCH_SIZE, 1)) / EULER_STEPS
        noisy = torch.lerp(torch.randn_like(clean), clean, times)
        errors = (network(torch.hstack([inputs, times, times * noisy])) - clean).square()
        loss = (loss_weights * (errors[:, ::2] + errors[:, 1::2] + HUBER_DELTA**2).sqrt()).mean()
        network.zero_grad()
        loss.backward()
        rate_factor = min(50 * (update + 1), updates - update) / updates
        adam.param_groups[0]["lr"] = ADAM_RATE * rate_factor
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                momentum.lerp_(weight.grad, 1 - MOMENTUM)
                direction = _orthogonalize_matrix(weight.grad.lerp(momentum, MOMENTUM))
                weight -= MUON_RATE * rate_factor * (direction + WEIGHT_DECAY * weight)
    return network


def train_policy(output_directory: Path, seed: int, effort: float) -> None:
    generator = np.random.default_rng(seed)
    with spinner("Collecting demonstrations"):
        features, chunks = tensors(*collect_demonstrations(round(effort * EPISODES) + 1, generator))
    with seeded_torch(generator):
        network = fit_network(features, chunks, round(effort * UPDATES) + 1)
    save_part(output_directory, NAME, {"flow": tuple(layer.astype(np.float16) for layer in export(network))})
