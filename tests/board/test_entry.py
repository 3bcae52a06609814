import ast
import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import SenseGymError, evaluate
from sensegym.board.entry import VERSION, Entry, checksum, read_entries, read_entry
from sensegym.board.packing import pack, unpack
from sensegym.board.submission import SHIPPED, Submission, file_stem, find_task_reference
from sensegym.evaluation.protocol import load_protocol
from sensegym.evaluation.sweep_certificates import task_label


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=300))
def test_packing_keeps_each_total_within_a_step_and_the_sum_within_half(values):
    totals = np.array(values)
    restored = unpack(pack(totals), len(totals))
    assert np.abs(restored - totals).max() <= 1 + 1e-6
    assert abs(restored.sum() - totals.sum()) <= 0.5 + 1e-6


@given(st.text(min_size=1), st.text(min_size=1))
def test_file_names_are_plain_and_distinct(first, second):
    assert set(file_stem(first)) <= set("abcdefghijklmnopqrstuvwxyz0123456789-")
    assert (file_stem(first) == file_stem(second)) == (first == second)


@pytest.mark.parametrize("name", ["con", "nul", "aux", "com1"])
def test_no_file_is_named_as_a_device_of_windows(name):
    assert file_stem(name).startswith(f"{name}-")


def test_an_entry_survives_its_file(make_entry, protocol, tmp_path):
    entry = make_entry("../é <b>", "Words.", {"w/gain.npz": b"\x00\x01"}, task_specific=True)
    path = entry.write(tmp_path / "out")
    assert path.parent == tmp_path / "out"
    assert read_entry(path, protocol) == entry


@pytest.mark.parametrize(
    ("source", "reference"),
    [
        ("from sensegym.toolkit import PushingFilter as Filter", "PushingFilter"),
        ("from sensegym.tasks.plant import Plant", "sensegym.tasks"),
        ("env = gym.make('SenseGym/Switch-Coast-v0')", "SenseGym/Switch-Coast-v0"),
        ("gain = 2 if 'Hopper' in data.task else 1", "Hopper"),
        ("from sensegym import Scheduler as Base, tasks", "from sensegym import Scheduler as Base, tasks"),
        ('inputs |= {"filtering": True}', "filtering"),
        ("inputs = dict(inputs, pushing=True)", "pushing"),
        ("pushing = switch = navigation = tasks = True", None),
        ("if __name__ == '__main__':\n    pass\nelse:\n    import mujoco", "mujoco"),
        ('"""Does well on PushT."""\nchopper = 1  # And on Hopper.', None),
        ("if __name__ == '__main__':\n    def main():\n        run('PushT')\n    run('Hopper')", None),
    ],
)
def test_code_that_refers_to_a_task_is_task_specific_without_a_declaration(source, reference):
    reason = Submission("mine", "", "mine.py", {"mine.py": source}, {}).task_specific_reason
    assert reason == (reference and f"the code in mine.py refers to {reference!r}")


@pytest.mark.parametrize("task", load_protocol().tasks)
def test_every_ranked_tasks_name_is_a_task_reference(task):
    label = task_label(task)
    for text in (label, label.lower(), f"SenseGym/{label}", f"{label}-Coast"):
        assert find_task_reference(f'gain = "{text}" in data.task').lower() == label.lower()


def change_result(**changes):
    return lambda content: content["results"][0].update(changes)


