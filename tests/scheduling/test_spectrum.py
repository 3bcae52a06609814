import numpy as np
import pytest

import sensegym
from eval.studies._recording import record_policy
from sensegym.core.seeds import Split
from sensegym.scheduling.parts.spectrum import audit_rate, audit_recording


def test_the_estimate_is_ordinary_least_squares():
    rng = np.random.default_rng(0)
    before = rng.random(3000)
    after = 1.3 * before + rng.normal(0, 0.1, 3000)
    slope = np.polyfit(before**2, after**2, 1)[0]
    assert audit_rate(before, after, np.arange(3000) // 3).rate == pytest.approx(np.log(slope) / 2)


def test_the_upper_bound_covers_the_true_rate_about_as_often_as_it_says():
    rng = np.random.default_rng(0)

    def covers():
        before = rng.random(200)
        return audit_rate(
            before, 1.2 * before + rng.normal(0, 0.1, 200), np.arange(200) // 2
        ).upper >= np.log(1.2)

    assert 0.9 <= np.mean([covers() for _ in range(200)]) < 0.99


@pytest.mark.parametrize("growth", [0.9, 1.0, 1.25])
def test_a_recording_gives_the_plants_rate(growth):
    steps = record_policy(sensegym.Clock(12), "SenseGym/Linear-Coast-v0", Split.FIT, 100, 100, growth=growth)
    audit = audit_recording(steps)
    assert audit.rate == pytest.approx(np.log(growth), abs=0.01)
    assert audit.rate < audit.upper < audit.rate + 0.01


@pytest.mark.parametrize("errors", [np.zeros(0), np.zeros(9), np.full(9, 0.3)])
def test_errors_that_never_vary_give_no_growth(errors):
    assert audit_rate(errors, errors, np.arange(len(errors))).upper == 0
