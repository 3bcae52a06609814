import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensegym
from sensegym.stats.certificates import (
    conformal_quantile,
    conformal_risk,
    first_violations,
    quantile_edges,
)


def test_split_conformal_needs_nine_points_at_level_one_tenth():
    with pytest.raises(sensegym.NoCertificateError, match="at least 9"):
        conformal_quantile(np.arange(8.0), 0.1)
    assert conformal_quantile(np.arange(9.0), 0.1) == 8
    with pytest.raises(sensegym.SenseGymError, match="none"):
        conformal_quantile(np.array([]), 0.1)


@given(st.integers(0, 1000), st.integers(9, 60))
def test_conformal_risk_agrees_with_the_quantile_of_the_running_maximum(seed, count):
    errors = np.abs(np.random.default_rng(seed).normal(0, 0.3, (count, 12)).cumsum(axis=1))
    bounds = np.array([conformal_quantile(column, 0.1) for column in np.maximum.accumulate(errors, axis=1).T])
    assert ((conformal_risk(first_violations(errors), np.arange(count), 12) <= 0.1) == (bounds <= 1)).all()


def test_nan_is_a_violation():
    assert first_violations(np.array([[0.1, np.nan, 2], [0.1, 1, 0.2]])).tolist() == [2, np.inf]


@given(st.lists(st.integers(0, 5), min_size=1), st.integers(1, 8))
def test_equal_cues_share_a_bin_and_no_bin_is_empty(cues, bins):
    edges = quantile_edges(np.array(cues), bins)
    assert len(edges) < bins
    assert set(np.searchsorted(edges, cues)) == set(range(len(edges) + 1))
