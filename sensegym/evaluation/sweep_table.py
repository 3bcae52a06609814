"""What a sweep found: as a data frame, and as a table for a terminal or a paper."""

from __future__ import annotations  # Some names are imported only for type checking.

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sensegym.evaluation.compare import Comparison, comparable
from sensegym.evaluation.scoring import SHARES, Result, pooled
from sensegym.evaluation.tables import metric_label
from sensegym.report.tables import Column, Estimate, Table, choose_decimals, escape_latex, render_text
from sensegym.scheduling.registry import SHIPPED
from sensegym.storage import write_whole

if TYPE_CHECKING:
    import polars
    from matplotlib.figure import Figure

type Optimum = Callable[[str, float], float | None]


def _write(path: str | Path | None, text: str) -> str:
    if path is not None:
        write_whole(path, text)
    return text


def _make_estimate(comparison: Comparison, name: str, decimals: int) -> Estimate:
    result, metric = comparison[name], comparison.metric
    value = result.figure(metric)
    return Estimate(
        f"{value:.{decimals}f}",
        value=value,
        interval=result.interval(metric),
        decimals=decimals,
        bold=comparison.rank(name) == 1,
        note=f"spends {result.budget:.3g}" if result.overspent else "",
        # A share includes the charge for overspending. Any other metric is plotted at the budget spent.
        position=result.budget if result.overspent and metric not in SHARES else None,
    )


def flatten_result(result: Result, seed: int) -> dict[str, Any]:
    """A row of a frame, with a column for each field and outcome."""
    fields = result.to_dict()
    outcomes = {
        f"outcome_{name}" if name in fields else name: value for name, value in fields.pop("outcomes").items()
    }
    return {"scheduler": result.scheduler, "seed": seed} | fields | outcomes


class ResultTables(ABC):
    """Results that print, plot and export."""

    results: list[Result]

    @abstractmethod
    def to_frame(self) -> polars.DataFrame: ...

    @abstractmethod
    def tables(self) -> list[Table | str]: ...

    @abstractmethod
    def _list_captioned_tables(self) -> list[tuple[str, Table]]: ...

    @abstractmethod
    def _draw(self) -> Figure: ...

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        return render_text(*self.tables())

    def to_csv(self, path: str | Path | None = None) -> str:
        """Return the frame as CSV, and write it to `path` if one is given.

        Text that a spreadsheet would take for a formula gets an apostrophe.
        """
        import polars

        frame = self.to_frame().cast({polars.Boolean: polars.String})
        return _write(path, Table("", frame.columns, frame.rows()).to_csv())

    def to_latex(self, path: str | Path | None = None) -> str:
        """Return a LaTeX `tabular` for each table, and write them to `path` if one is given.

        The best and those tied for best are bold. It needs the package booktabs.
        """
        lines = []
        for caption, table in self._list_captioned_tables():
            lines += [f"% {escape_latex(caption)}.", "% Bold: best, or tied for best.", table.to_latex()]
        return _write(path, "\n".join(lines) + "\n")

    def plot(self, path: str | Path | None = None) -> Figure:
        """Return a figure of the results, with 95% intervals.

        It is saved to `path` if one is given, which may end in png, svg, pdf or jpg.
        """
        from sensegym.report.plots import save

        figure = self._draw()
        if path is not None:
            save(figure, Path(path))
        return figure


class Sweep(ResultTables):
    """What `sweep` found. Print it for a table of each figure with its 95% interval.

    For a share, each end of the interval comes from the method of `bound="padded"`, which for a success rate
    is Clopper-Pearson. For any other outcome it is Student's interval. A scheduler that overspends comes last
    in a ranking by outcome, and the table says what it spends.

    Args:
        results: One result for each scheduler, budget and seed.
        seeds: The seed of each result.
        metric: What to rank by, as in `sweep`.

    Attributes:
        comparisons: `comparisons[env][budget]` is a `Comparison` on all seeds' episodes. It holds the ranks
            and the paired tests.

    Examples:
        >>> import sensegym
        >>> table = sensegym.sweep(["uniform"], "SenseGym/Linear-Coast-v0", [0.1], seeds=[1, 2], episodes=4)
        >>> table.to_frame()["seed"].to_list()
        [1, 2]
    """

    def __init__(self, results: Sequence[Result], seeds: Sequence[int], metric: str | None = None) -> None:
        (self.results, metric), self.seeds = comparable(results, metric), list(seeds)
        grouped: dict[str, dict[Any, dict[str, list[Result]]]] = {}
        for result in self.results:
            at_budget = grouped.setdefault(result.env, {}).setdefault(result.target_budget, {})
            at_budget.setdefault(result.scheduler, []).append(result)
        self.comparisons = {
            env: {
                budget: Comparison(map(pooled, budgets[budget].values()), metric)
                for budget in sorted(budgets)
            }
            for env, budgets in grouped.items()
        }

    def to_frame(self) -> polars.DataFrame:
        """A polars frame with a row for each result, and columns for its seed, fields and outcomes."""
        import polars

        rows = list(map(flatten_result, self.results, self.seeds, strict=True))
        return polars.DataFrame(rows, infer_schema_length=None)

    def _build_table(self, env: str, optimum: Optimum | None = None) -> Table:
        """Return a row per scheduler, ordered by the sum of its positions, and a column per budget."""
        by_budget = self.comparisons[env]
        comparisons = list(by_budget.values())
        metric = comparisons[0].metric
        results = [result for comparison in comparisons for result in comparison]
        decimals = choose_decimals(
            [result.figure(metric) for result in results], [result.interval(metric) for result in results]
        )
        names = [result.scheduler for result in comparisons[0]]
        names.sort(key=lambda name: sum(each.results.index(each[name]) for each in comparisons))
        rows = [[name, *(_make_estimate(each, name, decimals) for each in comparisons)] for name in names]
        references = []
        if optimum and metric == "weighted_icv":
            scores = [optimum(env, budget) for budget in by_budget]
            if None not in scores:
                references.append(["optimum", *(f"{score:.{decimals}f}" for score in scores)])
        title = f"{env}, {results[0].episodes:,} test episodes"
        columns = [Column("scheduler"), *(Column(f"budget {each:g}", position=each) for each in by_budget)]
        return Table(title, columns, rows, references, keys=["scheduler"], compact=True)

    def _get_first_comparison(self) -> Comparison:
        """All comparisons rank by the same metric."""
        return next(each for by_budget in self.comparisons.values() for each in by_budget.values())

    def _format_legend(self) -> str:
        comparison = self._get_first_comparison()
        better = "higher" if comparison.higher_is_better else "lower"
        label = metric_label(comparison.metric)
        return f"{label[0].upper()}{label[1:]} with its 95% interval; {better} is better"

    def tables(self, optimum: Optimum | None = None) -> list[Table | str]:
        """The tables as printed. `optimum(env, budget)` adds a row with the least weighted ICV."""
        tables = [self._build_table(env, optimum) for env in self.comparisons]
        return [*tables, f"{self._format_legend()}. * Best, or tied for best."]

    def _list_captioned_tables(self) -> list[tuple[str, Table]]:
        return [(f"{env}: {self._format_legend()}", self._build_table(env)) for env in self.comparisons]

    def _draw(self) -> Figure:
        from sensegym.report.plots import plot_tables

        metric = self._get_first_comparison().metric
        tables = {env: self._build_table(env) for env in self.comparisons}
        own_names = {result.scheduler for result in self.results} - set(SHIPPED)
        labels = "budget (senses per step)", metric_label(metric), f"{self._format_legend()}."
        return plot_tables(tables, *labels, metric in SHARES, own_names)
