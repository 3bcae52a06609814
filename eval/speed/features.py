"""Each feature, small and ten times larger, from Python and as a command: python eval/speed/features.py"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import polars as pl
import tyro

import sensegym
from sensegym.cli.output import emit
from sensegym.evaluation.animation import play, save_gif
from sensegym.report.progress import progress
from sensegym.report.tables import Table
from sensegym.wrappers import Chunked, vector

SEED = 101
TRACK, PIXELS, HOPPER, NAVIGATION, CHUNKS = (
    f"SenseGym/{name}-Coast-v0"
    for name in ("HazardTrack", "PushTPixels", "Hopper", "Navigation", "PushTChunks")
)
OWN_TASK = """
import sensegym
task = sensegym.make_task(
    "Pendulum-v1", "velocity", lambda beliefs: -0.3 * beliefs[:, 2:], 0.5, max_episode_steps={steps}
)
"""


FILTER = """
class Filter:
    batched = True

    def initialize_state(self, observation):
        return observation["fix"]

    def predict(self, state, action):
        return state

    def update_state(self, state, observation):
        state = state + observation["odometry"]
        return 0.2 * state + 0.8 * observation["fix"] if "fix" in observation else state

model = Filter()
"""
SENSOR: dict[str, Any] = {
    "columns": ["fix"],
    "free_keys": ["odometry"],
    "ground_truth": ["truth"],
    "delay": 2,
}


class Feature(NamedTuple):
    """`call` and `command` take the size. `prepare` writes their input, and is not timed."""

    unit: str
    small: int
    call: Callable[[int], Any]
    command: Callable[[int], str] | None = None
    prepare: Callable[[int], Any] = lambda size: None


def scoring(scheduler: str, env: str, small: int, **goal: float) -> Feature:
    options = " ".join(f"--{name} {value}" for name, value in goal.items())
    settings: dict[str, Any] = {"seed": SEED, **goal}
    return Feature(
        "episodes",
        small,
        lambda size: sensegym.evaluate(scheduler, env, episodes=size, **settings),
        lambda size: f"evaluate {scheduler} --env {env} {options} --episodes {size} --seed {SEED}",
    )


def certifying(small: int, episode_steps: int | None, scheduler: str | None = None) -> Feature:
    """A CSV of six joints that move smoothly. Without `episode_steps` it is one recording."""

    def write(rows: int) -> None:
        pushes = np.random.default_rng(SEED).normal(
            0, 0.01, (rows // (episode_steps or rows), episode_steps or rows, 6)
        )
        joints = np.sin(pushes.cumsum(axis=1).cumsum(axis=1) / 10).reshape(rows, 6)
        log = pl.DataFrame(joints, [f"joint_{number}" for number in range(6)])
        log.with_columns(episode=np.arange(rows) // (episode_steps or rows)).write_csv("log.csv")

    command = "certify log.csv --tolerance 0.1" + (f" --scheduler {scheduler}" if scheduler else "")
    return Feature(
        "rows",
        small,
        lambda _: sensegym.certify("log.csv", 0.1, scheduler=scheduler),
        lambda _: command,
        write,
    )


def write_drives(row_count: int) -> None:
    """Episodes of 100 steps, with a noisy fix and noisy odometry."""
    generator = np.random.default_rng(SEED)
    moves = generator.normal(0, 0.3, (row_count // 100, 100))
    truths = moves.cumsum(axis=1).ravel()
    fixes, odometry = generator.normal([truths, moves.ravel()], 0.05)
    columns = {"episode": np.arange(row_count) // 100, "fix": fixes, "odometry": odometry, "truth": truths}
    pl.DataFrame(columns).write_csv("drives.csv")
    Path("filter.py").write_text(FILTER)


def save_policy(step_count: int) -> None:
    sensegym.calibrate("cusum", "task.py", 0.2, episodes=8).save("policy.npz")


def run_policy_clock(step_count: int) -> None:
    clock, action = sensegym.load_clock("policy.npz", model="velocity"), np.zeros(1)
    clock.reset()
    for observation in np.random.default_rng(SEED).normal(0, 0.05, (step_count, 2, 3)):
        if clock.tick(action):
            clock.observe(observation)


def budgets(count: int) -> list[float]:
    return np.linspace(0.05, 0.25, count).round(3).tolist()


def sweep(count: int) -> None:
    sensegym.sweep(["uniform", "random"], TRACK, budgets(count), seeds=[SEED], episodes=200).to_latex()


def vector_wrappers(rows: int) -> None:
    envs = vector.Coast(gym.make_vec("CartPole-v1", rows), "velocity", tolerance=0.1)
    controlled = vector.WithController(envs, lambda beliefs: (beliefs[:, 2] + beliefs[:, 3] > 0).astype(int))
    controlled.reset(seed=SEED)
    for choices in np.random.default_rng(SEED).random((500, rows)) < 0.3:
        controlled.step(choices)


def chunks(length: int) -> None:
    """2,000 steps, with a call of the policy on every fifth."""
    env = Chunked(gym.make("MountainCar-v0"), lambda state: np.ones((8, length), int))
    for episode in range(10):
        env.reset(seed=SEED + episode)
        for step in range(200):
            env.step(step % 5 == 0)


def online_clock(steps: int) -> None:
    clock = sensegym.OnlineClock(1.0)
    clock.reset()
    for error in np.random.default_rng(SEED).exponential(0.4, steps).tolist():
        if clock.tick():
            clock.observe(error)


def watch(steps: int) -> None:
    policy = sensegym.calibrate("uniform", "watched.py", 0.1, episodes=8)
    save_gif(play("watched.py", policy, SEED, {}), Path("episode.gif"))


FEATURES = {
    "alpha": scoring("self-triggered", TRACK, 200, alpha=0.1),
    "make_task": scoring("random", "task.py", 20, budget=0.2),
    "sweep": Feature(
        "budgets",
        2,
        sweep,
        lambda count: (
            f"bench --env {TRACK} --schedulers uniform random --episodes 200 --workers 1 --budgets "
            + " ".join(map(str, budgets(count)))
        ),
    ),
    "vector wrappers": Feature("envs", 200, vector_wrappers),
    "Chunked": Feature("actions a chunk", 10, chunks),
    "certify": certifying(100_000, 50),
    "certify a scheduler": certifying(20_000, 50, "hazard-clock"),
    "certify one recording": certifying(100_000, None),
    "certify a filter": Feature(
        "rows",
        20_000,
        lambda _: sensegym.certify("drives.csv", 0.3, model="filter.py", **SENSOR),
        lambda _: (
            "certify drives.csv --tolerance 0.3 --model filter.py --columns fix --free-keys odometry "
            "--ground-truth truth --delay 2"
        ),
        write_drives,
    ),
    "a policy's clock": Feature("steps", 5000, run_policy_clock, prepare=save_policy),
    "horizons": Feature(
        "episodes",
        50,
        lambda size: sensegym.sweep_horizons(CHUNKS, None, [4, 8], [0, 4], episodes=size, seed=SEED),
        lambda size: f"horizons --horizons 4 8 --delays 0 4 --episodes {size} --seed {SEED}",
    ),
    "Navigation": scoring("mb-cvar", NAVIGATION, 100, budget=0.08),
    "online clock": Feature("steps", 100_000, online_clock),
    "audit": Feature(
        "episodes",
        5,
        lambda size: sensegym.audit(episodes=size, seed=SEED),
        lambda size: f"audit --episodes {size} --seed {SEED}",
    ),
    "PushTPixels": scoring("random", PIXELS, 20, budget=0.1),
    "Hopper": scoring("random", HOPPER, 5, budget=0.15),
    "watch": Feature(
        "steps",
        30,
        watch,
        lambda steps: f"watch uniform --env watched.py --seed {SEED}",
        lambda steps: Path("watched.py").write_text(OWN_TASK.format(steps=steps)),
    ),
}


def time_call(feature: Feature, size: int) -> str:
    start = time.process_time()
    feature.call(size)
    return f"{time.process_time() - start:.2f}"


def time_command(feature: Feature, size: int) -> str:
    if feature.command is None:
        return ""
    before = os.times()
    subprocess.run(
        [sys.executable, "-m", "sensegym", *feature.command(size).split()], check=True, capture_output=True
    )
    after = os.times()
    return (
        f"{after.children_user + after.children_system - before.children_user - before.children_system:.1f}"
    )


def main(features: tuple[str, ...] = tuple(FEATURES)) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("task.py").write_text(OWN_TASK.format(steps=200))
        for name in progress(features, "Timing"):
            feature, times = FEATURES[name], []
            feature.prepare(feature.small)
            feature.call(feature.small)  # Imports, and compiles.
            for size in (feature.small, 10 * feature.small):
                feature.prepare(size)
                times.append((time_call(feature, size), time_command(feature, size)))
            rows.append([name, f"{feature.small:,} {feature.unit}", *times[0], *times[1]])
    headers = ["feature", "size", "Python", "command", "Python, ten times", "command, ten times"]
    emit(False, None, Table("CPU seconds", headers, rows))


if __name__ == "__main__":
    tyro.cli(main)
