"""What verification has found of each entry. It is kept beside the entries' directory, never in an entry."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from sensegym.board.entry import Entry, list_entry_directories
from sensegym.board.provenance import check_provenance, this_commit, today
from sensegym.errors import SenseGymError, check_choice
from sensegym.storage import write_whole

RECORD = "verified.json"
VERDICTS = ("identical", "close", "refused")
FRESH_VERDICTS = ("holds", "refused")


@dataclass(frozen=True)
class Verdict:
    """What one run of an entry showed."""

    name: str
    status: str  # One of `VERDICTS`, or of `FRESH_VERDICTS` if the run was `fresh`.
    detail: str
    rerun: Entry | None = None  # For "close": the figures to publish in place of the claimed ones.
    checksum: str = ""
    fresh: bool = False

    @property
    def episodes(self) -> str:
        return "secret" if self.fresh else "public"


@dataclass(frozen=True)
class Status:
    """`fresh_verdict` is None in some records of 0.2.0. The date and the commit are the verifier's."""

    verdict: str
    fresh_verdict: str | None
    date: str
    commit: str | None

    def __post_init__(self) -> None:
        check_choice("verdict", self.verdict, VERDICTS)
        if self.fresh_verdict is not None:
            check_choice("fresh verdict", self.fresh_verdict, FRESH_VERDICTS)
        check_provenance(self.date, self.commit)


def _read(path: Path) -> dict[str, Status]:
    if not path.exists():
        return {}
    try:
        return {checksum: Status(**fields) for checksum, fields in json.loads(path.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError, SenseGymError) as error:
        raise SenseGymError(f"{path} is damaged, or is not a record of verdicts") from error


def read_statuses(directories: Iterable[Path] = ()) -> dict[str, Status]:
    """By `Entry.checksum`, for the bundled entries and those in `directories`. Others are unverified."""
    records = (_read(directory.parent / RECORD) for directory in list_entry_directories(directories))
    return {checksum: status for record in records for checksum, status in record.items()}


def record_verdicts(verdicts: Sequence[Verdict], directories: Iterable[Path] = ()) -> None:
    """Add them to the record beside the last of `directories`, or else beside the bundled entries."""
    path = list_entry_directories(directories)[-1].parent / RECORD
    fresh = {each.checksum: each.status for each in verdicts if each.fresh}
    date, commit = today(), this_commit()
    with FileLock(path.with_name(".lock")):
        statuses = _read(path)
        for each in verdicts:
            if not each.fresh:
                statuses[each.checksum] = Status(each.status, fresh.get(each.checksum), date, commit)
        content = {checksum: vars(statuses[checksum]) for checksum in sorted(statuses)}
        write_whole(path, json.dumps(content, indent=1) + "\n")
