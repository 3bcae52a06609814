"""The leaderboard's tables, which the terminal, the pages, Markdown and LaTeX all render."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from sensegym.board.entry import Entry
from sensegym.board.ranking import Board
from sensegym.board.status import Verdict
from sensegym.core.registry import TASKS
from sensegym.evaluation import protocol
from sensegym.evaluation.optimum import optimal_score, optimal_senses
from sensegym.evaluation.protocol import load_protocol
from sensegym.evaluation.ranks import FLOOR, result_ranks
from sensegym.evaluation.scoring import VALIDITY_LINE, Result
from sensegym.evaluation.sweep_certificates import NOT_CERTIFIED, Cheapest, certificates_title, task_label
from sensegym.evaluation.tables import score_columns
from sensegym.report.tables import Cell, Column, Table, format_value

ALL_RANK_COLUMN = Column("among all")
OPTIMUM_DESCRIPTION = "The best that any scheduler can expect, where it is known."
LATEX_SYMBOLS = {"pretrained": r"\dagger", "task-specific": r"\ddagger"}
RANGE_COLUMN = Column(
    "95% range", "Where the figure before it would likely lie, given endless test episodes."
)


@dataclass(frozen=True)
class Description:
    what: str
    tolerance: str | None = None
    event: str | None = None  # Completes "the intervals in which".
    outcomes: dict[str, dict[str, str]] = field(default_factory=dict)  # The `title` and `help` of each.


def describe_task(task: str) -> Description:
    """A task that is not ranked has only its summary."""
    written = tomllib.loads((files(__package__) / "descriptions.toml").read_text("utf-8"))
    return Description(**written[task]) if task in written else Description(f"{TASKS[task].summary}.")


class _NameCell(Cell):
    def to_latex(self) -> str:
        symbols = "".join(symbol for label, symbol in LATEX_SYMBOLS.items() if label in self.note)
        return super().to_latex() + (f"$^{{{symbols}}}$" if symbols else "")


@dataclass(frozen=True)
class SchedulerRow:
    """A row of a ranking. `rank` is in the main ranking. A reference has neither rank."""

    name: str
    entry: Entry | None
    cells: list[Cell]
    rank: int | None = None
    rank_among_all: int | None = None

    @property
    def description(self) -> str:
        return self.entry.submission.description if self.entry else OPTIMUM_DESCRIPTION

    @property
    def name_cell(self) -> Cell:
        note = ", ".join(self.entry.labels) if self.entry else ""
        return _NameCell(self.name, note=note, italic=self.rank_among_all is None)

    def __iter__(self) -> Iterator[Any]:
        return iter([self.rank, self.rank_among_all, self.name_cell, *self.cells])


def _make_ranking(
    board: Board,
    title: str,
    columns: Sequence[Column | str],
    cells: Mapping[str, list[Cell]],
    main_ranks: Mapping[str, int],
    all_ranks: Mapping[str, int],
) -> Table:
    """The mappings are by name. The main ranking comes first, then the other entries, then the references."""
    rows = [
        SchedulerRow(name, board.everyone.entries[name], cells[name], main_ranks.get(name), all_ranks[name])
        for name in {**main_ranks, **all_ranks}
    ]
    shown = [each for each in board.references if each.name in cells]
    references = [SchedulerRow(each.name, each.entry, cells[each.name]) for each in shown]
    return Table(title, ["rank", ALL_RANK_COLUMN, "scheduler", *columns], rows, references, ["scheduler"])


def _format_number(value: float | None, decimals: int = 4, ratio: float | None = None) -> Cell:
    if value is None or value != value:
        return Cell("-", value)
    return Cell(f"{value:.{decimals}f}", value, ratio=ratio)


def _format_range(low: float, high: float, decimals: int) -> Cell:
    return Cell(f"{low:.{decimals}f} to {high:.{decimals}f}", high)


def _format_certificate(certificate: Cheapest, uniform: Cheapest | None = None) -> Cell:
    senses = certificate.senses
    if not certificate.result:
        return Cell(NOT_CERTIFIED, senses)
    score = f"{certificate.result.weighted_icv:.3f}"
    return Cell(format_value(senses), senses, score, "score", senses / uniform.senses if uniform else None)


def _describe_groups(board: Board) -> str:
    labels: dict[str, list[str]] = {}
    for task in board.protocol.tasks:
        if group := load_protocol().groups.get(task):
            labels.setdefault(group, []).append(task_label(task))
    return "".join(f" {' and '.join(each)} count as one task." for each in labels.values())


def build_overall_table(board: Board) -> Table:
    tasks, cells = board.protocol.tasks, {}
    for name, each in board.everyone.standings.items():
        cells[name] = [_format_number(each.score, 3), _format_range(*each.interval, 3)]
        cells[name] += [_format_number(score, 3, ratio=score) for score in each.task_scores.values()]
    for reference in board.references:
        scores = [reference.score, None, *map(reference.task_scores.get, tasks)]
        cells[reference.name] = [_format_number(score, 3) for score in scores]
    overall = Column(
        "overall",
        f"The geometric mean, over tasks and budgets, of (its score + {FLOOR}) / (uniform's + {FLOOR}). "
        f"The {FLOOR} keeps scores near zero from deciding it. A task's column is the same for that task. "
        "A reference that lacks a task has no overall figure." + _describe_groups(board),
    )
    title = "Weighted ICV at matched budgets, relative to uniform; lower is better, and ties share a rank"
    columns: list[Column | str] = [overall, RANGE_COLUMN, *map(task_label, tasks)]
    return _make_ranking(board, title, columns, cells, board.main.ranks, board.everyone.ranks)


def build_certificate_table(board: Board) -> Table | None:
    """Return None if the protocol has no certificates."""
    if board.alpha is None:
        return None
    tasks, cells = board.protocol.tasks, {}
    for name, entry in board.everyone.entries.items():
        cells[name] = [_format_number(board.everyone.certificate_scores[name], 3)]
        cells[name] += map(_format_certificate, entry.certificates, board.uniform.certificates, strict=True)
    for each in board.references:
        by_task = {task: _format_number(each.senses.get(task)) for task in tasks}
        if each.entry:
            by_task |= {held.env: _format_certificate(held) for held in each.entry.certificates}
        cells[each.name] = [_format_number(each.certificate_score, 3), *by_task.values()]
    overall = Column(
        "overall",
        "The geometric mean, over tasks, of its senses / uniform's. A task on which it is not certified "
        "counts as sensing on every step. A few percent can be the luck of the calibration episodes."
        + _describe_groups(board),
    )
    columns: list[Column | str] = [overall, *map(task_label, tasks)]
    ranks = board.main.certificate_ranks, board.everyone.certificate_ranks
    return _make_ranking(board, certificates_title(board.alpha), columns, cells, *ranks)


def _build_unranked_columns(task: str, results: Sequence[Result]) -> dict[Column, list[Cell]]:
    description = describe_task(task)
    icv = Column("ICV", "The share of intervals that are violated, whatever their length.")
    columns = {
        RANGE_COLUMN: [_format_range(*each.interval(), 4) for each in results],
        icv: [_format_number(each.icv) for each in results],
    }
    if description.event:
        column = Column("event ICV", f"The same, among the intervals in which {description.event}.")
        columns[column] = [_format_number(each.eventful_icv) for each in results]
    for outcome, fields in description.outcomes.items():
        column = Column(fields["title"], fields["help"])
        columns[column] = [_format_number(each.outcomes.get(outcome), 2) for each in results]
    column = Column(
        f"within {VALIDITY_LINE}",
        f"Whether the weighted ICV and the ICV are both at most {VALIDITY_LINE}, with 95% confidence.",
    )
    columns[column] = [Cell(format_value(each.valid), int(not each.valid)) for each in results]
    return columns


def build_budget_table(board: Board, protocol_cell: protocol.Cell) -> Table:
    """Return the ranking on one task at one budget."""
    index = board.protocol.cells.index(protocol_cell)
    results = [entry.results[index] for entry in board.everyone.entries.values()]
    main_results = [entry.results[index] for entry in board.main.entries.values()]
    columns, cells = _build_unranked_columns(protocol_cell.env, results), {}
    for result, *unranked in zip(results, *columns.values(), strict=True):
        score = Cell(format_value(result.weighted_icv), result.weighted_icv, "overspent" * result.overspent)
        cells[result.scheduler] = [score, *unranked]
    for each in board.references:
        if protocol_cell in each.weighted_icv:
            cells[each.name] = [_format_number(each.weighted_icv[protocol_cell]), *[Cell("")] * len(columns)]
    score_column = Column(
        "score",
        "The weighted ICV: the share of steps that lie in violated intervals. Lower is better, and only "
        "this is ranked. If a scheduler overspent its budget, the excess counts as violated.",
    )
    title = f"{task_label(protocol_cell.env)} at budget {protocol_cell.budget}"
    ranks = result_ranks(main_results), result_ranks(results)
    return _make_ranking(board, title, [score_column, *columns], cells, *ranks)


def build_board_tables(board: Board) -> list[Table | str]:
    """Return what `sensegym leaderboard` prints."""
    blocks: list[Table | str] = [build_overall_table(board).drop_column(RANGE_COLUMN.title)]
    if certificates := build_certificate_table(board):
        blocks.append(certificates)
    legend = "Rank is among the entries that are neither pretrained nor task-specific. References have none."
    return [*blocks, f"Overall figures are relative to uniform.\n{legend}"]


def build_entry_tables(entry: Entry, clairvoyant: Entry | None) -> list[Table | str]:
    """Return an entry's figures, with the references' beside them."""
    clairvoyant_results = clairvoyant.results if clairvoyant else []
    clairvoyant_scores = {(each.env, each.target_budget): each.weighted_icv for each in clairvoyant_results}
    title = entry.name + "".join(f" ({label})" for label in entry.labels) + " (quick)" * entry.quick
    columns = ["task", "budget", *score_columns(entry.results[0]), "clairvoyant", "optimum"]
    rows: list[list[Any]] = [
        [
            task_label(result.env),
            f"{result.target_budget:g}{' (overspent)' * result.overspent}",
            *score_columns(result).values(),
            clairvoyant_scores.get((result.env, cell.budget)),
            optimal_score(result.env, cell.budget),
        ]
        for cell, result in zip(entry.protocol.cells, entry.results, strict=True)
    ]
    blocks: list[Table | str] = [Table(title, columns, rows, keys=["task", "budget"])]
    if cells := entry.protocol.certificates:
        clairvoyant_senses = {each.env: str(each) for each in clairvoyant.certificates} if clairvoyant else {}
        rows = [
            [
                task_label(each.env),
                str(entry.certificate(each.env)),
                clairvoyant_senses.get(each.env),
                optimal_senses(each.env, each.alpha),
            ]
            for each in cells
        ]
        columns = ["task", entry.name, "clairvoyant", "optimum"]
        blocks.append(Table(certificates_title(cells[0].alpha), columns, rows))
    failed = (each for each in entry.certificates if not each.result)
    return [*blocks, *(f"Not certified on {each.env}: {each.reason}." for each in failed)]


def build_verdict_table(verdicts: Sequence[Verdict]) -> Table:
    rows = ([each.name, each.episodes, each.status, each.detail] for each in verdicts)
    return Table("Verification", ["scheduler", "episodes", "verdict", "why"], rows)
