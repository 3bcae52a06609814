"""The benchmark runs from a wheel, outside the checkout, without torch or gym-pusht."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import sensegym

ROOT = Path(__file__).parents[1]
MISSING = ("torch", "stable_baselines3", "gym_pusht", "cv2", "mujoco", "agents", "baselines", "leaderboard")


def test_the_wheel_built_from_the_sdist_is_whole(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        assert not [name for name in wheel.namelist() if "__pycache__" in name]
    for module in MISSING:
        (site / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=variables, check=True, stdout=-1
        ).stdout

    assert run("-c", "import sensegym; print(sensegym.__file__)").decode().startswith(str(site))
    task = "SenseGym/VNJEPA-Coast-v0"
    command = f"bench --schedulers hazard-clock ppo --env {task} --budgets 0.15 --episodes 40 --workers 1"
    installed = json.loads(run("-m", "sensegym", *command.split(), "--json"))["results"][0]
    here = sensegym.evaluate("hazard-clock", task, 0.15, episodes=40)
    assert installed["weighted_icv"] == here.weighted_icv
