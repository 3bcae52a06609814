"""Charge for any env's observations."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from sensegym.core.actions import ONE_CHOICE, JointActions
from sensegym.core.env import FIRST_ROW, SensingLayer, require_running
from sensegym.core.sensing import Sensing
from sensegym.core.world import Observation
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.layout import read_batch
from sensegym.models.model import Distance
from sensegym.models.nested import take_rows
from sensegym.wrappers.env_worlds import SingleEnvWorld
from sensegym.wrappers.stack import find_sensing_layer, list_layers


class Coast(SensingLayer, gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Charges for an env's observations, and serves a model's predictions in between.

    The observation becomes a dict with the keys that all tasks share. `belief` is the env's observation
    flattened, or its image. Each image in a `Dict` observation gets its own key, such as `belief_pixels`.
    The reward is the env's own minus the cost. The env's own `info` is added only on an episode's last step,
    because it reveals the true state.

    The action gains a last entry, which senses when it is above 0. The env gets the rest in its own dtype.

    | The env's action space | Becomes |
    |---|---|
    | `Box` | A flat `Box` with one more entry, from -1 to 1 |
    | `Discrete(n)`, `MultiDiscrete` | `MultiDiscrete` with a last entry of 2 choices |
    | `MultiBinary(n)` | `MultiBinary(n + 1)` |
    | Any other | `Tuple(own, Discrete(2))` |

    Args:
        env: Any single Gymnasium env.
        model: `(belief, action) -> belief`, or any other model. By default the last observation is held.
        cost: The price of a sense.
        tolerance: The distance above which a step is a violation. Without it there is no ICV.
        distance: `(belief, truth) -> float`. Give one where angles wrap or units differ. By default it is
            the model's own, or else Euclidean. For images it is the root mean square on a 0 to 1 scale.
        cue: `(observation) -> float`, what a sense tells of the risk ahead. By default it is 0.
        reset_fraction: The share of the error that a sense leaves in the belief.
        reveal: Put the true `error` in `info`. Without a tolerance it is in the distance's own units.
        ground_truth: A key of the env's `info`, or a function `(observation, info)`. The error is measured
            against it, and nothing else sees it. By default the truth is the current observation.
        delay: The steps from a sense, which is billed at once, to its delivery. The reset has no delay.
        free_keys: Keys of a `Dict` observation that arrive on every step, unbilled and undelayed.
        termination: What it means when an episode terminates early without `is_success` or `success` in its
            `info`. With "failure", its last interval is stretched to the time limit, and counts as violated.
            With "success", the remaining steps are left out. By default it is a failure, but scoring asks if
            episodes end so even when every step is sensed. A truncation is never a failure.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import Coast
        >>> env = Coast(gym.make("CartPole-v1"), "velocity", tolerance=0.05)
        >>> obs, info = env.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = env.step([1, 0])  # Push right, and coast.
        >>> info["sensed"], obs["age"].item()
        (False, 2.0)
    """

    def __init__(
        self,
        env: gym.Env,
        model: Any = None,
        cost: float = 0.1,
        tolerance: float | None = None,
        distance: Distance | None = None,
        cue: Callable[[Any], float] | None = None,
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
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, cost=cost, **vars(config))
        list_layers(env)  # Names a vector env, for which Gymnasium has only an assertion.
        gym.Wrapper.__init__(self, env)
        self.world = self._make_world(config)
        self.sensing = Sensing(self.world, cost, reveal)
        self.joint_actions: Any = JointActions(env.action_space)
        self._control_space = env.action_space
        self.observation_space = self.sensing.observation_space
        self.action_space = self.joint_actions.space
        self._foreseen_flags: tuple[bool, bool] | None = None  # Of an env step that `foresee` has made.

    def _make_world(self, config: TrackingConfig) -> SingleEnvWorld:
        return SingleEnvWorld(self.env, config)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode with a sense."""
        self.world.reset_env(seed, options)
        self.sensing.reset(FIRST_ROW, FIRST_ROW)
        self._foreseen_flags = None
        obs, _, _, info = self.sensing.get_first_row()
        return obs, info

    def _to_batch(self, control: Any) -> Any:
        space = self._control_space
        if isinstance(space, gym.spaces.Box):
            return np.array(control, space.dtype)[np.newaxis]
        return read_batch(space, control, add_axis=True)

    def plan(self, control: Any) -> None:
        """Predict the coming step under a control, without taking it."""
        self.sensing.plan(self._to_batch(control))

    def foresee(self) -> np.ndarray:
        """Make the planned step ahead of the sensing choice, and return the error of coasting."""
        self._foreseen_flags = self.world.step_env()
        return self.world.foresee()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Take the env's action, and sense if the last entry asks for it."""
        require_running(self.sensing)
        control, sense = self.joint_actions.split(action)
        if self._foreseen_flags is None:
            self.world.predict(self._to_batch(control))
        return self.play(sense)

    def play(self, sense: bool) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Take the planned step."""
        terminated, truncated = self._foreseen_flags or self.world.step_env()
        self._foreseen_flags = None
        self.sensing.step(ONE_CHOICE[sense])
        obs, reward, done, info = self.sensing.get_first_row()
        if done:  # Any earlier, it would leak the true state.
            info = self.world.env_info | info
        return obs, reward, terminated, truncated, info

    def believed_observation(self) -> Any:
        """The belief in the form of the env's own observations."""
        if self.world.sense_returns_observation and self.sensing.status["sensed"][0]:
            return self.world.env_observation
        return take_rows(self.world.decode_beliefs(), 0)


class RecordTotals(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Puts an episode's totals in the `info` of its last step, when an outer wrapper ends it.

    An env cannot know that a wrapper around it, such as the `TimeLimit` of `gym.make(id,
    max_episode_steps=n)`, is ending its episode. So its violation totals stay at -1. Put this wrapper outside
    that one.

    Args:
        env: A SenseGym task, or an env under `Coast` or `Chunked`, inside any wrappers.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import RecordTotals
        >>> env = RecordTotals(gym.make("SenseGym/Linear-Coast-v0", max_episode_steps=2))
        >>> obs, info = env.reset(seed=0)
        >>> [env.step(1)[-1]["intervals"] for _ in range(2)]
        [0, 3]
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        self._layer = find_sensing_layer(env)
        gym.Wrapper.__init__(self, env)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Take a step, and add the totals if it ends the episode."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            env_info = self._layer.world.env_info if isinstance(self._layer, Coast) else {}
            info = env_info | info | self._layer.sensing.get_first_totals()
        return obs, reward, terminated, truncated, info
