import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import sensegym
from sensegym.board.entry import Entry, read_entry
from sensegym.board.isolation import Limits, collect, jobs_for
from sensegym.board.verification import confirm, judge_fresh
from sensegym.evaluation.scoring import score


def altered(entry, protocol, change):
    """A consistent entry whose first cell has other violated steps, as if made on another processor."""
    episodes = sensegym.evaluate("uniform", **asdict(protocol.cells[0])).per_episode
    violated = change(episodes.totals["violated_interval_steps"].copy())
    episodes = replace(episodes, totals=episodes.totals | {"violated_interval_steps": violated})
    first = score(
        episodes, 0.04, "padded", sensegym.make_scheduler("uniform"), protocol.cells[0].env, None, True
    )
    forged = Entry.scored_here(entry.submission, protocol, [first, *entry.results[1:]])
    return replace(forged, versions=forged.versions | {"processor": "other"})


def flip_two(violated):
    violated[:2] += [-20, 5]
    return violated


def test_a_few_flipped_decisions_pass_only_from_another_machine_and_earn_nothing(make_entry, protocol):
    honest = make_entry("uniform")
    claimed = altered(honest, protocol, flip_two)
    verdict = confirm(claimed, honest)
    assert (verdict.status, verdict.rerun) == ("close", honest)
    assert confirm(replace(claimed, versions=honest.versions), honest).status == "refused"


@pytest.mark.parametrize(
    "change", [lambda steps: steps - 1, lambda steps: np.where(np.arange(100) < 25, 0, steps)]
)
def test_a_steady_or_large_gain_is_refused_from_any_machine(change, make_entry, protocol):
    honest = make_entry("uniform")
    verdict = confirm(altered(honest, protocol, change), honest)
    assert verdict.status == "refused"
    assert "claims weighted_icv" in verdict.detail


def test_a_consistent_forgery_is_caught_by_running_it(board, make_entry, refusal, tmp_path):
    stolen = [replace(result, scheduler="random") for result in make_entry("uniform").results]
    replace(make_entry("random"), results=stolen).write(board)
    assert "refused 'random': its score does not reproduce" in refusal("leaderboard --only random")
    assert "refused 'random': it failed verification on" in refusal("leaderboard")
    assert not list((tmp_path / "leaderboard").iterdir())


def test_close_is_recorded_for_the_verifiers_figures_alone(board, make_entry, protocol, run):
    def get_status(options=""):
        run(f"leaderboard {options}")
        return json.loads(Path("leaderboard/schedulers/uniform.json").read_text())["status"]

    altered(make_entry("uniform"), protocol, flip_two).write(board)
    assert get_status("--only uniform --workers 1") == "close"
    assert get_status() == "not verified"
    shutil.copy("leaderboard/rerun/uniform.json", board)
    assert get_status() == "close"


@pytest.mark.parametrize(
    ("body", "name", "expected"),
    [
        ("", "ppo", "pretrained = True and task_specific = True"),
        ("pretrained = True", "hazard-clock-physics", "task_specific = True"),
        ("pretrained = task_specific = True", "ppo", None),
        ("", "cusum", None),
    ],
)
def test_an_entry_must_declare_the_flags_of_a_shipped_scheduler_that_it_uses(
    body, name, expected, write_scheduler, protocol
):
    body += f"\n    def fit(self, budget, data): self.inner = sensegym.make_scheduler({name!r})"
    (submission,) = collect([write_scheduler(body=body)], Limits())
    (job,) = jobs_for(submission, replace(protocol, cells=protocol.cells[:1]), Limits(), check=False)
    failure = job.run(None).failure
    assert (failure and failure.partition(f"{name!r}, so its class must set ")[2]) == expected


@pytest.mark.parametrize(("loss", "expected"), [(1.03, "holds"), (1.08, "refused")])
def test_a_loss_below_each_tasks_limit_is_refused_by_the_overall_score(loss, expected, make_entry):
    def scale_scores(entry, factor):
        """Every episode gets the same score, so there is no test error."""
        results = []
        for result in entry.results:
            totals = result.per_episode.totals
            totals = totals | {"violated_interval_steps": 0.5 * factor * totals["steps"]}
            episodes = replace(result.per_episode, totals=totals, adjustments={})
            results.append(replace(result, weighted_icv=0.5 * factor, per_episode=episodes))
        return replace(entry, results=results)

    verdict = judge_fresh(scale_scores(make_entry("mine"), 1), scale_scores(make_entry("mine"), loss))
    assert (verdict.status, "overall" in verdict.detail) == (expected, True)


def test_a_declaration_reaches_the_entry_and_cannot_be_removed_from_it(board, write_scheduler, run, refusal):
    printed = run(f"submit {write_scheduler(body='task_specific = True')} --out {board} --workers 1")
    assert "It is task-specific (it sets task_specific = True)" in printed
    entry = read_entry(board / "mine.json")
    assert entry.labels == ["task-specific"]
    replace(entry, submission=replace(entry.submission, declares_task_specific=False)).write(board)
    assert "its entry does not" in refusal("leaderboard --only mine --workers 1")


def test_secret_episodes_pass_an_honest_entry(board, make_entry, run, caplog):
    make_entry("mine").write(board)
    printed = run("leaderboard --only mine --fresh-seed 100 --json")
    public, secret = printed["verdicts"]
    assert (public["status"], secret["status"], printed["fresh_seed"]) == ("identical", "holds", "100")
    assert "+0.0%" not in secret["detail"]
    assert "could guess fresh_seed=100" in caplog.text


@pytest.mark.parametrize("seeds", [[1, 2], [1, 1, 2], [-1, 1, 2], [0.5, 1, 2]])
def test_invalid_test_seeds_are_refused(seeds, protocol):
    with pytest.raises(sensegym.SenseGymError, match=r"test_seeds must have a distinct .* episodes=3"):
        sensegym.evaluate("uniform", protocol.tasks[0], 0.1, episodes=3, test_seeds=seeds)


def test_a_fresh_seed_exposes_memorised_episodes(make_entry, protocol):
    """It knows the public episodes by their first belief, and senses at random on all others."""
    cell = protocol.cells[1]
    protocol = replace(protocol, cells=(cell,))
    known = set()

    class Memorising(sensegym.Scheduler):
        learning = True

        def urgency(self, obs):
            if obs["step"][0, 0] == 1:
                keys = self.random()
                known.update(keys if self.learning else ())
                self.familiar = np.isin(keys, list(known))
            return np.where(self.familiar, obs["age"][:, 0] / 11, self.random())

    def entry(seed):
        result = sensegym.evaluate(Memorising, **asdict(replace(cell, seed=seed)))
        return Entry.scored_here(make_entry("mine").submission, protocol, [result])

    public = entry(cell.seed)
    Memorising.learning = False
    verdict = judge_fresh(public, entry(101))
    assert verdict.status == "refused"
    assert "depends on the public episodes" in verdict.detail
