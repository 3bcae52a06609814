"""Finished jobs kept on disk, so that an interrupted run resumes and a changed one does not."""

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from sensegym.bundled import PACKAGE_DIRECTORY, ROOT, is_users_file
from sensegym.core.records import Episodes
from sensegym.errors import SenseGymError
from sensegym.evaluation.scoring import Result, restore_result
from sensegym.evaluation.sweep_certificates import Cheapest
from sensegym.storage import read_archive, write_archive

FORMAT = "sensegym-job"
VERSION = 1
CODE_SUFFIXES = (".py", ".pyc", ".nbi", ".nbc")  # A job's key covers its code. The last two are numba's.

_input_stamps: ContextVar[dict[str, str] | None] = ContextVar("input_stamps", default=None)


def _result(fields: dict[str, Any]) -> Result:
    return restore_result(fields, Episodes(**fields["per_episode"]))


@dataclass(frozen=True)
class Outcome:
    """What a job came to: one result or certificate per task and budget, or why there are none."""

    results: list[Result] = field(default_factory=list)
    failure: str | None = None
    certificates: list[Cheapest] = field(default_factory=list)
    input_stamps: dict[str, str] = field(default_factory=dict, compare=False)  # From `record_inputs`.

    @classmethod
    def joined(cls, outcomes: Sequence[Outcome]) -> Outcome:
        """All of their results and certificates, and the first failure."""
        return cls(
            [result for outcome in outcomes for result in outcome.results],
            failure=next((outcome.failure for outcome in outcomes if outcome.failure), None),
            certificates=[each for outcome in outcomes for each in outcome.certificates],
        )

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Outcome:
        certificates = [
            Cheapest(**fields | {"result": fields["result"] and _result(fields["result"])})
            for fields in content["certificates"]
        ]
        return cls([*map(_result, content["results"])], None, certificates, content["input_stamps"])


def file_stamp(path: str) -> str:
    try:
        status = Path(path).stat()
    except OSError:
        return "absent"
    if not status.st_size:  # The files of /proc have no size, and no stable time.
        return "empty"
    return f"{status.st_size} bytes at {status.st_mtime_ns}"


def _record_open_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (stamps := _input_stamps.get()) is None:
        return
    file, _, flags = arguments
    if isinstance(file, int) or flags & (os.O_WRONLY | os.O_CREAT):
        return
    path = Path(os.fsdecode(file))
    if path.suffix not in CODE_SUFFIXES and is_users_file(path.absolute()):
        stamps.setdefault(str(path), file_stamp(str(path)))


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open_event)


@contextmanager
def record_inputs(stamps: dict[str, str]) -> Iterator[None]:
    """Add to `stamps` each of the user's data files that Python opens for reading, as it is at that time."""
    _install_audit_hook()
    with _input_stamps.set(stamps):
        yield


def _code_files() -> Iterator[tuple[str, str]]:
    """The path of each file of the package and the shipped schedulers, and its name within its directory."""
    for directory in (PACKAGE_DIRECTORY, ROOT / "baselines", ROOT / "agents"):
        paths = []
        for parent, children, files in os.walk(directory):
            children[:] = set(children) - {"__pycache__", "_bundled"}
            paths += [f"{parent}/{file}".replace(os.sep, "/") for file in files]
        yield from ((path, path.removeprefix(f"{directory.as_posix()}/")) for path in sorted(paths))


def code_stamps() -> dict[str, str]:
    """While these stay the same, so does `code_digest`, which has to read every file."""
    return {path: file_stamp(path) for path, _ in _code_files()}


def code_digest() -> str:
    """A hash of the package and the shipped schedulers, the same in a wheel as in any system's clone."""
    digest = hashlib.sha256()
    for path, name in _code_files():
        if Path(path).is_file():  # An editor's lock may be a link to nowhere.
            content = Path(path).read_bytes().replace(b"\r\n", b"\n")
            digest.update(name.encode() + hashlib.sha256(content).digest())
    return digest.hexdigest()


class Checkpoints:
    """A job's file is named by a hash of its key, the package's code and the installed libraries."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._stamps, self._code = code_stamps(), code_digest()
        installed = {found.name for entry in sys.path for found in Path(entry).glob("*.dist-info")}
        self._setting = repr((self._code, sys.version, sorted(installed)))

    def _path(self, key: str) -> Path:
        return self.directory / f"{hashlib.sha256((self._setting + key).encode()).hexdigest()[:32]}.npz"

    def load(self, key: str) -> Outcome | None:
        try:
            outcome = Outcome.from_dict(read_archive(self._path(key), FORMAT, VERSION))
        except SenseGymError:
            return None
        is_current = all(file_stamp(path) == stamp for path, stamp in outcome.input_stamps.items())
        return outcome if is_current else None

    def save(self, key: str, outcome: Outcome) -> None:
        # If the code has changed, the job may have run either version.
        if code_stamps() == self._stamps or code_digest() == self._code:
            write_archive(self._path(key), FORMAT, VERSION, asdict(outcome))

    def discard(self, keys: list[str]) -> None:
        for key in keys:
            self._path(key).unlink(missing_ok=True)
        with suppress(OSError):  # Another run has jobs in it.
            self.directory.rmdir()
