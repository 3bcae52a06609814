"""True trajectories, evenly stepped and laid end to end, from arrays or from an env."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sensegym.datasets.copies import digest, first_alike
from sensegym.datasets.distances import Metric
from sensegym.errors import SenseGymError

MAX_ROWS = 50_000_000
MAX_NUMBERS = 500_000_000
MAX_BYTES = 8 * 2**30  # Of text and arrays. Parquet is read by the column, so only its rows count.
WIDEST_ROW = 7  # A pose. Flat lists of no more numbers may be rows, and not episodes.
UNCHECKED = "a coast that meets one counts as violated"


@dataclass(frozen=True)
class Reading:
    """How a source was understood."""

    columns: list[str] = field(default_factory=list)
    episode: list[str] = field(default_factory=list)
    time: str | None = None
    step: float | None = None  # The time from one row to the next, in the column's own unit.
    step_in_seconds: bool = False  # Known only where the times are dates.
    notes: list[str] = field(default_factory=list)  # Whatever was inferred, left out or cut.
    actions: list[str] = field(default_factory=list)  # The columns that the model was handed.
    main_error: str | None = None  # The coordinate that causes most of the error, with its share.
    ground_truth: list[str] = field(default_factory=list)  # The columns that the error is measured against.
    free_keys: list[str] = field(default_factory=list)  # The unbilled columns, which follow `columns`.


@dataclass(frozen=True)
class Trajectories:
    """Episodes with one row per step. A step whose reading is missing keeps its row."""

    values: np.ndarray  # (rows, ...) floats.
    ends: np.ndarray  # (episodes,): the row after each one's last.
    missing: np.ndarray  # (rows,): where the values and the action are only `stand_ins`.
    actions: np.ndarray | None = None  # Row t's action leads to row t + 1.
    metric: Metric = field(default_factory=Metric)
    reading: Reading = field(default_factory=Reading)
    recordings: np.ndarray | None = None  # (episodes,): the first episode of each one's recording, if sought.
    unpadded: bool = False  # Whether the source itself marked the real rows.
    # (rows, k) floats, NaN where unknown. If it is given, `metric` describes its columns and not `values`.
    ground_truth: np.ndarray | None = None
    # With `free_keys`: the slice of `values` for each name in `columns`, then for each in `free_keys`.
    key_columns: dict[str, slice] | None = None
    free_keys: tuple[str, ...] = ()

    def noting(self, *notes: str) -> Trajectories:
        return replace(self, reading=replace(self.reading, notes=[*self.reading.notes, *notes]))

    @property
    def clusters(self) -> np.ndarray:
        """For each episode, the first of those that it is not independent of."""
        return self.originals if self.recordings is None else self.recordings

    @cached_property
    def originals(self) -> np.ndarray:
        """For each episode, the first that is an exact copy of it: as a rule, itself."""
        firsts = np.append(0, self.ends[:-1])
        alike = first_alike(row.tobytes() for row in self.values[self.ends - 1])  # Only these are hashed.
        spans = zip(firsts, self.ends, np.bincount(alike)[alike] > 1, strict=True)
        return first_alike(self._identity(first, end) if suspect else None for first, end, suspect in spans)

    def _identity(self, first: int, end: int) -> str | None:
        missing = self.missing[first:end]
        if 2 * np.count_nonzero(missing) >= len(missing):
            return (
                None  # Episodes that were mostly lost look alike, and each must count against the deadline.
            )
        actions = [] if self.actions is None else [self.actions[first : end - 1]]
        truth = [] if self.ground_truth is None else [self.ground_truth[first:end]]
        return digest([self.values[first:end], missing, *actions, *truth])


def counted(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def check_bytes(name: Any, size: int) -> None:
    if size > MAX_BYTES:
        raise SenseGymError(
            f"{name} holds {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB: "
            "use a random sample of its episodes"
        )


def check_size(source: str, rows: int, width: int = 1) -> None:
    if rows > MAX_ROWS or rows * width > MAX_NUMBERS:
        size = f"{rows:,} rows" if rows > MAX_ROWS else f"{rows * width:,} numbers"
        raise SenseGymError(
            f"{source} has {size}, and the limits are {MAX_ROWS:,} rows and {MAX_NUMBERS:,} numbers: "
            "use a random sample of its episodes"
        )


def stand_ins(missing: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For each row, the last known one of its episode, or else the next, so that no model is handed a NaN."""
    known, rows, lengths = np.flatnonzero(~missing), np.arange(len(missing)), np.diff(ends, prepend=0)
    before = np.cumsum(~missing) - 1
    in_episode = (before >= 0) & (known[before] >= np.repeat(ends - lengths, lengths))
    return np.where(missing, known[np.minimum(before + ~in_episode, len(known) - 1)], rows)


