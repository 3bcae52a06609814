"""A vector env, a model and a controller as one `World`: what a task from `make_task` builds."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from sensegym.errors import SenseGymError
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.controller import Controller
from sensegym.models.nested import take_rows, to_array
from sensegym.models.user_function import get_reset
from sensegym.wrappers.env_worlds import VectorEnvWorld

if TYPE_CHECKING:
    from PIL.Image import Image

SEED_LIMIT = 2**32  # Every env accepts the seeds below it.


class _IdlingVectorEnv(SyncVectorEnv):
    """A row whose episode has ended repeats its last observation until it is given a seed, at no cost.

    Without `keeps_info`, only an episode's last info is passed on, since batching infos is slow.
    """

    def __init__(self, make_env: Callable[[], gym.Env], num_envs: int, keeps_info: bool) -> None:
        super().__init__([make_env] * num_envs)
        self._keeps_info, self._is_running = keeps_info, [False] * num_envs
        self._row_observations: list[Any] = [None] * num_envs
        self._row_infos: list[Any] = [None] * num_envs

    def _stack_observations(self) -> Any:
        space = self.single_observation_space
        if isinstance(space, gym.spaces.Box):
            return np.array(self._row_observations, space.dtype)
        batch: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, self._row_observations, batch)

    def _stack_infos(self, ended_rows: list[int]) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        for row in range(self.num_envs) if self._keeps_info else ended_rows:
            infos = self._add_info(infos, self._row_infos[row], row)
        return infos

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """`seed` is a list, with None for each row that plays on."""
        for row, row_seed in enumerate(seed):
            if row_seed is not None:
                self._row_observations[row], self._row_infos[row] = self.envs[row].reset(seed=row_seed)
                self._is_running[row] = True
        return self._stack_observations(), self._stack_infos([])

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rewards, ended_rows = np.zeros(self.num_envs), []
        terminations, truncations = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        for row, env in enumerate(self.envs):
            if not self._is_running[row]:
                continue
            result = env.step(take_rows(actions, row))
            self._row_observations[row], rewards[row], terminated, truncated, self._row_infos[row] = result
            if terminated or truncated:
                terminations[row], truncations[row], self._is_running[row] = terminated, truncated, False
                ended_rows.append(row)
        return self._stack_observations(), rewards, terminations, truncations, self._stack_infos(ended_rows)


def make_sync_envs(id: str | EnvSpec, settings: dict[str, Any], keeps_info: bool, num_envs: int) -> VectorEnv:
    def make_env() -> gym.Env:
        try:
            env = gym.make(id, disable_env_checker=True, **settings)
        except gym.error.Error as error:
            raise SenseGymError(f"cannot make {getattr(id, 'id', id)}: {error}") from error
        if "rgb_array" in env.metadata.get("render_modes", ()):
            env.unwrapped.render_mode = "rgb_array"
        return env

    return _IdlingVectorEnv(make_env, num_envs, keeps_info)


@dataclass(frozen=True, eq=False)
class TaskConfig:
    """What `make_task` was given. Called with a number of rows, it builds the world."""

    name: str
    make_envs: Callable[[int], VectorEnv]
    controller: Callable[[Any], Any]
    tracking: TrackingConfig
    outcomes: Sequence[str]
    max_batch_size: int
    max_episode_steps: int | None  # Where episodes are truncated.
    draw: Callable[[Any, Any], Any] | None
    full_episode_steps: int = 0  # The length of an episode that does not end early.

    def __call__(self, num_envs: int, tolerance: float | None = None) -> SeededEnvWorld:
        tracking = self.tracking if tolerance is None else replace(self.tracking, tolerance=tolerance)
        return TaskWorld(replace(self, tracking=tracking), num_envs)

    def __deepcopy__(self, memo: dict[int, Any]) -> TaskConfig:
        return self  # Gymnasium copies a spec whenever it makes an env, and the model may be large.

    def __repr__(self) -> str:
        return self.name


class SeededEnvWorld(VectorEnvWorld):
    """Builds a task's envs, and seeds and steps them. A subclass plans their controls."""

    def __init__(self, task: TaskConfig, num_envs: int) -> None:
        try:
            envs = task.make_envs(num_envs)
        except TypeError as error:
            error.add_note(
                f"SenseGym made the task's env with num_envs={num_envs}, and expects a vector env."
            )
            raise
        super().__init__(envs, task.tracking)
        if envs.num_envs != num_envs:
            raise SenseGymError(f"asked for {num_envs} envs, the function made {envs.num_envs}")
        self.task, self.control_space, self.max_batch_size = task, None, task.max_batch_size
        self.episode_steps = task.max_episode_steps and task.max_episode_steps + 1
        self.full_episode_steps = task.full_episode_steps or task.max_episode_steps or self.full_episode_steps
        self._outcomes |= {name: np.zeros(num_envs) for name in ("steps", *task.outcomes)}
        self._has_stepped_envs = False

    def _get_mask(self, rows: np.ndarray) -> np.ndarray:
        mask = np.zeros(self.num_envs, bool)
        mask[rows] = True
        return mask

    def _seed_envs(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        base = self.envs.unwrapped
        if not self.envs.metadata.get("accepts_63_bit_seeds"):
            seeds = np.where(seeds < SEED_LIMIT, seeds, seeds % (SEED_LIMIT // 2) + SEED_LIMIT // 2)
        seeds_each_row = isinstance(base, SyncVectorEnv | AsyncVectorEnv) or self.envs.metadata.get(
            "seeds_each_row"
        )
        if len(rows) == self.num_envs:
            self.reset_envs(seeds.tolist() if seeds_each_row else int(seeds[0]), None)
            return
        if not seeds_each_row:
            raise SenseGymError(
                f"{type(base).__name__} cannot restart one episode from a seed, as training needs: "
                'make it with vectorization_mode="sync", or let its reset take a list of seeds and a '
                'reset_mask, and say so with metadata["seeds_each_row"] = True'
            )
        seed_by_row = dict(zip(rows.tolist(), seeds.tolist(), strict=True))
        options = {"reset_mask": self._get_mask(rows)}
        self.reset_envs([seed_by_row.get(row) for row in range(self.num_envs)], options)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self._has_stepped_envs = False
        self._seed_envs(rows, seeds)
        super().reset(rows, seeds)

    def step_envs_once(self) -> None:
        if self._has_stepped_envs:
            return
        self._has_stepped_envs = True
        self.step_envs(self.task.max_episode_steps)
        if self.autoreset_mode is AutoresetMode.DISABLED and np.count_nonzero(self.env_ended):
            self.envs.reset(options={"reset_mask": self.env_ended})

    def foresee(self) -> np.ndarray:
        self.step_envs_once()
        return super().foresee()

    def step(self, sense: np.ndarray) -> None:
        self.step_envs_once()
        self._has_stepped_envs = False
        super().step(sense)

    def end_episode(self, row: int, terminated: bool, truncated: bool, info: dict[str, Any]) -> None:
        super().end_episode(row, terminated, truncated, info)
        self._outcomes["steps"][row] = self.count_steps()[row]
        for name in self.task.outcomes:
            value = to_array(info.get(name))
            if value.shape or value.dtype.kind not in "fiub":
                raise SenseGymError(
                    f"an episode's last info has no number {name!r}; it has {', '.join(info)}"
                )
            self._outcomes[name][row] = value

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        self._outcomes["steps"][self.playing] = self.count_steps()[self.playing]
        return super().outcomes()

    def data_digest(self) -> str:
        forfeits = self.config.termination != "success"
        settings = (
            self.tolerance,
            self.tracker.reset_fraction,
            self.task.outcomes,
            forfeits,
            self.full_episode_steps,
        )
        return repr(settings)

    def draw(self, row: int) -> Image:
        from sensegym.wrappers.task_drawing import draw_row

        return draw_row(self, row, self.task.draw)

    def close(self) -> None:
        self.envs.close()


class TaskWorld(SeededEnvWorld):
    """The controller acts on the beliefs, so only the sensing choice is left."""

    def __init__(self, task: TaskConfig, num_envs: int) -> None:
        super().__init__(task, num_envs)
        # Each world has its own copy of a controller that keeps a memory.
        controller = copy.deepcopy(task.controller) if get_reset(task.controller) else task.controller
        self.controller = Controller(
            controller, self.envs.single_action_space, num_envs, self.model.defines_state
        )

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        super().reset(rows, seeds)
        self.plan(self.controller.start(self.get_controller_inputs(), self._get_mask(rows)))

    def step(self, sense: np.ndarray) -> None:
        super().step(sense)
        self.report["reward"] = 0  # The reward is the sensing problem's, as on any task.
        may_restart = self.restarts and self.has_ended_rows
        self.plan(self.controller.step(self.get_controller_inputs(), None, may_restart))
