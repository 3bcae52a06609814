import copy
import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.bundled import ROOT, import_file
from sensegym.core.seeds import Split, episode_seeds
from sensegym.core.sensing import Sensing
from sensegym.pusht.geometry import corners, unpack_poses
from sensegym.tasks.pusht import PushT

TASK = "SenseGym/PushT-Coast-v0"


def started(rows, seed=100, **settings):
    sensing = Sensing(PushT(rows, **settings))
    sensing.reset(np.arange(rows), seed + np.arange(rows))
    return sensing


def deviation(first, second):
    return np.linalg.norm(corners(first[..., -3:]) - corners(second[..., -3:]), axis=-1).max(axis=-1)


def assert_same(first, second):
    for key in first:
        np.testing.assert_array_equal(first[key], second[key], key)


def test_compiled_physics_agrees_with_pymunk():
    rows = 40
    compiled, real = started(rows), started(rows, physics="pymunk")
    worst, bumps = np.zeros(rows), 0
    for step in range(1, 300):
        for sensing in (compiled, real):
            sensing.step(np.full(rows, step % 10 == 0))
        worst = np.maximum(worst, deviation(compiled.world.true_states(), real.world.true_states()))
        bumps += real.world.report["event"].sum()
    assert bumps > 0
    assert worst.min() > 0  # Two engines really ran.
    assert np.mean(worst < 1e-6) >= 0.95


