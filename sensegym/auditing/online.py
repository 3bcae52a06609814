"""Violations under the gate (P5) and the exploitation of errors (P6), checked against real gym-pusht."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from scipy.stats import ks_2samp

from sensegym.auditing.batching import Job, in_order
from sensegym.auditing.closed_loop import HORIZON, Episode, Pilot, Plan, branch, driving, success_figures
from sensegym.auditing.fast_pusht import FastTable
from sensegym.auditing.interface import Checked
from sensegym.auditing.offline import ALPHA, MOVED, RESOLUTION, Figures, mean, median, mondrian_band
from sensegym.core.world import Observation
from sensegym.pusht.geometry import GOAL
from sensegym.stats.certificates import conformal_quantile
from sensegym.worldmodel.table import corner_errors

PLANS_PER_EPISODE = 4
# A round of the offline search gets as many rollouts as the closed loop spends in `HORIZON` steps.
OFFLINE_SEARCH: Figures = {"cost": "terminal-pose", "samples": 384, "iterations": 8, "elites": 24}
RACE_LANES = 3  # Its batches are large as they are.
SPREADS = (120, 120, 60, 60, 30, 15, 8, 4)  # Of each round's noise, in pixels.


@dataclass(frozen=True)
class Trials:
    """Closed-loop episodes, and a random sample of their plans, each played out open-loop for real."""

    episodes: list[Episode]
    abstained: float  # The share of all steps.
    executed: np.ndarray
    radius: np.ndarray
    pushed: np.ndarray  # Whether the pusher really touched the T.
    predicted: np.ndarray  # (plans, HORIZON + 1, 3) poses, from the present one on.
    true: np.ndarray

    @property
    def errors(self) -> np.ndarray:
        """Column 0 is the decoder's alone."""
        return corner_errors(self.predicted, self.true)

    @property
    def costs(self) -> np.ndarray:
        """The model's and the true ones. A plan's cost is its closest approach to the goal."""
        return corner_errors(np.array([self.predicted, self.true]), np.array(GOAL)).min(axis=2)

    @property
    def gaps(self) -> np.ndarray:
        """The paper's exploitability gap: how much dearer each plan was than the model said."""
        model_cost, true_cost = self.costs
        return np.maximum(true_cost - model_cost, 0)


def _trial(model: Checked, seed: int, widest: float, spare: FastTable) -> Job[tuple[Any, ...]]:
    pilot = Pilot(model, widest, seed=seed)
    episode = yield from driving(FastTable(model.pixels), seed, pilot.deciding)
    sampled = []
    for step in np.random.default_rng([seed, 1]).integers(len(pilot.plans), size=PLANS_PER_EPISODE):
        plan = pilot.plans[step]
        true, pushed = branch(spare, episode, step, plan.targets)
        sampled.append((plan.executed, plan.radius, pushed, plan.poses, true))
    return episode, [plan.executed for plan in pilot.plans], sampled


def run_trials(model: Checked, seeds: range, widest: float = math.inf) -> Trials:
    spare, title = (
        FastTable(),
        "Audit: calibrating the gates" if widest == math.inf else "Audit: planning under the gate",
    )
    trials = in_order([_trial(model, seed, widest, spare) for seed in seeds], title)
    episodes, decisions, sampled = zip(*trials, strict=True)
    columns = zip(*chain.from_iterable(sampled), strict=True)
    return Trials(list(episodes), 1 - float(np.concatenate(decisions).mean()), *map(np.array, columns))


def plan_band(trials: Trials, generator: np.random.Generator) -> Figures:
    """The Mondrian band again, calibrated and tested on the planner's own plans: the paper's step 3."""
    episode = np.arange(len(trials.true)) // PLANS_PER_EPISODE
    band = mondrian_band(episode, trials.predicted, trials.true, trials.pushed, generator)
    return {"plans": len(episode), "contact_rate": mean(trials.pushed), **band}


