"""Make a process import only what a plain install of SenseGym has, as a verifier's does."""

import sys
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution, distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sensegym.bundled import ROOT

BUILD_SETTINGS = "_sysconfigdata"  # Part of Python, under a name that depends on the system.
MISSING_MODULE = 'raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)'


def top_level(paths: Iterable[str]) -> set[str]:
    """The modules that these relative paths make."""
    return {path.partition("/")[0].partition(".")[0] for path in paths}


def _own_requirements() -> list[str]:
    """What pip noted of a clone goes stale with the next pull, so there the project's own file counts."""
    if (path := ROOT / "pyproject.toml").exists():
        return tomllib.loads(path.read_text("utf-8"))["project"]["dependencies"]
    return requires("sensegym") or []


def _needed(requirements: Iterable[str], extra: str) -> set[tuple[str, str]]:
    """Those that apply on this system, each as a name and one of its extras, or none."""
    return {
        (canonicalize_name(each.name), requested_extra)
        for each in map(Requirement, requirements)
        if not each.marker or each.marker.evaluate({"extra": extra})
        for requested_extra in ("", *each.extras)
    }


@cache
def plain_modules() -> frozenset[str]:
    """The top-level modules of Python, of SenseGym, and of all that it requires without any extra."""
    modules, seen = {"sensegym", *sys.stdlib_module_names}, set()
    waiting = _needed(_own_requirements(), "")
    while waiting:
        name, extra = waiting.pop()
        seen.add((name, extra))
        with suppress(PackageNotFoundError):
            found = distribution(name)
            for listing in ("RECORD", "top_level.txt"):
                modules |= top_level((found.read_text(listing) or "").splitlines())
            waiting |= _needed(found.requires or (), extra) - seen
    return frozenset(modules)


def hide_other_modules(allowed: frozenset[str], directory: Path) -> None:
    """Make importing any top-level module outside `allowed` raise, as it would if it were not installed.

    Each is shadowed by a file in `directory`, which goes first on `sys.path`.
    """
    installed = top_level(path.name for entry in sys.path for path in Path(entry).glob("*"))
    for found in distributions():  # An editable install need not be on `sys.path`.
        installed.update((found.read_text("top_level.txt") or "").split())
    directory.mkdir()
    for name in installed - allowed:
        if name.isidentifier() and not name.startswith(BUILD_SETTINGS):
            (directory / f"{name}.py").write_text(MISSING_MODULE)
    sys.path.insert(0, str(directory))
