"""An entry: one JSON file with a submission's source, its scores and the data behind them."""

import json
import lzma
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from sensegym.board.packing import (
    beats_optimum,
    certificate_contradiction,
    certificate_from_json,
    certificate_to_json,
    contradiction,
    result_from_json,
    result_to_json,
)
from sensegym.board.provenance import check_provenance, this_commit, this_machine, today
from sensegym.board.submission import CLAIRVOYANT, SHIPPED, Submission, file_stem, normalize_name, sha256
from sensegym.bundled import ROOT
from sensegym.errors import SenseGymError
from sensegym.evaluation.protocol import Cell, CertificateCell, Protocol
from sensegym.evaluation.scoring import Result
from sensegym.evaluation.sweep_certificates import Cheapest
from sensegym.report.output_files import save_outputs
from sensegym.storage import check_header, write_whole

FORMAT = "sensegym-entry"
VERSION = 3
BUNDLED_ENTRIES = ROOT / "leaderboard" / "entries"
UNRANKED = re.compile(r"\.(quick|protocol-\d+)\.json$")  # Quick runs, and entries since scored anew.


def checksum(content: dict[str, Any]) -> str:
    return sha256(json.dumps({**content, "checksum": None}, sort_keys=True).encode())


@dataclass(frozen=True)
class Entry:
    submission: Submission
    protocol: Protocol
    results: list[Result]  # One per cell of the protocol, in its order.
    versions: dict[str, str]
    quick: bool = False
    certificates: list[Cheapest] = field(default_factory=list)  # One per task, unless the run was quick.
    date: str | None = None  # Of its run, as 2031-12-31. An old entry has none.
    commit: str | None = None  # SenseGym's, where it was known.
    checksum: str = field(default="", compare=False)  # Of its file, as it was scored or read.

    @classmethod
    def scored_here(
        cls,
        submission: Submission,
        protocol: Protocol,
        results: Iterable[Result],
        certificates: Iterable[Cheapest] = (),
        quick: bool = False,
    ) -> Entry:
        """Build the entry of a run on this machine, with its figures rounded as its file stores them."""

        def marked(result: Result) -> Result:
            return replace(result, pretrained=result.pretrained or submission.brings_weights)

        protocol = submission.select_protocol(protocol)
        by_cell = {(result.env, result.target_budget): marked(result) for result in results}
        by_task = {
            each.env: replace(each, result=each.result and marked(each.result)) for each in certificates
        }
        stored = [
            result_from_json(result_to_json(by_cell[cell.env, cell.budget]), cell.episodes)
            for cell in protocol.cells
        ]
        cheapest = [
            certificate_from_json(certificate_to_json(by_task[cell.env]), cell.episodes)
            for cell in protocol.certificates
        ]
        entry = cls(submission, protocol, stored, this_machine(), quick, cheapest, today(), this_commit())
        return replace(entry, checksum=checksum(entry._content()))

    @property
    def name(self) -> str:
        return self.submission.name

    @property
    def ranked(self) -> bool:
        return self.submission != CLAIRVOYANT

    @property
    def flags(self) -> dict[str, bool]:
        """Either flag excludes the entry from the main ranking."""
        pretrained = self.submission.brings_weights or any(result.pretrained for result in self._all_results)
        return {"pretrained": pretrained, "task_specific": bool(self.submission.task_specific_reason)}

    @property
    def labels(self) -> list[str]:
        """The flags that are set, as tables show them."""
        return [flag.replace("_", "-") for flag, is_set in self.flags.items() if is_set]

    @property
    def _all_results(self) -> list[Result]:
        return [*self.results, *(each.result for each in self.certificates if each.result)]

    def find_impossible_score(self) -> str | None:
        """Where it beats a known optimum, if anywhere. Only the clairvoyant may."""
        return beats_optimum(self._all_results) if self.ranked else None

    def certificate(self, task: str) -> Cheapest:
        return {each.env: each for each in self.certificates}[task]

    def _content(self) -> dict[str, Any]:
        submission, hashes = self.submission, self.submission.hashes
        return {
            "format": FORMAT,
            "version": VERSION,
            "name": self.name,
            "description": submission.description,
            "task_specific": submission.declares_task_specific,
            "quick": self.quick,
            "date": self.date,
            "commit": self.commit,
            "versions": self.versions,
            "target": submission.target,
            "source_hashes": {path: hashes[path] for path in submission.sources},
            "weight_hashes": {path: hashes[path] for path in submission.weights},
            "sources": submission.sources,
            "protocol": {key: asdict(self.protocol)[key] for key in ("version", "cells", "certificates")},
            "results": [result_to_json(result) for result in self.results],
            "certificates": [certificate_to_json(each) for each in self.certificates],
        }

    def write(self, directory: Path) -> Path:
        """Weights go first, named by their hashes, so the directory is whole at every moment."""
        submission, content = self.submission, self._content()
        if not (submission.shipped or self.quick):
            for weights in submission.weights.values():
                write_whole(directory / "weights" / sha256(weights), weights)
        data = (json.dumps(content | {"checksum": checksum(content)}, indent=1) + "\n").encode()
        stem = file_stem(self.name)
        if self.quick:  # `submit` does not refuse a duplicate name for a quick run.
            return save_outputs(directory, {stem + "{}.quick.json": lambda path: path.write_bytes(data)})[0]
        path = directory / f"{stem}.json"
        write_whole(path, data)
        return path


