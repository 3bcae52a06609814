"""Run a submission in a process of its own, under limits. It guards against mistakes, and is no sandbox."""

import json
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import joblib
import numpy as np
import psutil

from sensegym.board import child
from sensegym.board.entry import read_entry
from sensegym.board.fresh import Fresh
from sensegym.board.plain_install import plain_modules
from sensegym.board.submission import CLAIRVOYANT, Submission
from sensegym.errors import SenseGymError, check_positive
from sensegym.evaluation.checkpoints import Outcome
from sensegym.evaluation.jobs import THREAD_COUNT_VARIABLES, Runner
from sensegym.evaluation.protocol import AnyCell, CertificateCell, Protocol
from sensegym.storage import read_archive

SHORT_TIMEOUT_SECONDS, LONG_TIMEOUT_SECONDS = 120.0, 900.0
SLOW_FACTOR = 3  # On the protocol's slow tasks.
POLL_SECONDS = 0.05
LIMIT_CHECK_SECONDS = 0.5  # Listing child processes reads every process of the machine.
STDERR_DESCRIPTOR = 2
EXTRA_ADVICE = re.compile(r": install the '\w+' extra \(.*?\)")  # It would not help an entry.
IMPORT_ADVICE = (
    "; besides its own package and the .py files in its weight_files, a submission may import only what a "
    "plain install of SenseGym has; a torch network enters as exported weights (see SUBMITTING.md)"
)


def _select_kernel_variables() -> dict[str, str]:
    """Hold OpenBLAS and numpy to AVX2 where there is more. Training amplifies another kernel's rounding."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    found = extensions.get("found", [])
    if "X86_V3" not in found:
        return {}
    wider_extensions = " ".join(name for name in found + extensions.get("not found", []) if name != "X86_V3")
    return {"OPENBLAS_CORETYPE": "Haswell", "NPY_DISABLE_CPU_FEATURES": wider_extensions}


# Sums come out the same on any number of cores, sets iterate in one order, and text is UTF-8.
REPEATABLE = dict.fromkeys((*THREAD_COUNT_VARIABLES, "PYTHONHASHSEED", "PYTHONUTF8"), "1")
REPEATABLE |= _select_kernel_variables()


@dataclass(frozen=True)
class Limits:
    """Resident memory, and seconds for each stage. By default only a full run's scoring gets longer."""

    gigabytes: float = math.inf
    seconds: float | None = None
    quick: bool = False
    slow: bool = False

    def __post_init__(self) -> None:
        if self.gigabytes != math.inf:
            check_positive("the memory limit", self.gigabytes)
        if self.seconds is not None:
            check_positive("the time limit", self.seconds)

    def seconds_for(self, scoring: bool) -> float:
        usual = LONG_TIMEOUT_SECONDS if scoring and not self.quick else SHORT_TIMEOUT_SECONDS
        return self.seconds or usual * (SLOW_FACTOR if self.slow else 1)


def _read_stage(directory: Path) -> tuple[str, bool]:
    path = directory / "stages"
    whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return tuple(json.loads(whole_lines[-1])) if whole_lines else ("while loading", False)


def _list_process_tree(process: psutil.Popen) -> list[psutil.Process]:
    """The process and all that it started. In a Windows venv, it is only a launcher."""
    return [*process.children(recursive=True), process]


def _supervise(
    process: psutil.Popen, directory: Path, limits: Limits, cancelled: threading.Event
) -> str | None:
    """Wait for the process to end, or else return the reason to stop it."""
    stage = _read_stage(directory)
    stage_start = last_check = time.monotonic()
    while process.poll() is None:
        if cancelled.wait(POLL_SECONDS):
            return "it was cancelled"
        if (now := time.monotonic()) - last_check < LIMIT_CHECK_SECONDS:
            continue
        last_check = now
        if (latest := _read_stage(directory)) != stage:
            stage, stage_start = latest, now
        if now - stage_start > (seconds := limits.seconds_for(stage[1])):
            return f"timeout: it exceeded the time limit of {seconds:g} s (--time-limit)"
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # macOS denies one that is ending.
            if (
                sum(member.memory_info().rss for member in _list_process_tree(process))
                > limits.gigabytes * 1e9
            ):
                return f"it exceeded the memory limit of {limits.gigabytes:g} GB (--memory-limit)"
    return None


