"""Schedulers by budgets by seeds, in one call."""

import copy
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from sensegym.errors import SenseGymError, check_count
from sensegym.evaluation.checkpoints import Outcome, record_inputs
from sensegym.evaluation.compare import Entrant, by_name
from sensegym.evaluation.env_runner import EnvLike, EnvRunner, resolve_env
from sensegym.evaluation.evaluate import check_target, evaluate
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import AnyCell, Cell, CertificateCell
from sensegym.evaluation.snapshot import Snapshot
from sensegym.evaluation.sweep_certificates import find_cheapest
from sensegym.evaluation.sweep_table import Sweep

# The env runner of the last job, with its envs and its fitting rollouts, and the files read since it opened.
_shared = threading.local()


def snapshot_env(env: EnvLike, env_kwargs: dict[str, Any] | None = None) -> Snapshot:
    return Snapshot("env", (resolve_env(env), env_kwargs))


def open_shared_runner(env: Snapshot) -> EnvRunner:
    """A worker opens an env once, however many of its jobs it runs in a row."""
    if getattr(_shared, "token", None) != env.token:
        close_shared_runner()
        source, env_kwargs = env.value
        _shared.input_stamps = {}
        with record_inputs(_shared.input_stamps):
            _shared.env_runner = EnvRunner(source, env_kwargs, shared=True)
        _shared.token = env.token
    return _shared.env_runner


def close_shared_runner() -> None:
    if getattr(_shared, "token", None):
        _shared.env_runner.close()
        del _shared.env_runner, _shared.token


def score_cell(
    name: str, scheduler: Entrant, env_runner: EnvRunner, cell: AnyCell, **options: Any
) -> Outcome:
    if isinstance(cell, CertificateCell):
        return Outcome(certificates=[find_cheapest(name, scheduler, env_runner, cell)])
    arguments: dict[str, Any] = asdict(cell) | {"env": env_runner}
    result = evaluate(scheduler, **arguments, **options)
    return Outcome([replace(result, scheduler=name)])


@dataclass(frozen=True)
class CellJob:
    """One scheduler on one task at one budget, run in the worker itself."""

    name: str
    scheduler: Snapshot
    env: Snapshot
    cell: AnyCell
    options: dict[str, Any]
    key: str | None
    isolated: ClassVar[bool] = False

    def run(self, cancelled: threading.Event | None) -> Outcome:
        try:
            with redirect_stdout(sys.stderr):
                env_runner = open_shared_runner(self.env)
                with record_inputs(_shared.input_stamps):
                    scheduler = copy.deepcopy(self.scheduler.value)
                    outcome = score_cell(self.name, scheduler, env_runner, self.cell, **self.options)
                return replace(outcome, input_stamps=dict(_shared.input_stamps))
        except MemoryError as error:
            raise SenseGymError(
                f"out of memory while scoring {self.name!r} with episodes={self.cell.episodes}: "
                "lower episodes, calibration_episodes or workers"
            ) from error


def make_cell_jobs(
    schedulers: Mapping[str, Entrant],
    env: Snapshot,
    cells: Sequence[AnyCell],
    runner: Runner,
    must_resume: bool = False,
    **options: Any,
) -> list[CellJob]:
    """The jobs of one env. Those that can share fitting rollouts are adjacent.

    What cannot be pickled is refused if `runner` is parallel, or with `must_resume`. Otherwise it has no key.
    """
    env_runner = open_shared_runner(env)
    for cell in cells:
        if isinstance(cell, Cell):
            check_target(cell.budget, None, env_runner)
    snapshots = {name: Snapshot(name, scheduler) for name, scheduler in schedulers.items()}
    digests = {}
    if runner.keeps_jobs or runner.is_parallel:
        identity = env_runner.identity
        for name, snapshot in snapshots.items():
            try:
                digests[name] = f"{name} {snapshot.digest} {env.digest} {identity} {options}"
            except SenseGymError:
                if must_resume or runner.is_parallel:
                    raise
    if runner.is_parallel:
        for snapshot in (env, *snapshots.values()):
            snapshot.freeze()
    return [
        CellJob(name, snapshot, env, cell, options, f"{digests[name]} {cell!r}" if name in digests else None)
        for cell in cells
        for name, snapshot in snapshots.items()
    ]


def list_distinct(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise SenseGymError(f"give a list of {name}, got {values!r}")
    listed = list(dict.fromkeys(values))
    if not listed:
        raise SenseGymError(f"a sweep needs at least one of its {name}")
    return listed


def grid(
    env_runner: EnvRunner, budgets: Any, seeds: Any, episodes: int, calibration_episodes: int | None = None
) -> list[Cell]:
    return [
        Cell(
            env_runner.name,
            budget,
            check_count("episodes", episodes),
            calibration_episodes,
            check_count("seed", seed, 0),
        )
        for seed in list_distinct("seeds", seeds)
        for budget in map(float, list_distinct("budgets", budgets))
    ]


def sweep(
    schedulers: Iterable[Entrant] | Mapping[str, Entrant],
    env: EnvLike,
    budgets: Iterable[float],
    *,
    seeds: Iterable[int] = (0,),
    episodes: int = 200,
    metric: str | None = None,
    workers: int | None = 1,
    cluster: str | None = None,
    resume: str | Path | None = None,
    calibration_episodes: int | None = None,
    bound: str = "padded",
    watchdog: bool = True,
    env_kwargs: dict[str, Any] | None = None,
) -> Sweep:
    """Evaluate each scheduler at each budget and seed, on the same episodes.

    Each result is what `evaluate` would give. Fitting episodes that several of them need are played once in
    each worker. Workers get your code and weights by value, as they are now.

    Args:
        schedulers: Names, classes, instances, files or policies. A dict names them. "clairvoyant" is the
            reference that sees the coming error.
        env: An id, a task from `make_task`, a `.py` file that defines one, or a function that makes the env.
        budgets: Senses per step.
        seeds: Each picks other fitting and test episodes. Tables and tests pool them.
        episodes: Test episodes for each seed.
        metric: What to rank by. Lower is better for `weighted_icv`, `icv`, `violated_time`, `lost_time` and
            `budget`. Higher is better for an outcome, unless you write a minus, as in "-steps". The default
            is `weighted_icv`. Without a tolerance it is `success`, or else `return`.
        workers: Processes to use. None is one per core.
        cluster: The address of a Dask scheduler, to run there instead.
        resume: A directory that keeps each finished score. A score is reused while the code, weights and
            settings behind it are unchanged.
        calibration_episodes: As in `evaluate`.
        bound: As in `evaluate`.
        watchdog: As in `evaluate`.
        env_kwargs: The task's settings.

    Returns:
        The results, which print as a table.

    Examples:
        >>> import sensegym
        >>> table = sensegym.sweep(["uniform", "random"], "SenseGym/Linear-Coast-v0", [0.1, 0.2], episodes=4)
        >>> len(table)
        4
    """
    named, env_snapshot = by_name(schedulers), snapshot_env(env, env_kwargs)
    keeps_jobs = resume is not None
    runner = Runner(Path(resume or "."), workers, cluster, keeps_jobs)
    try:
        env_runner = open_shared_runner(env_snapshot)
        env_runner.check_metric(metric)
        cells = grid(env_runner, budgets, seeds, episodes, calibration_episodes)
        jobs = make_cell_jobs(named, env_snapshot, cells, runner, keeps_jobs, bound=bound, watchdog=watchdog)
        return Sweep(Outcome.joined(runner.run(jobs)).results, [job.cell.seed for job in jobs], metric)
    finally:
        close_shared_runner()
