import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit, ndtr

import sensegym
from eval.studies._recording import record_policy
from sensegym.core.seeds import Split
from sensegym.evaluation.scoring import cluster_ratio
from sensegym.scheduling.registry import shipped_schedulers
from sensegym.stats.bounds import ratio_influence
from sensegym.tasks.switch import Switch
from sensegym.tasks.switch_optimum import bayes_frontier, violation_chances

TASK = "SenseGym/Switch-Coast-v0"
# Reference values come from a separate numerical integration of the bench's definition.
HORIZONS = [4, 5, 10, 14, 19, 30]
CHANCES = [[0, 0.0001, 0.0057, 0.0190, 0.0441, 0.1128], [0.0032, 0.0166, 0.2160, 0.3824, 0.5435, 0.7634]]
FRONTIER = {0.02: 0.3399, 0.03: 0.2099, 0.04: 0.1356, 0.05: 0.0895, 0.068: 0.0435, 0.1: 0.0122, 0.15: 0.0015}


def standard_error(result, share="weighted_icv"):
    return np.linalg.norm(ratio_influence(*cluster_ratio(result.per_episode, share)))


def one_window(deadline, episodes=40_000, **settings):
    return record_policy(
        sensegym.Clock(deadline), TASK, Split.FIT, episodes, 100, episode_steps=deadline + 1, **settings
    )


def test_integrated_values_match_the_reference():
    assert violation_chances(30)[:, HORIZONS] == pytest.approx(np.array(CHANCES), abs=5e-4)
    assert bayes_frontier(list(FRONTIER)) == pytest.approx(list(FRONTIER.values()), rel=0.01, abs=5e-5)


def test_the_first_step_violates_as_one_gaussian_does():
    assert violation_chances(1, noise=1.0, tolerance=2.0)[:, 1] == pytest.approx(2 * ndtr(-2))


def test_without_a_cue_the_optimum_is_periodic():
    chance = [0.7, 0.3] @ violation_chances(9)[:, 9]
    assert bayes_frontier([0.1], cue_separation=0) == pytest.approx([chance])


def test_simulated_violations_match_the_reference():
    windows = one_window(30).intervals()
    for risky, chances in enumerate(CHANCES):
        first = windows.first_violation[windows.risky == risky]
        for horizon, chance in zip(HORIZONS, chances, strict=True):
            assert (first <= horizon).mean() == pytest.approx(
                chance, abs=4 * np.sqrt((chance + 1e-4) / len(first))
            )
    assert windows.eventful.mean() == pytest.approx(0.3 * (1 - 0.95**30), abs=0.007)
    assert not windows.eventful[~windows.risky].any()


def test_the_cue_is_the_posterior_of_the_type():
    windows = one_window(1).intervals()
    readings = (logit(windows.cue.astype(float)).clip(max=16) - logit(0.3) + 4.5) / 3
    for risky in (False, True):
        assert readings[windows.risky == risky].mean() == pytest.approx(3 * risky, abs=0.03)
        assert readings[windows.risky == risky].std() == pytest.approx(1, abs=0.03)
    assert windows.risky.mean() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(("persistent", "correlation"), [(False, 0), (True, 0.98**10)])
def test_the_type_outlives_a_sense_only_when_persistent(persistent, correlation):
    steps = record_policy(
        sensegym.Clock(9), TASK, Split.FIT, 10_000, 100, persistent=persistent, episode_steps=20
    )
    assert np.corrcoef(steps.risky[0], steps.risky[10])[0, 1] == pytest.approx(correlation, abs=0.03)


@pytest.mark.parametrize("persistent", [False, True])
def test_published_onsets_are_the_simulated_ones(persistent):
    steps = one_window(20, persistent=persistent, redraw_chance=0.1)
    onsets = Switch(1, persistent, redraw_chance=0.1).knowledge()["switch_model"]["onsets"]
    for risky in (0, 1):
        simulated = steps.event[:, steps.risky[0] == risky].mean(axis=1)
        assert simulated.cumsum() == pytest.approx(onsets[risky, :20].cumsum(), abs=0.015)


