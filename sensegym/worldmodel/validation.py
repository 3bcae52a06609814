"""Validation of the shipped models' arguments. Their kernels do not check bounds."""

import numpy as np

from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.pusht.camera import FRAME

SHAPES = {"agent_pos": (2,), "agent_vel": (2,), "block_pose": (3,), "pixels": FRAME}


def check_array(name: str, values: np.ndarray, *shape: int) -> np.ndarray:
    values = np.asarray(values)
    if values.shape != shape:
        expected = shape if values.ndim == len(shape) else str(("n", *shape[1:])).replace("'", "")
        raise SenseGymError(f"{name} must have shape {expected}, got {values.shape}")
    if values.dtype.kind not in "fiu":
        raise SenseGymError(f"{name} must be numbers, got {values.dtype}")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise SenseGymError(f"{name} must be finite, got NaN or infinity")
    return values


def check_observation(obs: Observation, block_key: str) -> list[np.ndarray]:
    """A batch of the pusher's positions and velocities, and of the key that shows the T."""
    keys = ("agent_pos", "agent_vel", block_key)
    if missing := [key for key in keys if key not in obs]:
        raise SenseGymError(f"the observation has no {' and no '.join(missing)}")
    arrays = [check_array(key, obs[key], len(obs["agent_pos"]), *SHAPES[key]) for key in keys]
    if block_key == "pixels" and arrays[2].dtype != np.uint8:
        raise SenseGymError(f"pixels must be uint8, got {arrays[2].dtype}")
    return arrays


def check_paths(paths: np.ndarray, size: int) -> np.ndarray:
    if np.ndim(paths) != 3 or np.shape(paths)[1] < 2:
        raise SenseGymError(
            f"paths must have shape (n, steps + 1, {size}), a step or more, got {np.shape(paths)}"
        )
    return check_array("paths", paths, *np.shape(paths)[:2], size)
