"""A job carries the user's code and weights, and its hash changes exactly when they do."""

import importlib
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from distributed import LocalCluster

import sensegym
from sensegym.cli.main import main
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.snapshot import Snapshot
from sensegym.wrappers import Coast, WithController

TASK = "SenseGym/Switch-Coast-v0"

DEFINITIONS = """
import dataclasses, enum, functools
import gymnasium as gym, numba, numpy as np, sensegym

TABLE = np.arange(5000.0)

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass(frozen=True)
class Settings[Value]:
    gain: float = 0.25
    mode: Mode = Mode.FAST

@functools.cache
def get_offset():
    return 0.125

@numba.njit
def scale(value):
    return 1.5 * value

@sensegym.register_scheduler("inner")
class Inner(sensegym.Scheduler):
    limit = 17

def make_model(bias):
    class Model:
        names = {"alpha", "beta", "gamma", "delta"}

        def predict(self, belief, action=0.75):
            import hashed_helper
            gym.make(f"Hashed{self.size}-v0"), sensegym.make_scheduler("inner"), np.load("weights.npy")
            return scale(belief) + bias + TABLE[-1] + Settings().gain + get_offset()

    model = Model()
    model.size = 33
    return model

gym.register("Hashed33-v0", "gymnasium.envs.classic_control:PendulumEnv", kwargs={"g": 9.5})
model = make_model(0.375)
"""
EDITS = {
    "one weight": ("model = make_model", "TABLE[2500] += 1e-9\nmodel = make_model"),
    "an operator": ("+ bias", "- bias"),
    "a closure": ("0.375", "0.376"),
    "a default": ("0.75", "0.76"),
    "a dataclass": ("0.25", "0.26"),
    "an enum": ("FAST = 1", "FAST = 2"),
    "a cached function": ("0.125", "0.126"),
    "a compiled function": ("1.5 *", "1.6 *"),
    "a set": ("delta", "omega"),
    "an attribute": ("size = 33", "size = 34"),
    "a registered env": ("9.5", "9.6"),
    "a registered scheduler": ("17", "18"),
    "a module imported in a function": ("TABLE = ", "import hashed_helper; hashed_helper.GAIN = 2\nTABLE = "),
    "a named file": ("TABLE = ", "np.save('weights.npy', 2)\nTABLE = "),
}
PRINT_DIGESTS = """
import sys, numpy as np, torch, warnings
from sensegym.evaluation.snapshot import Snapshot

warnings.simplefilter("ignore")
for source in sys.argv[1:]:
    np.save("weights.npy", 1)
    sys.modules.pop("hashed_helper", None)
    exec(source)
    print(Snapshot("model", model).digest)
"""
NETWORK = """
class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.norm = torch.nn.LSTM(2, 3), torch.nn.BatchNorm1d(3).bfloat16()

    @torch.no_grad()
    def forward(self, inputs):
        return self.lstm(inputs)

torch.manual_seed(0)
model = Network()
model.activate = torch.compile(lambda inputs: inputs.tanh())
"""
NETWORK_EDITS = ["model.lstm.bias_hh_l0.data[1] += 1e-6", "model.norm.running_var[2] = 2", "model.eval()"]


