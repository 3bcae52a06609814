"""A wheeled robot, its extended Kalman filter and its controller, joined by `make_task` as a user's are.

Units are metres, seconds and radians. Every array has a row for each episode.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from PIL import Image, ImageDraw

from sensegym.core.compiled import compiled, inlined, kernel
from sensegym.core.drawing import BELIEF, FAINT, GOAL, INK, PAPER, TRUTH, write
from sensegym.core.draws import normal, normal_pair, rehash, uniform
from sensegym.core.world import World
from sensegym.errors import check_count, check_positive, check_range
from sensegym.wrappers.task import make_task

Arrays = dict[str, np.ndarray]

# The state vector, of the robot and of the filter alike. `SPEED` is over the ground.
STATE_SIZE = 8
X, Y, HEADING, SPEED, ACCELERATION, WHEEL_SPEED, YAW_RATE, GYRO_BIAS = range(STATE_SIZE)

DT, EPISODE_STEPS, MAX_BATCH_SIZE = 0.2, 300, 2048
YARD_SIZE, WAYPOINT_STEPS = 40.0, 60
MAX_SPEED, MAX_ACCELERATION, MAX_YAW_RATE = 3.0, 1.5, 1.5
HEADING_GAIN, ARRIVAL_RADIUS = 2.0, 1.0
SLIP_RANGE, MEAN_SLIP_STEPS = (0.2, 0.6), 10  # A slip is the share of the wheel speed that is lost.

# Standard deviations. Those of the motors and the odometry are shares of the speed.
INITIAL_HEADING_STD, INITIAL_BIAS_STD = 0.05, 0.01
MOTOR_STD, STEERING_STD, BIAS_DRIFT_STD = 0.03, 0.05, 0.001
ODOMETRY_STD, GYRO_STD, ACCELEROMETER_STD, FIX_STD = 0.05, 0.02, 1.0, 0.15
MIN_ODOMETRY_STD = 0.01  # In m/s, at rest.
SLIP_STD = 0.3  # The filter's allowance for slip, tuned for a fix every 10 to 25 steps.


@kernel
def move(state: np.ndarray, wheel_speed: float, yaw_rate: float, slip: float) -> None:
    """Advance one state vector by one step of unicycle kinematics, in place."""
    speed = wheel_speed * (1 - slip)
    state[ACCELERATION] = (speed - state[SPEED]) / DT
    state[SPEED], state[WHEEL_SPEED], state[YAW_RATE] = speed, wheel_speed, yaw_rate
    state[HEADING] += DT * yaw_rate
    state[X] += DT * speed * math.cos(state[HEADING])
    state[Y] += DT * speed * math.sin(state[HEADING])


@kernel
def compute_odometry_std(wheel_speed: float) -> float:
    return MIN_ODOMETRY_STD + ODOMETRY_STD * abs(wheel_speed)


# The robot. A draw is indexed by the seed, the step and one of these channels.
NEXT_SEED, START, PHASE, WAYPOINT_X, WAYPOINT_Y = range(5)
MOTORS, BIAS, SLIP_CHANGE, SLIP_SIZE, ODOMETRY, IMU, FIX = range(5, 12)


@kernel
def draw_waypoint(seed: int, leg: int) -> tuple[float, float]:
    return YARD_SIZE * uniform(seed, leg, WAYPOINT_X), YARD_SIZE * uniform(seed, leg, WAYPOINT_Y)


@kernel
def start_robot(state: np.ndarray, seed: int) -> None:
    """At rest on waypoint 0, and facing about east."""
    heading_noise, bias_noise = normal_pair(seed, 0, START)
    state[:] = 0.0
    state[X], state[Y] = draw_waypoint(seed, 0)
    state[HEADING], state[GYRO_BIAS] = INITIAL_HEADING_STD * heading_noise, INITIAL_BIAS_STD * bias_noise


@kernel
def step_robots(
    states: np.ndarray,
    slips: np.ndarray,
    seeds: np.ndarray,
    steps: np.ndarray,
    commands: np.ndarray,
    slip_probability: float,
) -> None:
    for row in range(len(states)):
        seed, step = seeds[row], steps[row]
        change = uniform(seed, step, SLIP_CHANGE)
        if slips[row] == 0 and change < slip_probability:
            slips[row] = SLIP_RANGE[0] + (SLIP_RANGE[1] - SLIP_RANGE[0]) * uniform(seed, step, SLIP_SIZE)
        elif change < 1 / MEAN_SLIP_STEPS:
            slips[row] = 0.0
        motor_noise, steering_noise = normal_pair(seed, step, MOTORS)
        wheel_speed = commands[row, 0] * (1 + MOTOR_STD * motor_noise)
        move(states[row], wheel_speed, commands[row, 1] + STEERING_STD * steering_noise, slips[row])
        states[row, GYRO_BIAS] += BIAS_DRIFT_STD * normal(seed, step, BIAS)


@compiled
def read_sensors(states: np.ndarray, seeds: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, ...]:
    row_count = len(states)
    fix, imu, waypoint = np.empty((row_count, 2)), np.empty((row_count, 2)), np.empty((row_count, 2))
    odometry = np.empty((row_count, 1))
    for row in range(row_count):
        state, seed, step = states[row], seeds[row], steps[row]
        x_noise, y_noise = normal_pair(seed, step, FIX)
        fix[row, 0], fix[row, 1] = state[X] + FIX_STD * x_noise, state[Y] + FIX_STD * y_noise
        odometry_std = compute_odometry_std(state[WHEEL_SPEED])
        odometry[row, 0] = state[WHEEL_SPEED] + odometry_std * normal(seed, step, ODOMETRY)
        gyro_noise, accelerometer_noise = normal_pair(seed, step, IMU)
        imu[row, 0] = state[YAW_RATE] + state[GYRO_BIAS] + GYRO_STD * gyro_noise
        imu[row, 1] = state[ACCELERATION] + ACCELEROMETER_STD * accelerometer_noise
        # Waypoints follow a timetable: one that changed on arrival would reveal the true position.
        leg = 1 + int(uniform(seed, 0, PHASE) + step / WAYPOINT_STEPS)
        waypoint[row, 0], waypoint[row, 1] = draw_waypoint(seed, leg)
    return fix, odometry, imu, waypoint


OBSERVATION_SIZES = {"fix": 2, "odometry": 1, "imu": 2, "waypoint": 2}


class NavigationEnv(VectorEnv):
    """An action is a wheel speed and a yaw rate. The reward is minus the distance to the waypoint."""

    metadata = {
        "autoreset_mode": AutoresetMode.DISABLED,
        "seeds_each_row": True,
        "accepts_63_bit_seeds": True,
    }
    max_episode_steps = EPISODE_STEPS

    def __init__(self, num_envs: int, slip_probability: float) -> None:
        self.num_envs, self.slip_probability = num_envs, slip_probability
        self.single_observation_space = spaces.Dict(
            {key: spaces.Box(-np.inf, np.inf, (size,), np.float64) for key, size in OBSERVATION_SIZES.items()}
        )
        self.single_action_space = spaces.Box(
            np.array([0, -MAX_YAW_RATE]), np.array([MAX_SPEED, MAX_YAW_RATE]), dtype=np.float64
        )
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.states, self.slips = np.zeros((num_envs, STATE_SIZE)), np.zeros(num_envs)
        self.seeds, self.steps = np.arange(num_envs, dtype=np.int64), np.zeros(num_envs, np.int64)

    def _observe(self) -> tuple[Arrays, Arrays]:
        readings = read_sensors(self.states, self.seeds, self.steps)
        return dict(zip(OBSERVATION_SIZES, readings, strict=True)), {"position": self.states[:, :2].copy()}

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Arrays, Arrays]:
        seeds: Any = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
        if seeds is None:
            seeds = self.seeds.copy()
            rehash(seeds, NEXT_SEED)
        for row in np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs, bool))):
            self.seeds[row], self.steps[row], self.slips[row] = seeds[row], 0, 0.0
            start_robot(self.states[row], self.seeds[row])
        return self._observe()

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        self.steps += 1
        step_robots(self.states, self.slips, self.seeds, self.steps, actions, self.slip_probability)
        observation, info = self._observe()
        offsets = observation["waypoint"] - info["position"]
        rewards = -np.sqrt(offsets[:, 0] ** 2 + offsets[:, 1] ** 2)
        return observation, rewards, np.zeros(self.num_envs, bool), self.steps == EPISODE_STEPS, info


# The filter.


@inlined
def add_outer_product(matrix: np.ndarray, vector: np.ndarray, scale: float) -> None:
    for i in range(STATE_SIZE):
        for j in range(STATE_SIZE):
            matrix[i, j] += scale * vector[i] * vector[j]


@inlined
def apply_jacobian(matrix: np.ndarray, dx_dheading: float, dy_dheading: float) -> None:
    """Multiply `matrix` from the left by F, the Jacobian of `move` in the state."""
    for j in range(STATE_SIZE):
        matrix[X, j] += dx_dheading * matrix[HEADING, j]
        matrix[Y, j] += dy_dheading * matrix[HEADING, j]
        matrix[ACCELERATION, j] = -matrix[SPEED, j] / DT
        matrix[SPEED, j] = matrix[WHEEL_SPEED, j] = matrix[YAW_RATE, j] = 0.0


@compiled
def predict_rows(means: np.ndarray, covariances: np.ndarray, commands: np.ndarray, slip_std: float) -> None:
    """x = move(x, command), and P = F P F' + sum(variance g g'), where g is one noise's Jacobian."""
    by_speed, by_yaw_rate = np.zeros(STATE_SIZE), np.zeros(STATE_SIZE)
    by_speed[SPEED], by_speed[ACCELERATION] = 1.0, 1 / DT
    by_yaw_rate[YAW_RATE], by_yaw_rate[HEADING] = 1.0, DT
    for row in range(len(means)):
        mean, covariance, speed = means[row], covariances[row], commands[row, 0]
        move(mean, speed, commands[row, 1], 0.0)
        by_speed[X], by_speed[Y] = DT * math.cos(mean[HEADING]), DT * math.sin(mean[HEADING])
        dx_dheading, dy_dheading = -speed * by_speed[Y], speed * by_speed[X]
        by_yaw_rate[X], by_yaw_rate[Y] = DT * dx_dheading, DT * dy_dheading
        apply_jacobian(covariance, dx_dheading, dy_dheading)
        apply_jacobian(covariance.T, dx_dheading, dy_dheading)
        by_speed[WHEEL_SPEED] = 1.0  # The motors' noise changes both speeds.
        add_outer_product(covariance, by_speed, (MOTOR_STD * speed) ** 2)
        by_speed[WHEEL_SPEED] = 0.0  # Slip changes only the speed over the ground.
        add_outer_product(covariance, by_speed, (slip_std * speed) ** 2)
        add_outer_product(covariance, by_yaw_rate, STEERING_STD**2)
        covariance[GYRO_BIAS, GYRO_BIAS] += BIAS_DRIFT_STD**2


