"""A lazily scanned table, whose columns load as numbers and can say where a row came from."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from sensegym.datasets.choices import Choices
from sensegym.datasets.names import simplified, stem
from sensegym.datasets.trajectories import check_size, listed
from sensegym.errors import SenseGymError

# Columns that the readers add: a running row number, the row's file, and whatever runs over a row's end.
ROW, FILE, SURPLUS = "__row__", "__file__", "__surplus__"
MISSING = frozenset(re.split(",", ",-,--,?,na,n/a,nan,nat,<na>,none,null,#n/a,#div/0!,#value!,#num!"))
SAMPLE_ROWS, WIDEST_VECTOR = 200, 1024
DATE_LIKE = (
    r"\d:\d\d|^\d{1,4}[-/.]\d\d?[-/.]\d{1,4}$|^\d\d?[- ][A-Za-z]{3,9}[- ]\d+$|^[A-Za-z]{3,9} \d\d?,? \d{4}$"
)
NUMBER_LIKE = (
    r"^[^\w#\[]*\d[\d\W]*( ?\pL{1,3}\W*)?$"  # As in "(1.5)" or "3 mm": meant as a number, if not one.
)

Kind = Literal["number", "date", "text", "empty"]


def numbered(names: Sequence[str], headerless: bool = False) -> tuple[str, ...]:
    """Distinct names: blank and repeated ones take their column's number."""
    counts, blank = Counter(names), "column" if headerless else "unnamed"
    names = [re.sub(r"^\*$|^\^(.*)\$$", r"'\g<0>'", name) for name in names]  # Patterns, to polars.
    return tuple(
        name if name and counts[name] <= 1 else f"{name or blank} {number}"
        for number, name in enumerate(names, 1)
    )


def is_present(text: pl.Expr) -> pl.Expr:
    return ~text.str.to_lowercase().is_in(list(MISSING))


