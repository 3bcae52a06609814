import gymnasium as gym
import numpy as np
import pytest

import sensegym
from eval.studies._recording import record_policy
from sensegym.core.seeds import Split

TASK = "SenseGym/Linear-Coast-v0"


@pytest.mark.parametrize("growth", [0.8, 1.2])
def test_error_variance_has_its_closed_form(growth):
    steps = record_policy(
        sensegym.Clock(15), TASK, Split.FIT, 20_000, 100, growth=growth, tolerance=0.5, episode_steps=16
    )
    expected = 0.1**2 * (growth ** (2 * np.arange(1, 16)) - 1) / (growth**2 - 1)
    assert np.mean(steps.error**2, axis=1) == pytest.approx(expected, rel=0.04)


def test_a_partial_sense_leaves_error_that_the_plant_then_grows():
    settings = {"growth": 1.2, "reset_fraction": 0.5, "episode_steps": 3}
    steps = record_policy(sensegym.Clock(0), TASK, Split.FIT, 20_000, 100, **settings)
    assert np.mean(steps.error**2, axis=1) == pytest.approx(0.05**2 * np.array([1, 1 + 0.6**2]), rel=0.04)


@pytest.mark.parametrize("name", ["Linear", "Switch", "HazardCart", "HazardTrack"])
def test_a_partial_sense_moves_the_belief_part_of_the_way(name):
    def after_a_sense(reset_fraction):
        env = gym.make(f"SenseGym/{name}-Coast-v0", reset_fraction=reset_fraction, reveal=True)
        env.reset(seed=100)
        for _ in range(3):
            before, *_ = env.step(0)
        obs, *_, info = env.step(1)
        return before["prediction"], obs, info["error"]

    (prediction, full, _), (_, partial, error) = after_a_sense(0), after_a_sense(0.25)
    assert partial["belief"] == pytest.approx(0.75 * full["belief"] + 0.25 * prediction, abs=1e-6)
    assert partial["residual"] == full["residual"] > 0
    assert error == pytest.approx(0.25 * full["residual"][0])
    # The model rolls on from that belief: a cart moves by its speed, and a plant holds still.
    assert partial["prediction"][0] == pytest.approx(partial["belief"].sum())
