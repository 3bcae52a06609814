"""Clocks for a user's own control loop: their protocol, and the clock that runs a policy and its model."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from gymnasium import spaces

from sensegym.core.actions import ONE_CHOICE
from sensegym.core.env import FIRST_ROW
from sensegym.core.sensing import Sensing
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.models.belief_world import BeliefWorld
from sensegym.models.layout import read_batch
from sensegym.models.nested import copy_leaves, get_row_shapes, is_finite, map_leaves, take_rows, to_array
from sensegym.models.spec import TrackingSpec


@runtime_checkable
class SensingClock(Protocol):
    """What every clock offers to a control loop.

    Examples:
        >>> import sensegym
        >>> isinstance(sensegym.Clock(3), sensegym.SensingClock)
        True
    """

    @property
    def belief(self) -> Any:
        """The current belief, or None if the clock leaves the model to you."""

    def reset(self) -> None:
        """Start an episode: the next tick senses."""

    def tick(self, action: Any = None, /) -> bool:
        """Call once a step, with the action that led to it. True means: read the sensor now."""

    def observe(self, observation: Any, /) -> None:
        """Pass what the sensor read. A clock that leaves the model to you takes the prediction's error."""


@dataclass
class _Request:
    """A sense that has not been delivered. `paid` and `free` are the parts of its observation."""

    due_step: int
    paid: Any = None
    free: dict[str, Any] | None = None

    @property
    def observation(self) -> Any:
        """None if the sense was lost."""
        if not is_finite(self.paid):
            return None
        return self.paid if self.free is None else self.paid | self.free


def _convert_leaf(template: np.ndarray, value: Any) -> np.ndarray:
    given = to_array(value)[np.newaxis]
    converted = given.astype(template.dtype)
    if template.dtype.kind in "iub" and not np.array_equal(converted, given):
        raise ValueError(f"its values do not fit the dtype {template.dtype}")
    return converted


