"""From an env, a model and a controller to a task."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from sensegym.core.registry import DEFAULT_COST, ENTRY_POINTS
from sensegym.core.rollout import NativeBatch
from sensegym.core.sensing import Sensing
from sensegym.errors import SenseGymError, check_count
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.model import Distance
from sensegym.models.nested import take_rows
from sensegym.models.user_function import get_reset
from sensegym.wrappers.task_world import TaskConfig, TaskWorld, make_sync_envs
from sensegym.wrappers.trial import (
    TRIAL_ROWS,
    check_repeatable,
    check_stateless,
    measure_full_episode_steps,
    needs_trial,
)

DEFAULT_BATCH_SIZE = 256
ASYNC_BATCH_SIZE = 8  # An async env has a process for each row.


def _check_controller(world: TaskWorld) -> None:
    """A plain function may only be sampling, as from an action space, so `check_repeatable` warns of it."""
    controller, beliefs = world.task.controller, world.get_controller_inputs()
    if not (get_reset(controller) or inspect.isfunction(controller)):
        reversed_beliefs = take_rows(beliefs, np.arange(world.num_envs)[::-1].copy())
        check_stateless(lambda batch: world.controller.step(batch, None), beliefs, reversed_beliefs)


def _run_trial(task: TaskConfig) -> TaskConfig:
    """Check shapes, purity and repeatability on a few episodes, and fill in the env's name and limits."""
    with closing(task(TRIAL_ROWS)) as world:
        batch, base = NativeBatch(Sensing(world)), world.envs.unwrapped
        check_repeatable(batch)
        if isinstance(world, TaskWorld):
            _check_controller(world)
        time_limit, full_episode_steps = world.full_episode_steps or None, world.full_episode_steps
        if time_limit is None or task.outcomes or needs_trial(world, time_limit):
            full_episode_steps = measure_full_episode_steps(batch, time_limit)
        default_batch_size = ASYNC_BATCH_SIZE if isinstance(base, AsyncVectorEnv) else DEFAULT_BATCH_SIZE
        return replace(
            task,
            name=task.name or getattr(base.spec, "id", "task"),
            max_episode_steps=time_limit,
            full_episode_steps=full_episode_steps,
            max_batch_size=task.max_batch_size or default_batch_size,
        )


def build_task(
    config_class: type[TaskConfig],
    env: str | Callable[[int], VectorEnv],
    env_kwargs: dict[str, Any] | None,
    cost: float,
    *,
    tracking: TrackingConfig,
    name: str | None,
    outcomes: Sequence[str],
    num_envs: int | None,
    max_episode_steps: int | None,
    **fields: Any,
) -> EnvSpec:
    """Check the arguments of `make_task` on a few episodes. `fields` go to `config_class` as they are."""
    settings = dict(env_kwargs or {})
    if max_episode_steps is not None:
        check_count("max_episode_steps", max_episode_steps)
    if isinstance(env, str):
        limit = {} if max_episode_steps is None else {"max_episode_steps": max_episode_steps}
        spec = gym.registry.get(env, env)  # A worker process may lack the id.
        make_envs = partial(make_sync_envs, spec, settings | limit, tracking.ground_truth is not None)
        name = name or env
    elif callable(env):
        make_envs = partial(env, **settings)
    else:
        raise SenseGymError(
            f"env must be an id, or a function from num_envs to a vector env; got {env!r:.80}"
        )
    task = config_class(
        name=name or "",
        make_envs=make_envs,
        tracking=tracking,
        outcomes=(outcomes,) if isinstance(outcomes, str) else tuple(outcomes),
        max_batch_size=0 if num_envs is None else check_count("num_envs", num_envs),
        max_episode_steps=max_episode_steps,
        **fields,
    )
    task = _run_trial(task)
    id = re.sub(r"[^\w.-]+", "_", task.name)
    return EnvSpec(id, **ENTRY_POINTS, kwargs={"task": task, "cost": cost})


