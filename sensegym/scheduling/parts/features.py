"""What a scheduler has seen of an episode, as one column of numbers per row."""

import math
from typing import Any, Protocol

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.world import SCALAR_KEYS, Observation
from sensegym.pusht.features import PushingFeatures
from sensegym.pusht.filtering import PushingFilter
from sensegym.scheduling.parts.signals import DeliveryQueue, FreeResidualHistory

KEPT = (0.0, 0.5, 0.8)  # The share of each running mean that outlasts a sense.
SMALL = 0.05  # Tolerances. Keeps logarithms finite.
MAX_RATIO = 1e18  # Its square is finite in float32.


def _write_arcsinh(out: np.ndarray, values: np.ndarray) -> None:
    """Linear up to about 1, and logarithmic beyond. `np.arcsinh` is five times slower without AVX-512."""
    sizes = np.minimum(np.abs(values), MAX_RATIO)
    sizes += np.sqrt(sizes * sizes + 1)
    np.copysign(np.log(sizes, out=sizes), values, out=out)


@kernel
def _track_residuals(
    means: np.ndarray, delivered: np.ndarray, ages: np.ndarray, guesses: np.ndarray, residuals: np.ndarray
) -> None:
    for row in range(len(delivered)):
        if delivered[row]:
            scales = np.float32((ages[row] + 1) * SMALL), np.float32(guesses[row] + SMALL)
            for kind in range(2):
                ratio = math.log((residuals[row, 0] + SMALL) / scales[kind])
                for index, kept in enumerate(KEPT):
                    feature = kind * len(KEPT) + index
                    means[feature, row] = kept * means[feature, row] + (1 - kept) * ratio


class RecentResiduals:
    """Running means of the log residual, relative to the age and to the guess at its request, at 3 speeds."""

    width = 2 * len(KEPT)

    def __init__(self, rows: int) -> None:
        self._means = np.zeros((self.width, rows), "f4")

    def reset(self, mask: np.ndarray) -> None:
        self._means[:, mask] = 0

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        ages, _, guesses = obs[REQUEST_KEY]
        _track_residuals(self._means, obs[DELIVERED_KEY], ages, guesses, obs["residual"])
        out[:] = self._means


class FreeResiduals:
    """The history of `free_residual`, in units of its `typical_size`."""

    width = len(FreeResidualHistory.names)

    def __init__(self, rows: int, typical_size: float) -> None:
        self._history, self._typical_size = FreeResidualHistory(rows), typical_size

    def reset(self, mask: np.ndarray) -> None:
        self._history.reset(mask)

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        out[:] = np.arcsinh(self._history(obs) / self._typical_size)


class UncertaintyPath:
    """The log of the model's uncertainty: now, a step ago, summed since the sense, and just after it."""

    width = 4

    def __init__(self, rows: int) -> None:
        self._path = np.zeros((self.width, rows), "f4")

    def reset(self, mask: np.ndarray) -> None:
        """It remembers nothing from before a sense."""

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        now, coasting = np.abs(obs["uncertainty"][:, 0]), obs["age"][:, 0] > 1
        before, _, total, first = self._path * coasting
        self._path[:] = now, before, total + now, np.where(coasting, first, now)
        np.log(self._path + SMALL / 5, out=out)


class Innovations:
    """The predicted move and its change, the last sensed belief, and how that differed from its prediction.

    `moves` and `beliefs` are the typical sizes of their numbers.
    """

    def __init__(self, rows: int, moves: np.ndarray, beliefs: np.ndarray) -> None:
        self.width = 4 * len(moves)
        self._sizes = np.concatenate([moves, moves, beliefs, moves])
        self._predicted, self._move, self._sensed, self._innovation = np.zeros((4, rows, len(moves)), "f4")

    def reset(self, mask: np.ndarray) -> None:
        self._move[mask] = self._innovation[mask] = 0

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        belief, delivered = obs["belief"], obs[DELIVERED_KEY][:, None]
        move = obs["prediction"] - belief
        np.copyto(self._sensed, belief, where=delivered | (obs["step"] == 1))
        np.copyto(self._innovation, belief - self._predicted, where=delivered)
        out[:] = np.hstack([move, move - self._move, self._sensed, self._innovation]).T
        _write_arcsinh(out, out / self._sizes[:, None])
        self._predicted[:], self._move[:] = obs["prediction"], move


class Displacements:
    """Since the last request, each number's predicted displacement and path length, in typical `moves`."""

    def __init__(self, rows: int, moves: np.ndarray) -> None:
        self.width = 2 * len(moves)
        self._scales = 1 / (4 * moves[:, None])  # `arcsinh` is then about linear for the first steps.
        self._sums = np.zeros((2, len(moves), rows), "f4")

    def reset(self, mask: np.ndarray) -> None:
        self._sums[..., mask] = 0

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        move = (obs["prediction"] - obs["belief"]).T * self._scales
        np.copyto(self._sums, 0, where=obs["age"][:, 0] == 1)
        self._sums[0] += move
        self._sums[1] += np.abs(move)
        _write_arcsinh(out, self._sums.reshape(self.width, -1))


