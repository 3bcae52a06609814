"""Files of named arrays, each through its own library. An array is read only when it is used."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError, import_extra

EXTRA = "logs"
ZARR_ARRAY = (".zarray", "zarr.json")


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Store:
    names: Callable[[], list[str]]  # Paths, joined by "/".
    get: Callable[[str], Stored | None]  # None for what is no array. It raises if the array is unreadable.


Opener = Callable[[], AbstractContextManager[Store]]


@contextmanager
def blaming(name: Any) -> Iterator[None]:
    """Each library has errors of its own for a damaged file."""
    try:
        yield
    except SenseGymError, MemoryError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise SenseGymError(f"{name} is damaged, or cannot be read ({cause})") from error


def _stored(array: Any) -> Stored:
    return Stored(array.shape or (), np.dtype(array.dtype), lambda: array[...])


def in_memory(columns: Mapping[Any, Any]) -> AbstractContextManager[Store]:
    keys = {str(key): key for key in columns}
    return nullcontext(Store(lambda: list(keys), lambda name: _stored(np.asarray(columns[keys[name]]))))


def open_npy(path: Path) -> AbstractContextManager[Store]:
    return in_memory({"array": np.load(path, mmap_mode="r", allow_pickle=False)})


@contextmanager
def open_npz(path: Path) -> Iterator[Store]:
    def get(name: str) -> Stored:
        with archive.open(f"{name}.npy") as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, _, dtype = header(file)
        if dtype.hasobject:
            raise SenseGymError(f"{path}: {name} holds pickled objects, which are never loaded")
        return Stored(shape, dtype, lambda: np.lib.format.read_array(archive.open(f"{name}.npy")))

    with zipfile.ZipFile(path) as archive:
        yield Store(lambda: [name[:-4] for name in archive.namelist() if name.endswith(".npy")], get)


@contextmanager
def open_hdf5(path: Path) -> Iterator[Store]:
    h5py = import_extra("h5py", EXTRA)

    def names() -> list[str]:
        found: list[bytes] = []
        file.id.links.visit(found.append)
        return [name.decode() for name in found]

    def get(name: str) -> Stored | None:
        return _stored(node) if isinstance(node := file[name], h5py.Dataset) else None

    with h5py.File(path, "r") as file:
        yield Store(names, get)


@contextmanager
def open_zarr(path: Path) -> Iterator[Store]:
    zarr = import_extra("zarr", EXTRA)
    if path.is_dir():
        store = zarr.storage.LocalStore(path, read_only=True)
        files = [file.relative_to(path).as_posix() for name in ZARR_ARRAY for file in path.rglob(name)]
    else:
        store = zarr.storage.ZipStore(path, mode="r")
        with zipfile.ZipFile(path) as archive:
            files = [name for name in archive.namelist() if PurePosixPath(name).name in ZARR_ARRAY]
    # Groups are not asked for their members, as one array in an unknown codec would fail them all.
    folders = [file.rpartition("/")[0] for file in sorted(files)]
    paths = {folder.rpartition(".zarr/")[2] or "array": folder for folder in folders}

    def get(name: str) -> Stored | None:
        node = zarr.open(store, path=paths[name], mode="r")
        if not isinstance(node, zarr.Array):
            return None
        codecs = [value for key, value in node.metadata.to_dict().items() if key != "attributes"]
        if "pickle" in repr(codecs).lower():
            raise SenseGymError(f"{path}: {name} holds pickled objects, which are never loaded")
        return _stored(node)

    with closing(store) if paths else nullcontext():
        yield Store(lambda: list(paths), get)
