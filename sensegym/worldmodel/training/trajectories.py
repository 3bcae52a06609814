"""Training data: scripted trajectories on the compiled physics, as true states or as encoded frames."""

import math
from dataclasses import dataclass

import numpy as np

from sensegym.pusht.camera import frames
from sensegym.pusht.geometry import ARENA, CENTRE, rotate
from sensegym.pusht.simulator import Simulator
from sensegym.worldmodel.selfsupervised.encoder import Encoder, place
from sensegym.worldmodel.selfsupervised.latent import LATENT_SIZE, make_latents

STEPS = 48
FULL_SPEED_SHARE = 0.4  # The share of episodes that head for random targets anywhere, at full speed.

MARGINS = (70.0, 220.0)  # Half of the episodes start anywhere, and half near the middle.
BATCH_EPISODES = 128


@dataclass(frozen=True)
class Trajectories:
    """Arrays of (steps, episodes, ...). `before` and `after` are five-number states."""

    before: np.ndarray
    velocity: np.ndarray
    target: np.ndarray
    after: np.ndarray


def centres(poses: np.ndarray) -> np.ndarray:
    x, y, angle = np.moveaxis(poses, -1, 0)
    return np.stack([x, y], -1) + np.stack(rotate(np.cos(angle), np.sin(angle), *CENTRE), -1)


def simulate_trajectories(
    generator: np.random.Generator, episodes: int, margin: float = 80.0, jolt: float = 0.0
) -> Trajectories:
    """The T starts `margin` px inside the walls. Jolts of `jolt` px give a noisy pose's overlaps."""
    poses = np.column_stack([np.zeros((episodes, 2)), generator.uniform(0, math.tau, episodes)])
    centre = generator.uniform(margin, ARENA - margin, (episodes, 2))
    poses[:, :2] = centre - centres(poses)
    simulator = Simulator(episodes)
    simulator.reset(np.hstack([np.clip(generator.normal(centre, 70), 0, ARENA), poses]))
    full_speed = generator.random((episodes, 1)) < FULL_SPEED_SHARE
    reach = np.where(full_speed, np.inf, 8 * 25 ** generator.random((episodes, 1)))
    change_probability = np.where(full_speed, 0.15, generator.uniform(0.05, 0.5, (episodes, 1)))
    waypoint, pace, steps = centre, reach, []
    for _ in range(STEPS):
        for axis in "xy":
            shake = generator.normal(0, jolt, episodes) * (generator.random(episodes) < 0.2)
            simulator.blocks["pose"][axis] += shake
        before, velocity = simulator.states, simulator.pusher_velocities
        near = generator.normal(centres(before[:, 2:]), 60)
        change = generator.random((episodes, 1)) < change_probability
        waypoint = np.where(
            change, np.where(full_speed, generator.uniform(0, ARENA, near.shape), near), waypoint
        )
        pace = np.where(change, reach * generator.uniform(0.1, 1, reach.shape), pace)
        way = waypoint - before[:, :2]
        way *= np.minimum(1, pace / (np.linalg.norm(way, axis=1, keepdims=True) + 1e-9))
        target = np.clip(before[:, :2] + way, 0, ARENA)
        steps.append((before, velocity, target, simulator.step(target)))
    return Trajectories(*map(np.stack, zip(*steps, strict=True)))


@dataclass(frozen=True)
class EncodedTrajectories:
    """What the self-supervised model learns from: it holds no true pose."""

    latents: np.ndarray  # (steps, episodes, LATENT_SIZE), each encoded from its own frame.
    targets: np.ndarray  # (steps, episodes, 2), sent after each.


def encode_trajectories(
    generator: np.random.Generator, encoder: Encoder, episodes: int
) -> EncodedTrajectories:
    batches = max(len(MARGINS), episodes // BATCH_EPISODES)
    shape = STEPS, batches, BATCH_EPISODES
    latents, targets = np.empty((*shape, LATENT_SIZE), np.float32), np.empty((*shape, 2), np.float32)
    for batch in range(batches):
        trajectories = simulate_trajectories(generator, BATCH_EPISODES, MARGINS[batch % len(MARGINS)])
        targets[:, batch] = trajectories.target
        for step, states in enumerate(trajectories.before):
            pushers = states[:, :2].copy()
            placements = place(encoder, frames(states), pushers)
            latents[step, batch] = make_latents(pushers, trajectories.velocity[step], placements)
    return EncodedTrajectories(latents.reshape(STEPS, -1, LATENT_SIZE), targets.reshape(STEPS, -1, 2))
