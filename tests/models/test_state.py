"""Models with state, delays, free keys and a ground truth, each against an independent implementation."""

import collections

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import sensegym
from sensegym.wrappers import Coast, WithController, WithScheduler
from tests.filters import CART, STEPS, KalmanFilter, control, predict_without_state, rerun_from_start

PROCESS_VARIANCE, SENSOR_VARIANCE = 0.04, 0.25
Gaussian = collections.namedtuple("Gaussian", ["mean", "variance"])


class NoisyWalks(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": "Disabled"}
    single_observation_space = single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,), float)
    max_episode_steps = 100

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def observe(self):
        return self.x + self.generator.normal(0, SENSOR_VARIANCE**0.5, self.x.shape), {"x": self.x}

    def reset(self, *, seed=None, options=None):
        self.generator, self.x = np.random.default_rng(seed), np.zeros((self.num_envs, 1))
        return self.observe()

    def step(self, actions):
        self.x = self.x + actions + self.generator.normal(0, PROCESS_VARIANCE**0.5, self.x.shape)
        observations, infos = self.observe()
        return observations, np.zeros(self.num_envs), *np.zeros((2, self.num_envs), bool), infos


class ScalarFilter:
    batched = True

    def initialize_state(self, observation):
        return Gaussian(observation, np.full_like(observation, SENSOR_VARIANCE))

    def predict(self, state, action):
        return Gaussian(state.mean + action, state.variance + PROCESS_VARIANCE)

    def update_state(self, state, observation):
        gain = state.variance / (state.variance + SENSOR_VARIANCE)
        return Gaussian(state.mean + gain * (observation - state.mean), (1 - gain) * state.variance)

    def decode(self, state):
        return state.mean

    def uncertainty(self, state):
        return np.sqrt(state.variance[:, 0])


def make_walk_task(model=ScalarFilter, tolerance=1.0, **options):
    def stand_still(state):
        return np.zeros((len(state[0] if isinstance(state, tuple) else state), 1))

    return sensegym.make_task(NoisyWalks, model, stand_still, tolerance, **{"ground_truth": "x"} | options)


def solve_riccati(period):
    """The steady variance just before a sense, which solves p = p r / (p + r) + period q."""
    growth = period * PROCESS_VARIANCE
    return (growth + np.sqrt(growth**2 + 4 * growth * SENSOR_VARIANCE)) / 2


def play_sensed(envs, choose):
    obs, _ = envs.reset(seed=0)
    steps = []
    for _ in range(100):
        obs, *_, infos = envs.step(choose(obs))
        steps.append(infos)
    return {key: np.array([infos[key] for infos in steps]) for key in ("sensed", "error")}


@pytest.mark.parametrize("delay", [0, 3])
def test_a_kalman_filters_error_has_the_variance_of_its_closed_form(delay):
    period = 5
    envs = gym.make_vec(make_walk_task(delay=delay), 4000, reveal=True)
    errors = play_sensed(envs, lambda obs: obs["age"][:, 0] >= period)["error"]
    steps_since_capture = (np.arange(1, 101) - delay) % period + delay
    expected = solve_riccati(period) + (steps_since_capture - period) * PROCESS_VARIANCE
    assert np.mean(errors**2, axis=1)[40:] == pytest.approx(expected[40:], rel=0.1)
    assert np.mean(errors[40:] ** 2) == pytest.approx(expected[40:].mean(), rel=0.02)


@pytest.mark.parametrize("period", [2, 5, 9])
def test_a_variance_trigger_senses_periodically(period):
    threshold = solve_riccati(period) - 0.1 * PROCESS_VARIANCE
    envs = gym.make_vec(make_walk_task(), 3, reveal=True)
    sensed = play_sensed(envs, lambda obs: obs["uncertainty"][:, 0] ** 2 >= threshold)["sensed"]
    for row in sensed.T:
        assert set(np.diff(np.flatnonzero(row[40:]))) == {period}


def test_a_noisy_sensor_that_is_read_on_every_step_still_violates_and_is_not_certified(caplog):
    task = make_walk_task("hold", tolerance=0.3)
    result = sensegym.evaluate("uniform", task, 1, episodes=200)
    assert result.weighted_icv == pytest.approx(2 * norm.sf(0.3 / SENSOR_VARIANCE**0.5), abs=0.015)
    with pytest.raises(sensegym.NoCertificateError, match=r"every step: 5\d\.\d% .* too noisy"):
        sensegym.calibrate("uniform", task, alpha=0.1, episodes=64)
    assert not sensegym.evaluate("uniform", task, alpha=0.1, episodes=64).certified
    assert "too noisy" in caplog.text


