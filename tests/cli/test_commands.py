import json
import subprocess
import sys

import pytest
from PIL import Image

import sensegym
from sensegym.cli.main import main

PUSHT = "SenseGym/PushT-Coast-v0"
CHATTY = """
import sensegym
print("loading")

class Chatty(sensegym.Scheduler):
    def urgency(self, obs):
        return obs["age"][:, 0]

    def fit(self, budget, data):
        print("fitting")
"""


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chatty.py").write_text(CHATTY)
    (tmp_path / "typo.py").write_text(CHATTY.replace("age", "aeg"))

    def run(line):
        main(line.split())
        return capfd.readouterr().out

    return run


def test_evaluate_prints_only_json_and_agrees_with_python(run):
    printed = run(
        f"evaluate chatty.py --env {PUSHT} --budget 0.1 --episodes 40 --settings tolerance=6 --json"
    )
    result = sensegym.evaluate("chatty.py", PUSHT, 0.1, episodes=40, env_kwargs={"tolerance": 6})
    assert json.loads(printed) == result.to_dict()
    assert f"{result.weighted_icv:.4f}" in run(
        "evaluate uniform --budget 0.1 --episodes 40 --settings tolerance=6"
    )


def test_list_names_everything(run):
    listed = json.loads(run("list --json"))
    assert [task["id"] for task in listed["tasks"]] == sensegym.list_tasks()
    assert [scheduler["name"] for scheduler in listed["schedulers"]] == sensegym.list_schedulers()
    printed = run("list")
    assert all(name in printed for name in ("drift-clock", "SenseGym/HalfCheetah-Coast-v0"))
    assert max(map(len, printed.splitlines())) <= 100


def test_watch_saves_a_frame_a_step(run):
    saved = json.loads(run("watch uniform --budget 0.2 --out shown --json"))
    assert (saved["steps"], saved["intervals"]) == (300, 60)
    with Image.open(saved["path"]) as gif:
        assert gif.n_frames == 300


def test_bench_is_the_same_for_any_worker_count(run, tmp_path):
    line = f"bench --schedulers random chatty.py --envs {PUSHT} --json"
    alone, shared = (json.loads(run(f"{line} --workers {count} --out {count}")) for count in (1, 2))
    assert alone == shared == json.loads((tmp_path / "2" / "bench.json").read_text())
    assert [result["budget"] for result in alone["results"]] == [r["target_budget"] for r in alone["results"]]
    assert (tmp_path / "1" / "frontier.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("evaluate nobody --budget 0.1", "the choices are"),
        ("evaluate uniform --budget 2", "budget"),
        ("evaluate uniform --budget 0.1 --settings physics", "name=value"),
        ("evaluate uniform --budget 0.1 --settings physics=box2d", "compiled, pymunk"),
        ("bench --envs CartPole-v1", "ranked task"),
        ("bench --out chatty.py", "chatty.py"),
        ("watch uniform --seed -1", "seed"),
        ("evaluate uniform --budget 0.1 --settings tolerance=2 --settings physics=compiled", "twice"),
        ("evaluate typo.py --budget 0.1", "typo.py:7 raised KeyError: 'aeg'"),
        ("evaluate uniform --budget 0.1 --env CartPole-v1", "Coast"),
        ("watch uniform --env Test/Process-v0", "draw"),
    ],
)
def test_a_mistake_gives_one_line(run, line, cause):
    with pytest.raises(SystemExit) as stop:
        run(line)
    assert cause in stop.value.code
    assert "\n" not in stop.value.code


@pytest.mark.parametrize(
    "code", ["import sensegym", "from sensegym.cli.main import main; main(['list', '--json'])"]
)
def test_starting_up_loads_nothing_heavy(code):
    report = (
        "import sys; sys.exit(' '.join({'torch', 'numba', 'scipy', 'cv2', 'polars'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", f"{code}; {report}"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "main" in code or not done.stdout