def test_the_task_separates_schedulers():
    class Odometer(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["motion"][:, 0] + 0.04 * obs["age"][:, 0]

    uniform, odometer = (
        sensegym.evaluate(each, TASK, 0.1, episodes=500, seed=100) for each in ("uniform", Odometer)
    )
    assert 0.18 < uniform.weighted_icv < 0.26
    assert 0.08 < odometer.weighted_icv < 0.13


def test_hidden_draws_have_their_stated_sizes():
    rows = 2000
    sensing = started(rows)
    scenes = sensing.world.scenes
    cogs = np.column_stack([scenes["truth"]["cog_x"], scenes["truth"]["cog_y"]])
    np.testing.assert_allclose(cogs.mean(axis=0), (0, 45), atol=1.2)
    np.testing.assert_allclose(cogs.std(axis=0), 15, rtol=0.06)
    noise = [np.std(scenes["belief"][name] - scenes["truth"]["pose"][name]) for name in ("x", "y", "angle")]
    np.testing.assert_allclose(noise, (0.5, 0.5, 0.005), rtol=0.06)
    bumps = []
    for _ in range(299):
        sensing.step(np.ones(rows, bool))
        bumps += scenes["bump_x"][sensing.world.report["event"]].tolist()
    assert len(bumps) / (rows * 299) == pytest.approx(0.002, rel=0.1)
    assert np.std(bumps) == pytest.approx(8, rel=0.1)


def test_sensing_reaches_more_goals_and_ended_rows_keep_them():
    sensing = started(200)
    for _ in range(299):
        sensing.step(np.arange(200) < 100)
    goals = sensing.world.outcomes()["goals"][0]
    assert goals[:100].mean() > 3 > 1.5 > goals[100:].mean()
    for _ in range(100):
        sensing.step(np.ones(200, bool))
    np.testing.assert_array_equal(sensing.world.outcomes()["goals"][0], goals)


def test_the_truth_cannot_be_seen_while_coasting():
    sensing = started(20)
    for step in range(30):
        sensing.step(np.full(20, step % 7 == 0))
    twin = copy.deepcopy(sensing)
    truth = twin.world.scenes["truth"]
    truth["pose"]["x"] += 40
    truth["cog_y"] -= 25
    for _ in range(250):
        for each in (sensing, twin):
            each.step(np.zeros(20, bool))
        assert_same(sensing.observe(), twin.observe())
        assert_same(sensing.get_infos(), twin.get_infos())
    for each in (sensing, twin):
        each.step(np.ones(20, bool))
    assert (sensing.observe()["residual"] != twin.observe()["residual"]).all()


def test_a_copy_taken_in_contact_replays_identically():
    env = gym.make(TASK, reveal=True)
    env.reset(seed=100)
    while not env.unwrapped.sensing.world.scenes["truth"]["spin"][0]:
        env.step(0)
    twin = copy.deepcopy(env)
    for step in range(100):
        (obs, *rest), (twin_obs, *twin_rest) = env.step(int(step % 9 == 0)), twin.step(int(step % 9 == 0))
        assert_same(obs, twin_obs)
        assert rest == twin_rest


def test_threads_change_nothing():
    alone, threaded = started(101), started(101)
    alone.world._threads, threaded.world._threads = 1, 3
    for step in range(60):
        for sensing in (alone, threaded):
            sensing.step((np.arange(101) + step) % 8 == 0)
    assert_same(alone.observe(), threaded.observe())


@pytest.mark.parametrize("kept", [0.0, 0.6])
def test_a_sense_reports_and_corrects_the_miss(kept):
    rows, tolerance = 50, 5.0
    sensing = started(rows, reset_fraction=kept, tolerance=tolerance)
    world, travel = sensing.world, np.zeros(rows)
    for step in range(1, 31):
        before = sensing.observe()
        travel += deviation(before["belief"], before["prediction"]) / tolerance
        sensing.step(np.full(rows, step == 30))
    after, measured = sensing.observe(), unpack_poses(world.scenes["measured"])
    predicted, truth = before["prediction"][:, 2:], world.true_states()
    residual = deviation(predicted, measured) / tolerance
    assert residual.max() > 1
    np.testing.assert_allclose(before["motion"][:, 0], travel, atol=1e-3)
    np.testing.assert_allclose(after["residual"][:, 0], residual, atol=1e-4)
    np.testing.assert_allclose(after["cue"][:, 0], (residual + 0.5) / (travel + 3), atol=1e-4)
    np.testing.assert_allclose(world.report["miss"], deviation(predicted, truth) / tolerance, atol=1e-4)
    np.testing.assert_allclose(
        sensing.status["error"], deviation(after["belief"], truth) / tolerance, atol=1e-4
    )
    assert deviation(predicted + after["innovation"], measured).max() < 1e-3
    assert deviation(predicted + (1 - kept) * after["innovation"], after["belief"]).max() < 1e-3


@pytest.mark.parametrize("setting", [{"physics": "box2d"}, {"tolerance": 0}, {"reset_fraction": 1.5}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(sensegym.SenseGymError, match=next(iter(setting))):
        gym.make(TASK, **setting)


@pytest.fixture
def demonstrations(tmp_path):
    """Eight straight pushes of different lengths, in the layout of the human recordings."""
    lengths = np.arange(20, 28)
    targets = np.concatenate([np.linspace((260 + length, 200), (280, 380), length) for length in lengths])
    states = np.tile([280, 200, 256, 256, 0.0], (len(targets), 1))
    np.savez(tmp_path / "pushes.npz", state=states, action=targets, episode_ends=lengths.cumsum())
    return tmp_path / "pushes.npz"


def test_demonstrations_are_replayed_whole_and_kept_apart(demonstrations):
    script = import_file(ROOT / "eval" / "pusht_humans.py")
    states, targets, ends = script.read_demonstrations(demonstrations)
    sensing = Sensing(script.HumanPushT(12, states, targets, ends))
    splits = (Split.FIT, Split.THRESHOLD, Split.TEST)
    sensing.reset(np.arange(12), np.concatenate([episode_seeds(100, split, 4) for split in splits]))
    chosen = sensing.world.report["cluster"].copy()
    assert [len(set(part)) for part in (*chosen.reshape(3, 4), chosen)] == [2, 2, 4, 8]
    for step in range(30):
        running = ~sensing.status["done"]
        expected = targets[np.append(0, ends)[chosen[running]] + step]
        np.testing.assert_allclose(sensing.observe()["action"][running], expected, rtol=1e-6)
        sensing.step(np.zeros(12, bool))
    np.testing.assert_array_equal(sensing.ledger["steps"], 20 + chosen)


def test_the_demonstrations_script_scores_and_refuses(demonstrations):
    command = [sys.executable, ROOT / "eval" / "pusht_humans.py"]
    options = ["--schedulers", "uniform", "--budgets", "0.1", "0.5", "--episodes", "40", "--json"]
    run = subprocess.run([*command, demonstrations, *options], capture_output=True, text=True, check=True)
    sparing, spending = (comparison["results"][0] for comparison in json.loads(run.stdout))
    assert sparing["weighted_icv"] > spending["weighted_icv"]
    np.savez(demonstrations, state=np.zeros(3))
    with pytest.raises(sensegym.SenseGymError, match="action"):
        import_file(command[1]).read_demonstrations(demonstrations)
