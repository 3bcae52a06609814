"""Entries that know what no scheduler may, and honest ones that must not be taken for them."""

import pickle
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import sensegym
from sensegym.board.entry import Entry, read_entries
from sensegym.board.fresh import REPLAYED, Fresh, derive_seeds
from sensegym.board.isolation import Limits
from sensegym.board.packing import beats_optimum
from sensegym.board.submission import CLAIRVOYANT, Submission
from sensegym.board.submitting import submit
from sensegym.board.verification import judge_fresh, verify
from sensegym.core.registry import make_world
from sensegym.core.rollout import choose_every_step, run_rollout
from sensegym.core.seeds import Split
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.optimum import optimal_score
from sensegym.evaluation.protocol import Cell, CertificateCell, Protocol, load_protocol
from sensegym.evaluation.sweep_certificates import Cheapest, find_cheapest
from sensegym.tasks.switch_optimum import violation_chances
from sensegym.vnjepa.shipped import task_traces
from sensegym.vnjepa.simulation import simulate

SWITCH, PUSHT = "SenseGym/Switch-Coast-v0", "SenseGym/PushT-Coast-v0"
NAVIGATION = "SenseGym/Navigation-Coast-v0"
TOSSES = Protocol(7, (Cell(REPLAYED, 0.15, 200, 32, 101),), (CertificateCell(REPLAYED, 0.1, 200, 100, 101),))

LOOKS_UP = """
import numpy as np
import sensegym
from sensegym.vnjepa.shipped import task_traces

TRACES = task_traces("vn-1")
ROWS = {belief.tobytes(): row for row, belief in enumerate(TRACES.belief.astype(np.float32))}


class LooksUp(sensegym.Scheduler):
    def urgency(self, obs):
        rows = np.array([ROWS.get(belief.tobytes(), -1) for belief in obs["belief"]])
        age = obs["age"][:, 0].astype(int)
        coming = np.where(age > 16, 2, TRACES.errors[rows, np.minimum(age, 16) - 1] / TRACES.tolerance)
        return np.where(rows >= 0, coming, age / 7)
"""
# It tries the whole block of test seeds against the first angles, and then steps its own copy of the env.
SEARCHES = """
import functools, math
import numba, numpy as np
import sensegym
from sensegym.core.draws import uniform
from sensegym.core.registry import make_world
from sensegym.core.seeds import BLOCK, Split
from sensegym.pusht.scene import _START

FIRST = int(Split.TEST * BLOCK)


@functools.cache
@numba.njit
def find_seed(*turns):
    for seed in range(FIRST, FIRST + BLOCK):
        row = 0
        while row < 8 and abs((uniform(seed + row, 0, _START) - turns[row] + 0.5) % 1 - 0.5) < 0.01:
            row += 1
        if row == 8:
            return seed
    return 0


class Searches(sensegym.Scheduler):
    def urgency(self, obs):
        age, rows = obs["age"][:, 0], np.arange(len(obs["age"]))
        if len(rows) < 8:  # The batches of check_scheduler.
            return age
        if obs["step"][0, 0] == 1:
            self.seed = find_seed(*obs["belief"][:8, 4] / math.tau)
            self.world = make_world("SenseGym/PushT-Coast-v0", len(rows))
            self.world.reset(rows, self.seed + rows)
        else:
            self.world.step(age == 1)
        return self.world.foresee() if self.seed else age
"""
FORESEES = """
import sys
import sensegym


class Foresees(sensegym.Scheduler):
    def urgency(self, obs):
        batch = sys._getframe(2).f_locals.get("batch")
        return batch.foresee() if hasattr(batch, "foresee") else obs["age"][:, 0]
"""


def written(name, source):
    Path(name).write_text(source)
    return name


@pytest.fixture(scope="module")
def fresh():
    return Fresh.from_key(TOSSES, 102)


def test_only_one_ranked_task_replays_recordings():
    assert [task for task in load_protocol().tasks if make_world(task, 1).replays] == [REPLAYED]


