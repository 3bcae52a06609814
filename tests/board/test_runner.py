import json
import os
import shutil
import time
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import psutil
import pytest

from sensegym import SenseGymError
from sensegym.board.isolation import IsolatedJob, Limits, jobs_for, run_groups
from sensegym.evaluation import checkpoints
from sensegym.evaluation.checkpoints import Checkpoints, Outcome, code_digest
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import parse_protocol
from sensegym.evaluation.sweep import CellJob, make_cell_jobs, snapshot_env


@pytest.fixture(autouse=True)
def code(monkeypatch):
    """A hash of the package that tests can change."""
    code = ["first"]
    monkeypatch.setattr(checkpoints, "code_digest", lambda: code[0])
    monkeypatch.setattr(checkpoints, "code_stamps", lambda: code[0])
    return code


@dataclass
class Counted:
    job: CellJob
    runs: int = 0
    isolated = True

    @property
    def key(self):
        return self.job.key

    def run(self, cancelled):
        self.runs += 1
        return self.job.run(cancelled)


def interrupt_after_one(items, description, total):
    yield next(iter(items))
    raise KeyboardInterrupt


@pytest.mark.parametrize(("change", "runs"), [("nothing", 1), ("code", 2), ("damage", 2)])
def test_an_interrupted_run_resumes_unless_it_is_stale(change, runs, protocol, code, tmp_path, monkeypatch):
    cell, names = protocol.cells[-1], {name: name for name in ("uniform", "random")}
    jobs = list(map(Counted, make_cell_jobs(names, snapshot_env(cell.env), [cell], Runner(tmp_path, 1))))
    with monkeypatch.context() as patch:
        patch.setattr("sensegym.evaluation.jobs.progress", interrupt_after_one)
        with pytest.raises(KeyboardInterrupt):
            Runner(tmp_path / "out", 1).run(jobs)
    (kept,) = (tmp_path / "out/.resume").iterdir()
    if change == "code":
        code[0] = "second"
    if change == "damage":
        kept.write_bytes(kept.read_bytes()[:100])
    with Runner(tmp_path / "out", 1) as runner:
        resumed = runner.run(jobs)
    assert jobs[0].runs == runs
    assert resumed == [job.run(None) for job in jobs]
    assert change == "code" or not list((tmp_path / "out").iterdir())


def test_a_job_that_ran_while_the_code_changed_is_not_kept(code, tmp_path):
    checkpoints = Checkpoints(tmp_path / "kept")
    code[0] = "second"
    checkpoints.save("key", Outcome())
    assert checkpoints.load("key") is None


def test_the_codes_hash_ignores_line_endings_only(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "PACKAGE_DIRECTORY", tmp_path)
    digests = []
    for source in (b"a = 1\nb = 2\n", b"a = 1\r\nb = 2\r\n", b"a = 1\nb = 3\n"):
        (tmp_path / "__init__.py").write_bytes(source)
        digests.append(code_digest())
    assert digests[0] == digests[1] != digests[2]


def test_all_that_decides_a_result_is_in_its_key(make_entry, protocol):
    mine, cell = make_entry("mine", weights={"w": b"1"}).submission, protocol.cells[0]
    variants = [
        (mine, cell),
        (replace(mine, sources={"mine.py": "pass"}), cell),
        (replace(mine, weights={"w": b"2"}), cell),
        *((mine, replace(cell, **{name: 5})) for name in vars(cell)),
    ]
    assert len(
        {jobs_for(each, replace(protocol, cells=(cell,)), Limits())[0].key for each, cell in variants}
    ) == len(variants)


def arranged(full):
    """Tasks a and c are of one family, and b is slow."""
    sizes = """budgets = [0.1, 0.2, 0.3]
        episodes = { full = 9, quick = 2, certificate = 7 }
        calibration_episodes = { full = 8, quick = 1, certificate = 6 }"""
    extras = {"a": "family = 'x'", "b": "slow = true", "c": "family = 'x'"}
    tasks = "".join(f"[tasks.{task}]\n{extra}\n{sizes}\n" for task, extra in extras.items())
    return parse_protocol(f"version = 1\nseed = 5\nalpha = 0.05\n{tasks}", full)


