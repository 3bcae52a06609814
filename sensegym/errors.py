"""Errors that name a user's mistake, and the checks that raise them."""

import importlib
import math
import shlex
import subprocess
import sys
from collections.abc import Iterable
from numbers import Integral, Real
from types import ModuleType

# SenseGym is not on PyPI, so an install command names the packages of an extra in pyproject.toml.
EXTRA_PACKAGES = {
    "learn": ("stable-baselines3", "torch"),
    "logs": ("fastexcel", "h5py", "mcap", "rosbags", "zarr"),
    "cluster": ("dask", "distributed"),
}


class SenseGymError(ValueError):
    """Bad input. It is a `ValueError`, and the command line prints its message alone.

    Examples:
        >>> import sensegym
        >>> sensegym.evaluate("uniform", "SenseGym/Linear-Coast-v0", budget=2)
        Traceback (most recent call last):
        sensegym.errors.SenseGymError: ...budget...
    """


class NoCertificateError(SenseGymError):
    """Nothing could be certified: there are too few episodes, or the scheduler fails the level.

    Examples:
        >>> import sensegym
        >>> sensegym.calibrate("uniform", "SenseGym/Linear-Coast-v0", alpha=0.1, episodes=5)
        Traceback (most recent call last):
        sensegym.errors.NoCertificateError: ...
    """


class MissingDependencyError(SenseGymError, ImportError):
    """An optional package or system library is not installed."""


def check_range(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """Refuse a setting unless it is a finite number from `low` to `high`.

    Args:
        name: What the message calls the setting.
        value: The value to check.
        low: The least value allowed.
        high: The greatest value allowed.

    Returns:
        The value, as a float.

    Examples:
        >>> from sensegym.toolkit import check_range
        >>> check_range("decay", 2, 0, 1)
        Traceback (most recent call last):
        sensegym.errors.SenseGymError: decay must be a number in [0, 1], got 2
    """
    if not (isinstance(value, Real) and math.isfinite(value) and low <= value <= high):
        limits = f"in [{low:g}, {high:g}]" if high < math.inf else f"of at least {low:g}"
        expected = "a finite number" if (low, high) == (-math.inf, math.inf) else f"a number {limits}"
        raise SenseGymError(f"{name} must be {expected}, got {value!r}")
    return float(value)


def check_positive(name: str, value: float) -> float:
    """Refuse a setting unless it is a finite number above 0.

    Args:
        name: What the message calls the setting.
        value: The value to check.

    Returns:
        The value, as a float.

    Examples:
        >>> from sensegym.toolkit import check_positive
        >>> check_positive("rate", 0)
        Traceback (most recent call last):
        sensegym.errors.SenseGymError: rate must be a positive number, got 0
    """
    if not (isinstance(value, Real) and 0 < value < math.inf):
        raise SenseGymError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def check_level(name: str, value: float) -> float:
    """Refuse a setting unless it is a number strictly between 0 and 1.

    Args:
        name: What the message calls the setting.
        value: The value to check.

    Returns:
        The value, as a float.

    Examples:
        >>> from sensegym.toolkit import check_level
        >>> check_level("alpha", 1)
        Traceback (most recent call last):
        sensegym.errors.SenseGymError: alpha must be strictly between 0 and 1, got 1
    """
    if not (isinstance(value, Real) and 0 < value < 1):
        raise SenseGymError(f"{name} must be strictly between 0 and 1, got {value!r}")
    return float(value)


def check_count(name: str, value: int, least: int = 1) -> int:
    """Refuse a setting unless it is a whole number of at least `least`.

    Args:
        name: What the message calls the setting.
        value: The value to check.
        least: The least value allowed.

    Returns:
        The value, as an int.

    Examples:
        >>> from sensegym.toolkit import check_count
        >>> check_count("bins", 2.5)
        Traceback (most recent call last):
        sensegym.errors.SenseGymError: bins must be a whole number of at least 1, got 2.5
    """
    if not (isinstance(value, Integral) and value >= least):
        raise SenseGymError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def check_choice(kind: str, name: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if name not in choices:
        raise SenseGymError(f"unknown {kind} {name!r}; the choices are {', '.join(choices)}")
    return name


def format_pip_command(*arguments: str) -> str:
    """The shell command that installs into this interpreter's environment, from any directory."""
    command = [sys.executable, "-m", "pip", "install", *arguments]
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that needs one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        unavailable = ["h5py"] if sys.version_info >= (3, 15) else []
        if module in unavailable:
            raise MissingDependencyError(
                "HDF5 needs h5py, which has no wheel for Python 3.15 or later: use Python 3.14 for this file"
            ) from error
        command = format_pip_command(*(name for name in EXTRA_PACKAGES[extra] if name not in unavailable))
        raise MissingDependencyError(
            f"this needs {error.name}: install the '{extra}' extra ({command})"
        ) from error
