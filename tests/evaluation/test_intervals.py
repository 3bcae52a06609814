"""Intervals and tests at a matched budget, on a task whose score and variance have closed forms."""

from dataclasses import replace

import numpy as np
import pytest

import sensegym
from sensegym.board.packing import contradiction, result_from_json, result_to_json
from sensegym.board.ranking import linearised
from sensegym.core.draws import fill_uniform
from sensegym.core.records import Episodes
from sensegym.evaluation import thresholds
from sensegym.evaluation.compare import Comparison
from sensegym.evaluation.scoring import cluster_ratio, pooled
from sensegym.stats.bounds import ratio_influence

TASK, BUDGET, STEPS, EPISODES = "Test/Drift-v0", 0.04, 600, 400


class Drift(sensegym.World):
    """The error grows at a rate drawn from U[1, 3] / 40. The outcome is its mean over the steps."""

    episode_steps = STEPS

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.expose("belief", (1,))
        self.expose("prediction", (1,))
        self.rate, self.error, self.total = np.zeros((3, num_envs))

    def reset(self, rows, seeds):
        fill_uniform(self.rate, seeds, np.zeros_like(seeds), 0)
        self.arrays["belief"][:, 0] = self.rate[:] = (1 + 2 * self.rate) / 40
        self.error[:] = self.total[:] = 0

    def step(self, sense):
        self.report["miss"] = self.error + self.rate
        self.error = self.report["miss"] * ~sense
        self.total += self.error

    def outcomes(self):
        return {"error": (self.total / STEPS * 10, np.ones(self.num_envs))}


sensegym.register_task(TASK, Drift)


class ErrorTriggered(sensegym.Scheduler):
    def urgency(self, obs):
        return obs["age"][:, 0] * obs["belief"][:, 0]


@pytest.fixture(scope="module")
def results():
    return [sensegym.evaluate(ErrorTriggered, TASK, BUDGET, episodes=EPISODES, seed=seed) for seed in (1, 2)]


@pytest.fixture(scope="module")
def uniform():
    return sensegym.evaluate("uniform", TASK, BUDGET, episodes=EPISODES, seed=1)


# The threshold is mean(rate) / budget, and every episode's mean error is half of that. So episodes hardly
# differ, and the estimate varies through the threshold: 10 / 2 * sd(rate) / budget / sqrt(episodes).
STANDARD_ERROR = 5 * (2 / 40 / 12**0.5) / BUDGET / EPISODES**0.5


def get_standard_error(result, name):
    low, high = result.interval(name)
    return (high - low) / 2 / 1.96


def test_an_outcomes_interval_has_the_variance_of_the_threshold(results):
    assert get_standard_error(results[0], "error") == pytest.approx(STANDARD_ERROR, rel=0.1)
    unadjusted = replace(results[0], per_episode=replace(results[0].per_episode, adjustments={}))
    assert get_standard_error(unadjusted, "error") < STANDARD_ERROR / 5


def test_pooling_two_seeds_halves_that_variance(results):
    assert get_standard_error(pooled(results), "error") == pytest.approx(STANDARD_ERROR / 2**0.5, rel=0.1)


def test_a_paired_test_cancels_the_variance_that_both_schedulers_share(results, uniform):
    """Uniform's mean error is also mean(rate) / budget / 2, through its episodes and not its threshold."""
    assert get_standard_error(uniform, "error") == pytest.approx(STANDARD_ERROR, rel=0.1)
    test = Comparison([results[0], uniform], "-error").test("ErrorTriggered", "uniform")
    assert test.standard_error < STANDARD_ERROR / 5


def test_a_fixed_period_and_a_fixed_policy_have_no_adjustments(uniform):
    policy = sensegym.calibrate(ErrorTriggered, TASK, BUDGET, episodes=8)
    assert sensegym.evaluate(policy, TASK, BUDGET, episodes=8).per_episode.adjustments == {}
    assert uniform.per_episode.adjustments == {}


def test_the_slope_costs_two_partial_passes(monkeypatch):
    counts, run_episodes = [], thresholds.run_episodes

    def count_episodes(env_runner, scheduler, threshold, seeds, watch):
        counts.append(len(seeds))
        return run_episodes(env_runner, scheduler, threshold, seeds, watch)

    monkeypatch.setattr(thresholds, "run_episodes", count_episodes)
    sensegym.evaluate(ErrorTriggered, TASK, BUDGET, episodes=EPISODES, seed=1)
    assert counts[-3:] == [EPISODES, 128, 128]


def test_adjustments_change_no_estimate(results):
    for name, adjustments in results[0].per_episode.adjustments.items():
        assert adjustments.sum() == pytest.approx(0, abs=1e-6), name


def test_a_matched_budget_has_no_variance(results):
    assert ratio_influence(*cluster_ratio(results[0].per_episode, "budget")) == pytest.approx(0, abs=1e-12)


def test_an_entry_keeps_the_interval_and_the_variance_behind_its_ties(results):
    result = results[0]
    content = result_to_json(result)
    stored = result_from_json(content, EPISODES)
    assert contradiction(stored) is None
    assert stored.interval() == pytest.approx(result.interval(), abs=1e-4)
    assert linearised([stored])[0].std() == pytest.approx(linearised([result])[0].std(), rel=0.01)
    assert (
        stored.per_episode.flat_scales["weighted_icv"] == result.per_episode.flat_scales["weighted_icv"] < 1
    )
    del content["per_cluster"]["weighted_icv_adjustments"]
    assert "upper bound" in contradiction(result_from_json(content, EPISODES))


def test_episodes_join_on_the_totals_that_all_have(results, uniform):
    steps_only = replace(uniform.per_episode, totals={"steps": uniform.per_episode.totals["steps"]})
    joined = Episodes.joined([results[0].per_episode, steps_only])
    assert list(joined.totals) == ["steps"]
    assert joined.adjustments["icv"][:EPISODES].any()
    assert not joined.adjustments["icv"][EPISODES:].any()


def test_a_paired_test_allows_for_a_slope_that_was_overestimated(results, uniform):
    """At half the slope, half of uniform's variance is no longer cancelled."""
    episodes = replace(results[0].per_episode, flat_scales={"error": 0.5})
    comparison = Comparison([replace(results[0], per_episode=episodes), uniform], "-error")
    test = comparison.test("ErrorTriggered", "uniform")
    assert test.standard_error == pytest.approx(STANDARD_ERROR / 2, rel=0.2)


def test_the_slope_of_a_plain_clock_on_uneven_episodes_takes_two_runs(monkeypatch):
    budgets, run_episodes = [], thresholds.run_episodes

    def record_budget(*arguments):
        episodes = run_episodes(*arguments)
        if len(episodes.seeds) == 128:
            budgets.append(episodes.budget)
        return episodes

    monkeypatch.setattr(thresholds, "run_episodes", record_budget)
    sensegym.evaluate("uniform", "SenseGym/VNJEPA-Coast-v0", 0.15, episodes=400, seed=101)
    assert budgets == pytest.approx([0.15 / 1.4, 0.15 * 1.4], rel=0.2)
