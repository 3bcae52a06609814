"""Gymnasium's HalfCheetah and Hopper, coasting on a learned ensemble. Both are made as a user's task is."""

from functools import cache, partial
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from sensegym.core.world import World
from sensegym.errors import check_positive
from sensegym.tasks.mujoco.envs import Motors, RobotVectorEnv
from sensegym.tasks.mujoco.robots import ROBOTS, draw_robot
from sensegym.tasks.mujoco.weights import RobotWeights
from sensegym.wrappers.task import make_task

STEPS = 200
ROWS = 512


def make_robot_task(name: str, motors: Motors, tolerance: float, weights: str | Path | None) -> EnvSpec:
    robot = ROBOTS[name]
    robot.check_dynamics()
    trained = RobotWeights.load(robot, weights)
    return make_task(
        partial(RobotVectorEnv, robot=robot, motors=motors, steps=STEPS),
        trained.ensemble,
        trained.controller,
        tolerance,
        distance=trained.distance,
        draw=partial(draw_robot, robot),
        termination="failure",
        num_envs=ROWS,
        name=name,
    )


_shipped_task = cache(make_robot_task)


def _make_world(
    num_envs: int, name: str, motors: Motors, tolerance: float, weights: str | Path | None
) -> World:
    check_positive("tolerance", tolerance)
    task = (_shipped_task if weights is None else make_robot_task)(name, motors, tolerance, weights)
    return task.kwargs["task"](num_envs)


def half_cheetah(
    num_envs: int,
    tolerance: float = 0.35,
    noise: float = 0.005,
    change_chance: float = 2 / 3,
    weakened: tuple[float, float] = (0.7, 0.9),
    weights: str | Path | None = None,
) -> World:
    """Gymnasium's `HalfCheetah-v5` on MuJoCo, run by a linear controller that acts on the belief.

    The model is an ensemble of four networks. Hard landings defeat it even with healthy motors, and its
    `uncertainty` foretells them. At a hidden moment the motors may also weaken for good.

    The error is the root mean square over the observation's 17 numbers, each in its own standard deviations
    while the robot runs. `uncertainty` is the same distance between the networks and their mean. There is no
    cue. The start, the observation and the outcome `return` are Gymnasium's.

    An episode has 200 steps after the reset. Unlike Gymnasium's, it ends early if the robot turns past the
    vertical. Its remaining steps then count as violated, since a fallen robot is easy to predict.

    The controller was found by augmented random search (Mania, Guy and Recht, 2018), under noisy and
    weakening motors. Each network has two hidden layers of 128 units, and was trained on 1,500 noisy
    episodes. It learned from the torques that the motors really gave, so it knows the body and nothing of the
    weakening. `sensegym train half-cheetah` trains both in about 3 CPU minutes. The task is built with
    `make_task`, and needs no torch or display.

    Args:
        tolerance: The largest error that is no violation.
        noise: The standard deviation of the noise on each action.
        change_chance: The chance that an episode's motors weaken, on any of its steps alike.
        weakened: The least and the most of their strength that is then left.
        weights: A file that `sensegym train half-cheetah` wrote, in place of the shipped one.
    """
    return _make_world(num_envs, "half-cheetah", Motors(noise, change_chance, weakened), tolerance, weights)


def hopper(
    num_envs: int,
    tolerance: float = 0.1,
    noise: float = 0.005,
    change_chance: float = 2 / 3,
    weakened: tuple[float, float] = (0.8, 0.92),
    weights: str | Path | None = None,
) -> World:
    """Gymnasium's `Hopper-v5` on MuJoCo, built as HalfCheetah is.

    Its ensemble is good until the motors weaken, which `uncertainty` cannot see: only the senses after the
    change reveal it. The robot falls as Gymnasium's does, and the remaining steps then count as violated. Its
    gait survives long coasts, so `return` hardly depends on the scheduler.

    The controller and the ensemble are trained as HalfCheetah's are. `sensegym train hopper` takes about
    5 CPU minutes.

    Args:
        tolerance: The largest error that is no violation.
        noise: The standard deviation of the noise on each action.
        change_chance: The chance that an episode's motors weaken, on any of its steps alike.
        weakened: The least and the most of their strength that is then left.
        weights: A file that `sensegym train hopper` wrote, in place of the shipped one.
    """
    return _make_world(num_envs, "hopper", Motors(noise, change_chance, weakened), tolerance, weights)