def started(protocol, limits, make_entry, tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr(IsolatedJob, "run", lambda job, cancelled: jobs.append(job) or Outcome())
    run_groups([jobs_for(make_entry("mine").submission, protocol, limits)], Runner(tmp_path, 1))
    return [("".join(cell.env for cell in job.cells), job.limits.seconds_for(True)) for job in jobs]


def test_a_slow_tasks_jobs_start_first_and_get_more_time(make_entry, tmp_path, monkeypatch):
    protocol = arranged(full=True)
    assert astuple(protocol.certificates[1]) == ("b", 0.05, 7, 6, 5)
    jobs = started(protocol, Limits(), make_entry, tmp_path, monkeypatch)
    assert jobs == [("bbb", 2700), ("b", 2700), ("aaa", 900), ("ccc", 900), ("a", 900), ("c", 900)]


def test_a_quick_run_takes_a_slow_task_once_and_a_family_in_one_process(make_entry, tmp_path, monkeypatch):
    protocol = arranged(full=False)
    assert [astuple(cell) for cell in protocol.cells_of("b")] == [("b", 0.2, 2, 1, 5)]
    jobs = started(protocol, Limits(quick=True), make_entry, tmp_path, monkeypatch)
    assert jobs == [("b", 360), ("aaaccc", 120)]


def test_one_failure_stops_the_other_jobs(make_entry, protocol, tmp_path):
    mine, marker = make_entry("mine").submission, str(tmp_path / "pid")
    sources = [
        f"import os, pathlib, time\npathlib.Path({marker!r}).write_text(str(os.getpid()))\ntime.sleep(600)",
        f"import os, time\nwhile not os.path.exists({marker!r}): time.sleep(0.1)\ntime.sleep(0.1)\n1 / 0",
    ]
    jobs = [jobs_for(replace(mine, sources={"mine.py": text}), protocol, Limits())[0] for text in sources]
    with pytest.raises(SenseGymError, match="ZeroDivisionError"):
        Runner(tmp_path, 2).run(jobs)
    assert not psutil.pid_exists(int(Path(marker).read_text()))


def local_cluster(**options):
    return pytest.importorskip("distributed").LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        **options,
    )


def test_dask_gives_the_same_results_as_one_core(run, refusal, write_scheduler, protocol, monkeypatch):
    line = f"bench --schedulers random {write_scheduler('travelling')} --envs {protocol.tasks[1]} --json"
    with local_cluster() as cluster:
        assert run(f"{line} --cluster {cluster.scheduler_address}") == run(f"{line} --workers 1")
        parent = os.getpid()
        monkeypatch.setattr("sensegym.evaluation.jobs.code_digest", lambda: os.getpid() == parent)
        assert "other SenseGym code" in refusal(f"{line} --cluster {cluster.scheduler_address}")


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_a_cluster_that_dies_ends_the_run_and_keeps_its_jobs(lost, tmp_path, monkeypatch):
    monkeypatch.setattr("sensegym.evaluation.jobs.WORKER_SECONDS", 1)

    @dataclass
    class Sleeps:
        key: str
        isolated = True

        def run(self, cancelled):
            time.sleep(float(self.key))
            return Outcome()

    def die_after_one(items, description, total):
        yield next(items)
        cluster.scale(0) if lost == "workers" else cluster.close()
        yield from items

    monkeypatch.setattr("sensegym.evaluation.jobs.progress", die_after_one)
    with local_cluster() as cluster:
        runner = Runner(tmp_path, cluster=cluster.scheduler_address)
        with pytest.raises(SenseGymError, match="no workers left, or has stopped"), runner:
            runner.run([Sleeps("0"), Sleeps("600")])
    assert len(list((tmp_path / ".resume").iterdir())) == 1


@pytest.mark.parametrize(
    ("line", "last_file"),
    [
        ("bench --schedulers uniform", "frontier.png"),
        ("submit uniform --quick", "uniform.quick.json"),
        ("leaderboard --only uniform", "index.html"),
    ],
)
def test_a_failed_last_write_loses_no_job(line, last_file, board, run, refusal, monkeypatch):
    Path("out", last_file).mkdir(parents=True)
    assert last_file in refusal(f"{line} --workers 1 --out out")
    shutil.rmtree(Path("out", last_file))
    monkeypatch.setattr("sensegym.evaluation.jobs.Runner._start_jobs", None)  # Nothing is left to run.
    run(f"{line} --workers 1 --out out")
    assert Path("out", last_file).is_file()
    assert not Path("out/.resume").exists()


def test_bench_keeps_the_results_of_other_runs(run, protocol):
    def run_bench(options):
        printed = run(f"bench --workers 1 --envs {protocol.tasks[1]} --schedulers {options}")
        return Path(printed.split("Wrote ")[1].split()[0]).stem

    assert run_bench("uniform") == "bench"
    first = Path("runs/bench.json").read_bytes(), Path("runs/frontier.png").read_bytes()
    assert run_bench("uniform random") == "bench-2"
    assert run_bench("uniform --full") == "bench-3"
    assert (Path("runs/bench.json").read_bytes(), Path("runs/frontier.png").read_bytes()) == first
    assert len(json.loads(Path("runs/bench-2.json").read_text())["results"]) == 2
    assert run_bench("uniform random") == "bench-2"
