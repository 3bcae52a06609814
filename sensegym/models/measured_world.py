"""A belief beside its truth: the sensor's window and delay, the error, and the rule for how episodes end."""

from collections import deque
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from sensegym.core.global_generators import seed_global_generators
from sensegym.datasets.distances import Metric
from sensegym.errors import SenseGymError, check_choice
from sensegym.models.belief_world import BeliefWorld, TrackingConfig
from sensegym.models.layout import clip_to_space
from sensegym.models.nested import (
    copy_leaves,
    is_numeric,
    list_leaves,
    map_leaves,
    replace_rows,
    take_rows,
)
from sensegym.models.purity import check_purity
from sensegym.models.spec import TrackingSpec

SUCCESS_KEYS = ("is_success", "success")


def _find_changed_rows(before: Any, after: Any) -> np.ndarray:
    def compare_leaf(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
        return (first != second).reshape(len(first), -1).any(axis=1) if is_numeric(first) else None

    return np.logical_or.reduce(list_leaves(map_leaves(compare_leaf, before, after))).nonzero()[0]


class MeasuredWorld(BeliefWorld):
    """Hands the tracker only what has arrived, and measures its estimate against the truth.

    A subclass supplies the episodes. Its `reset` calls `receive_first`. Before each `step` it calls
    `receive`, and `end_episode` for each row that ended. A step then runs in this order:

    1. `measure_coasting` moves the tracker to its prediction, applies the free keys, and reports `miss`.
       For the clairvoyant, `foresee` has done that already.
    2. `request` records which rows sense, and returns those whose sense is due.
    3. `_deliver_capture` gives the tracker their observations, and reports `residual` and `sense_error`.
    4. `Sensing` passes the report to the ledger.

    Attributes:
        observation: What a sense of the current step reads.
        truth: The ground truth of the same steps, or None if the observation is the truth.
        playing: The mask of rows whose episode has not ended.
        full_episode_steps: The steps of an episode that does not end early, without its reset; 0 if unknown.
        failed: The mask of rows whose episode has terminated without success.
        unexplained: Those of them that count as failed only by default: no flag or `termination` says so.
        probe: One row's two different observations and an action, once the model's purity has been checked.
    """

    def __init__(
        self,
        num_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space | None,
        config: TrackingConfig,
        metric: Metric | None = None,
        sample: Any = None,
    ) -> None:
        super().__init__(num_envs, observation_space, action_space, config, metric, sample)
        if config.termination is not None:
            check_choice("termination", config.termination, ("failure", "success"))
        self.measures_error = self.has_tolerance or config.reveal
        self.has_ground_truth = config.ground_truth is not None
        self.observation: Any = None
        self.truth: Any = None
        self.probe: tuple[Any, Any, Any] | None = None
        self.playing, self.failed, self.unexplained = np.zeros((3, num_envs), bool)
        self.full_episode_steps = 0
        self._step_count, self._start_steps = 0, np.zeros(num_envs, int)
        self._captures: deque[Any] = deque(maxlen=self.delay + 1)  # The observations of the last steps.
        self._outcomes = {"return": np.zeros(num_envs)}
        self._has_advanced = self.has_ended_rows = False

    @cached_property
    def _sense_is_truth(self) -> bool:
        """Whether a sense sets the estimate to this step's truth, so that one encoding serves for both."""
        return not (self.model.is_filter or self.model.encoder_samples or self.has_ground_truth or self.delay)

    def receive_first(self, rows: np.ndarray, observation: Any, truth: Any) -> None:
        """Start episodes in `rows` from their first observations, and their ground truth if there is one."""
        if self.measures_error and truth is not None:
            self.model.check_ground_truth(truth, observation)
        self.receive_first_windows(rows, self.model.fill_window(observation), self.model.fill_window(truth))

    def receive_first_windows(self, rows: np.ndarray, observation: Any, truth: Any) -> None:
        self.start_episodes(rows, observation)
        if len(rows) == self.num_envs:
            self.observation, self.truth = observation, truth
        else:
            self.observation, self.truth = replace_rows(
                (self.observation, self.truth), rows, (observation, truth)
            )
        self.playing[rows], self._start_steps[rows], self._has_advanced = True, self._step_count, False
        self.has_ended_rows, self.failed[rows], self.unexplained[rows] = not self.playing.all(), False, False
        for values in self._outcomes.values():
            values[rows] = 0
        if self.measures_error and (
            self.model.is_filter or self.model.encoder_samples or self.has_ground_truth
        ):
            estimate = take_rows(self.tracker.estimate, rows)
            true_estimate = self._convert_truth(observation, truth, estimate)
            self.report["sense_error"][rows] = self.measure_distance(estimate, true_estimate)

    def _extend_window(self, window: np.ndarray, newest: np.ndarray) -> np.ndarray:
        return np.concatenate([window[:, 1:], newest[:, np.newaxis]], axis=1)

    def receive(self, observation: Any, truth: Any) -> None:
        """Take in the step that the env made under `control`."""
        if self.model.history > 1:
            observation = self._extend_window(self.observation, observation)
            if truth is not None:
                truth = self._extend_window(self.truth, truth)
        if self.probe is None:
            self._check_purity(observation)
        self.observation, self.truth = observation, truth
        self._step_count += 1

    def refuse_reward(self, reward: float, row: int) -> NoReturn:
        raise SenseGymError(
            f"the env's reward must be finite, got {reward} on step {self.count_steps()[row]}"
        )

    def _check_purity(self, observation: Any) -> None:
        """It takes two different observations, so it waits for the first step that changes one."""
        row = _find_changed_rows(self.observation, observation)[:1]
        if not len(row):
            return
        inputs = self.observation, observation, self.control
        probe = take_rows(inputs, row)
        before, after, control = inputs if self.model.predictor.batched else probe
        index = int(row[0]) if self.model.predictor.batched else 0
        check_purity(self.model, self.cue, (before, after), control, self.action_space, index)
        self.probe = probe

    def count_steps(self) -> np.ndarray:
        """Each running row's steps since its reset."""
        return self._step_count - self._start_steps

    def end_episode(self, row: int, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        """Record the end of a row's episode, from the flags and the info of its last step.

        An episode fails if it terminates without success. Its unplayed steps then count as violated.
        """
        self.report["done"][row], self.report["truncated"][row] = True, not terminated
        self.has_ended_rows = True
        flags = [bool(info[key]) for key in SUCCESS_KEYS if key in info]
        if flags:
            self._outcomes.setdefault("success", np.zeros(self.num_envs))[row] = any(flags)
        is_failure = not any(flags) if flags else self.config.termination != "success"
        if truncated or not is_failure:
            return
        if self.config.termination == "failure" and self.has_tolerance and not self.full_episode_steps:
            raise SenseGymError(
                'termination="failure" counts the steps up to the time limit, but the env has none: wrap it '
                "in gym.wrappers.TimeLimit before Coast, or set a vector env's max_episode_steps"
            )
        self.report["forfeited"][row] = max(self.full_episode_steps - self.count_steps()[row], 0)
        self.failed[row], self.unexplained[row] = True, not flags and self.config.termination is None

    def _convert_truth(self, observation: Any, truth: Any, estimate: Any) -> Any:
        """The truth in the form of `estimate`. An encoder's draws for it leave those of the episode alone."""
        with seed_global_generators(self._step_count) if self.model.encoder_samples else nullcontext():
            return self.model.convert_truth(observation if truth is None else truth, estimate)

    def measure_coasting(self) -> None:
        """The part of a step that precedes the sensing choice."""
        self.advance(self.observation)
        if not self.measures_error:
            return
        estimate = self.tracker.estimate
        if self._sense_is_truth:
            self._true_state = self.model.initialize_state(self.observation)
            self._true_estimate = self.model.compute_estimate(self._true_state)
        else:
            self._true_estimate = self._convert_truth(self.observation, self.truth, estimate)
        self.report["miss"] = self.measure_distance(estimate, self._true_estimate)

    def foresee(self) -> np.ndarray:
        """Each row's error if no sense is delivered."""
        self.measure_coasting()
        self._has_advanced = True
        return self.report["miss"].copy()

    def step(self, sense: np.ndarray) -> None:
        if not self._has_advanced:
            self.measure_coasting()
        self._has_advanced = False
        if self.has_ended_rows:  # Left to coast, the state of an ended row might diverge.
            sense = sense | ~self.playing
        rows = self.request(sense)
        self._captures.append(self.observation)
        if len(rows):
            self._deliver_capture(rows)
        if self.has_ended_rows:
            self.playing &= ~self.report["done"]
        self.write_belief()

    def _deliver_capture(self, rows: np.ndarray) -> None:
        observation, report = self.tracker.select_rows(self._captures[0], rows), self.report
        if self._sense_is_truth and self.measures_error:  # The observation is encoded and measured already.
            report["residual"] = report["miss"]
            self.tracker.deliver(rows, self.tracker.select_rows(self._true_state, rows))
            self.report_cue(rows, observation)
        else:
            self.deliver(rows, observation)
        if self.measures_error and (self.tracker.reset_fraction or not self._sense_is_truth):
            estimates = self.tracker.select_rows((self.tracker.estimate, self._true_estimate), rows)
            report["sense_error"][rows] = self.measure_distance(*estimates)

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {name: (values.copy(), np.ones(self.num_envs)) for name, values in self._outcomes.items()}

    def get_true_belief(self) -> Any:
        """The truth in the form of the belief."""
        return self.model.get_belief(self._convert_truth(self.observation, self.truth, self.tracker.estimate))

    @property
    def sense_returns_observation(self) -> bool:
        """Whether the belief after a sense stands for that step's observation, and for nothing else."""
        return not (self.delay or self.model.is_filter or self.tracker.reset_fraction)

    def decode_beliefs(self) -> Any:
        """The beliefs as new observations of the env's space."""
        decoded = self.model.decode_observation(self.tracker.estimate)
        return copy_leaves(clip_to_space(self.observation_space, decoded))

    def describe_tracking(self) -> TrackingSpec:
        """Once an episode has been played."""
        return TrackingSpec.describe(
            self, self.probe or take_rows((self.observation, self.observation, self.control), [0])
        )
