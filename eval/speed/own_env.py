"""The cost of scoring a user's env, beside the bare env, model and controller: python eval/speed/own_env.py

The env is Reacher-v5, and the model and the controller are those of docs/tutorials/own-env.md.
"""

import re
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import sensegym
from sensegym.bundled import ROOT
from sensegym.cli.output import emit
from sensegym.report.tables import Table
from sensegym.scheduling.registry import shipped_schedulers
from sensegym.wrappers import vector

ROWS, STEPS, ROUNDS = 256, 50, 7
BUDGET, EPISODES = 0.15, 200


def tutorial() -> dict[str, Any]:
    """What the tutorial's first two examples define."""
    names: dict[str, Any] = {"__name__": "__main__"}
    examples = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/tutorials/own-env.md").read_text("utf-8"), re.M | re.S
    )
    exec("\n".join(examples[:2]), names)
    return names


def time_steps(made: dict[str, Any]) -> None:
    senses = np.random.default_rng(0).random((STEPS, ROWS)) < BUDGET
    bare_envs = gym.make_vec("Reacher-v5", ROWS, "sync")

    def bare() -> None:
        states = torch.tensor(bare_envs.reset(seed=0)[0]).float().repeat(len(made["members"]), 1, 1)
        for sense in senses:
            actions = made["controller"](states.mean(0).numpy())
            truths = torch.tensor(bare_envs.step(actions)[0]).float()
            with torch.no_grad():
                pushes = torch.tensor(actions)
                states = torch.stack(
                    [member(own, pushes) for member, own in zip(made["members"], states, strict=True)]
                )
            states[:, sense] = truths[sense]

    def through(envs: gym.vector.VectorEnv) -> Callable[[], None]:
        def play() -> None:
            envs.reset(seed=0)
            for sense in senses:
                envs.step(sense)

        return play

    model, envs = sensegym.Ensemble(made["members"]), gym.make_vec("Reacher-v5", ROWS, "sync")
    coast = vector.Coast(envs, model, tolerance=0.02, distance=made["fingertip"])
    ways = {
        "the bare vector env, model and controller": bare,
        "vector.WithController and vector.Coast": through(vector.WithController(coast, made["controller"])),
        "gym.make_vec(task)": through(gym.make_vec(made["task"], ROWS)),
    }
    best = dict.fromkeys(ways, np.inf)
    for _ in range(ROUNDS):
        for name, play in ways.items():
            start = time.process_time()
            play()
            best[name] = min(best[name], time.process_time() - start)
    rows = (
        [name, f"{ROWS * STEPS / seconds:,.0f}", f"{seconds / next(iter(best.values())):.2f}"]
        for name, seconds in best.items()
    )
    emit(
        False, None, Table(f"Reacher-v5, {ROWS} envs", ["through", "steps a CPU second", "times bare"], rows)
    )


def time_sweeps(made: dict[str, Any]) -> None:
    played = []

    def counted(beliefs: np.ndarray) -> np.ndarray:
        played.append(len(beliefs))
        return made["controller"](beliefs)

    model, names = sensegym.Ensemble(made["members"]), shipped_schedulers()
    task = sensegym.make_task("Reacher-v5", model, counted, 0.02, distance=made["fingertip"])
    sensegym.sweep(names, task, [BUDGET], episodes=8)  # Compiles.
    rows = []
    for episodes in (32, EPISODES):
        played.clear()
        start = time.process_time()
        sensegym.compare(names, task, BUDGET, episodes=episodes)
        seconds = time.process_time() - start
        passes = sum(played) / (STEPS + 1) / episodes / len(names)
        rows.append(
            [episodes, f"{seconds:.1f}", f"{1000 * seconds / episodes / len(names):.1f}", f"{passes:.1f}"]
        )
    headers = ["episodes", "CPU seconds", "ms a scored episode", "passes a score"]
    emit(False, None, Table(f"compare, on the {len(names)} shipped schedulers", headers, rows))
    rows = []
    for workers in (1, 2):
        start = time.perf_counter()
        sensegym.sweep(names, made["task"], [0.1, 0.2], seeds=range(2), episodes=EPISODES, workers=workers)
        rows.append([workers, f"{time.perf_counter() - start:.1f}"])
    emit(False, None, Table("sweep, at two budgets and two seeds", ["workers", "seconds"], rows))


if __name__ == "__main__":
    torch.set_num_threads(1)
    example = tutorial()
    time_steps(example)
    time_sweeps(example)
