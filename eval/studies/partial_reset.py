"""E0: when a sense leaves part of the error, does the spectral term earn its place?"""

import numpy as np
from matplotlib.figure import Figure

import sensegym
from sensegym.papers import Claim, Evidence, Findings, Setup

import _vnjepa_protocol as paper

TASK, CHECKPOINT = "SenseGym/VNJEPA-Coast-v0", "vn-2"
SPECTRAL, NO_RATE, DRIFT = "rate and drift", "the same at rate 0", "drift only"
CONFORMAL, BY_CUE = "conformal, one bin", "conformal, by cue"
LABELS = {
    SPECTRAL: "spectral-clock",
    NO_RATE: "spectral-clock at rate 0",
    DRIFT: "drift-clock",
    CONFORMAL: "conformal without the cue",
    BY_CUE: "conformal with the cue",
}
FRACTIONS, BUDGETS = (0.5, 0.8), (1 / 3, 0.5)
MARGIN = 0.05  # The least gain in the upper bound that the paper counts.
PAPER_GAINS = {(0.5, 1 / 3): 0.102 - 0.114, (0.5, 0.5): 0.077 - 0.057}
ABOUT = (
    "Each sense leaves a fraction of the error, and the model predicts on from there. spectral-clock allows "
    "for the growth of what is left. ICV is the share of violated intervals, and its upper bound is at 95% "
    "confidence. The gain is a rival's upper bound minus spectral-clock's, at the same budget."
)


def study(setup: Setup) -> Findings:
    tolerance = paper.choose_shipped_clock(CHECKPOINT).tolerance
    rate = float(paper.audit_expansion(CHECKPOINT, setup.size(200, 8), setup.seed)[0][-1])
    schedulers = {
        SPECTRAL: sensegym.make_scheduler("spectral-clock", rate=rate),
        NO_RATE: sensegym.make_scheduler("spectral-clock", rate=0),
        DRIFT: sensegym.make_scheduler("drift-clock"),
        CONFORMAL: sensegym.make_scheduler("conformal", bins=1),
        BY_CUE: sensegym.make_scheduler("conformal", bins=8),
    }

    def score(name: str, fraction: float, budget: float | None) -> sensegym.Result:
        return setup.evaluate(
            schedulers[name],
            TASK,
            budget,
            episodes=setup.size(750, 30),
            calibration_episodes=setup.size(200, 30),
            bound="bootstrap",
            env_kwargs={"checkpoint": CHECKPOINT, "tolerance": tolerance, "reset_fraction": fraction},
        )

    cases = [(fraction, budget) for fraction in FRACTIONS for budget in BUDGETS][: setup.size(None, 1)]
    bounds = {case: {name: score(name, *case).icv_u95 for name in schedulers} for case in cases}

    def gain(case: tuple[float, float], over: str) -> float:
        return bounds[case][over] - bounds[case][SPECTRAL]

    claims = [
        Claim.at_most(
            f"gain over {LABELS[CONFORMAL]}, at fraction {case[0]} and budget {case[1]:.2f}",
            PAPER_GAINS.get(case),
            gain(case, CONFORMAL),
            MARGIN,
        )
        for case in cases
    ]
    claims += [
        Claim.at_most(
            f"largest gain over {LABELS[name]}", None, max(gain(case, name) for case in cases), MARGIN
        )
        for name in (NO_RATE, BY_CUE)
    ]
    own_budget = score(SPECTRAL, FRACTIONS[0], None).budget
    claims.append(
        Claim.at_least("budget at its own threshold, fraction 0.5", "0.87 to 0.99", own_budget, 0.75)
    )

    def draw(figure: Figure) -> None:
        axis = figure.subplots()
        for index, name in enumerate(schedulers):
            places = np.arange(len(cases)) + (index - 2) / 6
            axis.bar(places, [each[name] for each in bounds.values()], 0.15, label=LABELS[name])
        axis.set_xticks(range(len(cases)), [f"fraction {case[0]}\nbudget {case[1]:.2f}" for case in cases])
        axis.set(ylabel="upper bound on ICV")
        figure.legend(loc="outside right center", frameon=False)

    rows = [[*case, *each.values()] for case, each in bounds.items()]
    return Findings(
        "When a sense leaves part of the error (the paper's experiment E0)",
        claims,
        draw,
        [Evidence("Upper bounds on ICV, on test tosses", ["fraction", "budget", *schedulers], rows, LABELS)],
        f"The tolerance is {tolerance:g}, and the measured growth rate is {rate:.3f}. "
        "At a given budget, drift-clock and conformal without the cue both sense periodically.",
        [
            paper.DEPARTURES[0],
            "We move each threshold as far as the budget needs. The paper limited that move, and reached "
            "neither budget at fraction 0.8, so those claims are ours.",
        ],
        about=ABOUT,
    )
