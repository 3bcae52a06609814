"""Independent evaluations, spread over local cores or a Dask cluster, and resumed after an interruption."""

import os
import queue
import sys
import tempfile
import threading
import time
import typing
import warnings
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import joblib
import psutil
from joblib.externals import loky

from sensegym.bundled import users_line
from sensegym.errors import SenseGymError, check_count, import_extra
from sensegym.evaluation.checkpoints import Checkpoints, Outcome, code_digest
from sensegym.report.progress import notify, progress

CHECKPOINT_DIRECTORY = ".resume"
PARENT_POLL_SECONDS = 0.5
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
CONNECT_SECONDS = 15
WORKER_SECONDS = 30  # How long a cluster may be without workers, as when one restarts.

type Finished = Generator[tuple[int, Outcome]]

# Jobs seed the global generators, so the threads of a Dask worker take turns.
_process_lock = threading.Lock()


class WorkerLostError(SenseGymError):
    """A worker process or the cluster has died."""


class Job(typing.Protocol):
    isolated: ClassVar[bool]  # It starts a process of its own, so a thread is enough to wait for it.

    @property
    def key(self) -> str | None:
        """All that its results depend on, besides the package; None if that is unknown."""

    def run(self, cancelled: threading.Event | None) -> Outcome: ...


def _run_in_worker(index: int, job: Job) -> tuple[int, Outcome]:
    try:
        with nullcontext() if job.isolated else _process_lock:
            return index, job.run(None)
    except Exception as error:
        if line := users_line(error):
            vars(error)["worker_line"] = line.filename, line.lineno, line.name
        raise


def _exit_with_parent(parent_id: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _initialize_worker(parent_id: int) -> None:
    sys.stdout = sys.stderr  # It shares the parent's standard output, which is for results.
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()


def _run_on_processes(jobs: dict[int, Job], workers: int) -> Finished:
    """The processes are new for each run, so they hold no module, file or setting of an earlier one."""
    # Compiling makes a worker grow. loky takes that for a leak and replaces it, which loses nothing.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    thread_count = str(max(joblib.cpu_count() // workers, 1))
    variables = dict.fromkeys((*THREAD_COUNT_VARIABLES, "NUMBA_NUM_THREADS"), thread_count)
    variables["PYTHONFAULTHANDLER"] = ""  # Or loky prints every thread's stack at a crash.
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_initialize_worker, initargs=(os.getpid(),), env=variables | dict(os.environ)
    )
    try:
        crash = None
        for future in as_completed([pool.submit(_run_in_worker, *item) for item in jobs.items()]):
            try:
                yield future.result()
            except BrokenExecutor as error:  # Jobs that finished before the crash may still follow.
                crash = error
        if crash:
            raise crash
    except BrokenExecutor as error:
        raise WorkerLostError("a worker process crashed, or was killed for lack of memory") from error
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    finally:
        pool.shutdown()


def _run_on_threads(jobs: dict[int, Job], workers: int) -> Finished:
    cancelled = threading.Event()
    with ThreadPoolExecutor(workers) as pool:
        try:
            indices = {pool.submit(job.run, cancelled): index for index, job in jobs.items()}
            for future in as_completed(indices):
                yield indices[future], future.result()
        finally:
            cancelled.set()  # The pool then waits until each job has ended its process.


def _require_workers(client: Any, address: str) -> None:
    if not client.nthreads():
        notify(f"No Dask worker is at {address}; waiting {WORKER_SECONDS} s for one.")
        client.wait_for_workers(1, timeout=WORKER_SECONDS)


def _run_on_cluster(jobs: dict[int, Job], address: str) -> Finished:
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SenseGymError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    with client:
        try:
            _require_workers(client, address)
            if set(client.run(code_digest).values()) - {code_digest()}:
                raise SenseGymError(f"the workers at {address} have other SenseGym code; install the same")
            futures = [client.submit(_run_in_worker, index, job, pure=False) for index, job in jobs.items()]
            for future in futures:
                future.add_done_callback(finished.put)
            while futures:
                try:
                    futures.remove(future := finished.get(timeout=1))
                except queue.Empty:
                    _require_workers(client, address)
                else:
                    yield future.result()
        except distributed.KilledWorker as error:
            raise WorkerLostError(f"a job crashed its Dask worker at {address}") from error
        except (OSError, CancelledError) as error:
            raise WorkerLostError(
                f"the Dask cluster at {address} has no workers left, or has stopped ({error})"
            ) from error


