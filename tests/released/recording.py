"""What the `make_files.py` of each release shares. Paths are relative to that release's directory."""

import pkgutil
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np

from sensegym.board.isolation import Limits
from sensegym.board.submitting import submit
from sensegym.bundled import ROOT
from sensegym.evaluation.protocol import load_protocol


def record_choices(name, policy, task):
    """Store the observations and choices of two episodes."""
    env = gym.make_vec(task, 2)
    obs, observations, choices, ended = env.reset(seed=7)[0], [], [], False
    while not ended:
        observations.append({key: value.copy() for key, value in obs.items()})
        choices.append(policy(obs))
        obs, _, terminated, truncated, _ = env.step(choices[-1].astype(int))
        ended = (terminated | truncated).any()
    columns = {key: np.array([obs[key] for obs in observations]) for key in observations[0]}
    np.savez_compressed(f"choices/{name}.npz", choices=choices, **columns)


def list_documented_names():
    """Every dotted name and import in the manual that resolves."""
    pages = [ROOT / "README.md", ROOT / "leaderboard/SUBMITTING.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    candidates = set(re.findall(r"\bsensegym(?:\.\w+)+", text))
    for module, names in re.findall(r"from (sensegym[\w.]*) import (\w+(?:, \w+)*)", text):
        candidates |= {f"{module}.{name}" for name in names.split(", ")}
    resolved = []
    for name in sorted(candidates):
        with suppress(AttributeError):
            pkgutil.resolve_name(name)
            resolved.append(name)
    return resolved


def write_entries(runner):
    """Every cell of the protocol, on fewer episodes. The shipped entry has the protocol's own size."""
    np.save("gain.npy", 0.04)
    protocol = load_protocol()
    cells = tuple(replace(cell, episodes=40, calibration_episodes=32) for cell in protocol.cells)
    certificates = tuple(
        replace(cell, episodes=40, calibration_episodes=64) for cell in protocol.certificates
    )
    submit(["own.py"], replace(protocol, cells=cells, certificates=certificates), runner, Limits())
    shutil.copy(ROOT / "leaderboard/entries/conformal.json", Path("entries"))
