"""Find the separator, header and decimal mark of a text table from its first lines, and scan it."""

import csv
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations, islice
from pathlib import Path

import polars as pl

from sensegym.datasets.table import DATE_LIKE, FILE, MISSING, ROW, SURPLUS, numbered
from sensegym.errors import SenseGymError

MAX_HEADER_LINES = 12
UNIT = re.compile(r"[(\[].*[)\]]|-?|([mckµun]?[ms]|sec|px|deg|rad|°|%)(/s.*)?", re.IGNORECASE)
HEAD_LINES, BODY_LINES, MAX_LINE_LENGTH = 300, 12, 2**20
MINUS = "\N{MINUS SIGN}"
SPACES = " "
SEPARATORS = ("\t", ";", "|", ",")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
VALUE = re.compile(rf"{DATE_LIKE}|^(nan|n/?a|null|-?inf)$", re.IGNORECASE)
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
REMARK = r"^\s*(#+(\s|$)|```)"  # A line between the data rows that is not data.


def axes_row(table: list[list[str]]) -> int:
    """The header row of a motion-capture export, which repeats x for each body; -1 if there is none."""
    rows = enumerate(table[:MAX_HEADER_LINES])
    return next(
        (index for index, cells in rows if sum(cell.lower() in ("x", "tx") for cell in cells) > 1), -1
    )


def _continued(cells: list[str]) -> list[str]:
    """A blank continues the cell before."""
    filled = cells[:1]
    for cell in cells[1:]:
        filled.append(cell or filled[-1])
    return filled


def with_bodies(header: list[str], above: list[list[str]]) -> list[str]:
    """Tell repeated names apart by the fewest of the rows above."""
    first = next((index for index, name in enumerate(header) if name and header.count(name) > 1), None)
    if first is None:
        return header
    filled = [
        _continued([*cells, *[""] * len(header)][first : len(header)])
        for cells in above
        if any(cells[first : first + 1]) and cells[0] != "Format Version"  # Motive's settings.
    ]
    for rows in (rows for count in (1, 2, 3) for rows in combinations(filled, count)):
        names = [" ".join(cells) if cells[-1] else "" for cells in zip(*rows, header[first:], strict=True)]
        if len(set(names) - {""}) == len(names) - names.count(""):
            return header[:first] + names
    return header


def with_units(header: list[str], cells: list[str]) -> list[str]:
    """Keep a row of units in the names, so that different ones are not added up."""
    if cells == header or not all(map(UNIT.fullmatch, cells)):
        return header
    units = [cell.strip("()[]-") for cell in cells] + [""] * len(header)
    return [f"{name} [{unit}]" if name and unit else name for name, unit in zip(header, units, strict=False)]


@dataclass(frozen=True)
class TextLayout:
    separator: str
    line_end: str
    names: tuple[str, ...]
    skipped: int  # Lines above the data.
    comma_columns: tuple[int, ...]  # The columns of numbers, where the decimal mark is a comma.
    typeset_minus: bool
    preamble: list[str] = field(compare=False)
    notes: list[str] = field(compare=False)


def _cells(line: str, separator: str) -> list[str]:
    cells = line.split() if separator == SPACES else next(csv.reader([line], delimiter=separator), [])
    return [cell.strip(' \t"\xa0').replace(MINUS, "-") for cell in cells]


def _numbers(cells: list[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "%", "//")) and not re.match(r"\s*#(\d|N/A)", line)


def _separator(body: list[str]) -> str:
    """The one that lays the most numbers bare. Spaces also turn up in labels and dates, so they come last."""
    cells = {
        mark: [cell for line in body for cell in _cells(line, mark) if cell] for mark in (*SEPARATORS, SPACES)
    }
    numbers = {
        mark: _numbers(found) if any(mark in line for line in body) else 0 for mark, found in cells.items()
    }
    best = max(SEPARATORS, key=numbers.__getitem__)
    pure = {mark: numbers[mark] == len(cells[mark]) for mark in (best, SPACES)}
    return SPACES if not numbers[best] or (pure[SPACES] and not pure[best]) else best


