"""Push-T, coasting on a learned world model."""

from pathlib import Path

import numpy as np

from sensegym.core.compiled import across_rows, compiled, thread_count
from sensegym.errors import check_choice
from sensegym.pusht.camera import FRAME, frames
from sensegym.pusht.geometry import pack_poses
from sensegym.pusht.scene import DRAW, MEASURE, MOVE, PLACE, PUBLISH, STEER, UPDATE
from sensegym.tasks.pusht import PushT
from sensegym.worldmodel.decoder import decode_frames
from sensegym.worldmodel.predictor import GATE, SCRATCH, Experts, predict_pose
from sensegym.worldmodel.table import OBS_TYPES
from sensegym.worldmodel.weights import SHIPPED, load_experts, load_part


@compiled
def _predict(start: int, stop: int, rows: np.ndarray, scenes: np.ndarray, experts: Experts) -> None:
    scratch, gates = np.zeros(SCRATCH, np.float32), np.zeros(1, GATE)
    for index in range(start, stop):
        scene = scenes[rows[index]]
        predict_pose(scene.belief, scene.pusher, experts, scratch, gates[0], scene.model.pose)


class PushTLatent(PushT):
    """PushT, coasting on `GatedModel`, a learned model that is built with knowledge of the physics.

    The world, the controller and the keys are PushT's. The model's own error is small beside that from the
    hidden centre of gravity, so schedulers score almost as they do there.

    Args:
        obs_type: With "pixels", a sense takes a frame and decodes the T's pose from it. The key `pixels`
            holds the last frame.
        weights: A folder that `sensegym train` wrote, in place of the shipped one.
        physics: With "pymunk", real gym-pusht moves the truth, and the model stays compiled. That needs
            gym-pusht, an optional install.
        tolerance: The distance in pixels above which a step is a violation.
        reset_fraction: The share of the error that a sense leaves in the belief.
    """

    def __init__(
        self,
        num_envs: int,
        obs_type: str = "state",
        weights: str | Path = SHIPPED,
        physics: str = "compiled",
        tolerance: float = 8.0,
        reset_fraction: float = 0.0,
    ) -> None:
        super().__init__(num_envs, physics, tolerance, reset_fraction)
        self.experts = load_experts(weights)
        self.sees_pixels = check_choice("obs_type", obs_type, OBS_TYPES) == "pixels"
        if self.sees_pixels:
            self.decoder = load_part(weights, "decoder")
            self.expose("pixels", FRAME, 0, 255, np.uint8)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.scenes["seed"][rows] = seeds
        self._advance(DRAW | PLACE, rows, self.all_sense)

    def step(self, sense: np.ndarray) -> None:
        rows = self.all_rows
        self._advance(MOVE, rows[~self.report["done"]] if self.sees_pixels else rows, sense)

    def _advance(self, first: int, rows: np.ndarray, sense: np.ndarray) -> None:
        if self.sees_pixels:
            self.run(first, rows, sense)
            self._look(rows[sense[rows]])
            self.run(UPDATE | STEER, rows, sense)
        else:
            self.run(first | MEASURE | UPDATE | STEER, rows, sense)
        across_rows(_predict, len(rows), thread_count(len(rows)), rows, self.scenes, self.experts)
        self.run(PUBLISH, rows, sense)

    def _look(self, rows: np.ndarray) -> None:
        if len(rows):
            seen = self.arrays["pixels"][rows] = frames(self.true_states()[rows])
            self.scenes["measured"][rows] = pack_poses(decode_frames(self.decoder, seen))
