"""The overall scores, relative to uniform sensing, the rankings by them, and the unranked references."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sensegym.board.entry import Entry
from sensegym.board.submission import OPTIMUM
from sensegym.errors import SenseGymError
from sensegym.evaluation.optimum import optimal_score, optimal_senses
from sensegym.evaluation.protocol import load_protocol
from sensegym.evaluation.ranks import FLOOR, shared_ranks
from sensegym.evaluation.scoring import Result, cluster_ratio
from sensegym.stats.bounds import ratio_influence
from sensegym.stats.paired import Ratio, compute_widest_difference

REFERENCE = "uniform"
Z_95 = 1.96


def compute_weights(tasks: Sequence[str]) -> np.ndarray:
    """Return a weight for each item of `tasks`, which names a task once per budget. They sum to 1.

    Each group of the protocol weighs as much as one ungrouped task, however many budgets it has.
    """
    groups = load_protocol().groups
    cell_counts = Counter(tasks)
    task_counts = Counter(groups.get(task, task) for task in cell_counts)
    shares = [1 / (task_counts[groups.get(task, task)] * cell_counts[task]) for task in tasks]
    return np.array(shares) / len(task_counts)


def _compute_mean_log(values: Iterable[float], tasks: Sequence[str]) -> float:
    return math.fsum(compute_weights(tasks) * np.log(list(values)))


def relative_to(scores: Sequence[float], reference: Sequence[Result]) -> float:
    """The geometric mean over tasks and budgets of (weighted ICV + FLOOR) / (the reference's + FLOOR)."""
    ratios = np.add(scores, FLOOR) / [each.weighted_icv + FLOOR for each in reference]
    return math.exp(_compute_mean_log(ratios, [each.env for each in reference]))


def relative_score(results: Sequence[Result], reference: Sequence[Result]) -> float:
    """The same for results on the same tasks and budgets."""
    return relative_to([result.weighted_icv for result in results], reference)


def relative_senses(senses: Sequence[float], uniform: Entry) -> float:
    """The geometric mean over tasks of the certified senses per step, relative to uniform's."""
    ratios = np.divide(senses, [each.senses for each in uniform.certificates])
    return math.exp(_compute_mean_log(ratios, [each.env for each in uniform.certificates]))


def linearised(results: Sequence[Result], flat: bool = False) -> Ratio:
    """The mean log score as a mean over clusters, to first order, which is the form that paired tests take.

    Cluster k of every result counts as one: a task's budgets, and some tasks, share their episodes.
    `flat` is as for `cluster_ratio`.
    """
    count = max(len(cluster_ratio(result.per_episode)[1]) for result in results)
    influences, tasks = np.zeros(count), [result.env for result in results]
    for result, weight in zip(results, compute_weights(tasks), strict=True):
        own = ratio_influence(*cluster_ratio(result.per_episode, flat=flat))
        influences[: len(own)] += weight * own / (result.weighted_icv + FLOOR)
    mean_log = _compute_mean_log((result.weighted_icv + FLOOR for result in results), tasks)
    return mean_log + count * influences, np.ones(count)


def on_task(entry: Entry, task: str) -> list[Result]:
    return [result for result in entry.results if result.env == task]


@dataclass(frozen=True)
class Standing:
    entry: Entry
    rank: int
    score: float
    interval: tuple[float, float]
    tied_with: list[str]  # The others of its rank.
    task_scores: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "entry"}
        valid_cells = sum(result.valid for result in self.entry.results)
        return {"name": self.entry.name, **fields, **self.entry.flags, "valid_cells": valid_cells}


def reference_among(entries: Sequence[Entry]) -> Entry:
    for entry in entries:
        if entry.name == REFERENCE:
            return entry
    raise SenseGymError(f"ranking needs an entry for {REFERENCE!r}: run `sensegym submit {REFERENCE}`")