@inlined
def apply_reading(
    mean: np.ndarray, covariance: np.ndarray, indices: Any, reading: float, std: float, buffer: np.ndarray
) -> None:
    """The Kalman update for a scalar reading of the sum of the state's `indices`. `buffer` holds P H'."""
    for i in range(STATE_SIZE):
        buffer[i] = 0.0
        for index in indices:
            buffer[i] += covariance[index, i]
    innovation, variance = reading, std**2
    for index in indices:
        innovation -= mean[index]
        variance += buffer[index]
    for i in range(STATE_SIZE):
        mean[i] += buffer[i] * (innovation / variance)
    add_outer_product(covariance, buffer, -1 / variance)


@compiled
def apply_free_readings(
    means: np.ndarray, covariances: np.ndarray, odometry: np.ndarray, imu: np.ndarray
) -> None:
    buffer = np.empty(STATE_SIZE)
    for row in range(len(means)):
        mean, covariance = means[row], covariances[row]
        odometry_std = compute_odometry_std(mean[WHEEL_SPEED])
        apply_reading(mean, covariance, (WHEEL_SPEED,), odometry[row, 0], odometry_std, buffer)
        apply_reading(mean, covariance, (YAW_RATE, GYRO_BIAS), imu[row, 0], GYRO_STD, buffer)
        apply_reading(mean, covariance, (ACCELERATION,), imu[row, 1], ACCELEROMETER_STD, buffer)