class Differences:
    """How each key in `sizes` changed on the last step. The belief is compared with its prediction."""

    def __init__(self, rows: int, sizes: dict[str, int]) -> None:
        self.width = sum(sizes.values())
        self._keys = list(sizes)
        self._previous = np.zeros((rows, self.width), "f4")

    def reset(self, mask: np.ndarray) -> None:
        """An episode's first step has no differences."""

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        current = np.hstack([obs[key] for key in self._keys])
        out[:] = np.where(obs["step"] > 1, current - self._previous, 0).T
        self._previous = np.hstack([obs["prediction" if key == "belief" else key] for key in self._keys])


WIDEST_KEY = 64  # Wider keys, such as images, are left out.
STATE_KEYS = ("belief", "prediction")
CLOCK_FEATURES = 11
EXACT_FEATURES = (0, 9, 10)
"""The rows of `Features` that hold the age, the cue and the cue's rank."""
# What `Features` adds to the observation for its parts: the mask of rows with a new residual, and the age,
# motion and guess at its request, as (3, rows).
DELIVERED_KEY, REQUEST_KEY = "_delivered", "_request"
LAST_STEPS = 40  # How near an episode's end the features begin to tell of it.

_MEMORY = np.dtype(
    [
        (name, "f4")
        for name in ("motion", "last_age", "last_motion", "residuals", "travelled", "measured_steps")
    ]
)


class TaskFeatures(Protocol):
    """Features with a memory of their own, such as those made for one family of tasks."""

    width: int

    def reset(self, mask: np.ndarray) -> None: ...

    def fill(self, out: np.ndarray, obs: Observation) -> None: ...


def _typical_sizes(values: np.ndarray) -> np.ndarray:
    sizes = np.median(np.abs(values), axis=0)
    return np.where(sizes > 0, sizes, np.abs(values).mean(axis=0) + 1e-9).astype(np.float32)


def input_choices(
    sample: Observation,
    episode_steps: int | None,
    horizon: int | None = None,
    vectors: bool = True,
    delay: int = 0,
) -> list[dict[str, Any]]:
    """Propose settings for `Features` on a task.

    Args:
        sample: A batch of the task's observations, which sets the inputs' scales.
        episode_steps: An episode's length, or None where it varies.
        horizon: The last age that a replay has recorded, if any.
        vectors: Whether to read keys of up to 64 numbers, beside the scalar ones.
        delay: The task's delay, from `data.knowledge.get("delay", 0)`.

    Returns:
        Settings as plain data: one without the belief and the prediction, and one with them if it can
        read them.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.toolkit import input_choices
        >>> obs, info = gym.make_vec("SenseGym/Switch-Coast-v0", 4).reset(seed=0)
        >>> len(input_choices(obs, None, vectors=False))
        1
    """
    keys = [
        key
        for key, values in sample.items()
        if vectors
        and key not in (*SCALAR_KEYS, "free_residual")
        and values.ndim == 2
        and values.shape[1] <= WIDEST_KEY
    ]
    common: dict[str, Any] = {
        "episode_steps": episode_steps,
        "horizon": horizon,
        "delay": delay,
        "cue_quantiles": np.unique(np.quantile(sample["cue"], np.linspace(0, 1, 17))).astype(np.float32),
        "guess": "uncertainty" if np.shape(sample.get("uncertainty", ()))[1:] == (1,) else "motion",
    }
    if "free_residual" in sample:
        common["free_residual_size"] = float(_typical_sizes(sample["free_residual"])[0])
    sizes = {key: _typical_sizes(sample[key]) for key in keys}
    stateless = common | {"vectors": {key: sizes[key] for key in keys if key not in STATE_KEYS}}
    if "free_residual" in sample and stateless["vectors"]:
        stateless["differences"] = {key: len(sizes[key]) for key in stateless["vectors"]}
    if len(stateless["vectors"]) == len(keys):
        return [stateless]
    whole = stateless | {"vectors": sizes}
    if set(STATE_KEYS) <= set(keys) and (moves := sample["prediction"] - sample["belief"]).any():
        whole["innovations"] = {"moves": _typical_sizes(moves), "beliefs": sizes.pop("belief")}
        whole["displacements"] = True
        if "differences" in whole:
            whole["differences"] = whole["differences"] | {"belief": moves.shape[1]}
    return [stateless, whole]


