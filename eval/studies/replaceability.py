"""Stage 2C-V: can a scheduler that knows no spectrum replace the drift clock?"""

import numpy as np
from matplotlib.figure import Figure

from sensegym.core.seeds import Split
from sensegym.evaluation.scoring import VALIDITY_LINE, Result
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.stats.certificates import conformal_risk, first_violations
from sensegym.traces.format import Traces
from sensegym.vnjepa.shipped import TRACED

import _vnjepa_protocol as paper

CLOCK, HORIZON, BY_CUE = "paper's clock", "conformal deadline", "conformal, by cue"
PAPER_MATCHES = {HORIZON: 3, "cusum": 2, "mb-cvar": 2}
BUDGET_SLACK = 1.05
ABOUT = (
    "The paper's clock senses at a fixed deadline. There are three cases, each a trained VN-JEPA model on "
    "half of the test tosses. ICV is the share of violated intervals, and its upper bound is at 95% "
    "confidence. A rival matches the clock if that bound is at most 0.15, on at most 1.05 times the clock's "
    "budget."
)


def conformal_horizon(calibration: Traces, tolerance: float) -> paper.FixedClock:
    """The longest coast whose running maximum is conformally bounded, on the clock's own rollouts."""
    tosses = np.repeat(calibration.clusters, calibration.lengths)
    risks = conformal_risk(first_violations(calibration.errors, tolerance), tosses, calibration.horizon)
    return paper.FixedClock(tolerance, int(np.count_nonzero(risks <= paper.ALPHA)))


def contest(clock: paper.FixedClock, traces: Traces, seed: int) -> dict[str, Result]:
    calibration, test = (traces.select(traces.shards == shard) for shard in (Split.THRESHOLD, Split.TEST))
    results = {
        CLOCK: paper.replay_clock(clock, test),
        HORIZON: paper.replay_clock(conformal_horizon(calibration, clock.tolerance), test),
    }
    for name, scheduler in {"cusum": "cusum", "mb-cvar": "mb-cvar", BY_CUE: "conformal"}.items():
        results[name] = paper.replay(scheduler, traces, clock.tolerance, results[CLOCK].budget, seed)
    return results


def study(setup: Setup) -> Findings:
    clocks = {checkpoint: paper.choose_shipped_clock(checkpoint) for checkpoint in TRACED}
    size = setup.size(750, 100)
    splits = {
        f"{checkpoint} on half {half}": contest(
            clocks[checkpoint], paper.load_grid_traces(checkpoint, half, size, setup.seed), setup.seed
        )
        for checkpoint, half in paper.GRID
    }

    def matches(name: str) -> int:
        return sum(
            results[name].icv_u95 <= VALIDITY_LINE
            and results[name].budget <= BUDGET_SLACK * results[CLOCK].budget
            for results in splits.values()
        )

    claims = [
        Claim.at_least(f"cases in which {name} matches the clock", count, matches(name), count)
        for name, count in PAPER_MATCHES.items()
    ]
    claims.append(
        Claim.not_tested("cases in which a rival overspends", 1, "ours are given the clock's budget")
    )
    ratio = max(results[BY_CUE].icv_u95 / results[CLOCK].icv_u95 for results in splits.values())
    claims.append(
        Claim.at_most(f"upper bound of {BY_CUE}, divided by the clock's (worst case)", None, ratio, 1)
    )

    def draw(figure: Figure) -> None:
        axis = figure.subplots()
        for index, name in enumerate([CLOCK, *PAPER_MATCHES, BY_CUE]):
            places = np.arange(len(splits)) + (index - 2) / 6
            bars = axis.bar(places, [each[name].icv_u95 for each in splits.values()], 0.15, label=name)
            axis.bar_label(bars, [f"{each[name].budget:.2f}" for each in splits.values()], fontsize=8)
        axis.axhline(VALIDITY_LINE, color="black", linewidth=1, label="limit for validity")
        axis.set_xticks(range(len(splits)), splits)
        axis.set(ylabel="upper bound on ICV", title="Each bar is labelled with its budget")
        figure.legend(loc="outside right center", frameon=False)

    rows = [
        [split, name, result.budget, result.icv, result.icv_u95]
        for split, results in splits.items()
        for name, result in results.items()
    ]
    return Findings(
        "Simpler schedulers against the paper's clock (its stage 2C-V)",
        claims,
        draw,
        [Evidence("On test tosses", ["split", "scheduler", "budget", "ICV", "U95"], rows, {"split": "case"})],
        departures=[
            *paper.DEPARTURES,
            "The rivals are our own. The conformal deadline sets its own budget. The others are given the "
            "clock's, so they cannot overspend. The paper's each missed one case by overspending.",
            "mb-cvar and conformal by cue read the task's cue, which the paper's rivals did not have.",
        ],
        about=ABOUT,
    )
