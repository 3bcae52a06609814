"""From an env and a chunking policy to a task whose senses are the policy's calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from sensegym.core.registry import TASKS
from sensegym.core.rollout import NativeBatch
from sensegym.core.sensing import Sensing
from sensegym.errors import SenseGymError
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.model import Distance
from sensegym.wrappers.chunk_player import ChunkPlayer, make_noise_generator
from sensegym.wrappers.chunk_policy import ChunkPolicy
from sensegym.wrappers.task import build_task
from sensegym.wrappers.task_world import SeededEnvWorld, TaskConfig

CHUNK_COST = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class ChunkTaskConfig(TaskConfig):
    """What `make_chunk_task` was given. `controller` is the chunking policy."""

    actions: str = "absolute"
    history: int | None = None
    lookahead: int = 0

    def __call__(
        self, num_envs: int, tolerance: float | None = None, delay: int | None = None
    ) -> ChunkTaskWorld:
        tracking = self.tracking if tolerance is None else replace(self.tracking, tolerance=tolerance)
        if delay is not None:
            tracking = replace(tracking, delay=delay)
        return ChunkTaskWorld(replace(self, tracking=tracking), num_envs)


class ChunkTaskWorld(SeededEnvWorld):
    """The chunks supply the actions, so only the choice of when to call the policy is left."""

    def __init__(self, task: ChunkTaskConfig, num_envs: int) -> None:
        super().__init__(task, num_envs)
        policy = ChunkPolicy(task.controller, self.envs.single_action_space, task.history, batched=True)
        if hasattr(policy.owner, "reset"):
            raise SenseGymError(
                "the policy has a reset(), which declares a memory, but each call gets other episodes: use "
                "Chunked, with one policy for each env; or, if it is stateless, pass lambda obs: policy(obs)"
            )
        self.player = ChunkPlayer(self, policy, task.actions, task.lookahead)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        super().reset(rows, seeds)
        self.player.reset(rows, [make_noise_generator(seed).integers(2**31) for seed in seeds.tolist()])

    def step(self, sense: np.ndarray) -> None:
        self.step_envs_once()
        sense = self.player.force_senses(sense)
        super().step(sense)
        self.player.advance(sense)

    def find_max_period(self, min_period: float) -> float:
        return self.player.find_max_period(NativeBatch(Sensing(self)), min_period)

    def data_digest(self) -> str:
        return f"{super().data_digest()} delay={self.delay}"


def make_chunk_task(
    env: str | Callable[[int], VectorEnv],
    policy: Any,
    delay: int = 0,
    *,
    model: Any = None,
    tolerance: float | None = None,
    actions: str = "absolute",
    history: int | None = None,
    lookahead: int = 0,
    distance: Distance | None = None,
    cue: Callable[[Any], Any] | None = None,
    draw: Callable[[Any, Any], Any] | None = None,
    outcomes: Sequence[str] = (),
    termination: str | None = None,
    max_episode_steps: int | None = None,
    num_envs: int | None = None,
    name: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> EnvSpec:
    """Make a task from your env and a chunking policy, which is called on batches.

    It plays as `Chunked` does, with the same keys. On each step the policy is called at most once, on the
    rows that sense. The reward is the env's own, minus 0.1 for each sense, and with a tolerance minus 1 for
    each step of a violated interval. `delay` is also a setting of the task, as in `gym.make(task, delay=4)`.

    The global generators are seeded for each call, from its first row's episode and step. So a score repeats,
    but the noise that a row gets depends on the other rows.

    Args:
        env: A Gymnasium id, or a function from a number of envs to a vector env.
        policy: A function, a torch module or a LeRobot policy. It maps a batch of observations to shape
            (rows, H, *action shape) or (rows, samples, H, *action shape). If it sets `batched = False`, it
            is called for each row, as by `Chunked`. It can keep no memory, so it may have no `reset()`.
        delay: As for `Chunked`.
        model: As for `Chunked`.
        tolerance: As for `Chunked`.
        actions: As for `Chunked`.
        history: As for `Chunked`. In a batch, time is the second axis.
        lookahead: As for `Chunked`.
        distance: As for `make_task`.
        cue: As for `make_task`.
        draw: As for `make_task`.
        outcomes: As for `make_task`.
        termination: As for `make_task`.
        max_episode_steps: As for `make_task`.
        num_envs: As for `make_task`. It bounds the rows of a call.
        name: As for `make_task`.
        env_kwargs: As for `make_task`.

    Returns:
        A task, which goes wherever an id does, `gym.make` included.

    Examples:
        >>> import gymnasium as gym, numpy as np, sensegym
        >>> task = sensegym.make_chunk_task("Pendulum-v1", lambda obs: np.zeros((len(obs), 8, 1)), delay=2)
        >>> gym.make(task).reset(seed=0)[0]["actions_left"].item()
        6.0
    """
    if isinstance(env, str) and env in TASKS:
        raise SenseGymError(f"{env} already charges for its observations: give a plain env, or use Chunked")
    tracking = TrackingConfig(model, tolerance, distance, cue, delay=delay, termination=termination)
    return build_task(
        ChunkTaskConfig,
        env,
        env_kwargs,
        CHUNK_COST,
        controller=policy,
        tracking=tracking,
        name=name,
        outcomes=outcomes,
        num_envs=num_envs,
        max_episode_steps=max_episode_steps,
        draw=draw,
        actions=actions,
        history=history,
        lookahead=lookahead,
    )
