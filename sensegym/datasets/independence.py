"""Find episodes that are parts of one recording, by their values alone. They are not independent."""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc

from sensegym.datasets.copies import find_augmented_copies, first_of_group
from sensegym.datasets.distances import Steps
from sensegym.datasets.trajectories import Trajectories, counted, stand_ins

CHANCE = 1e-4  # Of each test's finding, among independent episodes.
SAMPLE, MAX_PAIRS = 256, 4_000_000
KEY_ROWS, MAX_TRIES, BLOCK_ROWS = 4, 8, 2**18
# The changes of step that shared rows must hold to be no coincidence, in smooth and in discrete data.
MIN_TURNS, MIN_DISCRETE_TURNS = 2, 32
GRAINS = 1024  # Per usual step. Shifting rounds the last bits of a step, so steps are compared in these.
JUMP, FAR_NEARER = 10, 3
MAX_REACH = 4  # Times the 0.9 quantile of the step sizes, or an episode's last step.
FARTHER = np.array([2, 4, 8])  # Times the longest step, for recordings that lost a few rows at each cut.

Links = list[tuple[int, int]]


def _unlikely(count: int | np.integer, trials: int, share: float, tests: int = 1) -> bool:
    return bool(count and bdtrc(count - 1, trials, share) < CHANCE / tests)


def _some(count: int, most: int) -> np.ndarray:
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def _distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.sqrt(
        sum((mine[:, None] - theirs) ** 2 for mine, theirs in zip(points.T, others.T, strict=True))
    )


def _reaches(steps: Steps) -> np.ndarray:
    """A usual step, a long one, and one that only rare jumps, such as a gripper's, exceed."""
    usual, long, longest = np.quantile(steps.sizes, [0.5, 0.9, 0.999])
    return np.array([1.001 * usual, 1.001 * long, min(1.5 * longest, MAX_REACH * long)])


def _widen_reach(steps: Steps, firsts: np.ndarray, lasts: np.ndarray, reach: float) -> np.ndarray:
    """`reach` for each episode, or more for one that ends in motion too fast for it."""
    return np.maximum(reach, MAX_REACH * steps.between(np.maximum(lasts - 1, firsts), lasts))


def _run_on(steps: Steps, firsts: np.ndarray, lasts: np.ndarray, lag: int = 1) -> Links:
    """Episodes that start a step from where the one `lag` before ended, if other starts would not do as well.

    A start that is about as near to the start before is no evidence: such starts are fixed, or swept.
    """
    starts, ends, reaches = steps.at(firsts), steps.at(lasts), _reaches(steps)
    gaps, moved = steps.between(lasts[:-lag], firsts[lag:]), steps.between(firsts[:-lag], firsts[lag:])
    tried, others = _some(len(gaps), 8 * SAMPLE), starts[1:][_some(len(starts) - 1, SAMPLE)]
    actual = np.where(2 * gaps < moved, gaps, np.inf)[tried]
    by_chance = _distances(ends[tried], others)
    by_chance[2 * by_chance >= _distances(starts[tried], others)] = np.inf
    inner, found = -1.0, -1.0
    for reach in [*reaches, *reaches[-1] * FARTHER]:
        ring = [(inner < apart) & (apart <= reach) for apart in (actual, by_chance)]
        if _unlikely(
            ring[0].sum(),
            len(tried),
            (ring[1].sum() + 1) / (ring[1].size + 1),
            1 if lag == 1 else len(firsts),
        ):
            found = max(reach, reaches[-1])
        inner = reach if reach >= reaches[-1] and found > 0 else inner
    if found < 0:
        return []
    linked = gaps <= _widen_reach(steps, firsts, lasts, found)[:-lag]
    return [(index, index + lag) for index in np.flatnonzero(linked).tolist()]


