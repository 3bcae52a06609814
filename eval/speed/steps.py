"""Steps a second through every interface, each beside its peer in the same run: python eval/speed/steps.py"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import mujoco
import numba
import numpy as np

import sensegym
from sensegym.cli.output import emit
from sensegym.pusht.real import import_gym_pusht
from sensegym.report.tables import Table
from sensegym.tasks.mujoco.envs import Motors, RobotVectorEnv
from sensegym.tasks.mujoco.robots import ROBOTS
from sensegym.tasks.mujoco.tasks import STEPS
from sensegym.tasks.mujoco.weights import RobotWeights
from sensegym.wrappers import Coast, SensingBudget, WithController, WithScheduler

PUSHT = "SenseGym/PushT-Coast-v0"
BUDGET = 0.1
ROUNDS, ROUND_SECONDS = 5, 0.25
EPISODE_CALLS = 300  # A round is whole Push-T episodes, since their first steps are the cheapest.
SLOW_CALLS = 40
ROBOT_TASKS = {"half-cheetah": "SenseGym/HalfCheetah-Coast-v0", "hopper": "SenseGym/Hopper-Coast-v0"}
GYMNASIUM_ROBOTS = {"half-cheetah": "HalfCheetah-v5", "hopper": "Hopper-v5"}

Stepper = Callable[[], int]  # Makes some calls, and returns the env steps made.


def _actions(space: gym.Space) -> Any:
    """An endless supply, made in advance. Where there is a sensing choice, it senses at the budget."""
    space.seed(0)
    rng, actions = np.random.default_rng(0), [np.array(space.sample()) for _ in range(499)]
    for action in actions:
        if isinstance(space, gym.spaces.Discrete) or (action.dtype.kind == "i" and len(action) > 2):
            action[...] = rng.random(action.shape) < BUDGET
        elif action.shape[-1] == 3 or action.dtype.kind == "i":
            action[..., -1] = rng.random(action.shape[:-1]) < BUDGET
    return itertools.cycle([action if action.ndim else int(action) for action in actions])


def single(env: gym.Env, calls: int = EPISODE_CALLS, render: bool = False) -> Stepper:
    actions = _actions(env.action_space)
    env.reset(seed=0)

    def run() -> int:
        for action in itertools.islice(actions, calls):
            _, _, terminated, truncated, _ = env.step(action)
            if render:
                env.render()
            if terminated or truncated:
                env.reset()
        return calls

    return run


def batched(task: str, rows: int, threads: int = 1, sb3: bool = False, calls: int = EPISODE_CALLS) -> Stepper:
    numba.config.NUMBA_NUM_THREADS = threads
    envs: Any = gym.make_vec(task, rows)
    actions = _actions(envs.action_space)
    if sb3:
        envs = sensegym.sb3.make_vec_env(task, rows)
    envs.reset()

    def run() -> int:
        for action in itertools.islice(actions, calls):
            envs.step(action)
        return calls * rows

    return run


def bare_robots(name: str, rows: int) -> Stepper:
    """The task's own MuJoCo batch on one thread, under its controller."""
    numba.config.NUMBA_NUM_THREADS = 1
    envs = RobotVectorEnv(rows, ROBOTS[name], Motors(), STEPS)
    controller = RobotWeights.load(ROBOTS[name]).controller

    def run() -> int:
        observations, step_count = envs.reset(seed=0)[0], 0
        for _ in range(STEPS):
            observations, rewards, *_ = envs.step(controller(observations))
            step_count += int(np.count_nonzero(rewards))  # An ended row idles, with no reward.
        return step_count

    return run


def make_gymnasium_robots(name: str, rows: int) -> Stepper:
    """Gymnasium's own `make_vec` under the task's controller, so that its robots run too."""
    mujoco.set_mju_user_warning(lambda message: None)  # Each env's XML file has a deprecated attribute.
    envs = gym.make_vec(GYMNASIUM_ROBOTS[name], rows, max_episode_steps=STEPS)
    mujoco.set_mju_user_warning(None)
    controller = RobotWeights.load(ROBOTS[name]).controller
    observations = [envs.reset(seed=0)[0]]

    def run() -> int:
        for _ in range(SLOW_CALLS):
            observations[0] = envs.step(controller(observations[0]))[0]
        return SLOW_CALLS * rows

    return run


