import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import sensegym
from eval.delay_and_free_keys import FREE_KEYS, CartFilter, SlippingCart, hide_free_keys, make_cart_task
from sensegym.core.seeds import Split
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData
from sensegym.scheduling.parts.error_law import Inputs, fit_error_law
from sensegym.toolkit import (
    DeliveryQueue,
    Features,
    FreeResidualHistory,
    input_choices,
    pair_residuals,
    record_windows,
)

TOLERANCE, STEPS = 8, 40
SHIPPED = [
    *("uniform", "random", "self-triggered", "disagreement", "cusum", "adaptive-conformal", "conformal"),
    *(
        "mb-eig",
        "mb-cvar",
        "mb-worst-case",
        "drift-clock",
        "spectral-clock",
        "eq-spec",
        "hazard-clock",
        "ppo",
        "variance-trigger",
    ),
]


class Counter(gym.Env):
    """It observes the step's index, so under "hold" a residual is the length of the measured interval."""

    action_space = spaces.Box(-1, 1, (1,), float)
    observation_space = spaces.Box(0, np.inf, (1,), float)

    def reset(self, *, seed=None, options=None):
        self.index = 0.0
        return np.array([self.index]), {}

    def step(self, action):
        self.index += 1
        return np.array([self.index]), 0.0, False, False, {}


class CartWithCamera(SlippingCart):
    single_observation_space = spaces.Dict(
        dict(SlippingCart.single_observation_space) | {"camera": spaces.Box(0, 255, (8, 8, 3), np.uint8)}
    )

    def observe(self, normals):
        observation, info = super().observe(normals)
        return observation | {"camera": np.full((self.num_envs, 8, 8, 3), 7, np.uint8)}, info


def get_zero_actions(state):
    return np.zeros((len(state["speed"] if isinstance(state, dict) else state), 1))


def make_counter_task(delay):
    return sensegym.make_task(
        lambda count: gym.vector.SyncVectorEnv([Counter] * count),
        "hold",
        get_zero_actions,
        TOLERANCE,
        cue=lambda observation: observation[0],
        delay=delay,
        max_episode_steps=STEPS,
    )


def make_fitting_data(delay):
    return RunnerFittingData(EnvRunner(make_counter_task(delay), None), 0.3, 12, 101, Split.FIT)


def list_observations(recording):
    return [{key: values[step] for key, values in recording.obs.items()} for step in range(STEPS)]


@pytest.mark.parametrize("delay", [0, 1, 4])
def test_each_delivery_is_paired_with_the_interval_that_it_measured(delay):
    recording, queue = make_fitting_data(delay).rollout(), DeliveryQueue(12, delay)
    expected = np.vstack([np.zeros((delay + 1, 12), bool), recording.sensed])
    for step, obs in enumerate(list_observations(recording)):
        delivered, lengths = queue.update(obs["age"][:, 0], obs["age"][:, 0])
        assert np.array_equal(delivered, expected[step])
        assert np.array_equal(lengths[delivered], TOLERANCE * obs["residual"][delivered, 0])


def test_a_reset_cancels_undelivered_senses_in_its_rows_only():
    queue = DeliveryQueue(2, delay=2)
    for age in np.array([[1, 1], [2, 2], [1, 1]]):
        queue.update(age, age)
    queue.reset(np.array([True, False]))
    deliveries = [queue.update(age, age)[0].tolist() for age in np.array([[1, 2], [2, 3], [3, 4]])]
    assert deliveries == [[False, False], [False, True], [False, False]]


def test_each_recorded_request_is_paired_with_its_own_residual():
    recording = make_fitting_data(3).rollout()
    requested, residuals = pair_residuals(recording, 3)
    assert np.array_equal(requested[:-4], recording.sensed[:-4])
    assert np.array_equal(TOLERANCE * residuals[requested], recording.obs["age"][requested, 0])


def test_a_window_has_the_cue_of_the_sense_that_opened_it():
    windows = record_windows(make_fitting_data(3), horizon=9)
    assert windows.cue[windows.episode == 0].tolist() == [0, 10, 20, 30]


def test_residual_features_under_delay_are_the_undelayed_ones_later():
    def compute_features(delay):
        observations = list_observations(make_fitting_data(delay).rollout())
        features = Features(input_choices(observations[-1], STEPS, vectors=False, delay=delay)[0], 12)
        return np.array([features(obs) for obs in observations])[:, np.r_[3:8, 11:17]]

    assert np.array_equal(compute_features(3)[3:], compute_features(0)[:-3])


def test_predictable_residuals_are_no_surprise_under_delay():
    recording = make_fitting_data(4).rollout(episodes=60)
    inputs = Inputs(fit_error_law(recording, STEPS, delay=4)[0], 60)
    surprises = np.log([inputs(obs)["recent surprise"] for obs in list_observations(recording)])
    assert np.abs(surprises).mean() < 0.02


def test_cusum_expects_a_delayed_residual_to_grow_with_its_own_interval():
    cusum = sensegym.make_scheduler("cusum")
    cusum.fit(0.3, make_fitting_data(4))
    assert (cusum.intercept, cusum.slope) == pytest.approx((-np.log(TOLERANCE), 1), abs=0.2)


def test_the_accumulated_free_residual_restarts_at_a_request_and_the_averages_do_not():
    history = FreeResidualHistory(1)
    steps = [(1, 0), (2, 3), (3, 4), (1, 2), (2, 1)]
    summaries = [
        history({"age": np.array([[age]]), "free_residual": np.array([[size]])}) for age, size in steps
    ]
    assert [summary[1, 0] for summary in summaries] == [0, 3, 5, 0, 1]
    assert summaries[3][2, 0] ** 2 == pytest.approx(0.3 * (4 + 0.7 * 16 + 0.49 * 9))


@pytest.mark.parametrize("name", ["cusum", "self-triggered"])
def test_free_residual_lowers_the_score(name):
    schedulers = {"shown": name, "hidden": hide_free_keys(name)}
    results = sensegym.compare(schedulers, make_cart_task(0), 0.1, episodes=200, seed=102)
    difference = results.test("shown", "hidden")
    assert difference.significant
    assert difference.difference < 0


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_schedulers_conform_with_a_filter_a_delay_and_a_free_image(name):
    task = sensegym.make_task(
        CartWithCamera,
        CartFilter(),
        get_zero_actions,
        0.5,
        ground_truth="position",
        delay=2,
        free_keys=(*FREE_KEYS, "camera"),
        max_episode_steps=STEPS,
    )
    sensegym.check_scheduler(name, task, 0.2)


def test_adaptive_conformal_keeps_a_fixed_period_under_delay_where_adapting_cannot_help():
    fitted, given = (sensegym.make_scheduler("adaptive-conformal", rate=rate) for rate in (None, 0.1))
    for scheduler in (fitted, given):
        scheduler.fit(0.3, make_fitting_data(4))
    assert (fitted.rate, given.rate) == (0, 0.1)
