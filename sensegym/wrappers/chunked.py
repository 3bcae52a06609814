"""Charge a chunking policy for each call, and let a scheduler choose how much of each chunk to play."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from sensegym.core.actions import sensing_choice
from sensegym.core.env import SensingEnv, require_running
from sensegym.core.global_generators import seed_global_generators
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.model import Distance
from sensegym.wrappers.chunk_player import ChunkPlayer, make_noise_generator
from sensegym.wrappers.chunk_policy import ChunkPolicy
from sensegym.wrappers.coast import Coast
from sensegym.wrappers.env_worlds import SingleEnvWorld
from sensegym.wrappers.partial_action import WithScheduler
from sensegym.wrappers.stack import EnvBatch, check_agent_unshared, list_layers, reset_agent


def _sense_always(obs: Observation) -> bool:
    return True


class _FreeSensingWrapper(WithScheduler):
    """A task whose agent acts, as a plain env: every step is read, for nothing."""

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, float(reward) + info["cost"], terminated, truncated, info


def _make_plain_env(env: gym.Env) -> gym.Env:
    for layer in list_layers(env):
        if isinstance(layer, WithScheduler):
            break
        if isinstance(layer, Coast):
            raise SenseGymError("Chunked takes the place of Coast: give it the plain env, and any model")
        if isinstance(layer, SensingEnv):
            if layer.joint_actions is None:
                raise SenseGymError("Chunked needs an env whose agent acts; this one controls itself")
            return _FreeSensingWrapper(env, _sense_always)
    return env


class _ChunkWorld(SingleEnvWorld):
    def __init__(self, wrapper: Chunked, config: TrackingConfig) -> None:
        super().__init__(wrapper.env, config)
        policy = ChunkPolicy(wrapper.policy, self.env.action_space, wrapper.history, batched=False)
        self.wrapper, self.player = wrapper, ChunkPlayer(self, policy, wrapper.actions, wrapper.lookahead)
        self._noise_generator = np.random.default_rng()

    def reset_env(self, seed: int | None, options: dict[str, Any] | None) -> None:
        super().reset_env(seed, options)
        if seed is not None:
            self._noise_generator = make_noise_generator(seed)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        super().reset(rows, seeds)
        noise_seed = int(self._noise_generator.integers(2**31))
        with seed_global_generators(noise_seed):
            reset_agent(self.player.policy.owner, self.wrapper)
        self.player.reset(rows, noise_seed)

    def step(self, sense: np.ndarray) -> None:
        check_agent_unshared(self.player.policy.owner, self.wrapper, "policy")
        sense = self.player.force_senses(sense)
        super().step(sense)
        self.player.advance(sense)

    def find_max_period(self, min_period: float) -> float:
        return self.player.find_max_period(EnvBatch([self.wrapper]), min_period)


class Chunked(Coast):
    """Plays the actions of a chunking policy, and bills each call of it as a sense.

    The action is 0 (coast) or 1 (sense). Each step plays the chunk's next action. If it senses, it then
    observes and calls the chunking policy once, as the reset does. The step that plays a chunk's last action
    senses unasked, unless the episode ends. That sense is billed too, and sets `info["forced"]`.

    With `delay=d`, the old chunk plays on for d steps after a call, and the new one then starts at its index
    d. A sense is forced d steps earlier. Several calls may be in flight, and the reset's chunk arrives at
    once. A policy that sets `uses_previous_chunk = True` is called as `policy(observation, previous_actions,
    delay)`, as real-time chunking needs. `previous_actions` are those that would be played from this step on
    without the call. At a reset there are none, and `delay` is 0.

    `belief` is the last observation, or the model's prediction if there is a model. The keys below describe
    the last chunk that has arrived, but `actions_left` counts one in flight too. A model's keys of the same
    names become `model_motion`, `model_residual` and `model_uncertainty`. Distances are Euclidean, in the
    actions' own units, and a discrete action counts as its one-hot vector.

    | Key | Meaning |
    |---|---|
    | `motion` | The planned travel since the last sense, through the coming action. |
    | `residual` | The newest chunk's mean distance from the unplayed rest of the one before, or else 0. |
    | `uncertainty` | The spread of the coming action over the samples. It is 0 with one sample. |
    | `actions_left` | The actions up to a forced sense, with the coming one. At 1, the step will sense. |
    | `plan` | The next `lookahead` actions. Past the chunk's end, its last action is repeated. |

    For each call, the global generators of Python, numpy and torch are seeded from the episode's seed and the
    step, and then put back. Seed a generator of your own in `reset()`, from `np.random.randint(2**31)`.

    Args:
        env: A plain Gymnasium env, or a task whose agent acts.
        policy: The chunking policy: a function, a torch module or a LeRobot policy. It maps an observation
            to an array or tensor of shape (H, *action shape), where H may vary. It may return
            (samples, H, ...), and the first sample is then played. A torch module gets tensors, and runs in
            evaluation mode. Its `reset()`, if it has one, is called as each episode starts. If it sets
            `batched = True`, it gets a batch of one row.
        model: Any model. By default the last observation is held.
        tolerance: As for `Coast`. With it there is an ICV.
        delay: The steps from a call to the arrival of its chunk.
        actions: "absolute" if they are targets, so that `motion` is the length of the path through them.
            "increments" if they are moves, speeds or forces, so that it is the sum of their sizes.
        history: The consecutive observations that a sense reads. Above 1, the chunking policy gets them
            stacked, oldest first. By default it is 1, or a LeRobot policy's `n_obs_steps`.
        lookahead: The number of actions in the key `plan`. At 0 there is no such key.
        cost: The price of a sense.
        distance: As for `Coast`.
        cue: As for `Coast`.
        reveal: As for `Coast`.
        termination: As for `Coast`.

    Examples:
        >>> import gymnasium as gym, numpy as np
        >>> from sensegym.wrappers import Chunked
        >>> env = Chunked(gym.make("Pendulum-v1"), lambda observation: np.zeros((3, 1)))
        >>> obs, info = env.reset(seed=0)
        >>> [env.step(0)[-1]["forced"] for _ in range(3)]
        [False, False, True]
    """

    def __init__(
        self,
        env: gym.Env,
        policy: Any,
        model: Any = None,
        tolerance: float | None = None,
        *,
        delay: int = 0,
        actions: str = "absolute",
        history: int | None = None,
        lookahead: int = 0,
        cost: float = 0.1,
        distance: Distance | None = None,
        cue: Callable[[Any], float] | None = None,
        reveal: bool = False,
        termination: str | None = None,
    ) -> None:
        coast_kwargs: dict[str, Any] = {"model": model, "tolerance": tolerance, "cost": cost, "delay": delay}
        coast_kwargs |= {"distance": distance, "cue": cue, "reveal": reveal, "termination": termination}
        chunk_kwargs = {"policy": policy, "actions": actions, "history": history, "lookahead": lookahead}
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **chunk_kwargs, **coast_kwargs)
        self.policy, self.actions, self.history, self.lookahead = policy, actions, history, lookahead
        super().__init__(_make_plain_env(env), **coast_kwargs)
        self.observation_space = gym.spaces.Dict({**self.sensing.spaces})
        self.action_space, self.joint_actions = gym.spaces.Discrete(2), None

    def _make_world(self, config: TrackingConfig) -> SingleEnvWorld:
        return _ChunkWorld(self, config)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start an episode, and call the chunking policy."""
        obs, info = super().reset(seed=seed, options=options)
        return obs | self.sensing.observe_first_planned(), info

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Play the next action. Then sense, if `action` is 1 or the chunk would run out."""
        require_running(self.sensing)
        obs, reward, terminated, truncated, info = self.play(sensing_choice(action))
        return obs | self.sensing.observe_first_planned(), reward, terminated, truncated, info
