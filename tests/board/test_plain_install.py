import os
from dataclasses import replace
from pathlib import Path

import pytest

from sensegym.board.isolation import Limits, jobs_for
from sensegym.board.plain_install import plain_modules


def test_a_plain_install_has_its_libraries_own_needs_and_no_extra():
    assert {"json", "numpy", "scipy", "PIL", "llvmlite", "mujoco"} <= plain_modules()
    assert not {"torch", "stable_baselines3", "h5py", "dask", "pytest", "cv2"} & plain_modules()


@pytest.mark.parametrize(
    ("parts", "options", "module"),
    [
        ({"top": "import pytest"}, "--quick", "pytest"),
        ({"body": "def fit(self, budget, data): import nearby"}, "", "nearby"),
        (
            {"body": "def fit(self, budget, data): from sensegym.sb3 import ModelScheduler"},
            "--quick",
            "stable_baselines3",
        ),
    ],
)
def test_what_only_this_machine_has_is_refused(
    parts, options, module, refusal, write_scheduler, tmp_path, monkeypatch
):
    Path("nearby.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    line = refusal(f"submit {write_scheduler(**parts)} --workers 1 {options}")
    assert module in line
    assert "only what a plain install of SenseGym has; a torch network enters as exported weights" in line
    assert "'learn' extra" not in line
    assert f"{module}.py" not in line


def test_an_entry_may_do_without_a_module_and_its_folder_holds_no_seed(make_entry, protocol):
    top = """
import os, sys
from sensegym.sb3 import NetworkScheduler
assert sorted(os.listdir(sys.argv[1])) == ["files", "hidden"] and len(sys.argv) == 2
try:
    import pytest
except ImportError:
    pytest = None
assert pytest is None
"""
    mine = make_entry("mine")
    submission = replace(mine.submission, sources={"mine.py": top + mine.submission.sources["mine.py"]})
    (job,) = jobs_for(submission, replace(protocol, cells=protocol.cells[-1:]), Limits(), check=False)
    outcome = job.run(None)
    assert (outcome.failure, outcome.results) == (None, mine.results[-1:])
