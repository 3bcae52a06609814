"""The distribution of the coming step's error given what has been seen, fitted to recorded episodes.

One logistic regression per error level gives the chance of exceeding it, and quantiles are read off between
the levels. A *surprise* is how far a sense's log residual exceeds what the other keys led one to expect.
Running means of the surprises are inputs too, so the law follows a lasting change. So is the history of
any `free_residual`. Each regression has a constant, a linear spline in each input, and the products of pairs.
"""

from typing import Any

import numpy as np
from scipy.special import logit

from sensegym.core.compiled import compiled
from sensegym.core.records import Recording
from sensegym.core.world import Observation
from sensegym.scheduling.parts.signals import DeliveryQueue, FreeResidualHistory, pair_residuals
from sensegym.stats.logistic import fit_logistic

HINGES = (0.25, 0.5, 0.75, 0.92)  # The quantiles of a key at which its effect may bend.
RANK_KNOTS = 256
HIGHEST_SHARE = 0.999  # A key other than the age counts as this quantile at most.

Columns = dict[str, np.ndarray]  # One number a row, by key.
Splines = dict[str, Any]  # Plain data, so that a policy can be saved.


def _compress(splines: Splines, columns: Columns) -> np.ndarray:
    """(keys, rows): sizes on a scale that is logarithmic above a small one; cues, of any unit, as ranks."""
    values = np.array([columns[key] for key in splines["keys"]], float)
    np.fmax(np.fmin(values, splines["highest"], out=values), splines["lowest"], out=values)
    np.log(values - splines["origins"], out=values)
    if "cue" in splines["keys"]:
        values[splines["keys"].index("cue")] = np.interp(columns["cue"], splines["cues"], splines["ranks"])
    return values


def fit_splines(sample: Columns) -> Splines:
    """For the age, and for each other key that varies in `sample`."""
    sample = {key: values for key, values in sample.items() if key == "age" or np.ptp(values) > 0}
    values = np.array(list(sample.values()), float)
    lowest, highest = np.quantile(values, [0, HIGHEST_SHARE], axis=1, keepdims=True)
    highest[list(sample).index("age")] = np.inf
    floors = np.minimum(lowest, 0)
    small = [[np.quantile(sizes[sizes > 0], 0.25)] for sizes in values - floors]
    splines = {"keys": list(sample), "lowest": lowest, "highest": highest, "origins": floors - small}
    if "cue" in sample:
        ordered = np.sort(sample["cue"])
        cues = np.unique(ordered[np.linspace(0, len(ordered) - 1, RANK_KNOTS).astype(int)])
        below, through = (np.searchsorted(ordered, cues, side) for side in ("left", "right"))
        splines |= {"cues": cues.astype(float), "ranks": (below + through) / (2 * len(ordered))}
    known = _compress(splines, sample)
    spreads = np.where(np.ptp(known, axis=1) > 0, known.std(axis=1), 1.0)
    hinges = np.quantile(known, HINGES, axis=1).T.copy()
    return splines | {"means": known.mean(axis=1), "spreads": spreads, "hinges": hinges}


