"""What a scheduler sees of a belief tracker. No part of this module has access to the truth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.core.world import MAX_DISTANCE, SCALAR_KEYS, Knowledge, World
from sensegym.datasets.distances import Metric
from sensegym.errors import SenseGymError, check_choice, check_positive
from sensegym.models.layout import Layout, flatten, is_image, is_numeric_space, sample_batch
from sensegym.models.model import Distance, load_model
from sensegym.models.nested import (
    SMALL_SIZE,
    WIDE_SIZE,
    copy_leaves,
    is_finite,
    map_leaves,
    sum_numbers,
    take_rows,
    to_array,
)
from sensegym.models.tracker import BeliefTracker
from sensegym.models.user_function import UserFunction, is_declared_batched

RESERVED_KEYS = (*SCALAR_KEYS, "action", "uncertainty", "free_residual", "remaining")


@dataclass(frozen=True)
class TrackingConfig:
    """The arguments that `Coast` documents."""

    model: Any = None
    tolerance: float | None = None
    distance: Distance | None = None
    cue: Callable[[Any], Any] | None = None
    reset_fraction: float = 0.0
    reveal: bool = False
    ground_truth: str | Callable[[Any, dict[str, Any]], Any] | None = None
    delay: int = 0
    free_keys: str | Sequence[str] = ()
    termination: str | None = None


def _check_free_keys(free_keys: str | Sequence[str] | None, space: spaces.Space) -> tuple[str, ...]:
    keys = (free_keys,) if isinstance(free_keys, str) else tuple(dict.fromkeys(free_keys or ()))
    if not keys:
        return keys
    if not isinstance(space, spaces.Dict):
        raise SenseGymError(f"free_keys={list(keys)} needs a Dict observation space, got {space}")
    for key in keys:
        check_choice("key in free_keys", key, space.keys())
        if key in RESERVED_KEYS or key.partition("_")[0] in ("belief", "prediction"):
            raise SenseGymError(
                f"free_keys has {key!r}, which is a key of the scheduler's observation: rename it"
            )
    if len(keys) == len(space):
        raise SenseGymError(f"free_keys={list(keys)} leaves no key for a sense to pay for")
    return keys


class BeliefWorld(World):
    """Keeps the observation keys and the report's `travel`, `residual` and `cue` current with a tracker.

    A clock sets `free_observation` and `delivered_observation` before each `reset` and `step`.
    `MeasuredWorld` takes them from an env or a log instead. With a `history`, an observation is the window
    that a sense reads.

    Args:
        action_space: None for a log without actions.
        metric: A log's own distance, in place of the default.
        sample: A batch of one real observation, in place of a sample of the space.
    """

    free_observation: dict[str, Any] | None = None
    delivered_observation: Any = None  # None for a sense that was lost.

    def __init__(
        self,
        num_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space | None,
        config: TrackingConfig,
        metric: Metric | None = None,
        sample: Any = None,
    ) -> None:
        super().__init__(num_envs)
        self.config, self.observation_space, self.metric = config, observation_space, metric
        self.control_space = self.action_space = action_space
        self.has_tolerance = config.tolerance is not None
        self.tolerance = 1.0 if config.tolerance is None else check_positive("tolerance", config.tolerance)
        self.model = model = load_model(config.model, config.distance)
        self.tracker = BeliefTracker(model, num_envs, config.delay, config.reset_fraction)
        self.delay = self.tracker.delay
        self.cue = (
            None
            if config.cue is None
            else UserFunction("the cue", config.cue, is_declared_batched(config.cue))
        )
        self.free_keys = _check_free_keys(config.free_keys, observation_space)
        belief = model.configure(observation_space, metric, sample)
        if config.reset_fraction and not (model.is_latent or isinstance(observation_space, spaces.Box)):
            raise SenseGymError(
                f"reset_fraction needs a Box observation or a latent model, got {observation_space}"
            )
        parts = model.layout.split(belief)
        self._suffixes, self._is_wide = list(parts), sum(part.size for part in parts.values()) >= WIDE_SIZE
        for suffix, part in parts.items():
            image_range = (0, 255, np.uint8) if model.layout.holds_image(suffix) else ()
            for key in ("belief", "prediction"):
                self.expose(key + suffix, part.shape[1:], *image_range)
        if action_space is not None:
            self.expose("action", (spaces.flatdim(action_space),))
        if model.has_uncertainty:
            self.expose("uncertainty", (1,), low=0)
        # Python measures one short vector several times faster than numpy does.
        is_plain = not (model.is_latent or model.distance or metric) and model.history == 1
        self._is_one_vector = (
            is_plain and model.layout.is_vector and num_envs == 1 and belief.shape[1] < SMALL_SIZE
        )
        self._free_layouts: dict[str, Layout] = {}
        if self.free_keys:
            self._expose_free_keys(belief)
        self.control: Any = None
        self._is_vector_action = isinstance(action_space, spaces.Box) and len(action_space.shape) == 1
        self._planned_action: bytes | None = None  # The action that the tracker's prediction is under.
        self._written_estimates: dict[str, Any] = dict.fromkeys(("belief", "prediction"))  # By key.

    def _expose_free_keys(self, belief: Any) -> None:
        if self.model.is_latent and not self.model.is_filter:
            raise SenseGymError(
                f"free_keys={list(self.free_keys)} cannot replace parts of a latent: define update_state"
            )
        entries: Any = self.observation_space
        self.model.free_keys = self.free_keys
        self.model.paid_keys = tuple(key for key in entries if key not in self.free_keys)
        numeric_keys = [key for key in self.free_keys if is_numeric_space(entries[key])]
        for key in numeric_keys:
            self._free_layouts[key] = layout = Layout(entries[key])
            part = layout.split(sample_batch(entries[key]))[""]
            self.expose(key, part.shape[1:], *((0, 255, np.uint8) if is_image(entries[key]) else ()))
        self.expose("free_residual", (1,), low=0)
        self._predicts_free_keys = isinstance(belief, dict) and all(key in belief for key in numeric_keys)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.start_episodes(rows, self.delivered_observation)

    def step(self, sense: np.ndarray) -> None:
        self.advance(self.free_observation)
        rows = self.request(sense)
        if len(rows) and self.delivered_observation is not None:
            self.deliver(rows, self.delivered_observation)
        self.write_belief()

    def knowledge(self) -> Knowledge:
        return {"reset_fraction": self.tracker.reset_fraction, "delay": self.delay}

    def get_controller_inputs(self) -> Any:
        return self.model.get_controller_input(self.tracker.state)

    def get_first_controller_input(self) -> Any:
        beliefs = self.get_controller_inputs()
        if type(beliefs) is np.ndarray and beliefs.ndim > 1:
            return beliefs[0].copy()
        return take_rows(
            copy_leaves(beliefs if self.model.defines_state else map_leaves(to_array, beliefs)), 0
        )

    def measure_distance(self, first: Any, second: Any) -> Any:
        """Between two estimates, in tolerances, to assign to a column of the report."""
        if self._is_one_vector:
            distance = math.dist(first.tolist()[0], second.tolist()[0])
            if not math.isnan(distance):
                return distance / self.tolerance
        return self._to_tolerances(self.model.compute_distance(first, second))

    def _to_tolerances(self, distances: np.ndarray) -> np.ndarray:
        if math.isnan(sum_numbers(distances)):
            raise SenseGymError(
                "the distance is NaN; is the observation finite, and so are any ground_truth and the "
                "model's state?"
            )
        return distances / self.tolerance

    def _write_estimate(self, key: str, estimate: Any) -> None:
        if estimate is self._written_estimates[key]:  # As with "hold", which may be a large image.
            return
        self._written_estimates[key] = estimate
        belief, layout = self.model.get_belief(estimate), self.model.layout
        if self._is_wide:
            for suffix in self._suffixes:
                self.readers[key + suffix] = partial(layout.convert_part, belief, suffix)
        elif layout.is_vector and type(belief) is np.ndarray:
            self.arrays[key][...] = belief
        else:
            for suffix in self._suffixes:
                self.arrays[key + suffix][...] = layout.convert_part(belief, suffix)

    def write_belief(self) -> None:
        self._write_estimate("belief", self.tracker.estimate)

    def _write_free_keys(self, rows: np.ndarray | slice, observation: dict[str, Any]) -> None:
        for key, layout in self._free_layouts.items():
            self.arrays[key][rows] = layout.split(observation[key])[""]

    def report_cue(self, rows: np.ndarray, observation: Any) -> None:
        if self.cue is None:
            return
        cues = self.cue(self.model.get_newest(observation), like=np.zeros(len(rows)))
        if not np.isfinite(cues).all():
            raise SenseGymError(f"the cue must be a finite number, got {cues!r:.60}")
        self.report["cue"][rows] = cues

    def start_episodes(self, rows: np.ndarray, observation: Any) -> None:
        self.tracker.reset(rows, observation)
        self._planned_action = None
        self.report_cue(rows, observation)
        if self.free_keys:
            self._write_free_keys(rows, observation)
            self.arrays["free_residual"][rows] = 0
        self.write_belief()

    def convert_control(self, control: Any) -> Any:
        """A batch of controls in the dtype of the action space."""
        if isinstance(self.action_space, spaces.Box):
            return np.asarray(control, self.action_space.dtype)
        return control

    def _flatten(self, control: Any) -> np.ndarray:
        if self._is_vector_action:
            return control
        assert self.action_space is not None
        return flatten(self.action_space, control)

    def predict(self, control: Any) -> None:
        """Run the model for the coming step, unless `plan` just did under the same control."""
        if self._planned_action is not None and self._planned_action == self._flatten(control).tobytes():
            return
        tracker = self.tracker
        self.control, self._planned_action = control, None
        tracker.predict(copy_leaves(control) if self.delay else control)  # A delivery replays it later.
        if tracker.predicted_state is not tracker.state and not is_finite(tracker.predicted_estimate):
            raise SenseGymError("the model predicted NaN or infinity")

    def plan(self, control: Any) -> None:
        self.predict(control)
        model, tracker = self.model, self.tracker
        if self.action_space is not None:
            self.arrays["action"][...] = action = self._flatten(control)
            self._planned_action = action.tobytes()
        self._write_estimate("prediction", tracker.predicted_estimate)
        if tracker.predicted_estimate is tracker.estimate and model.distance is None:
            self.report["travel"] = 0
        else:
            self.report["travel"] = self.measure_distance(tracker.predicted_estimate, tracker.estimate)
        if model.has_uncertainty:
            uncertainty = model.compute_uncertainty(tracker.predicted_state) / self.tolerance
            if math.isnan(sum_numbers(uncertainty)):
                raise SenseGymError("the model's uncertainty is NaN")
            self.arrays["uncertainty"][:, 0] = np.minimum(uncertainty, MAX_DISTANCE)

    def advance(self, observation: Any) -> None:
        """Move the tracker to the predicted step. Of `observation`, it reads the free keys alone."""
        self._planned_action, tracker = None, self.tracker
        if not self.free_keys:
            tracker.advance()
            return
        free_observation = {key: observation[key] for key in self.free_keys}
        tracker.advance(free_observation)
        self._write_free_keys(slice(None), free_observation)
        if self._predicts_free_keys:
            squares = np.zeros(self.num_envs)
            for key, layout in self._free_layouts.items():
                squares += (
                    layout.compute_distance(tracker.predicted_estimate[key], free_observation[key]) ** 2
                )
            residuals = self._to_tolerances(np.sqrt(squares))
        else:
            residuals = self.measure_distance(tracker.predicted_estimate, tracker.estimate)
        self.arrays["free_residual"][:, 0] = np.minimum(residuals, MAX_DISTANCE)

    def request(self, sense: np.ndarray) -> np.ndarray:
        """Record which rows sense on this step, and return the rows whose sense is due."""
        rows = self.tracker.request(sense)
        if self.delay:
            self.report["delivered"] = False
            self.report["delivered"][rows] = True
        return rows

    def _get_measured_estimate(self, observation: Any, prior_estimate: Any, posterior: Any) -> Any:
        """What a sense measures: its observation if that has the estimate's form, else the posterior."""
        if self.model.is_filter:
            candidates = [observation]
            if len(self.model.paid_keys) == 1 and not self.model.encoder:
                candidates.append(observation[self.model.paid_keys[0]])
            for candidate in candidates:
                measured = self.model.convert_to_estimate(candidate, prior_estimate)
                if measured is not None:
                    return measured
        return self.model.compute_estimate(posterior)

    def deliver(self, rows: np.ndarray, observation: Any) -> None:
        """Apply the due sense of `rows`, whose `observation` is of the step that it captured."""
        prior_estimate = self.tracker.get_captured_estimate(rows)
        posterior = self.tracker.compute_posterior(rows, observation)
        measured = self._get_measured_estimate(observation, prior_estimate, posterior)
        self.report["residual"][rows] = self.measure_distance(prior_estimate, measured)
        self.tracker.deliver(rows, posterior)
        self.report_cue(rows, observation)
