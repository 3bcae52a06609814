"""Turn a question about a log into commands that can be pasted."""

import inspect
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sensegym.datasets.choices import AmbiguousLogError, Options, as_flags


def _typed(value: Any) -> tuple[str, ...]:
    return () if value is True else tuple(map(str, value if isinstance(value, tuple) else [value]))


@contextmanager
def offering_commands(name: str, command: Callable[..., None], arguments: dict[str, Any]) -> Iterator[None]:
    """`arguments` are those that `command` got. Its first is the file."""
    try:
        yield
    except AmbiguousLogError as question:
        file, *parameters = inspect.signature(command).parameters.values()
        given: Options = {
            each.name.replace("_", "-"): _typed(arguments[each.name])
            for each in parameters
            if arguments[each.name] != each.default
        }
        path = str(arguments[file.name])
        start = shlex.join(["sensegym", name, "./" * path.startswith("-") + path])
        lines = [f"  {start} {as_flags(given | answer)}" for answer in question.answers]
        lead = {0: "", 1: ". If this is right, run:"}.get(len(lines), ". Run the one that is right:")
        sys.exit("\n".join([f"sensegym: {' '.join(question.cause.split())}{lead}", *lines]))
