"""A trained Stable-Baselines3 model as a scheduler. A saved multilayer policy loads without torch."""

from __future__ import annotations  # Some names are imported only for type checking.

import copy
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sensegym.core.network import Network, forward
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.models.layout import is_image
from sensegym.sb3.network import describe, fitting_shapes, flatten, save_network, select
from sensegym.scheduling.scheduler import FittingData, Scheduler

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecNormalize


def _build_identity_scaling(width: int) -> np.ndarray:
    """A `Network`'s `mean`, `scale` and `clip` that leave its inputs unchanged: (3, width, 1)."""
    return np.tile(np.array([0, 1, np.inf], np.float32)[:, None, None], (1, width, 1))


class ModelScheduler(Scheduler):
    """A Stable-Baselines3 model as a scheduler.

    Its urgency is the logit of sensing minus that of coasting. For DQN it is the difference of the Q values.

    The model may observe the task's `Dict`, some of its keys (`FilterObservation`), or all of them flat
    (`FlattenObservation`). Any other space is refused. Put features of your own in a features extractor.
    Images are transposed to channels first if they were in training. Frame stacks and recurrent policies are
    not supported.

    Scoring or calibrating it takes a snapshot of the model, which `Policy.save` stores without pickle.

    Args:
        model: A PPO, A2C or DQN model whose action is `Discrete(2)`.
        normalize: The `VecNormalize` that the model was trained under, whose statistics are used as they
            stand. By default it is that of the model's env. `False` says that there was none. A loaded
            model is refused without this argument, unless its env has the restored statistics or it is a PPO
            or A2C model that never had a `VecNormalize`.

    Examples:
        >>> import sensegym, stable_baselines3 as sb3
        >>> from sensegym.sb3 import ModelScheduler, make_vec_env
        >>> model = sb3.PPO("MultiInputPolicy", make_vec_env("SenseGym/Linear-Coast-v0"))
        >>> ModelScheduler(model).export("mine.npz")
    """

    pretrained = True

    def __init__(self, model: BaseAlgorithm, normalize: VecNormalize | Literal[False] | None = None) -> None:
        from sensegym.sb3.policies import LiveModel

        self._actor: Any = LiveModel(model, normalize)  # `fit` replaces it with a snapshot.
        self.trained_on = describe(model.observation_space)
        self._has_statistics = self._actor.has_statistics

    def _take_snapshot(self) -> dict[str, Any]:
        if not self._has_statistics:
            raise SenseGymError(
                "this model may have been trained on observations scaled otherwise than its env's: pass "
                "normalize=VecNormalize.load(path, env), or normalize=False if it saw them raw"
            )
        return copy.deepcopy(self._actor)

    def fit(self, budget: float | None, data: FittingData) -> None:
        """Check that the task gives what the model observes. Nothing is learned."""
        shapes = dict(self.trained_on["shapes"] or {})
        self.transposed_keys = []
        observation_space: Any = data.observation_space
        for key, space in observation_space.items():
            shape = space.shape
            if is_image(space) and len(shape) == 3 and shapes.get(key) == (shape[2], *shape[:2]) != shape:
                self.transposed_keys.append(key)
                shapes[key] = shape
        self.shapes = fitting_shapes(self.trained_on | {"shapes": shapes}, data)
        self._actor = self._take_snapshot()

    def _preprocess_observation(self, obs: Observation) -> Observation:
        """As the wrappers did in training, with the same rounding. A flat observation has the key ""."""
        inputs = select(obs, self.shapes)
        for key in self.transposed_keys:
            inputs[key] = np.moveaxis(inputs[key], -1, 1)
        if not self.trained_on["shapes"]:
            inputs = {"": flatten(inputs)}
        for key, (mean, deviation, clip) in self._actor["statistics"].items():
            inputs[key] = np.clip((inputs[key] - mean) / deviation, -clip, clip).astype(np.float32)
        return inputs

    def urgency(self, obs: Observation) -> np.ndarray:
        """How strongly the model prefers to sense, for each row."""
        inputs = self._preprocess_observation(obs)
        if "layers" in self._actor:
            columns = flatten(inputs).T
            mean, scale, clip = _build_identity_scaling(len(columns))
            network = {"mean": mean, "scale": scale, "clip": clip, "layers": self._actor["layers"]}
            return forward(network, columns)[0]
        from sensegym.sb3.policies import compute_urgency

        return compute_urgency(self._actor["policy"], inputs.get("", inputs))

    def network(self) -> Network:
        """The policy and its input statistics as plain arrays."""
        snapshot = self._take_snapshot()
        if "layers" not in snapshot:
            raise SenseGymError(
                "only stock policies of linear, ReLU and Tanh layers can be exported, and this one has "
                f"{snapshot['export_obstacle']}"
            )
        layers, scalings = snapshot["layers"], []
        for key, shape in (self.trained_on["shapes"] or {"": layers[0][0].shape[1:]}).items():
            scaling = _build_identity_scaling(math.prod(shape))
            if key in snapshot["statistics"]:
                mean, deviation, clip = snapshot["statistics"][key]
                scaling[0], scaling[1], scaling[2] = mean.reshape(-1, 1), 1 / deviation.reshape(-1, 1), clip
            scalings.append(scaling)
        mean, scale, clip = np.concatenate(scalings, axis=1)
        return {"trained_on": self.trained_on, "mean": mean, "scale": scale, "clip": clip, "layers": layers}

    def export(self, path: str | Path) -> None:
        """Write the network and its input statistics as an `.npz`, for `NetworkScheduler`.

        It takes the stock multilayer networks, with ReLU or Tanh. Any other can be scored, and saved as a
        calibrated policy, but not exported.
        """
        save_network(path, self.network())
