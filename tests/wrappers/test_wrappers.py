import warnings

import gym_pusht  # noqa: F401
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

import sensegym
from sensegym.wrappers import Coast, RecordTotals, SensingBudget, WithController, WithScheduler

ENVS = {
    "cartpole": lambda: gym.make("CartPole-v1"),
    "pendulum": lambda: gym.make("Pendulum-v1"),
    "blackjack": lambda: gym.make("Blackjack-v1"),
    "lake": lambda: gym.make("FrozenLake-v1"),
    **{
        obs_type: lambda obs_type=obs_type: gym.make(
            "gym_pusht/PushT-v0", obs_type=obs_type, max_episode_steps=12
        )
        for obs_type in ("state", "pixels", "pixels_agent_pos", "environment_state_agent_pos")
    },
}


def balance(state):
    return int(state @ [0.1, 0.3, 5, 1] > 0)


def rough_cartpole(state, action):
    push = 1 if action else -1
    return state + 0.02 * np.array([state[1], 9.5 * push, state[3], 15 * state[2] - 14 * push])


def coasting_cartpole(**settings):
    return Coast(gym.make("CartPole-v1", max_episode_steps=60), rough_cartpole, tolerance=0.02, **settings)


@pytest.mark.parametrize("name", ENVS)
class TestAnyEnv:
    def test_passes_gymnasium_checks(self, name):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check_env(SensingBudget(Coast(ENVS[name](), tolerance=1), 3), skip_render_check=True)

    def test_sensing_every_step_is_the_env_itself_less_the_cost(self, name):
        plain, paid = ENVS[name](), WithScheduler(Coast(ENVS[name](), cost=0.25), lambda obs: True)
        assert (paid.observation_space, paid.action_space) == (plain.observation_space, plain.action_space)
        assert data_equivalence(plain.reset(seed=1)[0], paid.reset(seed=1)[0], exact=True)
        plain.action_space.seed(0)
        cost, done = 0.5, False  # The first step pays for the reset too.
        while not done:
            action = plain.action_space.sample()
            (obs, reward, *ends, _), (seen, net, *paid_ends, info) = plain.step(action), paid.step(action)
            assert data_equivalence(obs, seen, exact=True)
            assert (net, paid_ends, info["cost"]) == (pytest.approx(reward - cost), ends, cost)
            cost, done = 0.25, any(ends)

    def test_coasting_shows_nothing_new(self, name):
        control = ENVS[name]().action_space.sample()
        env = WithController(Coast(ENVS[name](), tolerance=1), lambda belief: control)
        first, first_info = env.reset(seed=2)
        obs, *_, info = env.step(0)
        assert obs in env.observation_space
        assert all((obs[key] == first[key]).all() for key in obs if key not in ("age", "step"))
        assert info.keys() == first_info.keys() == gym.make("Test/Process-v0").reset()[1].keys()


def test_the_model_rolls_on_and_the_error_is_its_distance_from_a_twin():
    env, twin = coasting_cartpole(reveal=True, cue=lambda state: abs(state[2])), gym.make("CartPole-v1")
    env.reset(seed=0)
    belief, _ = twin.reset(seed=0)
    for control, sense in [(0, 0), (1, 0), (1, 1), (0, 0)]:
        obs, *_, info = env.step([control, sense])
        truth, belief = twin.step(control)[0], rough_cartpole(belief, control)
        miss = np.linalg.norm(belief - truth) / 0.02
        if sense:
            belief = truth
            assert (obs["residual"], obs["cue"]) == pytest.approx((miss, abs(truth[2])), rel=1e-5)
        assert obs["belief"] == pytest.approx(belief)
        assert info["error"] == pytest.approx(0 if sense else miss)
    assert not {"action", "prediction", "motion"} & set(obs)


def test_motion_is_the_predicted_path_and_the_model_runs_once_a_step():
    calls = []

    def model(belief, action):
        calls.append(action)
        belief += [0.3, 0.4, 0]  # In place, as a careless model would.
        return belief

    env = WithController(Coast(ENVS["pendulum"](), model, tolerance=0.25), lambda belief: np.ones(1))
    env.reset(seed=0), env.step(1), calls.clear()  # The first step also checks that the model is pure.
    assert [env.step(sense)[0]["motion"].item() for sense in (0, 0, 1, 0)] == pytest.approx([4, 6, 2, 4])
    assert len(calls) == 4


