from pathlib import Path


def command(
    schedulers: tuple[str, ...],
    /,
    quick: bool = False,
    out: Path = Path("runs/entries"),
    replace: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    time_limit: float | None = None,
    memory_limit: float = 4.0,
    json: bool = False,
) -> None:
    """Check and score a scheduler, write its leaderboard entry, and say where it would rank.

    It may import only what a plain install of SenseGym has, so a torch network enters as exported weights.
    An interrupted run resumes when you give the same command again.

    Args:
        schedulers: One or more .py files, names from `sensegym list`, or .json entries to score anew.
        quick: Run few episodes, no certificates, and only the middle budget of a slow task. It writes
            NAME.quick.json, with a number if that holds other results. It is never ranked, and estimates a
            place.
        out: The directory for the entry.
        replace: Take the place of an entry of the same name that was made from other files.
        workers: Jobs to run at once; by default, one per core.
        cluster: The address of a Dask scheduler to run on, in place of this machine's cores.
        time_limit: Seconds for each stage; by default 120, and 900 for a full run's budget or certificate.
            Slow tasks get three times that.
        memory_limit: Gigabytes of resident memory for each job, with its child processes.
        json: Print only JSON.
    """
    from sensegym.board.isolation import Limits
    from sensegym.board.submitting import submit
    from sensegym.board.tables import build_entry_tables
    from sensegym.cli.output import emit
    from sensegym.errors import SenseGymError
    from sensegym.evaluation.jobs import Runner
    from sensegym.evaluation.protocol import load_protocol

    if not schedulers:
        raise SenseGymError("name the scheduler to submit, as in: sensegym submit my_scheduler.py")
    protocol = load_protocol()
    limits = Limits(memory_limit, time_limit, quick)
    with Runner(out, workers, cluster) as runner:
        placings = submit(
            schedulers, protocol, runner, limits, load_protocol(full=False) if quick else None, replace
        )
    emit(
        json,
        {"protocol": protocol.version, "quick": quick, "entries": [each.to_dict() for each in placings]},
        *(block for placing in placings for block in build_entry_tables(placing.entry, placing.clairvoyant)),
        *(f"{placing}\nWrote {placing.path}" for placing in placings),
    )
