"""Push-T frames a CPU second, beside gym-pusht's in the same run: python eval/speed/frames.py"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numba
import numpy as np

from sensegym.cli.output import emit
from sensegym.pusht.camera import frames
from sensegym.pusht.real import RealPushT
from sensegym.report.tables import Table
from sensegym.worldmodel.corpus import record_corpus

ROUNDS, ROWS, STEPS = 5, 256, 300


def stepping(task: str, rows: int, budget: float, **settings: Any) -> Callable[[], int]:
    """Whole episodes of random pushes, or of the task's own controller."""
    envs, generator = gym.make_vec(f"sensegym:SenseGym/{task}-v0", rows, **settings), np.random.default_rng(0)
    actions = (generator.random((STEPS, rows)) < budget).astype(int)
    if "Control" in task:
        actions = np.dstack([generator.uniform(-1, 1, (STEPS, rows, 2)), 2 * actions - 1])
    envs.reset(seed=0)
    return lambda: sum(len(envs.step(action)[1]) for action in actions)


def main() -> None:
    numba.config.NUMBA_NUM_THREADS = 1
    corpus, real = record_corpus(range(10), seed=1), RealPushT(obs_type="pixels")
    states = np.dstack([corpus["agent_pos"], corpus["block_pose"]]).reshape(-1, 5)
    gaps = np.abs(frames(states).astype(np.int16) - corpus["pixels"].reshape(len(states), 96, 96, 3))
    real.reset(states[0])
    runs: dict[str, Callable[[], int]] = {
        "gym-pusht, a frame": lambda: len([real.env.get_obs() for _ in range(STEPS)]),
        "gym-pusht, a step and a frame": lambda: len([real.step(target) for target in corpus["action"][0]]),
        "frames, one at a time": lambda: sum(len(frames(state[None])) for state in states),
        f"frames, {ROWS} at a time": lambda: sum(
            len(frames(states[start : start + ROWS])) for start in range(0, len(states), ROWS)
        ),
        f"PushT-Control, {ROWS} envs, always sensing": stepping("PushT-Control", ROWS, 1, obs_type="pixels"),
        f"PushTPixels, {ROWS} envs, budget 0.1": stepping("PushTPixels-Coast", ROWS, 0.1),
        "PushTPixels, 1 env, budget 0.1": stepping("PushTPixels-Coast", 1, 0.1),
    }
    rates = dict.fromkeys(runs, 0.0)
    for _, (name, run) in itertools.product(range(ROUNDS), runs.items()):
        start = time.process_time()
        rates[name] = max(rates[name], run() / (time.process_time() - start))
    rows = [
        [name, f"{rate:,.0f}", f"{rate / rates['gym-pusht, a frame']:.1f}"] for name, rate in rates.items()
    ]
    emit(False, None, Table("Push-T frames, on one core", ["", "a second", "times gym-pusht"], rows))
    print(f"Mean difference from gym-pusht over {len(states):,} frames of play: {gaps.mean():.3f} of 255")


if __name__ == "__main__":
    main()
