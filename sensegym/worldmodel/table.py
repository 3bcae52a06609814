"""Real gym-pusht from its own seeded starts, with the pusher's touches told apart from the walls'."""

from typing import Any

import numpy as np

from sensegym.core.world import Observation
from sensegym.pusht.camera import FRAME
from sensegym.pusht.geometry import corners
from sensegym.pusht.real import RealPushT

OBS_TYPES = {"pixels": "pixels", "state": "block_pose"}  # The key through which each shows the T.


class Table:
    """Real gym-pusht, observed as the audit shows it to a model.

    An observation has `agent_pos`, `agent_vel` and `block_pose`, which is the T's x, y and angle.

    Args:
        pixels: Add the key `pixels`, a 96x96 frame.

    Examples:
        >>> from sensegym.worldmodel.table import Table
        >>> table = Table()
        >>> obs = table.reset(seed=2)
        >>> sorted(table.step([256, 256]))
        ['agent_pos', 'agent_vel', 'block_pose']
    """

    def __init__(self, pixels: bool = False) -> None:
        self.pixels = pixels
        self.env = self._make_env("pixels" if pixels else "state")

    def _make_env(self, obs_type: str) -> Any:
        return RealPushT(obs_type=obs_type).env

    def reset(self, seed: int) -> Observation:
        """Start gym-pusht's episode of this seed, and return its observation."""
        reading = self._read(*self.env.reset(seed=int(seed)))
        self.env.collision_handeler.post_solve = self._on_contact
        return reading

    def step(self, target: np.ndarray) -> Observation:
        """Pull the pusher towards a target in pixels, and return the observation.

        It also sets `solved`, `pushed` if the pusher touched the T, and `flagged` if gym-pusht counted any
        contact, which may be with a wall.
        """
        self.pushed = False
        obs, _, self.solved, _, info = self.env.step(np.asarray(target, np.float64))
        self.flagged = info["n_contacts"] > 0
        return self._read(obs, info)

    def _on_contact(self, arbiter: Any, space: Any, data: Any) -> None:
        self.env._handle_collision(arbiter, space, data)
        self.pushed |= any(shape.body is self.env.agent for shape in arbiter.shapes)

    def _read(self, obs: np.ndarray, info: dict[str, Any]) -> Observation:
        reading = {
            "agent_pos": info["pos_agent"],
            "agent_vel": info["vel_agent"],
            "block_pose": info["block_pose"],
        }
        return reading | {"pixels": obs} if self.pixels else reading


def stack(readings: list[Observation]) -> Observation:
    """Join observations into one batch.

    Args:
        readings: Dicts of arrays with the same keys, such as `Table` returns.

    Returns:
        One dict, whose arrays have a row for each observation.

    Examples:
        >>> from sensegym.worldmodel.table import Table, stack
        >>> table = Table()
        >>> stack([table.reset(seed=1), table.reset(seed=2)])["block_pose"].shape
        (2, 3)
    """
    return {key: np.stack([reading[key] for reading in readings]) for key in readings[0]}


def photograph(states: np.ndarray) -> np.ndarray:
    """gym-pusht's own frames of (n, 5) states."""
    camera, frames = RealPushT(obs_type="pixels"), np.empty((len(states), *FRAME), np.uint8)
    for frame, state in zip(frames, states, strict=True):
        frame[:] = camera.reset(state)
    return frames


def corner_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The worst corner's distance in pixels, between (..., 3) poses."""
    return np.linalg.norm(corners(first) - corners(second), axis=-1).max(axis=-1)
