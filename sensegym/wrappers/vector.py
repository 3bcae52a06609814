"""Paid sensing for any Gymnasium vector env. Each wrapper is the batched form of its namesake."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from sensegym.core.actions import sensing_choices
from sensegym.core.sensing import Sensing
from sensegym.core.vector import SensingBatch
from sensegym.core.world import Observation
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.controller import Controller
from sensegym.models.model import Distance
from sensegym.models.nested import copy_leaves, map_leaves, replace_rows, take_rows, to_array
from sensegym.scheduling.policy import Policy
from sensegym.wrappers.budget import Bucket
from sensegym.wrappers.env_worlds import VectorEnvWorld
from sensegym.wrappers.partial_action import find_acting_layer, fork_policy
from sensegym.wrappers.stack import find_sensing_layer

__all__ = ["Coast", "SensingBudget", "WithController", "WithScheduler"]

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class Coast(SensingBatch, VectorWrapper):
    """`sensegym.wrappers.Coast` for a vector env. A `batched` model is called once a step.

    Args:
        env: A Gymnasium vector env, in any autoreset mode.
        model: Any model. By default the last observation is held.
        cost: The price of a sense.
        tolerance: The distance above which a step is a violation. Without it there is no ICV.
        distance: `(belief, truth) -> float`. By default it is the model's own, or else Euclidean.
        cue: `(observation) -> float`, what a sense tells of the risk ahead.
        reset_fraction: The share of the error that a sense leaves in the belief.
        reveal: Put the true `error` in `infos`.
        ground_truth: As for the single `Coast`. A function gets one env's observation and info.
        delay: As for the single `Coast`.
        free_keys: As for the single `Coast`.
        termination: As for the single `Coast`.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import vector
        >>> envs = vector.Coast(gym.make_vec("Pendulum-v1", 4, "sync"), "velocity", tolerance=0.5)
        >>> obs, infos = envs.reset(seed=0)
        >>> obs["belief"].shape
        (4, 3)
    """

    def __init__(
        self,
        env: VectorEnv,
        model: Any = None,
        cost: float = 0.1,
        tolerance: float | None = None,
        distance: Distance | None = None,
        cue: Callable[[Any], Any] | None = None,
        reset_fraction: float = 0.0,
        reveal: bool = False,
        *,
        ground_truth: str | Callable[[Any, dict[str, Any]], Any] | None = None,
        delay: int = 0,
        free_keys: Sequence[str] = (),
        termination: str | None = None,
    ) -> None:
        config = TrackingConfig(
            model,
            tolerance,
            distance,
            cue,
            reset_fraction,
            reveal,
            ground_truth,
            delay,
            free_keys,
            termination,
        )
        self.world = VectorEnvWorld(env, config)
        VectorWrapper.__init__(self, env)
        self._init_sensing(Sensing(self.world, cost, reveal), self.world.autoreset_mode)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start new episodes with a sense: in all rows, or in those of `options["reset_mask"]`."""
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        self.world.reset_envs(seed, options and dict(options))
        self._reset_rows(np.flatnonzero(mask))
        return self._after_reset(mask)

    def _reset_rows(self, rows: np.ndarray) -> None:
        self.sensing.reset(rows, rows)

    def _apply_controls(self, controls: Any) -> None:
        self.world.predict(self.world.convert_control(controls))
        self.world.step_envs()

    def plan(self, controls: Any) -> None:
        """Predict the coming step under the controls, without taking it."""
        self.sensing.plan(self.world.convert_control(controls))

    def believed_observations(self) -> Any:
        """The beliefs in the form of the env's own observations."""
        world, rows = self.world, self.sensing.status["sensed"].nonzero()[0]
        if not world.sense_returns_observation:
            return world.decode_beliefs()
        paid = copy_leaves(take_rows(world.model.get_newest(world.observation), rows))
        return replace_rows(world.decode_beliefs(), rows, paid)

    def _get_done_flags(self) -> tuple[np.ndarray, np.ndarray]:
        return self.world.terminated.copy(), self.world.truncated.copy()

    def _get_infos(self) -> dict[str, Any]:
        """With the env's own, for the rows that end. Any earlier, they would leak the true state."""
        own: dict[str, Any] = {}
        for row, info in self.world.last_infos.items():
            if info and self.sensing.status["done"][row]:
                own = self._add_info(own, info, row)
        return own | super()._get_infos()


