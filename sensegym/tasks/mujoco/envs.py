"""A batch of one robot on real MuJoCo, whose motors are noisy, and may weaken for good."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from mujoco.batch import Batch

from sensegym.core.compiled import kernel, thread_count
from sensegym.errors import SenseGymError, check_range
from sensegym.tasks.mujoco.robots import Robot

ROW_COST = 64  # For `thread_count`: a robot's step takes as long as this many rows of a kernel, or longer.


@dataclass(frozen=True)
class Motors:
    """A motor gives `strength` times the action plus noise. At most once an episode, all of them weaken."""

    noise: float = 0.0  # Its standard deviation.
    change_chance: float = 0.0  # That an episode has the change, on any of its steps alike.
    weakened: tuple[float, float] = (1.0, 1.0)  # The range of the strength that is left.

    def __post_init__(self) -> None:
        check_range("noise", self.noise, low=0)
        check_range("change_chance", self.change_chance, 0, 1)
        if np.shape(self.weakened) != (2,):
            raise SenseGymError(f"weakened must be (least, most) strength, got {self.weakened!r}")
        least = check_range("the least weakened strength", self.weakened[0], 0, 1)
        most = check_range("the most weakened strength", self.weakened[1], least, 1)
        object.__setattr__(self, "weakened", (least, most))  # A list would not hash.

    def strengths(self, generator: np.random.Generator, steps: int) -> np.ndarray:
        changes, onset = generator.random() < self.change_chance, generator.integers(steps)
        return np.where(changes & (np.arange(steps) >= onset), generator.uniform(*self.weakened), 1.0)


@kernel
def _finish_step(
    simulations: np.ndarray,
    states: np.ndarray,
    actions: np.ndarray,
    step_counts: np.ndarray,
    running: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    upright_bounds: np.ndarray,
    rules: tuple[float, float, float, int],
) -> None:
    """For each running row, copy its state from `simulations`, and fill in its reward and end flags.

    A row of `simulations` starts with the time, and then the state.
    """
    step_seconds, effort_cost, upright_reward, max_steps = rules
    for row in range(len(states)):
        if not running[row]:
            continue
        speed, effort, is_upright = (simulations[row, 1] - states[row, 0]) / step_seconds, 0.0, True
        for i in range(states.shape[1]):
            states[row, i] = simulations[row, 1 + i]
            is_upright &= upright_bounds[0, i] < states[row, i] < upright_bounds[1, i]
        for i in range(actions.shape[1]):
            effort += np.float64(actions[row, i]) * actions[row, i]
        rewards[row] = speed - effort_cost * effort + upright_reward * is_upright
        terminated[row], truncated[row] = not is_upright, step_counts[row] + 1 == max_steps
        running[row] = is_upright and not truncated[row]
        step_counts[row] += running[row]


class RobotVectorEnv(VectorEnv):
    """With perfect `Motors()`, a row plays the episode that Gymnasium's own env plays from the same seed.

    A row whose episode has ended is not simulated, and repeats its last observation until it is given a seed.
    """

    metadata = {
        "autoreset_mode": AutoresetMode.DISABLED,
        "seeds_each_row": True,
        "accepts_63_bit_seeds": True,
    }

    def __init__(self, num_envs: int, robot: Robot, motors: Motors, steps: int) -> None:
        self.num_envs, self.robot, self.motors, self.max_episode_steps = num_envs, robot, motors, steps
        model = robot.model
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (model.nq + model.nv - 1,), np.float64)
        self.single_action_space = spaces.Box(-1, 1, (model.nu,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.states = np.zeros((num_envs, model.nq + model.nv))
        self.applied = np.zeros((num_envs, model.nu))  # What the motors gave on the last step.
        self._rows, self._step_counts = np.arange(num_envs), np.zeros(num_envs, np.int64)
        self._running = np.zeros(num_envs, bool)
        self.strengths, self._noises = np.ones((num_envs, steps)), np.zeros((num_envs, steps, model.nu))
        self._rules = model.opt.timestep * robot.substeps, robot.effort_cost, robot.upright_reward, steps
        self._thread_count = thread_count(ROW_COST * num_envs)

    @cached_property
    def _engine(self) -> tuple[Batch, np.ndarray, np.ndarray, np.ndarray]:
        """The simulations, and views of their states, warm starts and controls. Each step sets all three."""
        batch = Batch(self.robot.model, self.num_envs, self._thread_count)
        return batch, batch.state[:, 1 : 1 + self.states.shape[1]], batch.qacc_warmstart, batch.ctrl

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_engine"}

    def close_extras(self, **kwargs: Any) -> None:
        vars(self).pop("_engine", None)  # Ends its threads.

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start an episode in each row that has a seed."""
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
        for row, row_seed in enumerate(seeds or ()):
            if row_seed is not None:
                generator = np.random.default_rng(row_seed)
                self.states[row] = self.robot.start(generator)
                self.strengths[row] = self.motors.strengths(generator, self.max_episode_steps)
                self._noises[row] = self.motors.noise * generator.standard_normal(self._noises[row].shape)
                self._step_counts[row], self._running[row] = 0, True
        return self.robot.observe(self.states), {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        now, running, row_count = (self._rows, self._step_counts), self._running, self.num_envs
        noisy_actions = np.minimum(np.maximum(actions + self._noises[now], -1.0), 1.0)
        self.applied = self.strengths[now][:, None] * noisy_actions
        batch, state_view, warm_starts, controls = self._engine
        state_view[...], warm_starts[...], controls[...] = self.states, 0.0, self.applied
        batch.step(None if np.count_nonzero(running) == row_count else running, self.robot.substeps)
        results = np.zeros(row_count), np.zeros(row_count, bool), np.zeros(row_count, bool)
        arrays = batch.state, self.states, actions, self._step_counts, running
        _finish_step(*arrays, *results, self.robot.upright_bounds, self._rules)
        return self.robot.observe(self.states), *results, {}
