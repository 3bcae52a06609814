"""Record traces of any model, on recorded episodes or on an env."""

import copy
import logging
import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from sensegym.core.global_generators import seed_global_generators
from sensegym.core.rollout import Batch, NativeBatch, choose_every_step, run_rollout
from sensegym.core.sensing import Sensing
from sensegym.core.world import Observation
from sensegym.datasets.choices import Choices, Names
from sensegym.datasets.copies import digest, first_alike
from sensegym.datasets.sources import read_trajectories
from sensegym.datasets.trajectories import check_size, note_copies
from sensegym.errors import SenseGymError, check_count, check_positive
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.measured_world import MeasuredWorld
from sensegym.models.model import get_model_name, load_model
from sensegym.models.nested import concatenate_rows, copy_leaves, list_leaves, stack_rows, take_rows
from sensegym.models.spec import encode_text
from sensegym.traces.coasts import (
    MAX_ERROR_COUNT,
    SHORTEST_HORIZON,
    ModelCoasts,
    acts,
    drift_from,
    spans_to_rows,
    stored_beliefs,
)
from sensegym.traces.episodes import RecordedEpisodes, RecordedSteps, convert_log
from sensegym.traces.format import Traces
from sensegym.wrappers.coast import Coast
from sensegym.wrappers.partial_action import WithController
from sensegym.wrappers.stack import EnvBatch, get_time_limit
from sensegym.wrappers.task_world import TaskConfig

MAX_ENV_STEPS = 1000  # Where an episode is truncated, on an env that has no time limit of its own.


def _record_rollout(batch: Batch, seeds: np.ndarray) -> list[dict[str, Any]]:
    """Sense on every step, and return each episode's observations, actions and truths."""
    world, steps = batch.sensings[0].world, []
    assert isinstance(world, MeasuredWorld)

    def record_step() -> None:
        truth = None if world.truth is None else world.model.get_newest(world.truth)
        steps.append(
            {
                "observations": world.model.get_newest(world.observation),
                "actions": copy_leaves(world.control),
                "truths": truth,
            }
        )

    def choose(obs: Observation) -> np.ndarray:
        record_step()
        return choose_every_step(obs)

    run_rollout(batch, seeds, choose)
    record_step()
    stacked, lengths = stack_rows(steps), batch.sensings[0].ledger["played_steps"]
    return [take_rows(stacked, (slice(length), row)) for row, length in enumerate(lengths)]


def _join_episodes(episodes: list[dict[str, Any]], world: MeasuredWorld) -> RecordedEpisodes:
    ends = np.cumsum([len(list_leaves(episode)[0]) for episode in episodes])
    originals = first_alike(digest(list_leaves(encode_text(episode))) for episode in episodes)
    steps = RecordedSteps(**concatenate_rows(episodes), missing=np.zeros(ends[-1], bool))
    return RecordedEpisodes(steps, world.observation_space, world.action_space, ends, originals, originals)


def _record_task(task: TaskConfig, seeds: np.ndarray) -> RecordedEpisodes:
    episodes = []
    for start in range(0, len(seeds), task.max_batch_size):
        batch_seeds = seeds[start : start + task.max_batch_size]
        with closing(task(len(batch_seeds))) as world:
            episodes += _record_rollout(NativeBatch(Sensing(world)), batch_seeds)
    return _join_episodes(episodes, world)


def _record_env(env: gym.Env, seeds: np.ndarray, policy: Any, ground_truth: Any) -> RecordedEpisodes:
    """Play `policy` on the observations; by default, random actions."""
    if get_time_limit(env) is None:
        env = gym.wrappers.TimeLimit(env, MAX_ENV_STEPS)
    action_space = copy.deepcopy(env.action_space)
    action_space.seed(int(seeds[0]))
    coast = Coast(env, ground_truth=ground_truth)
    batch = EnvBatch([WithController(coast, (lambda _: action_space.sample()) if policy is None else policy)])
    return _join_episodes([_record_rollout(batch, seed)[0] for seed in seeds[:, None]], coast.world)


def _is_env_id(name: str) -> bool:
    return name in gym.registry or bool(re.search(r"-v\d+$", name) and not Path(name).exists())


def _make(env_id: str) -> gym.Env:
    try:
        return gym.make(env_id)
    except (gym.error.Error, ImportError) as error:
        raise SenseGymError(f"{env_id} is neither a file nor an env that can be made: {error}") from error