def _run_on_interleaved(steps: Steps, firsts: np.ndarray, lasts: np.ndarray) -> Links:
    """The same where several robots' pieces take turns, at the commonest lag to the nearest start."""
    tried = _some(len(lasts), min(SAMPLE, max(32, MAX_PAIRS // len(lasts))))
    lags = _distances(steps.at(lasts[tried]), steps.at(firsts)).argmin(axis=1) - tried
    if not (lags > 1).any():
        return []
    lag = int(np.bincount(lags[lags > 1]).argmax())
    swept = np.median(steps.between(firsts[lag - 1 : -1], firsts[lag:])) <= _reaches(steps)[0]
    return [] if swept else _run_on(steps, firsts, lasts, lag)  # Starts a step apart meet every end.


def _run_on_shuffled(steps: Steps, firsts: np.ndarray, lasts: np.ndarray) -> Links:
    """The same in any order: most ends then lie far nearer to some start than to any other end."""
    starts, ends = steps.at(firsts), steps.at(lasts)
    tried, reach = _some(len(ends), min(SAMPLE, max(32, MAX_PAIRS // len(ends)))), _reaches(steps)[-1]
    to_start, to_end = np.zeros((2, len(tried)))
    for place, index in enumerate(tried):
        for nearest, points in (to_start, starts), (to_end, ends):
            apart = points - ends[index]
            nearest[place] = np.sqrt(np.delete(np.einsum("ij,ij->i", apart, apart), index).min())
    if steps.discrete or not _unlikely(
        ((to_start <= reach) & (1.5 * to_start < to_end)).sum(), len(tried), 0.4
    ):
        return []
    from scipy.spatial import KDTree

    gaps, nearest = KDTree(starts).query(ends, k=3)  # The very nearest may be a passer-by.
    linked = gaps <= _widen_reach(steps, firsts, lasts, reach)[:, None]
    return [(index, nearest[index, rank]) for index, rank in np.argwhere(linked).tolist()]


def _side_by_side(steps: Steps, firsts: np.ndarray, lasts: np.ndarray) -> bool:
    """Whether time runs from each episode to the next, as when the axes of an array are (steps, envs)."""
    length = lasts[0] - firsts[0] + 1
    if length < 2 or (lasts - firsts + 1 != length).any():
        return False
    rows = _some(firsts[-1], 8 * SAMPLE)
    across, along = steps.between(rows, rows + length), steps.between(rows, rows + 1)
    distant = steps.between(rows, (rows + length * (len(firsts) // 2)) % (lasts[-1] + 1))
    return bool(np.mean(FAR_NEARER * across < np.minimum(distant, along)) > 0.5)


def _keys(rows: np.ndarray) -> np.ndarray:
    """A hash of every `KEY_ROWS` consecutive rows, along the second axis from the end."""
    weights = np.random.default_rng(0).integers(2**63, size=rows.shape[-1] + 1, dtype=np.uint64) * 2 + 1
    bits = (rows + 0.0).view(np.uint64)
    single = (bits ^ (bits >> 32)) @ weights[1:]
    count = single.shape[-1] - KEY_ROWS + 1
    keys = single[..., :count]
    for shift in range(1, KEY_ROWS):
        keys = keys * weights[0] + single[..., shift : shift + count]
    return keys


def _sightings(steps: Steps, anchors: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each anchor's index, with the rows from which the data runs as it does from that anchor."""
    wanted = _keys(steps.rows[anchors[:, None] + np.arange(KEY_ROWS)])[:, 0]
    sieve, found, keys = np.zeros(2**22, bool), [], []
    sieve[wanted >> 42] = True
    for first in range(0, len(steps.rows) - KEY_ROWS + 1, BLOCK_ROWS):
        block = _keys(steps.rows[first : first + BLOCK_ROWS + KEY_ROWS - 1])
        passed = np.flatnonzero(sieve[block >> 42])
        found.append(first + passed)
        keys.append(block[passed])
    order = np.argsort(np.concatenate(keys), kind="stable")
    rows, sorted_keys = np.concatenate(found)[order], np.concatenate(keys)[order]
    lows, highs = np.searchsorted(sorted_keys, wanted), np.searchsorted(sorted_keys, wanted, side="right")
    for index in np.flatnonzero(highs - lows > 1).tolist():
        yield index, rows[lows[index] : highs[index]]


def _overlap(steps: Steps, firsts: np.ndarray, lasts: np.ndarray) -> Links:
    """Episodes that start within another, and share its rows until one of them ends.

    Those from one start state part again, and rest or steady motion has no turns.
    """
    long = np.flatnonzero(lasts - firsts + 1 >= KEY_ROWS)
    fewest, links = MIN_DISCRETE_TURNS if steps.discrete else MIN_TURNS, []
    for index, rows in _sightings(steps, firsts[long]) if len(long) else ():
        episode = long[index]
        # The neighbours in the file, and the latest sightings within their episodes, overlap the most.
        rows = rows[max(0, np.searchsorted(rows, firsts[episode]) - SAMPLE) :][: 2 * SAMPLE]
        owners = np.searchsorted(lasts, rows)
        rows, owners = rows[owners != episode], owners[owners != episode]
        for place in np.argsort(rows - firsts[owners], kind="stable")[:MAX_TRIES]:
            row, other = rows[place], owners[place]
            count = min(lasts[other] - row, lasts[episode] - firsts[episode]) + 1
            shared = steps.rows[row : row + count]
            if count > fewest and np.array_equal(shared, steps.rows[firsts[episode] :][:count]):
                turns = np.abs(np.diff(shared / steps.scale, 2, axis=0)).max(axis=1) > 1e-3
                links += [(episode, other)] * bool(turns.sum() >= fewest)
    return links


def _overlap_rezeroed(steps: Steps, firsts: np.ndarray, lasts: np.ndarray) -> Links:
    """The same for windows that were shifted to start at zero, which share their steps and not their rows."""
    if steps.rows[firsts].any():
        return []
    moves = copy.copy(steps)
    moves.rows = np.round(np.diff(steps.rows, axis=0, append=0) / steps.scale * GRAINS)
    moves.scale = np.full_like(steps.scale, GRAINS)
    return _overlap(moves, firsts, np.maximum(lasts - 1, firsts))


def _link_augmented(data: Trajectories, episodes: np.ndarray) -> np.ndarray:
    """Pairs of `episodes` whose readings, or whose ground truth, are augmented copies."""
    lengths = np.diff(data.ends, prepend=0)[episodes]
    firsts = data.ends[episodes] - lengths
    if data.ground_truth is None:
        return episodes[find_augmented_copies(data.values, firsts, lengths, data.metric.periods)]
    truth = data.ground_truth[stand_ins(np.isnan(data.ground_truth).any(axis=1), data.ends)]
    pairs = [
        find_augmented_copies(data.values, firsts, lengths, {}),
        find_augmented_copies(truth, firsts, lengths, data.metric.periods),
    ]
    return episodes[np.concatenate(pairs)]


def _note_jumps(steps: Steps, firsts: np.ndarray, lasts: np.ndarray) -> list[str]:
    long = lasts - firsts >= 3
    usual = JUMP * np.median(steps.sizes)
    edges = [("last", "late", lasts[long], -1), ("first", "early", firsts[long], 1)]
    notes = []
    for edge, fault, rows, inward in edges:
        inner = JUMP * steps.between(rows + inward, rows + 2 * inward)
        jumps = np.count_nonzero(steps.between(rows, rows + inward) > np.maximum(usual, inner))
        if jumps > max(1, long.sum() / 2):
            notes.append(
                f"The state jumps at the {edge} row of {counted(jumps, 'episode')}, and that counts as an "
                f"error. If that is a reset, the episodes' ends are marked one row {fault}: move them."
            )
    return notes


def with_recordings(data: Trajectories) -> Trajectories:
    """The same data, with the episodes of each recording under one label."""
    distinct = np.flatnonzero(data.originals == np.arange(len(data.ends)))
    if len(distinct) < 2:
        return data
    steps, firsts, lasts = Steps(data.values, data.ends), np.append(0, data.ends[:-1]), data.ends - 1
    notes, originals = _note_jumps(steps, firsts, lasts), data.originals
    windows = _overlap(steps, firsts, lasts) + _overlap_rezeroed(steps, firsts, lasts)
    shared, onward = originals[np.array(windows, np.int64).reshape(-1, 2)], []
    if 2 * len(np.unique(shared[shared[:, 0] != shared[:, 1]])) < len(distinct):
        edges = steps, firsts[distinct], lasts[distinct]  # Sliding windows have a start near every end.
        onward = _run_on(*edges) or _run_on_interleaved(*edges) or _run_on_shuffled(*edges)
    beside = np.arange(len(firsts) - 1) if _side_by_side(steps, firsts, lasts) else np.zeros(0, np.int64)
    findings = {
        "run on into each other": distinct[np.array(onward, np.int64)],
        "share their rows": shared,
        "are shifted, rotated, mirrored or noisy copies of each other": _link_augmented(data, distinct),
        "differ from the next by less than a step, as if episodes and steps were swapped": np.column_stack(
            [beside, beside + 1]
        ),
    }
    links, recordings = np.column_stack([np.arange(len(firsts)), originals]), originals
    for finding, pairs in findings.items():
        pairs = pairs.reshape(-1, 2)
        if (recordings[pairs[:, 0]] != recordings[pairs[:, 1]]).any():
            links = np.concatenate([links, pairs])
            recordings, involved = first_of_group(len(firsts), *links.T), np.unique(pairs)
            count = counted(len(np.unique(recordings[involved])), "recording")
            notes.append(f"{len(involved):,} episodes {finding}, so they count as {count}.")
    return replace(data, recordings=recordings).noting(*notes)
