import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

import sensegym
from sensegym.toolkit import (
    DEFAULT_ALPHA,
    Intervals,
    check_count,
    check_level,
    conformal_risk,
    quantile_edges,
    record_windows,
)

BIN_COUNTS, UNCERTAINTY_BIN_COUNTS = (1, 8, 16), (1, 2, 4)
CERTIFIED_BINS = 4
LEVEL_SHARES = np.linspace(0.1, 1, 10)
WINDOW_PERIODS = 3  # A fitting window's length, in mean sensing periods.


def risk_table(windows: Intervals, edges: np.ndarray) -> np.ndarray:
    """(bins, horizon): the level at which each bin's conformal bound holds through h coasting steps."""
    bins, horizon = np.searchsorted(edges, windows.cue), max(int(windows.coasted.max()), 1)
    members = [bins == index for index in range(len(edges) + 1)]
    return np.array(
        [conformal_risk(windows.first_violation[m], windows.cluster[m], horizon) for m in members]
    )


def record_visible_windows(data: sensegym.FittingData, horizon: int | None = None) -> Intervals:
    windows = data.windows(horizon)
    return replace(windows, cue=windows.visible_cue)


def fit_risk_tables(
    data: sensegym.FittingData, windows: Intervals, binnings: list[np.ndarray], delay: int
) -> list[np.ndarray]:
    """A `risk_table` for each binning, by the cue that is visible at each age.

    Through age `delay` that is the cue of `windows`, which an earlier sense delivered.
    """
    tables = [risk_table(windows, edges) for edges in binnings]
    horizon = tables[0].shape[1]
    if 0 < delay < horizon and np.ptp(windows.cue) > 0:
        aligned_windows = record_windows(data, horizon)
        for table, edges in zip(tables, binnings, strict=True):
            aligned_table = risk_table(aligned_windows, edges)
            table[:, delay : aligned_table.shape[1]] = aligned_table[:, delay:]
    return tables


def budget_tables(risks: np.ndarray) -> list[np.ndarray]:
    """Two ways to give each bin its own level: by an interval's violated steps, or by their increase."""
    violated_steps = risks * np.arange(2, risks.shape[1] + 2)
    added = np.array([isotonic_regression(row).x for row in np.diff(violated_steps, prepend=0)])
    return [violated_steps, added] if len(risks) > 1 else [violated_steps]


def uncertainty_windows(data: sensegym.FittingData, horizon: int) -> Intervals:
    """Windows of coasting, with the model's uncertainty on their first step in place of the cue."""
    steps = data.rollout(data.periodic(horizon), keys=["uncertainty"])
    opening = steps.running & (steps.obs["age"][..., 0] == 1)
    return replace(steps.intervals(), cue=steps.obs["uncertainty"][..., 0].T[opening.T])


@sensegym.register_scheduler("conformal")
class Conformal(sensegym.CertifiedClock):
    """Coasts while a conformal bound on the error holds, with one deadline for each range of the cue.

    The bound is on the running maximum of the error, with episodes as the unit. It holds only on average, so
    to be certified the level is lowered until it passes the same test as every certificate. At a budget each
    range gets its own level. Where the cue never varies, a budget's ranges are of the model's `uncertainty`
    on an interval's first step.

    Args:
        alpha: The level at which it is certified when no budget is given.
        bins: The number of ranges: 1 is plain split conformal, and more is the Mondrian form. By default it
            is 4 when certified, and fitted at a budget, up to 16.
    """

    key = "cue"

    def __init__(self, alpha: float = DEFAULT_ALPHA, bins: int | None = None) -> None:
        self.alpha = check_level("alpha", alpha)
        self.bins = bins if bins is None else check_count("bins", bins)
        self.clock: dict[str, Any] = {}

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        self.key, delay = "cue", data.knowledge.get("delay", 0)
        if budget is None:
            windows = record_visible_windows(data)
            edges = quantile_edges(windows.cue, self.bins or CERTIFIED_BINS)
            self.clock = {"edges": edges, "table": fit_risk_tables(data, windows, [edges], delay)[0]}
            return
        horizon = math.ceil(WINDOW_PERIODS / budget)
        windows, counts = record_visible_windows(data, horizon), BIN_COUNTS
        if np.ptp(windows.cue) == 0 and "uncertainty" in getattr(data.observation_space, "spaces", ()):
            # Shorter windows, since a long coast leaves a model unsure of where the next one starts.
            self.key, windows = "uncertainty", uncertainty_windows(data, math.ceil(horizon / 2))
            counts, delay = UNCERTAINTY_BIN_COUNTS, 0  # The uncertainty is never delayed.
        binnings = [quantile_edges(windows.cue, count) for count in ([self.bins] if self.bins else counts)]
        binnings = list({len(edges): edges for edges in binnings}.values())
        clocks = [
            {"edges": edges, "table": table}
            for edges, risks in zip(binnings, fit_risk_tables(data, windows, binnings, delay), strict=True)
            for table in budget_tables(risks)
        ]
        tuner = data if self.key == "cue" else sensegym.Rehearsal(data, lasting=True)
        tuner.tune(self, clock=clocks)

    def certify(self, data: sensegym.FittingData) -> float:
        # Deployed intervals need not start as the windows did, so the level is checked in closed loop.
        return data.certified_level(self, np.nextafter(self.alpha * LEVEL_SHARES, 1))

    def reset(self, mask: np.ndarray) -> None:
        if mask.all():
            self._opening = np.zeros(len(mask), np.float32)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        table, age = self.clock["table"], obs["age"][:, 0].astype(int)
        horizon = table.shape[1]
        signal = obs[self.key][:, 0]
        if self.key != "cue":  # Unlike a cue, it moves on during a coast.
            signal = self._opening = np.where(age == 1, signal, self._opening)
        known = table[np.searchsorted(self.clock["edges"], signal), np.minimum(age, horizon) - 1]
        # Nothing is known past the windows, so a sense there outranks every other.
        return np.where(age > horizon, horizon + age, known)