@given(
    model=st.sampled_from([KalmanFilter(), predict_without_state]),
    senses=st.lists(st.booleans(), min_size=STEPS, max_size=STEPS),
    delay=st.integers(0, 5),
    free_keys=st.sampled_from([(), ("odometry",)]),
)
def test_a_delayed_state_is_the_one_that_is_run_again_from_the_start(model, senses, delay, free_keys):
    states = []
    coast = Coast(gym.make(CART), model, cost=1, delay=delay, free_keys=free_keys)
    env, twin = WithController(coast, lambda state: states.append(state) or control(state)), gym.make(CART)
    env.reset(seed=1)
    observations, actions, sensed_steps = [twin.reset(seed=1)[0]], [], {0}
    for step, sense in enumerate(senses, 1):
        actions.append(control(states[-1]))
        observations.append(twin.step(actions[-1])[0])
        sensed_steps |= {step} if sense else set()
        obs, *_, info = env.step(int(sense))
        np.testing.assert_equal(
            states[-1], rerun_from_start(model, observations, actions, sensed_steps, delay, free_keys)
        )
        assert (obs["age"], obs["senses"]) == (step + 1 - max(sensed_steps), len(sensed_steps))
        assert info["cost"] == sense + (step == 1)


def test_schedulers_get_the_free_keys_and_how_far_they_were_from_the_prediction():
    env = Coast(gym.make(CART), predict_without_state, tolerance=0.5, free_keys=["odometry"])
    twin = gym.make(CART)
    (obs, _), (first, _) = env.reset(seed=0), twin.reset(seed=0)
    assert (obs["odometry"], obs["free_residual"]) == (pytest.approx(first["odometry"]), 0)
    obs, second = env.step([0.2, -1])[0], twin.step([0.2])[0]
    predicted = predict_without_state(first, np.array([0.2]))
    assert obs["belief"] == pytest.approx([*predicted["fix"], *second["odometry"]])
    assert obs["free_residual"] == pytest.approx(abs(predicted["odometry"] - second["odometry"]) / 0.5)
    assert obs in env.observation_space


def test_a_residual_compares_a_late_observation_with_the_estimate_of_its_own_step():
    env, twin = Coast(gym.make(CART), KalmanFilter(), delay=2, free_keys=["odometry"]), gym.make(CART)
    env.reset(seed=0)
    prior = KalmanFilter().predict(KalmanFilter().initialize_state(twin.reset(seed=0)[0]), [0.0])
    residuals = [env.step([0.0, sense])[0]["residual"][0] for sense in (1, -1, -1)]
    assert residuals == pytest.approx([0, 0, abs(prior["mean"][0] - twin.step([0.0])[0]["fix"][0])])


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("is_filter", [False, True])
def test_the_ground_truth_changes_nothing_that_a_scheduler_a_model_or_a_controller_sees(is_filter, delay):
    def record(ground_truth):
        seen = []

        class Watched(KalmanFilter):
            def predict(self, *arguments):
                seen.append(arguments)
                return super().predict(*arguments)

            def update_state(self, *arguments):
                seen.append(arguments)
                return super().update_state(*arguments)

        class StepCallback(sensegym.Scheduler):
            threshold = 0.8

            def urgency(self, obs):
                seen.append(obs)
                return obs["free_residual"][:, 0] + obs["residual"][:, 0] / 4 + obs["age"][:, 0] / 8

        model = Watched() if is_filter else lambda *given: seen.append(given) or predict_without_state(*given)
        options = {"ground_truth": ground_truth, "delay": delay, "free_keys": ["odometry"]}
        task = sensegym.make_task(
            CART, model, lambda state: seen.append(state) or control(state), 0.5, **options
        )
        return sensegym.evaluate(StepCallback, task, episodes=3, watchdog=False).violated_time, seen

    truths = ("position", lambda observation, info: observation["fix"] + 9) if is_filter else (None, "true")
    (first_score, first_seen), (second_score, second_seen) = map(record, truths)
    assert first_score != second_score
    np.testing.assert_equal(first_seen, second_seen)


class RecurrentModel(torch.nn.Module):
    """A deterministic memory and a sampled code, whose posterior needs the prior."""

    batched = True

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.prior = torch.nn.GRUCell(3, 6), torch.nn.Linear(6, 2)
        self.posterior, self.readout = torch.nn.Linear(9, 2), torch.nn.Linear(8, 3)

    def initialize_state(self, observation):
        return self.update_state({"memory": torch.zeros(len(observation), 6)}, observation)

    def predict(self, state, action):
        memory = self.cell(torch.cat([state["code"], action], 1), state["memory"])
        return {"memory": memory, "code": torch.normal(self.prior(memory), 0.3)}

    def update_state(self, state, observation):
        mean = self.posterior(torch.cat([state["memory"], observation], 1))
        return {"memory": state["memory"], "code": torch.normal(mean, 0.1)}

    def decode(self, state):
        return self.readout(torch.cat([state["memory"], state["code"]], 1))