def gated_loop(model: Checked, calibration_seeds: range, test_seeds: range, tolerance: float) -> Figures:
    """Calibrate both gates on the planner's own plans, and then drive the test seeds under the first.

    The certificate gate executes a plan whose width is within the tolerance, and is violated if the T then
    strays further. Theorem 3's gate accepts a plan whose model cost, plus the calibrated exploitability gap,
    is within the tolerance, and is violated if the true cost is not.
    """
    fitted = run_trials(model, calibration_seeds)
    scale = conformal_quantile(np.maximum(fitted.errors.max(axis=1), RESOLUTION) / fitted.radius, ALPHA)
    gap = conformal_quantile(fitted.gaps, ALPHA)
    test = run_trials(model, test_seeds, tolerance / scale)
    strayed, widths = test.errors.max(axis=1), scale * test.radius
    model_cost, true_cost = test.costs
    accepted = model_cost + gap <= tolerance
    return {
        "plan_band": plan_band(fitted, np.random.default_rng(calibration_seeds.start)),
        "closed_loop": success_figures(test.episodes) | {"abstained": test.abstained},
        "certificate_gate": {
            "plans": len(widths),
            "executed": mean(test.executed),
            "violations": mean(test.executed & (strayed > tolerance)),
            "decoder_slack": mean(test.errors[:, 0] > tolerance),
            "median_width": median(widths),
            "coverage": mean(strayed <= widths),
        },
        "exploitability_gate": {
            "gap_quantile": gap,
            "mean_gap": mean(test.gaps),
            "median_model_cost": median(fitted.costs[0]),
            "shift": float(ks_2samp(fitted.gaps, test.gaps, method="asymp").statistic),
            "accepted": mean(accepted),
            "violations": mean(accepted & (true_cost > tolerance)),
            "largest_cost_error": float(np.abs(true_cost - model_cost).max()),
            "cost_range": float(np.ptp(true_cost)),
        },
    }


def _search(
    model: Checked, reading: Observation, goal: Any, horizon: int, seed: int
) -> Job[tuple[Pilot, list[Plan]]]:
    """The best plan after each round. A round refines the one before it."""
    plans: list[Plan] = []
    for index, spread in enumerate(SPREADS):
        settings: Figures = {"goal": goal, "horizon": horizon, "spread": spread, "seed": seed + index}
        pilot = Pilot(model, aim=1, **settings, **OFFLINE_SEARCH)
        pilot.planner.reset(reading["agent_vel"])
        if plans:
            pilot.planner.targets = np.roll(plans[-1].targets, 1, axis=0)  # The planner drops the first.
        plans.append((yield from pilot.proposing(reading)))
    return pilot, plans


def _race(model: Checked, episode: Episode, generator: np.random.Generator, tables: Any) -> Job[list[Any]]:
    """For the search's first and last round: the costs of one stretch, and the plan's distance from it."""
    table, spare = tables
    horizon = min(HORIZON, len(episode.actions))
    moves = corner_errors(episode.poses[horizon:], episode.poses[:-horizon])
    start = int(generator.choice(np.flatnonzero(moves >= min(MOVED, moves.max()))))
    goal, recorded = episode.poses[start + horizon], episode.actions[start : start + horizon]
    reading = table.replay(episode.seed, episode.actions[:start])
    pilot, plans = yield from _search(model, reading, goal, horizon, episode.seed)
    replay = yield from pilot.foreseeing(recorded)
    rows = []
    for plan in (plans[0], plans[-1]):
        true, _ = branch(spare, episode, start, plan.targets)
        costs = corner_errors(np.array([plan.poses[-1], replay.poses[-1], true[-1]]), goal)
        rows.append([*costs, np.linalg.norm(plan.targets - recorded, axis=1).mean()])
    return rows


def replay_gap(model: Checked, recordings: list[Episode], generator: np.random.Generator) -> Figures:
    """Ask the planner to reach the pose that a recorded stretch really reached, and score both by the model.

    The recorded actions have a true cost of zero, so no plan is really better. One that the model scores as
    better has exploited it. How far depends on the search, so there are figures for its first and last round.
    """
    tables = FastTable(model.pixels), FastTable()
    races = [_race(model, episode, generator, tables) for episode in recordings]
    usual, converged = np.stack(
        in_order(races, "Audit: comparing plans with recorded actions", RACE_LANES), axis=-1
    )
    return {"usual": _against_replay(*usual), "converged": _against_replay(*converged)}


def _against_replay(
    planned: np.ndarray, replayed: np.ndarray, true: np.ndarray, distance: np.ndarray
) -> Figures:
    return {
        "lead": median(replayed - planned),
        "planner_wins": mean(planned < replayed),
        "planned_model_cost": median(planned),
        "replayed_model_cost": median(replayed),
        "replay_gap": median(true),
        "action_distance": median(distance),
    }
