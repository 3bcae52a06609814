"""Made the files of this directory, run here with that release installed. They are never made again."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO

import sensegym
from sensegym.board.isolation import Limits
from sensegym.board.submitting import submit
from sensegym.bundled import ROOT
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import load_protocol
from sensegym.sb3 import ModelScheduler, NetworkScheduler, make_vec_env

OWN = runpy.run_path(str(Path(__file__).parents[1] / "schedulers.py"))
PUSHT, SWITCH, TRACK = (f"SenseGym/{name}-Coast-v0" for name in ("PushT", "Switch", "HazardTrack"))
POLICIES = {name: (name, SWITCH, 0.068) for name in sensegym.list_schedulers()} | {
    "ppo": ("ppo", PUSHT, 0.1),
    "mb-eig": ("mb-eig", PUSHT, 0.1),
    "hazard-clock": ("hazard-clock", TRACK, 0.06),
    "hazard-clock-pusht": ("hazard-clock", PUSHT, 0.1),
    "certified": ("conformal", SWITCH, None),
    "Coin": (OWN["Coin"], SWITCH, 0.1),
    "Early": (OWN["Early"], SWITCH, 0.1),
}


def record(name, policy, task):
    """Two episodes under a policy: what it saw, and what it chose."""
    env = gym.make_vec(task, 2)
    obs, seen, choices, ended = env.reset(seed=7)[0], [], [], False
    while not ended:
        seen.append({key: value.copy() for key, value in obs.items()})
        choices.append(policy(obs))
        obs, _, terminated, truncated, _ = env.step(choices[-1].astype(int))
        ended = (terminated | truncated).any()
    columns = {key: np.array([obs[key] for obs in seen]) for key in seen[0]}
    np.savez_compressed(f"choices/{name}.npz", choices=choices, **columns)


Path("choices").mkdir()
computed = {"policies": {}}
for name, (scheduler, task, budget) in POLICIES.items():
    policy = sensegym.calibrate(scheduler, task, budget, episodes=200 if budget is None else 16)
    policy.save(f"policies/{name}.npz")
    record(name, policy, task)
    computed["policies"][name] = {"budget": policy.budget, "certified": policy.certified}

model = PPO("MultiInputPolicy", make_vec_env(SWITCH, 8), n_steps=64, seed=0).learn(2048)
ModelScheduler(model).export("export.npz")
exported = sensegym.calibrate(NetworkScheduler("export.npz"), SWITCH, 0.1, episodes=16)
record("export", exported, SWITCH)
computed["export_threshold"] = list(exported.threshold)

generator = np.random.default_rng(0)
walks = list(generator.normal(size=(40, 30, 2)).cumsum(axis=1))
traces = sensegym.record_traces("hold", walks, "traces.npz", tolerance=4.0, horizon=8)
computed["traces"] = {"errors": float(np.sum(traces.errors[np.isfinite(traces.errors)], dtype=float))}
computed["traces"] |= {"shape": traces.errors.shape, "episode_ends": traces.episode_ends.tolist()}

certificate = sensegym.certify(list(generator.normal(size=(200, 200, 2)).cumsum(axis=1)), tolerance=6.0)
certificate.save("certificate.json")
clock = sensegym.load_clock("certificate.json")
computed["ticks"] = [clock.tick() for _ in range(30)]
Path("computed.json").write_text(json.dumps(computed) + "\n")

# Every cell of the protocol, on fewer episodes. The shipped entry has the protocol's own size.
np.save("gain.npy", 0.04)
protocol = load_protocol()
cells = tuple(replace(cell, episodes=40, calibration_episodes=32) for cell in protocol.cells)
submit(["own.py"], replace(protocol, cells=cells), Runner(Path("entries"), workers=1), Limits())
shutil.copy(ROOT / "leaderboard/entries/conformal.json", "entries")
