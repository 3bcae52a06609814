from pathlib import Path
from typing import Any


def command(
    entries: tuple[Path, ...] = (),
    verify: bool = False,
    fresh_seed: int | None = None,
    only: tuple[str, ...] = (),
    out: Path = Path("leaderboard"),
    repository: str | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    time_limit: float | None = None,
    memory_limit: float = 4.0,
    json: bool = False,
) -> None:
    """Check the leaderboard's entries, and write it as a directory of pages and downloads.

    If any entry is refused, it is named and no page is written.

    Args:
        entries: Directories of entries to rank beside the bundled ones.
        verify: Also run each entry again, on the public episodes and on secret ones. This runs its code.
        fresh_seed: Verify with this key for the secret episodes, to repeat or resume a run. By default
            128 random bits are drawn, and printed at the end.
        only: Verify just these entries, given by name or by file.
        out: The directory for the pages.
        repository: The repository's address, for links and the citation; by default, the one in
            leaderboard/board.toml.
        workers: Jobs to run at once; by default, one per core.
        cluster: The address of a Dask scheduler to run on, in place of this machine's cores.
        time_limit: Seconds for each stage; by default 120, and 900 for a budget or a certificate. Slow
            tasks get three times that.
        memory_limit: Gigabytes of resident memory for each job, with its child processes.
        json: Print only JSON.
    """
    from sensegym.board import verification
    from sensegym.board.entry import read_entries, read_entry
    from sensegym.board.fresh import draw_key
    from sensegym.board.isolation import Limits
    from sensegym.board.pages import render
    from sensegym.board.publication import Publication, locate_checkout, repository_address
    from sensegym.board.ranking import Board
    from sensegym.board.status import read_statuses, record_verdicts
    from sensegym.board.tables import build_board_tables, build_verdict_table
    from sensegym.cli.output import emit
    from sensegym.errors import SenseGymError, check_choice
    from sensegym.evaluation.jobs import Runner
    from sensegym.evaluation.protocol import load_protocol

    protocol, repository = load_protocol(), repository_address(repository)
    for directory in entries:
        if not directory.is_dir():
            raise SenseGymError(f"{directory} is not a directory of entries")
    found, refusals = read_entries(protocol, entries)
    board = {entry.name: entry for entry in found}
    verdicts = []
    with Runner(out, workers, cluster) as runner:
        if not refusals and (verify or only or fresh_seed is not None):
            names = [
                read_entry(Path(each), protocol).name if each.endswith(".json") else each for each in only
            ]
            chosen = [board[check_choice("entry", name, board)] for name in dict.fromkeys(names)] or found
            limits = Limits(memory_limit, time_limit)
            fresh_seed = draw_key() if fresh_seed is None else fresh_seed
            verdicts = verification.verify(chosen, protocol, runner, limits, fresh_seed)
            record_verdicts(verdicts, entries)
            refusals = [f"{each.name!r}: {each.detail}" for each in verdicts if each.status == "refused"]
        if not refusals:
            reruns = {verdict.name: verdict.rerun for verdict in verdicts if verdict.rerun}
            ranked = Board([*(board | reruns).values()])
            pages = render(Publication(ranked, read_statuses(entries), repository, locate_checkout(out)), out)
            rescored = [entry.write(out / "rerun") for entry in reruns.values()]
    key_note = f" (--fresh-seed {fresh_seed})" if verdicts else ""
    if refusals:
        raise SenseGymError(f"refused {'; refused '.join(refusals)}{key_note}")
    payload = {
        **ranked.to_dict(),
        "verdicts": [
            {key: getattr(each, key) for key in ("name", "episodes", "status", "detail")} for each in verdicts
        ],
        "fresh_seed": str(fresh_seed) if verdicts else None,  # Most parsers would round the number.
        "files": list(map(str, pages + rescored)),
    }
    verified: list[Any] = [build_verdict_table(verdicts), f"Verified{key_note}"] if verdicts else []
    written = [
        f"Wrote {out / 'index.html'} and the files that it links to",
        *(f"Wrote {path}" for path in rescored),
    ]
    emit(json, payload, *build_board_tables(ranked), *verified, *written)
