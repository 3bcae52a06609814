"""The published folder, read as files."""

import csv
import inspect
import json
import pkgutil
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from sensegym.board.entry import BUNDLED_ENTRIES, read_entries
from sensegym.board.pages import render, write_results
from sensegym.board.publication import Publication, repository_address
from sensegym.board.ranking import Board
from sensegym.board.status import Status, read_statuses
from sensegym.board.tables import describe_task
from sensegym.bundled import ROOT
from sensegym.core.registry import TASKS, make_world
from sensegym.errors import SenseGymError
from sensegym.evaluation.protocol import load_protocol
from sensegym.scheduling.registry import shipped_schedulers

NAME = '=<img src=x onerror="document.title=1">|*a*[b](c)$d$%&'
DESCRIPTION = "@</script><b>`x` &amp; \\| {{ 1 }} ~~y~~ _z_"
REPOSITORY = "https://forge.example/owner/name"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.ids, self.text = [], set(), ""
        text = path.read_text("utf-8")
        self.feed(MarkdownIt("js-default").render(text) if path.suffix == ".md" else text)

    def handle_starttag(self, tag, attrs):
        self.links += [value for key, value in attrs if key in ("href", "src")]
        self.ids |= {value for key, value in attrs if key == "id"}

    def handle_data(self, data):
        self.text += data


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*.*")}


@pytest.fixture
def pages(board, make_entry, run):
    make_entry(NAME, DESCRIPTION).write(board)
    make_entry("twin", weights={"w.npz": b"1"}, task_specific=True).write(board)
    assert NAME in run("leaderboard")
    return Path("leaderboard").resolve()


@pytest.fixture
def guide(tmp_path, monkeypatch):
    (tmp_path / "guide.md").write_text("# Enter\n\n<!-- run -->\nRead [this](../docs/x.md#y).\n")
    monkeypatch.setattr("sensegym.board.pages.GUIDE", tmp_path / "guide.md")


def test_the_folder_holds_all_that_it_links_to(pages):
    parsed = {path: Page(path) for path in [*pages.rglob("*.html"), pages / "README.md"]}
    reached = set()
    for path, page in parsed.items():
        for link in map(urlsplit, page.links):
            if not link.scheme:
                reached.add(target := (path.parent / link.path).resolve() if link.path else path)
                assert not link.fragment or link.fragment in parsed[target].ids
    assert reached | {pages / "README.md"} == {pages / name for name in contents(pages)}
    assert not [link for link in parsed[pages / "index.html"].links if link.startswith("http")]
    assert "url" not in (pages / "sensegym.bib").read_text()


def test_the_repository_is_a_setting(board, guide, run, refusal, monkeypatch, tmp_path):
    def links(options=""):
        run(f"leaderboard {options}")
        return Page(Path("leaderboard/submit.html")).links

    monkeypatch.setattr("sensegym.board.publication.SETTINGS", settings := tmp_path / "board.toml")
    settings.write_text('repository = ""')
    assert f"{ROOT.as_uri()}/docs/x.md#y" in links()
    with monkeypatch.context() as patch:
        patch.setattr("sensegym.board.publication.ROOT", tmp_path)  # It has no manual, as a wheel.
        assert not [link for link in links() if ".md" in link]
    assert "Enter\nRead this." in Page(Path("leaderboard/submit.html")).text
    settings.write_text(f'repository = "{REPOSITORY}.git"')
    assert f"{REPOSITORY}/blob/HEAD/docs/x.md#y" in links()
    assert f"url    = {{{REPOSITORY}}}" in Path("leaderboard/sensegym.bib").read_text()
    assert f"git clone {REPOSITORY} " in Page(Path("leaderboard/index.html")).text
    assert links(f"--repository {REPOSITORY}2/")[-1] == f"{REPOSITORY}2"
    for address in ("javascript:alert(1)", "https://me:word@forge.example/a", f"{REPOSITORY}}}"):
        assert "plain address" in refusal(f"leaderboard --repository '{address}'")


def test_users_text_stays_text(pages, make_entry):
    markdown = MarkdownIt().enable(["table", "strikethrough"])
    tokens = markdown.parse((pages / "README.md").read_text("utf-8"))
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.children]
    assert cells.count([("text", NAME)]) == 3
    assert [("link_open", ""), ("text", NAME), ("link_close", "")] in cells
    assert [("text", DESCRIPTION)] in cells

    (own,) = map(Page, pages.glob("schedulers/img*.html"))
    for text in (NAME, DESCRIPTION, make_entry(NAME).submission.sources["mine.py"]):
        assert text in own.text
    assert "x" not in own.links + Page(pages / "index.html").links

    with (pages / "sensegym.csv").open(encoding="utf-8") as file:
        first = next(csv.DictReader(file))
    assert (first["scheduler"], first["description"]) == (f"'{NAME}", f"'{DESCRIPTION}")
    (line,) = (line for line in (pages / "sensegym.tex").read_text().splitlines() if "onerror" in line)
    assert re.findall(r"(?<!\\)[$%&<>|]", line) == ["&"] * 5


