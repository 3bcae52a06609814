"""Disjoint blocks of episode seeds for fitting, thresholding and testing."""

import hashlib
from enum import IntEnum

import numpy as np

from sensegym.errors import SenseGymError, check_count

BLOCK = 2**29  # All four blocks fit a signed 32-bit seed, which any env accepts.
_STRIDE = 331_804_471  # BLOCK / golden ratio: the runs of different evaluation seeds start far apart.
MAX_EPISODES = 10_000_000  # Their totals take a few gigabytes.


class Split(IntEnum):
    """What an episode is for. Each purpose has its own block of 2**29 seeds, so that they never overlap.

    Attributes:
        TRAIN: Your own training: every seed below `2**29`, or from `2**31` on.
        FIT: The fitting episodes.
        THRESHOLD: The calibration episodes.
        TEST: The test episodes.

    Examples:
        >>> from sensegym.core.seeds import Split
        >>> Split.TEST * 2**29  # The first seed of the block.
        1610612736
    """

    TRAIN = 0
    FIT = 1
    THRESHOLD = 2
    TEST = 3


def episode_seeds(seed: int, split: Split, count: int, start: int = 0) -> np.ndarray:
    """The int64 seeds of episodes `start` to `start + count` of a split, consecutive within its block."""
    if count > MAX_EPISODES:
        raise SenseGymError(f"episodes must be at most {MAX_EPISODES:,}, got {count:,}")
    offset = check_count("seed", seed, least=0) * _STRIDE % BLOCK
    return split * BLOCK + (offset + start + np.arange(count, dtype=np.int64)) % BLOCK


def check_seeds(name: str, seeds: np.ndarray, count: int) -> np.ndarray:
    """Return `seeds` as an array, if they are `count` distinct seeds."""
    seeds = np.asarray(seeds)
    if seeds.dtype != np.int64 or seeds.shape != (count,) or len(np.unique(seeds[seeds >= 0])) < count:
        raise SenseGymError(
            f"{name} must have a distinct int64 value of at least 0 for each of episodes={count}, "
            f"got {seeds.dtype} {np.array2string(seeds.ravel(), threshold=6, max_line_width=1000)}"
        )
    return seeds


def draw_keys(seeds: np.ndarray) -> np.ndarray:
    """A one-way hash of each seed, so that an agent's draws cannot be worked back to the world's."""
    digests = (hashlib.blake2b(b"%d" % seed, digest_size=8).digest() for seed in seeds.tolist())
    return np.frombuffer(b"".join(digests), "<u8") >> 1


def split_of(seeds: np.ndarray) -> np.ndarray:
    """The `Split` of each seed, so that a replayed task can keep its splits apart."""
    blocks = seeds // BLOCK
    return np.where(blocks <= Split.TEST, blocks, Split.TRAIN)
