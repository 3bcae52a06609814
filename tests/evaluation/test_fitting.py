import numpy as np
import pytest

import sensegym
from sensegym.core.seeds import Split
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData
from tests.scheduling.test_signals import make_fitting_data


@pytest.fixture
def data():
    return RunnerFittingData(EnvRunner("SenseGym/PushT-Coast-v0"), 0.1, 100, 0, Split.FIT)


def test_recorded_intervals_add_up_to_the_ledger(data, monkeypatch):
    monkeypatch.setattr(data._env_runner, "max_batch_size", 64)
    recording = data.rollout()
    intervals, totals = recording.intervals(), recording.episodes.totals
    violated = np.isfinite(intervals.first_violation)
    recounts = {
        "intervals": np.ones(len(violated)),
        "steps": intervals.coasted + 1,
        "violated_interval_steps": violated * (intervals.coasted + 1),
        "eventful_intervals": intervals.eventful,
        "violated_eventful_intervals": violated & intervals.eventful,
    }
    for name, weights in recounts.items():
        final_sense = recording.sensed[-1] * (name in ("intervals", "steps"))
        assert (np.bincount(intervals.episode, weights) + final_sense == totals[name]).all()
        assert totals[name].any()
    assert recording.episodes.budget == pytest.approx(0.1, abs=0.01)
    assert recording.obs["belief"].shape == (299, 100, 5)


@pytest.mark.parametrize(
    ("delay", "cues", "visible_cues"),
    [
        (0, [0, 19, 38], [0, 19, 38]),
        (1, [0, 19, 38], [0, 0, 19]),
        (3, [0, 19, 19], [0, 0, 19]),  # The episode ends before the last delivery.
    ],
)
def test_an_interval_has_the_cue_of_the_sense_that_opened_it(delay, cues, visible_cues):
    data = make_fitting_data(delay)  # Its cue is the index of the step that a sense captured.
    intervals = data.rollout(data.periodic(18), episodes=1).intervals()
    assert intervals.cue.tolist() == cues
    assert intervals.visible_cue.tolist() == visible_cues


def test_a_window_has_the_cue_of_its_own_sense_under_delay():
    undelayed, delayed = make_fitting_data(0).windows(9), make_fitting_data(3).windows(9)
    is_delivered = undelayed.coasted > 3
    assert len(set(undelayed.cue[is_delivered])) > 10
    assert np.array_equal(delayed.cue[is_delivered], undelayed.cue[is_delivered])


def test_each_rollout_takes_fresh_episodes(data):
    first, second = (data.totals(data.periodic(9), 20) for _ in range(2))
    assert (first.totals["violated_steps"] != second.totals["violated_steps"]).any()
    assert first.seeds.max() == first.clusters.max() == 19  # Not the worlds' own.
    assert first.budget == second.budget == 0.1


def test_tune_picks_the_better_setting(data):
    class Weighted(sensegym.Scheduler):
        def urgency(self, obs):
            return self.weight * obs["motion"][:, 0] + 0.04 * obs["age"][:, 0]

    scheduler = Weighted()
    data.tune(scheduler, weight=[0, 1, -0.01])
    assert scheduler.weight == 1


def test_a_fixed_policy_is_scored_at_its_own_threshold(data):
    class Periodic(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["age"][:, 0]

    scheduler = Periodic()
    data.tune(scheduler, threshold=[30, 10, 5])
    assert scheduler.threshold == 10
    assert data.score(data.periodic(9)) == data.score("uniform")
