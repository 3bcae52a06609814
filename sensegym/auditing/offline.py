"""The decoder's error (P1), contact selectivity (P2) and the bands' coverage (P3), on held-out episodes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sensegym.auditing.fast_pusht import FastTable
from sensegym.auditing.interface import Checked
from sensegym.models.nested import concatenate_rows
from sensegym.pusht.geometry import corners
from sensegym.stats.certificates import conformal_points_needed, conformal_quantile
from sensegym.worldmodel.corpus import Corpus, record_episode
from sensegym.worldmodel.table import corner_errors, stack

ALPHA = 0.1
HORIZONS = (4, 8, 16)
RESOLUTION = 0.01  # Pixels. Anything less counts as this much, so that no ratio divides by zero.
MOVED = 1.0  # Pixels.
SPLITS = 20
LABELS = {"pusher": "pushed", "n_contacts": "flagged"}

Figures = dict[str, Any]


@dataclass(frozen=True)
class Windows:
    """Every stretch of `HORIZONS[-1]` steps, as (windows, steps + 1, ...) or (windows, steps) arrays."""

    episode: np.ndarray
    start: np.ndarray
    radii: dict[int, np.ndarray]  # The head's, if there is one, for each horizon.
    predicted: np.ndarray
    true: np.ndarray
    contact: dict[str, np.ndarray]


def predict_windows(model: Checked, corpus: Corpus) -> Windows:
    episodes, steps, _ = corpus["action"].shape
    episode, start = np.indices((episodes, steps - HORIZONS[-1] + 1)).reshape(2, -1)
    rows, times = episode[:, None], start[:, None] + np.arange(HORIZONS[-1] + 1)
    readings = {key: array[episode, start] for key, array in corpus.items()}
    latents = model.roll_out(model.encode(readings), corpus["action"][rows, times[:, :-1]])
    radii = {horizon: model.radius(latents[:, : horizon + 1]) for horizon in HORIZONS if model.has_head}
    contact = {label: corpus[key][rows, times[:, :-1]] for label, key in LABELS.items()}
    return Windows(episode, start, radii, model.decode(latents), corpus["block_pose"][rows, times], contact)


def held_out_windows(model: Checked, episodes: Iterable[int], seed: int) -> Windows:
    """Record and predict one episode of the corpus at a time, so that no frames or latents pile up."""
    table, parts = FastTable(model.pixels), []
    for index, episode in enumerate(episodes):
        windows = predict_windows(model, stack([record_episode(table, episode, seed)]))
        parts.append(vars(windows) | {"episode": windows.episode + index})
    return Windows(**concatenate_rows(parts))


def median(values: np.ndarray) -> float | None:
    return float(np.median(values)) if len(values) else None


def mean(values: np.ndarray) -> float | None:
    return float(np.mean(values)) if len(values) else None


def decoder_floor(windows: Windows) -> Figures:
    decoded, true = windows.predicted[:, 0], windows.true[:, 0]
    errors = corner_errors(decoded, true)
    return {
        "corner_median": median(errors),
        "corner_p90": float(np.quantile(errors, 0.9)),
        "corner_p99": float(np.quantile(errors, 0.99)),
        "position_median": median(np.linalg.norm(decoded[:, :2] - true[:, :2], axis=1)),
    }


def _selectivity(moves: np.ndarray, contact: np.ndarray) -> Figures:
    lengths = np.linalg.norm(moves, axis=1)
    touching, free = median(lengths[contact]) or 0.0, median(lengths[~contact]) or 0.0
    return {
        "selectivity": max(touching, RESOLUTION) / max(free, RESOLUTION),
        "contact_median": touching,
        "free_median": free,
    }


def _skill(predicted: np.ndarray, true: np.ndarray) -> float | None:
    """The share of the error of "the T stays still" that the prediction removes, at each step's worst point.

    The moves are (steps, points, 2).
    """
    still, error = (np.linalg.norm(moves, axis=2).max(axis=1).sum() for moves in (true, predicted - true))
    return float(1 - error / still) if still else None


def contact_selectivity(windows: Windows) -> Figures:
    """By each label of contact, how the T's predicted and true one-step moves differ from its free ones."""
    predicted, true = (poses[:, 1, :2] - poses[:, 0, :2] for poses in (windows.predicted, windows.true))
    predicted_corners, true_corners = (
        corners(poses[:, 1]) - corners(poses[:, 0]) for poses in (windows.predicted, windows.true)
    )
    figures = {}
    for label, steps in windows.contact.items():
        contact = steps[:, 0]
        figures[label] = {
            "contact_rate": mean(contact),
            "model": _selectivity(predicted, contact),
            "truth": _selectivity(true, contact),
            "contact_skill": _skill(predicted[contact, None], true[contact, None]),
            "corner_skill": _skill(predicted_corners[contact], true_corners[contact]),
            "free_skill": _skill(predicted[~contact, None], true[~contact, None]),
        }
    return figures


