"""Play a chunking policy in a world: which rows call it, when a chunk arrives, and what schedulers see."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from sensegym.core.global_generators import seed_global_generators
from sensegym.core.rollout import Batch
from sensegym.core.seeds import draw_keys
from sensegym.core.world import FLOAT32_MAX, MAX_DISTANCE
from sensegym.errors import SenseGymError, check_choice, check_count
from sensegym.models.layout import flatten
from sensegym.models.measured_world import MeasuredWorld
from sensegym.models.nested import map_leaves, replace_rows, take_rows
from sensegym.wrappers.chunk_policy import ChunkPolicy

MAX_PROBE_CALLS = 32


def make_noise_generator(episode_seed: int) -> np.random.Generator:
    """A generator whose first integer below 2**31 is the episode's seed for the global generators."""
    return np.random.default_rng(draw_keys(np.array([episode_seed])))


@dataclass(frozen=True)
class _Call:
    """The result of one call of the policy."""

    rows: np.ndarray
    actions: np.ndarray  # (rows, H, *action shape): the first sample.
    spreads: np.ndarray  # (rows, H): over the samples.

    def select(self, mask: np.ndarray) -> _Call:
        return _Call(self.rows[mask], self.actions[mask], self.spreads[mask])


class _ChunkBuffer:
    """A chunk for each row, and the index of its coming action.

    `travels` holds each action's share of the key `motion`, and `spreads` its `uncertainty`.
    """

    def __init__(self, num_envs: int, space: Any) -> None:
        self.actions = np.zeros((num_envs, 0, *space.shape), space.dtype)
        self.travels, self.spreads = np.zeros((2, num_envs, 0))
        self.lengths, self.indices = np.zeros((2, num_envs), int)

    def write(self, rows: np.ndarray, actions: np.ndarray) -> None:
        length = actions.shape[1]
        if length > self.actions.shape[1]:
            self.actions, self.travels, self.spreads = (
                np.pad(array, {1: (0, length - array.shape[1])})
                for array in (self.actions, self.travels, self.spreads)
            )
        self.actions[rows, :length], self.lengths[rows], self.indices[rows] = actions, length, 0

    def count_unplayed(self) -> np.ndarray:
        return self.lengths - self.indices

    def peek(self, rows: np.ndarray, count: int) -> np.ndarray:
        """The next `count` actions of `rows`. Past a chunk's end, its last action repeats."""
        column = rows[:, np.newaxis]
        return self.actions[
            column, np.minimum(self.indices[column] + np.arange(count), self.lengths[column] - 1)
        ]


