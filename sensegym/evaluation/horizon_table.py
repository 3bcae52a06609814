"""What a sweep of horizons and delays found: as a data frame, as tables and as a plot."""

from __future__ import annotations  # Some names are imported only for type checking.

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sensegym.errors import SenseGymError
from sensegym.evaluation.compare import comparable, is_higher_better
from sensegym.evaluation.scoring import Result, cluster_ratio
from sensegym.evaluation.sweep_table import ResultTables, flatten_result
from sensegym.evaluation.tables import metric_label
from sensegym.report.tables import Cell, Column, Estimate, Table, choose_decimals
from sensegym.stats.paired import SIGNIFICANCE, paired_interval

if TYPE_CHECKING:
    import polars
    from matplotlib.figure import Figure

NOT_ALLOWED = "chunk too short"
MAX_EXTRA_DECIMALS = 2

type Interval = tuple[float, float, float]  # An estimate, and the ends of its confidence interval.


class HorizonSweep(ResultTables):
    """What `sweep_horizons` found. Print it, or loop over it for the results.

    It prints the metric, each horizon's difference from the best of its delay, and success or return if that
    is not the metric. The differences are paired by episode, and the intervals of one delay hold together
    with 95% confidence. A horizon is tied with the best if its interval includes 0.

    Args:
        results: By horizon and delay. One in which a short chunk forced a call is left out.
        horizons: The rows of the tables.
        delays: Their columns.
        seed: That of the episodes.
        metric: What marks the best horizon, as in `sweep_horizons`.

    Attributes:
        best: By delay, the best horizon and then those tied with it.

    Examples:
        >>> import numpy as np, sensegym
        >>> def policy(observations):
        ...     return np.zeros((len(observations), 8, 1))
        >>> sensegym.sweep_horizons("Pendulum-v1", policy, [4, 8], [0, 2], episodes=2).best
        {0: [8, 4], 2: [4]}
    """

    def __init__(
        self,
        results: Mapping[tuple[int, int], Result],
        horizons: Sequence[int],
        delays: Sequence[int],
        seed: int = 0,
        metric: str | None = None,
    ) -> None:
        played = {cell: result for cell, result in results.items() if not result.forced_sense_fraction}
        if not played:
            raise SenseGymError(f"some chunks were too short for each of the horizons {list(horizons)}")
        self.results, _ = comparable(played.values(), None)
        self.horizons, self.delays, self.seed = list(horizons), list(delays), seed
        self._results = dict(zip(played, self.results, strict=True))
        outcomes = [name for name in ("success", "return") if name in self.results[0].outcomes]
        has_success = any(result.outcomes.get("success") for result in self.results)
        metric = metric or ("success" if has_success else "return")
        self._metric = metric.removeprefix("-")
        self._shown_metrics = list(dict.fromkeys([self._metric, *outcomes]))
        self._differences: dict[tuple[int, int], Interval] = {}
        self.best = {
            delay: self._compare_horizons(delay, metric) for delay in sorted({cell[1] for cell in played})
        }

    def _compare_horizons(self, delay: int, metric: str) -> list[int]:
        """Store each horizon's difference from the best, and return the best and those tied with it."""
        # Of equal scores the longest horizon is first, since it makes the fewest calls.
        allowed = [horizon for horizon in reversed(self.horizons) if (horizon, delay) in self._results]
        sign = -1 if is_higher_better(metric) else 1
        best, *others = sorted(
            allowed, key=lambda each: sign * self._results[each, delay].figure(self._metric)
        )
        ratios = {
            each: cluster_ratio(self._results[each, delay].per_episode, self._metric) for each in allowed
        }
        self._differences[best, delay], tied = (0.0, 0.0, 0.0), [best]
        for horizon in others:
            alpha = SIGNIFICANCE / math.comb(
                len(allowed), 2
            )  # Over all pairs, since the data chose the best.
            _, low, high = self._differences[horizon, delay] = paired_interval(
                ratios[horizon], ratios[best], alpha
            )
            if low <= 0 <= high:
                tied.append(horizon)
        return tied

    def _compute_intervals(self, name: str) -> dict[tuple[int, int], Interval]:
        return {cell: (result.figure(name), *result.interval(name)) for cell, result in self._results.items()}

    def to_frame(self) -> polars.DataFrame:
        """A polars frame with a row for each horizon and delay.

        `allowed` says whether it was played, and `best` whether it is best or tied for best. Success, return
        and the `difference` from the best have their intervals in columns that end in `_low` and `_high`.
        The other columns are those of a `Sweep`.
        """
        import polars

        intervals = {name: self._compute_intervals(name) for name in self._shown_metrics}
        intervals["difference"] = self._differences
        rows = []
        for delay, horizon in itertools.product(self.delays, self.horizons):
            result = self._results.get((horizon, delay))
            row: dict[str, Any] = {"horizon": horizon, "delay": delay, "allowed": result is not None}
            row["best"] = horizon in self.best.get(delay, ())
            if result is not None:
                for name, by_cell in intervals.items():
                    row[name], row[f"{name}_low"], row[f"{name}_high"] = by_cell[horizon, delay]
                row |= flatten_result(result, self.seed)
            rows.append(row)
        return polars.DataFrame(rows, infer_schema_length=None)

    def _build_table(self, title: str, intervals: dict[tuple[int, int], Interval], marks_best: bool) -> Table:
        decimals = choose_decimals(
            [value for value, _, _ in intervals.values()],
            [(low, high) for _, low, high in intervals.values()],
        )
        # An end that is rounded to 0 would read as a tie.
        ends = [min(abs(low), abs(high)) for _, low, high in intervals.values() if low * high > 0]
        if ends and intervals is self._differences:
            decimals = max(
                decimals, min(math.ceil(-math.log10(2 * min(ends))), decimals + MAX_EXTRA_DECIMALS)
            )

        def make_cell(horizon: int, delay: int) -> Cell:
            if (horizon, delay) not in intervals:
                return Cell(NOT_ALLOWED)
            value, low, high = intervals[horizon, delay]
            is_best = marks_best and horizon in self.best[delay]
            text = f"{value:z.{decimals}f}"
            return Estimate(text, value=value, interval=(low, high), decimals=decimals, bold=is_best)

        rows = [[horizon, *(make_cell(horizon, delay) for delay in self.delays)] for horizon in self.horizons]
        columns = [Column("horizon"), *(Column(f"delay {delay}") for delay in self.delays)]
        return Table(title, columns, rows, keys=["horizon"], compact=True)

    def _build_metric_table(self, name: str) -> Table:
        label = metric_label(name)
        return self._build_table(
            label[0].upper() + label[1:], self._compute_intervals(name), name == self._metric
        )

    def _build_tables(self) -> list[Table]:
        first, *others = map(self._build_metric_table, self._shown_metrics)
        differences = self._build_table(
            f"{first.title} minus that of the best horizon, paired by episode", self._differences, True
        )
        for row in differences.rows:
            for index, delay in enumerate(self.delays, 1):
                if [row[0]] == self.best.get(delay, [])[:1]:
                    row[index] = Cell("best")
        return [first, differences, *others]

    def _format_title(self) -> str:
        return f"{self.results[0].env}, {self.results[0].episodes:,} test episodes"

    def tables(self) -> list[Table | str]:
        """The tables as printed."""
        legend = "With 95% intervals. * Best for that delay, or tied: its difference from the best may be 0."
        return [f"{self._format_title()}\n", *self._build_tables(), legend]

    def _list_captioned_tables(self) -> list[tuple[str, Table]]:
        return [(f"{self._format_title()}: {table.title}", table) for table in self._build_tables()]

    def _draw(self) -> Figure:
        from sensegym.report.plots import plot_columns

        tables = {metric_label(name): self._build_metric_table(name) for name in self._shown_metrics}
        return plot_columns(tables, self._format_title(), "horizon (steps between calls)")
