"""Named arrays as a table of one row per step. Those that are not used stay unread."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from sensegym.datasets.choices import AmbiguousLogError
from sensegym.datasets.names import CLOCK, EPISODE, FIRST_ROW, ROLES, STATE, named
from sensegym.datasets.stores import Opener, Store, Stored, blaming
from sensegym.datasets.table import WIDEST_VECTOR, Scan, numbered
from sensegym.datasets.trajectories import check_bytes, check_size, listed
from sensegym.errors import SenseGymError

LENGTHS = ("episode_ends", "episode_lengths", "lengths")
BARE = r"array|arr_0|data|table"  # Names that say nothing.
Read = Callable[[Store], np.ndarray]


def episode_groups(paths: list[str]) -> list[str]:
    """Numbered groups or arrays that are episodes, such as robomimic's data/demo_0 and Minari's episode_0."""
    found = (re.match(rf"(data/)?({EPISODE}|arr)_?\d+(?=/|$)", path) for path in paths)
    return sorted({match[0] for match in found if match}, key=lambda group: (len(group), group))


def main_array(source: str, arrays: dict[str, Stored], chosen: tuple[str, ...]) -> str:
    """The array whose shape the others are read by."""
    words = [word.partition("[")[0].casefold() for word in chosen]
    found = [key for key in arrays if key.casefold() in words] or named(arrays, STATE, "x")
    others = [key for key in arrays if not named([key], *ROLES) and key not in LENGTHS] or list(arrays)
    others = [key for key in others if len(arrays[key].shape) <= 3] or others
    if not found and others[1:] and any(len(arrays[key].shape) == 3 for key in others):
        cause = f"{source} has arrays of different shapes, so choose the coordinates"
        raise AmbiguousLogError(cause, [{"columns": (key,)} for key in others])
    counts = Counter(arrays[key].shape[0] for key in others)
    return found[0] if found else max(others, key=lambda key: (counts[rows := arrays[key].shape[0]], rows))


def is_stacked(source: str, arrays: dict[str, Stored], main: str, lengths: np.ndarray | None) -> bool:
    """Whether the first two axes are episodes and steps, in either order."""
    shape = arrays[main].shape
    if lengths is not None:
        return len(shape) > 1 and len(lengths) == shape[0] != lengths.sum()
    if len(shape) == 2 and shape[1] > 1 and named([main], "[xy]") and len(named(arrays, "[xy]")) == 2:
        raise SenseGymError(
            f"{source}: x and y of shape {shape} could hold an episode per row or per column; stack them "
            "into one array of shape (episodes, steps, size)"
        )
    flat = [key for key in arrays if arrays[key].shape == shape[:1]]
    repeated = any(len(np.unique(arrays[key].read())) < shape[0] for key in named(flat, EPISODE))
    return len(shape) == 3 and not (repeated or (named(flat, CLOCK) and shape[0] != shape[1]))


def steps_come_first(arrays: dict[str, Stored], shape: tuple[int, ...]) -> bool:
    """As in a rollout buffer, unless the flags show that every row starts an episode."""
    flags = [arrays[key] for key in named(arrays, FIRST_ROW) if arrays[key].shape[:2] == shape[:2]]
    return bool(flags) and not flags[0].read()[:, 0].all()


@dataclass
class _Plan:
    """How to get each column from the store."""

    source: str
    rows: int = 0
    columns: dict[str, tuple[pl.DataType, Read]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    entry_names: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, key: str, dtype: np.dtype, row: tuple[int, ...], read: Read) -> None:
        width, numeric = math.prod(row), dtype.kind in "fiub"
        if len(row) > 2 or not 0 < width <= (WIDEST_VECTOR if numeric else 1) or dtype.kind in "Vc":
            self.faults[key] = f"{self.source}: {key} is not one number or short vector per step"
            return
        inner = pl.String() if dtype.kind in "OSUT" else pl.Series(np.zeros(0, dtype.newbyteorder("="))).dtype
        vector = width > 1 or (row and numeric and not named([key], *ROLES))
        self.columns[key] = pl.Array(inner, width) if vector else inner, read

    def label(self, key: str, lengths: np.ndarray) -> None:
        self.rows = int(lengths.sum())
        numbers = np.arange(len(lengths), dtype=np.uint32)
        self.columns[key] = pl.UInt32(), lambda _: np.repeat(numbers, lengths)


def _arrays(store: Store, paths: dict[str, str], plan: _Plan) -> Iterator[tuple[str, Stored, Read]]:
    """Each readable array, or field of a record, under its key."""
    for key, path in paths.items():
        try:
            with blaming(f"{plan.source}: {key}"):
                array = store.get(path)
        except SenseGymError as error:
            plan.faults[key] = str(error)
            continue
        if array and array.shape and math.prod(array.shape):
            for part in array.dtype.names or [""]:
                dtype, read = array.dtype[part] if part else array.dtype, partial(_read, path, part)
                yield part or key, Stored(array.shape + dtype.shape, dtype.base, partial(read, store)), read


def _read(path: str, part: str, store: Store) -> np.ndarray:
    if (array := store.get(path)) is None:
        raise KeyError(path)
    check_bytes(path, math.prod(array.shape) * array.dtype.itemsize)
    return array.read()[part] if part else array.read()


def _filled(key: str, array: np.ndarray, rows: int, axis: int = 0) -> np.ndarray:
    """The last observation has no action, reward or flag, so these may be one row short."""
    if array.shape[axis] == rows - 1 and named([key], *ROLES):
        return np.concatenate([array, array.take([-1], axis)], axis)
    if array.shape[axis] != rows:
        raise SenseGymError(f"{key} has {array.shape[axis]:,} rows, where the others have {rows:,}")
    return array


def _plan_groups(
    plan: _Plan, store: Store, groups: list[str], paths: list[str], chosen: tuple[str, ...]
) -> None:
    """A group of arrays, or one array, per episode."""
    first = groups[0]
    tails = {path[len(first) + 1 :] or "state": path for path in paths if f"{path}/".startswith(f"{first}/")}
    arrays = {key: array for key, array, _ in _arrays(store, tails, plan) if key in tails}
    if not arrays:
        return
    states = {key: array for key, array in arrays.items() if key.startswith("obs") and len(array.shape) < 3}
    main = tails[main_array(plan.source, states or arrays, chosen)].removeprefix(first)
    lengths = np.array([getattr(store.get(group + main), "shape", (0,))[0] for group in groups])

    def read(key: str, store: Store) -> np.ndarray:
        tail = tails[key].removeprefix(first)
        pairs = zip(groups, lengths, strict=True)
        return np.concatenate([_filled(key, _read(group + tail, "", store), rows) for group, rows in pairs])

    for key, array in arrays.items():
        plan.add(key, array.dtype, array.shape[1:], partial(read, key))
    plan.label("episode", lengths)
    if first.startswith("data/demo") and "states" in plan.columns and _starts_with_clock(arrays["states"]):
        width = arrays["states"].shape[1]
        plan.add("states", arrays["states"].dtype, (width - 1,), lambda store: read("states", store)[:, 1:])
        plan.entry_names["states"] = [f"states[{index}]" for index in range(1, width)]
        plan.notes.append("Left out states[0], which is the simulator's clock in robosuite's layout.")


def _starts_with_clock(array: Stored) -> bool:
    """Whether the first of several columns increases in equal steps."""
    if len(array.shape) != 2 or min(array.shape) < 2:
        return False
    steps = np.diff(array.read()[:, 0])
    return bool(steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-3, atol=0))


def _plan_imitation(plan: _Plan, arrays: dict[str, Stored], reads: dict[str, Read]) -> None:
    """`indices` splits `acts` into episodes, and each episode has one more row in `obs`."""
    action_count = arrays["acts"].shape[0]
    action_ends = np.append(arrays["indices"].read().astype(np.int64), action_count)
    lengths = np.diff(action_ends, prepend=0) + 1
    if lengths.min() < 2 or lengths.sum() != arrays["obs"].shape[0]:
        raise SenseGymError(f"{plan.source}: indices does not split obs and acts into the same episodes")
    rows = np.insert(np.arange(action_count), action_ends, action_ends - 1)
    plan.add("obs", arrays["obs"].dtype, arrays["obs"].shape[1:], reads["obs"])
    plan.add("acts", arrays["acts"].dtype, arrays["acts"].shape[1:], lambda store: reads["acts"](store)[rows])
    plan.label("episode", lengths)


def _plan_stack(
    plan: _Plan, arrays: dict[str, Stored], reads: dict[str, Read], main: str, lengths: np.ndarray | None
) -> None:
    """Lay (episodes, steps, ...) or (steps, envs, ...) arrays end to end, without their padding."""
    swapped = lengths is None and steps_come_first(arrays, arrays[main].shape)
    order = slice(None, None, -1 if swapped else 1)
    count, steps = arrays[main].shape[:2][order]
    masks = [
        key for key in named(arrays, "masks?") if arrays[key].shape[:2] == (count, steps) and not swapped
    ]
    marked = np.ones((1, 1), bool)
    if masks:
        marked = arrays[masks[0]].read().reshape(count, steps, -1)[..., 0] != 0
    marked = np.broadcast_to(marked if marked[:, 0].any() else ~marked, (count, steps))
    if lengths is None:
        lengths = np.where(marked.any(axis=1), steps - marked[:, ::-1].argmax(axis=1), 0)
    if lengths.max() > steps:
        raise SenseGymError(f"{plan.source}: the episodes' lengths do not fit {main}")
    real = np.arange(steps) < lengths[:, None]

    def read(key: str, store: Store) -> np.ndarray:
        array = _filled(key, reads[key](store).swapaxes(0, int(swapped)), steps, axis=1)[real]
        if array.dtype.kind in "fiu" and not named([key], *ROLES) and not marked[real].all():
            array = array.astype(float)
            array[~marked[real]] = np.nan  # Unmarked rows within an episode are missing readings.
        return array

    for key, array in arrays.items():
        if array.shape[:2][order] in ((count, steps), (count, steps - 1)):
            dtype = array.dtype if array.dtype.kind not in "iu" or named([key], *ROLES) else np.dtype(float)
            plan.add(key, dtype, array.shape[2:], partial(read, key))
    plan.label("env" if swapped else "episode", lengths)


def _plan(source: str, store: Store, chosen: tuple[str, ...]) -> _Plan:
    plan, paths = _Plan(source), store.names()
    groups = episode_groups(paths)
    if len(groups) > 1 or any(path.startswith(f"{group}/") for group in groups for path in paths):
        _plan_groups(plan, store, groups, paths, chosen)
        return plan
    found = list(_arrays(store, {re.sub("^(data|meta)/", "", path): path for path in paths}, plan))
    arrays, reads = {key: array for key, array, _ in found}, {key: read for key, _, read in found}
    if {"obs", "acts", "indices"} <= arrays.keys() and arrays["obs"].shape[0] > arrays["acts"].shape[0]:
        _plan_imitation(plan, arrays, reads)
        return plan
    given = [(key, arrays.pop(key).read().ravel().astype(np.int64)) for key in LENGTHS if key in arrays]
    lengths = next((np.diff(each, prepend=0) if key == LENGTHS[0] else each for key, each in given), None)
    if not arrays:
        return plan
    main = main_array(source, arrays, chosen)
    plan.rows = arrays[main].shape[0]
    if is_stacked(source, arrays, main, lengths):
        _plan_stack(plan, arrays, reads, main, lengths)
    else:
        for key, array in arrays.items():
            if 2 * array.shape[0] > plan.rows:
                read = partial(lambda key, store: _filled(key, reads[key](store), plan.rows), key)
                plan.add(key, array.dtype, array.shape[1:], read)
        if lengths is not None:
            if lengths.min() < 0 or lengths.sum() != plan.rows:
                raise SenseGymError(f"{source}: the episodes' ends or lengths do not add up to {main}'s rows")
            plan.label("episode", lengths)
    for key in set(arrays) - set(plan.columns) - set(plan.faults):
        plan.faults[key] = f"{source}: {key} {arrays[key].shape} does not have a row for each step"
    return plan


def _scan_lazily(
    collect: Callable[[list[str]], pl.DataFrame], schema: dict[str, pl.DataType]
) -> pl.LazyFrame:
    """A frame that calls `collect` for just the columns that a query uses."""

    def batches(
        keys: list[str] | None, keep: pl.Expr | None, rows: int | None, _: Any
    ) -> Iterator[pl.DataFrame]:
        frame = collect(list(schema) if keys is None else keys or list(schema)[-1:])[:rows]
        yield frame if keep is None else frame.filter(keep)

    return register_io_source(batches, schema=schema)


def _series(key: str, dtype: pl.DataType, array: np.ndarray) -> pl.Series:
    array = array.reshape(len(array), *getattr(dtype, "shape", ()))
    if dtype == pl.String:
        return pl.Series(key, array.tolist(), strict=False).cast(pl.String)
    return pl.Series(key, np.ascontiguousarray(array, array.dtype.newbyteorder("="))).cast(dtype)


def scan_arrays(source: str, opener: Opener, chosen: tuple[str, ...]) -> Scan:
    with blaming(source), opener() as store:
        plan = _plan(source, store, chosen)
    unread = [plan.faults[key] for key in named(plan.faults, STATE, "[xyz]", *LENGTHS[:1])]
    if not plan.columns or (unread and not chosen) or LENGTHS[0] in plan.faults:
        raise SenseGymError(next(iter([*unread, *plan.faults.values()]), f"{source} has no rows of numbers"))
    check_size(source, plan.rows)

    def collect(keys: list[str]) -> pl.DataFrame:
        with blaming(source), opener() as store:
            return pl.DataFrame(
                _series(key, plan.columns[key][0], plan.columns[key][1](store)) for key in keys
            )

    schema = {key: dtype for key, (dtype, _) in plan.columns.items()}
    frame, ((key, dtype), *others) = _scan_lazily(collect, schema), schema.items()
    if not others and isinstance(dtype, pl.Array) and re.fullmatch(BARE, key):
        # A bare matrix is a table without a header, and may hold ids and times.
        names = numbered([""] * dtype.size, headerless=True)
        frame = frame.select(pl.col(key).arr.get(index).alias(name) for index, name in enumerate(names))
    if plan.faults:
        plan.notes.append(f"Left out arrays that cannot be read step by step: {listed(sorted(plan.faults))}.")
    return Scan(frame, plan.rows, plan.notes, plan.faults, entry_names=plan.entry_names)
