import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sensegym
from sensegym.stats.bounds import bootstrap_bound, interval, padded_bound
from sensegym.stats.paired import holm, paired_difference


@pytest.mark.parametrize(("violated", "clusters"), [(0, 5), (0, 2000), (3, 50), (49, 50)])
def test_padded_bound_is_clopper_pearson_for_all_or_nothing_clusters(violated, clusters):
    exact = stats.binomtest(violated, clusters, alternative="less").proportion_ci(0.95).high
    numerators = 7.0 * (np.arange(clusters) < violated)
    assert padded_bound(numerators, np.full(clusters, 7.0)) == pytest.approx(exact)


def coverage(bound, clusters, icv, correlation, replications):
    """On ragged beta-binomial clusters."""
    rng, strength = np.random.default_rng(0), 1 / correlation - 1
    sizes = rng.integers(30, 107, (replications, clusters))
    violated = rng.binomial(sizes, rng.beta(icv * strength, (1 - icv) * strength, sizes.shape))
    return np.mean([bound(*sample) >= icv for sample in zip(violated, sizes, strict=True)])


@pytest.mark.parametrize("clusters", [10, 30, 200])
@pytest.mark.parametrize("icv", [0.005, 0.05, 0.1])
@pytest.mark.parametrize("correlation", [0.001, 0.05, 0.3])
def test_padded_bound_covers_95_percent(clusters, icv, correlation):
    assert coverage(padded_bound, clusters, icv, correlation, 2000) >= 0.95


def test_the_papers_bootstrap_under_covers_with_few_clusters():
    assert 0.4 < coverage(bootstrap_bound, 10, 0.02, 0.3, 60) < 0.8


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 500)), min_size=1, max_size=30))
def test_padded_bound_lies_between_the_estimate_and_one(clusters):
    violated, clean = np.array(clusters, float).T
    assert violated.sum() / (violated + clean).sum() < padded_bound(violated, violated + clean) <= 1


def test_clusters_without_an_interval_add_no_confidence():
    eventful = (np.arange(200) < 3).astype(float)
    assert padded_bound(np.zeros(200), eventful) == pytest.approx(1 - 0.05 ** (1 / 3))


def test_no_data_is_an_error():
    with pytest.raises(sensegym.SenseGymError):
        padded_bound(np.array([]), np.array([]))


def test_paired_difference_is_the_paired_t_test_for_equal_clusters():
    first, second = np.random.default_rng(0).integers(0, 30, (2, 40)).astype(float)
    steps = np.full(40, 100.0)
    difference = paired_difference((first, steps), (second, steps))
    assert difference.p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)
    assert paired_difference((first, steps), (first, steps)).p_value == 1


def test_holm_on_a_worked_example():
    assert holm(np.array([0.01, 0.04, 0.03, 0.005])) == pytest.approx([0.03, 0.06, 0.06, 0.02])


@given(st.integers(0, 100), st.floats(0, 1e4))
def test_an_interval_of_a_share_holds_the_estimate_under_any_adjustments(violated, size):
    numerators, denominators = np.append(np.zeros(9), violated), np.full(10, 100.0)
    low, high = interval(numerators, denominators, size * (-1.0) ** np.arange(10))
    assert 0 <= low <= violated / 1000 + 1e-9 < high <= 1
