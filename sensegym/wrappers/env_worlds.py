"""A Gymnasium env, or a vector env, as the source of a `MeasuredWorld`'s episodes."""

import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from sensegym.errors import SenseGymError, check_choice
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.layout import read_batch
from sensegym.models.measured_world import MeasuredWorld
from sensegym.models.nested import (
    concatenate_rows,
    copy_leaves,
    is_finite,
    is_numeric,
    is_tensor,
    list_leaves,
    map_leaves,
    replace_rows,
    take_rows,
    to_array,
)
from sensegym.wrappers.stack import get_time_limit

FINAL_KEYS = ("final_obs", "final_info")


def _read_ground_truth(ground_truth: str | Callable[..., Any], observation: Any, info: dict[str, Any]) -> Any:
    """One env's ground truth, as a batch of one row."""
    if callable(ground_truth):
        try:
            truth = ground_truth(observation, info)
        except Exception as error:
            error.add_note("SenseGym called ground_truth with the observation and the info of one env.")
            raise
    elif ground_truth in info:
        truth = info[ground_truth]
    else:
        raise SenseGymError(
            f"ground_truth={ground_truth!r} must be in the info of every reset and step; it has {list(info)}"
        )
    batch = map_leaves(lambda leaf: to_array(leaf)[np.newaxis].copy(), truth)
    if batch is None or not all(map(is_numeric, list_leaves(batch))):
        raise SenseGymError(f"ground_truth must give numbers, got {truth!r:.60}")
    return batch


def _check_ground_truth(config: TrackingConfig) -> None:
    if not (
        config.ground_truth is None or isinstance(config.ground_truth, str) or callable(config.ground_truth)
    ):
        raise SenseGymError(
            "ground_truth must be a key of info or a function (observation, info), got "
            f"{config.ground_truth!r:.60}"
        )


class SingleEnvWorld(MeasuredWorld):
    """One row. `reset_env` precedes `reset`, and `step_env` precedes `step`."""

    def __init__(self, env: gym.Env, config: TrackingConfig) -> None:
        _check_ground_truth(config)
        super().__init__(1, env.observation_space, env.action_space, config)
        self.env, self.full_episode_steps = env, get_time_limit(env) or 0
        self.env_observation: Any = None  # As the env returned it, as is `env_info`.
        self.env_info: dict[str, Any] = {}
        self._return = 0.0

    def _read_env(self) -> tuple[Any, Any]:
        if type(self.env_observation) is np.ndarray:
            observation = self.env_observation[np.newaxis].copy()
        else:
            observation = read_batch(self.observation_space, self.env_observation, add_axis=True)
        if self.config.ground_truth is None:
            return observation, None
        return observation, _read_ground_truth(self.config.ground_truth, self.env_observation, self.env_info)

    def reset_env(self, seed: int | None, options: dict[str, Any] | None) -> None:
        self.env_observation, self.env_info = self.env.reset(seed=seed, options=options)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.receive_first(rows, *self._read_env())
        self._return = 0.0

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        self._outcomes["return"][0] = self._return
        return super().outcomes()

    def step_env(self) -> tuple[bool, bool]:
        """Step the env under `control`, and return `terminated` and `truncated`."""
        result = self.env.step(take_rows(self.control, 0))
        self.env_observation, reward, terminated, truncated, self.env_info = result
        self.receive(*self._read_env())
        if not math.isfinite(reward := float(reward)):
            self.refuse_reward(reward, 0)
        self.report["reward"] = reward
        self._return += reward
        if terminated or truncated:
            self.end_episode(0, bool(terminated), bool(truncated), self.env_info)
        return bool(terminated), bool(truncated)


def get_row_info(infos: dict[str, Any], row: int) -> dict[str, Any]:
    """One row's own `info`, out of a vector env's."""
    info = {}
    for key, values in infos.items():
        if key.startswith("_") or (f"_{key}" in infos and not infos[f"_{key}"][row]):
            continue
        if isinstance(values, dict):
            info[key] = get_row_info(values, row)
        elif np.shape(values)[:1] > (row,):
            info[key] = values[row]
    return info


def _get_autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    mode = envs.metadata.get("autoreset_mode", getattr(envs.unwrapped, "autoreset_mode", None))
    if mode is None:
        raise SenseGymError(
            f"{type(envs.unwrapped).__name__} does not say when it resets an episode: set its "
            'metadata["autoreset_mode"] to "NextStep", "SameStep" or "Disabled"'
        )
    names = [each.value for each in AutoresetMode]
    return AutoresetMode(check_choice("autoreset_mode", getattr(mode, "value", mode), names))


