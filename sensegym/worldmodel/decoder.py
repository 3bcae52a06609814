"""The T's pose from one 96x96 frame, in three learned stages.

`locate` scores pixels by colour, and takes their centre of mass. `orient` reads a rough pose from a patch
around that point. `refine` reads a correction from a patch that is turned to the pose so far. Every pose then
looks alike to it, which is why it transfers to unseen episodes.
"""

import math
from collections.abc import Mapping

import numpy as np
from scipy.special import softmax

from sensegym.core.compiled import compiled
from sensegym.core.network import Layers, forward_rows
from sensegym.pusht.camera import FRAME
from sensegym.pusht.geometry import ARENA, CENTRE, rotate
from sensegym.worldmodel.predictor import LEVER

REFINEMENTS = 3
FRAMES_AT_ONCE = 256
ZOOM = FRAME[0] / ARENA


def _grid(steps: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)


SPOTS = _grid((np.arange(1, FRAME[0], 3) + 0.5) / ZOOM)  # Where the pixels of `spot_colours` lie.
WIDE_PATCH = _grid(np.linspace(-85, 85, 18))
TIGHT_PATCH = _grid(np.linspace(-67.5, 67.5, 28)) + np.array([0, 60.0])
SIZES = {
    "locate": (3, 16, 1),
    "orient": (3 * len(WIDE_PATCH), 128, 128, 4),
    "refine": (3 * len(TIGHT_PATCH), 128, 128, 3),
}


def spot_colours(frames: np.ndarray) -> np.ndarray:
    return (frames[:, 1::3, 1::3].reshape(len(frames), -1, 3) - np.float32(160)) / 32


@compiled
def patches(frames: np.ndarray, rows: np.ndarray, poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The darkness of `frames[rows]` at `points` in the frames of `poses`, interpolated; 0 outside."""
    out = np.zeros((len(rows), 3 * len(points)), np.float32)
    for index in range(len(rows)):
        frame, cos, sin = frames[rows[index]], math.cos(poses[index, 2]), math.sin(poses[index, 2])
        for point in range(len(points)):
            x, y = rotate(cos, sin, points[point, 0], points[point, 1])
            x, y = (poses[index, 0] + x) * ZOOM - 0.5, (poses[index, 1] + y) * ZOOM - 0.5
            if 0 <= x < FRAME[1] - 1 and 0 <= y < FRAME[0] - 1:
                i, j = np.uint32(y), np.uint32(x)
                down, across = y - i, x - j
                for colour in range(3):
                    top = frame[i, j, colour] * (1 - across) + frame[i, j + 1, colour] * across
                    bottom = frame[i + 1, j, colour] * (1 - across) + frame[i + 1, j + 1, colour] * across
                    out[index, 3 * point + colour] = 1 - (top * (1 - down) + bottom * down) * (1 / 255)
    return out


def posed(centres: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The poses that put the T's centre at `centres`."""
    return np.column_stack(
        [centres - np.column_stack(rotate(np.cos(angles), np.sin(angles), *CENTRE)), angles]
    )


def nudged(poses: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Apply (n, 3) moves in pixels: a shift of the centre in the T's frame, and a turn times `LEVER`."""
    angles = poses[:, 2]
    shifts = np.column_stack(rotate(np.cos(angles), np.sin(angles), *(moves[:, :2] + CENTRE).T))
    return posed(poses[:, :2] + shifts, angles + moves[:, 2] / LEVER)


def decode_frames(networks: Mapping[str, Layers], frames: np.ndarray) -> np.ndarray:
    """(n, 3) poses from (n, 96, 96, 3) uint8 frames."""
    poses = np.empty((len(frames), 3))
    for start in range(0, len(frames), FRAMES_AT_ONCE):
        part = np.ascontiguousarray(frames[start : start + FRAMES_AT_ONCE])
        rows = np.arange(len(part))
        scores = forward_rows(networks["locate"], spot_colours(part).reshape(-1, 3))
        middle = (softmax(scores.reshape(len(part), 1, -1), axis=2) * SPOTS.T).sum(axis=2)
        upright = np.column_stack([middle, np.zeros(len(part))])
        rough = forward_rows(networks["orient"], patches(part, rows, upright, WIDE_PATCH))
        pose = posed(middle + LEVER * rough[:, :2], np.arctan2(rough[:, 3], rough[:, 2]))
        for _ in range(REFINEMENTS):
            pose = nudged(pose, forward_rows(networks["refine"], patches(part, rows, pose, TIGHT_PATCH)))
        poses[start + rows] = pose
    return poses
