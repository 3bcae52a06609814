"""The coverage of intervals, bounds and paired tests at a matched budget: python eval/interval_coverage.py

Each repeat compares an adaptive scheduler with `uniform` on new test episodes. The truth is one large run on
other episodes. "Unadjusted" leaves out the variance of the threshold.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tyro
from scipy.special import ndtri, stdtrit

import sensegym
from sensegym.cli.output import emit
from sensegym.core.compiled import kernel
from sensegym.core.draws import fill_uniform, normal
from sensegym.evaluation.compare import Comparison
from sensegym.evaluation.scoring import cluster_ratio
from sensegym.report.progress import progress
from sensegym.report.tables import Table
from sensegym.stats.bounds import padded_bound

BUDGET = 0.1
METRICS = ("weighted_icv", "icv", "return")
TRUTH_SEED = 999_999


@kernel
def advance_walks(
    sense: np.ndarray, seeds: np.ndarray, step: int, walks: np.ndarray, reports: np.ndarray
) -> None:
    for row in range(len(sense)):
        walk, report = walks[row], reports[row]
        if step < walk.length:
            walk.error += walk.noise * normal(seeds[row], step, 1)
            report.miss = report.residual = abs(walk.error)
            report.done = step + 1 == walk.length
            if sense[row]:
                walk.error = 0.0
            walk.reward -= abs(walk.error)


class RandomWalks(sensegym.World):
    """The error is a Gaussian random walk, which a sense clears. The return is minus the sum of its size."""

    def __init__(self, num_envs: int, process: Process) -> None:
        super().__init__(num_envs)
        self.process = process
        self.expose("belief", (1,))
        self.expose("prediction", (1,))
        self.seeds = np.zeros(num_envs, np.int64)
        self.walks = np.zeros(num_envs, [(name, float) for name in ("noise", "length", "error", "reward")])

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        quantiles = np.empty(len(rows))
        fill_uniform(quantiles, seeds, np.zeros_like(seeds), 0)
        self.step_index, self.seeds[rows], self.walks[rows] = 0, seeds, 0
        self.walks["noise"][rows] = self.arrays["belief"][rows, 0] = self.process.noise(quantiles)
        self.walks["length"][rows] = self.process.length(quantiles)

    def step(self, sense: np.ndarray) -> None:
        self.step_index += 1
        advance_walks(sense, self.seeds, self.step_index, self.walks, self.report)

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {"return": (self.walks["reward"].copy(), np.ones(self.num_envs))}


class KnownNoise(sensegym.Scheduler):
    """The variance of the error, from the episode's true noise."""

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        return obs["age"][:, 0] * obs["belief"][:, 0] ** 2


class EstimatedNoise(sensegym.Scheduler):
    """The same from the residuals of the episode's senses so far."""

    def reset(self, mask: np.ndarray) -> None:
        self.squares = np.full(len(mask), 0.2)  # The prior: 4 steps at a variance of 0.05.

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        age = obs["age"][:, 0]
        self.squares += (age == 1) * obs["residual"][:, 0] ** 2
        return age * self.squares / (obs["step"][:, 0] - age + 4)


@dataclass(frozen=True)
class Process:
    """An episode's noise and length are functions of its quantile of difficulty."""

    noise: Callable[[np.ndarray], np.ndarray]
    length: Callable[[np.ndarray], np.ndarray | int]
    scheduler: type[sensegym.Scheduler]


PROCESSES = {
    "mixed": Process(lambda quantile: np.where(quantile < 0.8, 0.1, 0.5), lambda _: 50, KnownNoise),
    "heavy-tailed": Process(lambda quantile: 0.12 * (1 - quantile) ** -0.4, lambda _: 50, KnownNoise),
    "stateful": Process(
        lambda quantile: 0.2 * np.exp(0.5 * ndtri(quantile)),
        lambda quantile: np.rint(20 + 45 * quantile),
        EstimatedNoise,
    ),
}


def evaluate_pair(name: str, episodes: int, seed: int) -> list[sensegym.Result]:
    """The results of the process's adaptive scheduler and of `uniform`."""
    return [
        sensegym.evaluate(scheduler, f"Coverage/{name}-v0", BUDGET, episodes=episodes, seed=seed)
        for scheduler in (PROCESSES[name].scheduler, "uniform")
    ]


def remove_adjustments(result: sensegym.Result) -> sensegym.Result:
    episodes = replace(result.per_episode, adjustments={})
    return replace(result, per_episode=episodes, weighted_icv_u95=padded_bound(*cluster_ratio(episodes)))


def measure_repeat(results: list[sensegym.Result], truths: list[sensegym.Result]) -> dict[str, float]:
    """The paired test is of the true hypothesis: that the difference is the one between `truths`."""
    result, truth = results[0], truths[0]
    test = Comparison(results).test(result.scheduler, "uniform")
    error = test.difference - (truth.weighted_icv - truths[1].weighted_icv)
    figures = {
        "bound": truth.weighted_icv <= result.weighted_icv_u95,
        "false positive": abs(error) > stdtrit(result.episodes - 1, 0.975) * test.standard_error,
    }
    low, high = results[1].interval("return")
    figures["uniform covered"] = low <= truths[1].figure("return") <= high
    for metric in METRICS:
        low, high = result.interval(metric)
        figures[f"{metric} covered"] = low <= truth.figure(metric) <= high
        figures[f"{metric} width"] = high - low
        figures[metric] = result.figure(metric)
    return figures


def summarize_repeats(repeats: list[dict[str, float]]) -> dict[str, str]:
    """A width is relative to the range of the central 95% of the estimates."""
    columns = {key: np.array([repeat[key] for repeat in repeats], float) for key in repeats[0]}
    summary = {}
    for metric in METRICS:
        spread = np.ptp(np.quantile(columns[metric], [0.025, 0.975]))
        summary[f"{metric}: coverage"] = f"{columns[f'{metric} covered'].mean():.1%}"
        summary[f"{metric}: width"] = f"{columns[f'{metric} width'].mean() / spread:.2f}"
    summary["return of uniform: coverage"] = f"{columns['uniform covered'].mean():.1%}"
    summary["upper bound: coverage"] = f"{columns['bound'].mean():.1%}"
    summary["paired test: false positives"] = f"{columns['false positive'].mean():.1%}"
    return summary


def main(
    repeats: int = 1000,
    episodes: tuple[int, ...] = (32, 400, 2000),
    population: int = 500_000,
    first_seed: int = 0,
) -> None:
    for name, process in PROCESSES.items():
        sensegym.register_task(f"Coverage/{name}-v0", partial(RandomWalks, process=process))
        truths, rows = evaluate_pair(name, population, TRUTH_SEED), defaultdict(list)
        for count in episodes:
            adjusted, unadjusted = [], []
            for seed in progress(range(first_seed, first_seed + repeats), f"{name}, {count} episodes"):
                results = evaluate_pair(name, count, seed)
                adjusted.append(measure_repeat(results, truths))
                unadjusted.append(measure_repeat([*map(remove_adjustments, results)], truths))
            before = summarize_repeats(unadjusted)
            for label, value in summarize_repeats(adjusted).items():
                rows[label].append(f"{value} ({before[label]})")
        title = f"{name}: weighted ICV {truths[0].weighted_icv:.4f}, {repeats} repeats (unadjusted)"
        headers = ["episodes", *map(str, episodes)]
        emit(False, None, Table(title, headers, [[label, *values] for label, values in rows.items()]))


if __name__ == "__main__":
    tyro.cli(main)