def _is_data(cells: list[str], numeric: list[int]) -> bool:
    present = [
        cells[column]
        for column in numeric
        if cells[column : column + 1] and cells[column].lower() not in MISSING
    ]
    return 2 * len(cells) > numeric[-1] + 1 and 2 * _numbers(present) > len(present)


def _first_row(lines: list[str], table: list[list[str]], width: int, numeric: list[int]) -> int:
    top = axes_row(table) + 1  # Above it, a row of ids may look like data.
    data = (index for index, cells in enumerate(table) if index >= top and _is_data(cells, numeric))
    start = next(data, len(table) - 1)
    counting = [str(number) for number in range(width)]
    if table[start] in (counting, ["", *counting[:-1]]) and "." in "".join(lines[start + 1 : start + 2]):
        return start + 1  # pandas names unnamed columns 0, 1, 2.
    # A faulty first row is still a row, and must be neither skipped nor taken for the header.
    for index in reversed(range(top, start)):
        cells = table[index]
        quoted_across = lines[start].count('"') % 2 and lines[index].count('"') % 2
        if quoted_across or (len(cells) == width and (_numbers(cells) or any(map(VALUE.search, cells)))):
            start = index
        elif any(cells):
            break
    return start


def _header(path: Path, above: list[str], separator: str, width: int, numeric: list[int]) -> list[str] | None:
    """The nearest line above the data that names the columns; else the last comment, if it does."""
    for line in reversed(above):
        cells = _cells(line.lstrip("#%/ ") if _is_comment(line) else line, separator)
        surplus = len(cells) > width and {"x", "y"} <= set(cells[:width])
        if _is_comment(line) and (line is not above[-1] or not (len(cells) == width or surplus)):
            continue
        blanks = [column for column in numeric if column and not any(cells[column : column + 1])]
        named = len(cells) > numeric[-1] and 3 * len(blanks) < len(numeric)
        if (
            named
            and any(cells)
            and not all(cell.lower() in MISSING or UNIT.fullmatch(cell) for cell in cells)
        ):
            return cells
    if above and not _is_comment(above[-1]) and not re.match("sep=|```", above[-1]):
        cells = [cell for cell in _cells(above[-1], separator) if cell.lower() not in MISSING]
        if cells and len(cells) < width:
            raise SenseGymError(
                f"{path}, line {len(above)}: {above[-1][:60]!r} has {len(cells)} of the {width} fields that "
                "the rows below have. If it is a title, put # before it; if it is the header, the rows have "
                "stray separators, such as decimal commas in a comma-separated file or spaces within a date"
            )
        return cells if len(cells) == width else None
    return None


def _has_decimal_comma(path: Path, numbers: list[str], separator: str) -> bool:
    commas = [cell for cell in numbers if "," in cell]
    if separator == ";":
        return bool(commas) or not any("." in cell for cell in numbers)
    if commas and all(map(MAYBE_THOUSANDS.fullmatch, commas)):
        raise SenseGymError(
            f"{path}: the comma in {commas[0]!r} could mark decimals or thousands; save numbers with a "
            "decimal point and no thousands separator"
        )
    return bool(commas)


