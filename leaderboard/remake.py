"""`make board`: score the entries and the clairvoyant anew, then write the pins and the pages.

A pin is a shipped scheduler's result on a few episodes. The tests score them again, so a change to the
scoring cannot leave old figures on the board.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import tyro

from sensegym.board.entry import BUNDLED_ENTRIES, UNRANKED, Entry, read_entries
from sensegym.board.isolation import REPEATABLE, Limits, collect
from sensegym.board.packing import certificate_to_json, result_to_json
from sensegym.board.pages import write_results
from sensegym.board.provenance import this_machine
from sensegym.board.submission import CLAIRVOYANT
from sensegym.board.submitting import submit
from sensegym.bundled import ROOT
from sensegym.cli.main import main
from sensegym.errors import SenseGymError, check_choice
from sensegym.evaluation.checkpoints import Outcome
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import AnyCell, load_protocol
from sensegym.evaluation.sweep import close_shared_runner, make_cell_jobs, score_cell, snapshot_env
from sensegym.scheduling.registry import shipped_schedulers
from sensegym.storage import write_whole

PINS = BUNDLED_ENTRIES.parent / "pins.json"
README = ROOT / "README.md"
EPISODES, CERTIFYING_EPISODES = 32, 64
PINNED = [*shipped_schedulers(), CLAIRVOYANT.name]
GIGABYTES = 4.0  # As for any entry.


def pinned_cells() -> list[AnyCell]:
    """Each ranked task at its middle budget, and the first task's certificate."""
    protocol = load_protocol()
    middles = map(protocol.middle, protocol.tasks)
    return [
        *(replace(cell, episodes=EPISODES, calibration_episodes=EPISODES) for cell in middles),
        replace(protocol.certificates[0], episodes=EPISODES, calibration_episodes=CERTIFYING_EPISODES),
    ]


def select_names(names: Sequence[str], task: str) -> list[str]:
    """Those of `names` that are scored on `task`."""
    if task in CLAIRVOYANT.select_protocol(load_protocol()).tasks:
        return list(names)
    return [name for name in names if name != CLAIRVOYANT.name]


def print_scores(names: Sequence[str], task: str | None) -> None:
    outcomes: dict[str, list[Outcome]] = {name: [] for name in names}
    for cell in pinned_cells():
        if task not in (None, cell.env):
            continue
        with EnvRunner(cell.env, shared=True) as env_runner:
            for name in select_names(names, cell.env):
                outcomes[name].append(score_cell(name, name, env_runner, cell))
    scores = {
        name: {
            "results": [*map(result_to_json, outcome.results)],
            "certificates": [*map(certificate_to_json, outcome.certificates)],
        }
        for name, outcome in zip(names, map(Outcome.joined, outcomes.values()), strict=True)
    }
    print(json.dumps(scores))


def scores(names: Sequence[str] = PINNED, workers: int = 1, task: str | None = None) -> dict[str, Any]:
    """The pins' figures as of now, on `task` or on all, from processes that are set up as an entry's is."""

    def score(some: Sequence[str]) -> dict[str, Any]:
        script = f"import runpy; runpy.run_path({__file__!r})['print_scores']({some!r}, {task!r})"
        return json.loads(
            subprocess.check_output([sys.executable, "-c", script], env=os.environ | REPEATABLE)
        )

    shares = (names[start::workers] for start in range(min(workers, len(names))))
    parts = joblib.Parallel(workers, backend="threading")(map(joblib.delayed(score), shares))
    return {name: figures for part in parts for name, figures in part.items()}


def checksum_of(name: str) -> str:
    return json.loads((BUNDLED_ENTRIES / f"{name}.json").read_bytes())["checksum"]


def write_pins(names: Sequence[str], workers: int) -> None:
    """The pins of other schedulers stay as they are, since their entries do."""
    pins = json.loads(PINS.read_bytes()) if PINS.exists() else {}
    for name, figures in scores(names, workers).items():
        pins[name] = {"versions": this_machine(), "checksum": checksum_of(name), **figures}
    write_whole(PINS, json.dumps({name: pins[name] for name in PINNED if name in pins}, indent=1) + "\n")


def write_shipped_entries(names: Sequence[str], runner: Runner) -> list[Path]:
    """Score as `bench --full` does: a worker opens each task once, and shares its fitting rollouts.

    Shipped code needs no process of its own. Verification runs it in one, and checks it.
    """
    protocol, jobs = load_protocol(), []
    all_cells: list[AnyCell] = [*protocol.cells, *protocol.certificates]
    submissions = collect(names, Limits(GIGABYTES), runner.workers)
    try:
        for task in protocol.tasks:
            cells = [cell for cell in all_cells if cell.env == task]
            jobs += make_cell_jobs(
                {name: name for name in select_names(names, task)}, snapshot_env(task), cells, runner
            )
    finally:
        close_shared_runner()
    outcomes = runner.run(jobs, turns=[job.cell.env not in protocol.slow for job in jobs])
    paths = []
    for submission in submissions:
        own = Outcome.joined(
            [each for job, each in zip(jobs, outcomes, strict=True) if job.name == submission.name]
        )
        paths.append(Entry.scored_here(submission, protocol, own.results, own.certificates).write(runner.out))
    return paths


def remake(only: tuple[str, ...] = (), workers: int | None = None, cluster: str | None = None) -> None:
    """Remake the board. If it is interrupted, the same command resumes.

    Args:
        only: Score just these: shipped names, clairvoyant, or entries' file stems. The others are kept.
        workers: Jobs to run at once; by default, one per core.
        cluster: The address of a Dask scheduler to run on, in place of this machine's cores.
    """
    files = (path for path in sorted(BUNDLED_ENTRIES.glob("*.json")) if not UNRANKED.search(path.name))
    known = {path.stem: str(path) for path in files} | {name: name for name in PINNED}
    names = [check_choice("entry", name, known) for name in dict.fromkeys(only or known)]
    with Runner(BUNDLED_ENTRIES, workers, cluster) as runner:
        # Only new local workers take these variables, which an entry's own process has too.
        os.environ.update(REPEATABLE)
        shared = [name for name in names if name in PINNED and runner.is_parallel and not cluster]
        paths = write_shipped_entries(shared, runner) if shared else []
        if isolated := [known[name] for name in names if name not in shared]:
            paths += [each.path for each in submit(isolated, load_protocol(), runner, Limits(GIGABYTES))]
        print(*(f"Wrote {path}" for path in paths), sep="\n")
        write_pins([name for name in names if name in PINNED], workers or joblib.cpu_count())
    main(["leaderboard", "--out", str(PINS.parent)])
    write_results(read_entries(load_protocol())[0], README)


if __name__ == "__main__":
    try:
        tyro.cli(remake)
    except SenseGymError as error:
        sys.exit(f"sensegym: {error}")
