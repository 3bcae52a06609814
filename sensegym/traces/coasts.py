"""A model, run from many start steps of some trajectories at once."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sensegym.core.world import FLOAT32_MAX
from sensegym.datasets.trajectories import counted
from sensegym.errors import SenseGymError
from sensegym.models.belief_world import BeliefWorld, TrackingConfig
from sensegym.models.nested import concatenate_rows, take_rows
from sensegym.models.purity import check_purity
from sensegym.models.spec import TrackingSpec
from sensegym.traces.episodes import RecordedEpisodes, RecordedSteps
from sensegym.traces.model_replay import ModelReplay

BATCH_ROWS = 16_384
# The default horizon: at least this long, then on until hardly a coast is clean, or to this many errors.
SHORTEST_HORIZON, HARDLY_ANY, MAX_ERROR_COUNT = 32, 0.001, 32_000_000


def spans_to_rows(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` rows from `firsts[i]` on, for each i in turn."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


class ModelCoasts:
    """Coasts a model over recorded episodes, from any of the rows `firsts[i]` to `ends[i] - 1`.

    A model with a `history` of k senses k rows at once, so its first sense is at an episode's k-th row.
    The error is NaN from the moment that a coast, or its sense, meets a missing row.

    Attributes:
        replay: What scores a schedule, where coasts cannot. A filter's coasts start from the state that it
            has if every earlier step was sensed.
    """

    def __init__(self, config: TrackingConfig, data: RecordedEpisodes) -> None:
        self.data, self._steps = data, data.steps
        sample = take_rows(data.steps.observations, [0])
        world = BeliefWorld(1, data.observation_space, data.action_space, config, data.metric, sample)
        self.model, self.cue, self.history = world.model, world.cue, world.model.history
        if data.steps.actions is None:
            self.model.predictor.name += " (action=None, as the log has none: name them with --actions)"
        firsts = np.append(0, data.ends[:-1]) + self.history - 1
        usable = data.ends - firsts >= 2
        if not usable.any():
            problem = f"no episode has the {self.history + 1} consecutive rows that one coasting step needs."
            raise SenseGymError(" ".join([problem, *data.reading.notes]))
        self.firsts, self.ends, self.clusters = firsts[usable], data.ends[usable], data.clusters[usable]
        self.copies = data.originals[usable] != np.flatnonzero(usable)
        self.notes = list(data.reading.notes)
        if lost := np.count_nonzero(~usable):
            self.notes.append(f"Left out {counted(lost, 'episode')} of fewer than {self.history + 1} rows.")
        self._missing_before = (
            np.append(0, np.cumsum(data.steps.missing)) if data.steps.missing.any() else None
        )
        rows = np.array([[self.firsts[0]], [self.ends[-1] - 2]])
        probe = (
            self.read_observations(rows[0]),
            self.read_observations(rows[1]),
            take_rows(data.steps.actions, rows[0]),
        )
        check_purity(self.model, self.cue, probe[:2], probe[2], data.action_space)
        self.replay: ModelReplay | None = None
        if data.steps.truths is not None:
            self.model.check_ground_truth(take_rows(data.steps.truths, [0]), sample)
        if self.model.is_filter or world.delay or world.free_keys or data.steps.truths is not None:
            self.replay = ModelReplay(TrackingSpec.describe(world, probe), self._read_all_windows())

    def _read_all_windows(self) -> RecordedSteps:
        if self.history == 1:
            return self._steps
        rows = np.arange(len(self._steps.missing)).clip(min=self.history - 1)  # No earlier row is replayed.
        observations, truths = self._read_windows((self._steps.observations, self._steps.truths), rows)
        return replace(self._steps, observations=observations, truths=truths)

    def _read_windows(self, batch: Any, rows: np.ndarray) -> Any:
        return take_rows(batch, rows[:, None] + np.arange(1 - self.history, 1) if self.history > 1 else rows)

    def read_observations(self, rows: np.ndarray) -> Any:
        """What a sense at each row returns."""
        return self._read_windows(self._steps.observations, rows)

    @cached_property
    def _sensed_states(self) -> tuple[Any, np.ndarray]:
        """The state after a sense at every row, each computed once, and each row's index among them."""
        model, rows, ends = self.model, self.firsts, self.ends
        if not model.is_filter:
            rows = spans_to_rows(rows, ends - rows)
        states, visited = [model.initialize_state(self.read_observations(rows))], [rows]
        while model.is_filter and len(running := np.flatnonzero(rows + 1 < ends)):
            prior = model.predict(
                take_rows(states[-1], running), take_rows(self._steps.actions, rows[running])
            )
            rows, ends = rows[running] + 1, ends[running]
            states.append(model.update_state(prior, self.read_observations(rows)))
            visited.append(rows)
        indices = np.zeros(self.data.ends[-1], int)
        indices[np.concatenate(visited)] = np.arange(sum(map(len, visited)))
        return concatenate_rows(states), indices

    def begin(self, rows: np.ndarray) -> Any:
        """The model's states after those senses."""
        if not (self.model.is_latent or self.model.is_filter):
            return self.model.initialize_state(self.read_observations(rows))
        states, indices = self._sensed_states
        return take_rows(states, indices[rows])

    def _get_true_estimates(self, rows: np.ndarray, estimates: Any) -> Any:
        if self._steps.truths is not None:
            return self.model.convert_truth(self._read_windows(self._steps.truths, rows), estimates)
        if self.model.is_filter:
            return self.model.convert_truth(self.read_observations(rows), estimates)
        return self.model.compute_estimate(self.begin(rows))

    def advance(self, states: Any, starts: np.ndarray, age: int) -> tuple[Any, np.ndarray]:
        """The states `age` steps after the senses at `starts`, from those a step before; their errors."""
        model, rows = self.model, starts + age
        with np.errstate(over="ignore", invalid="ignore"):
            states = model.predict(
                states, take_rows(self._steps.actions, rows - 1) if model.uses_actions else None
            )
            if model.free_keys:
                states = model.apply_free_keys(
                    states, {key: self._steps.observations[key][rows] for key in model.free_keys}
                )
            estimates = model.compute_estimate(states)
            errors = model.compute_distance(estimates, self._get_true_estimates(rows, estimates))
        if (missing := self._missing_before) is not None:
            errors = np.where(missing[rows + 1] > missing[starts + 1 - self.history], np.nan, errors)
        return states, errors


