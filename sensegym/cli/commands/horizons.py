import sys
from pathlib import Path

from sensegym.cli.settings import parse_settings


def command(
    env: str = "SenseGym/PushTChunks-Coast-v0",
    horizons: tuple[int, ...] = (),
    delays: tuple[int, ...] = (),
    episodes: int = 200,
    seed: int = 0,
    metric: str | None = None,
    settings: tuple[str, ...] = (),
    workers: int | None = 1,
    cluster: str | None = None,
    out: Path = Path("runs"),
    json: bool = False,
) -> None:
    """Find how many actions to play from each call of a chunking policy. An interrupted run resumes.

    Args:
        env: The id of a chunk task, or a .py file that defines `task` with sensegym.make_chunk_task.
        horizons: Steps from one call to the next. By default, the powers of 2 and the longest that each
            delay allows.
        delays: Steps from a call to the arrival of its chunk. By default, the task's own.
        episodes: Episodes for each horizon and delay.
        seed: Picks the episodes.
        metric: What marks the best horizon: success by default, or else return.
        settings: The task's settings, each as name=value.
        workers: Processes to use. Each holds a copy of the policy.
        cluster: The address of a Dask scheduler to run on, in place of this machine's cores.
        out: The directory for horizons.csv, .tex and .png. Their names get a number if they would replace
            other results.
        json: Print only JSON.
    """
    from sensegym.cli.output import emit, working
    from sensegym.evaluation.horizons import run_horizons
    from sensegym.evaluation.jobs import Runner
    from sensegym.report.output_files import save_outputs

    with Runner(out, workers, cluster) as runner:
        with working("Loading"):
            table = run_horizons(
                env,
                horizons or None,
                delays or None,
                episodes,
                seed,
                metric,
                runner,
                parse_settings(settings),
            )
        writers = {
            "horizons{}.csv": table.to_csv,
            "horizons{}.tex": table.to_latex,
            "horizons{}.png": table.plot,
        }
        try:
            path, *_ = save_outputs(out, writers)
        finally:  # A failed write loses no result.
            emit(json, table.to_frame().fill_nan(None).to_dicts(), *table.tables())
    print(f"Wrote {path}, and its .tex and .png", file=sys.stderr if json else sys.stdout)
