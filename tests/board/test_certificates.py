"""The second ranking, the ranking without weights, and the references."""

import json
import math
import os
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import pytest

import sensegym
from sensegym.board.entry import Entry, checksum, read_entries, read_entry
from sensegym.board.ranking import Board, relative_senses
from sensegym.board.submission import CLAIRVOYANT
from sensegym.board.verification import confirm
from sensegym.bundled import ROOT, import_file
from sensegym.evaluation.checkpoints import Checkpoints, Outcome
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.optimum import optimal_score, optimal_senses
from sensegym.evaluation.protocol import CertificateCell
from sensegym.evaluation.sweep_certificates import Cheapest, find_cheapest
from sensegym.tasks.switch_optimum import bayes_frontier

SWITCH, CART = "SenseGym/Switch-Coast-v0", "SenseGym/HazardCart-Coast-v0"
CELLS = tuple(CertificateCell(task, 0.1, 40, 64, 100) for task in (SWITCH, CART))


@cache
def direct(cell):
    return sensegym.evaluate("uniform", **asdict(cell))


def use(protocol, monkeypatch):
    monkeypatch.setattr("sensegym.evaluation.protocol.load_protocol", lambda full=True: protocol)
    return protocol


@pytest.fixture
def on_cart(protocol, monkeypatch):
    return use(replace(protocol, cells=protocol.cells[-1:], certificates=CELLS[1:]), monkeypatch)


@pytest.fixture
def certified(make_entry, protocol, monkeypatch):
    """An entry with uniform's certificates, times a factor per task. None is a task without one."""
    protocol = use(replace(protocol, certificates=CELLS), monkeypatch)

    def make(name, factors=(1, 1), **options):
        plain = make_entry(name, **options)
        certificates = [
            Cheapest(
                name, cell.env, replace(direct(cell), scheduler=name, budget=factor * direct(cell).budget)
            )
            if factor
            else Cheapest(name, cell.env, reason="it fails")
            for cell, factor in zip(CELLS, factors, strict=True)
        ]
        return Entry.scored_here(plain.submission, protocol, plain.results, certificates)

    return make


def test_the_second_ranking_is_a_geometric_mean_in_which_failing_costs_every_step(certified):
    factors = {"uniform": (1, 1), "twin": (1, 1.0001), "lean": (0.5, 0.125), "fails": (None, 0.5)}
    ranking = Board([certified(name, each) for name, each in factors.items()]).everyone
    assert [*ranking.certificate_ranks.items()] == [("lean", 1), ("uniform", 2), ("twin", 2), ("fails", 4)]
    assert ranking.certificate_scores["lean"] == pytest.approx(0.25)
    assert ranking.certificate_scores["fails"] == pytest.approx(math.sqrt(0.5 / direct(CELLS[0]).budget))


def test_weight_files_cannot_be_denied_and_are_left_out_of_one_ranking(certified):
    heavy = certified("heavy", (0.5, 0.5), weights={"w.npz": b"1"})
    assert all(result.pretrained for result in heavy.results)
    heavy = replace(heavy, results=[replace(result, pretrained=False) for result in heavy.results])
    hidden = certified("hidden", (0.5, 0.5))
    sources = hidden.submission.sources | {"w.txt": "1"}
    hidden = replace(hidden, submission=replace(hidden.submission, sources=sources))
    board = Board([heavy, hidden, certified("uniform")])
    assert board.everyone.ranks == board.everyone.certificate_ranks == {"heavy": 1, "hidden": 1, "uniform": 3}
    assert board.main.ranks == board.main.certificate_ranks == {"uniform": 1}


def test_grouped_tasks_count_as_one_in_the_second_ranking(certified):
    tasks = ["SenseGym/PushT-Coast-v0", "SenseGym/PushTPixels-Coast-v0", SWITCH]
    uniform = replace(certified("uniform"), certificates=[Cheapest("uniform", task) for task in tasks])
    assert relative_senses([0.5, 0.125, 1], uniform) == pytest.approx(0.5)


