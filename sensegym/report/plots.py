"""Figures. They are built without pyplot, so they need no display and leave a user's backend alone."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter

from sensegym.errors import check_choice
from sensegym.report.tables import Estimate, Table
from sensegym.storage import replacing

COLUMNS = 3
MIN_SCORE = 1e-4  # Where a score of zero is drawn on a log axis.
MAX_PANEL_COLUMNS = 4
MAX_NAMED_LINES, LEADER_COUNT = 6, 3
LABEL_SPACING, ROW_INCHES = 0.06, 0.18
GREY = "#c4c4c4"
# Each can be read on white and on near black.
COLOURS = ("#2f7de1", "#e8710a", "#1a9c5b", "#d6409f", "#8b5cf6", "#0aa2b5", "#a98a00", "#d93636")
DASHES = ((), (5, 2), (1, 1.6), (6, 1.6, 1, 1.6), (6, 1.6, 1, 1.6, 1, 1.6))
MARKERS = "osD^v<>"  # One fewer than the colours, so that a colour comes back with another marker.


@dataclass(frozen=True)
class LineStyle:
    colour: str
    dashes: tuple[float, ...]  # Lengths on and off, in line widths.
    marker: str  # As matplotlib names it.


REFERENCE_STYLES = {
    "uniform": LineStyle("black", (4, 2), "x"),
    "clairvoyant": LineStyle("grey", (1, 1.6), "*"),
    "optimum": LineStyle("grey", (), "+"),
}


def assign_styles(names: Iterable[str]) -> dict[str, LineStyle]:
    """Return a style for each name and each reference. The first lines are solid, and 280 are distinct."""
    others = (name for name in names if name not in REFERENCE_STYLES)
    return {
        name: LineStyle(
            COLOURS[index % len(COLOURS)],
            DASHES[index // len(COLOURS) % len(DASHES)],
            MARKERS[index % len(MARKERS)],
        )
        for index, name in enumerate(others)
    } | REFERENCE_STYLES


def literal(text: str) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def panels(
    count: int = 1, columns: int = COLUMNS, size: tuple[float, float] = (4.6, 3.5)
) -> tuple[Figure, list[Any]]:
    """A figure with `count` axes of the given size in inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    return figure, axes


def save(figure: Figure, path: Path) -> Path:
    check_choice("picture format", path.suffix[1:].lower(), ("png", "svg", "pdf", "jpg"))
    with replacing(path) as scratch:
        figure.savefig(scratch, format=path.suffix[1:], dpi=110)
    return path