def _list_final_rows(infos: dict[str, Any]) -> list[int]:
    """The rows that were reset within the step, and so have a `final_obs`."""
    return np.flatnonzero(infos.get("_final_obs", ())).tolist()


class _PartialAction(VectorWrapper):
    def __init__(self, env: VectorEnv) -> None:
        self._layer = find_acting_layer(env, type(self).__name__, batched=True)
        super().__init__(env)
        self._sensing, self._joint_actions = self._layer.sensing, self._layer.joint_actions

    def _set_spaces(self, observations: spaces.Space, actions: spaces.Space) -> None:
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, self.num_envs)
        self.action_space = batch_space(actions, self.num_envs)

    def _plan(self, obs: Observation, controls: Any) -> Observation:
        """The observations with the keys that follow from the controls."""
        self._layer.plan(controls)
        return obs | self._sensing.observe_planned()


class WithController(_PartialAction):
    """`sensegym.wrappers.WithController` for a vector env. It leaves only the sensing choices.

    Args:
        env: A vector env under `vector.Coast`, or `gym.make_vec` of a task whose agent acts.
        controller: Maps a batch of beliefs to a batch of actions. If it keeps a memory, give it
            `reset(mask)`, which is told the rows that start an episode.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import vector
        >>> envs = vector.Coast(gym.make_vec("Pendulum-v1", 4, "sync"), "velocity", tolerance=0.5)
        >>> vector.WithController(envs, lambda beliefs: -beliefs[:, 2:]).single_action_space
        Discrete(2)
    """

    def __init__(self, env: VectorEnv, controller: Callable[[Any], Any]) -> None:
        super().__init__(env)
        native_state = isinstance(self._layer, Coast) and self._layer.world.model.defines_state
        self.controller = Controller(
            controller, self._joint_actions.control_space, self.num_envs, native_state
        )
        planned = {key: self._sensing.spaces[key] for key in self._sensing.planned_keys}
        self._set_spaces(spaces.Dict(dict(env.single_observation_space, **planned)), spaces.Discrete(2))  # type: ignore[call-overload]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start episodes, and let the controller choose their first actions."""
        obs, infos = self.env.reset(seed=seed, options=options)
        self._controls = self.controller.start(self._sensing.world.get_controller_inputs(), infos["_sensed"])
        return self._plan(obs, self._controls), infos

    def step(self, actions: Any) -> Step:
        """Take the controller's actions, and sense in the rows where `actions` is 1."""
        joint = self._joint_actions.join_batch(self._controls, sensing_choices(actions, self.num_envs))
        obs, rewards, terminated, truncated, infos = self.env.step(joint)
        for row in _list_final_rows(infos):  # No step follows, so nothing is planned.
            infos["final_obs"][row] |= {
                key: 0 * self._sensing.arrays[key][row] for key in self._sensing.planned_keys
            }
        beliefs, starting = self._sensing.world.get_controller_inputs(), obs["step"][:, 0] == 1
        self._controls = self.controller.step(beliefs, starting, may_restart=bool(self._sensing.ended_count))
        return self._plan(obs, self._controls), rewards, terminated, truncated, infos


