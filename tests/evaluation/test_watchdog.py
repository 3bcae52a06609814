import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sensegym

TASK = "Test/Process-v0"
CUED = {"spread": 1.0, "steps": 200}


class Quitter(sensegym.Scheduler):
    """Gives up once a sense tells of high noise."""

    def urgency(self, obs):
        return obs["age"][:, 0] * (obs["cue"][:, 0] < 0.5)


class FixedQuitter(Quitter):
    threshold = 8


@settings(max_examples=8)
@given(budget=st.floats(0.03, 0.3))
def test_no_coast_outlasts_three_mean_periods_and_forced_senses_are_billed(budget):
    result = sensegym.evaluate(Quitter, TASK, budget, episodes=60, env_kwargs=CUED)
    assert 3 / budget - 1.001 <= result.longest_coast < 3 / budget
    assert result.budget == pytest.approx(budget)


def test_a_study_may_turn_it_off():
    assert (
        sensegym.evaluate(Quitter, TASK, 0.05, episodes=60, env_kwargs=CUED, watchdog=False).longest_coast
        > 150
    )


def test_a_policy_that_never_senses_is_forced_to():
    class Never(Quitter):
        threshold = 1e9

    result = sensegym.evaluate(Never, TASK, 0.1, episodes=5, env_kwargs=CUED)
    assert (result.per_episode.totals["intervals"] == 7).all()  # Steps 0, 30, ..., 180.


def test_without_a_budget_the_period_is_the_policys_own():
    result = sensegym.evaluate(FixedQuitter, TASK, episodes=200, env_kwargs=CUED)
    assert 8 < result.longest_coast < 3 / result.budget


@pytest.mark.parametrize(
    ("scheduler", "aim"), [(Quitter, {"budget": 0.1}), (FixedQuitter, {}), (Quitter, {"alpha": 0.5})]
)
def test_a_saved_policy_carries_its_watchdog(scheduler, aim, tmp_path):
    sensegym.calibrate(scheduler, TASK, **aim, episodes=200, env_kwargs=CUED).save(tmp_path / "policy")
    policy = sensegym.load_policy(tmp_path / "policy", scheduler)
    envs, ages = gym.make_vec(TASK, 50, **CUED), []
    obs, _ = envs.reset(seed=0)
    for _ in range(199):
        ages.append(obs["age"])
        obs, *_ = envs.step(policy(obs))
    assert np.max(ages) == pytest.approx(3 / policy.budget, rel=0.15)


def test_an_unwatched_policy_is_watched_in_a_ranking_at_a_budget():
    policy = sensegym.calibrate(Quitter, TASK, 0.05, episodes=60, env_kwargs=CUED, watchdog=False)
    assert sensegym.evaluate(policy, TASK, episodes=60, env_kwargs=CUED).longest_coast > 150
    assert sensegym.evaluate(policy, TASK, 0.05, episodes=60, env_kwargs=CUED).longest_coast == 59