FORGERIES = {
    "score": (change_result(weighted_icv=0.01), "score was altered.*own episodes give"),
    "shaved score": (
        lambda content: change_result(weighted_icv=content["results"][0]["weighted_icv"] - 1e-4)(content),
        "own episodes give",
    ),
    "nan score": (change_result(weighted_icv=float("nan")), "own episodes give"),
    "bound": (change_result(weighted_icv_u95=0.149), "upper bound"),
    "bound below its share": (change_result(icv_u95=0.0), "out of order"),
    "text for a number": (change_result(icv="low"), "damaged"),
    "another's result": (change_result(scheduler="uniform"), "another run's"),
    "no episodes": (
        change_result(per_cluster={"steps": "", "violated_interval_steps": ""}),
        "totals are impossible",
    ),
    "a cell left out": (lambda content: content["results"].pop(), "damaged"),
    "source": (
        lambda content: content["sources"].update({"mine.py": "pass"}),
        "'mine.py' does not match its hash",
    ),
    "path": (lambda content: content["sources"].update({"../x.py": ""}), "outside its own directory"),
    "protocol version": (
        lambda content: content["protocol"].update(version=6),
        "version 6, .*version 7",
    ),
    "seed": (lambda content: content["protocol"]["cells"][0].update(seed=1), "not the protocol's"),
    "quick": (lambda content: content.update(quick=True), "never ranked"),
    "newer format": (lambda content: content.update(version=VERSION + 1), "upgrade"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forgery_is_refused_by_name_even_with_a_mended_checksum(forgery, make_entry, protocol, tmp_path):
    path = make_entry("mine").write(tmp_path)
    content = json.loads(path.read_text())
    edit, message = FORGERIES[forgery]
    edit(content)
    path.write_text(json.dumps(content | {"checksum": checksum(content)}))
    with pytest.raises(SenseGymError, match=f"'mine'.*{message}"):
        read_entry(path, protocol)


def test_any_other_edit_breaks_the_checksum_but_reformatting_does_not(make_entry, protocol, tmp_path):
    path = make_entry("mine").write(tmp_path)
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert read_entry(path, protocol).name == "mine"
    content["results"][0]["icv"] /= 2
    path.write_text(json.dumps(content))
    with pytest.raises(SenseGymError, match="checksum"):
        read_entry(path, protocol)


@pytest.mark.parametrize("text", [b"", b"[]", b'{"name": "x"', b"\xff\xfe\xfd", b'{"name": 3}'])
def test_other_files_are_refused(text, protocol, tmp_path):
    (tmp_path / "x.json").write_bytes(text)
    with pytest.raises(SenseGymError, match=r"x\.json.*damaged"):
        read_entry(tmp_path / "x.json", protocol)


def test_changed_or_missing_weights_are_refused(make_entry, protocol, tmp_path):
    path = make_entry("mine", weights={"gain.npz": b"1"}).write(tmp_path)
    (stored,) = (tmp_path / "weights").iterdir()
    stored.write_bytes(b"2")
    with pytest.raises(SenseGymError, match=r"'gain\.npz' does not match its hash"):
        read_entry(path, protocol)
    stored.unlink()
    with pytest.raises(SenseGymError, match=r"'gain\.npz' is missing"):
        read_entry(path, protocol)


@pytest.mark.parametrize("name", ["", " "])
def test_a_blank_name_is_refused(name):
    with pytest.raises(SenseGymError, match="blank"):
        Submission(name, "", "mine.py", {"mine.py": "pass"}, {})


@pytest.mark.parametrize("name", ["uniform", "Uniform", "uniform ", "\uff55niform"])
def test_a_shipped_name_needs_the_shipped_file(name):
    with pytest.raises(SenseGymError, match="taken by a shipped scheduler"):
        Submission(name, "", "mine.py", {"mine.py": "pass"}, {}).check_rankable()


def test_a_shipped_name_needs_the_shipped_weights():
    sources, name = {"ppo.py": SHIPPED["ppo"].read_text("utf-8")}, "weights/ppo/general.npz"
    Submission(
        "ppo", "", "ppo.py", sources, {name: (SHIPPED["ppo"].parent / name).read_bytes()}
    ).check_rankable()
    with pytest.raises(SenseGymError, match="not its files"):
        Submission("ppo", "", "ppo.py", sources, {name: b"retrained"}).check_rankable()


def test_only_a_change_of_code_voids_a_shipped_entry(board, make_entry, protocol, tmp_path, monkeypatch):
    source, edited = SHIPPED["uniform"].read_text("utf-8"), tmp_path / "uniform.py"
    monkeypatch.setitem(SHIPPED, "uniform", edited)
    edited.write_text('"""New words."""\n# A comment.\n' + ast.unparse(ast.parse(source)), "utf-8")
    make_entry("uniform").write(tmp_path / "out")
    assert read_entries(protocol, [tmp_path / "out"])[1] == []
    edited.write_text(source.replace("zeros", "ones"), "utf-8")
    with pytest.raises(SenseGymError, match="not its files"):
        read_entry(board / "uniform.json", protocol)


def test_duplicate_names_are_refused_and_quick_runs_passed_over(board, make_entry, protocol, tmp_path):
    make_entry("mine").write(board)
    make_entry("uniform").write(tmp_path / "out")  # The same submission again is no rival.
    make_entry("MINE").write(tmp_path / "out")
    replace(make_entry("hasty"), quick=True).write(tmp_path / "out")
    shutil.copy(board / "random.json", board / "random2.json")
    entries, refusals = read_entries(protocol, [tmp_path / "out"])
    assert sorted(entry.name for entry in entries) == ["mine", "random", "uniform"]
    assert [line.split()[0] for line in refusals if "duplicate name" in line] == ["'random'", "'MINE'"]


def test_an_entry_scored_on_a_subset_of_the_episodes_is_refused(board, make_entry, protocol):
    entry, cell = make_entry("mine"), protocol.cells[-1]
    subset = evaluate("uniform", **asdict(replace(cell, episodes=cell.episodes // 2)))
    forged = replace(subset, scheduler="mine", episodes=cell.episodes)
    Entry.scored_here(entry.submission, protocol, [*entry.results[:-1], forged]).write(board)
    entries, refusals = read_entries(protocol)
    assert sorted(entry.name for entry in entries) == ["random", "uniform"]
    assert refusals == ["'mine': its per-episode data is not of the other entries' episodes"]


@pytest.mark.parametrize("path", ["mine.py", "./mine.py", "MINE.py"])
def test_a_weight_cannot_take_the_place_of_the_source_that_is_shown(path):
    with pytest.raises(SenseGymError, match="two different files"):
        Submission("mine", "", "mine.py", {"mine.py": "# Harmless."}, {path: b"cheat()"})


@pytest.mark.parametrize("path", ["helper.py", "__pycache__/mine.cpython-311.pyc", "mine.SO"])
def test_code_among_the_weights_is_not_ranked(path, make_entry, tmp_path, protocol):
    written = make_entry("mine", weights={path: b"cheat()"}).write(tmp_path)
    assert read_entry(written).name == "mine"
    with pytest.raises(SenseGymError, match="code among its weights"):
        read_entry(written, protocol)


def test_a_date_that_is_yet_to_come_is_refused(make_entry, tmp_path):
    with pytest.raises(SenseGymError, match="yet to come"):
        read_entry(replace(make_entry("mine"), date="9999-01-01").write(tmp_path))
