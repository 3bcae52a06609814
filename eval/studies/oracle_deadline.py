"""Stage 0A of the sensing-clocks paper: with the true dynamics, a union-bound deadline controls ICV."""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

import sensegym
from sensegym.evaluation.scoring import VALIDITY_LINE
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.scheduling.parts.switch_model import union_deadline, variance_path
from sensegym.tasks.switch_optimum import violation_chances

TASK = "SenseGym/Linear-Coast-v0"
ALPHA = 0.1
NOISE = 0.05
PAPER_BOUNDS = {1.1: 0.040, 1.3: 0.073}  # By the growth that stands in for each of its two variants.
CUTOFFS = (
    0.15,
    0.25,
    0.5,
    0.75,
)  # Of ICV. The paper defines no knee, and ours moves with where the curve ends.
ABOUT = (
    "The deadline is the longest coast whose per-step chances of a violation sum to at most 0.1. Growth is "
    "the factor by which each step multiplies the error. The knee is where the curve of ICV against a "
    "coast's length bends upward. ICV is the share of violated intervals, and its upper bound is at 95% "
    "confidence."
)


@dataclass(frozen=True)
class Sweep:
    """Periodic sensing at each deadline from 0, until the last of `CUTOFFS`."""

    growth: float
    deadline: int
    exact: np.ndarray
    results: list[sensegym.Result]

    @property
    def icv(self) -> np.ndarray:
        return np.array([result.icv for result in self.results])

    @property
    def knees(self) -> list[int]:
        """Where the exact curve lies furthest below its chord, with the curve ended at each of `CUTOFFS`."""
        curves = [self.exact[: np.argmax(self.exact >= cutoff) + 1] for cutoff in CUTOFFS]
        return [int(np.argmax(np.linspace(0, curve[-1], len(curve)) - curve)) for curve in curves]


def sweep(growth: float, setup: Setup) -> Sweep:
    exact = violation_chances(100, growth=growth, noise=NOISE, switch_chance=0)[0]
    exact = exact[: np.argmax(exact >= CUTOFFS[-1]) + 1]
    settings = {"growth": growth, "noise": NOISE, "episode_steps": setup.size(1000, 200)}
    results = [
        setup.evaluate(
            sensegym.Clock(deadline),
            TASK,
            episodes=setup.size(500, 50),
            bound="bootstrap",
            env_kwargs=settings,
        )
        for deadline in range(len(exact))
    ]
    return Sweep(growth, union_deadline(variance_path(growth, NOISE, 100), ALPHA), exact, results)


def claims(run: Sweep) -> list[Claim]:
    name, bound = f"growth {run.growth}", run.results[run.deadline].icv_u95
    off_knee = max(abs(knee - run.deadline) for knee in run.knees)
    return [
        Claim.at_most(f"{name}: upper bound at the deadline", PAPER_BOUNDS[run.growth], bound, VALIDITY_LINE),
        Claim.at_most(
            f"{name}: largest fall in ICV as coasts lengthen", "none", abs(min(*np.diff(run.icv), 0)), 0.001
        ).by_construction("a longer coast contains a shorter one"),
        Claim.at_most(f"{name}: steps from the deadline to the furthest knee", "at the knee", off_knee, 1),
    ]


def study(setup: Setup) -> Findings:
    sweeps = [sweep(growth, setup) for growth in PAPER_BOUNDS]

    def draw(figure: Figure) -> None:
        for axis, run in zip(figure.subplots(1, 2), sweeps, strict=True):
            axis.plot(run.exact, color="grey", label="exact")
            axis.plot(run.icv, "o", markersize=4, label="measured")
            axis.axvline(run.deadline, color="C1", label="deadline")
            axis.axhline(VALIDITY_LINE, color="black", linestyle=":", label="limit for validity")
            axis.set(title=f"growth {run.growth}", xlabel="coasting steps per interval", ylabel="ICV")
        figure.axes[0].legend(frameon=False)

    rows = [
        [run.growth, run.deadline, *run.knees, run.icv[run.deadline], run.exact[run.deadline]]
        for run in sweeps
    ]
    headers = ["growth", "deadline", *(f"knee, to {cutoff}" for cutoff in CUTOFFS), "ICV", "exact ICV"]
    labels = {f"knee, to {cutoff}": f"knee, curve cut at ICV {cutoff}" for cutoff in CUTOFFS}
    return Findings(
        "A deadline from the true dynamics (the paper's stage 0A)",
        [claim for run in sweeps for claim in claims(run)],
        draw,
        [Evidence(f"Deadlines at level {ALPHA}", headers, rows, labels)],
        departures=[
            "The paper gives no constants. The two growths are ours, so compare only the verdicts.",
            "It defines no knee. Ours is the point furthest below the line between the curve's ends.",
        ],
        about=ABOUT,
    )
