"""The table model, and its renderings for the terminal, CSV, LaTeX and Markdown.

Every rendering escapes all text, so a user's names are never read as markup, commands or formulas. The
leaderboard's templates render the same model as HTML, and `plots.plot_tables` draws it.
"""

import csv
import html
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

PIPED_WIDTH = 200
PAGE_WIDTH = 100
MAX_DECIMALS = 6
FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[=+\-@]")  # A spreadsheet evaluates text that starts with this.
MARKDOWN_SYNTAX = re.compile(r"[\\`*_{}\[\]()#+!|~$:@]|(?<!\d)\.(?=\S)|\.(?=[^\s\d])")
LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the end of a row, a bracket or a star would be parsed as its option.
        "[": "{[}",
        "*": "{*}",
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)


def escape_latex(text: str) -> str:
    """Return `text` on one line, with every LaTeX special character escaped."""
    return " ".join(text.split()).translate(LATEX_ESCAPES)


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with GitHub's syntax for markup, links, emoji and mathematics escaped."""
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value != value:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def make_console(file: Any = None) -> Console:
    """Return a console that interprets no markup, and does not wrap tables that are written to a pipe."""
    console = Console(file=file, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console


def render_text(*blocks: Table | str) -> str:
    output = io.StringIO()
    for block in blocks:
        make_console(output).print(block)
    return output.getvalue()


@dataclass(frozen=True)
class Column:
    title: str
    help: str = ""
    position: float | None = None  # The column's x coordinate in a plot.

    @property
    def heading(self) -> str:
        """The title in LaTeX, Markdown and HTML."""
        return self.title[:1].upper() + self.title[1:]


@dataclass(frozen=True)
class Cell:
    """Formatted text. A rendering ignores the attributes that it cannot show."""

    text: str
    value: float | None = None  # The unrounded number, for sorting and for CSV.
    note: str = ""
    note_label: str = ""  # Precedes the note in HTML.
    ratio: float | None = None  # To a baseline's value. HTML shades the cell by it.
    bold: bool = False
    italic: bool = False
    link: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.note})" if self.note else self.text

    def to_latex(self) -> str:
        return escape_latex(self.text)

    def to_markdown(self) -> str:
        emphasis = "**" if self.bold else "*" if self.italic else ""
        text = emphasis + escape_markdown(self.text) + emphasis
        if self.link:
            text = f"[{text}]({self.link})"
        return f"{text} ({escape_markdown(self.note)})" if self.note else text


@dataclass(frozen=True, kw_only=True)
class Estimate(Cell):
    """A value with its confidence interval. `bold` marks the best estimates among those compared."""

    value: float
    interval: tuple[float, float]
    decimals: int
    position: float | None = None  # Overrides the column's x coordinate in a plot.

    def _format_interval(self, template: str) -> str:
        return template.format(*(f"{limit:z.{self.decimals}f}" for limit in self.interval))

    def __str__(self) -> str:
        text = self.text + self._format_interval(" ({} to {})") + (" *" if self.bold else "")
        return f"{text}, {self.note}" if self.note else text

    def to_latex(self) -> str:
        text = rf"\textbf{{\boldmath${self.text}$}}" if self.bold else f"${self.text}$"
        text += self._format_interval(r" {{\scriptsize [${}$, ${}$]}}")
        return f"{text}, {escape_latex(self.note)}" if self.note else text


