"""When, with which code and on what machine a run was made."""

import json
import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from importlib.metadata import distribution, version

from llvmlite.binding import get_host_cpu_name  # type: ignore[import-untyped]

import sensegym
from sensegym.bundled import ROOT
from sensegym.errors import SenseGymError

LIBRARIES = ("numpy", "scipy", "numba", "mujoco", "gymnasium")
SCORING_DIRECTORIES = ("sensegym", "agents", "baselines", "eval")


def this_machine() -> dict[str, str]:
    """What decides the last bits of a result."""
    return {
        "sensegym": sensegym.__version__,
        "python": platform.python_version(),
        **{library: version(library) for library in LIBRARIES},
        "system": " ".join(filter(None, [platform.system(), platform.machine(), *platform.libc_ver()])),
        "processor": get_host_cpu_name(),
    }


def today() -> str:
    return datetime.now(UTC).date().isoformat()


def _git(*arguments: str) -> str:
    return subprocess.check_output(
        ["git", *arguments], cwd=ROOT, stderr=subprocess.DEVNULL, text=True
    ).strip()


def this_commit() -> str | None:
    """SenseGym's commit, in a clone or where pip installed it from one. An edited clone has none."""
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            edited = _git("status", "--porcelain", "--untracked-files=no", "--", *SCORING_DIRECTORIES)
            return None if edited else _git("rev-parse", "HEAD")
    origin = json.loads(distribution("sensegym").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")


def check_provenance(date: str | None, commit: str | None) -> None:
    """Both come from strangers' files, and end up in pages and links."""
    for kind, text, form in (("date", date, r"\d{4}-\d\d-\d\d"), ("commit", commit, "[0-9a-f]{40,64}")):
        if text is not None and not re.fullmatch(form, text, re.ASCII):
            raise SenseGymError(f"its {kind} is malformed")
    if date and date > (datetime.now(UTC) + timedelta(days=1)).date().isoformat():
        raise SenseGymError(f"its date, {date}, is yet to come")
