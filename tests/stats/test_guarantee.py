import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from sensegym.stats.guarantee import episodes_needed, headroom, log_evidence, proves, refutes


def shares(values):
    return [(np.array(values, float), np.ones(len(values)))]


@given(alpha=st.floats(0.01, 0.5), low=st.floats(0, 0.99), high=st.floats(0.01, 1))
def test_the_evidence_has_expectation_one_at_the_boundary(alpha, low, high):
    values = np.array([low * alpha, alpha + high * (1 - alpha)])
    chances = np.array([values[1] - alpha, alpha - values[0]]) / np.ptp(values)
    outcomes = map(list, itertools.product(range(2), repeat=4))
    expectation = sum(
        chances[picks].prod() * np.exp(log_evidence(values[picks], alpha)) for picks in outcomes
    )
    assert expectation == pytest.approx(1)


@pytest.mark.parametrize("count", [30, 60, 120, 400])
@pytest.mark.parametrize("size", [0.11, 0.3, 1.0])
def test_the_exact_chance_of_a_wrong_certificate_is_at_most_5_percent(count, size):
    passing = [bad for bad in range(count + 1) if proves(shares([size] * bad + [0] * (count - bad)), 0.1)]
    assert passing
    assert binom.pmf(passing, count, 0.1 / size).sum() <= 0.05


@pytest.mark.parametrize("alpha", [0.5, 0.2, 0.1, 0.05, 0.01])
def test_episodes_needed_is_the_fewest_that_can_pass(alpha):
    needed = episodes_needed(alpha)
    assert proves(shares([0] * needed), alpha)
    assert not proves(shares([0] * (needed - 1)), alpha)


def test_one_long_bad_episode_among_clean_ones_gives_no_certificate():
    violated, steps = np.append(np.zeros(199), 5000), np.append(np.full(199, 50), 5000)
    assert proves(shares(violated / steps), 0.1)
    assert not proves([(violated, steps)], 0.1)


@pytest.mark.parametrize(
    ("values", "refuted"),
    [
        ([0.1] * 50, False),
        ([0.12] * 50, True),
        ([0, 0.24] * 4, False),
        ([0, 0.24] * 200, True),
        ([0, 0, 1], True),
    ],
)
def test_held_out_episodes_refute_by_a_significant_or_a_plain_excess(values, refuted):
    assert refutes(shares(values), 0.1) == refuted


def test_sequential_evidence_is_the_most_of_any_prefix():
    shares = np.concatenate([np.random.default_rng(0).beta(1, 20, 60), np.full(30, 0.4), [1.0]])
    most = max(log_evidence(shares[:count], 0.1) for count in range(1, len(shares) + 1))
    assert log_evidence(shares, 0.1, sequential=True) == pytest.approx(most)
    assert log_evidence(shares, 0.1) < 0 < most


@pytest.mark.parametrize("size", [0.2, 1.0])
def test_stopping_at_any_time_is_wrong_in_at_most_5_percent_of_repeats(size):
    shares = size * (np.random.default_rng(0).random((2000, 300)) < 0.1 / size)
    passed = [log_evidence(row, 0.1, sequential=True) >= np.log(20) for row in shares]
    assert 0.01 < np.mean(passed) <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 2000)


def test_headroom_is_the_factor_at_which_the_test_turns():
    violated, whole = np.random.default_rng(0).binomial(50, 0.04, 200), np.full(200, 50.0)
    factor = headroom([(violated, whole)], 0.1, 200)
    assert proves([(0.98 * factor * violated, whole)], 0.1)
    assert not proves([(1.02 * factor * violated, whole)], 0.1)