def race(
    title: str, peer: str, steppers: dict[str, Stepper], clock: Callable[[], float] = time.process_time
) -> None:
    """Take turns, so that a busy machine slows all alike, and report each one's best round, in CPU time."""
    rates = dict.fromkeys(steppers, 0.0)
    for _, (name, run) in itertools.product(range(ROUNDS), steppers.items()):
        start, steps = clock(), 0
        while (elapsed := clock() - start) < ROUND_SECONDS:
            steps += run()
        rates[name] = max(rates[name], steps / elapsed)
    rows = [
        [name, f"{rate:,.0f}", f"{1e6 / rate:.3f}", f"{rate / rates[peer]:.2f}"]
        for name, rate in rates.items()
    ]
    emit(
        False, None, Table(title, ["through", "steps a second", "microseconds a step", f"times {peer}"], rows)
    )


def pusht(**settings: Any) -> gym.Env:
    import_gym_pusht()
    return gym.make("gym_pusht/PushT-v0", **settings)


def race_pusht() -> None:
    steppers = {"gym-pusht": single(pusht()), "gym.make": single(gym.make(PUSHT))}
    steppers |= {f"make_vec, {rows} envs": batched(PUSHT, rows) for rows in (16, 256, 1024, 4096)}
    steppers["SB3 adapter, 256 envs"] = batched(PUSHT, 256, sb3=True)
    steppers['physics="pymunk"'] = single(gym.make(PUSHT, physics="pymunk"))
    race("Push-T with paid sensing", "gym-pusht", steppers)
    both = {"gym-pusht": steppers["gym-pusht"], "make_vec, 4096 envs": batched(PUSHT, 4096, threads=2)}
    race("On two cores, by the wall clock", "gym-pusht", both, time.perf_counter)


def race_tasks() -> None:
    tasks = [task for task in sensegym.list_tasks() if "Trace" not in task]
    vectors = {
        task: batched(task, 256) for task in ("CartPole-v1", *tasks) if task not in ROBOT_TASKS.values()
    }
    race("Tasks at 256 envs", "CartPole-v1", vectors)
    singles = {task: single(gym.make(task)) for task in ("CartPole-v1", *tasks)}
    race("Every task through gym.make", "CartPole-v1", singles)
    drawn = {task: single(gym.make(task, render_mode="rgb_array"), 20, render=True) for task in tasks}
    race("A step and a frame", "gym-pusht", {"gym-pusht": single(pusht(), 20, render=True), **drawn})


def race_robots() -> None:
    for name, task in ROBOT_TASKS.items():
        steppers = {f"MuJoCo, {rows} envs": bare_robots(name, rows) for rows in (1, 32, 256)}
        steppers |= {f"make_vec, {rows} envs": batched(task, rows, calls=SLOW_CALLS) for rows in (32, 256)}
        race(task, "MuJoCo, 256 envs", steppers | {"gym.make": single(gym.make(task))})
        for rows in (32, 256):
            pair = {
                GYMNASIUM_ROBOTS[name]: make_gymnasium_robots(name, rows),
                task: batched(task, rows, threads=2, calls=SLOW_CALLS),
            }
            title = f"make_vec at {rows} envs on two cores, by the wall clock"
            race(title, GYMNASIUM_ROBOTS[name], pair, time.perf_counter)


def race_wrappers() -> None:
    def controlled() -> gym.Env:
        targets = _actions(pusht().action_space)
        return WithController(Coast(pusht(), tolerance=8), lambda belief: next(targets))

    policy = sensegym.calibrate("uniform", PUSHT, BUDGET, episodes=1)
    steppers = {
        "gym-pusht": pusht(),
        "Coast": Coast(pusht()),
        "Coast, with a tolerance": Coast(pusht(), tolerance=8),
        "SensingBudget and Coast": SensingBudget(Coast(pusht()), 30),
        "WithController and Coast": controlled(),
        "WithScheduler and Coast": WithScheduler(Coast(pusht()), policy),
    }
    race("Wrappers on gym-pusht", "gym-pusht", {name: single(env) for name, env in steppers.items()})
    pixels = {
        "gym-pusht": pusht(obs_type="pixels"),
        "Coast": Coast(pusht(obs_type="pixels")),
        "Coast, with a tolerance": Coast(pusht(obs_type="pixels"), tolerance=0.1),
        "PushTLatent": gym.make("SenseGym/PushTLatent-Coast-v0", obs_type="pixels"),
        "PushTPixels": gym.make("SenseGym/PushTPixels-Coast-v0"),
    }
    race("Pixel observations", "gym-pusht", {name: single(env, 100) for name, env in pixels.items()})


if __name__ == "__main__":
    race_pusht()
    race_tasks()
    race_robots()
    race_wrappers()
