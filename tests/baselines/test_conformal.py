import numpy as np
import pytest

import sensegym

TASK = "Test/Process-v0"
CUED = {"spread": 0.7}


@pytest.mark.parametrize("bins", [1, 4])
def test_holds_its_level_at_its_own_threshold(bins):
    result = sensegym.evaluate(sensegym.make_scheduler("conformal", bins=bins), TASK, env_kwargs=CUED)
    assert result.certified
    assert 0.04 < result.icv <= 0.1
    assert result.weighted_icv <= 0.1


def test_the_mondrian_form_gains_from_the_cue():
    plain = sensegym.make_scheduler("conformal", bins=1)
    comparison = sensegym.compare(
        {"plain": plain, "mondrian": "conformal", "uniform": "uniform"},
        TASK,
        0.1,
        episodes=300,
        env_kwargs=CUED,
    )
    assert comparison["plain"].weighted_icv == pytest.approx(comparison["uniform"].weighted_icv, abs=0.01)
    assert comparison["mondrian"].weighted_icv < 0.6 * comparison["uniform"].weighted_icv


def test_a_thin_bin_falls_back_to_sensing_every_step():
    thin = sensegym.make_scheduler("conformal", bins=200)
    policy = sensegym.calibrate(thin, TASK, episodes=30, env_kwargs=CUED)
    ones = np.ones((50, 1), np.float32)
    cues = np.geomspace(0.01, 2, 50)[:, None]
    assert policy({"age": ones, "step": ones, "senses": ones, "cue": cues}).all()


def test_eight_episodes_give_no_certificate():
    with pytest.raises(sensegym.NoCertificateError, match="at least 30"):
        sensegym.calibrate("conformal", TASK, episodes=8)


def test_without_a_cue_its_bins_are_of_the_uncertainty(share_of_uniform):
    assert share_of_uniform("conformal", redrawn=True) < 0.5