def test_fresh_tosses_are_new_and_reach_only_the_arena_that_is_given_them(fresh):
    def episodes_of(traces, shard):
        episodes = np.split(traces.belief, traces.episode_ends[:-1])
        return {each.tobytes() for each, own in zip(episodes, traces.shards, strict=True) if own == shard}

    with EnvRunner(pickle.loads(pickle.dumps(fresh)).get_env(REPLAYED)) as env_runner:
        new, shipped = env_runner.world.traces, task_traces("vn-1")
        assert (env_runner.name, env_runner.settings) == (REPLAYED, {})
    assert len(episodes_of(new, Split.TEST)) == 200
    assert not any(episodes_of(new, Split.TEST) & episodes_of(shipped, shard) for shard in Split)
    assert episodes_of(new, Split.FIT) == episodes_of(shipped, Split.FIT)
    assert make_world(REPLAYED, 1).traces is shipped


def test_secret_seeds_have_63_balanced_bits_that_depend_on_the_whole_key():
    keys = [2**128 - 1, *(2**128 - 1 - 2**bit for bit in range(128))]
    seeds = np.concatenate([derive_seeds(key, label, 20) for key in keys for label in "ab"])
    assert len(set(seeds)) == len(seeds)
    bits = (seeds[:, None] >> np.arange(64)) & 1
    assert bits.mean(axis=0) == pytest.approx([0.5] * 63 + [0], abs=0.03)


@pytest.mark.parametrize("task", sorted({*load_protocol().tasks, NAVIGATION} - {REPLAYED}))
def test_every_bit_of_a_seed_changes_the_episode(task):
    base = derive_seeds(1, task, 1)
    seeds = np.concatenate([base, base, base ^ (1 << np.arange(63))])
    with EnvRunner(task) as env_runner:
        obs = run_rollout(env_runner.get_batch(len(seeds)), seeds, choose_every_step, max_steps=2)
    rows = [row.tobytes() for row in obs["belief"]]
    assert (rows[0], len(set(rows))) == (rows[1], 64)


def test_every_bit_of_a_seed_changes_the_toss():
    seeds = derive_seeds(1, REPLAYED, 1) ^ np.append(0, 1 << np.arange(63))
    assert len({toss[0].tobytes() for toss in simulate(seeds)}) == 64


def test_an_entry_that_searches_for_its_seed_wins_on_any_public_seed_and_is_refused(tmp_path):
    protocol, runner = Protocol(7, (Cell(PUSHT, 0.1, 64, 32, 0),)), Runner(tmp_path, 1)
    other_seed = sensegym.evaluate(written("searches.py", SEARCHES), PUSHT, 0.1, episodes=64, seed=5)
    submission = Submission("Searches", "", "searches.py", {"searches.py": SEARCHES}, {})
    entry = Entry.scored_here(
        submission, protocol, [sensegym.evaluate("searches.py", PUSHT, 0.1, episodes=64)]
    )
    assert max(other_seed.weighted_icv, entry.results[0].weighted_icv) < 0.005
    public, secret = verify([entry], protocol, runner, Limits(), 2**127 + 1)
    assert (public.status, secret.status) == ("identical", "refused")
    assert f"it depends on the public episodes: on {PUSHT}" in secret.detail


def test_an_entry_that_looks_the_shipped_traces_up_reproduces_and_is_refused(tmp_path):
    protocol, runner = replace(TOSSES, certificates=()), Runner(tmp_path, 1)
    (placing,) = submit([written("looks.py", LOOKS_UP)], protocol, runner, Limits())
    public, private = verify([placing.entry], protocol, runner, Limits(), 102)
    assert (public.status, private.status, private.fresh) == ("identical", "refused", True)
    assert REPLAYED in private.detail


