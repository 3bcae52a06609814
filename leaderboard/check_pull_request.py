"""Check a pull request that enters the board, with the code of the branch that it is to join.

Run it at the root of a clean checkout of that branch. It prints a Markdown summary, and fails unless the
pull request may be merged. Nothing of the pull request is checked out: only its entries are read, and run.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import tyro

from sensegym.board.entry import Entry, read_entry
from sensegym.board.fresh import draw_key
from sensegym.board.isolation import Limits
from sensegym.board.status import Verdict
from sensegym.board.submission import file_stem, sha256
from sensegym.board.tables import build_verdict_table
from sensegym.board.verification import verify
from sensegym.errors import SenseGymError
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import Protocol, load_protocol
from sensegym.report.tables import escape_markdown
from sensegym.storage import write_whole

GUARDED_PATHS = ("leaderboard/entries/", "leaderboard/verified.json")
ENTRY = re.compile(r"leaderboard/entries/[a-z0-9-]+\.json")
WEIGHTS = re.compile("leaderboard/entries/weights/[0-9a-f]{64}")
PLAIN_FILE, ABSENT = "100644", "000000"  # Git's modes.
GIGABYTES = 4.0

Changes = dict[str, bytes | None]  # Each file's new content, or None if it is deleted.


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], capture_output=True)
    if done.returncode:
        raise SenseGymError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def read_changes(head: str) -> Changes:
    """Return the changes since `head` left this branch, or none if it touches no `GUARDED_PATHS`.

    If it does, it may touch only plain files under leaderboard/.
    """
    listing = git("diff", "--raw", "-z", "--no-renames", "--no-abbrev", f"HEAD...{head}", "--")
    fields = listing.decode(errors="replace").split("\0")[:-1]
    changes: Changes = {}
    if not any(path.startswith(GUARDED_PATHS) for path in fields[1::2]):
        return changes
    for change, path in zip(fields[::2], fields[1::2], strict=True):
        _, mode, _, blob, _ = change.split()
        if not path.startswith("leaderboard/"):
            raise SenseGymError(f"it changes {path}, and an entry may touch only leaderboard/")
        if mode not in (PLAIN_FILE, ABSENT):
            raise SenseGymError(f"{path} must be a plain file, and no link or program")
        changes[path] = None if mode == ABSENT else git("cat-file", "blob", blob)
    return changes


def read_content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def copy_entries(changes: Changes, copy: Path, protocol: Protocol) -> dict[str, Entry]:
    """Put its entries and weights in the copy of this branch, and read them."""
    for path, content in changes.items():
        if ENTRY.fullmatch(path) and content is None:
            raise SenseGymError(f"it deletes {path}, which only a maintainer may")
        if ENTRY.fullmatch(path) or WEIGHTS.fullmatch(path):
            (copy / path).unlink(missing_ok=True)
            if content is not None:
                write_whole(copy / path, content)
    entries = {path: read_entry(copy / path, protocol) for path in changes if ENTRY.fullmatch(path)}
    for path, entry in entries.items():
        if Path(path).stem != file_stem(entry.name):
            raise SenseGymError(f"{path} must be named {file_stem(entry.name)}.json")
    used = {sha256(weights) for entry in entries.values() for weights in entry.submission.weights.values()}
    for path, content in changes.items():
        if WEIGHTS.fullmatch(path) and content is not None and Path(path).name not in used:
            raise SenseGymError(f"{path} belongs to none of its entries")
    return entries


def compare_pages(changes: Changes, copy: Path) -> None:
    """Besides entries, it must hold just what this branch renders from them. So it cannot add a verdict."""
    before = {path: read_content(path) for path in (copy / "leaderboard").rglob("*")}
    command = [sys.executable, "-X", "utf8", "-m", "sensegym", "leaderboard", "--json"]
    done = subprocess.run(command, cwd=copy, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SenseGymError(done.stderr.strip().rpartition("\n")[2].removeprefix("sensegym: "))
    pages = [Path(path).as_posix() for path in json.loads(done.stdout)["files"]]
    for path in changes:
        if not (path in pages or ENTRY.fullmatch(path) or WEIGHTS.fullmatch(path)):
            raise SenseGymError(
                f"it changes {path}, which is neither an entry nor a generated page; undo that"
            )
    for path in pages:
        if changes.get(path, before.get(copy / path)) != read_content(copy / path):
            raise SenseGymError(
                f"{path} is not the freshly rendered page: merge the base branch, "
                "run `sensegym leaderboard`, and commit what it writes"
            )


def offer_rerun(verdict: Verdict, out: Path) -> Verdict:
    """A close entry's own figures are not merged. Those of this run are written, to take their place."""
    if not verdict.rerun:
        return verdict
    name = verdict.rerun.write(out).name
    advice = f"take {name} from this run's artifact, put it in place of yours, and render the pages again"
    return replace(verdict, detail=f"{verdict.detail}: {advice}")


def check(
    head: str,
    /,
    files_only: bool = False,
    out: Path = Path("runs/pull-request"),
    fresh_seed: int | None = None,
    workers: int | None = None,
) -> None:
    """Check a pull request's files, compare its pages with fresh ones, and run its entries.

    Args:
        head: The pull request's commit or branch.
        files_only: Check only that it stays within leaderboard/. That runs none of its code.
        out: The directory for this run's figures of a close entry.
        fresh_seed: The key of the secret episodes. By default it is drawn, and shown after the run.
        workers: Jobs to run at once; by default, one per core.
    """
    changes, protocol = read_changes(head), load_protocol()
    if not changes:
        print("It changes no entry and no verdict, so there is nothing to check.")
        return
    if files_only:
        print("It touches only `leaderboard/`.")
        return
    with tempfile.TemporaryDirectory(prefix="sensegym-") as directory:
        archive, copy = Path(directory, "base.tar"), Path(directory, "base")
        git("archive", "--output", str(archive), "HEAD")
        shutil.unpack_archive(archive, copy, filter="data")
        replaced = [path for path in changes if ENTRY.fullmatch(path) and (copy / path).exists()]
        entries = copy_entries(changes, copy, protocol)
        compare_pages(changes, copy)
    key = draw_key() if fresh_seed is None else fresh_seed
    runner = Runner(out, workers, keeps_jobs=False)
    verdicts = verify([*entries.values()], protocol, runner, Limits(GIGABYTES), key)
    print(build_verdict_table([offer_rerun(verdict, out) for verdict in verdicts]).to_markdown())
    print(f"\nThe secret episodes are those of `--fresh-seed {key}`.\n")
    for path in replaced:
        print(f"It replaces `{path}`. Check that this is the same author's.\n")
    if failed := [each for each in verdicts if each.status not in ("identical", "holds")]:
        raise SenseGymError(f"{failed[0].name!r} is {failed[0].status}")
    print("**Every check passed.** They are no sandbox, so read the source before you merge.")


def main(arguments: list[str]) -> None:
    try:
        tyro.cli(check, args=arguments)
    except SenseGymError as error:
        print(f"**Do not merge:** {escape_markdown(str(error))}")
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