@compiled
def _expand(values: np.ndarray, means: np.ndarray, spreads: np.ndarray, hinges: np.ndarray) -> np.ndarray:
    keys, rows = values.shape
    features = np.ones((1 + keys + hinges.size + keys * (keys - 1) // 2, rows))
    column = 1 + keys
    for key in range(keys):
        for row in range(rows):
            features[1 + key, row] = (values[key, row] - means[key]) / spreads[key]
        for hinge in hinges[key]:
            for row in range(rows):
                features[column, row] = max(values[key, row] - hinge, 0.0) / spreads[key]
            column += 1
        for other in range(key):
            for row in range(rows):
                features[column, row] = features[1 + key, row] * features[1 + other, row]
            column += 1
    return features


def spline_features(splines: Splines, columns: Columns) -> np.ndarray:
    """(rows, features)."""
    return _expand(_compress(splines, columns), splines["means"], splines["spreads"], splines["hinges"]).T


FORESEEN_KEYS = ("age", "motion", "cue", "uncertainty")  # Those that a task has, and that vary.
SURPRISE_RATES = {"recent surprise": 0.5, "lasting surprise": 0.15}  # The weight of the newest.
LEVELS = np.array([0.25, 0.5, 1.0, 2.0])  # Tolerances.
SMALLEST_ERROR, LARGEST_ERROR = 0.02, 10.0  # Tolerances, for surprises.
MOST_ROWS = 40_000
FLATTEST_SLOPE = 0.3  # The least fall in log odds from one level to the next.
LOG_ODDS_LIMIT = 30.0
# A distribution's shape: the log odds of a violation, then one over their fall across each gap of `LEVELS`.
SHAPE_KEYS = ("log odds", "low width", "middle width", "high width")
LOG_ODDS_KNOTS = np.r_[-LOG_ODDS_LIMIT, -20, -15, -12:8.0, 8, 12, 20, LOG_ODDS_LIMIT]
WIDTH_KNOTS = np.geomspace(0.5 / LOG_ODDS_LIMIT, 1 / FLATTEST_SLOPE, 9)
SHAPE_KNOTS = dict(zip(SHAPE_KEYS, [LOG_ODDS_KNOTS, WIDTH_KNOTS, WIDTH_KNOTS, WIDTH_KNOTS], strict=True))

ErrorLaw = dict[str, Any]  # Plain data, so that a policy can be saved.


def _log_error(errors: np.ndarray) -> np.ndarray:
    return np.log(np.fmin(errors, LARGEST_ERROR) + SMALLEST_ERROR)


class Inputs:
    """Call it once a step with a batch of observations, for the columns that the law reads."""

    def __init__(self, law: ErrorLaw, rows: int) -> None:
        self._law = law
        self._rates = np.array(list(SURPRISE_RATES.values()))[:, None]
        self._surprises = np.zeros((len(SURPRISE_RATES), rows))
        self._deliveries = DeliveryQueue(rows, law.get("delay", 0))
        self._free_history = FreeResidualHistory(rows)

    def reset(self, mask: np.ndarray) -> None:
        self._surprises[:, mask] = 0
        self._deliveries.reset(mask)
        self._free_history.reset(mask)

    def __call__(self, obs: Observation) -> Columns:
        columns = {key: obs[key][:, 0] for key in (*self._law["usual_splines"]["keys"], "residual")}
        expected = spline_features(self._law["usual_splines"], columns) @ self._law["usual_weights"]
        delivered, expected_at_request = self._deliveries.update(columns["age"], expected)
        surprise = _log_error(columns["residual"]) - expected_at_request
        np.add(self._surprises, self._rates * (surprise - self._surprises), self._surprises, where=delivered)
        if self._law.get("reads_free_residual"):
            columns |= zip(FreeResidualHistory.names, self._free_history(obs), strict=True)
        return columns | dict(zip(SURPRISE_RATES, np.exp(self._surprises), strict=True))


def fit_error_law(recording: Recording, last_age: int, delay: int = 0) -> tuple[ErrorLaw, Columns]:
    """The law of the steps up to `last_age`, and its inputs on every recorded step, flattened."""
    rows = np.flatnonzero(recording.running & (recording.obs["age"][..., 0] <= last_age))
    rows = np.random.default_rng(0).choice(rows, min(len(rows), MOST_ROWS), replace=False)
    errors = recording.error.ravel()[rows]
    foreseen = {key: recording.obs[key].ravel()[rows] for key in FORESEEN_KEYS if key in recording.obs}
    law: ErrorLaw = {
        "usual_splines": fit_splines(foreseen),
        "delay": delay,
        "reads_free_residual": "free_residual" in recording.obs,
    }
    features, residuals = spline_features(law["usual_splines"], foreseen), errors
    if delay:  # `errors` are those of `delay` steps after the request, so they exceed its residual.
        requested, residuals = (values.ravel()[rows] for values in pair_residuals(recording, delay))
        features, residuals = features[requested], residuals[requested]
    ridged = features.T @ features + np.eye(features.shape[1])
    law["usual_weights"] = np.linalg.solve(ridged, _log_error(residuals) @ features)

    inputs = Inputs(law, recording.running.shape[1])
    steps = [
        inputs({key: values[step] for key, values in recording.obs.items()})
        for step in range(len(recording.running))
    ]
    columns = {key: np.concatenate([step[key] for step in steps]) for key in steps[0]}
    sample = {key: values[rows] for key, values in columns.items()}
    law["splines"] = fit_splines(sample)
    features = spline_features(law["splines"], sample)
    by_level = [np.zeros(features.shape[1])]
    for level in LEVELS:
        by_level.append(fit_logistic(features, ~(errors <= level) * 1.0, by_level[-1], precision=0.1))
    return law | {"weights": np.array(by_level[1:])}, columns


def error_shapes(law: ErrorLaw, columns: Columns) -> Observation:
    """Each row's distribution, by `SHAPE_KEYS`."""
    log_odds = law["weights"] @ spline_features(law["splines"], columns).T
    log_odds = log_odds.clip(-LOG_ODDS_LIMIT, LOG_ODDS_LIMIT)
    widths = 1 / np.maximum(log_odds[:-1] - log_odds[1:], FLATTEST_SLOPE)
    # Single precision hides the rounding of the product, which varies from row to row, so ties stay ties.
    shapes = np.concatenate([log_odds[LEVELS == 1], widths], dtype=np.float32)
    return dict(zip(SHAPE_KEYS, shapes[..., None], strict=True))


def error_quantiles(shapes: Observation, tails: np.ndarray) -> np.ndarray:
    """(rows, tails): the errors that are exceeded with each chance in `tails`."""
    log_odds_at_one, *widths = (shapes[key] for key in SHAPE_KEYS)
    falls = 1 / np.hstack(widths)
    # The violation level is the one that matters, so it stays as fitted and the others give way.
    log_odds = -np.cumsum(np.pad(falls, ((0, 0), (1, 0))), axis=1)
    log_odds += log_odds_at_one - log_odds[:, LEVELS == 1]
    # How far each quantile lies through each gap between levels; the outer gaps go on for ever.
    through = (log_odds[:, None, :-1] - logit(tails)[:, None]) / falls[:, None]
    inner = len(LEVELS) - 2
    through = np.clip(through, [-np.inf] + [0] * inner, [1] * inner + [np.inf])
    return LEVELS[0] * np.exp(through @ np.diff(np.log(LEVELS)))
