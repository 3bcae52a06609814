"""A sampling planner for Push-T, by the cross-entropy method, over any model that can roll out targets."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.errors import SenseGymError, check_choice, check_count, check_positive, check_range
from sensegym.pusht.geometry import (
    ARENA,
    CENTRE,
    GOAL,
    OUTLINE,
    clamp,
    coverage,
    inlined,
    pack_poses,
    set_pose,
    to_world,
)
from sensegym.pusht.physics import PATH, PUSHER, advance_pusher
from sensegym.pusht.simulator import check_rows, roll_out

# (state (5,), pusher velocity (2,), targets (samples, horizon, 2)) -> states (samples, horizon, 5)
Rollout = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

# Weights on the last RMS corner distance to the goal, its mean over the horizon, the last coverage, and the
# square of the last distance.
COSTS = {
    "pose": (1.0, 1.0, 0.0, 0.0),
    "terminal-pose": (1.0, 0.0, 0.0, 0.0),
    "coverage": (0.0, 0.0, 100.0, 0.0),
    "hybrid": (1.0, 0.0, 20.0, 0.0),
    "hybrid-squared": (0.0, 0.0, 100.0, 0.1),  # The vacuity-barrier paper's equation 2.
}
STRAY_COST, STRAY_RADIUS = 0.05, 80.0  # Per pixel that the pusher ends beyond this radius about the T.
EFFORT_COST = 0.01  # Per pixel from the pusher to its target.
BONUS = 5.0  # For reaching the aim: twice this at once, and this at the horizon.
REFIT = 0.8

_MEAN_Y = float(OUTLINE[:, 1].mean())
_SPREAD = float(OUTLINE.var(axis=0).sum())


@inlined
def _rms_distance(pose: Any, goal: Any) -> float:
    cos, sin = pose.cos - goal.cos, pose.sin - goal.sin
    dx, dy = pose.x - goal.x - sin * _MEAN_Y, pose.y - goal.y + cos * _MEAN_Y
    return math.sqrt(dx * dx + dy * dy + _SPREAD * (cos * cos + sin * sin))


@kernel
def _limit(targets: np.ndarray, state: np.ndarray, velocity: np.ndarray, pusher: Any, reach: float) -> None:
    """Bring each target onto the table, and within `reach` of where the pusher will be."""
    for plan in targets:
        pusher.x, pusher.y, pusher.vx, pusher.vy = state[0], state[1], velocity[0], velocity[1]
        for target in plan:
            dx, dy = target[0] - pusher.x, target[1] - pusher.y
            scale = reach / math.sqrt(dx * dx + dy * dy) if dx * dx + dy * dy > reach * reach else 1.0
            target[0] = pusher.target_x = clamp(pusher.x + scale * dx, 0.0, ARENA)
            target[1] = pusher.target_y = clamp(pusher.y + scale * dy, 0.0, ARENA)
            advance_pusher(pusher)


@kernel
def _score(
    states: np.ndarray,
    targets: np.ndarray,
    pose: Any,
    goal: Any,
    weights: tuple[float, float, float, float],
    aim: float,
    costs: np.ndarray,
) -> None:
    last_weight, mean_weight, coverage_weight, square_weight = weights
    horizon = states.shape[1]
    for sample in range(len(states)):
        cost = 0.0
        pose.x = math.nan
        for step in range(horizon):
            state, target = states[sample, step], targets[sample, step]
            if state[2] != pose.x or state[3] != pose.y or state[4] != pose.angle:
                set_pose(pose, state[2], state[3], state[4])
                distance = _rms_distance(pose, goal)
                arrived = distance < 6 and coverage(pose, goal) > aim
            effort = math.sqrt((target[0] - state[0]) ** 2 + (target[1] - state[1]) ** 2)
            cost += (mean_weight * distance + EFFORT_COST * effort) / horizon
            if arrived:
                cost -= BONUS * (2 - step / horizon)
                break
        else:
            x, y = to_world(pose, *CENTRE)
            stray = math.sqrt((state[0] - x) ** 2 + (state[1] - y) ** 2) - STRAY_RADIUS
            cost += (last_weight + square_weight * distance) * distance + STRAY_COST * max(stray, 0.0)
            if coverage_weight:
                cost += coverage_weight * (1 - coverage(pose, goal))
        costs[sample] = cost


@dataclass
class Planner:
    """Plans pushes by the cross-entropy method, on any model of Push-T.

    Call it once a step with gym-pusht's five numbers, and send the pusher to the target that it returns. It
    adds smooth noise to the rest of its last plan, and takes the best plan that it has seen. After a call,
    `targets`, `predicted` and `predicted_cost` describe that plan. Call `reset` between episodes.

    Every cost also charges a little for effort, and for leaving the pusher far from the T.

    Args:
        rollout: The model, as a function with the arguments and the result of `roll_out`.
        cost: "terminal-pose" is the corners' root mean square distance from the goal at the plan's end, and
            "pose" adds its mean over the plan. "coverage" is the share of the goal left uncovered at the
            end. "hybrid" adds the final distance to that, and "hybrid-squared" adds its square.
        goal: The T's x, y and angle. By default it is gym-pusht's.
        horizon: The steps in a plan.
        samples: The plans tried in each round.
        iterations: The rounds on each step.
        elites: How many of a round's best plans shape the next round's noise.
        knots: The noise is linear between this many points of the horizon.
        spread: The noise's standard deviation in pixels, for the boldest sample.
        reach: The furthest that a target may be from the pusher, in pixels.
        aim: The share of the goal covered at which a plan stops and earns a bonus. Raise it for noisy states.
        seed: Fixes the noise.

    Examples:
        >>> from sensegym.pusht.planner import Planner
        >>> planner = Planner(cost="hybrid")
        >>> planner([100, 400, 300, 200, 2.0]).shape, planner.predicted.shape
        ((2,), (24, 5))
    """

    rollout: Rollout = roll_out
    cost: str = "pose"
    goal: tuple[float, float, float] = GOAL
    horizon: int = 24
    samples: int = 64
    iterations: int = 3
    elites: int = 8
    knots: int = 6
    spread: float = 120.0
    reach: float = 40.0
    aim: float = 0.955
    seed: int = 0

    def __post_init__(self) -> None:
        self._weights = COSTS[check_choice("cost", self.cost, COSTS)]
        for name in ("horizon", "iterations", "elites", "knots"):
            check_count(name, getattr(self, name))
        check_count("samples", self.samples, least=self.elites + 1)
        self.spread, self.reach = check_positive("spread", self.spread), check_positive("reach", self.reach)
        self.aim = check_range("aim", self.aim, 0, 1)
        steps = np.linspace(0, self.knots - 1, self.horizon)
        self._basis = np.maximum(1 - np.abs(steps[:, None] - np.arange(self.knots)), 0)
        self._boldness = np.geomspace(1, 1 / 3, self.samples)[:, None, None]
        self._goal, self._pose = pack_poses(check_rows("goal", self.goal, 2, 3))  # The second is scratch.
        self._pusher = np.zeros(1, PUSHER)  # Scratch too.
        self.reset()

    def reset(self, velocity: Any = (0, 0)) -> None:
        """Start an episode, or take one over midway from a pusher with this velocity."""
        self._generator = np.random.default_rng(self.seed)
        self._velocity = self.next_velocity = check_rows("velocity", velocity, 1, 2)[0]
        self.targets = np.empty((0, 2))

    def __call__(self, state: Any) -> np.ndarray:
        search = self.search(state)
        question = next(search)
        while True:
            try:
                question = search.send(self.rollout(*question))
            except StopIteration as end:
                return end.value

    def search(self, state: Any) -> Generator[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
        """A call, as a generator that yields the arguments of each rollout and is sent its result."""
        state = check_rows("the state", state, 1, 5)[0]
        self._velocity = self.next_velocity
        if len(self.targets):
            self.targets = np.concatenate([self.targets[1:], self.targets[-1:]])
        else:
            self.targets = np.tile(state[:2], (self.horizon, 1))
        base, mean, spread = self.targets, np.zeros((self.knots, 2)), np.full((self.knots, 2), self.spread)
        for _ in range(self.iterations):
            draws = self._generator.standard_normal((self.samples, self.knots, 2))
            noise = mean + spread * self._boldness * draws
            targets = base + self._basis @ noise
            targets[0] = self.targets
            _limit(targets, state, self._velocity, self._pusher[0], self.reach)
            states = np.ascontiguousarray((yield state, self._velocity, targets), np.float64)
            costs = self._costs(states, targets)
            best = costs.argmin()
            self.targets, self.predicted, self.predicted_cost = targets[best], states[best], costs[best]
            elite = noise[1 + costs[1:].argsort()[: self.elites]]
            mean += REFIT * (elite.mean(axis=0) - mean)
            spread += REFIT * (elite.std(axis=0) - spread)
        self.overrule(state, self.targets[0])
        return self.targets[0].copy()

    def overrule(self, state: Any, target: Any) -> None:
        """Say that, from the state of the last call, the pusher was sent to this target."""
        self.next_velocity = PATH[-1, 2] * np.subtract(target, state[:2]) + PATH[-1, 3] * self._velocity

    def _costs(self, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if states.shape != (self.samples, self.horizon, 5):
            raise SenseGymError(
                f"rollout must return shape {(self.samples, self.horizon, 5)}, got {states.shape}"
            )
        if not np.isfinite(states).all():
            raise SenseGymError("rollout returned NaN or infinity")
        costs = np.empty(self.samples)
        _score(states, targets, self._pose, self._goal, self._weights, self.aim, costs)
        return costs
