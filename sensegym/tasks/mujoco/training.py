"""Train a robot's controller by augmented random search (Mania, Guy and Recht, 2018), and then its ensemble.

It needs the extra `learn`.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sensegym.core.descent import batch_of, descend, export, perceptron, seeded_torch, tensors, torch
from sensegym.core.network import Network
from sensegym.errors import check_count, check_positive
from sensegym.report.progress import spinner
from sensegym.tasks.mujoco.envs import Motors, RobotVectorEnv
from sensegym.tasks.mujoco.robots import ROBOTS, Robot
from sensegym.tasks.mujoco.weights import LinearController, RobotWeights, ScaledDistance

CHANGE_CHANCE, WEAKENED = 0.7, (0.65, 1.0)
DIRECTIONS, KEPT_DIRECTIONS = 16, 8
PERTURBATION_STD, STEP_SIZE = 0.03, 0.02

MEMBERS, HIDDEN = 4, (128, 128)
EPISODES, STEPS = 1500, 200
UPDATES, BATCH, RATE = 30_000, 256, 0.004
MAX_NOISE = 0.3
CLIP = 6.0  # Standard deviations. It keeps a long coast finite.


@dataclass(frozen=True)
class SearchConfig:
    rounds: int
    steps: int  # Longer than a task's episode where a robot could gain by diving at the end.
    noise: float  # Far above a task's, so that the gait survives stale beliefs.
    standing_penalty: float = 0.0  # Against a first optimum that only stays upright.


SEARCH_CONFIGS = {"half-cheetah": SearchConfig(400, 300, 0.35), "hopper": SearchConfig(250, 500, 0.1, 0.5)}


def _run_episodes(
    envs: RobotVectorEnv, controller: LinearController, seeds: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Each row's return and steps, and all that was observed."""
    observations, _ = envs.reset(seed=seeds.tolist())
    returns, steps = np.zeros((2, envs.num_envs))
    active, seen = np.ones(envs.num_envs, bool), []
    while active.any():
        seen.append(observations[active])
        observations, rewards, fallen, out_of_time, _ = envs.step(controller(observations))
        returns, steps = returns + rewards * active, steps + active
        active &= ~(fallen | out_of_time)
    return returns, steps, np.concatenate(seen)


def search_controller(robot: Robot, generator: np.random.Generator, effort: float) -> LinearController:
    config = SEARCH_CONFIGS[robot.name]
    envs = RobotVectorEnv(2 * DIRECTIONS, robot, Motors(config.noise, CHANGE_CHANCE, WEAKENED), config.steps)
    weights = np.zeros((robot.model.nu, envs.states.shape[1] - 1))
    centre, spreads = np.zeros(weights.shape[1]), np.ones(weights.shape[1])
    moments = np.zeros((3, weights.shape[1]))  # The count, sum and sum of squares of all observations.
    rounds = max(round(effort * config.rounds), 1)
    for index in range(rounds):
        directions = generator.standard_normal((DIRECTIONS, *weights.shape))
        perturbed = weights + PERTURBATION_STD * np.concatenate([directions, -directions])
        seeds = np.tile(generator.integers(2**32, size=DIRECTIONS), 2)
        returns, steps, seen = _run_episodes(envs, LinearController(perturbed / spreads, centre), seeds)
        scores = (returns - config.standing_penalty * steps).reshape(2, DIRECTIONS)
        kept = np.argsort(-scores.max(axis=0))[:KEPT_DIRECTIONS]
        slopes = (scores[0, kept] - scores[1, kept]) / (scores[:, kept].std() + 1e-9)
        step_size = STEP_SIZE * min(1, 3 * (1 - index / rounds))
        weights += step_size * np.tensordot(slopes, directions[kept], 1) / KEPT_DIRECTIONS
        moments += [(seen**power).sum(axis=0) for power in range(3)]
        centre = moments[1] / moments[0]
        spreads = np.sqrt(moments[2] / moments[0] - centre**2) + 1e-6
    return LinearController(weights / spreads, centre)


def _collect_transitions(
    robot: Robot, controller: LinearController, episodes: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Observations, the torques that the motors really gave, and the changes that followed.

    So the model learns the body, near its gait and off it, and knows nothing of weak motors.
    """
    envs = RobotVectorEnv(episodes, robot, Motors(change_chance=0.5, weakened=(0.7, 1.0)), STEPS)
    before, _ = envs.reset(seed=generator.integers(2**32, size=episodes).tolist())
    noise_std = MAX_NOISE * generator.random((episodes, 1)) ** 2
    active, parts = np.ones(episodes, bool), []
    for _ in range(STEPS):
        actions = controller(before) + noise_std * generator.standard_normal(envs.applied.shape)
        after, _, fallen, _, _ = envs.step(actions)
        parts.append([column[active] for column in (before, envs.applied, after - before)])
        before, active = after, active & ~fallen
    observations, torques, changes = map(np.concatenate, zip(*parts, strict=True))
    return observations, torques, changes


def _fit_member(inputs: np.ndarray, changes: np.ndarray, spreads: np.ndarray, updates: int) -> Network:
    """Minimises the task's own distance, which a rare hard landing sways less than it would a square."""
    mean, scale, sizes = inputs.mean(axis=0), 1 / inputs.std(axis=0), changes.std(axis=0)
    standard, targets, units = tensors(
        ((inputs - mean) * scale).clip(-CLIP, CLIP), changes / sizes, sizes / spreads
    )
    network = perceptron([inputs.shape[1], *HIDDEN, changes.shape[1]])

    def loss() -> torch.Tensor:
        given, expected = batch_of(BATCH, standard, targets)
        return torch.linalg.vector_norm((network(given) - expected) * units, dim=1).mean()

    descend(network, loss, updates, RATE)
    *hidden, last = export(network)
    packed = [*((layer, "ReLU") for layer in hidden), (last * sizes.astype(np.float32), "Identity")]
    layers = [[layer[:-1].T.copy(), layer[-1].copy(), activation] for layer, activation in packed]
    columns = np.array([mean, scale, np.full_like(mean, CLIP)], np.float32)[..., None]
    return dict(zip(("mean", "scale", "clip"), columns, strict=True)) | {"layers": layers}


def fit_ensemble(
    robot: Robot, controller: LinearController, generator: np.random.Generator, effort: float
) -> RobotWeights:
    observations, torques, changes = _collect_transitions(
        robot, controller, round(effort * EPISODES) + 1, generator
    )
    inputs, spreads = np.hstack([observations, torques]), observations.std(axis=0)
    with seeded_torch(generator):
        networks = [
            _fit_member(inputs, changes, spreads, round(effort * UPDATES) + 1) for _ in range(MEMBERS)
        ]
    return RobotWeights(controller, networks, ScaledDistance(spreads))


def train_robot(name: str, out: Path, seed: int, effort: float) -> None:
    check_count("seed", seed, least=0)
    check_positive("effort", effort)
    robot = ROBOTS[name]
    with spinner("Searching for a controller"):
        controller = search_controller(robot, np.random.default_rng(seed), effort)
    with spinner("Training the ensemble"):
        fit_ensemble(robot, controller, np.random.default_rng([seed, 1]), effort).save(
            out / f"{name}.npz", robot
        )