def test_a_partial_sense_keeps_a_share_of_the_error():
    env = Coast(ENVS["pendulum"](), reset_fraction=0.25, reveal=True)
    env.reset(seed=0)
    obs, *_, info = env.step([1.0, 1.0])
    assert info["error"] == pytest.approx(0.25 * obs["residual"].item(), rel=1e-4)
    assert info["error"] > 0


def test_a_latent_model_coasts_in_its_own_space():
    class Angle:
        def encode(self, obs):
            return np.array([np.arctan2(obs[1], obs[0]), obs[2]])

        def predict(self, latent, action):
            return np.array([latent[0] + 0.05 * latent[1], latent[1]])

        def decode(self, latent):
            return np.array([np.cos(latent[0]), np.sin(latent[0]), latent[1]])

    assert Coast(ENVS["pendulum"](), Angle()).observation_space["belief"].shape == (2,)
    env = WithScheduler(Coast(ENVS["pendulum"](), Angle()), lambda obs: False)
    first, _ = env.reset(seed=0)
    obs = env.step(np.zeros(1))[0]
    assert obs in env.observation_space
    assert obs == pytest.approx(Angle().decode(Angle().predict(Angle().encode(first), 0)))


@pytest.mark.parametrize(
    ("limits", "granted"), [((3,), [1, 2]), ((1, 0.1), [10, 20]), ((2, 0.25), [1, 4, 8, 12, 16, 20])]
)
def test_the_cap_refuses_what_is_not_remaining(limits, granted):
    env = SensingBudget(gym.make("Test/Process-v0"), *limits)
    for _ in range(2):
        obs, _ = env.reset(seed=0)
        for step in range(1, 21):
            assert (obs["remaining"] >= 1) == (step in granted)
            obs, *_, info = env.step(1)
            assert info["sensed"] == (step in granted) != info["refused"]


def test_the_evaluator_takes_wrappers_in_either_order(odometer):
    factories = [
        lambda: WithController(SensingBudget(coasting_cartpole(), 2, 0.2), balance),
        lambda: SensingBudget(WithController(coasting_cartpole(), balance), 2, 0.2),
    ]
    first, second = (
        sensegym.evaluate(odometer, env, 0.15, episodes=8, calibration_episodes=8) for env in factories
    )
    assert first == second
    assert first.budget == pytest.approx(0.15)


def test_an_unchanged_controller_runs_under_a_calibrated_policy():
    policy = sensegym.calibrate(
        "drift-clock", lambda: WithController(coasting_cartpole(), balance), episodes=40
    )
    env = WithScheduler(coasting_cartpole(), policy)
    (obs, _), ended, survived = env.reset(seed=0), False, False
    while not (ended or survived):
        obs, _, ended, survived, info = env.step(balance(obs))
    assert survived
    assert info["intervals"] == -(-61 // (policy.scheduler.deadline + 1)) < 61


def test_the_spec_keeps_cost_budget_and_tolerance():
    env = SensingBudget(Coast(ENVS["pendulum"](), cost=0.3, tolerance=0.7), 4)
    rebuilt = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
    assert (
        rebuilt.observation_space["remaining"].high[0],
        rebuilt.env.sensing.cost,
        rebuilt.env.world.tolerance,
    ) == (4, 0.3, 0.7)


@pytest.mark.parametrize("outer_limit", [2, 99])
def test_the_envs_own_info_comes_with_the_last_step_only(outer_limit):
    monitor = pytest.importorskip("stable_baselines3.common.monitor")
    limited = RecordTotals(gym.wrappers.TimeLimit(Coast(ENVS["state"]()), outer_limit))
    env, twin = monitor.Monitor(limited, info_keywords=("is_success", "coverage")), ENVS["state"]()
    _, info = env.reset(seed=0)
    twin.reset(seed=0)
    for step in range(min(outer_limit, 12)):
        assert "coverage" not in info
        info, own = env.step([200, 200, step % 2])[4], twin.step(np.array([200, 200]))[4]
    assert (info["episode"]["is_success"], info["episode"]["coverage"]) == (False, own["coverage"])


class Strict(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in self.action_space
        assert action.dtype == self.action_space.dtype
        self.last = action
        return np.zeros(1, np.float32), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "action", "control"),
    [
        (gym.spaces.Box(-1, 1, (2, 1)), np.array([0.5, -1, 1]), [[0.5], [-1]]),
        (gym.spaces.Box(-1, 1, (1,)), np.array([1, 1]), [1]),
        (gym.spaces.Discrete(3, start=-1), [-1, 1], -1),
        (gym.spaces.MultiDiscrete([2, 3], np.int32), [1, 2, 1], [1, 2]),
        (gym.spaces.MultiDiscrete([2, 3], np.int8), np.array([1, 2, 1]), [1, 2]),
        (gym.spaces.MultiBinary([1, 2]), np.float32([1, 0, 1]), [[1, 0]]),
        (gym.spaces.MultiBinary(2), (np.int8([1, 0]), 1), [1, 0]),
        (gym.spaces.Box(0, 5, (1,), np.int32), (np.int8([4]), 1), [4]),
    ],
)
def test_the_env_gets_an_action_of_its_own_space(space, action, control):
    env = Coast(Strict(space))
    env.reset()
    assert env.step(action)[4]["sensed"]
    assert env.unwrapped.last.tolist() == control


