"""Sort a table's rows into episodes, with a row for every step, read or missing."""

from typing import Any

import numpy as np

from sensegym.datasets.choices import AmbiguousLogError, Choices
from sensegym.datasets.distances import Metric, find_metric
from sensegym.datasets.keys import MAX_REPEAT_FRACTION, Keys
from sensegym.datasets.names import named
from sensegym.datasets.roles import Roles, ask_about_time
from sensegym.datasets.table import Table
from sensegym.datasets.trajectories import (
    UNCHECKED,
    Reading,
    Trajectories,
    counted,
    listed,
    note_lost_ends,
    stand_ins,
)
from sensegym.errors import SenseGymError

GAP, CROWDED = 1.5, 0.5  # In usual steps.
MAX_UNEVEN_FRACTION = 0.25
CATCH_UP_ROWS = 3  # Per step of a delay: the following rows that may make up for it.


def _complete(table: Table, roles: Roles, keys: Keys, columns: dict[str, np.ndarray]) -> np.ndarray:
    """Which rows have every value that is used."""
    present = {name: np.isfinite(values) for name, values in columns.items()}
    if keys.times is not None:
        present[roles.time[0]] = np.isfinite(keys.times)
    if keys.episode:
        present[keys.episode[0]] = labelled = keys.labels > 0
        if keys.times is None and not labelled.all():
            raise SenseGymError(f"{table.where(labelled.argmin())} has no value in {listed(keys.episode)}")
    keep = np.logical_and.reduce(list(present.values()))
    if missing := np.count_nonzero(~keep):
        worst = min(present, key=lambda name: present[name].sum())
        if 2 * missing > len(keep):
            dense = [name for name in roles.columns if present[name].mean() >= 0.5]
            raise AmbiguousLogError(
                f"{table.name}: {missing:,} of {len(keep):,} rows have missing values, most of them in "
                f"{table.title(worst)}; fill them in, or choose other columns",
                [{"columns": table.words(dense)}] if 0 < len(dense) < len(roles.columns) else [],
            )
        names = [name for name, known in present.items() if not known.all()]
        table.notes.append(
            f"Missing or infinite values of {listed(names, 3)} in {counted(missing, 'row')}, first at "
            f"{table.where(keep.argmin())}: {UNCHECKED}."
        )
    return keep


