"""Cut off the frozen rows that fill episodes up to one length. Any model would pass on them."""

from dataclasses import replace

import numpy as np

from sensegym.datasets.distances import Steps
from sensegym.datasets.trajectories import Trajectories, counted

SLOW, SAMPLE = 0.3, 50  # A share of an episode's mean step; the episodes that are looked at.
MOSTLY = 0.5  # Of all rows.
MIN_MOVES = 8  # An episode. A state that seldom changes, as a switch's, rests by nature.
OFTEN = 0.01  # Frozen rows within episodes, per row that moves.


def _comes_to_rest(steps: Steps, first: int, stop: int) -> bool:
    """Whether the last step before the freeze is slow, and about the smallest: overall, or in each column."""
    moves = np.abs(np.diff(steps.rows[first : stop + 1], axis=0)) / steps.scale
    moves = np.column_stack([np.linalg.norm(moves, axis=1), moves])
    smallest = moves[-1] <= 1.25 * moves.min(axis=0, where=moves > 0, initial=np.inf)
    return bool(moves[-1, 0] <= SLOW * moves[:, 0].mean() and (smallest[0] or smallest[1:].all()))


def _padding(data: Trajectories) -> np.ndarray:
    """How many rows of padding end each episode."""
    rows, ends, none = data.values.reshape(len(data.values), -1), data.ends, np.zeros_like(data.ends)
    lengths = np.diff(ends, prepend=0)
    _, kinds, counts = np.unique(lengths, return_inverse=True, return_counts=True)
    full = (counts[kinds] > 1) & (lengths > 2) & ~data.missing[ends - 1]  # Batches may be padded apart.
    full |= (lengths == lengths.max()) & ~data.missing[ends - 1]
    if len(ends) < 2 or lengths.max() < 3 or not (rows[ends[full] - 1] == rows[ends[full] - 2]).all(1).any():
        return none
    frozen = np.append(False, (rows[1:] == rows[:-1]).all(axis=1)) & ~data.missing
    frozen[ends[:-1]] = False
    moves = np.flatnonzero(~frozen)
    rests = np.diff(moves, append=len(rows)) - 1  # The frozen rows after each move.
    last = np.searchsorted(moves, ends) - 1
    tails = np.where(full & (rests[last] < lengths - 1), rests[last], 0)
    rests[last] = 0
    rests[np.searchsorted(moves, ends - lengths)] = 0  # Waiting for the start says nothing of the end.
    steps, pause = Steps(data.values, data.ends), np.quantile(rests[rests > 0], 0.9) if rests.any() else 0
    if not tails.any() or np.median(tails[tails > 0]) <= 2 * pause + 1:
        return none
    if steps.discrete:  # Its steps are all alike, so only the sheer amount tells.
        return tails if tails.sum() > MOSTLY * len(rows) and len(moves) > MIN_MOVES * len(ends) else none
    if rests.sum() > OFTEN * len(moves) and np.mean(tails > 0) < 0.5:
        return none  # It often stands quite still, as an encoder does, and some episodes end so.
    firsts, stops = (ends - lengths)[tails > 0], (ends - 1 - tails)[tails > 0]
    if np.mean([_comes_to_rest(steps, *span) for span in zip(firsts[:SAMPLE], stops, strict=False)]) > 0.5:
        return none
    filler = rows[stops[0]]
    if len(stops) > 1 and (rows[stops] == filler[0]).all():  # Such as zeros, whose first row is padding too.
        return tails + (full & (tails < lengths - 1) & (rows[ends - 1] == filler).all(axis=1))
    return tails


def without_padding(data: Trajectories) -> Trajectories:
    values = data.values
    if data.ground_truth is not None:  # A frozen sensor on a moving system is data.
        values = np.hstack([values, np.nan_to_num(data.ground_truth)])
    lengths, tails = np.diff(data.ends, prepend=0), _padding(replace(data, values=values))
    backwards = replace(data, values=values[::-1], ends=np.cumsum(lengths[::-1]), missing=data.missing[::-1])
    heads = _padding(backwards)[::-1]
    heads = heads * (heads.sum() > MOSTLY * len(data.values))  # A short wait for the start is data.
    if not (padding := heads + tails).any():
        return data
    rows = np.arange(len(data.values))
    keep = (rows < np.repeat(data.ends - tails, lengths)) & (
        rows >= np.repeat(data.ends - lengths + heads, lengths)
    )
    note = (
        f"{counted(np.count_nonzero(padding), 'episode')} stop dead and repeat a row up to one length: "
        f"{counted(padding.sum(), 'row')} were left out as padding."
    )
    return replace(
        data,
        values=data.values[keep],
        ends=np.cumsum(lengths - padding),
        missing=data.missing[keep],
        actions=None if data.actions is None else data.actions[keep],
        ground_truth=None if data.ground_truth is None else data.ground_truth[keep],
    ).noting(note)