def test_references_are_in_every_table_and_take_no_rank(certified, bundled, run):
    seer = certified("clairvoyant")
    for entry in (
        certified("uniform"),
        certified("random", (1, None)),
        replace(seer, submission=CLAIRVOYANT),
    ):
        entry.write(bundled)
    found = run("leaderboard --json")
    for standings in ("standings", "certificate_standings"):
        assert [(each["name"], each["rank"]) for each in found[standings]] == [("uniform", 1), ("random", 2)]
    clairvoyant, optimum = found["references"]
    assert clairvoyant["score"] < 1 == clairvoyant["certificate_score"]
    assert [each["weighted_icv"] for each in optimum["weighted_icv"]] == [*bayes_frontier([0.04, 0.1])]
    assert (optimum["score"], list(optimum["senses"])) == (None, [SWITCH])
    pages = [Path("leaderboard", name).read_text("utf-8") for name in ("README.md", "index.html")]
    for text in (run("leaderboard"), *pages):
        assert "not certified" in text
        assert f"{optimum['senses'][SWITCH]:.4f}" in text
        assert f"{clairvoyant['score']:.3f}" in text
    assert all(f"{optimal_score(SWITCH, 0.04):.4f}" in text for text in pages)


def test_the_optimal_certificate_is_where_the_optimum_meets_the_level():
    assert bayes_frontier([optimal_senses(SWITCH, 0.1)])[0] == pytest.approx(0.1, abs=1e-3)
    assert optimal_senses(CART, 0.1) is optimal_score(CART, 0.1) is None


def change(**changes):
    return lambda stored: stored[0]["result"].update(changes)


