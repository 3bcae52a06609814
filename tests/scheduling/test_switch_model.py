import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym.scheduling.parts.switch_model import SwitchModel, union_deadline, variance_path
from sensegym.tasks.switch import Switch


def model_of(**settings):
    return SwitchModel(**Switch(1, **settings).knowledge()["switch_model"])


@given(age=st.integers(1, 6), cue=st.floats(0, 1), chance=st.floats(0.01, 0.99))
def test_branches_equal_an_enumeration_of_every_path(age, cue, chance):
    by_variance = {}
    for coins in itertools.product([False, True], repeat=age):
        variance = 0.0
        for switched in np.maximum.accumulate(coins):
            variance = (1.4 if switched else 0.98) ** 2 * variance + 0.12**2
        weight = cue * np.prod(np.where(coins, chance, 1 - chance)) + (1 - cue) * (not any(coins))
        by_variance[variance] = by_variance.get(variance, 0) + weight
    weights, variances = model_of(switch_chance=chance).branches(np.array([cue]), age)
    assert weights.shape == (1, age + 1)
    assert (np.diff(variances) <= 1e-12).all()
    for variance, weight in by_variance.items():
        assert weights[0, np.isclose(variances, variance)].sum() == pytest.approx(weight, abs=1e-12)


def test_moment_matching_follows_its_recursion():
    variance = 0.0
    for age, matched in enumerate(model_of().moment_matched(np.array([0.6]))[:20, 0], 1):
        switched = 0.6 * (1 - 0.95**age)
        variance = ((1 - switched) * 0.98**2 + switched * 1.4**2) * variance + 0.12**2
        assert matched == pytest.approx(variance)


def test_the_union_bound_gives_the_benchs_two_deadlines():
    assert [union_deadline(variance_path(growth, 0.12, 5000), 0.15) for growth in (1.4, 0.98)] == [4, 19]
