"""The trace format: how far a frozen model drifts from every step of some episodes."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sensegym.core.seeds import Split
from sensegym.datasets.copies import digest, first_alike, first_linked
from sensegym.errors import SenseGymError, check_positive
from sensegym.storage import read_archive, write_archive
from sensegym.traces.model_replay import ModelReplay

KIND, VERSION = "sensegym-traces", 2

# Each array's number of axes.
PER_STEP = {"errors": 2, "travel": 2, "cue": 1, "belief": 2, "features": 2}
PER_EPISODE = ("clusters", "shards")
_DEALT_SHARDS = np.array([Split.FIT, Split.TEST, Split.THRESHOLD, Split.TEST], np.int8)

# Version 0.1.0 cut an episode at each missing reading, which hid the errors there.
CUT = "no coast runs across"  # As the notes of such traces say.
MENDED = (
    "Gaps of unrecorded length count as one missing row each; record the traces again to count them in full."
)


def deal_shards(clusters: np.ndarray) -> np.ndarray:
    """A fixed shuffle of whole clusters: a quarter to fit on, a quarter to threshold on, half to test on."""
    unique, index = np.unique(clusters, return_inverse=True)
    return _DEALT_SHARDS[np.random.default_rng(0).permutation(len(unique)) % len(_DEALT_SHARDS)][index]


@dataclass(frozen=True, eq=False, repr=False)
class Traces:
    """A model's recorded errors, which can be replayed without the model.

    Episodes lie end to end, with one row per step. Row t describes a coast that starts with a sense at step
    t, and column h - 1 is its h-th coasting step. Entries past the episode's end are never scored. Arrays may
    be float16.

    An episode whose arrays all equal an earlier one's is a copy. It takes that one's cluster and split, and
    is not replayed. Episodes with no belief, no features and nothing that varies are never taken for copies.

    Attributes:
        episode_ends: `(episodes,)`. The row after each episode's last. An episode has at least 2 steps.
        errors: `(steps, horizon)`. The prediction's distance from the truth. NaN is a violation.
        travel: `(steps, 1 to horizon)`. The length of each predicted step. The last column repeats. By
            default 0.
        cue: `(steps,)`. The cue of a sense at that step. By default 0.
        belief: `(steps, size)`. What that sense returns. By default 0.
        features: `(steps, size)`. Anything else that comes with it, as the observation key `features`. By
            default there is no such key.
        clusters: `(episodes,)`. Episodes cut from one recording share a number, and must share a split. By
            default all are independent.
        shards: `(episodes,)`. Each episode's split: 0 for training, 1 for fitting, 2 for calibration and 3
            for the test. By default a fixed shuffle gives a quarter each to fitting and calibration, and
            half to the test.
        tolerance: The largest acceptable error, in the units of `errors` and `travel`.
        about: Plain data. `certify` reads `model` (a name) and `history` (the readings per sense).
        replay: The episodes themselves, which `record_traces` keeps where scoring must run the model again.

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> errors = np.abs(np.random.default_rng(0).normal(size=(500, 16)).cumsum(axis=1))
        >>> sensegym.Traces(episode_ends=np.arange(50, 501, 50), errors=errors, tolerance=5.0)
        Traces(10 episodes, 500 steps, horizon 16)
    """

    episode_ends: np.ndarray
    errors: np.ndarray
    travel: Any = None
    cue: Any = None
    belief: Any = None
    features: Any = None
    clusters: Any = None
    shards: Any = None
    tolerance: float | None = None
    about: dict[str, Any] = field(default_factory=dict)
    replay: ModelReplay | None = None

    def __post_init__(self) -> None:
        self._settle("episode_ends", self.episode_ends, "iu", 1, None)
        if not len(self.episode_ends) or self.lengths.min() < 2:
            raise SenseGymError("traces need at least one episode, and every episode at least 2 steps")
        steps, episodes = int(self.episode_ends[-1]), len(self.episode_ends)
        for name, axes in PER_STEP.items():
            absent = np.zeros((steps, int(name in ("travel", "belief")))[:axes], np.float32)
            self._settle(name, absent, "fiu", axes, steps)
            if name != "errors" and not np.isfinite(getattr(self, name)).all():
                raise SenseGymError(f"the traces' {name} must be finite, got NaN or infinity")
        for name in ("errors", "travel"):
            if not getattr(self, name).size or (getattr(self, name) < 0).any():
                raise SenseGymError(f"the traces' {name} must have a column, and no negative distance")
        self._settle("clusters", np.arange(episodes), "iu", 1, episodes)
        linked = first_linked(self.clusters, self._originals) if self.copies.any() else slice(None)
        self._settle("shards", deal_shards(self.clusters[linked]), "iu", 1, episodes)
        if not np.isin(self.shards, list(Split)).all():
            raise SenseGymError("shards must hold 0 (training), 1 (fitting), 2 (calibration) or 3 (test)")
        if len(np.unique([self.clusters, self.shards], axis=1).T) > len(np.unique(self.clusters)):
            raise SenseGymError("the episodes of one cluster must have the same value in shards")
        vars(self).update(clusters=self.clusters[linked], shards=self.shards[linked])
        if self.tolerance is not None:
            vars(self)["tolerance"] = check_positive("tolerance", self.tolerance)

    def _settle(self, name: str, default: np.ndarray, kinds: str, axes: int, rows: int | None) -> None:
        given = getattr(self, name)
        vars(self)[name] = array = np.asarray(default if given is None else given)
        if array.dtype.kind not in kinds or array.ndim != axes or rows not in (None, len(array)):
            shape = f"({rows or 'episodes'},{' n' * (axes - 1)})"
            raise SenseGymError(
                f"the traces' {name} must be {'numbers' if 'f' in kinds else 'integers'} of shape {shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return np.diff(self.episode_ends.astype(np.int64), prepend=0)

    @property
    def horizon(self) -> int:
        """The coasting steps that are recorded from each start."""
        return self.errors.shape[1]

    @property
    def steps_left(self) -> np.ndarray:
        """For each row, the steps that follow it in its episode."""
        return np.repeat(self.episode_ends.astype(np.int64), self.lengths) - 1 - np.arange(len(self.errors))

    def _identity(self, first: int, end: int) -> str | None:
        """A hash of all that is scored or sensed; None if that is too bare to tell episodes apart."""
        scored = np.arange(self.horizon) < np.arange(end - first)[::-1, None]
        errors, travel = self.errors[first:end], self.travel[first:end, : self.horizon]
        cue, belief, features = self.cue[first:end], self.belief[first:end], self.features[first:end]
        known = np.isfinite(errors[:-1, 0])
        varies = any(len(np.unique(column)) > 1 for column in (errors[:-1, 0][known], travel[:-1, 0], cue))
        if known.mean() <= 0.5 or not (varies or belief.any() or features.any()):
            return None
        return digest([errors[scored], travel[scored[:, : travel.shape[1]]], cue, belief, features])

    @cached_property
    def _originals(self) -> np.ndarray:
        """For each episode, the first that is an exact copy of it. Only those that start alike are hashed."""
        ends = self.episode_ends.astype(np.int64)
        firsts = ends - self.lengths
        starts = np.column_stack(
            [self.lengths, self.errors[firsts, 0], self.cue[firsts], self.belief[firsts]]
        )
        alike = first_alike(row.tobytes() for row in starts)
        suspects = np.bincount(alike)[alike] > 1
        spans = zip(firsts, ends, suspects, strict=True)
        return first_alike(self._identity(first, end) if suspect else None for first, end, suspect in spans)

    @property
    def copies(self) -> np.ndarray:
        """Which episodes repeat an earlier one."""
        return self._originals != np.arange(len(self.episode_ends))

    @cached_property
    def digest(self) -> str:
        """A hash of everything but `about`."""
        per_episode = [getattr(self, name).astype(np.int64) for name in ("episode_ends", *PER_EPISODE)]
        return digest([*per_episode, *self.single_precision, np.array([self.tolerance], float)])

    @cached_property
    def single_precision(self) -> tuple[np.ndarray, ...]:
        """The per-step arrays as a kernel reads them, converted once however many worlds replay them."""
        return tuple(np.ascontiguousarray(getattr(self, name), np.float32) for name in PER_STEP)

    def select(self, keep: np.ndarray) -> Traces:
        """The episodes where the (episodes,) mask is true."""
        rows = np.repeat(keep, self.lengths)
        arrays = {name: getattr(self, name)[rows] for name in PER_STEP}
        arrays |= {name: getattr(self, name)[keep] for name in PER_EPISODE}
        replay = self.replay and self.replay.select(np.flatnonzero(rows))
        return Traces(
            np.cumsum(self.lengths[keep]), **arrays, tolerance=self.tolerance, about=self.about, replay=replay
        )

    def save(self, path: str | Path) -> None:
        """Write an `.npz` file that holds no pickle.

        Its entry `header` is the JSON string `{"format": "sensegym-traces", "version": 2, "content": {...}}`.
        `content` has the attributes. An array stands there as `{"$array": "content.errors"}` or the like,
        which names its own entry in the file.
        """
        content = {item.name: getattr(self, item.name) for item in fields(self)}
        write_archive(path, KIND, VERSION, content | {"replay": self.replay and self.replay.to_dict()})

    def __repr__(self) -> str:
        return (
            f"Traces({len(self.episode_ends):,} episodes, {len(self.errors):,} steps, horizon {self.horizon})"
        )


def join_traces(parts: Sequence[Traces]) -> Traces:
    """Lay traces of one model end to end. Each part keeps its splits, and shares no cluster with another."""
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in parts]) for name in (*PER_STEP, "shards")
    }
    clusters = [
        np.unique(part.clusters, return_inverse=True)[1] * len(parts) + n for n, part in enumerate(parts)
    ]
    return Traces(
        np.cumsum(np.concatenate([part.lengths for part in parts])),
        **arrays,
        clusters=np.concatenate(clusters),
        tolerance=parts[0].tolerance,
        about=parts[0].about,
    )


def is_archive(path: Path) -> bool:
    """Whether SenseGym wrote this file, which tells traces from an `.npz` of trajectories."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except OSError, zipfile.BadZipFile:
        return False
    return "header.npy" in names and any(name.startswith("content.") for name in names)


