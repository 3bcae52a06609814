"""Made the files of this directory, run here with 0.3.0 installed. They are never made again."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import sensegym
from sensegym.bundled import import_file
from sensegym.evaluation.jobs import Runner
from sensegym.sb3 import ModelScheduler, make_vec_env
from sensegym.tasks.mujoco.robots import ROBOTS
from sensegym.tasks.mujoco.weights import RobotWeights

RELEASES = Path(__file__).parents[1]
RECORDING, CLOCKS = (runpy.run_path(str(RELEASES / name)) for name in ("recording.py", "clocks.py"))
OWN = import_file(RELEASES / "schedulers.py")
PUSHT, SWITCH, NAVIGATION, HOPPER = (
    f"SenseGym/{name}-Coast-v0" for name in ("PushT", "Switch", "Navigation", "Hopper")
)
agent = PPO("MultiInputPolicy", VecNormalize(make_vec_env(SWITCH, 8)), n_steps=64, seed=0).learn(2048)
POLICIES = {name: (name, SWITCH, 0.068) for name in sensegym.list_schedulers()} | {
    **{name: (name, NAVIGATION, 0.08) for name in ("variance-trigger", "ppo", "cusum", "mb-cvar")},
    "hazard-clock-navigation": ("hazard-clock", NAVIGATION, 0.08),
    "hazard-clock-physics": ("hazard-clock-physics", PUSHT, 0.1),
    "stable-baselines3": (ModelScheduler(agent), SWITCH, 0.1),
    "certified": ("conformal", SWITCH, None),
    "Coin": (OWN.Coin, SWITCH, 0.1),
    "Perceptron": (OWN.Perceptron, SWITCH, 0.1),
}


def simulate_drive(generator, step_count=100):
    actions = generator.uniform(-1, 1, (step_count, 1))
    slips = generator.normal(0, 0.5, (step_count, 1)) * (generator.random((step_count, 1)) < 0.03)
    positions = np.cumsum(0.2 * actions + slips, axis=0) - 0.2 * actions
    fixes, jolts = generator.normal([positions, np.abs(slips)], 0.1)
    return {"fix": fixes, "jolt": jolts, "position": positions, "action": actions}


Path("names.txt").write_text("\n".join(RECORDING["list_documented_names"]()) + "\n")
Path("choices").mkdir(exist_ok=True)
computed = {"policies": {}, "ticks": {}, "filter_ticks": {}}
for name, (scheduler, task, budget) in POLICIES.items():
    policy = sensegym.calibrate(scheduler, task, budget, episodes=200 if budget is None else 16)
    policy.save(f"policies/{name}.npz")
    RECORDING["record_choices"](name, policy, task)
    computed["policies"][name] = {"budget": policy.budget, "certified": policy.certified}

generator = np.random.default_rng(0)
*paths, new_path = generator.normal(0, 0.01, (121, 100, 2)).cumsum(axis=1).cumsum(axis=1)
np.savez_compressed("new_episode.npz", path=new_path)
for name, scheduler in {"deadline": None, "scheduler": "hazard-clock"}.items():
    path = Path(f"certificates/{name}.json")
    sensegym.certify(paths, 1.0, model="velocity", scheduler=scheduler).save(path)
    computed["ticks"][name] = CLOCKS["run_clock"](path.resolve(), None)

*drives, new_drive = (simulate_drive(generator) for _ in range(121))
np.savez_compressed("new_drive.npz", **new_drive)
cart_filter = CLOCKS["CartFilter"]()
sensor = {
    "columns": ["fix"],
    "actions": ["action"],
    "free_keys": ["jolt"],
    "ground_truth": ["position"],
    "delay": 2,
}
sensegym.certify(drives, 0.8, model=cart_filter, **sensor).save("filters/deadline.json")
sensegym.certify(drives, 0.8, model=cart_filter, scheduler="cusum", **sensor).save("filters/scheduler.json")
sensegym.record_traces(cart_filter, drives[:40], "traces.npz", tolerance=0.8, **sensor)
replay = {"env": "SenseGym/Trace-Coast-v0", "env_kwargs": {"path": "traces.npz", "model": cart_filter}}
computed["replayed_weighted_icv"] = sensegym.evaluate(sensegym.Clock(9), episodes=10, **replay).weighted_icv
sensegym.calibrate("mb-cvar", budget=0.15, episodes=20, **replay).save("filters/policy.npz")
for path in sorted(Path("filters").iterdir()):
    computed["filter_ticks"][path.name] = CLOCKS["run_filter_clock"](path.resolve())

weights = RobotWeights.load(ROBOTS["hopper"])
replace(weights, networks=weights.networks[:2]).save(Path("hopper.npz"), ROBOTS["hopper"])
computed["hopper_prediction"] = gym.make(HOPPER, weights="hopper.npz").reset(seed=7)[0]["prediction"].tolist()
Path("computed.json").write_text(json.dumps(computed) + "\n")
RECORDING["write_entries"](Runner(Path("entries"), workers=1))
