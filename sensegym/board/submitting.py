"""From schedulers to entries, and where each would stand on the board."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from sensegym.board.entry import Entry, read_entries, read_entry
from sensegym.board.isolation import Limits, collect, jobs_for, run_groups
from sensegym.board.ranking import REFERENCE, Ranking, reference_among, relative_score
from sensegym.board.submission import Submission, file_stem, normalize_name
from sensegym.errors import SenseGymError
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import Protocol
from sensegym.evaluation.scoring import Result


@dataclass
class Placing:
    """`score` is None on a board without uniform. A quick run has no `rank`, only an `estimated_place`.

    Ranks are in the main ranking, or among all entries for one that is pretrained or task-specific.
    """

    entry: Entry
    path: Path
    score: float | None = None
    rank: int | None = None
    estimated_place: int | None = None
    out_of: int | None = None
    tied_with: Sequence[str] = ()
    certificate_score: float | None = None
    certificate_rank: int | None = None
    clairvoyant: Entry | None = None  # The board's, to show beside it.

    def to_dict(self) -> dict[str, Any]:
        placing = {key: value for key, value in vars(self).items() if key not in ("entry", "clairvoyant")}
        return {
            "name": self.entry.name,
            **self.entry.flags,
            **placing,
            "path": str(self.path),
            "results": [each.to_dict() for each in self.entry.results],
            "certificates": [each.to_dict() for each in self.entry.certificates],
        }

    def __str__(self) -> str:
        if not self.entry.labels:
            return self._format_ranks()
        reason = self.entry.submission.task_specific_reason
        labels = " and ".join(self.entry.labels) + (f" ({reason})" if reason else "")
        return f"{self._format_ranks()}\nIt is {labels}, so it is ranked only among all entries."

    def _format_ranks(self) -> str:
        name = repr(self.entry.name)
        never = " A quick run is never ranked." * self.entry.quick
        if not self.entry.ranked:
            return f"{name} is a reference, and is never ranked."
        if self.score is None:
            return f"{name} has no overall score, since the board has no entry for uniform.{never}"
        scores = f"{name} scores {self.score:.3f} overall (uniform is 1, and lower is better)"
        if self.entry.quick:
            return f"{scores}, roughly place {self.estimated_place} of {self.out_of}.{never}"
        ties = f", tied with {', '.join(self.tied_with)}" if self.tied_with else ""
        first = f"{scores}, and would rank {self.rank} of {self.out_of}{ties}."
        if self.certificate_score is None:
            return first
        return (
            f"{first}\nIts certificates take {self.certificate_score:.3f} of uniform's senses, "
            f"and would rank {self.certificate_rank} of {self.out_of}."
        )


def _try_read_entry(path: Path) -> Entry | None:
    with suppress(SenseGymError, OSError):
        return read_entry(path)
    return None


def _check_name(submission: Submission, board: Sequence[Entry], out: Path | None) -> None:
    """A name stays with the files that hold it. An entry under `out` that is not ranked holds it too."""
    holders: list[Entry | None] = [
        entry for entry in board if normalize_name(entry.name) == normalize_name(submission.name)
    ]
    if out and (path := out / f"{file_stem(submission.name)}.json").exists():
        holders.append(_try_read_entry(path))
    if not submission.shipped and any(not each or each.submission != submission for each in holders):
        raise SenseGymError(
            f"duplicate name: {submission.name!r} already has an entry, made from other files; "
            "choose another name, or pass --replace if that entry is yours"
        )


def _compute_placing(entry: Entry, path: Path, board: Sequence[Entry]) -> Placing:
    placing = Placing(entry, path, clairvoyant=next((each for each in board if not each.ranked), None))
    if not entry.ranked or REFERENCE not in [other.name for other in board]:
        return placing
    name = entry.name
    others = [each for each in board if each.ranked and normalize_name(each.name) != normalize_name(name)]
    others = [each for each in others if entry.labels or not each.labels]
    placing.out_of = len(others) + 1
    if entry.quick:  # On its own budgets alone. Its episodes are not the board's, so no paired test applies.

        def select_results(other: Entry) -> list[Result]:
            by_cell = {(result.env, result.target_budget): result for result in other.results}
            return [by_cell[cell.env, cell.budget] for cell in entry.protocol.cells]

        uniform = select_results(reference_among(board))
        placing.score = score = relative_score(entry.results, uniform)
        better_count = sum(relative_score(select_results(other), uniform) < score for other in others)
        placing.estimated_place = better_count + 1
        return placing
    ranking = Ranking([*others, entry])
    standing = ranking.standings[name]
    placing.score, placing.rank, placing.tied_with = standing.score, standing.rank, standing.tied_with
    placing.certificate_score = ranking.certificate_scores.get(name)
    placing.certificate_rank = ranking.certificate_ranks.get(name)
    return placing


def submit(
    schedulers: Sequence[str],
    protocol: Protocol,
    runner: Runner,
    limits: Limits,
    quick: Protocol | None = None,
    replace: bool = False,
) -> list[Placing]:
    """Check and score each scheduler, and write its entry under `runner.out`. One failure writes none.

    With `quick`, that protocol is run in place of the board's own. Another protocol's entry is kept aside.
    """
    submissions = collect(schedulers, limits, runner.workers)
    names = [submission.name for submission in submissions]
    if len(set(map(normalize_name, names))) < len(names):
        raise SenseGymError(f"duplicate name among {', '.join(names)}")

    def checked_board() -> list[Entry]:
        board, _ = read_entries(protocol, [runner.out])
        other_entries, out = (read_entries(protocol)[0], None) if quick else (board, runner.out)
        for submission in submissions:
            submission.check_rankable()
            if not replace:
                _check_name(submission, other_entries, out)
        return board

    checked_board()
    run = quick or protocol
    outcomes = run_groups([jobs_for(each, run, limits) for each in submissions], runner)
    entries = [
        Entry.scored_here(each, run, outcome.results, outcome.certificates, bool(quick))
        for each, outcome in zip(submissions, outcomes, strict=True)
    ]
    for entry in entries:
        if fault := entry.find_impossible_score():
            raise SenseGymError(f"{entry.name!r} is refused: {fault}")
    with FileLock(runner.out / ".lock"):  # Another run may have taken a name meanwhile.
        board = checked_board()
        for name in [each.name for each in submissions if not (quick or each.shipped)]:
            held = _try_read_entry(path := runner.out / f"{file_stem(name)}.json")
            if held and held.protocol.version != protocol.version:
                path.replace(path.with_suffix(f".protocol-{held.protocol.version}.json"))
        paths = [entry.write(runner.out) for entry in entries]
    if not quick:
        board = [*{normalize_name(entry.name): entry for entry in [*board, *entries]}.values()]
    return [_compute_placing(entry, path, board) for entry, path in zip(entries, paths, strict=True)]
