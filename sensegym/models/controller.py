"""A user's controller, run on a batch of beliefs."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import create_empty_array

from sensegym.errors import SenseGymError
from sensegym.models.nested import is_finite, map_leaves, replace_rows, take_rows
from sensegym.models.user_function import UserFunction, get_owner, get_reset, is_torch_module


def _convert_controls(template: np.ndarray, controls: np.ndarray) -> np.ndarray:
    converted = controls.astype(template.dtype, copy=False)
    if template.dtype.kind != "f" and not np.array_equal(converted, controls):
        raise SenseGymError(
            f"the controller must return whole numbers for this env, got {controls.ravel()[:3]}"
        )
    return converted


class Controller:
    """Checks what the controller returns. If that has a `reset`, it is told which rows start an episode."""

    def __init__(
        self, controller: Callable[[Any], Any], action_space: spaces.Space, num_envs: int, native_state: bool
    ) -> None:
        self._function = UserFunction("the controller", controller, True, native_state)
        self._reset = get_reset(controller)
        self._takes_mask = self._reset is not None and bool(inspect.signature(self._reset).parameters)
        modules: list[Any] = [
            part for part in (get_owner(controller), *self._memory.values()) if is_torch_module(part)
        ]
        self._weights = [weight for module in modules for weight in module.parameters()]
        self._saved_memory: dict[str, Any] = {}
        self._controls = create_empty_array(action_space, num_envs)

    @property
    def _memory(self) -> dict[str, Any]:
        return {} if self._reset is None else getattr(get_owner(self._function.function), "__dict__", {})

    def _reset_rows(self, starting: np.ndarray) -> None:
        if self._reset is None or not np.count_nonzero(starting):
            return
        if self._takes_mask:
            self._reset(starting.copy())
        elif starting.all():
            self._reset()
        else:
            raise SenseGymError("episodes start at different steps, so the controller needs reset(mask)")

    def step(self, beliefs: Any, starting: np.ndarray | None, may_restart: bool = False) -> Any:
        """The controls for the coming step. With `may_restart`, a `start` may repeat this call."""
        self._saved_memory = {}
        if may_restart:
            self._saved_memory = copy.deepcopy(self._memory, {id(weight): weight for weight in self._weights})
        if starting is not None:
            self._reset_rows(starting)
        controls = self._function(beliefs, like=self._controls)
        if not is_finite(controls):
            raise SenseGymError("the controller returned NaN or infinity")
        self._controls = map_leaves(_convert_controls, self._controls, controls)
        return self._controls

    def start(self, beliefs: Any, starting: np.ndarray) -> Any:
        """Like `step`, but the other rows keep the controls that they have."""
        previous, rows = self._controls, starting.nonzero()[0]
        if not starting.all():
            self._memory.update(self._saved_memory)  # So that the memory counts this step once.
        self._controls = replace_rows(previous, rows, take_rows(self.step(beliefs, starting), rows))
        return self._controls
