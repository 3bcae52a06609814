"""Random numbers as pure functions of (seed, step, channel), for use inside kernels.

No draw depends on an earlier one, so neither the schedule nor the batch can shift an episode's world.
Give each quantity that a step draws its own channel, from 0 to 65,535.
"""

import math
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel


@kernel
def _scramble(bits: Any) -> Any:
    """The SplitMix64 finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def random_bits(seed: int, step: int, channel: int) -> Any:
    """64 random bits, unsigned."""
    counter = (np.uint64(step) << np.uint64(16)) + np.uint64(channel) + np.uint64(1)
    return _scramble(_scramble(np.uint64(seed)) + counter * np.uint64(0x9E3779B97F4A7C15))


@kernel
def uniform(seed: int, step: int, channel: int) -> float:
    """A draw from U[0, 1)."""
    return np.int64(random_bits(seed, step, channel) >> np.uint64(11)) * 2.0**-53


@kernel
def normal_pair(seed: int, step: int, channel: int) -> tuple[float, float]:
    """Two independent draws from N(0, 1), by Marsaglia's polar method."""
    bits = random_bits(seed, step, channel)
    while True:
        x = (np.int64(bits >> np.uint64(32)) + 0.5) * 2.0**-31 - 1.0
        y = (np.int64(bits & np.uint64(0xFFFFFFFF)) + 0.5) * 2.0**-31 - 1.0
        squared = x * x + y * y
        if squared < 1.0:
            scale = math.sqrt(-2.0 * math.log(squared) / squared)
            return x * scale, y * scale
        bits = _scramble(bits + np.uint64(0x9E3779B97F4A7C15))


@kernel
def normal(seed: int, step: int, channel: int) -> float:
    """A draw from N(0, 1)."""
    return normal_pair(seed, step, channel)[0]


@kernel
def fill_uniform(out: np.ndarray, seeds: np.ndarray, steps: np.ndarray, channel: int) -> None:
    """Draw a number from 0 to 1 for each row, as a pure function of its seed, its step and a channel.

    Use it in a `World`, so that neither the senses nor the batch can change an episode's noise.

    Args:
        out: The float array to fill.
        seeds: Each row's seed, as int64.
        steps: Each row's step, as int64.
        channel: A number from 0 to 65,535. Give each quantity that a step draws its own.

    Examples:
        >>> import numpy as np
        >>> from sensegym.core.draws import fill_uniform
        >>> out = np.empty(3)
        >>> fill_uniform(out, np.array([7, 7, 8]), np.array([1, 1, 1]), 0)
        >>> (out == out[0]).tolist()
        [True, True, False]
    """
    for row in range(len(out)):
        out[row] = uniform(seeds[row], steps[row], channel)


@kernel
def rehash(seeds: np.ndarray, channel: int) -> None:
    """Replace int64 seeds by unrelated ones of at least 2**62, far from any that a person or a split uses."""
    for row in range(len(seeds)):
        seeds[row] = np.int64(random_bits(seeds[row], 0, channel) >> np.uint64(2)) | (1 << 62)