def test_a_recurrent_stochastic_model_matches_a_plain_loop():
    model, twin = RecurrentModel(), gym.make("Pendulum-v1")
    env = WithController(
        Coast(gym.make("Pendulum-v1"), model, reveal=True), lambda state: state["code"][:1].numpy()
    )
    senses = [0, 0, 1, 0, 1, 1, 0, 0]
    torch.manual_seed(3)
    errors = [env.reset(seed=0)[1]["error"], *(env.step(sense)[4]["error"] for sense in senses)]
    torch.manual_seed(3)
    with torch.no_grad():
        truth = torch.tensor(twin.reset(seed=0)[0])[None]
        state = model.initialize_state(truth)
        expected = [torch.dist(model.decode(state), truth).item()]
        for sense in senses:
            action = state["code"][:, :1]
            truth, state = torch.tensor(twin.step(action[0].numpy())[0])[None], model.predict(state, action)
            state = model.update_state(state, truth) if sense else state
            expected.append(torch.dist(model.decode(state), truth).item())
    assert errors == pytest.approx(expected, rel=1e-5)


def test_a_recurrent_stochastic_model_repeats_exactly_and_leaves_the_generator_alone():
    model = RecurrentModel()
    task = sensegym.make_task(
        "Pendulum-v1", model, lambda state: state["code"][:, :1], 1.5, delay=1, max_episode_steps=12
    )
    results = []
    for outer_seed, seed in ((0, 0), (1, 0), (1, 1)):
        torch.manual_seed(outer_seed)
        before = torch.get_rng_state()
        results.append(sensegym.evaluate("uniform", task, 0.3, episodes=5, seed=seed))
        assert torch.equal(before, torch.get_rng_state())
    assert results[0] == results[1] != results[2]


class WindowModel:
    """Predicts a block of two steps from three latents, two steps apart, and the actions between them."""

    SKIP = 2

    def encode(self, observation):
        return np.array([observation[0] + observation[1], observation[2]])

    def initialize_state(self, observation):
        return {"latents": np.tile(self.encode(observation), (3, 1)), "actions": np.zeros(6), "phase": 0}

    def predict_block(self, latents, actions):
        return np.array([0.1, -0.3, 1.1]) @ latents + 0.05 * actions @ np.arange(6)

    def predict(self, state, action):
        actions, phase = np.append(state["actions"][1:], action), (state["phase"] + 1) % self.SKIP
        latents = state["latents"]
        if phase == 0:
            latents = np.vstack([latents[1:], self.predict_block(latents, actions)])
        return {"latents": latents, "actions": actions, "phase": phase}

    def update_state(self, state, observation):
        return state | {"latents": np.vstack([state["latents"][:-1], self.encode(observation)])}

    def decode(self, state):
        return state["latents"][-1]


def test_a_window_of_latents_and_actions_with_a_frame_skip_fits_in_the_state():
    model, twin = WindowModel(), gym.make("Pendulum-v1")
    env = Coast(gym.make("Pendulum-v1"), model, reveal=True)
    env.reset(seed=0)
    latents, actions = [model.encode(twin.reset(seed=0)[0])] * 3, [0.0] * 6
    for step, torque in enumerate(np.linspace(-1, 1, 16, dtype=np.float32), 1):
        obs, *_, info = env.step(np.array([torque, step % 6 == 0]))
        true_latent = model.encode(twin.step([torque])[0])
        actions.append(torque)
        if step % 2 == 0:
            latents.append(model.predict_block(np.array(latents[-3:]), np.array(actions[-6:])))
        if step % 6 == 0:
            latents[-1] = true_latent
        assert obs["belief"] == pytest.approx(latents[-1], abs=1e-5)
        assert info["error"] == pytest.approx(np.linalg.norm(latents[-1] - true_latent), abs=1e-5)


def test_a_filter_that_decodes_to_observations_serves_an_unchanged_controller():
    env = WithScheduler(Coast(gym.make("Pendulum-v1"), RecurrentModel()), sensegym.Clock(1))
    observations = [env.reset(seed=0)[0], *(env.step(np.zeros(1))[0] for _ in range(3))]
    assert all(observation in env.observation_space for observation in observations)


class GrowingState(KalmanFilter):
    def update_state(self, state, observation):
        return state | {"count": 1}


class ShrinkingState(KalmanFilter):
    def predict(self, state, action):
        return state | {"mean": state["mean"][:1]}


