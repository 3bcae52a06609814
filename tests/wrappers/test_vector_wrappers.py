"""Each vector wrapper does what a vector env of its single namesakes does."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import sensegym
from sensegym import wrappers
from sensegym.wrappers import vector

ROWS = 3


class Latent:
    history = 2

    def encode(self, rows):
        return np.concatenate([rows[..., 1, :], rows[..., 1, :] - rows[..., 0, :]], axis=-1)

    def predict(self, latent, action):
        return latent + action * np.array([1, 0])

    def decode(self, latent):
        return latent[..., :1]

    def uncertainty(self, latent):
        return abs(latent[..., 1])


def coast(kit, env, **options):
    options = {"model": lambda belief, action: belief + action, "tolerance": 0.5, "reveal": True} | options
    return kit.Coast(env, cue=lambda obs: obs[0], **options)


STACKS = {
    "coast": coast,
    "no tolerance": lambda kit, env: coast(kit, env, tolerance=None, reveal=False),
    "partial": lambda kit, env: coast(
        kit, env, reset_fraction=0.4, distance=lambda a, b: 2 * abs(a - b).sum()
    ),
    "budget": lambda kit, env: kit.SensingBudget(coast(kit, env), 2, 0.1),
    "controller": lambda kit, env: kit.WithController(
        coast(kit, env, model=Latent()), lambda x: -x[..., :1] / 2
    ),
    "capped controller": lambda kit, env: kit.SensingBudget(
        kit.WithController(coast(kit, env), lambda x: -x / 2), 3
    ),
    "scheduler": lambda kit, env: kit.WithScheduler(coast(kit, env, model=Latent()), sensegym.Clock(2)),
}


def same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            same(ours[key], theirs[key])
    else:
        np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), atol=1e-5)


def own_info(infos, row):
    return {
        key: infos[key][row] for key in infos if not key.startswith(("_", "final")) and infos[f"_{key}"][row]
    }


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("stack", STACKS)
def test_a_batch_is_its_single_envs(stack, mode):
    def bare():
        return gym.make("Test/Walk-v0", edge=1.3, goal=True)

    batch = STACKS[stack](vector, SyncVectorEnv([bare] * ROWS, autoreset_mode=mode))
    singles = SyncVectorEnv([lambda: STACKS[stack](wrappers, bare())] * ROWS, autoreset_mode=mode)
    assert (batch.observation_space, batch.action_space) == (singles.observation_space, singles.action_space)
    same(batch.reset(seed=1)[0], singles.reset(seed=1)[0])
    batch.action_space.seed(0)
    endings = 0
    for _ in range(50):
        actions = batch.action_space.sample()
        (obs, *flags, infos), (expected, *expected_flags, expected_infos) = (
            batch.step(actions),
            singles.step(actions),
        )
        ended = flags[1] | flags[2]
        endings += ended.sum()
        same(obs, expected)
        same(flags, expected_flags)
        for row in range(ROWS):
            if ended[row] and mode is AutoresetMode.SAME_STEP:
                same(own_info(infos["final_info"], row), own_info(expected_infos["final_info"], row))
                assert infos["final_obs"][row] in batch.single_observation_space
            else:
                same(own_info(infos, row), own_info(expected_infos, row))
        if ended.any() and mode is AutoresetMode.DISABLED:
            same(*(envs.reset(options={"reset_mask": ended})[0] for envs in (batch, singles)))
    assert endings >= ROWS


def test_the_wrappers_take_a_tasks_native_batch():
    task = "SenseGym/PushT-Control-v0"
    batch = vector.WithScheduler(vector.SensingBudget(gym.make_vec(task, 2), 3), sensegym.Clock(1))
    single = wrappers.WithScheduler(wrappers.SensingBudget(gym.make(task), 3), sensegym.Clock(1))
    batch.reset(seed=0), single.reset(seed=0)
    for _ in range(9):
        (obs, *_, infos), (expected, *_, info) = (
            batch.step(np.full((2, 2), 0.1)),
            single.step(np.full(2, 0.1)),
        )
        same(obs[0], expected)
        assert infos["refused"][0] == info["refused"]


def test_discrete_actions_reach_the_env_as_whole_numbers():
    batch = vector.Coast(gym.make_vec("CartPole-v1", 2, "sync"))
    batch.reset(seed=0)
    assert batch.step(np.array([[1, 1], [0, 0]]))[4]["sensed"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: vector.Coast(gym.make("CartPole-v1")), "expected a Gymnasium vector env"),
        (lambda: wrappers.Coast(gym.make_vec("CartPole-v1", 2)), "sensegym.wrappers.vector"),
        (lambda: vector.SensingBudget(gym.make_vec("CartPole-v1", 2), 3), "Coast first"),
        (lambda: vector.WithController(gym.make_vec("Test/Process-v0", 2), len), "controls itself"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        misuse()
