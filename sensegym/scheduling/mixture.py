"""What every model-based scheduler reads: a weighted mixture of error variances for the coming step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from sensegym.core.compiled import compiled
from sensegym.core.world import Knowledge, Observation
from sensegym.scheduling.parts.error_law import (
    SHAPE_KNOTS,
    ErrorLaw,
    Inputs,
    error_quantiles,
    error_shapes,
    fit_error_law,
)
from sensegym.scheduling.parts.rehearsal import Rehearsal
from sensegym.scheduling.parts.switch_model import SwitchModel
from sensegym.scheduling.scheduler import FittingData, Scheduler

# Plain data, so that a policy can be saved.
Grid = dict[str, Any]


def make_grid(knots: dict[str, np.ndarray], values: np.ndarray) -> Grid:
    """`values` has one axis per key of `knots`, whose entries must increase."""
    sizes = np.array([len(axis) for axis in knots.values()])
    padded = np.array([np.pad(axis, (0, sizes.max() - len(axis))) for axis in knots.values()], float)
    return {"keys": list(knots), "knots": padded, "sizes": sizes, "values": values.astype(float).ravel()}


@compiled
def _interpolate(points: np.ndarray, knots: np.ndarray, sizes: np.ndarray, values: np.ndarray) -> np.ndarray:
    results = np.empty(len(points))
    offsets, shares = np.empty(2 ** len(sizes), np.int64), np.empty(2 ** len(sizes))
    for row in range(len(points)):
        # The corners around the point; an axis on which it sits at a knot, or past the last, adds none.
        corners, offsets[0], shares[0] = 1, 0, 1.0
        for axis, size in enumerate(sizes):
            point, below, span = points[row, axis], 0, size
            while span > 1:
                half = span >> 1
                below += half * (knots[axis, below + half] <= point)
                span -= half
            for corner in range(corners):
                offsets[corner] = offsets[corner] * size + below
            if below + 1 < size and point > knots[axis, below]:
                share = (point - knots[axis, below]) / (knots[axis, below + 1] - knots[axis, below])
                for corner in range(corners):
                    offsets[corners + corner] = offsets[corner] + 1
                    shares[corners + corner] = shares[corner] * share
                    shares[corner] *= 1 - share
                corners *= 2
        # Summing differences keeps a flat region exactly flat, so that its ties stay ties.
        first, change = values[offsets[0]], 0.0
        for corner in range(1, corners):
            change += shares[corner] * (values[offsets[corner]] - first)
        results[row] = first + change
    return results


def look_up(grid: Grid, obs: Observation) -> np.ndarray:
    """Multilinear interpolation, one value per row. Beyond its knots a key counts as the nearest one."""
    points = np.concatenate([obs[key] for key in grid["keys"]], axis=1)
    return _interpolate(points, grid["knots"], grid["sizes"], grid["values"])


# Weights and variances, which broadcast to (..., branches). Variances are in tolerances², largest first.
Branches = tuple[np.ndarray, np.ndarray]
Objective = Callable[[np.ndarray, np.ndarray], np.ndarray]

# Even in log odds, and closest where a gate on the cue is likely to fall.
CUE_KNOTS = expit(np.r_[-np.inf, -12:-3:0.25, -3:2:0.04, 2:8:0.5, np.inf])
VARIANCE_KNOTS = np.geomspace(1e-12, 1e12, 256)
FITTED_WEIGHTS = np.array([0.005, 0.015, 0.05, 0.13, 0.2, 0.25, 0.35])
AGE_WEIGHTS = (0.0, 0.15, 0.3, 0.6, 1.2)
LONGEST_AGE = 100_000  # Where episodes have no fixed length.


def entropy(variances: np.ndarray) -> np.ndarray:
    """A Gaussian's, up to a constant."""
    return 0.5 * np.log(variances)


def _ages(every_one_to: int, ratio: float, last: int) -> np.ndarray:
    spaced = every_one_to * ratio ** np.arange(np.log(LONGEST_AGE) / np.log(ratio))
    return np.unique(np.minimum(np.append(np.arange(1, every_one_to), spaced.round()), last)).astype(int)


@dataclass(frozen=True)
class Mixture:
    """The branches at every point of a grid of keys, as one entry per knot of the first key."""

    knots: dict[str, np.ndarray]
    branches: Sequence[Branches]

    def tabulate(self, objective: Objective) -> Grid:
        """Reduce the branches to one number, which is kept from falling as a coast goes on."""
        values = np.array([objective(*np.broadcast_arrays(*branches)) for branches in self.branches])
        if "age" in self.knots:
            values = np.maximum.accumulate(values, list(self.knots).index("age"))
        return make_grid(self.knots, values)


def switch_mixture(model: SwitchModel, moment_matched: bool = False) -> Mixture:
    ages = _ages(64, 1.15, model.horizon)
    knots = {"age": ages, "cue": CUE_KNOTS}
    if moment_matched:
        return Mixture(
            knots, [(np.ones(1), row[:, None]) for row in model.moment_matched(CUE_KNOTS)[ages - 1]]
        )
    return Mixture(knots, [model.branches(CUE_KNOTS, age) for age in ages])


