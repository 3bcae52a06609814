"""The one belief tracker: a model's state through predictions, free observations and delayed senses."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError, check_count, check_range
from sensegym.models.model import Model
from sensegym.models.nested import map_leaves, replace_rows, take_rows


@dataclass(slots=True)
class _Step:
    """What is needed to apply a sense to a past step, or to replay that step."""

    action: Any
    prior: Any  # The predicted state, before any observation of this step.
    free_observation: dict[str, Any] | None
    requested: np.ndarray | None = None  # The rows with an undelivered sense of this step.


class BeliefTracker:
    """Holds the state of a batch of episodes. It is given only observations that have arrived.

    A step is `predict`, `advance` and `request`, and then `deliver` for the rows that `request` returned.

    Attributes:
        state, estimate: Those of the current step.
        predicted_state, predicted_estimate: Those of the coming step, under the last `predict`'s action.
    """

    def __init__(self, model: Model, num_envs: int, delay: int = 0, reset_fraction: float = 0.0) -> None:
        self.model, self.num_envs = model, num_envs
        self.delay = check_count("delay", delay, least=0)
        self.reset_fraction = check_range("reset_fraction", reset_fraction, 0, 1)
        if self.reset_fraction and model.is_filter:
            raise SenseGymError(f"reset_fraction={reset_fraction} conflicts with the model's update_state")
        self.state: Any = None
        self._steps: deque[_Step] = deque(maxlen=self.delay + 1)

    def reset(self, rows: np.ndarray, observation: Any) -> None:
        """Start episodes in `rows`, and cancel their undelivered senses."""
        state = self.model.initialize_state(observation)
        if self.state is None and len(rows) < self.num_envs:
            raise SenseGymError("the first reset must start every row")
        for step in self._steps:
            if step.requested is not None:
                step.requested[rows] = False
        self._set_rows(rows, state)

    def select_rows(self, batch: Any, rows: np.ndarray) -> Any:
        return batch if len(rows) == self.num_envs else take_rows(batch, rows)

    def _set_rows(self, rows: np.ndarray, state: Any) -> None:
        if len(rows) == self.num_envs:
            self.state, self.estimate = state, self.model.compute_estimate(state)
            return
        self.state = replace_rows(self.state, rows, state)
        if self.model.is_filter and self.model.decoder:  # Only these rows are decoded again.
            self.estimate = replace_rows(self.estimate, rows, self.model.compute_estimate(state))
        else:
            self.estimate = self.model.compute_estimate(self.state)

    def predict(self, action: Any) -> None:
        self._action = action
        self.predicted_state = self.model.predict(self.state, action)
        self.predicted_estimate = self.model.compute_estimate(self.predicted_state)

    def advance(self, free_observation: dict[str, Any] | None = None) -> None:
        """Move to the predicted step, and apply its free observation."""
        self._steps.append(_Step(self._action, self.predicted_state, free_observation))
        if free_observation is None:
            self.state, self.estimate = self.predicted_state, self.predicted_estimate
        else:
            self.state = self.model.apply_free_keys(self.predicted_state, free_observation)
            self.estimate = self.model.compute_estimate(self.state)

    def request(self, sense: np.ndarray) -> np.ndarray:
        """Record which rows sense on this step. Return the rows whose sense of `delay` steps ago is due."""
        if not self.delay:
            return sense.nonzero()[0]
        self._steps[-1].requested = sense.copy()
        if len(self._steps) <= self.delay:
            return np.empty(0, int)
        assert self._steps[0].requested is not None
        return self._steps[0].requested.nonzero()[0]

    def get_captured_estimate(self, rows: np.ndarray) -> Any:
        """The estimate that the due sense of `rows` corrects: that of the step which it captured."""
        captured = self._steps[0]
        if not self.delay and (captured.free_observation is None or not self.model.is_filter):
            return self.select_rows(self.estimate, rows)
        prior = self.select_rows(captured.prior, rows)
        if captured.free_observation is not None and not self.model.is_filter:
            prior = self.model.apply_free_keys(prior, self.select_rows(captured.free_observation, rows))
        return self.model.compute_estimate(prior)

    def compute_posterior(self, rows: np.ndarray, observation: Any) -> Any:
        """The state of the captured step, given the `observation` of the due sense of `rows`."""
        if not self.model.is_filter:
            return self.model.initialize_state(observation)
        return self.model.update_state(self.select_rows(self._steps[0].prior, rows), observation)

    def deliver(self, rows: np.ndarray, posterior: Any) -> None:
        """Give `rows` that state on the captured step, and replay the later steps."""
        model, state = self.model, posterior
        if self.reset_fraction:
            kept, prior = self.reset_fraction, self.select_rows(self._steps[0].prior, rows)
            state = map_leaves(lambda new, old: (1 - kept) * new + kept * old, posterior, prior)
        for index in range(1, self.delay + 1):
            step = self._steps[index]
            state = model.predict(state, self.select_rows(step.action, rows))
            assert step.requested is not None
            if np.count_nonzero(step.requested[rows]):  # A sense in flight will start from this prior.
                step.prior = replace_rows(step.prior, rows, state)
            if step.free_observation is not None:
                state = model.apply_free_keys(state, self.select_rows(step.free_observation, rows))
        self._set_rows(rows, state)
