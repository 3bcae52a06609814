"""Push-T where the agent pushes and chooses when to pay, with gym-pusht's own starts, goal and reward."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.core.compiled import kernel
from sensegym.core.draws import uniform
from sensegym.errors import check_choice
from sensegym.pusht.camera import FRAME, frames
from sensegym.pusht.geometry import (
    ARENA,
    CENTRE,
    GOAL,
    SUCCESS_COVERAGE,
    clamp,
    coverage,
    pack_poses,
    set_pose,
    to_world,
)
from sensegym.pusht.physics import BLOCK
from sensegym.pusht.planner import Planner
from sensegym.pusht.scene import DRAW, FREE_CHANNEL, MEASURE, MOVE, PLACE, PREDICT, PUBLISH, UPDATE
from sensegym.tasks.pusht import PushT


@kernel
def _draw_starts(rows: np.ndarray, scenes: np.ndarray) -> None:
    for row in rows:
        seed, pusher, pose = scenes[row].seed, scenes[row].pusher, scenes[row].truth.pose
        pusher.x = 50 + 400 * uniform(seed, 0, FREE_CHANNEL)
        pusher.y = 50 + 400 * uniform(seed, 0, FREE_CHANNEL + 1)
        set_pose(pose, 0.0, 0.0, math.tau * uniform(seed, 0, FREE_CHANNEL + 2))
        x, y = to_world(pose, *CENTRE)
        pose.x = 100 + 300 * uniform(seed, 0, FREE_CHANNEL + 3) + CENTRE[0] - x
        pose.y = 100 + 300 * uniform(seed, 0, FREE_CHANNEL + 4) + CENTRE[1] - y


@kernel
def _aim(scenes: np.ndarray, believed: np.ndarray, controls: np.ndarray) -> None:
    """Set the targets, and take the model back to the belief, since a step may be planned many times."""
    for row in range(len(scenes)):
        scene = scenes[row]
        scene.model = believed[row]
        scene.pusher.target_x = ARENA / 2 * (1 + clamp(controls[row, 0], -1.0, 1.0))
        scene.pusher.target_y = ARENA / 2 * (1 + clamp(controls[row, 1], -1.0, 1.0))


@kernel
def _conclude(rows: np.ndarray, scenes: np.ndarray, believed: np.ndarray, reports: np.ndarray) -> None:
    for row in rows:
        scene, report = scenes[row], reports[row]
        believed[row] = scene.model
        if scene.step:
            covered = coverage(scene.truth.pose, scene.goal)
            report.reward = min(covered / SUCCESS_COVERAGE, 1.0)
            if covered > SUCCESS_COVERAGE:
                scene.goals, scene.last_step, report.done = 1, scene.step, True


class PushTControl(PushT):
    """PushT, where your agent both pushes the T and chooses when to sense.

    The centre of gravity, the bumps, the sense, the model and the keys are PushT's. The range of starts, the
    goal and the reward are gym-pusht's.

    - An action is three numbers between -1 and 1. The first two are the pusher's target, scaled from 0 to
      512 px. The last senses when it is above 0. Other values are clipped, so do not send pixels. A scheduler
      still sees the key `action` in pixels.
    - The reward is the share of the goal that the T truly covers, divided by 0.95 and capped at 1. Each sense
      takes `cost` from it.
    - The episode ends when that share passes 0.95, or after 300 steps. Outcomes are `success` and `steps`.

    The reward and the end tell an agent of the truth, even while it coasts. Schedulers are shown neither.

    Args:
        physics: With "pymunk", real gym-pusht moves the truth, and the model stays compiled. That needs
            gym-pusht, an optional install.
        tolerance: The distance in pixels above which a step is a violation.
        reset_fraction: The share of the error that a sense leaves in the belief.
        obs_type: With "pixels", a sense also takes a 96x96 frame, and the key `pixels` holds the last one.
            The other keys stay, and `belief` still holds the sensed state.
    """

    control_space = spaces.Box(-1, 1, (2,))

    def __init__(
        self,
        num_envs: int,
        physics: str = "compiled",
        tolerance: float = 8.0,
        reset_fraction: float = 0.0,
        obs_type: str = "state",
    ) -> None:
        super().__init__(num_envs, physics, tolerance, reset_fraction)
        self._believed = np.zeros(num_envs, BLOCK)
        if check_choice("obs_type", obs_type, ("state", "pixels")) == "pixels":
            self.expose("pixels", FRAME, 0, 255, np.uint8)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.scenes["seed"][rows] = seeds
        self.run(DRAW, rows, self.all_sense)
        _draw_starts(rows, self.scenes)
        self.run(PLACE | MEASURE | UPDATE | PUBLISH, rows, self.all_sense)
        self.scenes["goal"][rows] = pack_poses(GOAL)
        _conclude(rows, self.scenes, self._believed, self.report)
        self._photograph(rows)

    def plan(self, control: Any) -> None:
        _aim(self.scenes, self._believed, np.ascontiguousarray(control, np.float64))
        self.run(PREDICT | PUBLISH, self.all_rows, self.all_sense)

    def step(self, sense: np.ndarray) -> None:
        self.run(MOVE | MEASURE | UPDATE | PUBLISH, self.all_rows, sense)
        _conclude(self.all_rows, self.scenes, self._believed, self.report)
        self._photograph(sense)

    def _photograph(self, rows: np.ndarray) -> None:
        if "pixels" in self.arrays:
            self.arrays["pixels"][rows] = frames(self.true_states()[rows])

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        episodes = np.ones(self.num_envs)
        return {
            "success": (self.scenes["goals"].copy(), episodes),
            "steps": (self.scenes["step"] + 1, episodes),
        }


class PlanningController:
    """A controller for `SenseGym/PushT-Control-v0`. Call it with the belief, and it returns a scaled target.

    It reads neither the reward nor the episode's end, and does not estimate the centre of gravity.

    Args:
        planner: By default, a bold one on gym-pusht's own physics:
            `Planner(horizon=16, knots=5, reach=512, aim=0.97)`.

    Examples:
        >>> from sensegym.tasks.pusht_control import PlanningController
        >>> PlanningController()([100, 400, 300, 200, 2.0]).shape
        (2,)
    """

    def __init__(self, planner: Planner | None = None) -> None:
        self.planner = planner or Planner(horizon=16, knots=5, reach=ARENA, aim=0.97)

    def reset(self) -> None:
        """Start an episode."""
        self.planner.reset()

    def __call__(self, belief: np.ndarray) -> np.ndarray:
        return self.planner(belief) / (ARENA / 2) - 1
