"""When a sense's `residual` and `cue` arrive under delay, and what `free_residual` adds between senses."""

from collections import deque
from dataclasses import replace

import numpy as np

from sensegym.core.records import Intervals, Recording
from sensegym.core.world import Observation
from sensegym.scheduling.scheduler import FittingData

FREE_RESIDUAL_RATES = np.array([[0.3], [0.08]])  # The weight of the newest step in each moving average.


class DeliveryQueue:
    """Pairs each delivered `residual` and `cue` with the step that requested it.

    `age` restarts at a request, but `residual` and `cue` change `delay` steps later. Call `update` once a
    step. An episode's reset ends no interval, so it does not count as a delivery.

    Args:
        rows: The number of episodes in a batch.
        delay: The task's delay, from `data.knowledge.get("delay", 0)`.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import DeliveryQueue
        >>> queue = DeliveryQueue(rows=1, delay=1)
        >>> for age in np.array([[1], [2], [3], [1], [2]]):
        ...     delivered, interval_length = queue.update(age, age)
        >>> delivered, interval_length
        (array([ True]), array([3]))
    """

    def __init__(self, rows: int, delay: int = 0) -> None:
        self._has_started = np.zeros(rows, bool)
        self._requests = deque((np.zeros(rows, bool) for _ in range(delay)), maxlen=delay + 1)
        self._values: deque[np.ndarray] = deque(maxlen=delay + 2)

    def reset(self, mask: np.ndarray) -> None:
        """Cancel the undelivered senses of the rows that start an episode."""
        self._has_started[mask] = False
        for requested in self._requests:
            requested[mask] = False

    def update(self, age: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Advance by one step.

        Args:
            age: This step's ages, with shape (rows,).
            values: An array to return if this step requests a sense, with the same shape on every step.

        Returns:
            The mask of rows whose `residual` and `cue` are new, and the `values` of the step that requested
            them. The values of the other rows are undefined.
        """
        self._requests.append((age == 1) & self._has_started)
        self._values.append(values.copy())
        self._has_started[:] = True
        return self._requests[0], self._values[0]


def _get_later_values(recording: Recording, key: str, step_count: int) -> np.ndarray:
    """On each step, the value of `key` that many steps later, or at the episode's end."""
    last_indices = recording.running.sum(axis=0) - 1
    indices = np.minimum(np.arange(len(recording.running))[:, None] + step_count, last_indices)
    return np.take_along_axis(recording.obs[key], indices[..., None], axis=0)


def pair_residuals(recording: Recording, delay: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the residual that each recorded request delivered.

    Under delay it is usually below `recording.error`, which is that of `delay` steps after the request.

    Args:
        recording: What `FittingData.rollout` returned.
        delay: The task's delay.

    Returns:
        The mask of the requests whose residual was recorded, and on those steps that residual. Both have the
        shape (steps, episodes).

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> from sensegym.toolkit import pair_residuals
        >>> class Paired(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         recording = data.rollout(episodes=2)
        ...         requested, residuals = pair_residuals(recording, delay=0)
        ...         print(np.allclose(residuals[requested], recording.error[requested]))
        ...
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> policy = sensegym.calibrate(Paired, "SenseGym/Linear-Coast-v0", 0.1, episodes=4)
        True
    """
    is_recorded = np.arange(len(recording.running))[:, None] + delay + 1 < recording.running.sum(axis=0)
    return recording.sensed & is_recorded, _get_later_values(recording, "residual", delay + 1)[..., 0]


def record_windows(data: FittingData, horizon: int | None = None) -> Intervals:
    """Like `data.windows`, with the cue that each window's own sense delivers, however late.

    Under delay, `data.windows` has the cue that is visible on a window's first step: an earlier sense's.

    Args:
        data: What `fit` was handed.
        horizon: A window's coasting steps. By default, as many as `data.windows` chooses.

    Returns:
        The windows. Without delay, they are those of `data.windows`.

    Examples:
        >>> import sensegym
        >>> from sensegym.toolkit import record_windows
        >>> class Windowed(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         print(record_windows(data, horizon=5).coasted.max())
        ...
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> policy = sensegym.calibrate(Windowed, "SenseGym/Linear-Coast-v0", 0.1, episodes=4)
        5
    """
    delay = data.knowledge.get("delay", 0)
    if not delay:
        return data.windows(horizon)
    if horizon is None:
        horizon = max(int(data.windows().coasted.max()), 1)
    recording = data.rollout(data.periodic(horizon), keys=())
    return replace(
        recording, obs=recording.obs | {"cue": _get_later_values(recording, "cue", delay)}
    ).intervals()


class FreeResidualHistory:
    """Summarizes `free_residual` over several time scales, in its own units.

    Call it once a step with a batch of observations. It returns a (4, rows) array: the last value, the root
    of the sum of squares since the last request, and a fast and a slow moving root mean square. The last two
    outlast a sense, as the cause of a disagreement may.

    Args:
        rows: The number of episodes in a batch.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import FreeResidualHistory
        >>> history = FreeResidualHistory(rows=1)
        >>> for age, residual in [(1, 0.0), (2, 3.0), (3, 4.0)]:
        ...     summary = history({"age": np.array([[age]]), "free_residual": np.array([[residual]])})
        >>> summary[:2, 0]
        array([4., 5.])
    """

    names = ("free_residual", "accumulated free residual", "recent free residual", "lasting free residual")

    def __init__(self, rows: int) -> None:
        self._squares = np.zeros((len(self.names), rows))

    def reset(self, mask: np.ndarray) -> None:
        """Clear the history of the rows that start an episode."""
        self._squares[:, mask] = 0

    def __call__(self, obs: Observation) -> np.ndarray:
        squares = self._squares
        squares[0] = np.square(obs["free_residual"][:, 0], dtype=float)
        # At age 1, the free residual is that of the step which the sense captured.
        squares[1] = np.where(obs["age"][:, 0] > 1, squares[1] + squares[0], 0)
        squares[2:] += FREE_RESIDUAL_RATES * (squares[0] - squares[2:])
        return np.sqrt(squares)