def was_cut_at_gaps(about: Any) -> bool:
    reading = about.get("reading") if isinstance(about, dict) else None
    notes = reading.get("notes") if isinstance(reading, dict) else None
    return isinstance(notes, list) and any(CUT in str(note) for note in notes)


def rejoined(content: dict[str, Any]) -> dict[str, Any]:
    """The fields of `Traces`, with the pieces of each episode joined by a step that no coast can pass."""
    ends, clusters, about = content["episode_ends"].astype(np.int64), content["clusters"], content["about"]
    lengths, goes_on = np.diff(ends, prepend=0), np.append(clusters[1:] == clusters[:-1], False)
    shown = np.insert(np.arange(ends[-1]), ends[goes_on], ends[goes_on] - 1)
    mended = {name: content[name][shown] for name in ("errors", "travel", "cue", "belief", "features")}
    steps_left = (np.repeat(ends, lengths) - 1 - np.arange(ends[-1]))[shown]
    reaches_gap = np.arange(mended["errors"].shape[1]) >= steps_left[:, None]
    mended["errors"] = np.where(
        reaches_gap & np.repeat(goes_on, lengths)[shown, None], np.nan, mended["errors"]
    )
    notes = [note for note in about["reading"]["notes"] if CUT not in str(note)]
    return (
        content
        | mended
        | {
            "episode_ends": (ends + np.cumsum(goes_on))[~goes_on],
            "clusters": clusters[~goes_on],
            "shards": content["shards"][~goes_on],
            "about": about | {"reading": about["reading"] | {"notes": [*notes, MENDED]}},
        }
    )


def load_traces(path: str | Path) -> Traces:
    """Read a trace file.

    Version 0.1.0 cut episodes at each missing reading. Such pieces are joined again, with one missing step.

    Args:
        path: A file from `record_traces` or `Traces.save`.

    Returns:
        The traces.

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> sensegym.Traces(episode_ends=[10], errors=np.ones((10, 4))).save("traces.npz")
        >>> sensegym.load_traces("traces.npz").horizon
        4
    """
    content = read_archive(path, KIND, VERSION)
    try:
        if content.get("replay"):
            content["replay"] = ModelReplay.from_dict(content["replay"])
        traces = Traces(**content)
        return Traces(**rejoined(content)) if was_cut_at_gaps(traces.about) else traces
    except (LookupError, TypeError, SenseGymError) as error:
        raise SenseGymError(f"{path} is damaged: {error}") from error
