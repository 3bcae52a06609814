"""What a scheduler implements, and what it may learn from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.core.records import Episodes, Intervals, Recording
from sensegym.core.world import Knowledge, Observation
from sensegym.errors import SenseGymError


class Scheduler:
    """The base class of schedulers, which say how urgent a sense is.

    Define `urgency`, and SenseGym finds the threshold that spends the budget. Each pass over the episodes
    runs on a copy of the fitted scheduler, so keep nothing in globals or files.

    Attributes:
        threshold: Set it to make a fixed policy, which senses at this urgency whatever the budget.
        weight_files: Glob patterns, relative to the source file, of the files that an entry carries.
        pretrained: Whether it brings weights. By default, whether `weight_files` lists any but .py files.
        task_specific: Whether it has code that was written for one task. The leaderboard marks it.

    Examples:
        >>> import sensegym
        >>> class Wary(sensegym.Scheduler):
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0] * (1 + obs["cue"][:, 0])
        >>> sensegym.evaluate(Wary, "SenseGym/Switch-Coast-v0", budget=0.1, episodes=8).budget
        0.1
    """

    threshold: float | None = None
    weight_files: Sequence[str] = ()
    pretrained: bool | None = None
    task_specific: bool = False
    _draw: Callable[[], np.ndarray] | None = None

    def urgency(self, obs: Observation) -> np.ndarray:
        """Return one finite number per row of the observation, with shape (n,).

        It is called exactly once a step, and a row keeps its episode. Rows whose episode has ended are still
        passed, and their urgencies are ignored.
        """
        raise SenseGymError(f"{type(self).__name__} must define urgency(self, obs)")

    def reset(self, mask: np.ndarray) -> None:
        """Clear the memory of the rows that start an episode, which `mask` marks.

        A batch's first call has every row set, so `len(mask)` sizes your arrays.
        """

    def fit(self, budget: float | None, data: FittingData) -> None:
        """Learn from fitting episodes. `budget` is None when the scheduler will run at its own threshold."""

    def random(self) -> np.ndarray:
        """Draw one number from U[0, 1) per row, inside `urgency`.

        The draws are keyed by the step and by a one-way hash of the episode's seed. So they repeat from run
        to run, and tell nothing of the world's own draws.
        """
        if self._draw is None:
            raise SenseGymError("self.random() works only inside urgency(), while a policy is running")
        return self._draw()


class CertifiedClock(Scheduler):
    """A scheduler that brings its own level, and its own order of thresholds to certify.

    Given neither a budget nor `alpha`, it runs at the threshold that `certify` returns. One that does not
    come from `data.certified_level` is tested before it counts. At a budget, no scheduler is certified.

    Attributes:
        alpha: Its level.

    Examples:
        >>> import sensegym
        >>> class Deadline(sensegym.CertifiedClock):
        ...     alpha = 0.2
        ...
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        ...
        ...     def certify(self, data):
        ...         return data.certified_level(self, [2, 4, 8])
        >>> sensegym.calibrate(Deadline, "SenseGym/Switch-Coast-v0", episodes=32).certified
        True
    """

    alpha: float

    def certify(self, data: FittingData) -> float:
        """Return that threshold, from `data.certified_level`. `fit` has seen none of these episodes."""
        raise SenseGymError(f"{type(self).__name__} must define certify(self, data)")


class YesNo(Scheduler):
    """A function from a batch of observations to sensing choices, as a fixed policy."""

    threshold = 0.5

    def __init__(self, choose: Callable[[Observation], np.ndarray]) -> None:
        self.choose = choose

    def urgency(self, obs: Observation) -> np.ndarray:
        return self.choose(obs)


class FittingData(ABC):
    """The fitting episodes, which a scheduler's `fit` may play with their errors shown.

    SenseGym builds this and hands it to `fit`. No test uses these episodes, and each rollout takes new ones.

    Where a method takes a `policy`, give a `Policy`, a function from a batch of observations to choices, or
    a `Scheduler`. A scheduler is not fitted first; it gets a threshold that spends about the budget.

    Attributes:
        budget (float): The senses per step to fit for. Without a target it is 0.1.
        alpha (float | None): The level, if the cheapest certificate is sought. `budget` is then a guess, and
            `fit` may set it to a better one.
        episodes (int): The default size of a rollout.
        tuning_episodes (int): How many episodes `score` and `tune` play: at most 256, unless you raise it.
        episode_steps (int | None): An episode's length, or None where it varies.
        has_tolerance (bool): Without a tolerance, rollouts have no `error`.
        replays (bool): Whether the task replays recordings, so that the same ones come round again.
        task (str): The task's name.
        settings (dict | None): The settings that differ from the task's defaults, or None under wrappers.
        observation_space (Dict): The keys of an observation, and their shapes.
        knowledge (dict): What the task publishes, such as its exact model of the error.

    Examples:
        >>> import sensegym
        >>> class Curious(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         print(data.rollout(episodes=3).error.shape)
        ...
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> policy = sensegym.calibrate(Curious, "SenseGym/Switch-Coast-v0", 0.1, episodes=8)
        (..., 3)
    """

    budget: float
    alpha: float | None
    episodes: int
    tuning_episodes: int
    episode_steps: int | None
    has_tolerance: bool
    replays: bool
    task: str
    settings: dict[str, Any] | None
    observation_space: spaces.Space
    knowledge: Knowledge

    @abstractmethod
    def rollout(
        self,
        policy: Any = None,
        episodes: int | None = None,
        keys: Sequence[str] | None = None,
    ) -> Recording:
        """Record every step. By default it senses at random, at the budget. `keys` limits what is kept."""

    @abstractmethod
    def totals(self, policy: Any, episodes: int | None = None) -> Episodes:
        """Like `rollout`, keeping only per-episode totals."""

    @staticmethod
    def periodic(deadline: int) -> Callable[[Observation], np.ndarray]:
        """The policy that senses when `age` exceeds `deadline`."""
        return lambda obs: obs["age"][:, 0] > deadline

    @abstractmethod
    def windows(self, horizon: int | None = None) -> Intervals:
        """Intervals of `horizon` coasting steps, or up to an episode's end, that start on every step alike.

        By default the horizon doubles until half of the windows are violated, or they span whole episodes.
        """

    @abstractmethod
    def certified_level(self, clock: CertifiedClock, levels: Iterable[float]) -> float:
        """The last of the rising thresholds `levels` before one fails to be certified at `clock.alpha`.

        Each runs in closed loop, as it will be deployed. If none passes, the result is minus infinity: sense
        on every step.
        """

    @abstractmethod
    def score(self, policy: Any) -> float:
        """Its weighted ICV at about the budget, as it stands. Every call uses the same few fitting episodes.

        Without a tolerance, it is minus the success rate, or else minus the return.
        """

    @abstractmethod
    def shadow_price(self, scheduler: Scheduler) -> tuple[float, float]:
        """About the threshold that spends the budget, and the violated steps that a sense saves there."""

    @abstractmethod
    def tune(self, scheduler: Scheduler, **choices: Sequence[Any]) -> None:
        """Set the named attributes of a scheduler to their best-scoring combination; ties keep the first."""
