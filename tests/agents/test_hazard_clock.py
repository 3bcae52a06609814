import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.core.seeds import Split, split_of
from sensegym.evaluation.env_runner import NativeBatch
from sensegym.scheduling.parts.features import DELIVERED_KEY, Differences, Displacements, Innovations
from sensegym.tasks.switch_optimum import bayes_frontier
from sensegym.toolkit import Features, PushingFeatures, PushingFilter, input_choices

PUSHT = "SenseGym/PushT-Coast-v0"
OPTIONS = {"seed": 100, "calibration_episodes": 300}
FEW = {"seed": 100, "calibration_episodes": 100}


def test_on_pusht_the_physics_gives_a_fifth_of_uniforms_score(odometer):
    names = ["hazard-clock-physics", "hazard-clock", "uniform", odometer]
    physics, general, uniform, distance = (
        sensegym.evaluate(name, PUSHT, 0.1, episodes=400, **FEW).weighted_icv for name in names
    )
    assert physics <= min(0.2 * uniform, 0.4 * distance)
    assert physics < general <= 0.3 * uniform


def test_only_the_task_specific_scheduler_uses_the_physics():
    for name, expected in [("hazard-clock", False), ("hazard-clock-physics", True)]:
        scheduler = sensegym.calibrate(name, PUSHT, 0.1, episodes=4, seed=100).scheduler
        assert scheduler.task_specific == ("pushing" in scheduler.inputs) == expected


def test_a_policy_with_a_memory_decides_the_same_after_loading(tmp_path):
    task = "SenseGym/Navigation-Coast-v0"
    policy = sensegym.calibrate("hazard-clock", task, 0.08, episodes=8, seed=100)
    assert "encoder" in policy.scheduler.network
    policy.save(tmp_path / "policy.npz")
    expected, actual = (
        sensegym.evaluate(each, task, episodes=4, seed=100)
        for each in (policy, sensegym.load_policy(tmp_path / "policy.npz"))
    )
    assert actual == expected


def test_on_the_switch_bench_it_comes_near_the_bayes_frontier():
    result = sensegym.evaluate("hazard-clock", "SenseGym/Switch-Coast-v0", 0.068, episodes=3000, **OPTIONS)
    assert result.weighted_icv == pytest.approx(bayes_frontier([0.068])[0], rel=0.12)


def test_it_learns_an_unknown_task_from_its_cue():
    options = {"episodes": 1000, "env_kwargs": {"spread": 0.7}, **OPTIONS}
    scores = sensegym.compare(["hazard-clock", "uniform", "conformal"], "Test/Process-v0", 0.1, **options)
    assert scores["hazard-clock"].weighted_icv < 0.5 * scores["uniform"].weighted_icv
    assert scores["hazard-clock"].weighted_icv < 1.1 * scores["conformal"].weighted_icv


@pytest.mark.parametrize("aim", [{"budget": 0.1}, {"alpha": 0.1}], ids=["budget", "alpha"])
def test_one_fit_brings_no_weights_and_plays_under_ten_passes(aim, monkeypatch):
    played, reset = [], NativeBatch.reset

    def counted(batch, seeds):
        played.extend(split_of(seeds))
        return reset(batch, seeds)

    monkeypatch.setattr(NativeBatch, "reset", counted)
    options = {"episodes": 50, "calibration_episodes": 250, "seed": 100}
    assert not sensegym.evaluate("hazard-clock", "Test/Process-v0", **aim, **options).pretrained
    assert 250 < played.count(Split.FIT) < 10 * 250


@pytest.mark.parametrize(("noise", "budget"), [(1e-6, 0.01), (100, 1)])
@pytest.mark.parametrize("aim", [{}, {"alpha": 0.1}], ids=["own", "cheapest"])
def test_it_is_certified_on_a_perfect_model_and_on_a_useless_one(noise, budget, aim):
    options = {"episodes": 50, "env_kwargs": {"noise": noise}}
    result = sensegym.evaluate("hazard-clock", "Test/Process-v0", **aim, **options)
    assert result.certified
    assert result.budget == pytest.approx(budget, abs=0.05)


