"""Progress of long work, on standard error."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, SpinnerColumn
from rich.status import Status

LOG_SECONDS = 10


@dataclass
class _Shown:
    """Two displays at once would draw over each other."""

    spinner: Status | None = None
    counting: bool = False


_shown = _Shown()


def notify(message: str) -> None:
    """Write one line about the progress of the work. It appears above an active bar or spinner."""
    print(message, file=sys.stderr)


@contextmanager
def spinner(description: str) -> Iterator[None]:
    """For work of unknown length. It gives way to a bar."""
    if _shown.spinner or _shown.counting:
        yield
        return
    try:
        with Console(stderr=True).status(escape(description)) as _shown.spinner:
            yield
    finally:
        _shown.spinner = None


def _with_bar[Item](
    items: Iterable[Item], description: str, total: int | None, console: Console
) -> Iterator[Item]:
    columns = SpinnerColumn(), *Progress.get_default_columns()
    if paused := _shown.spinner:
        paused.stop()
    try:
        # What the work prints to a file or a pipe must not be diverted to the terminal.
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=Console().is_terminal
        ) as bar:
            yield from bar.track(items, total, description=escape(description))
    finally:
        if paused and paused is _shown.spinner:
            paused.start()


def _with_lines[Item](items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > LOG_SECONDS:
            notify(f"{description}: {done}{f' of {total}' if total else ''}")
            last = time.monotonic()


def progress[Item](
    items: Iterable[Item],
    description: str,
    total: int | None = None,
    logged: bool = True,
    announce: bool = False,
) -> Iterator[Item]:
    """Yield `items`, with a progress bar in a terminal or a notebook. A nested call shows nothing.

    In a log it writes a line every `LOG_SECONDS` if `logged`, and `description` at the start if `announce`.
    """
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    if _shown.counting or not (live or logged):
        yield from items
        return
    if announce and not live:
        notify(description)
    _shown.counting, total = True, len(items) if isinstance(items, Sized) else total
    try:
        if live:
            yield from _with_bar(items, description, total, console)
        else:
            yield from _with_lines(items, description, total)
    finally:
        _shown.counting = False