@compiled
def apply_fixes(means: np.ndarray, covariances: np.ndarray, fixes: np.ndarray) -> None:
    buffer = np.empty(STATE_SIZE)
    for row in range(len(means)):
        apply_reading(means[row], covariances[row], (X,), fixes[row, 0], FIX_STD, buffer)
        apply_reading(means[row], covariances[row], (Y,), fixes[row, 1], FIX_STD, buffer)


class ExtendedKalmanFilter:
    """Its state is a mean, a covariance and the current waypoint.

    It models slip as white noise of `slip_std` times the speed. Real slip is rare, large and lasting, so
    the covariance is too wide without slip and too narrow during it. SenseGym hands each method a copy of
    the state, which the kernels change in place.
    """

    batched = True

    def __init__(self, slip_std: float = SLIP_STD) -> None:
        self.slip_std = slip_std

    def initialize_state(self, observation: Arrays) -> Arrays:
        mean, stds = np.zeros((2, len(observation["fix"]), STATE_SIZE))
        mean[:, [X, Y]] = observation["fix"]
        stds[:, [X, Y, HEADING, GYRO_BIAS]] = FIX_STD, FIX_STD, INITIAL_HEADING_STD, INITIAL_BIAS_STD
        covariance = stds[:, :, None] ** 2 * np.eye(STATE_SIZE)
        return {"mean": mean, "covariance": covariance, "waypoint": observation["waypoint"]}

    def predict(self, state: Arrays, action: np.ndarray) -> Arrays:
        predict_rows(state["mean"], state["covariance"], action, self.slip_std)
        return state

    def update_state(self, state: Arrays, observation: Arrays) -> Arrays:
        apply_free_readings(state["mean"], state["covariance"], observation["odometry"], observation["imu"])
        if "fix" in observation:
            apply_fixes(state["mean"], state["covariance"], observation["fix"])
        return state | {"waypoint": observation["waypoint"]}

    def decode(self, state: Arrays) -> np.ndarray:
        return state["mean"][:, :2]

    def uncertainty(self, state: Arrays) -> np.ndarray:
        """The root of the trace of the position's covariance."""
        return np.sqrt(state["covariance"][:, X, X] + state["covariance"][:, Y, Y])