def mode_errors(windows: Windows) -> Figures:
    """Theorem 5's terms, with a predicted move read as a prediction of contact."""
    predicted, true = (corner_errors(poses[:, 1], poses[:, 0]) for poses in (windows.predicted, windows.true))
    errors, contact = (
        corner_errors(windows.predicted[:, 1], windows.true[:, 1]),
        windows.contact["pusher"][:, 0],
    )
    return {
        "misclassified": mean((predicted > RESOLUTION) != contact),
        "separation": float(true.max()),
        "worse_mode_error": max(mean(errors[contact]) or 0.0, mean(errors[~contact]) or 0.0),
    }


def _quantile(scores: np.ndarray, everyone: np.ndarray) -> float:
    """A stratum too thin for a bound of its own takes the worst score of all."""
    enough = len(scores) >= conformal_points_needed(ALPHA)
    return conformal_quantile(scores, ALPHA) if enough else float(everyone.max())


def _calibrate(
    errors: np.ndarray, strata: np.ndarray, scale: np.ndarray, fit: np.ndarray, contact: np.ndarray
) -> Figures:
    """Bound each window's (steps,) errors by q * scale * w_h, with w_h measured and one q per stratum."""
    means = errors[fit].mean(axis=0)
    weights = np.maximum(means, RESOLUTION) / max(means[0], RESOLUTION)
    scores = (np.maximum(errors, RESOLUTION) / weights).max(axis=1) / scale
    free, moving = (_quantile(scores[fit & (strata == mode)], scores[fit]) for mode in (False, True))
    bounds = np.where(strata, moving, free)
    covered, widths = scores <= bounds, bounds * scale * weights[-1]
    return {
        "coverage": mean(covered[~fit]),
        "contact_coverage": mean(covered[~fit & contact]),
        "width": mean(widths[~fit]),
        "contact_width": mean(widths[~fit & contact]),
        "free_width": mean(widths[~fit & ~contact]),
        "horizon_weight": float(weights[-1]),
    }


def _average(runs: list[Figures]) -> Figures:
    return {key: mean(np.array([run[key] for run in runs if run[key] is not None])) for key in runs[0]}


def random_halves(episode: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
    """Each half calibrates for the other in turn, so that a lucky half is offset by an unlucky one."""
    count = episode.max() + 1
    halves = [generator.permutation(count)[episode] < count // 2 for _ in range(SPLITS // 2)]
    return [*halves, *(~half for half in halves)]


def chronological_split(windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """The windows that lie within either half of their episode, and those within the first."""
    middle = (windows.start.max() + HORIZONS[-1]) // 2
    early = windows.start <= middle - HORIZONS[-1]
    return early | (windows.start >= middle), early


def _errors_and_moves(predicted: np.ndarray, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each step, how far the predicted T is from the true one, and from its own start."""
    steps = range(1, predicted.shape[1])
    errors = [corner_errors(predicted[:, step], true[:, step]) for step in steps]
    moves = [corner_errors(predicted[:, step], predicted[:, 0]) for step in steps]
    return np.column_stack(errors), np.column_stack(moves)


def mondrian_band(
    episode: np.ndarray,
    predicted: np.ndarray,
    true: np.ndarray,
    contact: np.ndarray,
    generator: np.random.Generator,
) -> Figures:
    """The Mondrian band of any (paths, steps + 1, 3) poses, on random halves of their episodes."""
    errors, moves = _errors_and_moves(predicted, true)
    strata, ones = moves.max(axis=1) > MOVED, np.ones(len(errors))
    return _average(
        [_calibrate(errors, strata, ones, fit, contact) for fit in random_halves(episode, generator)]
    )


def conformal_bands(windows: Windows, generator: np.random.Generator) -> list[Figures]:
    """Widths and coverage for each horizon, method and way of splitting.

    The random split halves the episodes. The chronological one calibrates on the first half of each episode,
    and tests on the second.
    """
    everything, (apart, early) = np.ones(len(windows.start), bool), chronological_split(windows)
    splits = {
        "random": (everything, random_halves(windows.episode, generator)),
        "chronological": (apart, [early]),
    }
    errors, moves = _errors_and_moves(windows.predicted, windows.true)
    rows = []
    for horizon in HORIZONS:
        contact, ones = windows.contact["pusher"][:, :horizon].max(axis=1), np.ones(len(errors))
        methods = {"split": (everything, ones), "mondrian": (moves[:, :horizon].max(axis=1) > MOVED, ones)}
        if windows.radii:
            methods["head"] = (methods["mondrian"][0], windows.radii[horizon])
        for method, (strata, scale) in methods.items():
            for split, (used, fits) in splits.items():
                data = errors[used, :horizon], strata[used], scale[used]
                runs = [_calibrate(*data, fit[used], contact[used]) for fit in fits]
                rows.append({"horizon": horizon, "method": method, "split": split, **_average(runs)})
    return rows
