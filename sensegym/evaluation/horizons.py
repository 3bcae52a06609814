"""Play a chunking policy at each fixed horizon and delay."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym

from sensegym.core.registry import TASKS
from sensegym.errors import SenseGymError, check_count
from sensegym.evaluation.checkpoints import Outcome
from sensegym.evaluation.env_runner import EnvLike, EnvRunner, resolve_env
from sensegym.evaluation.horizon_table import HorizonSweep
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import Cell
from sensegym.evaluation.snapshot import Snapshot
from sensegym.evaluation.sweep import (
    CellJob,
    close_shared_runner,
    list_distinct,
    make_cell_jobs,
    open_shared_runner,
    snapshot_env,
)
from sensegym.scheduling.clock import Clock
from sensegym.wrappers.chunk_task import make_chunk_task
from sensegym.wrappers.task_world import TaskConfig


def _list_default_horizons(chunk_length: int, delays: list[int]) -> list[int]:
    powers = {2**exponent for exponent in range(chunk_length.bit_length())}
    return sorted(powers | {chunk_length - delay for delay in delays if delay < chunk_length})


def _open_chunk_runner(env: Snapshot, delay: int) -> EnvRunner:
    try:
        env_runner = open_shared_runner(env)
    except TypeError as error:
        error.add_note(f"SenseGym called the function that makes the env with delay={delay}.")
        raise
    if not env_runner.world.forces_senses:
        raise SenseGymError(f"{env_runner.name} has no chunking policy: make it with make_chunk_task")
    if env_runner.world.delay != delay:
        raise SenseGymError(
            f"the env was made with delay={delay}, but has delay={env_runner.world.delay}: pass it to Chunked"
        )
    return env_runner


def _get_own_delay(task: EnvLike) -> int:
    config = getattr(resolve_env(task), "kwargs", {}).get("task")
    return config.tracking.delay if isinstance(config, TaskConfig) else 0


def run_horizons(
    task: EnvLike,
    horizons: Iterable[int] | None,
    delays: Iterable[int] | None,
    episodes: int,
    seed: int,
    metric: str | None,
    runner: Runner,
    env_kwargs: dict[str, Any] | None = None,
    must_resume: bool = False,
) -> HorizonSweep:
    """`task` takes the setting `delay`. The other arguments are those of `sweep_horizons`."""
    if isinstance(task, str) and task in gym.registry and task not in TASKS:
        raise SenseGymError(f"{task} has no chunking policy: give one, or a task from make_chunk_task")
    if "delay" in (env_kwargs or {}):
        raise SenseGymError("delay cannot be a setting here: give a list of delays")
    if delays is None:
        delays = [_get_own_delay(task)]
    delays = sorted(check_count("delay", delay, least=0) for delay in list_distinct("delays", delays))
    envs = {delay: snapshot_env(task, (env_kwargs or {}) | {"delay": delay}) for delay in (0, *delays)}
    try:
        env_runner = _open_chunk_runner(envs[0], 0)
        env_runner.check_metric(metric)
        chunk_length = int(env_runner.world.find_max_period(min_period=1))
        if horizons is None:
            horizons = _list_default_horizons(chunk_length, delays)
        horizons = sorted(check_count("horizon", horizon) for horizon in list_distinct("horizons", horizons))
        if horizons[0] + delays[0] > chunk_length:
            raise SenseGymError(
                f"horizon + delay must be at most the chunk's {chunk_length} actions, but the least is "
                f"{horizons[0]} + {delays[0]}"
            )
        cell = Cell(
            env_runner.name, None, check_count("episodes", episodes), None, check_count("seed", seed, 0)
        )
        jobs: dict[tuple[int, int], CellJob] = {}
        for delay in delays:
            allowed = [horizon for horizon in horizons if horizon + delay <= chunk_length]
            if allowed:
                _open_chunk_runner(envs[delay], delay)
                clocks = {f"horizon {horizon}": Clock(horizon - 1) for horizon in allowed}
                delay_jobs = make_cell_jobs(clocks, envs[delay], [cell], runner, must_resume)
                jobs |= {(horizon, delay): job for horizon, job in zip(allowed, delay_jobs, strict=True)}
        results = Outcome.joined(runner.run(list(jobs.values()))).results
    finally:
        close_shared_runner()
    return HorizonSweep(dict(zip(jobs, results, strict=True)), horizons, delays, seed, metric)


def sweep_horizons(
    env: EnvLike,
    policy: Any = None,
    horizons: Iterable[int] | None = None,
    delays: Iterable[int] | None = None,
    *,
    episodes: int = 200,
    seed: int = 0,
    metric: str | None = None,
    workers: int | None = 1,
    cluster: str | None = None,
    resume: str | Path | None = None,
    env_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> HorizonSweep:
    """Find how many actions to play from each call of a chunking policy, at each latency.

    Each horizon is played at each delay once, on the same episodes. A cell in which horizon + delay exceeds
    the chunk's length is marked, and not played.

    Args:
        env: With a policy: a Gymnasium id, or a function from a number of envs to a vector env. Without one:
            a task from `make_chunk_task`, its id or `.py` file, or a function that takes `delay=` and
            returns a `Chunked` env.
        policy: A batched chunking policy, as for `make_chunk_task`.
        horizons: Steps from one call to the next. By default, the powers of 2 and the longest that each
            delay allows.
        delays: Steps from a call to the arrival of its chunk. By default, the task's own delay, or else 0.
        episodes: Episodes in each cell.
        seed: Picks the episodes.
        metric: What marks the best horizon, as in `sweep`. By default it is `success`, or `return` if no
            episode succeeds.
        workers: As in `sweep`.
        cluster: As in `sweep`.
        resume: A directory that keeps each finished cell, as in `sweep`. An unfinished cell starts again.
        env_kwargs: Settings for the env, or for the task.
        **options: With a policy: other arguments of `make_chunk_task`, such as `history` and `num_envs`.

    Returns:
        The results, which print as a table.

    Examples:
        >>> import numpy as np, sensegym
        >>> def policy(observations):
        ...     return np.zeros((len(observations), 8, 1))
        >>> table = sensegym.sweep_horizons("Pendulum-v1", policy, [4, 8], [0, 2], episodes=2)
        >>> table.to_frame()["allowed"].to_list()
        [True, True, True, False]
    """
    if "delay" in options:
        raise SenseGymError("give the delays as a list, as in delays=[0, 4], and not as delay")
    if isinstance(policy, list | tuple | range):
        raise SenseGymError(f"the second argument is the policy: write horizons={policy!r}")
    if policy is not None:
        task_env: Any = env
        env, env_kwargs = make_chunk_task(task_env, policy, env_kwargs=env_kwargs, **options), None
    elif options:
        raise SenseGymError(f"{', '.join(options)} can be given only with a policy; a task has its own")
    must_resume = resume is not None
    runner = Runner(Path(resume or "."), workers, cluster, must_resume)
    return run_horizons(env, horizons, delays, episodes, seed, metric, runner, env_kwargs, must_resume)
