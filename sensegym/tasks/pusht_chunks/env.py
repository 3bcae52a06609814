"""The episodes of `SenseGym/PushT-Control-v0` as a plain Gymnasium vector env."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sensegym.core.draws import fill_uniform, rehash
from sensegym.errors import SenseGymError, check_count
from sensegym.pusht.geometry import ARENA
from sensegym.pusht.scene import EPISODE_STEPS, FREE_CHANNEL
from sensegym.pusht.simulator import check_rows
from sensegym.tasks.pusht_control import PushTControl

PUSHER, POSE, VELOCITY, DRAW = slice(2), slice(2, 5), slice(5, 7), 7  # The parts of an observation.
OBSERVATION_SIZE = 8
DRAW_CHANNEL = FREE_CHANNEL + 5  # `PushTControl` draws its start states on the five before it.


class PushTVectorEnv(VectorEnv):
    """The episodes of `SenseGym/PushT-Control-v0` as a plain Gymnasium vector env, without autoreset.

    An observation is the pusher's x and y, the T's measured x, y and angle, the pusher's velocity, and a
    uniform draw that depends on the seed and the step alone. An action is the pusher's target, in pixels.
    The reward is 1 on the step that succeeds, which terminates the episode and sets `info["is_success"]`.
    After its episode, a row stays still until `reset` is called with `options={"reset_mask": mask}`.

    Args:
        num_envs: The number of rows.

    Examples:
        >>> from sensegym.tasks.pusht_chunks.env import PushTVectorEnv
        >>> PushTVectorEnv(3).reset(seed=0)[0].shape
        (3, 8)
    """

    metadata = {
        "autoreset_mode": AutoresetMode.DISABLED,
        "seeds_each_row": True,
        "accepts_63_bit_seeds": True,
    }
    max_episode_steps = EPISODE_STEPS - 1

    def __init__(self, num_envs: int) -> None:
        self.num_envs = check_count("num_envs", num_envs)
        self.world = PushTControl(num_envs)
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (OBSERVATION_SIZE,))
        self.single_action_space = spaces.Box(0, ARENA, (2,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.world.scenes["seed"] = self.np_random.integers(2**62, size=num_envs)
        self._has_reset = False

    def _get_observations(self) -> np.ndarray:
        scenes, draws = self.world.scenes, np.empty(self.num_envs, np.float32)
        fill_uniform(draws, scenes["seed"].copy(), scenes["step"].copy(), DRAW_CHANNEL)
        velocities = scenes["pusher"]["vx"], scenes["pusher"]["vy"]
        return np.column_stack([self.world.arrays["belief"], *velocities, draws]).astype(np.float32)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Restart all rows, or those of `options["reset_mask"]`. An int gives row i the seed `seed + i`."""
        rows = np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        seeds = self.world.scenes["seed"][rows]
        rehash(seeds, DRAW_CHANNEL + 1)  # A row without a seed derives one from its previous episode.
        if isinstance(seed, int | np.integer):
            seeds = check_count("seed", seed, least=0) + rows
        elif seed is not None:
            if len(seed) != self.num_envs:
                raise SenseGymError(f"seed must have num_envs={self.num_envs} entries, got {len(seed)}")
            for index, row in enumerate(rows.tolist()):
                if (row_seed := seed[row]) is not None:
                    seeds[index] = check_count("seed", row_seed, least=0)
        self._has_reset = True
        self.world.report[rows] = 0
        self.world.reset(rows, seeds)
        return self._get_observations(), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Move each pusher towards its target. `actions` has shape (num_envs, 2)."""
        if not self._has_reset:
            raise ResetNeeded("call reset before step")
        world = self.world
        was_running = ~world.report["done"]
        world.plan(check_rows("actions", actions, self.num_envs, 2) / (ARENA / 2) - 1)
        world.step(world.all_sense)
        ended, succeeded = was_running & world.report["done"], world.scenes["goals"] > 0
        terminated, truncated = ended & succeeded, ended & ~succeeded
        info = {"is_success": succeeded, "_is_success": np.ones(self.num_envs, bool)}
        return self._get_observations(), terminated.astype(float), terminated, truncated, info