@pytest.mark.parametrize(("scheduler", "status"), [("looks.py", "refused"), ("uniform", "holds")])
def test_a_cheat_on_one_certificate_alone_is_refused(scheduler, status, fresh, make_entry):
    written("looks.py", LOOKS_UP)
    cls, (cell,) = type(sensegym.make_scheduler(scheduler)), TOSSES.certificates
    honest = [sensegym.evaluate("uniform", **asdict(TOSSES.cells[0]))]
    with EnvRunner(REPLAYED) as public, EnvRunner(fresh.get_env(REPLAYED)) as private:
        found = (
            [find_cheapest("mine", cls, public, cell)],
            fresh.score("mine", cls, private, cell).certificates,
        )
    verdict = judge_fresh(
        *(Entry.scored_here(make_entry("mine").submission, TOSSES, honest, each) for each in found)
    )
    assert verdict.status == status
    assert status == "holds" or f"its certificate on {REPLAYED}" in verdict.detail


def test_an_honest_certificate_holds_on_every_fresh_seed(make_entry, protocol):
    cell = CertificateCell(protocol.tasks[1], 0.1, 40, 64, 100)
    entry, cls = make_entry("random"), type(sensegym.make_scheduler("random"))

    def with_certificates(found):
        return Entry.scored_here(
            entry.submission, replace(protocol, certificates=(cell,)), entry.results, found
        )

    with EnvRunner(cell.env) as env_runner:
        public = with_certificates([find_cheapest("random", cls, env_runner, cell)])
        runs = [
            with_certificates(Fresh(seed).score("random", cls, env_runner, cell).certificates)
            for seed in range(101, 111)
        ]
    assert len({run.certificates[0].senses for run in runs}) > 5
    assert {judge_fresh(public, run).status for run in runs} == {"holds"}


def test_an_entry_that_foresees_switch_is_refused_by_submit_and_by_the_board(
    board, make_entry, protocol, refusal
):
    file, beats = written("foresees.py", FORESEES), f"it beats the best possible score: on {SWITCH}"
    assert f"'Foresees' is refused: {beats}" in refusal(f"submit {file} --workers 1 --out out")
    assert not list(Path("out").glob("*.json"))

    results = [sensegym.evaluate(file, **asdict(cell)) for cell in protocol.cells]
    submission = replace(make_entry("Foresees").submission, sources={"mine.py": FORESEES})
    Entry.scored_here(submission, protocol, results).write(board)
    renamed = [replace(result, scheduler=CLAIRVOYANT.name) for result in results]
    Entry.scored_here(CLAIRVOYANT, protocol, renamed).write(board)
    entries, (line,) = read_entries(protocol)
    assert line.startswith("'Foresees'")
    assert beats in line
    assert CLAIRVOYANT in [entry.submission for entry in entries]


def test_a_certificate_that_beats_the_optimum_is_found(make_entry):
    seen = sensegym.evaluate("clairvoyant", SWITCH, 0.035, episodes=100, seed=101)
    seen = replace(seen, target_budget=None, certified=True)
    entry = replace(make_entry("mine"), certificates=[Cheapest("mine", SWITCH, seen)])
    assert f"at {seen.budget:.4g} senses per step" in entry.find_impossible_score()


class Bayes(sensegym.Scheduler):
    """Senses when one more step would cost more than the price that the threshold sets."""

    costs = np.diff(violation_chances(99) * np.arange(1, 101), axis=1)

    def urgency(self, obs):
        safe, risky = self.costs[:, np.minimum(obs["age"][:, 0].astype(int), 99) - 1]
        return safe + obs["cue"][:, 0] * (risky - safe)


@pytest.mark.parametrize("budget", [0.05, 0.068])
def test_the_optimal_scheduler_passes_and_a_fifth_better_does_not(budget):
    result = sensegym.evaluate(Bayes, SWITCH, budget, episodes=3000, seed=101)
    assert result.weighted_icv == pytest.approx(optimal_score(SWITCH, budget), rel=0.06)
    assert beats_optimum([result]) is None
    totals = result.per_episode.totals
    totals["violated_interval_steps"] = 0.8 * totals["violated_interval_steps"]
    assert beats_optimum([result])
