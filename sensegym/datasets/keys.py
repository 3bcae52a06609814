"""Each row's episode and time, from columns of ids, flags, numbers, dates or times of day."""

import itertools
import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import polars as pl

from sensegym.datasets.choices import Choices
from sensegym.datasets.names import EPISODE, FIRST_ROW, LAST_ROW, NANOSECONDS, named, simplified
from sensegym.datasets.table import FILE, Table, is_present
from sensegym.errors import SenseGymError

_NUMERIC_DATES = [
    mark.join(order)
    for mark in "-/."
    for order in (
        ("%Y", "%m", "%d"),
        ("%d", "%m", "%Y"),
        ("%m", "%d", "%Y"),
        ("%d", "%m", "%y"),
        ("%m", "%d", "%y"),
    )
    if (mark, order[0]) != (".", "%m")
]
DATES = (
    *_NUMERIC_DATES,
    "%d %B %Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%B %d, %Y",
    "%b %d, %Y",
    "%b %d %Y",
)
CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S%z", "%H:%M:%S %z", "%H:%M:%S UTC")
FORMS = (*DATES, *map("".join, itertools.product(DATES, ("T", " ", ", "), CLOCKS)))
ANY_DAY = "2000-01-01 "
MAX_REPEAT_FRACTION = 0.05  # The share of repeated times above which an "episode" must hold several objects.


def _forms(text: str) -> list[str]:
    """Every form that reads the text, in polars' spelling."""
    whole_seconds, forms = re.sub(r"(:\d\d:\d\d)\.\d+", r"\1", text), []
    whole_seconds = re.sub(r"(:\d\d ?[-+]\d\d)$", r"\1:00", whole_seconds)  # An offset in hours alone.
    for form in FORMS:
        if set(re.sub(r"%.|[\w: ]", "", form)) <= set(text) and form.count(":") <= text.count(":"):
            with suppress(ValueError):
                datetime.strptime(whole_seconds, form)
                forms.append(form.replace("%S", "%S%.f").replace("%z", "%#z").replace("%b", "%B"))
    return list(dict.fromkeys(forms))


def _seconds(times: pl.Series) -> np.ndarray:
    times = times.cast(pl.Datetime) if times.dtype == pl.Date else times
    times = times.cast(pl.Duration) if times.dtype == pl.Time else times
    ticks = times.to_physical()
    per_second = {"ms": 1e3, "us": 1e6, "ns": 1e9}[getattr(times.dtype, "time_unit", "ns")]
    return (ticks - (ticks.min() or 0)).to_numpy() / per_second


def _parse(table: Table, name: str, text: pl.Series, episodes: np.ndarray) -> np.ndarray:
    present = text.drop_nulls()
    if re.search(r":\d\d,\d", present[0]):
        text = text.str.replace(r"(:\d\d),(\d)", "$1.$2")
    if re.match(r"\d\d?:", present[0]):
        text = ANY_DAY + text
    forms = _forms(text.drop_nulls()[0])
    readings = [text.str.to_datetime(form, strict=False, time_unit="us", cache=False) for form in forms]
    best = min(readings, key=pl.Series.null_count, default=text.clear(len(text)))
    if (unread := best.is_null() & text.is_not_null()).any():
        index = unread.arg_true()[0]
        raise SenseGymError(
            f"{table.where(index)}: {table.stored(name)[index][:80]!r} in {table.title(name)} is not a "
            "number, or a time in one form throughout, such as 2024-03-01 14:05:09.25"
        )
    seconds = _seconds(best)
    for other in readings:
        if other is not best and other.null_count() == best.null_count():
            # Swapping day and month does no harm if it moves every episode as a whole.
            shifts = pl.DataFrame({"episode": episodes, "shift": (other - best)}).drop_nulls().unique()
            if shifts["episode"].is_duplicated().any():
                raise SenseGymError(
                    f"{table.name}: dates such as {present[0]!r} in {table.title(name)} could have the "
                    "day or the month first; write them as year-month-day"
                )
    return seconds