def line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Matplotlib's arguments for each scheduler's style. Uniform is on top, where no clock hides it."""
    return {
        name: {
            "color": style.colour,
            "marker": style.marker,
            "linestyle": (0, style.dashes) if style.dashes else "-",
            "zorder": 3 if name == "uniform" else 2,
        }
        for name, style in assign_styles(sorted(set(names))).items()
    }


def _set_log_scale(axis: Any, values: np.ndarray) -> float:
    """Return the y coordinate at which zero is drawn, a little below the least positive value."""
    floor = max(values[values > 0].min(initial=0.01) / 3, MIN_SCORE)
    axis.set_yscale("log")
    axis.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.yaxis.set_major_formatter("{x:g}")
    axis.yaxis.set_minor_formatter(NullFormatter())
    if values.min() < floor:
        transform = axis.get_yaxis_transform()
        axis.text(0.01, floor, f"{floor:.1g} or less", transform=transform, va="bottom", size=8)
        axis.axhline(floor, color="grey", linewidth=0.5)
    return floor


def _spread_labels(heights: np.ndarray) -> np.ndarray:
    """Heights in fractions of the axes, in the same order and at least `LABEL_SPACING` apart."""
    from scipy.optimize import isotonic_regression  # Slow to import, and few figures need it.

    order, offsets = np.argsort(heights), LABEL_SPACING * np.arange(len(heights))
    spread = np.empty(len(heights))
    spread[order] = isotonic_regression(heights[order] - offsets).x + offsets
    return spread


def _read_curve(table: Table, estimates: list[Estimate]) -> np.ndarray:
    """The x coordinates of a row, its values, and the two ends of their intervals."""
    pairs = zip(table.value_columns, estimates, strict=True)
    return np.transpose(
        [(cell.position or column.position, cell.value, *cell.interval) for column, cell in pairs]
    )


def _draw_lines(axis: Any, table: Table, styles: dict[str, LineStyle], log_scale: bool) -> None:
    curves = {name: _read_curve(table, estimates) for name, *estimates in table.rows}
    floor = _set_log_scale(axis, np.array([curve[1] for curve in curves.values()])) if log_scale else -np.inf
    line_ends = []
    for name, (x, *curve) in curves.items():
        values, lows, highs = np.maximum(curve, floor)
        if name not in styles:
            axis.plot(x, values, color=GREY, linewidth=0.8, zorder=1)
            continue
        style = styles[name]
        axis.plot(x, values, color=style.colour, marker=style.marker, markersize=4, dashes=style.dashes)
        if name != "clairvoyant":  # It is mostly at 0, where an interval would fill a log axis.
            axis.fill_between(x, lows, highs, color=style.colour, alpha=0.12, linewidth=0)
        line_ends.append((x[-1], values[-1]))
    axis.autoscale_view()
    heights = (axis.transScale + axis.transLimits).transform(line_ends)[:, 1]
    for name, height in zip(styles, _spread_labels(heights), strict=True):
        position: Any = {"x": 0.98, "y": height, "transform": axis.transAxes, "va": "center"}
        axis.text(s=literal(name), color=styles[name].colour, size=9, **position)
    if other_count := len(curves) - len(styles):
        axis.text(
            1, 1, f"grey: {other_count} others", transform=axis.transAxes, va="top", color="grey", size=8
        )
    ticks = [column.position for column in table.value_columns]
    axis.set_xticks(ticks, [f"{tick:g}" for tick in ticks])


def _draw_rows(axis: Any, table: Table, styles: dict[str, LineStyle]) -> None:
    for index, (name, estimate) in enumerate(table.rows):
        colour = styles[name].colour if name in styles else "grey"
        axis.plot(estimate.interval, [index, index], color=colour, alpha=0.4, linewidth=2)
        axis.plot(estimate.value, index, "o", color=colour, markersize=5)
    labels = [f"{name}, {estimate.note}" if estimate.note else name for name, estimate in table.rows]
    axis.set_yticks(range(len(labels)), list(map(literal, labels)), size=9)
    axis.set_ylim(len(labels) - 0.4, -0.6)


def _select_named_rows(table: Table, own_names: Collection[str]) -> list[str]:
    """The best rows, the best of `own_names` and the references; or all of a short table."""
    names = [name for name, *_ in table.rows]
    if len(names) <= MAX_NAMED_LINES:
        return names
    leaders = [name for name in names if name not in REFERENCE_STYLES][:LEADER_COUNT]
    leaders += [name for name in names if name in own_names][:LEADER_COUNT]
    return [name for name in names if name in leaders or name in REFERENCE_STYLES]


def plot_tables(
    tables: Mapping[str, Table],
    x_label: str,
    y_label: str,
    caption: str = "",
    log_scale: bool = False,
    own_names: Collection[str] = (),
) -> Figure:
    """Draw a panel for each title in `tables`. A row is a name and then an `Estimate` per column, best first.

    One column is drawn as labelled rows. Several are drawn as lines over the columns' `position`s, of which
    the best, and the best of `own_names`, are named. The others are grey.
    """
    ordered = sorted(tables.items(), key=lambda item: len(item[1].value_columns) == 1)
    row_counts = [len(table.rows) for table in tables.values() if len(table.value_columns) == 1]
    height = max(3.6, 1 + ROW_INCHES * max(row_counts, default=0))
    column_count = math.ceil(len(tables) / math.ceil(len(tables) / MAX_PANEL_COLUMNS))
    figure, axes = panels(len(tables), column_count, (4.8 if len(tables) > 1 else 7, height))
    named = {title: _select_named_rows(table, own_names) for title, table in ordered}
    all_styles = assign_styles(dict.fromkeys(name for names in named.values() for name in names))
    for (title, table), axis in zip(ordered, axes, strict=True):
        styles = {name: all_styles[name] for name in named[title]}
        if len(table.value_columns) == 1:
            _draw_rows(axis, table, styles)
            axis.set(xlabel=literal(f"{y_label} at {table.value_columns[0].title}"))
        else:
            _draw_lines(axis, table, styles, log_scale)
            axis.set(xlabel=literal(x_label), ylabel=literal(y_label))
        axis.set_title(literal(title), size=11, loc="left")
    figure.supxlabel(literal(caption), size=10)
    return figure


def plot_columns(tables: Mapping[str, Table], title: str, x_label: str) -> Figure:
    """Draw a panel for each y label in `tables`, with a line per column and a ring around each bold value.

    A row is its x coordinate, and then a cell per column. Only an `Estimate` is drawn.
    """
    figure, axes = panels(len(tables), size=(5, 3.8))
    for (y_label, table), axis in zip(tables.items(), axes, strict=True):
        names = [column.title for column in table.value_columns]
        styles = assign_styles(names)
        for index, name in enumerate(names, 1):
            rows = [row for row in table.rows if isinstance(row[index], Estimate)]
            points = np.reshape([(row[0], row[index].value, *row[index].interval) for row in rows], (-1, 4))
            x, values, lows, highs = points.T
            colour, is_bold = styles[name].colour, [row[index].bold for row in rows]
            axis.plot(x, values, color=colour, marker=styles[name].marker, markersize=4, label=literal(name))
            axis.fill_between(x, lows, highs, color=colour, alpha=0.15, linewidth=0)
            axis.scatter(x[is_bold], values[is_bold], s=110, facecolors="none", edgecolors=colour)
        axis.xaxis.set_major_locator(FixedLocator([row[0] for row in table.rows], nbins=12))
        axis.set(xlabel=literal(x_label), ylabel=literal(y_label))
    axes[0].scatter([], [], s=110, facecolors="none", edgecolors="black", label="best or tied")
    figure.suptitle(literal(title))
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2 * len(axes) + 2, frameon=False)
    return figure
