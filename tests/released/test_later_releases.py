"""What 0.2.0 and 0.3.0 wrote still opens and decides as it did."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.board.entry import read_entry
from sensegym.bundled import import_file

RELEASES = Path(__file__).parent
PROTOCOLS = {
    "0.2.0": (2, 21, 7),
    "0.3.0": (3, 24, 8),
}  # The version, and its counts of cells and certificates.
COMPUTED = {release: json.loads((RELEASES / release / "computed.json").read_bytes()) for release in PROTOCOLS}
CLOCKS = import_file(RELEASES / "clocks.py")


def list_cases(kind):
    return [(release, name) for release, computed in COMPUTED.items() for name in computed.get(kind, ())]


def load_policy(release, name):
    own_scheduler = getattr(import_file(RELEASES / "schedulers.py"), name, None)
    return sensegym.load_policy(RELEASES / release / f"policies/{name}.npz", scheduler=own_scheduler)


@pytest.mark.parametrize(("release", "name"), list_cases("policies"))
def test_a_policy_chooses_as_it_did(release, name):
    policy = load_policy(release, name)
    columns = dict(np.load(RELEASES / release / f"choices/{name}.npz"))
    expected = columns.pop("choices")
    choices = [
        policy({key: values[step] for key, values in columns.items()}) for step in range(len(expected))
    ]
    assert 0 < expected.mean() < 1
    assert np.array_equal(choices, expected)
    assert {"budget": policy.budget, "certified": policy.certified} == COMPUTED[release]["policies"][name]


@pytest.mark.parametrize("release", PROTOCOLS)
def test_a_certified_policy_is_still_certified_on_its_task(release):
    policy = load_policy(release, "certified")
    assert sensegym.evaluate(policy, "SenseGym/Switch-Coast-v0", episodes=64).certified


@pytest.mark.parametrize(("release", "name"), list_cases("ticks"))
def test_a_certificate_ticks_as_it_did(release, name):
    model = import_file(RELEASES / "schedulers.py").predict_damped
    ticks = CLOCKS.run_clock(RELEASES / release / f"certificates/{name}.json", model)
    assert 0 < np.mean(ticks) < 1
    assert ticks == COMPUTED[release]["ticks"][name]


@pytest.mark.parametrize(("release", "name"), list_cases("filter_ticks"))
def test_a_filters_clock_ticks_as_it_did(release, name):
    ticks = CLOCKS.run_filter_clock(RELEASES / release / "filters" / name)
    assert 0 < np.mean(ticks) < 1
    assert ticks == COMPUTED[release]["filter_ticks"][name]


def test_a_filters_traces_replay_as_they_did():
    settings = {"path": str(RELEASES / "0.3.0/traces.npz"), "model": CLOCKS.CartFilter()}
    result = sensegym.evaluate(sensegym.Clock(9), "SenseGym/Trace-Coast-v0", episodes=10, env_kwargs=settings)
    assert result.weighted_icv > 0
    assert result.weighted_icv == pytest.approx(COMPUTED["0.3.0"]["replayed_weighted_icv"])


@pytest.mark.parametrize("release", PROTOCOLS)
def test_robot_weights_predict_as_they_did(release):
    obs, _ = gym.make("SenseGym/Hopper-Coast-v0", weights=RELEASES / release / "hopper.npz").reset(seed=7)
    assert obs["prediction"] == pytest.approx(COMPUTED[release]["hopper_prediction"], abs=1e-5)


@pytest.mark.parametrize("release", PROTOCOLS)
@pytest.mark.parametrize("name", ["released-odometer", "conformal"])
def test_an_entry_opens_with_every_figure(release, name):
    path = RELEASES / release / f"entries/{name}.json"
    entry, stored = read_entry(path), json.loads(path.read_bytes())
    assert (entry.protocol.version, len(entry.results), len(entry.certificates)) == PROTOCOLS[release]
    assert entry.submission.hashes == stored["source_hashes"] | stored["weight_hashes"]
    for result, stored_result in zip(entry.results, stored["results"], strict=True):
        del stored_result["per_cluster"]
        assert result.to_dict().items() >= stored_result.items()
