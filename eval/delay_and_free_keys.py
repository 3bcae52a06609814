"""The shipped schedulers under delay, with and without the signal of free keys, on two development tasks."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import tyro
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import sensegym
from sensegym.cli.output import emit
from sensegym.report.tables import Table

EPISODE_STEPS, BUDGET = 150, 0.1
TIME_STEP, CRUISE_SPEED = 0.2, 2.0  # Seconds, and metres per second.
NOISE = {"fix": 0.1, "odometry": 0.05, "acceleration": 0.2}  # Each sensor's standard deviation.
FREE_KEYS = ("odometry", "acceleration")
SLIP_START_PROBABILITY, SLIP_END_PROBABILITY = 0.015, 0.1
DRIFT_VARIANCE = 0.01  # What the filter adds to the position's variance on each step, to allow for slip.
NOISE_LEVELS, LEVEL_CHANGE_PROBABILITY, CUE_NOISE = (0.08, 0.26), 0.01, 0.5
SCHEDULERS = (
    *("self-triggered", "disagreement", "cusum", "adaptive-conformal", "conformal", "eq-spec"),
    *("mb-eig", "mb-cvar", "mb-worst-case", "hazard-clock", "ppo"),
)
FREE_RESIDUAL_READERS = ("self-triggered", "cusum", "mb-eig", "mb-cvar", "mb-worst-case", "hazard-clock")

Arrays = dict[str, np.ndarray]


class SeededVectorEnv(VectorEnv, ABC):
    """Draws each episode's noise from its own seed."""

    single_action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "seeds_each_row": True}
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.normals, self.uniforms = np.zeros((2, num_envs, EPISODE_STEPS + 1, 4))
        self.step_indices = np.zeros(num_envs, int)
        self.state = np.zeros((4, num_envs))

    @abstractmethod
    def start(self, mask: np.ndarray, uniforms: np.ndarray) -> None:
        """Set the initial `state` of the rows in `mask`."""

    @abstractmethod
    def advance(self, action: np.ndarray, normals: np.ndarray, uniforms: np.ndarray) -> None:
        """Update `state` by one step."""

    @abstractmethod
    def observe(self, normals: np.ndarray) -> tuple[Any, Arrays]:
        """Return the observation and the info."""

    def get_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """This step's normal and uniform draws, each (4, rows)."""
        index = np.arange(self.num_envs), np.minimum(self.step_indices, EPISODE_STEPS)
        return self.normals[index].T, self.uniforms[index].T

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Arrays]:
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        for row in np.flatnonzero(mask):
            generator = np.random.default_rng(seed[row])
            self.normals[row] = generator.normal(size=self.normals.shape[1:])
            self.uniforms[row] = generator.random(self.uniforms.shape[1:])
        self.step_indices[mask] = self.state[:, mask] = 0
        self.start(mask, self.get_draws()[1])
        return self.observe(self.get_draws()[0])

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        self.step_indices += 1
        normals, uniforms = self.get_draws()
        self.advance(actions[:, 0], normals, uniforms)
        observation, info = self.observe(normals)
        terminated, truncated = np.zeros((2, self.num_envs), bool)
        return observation, np.zeros(self.num_envs), terminated, truncated, info


class SlippingCart(SeededVectorEnv):
    """While its wheels slip, odometry overstates the speed by 30% to 90%."""

    single_observation_space = spaces.Dict(
        {key: spaces.Box(-np.inf, np.inf, (1,), np.float64) for key in NOISE}
    )

    def start(self, mask: np.ndarray, uniforms: np.ndarray) -> None:
        self.state[1, mask] = CRUISE_SPEED

    def advance(self, action: np.ndarray, normals: np.ndarray, uniforms: np.ndarray) -> None:
        position, speed, _, slip = self.state
        acceleration = action + 0.5 * normals[3]
        speed = speed + TIME_STEP * acceleration
        new_slip = (uniforms[0] < SLIP_START_PROBABILITY) * (0.3 + 0.6 * uniforms[1])
        slip = np.where(slip > 0, slip * (uniforms[0] > SLIP_END_PROBABILITY), new_slip)
        self.state = np.array([position + TIME_STEP * speed, speed, acceleration, slip])

    def observe(self, normals: np.ndarray) -> tuple[Arrays, Arrays]:
        position, speed, acceleration, slip = self.state
        exact = {"fix": position, "odometry": speed * (1 + slip), "acceleration": acceleration}
        readings = {key: exact[key] + NOISE[key] * normals[index] for index, key in enumerate(NOISE)}
        return {key: values[:, None] for key, values in readings.items()}, {
            "position": position[:, None].copy()
        }


class CartFilter:
    """Dead reckoning that blends odometry with the inertial reading, and a Kalman update on each fix."""

    batched = True

    def initialize_state(self, observation: Arrays) -> Arrays:
        fix = observation["fix"]
        return {
            "position": fix,
            "speed": observation["odometry"],
            "command": np.zeros_like(fix),
            "variance": np.full_like(fix, NOISE["fix"] ** 2),
        }

    def predict(self, state: Arrays, action: np.ndarray) -> Arrays:
        speed = state["speed"] + TIME_STEP * action
        position, variance = state["position"] + TIME_STEP * speed, state["variance"] + DRIFT_VARIANCE
        return {"position": position, "speed": speed, "command": action, "variance": variance}

    def update_state(self, state: Arrays, observation: Arrays) -> Arrays:
        inertial_speed = state["speed"] + TIME_STEP * (observation["acceleration"] - state["command"])
        speed = (inertial_speed + observation["odometry"]) / 2
        position, variance = state["position"] + TIME_STEP * (speed - state["speed"]), state["variance"]
        if "fix" in observation:
            gain = variance / (variance + NOISE["fix"] ** 2)
            position, variance = position + gain * (observation["fix"] - position), (1 - gain) * variance
        return state | {"position": position, "speed": speed, "variance": variance}

    def decode(self, state: Arrays) -> np.ndarray:
        return state["position"]

    def uncertainty(self, state: Arrays) -> np.ndarray:
        return np.sqrt(state["variance"][:, 0])