class WithScheduler(_PartialAction):
    """`sensegym.wrappers.WithScheduler` for a vector env. It leaves only the env's own spaces.

    Args:
        env: A vector env under `vector.Coast`, or `gym.make_vec` of a task whose agent acts.
        policy: What `sensegym.calibrate` or `sensegym.load_policy` returns, or any function from a batch of
            scheduler observations to a yes or no for each row.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import vector
        >>> envs = vector.Coast(gym.make_vec("Pendulum-v1", 4, "sync"), "velocity", tolerance=0.5)
        >>> states, infos = vector.WithScheduler(envs, lambda obs: obs["age"][:, 0] >= 3).reset(seed=0)
        >>> states.shape
        (4, 3)
    """

    def __init__(self, env: VectorEnv, policy: Policy | Callable[[Observation], Any]) -> None:
        super().__init__(env)
        self.policy = fork_policy(policy)
        wrapped = isinstance(self._layer, Coast)
        own = self._layer.env.single_observation_space if wrapped else self._sensing.spaces["belief"]
        self._set_spaces(own, self._joint_actions.control_space)
        self._layer.final_observations = self._layer.believed_observations
        self._obs: Observation = {}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start episodes with a sense."""
        self._obs, infos = self.env.reset(seed=seed, options=options)
        if isinstance(seed, int) and isinstance(self.policy, Policy) and infos["_sensed"].all():
            self.policy.seed(seed)
        return self._layer.believed_observations(), infos

    def step(self, actions: Any) -> Step:
        """Take the env's own actions, and sense in the rows that the policy chooses."""
        controls = map_leaves(to_array, actions)
        choices = sensing_choices(self.policy(self._plan(self._obs, controls)), self.num_envs)
        self._obs, *rest = self.env.step(self._joint_actions.join_batch(controls, choices))
        return self._layer.believed_observations(), *rest  # type: ignore[return-value]


class SensingBudget(VectorWrapper):
    """`sensegym.wrappers.SensingBudget` for a vector env. Each row has a cap of its own.

    Args:
        env: A vector env under `vector.Coast`, or `gym.make_vec` of a task.
        max_senses: The senses that an episode starts with. The reset takes one of them.
        refill: Senses regained on each step, up to `max_senses`.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import vector
        >>> envs = vector.Coast(gym.make_vec("Pendulum-v1", 4, "sync"), "velocity", tolerance=0.5)
        >>> obs, infos = vector.SensingBudget(envs, max_senses=3).reset(seed=0)
        >>> obs["remaining"][:, 0].tolist()
        [2.0, 2.0, 2.0, 2.0]
    """

    def __init__(self, env: VectorEnv, max_senses: float, refill: float = 0.0) -> None:
        joint_actions = find_sensing_layer(env, batched=True).joint_actions
        super().__init__(env)
        self._bucket = Bucket(
            max_senses, refill, joint_actions, env.single_observation_space, env.single_action_space
        )
        self.single_observation_space = self._bucket.observation_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._remaining = np.zeros(self.num_envs)

    def _add_remaining(self, obs: Observation, starting: np.ndarray) -> Observation:
        self._remaining[starting] = self._bucket.after(self._bucket.max_senses, True)
        return obs | {"remaining": self._remaining[:, None].astype(np.float32)}

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start episodes with `max_senses`, and spend one of them."""
        obs, infos = self.env.reset(seed=seed, options=options)
        refusals = {"refused": np.zeros(self.num_envs, bool), "_refused": infos["_sensed"]}
        return self._add_remaining(obs, infos["_sensed"]), infos | refusals

    def step(self, actions: Any) -> Step:
        """Take a step. A row coasts if it has no sense left."""
        joint, rows = self._bucket.joint_actions, self.num_envs
        controls, requested = (
            joint.split_batch(actions, rows) if joint else (None, sensing_choices(actions, rows))
        )
        granted = requested & self._bucket.affords(self._remaining)
        obs, rewards, terminated, truncated, infos = self.env.step(
            joint.join_batch(controls, granted) if joint else granted
        )
        self._remaining = self._bucket.after(self._remaining, granted)
        for row in _list_final_rows(infos):
            if "senses" in infos["final_obs"][row]:
                infos["final_obs"][row]["remaining"] = self._remaining[[row]].astype(np.float32)
        starting, refused = obs["step"][:, 0] == 1, requested & ~granted | infos.get("refused", False)
        if last := infos.get("final_info"):
            last |= {"refused": refused | last.get("refused", False), "_refused": infos["_final_info"]}
        refusals = {"refused": refused & ~starting, "_refused": infos["_sensed"]}
        return self._add_remaining(obs, starting), rewards, terminated, truncated, infos | refusals
