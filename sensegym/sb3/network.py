"""Exported policies: their files, the check on their spaces, and a scheduler that runs them torch-free."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.core.network import Network, forward
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.scheduling.scheduler import FittingData, Scheduler
from sensegym.storage import read_archive, write_archive

FORMAT = "sensegym-network"
VERSION = 1

Shapes = dict[str, tuple[int, ...]]


def save_network(path: str | Path, network: Network) -> None:
    write_archive(path, FORMAT, VERSION, network)


def load_network(path: str | Path) -> Network:
    """Read a network that `ModelScheduler.export` wrote.

    Args:
        path: The `.npz` file.

    Returns:
        A `Network`. Its key `trained_on` describes the observations that it was trained on.

    Examples:
        >>> from sensegym.toolkit import load_network, write_archive
        >>> write_archive("empty.npz", "sensegym-network", 1, {"layers": []})
        >>> load_network("empty.npz")
        {'layers': []}
    """
    return read_archive(path, FORMAT, VERSION)


def select(obs: Observation, shapes: Shapes) -> Observation:
    """Pick the keys that a network reads, and refuse an observation that lacks them.

    A policy is not fitted again once it is calibrated, so it may meet any env here.

    Args:
        obs: A batch of observations.
        shapes: The shape of one row of each key that is wanted.

    Returns:
        Those keys, in the order of `shapes`.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import select
        >>> list(select({"age": np.ones((4, 1)), "cue": np.zeros((4, 1))}, {"age": (1,)}))
        ['age']
    """
    given = {key: value.shape[1:] for key, value in obs.items()}
    if not shapes.items() <= given.items():
        raise SenseGymError(f"the policy observes {shapes}, but the env gives {given}")
    return {key: obs[key] for key in shapes}


def flatten(obs: Observation) -> np.ndarray:
    """(rows, width), as `FlattenObservation` and `MultiInputPolicy` lay the keys out."""
    return np.concatenate([value.reshape(len(value), -1) for value in obs.values()], axis=1)


def describe(space: spaces.Space) -> dict[str, Any]:
    """What `fitting_shapes` needs to know of the observation space that a policy was trained on."""
    parts = space.items() if isinstance(space, spaces.Dict) else None
    return {
        "text": _one_line(space),
        "shapes": parts and {key: part.shape for key, part in parts},
        "bounds": np.array([space.low, space.high]) if isinstance(space, spaces.Box) else None,
    }


def _one_line(space: spaces.Space) -> str:
    return " ".join(str(space).split())


def has_keys(trained_on: dict[str, Any], space: spaces.Space) -> bool:
    """Tell whether an env gives what a network was trained on.

    Args:
        trained_on: The network's key `trained_on`.
        space: The env's `Dict` observation space.

    Returns:
        Whether the space has every key that the network reads, in the same shape.

    Examples:
        >>> from gymnasium.spaces import Box, Dict
        >>> from sensegym.toolkit import has_keys
        >>> has_keys({"shapes": {"age": (1,)}}, Dict(age=Box(0, 9), cue=Box(0, 1)))
        True
    """
    return bool(trained_on["shapes"]) and trained_on["shapes"].items() <= describe(space)["shapes"].items()


def _is_flat_form(trained_on: dict[str, Any], space: spaces.Space) -> bool:
    """A flat space has no keys, but its bounds show where each lies."""
    flat = describe(spaces.flatten_space(space))
    if "bounds" not in trained_on:  # Exports of 0.1.0 have only the text, which ends with the shape.
        return trained_on["text"].endswith(flat["text"][flat["text"].rindex("(") :])
    return np.array_equal(trained_on["bounds"], flat["bounds"])


def fitting_shapes(trained_on: dict[str, Any], data: FittingData) -> Shapes:
    """The keys that a policy reads, in order: some of the task's, or all if it was trained on them flat."""
    space: Any = data.observation_space
    if has_keys(trained_on, space):
        return trained_on["shapes"]
    if _is_flat_form(trained_on, space):
        return describe(space)["shapes"]
    raise SenseGymError(f"the policy observes {trained_on['text']}, but {data.task} gives {_one_line(space)}")


class NetworkScheduler(Scheduler):
    """Runs a network that `ModelScheduler.export` wrote. It needs neither torch nor pickle.

    Args:
        path: The `.npz` file.

    Examples:
        >>> import sensegym, stable_baselines3 as sb3
        >>> from sensegym.sb3 import ModelScheduler, NetworkScheduler, make_vec_env
        >>> model = sb3.PPO("MultiInputPolicy", make_vec_env("SenseGym/Linear-Coast-v0"))
        >>> ModelScheduler(model).export("mine.npz")
        >>> scheduler = NetworkScheduler("mine.npz")
        >>> result = sensegym.evaluate(scheduler, "SenseGym/Linear-Coast-v0", 0.1, episodes=4)
        >>> result.pretrained
        True
    """

    pretrained = True

    def __init__(self, path: str | Path) -> None:
        self.network = load_network(path)

    def fit(self, budget: float | None, data: FittingData) -> None:
        """Check that the task gives what the network observes. Nothing is learned."""
        self.shapes = fitting_shapes(self.network["trained_on"], data)

    def urgency(self, obs: Observation) -> np.ndarray:
        """The network's output for each row."""
        return forward(self.network, flatten(select(obs, self.shapes)).T)[0]