@pytest.mark.parametrize(
    ("name", "settings", "budget", "exact"),
    [
        ("uniform", {}, 0.068, {"weighted_icv": 0.1240, "icv": 0.1252, "eventful_icv": 0.721}),
        ("eq-spec", {}, None, {"weighted_icv": 0.0485, "icv": 0.0372, "eventful_icv": 0.142}),
        ("mb-eig", {}, 0.068, {"weighted_icv": 0.0484, "icv": 0.0548, "eventful_icv": 0.333}),
        ("mb-eig", {}, 0.04, {"weighted_icv": 0.1412}),
        ("mb-cvar", {"tail": 0.3}, 0.068, {"weighted_icv": 0.0454, "icv": 0.0379, "eventful_icv": 0.141}),
        ("mb-cvar", {"tail": 0.5}, 0.1, {"weighted_icv": 0.0133}),
        ("mb-cvar", {"tail": 0.05}, 0.068, {"weighted_icv": 0.0658, "icv": 0.0371, "eventful_icv": 0.044}),
        ("mb-worst-case", {"least_weight": 0.011}, 0.068, {"weighted_icv": 0.0525, "eventful_icv": 0.163}),
    ],
)
def test_scores_match_the_exact_long_run_values(name, settings, budget, exact):
    scheduler = sensegym.make_scheduler(name, **settings)
    result = sensegym.evaluate(scheduler, TASK, budget, episodes=1000, calibration_episodes=400, seed=100)
    for share, value in exact.items():
        # An episode's cut-off last interval moves each share by up to 2%.
        assert getattr(result, share) == pytest.approx(
            value, abs=3 * standard_error(result, share) + 0.02 * value
        )


@pytest.mark.parametrize("name", sorted({*shipped_schedulers()} - {"hazard-clock-physics"}))
def test_no_scheduler_beats_the_bayes_frontier(name):
    result = sensegym.evaluate(name, TASK, 0.068, episodes=1000, calibration_episodes=100, seed=100)
    assert result.weighted_icv > FRONTIER[0.068] - 3.5 * standard_error(result)


def test_a_leak_would_beat_the_frontier():
    class Leaky(Switch):
        def step(self, sense):
            super().step(sense)
            self.predictions[:, 0] = np.where(sense, 0, self.report["miss"])

    class Peeking(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["prediction"][:, 0]

    sensegym.register_task("Test/LeakySwitch-v0", Leaky)
    result = sensegym.evaluate(Peeking, "Test/LeakySwitch-v0", 0.068, episodes=200, seed=100)
    assert result.weighted_icv < FRONTIER[0.068] - 3.5 * standard_error(result)


@given(
    growth=st.floats(0.01, 3),
    share=st.floats(0, 1),
    separation=st.floats(0, 100),
    seed=st.integers(0, 2**40),
)
def test_observations_stay_finite_and_the_cue_a_chance(growth, share, separation, seed):
    settings = {"growth": growth, "risky_share": share, "cue_separation": separation}
    env = gym.make(TASK, expansive_growth=1000 * growth, switch_chance=0.5, **settings).unwrapped
    env.reset(seed=seed)
    for step in range(1, 301):
        obs, *_ = env.step(int(step % 150 == 0))
    assert obs in env.observation_space
    assert 0 <= obs["cue"][0] <= 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("switch_chance", 1.5),
        ("risky_share", -0.1),
        ("redraw_chance", float("nan")),
        ("reset_fraction", 2),
        ("tolerance", 0),
        ("noise", -1),
        ("expansive_growth", 0.5),
        ("persistent", "no"),
        ("episode_steps", 1),
    ],
)
def test_impossible_settings_are_refused_by_name(name, value):
    with pytest.raises(sensegym.SenseGymError, match=name):
        gym.make(TASK, **{name: value})


@pytest.mark.parametrize(("budget", "settings"), [(0.1, {"persistent": True}), (0, {}), (2, {})])
def test_the_frontier_refuses_what_it_cannot_compute(budget, settings):
    with pytest.raises(sensegym.SenseGymError, match=next(iter(settings), "budget")):
        bayes_frontier([budget], **settings)
