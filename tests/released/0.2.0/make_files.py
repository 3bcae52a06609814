"""Made the files of this directory, run here with 0.2.0 installed. They are never made again."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

import sensegym
from sensegym.robots.bodies import BODIES
from sensegym.robots.pilot import Pilot
from sensegym.sweeps.jobs import Runner

RECORDING = runpy.run_path(str(Path(__file__).parents[1] / "recording.py"))
OWN = runpy.run_path(str(Path(__file__).parents[1] / "schedulers.py"))
PUSHT, SWITCH, TRACK, HOPPER = (
    f"SenseGym/{name}-Coast-v0" for name in ("PushT", "Switch", "HazardTrack", "Hopper")
)
POLICIES = {name: (name, SWITCH, 0.068) for name in sensegym.list_schedulers()} | {
    "ppo": ("ppo", PUSHT, 0.1),
    "mb-eig": ("mb-eig", PUSHT, 0.1),
    "disagreement": ("disagreement", HOPPER, 0.1),
    "hazard-clock": ("hazard-clock", TRACK, 0.06),
    "hazard-clock-pusht": ("hazard-clock", PUSHT, 0.1),
    "hazard-clock-hopper": ("hazard-clock", HOPPER, 0.1),
    "certified": ("conformal", SWITCH, None),
    "Coin": (OWN["Coin"], SWITCH, 0.1),
    "Perceptron": (OWN["Perceptron"], SWITCH, 0.1),
}


Path("names.txt").write_text("\n".join(RECORDING["list_documented_names"]()) + "\n")
Path("choices").mkdir(exist_ok=True)
computed = {"policies": {}, "ticks": {}}
for name, (scheduler, task, budget) in POLICIES.items():
    policy = sensegym.calibrate(scheduler, task, budget, episodes=200 if budget is None else 16)
    policy.save(f"policies/{name}.npz")
    RECORDING["record_choices"](name, policy, task)
    computed["policies"][name] = {"budget": policy.budget, "certified": policy.certified}

generator = np.random.default_rng(0)
roughness = generator.choice([0.003, 0.03], (121, 1, 1))
*paths, new_path = (roughness * generator.normal(size=(121, 100, 2))).cumsum(axis=1).cumsum(axis=1)
actions = generator.normal(0, 0.05, (121, 100, 2))
*driven_paths, new_driven_path = np.array([*paths, new_path]) + actions.cumsum(axis=1) - actions
np.savez_compressed("new_episode.npz", path=new_path, driven_path=new_driven_path, actions=actions[-1])
traces = sensegym.record_traces("hold", paths, tolerance=1.0)
driven = list(zip(driven_paths, actions[:-1], strict=True))
for name, certificate in {
    "deadline": sensegym.certify(paths, 1.0, model="velocity"),
    "online": sensegym.certify(paths[:5], 1.0),
    "scheduler": sensegym.certify(paths, 1.0, model="velocity", scheduler="hazard-clock"),
    "own-model": sensegym.certify(driven, 1.0, model=OWN["predict_damped"], scheduler="cusum"),
    "traces": sensegym.certify(traces, scheduler="cusum"),
}.items():
    certificate.save(f"certificates/{name}.json")
run_clock = runpy.run_path(str(Path(__file__).parents[1] / "clocks.py"))["run_clock"]
for path in sorted(Path("certificates").glob("*.json")):
    computed["ticks"][path.stem] = run_clock(path, OWN["predict_damped"])

pilot = Pilot.load(BODIES["hopper"])
replace(pilot, networks=pilot.networks[:2]).save(Path("hopper.npz"), BODIES["hopper"])
hopper = gym.make(HOPPER, weights="hopper.npz")
computed["hopper_prediction"] = hopper.reset(seed=7)[0]["prediction"].tolist()
Path("computed.json").write_text(json.dumps(computed) + "\n")

RECORDING["write_entries"](Runner(Path("entries"), workers=1))
