"""The board's figures are those of today's code. If these fail after an intended change, run `make board`."""

import json

import pytest

from sensegym.board.entry import BUNDLED_ENTRIES, Entry, read_entry
from sensegym.board.packing import certificate_from_json, result_from_json
from sensegym.board.provenance import this_machine
from sensegym.board.submission import CLAIRVOYANT, Submission
from sensegym.board.verification import confirm
from sensegym.bundled import ROOT, import_file
from sensegym.core.registry import make_world
from sensegym.evaluation.protocol import load_protocol

remake = import_file(ROOT / "leaderboard/remake.py")
# Between them they read every key of a slow task. The fast tasks cover every scheduler.
SLOW_TASK_NAMES = ["uniform", "cusum", "hazard-clock", "ppo", "clairvoyant"]


@pytest.fixture(scope="module")
def pins():
    pins = json.loads(remake.PINS.read_bytes())
    assert list(pins) == remake.PINNED
    return pins


def as_entry(name, figures, versions):
    results = [result_from_json(each, remake.EPISODES) for each in figures["results"]]
    certificates = [certificate_from_json(each, remake.EPISODES) for each in figures["certificates"]]
    return Entry(Submission(name, "", "", {}, {}), load_protocol(), results, versions, False, certificates)


def test_the_pins_were_made_with_these_entries(pins):
    assert [name for name in pins if pins[name]["checksum"] != remake.checksum_of(name)] == []


@pytest.mark.parametrize("task", load_protocol().tasks)
def test_shipped_schedulers_score_as_pinned(pins, task):
    names = SLOW_TASK_NAMES if task in load_protocol().slow else remake.PINNED
    if "PushT" not in task:  # It is then hazard-clock.
        names = [name for name in names if name != "hazard-clock-physics"]
    faults = {}
    for name, now in remake.scores(remake.select_names(names, task), task=task).items():
        then = {part: [each for each in pins[name][part] if each["env"] == task] for part in now}
        versions = pins[name]["versions"]
        machine = this_machine() | {"sensegym": versions["sensegym"]}
        assert len(then["results"]) == 1
        verdict = confirm(as_entry(name, then, versions), as_entry(name, now, machine))
        if verdict.status == "refused" or (machine == versions and now != then):
            faults[name] = verdict.detail
    assert faults == {}


def test_the_clairvoyant_is_scored_on_the_tasks_without_a_delay():
    protocol = load_protocol()
    expected = [task for task in protocol.tasks if not make_world(task, 1).delay]
    assert len(expected) < len(protocol.tasks)
    assert CLAIRVOYANT.select_protocol(protocol).tasks == expected
    assert read_entry(BUNDLED_ENTRIES / "clairvoyant.json", protocol).protocol.tasks == expected