def _stop(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in _list_process_tree(process):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                member.kill()


def _send(work: partial[Any], process: psutil.Popen) -> None:
    """The pipe stays open. If the process has died, its status will say so."""
    with suppress(OSError), open(process.stdin.fileno(), "wb", closefd=False) as pipe:
        pickle.dump(work, pipe)


def _run_in_child(
    label: str, work: partial[Any], limits: Limits, cancelled: threading.Event
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="sensegym-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        with psutil.Popen(
            [sys.executable, "-P", "-m", child.__name__, name],
            stdin=subprocess.PIPE,
            stdout=STDERR_DESCRIPTOR,
            env=os.environ | REPEATABLE,
            start_new_session=True,  # Ctrl-C reaches the parent alone.
        ) as process:
            try:
                _send(work, process)
                failure = _supervise(process, directory, limits, cancelled)
            finally:
                _stop(process)
        if not failure and not (directory / "reply").exists():
            failure = f"its process died with status {process.returncode}"
        if not failure:
            reply = read_archive(directory / "reply", child.REPLY_FORMAT, child.REPLY_VERSION)
            if not reply.get("failure"):
                return reply
            failure = reply["failure"].replace(f"{(directory / 'files').resolve()}{os.sep}", "")
        if "FileNotFoundError" in failure:
            failure += "; a submission has only the files that its class lists in weight_files"
        if "ModuleNotFoundError" in failure or EXTRA_ADVICE.search(failure):
            failure = EXTRA_ADVICE.sub("", failure) + IMPORT_ADVICE
        # The check's own messages already name the scheduler and the task.
        named = failure.startswith(label)
        raise SenseGymError(failure if named else f"{label} failed {_read_stage(directory)[0]}: {failure}")


def _collect(scheduler: str, limits: Limits) -> Submission:
    if scheduler == CLAIRVOYANT.name:
        return CLAIRVOYANT
    if scheduler.endswith(".json"):
        return read_entry(Path(scheduler)).submission
    found = _run_in_child(repr(scheduler), partial(child.describe, scheduler), limits, threading.Event())
    root = Path(found["root"])
    try:
        sources = {path: (root / path).read_bytes().decode() for path in found["sources"]}
    except UnicodeDecodeError as error:
        raise SenseGymError(f"{scheduler!r} must be Python source saved as UTF-8: {error}") from error
    weights = {path: (root / path).read_bytes() for path in found["weights"]}
    return Submission(
        found["name"], found["description"], found["target"], sources, weights, found["task_specific"]
    )


def collect(schedulers: Sequence[str], limits: Limits, workers: int | None = None) -> list[Submission]:
    """The files of schedulers given as paths, names or entries. This process imports none of them."""
    parallel = joblib.Parallel(workers or -1, backend="threading")
    return parallel(joblib.delayed(_collect)(scheduler, limits) for scheduler in schedulers)


@dataclass(frozen=True)
class IsolatedJob:
    """One submission on some tasks and budgets. It carries its files, so a worker needs no shared disk."""

    submission: Submission
    cells: tuple[AnyCell, ...]
    limits: Limits
    check: bool
    fresh: Fresh | None = None
    isolated: ClassVar[bool] = True

    @property
    def key(self) -> str:
        submission = self.submission
        return repr(
            (submission.name, submission.target, submission.hashes, self.cells, self.check, self.fresh)
        )

    def run(self, cancelled: threading.Event | None) -> Outcome:
        cancelled = cancelled or threading.Event()
        if cancelled.is_set():
            return Outcome(failure="it was cancelled")
        work = partial(child.score, self.submission, self.cells, self.check, self.fresh, plain_modules())
        try:
            return Outcome.from_dict(_run_in_child(repr(self.submission.name), work, self.limits, cancelled))
        except SenseGymError as error:
            return Outcome(failure=str(error))


def jobs_for(
    submission: Submission, protocol: Protocol, limits: Limits, check: bool = True, fresh: Fresh | None = None
) -> list[IsolatedJob]:
    """A job for each task's budgets, which share fitting rollouts, and one for each certificate.

    Much of a quick run goes to starting and compiling, so there a family of tasks shares one job.
    """
    protocol = submission.select_protocol(protocol)
    batches: dict[Any, list[AnyCell]] = {}
    for cell in protocol.cells:
        batches.setdefault(protocol.family(cell.env) if limits.quick else cell.env, []).append(cell)
    batches |= {cell: [cell] for cell in protocol.certificates}
    return [
        IsolatedJob(
            submission,
            tuple(cells),
            replace(limits, slow=any(cell.env in protocol.slow for cell in cells)),
            check,
            fresh,
        )
        for cells in batches.values()
    ]


def run_groups(
    groups: Sequence[Sequence[IsolatedJob]], runner: Runner, keep_going: bool = False
) -> list[Outcome]:
    """One outcome for each group of jobs. Long jobs start first, so that short ones fill in at the end."""
    jobs = [job for group in groups for job in group]
    turns = [
        (not job.limits.slow, isinstance(job.cells[0], CertificateCell), -len(job.cells)) for job in jobs
    ]
    outcomes = iter(runner.run(jobs, keep_going, turns))
    return [Outcome.joined([next(outcomes) for _ in group]) for group in groups]
