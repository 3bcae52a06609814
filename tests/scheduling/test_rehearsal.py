import numpy as np
import pytest

import sensegym
from sensegym.core.seeds import Split
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData

TASK = "Test/Process-v0"


class Scaled(sensegym.Scheduler):
    power = 0

    def urgency(self, obs):
        return obs["age"][:, 0] * obs["cue"][:, 0] ** self.power


def rehearsed(budget, **settings):
    return sensegym.Rehearsal(RunnerFittingData(EnvRunner(TASK, settings), budget, 200, 101, Split.FIT))


@pytest.mark.parametrize("period", [5, 10])
def test_a_clocks_score_is_the_chance_that_a_walk_leaves_the_tolerance(period):
    walks = np.random.default_rng(0).normal(0, 0.4, (100_000, period - 1)).cumsum(axis=1)
    rehearsal = rehearsed(1 / period, noise=0.4, steps=1000)
    score = rehearsal.score(rehearsal.urgencies(Scaled()))
    assert score == pytest.approx(np.mean(np.abs(walks).max(axis=1) > 1), rel=0.05)


def test_tuning_finds_that_a_walks_time_goes_with_its_variance_and_plays_no_episode(monkeypatch):
    rehearsal, scheduler = rehearsed(0.1, spread=0.7), Scaled()
    monkeypatch.delattr(EnvRunner, "get_batch")
    rehearsal.tune(scheduler, power=[-2, 0, 2, 0.3])
    assert scheduler.power == 2


def test_a_key_that_is_not_recorded_is_named():
    class Reader(sensegym.Scheduler):
        def fit(self, budget, data):
            sensegym.Rehearsal(data).tune(self, scale=[1, 2])

        def urgency(self, obs):
            return self.scale * obs["belief"][:, 0]

    with pytest.raises(sensegym.SenseGymError, match="not 'belief'"):
        sensegym.evaluate(Reader, "SenseGym/PushT-Coast-v0", 0.1, episodes=4)
