import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.pusht.camera import frames
from sensegym.worldmodel.selfsupervised.model import SelfSupervisedModel
from sensegym.worldmodel.table import corner_errors

TASK = "SenseGym/PushTPixels-Coast-v0"


def test_it_has_push_ts_world_and_two_more_keys():
    pixels, physics = gym.make(TASK), gym.make("SenseGym/PushT-Coast-v0")
    assert set(pixels.observation_space) ^ set(physics.observation_space) == {"pixels", "uncertainty"}
    pixels.reset(seed=100), physics.reset(seed=100)
    assert np.array_equal(*(env.unwrapped.sensing.world.true_states() for env in (pixels, physics)))


def test_a_coast_is_the_models_rollout_from_the_frame():
    env, model = gym.make(TASK, reveal=True, tolerance=4), SelfSupervisedModel()
    obs, _ = env.reset(seed=100)
    start = obs["belief"]
    latent = model.encode(
        {"pixels": obs["pixels"][None], "agent_pos": start[None, :2], "agent_vel": [[0, 0]]}
    )
    for _ in range(30):
        latent = model.predict(latent, obs["action"][None])
        assert obs["uncertainty"] == pytest.approx(model.uncertainty(latent) / 4, rel=0.01)
        obs, _, _, _, info = env.step(0)
        assert corner_errors(model.decode(latent)[0], obs["belief"][2:]) < 0.05
    assert corner_errors(obs["belief"][2:], start[2:]) > 20
    truth = env.unwrapped.sensing.world.true_states()[0, 2:]
    assert info["error"] == pytest.approx(corner_errors(model.decode(latent)[0], truth) / 4, abs=0.02)


def test_a_sense_is_a_frame_of_the_truth():
    env = gym.make(TASK)
    obs, _ = env.reset(seed=100)
    for step in range(40):
        last, sense = obs["pixels"], step % 8 == 7
        obs = env.step(int(sense))[0]
        truth = env.unwrapped.sensing.world.true_states()
        assert np.array_equal(obs["pixels"], frames(truth)[0] if sense else last)
        assert not sense or 0 < corner_errors(obs["belief"][2:], truth[0, 2:]) < 3


def test_an_episode_is_the_same_in_a_batch():
    single, batch = gym.make(TASK), gym.make_vec(TASK, 37)
    single.reset(seed=120), batch.reset(seed=100)
    for senses in (np.random.default_rng(0).random((100, 37)) < 0.1).astype(int):
        one, many = single.step(senses[20])[0], batch.step(senses)[0]
        assert all(np.array_equal(one[key], many[key][20]) for key in one)


def test_sensing_helps_the_controller_reach_goals():
    rare, often = (sensegym.evaluate("uniform", TASK, budget=b, episodes=20, seed=100) for b in (0.02, 0.3))
    assert often.weighted_icv < 0.1 < 0.3 < rare.weighted_icv
    assert often.outcomes["goals"] > max(rare.outcomes["goals"], 2)
