"""Action spaces that carry the sensing choice, and the checks on what agents send."""

import math
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.errors import SenseGymError

# The choice of a batch of one, by value.
ONE_CHOICE = (np.array([False]), np.array([True]))


def sensing_choice(action: Any) -> bool:
    """Read a `Discrete(2)` action."""
    if getattr(action, "ndim", 0) or not (action == 0 or action == 1):
        raise SenseGymError(f"the action must be 0 (coast) or 1 (sense), got {action!r}")
    return bool(action)


def sensing_choices(actions: Any, rows: int) -> np.ndarray:
    """Read a batch of `Discrete(2)` actions."""
    actions = np.asarray(actions)
    if actions.shape != (rows,):
        raise SenseGymError(f"the actions must have shape ({rows},), got {actions.shape}")
    choices = actions == 1
    if np.count_nonzero(choices) != np.count_nonzero(actions):
        wrong = actions[~choices & (actions != 0)].tolist()[0]
        raise SenseGymError(f"every action must be 0 (coast) or 1 (sense), got {wrong!r}")
    return choices


class JointActions:
    """A control and the sensing choice in one action, whose last entry senses when it is above 0.

    A `Box` is flattened and gains an entry in [-1, 1], a `Discrete`, `MultiDiscrete` or `MultiBinary`
    gains one in {0, 1}, and any other space becomes `Tuple(control, Discrete(2))`.
    """

    def __init__(self, control_space: spaces.Space) -> None:
        self.control_space = control = control_space
        self.space: spaces.Space
        if isinstance(control, spaces.Box) and np.issubdtype(control.dtype, np.floating):
            low, high = np.append(control.low, -1), np.append(control.high, 1)
            self.space = spaces.Box(
                low.astype(control.dtype), high.astype(control.dtype), dtype=control.dtype.type
            )
        elif isinstance(control, spaces.Discrete | spaces.MultiDiscrete):
            sizes = control.n if isinstance(control, spaces.Discrete) else control.nvec
            self.space = spaces.MultiDiscrete(np.append(sizes, 2), start=np.append(control.start, 0))
        elif isinstance(control, spaces.MultiBinary):
            self.space = spaces.MultiBinary(spaces.flatdim(control) + 1)
        else:
            self.space = spaces.Tuple((control, spaces.Discrete(2)))
        self._shape = self.space.shape
        self._is_vector = isinstance(self.space, spaces.Box) and len(control.shape or ()) == 1

    def join(self, control: Any, sense: bool) -> Any:
        if isinstance(self.space, spaces.Tuple):
            return control, int(sense)
        entries = np.asarray(control)
        if entries.shape != self.control_space.shape:
            raise SenseGymError(f"the control must fit {self.control_space}, got {control!r}")
        entries = entries.astype(int) if entries.dtype == bool else entries
        return np.concatenate((entries.ravel(), ONE_CHOICE[sense]))  # A bool keeps the control's own dtype.

    def checked(self, control: Any) -> Any:
        """A copy of one control, as `split` would give it."""
        is_plain = self._is_vector and type(control) is np.ndarray and control.dtype.kind == "f"
        if is_plain and control.shape == self.control_space.shape and math.isfinite(sum(control.tolist())):
            return control.copy()
        return self.split(self.join(control, False))[0]

    def split(self, action: Any) -> tuple[Any, bool]:
        """Check one action and take it apart. A `Box` control is passed on unclipped and unrounded."""
        if (
            self._is_vector
            and type(action) is np.ndarray
            and action.shape == self._shape
            and action.dtype.kind == "f"
        ):
            numbers = action.tolist()
            if math.isfinite(sum(numbers)):
                return action[:-1], numbers[-1] > 0
        if isinstance(self.space, spaces.Box):
            entries = np.asarray(action, None if isinstance(action, np.ndarray) else object)
            numeric = entries.dtype != object or all(isinstance(entry, Real) for entry in entries.flat)
            if (
                not numeric
                or entries.shape != self.space.shape
                or not all(map(math.isfinite, entries.tolist()))
            ):
                raise SenseGymError(
                    f"the action must be {self.space.shape[0]} finite numbers (the control, then the sensing "
                    f"choice), got {action!r}"
                )
            entries = entries.astype(float) if entries.dtype == object else entries
            return entries[:-1].reshape(self.control_space.shape or ()), bool(entries[-1] > 0)
        if isinstance(self.space, spaces.MultiBinary) and isinstance(action, tuple) and len(action) == 2:
            action = np.append(*action)  # The pair (control, choice).
        if not self.space.contains(action):
            raise SenseGymError(
                f"the action must be in {self.space} (the control, then 1 to sense), got {action!r}"
            )
        if isinstance(self.space, spaces.Tuple):
            return action[0], bool(action[1])
        control = np.array(action[:-1], self.control_space.dtype)
        return control.reshape(self.control_space.shape or ())[()], bool(action[-1])

    def join_batch(self, controls: Any, senses: np.ndarray) -> Any:
        if isinstance(self.space, spaces.Tuple):
            return controls, senses.astype(np.int64)
        return np.column_stack([np.reshape(controls, (len(senses), -1)), senses])

    def split_batch(self, actions: Any, rows: int) -> tuple[Any, np.ndarray]:
        """Check a batch of actions and take it apart."""
        if isinstance(self.space, spaces.Tuple):
            return actions[0], sensing_choices(actions[1], rows)
        actions = np.asarray(actions)
        shape = (rows, *(self.space.shape or ()))
        if actions.shape != shape:
            raise SenseGymError(f"the actions must have shape {shape}, got {actions.shape}")
        if not np.isfinite(actions).all():
            raise SenseGymError("the actions must be finite, got NaN or infinity")
        controls = actions[:, :-1].reshape(rows, *(self.control_space.shape or ()))
        whole = not isinstance(self.space, spaces.Box)
        return controls.astype(self.control_space.dtype) if whole else controls, actions[:, -1] > 0
