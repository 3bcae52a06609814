"""No command overwrites the results of a different run, and a rerun keeps its file names."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sensegym.cli.main import main
from sensegym.errors import SenseGymError
from sensegym.report.output_files import claim_outputs, save_outputs
from sensegym.vnjepa.__main__ import regenerate

TASK = """
import numpy as np
import sensegym

task = sensegym.make_task(
    "Pendulum-v1",
    "hold",
    controller=lambda beliefs: np.zeros((len(beliefs), 1)),
    tolerance={tolerance},
    max_episode_steps=20,
)
"""
BENCH = "bench --schedulers uniform --budgets 0.2 --episodes 4 --workers 1 --env"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.py").write_text(TASK.format(tolerance=0.5))
    Path("b.py").write_text(TASK.format(tolerance=3.0))


def read_results():
    return {path: path.read_bytes() for path in Path("runs").rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (f"{BENCH} a.py", f"{BENCH} b.py"),
        (f"{BENCH} a.py", f"{BENCH} a.py --metric return"),
        (
            "watch uniform --env SenseGym/HazardCart-Coast-v0",
            "watch uniform --env SenseGym/HazardCart-Coast-v0 --budget 0.2",
        ),
        ("reproduce oracle-deadline --quick", "reproduce oracle-deadline --quick --seed 1"),
        ("corpus --episodes 1", "corpus --episodes 1 --seed 1"),
    ],
)
def test_a_different_run_adds_files_and_a_rerun_adds_none(first, second):
    main(first.split())
    first_results = read_results()
    main(second.split())
    all_results = read_results()
    assert first_results.items() < all_results.items()
    assert len(all_results) == 2 * len(first_results)
    main(second.split())
    assert read_results() == all_results


def test_concurrent_runs_get_different_names():
    def save(number):
        (path,) = save_outputs(Path("runs"), {"result{}.json": lambda path: path.write_text(str(number))})
        return path

    with ThreadPoolExecutor(4) as executor:
        paths = list(executor.map(save, range(8)))
    assert [json.loads(path.read_text()) for path in paths] == list(range(8))


def test_train_overwrites_weights_only_of_the_same_run_or_on_request(monkeypatch):
    def write_weights(part, directory, seed, effort):
        (directory / f"{part}.npz").write_text(str(seed))

    monkeypatch.setattr("sensegym.worldmodel.training.pipeline.train_part", write_weights)
    main(["train", "--parts", "certificate"])
    first_results = read_results()
    for options in (["--seed", "1"], ["--effort", "2"]):
        with pytest.raises(SystemExit, match=r"certificate\.npz is the result of another run.*--replace"):
            main(["train", *options])
    assert read_results() == first_results
    main(["train"])
    assert list(read_results().values()) == [b"0"] * 3
    main(["train", "--seed", "1", "--replace"])
    assert list(read_results().values()) == [b"1"] * 3


def test_a_file_without_a_record_is_not_overwritten():
    Path("tosses-test.npz").touch()
    with pytest.raises(SenseGymError, match="another run"):
        regenerate(Path(), tosses=2)


def test_a_running_claim_excludes_another():
    paths = [Path("runs/weights.npz")]
    with claim_outputs(paths, {"seed": 0}, False), pytest.raises(TimeoutError):
        claim_outputs(paths, {"seed": 1}, False).__enter__()
