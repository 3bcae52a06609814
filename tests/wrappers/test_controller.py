"""`WithController`: its noise repeats, its memory is its own, and its short cuts change no step."""

import random

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.wrappers import Coast, SensingBudget, WithController


def torch_draw():
    return pytest.importorskip("torch").rand(()).item()


DRAWS = [random.random, np.random.random, torch_draw]


def actions(env, seed, choice):
    env.reset(seed=seed)
    return np.array([env.step(choice)[0]["action"] for _ in range(6)])


def make_noisy_env(draw):
    return WithController(Coast(gym.make("Pendulum-v1", max_episode_steps=8)), lambda belief: [draw()])


@pytest.mark.parametrize("draw", DRAWS)
def test_a_controllers_noise_repeats_in_every_rollout(draw):
    first, again, other_scheduler, other_seed = (
        sensegym.evaluate(
            sensegym.Clock(deadline), lambda: make_noisy_env(draw), episodes=3, seed=seed
        ).outcomes
        for deadline, seed in ((1, 0), (1, 0), (3, 0), (1, 1))
    )
    assert first == again == other_scheduler != other_seed


def test_the_users_own_draws_are_left_as_they_were():
    state = random.getstate()
    sensegym.evaluate(sensegym.Clock(1), lambda: make_noisy_env(random.random), episodes=3)
    assert random.getstate() == state


class Integrator:
    total = 0.0

    def act(self, belief):
        self.total += belief[2]
        return [-0.1 * self.total]


class ResettableIntegrator(Integrator):
    __call__ = Integrator.act

    def reset(self):
        self.total = 0.0


@pytest.mark.parametrize("controller", [Integrator().act, ResettableIntegrator()])
def test_a_controller_with_a_memory_cannot_be_shared(controller):
    def make_env():
        return WithController(Coast(gym.make("Pendulum-v1", max_episode_steps=8)), controller)

    with pytest.raises(sensegym.SenseGymError, match="inside the function that makes the env"):
        sensegym.evaluate(sensegym.Clock(1), make_env, episodes=3)


def test_a_wrapper_in_between_changes_no_step():
    plain, between = Coast(gym.make("Pendulum-v1")), SensingBudget(Coast(gym.make("Pendulum-v1")), 100)
    envs = [WithController(env, lambda belief: -belief[2:]) for env in (plain, between)]
    for choice in (0, 1):
        assert np.array_equal(*(actions(env, 3, choice) for env in envs))


@pytest.mark.parametrize("id", ["Pendulum-v1", "FrozenLake-v1"])
def test_the_built_in_hold_shows_what_a_users_own_would(id):
    """It skips the work on a belief that has not changed."""
    action = [0.5] if id == "Pendulum-v1" else 0
    envs = [
        WithController(Coast(gym.make(id), model, tolerance=1), lambda belief: action)
        for model in ("hold", lambda belief, action: belief)
    ]
    for seed in range(3):
        steps = [env.reset(seed=seed) for env in envs]
        for choice in np.random.default_rng(seed).random(30) < 0.4:
            np.testing.assert_equal(*steps)
            if not any(steps[0][2:4]):
                steps = [env.step(choice) for env in envs]
