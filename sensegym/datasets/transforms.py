"""One frame's pose from ROS's `/tf`, composed along the chain of transforms as tf2 does."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from sensegym.errors import SenseGymError

POSE_COLUMNS = [f"translation.{axis}" for axis in "xyz"] + [f"rotation.{axis}" for axis in "xyzw"]
MAX_INTERPOLATED_STEPS = 3  # A longer interval between two samples of a transform is a gap.


@dataclass(frozen=True)
class Transform:
    """A frame's poses in its parent. A static transform has one sample."""

    parents: list[str]  # More than one makes the tree invalid.
    samples: np.ndarray  # (samples, 8) in order of time: the stamp in seconds, then `POSE_COLUMNS`.

    def interpolate(self, times: np.ndarray) -> tuple[np.ndarray, Rotation]:
        """The translations and rotations at `times`. A translation is NaN in a gap."""
        stamps, indices = np.unique(self.samples[:, 0], return_index=True)
        translations, rotations = self.samples[indices, 1:4], Rotation.from_quat(self.samples[indices, 4:])
        if len(stamps) == 1:
            return translations, rotations
        translations = np.column_stack([np.interp(times, stamps, axis) for axis in translations.T])
        intervals = (
            stamps[np.searchsorted(stamps, times)] - stamps[np.searchsorted(stamps, times, "right") - 1]
        )
        translations[intervals > MAX_INTERPOLATED_STEPS * np.median(np.diff(stamps))] = np.nan
        return translations, Slerp(stamps, rotations)(times)


def collect_transforms(messages: Iterable[Any], static: bool) -> dict[str, Transform]:
    """Each child frame's transform. Samples that are not valid poses are dropped."""
    get_pose = attrgetter(*POSE_COLUMNS)
    numbers: dict[str, array[float]] = defaultdict(lambda: array("d"))
    parents: dict[str, set[str]] = defaultdict(set)
    for message in messages:
        for stamped in message.transforms:
            child, stamp = stamped.child_frame_id.lstrip("/"), stamped.header.stamp
            numbers[child].extend((stamp.sec + stamp.nanosec / 1e9, *get_pose(stamped.transform)))
            parents[child].add(stamped.header.frame_id.lstrip("/"))
    transforms = {}
    for child, flat in numbers.items():
        samples = np.reshape(flat, (-1, 8))
        samples = samples[np.isfinite(samples).all(axis=1) & samples[:, 4:].any(axis=1)]
        if len(samples):
            samples = samples[-1:] if static else samples[np.argsort(samples[:, 0], kind="stable")]
            transforms[child] = Transform(sorted(parents[child]), samples)
    return transforms


def find_ancestors(transforms: dict[str, Transform], frame: str) -> list[str]:
    """`frame`, its parent, and so on up to the root of its tree."""
    chain = [frame]
    while chain[-1] in transforms:
        parents = transforms[chain[-1]].parents
        if len(parents) > 1 or parents[0] in chain:
            raise SenseGymError(f"the transforms are not a tree: {chain[-1]!r} has the parents {parents}")
        chain.append(parents[0])
    return chain


def _compose_chain(chain: list[Transform], times: np.ndarray) -> tuple[np.ndarray, Rotation]:
    """The pose of the first transform's frame in the last one's parent."""
    position, attitude = np.zeros((len(times), 3)), Rotation.identity(len(times))
    for transform in chain:
        translation, rotation = transform.interpolate(times)
        position, attitude = rotation.apply(position) + translation, rotation * attitude
    return position, attitude


def compute_poses(transforms: dict[str, Transform], reference: str, frame: str) -> np.ndarray:
    """(rows, 8): the stamp, then `frame`'s pose in `reference`.

    The rows are at the stamps of the most frequent transform between the two, while all are published.
    """
    ancestors = [find_ancestors(transforms, name) for name in (frame, reference)]
    if ancestors[0][-1] != ancestors[1][-1]:
        raise SenseGymError(f"no chain of transforms connects the frames {reference!r} and {frame!r}")
    common = set(ancestors[0]) & set(ancestors[1])
    chains = [[transforms[name] for name in names if name not in common] for names in ancestors]
    stamps = [np.unique(transform.samples[:, 0]) for chain in chains for transform in chain]
    stamps = [series for series in stamps if len(series) > 1]
    if not stamps:
        raise SenseGymError(f"the frame {frame!r} is static in {reference!r}, so it has no trajectory")
    times = max(stamps, key=len)
    times = times[
        (times >= max(series[0] for series in stamps)) & (times <= min(series[-1] for series in stamps))
    ]
    if not len(times):
        raise SenseGymError(f"the transforms between {reference!r} and {frame!r} do not overlap in time")
    (position, attitude), (origin, axes) = (_compose_chain(chain, times) for chain in chains)
    return np.column_stack([times, axes.inv().apply(position - origin), (axes.inv() * attitude).as_quat()])
