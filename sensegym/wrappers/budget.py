"""A hard cap on senses."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from sensegym.core.actions import JointActions, sensing_choice
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_range
from sensegym.wrappers.stack import find_sensing_layer

ROUNDING = 1e-9  # Ten refills of 0.1 must buy a sense.


class Bucket:
    """The rules of a cap, for one row's count of remaining senses or for an array of them."""

    def __init__(
        self,
        max_senses: float,
        refill: float,
        joint: JointActions | None,
        observations: Any,
        actions: gym.Space,
    ) -> None:
        self.max_senses = check_range("max_senses", max_senses, low=1)
        self.refill = check_range("refill", refill, 0, 1)
        self.joint_actions = joint = None if actions == gym.spaces.Discrete(2) else joint
        if (joint and actions != joint.space) or "senses" not in getattr(observations, "spaces", ()):
            raise SenseGymError(
                "SensingBudget goes inside any wrapper that hides the sensing choice or the keys"
            )
        remaining = gym.spaces.Box(0, self.max_senses, (1,), np.float32)
        self.observation_space = gym.spaces.Dict(dict(observations, remaining=remaining))

    def affords(self, remaining: Any) -> Any:
        return remaining >= 1 - ROUNDING

    def after(self, remaining: Any, sensed: Any) -> Any:
        rest = remaining - sensed
        rest = np.where(rest < -ROUNDING, rest, np.maximum(rest, 0))  # Only a forced sense leaves a debt.
        return np.minimum(rest + self.refill, self.max_senses)


class SensingBudget(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Puts a hard cap on the senses of an episode.

    The observation gains `remaining`, and a sense on the coming step is granted if that is at least 1. A
    refused sense coasts, costs nothing, and sets `info["refused"]`. A sense that `Chunked` forces cannot be
    refused, so it is borrowed from later refills.

    Args:
        env: A SenseGym task, or an env under `Coast` or `Chunked`.
        max_senses: The senses that an episode starts with. The reset takes one of them.
        refill: Senses regained on each step, up to `max_senses`.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import SensingBudget
        >>> env = SensingBudget(gym.make("SenseGym/Linear-Coast-v0"), max_senses=2)
        >>> obs, info = env.reset(seed=0)
        >>> [env.step(1)[-1]["refused"] for _ in range(2)]
        [False, True]
    """

    def __init__(self, env: gym.Env, max_senses: float, refill: float = 0.0) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, max_senses=max_senses, refill=refill)
        joint_actions = find_sensing_layer(env).joint_actions
        gym.Wrapper.__init__(self, env)
        self._bucket = Bucket(max_senses, refill, joint_actions, env.observation_space, env.action_space)
        self.observation_space = self._bucket.observation_space
        self._remaining = 0.0

    def _settle(self, obs: Observation, sensed: bool) -> Observation:
        self._remaining = self._bucket.after(self._remaining, sensed)
        return obs | {"remaining": np.array([max(self._remaining, 0)], np.float32)}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode with `max_senses`, and spend one of them."""
        obs, info = self.env.reset(seed=seed, options=options)
        self._remaining = self._bucket.max_senses
        return self._settle(obs, True), info | {"refused": False}

    def step(self, action: Any) -> tuple[Observation, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step, which coasts if no sense remains."""
        joint = self._bucket.joint_actions
        control, requested = joint.split(action) if joint else (None, sensing_choice(action))
        refused = requested and not self._bucket.affords(self._remaining)
        if refused:
            action = joint.join(control, False) if joint else 0
        obs, reward, terminated, truncated, info = self.env.step(action)
        info = info | {"refused": (refused and not info["sensed"]) or info.get("refused", False)}
        return self._settle(obs, info["sensed"]), reward, terminated, truncated, info
