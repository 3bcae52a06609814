"""Recorded episodes replayed through a model.

A coast's errors can be looked up only if a sense resets the state to the truth at once. With `update_state`,
`ground_truth`, `delay` or `free_keys`, the replay runs the tracker under the recorded actions instead.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sensegym.core.world import MAX_DISTANCE
from sensegym.datasets.copies import digest
from sensegym.errors import SenseGymError
from sensegym.models.measured_world import MeasuredWorld
from sensegym.models.nested import list_leaves, map_leaves, take_rows
from sensegym.models.spec import TrackingSpec, decode_text, encode_text
from sensegym.traces.episodes import RecordedSteps


@dataclass(frozen=True, eq=False)
class ModelReplay:
    """With a `history`, each row of `steps` holds the window that a sense reads there."""

    spec: TrackingSpec
    steps: RecordedSteps

    def select(self, rows: np.ndarray) -> Self:
        return replace(self, steps=self.steps.select(rows))

    def bind(self, model: Any, distance: Any, cue: Any, tolerance: float | None) -> Self:
        """With the user's functions, which a file lacks, and the tolerance to score at."""
        if tolerance is None:
            raise SenseGymError("these traces were saved without a tolerance: pass tolerance=...")
        spec = self.spec.bind(model, distance, cue, "this trace")
        return replace(self, spec=replace(spec, config=replace(spec.config, tolerance=tolerance)))

    def to_dict(self) -> dict[str, Any]:
        return {"spec": self.spec.to_dict(), "steps": encode_text(vars(self.steps))}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        return cls(TrackingSpec.from_dict(content["spec"]), RecordedSteps(**decode_text(content["steps"])))


class ModelReplayWorld(MeasuredWorld):
    """A missing row's error is unknown, so it counts as a violation.

    Args:
        find_spans: Maps seeds to an array with each one's first row, last row and cluster.
    """

    replays = True

    def __init__(
        self, num_envs: int, replay: ModelReplay, find_spans: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        super().__init__(num_envs, *replay.spec.world_arguments)
        self.control_space, self.probe = None, replay.spec.probe
        self._steps, self._find_spans = replay.steps, find_spans
        self.has_ground_truth = replay.steps.truths is not None
        self._current_rows, self._last_rows = np.zeros((2, num_envs), np.int64)

    def _read_rows(self, rows: np.ndarray) -> tuple[Any, Any]:
        return take_rows((self._steps.observations, self._steps.truths), rows)

    def _mark_missing(self, field: str) -> None:
        self.report[field][self._steps.missing[self._current_rows]] = MAX_DISTANCE

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        first_rows, self._last_rows[rows], self.report["cluster"][rows] = self._find_spans(seeds).T
        self._current_rows[rows] = first_rows
        self.receive_first_windows(rows, *self._read_rows(first_rows))
        self._mark_missing("sense_error")
        self.plan(take_rows(self._steps.actions, self._current_rows))

    def measure_coasting(self) -> None:
        self._current_rows = np.minimum(self._current_rows + 1, self._last_rows)
        self.receive(*map_leaves(self.model.get_newest, self._read_rows(self._current_rows)))
        self.report["done"] = self._current_rows == self._last_rows
        self.has_ended_rows = bool(np.count_nonzero(self.report["done"]))
        super().measure_coasting()
        self._mark_missing("miss")

    def step(self, sense: np.ndarray) -> None:
        self.report["sense_error"] = 0
        super().step(sense)
        self._mark_missing("sense_error")
        self.plan(take_rows(self._steps.actions, self._current_rows))

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {}

    def data_digest(self) -> str:
        return digest(list_leaves(encode_text(vars(self._steps))))
