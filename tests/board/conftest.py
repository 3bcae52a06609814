import json
import os
import shlex
from dataclasses import asdict, replace
from functools import cache

import pytest

import sensegym
from sensegym.board.entry import Entry
from sensegym.board.submission import SHIPPED, Submission
from sensegym.cli.main import main
from sensegym.evaluation.protocol import Cell, Protocol

SWITCH, CART = "SenseGym/Switch-Coast-v0", "SenseGym/HazardCart-Coast-v0"
TINY = Protocol(
    7, (Cell(SWITCH, 0.04, 100, 32, 100), Cell(SWITCH, 0.1, 100, 32, 100), Cell(CART, 0.3, 100, 32, 100))
)
QUICK = replace(TINY, cells=tuple(replace(cell, episodes=20) for cell in TINY.cells))

SOURCE = '''\
import os, time
from pathlib import Path
import numpy as np
import sensegym
{top}

@sensegym.register_scheduler({name!r})
class Mine(sensegym.Scheduler):
    """Shortens its clock by the cue."""
    {body}

    def urgency(self, obs):
        return {urgency}
'''
CUED = 'obs["age"][:, 0] * (0.3 + obs["cue"][:, 0])'


@pytest.fixture
def protocol():
    return TINY


@pytest.fixture(autouse=True)
def bundled(tmp_path, monkeypatch):
    """The tiny protocol, an empty board in place of the shipped one, and a working directory."""
    monkeypatch.setattr(
        "sensegym.evaluation.protocol.load_protocol", lambda full=True: TINY if full else QUICK
    )
    monkeypatch.setattr("sensegym.board.entry.BUNDLED_ENTRIES", tmp_path / "bundled")
    monkeypatch.setattr("sensegym.board.fresh.draw_key", lambda: 2**127)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "bundled"


@pytest.fixture
def write_scheduler(tmp_path):
    def write(name="mine", urgency=CUED, top="", body="", file="mine.py"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(SOURCE.format(name=name, urgency=urgency, top=top, body=body), "utf-8")
        return file

    return write


@cache
def _results(scheduler):
    class Cued(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["age"][:, 0] * (0.3 + obs["cue"][:, 0])

    return [
        sensegym.evaluate(Cued if scheduler == "cued" else scheduler, **asdict(cell)) for cell in TINY.cells
    ]


@pytest.fixture
def make_entry():
    """An entry scored in this process: a shipped scheduler's, or the default source's under any name."""

    def make(name, description="", weights=None, task_specific=False):
        source = (
            SHIPPED[name].read_text("utf-8")
            if name in SHIPPED
            else SOURCE.format(name=name, urgency=CUED, top="", body="")
        )
        submission = Submission(
            name, description, "mine.py", {"mine.py": source}, weights or {}, task_specific
        )
        results = _results(name if name in SHIPPED else "cued")
        return Entry.scored_here(submission, TINY, (replace(result, scheduler=name) for result in results))

    return make


@pytest.fixture
def board(bundled, make_entry):
    for name in ("uniform", "random"):
        make_entry(name).write(bundled)
    return bundled


@pytest.fixture
def run(capfd):
    """Run a command line; with --json, return what it printed, parsed."""

    def run(line):
        main(shlex.split(line.replace(os.sep, "/")))
        printed = capfd.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


@pytest.fixture
def refusal(run):
    def refusal(line):
        with pytest.raises(SystemExit) as stop:
            run(line)
        assert "\n" not in stop.value.code
        return stop.value.code

    return refusal