def choose_decimals(values: Sequence[float], intervals: Sequence[tuple[float, float]]) -> int:
    """Return enough decimals for three digits of the largest value, and one of the median interval."""
    widths = sorted(high - low for low, high in intervals)
    resolutions = max(map(abs, values)) / 100, widths[len(widths) // 2] / 2
    decimals = [-math.floor(math.log10(each)) for each in resolutions if 0 < each < math.inf]
    return min(max([0, *decimals]), MAX_DECIMALS)


def _to_cell(value: Any) -> Cell:
    if isinstance(value, Cell):
        return value
    return Cell("" if value is None else format_value(value))


def _to_csv_field(value: Any) -> Any:
    if isinstance(value, Cell):
        value = value.text if value.value is None else value.value
    if isinstance(value, str) and FORMULA_PREFIX.match(value):
        return f"'{value}"
    return value


class Table:
    """Rows of plain values or `Cell`s. A rich console prints it.

    Args:
        title: Shown in the terminal.
        columns: The columns, or their titles.
        rows: Each row yields one value per column, each time that it is iterated.
        references: Rows that are shown below the others, for comparison.
        keys: The titles of the columns that identify a row. With keys, a terminal table that is wider than
            `PAGE_WIDTH` is split into several, and each repeats them. Without keys, its text wraps.
        compact: Halve the padding in the terminal.
    """

    def __init__(
        self,
        title: str,
        columns: Iterable[Column | str],
        rows: Iterable[Iterable[Any]],
        references: Iterable[Iterable[Any]] = (),
        keys: Sequence[str] = (),
        compact: bool = False,
    ) -> None:
        self.title = title
        self.columns = [Column(column) if isinstance(column, str) else column for column in columns]
        self.rows: list[Any] = list(rows)
        self.references: list[Any] = list(references)
        self.keys = keys
        self.compact = compact
        self._key_indices = [[column.title for column in self.columns].index(key) for key in keys]

    @property
    def all_rows(self) -> list[Any]:
        return self.rows + self.references

    @property
    def value_columns(self) -> list[Column]:
        """The columns after the last key."""
        return self.columns[max(self._key_indices, default=-1) + 1 :]

    def _get_column_values(self, index: int) -> list[Any]:
        return [list(row)[index] for row in self.all_rows]

    def _select_columns(self, indices: Sequence[int], title: str) -> Table:
        def select(row: Iterable[Any]) -> list[Any]:
            values = list(row)
            return [values[index] for index in indices]

        rows, references = map(select, self.rows), map(select, self.references)
        return Table(title, select(self.columns), rows, references, self.keys, self.compact)

    def drop_column(self, title: str) -> Table:
        indices = [index for index, column in enumerate(self.columns) if column.title != title]
        return self._select_columns(indices, self.title)

    def _split_columns(self) -> list[Table]:
        if not self.keys:
            return [self]
        padding, max_width = (2, PAGE_WIDTH) if self.compact else (3, PAGE_WIDTH - 1)
        widths = [
            padding
            + max(cell_len(format_value(each)) for each in [column.title, *self._get_column_values(index)])
            for index, column in enumerate(self.columns)
        ]
        parts = [list(range(max(self._key_indices) + 2))]
        for index in range(len(parts[0]), len(self.columns)):
            if sum(widths[each] for each in (*parts[-1], index)) > max_width:
                parts.append(self._key_indices.copy())
            parts[-1].append(index)
        return [self._select_columns(part, self.title if part is parts[0] else "") for part in parts]

    def _to_rich(self) -> rich.table.Table:
        title = Text(self.title, "bold")
        table = rich.table.Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
        if self.compact:
            table.padding, table.pad_edge = (0, 1, 0, 0), False
        for index, column in enumerate(self.columns):
            has_text = any(isinstance(value, str | Cell) for value in self._get_column_values(index))
            table.add_column(Text(column.title), justify="left" if has_text else "right", overflow="fold")
        for row in self.all_rows:
            table.add_row(*(Text(format_value(value)) for value in row))
        return table

    def __rich_console__(self, *_: Any) -> Iterator[rich.table.Table]:
        return (part._to_rich() for part in self._split_columns())

    def to_csv(self, quote_text: bool = False) -> str:
        """Return CSV with unrounded numbers. Text that a spreadsheet would evaluate gets an apostrophe."""
        output = io.StringIO()
        writer = csv.writer(
            output, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC if quote_text else csv.QUOTE_MINIMAL
        )
        for row in [[column.title for column in self.columns], *self.all_rows]:
            writer.writerow(map(_to_csv_field, row))
        return output.getvalue()

    def to_latex(self) -> str:
        """Return a `tabular`, which needs the package booktabs."""

        def format_row(row: Iterable[Any]) -> str:
            return " & ".join(_to_cell(value).to_latex() for value in row) + r" \\"

        alignment = "".join("l" if column.title in self.keys else "r" for column in self.columns)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
        lines.append(format_row(column.heading for column in self.columns))
        for rows in filter(None, [self.rows, self.references]):
            lines += [r"\midrule", *map(format_row, rows)]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])

    def to_markdown(self) -> str:
        """Return a table in GitHub's Markdown. Columns of numeric `Cell`s are aligned right."""

        def format_row(row: Iterable[Any]) -> str:
            return "| " + " | ".join(_to_cell(value).to_markdown() for value in row) + " |"

        separator = "|"
        for index in range(len(self.columns)):
            is_numeric = any(_to_cell(each).value is not None for each in self._get_column_values(index))
            separator += "--:|" if is_numeric else "---|"
        header = format_row(column.heading for column in self.columns)
        return "\n".join([header, separator, *map(format_row, self.all_rows)])
