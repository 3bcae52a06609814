"""Push-T with a hidden centre of gravity and rare bumps, toured by a built-in controller."""

import math
from typing import TYPE_CHECKING

import numpy as np

from sensegym.core.compiled import across_rows, thread_count
from sensegym.core.world import Knowledge, World
from sensegym.errors import check_choice, check_positive, check_range
from sensegym.pusht.geometry import ARENA, pack_poses, unpack_poses
from sensegym.pusht.real import RealPushT
from sensegym.pusht.scene import (
    DRAW,
    EPISODE_STEPS,
    MOVE,
    PLACE,
    POSITION_BOUNDS,
    RESET,
    SCENE,
    STEP,
    run_stages,
)

if TYPE_CHECKING:
    from PIL.Image import Image


class PushT(World):
    """A pusher moves a T-shaped block, whose centre of gravity is hidden, and which is sometimes bumped.

    The table is gym-pusht's. A built-in controller pushes the T from one goal pose to the next, acting on the
    belief. The model is the same physics, with gym-pusht's centre of gravity and no bumps. The error is the
    distance of the T's worst corner. Below, a spread is a standard deviation along each axis.

    - A step lasts 0.1 s. The T starts at any angle, with its centre between 180 and 332 px on each axis. The
      pusher starts 120 px from it.
    - Once an episode, the centre of gravity is moved from gym-pusht's by a spread of 15 px.
    - Bumps are the task's events. They have a chance of 0.002 a step, and a spread of 8 px.
    - A sense gives the T's pose, with a spread of 0.5 px and 0.005 rad. The pusher is always known.
    - Goals lie at any angle, between 200 and 312 px on each axis. The next comes when the belief is within
      6 px, or after 120 steps. The outcome `goals` counts those arrivals where the truth was within 10 px.
    - The controller chooses, of 18 spots on the T's outline, the one whose push helps most. It circles the T
      to get there, aims at most 25 px past the surface, and keeps the spot while it still helps.

    | Key | Meaning |
    |---|---|
    | `belief`, `prediction` | The pusher's x and y, then the T's x, y and angle, as in gym-pusht. |
    | `action` | The pusher's target, in pixels. |
    | `innovation` | The last sensed pose minus its prediction. It tells where the centre of gravity lies. |
    | `cue` | The drift rate: (0.5 + residuals so far) / (3 + predicted travel so far), in tolerances. |

    The T's x and y are those of the top middle of its bar, and its angle lies between 0 and 2π. The picture
    shows the true T in grey with its centre of gravity as a dot, the belief in orange and the goal in green.

    Args:
        physics: With "pymunk", real gym-pusht moves the truth, and the model stays compiled. That needs
            gym-pusht, an optional install.
        tolerance: The distance in pixels above which a step is a violation.
        reset_fraction: The share of the error that a sense leaves in the belief.
    """

    episode_steps: int | None = EPISODE_STEPS

    def __init__(
        self, num_envs: int, physics: str = "compiled", tolerance: float = 8.0, reset_fraction: float = 0.0
    ) -> None:
        super().__init__(num_envs)
        self.tolerance = check_positive("tolerance", tolerance)
        self.reset_fraction = check_range("reset_fraction", reset_fraction, 0, 1)
        on_pymunk = check_choice("physics", physics, ("compiled", "pymunk")) == "pymunk"
        self.real = [RealPushT() for _ in range(num_envs)] if on_pymunk else []
        self.scenes = np.zeros(num_envs, SCENE)
        self.all_rows, self.all_sense = np.arange(num_envs), np.ones(num_envs, bool)
        nearest, furthest = POSITION_BOUNDS
        low, high = (0, 0, nearest, nearest, 0), (ARENA, ARENA, furthest, furthest, math.tau)
        self._shared = (
            self.scenes,
            self.report,
            self.expose("belief", (5,), low, high),
            self.expose("action", (2,), 0, ARENA),
            self.expose("prediction", (5,), low, high),
            self.expose("innovation", (3,)),
            self.tolerance,
            self.reset_fraction,
        )
        self._threads = thread_count(num_envs)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.scenes["seed"][rows] = seeds
        self.run(RESET, rows, self.all_sense)

    def step(self, sense: np.ndarray) -> None:
        self.run(STEP, self.all_rows, sense)

    def run(self, stages: int, rows: np.ndarray, sense: np.ndarray) -> None:
        """Run some of the stages of `sensegym.pusht.scene` on some rows. `sense` has every row."""
        if self.real and stages & (PLACE | MOVE):
            if stages & MOVE:
                rows = rows[self.scenes["step"][rows] < self.scenes["last_step"][rows]]
            run_stages(0, len(rows), stages & (DRAW | PLACE | MOVE), rows, sense, *self._shared)
            for row in rows:
                self._follow_pymunk(row)
            stages &= ~(DRAW | PLACE | MOVE)
        threads = self._threads if len(rows) == self.num_envs else 1
        across_rows(run_stages, len(rows), threads, stages, rows, sense, *self._shared)

    def _follow_pymunk(self, row: int) -> None:
        """Repeat the reset or step just made in gym-pusht, and take the T's pose from there."""
        real, scene = self.real[row], self.scenes[row]
        pusher, truth = scene["pusher"], scene["truth"]
        if scene["step"] == 0:
            start = (pusher["x"], pusher["y"], *truth["pose"].item()[:3])
            real.reset(start, (truth["cog_x"], truth["cog_y"]))
        else:
            real.shift(scene["bump_x"], scene["bump_y"])
            real.step((pusher["target_x"], pusher["target_y"]))
        truth["pose"] = pack_poses(real.pose)

    def true_states(self) -> np.ndarray:
        """The hidden (num_envs, 5) states, as gym-pusht would observe them."""
        pushers = self.scenes["pusher"]
        return np.column_stack([pushers["x"], pushers["y"], unpack_poses(self.scenes["truth"]["pose"])])

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {"goals": (self.scenes["goals"].copy(), np.ones(self.num_envs))}

    def knowledge(self) -> Knowledge:
        return {"family": "pusht", "reset_fraction": self.reset_fraction}

    def draw(self, row: int) -> Image:
        from sensegym.pusht.drawing import draw_scene

        return draw_scene(self.scenes[row])