@kernel
def _track_clock(
    out: np.ndarray,
    memories: np.ndarray,
    cue_quantiles: np.ndarray,
    episode_steps: float,
    delivered: np.ndarray,
    requests: np.ndarray,
    ages: np.ndarray,
    steps: np.ndarray,
    motions: np.ndarray,
    residuals: np.ndarray,
    cues: np.ndarray,
) -> None:
    for row in range(len(memories)):
        memory, age, motion, cue = memories[row], ages[row, 0], motions[row, 0], cues[row, 0]
        if delivered[row]:
            memory.last_age, memory.last_motion = requests[0, row], requests[1, row]
            memory.measured_steps += memory.last_age
            memory.travelled += memory.last_motion
        if delivered[row] or steps[row, 0] == 1:
            memory.residuals += min(residuals[row, 0], 5.0)
        if age == 1:
            memory.motion = 0
        rank = 0.0
        for index in range(len(cue_quantiles) - 1):
            low, high = cue_quantiles[index], cue_quantiles[index + 1]
            rank += min(max((cue - low) / (high - low), 0.0), 1.0)
        out[0, row], out[1, row], out[2, row] = age, motion, motion - memory.motion
        out[3, row], out[4, row], out[5, row] = residuals[row, 0], memory.last_age, memory.last_motion
        out[6, row] = memory.residuals / (memory.travelled + 1)
        out[7, row] = memory.residuals / (memory.measured_steps + 10)
        out[8, row] = min(episode_steps - steps[row, 0], LAST_STEPS)
        out[9, row], out[10, row] = cue, rank
        memory.motion = motion


class Features:
    """Turns what a scheduler has seen of an episode into inputs for a network.

    Call it once a step with a batch of observations. It returns a (width, rows) array, which holds:

    - The age, `motion`, `residual`, `cue`, the steps left, and any other key of up to 64 numbers.
    - The length and motion of the interval that `residual` measured, and running means of the residuals.
    - The history of `free_residual`, where there is one, and then also each key's change on the last step.
    - The path of the model's `uncertainty` since the last sense, where there is one.
    - If `inputs` has them: the prediction, its move, the sums of its moves since the last sense, the last
      sensed belief, and how that differed from its prediction.

    Args:
        inputs: One of the settings from `input_choices`. On the Push-T tasks, add the keys "pushing" and
            "filtering", set to True, for `PushingFeatures` and `PushingFilter`, unless `task` has them.
        rows: The number of episodes in a batch.
        *task: Further inputs that were made for a task, such as `PushingFeatures`.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.toolkit import Features, input_choices
        >>> obs, info = gym.make_vec("SenseGym/Switch-Coast-v0", 4).reset(seed=0)
        >>> features = Features(input_choices(obs, None)[0], rows=4)
        >>> features(obs).shape
        (..., 4)
    """

    def __init__(self, inputs: dict[str, Any], rows: int, *task: TaskFeatures) -> None:
        self.inputs = inputs
        self._clock = np.zeros(rows, _MEMORY)
        self._deliveries = DeliveryQueue(rows, inputs.get("delay", 0))
        self._parts: list[TaskFeatures] = []
        if "guess" in inputs:
            self._parts.append(RecentResiduals(rows))
        if inputs.get("guess") == "uncertainty":
            self._parts.append(UncertaintyPath(rows))
        if "innovations" in inputs:
            self._parts.append(Innovations(rows, **inputs["innovations"]))
        if "free_residual_size" in inputs:
            self._parts.append(FreeResiduals(rows, inputs["free_residual_size"]))
        if "displacements" in inputs:
            self._parts.append(Displacements(rows, inputs["innovations"]["moves"]))
        if "differences" in inputs:
            self._parts.append(Differences(rows, inputs["differences"]))
        for key, part_class in (("pushing", PushingFeatures), ("filtering", PushingFilter)):
            if inputs.get(key) and not any(isinstance(part, part_class) for part in task):
                self._parts.append(part_class(rows))
        self._parts += task

    def reset(self, mask: np.ndarray) -> None:
        """Clear the memory of the rows that start an episode."""
        self._clock[mask] = 0
        self._deliveries.reset(mask)
        for part in self._parts:
            part.reset(mask)

    def __call__(self, obs: Observation) -> np.ndarray:
        inputs = self.inputs
        vectors = [(obs[key] / sizes).T for key, sizes in inputs["vectors"].items()]
        if inputs["horizon"]:
            vectors.append(inputs["horizon"] < obs["age"].T)
        own = CLOCK_FEATURES + sum(part.width for part in self._parts)
        out = np.empty((own + sum(map(len, vectors)), len(self._clock)), np.float32)
        scalars = (obs[key] for key in ("age", "step", "motion", "residual", "cue"))
        current = np.array([obs[key][:, 0] for key in ("age", "motion", inputs.get("guess", "motion"))])
        delivered, requests = self._deliveries.update(current[0], current)
        episode_steps = float(inputs["episode_steps"] or np.inf)
        _track_clock(out, self._clock, inputs["cue_quantiles"], episode_steps, delivered, requests, *scalars)
        obs = obs | {DELIVERED_KEY: delivered, REQUEST_KEY: requests}
        np.sqrt(np.abs(out[:9], out=out[:9]), out=out[:9])
        start = CLOCK_FEATURES
        for part in self._parts:
            part.fill(out[start : start + part.width], obs)
            start += part.width
        if vectors:
            _write_arcsinh(out[own:], np.concatenate(vectors, out=out[own:]))
        return out