class Latent:
    def encode(self, observation):
        return observation["fix"]

    def predict(self, latent, action):
        return latent


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"delay": -1}, "delay must be a whole number of at least 0, got -1"),
        ({"free_keys": ["odom"]}, "free_keys 'odom'; the choices are fix, odometry"),
        ({"free_keys": ["fix", "odometry"]}, "leaves no key"),
        ({"env": "Pendulum-v1", "model": "hold", "free_keys": ["x"]}, "needs a Dict observation"),
        ({"model": Latent, "free_keys": ["odometry"]}, "define update_state"),
        ({"ground_truth": "pose"}, r"ground_truth='pose' must be in the info.*'position'"),
        ({"ground_truth": 3}, "ground_truth must be a key"),
        ({"ground_truth": lambda observation, info: None}, "ground_truth must give numbers"),
        ({"ground_truth": None}, r"estimate has shape \(1,\).*ground_truth"),
        ({"model": "hold"}, r"ground_truth has shape \(1,\)"),
        ({"model": GrowingState}, "update_state changed the structure.*'count'"),
        ({"model": ShrinkingState}, r"predict.* must return shape \(2,\), got \(1,\)"),
        ({"reset_fraction": 0.5}, "conflicts with the model's update_state"),
        ({"termination": "goal"}, "unknown termination 'goal'"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(changes, message):
    arguments = {
        "env": CART,
        "model": KalmanFilter,
        "controller": control,
        "tolerance": 1,
        "ground_truth": "position",
    }
    with pytest.raises(sensegym.SenseGymError, match=message) as caught:
        sensegym.make_task(**arguments | changes)
    assert "\n" not in str(caught.value)


def test_a_scheduler_learns_from_the_error_of_the_step_on_which_its_choice_takes_effect():
    class Curious(sensegym.Scheduler):
        def fit(self, budget, data):
            recordings.append(data.rollout(data.periodic(999), episodes=2))

        def urgency(self, obs):
            return obs["age"][:, 0]

    recordings = []
    for delay in (0, 3):
        sensegym.calibrate(Curious, make_walk_task(delay=delay), 0.5, episodes=2)
    assert np.array_equal(recordings[0].error[3:], recordings[1].error[:-3])
    with pytest.raises(sensegym.SenseGymError, match="delay=3"):
        sensegym.evaluate("clairvoyant", make_walk_task(delay=3), 0.5)


def test_a_ground_truth_may_cover_only_some_keys():
    def read_errors(ground_truth):
        env = Coast(gym.make(CART), reveal=True, free_keys=["odometry"], ground_truth=ground_truth)
        return [env.reset(seed=0)[1]["error"], env.step([0.5, -1])[4]["error"]]

    twin = gym.make(CART)
    (first, info), later_info = twin.reset(seed=0), twin.step([0.5])[4]
    expected = [abs(first["fix"] - each["position"])[0] for each in (info, later_info)]
    assert read_errors("position") == pytest.approx(expected)
    assert read_errors(lambda observation, info: {"fix": info["position"]}) == pytest.approx(expected)


def test_a_memory_in_the_branch_for_free_keys_is_refused():
    class LastOdometry(KalmanFilter):
        last = 0.0

        def update_state(self, state, observation):
            if "fix" in observation:
                return super().update_state(state, observation)
            change, self.last = observation["odometry"] - self.last, observation["odometry"]
            return state | {"mean": state["mean"] + change}

    with pytest.raises(sensegym.SenseGymError, match="on the free keys gave two results"):
        sensegym.make_task(CART, LastOdometry, control, free_keys=["odometry"])


def test_a_latent_estimate_of_the_observations_size_is_compared_with_the_encoded_truth():
    class SameSize:
        def encode(self, observation):
            return 10 * observation

        def initialize_state(self, observation):
            return {"latent": self.encode(observation)}

        def predict(self, state, action):
            return state

        def update_state(self, state, observation):
            return self.initialize_state(observation)

        def decode(self, state):
            return state["latent"]

    env = Coast(gym.make("Pendulum-v1"), SameSize, reveal=True)
    assert [env.reset(seed=0)[1]["error"], env.step([0.0, 1.0])[4]["error"]] == [0, 0]


def test_the_ground_truth_does_not_shift_the_draws_of_an_encoder():
    class Sampling:
        def encode(self, observation):
            return observation + torch.randn(3).numpy()

        def predict(self, latent, action):
            return latent

    def read_beliefs(ground_truth):
        env = Coast(gym.make("Pendulum-v1"), Sampling, tolerance=1, ground_truth=ground_truth)
        torch.manual_seed(0)
        return [
            env.reset(seed=0)[0]["belief"],
            *(env.step([0.0, sense])[0]["belief"] for sense in (-1, 1, 1)),
        ]

    np.testing.assert_equal(read_beliefs(None), read_beliefs(lambda observation, info: 2 * observation))
