"""Find exact and augmented copies among episodes. They are not independent, so they count once."""

import hashlib
from collections.abc import Hashable, Iterable

import numpy as np

MIN_ROWS, MAX_COLUMNS = 20, 64  # Shorter episodes match by chance.
SIGNATURE_ROWS, MIN_CORRELATION = 32, 0.7
MAX_COMPARISONS, MAX_CONSECUTIVE_MISSES = 4_000_000, 200
PREDICTOR_ORDER, MIN_INNOVATIONS = 6, 5
MIN_SIGNAL_TO_NOISE = 9  # In variance.
MIN_INNOVATION, ROUNDING_ERROR = 0.03, 1e-4  # Relative to the path's step size.
MIN_WHITENESS = 1.1  # A series' mean step over its mean size: 1.41 for white noise, and near 0 for a drift.


def digest(arrays: Iterable[np.ndarray]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(repr(array.shape).encode() + array.dtype.str.encode())
        hashed.update(np.ravel(array).view(np.uint8).data)
    return hashed.hexdigest()


def first_alike(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the index of the first that equals it. None equals nothing."""
    seen: dict[Hashable, int] = {}
    firsts = [index if key is None else seen.setdefault(key, index) for index, key in enumerate(keys)]
    return np.array(firsts, np.int64)


def first_of_group(count: int, some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `count` items, the first that a chain of links from `some` to `others` leads to."""
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    links = coo_matrix((np.ones(len(some)), (some, others)), (count, count))
    groups = connected_components(links, directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]


def first_linked(clusters: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """For each episode, the first one that a chain of shared clusters and copies leads to."""
    _, firsts, index = np.unique(clusters, return_index=True, return_inverse=True)
    episodes = np.tile(np.arange(len(clusters)), 2)
    return first_of_group(len(clusters), episodes, np.append(firsts[index], originals))


def _find_similar_pairs(samples: np.ndarray) -> np.ndarray:
    """Pair episodes whose series of chord lengths correlate. `samples` is (episodes, rows, columns).

    Each episode gets its best match among those before it in sorted order, so a set of copies is connected.
    """
    chords = samples[:, 2:] - samples[:, :-2]
    signatures = np.sqrt(np.einsum("ijk,ijk->ij", chords, chords))
    signatures -= signatures.mean(axis=1, keepdims=True)
    signatures = np.nan_to_num(signatures / np.linalg.norm(signatures, axis=1, keepdims=True))
    order = np.argsort(signatures[:, : signatures.shape[1] // 2].sum(axis=1))
    signatures = signatures[order].astype(np.float32)
    window, block_size, pairs = max(64, MAX_COMPARISONS // len(order)), 128, []
    for first in range(0, len(order), block_size):
        low, high = max(0, first - window), first + block_size
        correlations = signatures[first:high] @ signatures[low:high].T
        correlations[:, first - low :] = np.tril(correlations[:, first - low :], -1)
        (rows,) = np.nonzero(correlations.max(axis=1) > MIN_CORRELATION)
        pairs.append(np.column_stack([first + rows, low + correlations[rows].argmax(axis=1)]))
    return order[np.concatenate(pairs)]


def _is_unpredictable(path: np.ndarray, noise: np.ndarray) -> bool:
    """Whether `path` often departs from its best linear prediction, by far more than `noise` would.

    Lines, circles, polynomials and linear oscillations do not, and independent episodes may share those.
    """
    steps, noise_steps = (
        np.lib.stride_tricks.sliding_window_view(np.diff(rows, axis=0), PREDICTOR_ORDER + 1, axis=0)
        for rows in (path, noise)
    )
    flat = steps.reshape(-1, PREDICTOR_ORDER + 1)
    weights = np.append(-np.linalg.lstsq(flat[:, :-1], flat[:, -1])[0], 1)
    threshold = MIN_SIGNAL_TO_NOISE * np.mean((noise_steps @ weights) ** 2)
    threshold = max(threshold, MIN_INNOVATION**2 * np.mean(flat**2))
    innovations = np.mean((steps @ weights) ** 2, axis=1)
    return int(np.count_nonzero(innovations > threshold)) >= max(MIN_INNOVATIONS, len(innovations) / 8)


def _is_augmented_copy(episode: np.ndarray, other: np.ndarray) -> bool:
    """Whether two (rows, columns) episodes are one irregular path, up to an isometry and white noise."""
    episode, other = (rows - rows.mean(axis=0) for rows in (episode, other))
    covariance = other.T @ episode
    if not np.isfinite(covariance).all():
        return False
    left, _, right = np.linalg.svd(covariance)  # The orthogonal Procrustes problem.
    other = other @ left @ right
    path, noise = (episode + other) / 2, (episode - other) / 2
    noise_size, noise_step, path_step = (
        np.linalg.norm(rows, axis=1).mean() for rows in (noise, np.diff(noise, axis=0), np.diff(path, axis=0))
    )
    if noise_size > max(noise_step / MIN_WHITENESS, ROUNDING_ERROR * path_step):
        return False
    strides = 2 ** np.arange((len(path) // MIN_ROWS).bit_length())  # Noise hides a smooth path's small steps.
    return any(_is_unpredictable(path[::stride], noise[::stride]) for stride in strides[::-1])


def find_augmented_copies(
    values: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, periods: dict[int, float]
) -> np.ndarray:
    """(pairs, 2) indices of equally long episodes that are shifted, rotated, mirrored or noisy copies.

    `periods` maps each column that is an angle to its full turn.
    """
    values = values.reshape(len(values), -1)

    def take_rows(indices: np.ndarray, length: int) -> np.ndarray:
        # With more columns than this, some rotation maps any path nearly onto any other.
        rows = values[indices, : min(length // 4, MAX_COLUMNS)]
        for column, period in periods.items():
            if column < rows.shape[-1]:
                rows[..., column] = np.unwrap(rows[..., column], period=period)
        return rows

    candidates = [np.zeros((0, 2), np.int64)]
    sizes, counts = np.unique(lengths, return_counts=True)
    for length in sizes[(sizes >= MIN_ROWS) & (counts > 1)]:
        episodes = np.flatnonzero(lengths == length)
        offsets = np.linspace(0, length - 1, min(length, SIGNATURE_ROWS)).astype(np.int64)
        candidates.append(episodes[_find_similar_pairs(take_rows(firsts[episodes, None] + offsets, length))])
    pairs, misses = [], 0
    for pair in np.random.default_rng(0).permutation(np.concatenate(candidates)):
        length = lengths[pair[0]]
        misses += 1
        if _is_augmented_copy(*take_rows(firsts[pair, None] + np.arange(length), length)):
            pairs.append(pair)
            misses = 0
        elif misses == MAX_CONSECUTIVE_MISSES:  # In a random order, so few of the other pairs are copies.
            break
    return np.array(pairs, np.int64).reshape(-1, 2)
