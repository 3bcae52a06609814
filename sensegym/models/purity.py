"""The one check that a model's members are pure functions, and a fingerprint of their results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.core.global_generators import seed_global_generators
from sensegym.errors import SenseGymError
from sensegym.models.layout import sample_batch
from sensegym.models.model import Model
from sensegym.models.nested import count_rows, is_numeric, list_leaves, take_rows, to_array
from sensegym.models.user_function import UserFunction

RELATIVE_TOLERANCE = 1e-4  # A GPU may round the same product differently twice.
MAX_ACTION_SAMPLES = 8
MAX_FINGERPRINT_SIZE = 64  # Numbers of each result.

Calls = dict[str, Callable[[], Any]]


def compute_seeded(call: Callable[[], Any], seed: int = 0) -> np.ndarray:
    """All numbers of the result of `call`, with the global generators seeded."""
    with seed_global_generators(seed), np.errstate(over="ignore", invalid="ignore"):
        leaves = list_leaves(call())
    return np.concatenate([to_array(leaf).ravel() for leaf in leaves if is_numeric(leaf)], dtype=float)


def _compute_row(call: Callable[[], Any], row: int) -> np.ndarray:
    return compute_seeded(lambda: take_rows(call(), slice(row, row + 1)))


def are_close(first: np.ndarray, second: np.ndarray, tolerance: float = RELATIVE_TOLERANCE) -> bool:
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(
        first, second, tolerance, tolerance * scale / 100, True
    )


def _bind_members(
    model: Model, cue: UserFunction | None, observation: Any, action: Any, seed: int = 0
) -> Calls:
    """A call of each member, with its arguments fixed to those of one step from `observation`."""
    with seed_global_generators(seed), np.errstate(over="ignore", invalid="ignore"):
        state = model.initialize_state(observation)
        predicted = model.predict(state, action)
        estimates = model.compute_estimate(predicted), model.compute_estimate(state)
    calls: Calls = {}
    if model.initializer:
        calls[model.initializer.name] = partial(model.initialize_state, observation)
    if model.encoder and model.is_filter:
        calls[model.encoder.name] = partial(model.encoder, observation)
    if model.uses_actions:
        calls["the model's predict"] = partial(model.predict, state, action)
    if model.updater:
        calls[model.updater.name] = partial(model.update_state, predicted, observation)
    if model.updater and model.free_keys:
        free_observation = {key: observation[key] for key in model.free_keys}
        calls[f"{model.updater.name} on the free keys"] = partial(
            model.apply_free_keys, predicted, free_observation
        )
    if model.is_filter and model.decoder:
        calls[model.decoder.name] = partial(model.compute_estimate, predicted)
    if model.distance:
        calls[model.distance.name] = partial(model.compute_distance, *estimates)
    if model.uncertainty:
        calls[model.uncertainty.name] = partial(model.compute_uncertainty, predicted)
    if cue:
        calls[cue.name] = partial(cue, model.get_newest(observation))
    return calls


def _sample_other_action(space: spaces.Space | None, action: Any) -> Any:
    """A batch like `action`, with other values unless the space hardly has any."""
    if space is None:
        return None
    for seed in range(MAX_ACTION_SAMPLES):
        other = take_rows(sample_batch(space, seed), np.zeros(count_rows(action), int))
        if not all(map(np.array_equal, list_leaves(other), list_leaves(action), strict=True)):
            break
    return other


def check_purity(
    model: Model,
    cue: UserFunction | None,
    observations: tuple[Any, Any],
    action: Any,
    action_space: spaces.Space | None,
    row: int = 0,
) -> None:
    """Refuse a member whose `row` changes after calls on the second observation and another action."""
    calls = _bind_members(model, cue, observations[0], action)
    expected = {name: _compute_row(call, row) for name, call in calls.items()}
    other_calls = _bind_members(model, cue, observations[1], _sample_other_action(action_space, action))
    for name, call in calls.items():
        for other_call in other_calls.values():
            _compute_row(other_call, row)
        if not are_close(expected[name], _compute_row(call, row)):
            raise SenseGymError(
                f"{name} gave two results for the same arguments, so it depends on earlier calls: keep that "
                "memory in the state, with initialize_state and update_state, and draw random numbers from "
                "the global generators"
            )


def compute_fingerprint(
    model: Model, cue: UserFunction | None, observation: Any, action: Any
) -> dict[str, Any]:
    """Some results by member, to recognize the model by. Sampled ones are None: they vary with the device."""
    fingerprint: dict[str, Any] = {}
    calls, reseeded_calls = (_bind_members(model, cue, observation, action, seed) for seed in (0, 1))
    for name, call in calls.items():
        result = compute_seeded(call)
        is_deterministic = np.array_equal(
            result, compute_seeded(reseeded_calls[name], seed=1), equal_nan=True
        )
        fingerprint[name] = result[:: len(result) // MAX_FINGERPRINT_SIZE + 1] if is_deterministic else None
    return fingerprint