def drift_from(coasts: ModelCoasts, rows: np.ndarray, horizon: int, stop_beyond: float | None) -> np.ndarray:
    """Errors and travel from these rows, as (2, rows, horizon or fewer).

    It ends early once nearly every coast that could go on has had an error above `stop_beyond`.
    """
    room = coasts.ends[np.searchsorted(coasts.ends, rows, "right")] - 1 - rows
    drift, clean = np.zeros((2, len(rows), horizon), np.float32), np.ones(len(rows), bool)
    batches = np.array_split(np.arange(len(rows)), -(-len(rows) // BATCH_ROWS))
    states = [(live, coasts.begin(rows[live])) for live in batches]
    for age in range(1, horizon + 1):
        for number, (live, beliefs) in enumerate(states):
            if not (inside := room[live] >= age).any():
                continue
            live, before = live[inside], take_rows(beliefs, np.flatnonzero(inside))
            beliefs, errors = coasts.advance(before, rows[live], age)
            states[number] = live, beliefs
            with np.errstate(over="ignore", invalid="ignore"):
                estimates = map(coasts.model.compute_estimate, (beliefs, before))
                drift[0, live, age - 1] = errors
                drift[1, live, age - 1] = np.fmin(coasts.model.compute_distance(*estimates), FLOAT32_MAX)
        if stop_beyond is not None:
            clean &= drift[0, :, age - 1] <= stop_beyond
            if SHORTEST_HORIZON <= age < horizon and clean[room > age].mean() <= HARDLY_ANY:
                return drift[:, :, :age].copy()
    return drift


def stored_beliefs(coasts: ModelCoasts, rows: np.ndarray) -> np.ndarray | None:
    """Flat vectors. Images are left out."""
    model = coasts.model
    if model.layout.holds_image(""):
        return None
    return model.layout.split(model.get_belief(model.compute_estimate(coasts.begin(rows))))[""].astype(
        np.float32
    )


def acts(coasts: ModelCoasts) -> bool:
    """Whether predictions depend on actions, and so cannot be made ahead of them."""
    return coasts.model.uses_actions and coasts.data.steps.actions is not None