class PolicyClock:
    """Runs a policy and its model in your own control loop, with no env.

    `Policy.make_clock` and `load_clock` return one. It builds the scheduler's observation itself, so it
    decides as the policy did when it was scored. It reads and writes observations and actions in the env's
    own form and units. A model that samples draws from the global generators, which it does not seed.

    Args:
        decide: The policy's decision function, from a batch of one observation to a batch of one choice.
        spec: The model, spaces, delay and free keys that the policy was calibrated with.

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> task = sensegym.make_task("Pendulum-v1", "hold", lambda beliefs: -beliefs[:, 2:], 0.5)
        >>> clock = sensegym.calibrate("uniform", task, 0.25, episodes=4).make_clock()
        >>> clock.tick()
        True
        >>> clock.observe(np.array([1.0, 0.0, 0.0]))
        >>> clock.tick(np.zeros(1)), clock.belief.tolist()
        (False, [1.0, 0.0, 0.0])
    """

    def __init__(self, decide: Callable[[Observation], Any], spec: TrackingSpec) -> None:
        self._decide, self._template = decide, spec.probe[0]
        self._world = BeliefWorld(1, *spec.world_arguments)
        self._world.control_space = None  # So that the observation has the keys that follow from the action.
        self._sensing = Sensing(self._world)
        self.reset()

    @property
    def delay(self) -> int:
        """The ticks from a true one to the step on which its observation takes effect."""
        return self._world.delay

    def reset(self) -> None:
        """Start an episode: the next tick senses, without delay. Senses in flight are dropped."""
        self._estimate: Any = None
        self._step = -1
        self._requests: deque[_Request] = deque()
        self._choice: bool | None = None  # Of the current step, until all that it needs has been observed.
        self._free_observation: dict[str, Any] | None = None

    @property
    def belief(self) -> Any:
        """The current step's belief, in numpy arrays. It is the prediction while an observation is due."""
        if self._estimate is None:
            return None
        return take_rows(copy_leaves(map_leaves(to_array, self._world.model.get_belief(self._estimate))), 0)

    @property
    def state(self) -> Any:
        """What the controller got when the policy was scored: the model's state, or else the belief."""
        self._require_complete_step("reading state")
        return None if self._estimate is None else self._world.get_first_controller_input()

    def _list_missing(self) -> list[str]:
        missing = []
        if self._world.free_keys and self._free_observation is None:
            missing.append(f"this step's free keys {list(self._world.free_keys)}")
        if self._requests and self._requests[0].due_step == self._step and self._requests[0].paid is None:
            delay = self.delay if self._step else 0
            missing.append(f"the observation that tick() asked for{f' {delay} steps ago' if delay else ''}")
        return missing

    def _require_complete_step(self, next_call: str) -> None:
        if self._choice is not None:
            raise SenseGymError(
                f"call observe() with {' and '.join(self._list_missing())}, before {next_call}"
            )

    def _read_action(self, action: Any) -> Any:
        space = self._world.action_space
        if space is None:
            return None
        if action is None:
            raise SenseGymError(
                "this clock needs actions: call tick(action), with the one that led to this step"
            )
        batch = read_batch(space, action, add_axis=True)
        if space.shape is not None and batch.shape[1:] != space.shape:
            raise SenseGymError(f"the action must have shape {space.shape}, got {batch.shape[1:]}")
        if not isinstance(space, spaces.Box) and not space.contains(take_rows(batch, 0)):
            raise SenseGymError(f"the action must be in {space}, got {action!r}")
        return self._world.convert_control(batch)

    def tick(self, action: Any = None) -> bool:
        """Call once a step, with the action that led to it. True means: read the sensor now.

        An episode's first tick takes no action, and is always true.
        """
        self._require_complete_step("the next tick()")
        if self._step < 0:
            self._choice = sense = True
            self._requests.append(_Request(due_step=0))
        else:
            self._sensing.plan(self._read_action(action))
            self._estimate = self._world.tracker.predicted_estimate
            self._choice = sense = bool(self._decide(self._sensing.observe())[0])
            if sense:
                self._requests.append(_Request(due_step=self._step + 1 + self.delay))
        self._step += 1
        self._free_observation = None
        self._finish_step()
        return sense

    def _read_observation(self, observation: Any, template: Any) -> Any:
        """A batch of one row with the shapes and dtypes of `template`."""
        try:
            batch = map_leaves(_convert_leaf, template, observation)
        except (LookupError, TypeError, ValueError) as error:
            raise SenseGymError(
                f"the observation does not fit shape {get_row_shapes(template)}: {error!r}"
            ) from error
        if get_row_shapes(batch) != get_row_shapes(template):
            history = self._world.model.history
            hint = f": with history={history}, pass that many, newest last" if history > 1 else ""
            raise SenseGymError(
                f"the observation must have shape {get_row_shapes(template)}, got "
                f"{get_row_shapes(batch)}{hint}"
            )
        return batch

    def _split_observation(self, observation: Any) -> tuple[Any, dict[str, Any] | None]:
        """Its paid part and its free part. Either may be absent."""
        free_keys, template = self._world.free_keys, self._template
        if not free_keys:
            if (
                self._step == 0
                and self._world.model.history > 1
                and np.shape(observation) == template.shape[2:]
            ):
                observation = [observation] * self._world.model.history
            return self._read_observation(observation, template), None
        if not isinstance(observation, dict) or not observation or not observation.keys() <= template.keys():
            raise SenseGymError(
                f"the observation must be a dict with keys of {list(template)}, got {observation!r:.80}"
            )
        parts = []
        for keys in ([key for key in template if key not in free_keys], free_keys):
            is_present = not observation.keys().isdisjoint(keys)
            parts.append(
                self._read_observation(observation, {key: template[key] for key in keys})
                if is_present
                else None
            )
        return parts[0], parts[1]

    def observe(self, observation: Any) -> None:
        """Pass the observation of the oldest true tick that has none yet.

        With a delay, pass it on any step from that tick's to the one `delay` later, when it takes effect.
        With free keys, pass a dict of this step's on every step, with the paid keys or apart from them. With
        a `history` of k, pass the last k observations, newest last. A paid observation with a NaN counts as
        lost, and changes nothing.
        """
        paid, free = self._split_observation(observation)
        request = next((request for request in self._requests if request.paid is None), None)
        if paid is not None and request is None:
            raise SenseGymError("observe() takes one paid observation for each tick() that returned True")
        if free is not None and (self._free_observation is not None or self._step < 0):
            raise SenseGymError(f"observe() takes the free keys {list(free)} once after each tick()")
        if free is not None and not is_finite(free):
            raise SenseGymError(f"the free keys {list(free)} must be finite, got NaN or infinity")
        if paid is not None and self._step == 0 and not is_finite(paid):
            raise SenseGymError("an episode's first observation must be finite, got NaN or infinity")
        if paid is not None and request is not None:
            request.paid = paid
        if free is not None:
            self._free_observation = free
        self._finish_step()

    def _finish_step(self) -> None:
        """Take the current step, once nothing that it needs is missing."""
        if self._choice is None or self._list_missing():
            return
        world = self._world
        world.free_observation = self._free_observation
        if self._choice:
            self._requests[-1].free = self._free_observation
        if self._requests and self._requests[0].due_step == self._step:
            observation = self._requests.popleft().observation
            if isinstance(observation, dict):
                observation = {key: observation[key] for key in self._template}
            world.delivered_observation = observation
        if self._step == 0:
            self._sensing.reset(FIRST_ROW, FIRST_ROW)
        else:
            self._sensing.step(ONE_CHOICE[self._choice])
        self._choice, self._estimate = None, world.tracker.estimate