def note_copies(count: int | np.integer) -> str:
    return f"Exact copies count once, so {counted(count, 'repeated episode')} did not count."


def note_lost_ends(missing: np.ndarray, ends: np.ndarray) -> list[str]:
    count = np.count_nonzero(missing[ends - 1])
    return [f"Missing rows end {counted(count, 'episode')}; if they are padding, cut them off."] * bool(count)


def _numbers(rows: Any, what: str, dtype: Any = None) -> np.ndarray:
    try:
        array = np.asarray(rows, dtype)
    except (TypeError, ValueError) as error:
        raise SenseGymError(f"{what} must be an array of numbers with one row per step: {error}") from error
    if not array.ndim or array.dtype.kind not in "fiub":
        raise SenseGymError(f"{what} must be an array of numbers with one row per step, got {rows!r:.60}")
    return array


def _episode(index: int, episode: Any) -> tuple[np.ndarray, np.ndarray | None]:
    paired = type(episode) in (tuple, list) and len(episode) == 2
    paired = paired and (type(episode) is tuple or getattr(episode[0], "ndim", 0) > 1)
    observations, actions = episode if paired else (episode, None)
    values = _numbers(observations, f"episode {index}", float)
    if actions is not None:
        actions = _numbers(actions, f"the actions of episode {index}")
        if len(values) - len(actions) not in (0, 1):
            raise SenseGymError(f"episode {index} has {len(values)} observations but {len(actions)} actions")
        unused = np.zeros((len(values) - len(actions), *actions.shape[1:]), actions.dtype)
        actions = np.concatenate([actions, unused])
    return values[:, None] if values.ndim == 1 else values, actions


def from_arrays(episodes: Iterable[Any]) -> Trajectories:
    """Each episode is a (steps, ...) array, or a tuple of that and its actions."""
    if isinstance(episodes, np.ndarray) and episodes.ndim < 3 and episodes.dtype != object:
        raise SenseGymError(
            f"an array of shape {episodes.shape} could be one episode or many: pass [array] for one, "
            "or an array of shape (episodes, steps, size)"
        )
    episodes = list(episodes)
    pairs = [_episode(index, episode) for index, episode in enumerate(episodes)]
    lengths = [len(values) for values, _ in pairs]
    if not sum(lengths):
        raise SenseGymError("there are no episodes, or only empty ones")
    shapes = [(values.shape[1:], None if actions is None else actions.shape[1:]) for values, actions in pairs]
    for index, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise SenseGymError(
                f"episode {index} has observations and actions of shapes {shape}, episode 0 of {shapes[0]}"
            )
    flat = shapes[0] == ((1,), None) and len(set(lengths)) == 1 and np.ndim(episodes[0]) == 1
    if flat and lengths[0] <= WIDEST_ROW < len(lengths):
        raise SenseGymError(
            f"{len(lengths):,} lists of {counted(lengths[0], 'number')} could be one episode's rows or many "
            "episodes: pass [rows] for one, or an array of shape (episodes, steps, size)"
        )
    check_size("the data", sum(lengths), int(np.prod(shapes[0][0])))
    values = np.concatenate([values for values, _ in pairs])
    given = [actions for _, actions in pairs if actions is not None]
    actions = np.concatenate(given) if given else None
    ends, missing = np.unique(np.cumsum(lengths)), ~np.isfinite(values).reshape(len(values), -1).all(axis=1)
    ends, notes = ends[ends > 0], []
    if missing.all():
        raise SenseGymError("no episode has a row without missing values")
    if missing.any():
        first = np.searchsorted(np.cumsum(lengths), missing.argmax(), side="right")
        notes.append(
            f"Missing values in {counted(missing.sum(), 'row')}, first in episode {first}: {UNCHECKED}."
        )
        notes += note_lost_ends(missing, ends)
        rows = stand_ins(missing, ends)
        values, actions = values[rows], None if actions is None else actions[rows]
    return Trajectories(values, ends, missing, actions, reading=Reading(notes=notes))
