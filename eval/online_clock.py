"""The online clock on long recordings, in closed loop, and through a jump in noise."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

import sensegym
from sensegym.cli.output import emit
from sensegym.report.tables import Table

CARTPOLE_TOLERANCE, CARTPOLE_STEPS = 0.8, 200
JUMP = 5
# An episode's first state, and a function from each belief to the next state, or to None at its end.
Episode = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray | None]]


def holding(clock: Any, tolerance: float, episodes: Iterable[Episode]) -> dict[str, float]:
    """Run a clock with the model `hold`, and count from the outside."""
    sizes, violated, passed, late, count = [], [], [], [], 0
    for belief, step in episodes:
        clock.reset()
        clock.tick()
        sizes.append(1)
        violated.append(False)
        count += 1
        while (truth := step(belief)) is not None:
            error = float(np.linalg.norm(truth - belief))
            if clock.tick():
                if isinstance(clock, sensegym.OnlineClock):
                    clock.observe(error)
                passed.append(error > tolerance)
                late.append(passed[-1] and sizes[-1] > 1)
                belief = truth
                sizes.append(0)
                violated.append(False)
            else:
                violated[-1] |= error > tolerance
            sizes[-1] += 1
    return {
        "late": sum(late) / max(len(late), 1),
        "passed": sum(passed) / max(len(passed), 1),
        "icv": float(np.mean(violated)),
        "weighted_icv": float(np.average(violated, weights=sizes)),
        "budget": len(sizes) / sum(sizes),
        "steps": sum(sizes) / count,
    }


def balance(state: np.ndarray) -> int:
    return int(state @ [0.1, 0.3, 5, 1] > 0)


def cartpole_episode(env: gym.Env, seed: int) -> Episode:
    ended = False

    def step(belief: np.ndarray) -> np.ndarray | None:
        nonlocal ended
        if ended:
            return None
        state, _, terminated, truncated, _ = env.step(balance(belief))
        ended = terminated or truncated
        return state

    return env.reset(seed=seed)[0], step


def cartpole(episodes: int) -> dict[str, dict[str, float]]:
    """Certify on a controller that saw the truth, and then let it act on the belief."""
    env = gym.make("CartPole-v1", max_episode_steps=CARTPOLE_STEPS)
    traces = sensegym.record_traces(
        "hold", env, tolerance=CARTPOLE_TOLERANCE, policy=balance, episodes=episodes
    )
    found = sensegym.certify(traces)
    clocks = {f"fixed at {found.deadline}": found.clock(), "online": found.clock(online=True)}
    return {
        f"CartPole, {name}": holding(
            clock, CARTPOLE_TOLERANCE, (cartpole_episode(env, 1000 + seed) for seed in range(episodes))
        )
        for name, clock in clocks.items()
    }


def noise_jump(steps: int) -> dict[str, dict[str, float]]:
    """Certify on random walks, and run each clock on one more, whose noise then grows."""
    generator = np.random.default_rng(0)

    def walk(noise: float) -> Episode:
        rows = iter(generator.normal(0, noise, (steps, 1)).cumsum(axis=0))
        return np.zeros(1), lambda belief: next(rows, None)

    found = sensegym.certify(generator.normal(0, 0.1, (100, 500, 1)).cumsum(axis=1), 1.0)
    clocks = {f"fixed at {found.deadline}": found.clock(), "online": found.clock(online=True)}
    return {
        f"{phase} the jump, {name}": holding(clock, 1.0, [walk(noise)])
        for name, clock in clocks.items()
        for phase, noise in {"Before": 0.1, "After": 0.1 * JUMP}.items()
    }


def main(tum: Path | None = None, arm: Path | None = None) -> None:
    """Measure the online clock at level 0.1.

    Args:
        tum: TUM RGB-D's freiburg1_xyz-groundtruth.txt.
        arm: The folder of a LeRobot dataset of an SO-101 arm.
    """
    for path, tolerance, columns in [(tum, 0.05, "tx,ty,tz"), (arm, 10, None)]:
        if path:
            print(f"{path}\n{sensegym.certify(path, tolerance, columns=columns)}\n")
    runs = cartpole(200) | noise_jump(10_000)
    heads = ["", "late", "above tolerance", "ICV", "weighted", "budget", "steps"]
    rows = [[name, *(f"{value:.3f}" for value in run.values())] for name, run in runs.items()]
    emit(
        False,
        None,
        Table(
            "Shares of senses that were late or above the tolerance, scores, and steps per episode",
            heads,
            rows,
        ),
    )


if __name__ == "__main__":
    tyro.cli(main)
