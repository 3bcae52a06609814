"""The parts of a recording that a user has named, and the question that is asked when more must be."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from sensegym.errors import SenseGymError

# Columns by name, or by number from 1.
Names = str | int | Sequence[str | int] | None
Options = dict[str, tuple[str, ...]]  # Fields of `Choices`.
NONE = ("none",)


def _words(names: Names) -> tuple[str, ...]:
    if names is None:
        return ()
    return (
        (str(names),) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(map(str, names))
    )


@dataclass(frozen=True)
class Choices:
    """The columns that a user has named. The rest are found by their names."""

    columns: tuple[str, ...] = ()
    episode: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    angles: tuple[str, ...] = ()
    topic: tuple[str, ...] = ()
    ground_truth: tuple[str, ...] = ()
    free_keys: tuple[str, ...] = ()

    @classmethod
    def of(cls, *positional: Names, **keywords: Names) -> Choices:
        """Take each field as one name or number, a sequence of them, or None."""
        return cls(*map(_words, positional), **{option: _words(names) for option, names in keywords.items()})

    def refuse(self, source: str) -> None:
        if named := [name for name, value in vars(self).items() if value]:
            raise SenseGymError(f"{named[0]} names a part of a table, and does not apply to {source}")


def as_flags(options: Mapping[str, Sequence[str]]) -> str:
    """As a shell needs them typed."""
    words = []
    for name, values in options.items():
        dashed = len(values) == 1 and values[0].startswith("-")
        words += [f"--{name}={values[0]}"] if dashed else [f"--{name}", *values]
    return shlex.join(words)


class AmbiguousLogError(SenseGymError):
    """A recording cannot be read until the user says more. Each of the `answers` is one way to."""

    def __init__(
        self, cause: str, answers: Sequence[Options] = (), last_resort: Options | None = None
    ) -> None:
        super().__init__(cause)
        self.cause, self.answers, self.last_resort = cause, list(answers), last_resort

    def __str__(self) -> str:
        ways = ", or ".join(map(as_flags, self.answers))
        return f"{self.cause}. Pass {ways}" if ways else self.cause
