"""Files that are written whole or not at all, and a versioned archive of plain data with no pickle in it."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block ends without an error."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_whole(path: str | Path, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def check_header(path: str | Path, header: dict[str, Any], kind: str, version: int) -> None:
    """Refuse a file whose `format` is not `kind`, or whose `version` is later than this one."""
    if header["format"] != kind:
        raise SenseGymError(f"{path} is a {header['format']!s:.60} file, not a {kind} file")
    if header["version"] > version:
        raise SenseGymError(f"{path} has format version {header['version']}; upgrade SenseGym to read it")


def write_archive(path: str | Path, kind: str, version: int, content: dict[str, Any]) -> None:
    """Save plain data as an `.npz` without pickle. The file is written whole or not at all.

    Its member `header` is JSON with the keys `format`, `version` and `content`. In the content, each array is
    replaced by `{"$array": its member's name}`, and each tuple by `{"$tuple": its items}`.

    Args:
        path: The file to write.
        kind: Your name for the format.
        version: The format's version.
        content: Arrays, numbers, strings and None, in any nest of lists, tuples and string-keyed dicts.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import read_archive, write_archive
        >>> write_archive("weights.npz", "my-weights", 1, {"gains": np.ones(2), "bias": 0.5})
        >>> read_archive("weights.npz", "my-weights", 1)
        {'gains': array([1., 1.]), 'bias': 0.5}
    """
    arrays: dict[str, Any] = {}

    def encode(value: Any, where: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            name = where if where not in arrays else f"{where}#{len(arrays)}"
            arrays[name] = value
            return {"$array": name}
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: encode(item, f"{where}.{key}") for key, item in value.items()}
        if type(value) in (list, tuple):
            items = [encode(item, f"{where}.{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if value is None or isinstance(value, int | float | str):
            return value
        raise SenseGymError(
            f"cannot save {where.rpartition('.')[2]!r}, a {type(value).__name__}: only arrays, numbers, "
            "strings, and lists and string-keyed dicts of these can be saved"
        )

    header = json.dumps({"format": kind, "version": version, "content": encode(content, "content")})
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, header=np.array(header), **arrays)


def read_archive(path: str | Path, kind: str, version: int) -> dict[str, Any]:
    """Read what `write_archive` wrote. A damaged file is refused.

    Args:
        path: The file to read.
        kind: The format that it must have.
        version: The latest version to accept.

    Returns:
        The content.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import read_archive, write_archive
        >>> write_archive("weights.npz", "my-weights", 1, {"gains": np.ones(2), "bias": 0.5})
        >>> read_archive("weights.npz", "my-weights", 1)
        {'gains': array([1., 1.]), 'bias': 0.5}
    """
    if not Path(path).is_file():
        raise SenseGymError(f"{path} is not a file")

    def member(name: str) -> Any:
        # Read whole, so that the checksum is tested before numpy trusts a shape.
        return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")))[()]

    def decode(value: dict[str, Any]) -> Any:
        if "$array" in value:
            return member(value["$array"])
        return tuple(value["$tuple"]) if "$tuple" in value else value

    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(member("header"), object_hook=decode)
            check_header(path, header, kind, version)
            return header["content"]
        except MemoryError, SenseGymError:
            raise
        except Exception as error:  # Damage raises errors of a dozen kinds in zipfile and its codecs.
            raise SenseGymError(f"{path} is damaged, or is not a {kind} file") from error
