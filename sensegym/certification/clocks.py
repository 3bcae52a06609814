"""The clocks of a scheduler that was certified on traces or a log. They show it what the replay showed."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sensegym.core.actions import ONE_CHOICE
from sensegym.core.env import FIRST_ROW
from sensegym.core.sensing import Sensing
from sensegym.core.world import FLOAT32_MAX, World
from sensegym.datasets.distances import Metric
from sensegym.errors import SenseGymError
from sensegym.models.model import Model
from sensegym.models.nested import copy_leaves, map_leaves, take_rows, to_array
from sensegym.models.tracker import BeliefTracker
from sensegym.scheduling.policy import Policy
from sensegym.traces.format import Traces
from sensegym.traces.replay import UNRECORDED_MISS

LAST_ERROR = 1.5  # Tolerances: the most that is shown of an error at the horizon.
COAST, SENSE = ONE_CHOICE


@dataclass(frozen=True)
class Shown:
    """What a replay showed its scheduler."""

    tolerance: float
    history: int
    horizon: int
    acts: bool  # Whether predictions depend on actions.
    sizes: dict[str, int]  # Of the traces' arrays. `told` are those that were not all zeros.
    told: list[str]

    @classmethod
    def of(cls, traces: Traces, history: int, acts: bool) -> Shown:
        arrays = {name: getattr(traces, name) for name in ("travel", "cue", "belief", "features")}
        sizes = {name: array[0].size for name, array in arrays.items()}
        told = [name for name, array in arrays.items() if array.any()]
        assert traces.tolerance is not None
        return cls(traces.tolerance, history, traces.horizon, acts, sizes, told)


class _ReportedWorld(World):
    """One row, which reports what it was last told."""

    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__(1)
        self.arrays["prediction"] = self.expose("belief", (sizes["belief"],))
        self.spaces["prediction"] = self.spaces["belief"]
        if sizes["features"]:
            self.expose("features", (sizes["features"],))
        self.cue = self.residual = 0.0

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.report["cue"] = self.cue

    def step(self, sense: np.ndarray) -> None:
        self.report["cue"], self.report["residual"] = self.cue, self.residual

    def plan(self, control: Any) -> None:
        self.report["travel"] = control


def _single(value: Any) -> np.ndarray:
    """Rounded as traces are."""
    with np.errstate(over="ignore"):
        return np.asarray(value, np.float32)


class TraceClock:
    """The clock of a scheduler that was certified on traces. Each sense is told as a row of them."""

    belief = None  # It leaves the model to you.

    def __init__(self, policy: Policy, shown: Shown) -> None:
        self.policy, self.shown, self.history = policy.fork(), shown, shown.history
        self._world = _ReportedWorld(shown.sizes)
        self._sensing = Sensing(self._world)
        self._foreseen: Iterator[Any] = iter(())
        self._travel = 0.0
        self.reset()

    def reset(self) -> None:
        """Start an episode: the next tick senses."""
        self._opening, self._age, self._decided = True, 0, 0
        self._sense_at: int | None = self.history

    @property
    def completes_sense(self) -> bool:
        """Whether this step's reading is the last of a sense, and `observe` is due."""
        return self._age == self._sense_at

    def tick(self, travel: float | None = None) -> bool:
        """Call once a step: True means read the sensor now.

        `travel` is the length of the model's predicted step to here, where `observe` could not foretell it.
        """
        if self.completes_sense:
            raise SenseGymError(
                "this clock must be told of each sense: call observe() before the next tick()"
            )
        # A sense's first reading comes `history - 1` steps early, so the scheduler runs that far ahead.
        while self._sense_at is None and self._decided < self._age + self.history:
            self._decide(travel)
        self._age += 1
        return self._sense_at is not None

    def _decide(self, travel: float | None) -> None:
        if "travel" in self.shown.told and self._decided < self.shown.sizes["travel"]:
            travel = next(self._foreseen, travel if self.history == 1 else None)
            if travel is None:
                raise SenseGymError(
                    "this scheduler was certified with the model's travel: give observe() the lengths of the "
                    f"next {self.shown.sizes['travel']} predicted steps"
                    + ", or tick() each"
                    * (self.history == 1)
                )
            self._travel = float(_single(np.fmin(travel, FLOAT32_MAX)))
        self._decided += 1
        self._sensing.plan(self._travel / self.shown.tolerance)
        if self.policy(self._sensing.observe())[0]:
            self._sense_at = self._decided
        else:
            self._sensing.step(COAST)

    def _residual(self, error: float) -> float:
        tolerance, horizon = self.shown.tolerance, self.shown.horizon
        if self._age > horizon:
            return UNRECORDED_MISS
        return (
            float(_single(np.fmin(error, LAST_ERROR * tolerance) if self._age == horizon else error))
            / tolerance
        )

    def observe(
        self,
        error: float | None = None,
        *,
        belief: Any = None,
        features: Any = None,
        cue: float | None = None,
        travel: Any = (),
    ) -> None:
        """Tell it of a sense: the prediction's `error` (none opens an episode), and what the traces had."""
        if not self.completes_sense:
            raise SenseGymError("observe() goes after the tick() that completes a sense")
        if error is None and not self._opening:
            raise SenseGymError("observe() needs the error: the prediction's distance from this reading")
        for name, given in {"belief": belief, "features": features, "cue": cue}.items():
            if name not in self.shown.told:
                continue
            values, size = _single(np.nan if given is None else given).ravel(), self.shown.sizes[name]
            if len(values) != size or not np.isfinite(values).all():
                raise SenseGymError(f"observe() needs {name}= as in the traces: finite, and of size {size}")
            if name == "cue":
                self._world.cue = values[0]
            else:
                self._world.arrays[name][0] = values
        if self._opening or error is None:
            self._sensing.reset(FIRST_ROW, FIRST_ROW)
        else:
            self._world.residual = self._residual(error)
            self._sensing.step(SENSE)
        self._foreseen = iter(travel)
        self._opening, self._age, self._decided, self._sense_at = False, 0, 0, None


