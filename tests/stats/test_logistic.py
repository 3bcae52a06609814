import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from sensegym.stats.logistic import fit_logistic


@given(st.integers(0, 1000))
def test_it_finds_the_minimum_that_a_general_optimiser_does(seed):
    generator = np.random.default_rng(seed)
    features, labels = generator.normal(size=(60, 3)), generator.random(60)

    def loss(weights):
        scores = features @ weights
        return np.sum(np.logaddexp(0, scores) - labels * scores) + weights @ weights / 2

    found = fit_logistic(features, labels, generator.normal(size=3) * 5, precision=1e-12)
    assert np.allclose(found, minimize(loss, np.zeros(3)).x, atol=1e-4)