@pytest.mark.parametrize("seed", [100, 101, 102])
def test_on_little_data_it_still_beats_uniform(seed):
    options = {"episodes": 100, "seed": seed, "env_kwargs": {"risky_share": 0.31}}
    scores = sensegym.compare(["hazard-clock", "uniform"], "SenseGym/Switch-Coast-v0", 0.068, **options)
    assert scores["hazard-clock"].weighted_icv < 0.6 * scores["uniform"].weighted_icv


def test_certified_it_holds_its_level_on_less_sensing_than_a_fixed_deadline():
    learned, fixed = (
        sensegym.evaluate(name, PUSHT, episodes=300, **FEW)
        for name in ("hazard-clock-physics", "drift-clock")
    )
    assert learned.certified
    assert 0.04 < max(learned.icv, learned.weighted_icv) <= 0.1
    assert learned.budget < 0.4 * fixed.budget
    with pytest.raises(sensegym.NoCertificateError, match="at least 30"):
        sensegym.calibrate("hazard-clock", PUSHT, episodes=20)


def test_innovations_reveal_the_hidden_centre_of_gravity():
    envs = gym.make_vec(PUSHT, 100)
    obs, _ = envs.reset(seed=0)
    pushing, filtering = PushingFeatures(100), PushingFilter(100)
    features = Features(input_choices(obs, 300, vectors=False)[0], 100, pushing, filtering)
    for _ in range(250):
        features(obs)
        obs, *_ = envs.step(obs["age"][:, 0] > 7)
    truth = envs.sensing.world.scenes["truth"]
    offsets = np.column_stack([truth["cog_x"], truth["cog_y"] - 45])
    misses = np.linalg.norm(pushing._memory["offset"] - offsets, axis=1)
    assert np.median(misses) < 0.25 * np.median(np.linalg.norm(offsets, axis=1))
    centres = filtering.states(np.arange(100))[:, 0, :2]
    assert np.median(np.linalg.norm(centres - [0, 45] - offsets, axis=1)) < np.median(misses)


def test_an_innovation_is_the_sensed_belief_less_its_prediction_until_the_next_sense():
    innovations, out = Innovations(1, np.ones(1), np.ones(1)), np.zeros((4, 1), np.float32)
    seen = []
    for step, age, belief, prediction in [(1, 1, 5, 6), (2, 2, 6, 8), (3, 1, 7.5, 8), (4, 2, 8, 9)]:
        obs = {"step": step, "age": age, "belief": belief, "prediction": prediction}
        obs = {key: np.array([[value]], np.float32) for key, value in obs.items()}
        innovations.fill(out, obs | {DELIVERED_KEY: np.array([step == 3])})
        seen.append(np.sinh(out[:, 0]))
    expected = [[1, 1, 5, 0], [2, 1, 5, 0], [0.5, -1.5, 7.5, -0.5], [1, 0.5, 7.5, -0.5]]
    assert np.allclose(seen, expected, atol=1e-5)


def test_displacements_restart_at_a_request_and_differences_at_a_reset():
    displacements, differences = Displacements(1, np.full(1, 0.25)), Differences(1, {"speed": 1, "belief": 1})
    out, actual = np.zeros((4, 1), np.float32), []
    keys = "step", "age", "belief", "prediction", "speed"
    for values in [(1, 1, 5, 7, 1), (2, 2, 7.5, 6.5, 3), (3, 1, 4, 1, 2), (1, 1, 0, 1, 9)]:
        obs = {key: np.array([[value]], np.float32) for key, value in zip(keys, values, strict=True)}
        displacements.fill(out[:2], obs)
        differences.fill(out[2:], obs)
        actual.append([*np.sinh(out[:2, 0]), *out[2:, 0]])
    assert np.allclose(actual, [[2, 2, 0, 0], [1, 3, 2, 0.5], [-3, 3, -1, -2.5], [1, 1, 0, 0]], atol=1e-5)


def test_a_push_t_part_that_is_both_named_and_passed_counts_once():
    obs, _ = gym.make_vec(PUSHT, 2).reset(seed=0)
    (inputs,) = input_choices(obs, 300, vectors=False)
    named = inputs | {"pushing": True, "filtering": True}
    expected = Features(inputs, 2, PushingFeatures(2), PushingFilter(2))(obs)
    assert np.array_equal(Features(named, 2)(obs), expected)
    assert np.array_equal(Features(named, 2, PushingFeatures(2), PushingFilter(2))(obs), expected)
