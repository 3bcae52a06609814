import hashlib
import json
import os
import runpy
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import psutil
import pytest

import sensegym
from sensegym.board.isolation import Limits
from sensegym.board.submission import SHIPPED
from sensegym.board.submitting import submit
from sensegym.bundled import FILE_MODULE, ROOT
from sensegym.evaluation.jobs import Runner


def test_a_file_with_weights_becomes_an_entry_that_verifies(board, run, write_scheduler, protocol, tmp_path):
    file = write_scheduler(
        name="[b]gain",
        top='print("hello"); GAIN = np.load(Path(__file__).parent / "w/gain.npz")["gain"]',
        body='weight_files = ("w/*.npz",)',
        urgency='obs["age"][:, 0] * (GAIN + obs["cue"][:, 0])',
        file="own/mine.py",
    )
    (tmp_path / "own/w").mkdir()
    np.savez("own/w/gain.npz", gain=0.3)
    modules = set(sys.modules)
    (placing,) = run(f"submit {file} --json")["entries"]
    assert not [name for name in set(sys.modules) - modules if name.startswith(FILE_MODULE)]
    assert (placing["name"], placing["rank"], placing["out_of"]) == ("[b]gain", 1, 3)
    assert placing["pretrained"]
    with redirect_stdout(None):
        assert placing["results"][0] == sensegym.evaluate(file, **asdict(protocol.cells[0])).to_dict()

    content = json.loads(Path(placing["path"]).read_text())
    assert content["sources"] == {"mine.py": Path(file).read_text()}
    assert content["weight_hashes"] == {
        "w/gain.npz": hashlib.sha256(Path("own/w/gain.npz").read_bytes()).hexdigest()
    }
    assert content["versions"]["sensegym"] == sensegym.__version__

    shutil.rmtree("own")  # The entry's folder holds all that a verifier needs.
    checked = run(f"leaderboard --entries runs/entries --only {placing['path']} --json")
    assert [(verdict["name"], verdict["status"]) for verdict in checked["verdicts"]] == [
        ("[b]gain", "identical"),
        ("[b]gain", "holds"),
    ]


def test_a_quick_run_of_an_installed_package_is_marked_and_never_ranked(board, run, tmp_path, monkeypatch):
    files = {
        "plug/__init__.py": "",
        "plug/gains.py": "GAIN = 0.3",
        "plug/clock.py": (
            "import sensegym\nfrom .gains import GAIN\nclass Clock(sensegym.Scheduler):\n"
            "    def urgency(self, obs): return obs['age'][:, 0] * (GAIN + obs['cue'][:, 0])"
        ),
        "plug-1.dist-info/METADATA": "Name: plug\nVersion: 1",
        "plug-1.dist-info/entry_points.txt": "[sensegym.schedulers]\nplugged = plug.clock:Clock",
    }
    for name, text in files.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", "site", prepend=os.pathsep)
    assert "roughly place 1 of 3. A quick run is never ranked" in run("submit plugged --quick --out out")
    content = json.loads((tmp_path / "out/plugged.quick.json").read_text())
    assert content["quick"]
    assert content["sources"] == {name: text for name, text in files.items() if name.endswith(".py")}
    assert [each["name"] for each in run("leaderboard --entries out --json")["standings"]] == [
        "uniform",
        "random",
    ]


def test_a_quick_estimate_compares_the_cells_that_it_ran(board, protocol, tmp_path):
    quick = replace(protocol, cells=protocol.cells[1:], families=dict.fromkeys(protocol.tasks, "one"))
    (placing,) = submit(["uniform"], protocol, Runner(tmp_path / "out", 1), Limits(quick=True), quick)
    assert (placing.score, placing.estimated_place) == (1, 1)


def test_a_copy_of_a_shipped_file_submits_under_its_own_name(run):
    shutil.copy(SHIPPED["uniform"], "copy.py")
    (placing,) = run("submit copy.py --json")["entries"]
    assert (placing["name"], placing["score"], placing["rank"]) == ("uniform", 1, 1)


def test_an_entry_of_an_old_protocol_is_scored_anew_and_kept(board, run, refusal, protocol):
    shutil.copytree(ROOT / "tests/released/0.1.0/entries", "old", ignore=shutil.ignore_patterns("conf*"))
    path = Path("old/released-odometer.json")
    before = path.read_bytes()
    remedy = refusal("leaderboard --entries old").split("`")[1]
    (placing,) = run(remedy.removeprefix("sensegym ") + " --json")["entries"]
    direct = sensegym.evaluate(ROOT / "tests/released/0.1.0/own.py", **asdict(protocol.cells[0]))
    assert placing["results"][0] == direct.to_dict()
    assert path.with_suffix(".protocol-1.json").read_bytes() == before
    assert path.stem in [each["name"] for each in run("leaderboard --entries old --json")["standings"]]


