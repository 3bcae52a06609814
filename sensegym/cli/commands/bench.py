import sys
from collections.abc import Callable, Sequence
from json import dumps
from pathlib import Path
from typing import Any

USUAL_BUDGETS, USUAL_EPISODES = (0.05, 0.1, 0.2), 200  # For a user's own task.
FULL_RUN_ONLY = ("hazard-clock-physics",)  # On all tasks but Push-T's, it would repeat hazard-clock's fit.


def _fits_without_errors(name: str, env_runner: Any, budget: float) -> bool:
    import sensegym
    from sensegym.core.seeds import Split
    from sensegym.evaluation.fitting import RunnerFittingData
    from sensegym.report.progress import notify

    try:
        sensegym.make_scheduler(name).fit(budget, RunnerFittingData(env_runner, budget, 2, 0, Split.TRAIN))
    except sensegym.SenseGymError as error:
        notify(f"Leaving out {name}: {error}")
        return False
    return True


def _jobs(
    chosen: dict[Any, list[str]], venues: dict[Any, list[Any]], protocol: Any, runner: Any
) -> list[Any]:
    """`venues` has each env's budgets, and `chosen` its schedulers."""
    from sensegym.board.isolation import IsolatedJob, Limits, collect
    from sensegym.core.registry import TASKS
    from sensegym.evaluation.compare import by_name
    from sensegym.evaluation.sweep import make_cell_jobs, snapshot_env

    given = max(chosen.values(), key=len)
    named = dict(zip(given, by_name(given).items(), strict=True))
    if runner.cluster and all(env in TASKS for env in venues):
        # Its workers may not see this machine's files, so each job carries its own.
        submissions = dict(zip(given, collect(given, Limits(), runner.workers), strict=True))
        return [
            IsolatedJob(submissions[name], (cell,), Limits(slow=env in protocol.slow), check=False)
            for env, cells in venues.items()
            for cell in cells
            for name in chosen[env]
        ]
    return [
        job
        for env, cells in venues.items()
        for job in make_cell_jobs(dict(named[name] for name in chosen[env]), snapshot_env(env), cells, runner)
    ]


def _turns(tasks: Sequence[str], protocol: Any) -> list[tuple[bool, bool]]:
    """When each job starts, given its task. One of each family leads, so that workers compile different code
    and the rest find it compiled. Slow tasks follow, so that short jobs fill in at the end."""
    families = [protocol.family(task) for task in tasks]
    return [
        (families.index(family) < index, task not in protocol.slow)
        for index, (task, family) in enumerate(zip(tasks, families, strict=True))
    ]


def command(
    full: bool = False,
    schedulers: tuple[str, ...] = (),
    envs: tuple[str, ...] = (),
    env: str | None = None,
    budgets: tuple[float, ...] = (),
    episodes: int | None = None,
    metric: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    out: Path = Path("runs"),
    json: bool = False,
) -> None:
    """Score every scheduler at matched budgets, on the ranked tasks or on yours. An interrupted run resumes.

    Args:
        full: Run the leaderboard's whole protocol, with its certificates. The default is a quick run.
        schedulers: Names or .py files to score. By default, every scheduler and the clairvoyant, but
            hazard-clock-physics only with --full.
        envs: The ranked tasks to score on. By default, all of them.
        env: Any other task to score on: an id, or a .py file that defines `task`.
        budgets: With --env: senses per step; by default 0.05, 0.1 and 0.2.
        episodes: With --env: test episodes; by default 200.
        metric: What to rank by: the weighted ICV by default, or an outcome such as return or success.
        workers: Processes to use; by default, one per core.
        cluster: The address of a Dask scheduler to run on, in place of this machine's cores.
        out: The folder for bench.json, .csv and .tex, and frontier.png. Their names get a number if they
            would replace other results.
        json: Print only JSON.
    """
    from sensegym.cli.output import emit, working
    from sensegym.errors import SenseGymError, check_choice
    from sensegym.evaluation.checkpoints import Outcome
    from sensegym.evaluation.env_runner import EnvRunner
    from sensegym.evaluation.jobs import Runner
    from sensegym.evaluation.optimum import optimal_score, optimal_senses
    from sensegym.evaluation.protocol import load_protocol
    from sensegym.evaluation.sweep import close_shared_runner, grid
    from sensegym.evaluation.sweep_certificates import certificates_tables
    from sensegym.evaluation.sweep_table import Sweep
    from sensegym.report.output_files import save_outputs
    from sensegym.scheduling.registry import list_schedulers

    protocol, runner = load_protocol(full), Runner(out, workers, cluster)
    chosen = schedulers or [name for name in list_schedulers() if full or name not in FULL_RUN_ONLY]
    if (full or envs) if env else (budgets or episodes):
        raise SenseGymError("--budgets and --episodes go with --env; --full and --envs with the ranked tasks")
    with working("Loading"):
        tasks = [check_choice("ranked task", each, protocol.tasks) for each in envs] or protocol.tasks
        cells: list[Any] = [*protocol.cells, *protocol.certificates]
        venues: dict[str, list[Any]] = {task: [cell for cell in cells if cell.env == task] for task in tasks}
        if env:
            with EnvRunner(env) as env_runner:
                env_runner.check_metric(metric)
                own = grid(
                    env_runner,
                    budgets or USUAL_BUDGETS,
                    [0],
                    USUAL_EPISODES if episodes is None else episodes,
                )
                venues = {str(Path(env).resolve()) if env.endswith(".py") else env: own}
                if not (schedulers or env_runner.world.has_tolerance):
                    chosen = [
                        name for name in chosen if _fits_without_errors(name, env_runner, own[0].budget)
                    ]
        foreseen = [] if env or schedulers else protocol.drop_delayed_tasks().tasks
        if not full:  # Foresight doubles every step, which a quick run of a slow task cannot afford.
            foreseen = [task for task in foreseen if task not in protocol.slow]
        entrants = {task: [*chosen, *["clairvoyant"] * (task in foreseen)] for task in venues}
        jobs = _jobs(entrants, venues, protocol, runner)
        turns = _turns(
            [task for task in venues for _ in range(len(venues[task]) * len(entrants[task]))], protocol
        )
    with runner:
        try:
            found = Outcome.joined(runner.run(jobs, turns=turns))
        finally:
            close_shared_runner()
        table = Sweep(found.results, [0] * len(found.results), metric)
        blocks = table.tables(None if env else optimal_score)
        if found.certificates:
            alpha = protocol.certificates[0].alpha
            optima = {task: optimal_senses(task, alpha) for task in tasks}
            blocks += certificates_tables(found.certificates, alpha, optima)
        payload = {
            "protocol": None if env else protocol.version,
            "full": full,
            "results": [result.to_dict() for result in table],
            "certificates": [each.to_dict() for each in found.certificates],
        }
        writers: dict[str, Callable[[Path], object]] = {
            "bench{}.json": lambda path: path.write_bytes(dumps(payload, indent=2).encode()),
            "bench{}.csv": table.to_csv,
            "bench{}.tex": table.to_latex,
            "frontier{}.png": table.plot,
        }
        try:
            path, *_, plot = save_outputs(out, writers)
        finally:  # A failed write loses no figure.
            emit(json, payload, *blocks)
    print(f"Wrote {path}, its .csv and .tex, and {plot}", file=sys.stderr if json else sys.stdout)
