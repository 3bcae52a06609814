import math
from typing import Any

import numpy as np

import sensegym
from sensegym.toolkit import (
    VALIDITY_LINE,
    Intervals,
    SwitchModel,
    check_level,
    conformal_risk,
    record_windows,
    union_deadline,
    variance_path,
)

ALPHA_MODES = (0.05, 0.3)  # The first is the paper's.
SCALES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)  # Of both intervals.


def admission_rule(windows: Intervals, alpha_mode: float) -> dict[str, Any]:
    """A cue may warn by being high or by being low. With no risky interval, every cue is admitted."""
    risky = windows.cue[windows.risky]
    if not len(risky):
        return {"direction": 1, "admission": -math.inf}
    direction = 1 if risky.mean() >= windows.cue.mean() else -1
    return {"direction": direction, "admission": np.quantile(direction * risky, alpha_mode, method="lower")}


def admits(clock: dict[str, Any], cues: np.ndarray) -> np.ndarray:
    return clock["direction"] * cues >= clock["admission"]


def measured_deadline(windows: Intervals, rows: np.ndarray, alpha: float) -> int:
    rows = rows if rows.any() else ~rows  # A side that never occurred takes the other's deadline.
    risks = conformal_risk(windows.first_violation[rows], windows.cluster[rows], windows.coasted.max())
    return int(np.count_nonzero(risks <= alpha))


@sensegym.register_scheduler("eq-spec")
class EqSpec(sensegym.CertifiedClock):
    """Keeps a short deadline after a cue that warns of risk, and a long one otherwise.

    This is the clock of the sensing-clocks paper. Each deadline holds the chance of a violation to `alpha`:
    by a union bound where the task publishes a switch model (4 and 19 steps on Switch), and by measurement
    elsewhere. Where a task has no true risk label, the violated intervals count as risky. A budget scales
    both intervals by one factor, though never past a replay's horizon.

    Args:
        alpha: The level at which it is certified when no budget is given.
        alpha_mode: The share of the risky intervals whose cue may fail to warn. By default it is the paper's
            0.05; at a budget without a switch model it is fitted, 0.05 or 0.3.
    """

    def __init__(self, alpha: float = VALIDITY_LINE, alpha_mode: float | None = None) -> None:
        self.alpha = check_level("alpha", alpha)
        self.alpha_modes = ALPHA_MODES if alpha_mode is None else (check_level("alpha_mode", alpha_mode),)
        self.clock: dict[str, Any] = {}

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        self.horizon = data.knowledge.get("horizon", math.inf)
        intervals = record_windows(data, math.ceil(1 / data.budget))
        clocks = [admission_rule(intervals, alpha_mode) for alpha_mode in self.alpha_modes]
        if "switch_model" in data.knowledge:
            model = SwitchModel(**data.knowledge["switch_model"])
            growths = model.growth, model.expansive_growth
            paths = [variance_path(growth, model.noise, model.horizon) for growth in growths]
            self.clock = clocks[0] | {"deadlines": [union_deadline(path, self.alpha) for path in paths]}
            return
        windows = record_windows(data)
        for clock in clocks:
            admitted = admits(clock, windows.cue)
            clock["deadlines"] = [
                measured_deadline(windows, rows, self.alpha) for rows in (~admitted, admitted)
            ]
        data.tune(self, clock=clocks if budget and clocks[0] != clocks[-1] else clocks[:1])

    def certify(self, data: sensegym.FittingData) -> float:
        return data.certified_level(self, SCALES)

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        (long, short), age = self.clock["deadlines"], obs["age"][:, 0]
        period = np.where(admits(self.clock, obs["cue"][:, 0]), short + 1.0, long + 1.0)
        return np.where(age > self.horizon, age, age / period)
