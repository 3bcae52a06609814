import itertools
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.core.seeds import Split, episode_seeds
from sensegym.tasks.vnjepa import VNJEPA
from sensegym.vnjepa.shipped import load_model, load_tosses

TASK = "SenseGym/VNJEPA-Coast-v0"


def play(seed, period, **settings):
    env = gym.make(TASK, reveal=True, **settings)
    obs, _ = env.reset(seed=seed)
    steps, done = [], False
    while not done:
        obs, _, terminated, truncated, info = env.step(int(obs["age"][0] >= period))
        done = terminated or truncated
        steps.append((obs, info))
    return steps


@pytest.mark.parametrize("fraction", [0, 0.5, 1])
@pytest.mark.parametrize("checkpoint", ["vn-1", "vn-2"])
def test_errors_match_a_plain_rollout_of_the_model(checkpoint, fraction):
    model, tosses = load_model(checkpoint), load_tosses(Split.FIT)
    truths = model.encode(tosses.vectors(np.arange(tosses.ends[2], tosses.ends[3])))
    steps = play(3, 5, checkpoint=checkpoint, reset_fraction=fraction, tolerance=5)
    belief = truths[:1]
    for step, (truth, (obs, info)) in enumerate(zip(truths[1:], steps, strict=True), start=1):
        belief = model.predict(belief)
        if step % 5 == 0:
            assert obs["residual"][0] == pytest.approx(model.norm(belief - truth)[0] / 5, abs=0.013)
            belief = truth + fraction * (belief - truth)
        if fraction or step % 5 == 0:
            np.testing.assert_allclose(obs["belief"], belief[0], atol=1e-3)
        assert info["error"] == pytest.approx(model.norm(belief - truth)[0] / 5, abs=0.013)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_coasting_past_the_horizon_is_a_violation_and_no_sense(fraction):
    steps = play(0, np.inf, tolerance=1000, reset_fraction=fraction)
    assert [info["error"] > 1 for _, info in steps] == [age > 16 for age in range(1, len(steps) + 1)]
    assert steps[-1][1]["intervals"] == 1
    assert steps[-1][1]["violated_steps"] == len(steps) - 16


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_coast_tells_nothing_new(fraction):
    steps = play(1, 6, reset_fraction=fraction)
    for (before, _), (obs, info) in itertools.pairwise(steps):
        assert np.array_equal(before["features"], obs["features"]) != info["sensed"]
        if not info["sensed"]:
            assert before["cue"] == obs["cue"]
            np.testing.assert_allclose(obs["belief"], before["prediction"], rtol=1e-6)


def test_partial_resets_do_not_depend_on_the_batch():
    envs = gym.make_vec(TASK, 300, reveal=True, reset_fraction=0.5)
    obs, _ = envs.reset(seed=0)
    for single, info in play(270, 4, reset_fraction=0.5):
        obs, _, _, _, infos = envs.step(obs["age"][:, 0] >= 4)
        assert infos["error"][270] == pytest.approx(info["error"], rel=1e-9)
        np.testing.assert_allclose(obs["prediction"][270], single["prediction"], rtol=1e-6)


def test_each_split_replays_its_own_tosses_and_ordinary_seeds_the_fitting_ones():
    world, played = VNJEPA(3000), {}
    for split in Split:
        world.reset(np.arange(3000), episode_seeds(100, split, 3000))
        played[split] = set(world.cursors["first"])
    assert played[Split.TRAIN] == played[Split.FIT]
    assert [len(played[split]) for split in Split] == [2500, 2500, 1000, 1500]
    assert len(set.union(*played.values())) == 5000


def test_the_cue_lets_conformal_beat_uniform_widely():
    results = sensegym.compare(["uniform", "conformal"], TASK, 0.15, episodes=1000, seed=100)
    assert results["conformal"].weighted_icv < 0.65 * results["uniform"].weighted_icv


@pytest.mark.parametrize(
    "settings", [{"checkpoint": "plain-1"}, {"checkpoint": 2}, {"tolerance": 0}, {"reset_fraction": 1.5}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(sensegym.SenseGymError, match=next(iter(settings))):
        gym.make(TASK, **settings)


def test_it_runs_and_draws_without_torch_or_mujoco():
    code = f"""
import sys
sys.modules["torch"] = sys.modules["mujoco"] = None
import gymnasium, sensegym
env = gymnasium.make("{TASK}", reset_fraction=0.5, render_mode="rgb_array")
env.reset(seed=0), env.step(0), env.render()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
