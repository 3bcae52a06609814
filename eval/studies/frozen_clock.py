"""Stage 1b: the drift clock on a frozen VN-JEPA, across seeds and test tosses, and the spectral audit."""

import math

import numpy as np
from matplotlib.figure import Figure

from sensegym.core.seeds import Split
from sensegym.evaluation.scoring import VALIDITY_LINE
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.vnjepa.shipped import TRACED, load_shard

import _vnjepa_protocol as paper

PAPER_BOUNDS = (0.092, 0.139, 0.095)
PAPER_RATE, PAPER_FREE_RATE = 0.07, 3.5
AUDITED = "vn-2"
WINDOWS = (1, 4, 12, 24)
ABOUT = (
    "VN-JEPA is a learned model of a tossed cube, and vn-1 and vn-2 are two trainings of it. The deadline "
    "is the last step at which 95% of its errors are within the tolerance. A rate-only deadline instead "
    "grows the first step's error at the measured growth rate. ICV is the share of violated intervals, and "
    "its upper bound is at 95% confidence."
)


def study(setup: Setup) -> Findings:
    clocks = {checkpoint: paper.choose_shipped_clock(checkpoint) for checkpoint in TRACED}
    claims, rows = [], []
    for (checkpoint, half), paper_bound in zip(paper.GRID, PAPER_BOUNDS, strict=True):
        clock, traces = (
            clocks[checkpoint],
            paper.load_grid_traces(checkpoint, half, setup.size(750, 150), setup.seed),
        )
        result = paper.replay_clock(clock, traces.select(traces.shards == Split.TEST))
        what = f"upper bound on test tosses, {checkpoint} on half {half}"
        claims.append(Claim.at_most(what, paper_bound, result.icv_u95, VALIDITY_LINE))
        rows.append(
            [checkpoint, half, clock.tolerance, clock.deadline, result.budget, result.icv, result.icv_u95]
        )

    clock, calibration = clocks[AUDITED], load_shard(AUDITED, Split.THRESHOLD)
    true, free = paper.audit_expansion(AUDITED, setup.size(200, 16), setup.seed)
    first_errors = {
        "median": paper.compute_envelope(calibration, 0.5)[0],
        "95th percentile": paper.compute_envelope(calibration)[0],
    }
    horizons = {start: math.log(clock.tolerance / error) / true[-1] for start, error in first_errors.items()}
    ratios = {start: horizon / clock.deadline for start, horizon in horizons.items()}
    deadlines = [clock.deadline for clock in clocks.values()]
    claims += [
        Claim(
            "deadlines", "2 to 3", " and ".join(map(str, deadlines)), "2 or 3", set(deadlines) <= {2, 3}
        ).by_construction("the least tolerance with a deadline above 1 is chosen"),
        Claim.near("growth rate along true latents, over 12 steps", PAPER_RATE, true[11], PAPER_RATE / 2),
        Claim.near("growth rate along true latents, over 24 steps", PAPER_RATE, true[23], PAPER_RATE / 2),
        Claim.at_least(
            "growth rate along its own rollout, over 24 steps", PAPER_FREE_RATE, free[23], PAPER_FREE_RATE / 2
        ),
        *(
            Claim.at_least(f"rate-only deadline divided by the deadline, from the {start}", 10, ratio, 5)
            for start, ratio in ratios.items()
        ),
    ]

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        steps = np.arange(1, calibration.horizon + 1)
        left.plot(steps, paper.compute_envelope(calibration), marker=".", label="95th percentile")
        left.plot(steps, paper.compute_envelope(calibration, 0.5), marker=".", label="median")
        grown = first_errors["median"] * np.exp(true[-1] * (steps - 1))
        left.plot(steps, grown, ":", label="from the growth rate alone")
        left.axhline(clock.tolerance, color="black", linewidth=1, label="chosen tolerance")
        left.set(xlabel="coasting steps", ylabel="distance from the true latent", ylim=0, xticks=steps[1::2])
        windows = np.arange(1, paper.AUDIT_WINDOW + 1)
        right.plot(windows, true, label="along true latents")
        right.plot(windows, free, label="along its own rollout")
        right.axhline(PAPER_RATE, color="C0", linestyle="--", label="paper, true latents")
        right.axhline(PAPER_FREE_RATE, color="C1", linestyle="--", label="paper, own rollout")
        right.set(xlabel="window (steps)", ylabel="growth rate per step", yscale="log")
        for axis, height in ((left, 0.35), (right, 0.65)):
            axis.legend(frameon=False, fontsize=8, loc="center right", bbox_to_anchor=(1, height))

    headers = ["checkpoint", "test half", "tolerance", "deadline", "budget", "ICV", "U95"]
    rates = [[window, true[window - 1], free[window - 1]] for window in WINDOWS]
    labels = {"window": "steps", "on-manifold": "along true latents", "off-manifold": "along its own rollout"}
    return Findings(
        "A deadline for a learned model (the paper's stage 1b)",
        claims,
        draw,
        [
            Evidence("Two trained models, on two halves of the test tosses", headers, rows),
            Evidence(f"Growth rate of a small error in {AUDITED}", list(labels), rates, labels),
        ],
        f"The rate-only deadline is {horizons['median']:.0f} steps from the median one-step error, and "
        f"{horizons['95th percentile']:.1f} from its 95th percentile.",
        [
            *paper.DEPARTURES,
            "The paper does not say how it scales its latents, so tolerances are not comparable.",
            "It does not say over how many steps it measures the growth rate, or from which error the "
            "rate-only deadline starts. We try two of each.",
        ],
        about=ABOUT,
    )