def _undisputed(
    table: Table, roles: Roles, rows: np.ndarray, same_time: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """Which rows share their time with none that disagrees."""
    moments = np.cumsum(np.append(True, ~same_time))
    disputed = same_time & (values[1:] != values[:-1]).any(axis=1)
    where = table.where(rows[1:][disputed if disputed.any() else same_time].min())
    if disputed.mean() > MAX_REPEAT_FRACTION:
        cause = (
            f"{where}: repeated timestamp in {table.title(roles.time[0])}, one of {disputed.sum():,}. "
            "Several objects or runs may be mixed, or the clock may be too coarse"
        )
        raise ask_about_time(roles, cause, other_episodes=True)
    unsure = np.isin(moments, moments[1:][disputed])
    fate = "rows that disagree count as missing" if disputed.any() else "the copies are left out"
    table.notes.append(f"Repeated timestamps in {counted(same_time.sum(), 'row')}, as at {where}: {fate}.")
    return ~unsure


def _count_lost_rows(steps: np.ndarray, step: float) -> np.ndarray:
    """The rows lost in each of `steps`. A long step loses none if the following rows catch up."""
    gaps, lost = np.flatnonzero(steps > GAP * step), np.zeros(len(steps))
    if not len(gaps):
        return lost
    period = min(step, float(np.nanmean(steps)))  # A coarse clock can round the median up.
    delays = np.append(0, np.cumsum(np.nan_to_num(steps / period - 1)))
    episodes = np.append(0, np.cumsum(np.isnan(steps)))
    lost[gaps] = steps[gaps] / step - 1
    for offset in 2 ** np.arange(11):
        later = np.minimum(gaps + 1 + offset, len(steps))
        usable = (episodes[later] == episodes[gaps]) & (offset <= CATCH_UP_ROWS * steps[gaps] / step)
        remaining = np.where(usable, delays[later] - delays[gaps], np.inf)
        lost[gaps] = np.minimum(lost[gaps], remaining)
    return np.round(np.maximum(lost, 0))


def _gaps(table: Table, roles: Roles, rows: np.ndarray, steps: np.ndarray) -> tuple[float | None, np.ndarray]:
    """The usual step, and how many rows are missing in each of `steps` (NaN between episodes)."""
    within = steps[np.isfinite(steps)]
    if not len(within):
        return None, np.zeros(len(steps), np.int64)
    step = float(np.quantile(within, 0.5, method="lower"))
    gaps, crowded = steps > GAP * step, steps < CROWDED * step
    if gaps.sum() + crowded.sum() > MAX_UNEVEN_FRACTION * len(within):
        raise ask_about_time(
            roles,
            f"{table.name}: the steps of {table.title(roles.time[0])} are uneven, from {within.min():.4g} to "
            f"{within.max():.4g} with {counted(gaps.sum(), 'gap')}, and a deadline is counted in steps; "
            "resample the rows, or count them in another way",
        )
    skipped = _count_lost_rows(steps, step)
    if skipped.any():
        longest = int(skipped.argmax())
        found = (
            f"{counted(np.count_nonzero(skipped), 'gap')} in time, the longest of "
            f"{steps[longest] / step:.3g} steps before {table.where(rows[longest + 1])}"
        )
        if skipped.sum() > len(rows):
            raise AmbiguousLogError(
                f"{table.name} has {found}, so most steps are missing; if the recording was paused there, "
                "give each part its own episode",
                ask_about_time(roles, found).answers,
            )
        table.notes.append(f"{found}: {UNCHECKED}.")
    if crowded.any():
        table.notes.append(
            f"{counted(crowded.sum(), 'step')} of under half the usual time, as at "
            f"{table.where(rows[crowded.argmax() + 1])}: each counts as a whole step."
        )
    return step, skipped.astype(np.int64)


def _spaced(labels: np.ndarray, keep: np.ndarray, skipped: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any]:
    """Give gaps their steps. Returns the episodes' ends, the missing steps, and the row that each shows."""
    ends = np.append(np.flatnonzero(labels[1:] != labels[:-1]) + 1, len(labels))
    if keep.all() and not skipped.any():
        return ends, ~keep, slice(None)
    places = np.append(0, np.cumsum(skipped + 1))
    ends, missing = places[ends - 1] + 1, np.ones(places[-1] + 1, bool)
    missing[places[keep]] = False
    return ends, missing, np.searchsorted(places, stand_ins(missing, ends))


def _note_unused(table: Table, used: set[str]) -> None:
    unused = dict.fromkeys(table.entries.get(name, name) for name in table.columns if name not in used)
    names = [
        name + " (empty)" * (table.kinds.get(name) == "empty")
        for name in unused
        if not name.startswith("unnamed ")
    ]
    if names:
        table.notes.append(f"Not taken as coordinates: {listed(names)}. Choose your own with --columns.")


def _stack_columns(table: Table, names: list[str], rows: np.ndarray) -> np.ndarray:
    values = np.empty((len(rows), len(names)))
    for index, name in enumerate(names):
        values[:, index] = table.numbers(name)[rows]
    return values


def _read_ground_truth(
    table: Table, names: list[str], rows: np.ndarray, disputed: np.ndarray, skipped: np.ndarray
) -> np.ndarray:
    """A row for every step, with NaN in gaps, at disputed timestamps and for values that are not finite."""
    values = _stack_columns(table, names, rows)
    values[~np.isfinite(values) | disputed[:, None]] = np.nan
    if np.isnan(values).any(axis=1).all():
        raise SenseGymError(f"--ground-truth: no row of {table.name} has all of {listed(names)}")
    indices = np.append(0, np.cumsum(skipped + 1))
    ground_truth = np.full((indices[-1] + 1, len(names)), np.nan)
    ground_truth[indices] = values
    return ground_truth


def _align_metric(
    names: list[str], angles: list[str], values: np.ndarray, ends: np.ndarray, notes: list[str]
) -> Metric:
    """Find the metric of `values` from its complete rows, and align their quaternions' signs in place."""
    if np.isnan(values).any():
        complete = ~np.isnan(values).any(axis=1)
        known = values[complete]
        metric = _align_metric(names, angles, known, np.setdiff1d(np.cumsum(complete)[ends - 1], 0), notes)
        values[complete] = known
        return metric
    metric = find_metric(names, [name for name in angles if name in names], values, ends, notes)
    metric.align_signs(values, ends)
    return metric


def trajectories_of(table: Table, choices: Choices, with_actions: bool) -> Trajectories:
    roles = Roles(table, choices, with_actions)
    if not table.height:
        raise SenseGymError(f"{table.name} has no rows")
    observed = roles.columns + roles.free_columns
    if strays := [name for name in roles.angles if name not in observed + roles.ground_truth]:
        raise SenseGymError(
            f"--angles must be among {listed(observed + roles.ground_truth)}; got {strays[0]}"
        )
    keys = Keys(table, choices, roles.episode, roles.time)
    if not choices.columns:
        _note_unused(table, {*observed, *roles.ground_truth, *roles.actions, *keys.episode, *roles.time})
    columns = {name: table.numbers(name) for name in observed + roles.actions}
    complete = _complete(table, roles, keys, columns)
    rows = np.arange(table.height)[keys.order]
    if keys.times is not None and not complete.all():
        # A row without its time or its episode has no place. It leaves a gap.
        rows = rows[(np.isfinite(keys.times) & ((keys.labels > 0) | (not keys.episode)))[rows]]
    labels, keep = keys.labels[rows], complete[rows]
    values, disputed = _stack_columns(table, observed, rows), np.zeros(len(rows), bool)
    step, skipped = None, np.zeros(len(rows) - 1, np.int64)
    if keys.times is None:
        table.notes.append("No time column: each episode's rows were taken in their order, one step apart.")
        if len(joins := np.flatnonzero((labels[1:] == labels[:-1]) & (np.diff(rows) > 1))):
            table.notes.append(
                f"An episode resumes after other rows, as at {table.where(rows[joins + 1].min())}, and was "
                "joined up; if ids are reused, give each track its own."
            )
    else:
        with np.errstate(invalid="ignore"):
            steps = np.diff(keys.times[rows])
        steps[(labels[1:] != labels[:-1]) | (labels[1:] == 0) | np.isinf(steps)] = np.nan
        same_time = steps == 0
        if same_time.any():
            compared = np.hstack([values, np.nan_to_num(_stack_columns(table, roles.ground_truth, rows))])
            firsts = np.append(True, ~same_time)
            disputed = ~_undisputed(table, roles, rows, same_time, compared)
            keep, disputed = keep & ~disputed, disputed[firsts]
            rows, labels, keep, values = rows[firsts], labels[firsts], keep[firsts], values[firsts]
        step, skipped = _gaps(table, roles, rows, steps[~same_time])
    if not keep.any():
        raise SenseGymError(" ".join([f"{table.name} has no usable rows.", *table.notes]))
    ends, missing, shown = _spaced(labels, keep, skipped)
    ground_truth = None
    if roles.ground_truth:
        ground_truth = _read_ground_truth(table, roles.ground_truth, rows, disputed, skipped)
    rows, values = rows[shown], values[shown]
    table.notes += note_lost_ends(missing, ends)
    metric = _align_metric(observed, roles.angles, values, ends, [] if roles.ground_truth else table.notes)
    if ground_truth is not None:
        metric = _align_metric(roles.ground_truth, roles.angles, ground_truth, ends, table.notes)
    actions = np.column_stack([columns[name][rows] for name in roles.actions]) if roles.actions else None
    episode = ["file"] * table.file_per_episode + keys.episode
    if not episode and len(ends) == 1:
        table.notes.append("No episode column, so this is one recording; if there is one, pass --episode.")
    time = next(iter(roles.time), None)
    reading = Reading(
        roles.columns,
        episode,
        time,
        step,
        bool(time and table.kinds[time] == "date"),
        list(dict.fromkeys(table.notes)),
        list(table.words(roles.actions)),
        ground_truth=roles.ground_truth,
        free_keys=roles.free_columns,
    )
    masked = any(table.flags(name).all() for name in named(table.columns, "mask"))
    return Trajectories(
        values,
        ends,
        missing,
        actions,
        metric,
        reading=reading,
        unpadded=masked or table.unpadded,
        ground_truth=ground_truth,
        key_columns=roles.key_columns,
        free_keys=choices.free_keys if roles.free_columns else (),
    )
