"""Push-T sensed as images, coasting on the self-supervised world model."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sensegym.core.compiled import compiled, kernel
from sensegym.pusht.camera import FRAME, frames
from sensegym.pusht.geometry import set_pose
from sensegym.pusht.scene import DRAW, MOVE, PLACE, PUBLISH, STEER, UPDATE
from sensegym.tasks.pusht import PushT
from sensegym.worldmodel.selfsupervised.dynamics import advance
from sensegym.worldmodel.selfsupervised.encoder import place
from sensegym.worldmodel.selfsupervised.latent import LATENT_SIZE, decode_poses, error_quantiles, make_latents
from sensegym.worldmodel.selfsupervised.model import SelfSupervisedModel

if TYPE_CHECKING:
    from PIL.Image import Image


@compiled
def _read(scenes: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The true states, for the camera alone; and the pusher's velocities and targets."""
    states, velocities, targets = np.empty((len(rows), 5)), np.empty((len(rows), 2)), np.empty((len(rows), 2))
    for index, row in enumerate(rows):
        pusher, pose, state = scenes[row].pusher, scenes[row].truth.pose, states[index]
        state[0], state[1], state[2], state[3], state[4] = pusher.x, pusher.y, pose.x, pose.y, pose.angle
        velocities[index, 0], velocities[index, 1] = pusher.vx, pusher.vy
        targets[index, 0], targets[index, 1] = pusher.target_x, pusher.target_y
    return states, velocities, targets


@kernel
def _write(scenes: np.ndarray, rows: np.ndarray, poses: np.ndarray, measured: bool) -> None:
    """Set the measured poses, or else the predicted ones."""
    for index, row in enumerate(rows):
        pose = scenes[row].measured if measured else scenes[row].model.pose
        set_pose(pose, poses[index, 0], poses[index, 1], poses[index, 2])


class PushTPixels(PushT):
    """PushT, sensed as images and coasting on `SelfSupervisedModel`, which learned without pose labels.

    The world, the controller and the keys are PushT's. A sense encodes a frame as a latent, and a coast moves
    that latent on. The belief is the decoded latent. The key `pixels` holds the last frame, which shows
    gym-pusht's fixed goal and not the controller's.

    The model learned on a table with no hidden centre of gravity and no bumps. So its `uncertainty` leaves
    out the task's largest errors.

    Args:
        weights: A file that `sensegym train self-supervised` wrote, in place of the shipped one.
        physics: With "pymunk", real gym-pusht moves the truth, and the model stays compiled. That needs
            gym-pusht, an optional install.
        tolerance: The distance in pixels above which a step is a violation.
    """

    def __init__(
        self,
        num_envs: int,
        weights: str | Path | None = None,
        physics: str = "compiled",
        tolerance: float = 8.0,
    ) -> None:
        super().__init__(num_envs, physics, tolerance)
        self.model = SelfSupervisedModel(weights)
        self.latents = np.zeros((num_envs, LATENT_SIZE))  # For the coming step.
        self.expose("pixels", FRAME, 0, 255, np.uint8)
        self.expose("uncertainty", (1,), low=0)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.scenes["seed"][rows] = seeds
        self._advance(DRAW | PLACE, rows, self.all_sense)

    def step(self, sense: np.ndarray) -> None:
        self._advance(MOVE, self.all_rows[~self.report["done"]], sense)

    def _advance(self, first: int, rows: np.ndarray, sense: np.ndarray) -> None:
        self.run(first, rows, sense)
        if len(looking := rows[sense[rows]]):
            self._look(looking)
        self.run(UPDATE | STEER, rows, sense)
        model, (_, _, targets) = self.model, _read(self.scenes, rows)
        latents = self.latents[rows] = advance(model.dynamics, self.latents[rows], targets)
        _write(self.scenes, rows, decode_poses(model.decoder, latents), False)
        self.arrays["uncertainty"][rows, 0] = error_quantiles(model.head, latents)[:, 0] / self.tolerance
        self.run(PUBLISH, rows, sense)

    def _look(self, rows: np.ndarray) -> None:
        states, velocities, _ = _read(self.scenes, rows)
        seen = self.arrays["pixels"][rows] = frames(states)
        pushers = states[:, :2].copy()
        latents = self.latents[rows] = make_latents(
            pushers, velocities, place(self.model.encoder, seen, pushers)
        )
        _write(self.scenes, rows, decode_poses(self.model.decoder, latents), True)

    def draw(self, row: int) -> Image:
        """The scene, and beside it the last frame that was sensed."""
        from PIL import Image, ImageDraw

        from sensegym.core.drawing import INK, font

        scene = super().draw(row)
        frame = Image.fromarray(self.arrays["pixels"][row]).resize(scene.size, Image.Resampling.NEAREST)
        ImageDraw.Draw(frame).text((12, 10), "the last sensed frame", INK, font())
        return Image.fromarray(np.hstack([np.asarray(scene), np.asarray(frame)]))