# The controller.


@inlined
def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@compiled
def compute_commands(means: np.ndarray, waypoints: np.ndarray) -> np.ndarray:
    commands, max_change = np.empty((len(means), 2)), DT * MAX_ACCELERATION
    for row in range(len(means)):
        mean = means[row]
        dx, dy = waypoints[row, 0] - mean[X], waypoints[row, 1] - mean[Y]
        bearing = math.atan2(dy, dx) - mean[HEADING]
        bearing -= math.tau * round(bearing / math.tau)
        distance = max(math.sqrt(dx**2 + dy**2) - ARRIVAL_RADIUS, 0.0)
        braking_speed = math.sqrt(MAX_ACCELERATION * distance)  # Stops at half of `MAX_ACCELERATION`.
        speed = min(braking_speed, MAX_SPEED) * math.cos(bearing)
        speed = clip(speed, mean[WHEEL_SPEED] - max_change, mean[WHEEL_SPEED] + max_change)
        commands[row, 0] = clip(speed, 0.0, MAX_SPEED)
        commands[row, 1] = clip(HEADING_GAIN * bearing, -MAX_YAW_RATE, MAX_YAW_RATE) if distance else 0.0
    return commands


def drive_to_waypoint(state: Arrays) -> np.ndarray:
    """Turn towards the waypoint, drive while it lies ahead, and brake to a stop there."""
    return compute_commands(state["mean"], state["waypoint"])


# The picture, and the task.

PANEL_PIXELS, CLOSE_UP_SIZE = 240, 6.0


