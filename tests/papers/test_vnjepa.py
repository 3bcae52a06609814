import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eval.studies import _vnjepa_protocol as paper
from sensegym.core.seeds import Split
from sensegym.papers import run_study
from sensegym.papers.running import save_plot
from sensegym.traces.format import Traces
from sensegym.vnjepa.shipped import load_shard


def steady(errors, episodes=40):
    return Traces(np.cumsum([30] * episodes), np.tile(errors, (30 * episodes, 1)))


@given(st.integers(1, 50), st.integers(0, 1000))
def test_the_halves_share_no_toss(size, seed):
    first, second = (paper.select_half(100, half, size, seed) for half in "AB")
    assert first.sum() == second.sum() == size
    assert not (first & second).any()


def test_the_envelope_ignores_steps_past_the_end():
    traces = Traces(np.array([3]), np.array([[1.0, 5.0], [3.0, 0.0], [0.0, 0.0]]))
    np.testing.assert_allclose(paper.compute_envelope(traces, 0.5), [2, 5])


def test_the_smallest_tolerance_with_a_deadline_above_one_is_chosen():
    assert paper.choose_clock(steady([1, 2, 3, 4.0])) == paper.FixedClock(2, 2)
    assert paper.choose_clock(steady([1, 2, 3, 4.0]), largest_tolerance=1.9) is None
    assert paper.choose_clock(steady([2, 2, 2, 2.0])) is None


def test_a_deadline_that_skips_a_crossing_is_refused():
    assert paper.choose_clock(steady([1, 3, 1, 4.0])) == paper.FixedClock(3, 3)


def test_a_clock_is_scored_as_a_plain_recount():
    traces = load_shard("vn-1", Split.THRESHOLD)
    starts = np.concatenate(
        [
            np.arange(end - length, end, 3)
            for end, length in zip(traces.episode_ends, traces.lengths, strict=True)
        ]
    )
    result = paper.replay_clock(paper.FixedClock(6, 2), traces)
    assert result.icv == pytest.approx(np.mean(traces.errors[starts, :2].max(axis=1) > 6))


def test_expansion_rates_multiply_the_jacobians_in_order():
    first, second = np.eye(32), np.eye(32)
    first[0, 0], second[:2, :2] = 4, [[0, 0.1], [2, 0]]

    class Switching:
        def jacobians(self, latents):
            return (second if latents.any() else first)[None]

    paths = np.stack([np.zeros((1, 32)), np.ones((1, 32))])
    np.testing.assert_allclose(paper.compute_expansion_rates(Switching(), paths), [np.log(4), np.log(8) / 2])


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("frozen-clock", {"upper bound": True, "deadlines": True, "own rollout": False}),
        ("replaceability", {"conformal deadline": True, "by cue": True}),
        ("partial-reset", {"rate 0": True}),
        ("structure-ablation", {"equivariant runs": True, "plain runs": False}),
    ],
)
def test_the_studies_reach_their_main_verdicts(name, verdicts, tmp_path):
    findings = run_study(name, seed=100, quick=True)
    for words, holds in verdicts.items():
        assert {bool(claim.holds) for claim in findings.claims if words in claim.what} == {holds}
    assert findings.departures
    untested = ("2D", "cases in which a rival overspends")
    assert all(
        (claim.verdict == "not tested") == claim.what.startswith(untested) for claim in findings.claims
    )
    assert all(
        (claim.verdict == "by construction") == (claim.what == "deadlines") for claim in findings.claims
    )
    json.dumps(findings.to_dict(), allow_nan=False)
    save_plot(findings, tmp_path / "plot.png")
