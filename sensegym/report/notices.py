"""Warnings from code that runs again and again."""

import logging
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

CLAIM_FILE = "SENSEGYM_NOTICE_FILE"  # The variable that names a file, which only one process can create.


@cache
def warn_once(message: str) -> None:
    logging.getLogger("sensegym").warning(message)


@contextmanager
def shared_notice() -> Iterator[None]:
    """Let this process and all that it starts agree on which of them gives a notice."""
    with suppress(FileNotFoundError):  # No folder is writable.
        os.environ[CLAIM_FILE] = str(Path(tempfile.gettempdir(), f"sensegym-notice-{os.urandom(16).hex()}"))
    try:
        yield
    finally:
        if claim := os.environ.pop(CLAIM_FILE, None):
            Path(claim).unlink(missing_ok=True)


def claim_notice() -> bool:
    """Within `shared_notice`, whether this is the first to ask. Elsewhere, whether this is no worker."""
    if CLAIM_FILE not in os.environ:
        return multiprocessing.parent_process() is None
    try:
        Path(os.environ[CLAIM_FILE]).touch(exist_ok=False)
    except OSError:
        return False
    return True