FORGERIES = {
    "senses": (change(budget=0.01), "claims 0.01 senses per step"),
    "score": (change(weighted_icv=0.0), "own episodes give"),
    "paper's ICV": (change(icv=0.0), "as its ICV"),
    "uncertified": (change(certified=False), "its own result denies"),
    "another task's": (lambda stored: stored.reverse(), "another run's"),
    "left out": (lambda stored: stored.pop(), "damaged"),
    "blank": (lambda stored: stored[0].update(result=None), "neither a certificate nor a reason"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_certificate_is_refused_even_with_a_mended_checksum(forgery, certified, tmp_path):
    entry = certified("mine", (1, None))
    path = entry.write(tmp_path)
    assert read_entry(path) == entry
    content, (edit, message) = json.loads(path.read_text()), FORGERIES[forgery]
    edit(content["certificates"])
    path.write_text(json.dumps(content | {"checksum": checksum(content)}))
    with pytest.raises(sensegym.SenseGymError, match=message):
        read_entry(path)


def test_a_certificate_that_its_own_episodes_refute_is_refused(certified, tmp_path):
    lazy = sensegym.evaluate("uniform", SWITCH, 0.02, episodes=40, seed=100)
    claim = Cheapest("uniform", SWITCH, replace(lazy, target_budget=None, certified=True))
    entry = certified("uniform")
    with pytest.raises(sensegym.SenseGymError, match="its own result denies"):
        read_entry(replace(entry, certificates=[claim, entry.certificates[1]]).write(tmp_path))


def test_a_certificate_must_reproduce(certified):
    def verdict(claimed, rerun=(1, 1), **versions):
        entry = certified("mine", claimed)
        return confirm(replace(entry, versions=entry.versions | versions), certified("mine", rerun)).status

    assert verdict((1, 1)) == verdict((1, None), (1, None)) == "identical"
    assert verdict((1, 0.99)) == verdict((1, None)) == "refused"
    assert verdict((1, 0.95), processor="other") == "close"
    assert verdict((1, 0.8), processor="other") == verdict((1, 1), (None, 1), processor="other") == "refused"


def test_rows_that_depend_on_each_other_get_a_reason_and_both_kinds_resume(tmp_path):
    class Relative(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["age"][:, 0] + len(obs["age"])

    with EnvRunner(CART) as env_runner:
        found = [find_cheapest("mine", each, env_runner, CELLS[1]) for each in (Relative, "uniform")]
    assert "depends on the other episodes" in found[0].reason
    assert [each.senses for each in found] == [1, direct(CELLS[1]).budget]
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save("key", Outcome(certificates=found))
    assert checkpoints.load("key").certificates == found


def test_an_entry_without_a_certificate_is_ranked_and_verified(on_cart, run, write_scheduler):
    lazy = write_scheduler(body="threshold = 40", urgency='obs["age"][:, 0]')
    printed = run(f"submit uniform {lazy} --workers 1")
    assert f"Not certified on {CART}: it fails level 0.1" in printed
    assert f"take {1 / direct(CELLS[1]).budget:.3f} of uniform's senses, and would rank 2 of 2" in printed
    assert read_entry(Path("runs/entries/uniform.json")).certificates[0].result == direct(CELLS[1])
    verdicts = run("leaderboard --entries runs/entries --only mine --workers 1 --json")["verdicts"]
    assert [each["status"] for each in verdicts] == ["identical", "holds"]


def test_bench_shows_certificates_and_references(certified, run, monkeypatch):
    monkeypatch.setattr("sensegym.scheduling.registry.list_schedulers", lambda: ["uniform"])
    printed = run(f"bench --full --envs {SWITCH} --workers 1")
    certificate, foreseen = json.loads(Path("runs/bench.json").read_text())["certificates"]
    assert certificate["result"] == direct(CELLS[0]).to_dict()
    assert foreseen["result"]["budget"] < certificate["result"]["budget"]
    rows = [line.split() for line in printed.splitlines()]
    assert [row[0] for row in rows if row].count("clairvoyant") == 2
    at_budgets, cheapest = ([*map(float, row[1:])] for row in rows if row[:1] == ["optimum"])
    assert at_budgets == pytest.approx(bayes_frontier([0.04, 0.1]), abs=1e-3)
    assert cheapest == pytest.approx([optimal_senses(SWITCH, 0.1)], abs=1e-4)


def test_remaking_named_schedulers_resumes_and_keeps_the_others(on_cart, bundled, run, monkeypatch):
    remake = import_file(ROOT / "leaderboard/remake.py")
    monkeypatch.setattr(remake, "BUNDLED_ENTRIES", bundled)
    monkeypatch.setattr(remake, "PINS", bundled.parent / "pins.json")
    monkeypatch.setattr(remake, "README", bundled.parent / "main.md")
    monkeypatch.setattr(remake, "load_protocol", lambda: on_cart)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    remake.README.write_text("<!-- results -->\n<!-- /results -->\n")
    remake.PINS.write_text(json.dumps({"random": {"checksum": "kept"}}))

    def interrupt(names, workers):
        raise KeyboardInterrupt

    monkeypatch.setattr(remake, "scores", interrupt)
    with pytest.raises(KeyboardInterrupt):
        remake.remake(("uniform", "clairvoyant"), workers=2)
    monkeypatch.setattr(remake, "scores", lambda names, workers: {name: {} for name in names})
    with monkeypatch.context() as patch:
        patch.setattr("sensegym.evaluation.jobs.Runner._start_jobs", None)  # Nothing is left to run.
        remake.remake(("uniform", "clairvoyant"), workers=2)
    assert {name: pin["checksum"] for name, pin in json.loads(remake.PINS.read_text()).items()} == {
        "random": "kept",
        **{name: remake.checksum_of(name) for name in ("uniform", "clairvoyant")},
    }
    assert [entry.ranked for entry in read_entries(on_cart)[0]] == [False, True]
    assert "*clairvoyant*" in (bundled.parent / "README.md").read_text("utf-8")
    assert "| uniform |" in remake.README.read_text("utf-8")
    assert "every figure reproduces" in run("leaderboard --only clairvoyant --workers 1")