def read_times(table: Table, name: str, episodes: np.ndarray) -> np.ndarray:
    """The column's own numbers, or seconds for dates; NaN where one is missing. `sec` takes in `nanosec`."""
    if table.kinds[name] in ("number", "empty"):
        times = table.numbers(name)
        if match := re.fullmatch(r"(.*_)?(secs?|seconds?)", simplified(name)):
            for other in named(table.columns, f"{match[1] or ''}({NANOSECONDS})")[:1]:
                nanoseconds = table.numbers(other)
                if not (nanoseconds >= 1e9).any():  # Else it is a whole clock in another unit.
                    return times + nanoseconds / 1e9
        return times
    column = table.stored(name)
    if column.dtype.is_temporal():
        return _seconds(column)
    if column.dtype != pl.String:
        raise SenseGymError(f"{table.name}: {table.title(name)} holds {column.dtype}, not numbers or dates")
    text = pl.select(pl.when(is_present(pl.lit(column))).then(column)).to_series()
    days = [other for other in table.columns if other.casefold() == "date" and table.kinds[other] == "date"]
    if days and re.match(r"\d\d?:", text.drop_nulls()[0]):
        text = table.stored(days[0]).cast(pl.String) + " " + text
    return _parse(table, name, text, episodes)


def row_order(labels: np.ndarray, times: np.ndarray | None = None) -> np.ndarray | slice:
    """Rows by episode, and then by time or else as they stand."""
    order: np.ndarray | slice = slice(None)
    if (labels[1:] < labels[:-1]).any():
        order = np.argsort(labels, kind="stable")
    if times is None or (_steps(labels[order], times[order]) >= 0).all():
        return order
    return np.lexsort((times, labels))


def _steps(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The changes from row to row within episodes."""
    with np.errstate(invalid="ignore"):
        return np.diff(values)[labels[1:] == labels[:-1]]


def _labels(table: Table, names: list[str]) -> np.ndarray:
    """One number per row, ordered like the episodes' names, with 0 where a name is missing."""
    parts = [table.stored(FILE).to_numpy() + 1] if table.file_per_episode else []
    parts += [table.labels(name) for name in names]
    labels = parts[0] if parts else np.ones(table.height, np.uint32)
    for part in parts[1:]:
        pairs = (labels.astype(np.int64) << 32) + part
        labels = (np.unique(pairs, return_inverse=True)[1] + 1) * ((labels > 0) & (part > 0))
    return labels


def count_episodes(table: Table, names: list[str]) -> int:
    return int(_labels(table, names).max(initial=0))


class Keys:
    """The `labels` and `times` of the rows, their `order`, and the columns that told the `episode`."""

    def __init__(self, table: Table, choices: Choices, episode: list[str], time: list[str]) -> None:
        flags = named(episode, LAST_ROW, FIRST_ROW)
        self.episode = [name for name in episode if name not in flags]
        self.labels = _labels(table, self.episode)
        self.times = read_times(table, time[0], self.labels) if time else None
        self.order = row_order(self.labels, self.times)
        repeats = self._repeats()
        if not choices.episode and not named(episode, EPISODE):
            flags = [
                name for name in named(table.columns, LAST_ROW, FIRST_ROW) if name not in choices.columns
            ]
        if repeats and self.labels.max() == 1 and self._split_at_restarts():
            table.notes.append("A new episode was started wherever the time starts again.")
        elif flags:
            self._split_at_flags(table, flags, row_order(self.labels) if repeats else self.order)

    def _repeats(self) -> bool:
        if self.times is None:
            return False
        steps = _steps(self.labels[self.order], self.times[self.order])
        return bool(np.count_nonzero(steps == 0) > MAX_REPEAT_FRACTION * len(self.times))

    def _split_at_restarts(self) -> bool:
        """Split if the time only ever rises, or falls back to where it began."""
        times = np.asarray(self.times)
        falls = np.append(False, ~(np.diff(times) > 0))
        if clean := bool((times[falls] == times[0]).all() and 2 * falls.sum() < len(times)):
            self.labels, self.order = np.cumsum(falls) + 1, slice(None)
        return clean

    def _split_at_flags(self, table: Table, flags: list[str], order: np.ndarray | slice) -> None:
        """Split where a flag such as `done` says so. A flag may stay raised for several rows."""
        table.load(others=flags)
        ends, starts = np.zeros((2, table.height), bool)
        for name in flags:
            raised = starts if named([name], FIRST_ROW) else ends
            raised |= table.flags(name)[order]
        labels = self.labels[order]
        begins, other = (ends[:-1] & ~ends[1:]) | (starts[1:] & ~starts[:-1]), labels[1:] != labels[:-1]
        if (begins & ~other).any():
            self.labels = np.empty(len(labels), np.int64)
            self.labels[order] = (np.append(0, np.cumsum(begins | other)) + 1) * (labels > 0)
            self.episode, self.order = self.episode + flags, row_order(self.labels, self.times)