@dataclass
class Table:
    name: str
    frame: pl.LazyFrame
    rows: int  # At most.
    # Each file with the number of its first data row, and what that number counts.
    files: list[tuple[str, str, int]]
    vectors: dict[str, list[str]] = field(
        default_factory=dict
    )  # Columns that came as one, by that one's name.
    file_per_episode: bool = False
    notes: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)  # Why a column or vector cannot be used.
    entry_names: dict[str, list[str]] = field(
        default_factory=dict
    )  # Where the format names a vector's entries.
    unpadded: bool = False  # Whether the format never pads episodes.
    _loaded: dict[str, pl.Series] = field(default_factory=dict)
    _labels: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def schema(self) -> pl.Schema:
        return self.frame.collect_schema()

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self.schema if name not in (ROW, FILE) and not name.startswith(SURPLUS)]

    @cached_property
    def headerless(self) -> bool:
        """pandas writes 0, 1, 2 for names, and a blank for its index."""
        return all(re.fullmatch(r"(column |unnamed )?\d+", name) for name in self.columns)

    @cached_property
    def entries(self) -> dict[str, str]:
        """The vector that each of its entries came from."""
        return {entry: name for name, entries in self.vectors.items() for entry in entries}

    @property
    def height(self) -> int:
        return len(self.stored(ROW))

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        texts = [name for name in self.columns if self.schema[name] == pl.String]
        sample = self.frame.select(texts).head(SAMPLE_ROWS).collect() if texts else pl.DataFrame()
        kinds: dict[str, Kind] = {}
        for name in self.columns:
            dtype = self.schema[name]
            other: Kind = "date" if dtype.is_temporal() else "number" if dtype.is_numeric() else "text"
            kinds[name] = self._kind(name, sample) if name in texts else other
        return kinds

    def _kind(self, name: str, sample: pl.DataFrame) -> Kind:
        present = is_present(pl.col(name))
        cells = sample.filter(present)[name]
        if cells.is_empty():
            cells = (
                self.frame.select(name).filter(present).head(SAMPLE_ROWS).collect(engine="streaming")[name]
            )
        if cells.is_empty():
            return "empty"
        if 2 * cells.str.contains(DATE_LIKE).sum() > len(cells):
            return "date"
        numbers = cells.cast(pl.Float64, strict=False).is_not_null() | cells.str.contains(NUMBER_LIKE)
        return "number" if 2 * numbers.sum() >= len(cells) else "text"

    def numeric(self, names: list[str]) -> list[str]:
        return [name for name in names if self.kinds[name] == "number"]

    def chosen(self, choices: Choices) -> list[list[str]]:
        """The columns of each field of `choices` except `topic`, in the order of the fields."""
        given = {name.replace("_", "-"): words for name, words in vars(choices).items() if name != "topic"}
        columns, episode, time, *others = (
            [] if [word.casefold() for word in words] == ["none"] else self.resolve(option, words)
            for option, words in given.items()
        )
        taken = columns + episode + time
        if twice := [name for name, count in Counter(taken).items() if count > 1]:
            raise SenseGymError(f"{self.title(twice[0])} can be only one of --episode, --time and --columns")
        if len(time) > 1:
            raise SenseGymError(f"--time must be one column, got {listed(time)}")
        return [columns, episode, time, *others]

    def resolve(self, option: str, given: Iterable[str]) -> list[str]:
        """Columns by name, in any case, or by number from 1. A vector or a stem stands for its entries."""
        everything = {name: [name] for name in self.columns} | self.vectors
        found: list[str] = []
        for word in given:
            alike = [name for name in everything if name.casefold() == word.strip().casefold()]
            alike = alike or [name for name in everything if simplified(name) == simplified(word)]
            if word in everything or len(alike) == 1:
                found += everything[word if word in everything else alike[0]]
            elif word.isdecimal() and 1 <= int(word) <= len(self.columns):
                found.append(self.columns[int(word) - 1])
            elif axes := [name for name in self.columns if stem(name) == simplified(word) != ""]:
                found += axes
            elif word in self.faults:
                raise SenseGymError(self.faults[word])
            elif "," in word.strip(","):
                found += self.resolve(option, word.strip(",").split(","))
            elif self.headerless:
                raise SenseGymError(
                    f"--{option}: {self.name} has no header, so give columns by number, from 1 to "
                    f"{len(self.columns)}; got {word!r}"
                )
            else:
                names = listed([*self.vectors, *self.columns], 40)
                raise SenseGymError(f"--{option}: {self.name} has no column {word!r}; it has {names}")
        return list(dict.fromkeys(found))

    def load(self, numbers: Iterable[str] = (), others: Iterable[str] = ()) -> None:
        """Read columns in one pass: `numbers` as floats, and `others` as they are stored."""
        numbers, others = list(numbers), list(others)
        sources = [self.entries.get(name, name) for name in numbers + others]
        if faulty := [name for name in sources if name in self.faults]:
            raise SenseGymError(self.faults[faulty[0]])
        wanted = {name: pl.col(name) for name in (ROW, FILE, *others) if name in self.schema}
        wanted |= {f"{ROW}{name}": pl.col(name).cast(pl.Float64, strict=False) for name in numbers}
        overruns = [SURPLUS + name for name in ("", *sources) if SURPLUS + name in self.schema]
        wanted |= {name: (pl.col(name) != "").fill_null(False) for name in overruns}
        wanted = {key: column for key, column in wanted.items() if key not in self._loaded}
        if not wanted:
            return
        check_size(self.name, self.rows, len(wanted) - 1)
        loaded = self.frame.select(column.alias(key) for key, column in wanted.items()).collect(
            engine="streaming"
        )
        for name in set(overruns) & set(wanted):
            if loaded[name].any():
                self._loaded |= {key: loaded[key] for key in (ROW, FILE) if key in wanted}
                raise SenseGymError(
                    f"{self.where(loaded[name].arg_true()[0])} has more fields than the first row"
                )
        self._loaded |= loaded.to_dict()

    def stored(self, name: str) -> pl.Series:
        self.load(others=[name])
        return self._loaded[name]

    def numbers(self, name: str) -> np.ndarray:
        """Floats, with NaN for what is missing. Any other text is an error."""
        self.load([name])
        column = self._loaded[f"{ROW}{name}"]
        if column.dtype != pl.Float64:
            raise SenseGymError(f"{self.name}: {self.title(name)} holds {self.schema[name]}, not numbers")
        if column.null_count() and self.schema[name] == pl.String:
            unread = is_present(pl.col(name)) & pl.col(name).cast(pl.Float64, strict=False).is_null()
            wrong = (
                self.frame.select(name).with_row_index(ROW).filter(unread).head(1).collect(engine="streaming")
            )
            for index, text in wrong.rows():
                fault = f"{text[:80]!a} in {self.title(name)} is not a number"
                if text.strip() == name:
                    fault = (
                        "the header comes again, as in joined files: give the folder of those files instead"
                    )
                raise SenseGymError(f"{self.where(index)}: {fault}")
        return column.to_numpy()

    def labels(self, name: str) -> np.ndarray:
        """Each value's rank among the column's values, from 1, with 0 for what is missing."""
        if name not in self._labels:
            self._labels[name] = self._ranks(self.stored(name))
        return self._labels[name]

    @staticmethod
    def _ranks(column: pl.Series) -> np.ndarray:
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            column = column.cast(pl.String)
            unique = (
                column.unique().to_frame("text").filter(is_present(pl.col("text")) | (pl.first() == "NA"))
            )
            number = unique["text"].cast(pl.Float64, strict=False)
            whole = not number.null_count() and ((number % 1 == 0) & (number.abs() < 2**53)).all()
            # 7 and 7.0 are one label; run2 comes before run10.
            text = pl.col("text").str.normalize("NFKC")
            order = pl.lit(number) if whole else pl.struct(size=text.str.len_bytes(), text=text)
            ranks = unique.select(order.rank("dense")).to_series()
            return column.replace_strict(unique["text"], ranks, default=0, return_dtype=pl.UInt32).to_numpy()
        column = column.fill_nan(None) if column.dtype.is_float() else column
        return column.rank("dense").fill_null(0).to_numpy()

    def flags(self, name: str) -> np.ndarray:
        column = self.stored(name)
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            return (column.cast(pl.Float32) == 1).fill_null(False).to_numpy()
        return (
            column.cast(pl.String).str.to_lowercase().is_in(["true", "1", "1.0"]).fill_null(False).to_numpy()
        )

    def title(self, name: str) -> str:
        return name if self.headerless else f"column {name!r}"

    def words(self, names: list[str]) -> tuple[str, ...]:
        """How to name columns on the command line: whole vectors by their name, awkward names by number."""
        wanted, words = set(names), []
        whole = {vector for vector, entries in self.vectors.items() if wanted >= set(entries)}
        for name in names:
            word = self.entries[name] if self.entries.get(name) in whole else name
            awkward = not word.isprintable() or re.fullmatch(r"-.*|none|column \d+", word, re.IGNORECASE)
            words.append(str(self.columns.index(name) + 1) if awkward else word)
        return tuple(dict.fromkeys(words))

    def where(self, index: int | np.integer) -> str:
        """The file and line of a loaded row."""
        rows, file, first = self._loaded[ROW], 0, 0
        if FILE in self._loaded:
            file = self._loaded[FILE][int(index)]
            first = (self._loaded[FILE] == file).arg_true()[0]
        name, unit, number = self.files[file]
        return f"{name}, {unit} {number + rows[int(index)] - rows[first]}"


@dataclass(frozen=True)
class Scan:
    """One file's rows."""

    frame: pl.LazyFrame
    rows: int
    notes: list[str] = field(default_factory=list)
    faults: dict[str, str] = field(default_factory=dict)
    first_row: int = 1
    entry_names: dict[str, list[str]] = field(default_factory=dict)