def test_the_downloads_hold_the_entries_figures(pages, make_entry):
    with (pages / "sensegym.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["scheduler"] == "random"]
    board = json.loads((pages / "sensegym.json").read_text())
    own = json.loads((pages / "schedulers/random.json").read_text())
    scores = pytest.approx([result.weighted_icv for result in make_entry("random").results], rel=1e-5)
    assert [float(row["weighted_icv"]) for row in rows] == scores
    assert [each["weighted_icv"] for each in board["entries"][-1]["results"]] == scores
    assert [each["weighted_icv"] for each in own["results"]] == scores
    assert [(row["main_rank"], row["rank"]) for row in rows] == [("3", "4")] * 3
    for records in (rows, board["entries"][-1]["results"], own["results"]):
        for record, result in zip(records, make_entry("random").results, strict=True):
            interval = float(record["weighted_icv_low"]), float(record["weighted_icv_high"])
            assert interval == pytest.approx(result.interval(), rel=1e-5)
    assert [float(rows[0][f"overall_{end}"]) for end in ("low", "high")] == board["standings"][-1]["interval"]
    latex = (pages / "sensegym.tex").read_text()
    assert f"3 & random & {board['standings'][-1]['score']:.3f} & " in latex


def test_entries_outside_the_main_ranking_are_marked_in_every_table_and_download(pages, run):
    for text in (run("leaderboard"), (pages / "README.md").read_text("utf-8")):
        rows = [line for line in text.splitlines() if "twin" in line]
        assert rows
        assert all("(pretrained, task-specific)" in row for row in rows)
    rows = re.findall('<tr data-entry="twin">.*?</tr>', (pages / "index.html").read_text("utf-8"), re.S)
    assert len(rows) == 4
    assert all(">pretrained<" in row and ">task-specific<" in row for row in rows)
    assert "\n & twin$^{\\dagger\\ddagger}$" in (pages / "sensegym.tex").read_text()
    with (pages / "sensegym.csv").open(encoding="utf-8") as file:
        row = next(row for row in csv.DictReader(file) if row["scheduler"] == "twin")
    assert [row[key] for key in ("pretrained", "task_specific", "main_rank")] == ["True", "True", ""]
    board = json.loads((pages / "sensegym.json").read_text())
    assert [each["name"] for each in board["standings"] if each["task_specific"]] == ["twin"]
    assert [each["name"] for each in board["from_scratch"]["standings"]] == [NAME, "uniform", "random"]


def test_every_published_page_links_to_the_manual():
    remote_root = f"{repository_address()}/blob/HEAD"
    for path in BUNDLED_ENTRIES.parent.rglob("*.html"):
        links = (link.replace(remote_root, ROOT.as_posix()) for link in Page(path).links if ".md" in link)
        targets = {(path.parent / urlsplit(link).path).resolve() for link in links}
        assert ROOT / "docs/index.md" in targets
        assert all(target.is_file() for target in targets)


def test_status_date_and_commit_come_from_stored_data(make_entry, tmp_path):
    verdicts = {
        "uniform": ("identical", "holds"),
        "a": ("identical", None),
        "b": ("close", "holds"),
        "c": ("identical", "holds"),
    }
    entries = [replace(make_entry(name), date="2001-02-03", commit="1" * 40) for name in [*verdicts, "d"]]
    statuses = {
        entry.checksum: Status(*verdicts[entry.name], f"200{index}-01-01", str(index) * 40)
        for index, entry in enumerate(entries[:-1])
    }
    statuses["of no entry"] = Status("identical", None, "2020-01-01", None)
    paths = render(Publication(Board(entries), statuses), tmp_path / "one")
    render(Publication(Board(entries[::-1]), statuses), tmp_path / "two")
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert sorted(paths) == sorted((tmp_path / "one").rglob("*.*"))
    shown = json.loads((tmp_path / "one/sensegym.json").read_text())["entries"]
    assert [each["status"] for each in shown] == [
        "not verified",
        "close",
        "verified",
        "not verified",
        "verified",
    ]
    for name in ("index.html", "README.md", "sensegym.bib", "sensegym.tex", "sensegym.json"):
        text = (tmp_path / "one" / name).read_text("utf-8")
        assert ("2003-01-01" in text, "3" * 10 in text) == (True, True)


def test_an_entry_that_reproduces_but_fails_on_secret_episodes_is_not_published(make_entry):
    entries = [make_entry("uniform"), make_entry("mine")]
    statuses = {entries[1].checksum: Status("identical", "refused", "2003-01-01", None)}
    with pytest.raises(SenseGymError, match="refused 'mine': it failed verification on 2003-01-01"):
        Publication(Board(entries), statuses)


def test_a_verdict_stays_on_the_page(board, run):
    run("leaderboard --only random --workers 1")
    verified = contents(Path("leaderboard"))
    run("leaderboard")
    assert contents(Path("leaderboard")) == verified
    entries = json.loads(verified[Path("sensegym.json")])["entries"]
    assert [each["status"] for each in entries] == ["not verified", "verified"]


@pytest.mark.parametrize("name", ["README.md", "sensegym.csv", "schedulers/uniform.json"])
def test_a_foreign_file_is_never_overwritten(name, board, refusal):
    path = Path("mine", name)
    path.parent.mkdir(parents=True)
    path.write_text("Mine")
    assert "not a generated page" in refusal("leaderboard --out mine")
    assert contents(Path("mine")) == {Path(name): b"Mine"}


def test_a_refusal_leaves_the_pages_and_a_withdrawal_removes_its_own(pages, board, run, refusal):
    (pages / "schedulers/notes.html").write_text("Mine")
    before = contents(pages)
    (board / "twin.json").write_text("{}")
    assert "refused 'twin'" in refusal("leaderboard")
    assert contents(pages) == before
    (board / "twin.json").unlink()
    run("leaderboard")
    assert sorted(path.name for path in before.keys() - contents(pages).keys()) == ["twin.html", "twin.json"]


def test_results_are_written_between_the_marks_and_no_submission_changes_them(make_entry, tmp_path):
    entries = [make_entry(name) for name in ("uniform", "random")]
    path = tmp_path / "README.md"
    path.write_text("Before\n<!-- results -->\nstale\n<!-- /results -->\nAfter\n")
    write_results(entries, path)
    text = path.read_text()
    assert re.fullmatch(r"Before\n<!-- results -->\n\| Scheduler.*\n<!-- /results -->\nAfter\n", text, re.S)
    _, switch, cart = (f"{result.weighted_icv:.4f}" for result in entries[1].results)
    assert f"| random | {switch} | {cart} |" in text
    assert f"| uniform | **{entries[0].results[1].weighted_icv:.4f}** |" in text
    write_results([*entries, make_entry("mine"), make_entry("marked", task_specific=True)], path)
    assert path.read_text() == text
    path.write_text("No marks")
    with pytest.raises(SenseGymError, match="needs the lines"):
        write_results(entries, path)


@pytest.mark.parametrize("task", load_protocol().tasks)
def test_each_ranked_task_is_described_with_its_own_tolerance(task):
    default = inspect.signature(pkgutil.resolve_name(TASKS[task].world)).parameters["tolerance"].default
    stated = float(re.search(r"\d[\d.]*", describe_task(task).tolerance)[0])
    assert stated == (default or make_world(task, 1).tolerance)


def test_the_published_board_is_sound_and_current(tmp_path):
    entries, refusals = read_entries(load_protocol(), [BUNDLED_ENTRIES])
    assert refusals == []
    assert {*shipped_schedulers(), "clairvoyant"} <= {entry.name for entry in entries}
    publication = Publication(Board(entries), read_statuses([BUNDLED_ENTRIES]), repository_address())
    for path in render(publication, tmp_path):
        published = BUNDLED_ENTRIES.parent / path.relative_to(tmp_path)
        assert path.read_bytes().splitlines() == published.read_bytes().splitlines(), published
    readme = Path(shutil.copy(BUNDLED_ENTRIES.parents[1] / "README.md", tmp_path / "main.md"))
    text = readme.read_text("utf-8")
    write_results(entries, readme)
    assert readme.read_text("utf-8") == text


def test_a_stranger_changes_neither_the_citation_nor_the_line_endings(make_entry, tmp_path):
    ours, theirs = replace(make_entry("uniform"), date="2001-02-03", commit="1" * 40), make_entry("mine")
    sources = {path: text.replace("\n", "\r\n") for path, text in theirs.submission.sources.items()}
    theirs = replace(theirs, submission=replace(theirs.submission, sources=sources), commit="d" * 40)
    publication = Publication(Board([ours, theirs]))
    assert publication.newest == ("2001-02-03", "1" * 40)
    pages = [path for path in render(publication, tmp_path / "out") if path.suffix != ".gif"]
    assert not [path for path in pages if b"\r" in path.read_bytes()]
