"""A world and its ledger as a Gymnasium vector env."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from sensegym.core.actions import JointActions, sensing_choices
from sensegym.core.env import METADATA, EpisodeSeeds, SensingLayer, check_render_mode, require_running
from sensegym.core.registry import make_world
from sensegym.core.sensing import Sensing
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_count


class SensingBatch(SensingLayer, VectorEnv):
    """A `Sensing` as a vector env, in any autoreset mode. A subclass starts and ends episodes."""

    # What `final_obs` is taken from. A wrapper that replaces the observations sets it.
    final_observations: Callable[[], Any]

    def _init_sensing(self, sensing: Sensing, autoreset_mode: AutoresetMode) -> None:
        self.sensing, self._mode, self._started = sensing, autoreset_mode, False
        control_space, sensing.world.restarts = sensing.world.control_space, True
        self.joint_actions = None if control_space is None else JointActions(control_space)
        self.single_observation_space = sensing.observation_space
        self.single_action_space = self.joint_actions.space if self.joint_actions else gym.spaces.Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.final_observations = sensing.observe
        all_rows = np.ones(self.num_envs, bool)
        all_rows.flags.writeable = False
        self._info_masks = {f"_{key}": all_rows for key in sensing.get_infos()}

    def _reset_rows(self, rows: np.ndarray) -> None:
        """Start the next episode of some rows."""
        raise NotImplementedError

    def _get_done_flags(self) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have terminated, and which are truncated."""
        raise NotImplementedError

    def plan(self, controls: Any) -> None:
        """Predict the coming step under some controls, without taking it."""
        self.sensing.plan(controls)

    def _apply_controls(self, controls: Any) -> None:
        self.plan(controls)

    def believed_observations(self) -> Any:
        return self.sensing.world.get_controller_inputs()

    def _get_infos(self) -> dict[str, Any]:
        return self.sensing.get_infos() | self._info_masks

    def _after_reset(self, mask: np.ndarray) -> tuple[Observation, dict[str, Any]]:
        self._started = True
        infos = self.sensing.get_infos()
        infos = {key: np.where(mask, values, values.dtype.type(0)) for key, values in infos.items()}
        return self.sensing.observe(), infos | dict.fromkeys(self._info_masks, mask.astype(bool))

    def step(self, actions: Any) -> tuple[Observation, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        sensing = self.sensing
        if self._mode is not AutoresetMode.NEXT_STEP or not self._started:
            require_running(sensing)
        if self.joint_actions:
            controls, choices = self.joint_actions.split_batch(actions, self.num_envs)
            self._apply_controls(controls)
        else:
            choices = sensing_choices(actions, self.num_envs)
        waiting = np.flatnonzero(sensing.status["done"]) if sensing.ended_count else None
        sensing.step(choices)
        if waiting is not None:
            self._reset_rows(waiting)
        rewards, (terminated, truncated) = sensing.status["reward"].copy(), self._get_done_flags()
        restarts = sensing.ended_count and self._mode is AutoresetMode.SAME_STEP
        finals = self._restart(terminated | truncated) if restarts else {}
        return sensing.observe(), rewards, terminated, truncated, self._get_infos() | finals

    def _restart(self, ended: np.ndarray) -> dict[str, Any]:
        """Reset the ended rows at once, and return their last step as `final_obs` and `final_info`."""
        rows, final_obs = np.flatnonzero(ended), np.full(self.num_envs, None, object)
        last = self.final_observations()
        for row in rows:
            final_obs[row] = (
                {key: array[row] for key, array in last.items()} if isinstance(last, dict) else last[row]
            )
        final_info = self._get_infos() | dict.fromkeys(self._info_masks, ended)
        self._reset_rows(rows)
        return {"final_obs": final_obs, "_final_obs": ended, "final_info": final_info, "_final_info": ended}


class SensingVectorEnv(SensingBatch):
    """What `gym.make_vec` builds for every task. Row i runs as a single env would, seeded `seed + i`."""

    metadata = METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int,
        task: str,
        cost: float,
        reveal: bool = False,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        **settings: Any,
    ) -> None:
        self.num_envs = num_envs
        self.render_mode = check_render_mode(render_mode)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = METADATA | {"autoreset_mode": self.autoreset_mode}
        self._init_sensing(Sensing(make_world(task, num_envs, **settings), cost, reveal), self.autoreset_mode)
        limit = None if max_episode_steps == -1 else max_episode_steps  # As in `gym.make`.
        self._step_limit = limit and check_count("max_episode_steps", limit)
        self._seeds = EpisodeSeeds(num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if options or mask.shape != (self.num_envs,):
            raise SenseGymError(f"the one option of reset is reset_mask, of shape ({self.num_envs},)")
        rows = np.flatnonzero(mask)
        given: list[int | None] | None = None
        if isinstance(seed, int | np.integer):
            given = [int(seed) + row for row in rows.tolist()]
            super().reset(seed=int(seed))
        elif seed is not None:
            if len(seed) != self.num_envs:
                raise SenseGymError(f"reset needs one seed or {self.num_envs}, got {len(seed)}")
            given = [seed[row] for row in rows.tolist()]
        self.sensing.reset(rows, self._seeds.advance(rows, given))
        return self._after_reset(mask)

    def _reset_rows(self, rows: np.ndarray) -> None:
        self.sensing.reset(rows, self._seeds.advance(rows))

    def _get_done_flags(self) -> tuple[np.ndarray, np.ndarray]:
        sensing = self.sensing
        terminated, truncated = sensing.get_endings()
        if self._step_limit:
            truncated |= sensing.ledger["played_steps"] > self._step_limit
            sensing.status["done"] |= truncated
            sensing.ended_count = int(np.count_nonzero(sensing.status["done"]))
        return terminated, truncated

    def render(self) -> Any:
        from sensegym.core.drawing import frame

        return tuple(frame(self.sensing, row) for row in range(self.num_envs)) if self.render_mode else None

    def close_extras(self, **kwargs: Any) -> None:
        self.sensing.world.close()
