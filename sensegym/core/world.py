"""What a task implements: a batch of hidden truths, the model that predicts them and the sensor."""

from __future__ import annotations  # Some names are imported only for type checking.

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from gymnasium import spaces

from sensegym.errors import SenseGymError

if TYPE_CHECKING:
    from PIL.Image import Image

Observation = dict[str, np.ndarray]
"""What a scheduler sees: arrays by key. In a batch, each array has a row for each episode."""

FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_DISTANCE = 1e6  # Tolerances. A diverged model is reported as this, so observations stay finite.
SCALAR_KEYS = ("age", "step", "senses", "motion", "residual", "cue")  # The keys that every task has.

# What a world tells the ledger after `reset` and `step`, one record per row. Distances are in tolerances.
REPORT = np.dtype(
    [
        ("miss", "f8"),  # The prediction's distance from the truth on the step just made, sensed or not.
        ("sense_error", "f8"),  # The belief's distance from the truth. Read when a sense is delivered.
        ("residual", "f8"),  # The prediction's distance from the measurement. Read at the same time.
        ("cue", "f8"),  # Read at the same time.
        ("travel", "f8"),  # The path length that the model predicts for the coming step.
        ("reward", "f8"),  # The task's own reward, where the agent acts.
        ("forfeited", "i8"),  # The steps that an episode which ends in failure leaves, to count as violated.
        ("cluster", "i8"),  # Which recording is replayed, where the world `replays`.
        ("event", "?"),  # Whether the rare event struck on the step just made, if it has one.
        ("risky", "?"),  # The hidden risk type of the open interval, where it `has_risk_labels`.
        ("delivered", "?"),  # Whether a sense arrived on the step just made, where the world has a `delay`.
        ("forced", "?"),  # Whether the world sensed unasked on that step, where it `forces_senses`.
        ("done", "?"),  # Whether the episode has ended, where its length varies.
        ("truncated", "?"),  # Whether that end is a timeout.
    ],
    align=True,
)


class Knowledge(TypedDict, total=False):
    """What is special about a task, for every scheduler to know before any episode."""

    family: str  # Tasks of one family lay their observation keys out alike, as "pusht" does.
    reset_fraction: float  # The share of the error that a sense leaves.
    delay: int  # The steps from a sense to its delivery.
    horizon: int  # The last age for which a replay has recorded errors.
    variance_key: str  # The observation key that holds the model's own error variance.
    monitor_key: str  # The key of a free signal of trouble.
    zone_length: float  # Of a hazard.
    switch_model: dict[str, Any]  # The fields of an exact `SwitchModel`.