def test_ppo_takes_binary_controls():
    ppo = pytest.importorskip("stable_baselines3").PPO
    env = Coast(Strict(gym.spaces.MultiBinary(3)))
    ppo("MultiInputPolicy", env, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(16)
    assert 1 < env.sensing.ledger["intervals"][0] < 17


def test_a_result_has_the_envs_own_return():
    def falling():
        return WithController(coasting_cartpole(termination="failure"), lambda state: state[2] > 9)

    result = sensegym.evaluate("uniform", falling, 0.5, episodes=4)
    assert result.outcomes["return"] == pytest.approx(result.per_episode.totals["played_steps"].mean() - 1)


def blinded():
    return gym.wrappers.TransformObservation(ENVS["pendulum"](), lambda obs: obs * np.nan, None)


def step_once(env, action):
    env.reset(seed=0)
    env.step(action)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: step_once(Coast(ENVS["pendulum"]()), [np.nan, 1]), "finite"),
        (lambda: step_once(Coast(ENVS["pendulum"]()), [0.0]), "2 finite numbers"),
        (lambda: step_once(Coast(ENVS["cartpole"]()), 1), "MultiDiscrete"),
        (lambda: step_once(Coast(ENVS["cartpole"]()), [2, 0]), "MultiDiscrete"),
        (lambda: step_once(Coast(ENVS["cartpole"](), lambda b, a: b[:2]), [0, 0]), r"shape \(4,\)"),
        (lambda: step_once(Coast(ENVS["cartpole"](), lambda b, a: b * np.nan), [0, 0]), "NaN"),
        (
            lambda: step_once(Coast(ENVS["cartpole"](), distance=np.subtract), [0, 1]),
            "distance must return shape",
        ),
        (lambda: step_once(WithController(Coast(ENVS["pendulum"]()), lambda b: b), 0), "control must fit"),
        (lambda: step_once(Coast(ENVS["pendulum"]()), (np.zeros(1), 1)), "2 finite numbers"),
        (lambda: step_once(Coast(blinded(), tolerance=1), [0.0, -1.0]), "observation finite"),
        (
            lambda: sensegym.evaluate(
                "mb-eig", lambda: WithController(Coast(ENVS["cartpole"](), reveal=True), balance), 0.1
            ),
            "tolerance",
        ),
        (
            lambda: sensegym.evaluate(
                "uniform", lambda: gym.wrappers.FrameStackObservation(gym.make("Test/Process-v0"), 2), 0.1
            ),
            "changed them",
        ),
        (lambda: Coast(ENVS["cartpole"](), tolerance=0), "tolerance"),
        (lambda: Coast(ENVS["cartpole"](), model=3), "model must"),
        (lambda: Coast(gym.make_vec("CartPole-v1", 2)), "single Gymnasium env"),
        (lambda: SensingBudget(ENVS["cartpole"](), 3), "Coast"),
        (lambda: SensingBudget(Coast(ENVS["cartpole"]()), 0), "max_senses"),
        (lambda: SensingBudget(WithScheduler(Coast(ENVS["cartpole"]()), len), 3), "goes inside"),
        (lambda: WithController(gym.make("Test/Process-v0"), balance), "controls itself"),
        (lambda: WithScheduler(Coast(ENVS["cartpole"]()), "uniform"), "calibrate"),
        (lambda: sensegym.evaluate("uniform", coasting_cartpole, 0.1), "WithController"),
        (
            lambda: sensegym.evaluate(
                "uniform", lambda: WithController(Coast(ENVS["cartpole"]()), balance), alpha=0.1
            ),
            "tolerance",
        ),
        (
            lambda: sensegym.evaluate(
                "uniform", lambda: WithController(coasting_cartpole(), balance), 0.001, episodes=4
            ),
            "1/T",
        ),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        misuse()