def _read_weights(content: dict[str, Any], directory: Path) -> dict[str, bytes]:
    weights = {}
    for name, digest in content["weight_hashes"].items():
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise SenseGymError(f"the hash of {name!r} is malformed")
        shipped = SHIPPED.get(content["name"])
        path = shipped.parent / name if shipped else directory / "weights" / digest
        if not path.is_file():
            raise SenseGymError(f"its weight file {name!r} is missing from {path}")
        weights[name] = path.read_bytes()
    return weights


def _read_certificate(stored: dict[str, Any], name: str, cell: CertificateCell) -> Cheapest:
    cheapest = certificate_from_json(stored, cell.episodes)
    result, expected = cheapest.result, (name, cell.env, None, cell.episodes)
    if (cheapest.scheduler, cheapest.env) != (name, cell.env) or (result and _run_of(result) != expected):
        raise SenseGymError(f"its certificate {cell} is another run's")
    if fault := certificate_contradiction(cheapest, cell.alpha):
        raise SenseGymError(f"its certificate was altered: {cell}, {fault}")
    return cheapest


def _run_of(result: Result) -> tuple[str, str, float | None, int]:
    return result.scheduler, result.env, result.target_budget, result.episodes


def _parse(content: dict[str, Any], directory: Path) -> Entry:
    check_header("it", content, FORMAT, VERSION)
    if content["quick"]:
        raise SenseGymError("it is a quick run, which is never ranked")
    cells = tuple(Cell(**cell) for cell in content["protocol"]["cells"])
    certificate_cells = tuple(CertificateCell(**cell) for cell in content["protocol"].get("certificates", ()))
    protocol = Protocol(int(content["protocol"]["version"]), cells, certificate_cells)
    submission = Submission(
        content["name"],
        content["description"],
        content["target"],
        content["sources"],
        _read_weights(content, directory),
        bool(content.get("task_specific")),
    )
    claimed = content["source_hashes"] | content["weight_hashes"]
    for path, digest in submission.hashes.items():
        if claimed.get(path) != digest:
            raise SenseGymError(f"{path!r} does not match its hash: it was altered after scoring")
    results = []
    for cell, stored in zip(protocol.cells, content["results"], strict=True):
        result = result_from_json(stored, cell.episodes)
        if _run_of(result) != (submission.name, cell.env, cell.budget, cell.episodes):
            raise SenseGymError(f"its result {cell} is another run's")
        if fault := contradiction(result):
            raise SenseGymError(f"its score was altered: {cell}, {fault}")
        results.append(result)
    certificates = [
        _read_certificate(stored, submission.name, cell)
        for cell, stored in zip(protocol.certificates, content.get("certificates", ()), strict=True)
    ]
    if content["checksum"] != checksum(content):
        raise SenseGymError("it does not match its checksum: it was altered after scoring")
    date, commit, versions = content.get("date"), content.get("commit"), dict(content["versions"])
    check_provenance(date, commit)
    return Entry(
        submission, protocol, results, versions, False, certificates, date, commit, content["checksum"]
    )


