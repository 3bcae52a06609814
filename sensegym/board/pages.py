"""The published board: a directory of pages and downloads that holds all that it links to."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markdown_it import MarkdownIt

from sensegym.board.entry import Entry
from sensegym.board.publication import (
    DOWNLOADS,
    GENERATED,
    STATUS_MEANINGS,
    Publication,
    citation,
    entry_json,
)
from sensegym.board.ranking import REFERENCE, Board, on_task
from sensegym.board.submission import file_stem
from sensegym.board.tables import (
    ALL_RANK_COLUMN,
    build_budget_table,
    build_certificate_table,
    build_overall_table,
    describe_task,
)
from sensegym.bundled import ROOT
from sensegym.errors import SenseGymError
from sensegym.evaluation.ranks import MARGIN
from sensegym.evaluation.sweep_certificates import task_label
from sensegym.report.plots import assign_styles
from sensegym.report.tables import Cell, Table
from sensegym.storage import write_whole

INSET = 34
ROUND_VALUES = [digit / 10**power for power in (3, 2, 1) for digit in (1, 2, 5)] + [1.0]
PADDING = 1.2


class Point(NamedTuple):
    budget: float
    score: float
    interval: tuple[float, float] | None = None


class Frontier:
    """The score on a log axis against the budget. `curves` is in drawing order, by scheduler."""

    width, height = 400, 360
    left, right, top, bottom = 62, 396, 10, 316

    def __init__(self, board: Board, task: str) -> None:
        cells = board.protocol.cells_of(task)
        self.budgets = sorted(cell.budget for cell in cells)
        self.curves = {
            each.name: [Point(cell.budget, each.weighted_icv[cell]) for cell in cells]
            for each in board.references
            if task in each.task_scores
        }
        entries = [*reversed(board.everyone.entries.values())]
        # Uniform is on top, since clocks that equal it would hide it.
        for entry in sorted(entries, key=lambda entry: entry.name == REFERENCE):
            pairs = zip(cells, on_task(entry, task), strict=True)
            self.curves[entry.name] = [
                Point(cell.budget, each.weighted_icv, each.interval()) for cell, each in pairs
            ]
        ranked = [each for entry in entries for each in on_task(entry, task)]
        least = min(each.weighted_icv for each in ranked) / PADDING
        # Lower scores are drawn at the foot, or the clairvoyant's zero would squeeze the other lines.
        self.foot = max((value for value in ROUND_VALUES if value <= least), default=ROUND_VALUES[0])
        self.low = self.foot / PADDING
        self.high = max(2 * self.foot, *(each.interval()[1] for each in ranked)) * PADDING

    def x(self, budget: float) -> float:
        first, last = self.budgets[0], self.budgets[-1]
        share = (budget - first) / (last - first) if last > first else 0.5
        return round(self.left + INSET + share * (self.right - self.left - 2 * INSET), 1)

    def y(self, score: float) -> float:
        share = math.log(max(score, self.foot) / self.low) / math.log(self.high / self.low)
        return round(self.bottom - share * (self.bottom - self.top), 1)

    @property
    def ticks(self) -> dict[float, str]:
        """Round values, with their labels."""
        labels = {value: f"{value:g}" for value in ROUND_VALUES if self.foot <= value <= self.high}
        return labels | {self.foot: f"≤{self.foot:g}"}


GUIDE = ROOT / "leaderboard" / "SUBMITTING.md"
COMMENT = re.compile(r"^<!--.*?-->\n", re.MULTILINE | re.DOTALL)  # These tell tests how to run an example.
REPOSITORY_LINK = re.compile(r"\[([^]]+)\]\(\.\./([^)]+)\)")  # The guide's text, and a path from the root.
GIF = ROOT / "leaderboard" / "pusht.gif"
SCHEDULERS = "schedulers"  # The directory of the entries' own pages.
UNMARKED = (".csv", ".gif")  # These have no room to say that they were generated.
RESULTS = re.compile(r"(?<=<!-- results -->).*?(?=<!-- /results -->)", re.DOTALL)


class TaskSection:
    """One task's part of a page: its description, its chart and a table per budget."""

    def __init__(self, task: str, board: Board) -> None:
        self.id, self.label, self.description = task, task_label(task), describe_task(task)
        self.middle = board.protocol.middle(task)
        self.tables = {cell.budget: build_budget_table(board, cell) for cell in board.protocol.cells_of(task)}
        self.middle_table = self.tables[self.middle.budget]
        self.frontier = Frontier(board, task)


def _get_page_path(name: str) -> str:
    return f"{SCHEDULERS}/{file_stem(name)}.html"


def _list_leaders(board: Board, count: int) -> list[str]:
    """Return the first `count` names of the main ranking, and uniform."""
    return list(dict.fromkeys([*list(board.main.ranks)[:count], REFERENCE]))


def _make_templates(board: Board) -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"label": task_label, "page": _get_page_path, "stem": file_stem}
    templates.globals |= {
        "board": board,
        "protocol": board.protocol,
        "overall": build_overall_table(board),
        "certificates": build_certificate_table(board),
        "sections": [TaskSection(task, board) for task in board.protocol.tasks],
    }
    return templates


def _get_score_cell(table: Table, name: str) -> Cell:
    """Return the first value in the row of scheduler `name`, in bold if it leads the main ranking."""
    for row in table.all_rows:
        if row.name == name:
            return Cell(row.cells[0].text, row.cells[0].value, bold=row.rank == 1)
    return Cell("-")


def _strip_notes(cells: Sequence[Cell]) -> list[Cell]:
    return [replace(cell, note="") for cell in cells]


