"""Does sensing well matter for control? The planner's success on Push-T, against the sensing budget."""

import sys
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro
from matplotlib.figure import Figure
from scipy.stats import binomtest

import sensegym
from sensegym.cli.output import emit
from sensegym.evaluation.scoring import cluster_ratio
from sensegym.report.output_files import save_outputs
from sensegym.report.plots import line_styles, literal, panels, save
from sensegym.report.progress import progress
from sensegym.report.tables import Table
from sensegym.stats.paired import paired_difference
from sensegym.tasks.pusht_control import PlanningController


class Never(sensegym.Scheduler):
    threshold = 1.0

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        return np.zeros(len(obs["age"]))


class Always(Never):
    threshold = -1.0


def planned_env() -> gym.Env:
    return sensegym.wrappers.WithController(gym.make("SenseGym/PushT-Control-v0"), PlanningController())


def success_figure(results: list[sensegym.Result], never: sensegym.Result, always: sensegym.Result) -> Figure:
    figure, axes = panels(2)
    names = [result.scheduler for result in results]
    for axis, outcome, label in zip(axes, ("success", "steps"), ("success rate", "mean steps"), strict=True):
        for name, style in line_styles(names).items():
            if own := sorted((r.budget, r.outcomes[outcome]) for r in results if r.scheduler == name):
                axis.plot(*zip(*own, strict=True), label=literal(name), markersize=4, linewidth=1.2, **style)
        for limit, dashes in ((always, ":"), (never, "-.")):
            text = f"{limit.scheduler} sensing"
            axis.axhline(limit.outcomes[outcome], color="grey", linewidth=0.8, linestyle=dashes, label=text)
        axis.locator_params("x", nbins=5)
        axis.set(xlabel="budget spent (senses per step)", ylabel=label, xlim=(0, None), ylim=(0, None))
    axes[0].legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 0.08))
    return figure


def against_reference(results: list[sensegym.Result]) -> list[float | None]:
    """At one budget: the p-value of each success rate's paired difference from the first's."""
    first, *others = (cluster_ratio(result.per_episode, "success") for result in results)
    return [None, *(paired_difference(other, first).p_value for other in others)]


def result_row(result: sensegym.Result, p_value: float | None = None) -> list[object]:
    success, steps = result.outcomes["success"], result.outcomes["steps"]
    low, high = binomtest(round(success * result.episodes), result.episodes).proportion_ci()
    spent = result.budget, f"{result.budget * steps:.1f}"
    return [
        result.scheduler,
        *spent,
        f"{success:.3f} ({low:.2f}-{high:.2f})",
        p_value,
        round(steps),
        result.longest_coast,
        result.weighted_icv,
    ]


def main(
    schedulers: tuple[str, ...] = ("uniform", "random", "mb-eig", "hazard-clock", "ppo"),
    budgets: tuple[float, ...] = (0.02, 0.05, 0.1, 0.18),
    episodes: int = 200,
    calibration_episodes: int = 32,
    seed: int = 0,
    out: Path = Path("runs/control"),
    json: bool = False,
) -> None:
    """Calibrate each scheduler to each budget, and run the reference planner under it.

    Args:
        schedulers: Names or .py files. The others' success is tested against the first's.
        budgets: Senses per step to calibrate to. The results give what the test episodes really spent.
        episodes: Test episodes.
        calibration_episodes: Episodes to fit on, and as many again to set the threshold.
        seed: Picks the episodes.
        out: The folder for the plot.
        json: Print JSON in place of the table.
    """
    for name in schedulers:
        sensegym.make_scheduler(name)  # A wrong name fails before the long work.
    results = []
    for budget, name in progress(list(product(budgets, schedulers)), "Planning"):
        policy = sensegym.calibrate(name, planned_env, budget, episodes=calibration_episodes, seed=seed)
        results.append(sensegym.evaluate(policy, planned_env, episodes=episodes, seed=seed))
    limits = sensegym.compare({"never": Never, "always": Always}, planned_env, episodes=episodes, seed=seed)
    never, always = limits["never"], limits["always"]
    figure = success_figure(results, never, always)
    (plot,) = save_outputs(out, {"control{}.png": lambda path: save(figure, path)})
    groups = [results[start : start + len(schedulers)] for start in range(0, len(results), len(schedulers))]
    rows = [row for group in groups for row in map(result_row, group, against_reference(group), strict=True)]
    headers = [
        "scheduler",
        "budget",
        "senses",
        "success\n(95% interval)",
        "p-value",
        "steps",
        "longest\ncoast",
        "weighted\nICV",
    ]
    report = Table(
        f"{never.env}, {episodes} test episodes", headers, [result_row(never), *rows, result_row(always)]
    )
    emit(json, [result.to_dict() for result in (never, *results, always)], report, f"Plot: {plot}")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except sensegym.SenseGymError as error:
        sys.exit(str(error))
