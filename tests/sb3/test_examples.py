"""The examples of docs/guides/learning.md learn something, and its entries score as their models do."""

import math
import re

import pytest

import sensegym
from sensegym.bundled import ROOT

sb3 = pytest.importorskip("stable_baselines3")
from sensegym.sb3 import ModelScheduler, make_vec_env  # noqa: E402

PPO, DQN, SAC, ENTRY, ENTRY_BY_TASK = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/guides/learning.md").read_text("utf-8"), re.DOTALL
)
IMPORTS = PPO.partition("task =")[0]  # The later examples rely on them.
FEW = {"episodes": 200, "seed": 100}


def run(example, frames, capsys):
    example = re.sub(r"learn\([\d_]+\)", f"learn({frames})", IMPORTS + example)
    exec(re.sub(r"(budget=[\d.]+)", r"\1, **FEW", example), {"FEW": FEW})
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("example", "frames", "task", "budget"),
    [(PPO, 300_000, "SenseGym/PushT-Coast-v0", 0.1), (DQN, 80_000, "SenseGym/Switch-Coast-v0", 0.068)],
    ids=["PPO", "DQN"],
)
def test_a_part_of_the_training_already_beats_uniform(example, frames, task, budget, capsys):
    uniform = sensegym.evaluate("uniform", task, budget, **FEW).weighted_icv
    assert float(run(example, frames, capsys)) < 0.7 * uniform


def test_the_sac_example_runs(capsys):
    mean, spread = map(float, re.findall(r"-?\d+\.\d+", run(SAC, 21_000, capsys)))
    assert math.isfinite(mean)
    assert spread > 0


@pytest.mark.parametrize("weights", ["mine.npz", "Switch-Coast-v0.npz"])
def test_an_entry_scores_as_its_model_does(weights, tmp_path):
    task = "SenseGym/Switch-Coast-v0"
    scheduler = ModelScheduler(sb3.PPO("MultiInputPolicy", make_vec_env(task), seed=0))
    scheduler.export(tmp_path / weights)
    source = ENTRY if weights == "mine.npz" else ENTRY.partition("@")[0] + ENTRY_BY_TASK
    (tmp_path / "mine.py").write_text(source.replace("my-ppo", f"ppo-of-{weights}"), "utf-8")
    entry, model = (
        sensegym.evaluate(each, task, 0.1, episodes=20, seed=100, env_kwargs={"episode_steps": 50})
        for each in (tmp_path / "mine.py", scheduler)
    )
    assert entry.weighted_icv == pytest.approx(model.weighted_icv, abs=0.01)
