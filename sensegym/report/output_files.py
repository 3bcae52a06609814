"""Output paths for commands, chosen so that no run overwrites the results of a different run."""

import filecmp
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from sensegym.errors import SenseGymError
from sensegym.storage import write_whole


def save_outputs(directory: Path, writers: Mapping[str, Callable[[Path], object]]) -> list[Path]:
    """Write one run's files in `directory`, and return their paths in the order of `writers`.

    Each key of `writers` is a file name with a `{}`. That is replaced by the first of "", "-2", "-3", ... at
    which no existing file has different content, so a rerun with the same results keeps its names.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=".") as staging_directory:
        staged_paths = [Path(staging_directory, name.format("")) for name in writers]
        for write, staged in zip(writers.values(), staged_paths, strict=True):
            write(staged)
        with FileLock(directory / ".outputs.lock"):
            for number in itertools.count(1):
                suffix = f"-{number}" if number > 1 else ""
                targets = {
                    staged: directory / name.format(suffix)
                    for staged, name in zip(staged_paths, writers, strict=True)
                }
                if not any(_has_other_content(path, staged) for staged, path in targets.items()):
                    break
            return [staged.replace(path) for staged, path in targets.items()]


def _has_other_content(path: Path, staged: Path) -> bool:
    return path.is_file() and not filecmp.cmp(path, staged, shallow=False)


@contextmanager
def claim_outputs(paths: Sequence[Path], arguments: Mapping[str, Any], replace: bool) -> Iterator[None]:
    """Reserve `paths` for a run with these `arguments`. This is for files that are loaded by a fixed name.

    The arguments are recorded in a hidden file beside each path. Unless `replace` is set, an existing file
    that has no record, or one of other arguments, is refused before any work is done.
    """
    record = json.dumps(arguments, sort_keys=True)
    record_paths = {path: path.with_name(f".{path.name}.run") for path in paths}
    with ExitStack() as locks:
        for path, record_path in record_paths.items():
            locks.enter_context(FileLock(path.with_name(f".{path.name}.lock"), blocking=False))
            is_same_run = record_path.is_file() and record_path.read_text("utf-8") == record
            if path.exists() and not (is_same_run or replace):
                raise SenseGymError(
                    f"{path} is the result of another run; choose another --out, or pass --replace"
                )
        for record_path in record_paths.values():
            write_whole(record_path, record)
        yield
