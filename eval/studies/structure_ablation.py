"""Appendix 10: does equivariance buy a certifiable deadline?"""

from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from sensegym.core.seeds import Split
from sensegym.evaluation.scoring import VALIDITY_LINE
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.vnjepa.frozen import one_step_moves
from sensegym.vnjepa.shipped import CHECKPOINTS, load_model, load_tosses
from sensegym.vnjepa.tracing import trace

import _vnjepa_protocol as paper

FROZEN_BELOW = 1e-5  # A median one-step displacement of the latent.
SAMPLED_LATENTS = 500
ABOUT = (
    "An equivariant model (vn) rotates its latent when its input rotates, and a plain one need not. A model "
    "is certifiable if some tolerance, below the diameter of its latents, gives a deadline above 1 and an "
    "upper bound of at most 0.1. ICV is the share of violated intervals, and its upper bound is at 95% "
    "confidence. Tolerances and diameters are in median one-step moves of the latent."
)


@dataclass(frozen=True)
class Run:
    checkpoint: str
    half: str
    displacement: float
    diameter: float
    median_errors: np.ndarray
    clock: paper.FixedClock | None
    held_out_u95: float | None

    @property
    def saturation(self) -> float:
        return self.median_errors[11] / self.median_errors[0]


def run(checkpoint: str, half: str, setup: Setup) -> Run:
    model = load_model(checkpoint)
    calibration, test = (
        tosses.select(paper.select_half(len(tosses.lengths), half, setup.size(500, 40), setup.seed))
        for tosses in map(load_tosses, (Split.THRESHOLD, Split.TEST))
    )
    latents = model.encode(calibration.vectors())
    displacement = float(np.median(np.linalg.norm(one_step_moves(latents, calibration), axis=1)))

    def norm(differences: np.ndarray) -> np.ndarray:
        return np.linalg.norm(differences, axis=-1) / displacement

    sample = np.random.default_rng(setup.seed).choice(latents, SAMPLED_LATENTS)
    diameter = float(norm(sample[:, None] - sample).max())
    traces = trace(model, calibration, norm=norm)
    clock = paper.choose_clock(traces, diameter)
    bound = paper.replay_clock(clock, trace(model, test, norm=norm)).icv_u95 if clock else None
    return Run(checkpoint, half, displacement, diameter, paper.compute_envelope(traces, 0.5), clock, bound)


def study(setup: Setup) -> Findings:
    runs = [run(checkpoint, half, setup) for checkpoint in CHECKPOINTS for half in "AB"]
    equivariant, plain = (
        [each for each in runs if each.checkpoint.startswith(arm)] for arm in ("vn", "plain")
    )

    def certifiable(arm: list[Run]) -> float:
        return float(np.mean([each.clock is not None for each in arm]))

    worst_bound = max(
        (each.held_out_u95 for each in equivariant if each.held_out_u95 is not None), default=np.nan
    )
    frozen = float(np.mean([each.displacement < FROZEN_BELOW for each in plain]))
    claims = [
        Claim.at_least("share of equivariant runs that are certifiable", 1, certifiable(equivariant), 1),
        Claim.at_most("their worst upper bound on test tosses", None, worst_bound, VALIDITY_LINE),
        Claim.at_most("share of plain runs that are certifiable", 0, certifiable(plain), 1 / 3),
        Claim.at_least("share of plain runs whose latent does not move", 5 / 6, frozen, 0.5),
        Claim.not_tested(
            "2D: equivariant models are certifiable more often", "7/7 against 2/6", "our models are 3D"
        ),
        Claim.not_tested(
            "2D: their error grows more from step 1 to 12", "5.5 against 3", "our models are 3D"
        ),
    ]

    def draw(figure: Figure) -> None:
        axis = figure.subplots()
        for each in runs[::2]:
            steps = np.arange(1, len(each.median_errors) + 1)
            style = "-" if each.checkpoint.startswith("vn") else "--"
            axis.plot(steps, each.median_errors, style, marker=".", label=each.checkpoint)
        axis.set(xlabel="coasting steps", ylabel="median error (in one-step moves)", ylim=0)
        axis.legend(frameon=False)

    headers = ["checkpoint", "half", "displacement", "e12/e1", "diameter", "tolerance", "deadline", "U95"]
    labels = {
        "displacement": "median one-step move",
        "e12/e1": "error growth, step 1 to 12",
        "diameter": "diameter of the latents",
    }
    rows = [
        [
            *(each.checkpoint, each.half, each.displacement, each.saturation, each.diameter),
            *((each.clock.tolerance, each.clock.deadline) if each.clock else (None, None)),
            each.held_out_u95,
        ]
        for each in runs
    ]
    return Findings(
        "Equivariant against plain models (the paper's appendix 10)",
        claims,
        draw,
        [Evidence("Two seeds of each model, on two halves of the tosses", headers, rows, labels)],
        departures=[
            *paper.DEPARTURES,
            "Our two models have about the same size, and the same loss, which keeps latents from "
            "collapsing. The paper's plain 3D model is 7.9 times the size of its equivariant one.",
            "Two seeds of each, where the paper has three.",
        ],
        about=ABOUT,
    )
