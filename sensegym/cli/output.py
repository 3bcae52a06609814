"""Results go to standard output, as tables or as JSON; progress and stray prints go to standard error."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import RenderableType

from sensegym.report.progress import spinner
from sensegym.report.tables import make_console


def emit(as_json: bool, payload: Any, *blocks: RenderableType) -> None:
    """Print `payload` as JSON, or else the tables and lines in `blocks`."""
    if as_json:
        print(json.dumps(payload, indent=2, allow_nan=False))
        return
    console = make_console()
    for block in blocks:
        console.print(block)


@contextmanager
def working(description: str) -> Iterator[None]:
    """Show a spinner, and keep whatever a user's code prints off standard output."""
    with spinner(description), redirect_stdout(sys.stderr):
        yield