def make_task(
    env: str | Callable[[int], VectorEnv],
    model: Any,
    controller: Callable[[Any], Any],
    tolerance: float | None = None,
    *,
    distance: Distance | None = None,
    cue: Callable[[Any], Any] | None = None,
    draw: Callable[[Any, Any], Any] | None = None,
    reset_fraction: float = 0.0,
    ground_truth: str | Callable[[Any, dict[str, Any]], Any] | None = None,
    delay: int = 0,
    free_keys: Sequence[str] = (),
    outcomes: Sequence[str] = (),
    termination: str | None = None,
    max_episode_steps: int | None = None,
    num_envs: int | None = None,
    name: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
) -> EnvSpec:
    """Make a task from your own env, model and controller.

    It plays a few episodes at once, so that a wrong shape or a NaN is named before any long work.

    Without a tolerance there are only outcomes. The ICV's fields are NaN, and distances are in their own
    units. Certificates, the clairvoyant and schedulers that learn from errors are then refused. `data.score`
    and `data.tune` go by success, or else by return.

    Sync and async envs get one seed for each episode, so results do not depend on `num_envs`. A native vector
    env, such as `gym.make_vec("CartPole-v1", n)`, takes one seed for the whole batch. It can be scored, but
    training must restart single episodes, and so needs `vectorization_mode="sync"`. If your own vector env's
    `reset` takes a list of seeds and a `reset_mask`, say so with `metadata["seeds_each_row"] = True`.
    Seeds are folded to 32 bits, unless the vector env sets `metadata["accepts_63_bit_seeds"] = True`.

    Args:
        env: A Gymnasium id, or a function from a number of envs to a vector env in any autoreset mode.
            Observations may be a `Dict`, and may hold images.
        model: `(belief, action) -> belief`, or any other model.
        controller: A function or torch module from a batch of beliefs, or of the model's states, to a batch
            of actions. If it keeps a memory, give it `reset(mask)`, which is told the rows that start an
            episode.
        tolerance: The distance above which a step is a violation.
        distance: `(belief, truth) -> float`. By default it is the model's own, or else Euclidean.
        cue: `(observation) -> float`, what a sense tells of the risk ahead.
        draw: `(truth, belief) -> RGB array`, for `render` and `sensegym watch`. Both are laid out as the key
            `belief`. By default a picture is the env's own frame, above both as marks.
        reset_fraction: The share of the error that a sense leaves in the belief.
        ground_truth: A key of the env's `info`, or a function `(observation, info)`. The error is measured
            against it, and nothing else sees it. By default the truth is the current observation.
        delay: The steps from a sense, which is billed at once, to its delivery. The reset has no delay.
        free_keys: Keys of a `Dict` observation that arrive on every step, unbilled and undelayed.
        outcomes: Keys of an episode's last `info` to report. `return` and `steps` are always reported, and
            `success` is the env's last `is_success` or `success`.
        termination: What it means when an episode terminates early without `is_success` or `success`. With
            "failure", its last interval is stretched to the whole length, and counts as violated and lost.
            With "success", the remaining steps are left out. By default it is a failure, but you are asked if
            episodes end so even when every step is sensed. A truncation is never a failure.
        max_episode_steps: The length of a whole episode. By default it is the env's time limit. Without
            one, nothing is cut off, and it is the longest of seven episodes that sense on every step.
        num_envs: The most episodes that are played at once: by default 256, or 8 for an async env.
        name: What results call the task. By default, the env's id.
        env_kwargs: Settings for `gym.make`, or for the function.

    Returns:
        A task, which goes wherever an id does, `gym.make` included.

    Examples:
        >>> import gymnasium as gym, sensegym
        >>> task = sensegym.make_task("Pendulum-v1", "velocity", lambda beliefs: -beliefs[:, 2:], 0.5)
        >>> gym.make(task).action_space
        Discrete(2)
    """
    tracking = TrackingConfig(
        model,
        tolerance,
        distance,
        cue,
        reset_fraction,
        ground_truth=ground_truth,
        delay=delay,
        free_keys=free_keys,
        termination=termination,
    )
    return build_task(
        TaskConfig,
        env,
        env_kwargs,
        DEFAULT_COST,
        controller=controller,
        tracking=tracking,
        name=name,
        outcomes=outcomes,
        num_envs=num_envs,
        max_episode_steps=max_episode_steps,
        draw=draw,
    )