class ChunkPlayer:
    """Chooses the controls of `world`, and adds the keys that `Chunked` documents.

    The world calls `reset` after its own. In a step it calls `force_senses` once the env has moved, and
    `advance` once the tracker has. Of a chunk in flight, schedulers are told only the length.
    """

    def __init__(self, world: MeasuredWorld, policy: ChunkPolicy, actions: str, lookahead: int) -> None:
        self.world, self.policy, self._space = world, policy, policy.space
        self._is_absolute = check_choice("kind of actions", actions, ("absolute", "increments")) == "absolute"
        self._lookahead = check_count("lookahead", lookahead, least=0)
        self._delivered = _ChunkBuffer(world.num_envs, self._space)
        # What will be played unless there is another call: the newest chunk, after the actions it waits for.
        self._committed = _ChunkBuffer(world.num_envs, self._space) if world.delay else self._delivered
        self._in_flight: deque[list[_Call]] = deque(maxlen=world.delay + 1)  # The calls of the last steps.
        self._observations: deque[Any] = deque(maxlen=policy.history)
        self._all_rows = np.arange(world.num_envs)
        self._noise_seeds = np.zeros(world.num_envs, int)  # A call's seed is this plus `_step_count`.
        self._step_count, self._has_model = 0, world.config.model is not None
        # The model's path from the last sense to the current step, and through the coming one.
        self._model_travel, self._model_motion = np.zeros((2, world.num_envs))
        self._is_due = np.zeros(world.num_envs, bool)  # Whether the coming step must sense.
        self._call_count = self._max_length = 0
        world.forces_senses = True
        keys = ["uncertainty", "actions_left"]
        if self._has_model:
            keys += ["model_motion", "model_residual"]
        if world.model.has_uncertainty:
            keys.append("model_uncertainty")
        for key in keys:
            world.expose(key, (1,), low=0)
        if lookahead:
            world.expose("plan", (lookahead, world.arrays["action"].shape[1]))

    def _to_vectors(self, actions: np.ndarray, leading_axes: int) -> np.ndarray:
        """Flatten each action. A discrete one becomes its one-hot vector."""
        leading_shape = actions.shape[:leading_axes]
        vectors = flatten(self._space, actions.reshape(-1, *actions.shape[leading_axes:]))
        return vectors.reshape(*leading_shape, -1).astype(float)

    def _read_observations(self, rows: np.ndarray) -> Any:
        steps = [take_rows(observation, rows) for observation in self._observations]
        if self.policy.history == 1:
            return steps[0]
        return map_leaves(lambda *leaves: np.stack(leaves, axis=1), *steps)

    def _group_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        """The rows of each call."""
        if not len(rows):
            return []
        if not self.policy.batched:
            return list(rows[:, np.newaxis])
        if not self.policy.uses_previous_chunk:
            return [rows]
        counts = self._committed.count_unplayed()[rows]
        return [rows[counts == count] for count in np.unique(counts)]

    def _call_policy(self, rows: np.ndarray, delay: int) -> _Call:
        previous_actions = None
        if self.policy.uses_previous_chunk:
            previous_actions = self._committed.peek(rows, self._committed.count_unplayed()[rows[0]])
        with seed_global_generators(int(self._noise_seeds[rows[0]]) + self._step_count):
            chunks = self.policy(self._read_observations(rows), previous_actions, delay)
        sample_count, length = chunks.shape[1:3]
        if length <= self.world.delay:
            raise SenseGymError(
                f"delay={self.world.delay} skips that many actions of each chunk, but the policy returned "
                f"only {length}"
            )
        self._call_count, self._max_length = self._call_count + 1, max(self._max_length, length)
        spreads = np.zeros((len(rows), length))
        if sample_count > 1:
            spreads = np.sqrt(self._to_vectors(chunks, 3).var(axis=1).sum(axis=2)).clip(max=FLOAT32_MAX)
        call = _Call(rows, chunks[:, 0], spreads)
        if self.world.delay:
            awaited_actions = self._committed.peek(rows, delay)
            self._committed.write(rows, call.actions)
            self._committed.actions[rows, :delay] = awaited_actions
        return call

    def _install(self, call: _Call, vectors: np.ndarray, played_vectors: np.ndarray) -> None:
        """Play the last actions of `call` from the coming step on. `vectors` follow `played_vectors`."""
        chunks, length, moves = self._delivered, vectors.shape[1], vectors
        if self._is_absolute:
            moves = vectors - np.concatenate([played_vectors[:, np.newaxis], vectors[:, :-1]], axis=1)
        chunks.write(call.rows, call.actions[:, -length:])
        chunks.travels[call.rows, :length] = np.sqrt(np.vecdot(moves, moves))
        chunks.spreads[call.rows, :length] = call.spreads[:, -length:]

    def _deliver(self, call: _Call) -> None:
        """Replace the old chunks. The residual is the mean distance from their unplayed actions."""
        world, rows = self.world, call.rows
        if self._has_model:
            world.arrays["model_residual"][rows, 0] = np.minimum(world.report["residual"][rows], MAX_DISTANCE)
        vectors = self._to_vectors(call.actions[:, world.delay :], 2)
        length = vectors.shape[1]
        differences = vectors - self._to_vectors(self._delivered.peek(rows, length), 2)
        overlaps = np.minimum(self._delivered.count_unplayed()[rows], length)
        is_shared = np.arange(length) < overlaps[:, np.newaxis]
        distances = np.vecdot(np.sqrt(np.vecdot(differences, differences)), is_shared)
        world.report["residual"][rows] = distances / np.maximum(overlaps, 1)
        self._install(call, vectors, self._to_vectors(world.control[rows], 1))

    def _plan(self) -> None:
        """Give the world the coming actions, and update the keys."""
        world, arrays, chunks = self.world, self.world.arrays, self._delivered
        indices, actions_left = chunks.indices, self._committed.count_unplayed()
        if world.delay:
            actions_left -= world.delay
        if world.has_ended_rows:  # Only their chunks can run out.
            indices, actions_left = np.minimum(indices, chunks.lengths - 1), np.maximum(actions_left, 0)
        coming = self._all_rows, indices
        world.plan(chunks.actions[coming])
        if self._has_model:
            self._model_motion = np.minimum(self._model_travel + world.report["travel"], MAX_DISTANCE)
            arrays["model_motion"][:, 0] = self._model_motion
            if world.model.has_uncertainty:
                arrays["model_uncertainty"][...] = arrays["uncertainty"]
        world.report["travel"], arrays["uncertainty"][:, 0] = chunks.travels[coming], chunks.spreads[coming]
        arrays["actions_left"][:, 0], self._is_due = actions_left, actions_left <= 1
        if self._lookahead:
            arrays["plan"][...] = self._to_vectors(chunks.peek(self._all_rows, self._lookahead), 2)

    def reset(self, rows: np.ndarray, noise_seeds: Any) -> None:
        """Call the policy for the first chunks of `rows`, which are delivered at once."""
        world = self.world
        observation = world.model.get_newest(world.observation)
        if len(rows) == world.num_envs:
            self._observations.extend([observation] * self.policy.history)
        else:
            first = take_rows(observation, rows)
            self._observations.extend([replace_rows(old, rows, first) for old in self._observations])
        for calls in self._in_flight:
            remaining = (call.select(~np.isin(call.rows, rows)) for call in calls)
            calls[:] = [call for call in remaining if len(call.rows)]
        self._noise_seeds[rows], self._model_travel[rows] = np.add(noise_seeds, 1 - self._step_count), 0
        self._committed.indices[rows] = self._committed.lengths[rows]
        for group in self._group_rows(rows):
            call = self._call_policy(group, delay=0)
            vectors = self._to_vectors(call.actions, 2)
            self._install(call, vectors, vectors[:, 0])
        if self._has_model:
            world.arrays["model_residual"][rows] = 0
        self._plan()

    def force_senses(self, sense: np.ndarray) -> np.ndarray:
        """Add the rows whose actions would otherwise run out. Return those that are billed for a call."""
        world = self.world
        world.report["forced"] = forced = self._is_due > (sense | world.report["done"])
        return (sense | forced) & world.playing if world.has_ended_rows else sense | forced

    def advance(self, sense: np.ndarray) -> None:
        """Count the coming actions as played, call the policy where `sense`, and deliver what is due."""
        world = self.world
        self._delivered.indices += 1
        if world.delay:
            self._committed.indices += 1
        self._step_count += 1
        self._observations.append(world.model.get_newest(world.observation))
        if self._has_model:
            self._model_travel = np.where(sense, 0.0, self._model_motion)
        groups = self._group_rows(sense.nonzero()[0])
        self._in_flight.append([self._call_policy(rows, world.delay) for rows in groups])
        if len(self._in_flight) > world.delay:
            for call in self._in_flight[0]:
                self._deliver(call)
        self._plan()

    def find_max_period(self, batch: Batch, min_period: float) -> int:
        """Coast in `batch`, which plays this world, until a chunk allows `min_period` steps per sense."""
        last_call, is_running = self._call_count + MAX_PROBE_CALLS, False
        while self._max_length - self.world.delay < max(min_period, 1) and self._call_count < last_call:
            if is_running:
                batch.step(np.zeros(self.world.num_envs, bool))
            else:
                batch.reset(last_call - self._call_count + self._all_rows)
            is_running = bool(batch.get_running().any())
        return self._max_length - self.world.delay
