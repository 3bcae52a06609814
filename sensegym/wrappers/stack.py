"""Stacks of wrappers: what they hold, and a list of them as a batch for the rollout loop."""

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from sensegym.core.env import SensingLayer
from sensegym.core.lazy_observation import LazyObservation
from sensegym.core.rollout import Batch
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.models.measured_world import MeasuredWorld
from sensegym.models.user_function import get_owner, get_reset

PASSIVE_WRAPPERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
# By the id of a controller or chunking policy that has a `reset`: the env that called it last.
_LAST_RESET_BY: WeakValueDictionary[int, gym.Env] = WeakValueDictionary()


def list_layers(env: Any, batched: bool = False) -> list[Any]:
    """The wrappers, outermost first, and then the env itself."""
    if batched and not isinstance(env, VectorEnv):
        raise SenseGymError(f"expected a Gymnasium vector env, got {env!r}")
    if not batched and not isinstance(env, gym.Env):
        advice = "; sensegym.wrappers.vector has the wrappers for that" if isinstance(env, VectorEnv) else ""
        raise SenseGymError(f"expected a single Gymnasium env, got {env!r}{advice}")
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return [env, *list_layers(env.env, batched)]
    return [env]


def find_sensing_layer(env: Any, batched: bool = False) -> Any:
    """The `Coast` or the task in a stack."""
    for layer in list_layers(env, batched):
        if isinstance(layer, SensingLayer):
            return layer
    raise SenseGymError(f"{env} does not charge for observations: wrap it in Coast first")


def get_time_limit(env: gym.Env | VectorEnv) -> int | None:
    """The steps after which an episode is truncated, if the stack says so."""
    if isinstance(env, gym.Env):
        limits = [layer for layer in list_layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
        return min((limit._max_episode_steps for limit in limits), default=None)
    base = env.unwrapped
    if not isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        return getattr(base, "max_episode_steps", None)
    if not base.call("has_wrapper_attr", "_max_episode_steps")[0]:
        return None
    return base.get_attr("_max_episode_steps")[0]


def reset_agent(agent: Any, env: gym.Env) -> None:
    """Call the `reset` of a controller or a chunking policy, if it has one, for an episode of `env`."""
    if reset := get_reset(agent):
        _LAST_RESET_BY[id(get_owner(agent))] = env
        reset()


def check_agent_unshared(agent: Any, env: gym.Env, name: str) -> None:
    if _LAST_RESET_BY.get(id(get_owner(agent)), env) is not env:
        raise SenseGymError(
            f"the {name} has a reset(), and another env reset it during this episode: build one for each "
            "env, inside the function that makes the env"
        )


def _stack_key(observations: list[Observation], key: str) -> np.ndarray:
    return np.array([obs[key] for obs in observations])


class EnvBatch(Batch):
    """One env for each row. Each has a `Discrete(2)` action and a scheduler's observation."""

    def __init__(self, envs: list[gym.Env]) -> None:
        self.envs = envs
        self._layers = [find_sensing_layer(env) for env in envs]
        self.sensings = [layer.sensing for layer in self._layers]
        for sensing in self.sensings:
            sensing.is_lazy = True
        self._running = np.ones(len(envs), bool)
        self._observations: list[Observation] = []

    def reset(self, seeds: np.ndarray) -> Observation:
        self._observations = [
            env.reset(seed=int(seed))[0] for env, seed in zip(self.envs, seeds, strict=True)
        ]
        self._running[:] = True
        return self._observe()

    def step(self, choices: np.ndarray) -> Observation:
        for row in np.flatnonzero(self._running):
            self._observations[row], _, terminated, truncated, _ = self.envs[row].step(int(choices[row]))
            self._running[row] = not (terminated or truncated)
            sensing = self.sensings[row]
            if terminated and not sensing.ended_count and isinstance(sensing.world, MeasuredWorld):
                raise SenseGymError(
                    "a wrapper outside Coast terminated an episode, which would hide a failure from the "
                    "score: put that wrapper inside Coast"
                )
        return self._observe()

    def _observe(self) -> Observation:
        self.finished = not self._running.any()
        rows = self._observations.copy()
        obs = LazyObservation((key, partial(_stack_key, rows, key)) for key in rows[0])
        return obs if self.sensings[0].world.readers else dict(obs)

    def get_running(self) -> np.ndarray:
        return self._running.copy()

    def foresee(self) -> np.ndarray:
        rows = zip(self._layers, self._running, strict=True)
        return np.array([layer.foresee()[0] if running else 0.0 for layer, running in rows])
