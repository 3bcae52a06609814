"""`certify` and traces for filters, delays, free columns and a ground truth, against a plain loop."""

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.core.seeds import Split
from tests.filters import CART, KalmanFilter, control, play_plain_episode, rerun_from_start

TRACE = "SenseGym/Trace-Coast-v0"
TOLERANCE, DELAY = 1.1, 2
OPTIONS = {"delay": DELAY, "free_keys": ["odometry"], "ground_truth": "position"}


@pytest.fixture(scope="module")
def log():
    return [play_plain_episode(KalmanFilter(), seed, 1, 1, ground_truth="position")[1] for seed in range(46)]


def recount(episode, period, delay=DELAY, tolerance=TOLERANCE):
    """The steps in violated intervals of one logged episode."""
    rows = [{key: episode[key][step] for key in ("fix", "odometry")} for step in range(len(episode["fix"]))]
    intervals, sensed_steps = [], set(range(0, len(rows), period))
    for step in range(len(rows)):
        state = rerun_from_start(
            KalmanFilter(), rows, episode["action"][:step], sensed_steps, delay, ["odometry"]
        )
        if step == 0 or (step > delay and step - delay in sensed_steps):
            intervals.append([])
        intervals[-1].append(abs(state["mean"][0] - episode["position"][step, 0]) > tolerance)
    return sum(len(interval) for interval in intervals if any(interval))


def test_traces_of_a_filter_score_as_the_plain_loop_does(log, tmp_path):
    path = tmp_path / "traces.npz"
    traces = sensegym.record_traces(
        KalmanFilter, log[:12], path, tolerance=0.5, columns="fix", horizon=2, **OPTIONS
    )
    tested = np.flatnonzero(traces.shards == Split.TEST)
    expected = sum(recount(log[index], 4, tolerance=0.5) for index in tested)
    for settings in ({"path": traces}, {"path": path, "model": KalmanFilter}):
        result = sensegym.evaluate(sensegym.Clock(3), TRACE, episodes=len(tested), env_kwargs=settings)
        assert result.per_episode.totals["violated_interval_steps"].sum() == expected > 0
    with pytest.raises(sensegym.SenseGymError, match="pass it as model="):
        sensegym.evaluate(sensegym.Clock(3), TRACE, env_kwargs={"path": path})


@pytest.mark.parametrize("source", ["task", "env"])
def test_a_filters_recorded_coasts_start_from_its_posterior(log, source):
    if source == "task":
        task = sensegym.make_task(CART, KalmanFilter, control, 1, ground_truth="position")
        traces, episode = sensegym.record_traces(None, task, episodes=1), log[0]
    else:
        episode = log[0] | {"actions": iter(log[0]["action"])}
        options = {"policy": lambda _: next(episode["actions"]), "ground_truth": "position"}
        traces = sensegym.record_traces(KalmanFilter, CART, episodes=1, **options)
    rows = [{key: episode[key][step] for key in ("fix", "odometry")} for step in range(9)]
    state = rerun_from_start(KalmanFilter(), rows, episode["action"][:8], range(6), 0, ())
    assert traces.errors[5, 2] == pytest.approx(abs(state["mean"][0] - episode["position"][8, 0]), rel=1e-5)


