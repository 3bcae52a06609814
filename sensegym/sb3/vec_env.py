"""A task's native batch as a Stable-Baselines3 `VecEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sensegym.core.registry import TASKS
from sensegym.core.sensing import INFO_TOTALS, UNKNOWN_TOTALS
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_choice, check_count

TRUNCATED = "TimeLimit.truncated"


def _row_infos(infos: dict[str, np.ndarray], rows: Any, blank: dict[str, Any]) -> list[dict[str, Any]]:
    """One dict a row. Copying a blank and filling in what varies is faster than zipping every key."""
    dicts = [blank.copy() for _ in range(len(infos["sensed"][rows]))]
    for key in infos.keys() & {"sensed", "cost", "error", "forced", "is_success"}:
        for info, value in zip(dicts, infos[key][rows].tolist(), strict=True):
            info[key] = value
    return dicts


class BatchedVecEnv(VecEnv):
    """Gives what a `DummyVecEnv` of single envs would, in one call for all rows."""

    def __init__(self, id: str | EnvSpec, n_envs: int, **settings: Any) -> None:
        id = id if isinstance(id, EnvSpec) else check_choice("task", id.removeprefix("sensegym:"), TASKS)
        check_count("n_envs", n_envs)
        self.batch = gym.make_vec(id, n_envs, autoreset_mode=AutoresetMode.DISABLED, **settings)
        super().__init__(n_envs, self.batch.single_observation_space, self.batch.single_action_space)
        self.metadata = self.batch.metadata

    def reset(self) -> Observation:
        if any(self._options):
            raise SenseGymError("reset takes no options; give settings to make_vec_env")
        obs, infos = self.batch.reset(seed=self._seeds)  # type: ignore[arg-type]
        self.reset_infos = _row_infos(infos, slice(None), UNKNOWN_TOTALS)
        self._reset_seeds()
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, terminated, truncated, infos = self.batch.step(self._actions)
        dones = terminated | truncated
        row_infos = _row_infos(infos, slice(None), UNKNOWN_TOTALS | {TRUNCATED: False})
        if dones.any():
            last_obs, ended = obs, np.flatnonzero(dones)
            obs, firsts = self.batch.reset(options={"reset_mask": dones})
            for row, first in zip(ended.tolist(), _row_infos(firsts, ended, UNKNOWN_TOTALS), strict=True):
                self.reset_infos[row] = first
                info = row_infos[row]
                info.update({name: infos[name].item(row) for name in INFO_TOTALS})
                info[TRUNCATED] = not terminated[row]
                info["terminal_observation"] = {key: array[row] for key, array in last_obs.items()}
        return obs, rewards.astype(np.float32), dones, row_infos

    def get_images(self) -> Any:
        return self.batch.render() or [None] * self.num_envs

    def close(self) -> None:
        self.batch.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        single = f"single_{attr_name}" if attr_name.endswith("_space") else attr_name
        return [getattr(self.batch, single) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise SenseGymError(f"cannot set {attr_name!r} on the rows of a batch; give settings to make_vec_env")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> Any:
        raise SenseGymError(f"cannot call {method_name!r} on the rows of a batch: they are not separate envs")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def make_vec_env(id: str | EnvSpec, n_envs: int = 1, seed: int | None = None, **settings: Any) -> VecEnv:
    """Make a task's native batch as a Stable-Baselines3 `VecEnv`.

    Step for step it gives what a `DummyVecEnv` would. Its rows are not separate envs, so it has no `set_attr`
    or `env_method`. For a wrapped env, use Stable-Baselines3's own `make_vec_env`.

    Args:
        id: A task's id, or a task from `sensegym.make_task`.
        n_envs: The number of rows.
        seed: The first row's seed. Row i gets `seed + i`.
        **settings: The task's settings, as for `gym.make`.

    Returns:
        The batch, inside a `VecMonitor`.

    Examples:
        >>> from sensegym.sb3 import make_vec_env
        >>> make_vec_env("SenseGym/Linear-Coast-v0", 8, seed=0, cost=2.0).reset()["age"].shape
        (8, 1)
    """
    env = BatchedVecEnv(id, n_envs, **settings)
    if seed is not None:
        env.seed(check_count("seed", seed, least=0))
    return VecMonitor(env)
