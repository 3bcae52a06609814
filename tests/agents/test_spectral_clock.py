import numpy as np
import pytest

import sensegym
from sensegym.tasks.switch_optimum import violation_chances

LINEAR = "SenseGym/Linear-Coast-v0"


def evaluate(scheduler, budget=None, **settings):
    return sensegym.evaluate(
        scheduler, LINEAR, budget, episodes=500, seed=100, env_kwargs={"episode_steps": 300} | settings
    )


def test_after_a_full_sense_it_is_the_drift_envelopes_deadline():
    clock = sensegym.make_scheduler("spectral-clock")
    result = evaluate(clock)
    exact = violation_chances(50, growth=1.1, noise=0.05, switch_chance=0)[0]
    assert clock.rate == pytest.approx(np.log(1.1), abs=0.005)
    assert np.count_nonzero(clock.envelope <= 1) == np.flatnonzero(exact <= 0.1).max()
    assert result.certified
    assert 0.04 < result.icv <= 0.1


def test_throttled_after_a_full_sense_it_is_periodic():
    assert evaluate("spectral-clock", 0.06).weighted_icv == evaluate("uniform", 0.06).weighted_icv


def test_after_a_partial_sense_it_holds_its_level_and_beats_periodic_sensing():
    certified = evaluate("spectral-clock", reset_fraction=0.5)
    assert certified.icv <= 0.1
    assert certified.budget < 0.2
    clock, uniform = (evaluate(name, 0.14, reset_fraction=0.5) for name in ("spectral-clock", "uniform"))
    assert clock.weighted_icv < 0.5 * uniform.weighted_icv


def test_urgency_is_equation_two():
    clock = sensegym.make_scheduler("spectral-clock", rate=0.2, gain=1.5)
    evaluate(clock, 0.1, reset_fraction=0.5)
    obs = {"age": np.array([[3.0]]), "residual": np.array([[0.4]])}
    assert clock.urgency(obs) == pytest.approx(clock.envelope[2] + 1.5 * np.exp(0.6) * 0.5 * 0.4)


def test_the_rate_only_horizon_overstates_and_claims_no_certificate():
    naive = sensegym.make_scheduler("spectral-clock", naive=True, rate=np.log(1.1))
    result = evaluate(naive)
    deadline = 1 + np.log(1 / (0.05 * 1.645)) // np.log(1.1)
    assert 1 / result.budget == pytest.approx(deadline + 1, abs=1)
    assert result.icv > 0.4
    assert not result.certified
    assert evaluate(naive, 0.1).budget == 0.1