def _head(path: Path, count: int) -> tuple[list[str], str]:
    """The first lines, and the character that ends them."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [
            line.rstrip("\n") for line in islice(iter(lambda: file.readline(MAX_LINE_LENGTH), ""), count)
        ]
        line_end = "\r" if file.newlines == "\r" else "\n"
    if any("\0" in line or len(line) >= MAX_LINE_LENGTH - 1 for line in lines):
        raise SenseGymError(f"{path} is not a table in UTF-8 text: save it as CSV (UTF-8), Parquet or npz")
    return lines, line_end


def _fits(path: Path, layout: TextLayout) -> bool:
    lines, line_end = _head(path, layout.skipped + 1)
    first = _cells("".join(lines[layout.skipped :]), layout.separator)
    same_top = line_end == layout.line_end and lines[: layout.skipped] == layout.preamble
    return same_top and len(first) == len(layout.names) and _numbers(first) > 0


def find_layout(path: Path, likely: TextLayout | None = None) -> TextLayout:
    """`likely` is the layout of a sibling file. It is kept if the lines down to the first row agree."""
    if likely and _fits(path, likely):
        return likely
    return layout_of(path, *_head(path, HEAD_LINES))


def layout_of(path: Path, lines: list[str], line_end: str = "\n") -> TextLayout:
    body = [line for line in lines if re.search(r"\d", line) and not _is_comment(line)][-BODY_LINES:]
    separator = _separator(body)
    rows = [cells for line in body if _numbers(cells := _cells(line, separator))]
    if not rows:
        raise SenseGymError(f"{path} has no rows of numbers" if any(lines) else f"{path} is empty")
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    columns = zip(*(cells for cells in rows if len(cells) == width), strict=True)
    numeric = [index for index, cells in enumerate(columns) if _numbers(list(cells))]
    table = [[] if _is_comment(line) else _cells(line, separator) for line in lines]
    start = _first_row(lines, table, width, numeric)
    header = _header(path, lines[:start], separator, width, numeric)
    notes = []
    if header and len(header) > width and _is_comment(lines[start - 1]):
        notes.append(
            f"The header names more columns than the rows have; {header[width]} and on were dropped."
        )
        header = header[:width]
    if header and separator == SPACES and len(header) != width:
        raise SenseGymError(
            f"{path}: the header has {len(header)} words and the rows {width}; separate the columns by commas"
        )
    numbers = [cell for cells in table[start:] for cell in cells if NUMBER.fullmatch(cell)]
    comma = _has_decimal_comma(path, numbers, separator)
    if header:
        header = with_units(with_bodies(header, table[: max(0, axes_row(table))]), table[start - 1])
    names = [*(header or []), *[""] * (width - len(header or []))]
    return TextLayout(
        separator,
        line_end,
        numbered(names, header is None),
        start,
        tuple(numeric) * comma,
        any(MINUS in line for line in lines[start:]),
        lines[:start],
        notes,
    )


def count_lines(paths: list[Path], layout: TextLayout) -> int:
    lines = 0
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**22):
                lines += block.count(layout.line_end.encode())
    return lines


def scan_text(paths: list[Path], layout: TextLayout, with_file: bool) -> pl.LazyFrame:
    """Every cell as text, without the empty rows. One column more than the header's catches longer rows."""
    names, spaced = [*layout.names, SURPLUS], layout.separator == SPACES
    frame = pl.scan_csv(
        paths,
        has_header=False,
        separator="\x1f" if spaced else layout.separator,
        quote_char=None if spaced else '"',
        eol_char=layout.line_end,
        skip_lines=layout.skipped,
        schema=dict.fromkeys(names[:1] if spaced else names, pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        encoding="utf8-lossy",
        glob=False,
        row_index_name=ROW,
        include_file_paths=FILE if with_file else None,
    )
    frame = frame.filter(~pl.nth(1).str.contains(REMARK).fill_null(False))
    if spaced:
        words = (
            pl.nth(1).str.replace_all("\t", " ", literal=True).str.split(" ").list.filter(pl.element() != "")
        )
        frame = frame.with_columns(words).with_columns(
            pl.nth(1).list.get(index, null_on_oob=True).alias(name) for index, name in enumerate(names)
        )
    cells = [pl.col(name).str.strip_chars(' \t\r"\xa0') for name in names]
    if layout.typeset_minus:
        cells = [cell.str.replace_all(MINUS, "-", literal=True) for cell in cells]
    for index in layout.comma_columns:
        # A point may mark thousands here, so it must not be read as a number.
        marked = cells[index].str.replace(r"\d\.\d.*", "$0 (a point, among decimal commas)")
        cells[index] = (
            pl.when(marked == cells[index]).then(marked.str.replace(",", ".", literal=True)).otherwise(marked)
        )
    return frame.with_columns(cells).filter(pl.any_horizontal(pl.col(name) != "" for name in names))
