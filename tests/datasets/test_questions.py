"""Where a log is ambiguous, the command asks, and what it prints works when pasted into a shell."""

import json
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from sensegym import SenseGymError, certify
from sensegym.certification.certificate import Certificate
from sensegym.cli.main import main

EPISODES, STEPS = 40, 16
EPISODE, STEP = np.divmod(np.arange(EPISODES * STEPS), STEPS)
RNG = np.random.default_rng(0)
HEADING = RNG.uniform(0, 7, EPISODES)[EPISODE]
# Straight lines at 0.1 a step, so a tolerance of 0.55 allows 5 steps.
X, Y = RNG.uniform(-20, 20, (2, EPISODES))[:, EPISODE] + 0.1 * STEP * [np.cos(HEADING), np.sin(HEADING)]
VOLTS = RNG.normal(12_000, 10, len(X))
WALKS = pl.DataFrame({"episode": EPISODE, "t": STEP, "x": X, "y": Y})
BY_FRAME = WALKS.select("t", "episode", "x", "y").sort("t", "episode")
AWKWARD = {"x": "it's  $HOME; `a` x", "y": "it's  $HOME; `a` y"}

LOGS = {
    "mixed units": WALKS.with_columns(vx=-VOLTS, vy=VOLTS, battery_mv=VOLTS).write_csv(),
    "stated units": WALKS.with_columns(z=VOLTS).write_csv().replace("x,y,z", "x [m],y [m],z [mm]"),
    "a row of units": WALKS.with_columns(z=VOLTS).write_csv().replace("z\n", "z\n-,s,m,m,mm\n"),
    "names to quote": WALKS.with_columns(volts=VOLTS).rename(AWKWARD).write_csv(),
    "names like options": WALKS.with_columns(volts=VOLTS).rename({"x": "--x", "y": "-y"}).write_csv(),
    "no header": WALKS.write_csv(include_header=False),
    "no header, by frame": BY_FRAME.write_csv(include_header=False),
    "pandas' numbers": "0,1,2,3\n" + WALKS.write_csv(include_header=False),
    "foreign names": "Lauf,Zeit,a,b\n" + WALKS.write_csv(include_header=False),
    "foreign keys": "Lauf,Zeit,x,y\n" + WALKS.write_csv(include_header=False),
    "foreign id": BY_FRAME.rename({"episode": "bird"}).write_csv(),
    "trials per subject": WALKS.with_columns(episode=EPISODE % 4, subject=EPISODE // 4).write_csv(),
    "agents in a scene": WALKS.drop("t").with_columns(episode=EPISODE // 2, agent_id=EPISODE % 2).write_csv(),
    "reused index": WALKS.with_columns(episode=EPISODE % 37).write_csv(),
    "coarse clock": WALKS.with_columns(t=STEP // 4, frame=STEP).write_csv(),
    "uneven clock": WALKS.with_columns(t=2.0**STEP).write_csv(),
}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Certificate, "plot", lambda *_: None)


def offered(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["certify", *arguments, "--tolerance", "0.55", "--json"])
    return str(stop.value).splitlines()[1:]


def pasted(command, capsys):
    """A real shell splits the command into words."""
    script = f"sensegym() {{ printf '%s\\0' \"$@\"; }}; {command}"
    main(subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.split("\0")[:-1])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", LOGS)
def test_every_offered_command_works_and_the_first_is_right(tmp_path, capsys, name):
    (tmp_path / "-my  log's (1).csv").write_text(LOGS[name])
    first, *_ = [pasted(command, capsys) for command in offered("./-my  log's (1).csv")]
    assert (first["episodes"], first["deadline"]) == (EPISODES, 5)


def test_the_installed_command_runs_what_it_printed(tmp_path):
    (tmp_path / "a b.csv").write_text(LOGS["names to quote"])
    (tmp_path / "sensegym").write_text(f'#!/bin/sh\nexec "{sys.executable}" -P -m sensegym "$@"\n')
    (tmp_path / "sensegym").chmod(0o755)
    (command,) = offered("a b.csv", "--alpha", "0.2")
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    found = json.loads(subprocess.run(command, shell=True, capture_output=True, env=environment).stdout)
    assert (found["columns"], found["alpha"], found["deadline"]) == (list(AWKWARD.values()), 0.2, 5)


def test_a_bare_matrix_is_asked_about(capsys):
    np.save("walks.npy", WALKS.to_numpy())
    assert pasted(offered("walks.npy")[0], capsys)["deadline"] == 5


def test_one_recording_without_names_is_offered_as_one(tmp_path, capsys):
    for name, columns in ("timed.txt", [np.arange(len(X)) / 10, X, Y]), ("bare.txt", [X, Y]):
        np.savetxt(name, np.column_stack(columns))
        found = pasted(offered(name)[0], capsys)
        assert (found["episodes"], len(found["columns"])) == (1, 2)


def test_an_offered_command_keeps_ground_truth_and_delay(capsys):
    WALKS.with_columns(true_x=X, true_y=Y, volts=VOLTS).write_csv("log.csv")
    (command,) = offered("log.csv", "--ground-truth", "true", "--delay", "1")
    found = pasted(command, capsys)
    assert found["ground_truth"] == ["true_x", "true_y"]
    assert found["deadline"] == 4  # Each sense is one step old when it is delivered.


def test_free_keys_ask_for_the_paid_columns(capsys):
    WALKS.with_columns(volts=VOLTS).write_csv("log.csv")
    (command,) = offered("log.csv", "--free-keys", "volts")
    found = pasted(command, capsys)
    assert (found["columns"], found["free_keys"], found["deadline"]) == (["x", "y"], ["volts"], 5)


def test_python_is_told_the_options():
    with pytest.raises(SenseGymError, match=r"differ in unit \(x y, volts\).*Pass --columns x y$"):
        certify(WALKS.with_columns(volts=VOLTS), 1)


def test_several_kinds_of_action_are_asked_about_only_if_the_model_needs_them():
    log = WALKS.with_columns(action_arm_x=X, action_arm_y=Y, action_gripper=VOLTS)
    assert certify(log, 0.55).reading.actions == []
    with pytest.raises(SenseGymError, match="several kinds of action"):
        certify(log, 0.55, model=lambda belief, action: belief)
