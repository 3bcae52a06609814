"""What 0.1.0 wrote still opens and means the same."""

import json
from pathlib import Path

import numpy as np
import pytest

import sensegym
from sensegym.board.entry import read_entry
from sensegym.bundled import import_file
from sensegym.evaluation.protocol import load_protocol
from sensegym.sb3 import NetworkScheduler
from sensegym.scheduling.running import Threshold

HERE = Path(__file__).parent
FILES = HERE / "0.1.0"
COMPUTED = json.loads((FILES / "computed.json").read_bytes())
SWITCH = "SenseGym/Switch-Coast-v0"
DRAWING = ("Coin", "random")  # `self.random()` gives other draws than it did.


def load(name):
    own = getattr(import_file(HERE / "schedulers.py"), name, None)
    return sensegym.load_policy(FILES / f"policies/{name}.npz", scheduler=own)


def replay(policy, name, copies=1):
    """A policy's choices on the recorded observations, and the recorded choices."""
    seen = {key: np.repeat(rows, copies, 1) for key, rows in np.load(FILES / f"choices/{name}.npz").items()}
    chosen = seen.pop("choices")
    steps = ({key: values[step] for key, values in seen.items()} for step in range(len(chosen)))
    return np.array([policy(obs) for obs in steps]), chosen


@pytest.mark.parametrize("name", [name for name in COMPUTED["policies"] if name not in DRAWING])
def test_a_policy_chooses_as_it_did(name):
    policy = load(name)
    now, then = replay(policy, name)
    assert 0 < then.mean() < 1
    assert np.array_equal(now, then)
    assert policy.budget == COMPUTED["policies"][name]["budget"]


def test_no_watchdog_cuts_an_old_policy_short():
    policy = load("Early")
    assert sensegym.evaluate(policy, SWITCH, episodes=4).longest_coast > 8 / policy.budget


def test_an_old_certificate_of_a_policy_is_not_taken_for_a_proof():
    assert COMPUTED["policies"]["certified"]["certified"]
    assert not load("certified").certified


@pytest.mark.parametrize("name", DRAWING)
def test_a_policy_that_draws_keeps_its_rate(name):
    policy = load(name)
    now, _ = replay(policy, name, copies=200)
    assert now.mean() == pytest.approx(1 - policy.threshold.level, abs=0.005)
    assert now.mean() == pytest.approx(COMPUTED["policies"][name]["budget"], abs=0.015)


def test_an_exported_network_chooses_as_it_did():
    policy = sensegym.calibrate(NetworkScheduler(FILES / "export.npz"), SWITCH, 0.1, episodes=16)
    now, then = replay(sensegym.Policy(policy.scheduler, Threshold(*COMPUTED["export_threshold"])), "export")
    assert 0 < then.mean() < 1
    assert np.array_equal(now, then)


def test_traces_open_whole():
    traces, then = sensegym.load_traces(FILES / "traces.npz"), COMPUTED["traces"]
    assert [*traces.errors.shape] == then["shape"]
    assert traces.episode_ends.tolist() == then["episode_ends"]
    assert np.sum(traces.errors[np.isfinite(traces.errors)], dtype=float) == pytest.approx(then["errors"])
    assert traces.tolerance == 4


def test_a_certificate_ticks_as_it_did():
    clock = sensegym.load_clock(FILES / "certificate.json")
    assert [clock.tick() for _ in COMPUTED["ticks"]] == COMPUTED["ticks"]


@pytest.mark.parametrize("name", ["released-odometer", "conformal"])
def test_an_entry_opens_with_every_figure_and_is_not_ranked(name):
    path = FILES / f"entries/{name}.json"
    entry, stored = read_entry(path), json.loads(path.read_bytes())
    assert (entry.protocol.version, len(entry.results)) == (1, 15)
    assert entry.submission.hashes == stored["source_hashes"] | stored["weight_hashes"]
    for result, then in zip(entry.results, stored["results"], strict=True):
        del then["per_cluster"]
        unknown = dict.fromkeys(
            ["lost_time", "longest_coast", "pretrained", "guarantee", "forced_sense_fraction"]
        )
        assert result.to_dict() == then | unknown
    with pytest.raises(sensegym.SenseGymError, match="scores it anew"):
        read_entry(path, load_protocol())
