import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import sensegym
from sensegym.wrappers import Coast, WithController

CLOCK, STEP_COUNT = sensegym.Clock(3), 20


class Walk(gym.Env):
    """With `end_probability`, an episode terminates on step 5, with `last_info`."""

    observation_space = action_space = gym.spaces.Box(-100, 100, (1,), np.float32)

    def __init__(self, end_probability=0.0, last_info=None):
        self.end_probability, self.last_info = end_probability, last_info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.normal(size=1).astype(np.float32), 0
        self.ends = self.np_random.random() < self.end_probability
        return self.position, {}

    def step(self, action):
        self.position, self.step_count = self.position + action, self.step_count + 1
        terminated = self.ends and self.step_count == 5
        return self.position, 0.0, terminated, False, self.last_info if terminated else {}


def make_limited(**settings):
    return gym.wrappers.TimeLimit(Walk(**settings), STEP_COUNT)


def make_factory(make_env, make_controller, **arguments):
    return lambda: WithController(Coast(make_env(), tolerance=0.3, **arguments), make_controller())


def make_task(make_env, make_controller, **arguments):
    def make_envs(num_envs):
        return SyncVectorEnv([make_env] * num_envs)

    return sensegym.make_task(make_envs, "hold", make_controller(), 0.3, **arguments)


def score(env, episodes=8):
    return sensegym.evaluate(CLOCK, env, episodes=episodes).violated_time


class Integrator:
    total = 0.0

    def __call__(self, beliefs):
        self.total = self.total + beliefs
        return -0.02 * self.total

    def act(self, beliefs):
        return self(beliefs)


class ResetIntegrator(Integrator):
    def reset(self):
        self.total = 0.0


both_routes = pytest.mark.parametrize("make_route", [make_factory, make_task])


@both_routes
def test_a_method_has_the_reset_of_its_object(make_route):
    expected = score(make_factory(make_limited, ResetIntegrator), episodes=40)
    assert score(make_route(make_limited, lambda: ResetIntegrator().act), episodes=40) == expected > 0


@both_routes
def test_a_shared_controller_with_a_memory_and_no_reset_is_refused(make_route):
    shared = Integrator()
    with pytest.raises(sensegym.SenseGymError, match="depends on its earlier calls"):
        score(make_route(make_limited, lambda: shared))


def test_a_memory_behind_separate_functions_is_reported(caplog):
    shared = Integrator()
    score(make_factory(make_limited, lambda: lambda belief: shared(belief)))
    assert "with a memory and no reset" in caplog.text


@both_routes
def test_a_torch_module_controls_as_its_function_does(make_route):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(module.weight, -0.25)
    expected = score(make_route(make_limited, lambda: lambda beliefs: -0.25 * beliefs))
    assert score(make_route(make_limited, lambda: module)) == expected > 0


@both_routes
@pytest.mark.parametrize(("last_info", "termination"), [({"is_success": False}, None), ({}, "failure")])
def test_an_env_that_always_fails_needs_a_time_limit(make_route, last_info, termination):
    with pytest.raises(sensegym.SenseGymError, match="all 7 trial episodes failed"):
        score(make_route(lambda: Walk(1, last_info), lambda: np.zeros_like, termination=termination))


def test_a_declared_failure_in_your_own_loop_needs_a_time_limit():
    env = make_factory(lambda: Walk(1), lambda: np.zeros_like, termination="failure")()
    env.reset(seed=0)
    for _ in range(4):
        env.step(0)
    with pytest.raises(sensegym.SenseGymError, match="time limit, but the env has none"):
        env.step(0)


@both_routes
def test_a_success_flag_overrides_termination(make_route):
    def make_env():
        return make_limited(end_probability=1, last_info={"is_success": False})

    env = make_route(make_env, lambda: np.zeros_like, termination="success")
    assert score(env) == pytest.approx(15 / 21)


@both_routes
def test_a_rare_ending_that_the_trial_missed_is_asked_about(make_route):
    env = make_route(lambda: make_limited(end_probability=0.03), lambda: np.zeros_like)
    assert score(env, episodes=1) == 0
    with pytest.raises(sensegym.SenseGymError, match="terminated after 5 of 20 steps"):
        score(env, episodes=200)
