"""Tossed cubes as poses, and as the vectors that the model senses. Lengths are in cube half-widths."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sensegym.storage import read_archive, write_archive

HALF_WIDTH = 0.0524  # Metres.
STRIDE = 2  # Frames at 148 Hz per model step.
SHORTEST_EPISODE = 20  # Steps.
CORNERS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
UP = np.array([0, 0, 1], np.float32)

# A sense is 18 vectors: the corners about their centre, their moves since the last step, the height, and up.
OFFSETS, MOVES, HEIGHT, CHANNELS = slice(0, 8), slice(8, 16), 16, 18
MOVE_UNIT, HEIGHT_ORIGIN, HEIGHT_UNIT = 0.16, 1.2, 0.5

FORMAT = "sensegym-tosses", 1
RESOLUTION = 2.0**-10  # Of a saved pose: 0.05 mm, and about a milliradian.


def corner_offsets(quaternions: np.ndarray) -> np.ndarray:
    """(n, 8, 3) corners about the centre, from (n, 4) wxyz quaternions."""
    unit = quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True)
    real, axis = unit[:, None, :1], unit[:, None, 1:]
    return CORNERS + 2 * np.cross(axis, np.cross(axis, CORNERS) + real * CORNERS)


def sensed_vectors(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """(n, 18, 3) model inputs from the (n, 7) poses of two successive steps, less horizontal position."""
    offsets = corner_offsets(now[:, 3:])
    moves = offsets - corner_offsets(before[:, 3:]) + (now - before)[:, None, :3]
    height = (now[:, 2, None, None] - HEIGHT_ORIGIN) / HEIGHT_UNIT * UP
    return np.concatenate(
        [offsets, moves / MOVE_UNIT, height, np.broadcast_to(UP, height.shape)], axis=1, dtype=np.float32
    )


def corners_of(vectors: np.ndarray) -> np.ndarray:
    """The (n, 8, 3) corners that model inputs describe, with the centre above the origin."""
    return vectors[:, OFFSETS] + HEIGHT_UNIT * vectors[:, HEIGHT, None] + HEIGHT_ORIGIN * UP


@dataclass(frozen=True)
class Tosses:
    """Tosses laid end to end, one entry per model step. A step needs the pose before it too."""

    poses: np.ndarray  # (steps + tosses, 7): position and wxyz quaternion.
    lengths: np.ndarray  # Steps per toss: one fewer than its poses.

    @classmethod
    def from_poses(cls, tosses: Sequence[np.ndarray]) -> Tosses:
        return cls(np.concatenate(tosses), np.array([len(poses) - 1 for poses in tosses]))

    @classmethod
    def from_frames(cls, tosses: Sequence[np.ndarray]) -> Tosses:
        """From one (frames, 7) array of 148 Hz poses per toss."""
        return cls.from_poses([frames[::STRIDE] for frames in tosses])

    @property
    def ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    @property
    def steps_left(self) -> np.ndarray:
        """For each step, how many follow it in its toss."""
        return np.repeat(self.ends, self.lengths) - np.arange(self.lengths.sum()) - 1

    def vectors(self, steps: np.ndarray | None = None) -> np.ndarray:
        """What a sense delivers at the given steps, or at all."""
        steps = np.arange(self.lengths.sum()) if steps is None else steps
        before = steps + np.searchsorted(self.ends, steps, side="right")
        return sensed_vectors(self.poses[before], self.poses[before + 1])

    def split(self) -> list[np.ndarray]:
        """Each toss's poses."""
        return np.split(self.poses, np.cumsum(self.lengths + 1)[:-1])

    def select(self, keep: np.ndarray) -> Tosses:
        """The tosses where the mask is true."""
        return Tosses(self.poses[np.repeat(keep, self.lengths + 1)], self.lengths[keep])

    def from_random_phases(self, seed: int) -> Tosses:
        """Start each toss at a uniformly drawn step, among those that leave `SHORTEST_EPISODE` steps."""
        starts = np.random.default_rng(seed).integers((self.lengths - SHORTEST_EPISODE).clip(0) + 1)
        return Tosses.from_poses([poses[start:] for poses, start in zip(self.split(), starts, strict=True)])

    def rounded(self) -> Tosses:
        """As they come back from a file."""
        return Tosses(np.rint(self.poses / RESOLUTION) * RESOLUTION, self.lengths)

    def save(self, path: Path) -> None:
        """Rounded to `RESOLUTION`, and stored as differences because they compress better."""
        changes = np.diff(np.rint(self.poses / RESOLUTION), axis=0, prepend=0).astype(np.int16)
        write_archive(path, *FORMAT, {"changes": changes.T.copy(), "lengths": self.lengths})

    @classmethod
    def load(cls, path: Path) -> Tosses:
        content = read_archive(path, *FORMAT)
        return cls(content["changes"].T.cumsum(axis=0) * RESOLUTION, content["lengths"])
