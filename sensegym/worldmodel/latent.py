"""The reference model's latent, its step, and the certificate head that reads a path of latents.

A latent is the pusher's motion, the T's pose, and what the gate found on the step that led to it. From a
predicted path, the head estimates how far the true T may be from it.
"""

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.pusht.contacts import WALL_MIDDLE
from sensegym.pusht.geometry import POSE, pack_poses
from sensegym.pusht.physics import PUSHER, advance_pusher
from sensegym.worldmodel.predictor import FREE, GATE, LEVER, SCRATCH, WALL, Experts, predict_pose

LATENT = np.dtype([("pusher", PUSHER), ("pose", POSE), ("gate", GATE)])
LATENT_SIZE = LATENT.itemsize // 8  # Every field is a float64, so a latent is also a row of numbers.

CERTIFICATE_SIZES = {"certificate": (12, 64, 64, 1)}
CERTIFICATE_QUANTILE = 0.9
NEAR_MISS = 3.0  # Pixels.


def as_records(latents: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(latents, np.float64).view(LATENT)[..., 0]


def make_latents(positions: np.ndarray, velocities: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """(n, LATENT_SIZE) latents from the pusher's (n, 2) positions and velocities, and (n, 3) poses."""
    latents = np.zeros((len(poses), LATENT_SIZE))
    latents[:, :2], latents[:, 2:4] = positions, velocities
    as_records(latents)["pose"] = pack_poses(poses)
    return latents


def poses_of(latents: np.ndarray) -> np.ndarray:
    """(..., 3) rows of the T's x, y and angle."""
    start = PUSHER.itemsize // 8
    return latents[..., start : start + 3]


@kernel
def advance_latents(
    before: np.ndarray, targets: np.ndarray, experts: Experts, scratch: np.ndarray, after: np.ndarray
) -> None:
    """Step `LATENT` records; `after` starts as a copy of `before`. `scratch` is shared, or per row."""
    for row in range(len(before)):
        latent = after[row]
        latent.pusher.target_x, latent.pusher.target_y = targets[row, 0], targets[row, 1]
        own = scratch[min(row, len(scratch) - 1)]
        predict_pose(before[row].pose, latent.pusher, experts, own, latent.gate, latent.pose)
        advance_pusher(latent.pusher)


def advance(experts: Experts, latents: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The next (n, LATENT_SIZE) latents, under (n, 2) targets."""
    before = as_records(latents)
    after = np.array(latents, np.float64, order="C")
    scratch = np.empty((1, *SCRATCH), np.float32)
    advance_latents(before, np.ascontiguousarray(targets, np.float64), experts, scratch, as_records(after))
    return after


def summarise_paths(paths: np.ndarray) -> np.ndarray:
    """The head's inputs for (n, steps + 1, LATENT_SIZE) paths: the pushes and the near misses."""
    records = as_records(paths)
    pose, pusher, gate = records["pose"], records["pusher"], records["gate"][:, 1:]
    free, on_wall = gate["mode"] == FREE, gate["mode"] == WALL
    push = np.where(free, 0, gate["scale"])
    since_touch = ~np.logical_and.accumulate(free, axis=1)
    stride = np.hypot(np.diff(pusher["x"]), np.diff(pusher["y"]))
    per_step = [
        np.hypot(np.diff(pose["x"]), np.diff(pose["y"])),
        LEVER * np.abs(np.diff(pose["angle"])),
        ~free,
        on_wall,
        push * on_wall,
        push**2 / LEVER,
        since_touch,
        (np.cumsum(push, axis=1) - push) * push / LEVER**2,  # Later pushes magnify earlier errors.
        free * stride * np.exp(-gate["clearance"] / NEAR_MISS),
        free * since_touch * stride * np.exp(-gate["clearance"] / LEVER),
    ]
    off_middle = np.maximum(np.abs(pose["x"] - WALL_MIDDLE), np.abs(pose["y"] - WALL_MIDDLE))[:, 0]
    totals = [np.sum(values, axis=1) for values in per_step]
    return np.column_stack(
        [np.log1p([*totals, gate["clearance"].min(axis=1)]).T / 2, off_middle / WALL_MIDDLE]
    )