def test_a_certified_deadline_holds_in_the_plain_loop_and_deploys_with_its_model(log, tmp_path):
    certificate = sensegym.certify(log, TOLERANCE, model=KalmanFilter, columns="fix", **OPTIONS)
    deadline = certificate.deadline
    assert 0 < deadline <= certificate.estimate.deadline < 24
    assert sum(recount(episode, deadline + 1) for episode in log) / (25 * len(log)) < 0.1
    assert "Delay" in str(certificate)
    certificate.save(tmp_path / "c.json")
    certificate.plot(tmp_path / "c.png")
    assert sensegym.load_clock(tmp_path / "c.json").deadline == deadline
    clock, episode, ticks = sensegym.load_clock(tmp_path / "c.json", model=KalmanFilter), log[0], []
    rows = [{key: episode[key][step] for key in ("fix", "odometry")} for step in range(25)]
    for step, row in enumerate(rows):
        ticks.append(clock.tick(episode["action"][step - 1]))
        clock.observe(row if ticks[-1] else {"odometry": row["odometry"]})
    sensed_steps = range(0, 25, deadline + 1)
    assert np.flatnonzero(ticks).tolist() == list(sensed_steps)
    expected = rerun_from_start(
        KalmanFilter(), rows, episode["action"][:24], sensed_steps, DELAY, ["odometry"]
    )
    np.testing.assert_equal(clock.state, expected)


def test_a_scheduler_is_certified_on_a_replayed_filter(log, tmp_path):
    certificate = sensegym.certify(
        log, 1.6, model=KalmanFilter, columns="fix", scheduler="uniform", **OPTIONS
    )
    assert 0 < certificate.budget < 0.6
    certificate.save(tmp_path / "c.json")
    clock = sensegym.load_clock(tmp_path / "c.json", model=KalmanFilter)
    assert (type(clock), clock.delay) == (sensegym.PolicyClock, DELAY)


def test_a_delay_shortens_a_plain_models_deadline_by_about_as_much():
    walks = np.random.default_rng(0).normal(0, 0.1, (200, 100, 1)).cumsum(axis=1)
    prompt, late = (sensegym.certify(walks, 1.0, delay=delay).deadline for delay in (0, 8))
    assert 6 <= prompt - late <= 10


def test_a_sensor_that_is_too_noisy_gets_no_certificate_and_a_reason(log):
    noisy = [{"fix": episode["fix"], "position": episode["position"]} for episode in log]
    certificate = sensegym.certify(noisy, 0.1, columns="fix", ground_truth="position")
    assert not certificate.certified
    assert "even with a sense on every step 6" in certificate.reason
    assert "too noisy" in str(certificate)


def test_a_lost_ground_truth_counts_as_a_violation(log):
    lossy = [{"fix": episode["fix"], "position": episode["position"].copy()} for episode in log]
    assert sensegym.certify(lossy, 99, columns="fix", ground_truth="position").certified
    for episode in lossy:
        episode["position"][5:10] = np.nan
    assert "20.0% of the steps" in sensegym.certify(lossy, 99, columns="fix", ground_truth="position").reason


def test_a_replay_starts_from_the_recorded_window():
    paths = (
        np.random.default_rng(0).normal(0, 0.01, (60, 30, 1)).cumsum(axis=1).cumsum(axis=1)
        + np.arange(30)[:, None]
    )
    log = [{"fix": path, "copy": path.copy()} for path in paths]
    looked_up, replayed = (
        sensegym.certify(log, 0.3, model="velocity", columns="fix", ground_truth=truth)
        for truth in (None, "copy")
    )
    assert (looked_up.replayed, replayed.replayed) == (False, True)
    assert looked_up.score == replayed.score
    assert replayed.deadline > 2
    with pytest.raises(sensegym.SenseGymError, match="online=True needs"):
        replayed.clock(online=True)


def test_the_truth_cannot_be_a_free_column(log):
    with pytest.raises(sensegym.SenseGymError, match="both ground_truth and free_keys"):
        sensegym.certify(log, 1, columns="fix", ground_truth="position", free_keys="position")


def test_recorded_actions_are_those_that_the_model_got_even_if_the_env_scales_them_in_place():
    class ScalesInPlace(gym.ActionWrapper):
        def action(self, action):
            action *= 0.1
            return action

    options = {"policy": lambda _: np.ones(1), "ground_truth": "position", "episodes": 1, "horizon": 1}
    traces = sensegym.record_traces(KalmanFilter, ScalesInPlace(gym.make(CART)), **options)
    assert (traces.replay.steps.actions == 1).all()
