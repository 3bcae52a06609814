"""Stage 1a of the sensing-clocks paper: the deadline survives estimating the rate from a few samples."""

from dataclasses import astuple, dataclass
from functools import cache

import numpy as np
from matplotlib.figure import Figure

import sensegym
from sensegym.core.seeds import Split
from sensegym.evaluation.scoring import VALIDITY_LINE
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.scheduling.parts.spectrum import audit_rate
from sensegym.scheduling.parts.switch_model import union_deadline, variance_path

from _recording import record_policy

TASK = "SenseGym/Linear-Coast-v0"
ALPHA = 0.1
GROWTH, NOISE = 1.1, 0.05
SAMPLE_STEPS = 30  # An audit sample is one coast of this length.
SAMPLE_COUNTS = (5, 10, 20, 50, 100)
PAPER_BOUND, PAPER_RATIO = 0.073, 1.11
ABOUT = (
    "The error's growth rate is estimated from a few sample coasts, and a deadline is computed from it. ICV "
    "is the share of violated intervals, and its upper bound is at 95% confidence. An estimate is valid if "
    "that bound is at most 0.15. Its budget ratio is its budget over that of the true rate's deadline. A "
    "rate-only deadline grows the first step's error, and ignores all later noise."
)


@dataclass(frozen=True)
class Row:
    """Over repeated audits of one size."""

    samples: int
    covered: float
    mean_bound: float
    worst_bound: float
    valid: float
    under_bound: float
    budget_ratio: float
    worst_ratio: float
    under_ratio: float


HEADERS = [
    "samples",
    "rate covered",
    "mean U95",
    "worst U95",
    "audits valid",
    f"U95 within {PAPER_BOUND}",
    "mean budget / oracle's",
    "worst",
    f"within {PAPER_RATIO}",
]
LABELS = {
    "rate covered": "share at or above the true rate",
    "mean U95": "mean upper bound",
    "worst U95": "worst upper bound",
    "audits valid": "share valid",
    f"U95 within {PAPER_BOUND}": f"share with a bound up to {PAPER_BOUND}",
    "mean budget / oracle's": "mean budget ratio",
    "worst": "worst ratio",
    f"within {PAPER_RATIO}": f"share with a ratio up to {PAPER_RATIO}",
}


def deadline(rate: float) -> int:
    return union_deadline(variance_path(np.exp(rate), NOISE, 1000), ALPHA)


def upper_rate(errors: np.ndarray) -> float:
    """The audit's bound from (steps, samples) coasting errors."""
    samples = np.indices(errors[1:].shape)[1]
    return audit_rate(errors[:-1].ravel(), errors[1:].ravel(), samples.ravel()).upper


def study(setup: Setup) -> Findings:
    settings = {"growth": GROWTH, "noise": NOISE}
    audits, episodes = setup.size(200, 10), setup.size(500, 50)

    def run(scheduler: sensegym.Policy | sensegym.Scheduler) -> sensegym.Result:
        return setup.evaluate(scheduler, TASK, episodes=episodes, bound="bootstrap", env_kwargs=settings)

    deployed = cache(lambda steps: run(sensegym.Clock(steps)))
    oracle = deployed(deadline(np.log(GROWTH)))
    pool = audits * max(SAMPLE_COUNTS)
    errors = record_policy(
        sensegym.Clock(SAMPLE_STEPS),
        TASK,
        Split.FIT,
        pool,
        setup.seed,
        episode_steps=SAMPLE_STEPS + 1,
        **settings,
    ).error
    rates, rows = [], []
    for count in SAMPLE_COUNTS:
        rates.append(np.array([upper_rate(part[:, :count]) for part in np.split(errors, audits, axis=1)]))
        results = [deployed(deadline(rate)) for rate in rates[-1]]
        bounds = np.array([result.icv_u95 for result in results])
        ratios = np.array([result.budget for result in results]) / oracle.budget
        covered, valid = (rates[-1] >= np.log(GROWTH)).mean(), (bounds <= VALIDITY_LINE).mean()
        validity = bounds.mean(), bounds.max(), valid, (bounds <= PAPER_BOUND).mean()
        rows.append(
            Row(count, covered, *validity, ratios.mean(), ratios.max(), (ratios <= PAPER_RATIO).mean())
        )
    full, naive = (run(sensegym.make_scheduler("spectral-clock", naive=naive)) for naive in (False, True))

    def draw(figure: Figure) -> None:
        left, middle, right = figure.subplots(1, 3)
        left.boxplot(rates, flierprops={"markersize": 3})
        left.set_xticklabels(map(str, SAMPLE_COUNTS))
        left.axhline(np.log(GROWTH), color="black", linestyle=":")
        left.set(title="growth rate (dotted: true)", xlabel="samples", ylabel="95% upper bound")
        middle.plot(SAMPLE_COUNTS, [row.worst_bound for row in rows], "s-", label="worst estimate")
        middle.plot(SAMPLE_COUNTS, [row.mean_bound for row in rows], "o-", label="mean")
        middle.axhline(VALIDITY_LINE, color="black", linestyle=":", label="limit for validity")
        middle.set(title="validity", xlabel="samples", ylabel="upper bound on ICV", ylim=0)
        right.plot(SAMPLE_COUNTS, [row.worst_ratio for row in rows], "s-", label="worst estimate")
        right.plot(SAMPLE_COUNTS, [row.budget_ratio for row in rows], "o-", label="mean")
        right.axhline(PAPER_RATIO, color="black", linestyle=":", label="paper's ceiling")
        right.set(title="cost", xlabel="samples", ylabel="budget / budget at the true rate")
        middle.legend(frameon=False)
        right.legend(frameon=False)

    fewest = rows[0]
    clocks = [
        [name, result.budget, result.icv, result.icv_u95]
        for name, result in (
            ("deadline from the true rate", oracle),
            ("spectral-clock", full),
            ("rate only", naive),
        )
    ]
    return Findings(
        "A deadline from an estimated growth rate (the paper's stage 1a)",
        [
            Claim.at_least("share of 5-sample estimates that are valid", "all", fewest.valid, 0.95),
            Claim.at_least(
                f"share whose upper bound is at most {PAPER_BOUND}", "all", fewest.under_bound, 0.95
            ),
            Claim.at_least(
                f"share whose budget ratio is at most {PAPER_RATIO}", "all", fewest.under_ratio, 0.95
            ),
            Claim.at_most("upper bound of spectral-clock", None, full.icv_u95, VALIDITY_LINE),
            Claim.at_least("upper bound of its rate-only form", None, naive.icv_u95, VALIDITY_LINE),
        ],
        draw,
        [
            Evidence(f"{audits} estimates of each size", HEADERS, [astuple(row) for row in rows], LABELS),
            Evidence(
                "Schedulers at their own thresholds",
                ["clock", "budget", "ICV", "ICV U95"],
                clocks,
                {"clock": "scheduler"},
            ),
        ],
        "The paper's figures are ceilings, so a claim holds if 95% of the estimates meet it.",
        [
            "The task's constants are ours.",
            f"The paper does not define a sample. Ours is one coast of {SAMPLE_STEPS} steps.",
        ],
        about=ABOUT,
    )
