"""The one rollout loop, and the batches of episodes that it plays."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from sensegym.core.global_generators import seed_global_generators
from sensegym.core.seeds import draw_keys
from sensegym.core.sensing import Sensing
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError

MAX_EPISODE_STEPS = 1_000_000


class Batch(ABC):
    """Episodes that are played side by side, one in each row. Rewards and infos never leave it.

    Attributes:
        sensings: Those whose rows, in order, are the batch's rows.
        finished: Whether every episode has ended.
    """

    sensings: list[Sensing]
    finished = False

    @abstractmethod
    def reset(self, seeds: np.ndarray) -> Observation: ...

    @abstractmethod
    def step(self, choices: np.ndarray) -> Observation: ...

    @abstractmethod
    def get_running(self) -> np.ndarray:
        """The mask of rows whose episode has not ended."""

    @abstractmethod
    def foresee(self) -> np.ndarray:
        """Each row's error on the coming step if it coasts."""

    def gather(self, read: Callable[[Sensing], np.ndarray]) -> np.ndarray:
        """A copy of what `read` returns, for all rows."""
        return np.concatenate([read(sensing) for sensing in self.sensings])


class NativeBatch(Batch):
    """The rows of one world."""

    def __init__(self, sensing: Sensing) -> None:
        self.sensing, self.sensings, sensing.is_lazy = sensing, [sensing], True

    def reset(self, seeds: np.ndarray) -> Observation:
        self.sensing.reset(np.arange(len(seeds)), seeds)
        self.finished = False
        return self.sensing.observe()

    def step(self, choices: np.ndarray) -> Observation:
        self.sensing.step(choices)
        self.finished = self.sensing.ended_count == len(choices)
        return self.sensing.observe()

    def get_running(self) -> np.ndarray:
        return ~self.sensing.status["done"]

    def foresee(self) -> np.ndarray:
        return self.sensing.world.foresee()


def choose_every_step(obs: Observation) -> np.ndarray:
    return np.ones(len(obs["age"]), bool)


def choose_no_step(obs: Observation) -> np.ndarray:
    return np.zeros(len(obs["age"]), bool)


def run_rollout(
    batch: Batch,
    seeds: np.ndarray,
    choose: Callable[[Observation], np.ndarray],
    after_step: Callable[[], None] = lambda: None,
    max_steps: int | None = None,
) -> Observation:
    """Play one episode from each seed, to its end or for `max_steps`, and return the last observation.

    `choose` returns the rows that sense on the coming step. The global generators are seeded from the first
    seed, and restored afterwards.
    """
    with seed_global_generators(int(draw_keys(seeds[:1])[0])):
        obs = batch.reset(seeds)
        for _ in range(max_steps or MAX_EPISODE_STEPS):
            obs = batch.step(choose(obs))
            after_step()
            if batch.finished:
                return obs
    if max_steps is None:
        raise SenseGymError(f"an episode ran past {MAX_EPISODE_STEPS:,} steps: give the env a TimeLimit")
    return obs
