"""Find and import the files of `agents/`, `baselines/`, `eval/` and `leaderboard/`, or a user's own."""

import hashlib
import importlib.util
import site
import sys
import sysconfig
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from sensegym.errors import SenseGymError

PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel carries the outer directories inside the package; a checkout has them beside it.
_WHEEL_ROOT = PACKAGE_DIRECTORY / "_bundled"
ROOT = _WHEEL_ROOT if _WHEEL_ROOT.is_dir() else PACKAGE_DIRECTORY.parent
__path__ = [str(ROOT)]  # So `baselines/uniform.py` is `sensegym.bundled.baselines.uniform`.
FILE_MODULE = f"{__name__}.file:"  # The prefix of any other file's module name.

_added_directories: set[Path] = set()  # What `import_file` has added to `sys.path`.


def named_files(directory: str) -> dict[str, Path]:
    """The Python files of a bundled directory by public name: `mb_eig.py` is `mb-eig`."""
    return {path.stem.replace("_", "-"): path for path in sorted((ROOT / directory).glob("[!_]*.py"))}


def compute_module_name(path: Path) -> str:
    """The module name of a file that is not bundled: a hash of its path, "@", and a hash of its text."""
    path_hash = hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    return f"{FILE_MODULE}{path_hash}@{hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"


def _execute_file(path: Path, module: ModuleType) -> None:
    """Run the file in `module`. It may import the modules in its own directory."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
        _added_directories.add(path.parent)
    code = compile(path.read_bytes(), path, "exec")  # Cached bytecode misses an edit within one second.
    exec(code, vars(module))
    for name in code.co_names:  # Python keeps one module of a name, and says nothing.
        used = Path(getattr(sys.modules.get(name), "__file__", None) or path)
        if used.parent in _added_directories - {path.parent} and path.with_name(used.name).exists():
            raise SenseGymError(f"the module {name!r} beside {path} is hidden by {used}; rename one of them")


def import_file(path: str | Path) -> ModuleType:
    """Import a `.py` file. One that is not bundled is imported again once its text has changed."""
    path = Path(path).resolve()
    if path.suffix != ".py" or not path.is_file():
        raise SenseGymError(f"{path} is not a Python file" if path.exists() else f"{path} does not exist")
    if path.parent in (ROOT.resolve() / "baselines", ROOT.resolve() / "agents") and "." not in path.stem:
        return importlib.import_module(f"{__name__}.{path.parent.name}.{path.stem}")
    name = compute_module_name(path)
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None  # Every `.py` file has a loader.
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            _execute_file(path, module)
        except BaseException as error:
            del sys.modules[name]
            error.add_note(f"while importing {path}")
            raise
        cloudpickle.register_pickle_by_value(module)  # No other process can import this name.
    return sys.modules[name]


def origin(defined: Any) -> Any:
    """What a definition shares with itself run again, as in a notebook or an edited file."""
    if not hasattr(defined, "__qualname__"):
        return defined
    return defined.__module__.partition("@")[0], defined.__qualname__


@cache
def _libraries() -> tuple[Path, ...]:
    directories = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return PACKAGE_DIRECTORY, *map(Path, directories)


def is_users_file(path: Path) -> bool:
    """Whether it lies outside SenseGym, Python and the installed libraries."""
    return path.is_absolute() and not any(map(path.is_relative_to, _libraries()))


def users_line(error: BaseException) -> traceback.FrameSummary | None:
    """The last line that an exception passed in a user's file."""
    if line := getattr(error, "worker_line", None):  # A traceback does not pickle, so a worker sets this.
        return traceback.FrameSummary(*line)
    if isinstance(error, SyntaxError) and error.filename and is_users_file(Path(error.filename)):
        return traceback.FrameSummary(error.filename, error.lineno, "<module>")
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, ModuleNotFoundError):  # Skip the stub that hides this module from an entry.
        frames = [frame for frame in frames if Path(frame.filename).stem != error.name]
    return next((frame for frame in reversed(frames) if is_users_file(Path(frame.filename))), None)


def describe_error(error: BaseException) -> str:
    """One line on an exception, with the user's line that it came from."""
    if isinstance(error, SenseGymError):
        return str(error)
    line = users_line(error)
    place = f" at {Path(line.filename).name}:{line.lineno} in {line.name}" if line else ""
    kind = "ran out of memory" if isinstance(error, MemoryError) else f"raised {type(error).__name__}"
    return f"it {kind}{place}: {error}".removesuffix(": ")
