"""Read trajectories, whether they come as a path, a table in memory or arrays."""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from sensegym.datasets.choices import AmbiguousLogError, Choices, Options
from sensegym.datasets.distances import Steps
from sensegym.datasets.padding import without_padding
from sensegym.datasets.trajectories import Trajectories, from_arrays
from sensegym.errors import SenseGymError

if TYPE_CHECKING:
    from sensegym.datasets.table import Table


MAX_ANSWERS, MAX_TRIES = 3, 24
MIN_EPISODE_ROWS = 3  # Rows, in the median. A column that splits finer than this is no episode.


class Reader:
    """Reads a table. Where the log is ambiguous, it offers only the answers that it has tried on it."""

    def __init__(self, source: Any, with_actions: bool) -> None:
        self.source, self.with_actions = source, with_actions
        self._tables: dict[tuple[str, ...], Table] = {}
        self._tries = 0
        self._obstacle: SenseGymError | None = None

    def read(self, choices: Choices) -> Trajectories:
        try:
            return self._read(choices)
        except AmbiguousLogError as question:
            answers = [answer for answer, _ in self._answers(question, choices, MAX_ANSWERS)]
            if not answers and self._obstacle:
                raise SenseGymError(f"{question.cause}. Also, {self._obstacle}") from None
            raise AmbiguousLogError(question.cause, answers) from None

    def _read(self, choices: Choices) -> Trajectories:
        import polars as pl  # Slow to import, and arrays do not need it.

        from sensegym.datasets.episodes import trajectories_of
        from sensegym.datasets.files import open_table

        try:
            if choices.topic not in self._tables:
                self._tables = {choices.topic: open_table(self.source, choices)}
            return trajectories_of(self._tables[choices.topic], choices, self.with_actions)
        except (pl.exceptions.PolarsError, csv.Error) as error:
            name = self.source if isinstance(self.source, str | PathLike) else "the table"
            raise SenseGymError(
                f"{name} cannot be read as a table: {str(error).splitlines()[0][:200]}"
            ) from error

    def _answers(
        self, question: AmbiguousLogError, choices: Choices, most: int
    ) -> list[tuple[Options, float]]:
        """Those that work, completed where they raise further questions, each with its roughness."""
        found: list[tuple[Options, float]] = []
        for answer in question.answers:
            found += self._tried(answer, choices) if len(found) < most else []
        if not found and question.last_resort:
            self._tries = min(self._tries, MAX_TRIES - 2)
            return self._tried(question.last_resort, choices)
        options = [answer.items() for answer, _ in found]
        found = [pair for pair in found if not any(pair[0].items() > fewer for fewer in options)]
        if len({answer.get("columns") for answer, _ in found}) == 1 and "topic" not in found[0][0]:
            found.sort(key=lambda pair: pair[1])  # Frames and ids can each pass for the other.
        return found

    def _tried(self, answer: Options, choices: Choices) -> list[tuple[Options, float]]:
        answered = replace(choices, **answer)
        if answered == choices or self._tries >= MAX_TRIES:
            return []
        self._tries += 1
        try:
            data = self._read(answered)
        except AmbiguousLogError as question:
            final = set(answer) - {"columns", "topic"}  # A further question may narrow these two.
            question.answers = [more for more in question.answers if not set(more) & final]
            if set(question.last_resort or ()) & set(answer):
                question.last_resort = None
            return [(answer | more, rough) for more, rough in self._answers(question, answered, 1)]
        except SenseGymError as error:
            self._obstacle = error
            return []
        if np.median(np.diff(data.ends, prepend=0)) < MIN_EPISODE_ROWS and len(data.ends) > 1:
            return []
        scale = Steps(data.values, data.ends).scale
        return [(answer, float(scale[np.isfinite(scale)].sum()))]


def _group_episodes(episodes: list[Any]) -> dict[str, Any]:
    """Episodes that are each a dict of arrays, in the layout of a file with one group per episode."""
    for index, episode in enumerate(episodes):
        if not isinstance(episode, Mapping) or episode.keys() != episodes[0].keys():
            found = list(episode) if isinstance(episode, Mapping) else type(episode).__name__
            raise SenseGymError(
                f"episode {index} must be a dict with the keys {list(episodes[0])}, got {found}"
            )
    return {
        f"episode_{index}/{key}": array
        for index, episode in enumerate(episodes)
        for key, array in episode.items()
    }


def read_trajectories(source: Any, choices: Choices, with_actions: bool) -> Trajectories:
    from sensegym.datasets.independence import with_recordings

    is_table = isinstance(source, str | PathLike) or hasattr(source, "items") or hasattr(source, "lazy")
    if not is_table and isinstance(source, Iterable) and not isinstance(source, np.ndarray):
        source = list(source)
        if is_table := bool(source) and isinstance(source[0], Mapping):
            source = _group_episodes(source)
    if is_table:
        data = Reader(source, with_actions).read(choices)
    elif isinstance(source, Iterable):
        choices.refuse("arrays")
        data = from_arrays(source)
    else:
        raise SenseGymError(f"expected a path, a table or a list of episodes, got {type(source).__name__}")
    with np.errstate(over="ignore", invalid="ignore"):
        return with_recordings(data if data.unpadded else without_padding(data))