class SwitchingProcess(SeededVectorEnv):
    """A random walk whose noise level changes about once in 100 steps. The second entry is a noisy cue."""

    single_observation_space = spaces.Box(-np.inf, np.inf, (2,), float)

    def start(self, mask: np.ndarray, uniforms: np.ndarray) -> None:
        self.state[1, mask] = uniforms[0, mask] < 0.3

    def advance(self, action: np.ndarray, normals: np.ndarray, uniforms: np.ndarray) -> None:
        is_redrawn = uniforms[0] < 2 * LEVEL_CHANGE_PROBABILITY
        self.state[1] = np.where(is_redrawn, uniforms[1] < 0.3, self.state[1])
        self.state[0] += np.take(NOISE_LEVELS, self.state[1].astype(int)) * normals[0]

    def observe(self, normals: np.ndarray) -> tuple[np.ndarray, Arrays]:
        return np.column_stack([self.state[0], self.state[1] + CUE_NOISE * normals[1]]), {}


class PositionDistance:
    batched = True

    def __call__(self, belief: np.ndarray, truth: np.ndarray) -> np.ndarray:
        return np.abs(belief[:, 0] - truth[:, 0])


class NoiseCue:
    batched = True

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        return observation[:, 1]


def make_cart_task(delay: int) -> EnvSpec:
    return sensegym.make_task(
        SlippingCart,
        CartFilter(),
        lambda state: np.clip(CRUISE_SPEED - state["speed"], -1, 1),
        tolerance=1.0,
        ground_truth="position",
        delay=delay,
        free_keys=FREE_KEYS,
        max_episode_steps=EPISODE_STEPS,
        num_envs=1024,
        name="cart",
    )


def make_process_task(delay: int) -> EnvSpec:
    return sensegym.make_task(
        SwitchingProcess,
        "hold",
        lambda beliefs: np.zeros((len(beliefs), 1)),
        tolerance=1.2,
        distance=PositionDistance(),
        cue=NoiseCue(),
        delay=delay,
        max_episode_steps=EPISODE_STEPS,
        num_envs=1024,
        name="process",
    )


def hide_free_keys(name: str) -> sensegym.Scheduler:
    """That scheduler, fitted on recordings without the free keys and `free_residual`."""

    class WithoutFreeKeys(type(sensegym.make_scheduler(name))):  # type: ignore[misc]
        def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
            def record_episodes(*args: Any, **kwargs: Any) -> Any:
                recording = data.rollout(*args, **kwargs)
                hidden_keys = (*FREE_KEYS, "free_residual")
                obs = {key: values for key, values in recording.obs.items() if key not in hidden_keys}
                return replace(recording, obs=obs)

            filtered_data: Any = copy.copy(data)
            filtered_data.rollout = record_episodes
            super().fit(budget, filtered_data)

    return WithoutFreeKeys()


def score_task(title: str, task: EnvSpec, names: tuple[str, ...], episodes: int, seed: int) -> Table:
    """Each scheduler's weighted ICV over that of `uniform`. A star marks a significant paired difference."""
    schedulers: dict[str, Any] = {name: name for name in ("uniform", *names)}
    if task.id == "cart":
        schedulers |= {
            f"{name} hidden": hide_free_keys(name) for name in names if name in FREE_RESIDUAL_READERS
        }
    results = sensegym.compare(schedulers, task, BUDGET, episodes=episodes, seed=seed)

    def format_ratio(name: str, reference: str) -> str:
        if not {name, reference} <= schedulers.keys():
            return ""
        ratio = results[name].weighted_icv / results[reference].weighted_icv
        return f"{ratio:.2f}{'*' * results.test(name, reference).significant}"

    rows = [
        [
            name,
            format_ratio(name, "uniform"),
            format_ratio(f"{name} hidden", "uniform"),
            format_ratio(name, f"{name} hidden"),
        ]
        for name in names
    ]
    columns = ["scheduler", "over uniform", "hidden over uniform", "over hidden"]
    return Table(f"{title}: uniform scores {results['uniform'].weighted_icv:.4f}", columns, rows)


def main(
    schedulers: tuple[str, ...] = SCHEDULERS,
    tasks: tuple[str, ...] = ("cart", "process"),
    delays: tuple[int, ...] = (0, 2, 5),
    episodes: int = 600,
    seed: int = 101,
) -> None:
    """Score the schedulers on each task at each delay."""
    factories = {"cart": make_cart_task, "process": make_process_task}
    for task in tasks:
        for delay in delays:
            title = f"{task}, delay {delay}"
            emit(False, None, score_task(title, factories[task](delay), schedulers, episodes, seed))


if __name__ == "__main__":
    tyro.cli(main)
