"""A world that looks its errors up in traces."""

from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.seeds import BLOCK, Split, split_of
from sensegym.core.world import MAX_DISTANCE, Knowledge, World
from sensegym.errors import SenseGymError, check_positive
from sensegym.traces.format import Traces

UNRECORDED_MISS = 2.0  # Tolerances: the least error reported past the horizon, so always a violation.
SPLIT_NAMES = {Split.FIT: "fitting", Split.THRESHOLD: "calibration", Split.TEST: "test"}

# Rows of the traces: the episode's first and last, the last one sensed, and the current one.
CURSOR = np.dtype([("first", "i8"), ("last", "i8"), ("sensed", "i8"), ("now", "i8")])
# The split of each block of seeds; the last entry stands for all later blocks.
_BLOCK_SPLITS = split_of(np.arange(len(Split) + 1) * BLOCK)


@kernel
def _sense(row: int, cursor: Any, report: Any, tape: Any, belief: np.ndarray, features: np.ndarray) -> None:
    _, _, cues, beliefs, all_features = tape
    cursor.sensed = now = cursor.now
    report.cue = cues[now]
    for column in range(belief.shape[1]):
        belief[row, column] = beliefs[now, column]
    for column in range(features.shape[1]):
        features[row, column] = all_features[now, column]


@kernel
def _coming_travel(cursor: Any, travel: np.ndarray) -> float:
    return travel[cursor.sensed, min(cursor.now - cursor.sensed, travel.shape[1] - 1)]


@kernel
def read_miss(errors: np.ndarray, start: int, age: int, tolerance: float) -> float:
    horizon = errors.shape[1]
    miss = errors[start, min(age, horizon) - 1] / tolerance
    if not miss < MAX_DISTANCE:
        return MAX_DISTANCE
    return miss if age <= horizon else max(miss, UNRECORDED_MISS)


@kernel
def _reset(
    rows: np.ndarray,
    spans: np.ndarray,
    cursors: np.ndarray,
    reports: np.ndarray,
    tape: Any,
    belief: np.ndarray,
    features: np.ndarray,
    tolerance: float,
) -> None:
    for index, row in enumerate(rows):
        cursor, report = cursors[row], reports[row]
        cursor.first = cursor.now = spans[index, 0]
        cursor.last = spans[index, 1]
        report.cluster = spans[index, 2]
        _sense(row, cursor, report, tape, belief, features)
        report.travel = _coming_travel(cursor, tape[1]) / tolerance


@kernel
def _step(
    sense: np.ndarray,
    cursors: np.ndarray,
    reports: np.ndarray,
    tape: Any,
    belief: np.ndarray,
    features: np.ndarray,
    tolerance: float,
) -> None:
    for row in range(len(sense)):
        cursor, report = cursors[row], reports[row]
        if cursor.now < cursor.last:
            cursor.now += 1
            report.miss = report.residual = read_miss(
                tape[0], cursor.sensed, cursor.now - cursor.sensed, tolerance
            )
            if sense[row]:
                _sense(row, cursor, report, tape, belief, features)
            report.travel = _coming_travel(cursor, tape[1]) / tolerance
            report.done = cursor.now == cursor.last


class Playlists:
    """Maps seeds to episodes of some traces, as rows of (first row, last row, cluster)."""

    def __init__(self, traces: Traces) -> None:
        ends = traces.episode_ends.astype(np.int64)
        episodes = np.stack([ends - traces.lengths, ends - 1, traces.clusters.astype(np.int64)], axis=1)
        episodes, shards = episodes[~traces.copies], traces.shards[~traces.copies]
        groups = [
            episodes[shards <= Split.FIT if split == Split.TRAIN else shards == split]
            for split in _BLOCK_SPLITS
        ]
        self._name, self._episodes = repr(traces), np.concatenate(groups)
        self._sizes = np.array([len(group) for group in groups])  # By block of seeds.
        self._starts = np.cumsum(self._sizes) - self._sizes

    def __call__(self, seeds: np.ndarray) -> np.ndarray:
        blocks = np.minimum(seeds // BLOCK, len(self._sizes) - 1)
        sizes = self._sizes[blocks]
        if not sizes.all():
            split = Split(max(_BLOCK_SPLITS[blocks[sizes.argmin()]], Split.FIT))
            raise SenseGymError(
                f"{self._name} has no {SPLIT_NAMES[split]} episodes: scoring needs independent episodes "
                "for fitting, for calibration and for the test"
            )
        return self._episodes[self._starts[blocks] + seeds % sizes]


class Replay(World):
    """Replays traces. Fitting, calibration and test seeds each cycle through their own split.

    Any other seed cycles through the training and fitting splits. Copies of an episode are skipped. Traces
    keep a prediction's error and not the prediction, so `belief`, `prediction` and `features` hold what the
    last sense returned.
    """

    replays = True

    def __init__(self, num_envs: int, traces: Traces, tolerance: float | None = None) -> None:
        super().__init__(num_envs)
        tolerance = traces.tolerance if tolerance is None else tolerance
        if tolerance is None:
            raise SenseGymError("these traces were saved without a tolerance: pass tolerance=...")
        self.traces = traces
        self.tolerance = check_positive("tolerance", tolerance)
        self.cursors = np.zeros(num_envs, CURSOR)
        belief = self.expose("belief", traces.belief.shape[1:])
        self.arrays["prediction"], self.spaces["prediction"] = belief, self.spaces["belief"]
        features = np.zeros((num_envs, 0), np.float32)
        if traces.features.size:
            features = self.expose("features", traces.features.shape[1:])
        self._playlists = Playlists(traces)
        self._state = (self.cursors, self.report, traces.single_precision, belief, features, self.tolerance)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        _reset(rows, self._playlists(seeds), *self._state)

    def step(self, sense: np.ndarray) -> None:
        _step(sense, *self._state)

    def knowledge(self) -> Knowledge:
        return {"horizon": self.traces.horizon}

    def data_digest(self) -> str:
        return self.traces.digest
