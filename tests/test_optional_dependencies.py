"""A feature whose optional dependency is missing prints the command that installs it."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from sensegym.errors import EXTRA_PACKAGES, MissingDependencyError, format_pip_command, import_extra
from sensegym.pusht.real import GYM_PUSHT_PACKAGES

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


@pytest.fixture
def run_without_gym_pusht(tmp_path):
    for module in ("gym_pusht", "pymunk", "pygame", "cv2", "shapely"):
        (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    return lambda *arguments: subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
    )


def test_the_commands_name_the_packages_of_pyproject():
    for extra, packages in EXTRA_PACKAGES.items():
        assert packages == tuple(
            Requirement(line).name for line in PYPROJECT["project"]["optional-dependencies"][extra]
        )
    assert list(GYM_PUSHT_PACKAGES) == PYPROJECT["dependency-groups"]["gym-pusht"]
    assert " ".join(GYM_PUSHT_PACKAGES) in (ROOT / "docs/guides/pusht.md").read_text("utf-8")


def test_a_command_runs_in_a_shell_outside_the_clone(tmp_path):
    command = format_pip_command("--dry-run", "--no-index", "numpy~=2.0")
    assert "already satisfied: numpy" in subprocess.check_output(command, shell=True, cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("python_version", "module", "expected"),
    [
        ((3, 14), "h5py", "-m pip install fastexcel h5py mcap rosbags zarr"),
        ((3, 15), "zarr", "-m pip install fastexcel mcap rosbags zarr"),
        ((3, 15), "h5py", "h5py, which has no wheel for Python 3.15"),
    ],
)
def test_h5py_is_offered_only_where_it_has_a_wheel(python_version, module, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", python_version)
        with pytest.raises(MissingDependencyError, match=expected):
            import_extra(module, "logs")


@pytest.mark.parametrize(
    "arguments",
    [
        "audit",
        "corpus --out corpus.npz",
        "train --out weights",
        "reproduce oracle-planner",
        "evaluate uniform --settings physics=pymunk",
    ],
)
def test_a_feature_that_needs_gym_pusht_prints_its_install_command(arguments, run_without_gym_pusht):
    run = run_without_gym_pusht("-m", "sensegym", *arguments.split())
    assert run.stderr.strip().endswith(format_pip_command("--no-deps", *GYM_PUSHT_PACKAGES))
    assert "Traceback" not in run.stderr


def test_the_pusht_tasks_and_an_entrys_provenance_need_no_gym_pusht(run_without_gym_pusht):
    script = """
import gymnasium, sensegym
from sensegym.board.provenance import this_machine
this_machine()
for task in ("PushT-Coast", "PushTLatent-Coast", "PushTPixels-Coast", "PushT-Control"):
    env = gymnasium.make(f"SenseGym/{task}-v0", render_mode="rgb_array")
    env.reset(seed=0), env.step(env.action_space.sample()), env.render()
"""
    run = run_without_gym_pusht("-c", script)
    assert run.returncode == 0, run.stderr
