"""A few episodes that sense on every step, played before a user's env is scored."""

import logging
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from sensegym.core.rollout import Batch, choose_every_step, choose_no_step, run_rollout
from sensegym.core.seeds import Split, episode_seeds
from sensegym.core.world import World
from sensegym.errors import SenseGymError
from sensegym.models.measured_world import MeasuredWorld
from sensegym.models.nested import map_leaves, to_array
from sensegym.models.purity import are_close, compute_seeded
from sensegym.models.user_function import get_owner, get_reset
from sensegym.wrappers.partial_action import WithController
from sensegym.wrappers.stack import EnvBatch, list_layers

TRIAL_ROWS = 7  # Few sizes of an observation or an action could be mistaken for it.
TRIAL_SEEDS = episode_seeds(0, Split.TRAIN, TRIAL_ROWS)
MAX_TRIAL_STEPS = 20_000
UNREPEATABLE = (
    "The same seeds gave other episodes the second time, so scores will not repeat exactly. Look for an "
    "unseeded generator, a controller or policy with a memory and no reset, or a wrapper that keeps "
    "learning, as NormalizeObservation does."
)


def _list_worlds(batch: Batch) -> list[Any]:
    return [sensing.world for sensing in batch.sensings]


def _gather(batch: Batch, name: str) -> np.ndarray:
    return batch.gather(lambda sensing: getattr(sensing.world, name))


def _count_played_steps(batch: Batch) -> np.ndarray:
    return batch.gather(lambda sensing: sensing.ledger["played_steps"]) - 1


def check_repeatable(batch: Batch) -> None:
    """Play two steps twice, which also shows a wrong shape or an impure model at once."""
    seeds = TRIAL_SEEDS[: len(batch.get_running())]
    first, second = (run_rollout(batch, seeds, choose_every_step, max_steps=2) for _ in range(2))
    if not all(np.array_equal(first[key], second[key]) for key in first):
        logging.getLogger("sensegym").warning(UNREPEATABLE)


def needs_trial(world: World, time_limit: int | None) -> bool:
    """Whether whole episodes must be played to settle how an early end is scored."""
    if not (isinstance(world, MeasuredWorld) and world.has_tolerance):
        return False
    return world.config.termination is None or not time_limit


def find_unexplained_rows(batch: Batch, full_episode_steps: int) -> np.ndarray:
    """After a rollout: the rows that ended early, and count as failed only by default."""
    return (_gather(batch, "unexplained") & (_count_played_steps(batch) < full_episode_steps)).nonzero()[0]


def check_endings(batch: Batch, full_episode_steps: int) -> None:
    """After a rollout that sensed on every step: ask for `termination` if an episode ended for no reason."""
    rows = find_unexplained_rows(batch, full_episode_steps)
    if len(rows) and _list_worlds(batch)[0].has_tolerance:
        step_count = _count_played_steps(batch)[rows].min()
        raise SenseGymError(
            f"an episode terminated after {step_count} of {full_episode_steps} steps with every step "
            'sensed, and its info has no is_success: pass termination="success" if that means a goal was '
            'reached, or termination="failure" to count the remaining steps as violated'
        )


def measure_full_episode_steps(batch: Batch, time_limit: int | None) -> int:
    """Play whole episodes, check how they end, and return `time_limit` or else the longest one's steps."""
    for world in _list_worlds(batch):
        world.full_episode_steps = time_limit or MAX_TRIAL_STEPS
    # A call of a chunking policy may be slow, and without a tolerance any complete episodes will do.
    choose = choose_no_step if world.forces_senses and not world.has_tolerance else choose_every_step
    run_rollout(batch, TRIAL_SEEDS, choose, max_steps=world.full_episode_steps)
    if time_limit is None and not batch.finished:
        raise SenseGymError(f"an episode ran past {MAX_TRIAL_STEPS:,} steps: give max_episode_steps")
    declared_failures = _gather(batch, "failed") & ~_gather(batch, "unexplained")
    if time_limit is None and world.has_tolerance and declared_failures.all():
        raise SenseGymError(
            f"all {TRIAL_ROWS} trial episodes failed, and the env has no time limit, so the length of a "
            "whole episode is unknown: give max_episode_steps, or wrap the env in gym.wrappers.TimeLimit"
        )
    full_episode_steps = time_limit or int(_count_played_steps(batch).max())
    check_endings(batch, full_episode_steps)
    return full_episode_steps


def check_stateless(call: Callable[[Any], Any], beliefs: Any, other_beliefs: Any) -> None:
    """Refuse a controller without `reset` whose action for `beliefs` changes after another call."""

    def compute_actions(argument: Any) -> np.ndarray:
        return compute_seeded(lambda: map_leaves(to_array, call(argument)))

    expected = compute_actions(beliefs)
    compute_actions(other_beliefs)
    if not are_close(expected, compute_actions(beliefs)):
        raise SenseGymError(
            "the envs share a controller that depends on its earlier calls, which would mix their episodes: "
            "give it a reset(), under Coast build one inside the function that makes the env, and draw from "
            "the global generators"
        )


def check_controllers(envs: list[gym.Env]) -> None:
    """Refuse a controller that two of these envs share, if it has a memory and no `reset`."""
    wrappers = [layer for env in envs for layer in list_layers(env) if isinstance(layer, WithController)]
    owners = [get_owner(wrapper.controller) for wrapper in wrappers]
    if len(set(map(id, owners))) == len(owners) or get_reset(wrappers[0].controller):
        return
    batch = EnvBatch(envs)
    run_rollout(batch, TRIAL_SEEDS[: len(envs)], choose_every_step, max_steps=1)
    first, second = _list_worlds(batch)[:2]
    check_stateless(
        lambda world: wrappers[0].call_controller(world.get_first_controller_input()), first, second
    )
