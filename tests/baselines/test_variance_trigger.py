import gymnasium as gym
import numpy as np
import pytest

import sensegym

TASK = "SenseGym/Navigation-Coast-v0"


def test_the_plain_trigger_is_a_threshold_on_the_variance_with_no_sense_in_flight():
    policy = sensegym.calibrate(
        sensegym.make_scheduler("variance-trigger", age_weight=0), TASK, 0.1, episodes=8
    )
    envs, steps = gym.make_vec(TASK, 16), []
    observation, _ = envs.reset(seed=101)
    for _ in range(200):
        sensed = policy(observation)
        steps.append((observation["age"][:, 0], observation["uncertainty"][:, 0], sensed))
        observation, *_ = envs.step(sensed)
    ages, uncertainties, sensed = map(np.concatenate, zip(*steps, strict=True))
    sensed, is_in_flight, is_forced = sensed.astype(bool), ages <= 2, ages >= 30
    assert not sensed[is_in_flight].any()
    assert uncertainties[sensed & ~is_forced].min() >= uncertainties[~sensed & ~is_in_flight].max()


def test_it_gains_where_the_variance_is_informative(share_of_uniform):
    assert share_of_uniform("variance-trigger", redrawn=True) < 0.8


def test_without_a_variance_it_equals_uniform(share_of_uniform):
    assert share_of_uniform("variance-trigger") == pytest.approx(1)