def test_one_of_two_simultaneous_submits_is_refused(write_scheduler, protocol, tmp_path, monkeypatch):
    both_scored = threading.Barrier(2)

    def in_step(items, description, total):
        yield from items
        both_scored.wait(120)

    monkeypatch.setattr("sensegym.evaluation.jobs.progress", in_step)

    def enter(file):
        runner = Runner(tmp_path / "out", 1)
        return submit([file], replace(protocol, cells=protocol.cells[-1:]), runner, Limits())

    files = [write_scheduler(top=f"# {file}", file=file) for file in ("first.py", "second.py")]
    with ThreadPoolExecutor(2) as pool:
        won, lost = sorted(
            [pool.submit(enter, file) for file in files], key=lambda run: bool(run.exception())
        )
    assert "duplicate name: 'mine'" in str(lost.exception())
    (placing,) = won.result()
    assert json.loads(placing.path.read_text())["sources"] == placing.entry.submission.sources


GLUTTON = "import time; held = b'x' * 6 * 10**8; time.sleep(30)"
FAULTS = {
    "raises": ({"urgency": "1 / 0"}, "", "raised ZeroDivisionError at mine.py:13 in urgency"),
    "nan": ({"urgency": 'obs["age"][:, 0] * np.nan'}, "", "must be finite"),
    "hangs": ({"top": "time.sleep(60)"}, "--time-limit 1", "time limit of 1 s"),
    "eats memory": (
        {"top": "held = np.ones(10**8); time.sleep(60)"},
        "--memory-limit 0.3",
        "memory limit of 0.3 GB",
    ),
    "its child eats memory": (
        {"top": f"import subprocess, sys; subprocess.run([sys.executable, '-c', {GLUTTON!r}])"},
        "--memory-limit 0.5",
        "memory limit of 0.5 GB",
    ),
    "asks for too much": ({"top": "np.ones(10**15)"}, "", "Unable to allocate"),
    "dies": ({"top": "os._exit(3)"}, "", "died with status 3"),
    "exits": ({"top": "raise SystemExit(0)"}, "", "raised SystemExit at mine.py:5"),
    "syntax": ({"top": "def"}, "", "SyntaxError"),
    "second module": ({"top": "import my_other_file"}, "", "at mine.py:5 .* files in its weight_files"),
    "no weights": ({"body": 'weight_files = ["w.npz"]'}, "", "'w.npz', which matches no file"),
    "undeclared file": ({"top": 'Path("note.txt").read_text()'}, "", "only the files.*weight_files"),
    "shipped name": ({"name": "conformal"}, "--replace", "'conformal' is already taken"),
    "a reference's name": ({"name": "Optimum"}, "--replace", "taken by a reference"),
    "existing name": ({"name": "Rival"}, "", "duplicate name: 'Rival'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_a_report_and_leaves_the_board_untouched(fault, board, make_entry, run, write_scheduler):
    parts, options, message = FAULTS[fault]
    make_entry("rival").write(board)
    Path("note.txt").touch()
    Path("my_other_file.py").touch()
    before = {path: path.read_bytes() for path in board.iterdir()}
    running = set(psutil.Process().children())
    with pytest.raises(SystemExit, match=message):
        run(f"submit {write_scheduler(**parts)} --out {board} --workers 1 {options}")
    assert {path: path.read_bytes() for path in board.iterdir()} == before
    assert set(psutil.Process().children()) <= running


def test_the_script_is_the_command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["submit.py", "absent.py"])
    with pytest.raises(SystemExit, match=r"absent\.py does not exist"):
        runpy.run_path(str(ROOT / "leaderboard/submit.py"), run_name="__main__")


def test_python_files_among_the_weight_files_are_published_as_source(run, write_scheduler, tmp_path):
    file = write_scheduler(body='weight_files = ("*",)', file="own/mine.py")
    (tmp_path / "own/notes.py").write_text("NOTE = 1\n")
    (tmp_path / "own/table.txt").write_text("1")
    content = json.loads(Path(run(f"submit {file} --quick --json")["entries"][0]["path"]).read_text())
    assert (set(content["sources"]), set(content["weight_hashes"])) == (
        {"mine.py", "notes.py"},
        {"table.txt"},
    )


def test_a_module_among_the_weight_files_can_be_imported_and_is_no_weight(run, write_scheduler):
    Path("helper.py").write_text("GAIN = 2\n")
    file = write_scheduler(top="import helper", body='weight_files = ("helper.py",)')
    assert run(f"submit {file} --quick --workers 1 --json")["entries"][0]["pretrained"] is False


def test_a_quick_run_keeps_that_of_another_source(run, write_scheduler):
    def submit_quickly(urgency):
        file = write_scheduler(name="mine", urgency=urgency)
        return Path(run(f"submit {file} --quick --workers 1 --json")["entries"][0]["path"])

    first = submit_quickly('obs["age"][:, 0]')
    content = first.read_bytes()
    assert submit_quickly('obs["cue"][:, 0]').name == "mine-2.quick.json"
    assert first.read_bytes() == content