def _render_readme(publication: Publication, templates: jinja2.Environment) -> str:
    def format_ranking(table: Table) -> str:
        rows = []
        for row in table.all_rows:
            name = replace(row.name_cell, link=_get_page_path(row.name) if row.entry else "")
            status = row.entry and publication.status(row.entry)
            rows.append([row.rank, row.rank_among_all, name, status, *_strip_notes(row.cells)])
        titles = ["rank", ALL_RANK_COLUMN.title, "scheduler", "status"]
        return Table("", [*titles, *table.value_columns], rows).to_markdown()

    def format_descriptions(table: Table) -> str:
        rows = ([row.name_cell, row.description] for row in table.all_rows)
        return Table("", ["scheduler", "what it does"], rows).to_markdown()

    def format_scores(section: TaskSection) -> str:
        rows = (
            [row.name_cell, *(_get_score_cell(table, row.name) for table in section.tables.values())]
            for row in section.middle_table.all_rows
        )
        return Table("", ["scheduler", *(f"budget {each:g}" for each in section.tables)], rows).to_markdown()

    template = templates.get_template("readme.md.j2")
    return template.render(ranking=format_ranking, descriptions=format_descriptions, scores=format_scores)


def _render_results(board: Board) -> str:
    """Return the summary for the project's README: the leaders' scores, and their certificates."""
    templates = _make_templates(board)
    context: dict[str, Any] = templates.globals
    sections, certificates = context["sections"], context["certificates"]
    columns, leaders = ["scheduler", *(section.label for section in sections)], _list_leaders(board, 3)
    budgets = [Cell(str(section.middle.budget), italic=True) for section in sections]
    rows = [
        [row.name_cell, *(_get_score_cell(section.middle_table, row.name) for section in sections)]
        for row in context["overall"].all_rows
        if row.name in leaders or row.rank is None
    ]
    tables = {"scores": Table("", columns, [[Cell("Senses per step", italic=True), *budgets], *rows])}
    if certificates:
        kept = [row for row in certificates.rows if row.rank in (1, None) or row.name == REFERENCE]
        tables["senses"] = Table("", columns, ([row.name_cell, *_strip_notes(row.cells[1:])] for row in kept))
    return templates.get_template("results.md.j2").render(tables)


def _render_guide(publication: Publication) -> str:
    def rewrite_link(match: re.Match[str]) -> str:
        target = publication.source_link(match[2])
        return f"[{match[1]}]({target})" if target else match[1]

    text = REPOSITORY_LINK.sub(rewrite_link, COMMENT.sub("", GUIDE.read_text("utf-8")))
    markdown = MarkdownIt("js-default")
    vars(markdown)["validateLink"] = bool  # By default it drops the file: URL of a checkout.
    return markdown.render(text)


def _render_texts(publication: Publication) -> dict[str, str]:
    """By path within the directory."""
    board, templates = publication.board, _make_templates(publication.board)
    names = [entry.name for entry in publication.entries]
    templates.globals |= {
        "generated": GENERATED,
        "publication": publication,
        "meanings": STATUS_MEANINGS,
        "margin": f"{MARGIN:.0%}",
        "styles": assign_styles(names),
        "chosen": _list_leaders(board, 2) + [each.name for each in board.references],
        "citation": citation(publication),
    }
    texts = {
        "README.md": _render_readme(publication, templates),
        "index.html": templates.get_template("page.html").render(),
        "submit.html": templates.get_template("guide.html").render(guide=_render_guide(publication)),
        "board.css": templates.get_template("page.css").render(),
        **{name: export(publication) for name, export in DOWNLOADS.items()},
    }
    for entry in publication.entries:
        texts[_get_page_path(entry.name)] = templates.get_template("entry.html").render(entry=entry)
        texts[f"{SCHEDULERS}/{file_stem(entry.name)}.json"] = entry_json(publication, entry)
    return texts


def _is_generated(path: Path) -> bool:
    """It says so at its top. Further down, anybody's source might."""
    return path.is_file() and GENERATED.encode() in path.read_bytes()[:100]


def render(publication: Publication, out: Path) -> list[Path]:
    """Write the board under `out`, and return those paths. The pages of withdrawn entries are removed.

    A file that was not generated is never overwritten or removed.
    """
    # A source may have Windows line endings, which git would not keep.
    files = {
        out / name: re.sub("\r+\n", "\n", text).encode() for name, text in _render_texts(publication).items()
    }
    files[out / GIF.name] = GIF.read_bytes()
    for path, content in files.items():
        ours = _is_generated(out / "index.html" if path.suffix in UNMARKED else path)
        if path.exists() and not ours and path.read_bytes() != content:
            raise SenseGymError(f"{path} is not a generated page, so it is left alone; choose another --out")
    for path, content in files.items():
        write_whole(path, content)
    for path in (out / SCHEDULERS).iterdir():
        if path not in files and _is_generated(path):
            path.unlink()
    return list(files)


def write_results(entries: Sequence[Entry], path: Path) -> None:
    """Rewrite what lies between `<!-- results -->` and `<!-- /results -->` in a Markdown file.

    It shows only the shipped `entries`, since another's pull request may not change that file.
    """
    text = path.read_text("utf-8")
    if not RESULTS.search(text):
        raise SenseGymError(f"{path} needs the lines <!-- results --> and <!-- /results -->")
    results = _render_results(Board([entry for entry in entries if entry.submission.shipped]))
    write_whole(path, RESULTS.sub(lambda _: f"\n{results}", text))