class VectorEnvWorld(MeasuredWorld):
    """A row for each env. `reset_envs` or an autoreset precedes `reset`, and `step_envs` precedes `step`.

    Attributes:
        env_ended: The rows that the env ended on the last step, whether or not they were playing.
        last_infos: By row, the info of each episode that ended on the last step.
    """

    def __init__(self, envs: VectorEnv, config: TrackingConfig) -> None:
        if not isinstance(envs, VectorEnv):
            raise SenseGymError(f"expected a Gymnasium vector env, got {envs!r}")
        _check_ground_truth(config)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space, config)
        self.envs, self.autoreset_mode = envs, _get_autoreset_mode(envs)
        self.full_episode_steps = get_time_limit(envs) or 0
        self.terminated, self.truncated, self.env_ended = np.zeros((3, self.num_envs), bool)
        self.last_infos: dict[int, dict[str, Any]] = {}
        self._newest_truth: Any = None
        self._oldest_start = 0  # The least of `_start_steps`.

    def _store_results(self, observations: Any, infos: Any) -> None:
        if not isinstance(infos, dict):
            raise SenseGymError(f"the vector env's infos must be a dict, got a {type(infos).__name__}")
        self._env_observation, self._env_infos = read_batch(self.observation_space, observations), infos

    def reset_envs(self, seed: Any, options: dict[str, Any] | None) -> None:
        self._store_results(*self.envs.reset(seed=seed, options=options))

    def _read_truth(self, rows: np.ndarray, observation: Any, final_infos: dict[int, dict[str, Any]]) -> Any:
        """The ground truth of all rows, of which those outside `rows` may be out of date."""
        ground_truth, infos = self.config.ground_truth, self._env_infos
        if ground_truth is None or not len(rows):
            return self._newest_truth
        values = infos.get(ground_truth) if isinstance(ground_truth, str) else None
        is_array = is_tensor(values) or (isinstance(values, np.ndarray) and values.dtype != object)
        if is_array and not final_infos and np.asarray(infos.get(f"_{ground_truth}", True)).all():
            self._newest_truth = to_array(values).copy()
            return self._newest_truth
        truths = []
        for row in rows.tolist():
            info = final_infos[row] if row in final_infos else get_row_info(infos, row)
            truths.append(_read_ground_truth(ground_truth, copy_leaves(take_rows(observation, row)), info))
        truth = concatenate_rows(truths)
        self._newest_truth = (
            truth if len(rows) == self.num_envs else replace_rows(self._newest_truth, rows, truth)
        )
        return self._newest_truth

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.terminated[rows] = self.truncated[rows] = False
        truth = self._read_truth(rows, self._env_observation, {})
        self.receive_first(rows, *take_rows((self._env_observation, truth), rows))
        self._oldest_start = int(self._start_steps.min())

    def _read_final_observation(self, info: dict[str, Any]) -> Any:
        for key in FINAL_KEYS if self.has_ground_truth else FINAL_KEYS[:1]:
            if key not in info:
                raise SenseGymError(
                    "the vector env's autoreset_mode is SameStep, but an episode ended without "
                    f"infos[{key!r}]: the error of its last step cannot be measured"
                )
        return read_batch(self.observation_space, info["final_obs"], add_axis=True)

    def _apply_final_observations(self, rows: np.ndarray) -> Any:
        """The step's observation, with the last one in each of `rows`, which have been reset already."""
        finals = []
        for row in rows.tolist():
            info = self.last_infos[row]
            finals.append(self._read_final_observation(info))
            # Wrappers such as RecordEpisodeStatistics write beside `final_info`.
            outer_info = {
                key: info[key] for key in info if key not in (*FINAL_KEYS, self.config.ground_truth)
            }
            self.last_infos[row] = outer_info | info.get("final_info", {})
        return replace_rows(self._env_observation, rows, concatenate_rows(finals))

    def _record_rewards(self, rewards: np.ndarray) -> None:
        if self.has_ended_rows:
            rewards = np.where(self.playing, rewards, 0.0)
        if not is_finite(rewards):
            row = int(np.isfinite(rewards).argmin())
            self.refuse_reward(rewards[row], row)
        self.report["reward"] = rewards
        self._outcomes["return"] += rewards

    def step_envs(self, max_steps: int | None = None) -> None:
        """Step the env under `control`, and truncate episodes at `max_steps`. Ended rows are ignored."""
        observations, rewards, terminated, truncated, infos = self.envs.step(self.control)
        self._store_results(observations, infos)
        terminated, truncated = to_array(terminated), to_array(truncated)
        self.env_ended = ended = np.logical_or(terminated, truncated)
        if max_steps is not None and self._step_count - self._oldest_start + 1 >= max_steps:
            truncated = np.logical_or(truncated, self.count_steps() + 1 == max_steps)
            ended = ended | truncated
        observation, self.last_infos = self._env_observation, {}
        if np.count_nonzero(ended):
            rows = (ended & self.playing).nonzero()[0]
            self.last_infos = {row: get_row_info(infos, row) for row in rows.tolist()}
            if self.autoreset_mode is AutoresetMode.SAME_STEP and np.count_nonzero(self.env_ended[rows]):
                observation = self._apply_final_observations(rows[self.env_ended[rows]])
        truth = None
        if self.has_ground_truth:
            truth = self._read_truth(self.playing.nonzero()[0], observation, self.last_infos)
        self.receive(observation, truth)
        self._record_rewards(to_array(rewards))
        for row, info in self.last_infos.items():
            self.terminated[row], self.truncated[row] = terminated[row], truncated[row]
            self.end_episode(row, terminated[row], truncated[row], info)
