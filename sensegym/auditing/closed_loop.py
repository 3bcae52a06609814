"""Closed-loop episodes on real gym-pusht: planned with the exact dynamics, or with a model under a gate."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from sensegym.auditing.batching import Job, alone
from sensegym.auditing.fast_pusht import FastTable
from sensegym.auditing.interface import Checked
from sensegym.core.world import Observation
from sensegym.models.nested import take_rows
from sensegym.pusht.geometry import ARENA
from sensegym.pusht.physics import PATH
from sensegym.pusht.planner import Planner
from sensegym.stats.bounds import padded_bound
from sensegym.worldmodel.table import Table, stack

STEP_LIMIT = 300  # gym-pusht's own.
HORIZON = 16  # The steps of a plan that are certified.
AIM = 0.97  # Above the 0.95 of success, since the model's pose is a little off.


@dataclass(frozen=True)
class Episode:
    seed: int
    actions: np.ndarray
    poses: np.ndarray  # One more than the actions.
    solved: bool


def driving(table: Table, seed: int, policy: Callable[[Observation], Job[np.ndarray]]) -> Job[Episode]:
    """Play one of gym-pusht's seeds until it reports success."""
    reading = table.reset(seed)
    actions, poses = [], [reading["block_pose"]]
    for _ in range(STEP_LIMIT):
        actions.append((yield from policy(reading)))
        reading = table.step(actions[-1])
        poses.append(reading["block_pose"])
        if table.solved:
            break
    return Episode(seed, np.array(actions), np.array(poses), bool(table.solved))


def drive(table: Table, seed: int, policy: Callable[[Observation], np.ndarray]) -> Episode:
    """`driving`, by itself, under a plain function."""

    def deciding(reading: Observation) -> Job[np.ndarray]:
        yield from ()
        return policy(reading)

    return alone(driving(table, seed, deciding))


def drive_oracle(table: Table, seed: int, **settings: Any) -> Episode:
    """Plan with the exact dynamics, from the true state. `settings` go to the `Planner`."""
    planner = Planner(seed=seed, **settings)
    return drive(table, seed, lambda reading: planner(np.append(reading["agent_pos"], reading["block_pose"])))


def success_figures(episodes: list[Episode]) -> dict[str, Any]:
    """The success rate with its one-sided 95% Clopper-Pearson bounds."""
    solved, ones = np.array([episode.solved for episode in episodes], float), np.ones(len(episodes))
    steps = [len(episode.actions) for episode in episodes if episode.solved]
    return {
        "successes": len(steps),
        "episodes": len(episodes),
        "rate": float(solved.mean()),
        "lower_95": 1 - padded_bound(1 - solved, ones),
        "upper_95": padded_bound(solved, ones),
        "median_steps": float(np.median(steps)) if steps else None,
    }


def branch(table: FastTable, episode: Episode, step: int, targets: np.ndarray) -> tuple[np.ndarray, bool]:
    """The T's real poses if `targets` had followed `step` actions, and whether the pusher then touches it.

    It replays, as pymunk has no exact copy.
    """
    poses, pushed = [table.replay(episode.seed, episode.actions[:step])["block_pose"]], False
    for target in targets:
        poses.append(table.step(target)["block_pose"])
        pushed |= table.pushed
    return np.array(poses), pushed


@cache
def _pusher_weights(horizon: int) -> np.ndarray:
    """The pusher's position after each step, as weights on its start, its velocity and the targets."""
    position, velocity, *targets = np.eye(horizon + 2)
    rows = []
    for target in targets:
        shift, velocity = PATH[-1].reshape(2, 2) @ [target - position, velocity]
        position = position + shift
        rows.append(position)
    return np.array(rows)


@dataclass(frozen=True)
class Plan:
    """The first `HORIZON` targets of a plan, and the model's poses, from the present one on."""

    targets: np.ndarray
    poses: np.ndarray
    radius: float
    executed: bool


class Pilot:
    """Replans on a model from each reading. It executes a plan only if the plan passes the gate.

    The gate: the model's radius is at most `widest`, and the plan is healthy, in that it keeps the T on the
    table. On abstaining, the pusher holds its place for a step and the plan is dropped.
    """

    def __init__(self, model: Checked, widest: float = math.inf, aim: float = AIM, **settings: Any) -> None:
        self.model, self.widest = model, widest
        self.planner = Planner(aim=aim, **settings)
        self.plans: list[Plan] = []

    def deciding(self, reading: Observation) -> Job[np.ndarray]:
        plan = yield from self.proposing(reading)
        self.plans.append(plan)
        if plan.executed:
            return plan.targets[0]
        hold = reading["agent_pos"]
        self.planner.overrule(hold, hold)
        self.planner.targets = plan.targets[:0]
        return hold

    def proposing(self, reading: Observation) -> Job[Plan]:
        self._latent = yield self.model.encode, stack([reading])
        pose = yield self.model.poses, self._latent, np.zeros((1, 0, 2))
        search = self.planner.search(np.append(reading["agent_pos"], pose))
        state, velocity, targets = next(search)
        with suppress(StopIteration):
            while True:
                poses = yield self.model.poses, take_rows(self._latent, np.zeros(len(targets), int)), targets
                weights = _pusher_weights(targets.shape[1])
                pusher = weights[:, :2] @ [state[:2], velocity] + weights[:, 2:] @ targets
                state, velocity, targets = search.send(np.concatenate([pusher, poses[:, 1:]], axis=2))
        return (yield from self.foreseeing(self.planner.targets[:HORIZON].copy()))

    def foreseeing(self, targets: np.ndarray) -> Job[Plan]:
        """What the model makes of some targets, from the last reading."""
        (poses,), (radius,) = yield self.model.foresee, self._latent, targets[None]
        healthy = np.abs(poses[:, :2] - ARENA / 2).max() <= ARENA / 2
        return Plan(targets, poses, float(radius), bool(healthy and radius <= self.widest))
