import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import sensegym
from sensegym.core.draws import normal_pair, uniform
from sensegym.core.seeds import Split, episode_seeds, split_of

TASK = "Test/Process-v0"


@pytest.mark.parametrize("action", [2, -1, 0.5, np.nan, None, "1", [1], np.array([0, 1])])
def test_a_bad_action_is_refused_and_the_episode_goes_on(action):
    env = gym.make(TASK).unwrapped
    env.reset(seed=0)
    with pytest.raises(sensegym.SenseGymError, match=r"0 \(coast\) or 1 \(sense\)"):
        env.step(action)
    assert env.step(np.True_)[0]["step"] == 2


@pytest.mark.parametrize(
    ("actions", "cause"),
    [([0, 1], "shape"), ([[0], [1], [0]], "shape"), ([0, 1, 2], "2"), ([0, 1, np.nan], "nan")],
)
def test_bad_batched_actions_are_refused(actions, cause):
    envs = gym.make_vec(TASK, 3)
    envs.reset(seed=0)
    with pytest.raises(sensegym.SenseGymError, match=cause):
        envs.step(actions)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"cost": -1}, "cost"), ({"cost": np.nan}, "cost"), ({"nois": 1}, "'nois'.*noise")],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        gym.make(TASK, **settings)


def test_a_task_cannot_be_registered_twice():
    with pytest.raises(sensegym.SenseGymError, match="already registered"):
        sensegym.register_task(TASK, sensegym.World)


def test_an_episode_does_not_depend_on_batch_size_or_threads(monkeypatch):
    def last_row(rows):
        envs = gym.make_vec("SenseGym/PushT-Coast-v0", rows)
        envs.reset(seed=list(range(rows))[::-1])
        for step in range(60):
            obs, *_ = envs.step(np.full(rows, step % 9 == 0))
        return obs["belief"][-1]

    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 2)
    assert (last_row(1) == last_row(1100)).all()


def test_the_world_does_not_depend_on_the_schedule():
    def errors(first_senses):
        env = gym.make(TASK, reveal=True)
        env.reset(seed=3)
        return [env.step(action)[4]["error"] for action in [*first_senses, 1, 0, 0, 0]][-3:]

    assert errors([0, 0, 0]) == errors([1, 0, 1])


def test_draws_have_their_distributions_and_are_unrelated():
    grid = [(seed, step) for seed in range(100) for step in range(100)]
    uniforms = np.array([uniform(*key, 0) for key in grid]).reshape(100, 100)
    normals = np.array([normal_pair(*key, 1) for key in grid])
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 0.01
    assert stats.kstest(normals.ravel(), "norm").pvalue > 0.01
    pairs = [
        (uniforms[1:], uniforms[:-1]),
        (uniforms[:, 1:], uniforms[:, :-1]),
        normals.T,
        (uniforms, normals[:, 0]),
    ]
    assert all(abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.035 for a, b in pairs)


@given(st.integers(0, 2**70), st.sampled_from(Split))
def test_every_seed_stays_in_its_split(seed, split):
    seeds = episode_seeds(seed, split, 500)
    assert (split_of(seeds) == split).all()
    assert len(set(seeds)) == 500


def test_a_masked_reset_has_info_for_its_own_rows_only():
    resets = []
    for mode in ("vector_entry_point", "sync"):
        envs = gym.make_vec(TASK, 3, mode, max_episode_steps=-1)
        envs.reset(seed=0)
        assert not envs.step(np.ones(3, int))[3].any()
        resets.append(envs.reset(options={"reset_mask": np.array([False, True, False])}))
    assert resets[0][1]["_sensed"].tolist() == [False, True, False]
    np.testing.assert_equal(*resets)