def draw_panel(
    truth: np.ndarray, belief: np.ndarray, tolerance: float, centre: Any, size: float, grid: int
) -> Image.Image:
    """A square of `size` metres about `centre`, with a line every `grid` metres."""
    image = Image.new("RGB", (PANEL_PIXELS, PANEL_PIXELS), PAPER)
    pen, scale = ImageDraw.Draw(image), PANEL_PIXELS / size

    def to_pixels(position: Any) -> list[float]:
        return (PANEL_PIXELS / 2 + scale * (position - centre) * [1, -1]).tolist()

    pen.circle(to_pixels(truth), scale * tolerance, GOAL)
    for offset in range(-math.ceil(size / grid), math.ceil(size / grid)):
        x, y = to_pixels(grid * (np.round(centre / grid) + offset))
        pen.line((x, 0, x, PANEL_PIXELS), FAINT)
        pen.line((0, y, PANEL_PIXELS, y), FAINT)
    pen.circle(to_pixels(truth), max(0.3 * scale, 5), TRUTH)
    pen.circle(to_pixels(belief), max(0.15 * scale, 3), BELIEF)
    pen.rectangle((0, 0, PANEL_PIXELS - 1, PANEL_PIXELS - 1), outline=TRUTH)
    write(image, 10, 16, f"{grid} m grid", INK, 12)
    return image


def draw_robot(truth: np.ndarray, belief: np.ndarray, tolerance: float) -> np.ndarray:
    """The yard, and a close-up in which the belief should stay on the green disc about the robot."""
    yard = draw_panel(truth, belief, tolerance, np.full(2, YARD_SIZE / 2), 1.2 * YARD_SIZE, grid=10)
    close_up = draw_panel(truth, belief, tolerance, truth, CLOSE_UP_SIZE, grid=1)
    for index, (label, colour) in enumerate([("robot", TRUTH), ("belief", BELIEF)]):
        write(close_up, PANEL_PIXELS - 10, 16 + 16 * index, label, colour, 12, align=1)
    return np.hstack([np.asarray(yard), np.asarray(close_up)])


@cache
def make_navigation_task(tolerance: float, delay: int, slip_probability: float) -> EnvSpec:
    return make_task(
        partial(NavigationEnv, slip_probability=slip_probability),
        ExtendedKalmanFilter(),
        drive_to_waypoint,
        tolerance,
        ground_truth="position",
        delay=delay,
        free_keys=["odometry", "imu", "waypoint"],
        termination="failure",
        draw=partial(draw_robot, tolerance=tolerance),
        num_envs=MAX_BATCH_SIZE,
        name="navigation",
    )


def navigation(
    num_envs: int, tolerance: float = 1.0, delay: int = 2, slip_probability: float = 0.015
) -> World:
    """A wheeled robot drives between waypoints on the estimate of an extended Kalman filter.

    A sense is a position fix, with 0.15 m of noise on each axis. The error is the distance from the filter's
    position, which is the key `belief`, to the true one. An episode has 300 steps of 0.2 s after the reset.
    The robot gets a new waypoint in a 40 m yard every 60 steps, and drives at up to 3 m/s.

    Three keys are free on every step: `odometry` is the wheel speed, `imu` is the yaw rate and the forward
    acceleration, and `waypoint` is the goal. All but the last are noisy, and the gyro's bias drifts.

    At hidden moments the wheels slip, and lose 20% to 60% of their speed for 10 steps on average. The
    odometry misses that, and the accelerometer feels only its start and its end. `free_residual` is how far
    the free keys moved the position, so it rises then. `uncertainty` is the root of the trace of the
    position's covariance, which follows the speed and knows nothing of the slip. There is no cue.

    Args:
        tolerance: The largest error that is no violation, in metres.
        delay: The steps from the request of a fix to its delivery.
        slip_probability: The probability that a slip starts on a step without one.
    """
    task = make_navigation_task(
        check_positive("tolerance", tolerance),
        check_count("delay", delay, least=0),
        check_range("slip_probability", slip_probability, 0, 1),
    )
    return task.kwargs["task"](num_envs)