class LogClock:
    """The clock of a scheduler that was certified on a log. It runs the model, and keeps the `belief`."""

    def __init__(self, clock: TraceClock, model: Model, metric: Metric, shape: tuple[int, ...]) -> None:
        self._clock, self._model, self.history = clock, model, model.history
        self._metric, self._shape = metric, shape
        self.reset()

    def reset(self) -> None:
        """Start an episode: the next tick senses."""
        self._clock.reset()
        self._tracker = BeliefTracker(self._model, 1)
        self._readings: deque[np.ndarray] = deque(maxlen=self.history)
        self._owed = False
        self.belief: Any = None  # This step's reading, or else its prediction. With an encoder, the latent.

    def _update_belief(self) -> None:
        self.belief = take_rows(
            copy_leaves(map_leaves(to_array, self._model.get_belief(self._tracker.estimate))), 0
        )

    def _advance(self, tracker: BeliefTracker, action: Any) -> float:
        """Move a tracker one step, and return the length of that step."""
        with np.errstate(over="ignore", invalid="ignore"):
            tracker.predict(action)
            travel = self._model.compute_distance(tracker.predicted_estimate, tracker.estimate)[0]
        tracker.advance()
        return travel

    def _foresee_travel(self, readings: np.ndarray) -> Iterator[float]:
        tracker = BeliefTracker(self._model, 1)
        tracker.reset(FIRST_ROW, readings)
        while True:
            yield self._advance(tracker, None)

    def tick(self, action: Any = None) -> bool:
        """Call once a step, with the action that led here if the model takes one. True means: read now."""
        if self._owed:
            raise SenseGymError("this clock needs each reading: call observe(reading) before the next tick()")
        travel, acts = None, self._clock.shown.acts
        if self._tracker.state is not None:
            if acts and action is None:
                raise SenseGymError("this model takes actions: call tick(action), with the one that led here")
            travel = self._advance(self._tracker, np.asarray(action)[None] if acts else None)
            self._update_belief()
        self._owed = self._clock.tick(travel)
        return self._owed

    def observe(self, reading: Any) -> None:
        """Give the reading that `tick` asked for. After one with a NaN, it starts as in a new episode."""
        if not self._owed:
            raise SenseGymError("observe(reading) goes once after each tick() that returned True")
        reading = np.array(reading, float)
        if reading.size != np.prod(self._shape):
            raise SenseGymError(f"a reading must have shape {self._shape}, got {reading.shape}")
        self._owed = False
        if not np.isfinite(reading).all():
            self._clock.reset()
            return
        self._readings.append(reading := self._aligned(reading.reshape(self._shape)))
        if not self._model.is_latent:
            self.belief = reading.copy()
        if self._clock.completes_sense:
            self._sense(np.array([self._readings if self.history > 1 else reading]))

    def _aligned(self, reading: np.ndarray) -> np.ndarray:
        """With each quaternion's sign nearer to the last reading's, as in the log."""
        rows = np.array([*self._readings, reading])
        self._metric.align_signs(rows, np.array([len(rows)]))
        return rows[-1]

    def _sense(self, readings: np.ndarray) -> None:
        tracker, error = self._tracker, None
        predicted = None if tracker.state is None else tracker.estimate
        tracker.reset(FIRST_ROW, readings)  # The model has no update_state, so a sense discards the prior.
        if predicted is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                error = self._model.compute_distance(predicted, tracker.estimate)[0]
        looks_ahead = self.history > 1 and not self._clock.shown.acts
        self._update_belief()
        belief = self._model.layout.split(self._model.get_belief(tracker.estimate))[""]
        self._clock.observe(
            error, travel=self._foresee_travel(readings) if looks_ahead else (), belief=belief
        )
