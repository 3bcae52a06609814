"""Give one part of a joint action to a fixed controller or sensing policy, and leave the other."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from sensegym.core.actions import sensing_choice
from sensegym.core.env import require_running
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.models.nested import is_tensor, map_leaves, to_array
from sensegym.models.user_function import ModuleCaller, get_owner, is_torch_module
from sensegym.scheduling.policy import Policy
from sensegym.wrappers.coast import Coast
from sensegym.wrappers.stack import check_agent_unshared, find_sensing_layer, reset_agent


def find_acting_layer(env: Any, wrapper_name: str, batched: bool) -> Any:
    """The layer that does the sensing, if the env's actions are still its joint ones."""
    layer = find_sensing_layer(env, batched)
    if layer.joint_actions is None:
        raise SenseGymError(f"{wrapper_name} needs an env whose agent acts; this one controls itself")
    observations = env.single_observation_space if batched else env.observation_space
    actions = env.single_action_space if batched else env.action_space
    if actions != layer.joint_actions.space or not isinstance(observations, gym.spaces.Dict):
        raise SenseGymError(f"{wrapper_name} goes inside any wrapper that changes the env's spaces")
    return layer


def fork_policy(policy: Policy | Callable[[Observation], Any]) -> Any:
    if isinstance(policy, type) or not callable(policy):
        raise SenseGymError(f"policy must come from sensegym.calibrate, or be a function; got {policy!r}")
    return policy.fork() if isinstance(policy, Policy) else policy


class _PartialAction(gym.Wrapper):
    def __init__(self, env: gym.Env) -> None:
        self._layer = find_acting_layer(env, type(self).__name__, batched=False)
        super().__init__(env)
        self._joint_actions = self._layer.joint_actions

    def _plan(self, obs: Observation, control: Any) -> Observation:
        """Return the observation with the keys that follow from a control, which `_play` will then take."""
        self._control = self._joint_actions.checked(control)
        self._layer.plan(self._control)
        return obs | self._layer.sensing.observe_first_planned()

    def _play(self, sense: bool) -> tuple[Observation, SupportsFloat, bool, bool, dict[str, Any]]:
        if type(self.env) is Coast:  # Nothing lies between, so the parts need not be joined and split again.
            return self.env.play(sense)
        return self.env.step(self._joint_actions.join(self._control, sense))


class WithController(_PartialAction, gym.utils.RecordConstructorArgs):
    """Lets a controller act, so that only the sensing choice is left: 0 coasts and 1 senses.

    Args:
        env: An env under `Coast`, or a task whose agent acts.
        controller: `(belief) -> action`, or a torch module. It gets the belief in the env's own form, or else
            the model's latent or state. If it keeps a memory, give it `reset()`, which is called as each
            episode starts, and build one for each env.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import Coast, WithController
        >>> env = WithController(Coast(gym.make("Pendulum-v1")), lambda belief: -belief[2:])
        >>> env.action_space
        Discrete(2)
    """

    def __init__(self, env: gym.Env, controller: Callable[[Any], Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, controller=controller)
        _PartialAction.__init__(self, env)
        if not callable(controller):
            raise SenseGymError(f"controller must be a function (belief) -> action, got {controller!r}")
        self.controller = self.call_controller = controller
        sensing = self._layer.sensing
        if is_torch_module(get_owner(controller)):
            defines_state = isinstance(self._layer, Coast) and self._layer.world.model.defines_state
            self.call_controller = ModuleCaller(controller, keeps_tensors=defines_state)
        planned = {key: sensing.spaces[key] for key in sensing.planned_keys}
        self.observation_space = gym.spaces.Dict(dict(env.observation_space, **planned))  # type: ignore[call-overload]
        self.action_space = gym.spaces.Discrete(2)

    def _run_controller(self, obs: Observation) -> Observation:
        check_agent_unshared(self.controller, self, "controller")
        belief = self._layer.sensing.world.get_first_controller_input()
        try:
            control = self.call_controller(belief)
        except Exception as error:
            error.add_note("SenseGym called the controller with the belief of one env.")
            raise
        if type(control) is not np.ndarray:
            control = map_leaves(lambda leaf: to_array(leaf) if is_tensor(leaf) else leaf, control)
        return self._plan(obs, control)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode, and let the controller choose its first action."""
        obs, info = self.env.reset(seed=seed, options=options)
        reset_agent(self.controller, self)
        return self._run_controller(obs), info

    def step(self, action: Any) -> tuple[Observation, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take the controller's action, and sense if `action` is 1."""
        require_running(self._layer.sensing)
        obs, reward, terminated, truncated, info = self._play(sensing_choice(action))
        return self._run_controller(obs), reward, terminated, truncated, info


class WithScheduler(_PartialAction, gym.utils.RecordConstructorArgs):
    """Lets a policy choose when to sense, so that the env has its own spaces again.

    A controller then runs unchanged. After a sense it gets the observation as it came. Otherwise it gets the
    prediction, clipped to the observation space.

    Args:
        env: An env under `Coast`, or a task whose agent acts.
        policy: What `sensegym.calibrate` or `sensegym.load_policy` returns, or any function from one
            scheduler observation to yes or no.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import Coast, WithScheduler
        >>> env = WithScheduler(Coast(gym.make("CartPole-v1")), lambda obs: obs["age"][0] >= 3)
        >>> state, info = env.reset(seed=0)
        >>> [env.step(1)[-1]["sensed"] for _ in range(3)]
        [False, False, True]
    """

    def __init__(self, env: gym.Env, policy: Policy | Callable[[Observation], Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, policy=policy)
        _PartialAction.__init__(self, env)
        self.policy = fork_policy(policy)
        world = self._layer.sensing.world
        if isinstance(self._layer, Coast):
            self.observation_space = self._layer.env.observation_space
        else:
            self.observation_space = world.spaces["belief"]
        self.action_space = world.control_space
        self._obs: Observation = {}

    def _get_belief(self) -> Any:
        if isinstance(self._layer, Coast):
            return self._layer.believed_observation()
        return self._obs["belief"].copy()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode with a sense."""
        self._obs, info = self.env.reset(seed=seed, options=options)
        if seed is not None and isinstance(self.policy, Policy):
            self.policy.seed(seed)
        return self._get_belief(), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take the env's own action, and sense if the policy says so."""
        require_running(self._layer.sensing)
        sense = sensing_choice(self.policy(self._plan(self._obs, action)))
        self._obs, reward, terminated, truncated, info = self._play(sense)
        return self._get_belief(), reward, terminated, truncated, info
