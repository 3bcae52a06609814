"""Recorded episodes as a model reads them."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sensegym.datasets.distances import Metric
from sensegym.datasets.trajectories import Reading, Trajectories, stand_ins
from sensegym.errors import SenseGymError
from sensegym.models.layout import infer_space
from sensegym.models.nested import take_rows

BOUNDING_ROWS = 10_000


@dataclass(frozen=True)
class RecordedSteps:
    """Batches with one row per step, episode after episode."""

    observations: Any
    actions: Any  # Row t's action leads to row t + 1. None if there are none.
    truths: Any  # None without a ground truth.
    missing: np.ndarray  # The rows whose observation or ground truth only stands in for a lost one.

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, **take_rows(vars(self), rows))


@dataclass(frozen=True)
class RecordedEpisodes:
    """A log, or rollouts of an env.

    Attributes:
        ends: The row after each episode's last.
        originals: For each episode, the first that is an exact copy of it: as a rule, itself.
        clusters: For each episode, the first of those that it is not independent of.
        metric: A log's own distance.
    """

    steps: RecordedSteps
    observation_space: spaces.Space
    action_space: spaces.Space | None
    ends: np.ndarray
    originals: np.ndarray
    clusters: np.ndarray
    metric: Metric | None = None
    reading: Reading = field(default_factory=Reading)


def _make_action_space(actions: np.ndarray) -> spaces.Box:
    """Bounded by some of the recorded actions, so that its samples are ones that a model can take."""
    sample = np.nan_to_num(actions[:: len(actions) // BOUNDING_ROWS + 1])
    return spaces.Box(
        np.asarray(sample.min(axis=0)), np.asarray(sample.max(axis=0)), dtype=actions.dtype.type
    )


def convert_log(log: Trajectories) -> RecordedEpisodes:
    observations: Any = log.values
    if log.key_columns is not None:
        observations = {key: log.values[:, columns] for key, columns in log.key_columns.items()}
    if leaked := set(log.reading.ground_truth) & set(log.reading.free_keys):
        raise SenseGymError(
            f"the column {min(leaked)!r} is in both ground_truth and free_keys, so the truth would be free"
        )
    truths, missing = log.ground_truth, log.missing
    if truths is not None:
        unknown = ~np.isfinite(truths).all(axis=1)
        truths, missing = truths[stand_ins(unknown, log.ends)], missing | unknown
    return RecordedEpisodes(
        RecordedSteps(observations, log.actions, truths, missing),
        infer_space(observations),
        None if log.actions is None else _make_action_space(log.actions),
        log.ends,
        log.originals,
        log.clusters,
        log.metric,
        log.reading,
    )
