"""What the audit asks of a world model, and the checks on what it answers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_choice
from sensegym.models.model import Model, load_model
from sensegym.models.nested import concatenate_rows, list_leaves, map_leaves, to_array
from sensegym.worldmodel.model import GatedModel
from sensegym.worldmodel.selfsupervised.model import NAME, WEIGHTS, SelfSupervisedModel
from sensegym.worldmodel.table import OBS_TYPES
from sensegym.worldmodel.weights import SHIPPED

FRAMES_AT_ONCE = 256


def audited_model(source: Any, obs_type: str | None = None) -> Checked:
    """Any model with an encoder and a decoder, a folder of weights, or None: the shipped one."""
    if source is None or (isinstance(source, str | Path) and Path(source).is_dir()):
        source = GatedModel(obs_type or "pixels", source or SHIPPED)
    elif isinstance(source, str | Path) and (str(source) == NAME or Path(source).suffix == ".npz"):
        check_choice("obs_type of the self-supervised model", obs_type or "pixels", ["pixels"])
        source = SelfSupervisedModel(WEIGHTS if str(source) == NAME else source)
    elif isinstance(source, str | Path) and not Path(source).exists():
        raise SenseGymError(f"{source} does not exist")
    elif obs_type is not None:
        raise SenseGymError(
            "obs_type is for the reference model's weights; your own model declares `obs_type`"
        )
    return Checked(load_model(source))


def _finite(name: str, answer: Any) -> Any:
    if not all(np.isfinite(leaf).all() for leaf in list_leaves(map_leaves(to_array, answer))):
        raise SenseGymError(f"the model's {name} returned NaN or infinity")
    return answer


class Checked:
    """A latent model of Push-T, which is shown only its own kind of observation."""

    def __init__(self, model: Model) -> None:
        if missing := [
            name for name, member in (("encode", model.encoder), ("decode", model.decoder)) if not member
        ]:
            raise SenseGymError(
                f"an audited model needs encode, predict, decode; this one lacks {', '.join(missing)}"
            )
        assert model.encoder is not None
        assert model.decoder is not None
        if model.is_filter:
            raise SenseGymError(
                "the audit starts each path from one observation, so it cannot run update_state"
            )
        if model.history > 1:
            raise SenseGymError("the audit gives a model one observation at a time, so its history must be 1")
        self.model, self._decoder = model, model.decoder
        self.obs_type = check_choice("obs_type", getattr(model.source, "obs_type", "pixels"), OBS_TYPES)
        self.pixels = self.obs_type == "pixels"
        self.keys = ("agent_pos", "agent_vel", OBS_TYPES[self.obs_type])
        model.encoder.name += f", given {', '.join(self.keys)} as its obs_type is {self.obs_type!r},"
        self._head = model.get_function("radius")
        self.has_head = self._head is not None

    def encode(self, readings: Observation) -> Any:
        """The model's states."""
        starts = range(0, len(readings["agent_pos"]), FRAMES_AT_ONCE)
        parts = [
            self.model.initialize_state({key: readings[key][at : at + FRAMES_AT_ONCE] for key in self.keys})
            for at in starts
        ]
        states = map_leaves(to_array, concatenate_rows(parts))
        if isinstance(self.model.compute_estimate(states), dict | tuple):
            raise SenseGymError("an audited model's encode must return an array of numbers")
        return _finite("encode", states)

    def roll_out(self, states: Any, actions: np.ndarray) -> np.ndarray:
        """(n, steps + 1, ...) latents under (n, steps, 2) actions, from n states or from a single one."""
        return np.stack(list(self._steps(states, actions)), axis=1)

    def _steps(self, states: Any, actions: np.ndarray) -> Iterator[np.ndarray]:
        states = map_leaves(lambda array: np.broadcast_to(array, (len(actions), *array.shape[1:])), states)
        yield self.model.compute_estimate(states)
        for step in range(actions.shape[1]):
            states = self.model.predict(states, actions[:, step])
            yield _finite("predict", self.model.compute_estimate(states))

    def decode(self, paths: np.ndarray) -> np.ndarray:
        """(n, steps, 3) poses from (n, steps, ...) latents."""
        latents = paths.reshape(-1, *paths.shape[2:])
        poses = _finite("decode", self._decoder(latents, like=np.zeros((len(latents), 3))))
        return poses.astype(np.float64).reshape(*paths.shape[:2], 3)

    def poses(self, states: Any, actions: np.ndarray) -> np.ndarray:
        """`decode(roll_out(...))`, a step at a time, so that no path of latents is kept."""
        poses = np.empty((len(actions), actions.shape[1] + 1, 3))
        for step, latents in enumerate(self._steps(states, actions)):
            poses[:, step] = self.decode(latents[:, None])[:, 0]
        return poses

    def foresee(self, states: Any, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The poses along each path, and its radius."""
        paths = self.roll_out(states, actions)
        return self.decode(paths), self.radius(paths)

    def radius(self, paths: np.ndarray) -> np.ndarray:
        """The head's guesses; without a head, the same for every path."""
        radii = (
            _finite("radius", self._head(paths, like=np.ones(len(paths))))
            if self._head
            else np.ones(len(paths))
        )
        if radii.min() <= 0:
            raise SenseGymError(f"the model's radius must be positive, got {radii.min():g}")
        return radii