def run_python(source, *arguments, cwd, **variables):
    done = subprocess.run(
        [sys.executable, "-c", source, *arguments],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | variables,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_digest_is_stable_across_processes_and_changes_with_any_edit(tmp_path):
    (tmp_path / "hashed_helper.py").write_text("GAIN = 1")
    edited = [DEFINITIONS.replace(*edit) for edit in EDITS.values()]
    edited += [NETWORK + edit for edit in NETWORK_EDITS]
    digests = run_python(PRINT_DIGESTS, DEFINITIONS, NETWORK, *edited, cwd=tmp_path, PYTHONHASHSEED="1")
    assert len(set(digests)) == 2 + len(edited)
    moved = [f"# A comment moves every line.\n{source}" for source in (NETWORK, DEFINITIONS)]
    assert run_python(PRINT_DIGESTS, *moved, cwd=tmp_path, PYTHONHASHSEED="2") == digests[1::-1]


USER_MODULE = """
import numpy as np

GAIN = 0.0

def predict(belief, action):
    return belief + GAIN * {factor} * action * np.array([0, 0, 1])

def load_gain():
    assert "__builtins__" in globals()  # torch.compile reads it.
    global LOADED
    LOADED = GAIN
"""
SCRIPT = """
import importlib, pathlib, sys
import gymnasium as gym, numpy as np, sensegym, user_model
from gymnasium.envs.classic_control import PendulumEnv

class Heavy(PendulumEnv):
    def __init__(self):
        super().__init__(g=4.0)

class Gained(sensegym.Scheduler):
    def urgency(self, obs):
        import user_model
        user_model.load_gain()
        return obs["age"][:, 0] * 0.1 + user_model.LOADED * obs["motion"][:, 0]

gym.register("Heavy-v0", "__main__:Heavy", max_episode_steps=20)

def make_envs(count):
    return gym.make_vec("Heavy-v0", count, "sync")

def print_scores():
    task = sensegym.make_task(make_envs, user_model.predict, lambda beliefs: -beliefs[:, 2:], 0.4)
    for where in {}, {"workers": 2}, {"cluster": sys.argv[1]}:
        table = sensegym.sweep(["uniform", Gained], task, [0.3], episodes=6, **where)
        print([result.to_dict() for result in table])

user_model.GAIN = 0.15
print_scores()
pathlib.Path("user_model.py").write_text(sys.argv[2])
importlib.reload(user_model).GAIN = 0.15
print_scores()
"""


def test_workers_and_dask_run_the_current_code_weights_and_registered_envs(tmp_path):
    (tmp_path / "user_model.py").write_text(USER_MODULE.format(factor=1))
    with LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        tables = run_python(SCRIPT, cluster.scheduler_address, USER_MODULE.format(factor=-2.5), cwd=tmp_path)
    assert tables == [tables[0]] * 3 + [tables[3]] * 3
    assert tables[0] != tables[3]


def test_resume_notices_a_weight_that_acts_only_in_rare_states(tmp_path, monkeypatch):
    (tmp_path / "rare_model.py").write_text(
        "import numpy as np\nWEIGHT = 0\n"
        "def predict(belief, action): return belief + WEIGHT * np.maximum(belief - 3, 0)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("rare_model")

    def compute_score(weight, resume):
        model.WEIGHT = weight
        task = sensegym.make_task(
            "Pendulum-v1", model.predict, lambda beliefs: -beliefs[:, 2:], 2.0, max_episode_steps=30
        )
        (result,) = sensegym.sweep(["uniform"], task, [0.3], episodes=16, resume=resume)
        return result.weighted_icv

    assert compute_score(0, tmp_path) != compute_score(5, tmp_path) == compute_score(5, None)


@pytest.mark.parametrize("workers", [1, 2])
def test_resume_notices_a_file_whose_name_is_computed(workers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    epoch = 3

    def make_env():
        weight = np.load(f"epoch{epoch}.npy")
        env = Coast(
            gym.make("Pendulum-v1", max_episode_steps=30), lambda belief, _: weight * belief, tolerance=1.0
        )
        return WithController(env, lambda belief: -belief[..., 2:])

    def compute_scores(**options):
        table = sensegym.sweep(["uniform"], make_env, [0.3, 0.5], episodes=4, **options)
        return [result.weighted_icv for result in table]

    np.save("epoch3.npy", 1.0)
    before = compute_scores(resume="jobs", workers=workers)
    assert compute_scores(resume="jobs") == before
    assert "Resuming: 2 of 2" in capsys.readouterr().err
    np.save("epoch3.npy", -1.0)
    assert before != compute_scores(resume="jobs") == compute_scores()
    assert "Resuming" not in capsys.readouterr().err


def test_the_digest_covers_a_file_in_a_named_directory(tmp_path):
    directory, digests = str(tmp_path), []
    for weight in 1, 2, 1:
        np.save(tmp_path / "weights.npy", weight)
        digests.append(Snapshot("load", lambda: np.load(f"{directory}/weights.npy")).digest)
    assert digests[0] == digests[2] != digests[1]


def test_the_digest_covers_a_file_that_is_a_copy_of_another(tmp_path):
    paths, digests = [tmp_path / name for name in ("epoch1.npy", "epoch2.npy", "selected.npy")], []
    for weights in (1, 2, 1), (1, 2, 2):
        for path, weight in zip(paths, weights, strict=True):
            np.save(path, weight)
        digests.append(Snapshot("paths", [str(path) for path in paths]).digest)
    assert digests[0] != digests[1]


class Locked(sensegym.Scheduler):
    lock = threading.Lock()

    def urgency(self, obs):
        return obs["age"][:, 0]


def test_what_cannot_be_pickled_is_refused_by_name_only_where_it_must_be(tmp_path):
    for options in {"workers": 2}, {"resume": tmp_path}:
        with pytest.raises(sensegym.SenseGymError, match=r"^Locked\.lock \(a lock\) cannot be pickled"):
            sensegym.sweep([Locked], TASK, [0.1], episodes=2, **options)
    assert len(sensegym.sweep([Locked], TASK, [0.1], episodes=2)) == 1


def test_a_digest_does_not_change_by_running():
    task = sensegym.make_task(
        "Pendulum-v1", "velocity", lambda beliefs: -beliefs[:, 2:], 0.5, max_episode_steps=10
    )
    before = Snapshot("env", task).digest
    sensegym.evaluate("uniform", task, 0.3, episodes=3)
    assert Snapshot("env", task).digest == before


def test_a_crashed_worker_gives_one_line_and_keeps_the_finished_jobs(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    marker = tmp_path / "finished"

    class Crashes(sensegym.Scheduler):
        def fit(self, budget, data):
            while not marker.exists():
                time.sleep(0.05)
            os.abort()

    def mark_progress(items, description, total):
        for item in items:
            yield item
            marker.touch()

    monkeypatch.setattr("sensegym.evaluation.jobs.progress", mark_progress)
    Crashes.urgency = Locked.urgency
    with pytest.raises(sensegym.SenseGymError, match=r"^a worker process crashed[^\n]*$") as raised:
        sensegym.sweep(["uniform", Crashes], TASK, [0.1], episodes=4, workers=2)
    assert "Fatal Python error" not in capfd.readouterr().err
    monkeypatch.setattr(Runner, "_start_jobs", None)  # Nothing is left to run.
    directory = re.search("resume='(.*)'", str(raised.value))[1]
    (result,) = sensegym.sweep(["uniform"], TASK, [0.1], episodes=4, resume=directory)
    assert result == sensegym.evaluate("uniform", TASK, 0.1, episodes=4)


def test_workers_end_when_their_parent_is_killed(tmp_path):
    source = f"""
import os, time, sensegym
class Sleeps(sensegym.Scheduler):
    def urgency(self, obs):
        print("pid", os.getpid(), flush=True)
        time.sleep(600)
sensegym.sweep([Sleeps], {TASK!r}, [0.1], episodes=2, workers=2)
"""
    with subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.PIPE, text=True) as parent:
        line = next(line for line in parent.stderr if line.startswith("pid"))
        worker = psutil.Process(int(line.split()[1]))
        parent.kill()
        try:
            parent.communicate(timeout=60)  # The pipe closes once every process that holds it has ended.
        except subprocess.TimeoutExpired:
            worker.kill()
            raise


def test_an_exception_in_a_worker_keeps_its_type_and_is_one_line_in_a_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("raises.py").write_text(
        "import sensegym\nclass Odd(Exception): pass\nclass Raises(sensegym.Scheduler):\n"
        "    def urgency(self, obs): raise Odd('no urgency')"
    )
    with pytest.raises(SystemExit, match=r"^sensegym: raises.py:4 raised Odd: no urgency$") as raised:
        main(f"bench --env {TASK} --schedulers raises.py --budgets 0.1 --episodes 2 --workers 2".split())
    assert type(raised.value.__context__) is sensegym.bundled.import_file("raises.py").Odd


def test_running_out_of_memory_names_the_settings_to_lower():
    class Allocates(Locked):
        def fit(self, budget, data):
            np.ones(10**15)

    with pytest.raises(sensegym.SenseGymError, match=r"out of memory .* episodes=2"):
        sensegym.sweep([Allocates], TASK, [0.1], episodes=2)