@dataclass(frozen=True)
class Runner:
    """Runs jobs on `workers` local cores (all, by default), or on the Dask scheduler at `cluster`.

    Results do not depend on that choice. Finished jobs are kept under `out` until a `with` block on the
    runner ends without an error, so write the results inside that block.
    """

    out: Path
    workers: int | None = None
    cluster: str | None = None
    keeps_jobs: bool = True
    _kept: list[tuple[Checkpoints, list[str]]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.workers is not None:
            check_count("workers", self.workers)

    @property
    def worker_count(self) -> int:
        return self.workers or joblib.cpu_count()

    @property
    def is_parallel(self) -> bool:
        """Whether jobs are pickled and run in other processes."""
        return bool(self.cluster) or self.worker_count > 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is None:
            for checkpoints, keys in self._kept:
                checkpoints.discard(keys)

    def _start_jobs(self, jobs: dict[int, Job]) -> Finished:
        if self.cluster:
            return _run_on_cluster(jobs, self.cluster)
        if not self.is_parallel:
            return ((index, job.run(None)) for index, job in jobs.items())
        run_jobs = _run_on_threads if all(job.isolated for job in jobs.values()) else _run_on_processes
        return run_jobs(jobs, min(self.worker_count, len(jobs)))

    def _rescue_outcomes(self, outcomes: dict[str, Outcome]) -> str:
        """Store the finished jobs of a run that has lost a worker, and say how to resume it."""
        if self.keeps_jobs:
            return "finished jobs are kept, so run it again to resume"
        if not outcomes:
            return "no job had finished"
        directory = tempfile.mkdtemp(prefix="sensegym-")
        checkpoints = Checkpoints(Path(directory, CHECKPOINT_DIRECTORY))
        for key, outcome in outcomes.items():
            checkpoints.save(key, outcome)
        return f"finished jobs are kept, so pass resume={directory!r} to resume"

    def run(
        self, jobs: Sequence[Job], keep_going: bool = False, turns: Sequence[Any] | None = None
    ) -> list[Outcome]:
        """Each job's outcome, in order. The first failure ends the run, unless `keep_going`.

        `turns` has a sort key for each job, and the least starts first.
        """
        keys = {index: key for index, job in enumerate(jobs) if self.keeps_jobs and (key := job.key)}
        if self.keeps_jobs:
            self.out.mkdir(parents=True, exist_ok=True)
            checkpoints = Checkpoints(self.out / CHECKPOINT_DIRECTORY)
            self._kept.append((checkpoints, list(keys.values())))
        outcomes = {index: kept for index, key in keys.items() if (kept := checkpoints.load(key))}
        if outcomes:
            notify(f"Resuming: {len(outcomes)} of {len(jobs)} jobs are done.")
        order = sorted(range(len(jobs)), key=lambda index: turns[index] if turns else 0)
        if waiting := {index: jobs[index] for index in order if index not in outcomes}:
            try:
                with closing(self._start_jobs(waiting)) as finished:
                    for index, outcome in progress(finished, "Scoring", len(waiting)):
                        if outcome.failure and not keep_going:
                            raise SenseGymError(outcome.failure)
                        if index in keys and not outcome.failure:
                            checkpoints.save(keys[index], outcome)
                        outcomes[index] = outcome
            except WorkerLostError as error:
                by_key = {key: outcome for index, outcome in outcomes.items() if (key := jobs[index].key)}
                raise SenseGymError(f"{error}; {self._rescue_outcomes(by_key)}") from None
        return [outcomes[index] for index in range(len(jobs))]
