"""Stage 2A of the sensing-clocks paper: scheduling by the average case neglects rare events."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

import sensegym
from sensegym.core.seeds import Split
from sensegym.evaluation.scoring import cluster_ratio
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.report.plots import line_styles
from sensegym.stats.bounds import bootstrap_bound, ratio_influence
from sensegym.tasks.switch_optimum import bayes_frontier

from _recording import record_policy

TASK = "SenseGym/Switch-Coast-v0"
PAPER_EPISODES = 140  # These give Eq-spec about the 601 eventful intervals that the paper reports.
PAPER_BOUNDS = {  # Overall and eventful.
    "eq-spec": (0.042, 0.163),
    "mb-eig": (0.062, 0.364),
    "uniform": (0.131, 0.715),
    "mb-cvar": (0.045, 0.165),
    "mb-worst-case": (0.040, 0.169),
}
PAPER_EXCLUDED, PAPER_ADMITTED = 92, 509
SETTINGS: dict[str, dict[str, Any]] = {"mb-cvar": {"tail": 0.3}, "mb-worst-case": {"least_weight": 0.011}}
FITTED = "the task was fitted to it"
PAPER_ALPHA = 0.1
MULTIPLES = (1, 1.25, 1.5, 1.75, 2, 3)
FRONTIER_BUDGETS = (0.03, 0.045, 0.068, 0.1)
ABOUT = (
    "On the Switch task, a rare event makes the error grow fast. eq-spec judges each interval safe or risky "
    "from the cue, and the other schedulers are given its budget. ICV is the share of violated intervals, "
    "and its upper bound is at 95% confidence. Event ICV counts only the intervals that the event struck. "
    "The optimum is the best possible weighted ICV."
)


def run(name: str, budget: float, episodes: int, setup: Setup, **settings: Any) -> sensegym.Result:
    scheduler = sensegym.make_scheduler(name, **SETTINGS.get(name, {}) | settings)
    return setup.evaluate(scheduler, TASK, budget, episodes=episodes)


def bound_claims(result: sensegym.Result) -> list[Claim]:
    """U95 depends on the sample size, so take it on batches of the paper's size, and allow two deviations."""
    claims = []
    for share, paper in zip(("icv", "eventful_icv"), PAPER_BOUNDS[result.scheduler], strict=True):
        ratio = cluster_ratio(result.per_episode, share, adjusted=False)
        batches = (column.reshape(-1, PAPER_EPISODES) for column in ratio)
        bounds = np.array(list(map(bootstrap_bound, *batches, strict=True)))
        what = f"{result.scheduler}: upper bound on {'ICV' if share == 'icv' else 'event ICV'}"
        claims.append(Claim.near(what, paper, bounds.mean(), 2 * bounds.std(ddof=1)).by_construction(FITTED))
    return claims


def exclusion_claims(clock: sensegym.Policy, setup: Setup) -> list[Claim]:
    """Each share may differ from the paper's by two standard errors at the paper's counts."""

    def claim(what: str, paper: float, outcomes: np.ndarray, count: int) -> Claim:
        share = outcomes.mean()
        return Claim.near(what, paper, share, 2 * np.sqrt(share * (1 - share) / count)).by_construction(
            FITTED
        )

    intervals = record_policy(clock, TASK, Split.TEST, setup.size(4000, 140), setup.seed).intervals()
    excluded = intervals.cue[intervals.eventful] < vars(clock.scheduler)["clock"]["admission"]
    violated = np.isfinite(intervals.first_violation[intervals.eventful])
    total = PAPER_EXCLUDED + PAPER_ADMITTED
    return [
        claim("eq-spec: share of events in intervals judged safe", PAPER_EXCLUDED / total, excluded, total),
        claim("eq-spec: event ICV where judged safe", 0.75, violated[excluded], PAPER_EXCLUDED),
        claim("eq-spec: event ICV where judged risky", 0.031, violated[~excluded], PAPER_ADMITTED),
    ]


def errors_above(result: sensegym.Result, optimum: float) -> float:
    error = np.linalg.norm(ratio_influence(*cluster_ratio(result.per_episode)))
    return float((result.weighted_icv - optimum) / error)


def event_icv(result: sensegym.Result) -> float:
    return result.eventful_icv or 0.0


