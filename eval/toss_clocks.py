"""How good is the VN-JEPA task's cue? Compares `conformal` with clocks tuned by brute force."""

from collections.abc import Callable

import numpy as np
import tyro

import sensegym
from sensegym.core.seeds import Split, episode_seeds
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.rollout import run_episodes
from sensegym.scheduling.running import Threshold
from sensegym.stats.certificates import quantile_edges
from sensegym.vnjepa.tracing import HORIZON

TASK = "SenseGym/VNJEPA-Coast-v0"
CENTRE_HEIGHT, FIRST_STEP_LENGTH = 8, 20  # Columns of `features`.
PRICE_STEPS = 7

Readings = Callable[[sensegym.Observation], list[np.ndarray]]


def speed_and_height(obs: sensegym.Observation) -> list[np.ndarray]:
    return [obs["features"][..., FIRST_STEP_LENGTH], obs["features"][..., CENTRE_HEIGHT]]


def step_index(obs: sensegym.Observation) -> list[np.ndarray]:
    return [(obs["step"] - obs["age"])[..., 0]]


def cue(obs: sensegym.Observation) -> list[np.ndarray]:
    return [obs["cue"][..., 0]]


class TunedClock(sensegym.Scheduler):
    """One deadline per quantile bin of some readings of the last sense, set by coordinate descent."""

    def __init__(self, readings: Readings, bins: int) -> None:
        self.readings, self.bins = readings, bins

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        assert budget is not None
        recording = data.rollout()
        self.edges = [
            quantile_edges(each[recording.running], self.bins) for each in self.readings(recording.obs)
        ]
        self.deadlines = np.full([len(edges) + 1 for edges in self.edges], round(1 / budget) - 1)
        env_runner, seeds = EnvRunner(data.task), episode_seeds(0, Split.FIT, data.episodes)

        def cost(price: float) -> tuple[float, float]:
            episodes = run_episodes(env_runner, self, Threshold(0.5), seeds)
            return episodes.weighted_icv + price * episodes.budget, episodes.budget

        # Bisect on the price of a sense, until the best deadlines at that price spend the budget.
        low, high = 0.1, 10.0
        for _ in range(PRICE_STEPS):
            price = (low * high) ** 0.5
            best, spent = cost(price)
            for cell in 2 * list(np.ndindex(self.deadlines.shape)):
                for change in (-4, -2, -1, 1, 2, 4):
                    kept = self.deadlines[cell]
                    self.deadlines[cell] = np.clip(kept + change, 0, HORIZON)
                    if (trial := cost(price))[0] < best:
                        best, spent = trial
                    else:
                        self.deadlines[cell] = kept
            low, high = (price, high) if spent > budget else (low, price)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        cells = tuple(map(np.searchsorted, self.edges, self.readings(obs), strict=True))
        age = obs["age"][:, 0]
        return np.where(age > HORIZON, 2 * HORIZON, age - self.deadlines[cells])


def main(budget: float = 0.15, seed: int = 0) -> None:
    schedulers = {
        "uniform": "uniform",
        "tuned on the step index": TunedClock(step_index, bins=10),
        "tuned on speed and height": TunedClock(speed_and_height, bins=4),
        "tuned on the cue": TunedClock(cue, bins=16),
        "conformal": "conformal",
    }
    print(sensegym.compare(schedulers, TASK, budget, episodes=1500, seed=seed))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
