"""The vacuity-barrier paper's Table 8 and Step 0: how often exact-dynamics planning solves gym-pusht."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sensegym.auditing.audit import PAPER_SEEDS, SEED_STRIDE
from sensegym.auditing.closed_loop import STEP_LIMIT, Episode, drive, drive_oracle, success_figures
from sensegym.auditing.fast_pusht import FastTable
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.pusht.geometry import ARENA

PAPER = {"terminal-pose": 13, "coverage": 2, "random actions": 0}  # Successes of 50.
PAPER_BOUNDS = {"terminal-pose": 0.38, "coverage": 0.12, "random actions": 0.037}
COSTS = ("terminal-pose", "coverage", "hybrid-squared", "hybrid", "pose")
ABOUT = (
    "A planner with the exact physics plays Push-T under five costs. terminal-pose is the T's distance from "
    "the goal at the end of a plan, and pose adds that distance along the way. coverage rewards overlap "
    "with the goal. hybrid and hybrid-squared add the distance, or its square, to coverage. The paper asks "
    "a planner to succeed in half of its episodes."
)


def drive_at_random(table: FastTable, seed: int) -> Episode:
    generator = np.random.default_rng([seed, 1])
    return drive(table, seed, lambda reading: generator.uniform(0, ARENA, 2))


def study(setup: Setup) -> Findings:
    first, table = PAPER_SEEDS + setup.seed * SEED_STRIDE, FastTable()
    seeds = range(first, first + setup.size(50, quick=2))
    played = {cost: [drive_oracle(table, seed, cost=cost) for seed in seeds] for cost in COSTS}
    played["random actions"] = [drive_at_random(table, seed) for seed in seeds]
    figures = {name: success_figures(episodes) for name, episodes in played.items()}
    rates = {name: figure["rate"] for name, figure in figures.items()}
    claims = [
        *(
            Claim.at_most(f"success, {name}", PAPER[name] / 50, rates[name], bound)
            for name, bound in PAPER_BOUNDS.items()
        ),
        Claim.at_most("upper bound on success, coverage", 0.12, figures["coverage"]["upper_95"], 0.5),
        Claim.at_least(
            "success, terminal-pose minus coverage",
            11 / 50,
            rates["terminal-pose"] - rates["coverage"],
            1 / 50,
        ),
        Claim.at_least(
            "success, hybrid-squared (the paper's proposed repair)", "not run", rates["hybrid-squared"], 0.5
        ),
        Claim.at_least("success, pose", None, rates["pose"], 0.98),
    ]
    columns = ("successes", "episodes", "lower_95", "upper_95", "median_steps")
    rows: list[list[Any]] = [[name, PAPER.get(name), *map(figures[name].get, columns)] for name in played]

    def draw(figure: Figure) -> None:
        axes, steps = figure.subplots(), np.arange(STEP_LIMIT + 1)
        for name, episodes in played.items():
            ends = np.array([len(episode.actions) if episode.solved else np.inf for episode in episodes])
            (line,) = axes.step(steps, (ends[:, None] <= steps).mean(axis=0), where="post", label=name)
            if name in PAPER:
                axes.plot(STEP_LIMIT, PAPER[name] / 50, "o", color=line.get_color())
        axes.set(xlabel="steps", ylabel="share solved (dots: the paper)")
        figure.legend(loc="outside right center")

    headers = ["cost", "paper, of 50", *(column.replace("_", " ") for column in columns)]
    labels = {"lower 95": "lower bound, 95%", "upper 95": "upper bound, 95%"}
    return Findings(
        "Planning with the exact dynamics",
        claims,
        draw,
        [Evidence(f"Real gym-pusht, seeds {seeds[0]} to {seeds[-1]}", headers, rows, labels)],
        "The limits on the first three claims are the paper's own upper bounds.",
        [
            "The paper's planner is not public. Ours starts from its last plan, adds smooth noise, and keeps "
            "the best plan.",
            "Every cost also has a bonus for the goal, and small charges for effort and for "
            "straying from the T.",
            "The pose distance is the root mean square over the T's corners. The paper's equation 2 "
            "(hybrid-squared) squares it, and the weight of 0.001 is ours.",
            "gym-pusht's seeds give other starts in 0.1.8 than in 0.1.5, so the episodes may not "
            "be the paper's.",
        ],
        about=ABOUT,
    )
