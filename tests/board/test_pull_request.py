"""The check of an entry's pull request, on a local repository that holds the package and a tiny protocol."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import sensegym
from sensegym.board.entry import Entry, read_entry
from sensegym.board.status import Verdict, record_verdicts
from sensegym.board.submission import SHIPPED, Submission
from sensegym.bundled import ROOT, import_file
from sensegym.evaluation.protocol import parse_protocol
from sensegym.evaluation.sweep_certificates import Cheapest

PROTOCOL = """
version = 7
seed = 100
alpha = 0.1
[tasks."SenseGym/HazardCart-Coast-v0"]
budgets = [0.3]
episodes = { full = 100, quick = 20, certificate = 40 }
calibration_episodes = { full = 32, quick = 32, certificate = 64 }
"""
TINY = parse_protocol(PROTOCOL, full=True)
SOURCE = """
import sensegym
class mine(sensegym.Scheduler):
    weight_files = ("w.bin",)
    def urgency(self, obs):
        return obs["age"][:, 0]
"""
MINE = Submission("mine", "", "mine.py", {"mine.py": SOURCE}, {"w.bin": b"1\r\n"})
ENTRIES = Path("leaderboard/entries")
SCRIPT = "leaderboard/check_pull_request.py"
script = import_file(ROOT / SCRIPT)


def git(*arguments):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


def python(*arguments):
    """With the package of the repository that is the working directory."""
    environment = os.environ | {"PYTHONPATH": str(Path.cwd())}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, encoding="utf-8"
    )


def commit(render=False):
    if render:
        assert python("-X", "utf8", "-m", "sensegym", "leaderboard").returncode == 0
    git("add", "--all")
    git("commit", "-m", "Change")


def scored(submission, scheduler):
    matched, certified = (
        replace(sensegym.evaluate(scheduler, **asdict(cell)), scheduler=submission.name)
        for cell in (*TINY.cells, *TINY.certificates)
    )
    return Entry.scored_here(
        submission, TINY, [matched], [Cheapest(submission.name, certified.env, certified)]
    )


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """The branch `main` has a board of one, and `entry` adds an honest entry with its pages."""
    folder = tmp_path_factory.mktemp("origin")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in ("sensegym", "baselines", "agents", "leaderboard"):
            shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("entries", "verified.json"))
        for name in (".gitignore", ".gitattributes", "pyproject.toml"):
            shutil.copy(ROOT / name, name)
        Path("eval").mkdir()
        Path("eval/protocol.toml").write_text(PROTOCOL)
        uniform = {"uniform.py": SHIPPED["uniform"].read_text("utf-8")}
        scored(Submission("uniform", "", "uniform.py", uniform, {}), "uniform").write(ENTRIES)
        git("init", "-b", "main")
        git("config", "core.compression", "0")
        commit(render=True)
        git("switch", "-c", "entry")
        source = tmp_path_factory.mktemp("source") / "mine.py"
        source.write_text(SOURCE)
        scored(MINE, source).write(ENTRIES)
        commit(render=True)
    return folder


@pytest.fixture(autouse=True)
def proposal(origin, bundled, monkeypatch):
    """A branch to spoil, which starts as the honest one."""
    monkeypatch.chdir(origin)
    monkeypatch.setattr(script, "load_protocol", lambda: TINY)
    git("switch", "--force", "-C", "proposal", "entry")


@pytest.fixture
def refused(capfd, tmp_path):
    def refused(*options, render=False):
        commit(render)
        git("switch", "main")
        with pytest.raises(SystemExit, match="1"):
            script.main(["proposal", "--workers", "1", "--out", str(tmp_path), *options])
        return capfd.readouterr().out.replace("\\", "")

    return refused


def test_an_honest_entry_passes_as_the_workflow_runs_it():
    git("switch", "--detach", "main")
    git("merge", "--no-ff", "entry", "-m", "Merge")
    git("branch", "--force", "merged")
    git("checkout", "--detach", "HEAD^1")
    done = python(SCRIPT, "merged", "--workers", "1", "--fresh-seed", "101")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| mine | public | identical |" in done.stdout
    assert "| mine | secret | holds |" in done.stdout
    assert not (ENTRIES / "mine.json").exists()


@pytest.mark.parametrize("path", ["sensegym/board/verification.py", ".github/workflows/leaderboard.yml"])
@pytest.mark.parametrize("options", [(), ("--files-only",)])
def test_it_may_not_change_its_verifier(path, options, refused):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("")
    assert f"it changes {path}, and an entry may touch only leaderboard/" in refused(*options)


def test_listing_its_files_runs_nothing(capfd, monkeypatch):
    monkeypatch.setattr(script, "verify", None)
    git("switch", "main")
    script.main(["entry", "--files-only"])
    assert "touches only" in capfd.readouterr().out


def mark_verified():
    entry = read_entry(ENTRIES / "mine.json")
    record_verdicts([Verdict("mine", "identical", "", checksum=entry.checksum)], [ENTRIES])


def halve_score():
    content = json.loads((ENTRIES / "mine.json").read_bytes())
    content["results"][0]["weighted_icv"] /= 2
    (ENTRIES / "mine.json").write_text(json.dumps(content))


def make_program():
    (ENTRIES / "mine.json").chmod(0o755)
    git("update-index", "--chmod=+x", "leaderboard/entries/mine.json")


FAULTS = {
    "marks itself verified": (mark_verified, "verified.json, which is neither an entry nor"),
    "edits the check": (lambda: Path(SCRIPT).write_text(""), "request.py, which is neither an entry nor"),
    "old page": (lambda: git("checkout", "main", "leaderboard/README.md"), "not the freshly rendered"),
    "edits a page": (lambda: Path("leaderboard/index.html").write_text("1st"), "not the freshly rendered"),
    "edits its score": (halve_score, "its score was altered"),
    "deletes a rival": (lambda: (ENTRIES / "uniform.json").unlink(), "only a maintainer"),
    "misnamed": (lambda: (ENTRIES / "mine.json").rename(ENTRIES / "a.json"), "must be named mine.json"),
    "no weights": (lambda: shutil.rmtree(ENTRIES / "weights"), "'w.bin' is missing"),
    "stray weights": (lambda: (ENTRIES / "weights" / ("0" * 64)).touch(), "belongs to none"),
    "a program": (make_program, "must be a plain file"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_its_files_is_found_before_its_code_runs(fault, refused, monkeypatch):
    spoil, message = FAULTS[fault]
    monkeypatch.setattr(script, "verify", None)
    spoil()
    assert message in refused()


def test_a_close_entry_fails_and_the_verifiers_figures_are_offered(refused, tmp_path):
    honest = read_entry(ENTRIES / "mine.json")
    nudged = replace(honest.results[0], icv=0.999 * honest.results[0].icv)
    replace(honest, results=[nudged], versions=honest.versions | {"processor": "other"}).write(ENTRIES)
    summary = refused("--fresh-seed", "101", render=True)
    assert "| mine | public | close |" in summary
    assert "take mine.json from this run's artifact" in summary
    assert read_entry(tmp_path / "mine.json", TINY).results == honest.results


def test_a_pull_request_without_an_entry_passes(capfd):
    git("switch", "--force", "-C", "proposal", "main")
    Path("sensegym/board/verification.py").write_text("")
    commit()
    git("switch", "main")
    script.main(["proposal"])
    assert "nothing to check" in capfd.readouterr().out
