import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.pusht.camera import frames
from sensegym.worldmodel.model import GatedModel
from sensegym.worldmodel.table import corner_errors

TASK = "SenseGym/PushTLatent-Coast-v0"


def test_it_has_the_spaces_and_the_start_of_the_physics_task():
    latent, physics = gym.make(TASK), gym.make("SenseGym/PushT-Coast-v0")
    assert latent.observation_space == physics.observation_space
    first, second = latent.reset(seed=100)[0], physics.reset(seed=100)[0]
    assert np.array_equal(first["belief"], second["belief"])
    assert np.array_equal(first["action"], second["action"])


def test_a_coast_is_the_learned_models_rollout():
    env, model = gym.make(TASK, reveal=True), GatedModel("state")
    obs, _ = env.reset(seed=100)
    start = obs["belief"][None].astype(float)
    latent = model.encode(
        {"agent_pos": start[:, :2], "agent_vel": np.zeros((1, 2)), "block_pose": start[:, 2:]}
    )
    for _ in range(30):
        latent = model.predict(latent, obs["action"][None])
        obs, _, _, _, info = env.step(0)
        assert corner_errors(model.decode(latent)[0], obs["belief"][2:]) < 0.05
    assert corner_errors(obs["belief"][2:], start[0, 2:]) > 20
    truth = env.unwrapped.sensing.world.true_states()[0, 2:]
    assert info["error"] == pytest.approx(corner_errors(model.decode(latent)[0], truth) / 8, abs=0.01)


def test_pixels_change_only_on_a_sense_and_are_decoded():
    env = gym.make(TASK, obs_type="pixels")
    obs, _ = env.reset(seed=100)
    for step in range(40):
        last, sense = obs["pixels"], step % 8 == 7
        obs = env.step(int(sense))[0]
        truth = env.unwrapped.sensing.world.true_states()
        assert obs in env.observation_space
        assert np.array_equal(obs["pixels"], frames(truth)[0] if sense else last)
        assert not sense or 0 < corner_errors(obs["belief"][2:], truth[0, 2:]) < 3


def test_a_pixel_episode_is_the_same_in_a_batch():
    single, batch = gym.make(TASK, obs_type="pixels"), gym.make_vec(TASK, 3, obs_type="pixels")
    single.reset(seed=102)
    batch.reset(seed=100)
    for step in range(30):
        one, many = single.step(int(step % 5 == 0))[0], batch.step(np.array([1, 0, int(step % 5 == 0)]))[0]
        assert all(np.array_equal(one[key], many[key][2]) for key in one)


def test_sensing_helps_the_controller_reach_goals():
    rare, often = (sensegym.evaluate("uniform", TASK, budget=b, episodes=100, seed=100) for b in (0.02, 0.5))
    assert often.weighted_icv < 0.05 < 0.3 < rare.weighted_icv
    assert often.outcomes["goals"] > max(rare.outcomes["goals"], 2)


@pytest.mark.parametrize("arguments", [f"{TASK}', obs_type='pixels", "SenseGym/PushTPixels-Coast-v0"])
def test_pixels_need_no_torch_and_no_renderer(arguments):
    script = (
        f"import sys, gymnasium; env = gymnasium.make('sensegym:{arguments}');"
        "env.reset(); env.step(1); assert not {'torch', 'cv2', 'pygame'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_bad_settings_are_refused(tmp_path):
    with pytest.raises(sensegym.SenseGymError, match="unknown obs_type"):
        gym.make(TASK, obs_type="latent")
    with pytest.raises(sensegym.SenseGymError, match="is not a file"):
        gym.make(TASK, weights=tmp_path)