def shaped_mixture(moment_matched: bool = False) -> Mixture:
    """For each shape that a fitted law can take: slices of it, whose squared errors are their variances."""
    points = np.meshgrid(*SHAPE_KNOTS.values(), indexing="ij")
    shapes = {key: axis.reshape(-1, 1) for key, axis in zip(SHAPE_KNOTS, points, strict=True)}
    errors = error_quantiles(shapes, np.cumsum(FITTED_WEIGHTS) - FITTED_WEIGHTS / 2)
    variances = errors.reshape(*points[0].shape, -1) ** 2
    if moment_matched:
        return Mixture(SHAPE_KNOTS, [(np.ones(1), row[..., None]) for row in variances @ FITTED_WEIGHTS])
    return Mixture(SHAPE_KNOTS, [(FITTED_WEIGHTS, row) for row in variances])


def published_mixture(knowledge: Knowledge, moment_matched: bool = False) -> Mixture | None:
    """The task's own model, where it has one. `moment_matched` collapses it to a single variance."""
    if "switch_model" in knowledge:
        return switch_mixture(SwitchModel(**knowledge["switch_model"]), moment_matched)
    if key := knowledge.get("variance_key"):
        return Mixture(
            {key: VARIANCE_KNOTS}, [(np.ones(1), variance) for variance in VARIANCE_KNOTS[:, None]]
        )
    return None


class MixtureScheduler(Scheduler):
    """The base of `mb-eig`, `mb-cvar` and `mb-worst-case`, which reads a model of the coming error.

    That model is a weighted mixture of variances. A subclass gives only `objectives`, each of which turns a
    mixture into an urgency and is tabulated once. This module also has their type, `Objective`, and a
    Gaussian's `entropy`, which is half the log of its variance.

    The mixture comes from what the task publishes in its `knowledge`:

    | Key | Tasks | The mixture |
    |---|---|---|
    | `switch_model` | Switch and Linear, under full sensing | One branch per switch time, and one for none. |
    | `variance_key` | The carts | One branch, from that key. The three schedulers then coincide. |
    | Neither | All others | Seven quantile slices of the error, which are fitted. |

    The fit is one logistic regression per error level, on random sensing at the budget. It reads `age`,
    `motion`, `cue`, `residual` and any `uncertainty`. To follow a lasting change, it also reads two running
    means of how far the log residuals exceeded what was expected of the intervals that they measured. With
    free keys, it reads the history of `free_residual` too. Ages past a replay's `horizon` count as lost.

    A fitted mixture's urgency adds the log of the age, times a fitted weight from 0 to 1.2. Without that, it
    spends bursts of senses on hard moments, and lets the long intervals be violated. A published mixture
    keeps the paper's rule, which has no such term.

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> from sensegym.scheduling.mixture import MixtureScheduler
        >>> class MeanVariance(MixtureScheduler):
        ...     def objectives(self):
        ...         return [lambda weights, variances: np.sum(weights * variances, axis=-1)]
        >>> sensegym.evaluate(MeanVariance, "SenseGym/Switch-Coast-v0", 0.1, episodes=8).budget
        0.1
    """

    moment_matched = False
    grid: Grid
    law: ErrorLaw | None = None
    age_weight: float

    def objectives(self) -> Sequence[Objective]:
        """Functions from weights and variances, both (..., branches) and largest variance first, to (...)."""
        raise NotImplementedError

    def _grids(self, mixture: Mixture) -> list[Grid]:
        grids = map(mixture.tabulate, self.objectives())
        return list({grid["values"].round(9).tobytes(): grid for grid in grids}.values())

    def fit(self, budget: float | None, data: FittingData) -> None:
        """Tabulate the objectives, and keep the one that scores best on the fitting episodes."""
        if mixture := published_mixture(data.knowledge, self.moment_matched):
            self.law = None
            data.tune(self, grid=self._grids(mixture))
        else:
            self._fit_law(data)

    def _fit_law(self, data: FittingData) -> None:
        rehearsal = Rehearsal(data)
        self.last_age = data.knowledge.get("horizon") or LONGEST_AGE
        self.law, columns = fit_error_law(rehearsal.recording, self.last_age, data.knowledge.get("delay", 0))
        shapes, ages = error_shapes(self.law, columns), np.maximum(columns["age"], 1)  # 0 pads a recording.
        grids, scores = self._grids(shaped_mixture(self.moment_matched)), {}
        self.lost = max(float(grid["values"].max()) for grid in grids) + 1
        for index, grid in enumerate(grids):
            values = look_up(grid, shapes)
            for weight in AGE_WEIGHTS:
                urgencies = self._aged(values, ages, weight).reshape(rehearsal.recording.running.shape)
                scores[index, weight] = rehearsal.score(urgencies)
        index, weight = min(scores, key=scores.__getitem__)
        self.grid = grids[index]
        # A rehearsal underrates what bursts of senses cost, so the next weight up is played as well.
        data.tune(self, age_weight=AGE_WEIGHTS[AGE_WEIGHTS.index(weight) :][:2])

    def _aged(self, values: np.ndarray, ages: np.ndarray, weight: float) -> np.ndarray:
        # Past a replay's horizon the model predicts nothing at all.
        return np.where(ages > self.last_age, self.lost, values) + weight * np.log(ages)

    def reset(self, mask: np.ndarray) -> None:
        """Forget the recent residuals of the rows that start an episode."""
        if self.law:
            if mask.all():
                self._inputs = Inputs(self.law, len(mask))
            self._inputs.reset(mask)

    def urgency(self, obs: Observation) -> np.ndarray:
        """The chosen objective of each row's mixture."""
        if not self.law:
            return look_up(self.grid, obs)
        values = look_up(self.grid, error_shapes(self.law, self._inputs(obs)))
        return self._aged(values, obs["age"][:, 0], self.age_weight)