class World(ABC):
    """The base class of a task that you write from nothing: a batch of episodes, stepped together.

    A subclass calls `expose` for `belief`, `prediction` and any other key, and keeps those arrays and
    `report` current. On a coasting step it may derive the keys only from earlier senses and actions. Every
    draw must depend on the row's seed and step alone, as those of `fill_uniform` do. Rows whose episode has
    ended may be stepped further. They are ignored, but must stay finite and keep their `outcomes`.

    `report` has a record for each row, with these main fields. Distances are in tolerances.

    | Field | Meaning |
    |---|---|
    | `miss` | The prediction's distance from the truth on the step just made, sensed or not. |
    | `sense_error` | The belief's distance from the truth after a sense. Above 1, it is a violation too. |
    | `residual`, `cue` | The keys of those names. They are read only on a sense. |
    | `travel` | The length of the path that the model predicts for the coming step. |
    | `event` | Whether a rare event struck on the step just made. |
    | `reward` | The task's own reward, if the agent acts. |
    | `done` | Whether the episode has ended, if its length varies. |

    Args:
        num_envs: The number of rows.

    Attributes:
        episode_steps: An episode's steps, counting the reset. It is None if `report["done"]` ends episodes.
        control_space: Set it if the agent acts too, and define `plan`.

    Examples:
        >>> import sensegym
        >>> class Drift(sensegym.World):
        ...     episode_steps = 20
        ...     def __init__(self, num_envs):
        ...         super().__init__(num_envs)
        ...         self.expose("belief", (1,))
        ...         self.expose("prediction", (1,))
        ...         self.error = self.report["miss"].copy()
        ...     def reset(self, rows, seeds):
        ...         self.error[rows] = 0
        ...     def step(self, sense):
        ...         self.report["miss"] = self.error + 0.3
        ...         self.error = self.report["miss"] * ~sense
        >>> sensegym.register_task("Mine/Drift-v0", Drift)
        >>> sensegym.evaluate(sensegym.Clock(4), "Mine/Drift-v0", episodes=2).icv
        1.0
    """

    episode_steps: int | None = None  # T, counting the reset; None where `report["done"]` ends episodes.
    control_space: spaces.Space | None = None  # Set where the agent acts too; the world then has `plan`.
    delay = 0  # The steps from a sense to its delivery.
    has_tolerance = True
    has_risk_labels = False
    forces_senses = False
    replays = False
    restarts = False  # Set by a vector env, which starts rows again while others play on.
    max_batch_size = 2048  # Of the evaluator, so that its memory does not grow with the episodes.

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.report = np.zeros(num_envs, REPORT)
        self.arrays: Observation = {}
        self.spaces: dict[str, spaces.Box] = {}
        # By key, a function that returns its current values as a new array. Such a key's array is unused.
        self.readers: dict[str, Callable[[], np.ndarray]] = {}

    def expose(
        self,
        key: str,
        shape: tuple[int, ...],
        low: Any = -FLOAT32_MAX,
        high: Any = FLOAT32_MAX,
        dtype: Any = np.float32,
    ) -> np.ndarray:
        """Add a key to the observation, and return its (num_envs, *shape) array to write in place."""
        self.spaces[key] = spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        self.arrays[key] = np.zeros((self.num_envs, *shape), dtype)
        return self.arrays[key]

    def read_key(self, key: str) -> np.ndarray:
        """A copy of an exposed key's values."""
        return self.readers[key]() if key in self.readers else self.arrays[key].copy()

    @abstractmethod
    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        """Start row `rows[i]` from `seeds[i]` (both int64), sense, and predict step 1."""

    @abstractmethod
    def step(self, sense: np.ndarray) -> None:
        """Move the truth, update each belief by its (num_envs,) bool choice, and predict the next step."""

    def plan(self, control: Any) -> None:
        """Where the agent acts: predict the coming step under one control per row, changing nothing else."""
        raise NotImplementedError

    def get_first_controller_input(self) -> Any:
        """The first row's belief as a controller is handed it."""
        return self.arrays["belief"][0].copy()

    def get_controller_inputs(self) -> Any:
        """Every row's belief as a controller is handed it."""
        return self.arrays["belief"].copy()

    def foresee(self) -> np.ndarray:
        """Each row's `miss` on the coming step, for the clairvoyant.

        By default it coasts one step, and then puts its arrays back. Override it if you keep state in other
        objects.
        """
        attributes = dict(vars(self))
        arrays = [
            value for value in (*attributes.values(), *self.arrays.values()) if isinstance(value, np.ndarray)
        ]
        saved = [
            (array, array.copy())
            for array in arrays
            if array.flags.writeable and self.num_envs in array.shape
        ]
        self.step(np.zeros(self.num_envs, bool))
        misses = self.report["miss"].copy()
        vars(self).update(attributes)
        for array, values in saved:
            array[...] = values
        return misses

    def close(self) -> None:  # noqa: B027
        """Release what the world holds, such as processes."""

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The task's own results by name, as per-row (numerator, denominator) to be pooled over episodes."""
        return {}

    def knowledge(self) -> Knowledge:
        """What every scheduler may know of the task before any episode."""
        return {}

    def check_budget(self, budget: float) -> None:  # noqa: B027
        """Raise `SenseGymError` if a score at this budget would mean nothing."""

    def find_max_period(self, min_period: float) -> float:
        """The most steps from a sense to the one that the world forces. A search may stop at `min_period`."""
        return math.inf

    def data_digest(self) -> str:
        """A hash of any recordings that the episodes come from. A certificate is tied to it."""
        return ""

    def draw(self, row: int) -> Image:
        """An RGB picture of one row's truth and belief."""
        raise SenseGymError(f"{type(self).__name__} cannot be drawn: it defines no draw(row)")