def study(setup: Setup) -> Findings:
    episodes, few = PAPER_EPISODES * setup.size(30, 2), setup.size(500, 32)
    clock = sensegym.calibrate(
        "eq-spec", TASK, episodes=setup.size(2000, 200), seed=setup.seed, watchdog=False
    )
    certified = setup.evaluate(clock, TASK, episodes=episodes)
    budget = certified.budget
    matched = {"eq-spec": certified} | {
        name: run(name, budget, episodes, setup) for name in list(PAPER_BOUNDS)[1:]
    }
    stricter = setup.evaluate(sensegym.make_scheduler("eq-spec", alpha=PAPER_ALPHA), TASK, episodes=2 * few)
    diagnostics = {
        f"eq-spec at level {PAPER_ALPHA}": stricter,
        "mb-cvar, tail=0.05": run("mb-cvar", budget, 2 * few, setup, tail=0.05),
        "mb-eig, moment_matched=True": run("mb-eig", budget, 2 * few, setup, moment_matched=True),
    }
    event_icvs = [
        event_icv(matched["mb-eig"]),
        *(event_icv(run("mb-eig", m * budget, few, setup)) for m in MULTIPLES[1:]),
    ]
    recovery = float(
        np.interp(-event_icv(certified), np.maximum.accumulate(np.negative(event_icvs)), MULTIPLES)
    )
    budgets = setup.size(FRONTIER_BUDGETS, FRONTIER_BUDGETS[2:3])
    curves = {name: [run(name, point, few, setup) for point in budgets] for name in PAPER_BOUNDS}
    optima = bayes_frontier(budgets)
    lowest = min(min(map(errors_above, curve, optima, strict=True)) for curve in curves.values())

    def draw(figure: Figure) -> None:
        figure.set_size_inches(11, 3.6)
        bars, recovering, frontier = figure.subplots(1, 3)
        places = np.arange(len(matched))
        bars.barh(
            places - 0.2, [paper for _, paper in PAPER_BOUNDS.values()], 0.4, color="grey", label="paper"
        )
        bars.barh(places + 0.2, [claim.measured for claim in bounds[1::2]], 0.4, label="measured")
        bars.set(
            yticks=places, yticklabels=list(matched), xlabel="upper bound on event ICV", title="rare events"
        )
        bars.invert_yaxis()
        recovering.plot(MULTIPLES, event_icvs, "o-", label="mb-eig")
        recovering.axhline(event_icv(certified), color="black", linestyle=":", label="eq-spec at 1")
        recovering.set(xlabel="multiple of eq-spec's budget", ylabel="event ICV", title="catching up")
        grid = np.linspace(0.025, 0.105, 30)
        frontier.fill_between(grid, bayes_frontier(grid), color="0.88", label="below the optimum")
        for name, curve in curves.items():
            scores, style = [result.weighted_icv for result in curve], line_styles(curves)[name]
            frontier.plot(budgets, scores, label=name, markersize=4, linewidth=1, **style)
        frontier.set(xlabel="budget", ylabel="weighted ICV", yscale="log", title="the ranked score")
        for axis in figure.axes:
            axis.legend(fontsize=8, loc="lower left" if axis is frontier else "upper right")

    bounds = [claim for result in matched.values() for claim in bound_claims(result)]
    gap = event_icv(matched["mb-eig"]) - event_icv(certified)
    rows = [
        [name, result.budget, result.icv, result.eventful_icv, result.weighted_icv]
        for name, result in (matched | diagnostics).items()
    ]
    rows.append(["optimum", budget, None, None, bayes_frontier([budget])[0]])
    return Findings(
        "Protection against rare events (the paper's stage 2A)",
        [
            Claim.near("eq-spec: budget at its own threshold", 0.068, budget, 0.001).by_construction(FITTED),
            *bounds,
            Claim.at_least("event ICV, mb-eig minus eq-spec", 0.2, gap, 0.1).by_construction(FITTED),
            *exclusion_claims(clock, setup),
            Claim.at_least("multiple of the budget at which mb-eig catches up", 3, recovery, 2.5),
            Claim.at_least("best score minus the optimum, in standard errors", None, lowest, -3),
        ],
        draw,
        [Evidence("Scores", ["scheduler", "budget", "ICV", "eventful ICV", "weighted ICV"], rows)],
        departures=[
            "The task's constants and mb-cvar's setting tail=0.3 were fitted to the paper's tables.",
            f"eq-spec runs at level 0.15, the paper's limit for validity. The paper aims for {PAPER_ALPHA}.",
            "mb-worst-case ignores chances below 0.011, the cue below which eq-spec judges an interval safe.",
        ],
        about=ABOUT,
    )
