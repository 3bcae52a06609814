"""Convert Gymnasium observations to the input features of a LeRobot policy, and check them."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError
from sensegym.models.nested import count_rows, stack_rows, take_rows, to_array

STATE, IMAGE, CAMERAS = "observation.state", "observation.image", "observation.images"
# Where LeRobot's own envs differ from the rule that the entry "name" is the feature "observation.name".
FEATURE_NAMES = {"agent_pos": STATE, "pixels": IMAGE}


class FeatureReader:
    """Converts a batch of observations to a policy's input features, as tensors."""

    def __init__(self, policy: Any, preprocessor: Any) -> None:
        self._policy = policy
        features = getattr(getattr(policy, "config", None), "input_features", None) or {}
        self._shapes = {name: tuple(feature.shape) for name, feature in features.items()}
        steps = getattr(preprocessor, "steps", ())
        self._rename_maps = [step.rename_map for step in steps if hasattr(step, "rename_map")]

    def _rename_feature(self, name: str) -> str:
        for rename_map in self._rename_maps:
            name = rename_map.get(name, name)
        return name

    def _name_features(self, observations: Any) -> dict[str, Any]:
        if not isinstance(observations, Mapping):
            if len(self._shapes) == 1:
                return {next(iter(self._shapes)): observations}
            return {IMAGE if observations.ndim > 2 else STATE: observations}
        arrays: dict[str, Any] = {}
        for key, value in observations.items():
            if isinstance(value, Mapping):
                group = CAMERAS if key in ("pixels", "images") else f"observation.{key}"
                arrays |= {f"{group}.{name}": part for name, part in value.items()}
            elif key.startswith("observation."):
                arrays[key] = value
            else:
                arrays[FEATURE_NAMES.get(key, f"observation.{key}")] = value
        return arrays

    def _check_shapes(self, shapes: dict[str, tuple[int, ...]], env_names: list[str]) -> None:
        # A VLA pads itself with cameras that no env has.
        if missing := [name for name in self._shapes if name not in shapes and ".empty_camera" not in name]:
            message = (
                f"the policy expects {', '.join(missing)}, but the env gives {', '.join(env_names)}: pass "
                "LeRobotPolicy(..., features=lambda observation: {name: array})"
            )
        elif name := next((name for name in shapes if shapes[name] != self._shapes[name]), None):
            message = (
                f"the policy expects {name!r} with shape {self._shapes[name]}, "
                f"but the env's is {shapes[name]}"
            )
        else:
            return
        if not hasattr(self._policy, "validate_chunk_input_features"):
            raise SenseGymError(message)
        # Some policies mask absent cameras, or resize images. These are the fields of LeRobot's FeatureSpec.
        specs = [
            SimpleNamespace(name=name, kind="rgb", shape=(*shape[1:], 3))
            if len(shape) == 3 and shape[0] == 3
            else SimpleNamespace(name=name, kind="tensor", shape=shape)
            for name, shape in shapes.items()
        ]
        try:
            self._policy.validate_chunk_input_features(tuple(specs))
        except ValueError as error:
            raise SenseGymError(message) from error

    def read_tensors(self, observations: Any, features: Any, torch: Any) -> dict[str, Any]:
        """float32 tensors under the names that the preprocessor takes. Images are channels first, 0 to 1."""
        if features is None:
            arrays = self._name_features(observations)
        else:
            rows = range(count_rows(observations))
            arrays = stack_rows([dict(features(take_rows(observations, row))) for row in rows])
        tensors, shapes = {}, {}
        for name, value in arrays.items():
            policy_name = self._rename_feature(name)
            if self._shapes and policy_name not in self._shapes:
                continue
            tensor = torch.from_numpy(np.array(to_array(value)))
            if tensor.ndim == 1:
                tensor = tensor[:, None]
            if tensor.dtype == torch.uint8 and tensor.ndim > 2:
                if tensor.shape[1:] != self._shapes.get(policy_name):
                    tensor = tensor[:, None] if tensor.ndim == 3 else tensor.movedim(-1, 1)
                tensor = tensor.contiguous().float() / 255
            tensors[name], shapes[policy_name] = tensor.float(), tuple(tensor.shape[1:])
        if self._shapes:
            self._check_shapes(shapes, list(arrays))
        return tensors
