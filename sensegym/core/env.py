"""A task as a single Gymnasium env."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from sensegym.core.actions import ONE_CHOICE, JointActions, sensing_choice
from sensegym.core.draws import rehash
from sensegym.core.registry import make_world
from sensegym.core.sensing import Sensing
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_choice, check_count

METADATA: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 10}
FIRST_ROW = np.zeros(1, np.int64)
_NEXT_EPISODE_CHANNEL = 65_535


class EpisodeSeeds:
    """Each row's episode seed: the one last given, or else a hash of the previous episode's."""

    def __init__(self, rows: int) -> None:
        self._seeds = np.random.default_rng().integers(2**62, size=rows)

    def advance(self, rows: np.ndarray, given: list[int | None] | None = None) -> np.ndarray:
        seeds = self._seeds[rows]
        rehash(seeds, _NEXT_EPISODE_CHANNEL)
        for index, seed in enumerate(given or ()):
            if seed is not None:
                seeds[index] = check_count("seed", seed, least=0) % 2**63
        self._seeds[rows] = seeds
        return seeds


def check_render_mode(render_mode: str | None) -> str | None:
    return render_mode and check_choice("render_mode", render_mode, METADATA["render_modes"])


def require_running(sensing: Sensing) -> None:
    if sensing.ended_count:
        raise gym.error.ResetNeeded("the episode has ended, or never began: call reset() before step()")


class SensingLayer(ABC):
    """The env or wrapper of a stack that bills its senses: a task, or `Coast`."""

    sensing: Sensing
    joint_actions: JointActions | None  # None where the action is the sensing choice alone.

    @abstractmethod
    def plan(self, control: Any) -> None:
        """Predict the coming step under a control, without taking it."""


class SensingEnv(SensingLayer, gym.Env[Observation, Any]):
    """What `gym.make` builds for every task.

    `cost` is the price of a sense, `reveal` adds the true `error` to `info`, and `settings` go to the world.
    """

    metadata = METADATA

    def __init__(
        self, task: str, cost: float, reveal: bool = False, render_mode: str | None = None, **settings: Any
    ) -> None:
        self.render_mode = check_render_mode(render_mode)
        self.sensing = Sensing(make_world(task, 1, **settings), cost, reveal)
        control_space = self.sensing.world.control_space
        self.joint_actions = None if control_space is None else JointActions(control_space)
        self.observation_space = self.sensing.observation_space
        self.action_space = self.joint_actions.space if self.joint_actions else gym.spaces.Discrete(2)
        self._seeds = EpisodeSeeds(1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        if options:
            raise SenseGymError(f"reset takes no options, got {sorted(options)}; give settings to gym.make")
        seeds = self._seeds.advance(FIRST_ROW, [seed])
        super().reset(seed=None if seed is None else int(seed))
        self.sensing.reset(FIRST_ROW, seeds)
        obs, _, _, info = self.sensing.get_first_row()
        return obs, info

    def plan(self, control: Any) -> None:
        self.sensing.plan(np.asarray(control)[None])

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        sensing = self.sensing
        require_running(sensing)
        if self.joint_actions:
            control, sense = self.joint_actions.split(action)
            self.plan(control)
        else:
            sense = sensing_choice(action)
        sensing.step(ONE_CHOICE[sense])
        obs, reward, done, info = sensing.get_first_row()
        truncated = done and bool(sensing.get_endings()[1][0])
        return obs, reward, done and not truncated, truncated, info

    def foresee(self) -> np.ndarray:
        return self.sensing.world.foresee()

    def close(self) -> None:
        self.sensing.world.close()

    def render(self) -> Any:
        from sensegym.core.drawing import frame

        return frame(self.sensing, 0) if self.render_mode else None
