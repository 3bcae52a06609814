"""The compiled physics as a batch that Python can set, step and read."""

from typing import Any

import numpy as np

from sensegym.core.compiled import across_rows, kernel, thread_count
from sensegym.errors import SenseGymError, check_count
from sensegym.pusht import geometry
from sensegym.pusht.geometry import CENTRE, GOAL, pack_poses, unpack_poses
from sensegym.pusht.physics import BLOCK, PUSHER, advance_block, advance_pusher, place_block, place_pusher


def check_rows(name: str, values: Any, rows: int, width: int) -> np.ndarray:
    """Return finite float64 values of shape (rows, width). One row is repeated."""
    values = np.asarray(values, np.float64)
    if values.shape not in ((width,), (rows, width)):
        raise SenseGymError(f"{name} must have shape ({rows}, {width}) or ({width},), got {values.shape}")
    if not np.isfinite(values).all():
        raise SenseGymError(f"{name} must be finite, got NaN or infinity")
    return np.broadcast_to(values, (rows, width)).copy()


@kernel
def _place(pushers: np.ndarray, blocks: np.ndarray, states: np.ndarray) -> None:
    for row in range(len(blocks)):
        place_pusher(pushers[row], states[row, 0], states[row, 1])
        place_block(blocks[row], pushers[row], states[row, 2], states[row, 3], states[row, 4])


@kernel
def _step(start: int, stop: int, pushers: np.ndarray, blocks: np.ndarray, targets: np.ndarray) -> None:
    for row in range(start, stop):
        pusher = pushers[row]
        pusher.target_x, pusher.target_y = targets[row, 0], targets[row, 1]
        advance_block(blocks[row], pusher)
        advance_pusher(pusher)


@kernel
def _cover(poses: np.ndarray, goal: Any, out: np.ndarray) -> None:
    for row in range(len(poses)):
        out[row] = geometry.coverage(poses[row], goal)


@kernel
def _roll_out(pusher: Any, block: Any, start: np.ndarray, targets: np.ndarray, out: np.ndarray) -> None:
    block.cog_x, block.cog_y = CENTRE
    for sample in range(len(targets)):
        pusher.x, pusher.y, pusher.vx, pusher.vy = start[0], start[1], start[5], start[6]
        place_block(block, pusher, start[2], start[3], start[4])
        for step in range(targets.shape[1]):
            pusher.target_x, pusher.target_y = targets[sample, step, 0], targets[sample, step, 1]
            advance_block(block, pusher)
            advance_pusher(pusher)
            state, pose = out[sample, step], block.pose
            state[0], state[1], state[2], state[3], state[4] = pusher.x, pusher.y, pose.x, pose.y, pose.angle


def roll_out(state: Any, pusher_velocity: Any, targets: np.ndarray) -> np.ndarray:
    """Play many plans from one state, with gym-pusht's own centre of gravity.

    Args:
        state: The pusher's x and y, then the T's x, y and angle.
        pusher_velocity: Its x and y, in pixels a second.
        targets: The pusher's targets, of shape (samples, horizon, 2).

    Returns:
        The states after each step, of shape (samples, horizon, 5). Angles are not wrapped.

    Examples:
        >>> import numpy as np
        >>> from sensegym.pusht.simulator import roll_out
        >>> roll_out([290, 200, 256, 256, 0], [0, 0], np.full((3, 8, 2), 300.0)).shape
        (3, 8, 5)
    """
    start = np.concatenate([state, pusher_velocity], dtype=np.float64)
    if start.shape != (7,) or targets.ndim != 3 or targets.shape[2] != 2:
        raise SenseGymError("roll_out takes a state (5,), a velocity (2,) and targets (samples, horizon, 2)")
    out = np.empty((*targets.shape[:2], 5))
    _roll_out(np.zeros(1, PUSHER)[0], np.zeros(1, BLOCK)[0], start, targets, out)
    return out


def coverage(poses: Any, goal: Any = GOAL) -> np.ndarray:
    """The share of the goal that the T covers. gym-pusht counts more than 0.95 as success.

    Args:
        poses: The T's x, y and angle, of shape (..., 3).
        goal: The goal's pose. By default it is gym-pusht's.

    Returns:
        One share for each pose.

    Examples:
        >>> from sensegym.pusht.simulator import coverage
        >>> coverage([[256, 256, 0], [50, 50, 0]], goal=[256, 256, 0]).round(2)
        array([1., 0.])
    """
    packed = pack_poses(poses)
    out = np.empty(packed.shape)
    _cover(packed.reshape(-1), pack_poses([goal])[0], out.reshape(-1))
    return out


class Simulator:
    """A batch of Push-T tables on the compiled physics.

    A state is gym-pusht's observation: the pusher's x and y, then the T's x, y and angle. Unlike gym-pusht,
    a simulator can be copied with `copy.deepcopy` in the middle of a push, and the copy replays exactly.

    Args:
        num_envs: How many tables.

    Examples:
        >>> from sensegym.pusht.simulator import Simulator
        >>> tables = Simulator(2)
        >>> tables.reset([290, 200, 256, 256, 0], cog=[[0, 45], [20, 45]])
        >>> tables.step([290, 300]).shape
        (2, 5)
    """

    def __init__(self, num_envs: int = 1) -> None:
        self.num_envs = check_count("num_envs", num_envs)
        self.pushers = np.zeros(num_envs, PUSHER)
        self.blocks = np.zeros(num_envs, BLOCK)

    def reset(self, states: Any, cog: Any = CENTRE) -> None:
        """Start at rest. `cog` is the centre of gravity in the T's frame, gym-pusht's `block_cog`."""
        states, cog = check_rows("states", states, self.num_envs, 5), check_rows("cog", cog, self.num_envs, 2)
        self.blocks["cog_x"], self.blocks["cog_y"] = cog.T
        _place(self.pushers, self.blocks, states)

    def step(self, targets: Any) -> np.ndarray:
        """Pull each pusher towards its target, in pixels, for 0.1 s. Returns the new states."""
        targets = check_rows("targets", targets, self.num_envs, 2)
        across_rows(_step, self.num_envs, thread_count(self.num_envs), self.pushers, self.blocks, targets)
        return self.states

    @property
    def states(self) -> np.ndarray:
        """The present states, of shape (num_envs, 5)."""
        return np.column_stack([self.pushers["x"], self.pushers["y"], unpack_poses(self.blocks["pose"])])

    @property
    def pusher_velocities(self) -> np.ndarray:
        """The pushers' velocities in pixels a second, of shape (num_envs, 2)."""
        return np.column_stack([self.pushers["vx"], self.pushers["vy"]])

    @property
    def pushed(self) -> np.ndarray:
        """Whether the pusher touched the T during the last step."""
        return self.blocks["pushed"].copy()
