"""Distances between rows of coordinates: the error's metric, and distances in units of the typical step."""

import math
from dataclasses import dataclass, field

import numpy as np

from sensegym.datasets.names import ANGLE, LATITUDE, LONGITUDE, QUATERNION, named, quantities, stem

EARTH_RADIUS = 6_371_008.8  # The mean, in metres.
WRAP = 0.75  # A jump of this share of a turn is a wrap.
UNIT_LENGTH = 0.02  # How far a quaternion's squared length may be from 1.
SAMPLE, MAX_COLUMNS = 20_000, 64
FEW_MOVES = 32  # Data with no more kinds of step is discrete.


@dataclass
class Metric:
    """Euclidean, except in the columns listed here."""

    periods: dict[int, float] = field(default_factory=dict)  # Where each angle wraps.
    quaternions: list[list[int]] = field(default_factory=list)
    places: list[tuple[int, int, float]] = field(default_factory=list)  # Latitude, longitude, radians a unit.

    def parts(self, beliefs: np.ndarray, truths: np.ndarray) -> np.ndarray:
        """(rows, columns), whose squares add up to the squared distance."""
        parts = (beliefs - truths).reshape(len(beliefs), -1)
        for column, period in self.periods.items():
            parts[:, column] -= period * np.round(parts[:, column] / period)
        for columns in self.quaternions:
            first, second = _unit(beliefs[:, columns]), _unit(truths[:, columns])
            chord = np.minimum(_lengths(first - second), _lengths(first + second))
            parts[:, columns] = 0
            parts[:, columns[0]] = 4 * np.arcsin(chord / 2)  # The angle of the turn between them.
        for north, east, radians in self.places:  # The two terms of the haversine.
            narrowing = np.abs(np.cos(radians * beliefs[:, north]) * np.cos(radians * truths[:, north]))
            parts[:, [north, east]] = 2 * EARTH_RADIUS * np.sin(radians * parts[:, [north, east]] / 2)
            parts[:, east] *= np.sqrt(narrowing)
        return parts

    def __call__(self, beliefs: np.ndarray, truths: np.ndarray) -> np.ndarray:
        return _lengths(self.parts(beliefs, truths))

    def label(self, column: int, names: list[str]) -> str:
        """What a column of `parts` stands for."""
        columns = next((columns for columns in self.quaternions if column in columns), [column])
        return " ".join(names[index] if names else f"coordinate {index + 1}" for index in columns)

    def align_signs(self, values: np.ndarray, ends: np.ndarray) -> None:
        """Give each quaternion the sign nearer to the row before, in place, so that models see no flip."""
        lengths = np.diff(ends, prepend=0)
        for columns in self.quaternions:
            rows = values[:, columns]
            flips = np.einsum("ij,ij->i", rows[1:], rows[:-1]) < 0
            flipped = np.logical_xor.accumulate(np.append(False, flips))
            flipped ^= np.repeat(flipped[ends - lengths], lengths)
            values[:, columns] = np.where(flipped[:, None], -rows, rows) + 0.0


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / _lengths(rows)[:, None]


def _is_attitude(rows: np.ndarray) -> bool:
    return rows.shape[1] == 4 and np.mean(np.abs(_lengths(rows) ** 2 - 1) < UNIT_LENGTH) > 0.5


def _period(column: np.ndarray, ends: np.ndarray) -> tuple[float, int, int]:
    """A full turn in the column's unit; how often it jumps by nearly one, and by about half of one."""
    low, high = float(column.min()), float(column.max())
    period = 2 * math.pi if max(-low, high) <= 2.002 * math.pi else 360.0
    if not WRAP * period < high - low <= 1.001 * period:
        return period, 0, 0
    jumps = np.delete(np.abs(np.diff(column)), ends[:-1] - 1) / period
    return period, int((jumps > WRAP).sum()), int((np.abs(jumps - 0.5) < WRAP - 0.5).sum())


def find_metric(
    names: list[str], angles: list[str], values: np.ndarray, ends: np.ndarray, notes: list[str]
) -> Metric:
    """A name, or the user's `angles`, proposes a meaning, and the values must bear it out."""
    metric, groups = Metric(), quantities(names)
    for group in quantities(angles) + [group for group in groups if named([stem(group[0])], QUATERNION)]:
        columns = [names.index(name) for name in group]
        if columns not in metric.quaternions and _is_attitude(values[:, columns]):
            metric.quaternions.append(columns)
            notes.append(f"The quaternion {' '.join(group)} was measured by its turn, in radians.")
    for latitude, longitude in zip(named(names, LATITUDE), named(names, LONGITUDE), strict=False):
        north, east = names.index(latitude), names.index(longitude)
        if np.abs(values[:, north]).max() > 90 or np.abs(values[:, east]).max() > 360:
            notes.append(f"{latitude} and {longitude} are not in degrees, so the error is not in metres.")
            continue
        metric.places.append((north, east, 1.0 if "rad" in latitude.lower() else math.pi / 180))
        notes.append(f"{latitude} and {longitude} were measured in metres, and so is the tolerance.")
    taken = {
        column for columns in (*metric.quaternions, *(p[:2] for p in metric.places)) for column in columns
    }
    for column in sorted(set(range(len(names))) - taken):
        name, (period, wraps, halves) = names[column], _period(values[:, column], ends)
        unit = "degrees" if period == 360 else "radians"
        if wraps and (name in angles or named([name], ANGLE)):
            metric.periods[column] = period
            notes.append(f"{name} wraps around, and was measured as an angle in {unit}.")
        elif wraps > halves:
            notes.append(
                f"{name} jumps like an angle in {unit}, and each jump counts as an error; if it is one, name "
                "it in --angles."
            )
    if len(groups) > 1:
        kinds = "; ".join(" ".join(group[:4]) + " ..." * (len(group) > 4) for group in groups[:6])
        notes.append(f"The error adds up what may be different units: {kinds}{'; ...' * (len(groups) > 6)}.")
    elif len(names) > 3 and not taken and names[0].endswith("[0]"):
        notes.append(f"The error adds up all of {names[0][:-3]}; if its units differ, choose with --columns.")
    return metric


class Steps:
    """Measures in units of each column's usual step, so that no column's unit matters."""

    def __init__(self, values: np.ndarray, ends: np.ndarray) -> None:
        self.rows = values.reshape(len(values), -1)
        self.rows = self.rows[:, :: -(-self.rows.shape[1] // MAX_COLUMNS)]
        picks = np.random.default_rng(0).integers(len(self.rows), size=SAMPLE)
        picks = np.setdiff1d(picks, ends - 1)
        moves = self.rows[picks + 1] - self.rows[picks]
        moves = moves[moves.any(axis=1) & np.isfinite(moves).all(axis=1)]
        moves = moves if len(moves) else np.ones((1, self.rows.shape[1]))
        scale = np.abs(moves).mean(axis=0)
        self.scale = np.where(scale > 0, scale, np.inf)
        self.sizes = np.linalg.norm(moves / self.scale, axis=1)  # Of a sample of the steps that move.
        kinds = len({move.tobytes() for move in np.round(moves[:2000] / self.scale, 2) + 0.0})
        self.discrete = kinds <= min(FEW_MOVES, len(moves) / 2)

    def at(self, rows: np.ndarray) -> np.ndarray:
        return (self.rows[rows] - self.rows[0]) / self.scale

    def between(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.at(rows) - self.at(others), axis=1)