def _compute_traces(coasts: ModelCoasts, config: TrackingConfig, horizon: int | None) -> Traces:
    lengths = coasts.ends - coasts.firsts
    rows, stop_beyond = spans_to_rows(coasts.firsts, lengths), config.tolerance if horizon is None else None
    if coasts.replay:  # Its errors are not scored, so they need not reach the tolerance.
        horizon = horizon or SHORTEST_HORIZON
    horizon = min(horizon or max(SHORTEST_HORIZON, MAX_ERROR_COUNT // len(rows)), int(lengths.max()) - 1)
    check_size(f"a trace of horizon {horizon}", len(rows), 2 * horizon)
    errors, travel = drift_from(coasts, rows, horizon, stop_beyond)
    cues = None
    if coasts.cue:
        cues = coasts.cue(take_rows(coasts.data.steps.observations, rows), like=np.zeros(len(rows))).astype(
            float
        )
    return Traces(
        np.cumsum(lengths),
        errors,
        travel,
        cue=cues,
        belief=stored_beliefs(coasts, rows),
        clusters=coasts.clusters,
        tolerance=config.tolerance,
        about={
            "model": get_model_name(config.model),
            "history": coasts.history,
            "acts": acts(coasts),
            "reading": asdict(coasts.data.reading) | {"notes": coasts.notes},
        },
        replay=coasts.replay and coasts.replay.select(rows),
    )


def record_traces(
    model: Any,
    source: Any,
    path: str | Path | None = None,
    *,
    tolerance: float | None = None,
    horizon: int | None = None,
    distance: Callable[[Any, Any], float] | None = None,
    cue: Callable[[Any], float] | None = None,
    ground_truth: Any = None,
    delay: int | None = None,
    free_keys: Names = None,
    episodes: int = 200,
    policy: Callable[[Any], Any] | None = None,
    seed: int = 0,
    columns: Names = None,
    episode: Names = None,
    time: Names = None,
    actions: Names = None,
    angles: Names = None,
    topic: str | None = None,
) -> Traces:
    """Coast a model from every step of some episodes, and keep its errors.

    The model gets the recorded actions. A missing reading keeps its step: a coast's errors are NaN from there
    on, and a sense there returns the last known reading. Images are not kept as beliefs. Notes on how a log
    was read go to the `sensegym` logger.

    With `update_state`, `ground_truth`, `delay` or `free_keys`, a step's error depends on more than the last
    sense. The traces then keep the episodes too, and scoring runs the model on them again. Their `errors` are
    only to look at: a filter's coasts start from the state that it has if every earlier step was sensed.

    Args:
        model: A function `(belief, action) -> belief`, or any other model that `certify` takes.
        source: A Gymnasium env or its id, any log that `certify` takes, or a task from `make_task`. A task
            brings its controller, and its model, tolerance and the like unless you give them.
        path: Where to save the traces as well. It cannot be the source.
        tolerance: The largest acceptable error. Errors keep their own units, so you can change it later.
        horizon: The coasting steps kept from each start. By default it is at least 32, if episodes are that
            long. It then grows until all but 0.1% of coasts have passed the tolerance, or the trace holds
            32 million errors (256 MB with their travel).
        distance: A function `(belief, truth) -> float`. By default it is Euclidean, or for an env's images
            the root mean square on a scale of 0 to 1.
        cue: A function `(observation) -> float`, for what a sense tells of the risk ahead.
        ground_truth: What the error is measured against: for an env as in `Coast`, and for a log its columns.
        delay: The steps from a sense to its delivery. By default 0.
        free_keys: What arrives unbilled on every step: keys of an env's `Dict` observation, or a log's
            columns.
        episodes: How many to play on an env. One with no time limit is cut at 1,000 steps.
        policy: A function `(observation) -> action` that plays the env from the truth. By default, actions
            are random.
        seed: The seed of the env's first episode, and of the random actions.
        columns: A log's coordinates. This and the following arguments are as in `certify`.
        episode: The columns that tell episodes apart.
        time: The column that orders and spaces the rows.
        actions: The columns that the model gets as its action.
        angles: The coordinates that wrap around, or the four of a quaternion.
        topic: The topic of a bag, or the sheet of a workbook.

    Returns:
        The traces.

    Examples:
        >>> import sensegym
        >>> sensegym.record_traces("hold", "Pendulum-v1", tolerance=1.0, episodes=4, horizon=8)
        Traces(4 episodes, 804 steps, horizon 8)
    """
    if horizon is not None:
        check_count("horizon", horizon)
    if tolerance is not None:
        check_positive("tolerance", tolerance)
    if path and isinstance(source, str | PathLike) and Path(path).resolve() == Path(source).resolve():
        raise SenseGymError(f"{path} is the source: save the traces under another name")
    task = source.kwargs.get("task") if isinstance(source, EnvSpec) else None
    given = {"model": model, "tolerance": tolerance, "distance": distance, "cue": cue, "delay": delay}
    given |= {"ground_truth": ground_truth, "free_keys": free_keys}
    config = task.tracking if isinstance(task, TaskConfig) else TrackingConfig()
    config = replace(config, **{name: value for name, value in given.items() if value is not None})
    uses_actions = load_model(config.model).uses_actions
    choices = Choices.of(columns, episode, time, actions, angles, topic)
    seeds = check_count("seed", seed, least=0) + np.arange(check_count("episodes", episodes))
    if isinstance(task, TaskConfig):
        choices.refuse("a task")
        if policy is not None or ground_truth is not None:
            raise SenseGymError(
                "a task has its own controller and ground truth: give no policy or ground_truth"
            )
        data, config = _record_task(task, seeds), replace(config, reset_fraction=0.0)
    elif isinstance(source, gym.Env):
        choices.refuse("an env")
        data = _record_env(source, seeds, policy, ground_truth)
    elif isinstance(source, str) and _is_env_id(source):
        choices.refuse("an env")
        with _make(source) as env:
            data = _record_env(env, seeds, policy, ground_truth)
    else:
        choices = Choices.of(
            columns, episode, time, actions, angles, topic, ground_truth=ground_truth, free_keys=free_keys
        )
        log = read_trajectories(source, choices, uses_actions)
        data, config = convert_log(log), replace(config, free_keys=log.free_keys)
    with seed_global_generators(seed):
        coasts = ModelCoasts(config, data)
        traces = _compute_traces(coasts, config, horizon)
    for note in coasts.notes:
        logging.getLogger("sensegym").warning(note)
    if copies := np.count_nonzero(coasts.copies | traces.copies):
        logging.getLogger("sensegym").warning(note_copies(copies))
    if path is not None:
        traces.save(path)
    return traces