def standings(entries: Sequence[Entry]) -> list[Standing]:
    """Ranked entries, best first. Every pair is tested on the overall score, with Holm's correction."""
    reference, ranked = reference_among(entries), {entry.name: entry for entry in entries if entry.ranked}
    scores = {name: relative_score(entry.results, reference.results) for name, entry in ranked.items()}
    ratios = {name: linearised(entry.results) for name, entry in ranked.items()}
    flat_ratios = {name: linearised(entry.results, flat=True) for name, entry in ranked.items()}
    ranks = shared_ranks(scores, ratios, flat_ratios)

    def make_standing(name: str, rank: int) -> Standing:
        entry, score = ranked[name], scores[name]
        difference = compute_widest_difference((ratios, flat_ratios), name, REFERENCE)
        spread = math.exp(Z_95 * difference.standard_error)
        tied_with = [other for other in ranks if other != name and ranks[other] == rank]
        task_scores = {
            task: relative_score(on_task(entry, task), on_task(reference, task))
            for task in entry.protocol.tasks
        }
        return Standing(entry, rank, score, (score / spread, score * spread), tied_with, task_scores)

    return [make_standing(name, rank) for name, rank in ranks.items()]


class Ranking:
    """One set of entries, ranked at matched budgets and by certificates. Ranks are by name, best first."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        uniform = reference_among(entries)
        self.standings = {each.entry.name: each for each in standings(entries)}
        self.entries = {name: each.entry for name, each in self.standings.items()}
        self.ranks = {name: each.rank for name, each in self.standings.items()}
        self.certificate_scores = {
            name: relative_senses([each.senses for each in entry.certificates], uniform)
            for name, entry in self.entries.items()
            if uniform.certificates
        }
        # No test applies: most of a certificate's variance is from its calibration episodes.
        self.certificate_ranks = shared_ranks(self.certificate_scores)

    def to_dict(self) -> dict[str, Any]:
        certified = [
            {"name": name, "rank": rank, "score": self.certificate_scores[name], **self.entries[name].flags}
            | {"certificates": [each.to_dict() for each in self.entries[name].certificates]}
            for name, rank in self.certificate_ranks.items()
        ]
        matched = [each.to_dict() for each in self.standings.values()]
        return {"standings": matched, "certificate_standings": certified}


class Reference:
    """A row that is never ranked: the clairvoyant's `entry`, or without one the optimum.

    An unknown figure is absent from its dict, and an overall one is None.
    """

    def __init__(self, uniform: Entry, entry: Entry | None = None) -> None:
        protocol = uniform.protocol
        self.entry, self.name = entry, entry.name if entry else OPTIMUM
        scores = {cell: optimal_score(cell.env, cell.budget) for cell in protocol.cells}
        senses = {cell.env: optimal_senses(cell.env, cell.alpha) for cell in protocol.certificates}
        if entry:
            pairs = zip(entry.protocol.cells, entry.results, strict=True)
            scores = {cell: result.weighted_icv for cell, result in pairs}
            senses = {each.env: each.senses for each in entry.certificates}
        known = {cell: score for cell, score in scores.items() if score is not None}
        self.weighted_icv = known
        self.senses = {task: value for task, value in senses.items() if value is not None}
        self.task_scores = {
            task: relative_to([known[cell] for cell in protocol.cells_of(task)], on_task(uniform, task))
            for task in protocol.tasks
            if protocol.middle(task) in known
        }
        self.score: float | None = None
        self.certificate_score: float | None = None
        if len(known) == len(protocol.cells):
            self.score = relative_to([*known.values()], uniform.results)
            self.certificate_score = relative_senses([*self.senses.values()], uniform) if senses else None

    def to_dict(self) -> dict[str, Any]:
        cells = [
            {"env": cell.env, "budget": cell.budget, "weighted_icv": value}
            for cell, value in self.weighted_icv.items()
        ]
        return {key: value for key, value in vars(self).items() if key != "entry"} | {"weighted_icv": cells}


class Board:
    """`main` ranks the entries that are neither pretrained nor task-specific, and `everyone` ranks all."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.uniform = reference_among(entries)
        self.protocol = self.uniform.protocol
        self.alpha = next((cell.alpha for cell in self.protocol.certificates), None)
        self.everyone = Ranking(entries)
        self.main = Ranking([entry for entry in entries if not entry.labels])
        references = [Reference(self.uniform, entry) for entry in entries if not entry.ranked]
        self.references = [each for each in (*references, Reference(self.uniform)) if each.weighted_icv]

    def to_dict(self) -> dict[str, Any]:
        return {
            "protocol": self.protocol.version,
            **self.everyone.to_dict(),
            "from_scratch": self.main.to_dict(),
            "references": [each.to_dict() for each in self.references],
        }