def read_entry(path: Path, protocol: Protocol | None = None) -> Entry:
    """Read an entry, and refuse any fault that shows without running it.

    An entry is one JSON file, named by a plain form of the scheduler's name. Its weights lie in `weights/`
    beside it, each named by its SHA-256. Shipped schedulers keep theirs in `agents/weights/`.

    | Key | Holds |
    |---|---|
    | `format`, `version` | `"sensegym-entry"` and 3. |
    | `name`, `description` | At most 60 and 200 printable characters. |
    | `task_specific` | The scheduler's own declaration. If the key is absent, only its sources can mark it. |
    | `quick` | Whether the run was quick. Such an entry is refused. |
    | `protocol` | Its `version`, its tasks and budgets (`cells`), and its `certificates`. |
    | `date`, `commit` | The day of its run, and SenseGym's commit. An edited clone records no commit. |
    | `versions` | SenseGym, Python, the numerical libraries, the system and the processor. |
    | `target`, `sources` | The file or `module:Class` to load, and each source's text by relative path. |
    | `source_hashes`, `weight_hashes` | SHA-256 by relative path. |
    | `results` | For each task and budget, the fields of a `Result`, and `per_cluster`. |
    | `certificates` | For each task, `scheduler`, `env`, and a `result` or the `reason` for none. |
    | `checksum` | SHA-256 of the entry as JSON, with sorted keys and this key null. It is no signature. |

    `per_cluster` has the `violated_interval_steps` and `steps` of each episode, or of each recording on a
    replayed task. A certificate's also has `violated_intervals`, `intervals` and `played_steps`. Each column
    is rounded along its running sum, stored as the four byte planes of little-endian uint32, compressed with
    xz and written in base64. Where the threshold depended on the test episodes, `weighted_icv_adjustments`
    has each one's effect on the violated steps through it. That column is signed, and is zigzag-encoded.
    `weighted_icv_flat_scale` is the factor that gives it at the flat end of its slope's error bar.

    Version 2 has no adjustments. Version 1 also has no date, commit or certificates. A field of `Result`
    that an entry predates, such as `lost_time` in version 1, reads as None.

    An entry is refused if a hash or the checksum fails, or if a weighted ICV, its upper bound or a
    certificate contradicts `per_cluster`. Given a protocol, it is also refused if:

    - It is from another protocol.
    - It has code among its weights.
    - It takes the name of a shipped scheduler or a reference, ignoring case and spacing.
    - It beats a known optimum: a weighted ICV's upper bound, at confidence 1 - 10⁻⁶, is more than 1% below
      it. A certificate is judged at the senses that it took. The clairvoyant is exempt.

    Args:
        path: The entry's file.
        protocol: The protocol that it is to be ranked under, if any.

    Returns:
        The entry, with its `name`, `results` and `certificates`.

    Examples:
        >>> from sensegym.board.entry import BUNDLED_ENTRIES, read_entry
        >>> read_entry(BUNDLED_ENTRIES / "uniform.json").results[0].env
        'SenseGym/PushT-Coast-v0'
    """
    name = path.stem
    try:
        content = json.loads(path.read_bytes())
        name = content["name"]
        entry = _parse(content, path.parent)
        if protocol and entry.protocol != entry.submission.select_protocol(protocol):
            theirs, ours = entry.protocol.version, protocol.version
            fault = f"its run, of protocol version {theirs}, is not the protocol's, version {ours}"
            if theirs == ours:
                fault = "its tasks, budgets, episodes or seed are not the protocol's"
            raise SenseGymError(f"{fault}; `sensegym submit {path} --out {path.parent}` scores it anew")
        if protocol:
            entry.submission.check_rankable()
            if reason := entry.find_impossible_score():
                raise SenseGymError(reason)
        return entry
    except SenseGymError as error:
        raise SenseGymError(f"{name!r} ({path.name}): {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, lzma.LZMAError) as error:
        fault = f"it is damaged, or is not an entry ({type(error).__name__}: {error})"
        raise SenseGymError(f"{name!r} ({path.name}): {fault}") from error


def list_entry_directories(directories: Iterable[Path] = ()) -> list[Path]:
    """The bundled directory and then these, each once."""
    return list(dict.fromkeys(directory.resolve() for directory in (BUNDLED_ENTRIES, *directories)))


def _find_mismatched_names(entries: Iterable[Entry]) -> list[str]:
    """The entries whose cluster count in some cell is not the most common one."""
    cluster_counts: defaultdict[Cell, dict[str, int]] = defaultdict(dict)
    for entry in entries:
        for cell, result in zip(entry.protocol.cells, entry.results, strict=True):
            cluster_counts[cell][entry.name] = len(result.per_episode.clusters)
    names: set[str] = set()
    for counts in cluster_counts.values():
        expected_count = statistics.mode(counts.values())
        names.update(name for name, count in counts.items() if count != expected_count)
    return sorted(names)


def read_entries(protocol: Protocol, directories: Iterable[Path] = ()) -> tuple[list[Entry], list[str]]:
    """The bundled entries and those in `directories`, with the clairvoyant's; and a line per refusal.

    The same submission in a later directory takes the earlier one's place. `UNRANKED` files are passed over.
    """
    entries: dict[str, Entry] = {}
    refusals = []
    for directory in list_entry_directories(directories):
        seen = set()
        for path in sorted(directory.glob("*.json")):
            if UNRANKED.search(path.name):
                continue
            try:
                entry = read_entry(path, protocol)
            except SenseGymError as error:
                refusals.append(str(error))
                continue
            key = normalize_name(entry.name)
            if key in seen or (key not in SHIPPED and entries.get(key, entry).submission != entry.submission):
                refusals.append(f"{entry.name!r} ({path.name}): duplicate name, which another entry has")
            else:
                entries[key] = entry
            seen.add(key)
    mismatched = _find_mismatched_names(entries.values())
    refusals += [
        f"{name!r}: its per-episode data is not of the other entries' episodes" for name in mismatched
    ]
    return [entry for entry in entries.values() if entry.name not in mismatched], refusals
