import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sensegym
import sensegym.sb3
from sensegym.core.sensing import INFO_TOTALS
from sensegym.models.nested import stack_rows
from sensegym.wrappers import RecordTotals

sb3 = pytest.importorskip("stable_baselines3")
from stable_baselines3.common.evaluation import evaluate_policy  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor  # noqa: E402

PUSHT = "SenseGym/PushT-Coast-v0"


def assert_matches_dummy(task, rows, seed, steps, **options):
    ours = sensegym.sb3.make_vec_env(task, rows, seed, **options)
    theirs = VecMonitor(DummyVecEnv([lambda: RecordTotals(gym.make(task, **options))] * rows))
    theirs.seed(seed)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_equal(ours.reset(), dict(theirs.reset()))
    ours.action_space.seed(seed)
    ends, transitions, expected_transitions = 0, [], []
    for _ in range(steps):
        actions = np.array([ours.action_space.sample() for _ in range(rows)])
        if task.endswith("Coast-v0"):
            actions &= ours.action_space.np_random.random(rows) < 0.1
        got, expected = ours.step(actions), theirs.step(actions)
        for info in (*got[3], *expected[3]):
            info.get("episode", {}).pop("t", None)
        transitions.append(got[:3])
        expected_transitions.append((dict(expected[0]), *expected[1:3]))
        if got[2].any():
            np.testing.assert_equal(got[3], expected[3])
        else:
            assert got[3] == expected[3]
        assert [part.dtype for part in got[1:3]] == [part.dtype for part in expected[1:3]]
        assert ours.unwrapped.reset_infos == theirs.unwrapped.reset_infos
        assert len({id(info) for info in got[3]}) == rows
        ends += got[2].sum()
    np.testing.assert_equal(stack_rows(transitions), stack_rows(expected_transitions))
    np.testing.assert_equal(ours.reset(), dict(theirs.reset()))
    return ends


@pytest.mark.parametrize("task", [task for task in sensegym.list_tasks() if "Trace" not in task])
def test_every_task_matches_dummy_vec_env_across_episodes(task):
    steps = gym.make(task).unwrapped.sensing.world.episode_steps or 300
    assert assert_matches_dummy(task, 2, seed=100, steps=steps + 10) >= 2


@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(0, 2**31), st.integers(1, 20), st.booleans())
def test_time_limits_costs_and_reveal_match_dummy_vec_env(rows, seed, limit, reveal):
    ends = assert_matches_dummy(PUSHT, rows, seed, 25, max_episode_steps=limit, cost=0.3, reveal=reveal)
    assert ends == rows * (25 // limit)


@pytest.mark.parametrize(
    ("task", "options", "is_truncated"),
    [
        (PUSHT, {"max_episode_steps": 5}, True),
        ("Pendulum-v1", {}, True),
        ("SenseGym/VNJEPA-Coast-v0", {}, True),
        ("CartPole-v1", {}, False),
    ],
    ids=["step limit", "timeout", "end of recording", "failure"],
)
def test_ppo_bootstraps_only_on_truncation(task, options, is_truncated):
    if task in ("Pendulum-v1", "CartPole-v1"):
        space = gym.make(task).action_space
        task = sensegym.make_task(
            task,
            "hold",
            lambda beliefs: np.zeros((len(beliefs), *space.shape), space.dtype),
            1,
            termination="failure",
        )
    env = sensegym.sb3.make_vec_env(task, 1, seed=100, **options)
    model = sb3.PPO("MultiInputPolicy", env, n_steps=200, batch_size=200, n_epochs=1, gamma=0.5, seed=100)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(8.0)
    steps = []

    def record_step(variables, _):
        steps.append((variables["rewards"][0], variables["dones"][0], variables["infos"][0]))
        return True

    model.learn(200, callback=record_step)
    rewards, dones, infos = map(np.array, zip(*steps, strict=True))
    assert dones.any()
    expected = rewards + 0.5 * 8.0 * dones * is_truncated
    np.testing.assert_allclose(model.rollout_buffer.rewards[:, 0], expected, atol=1e-5)
    for done, info in zip(dones, infos, strict=True):
        assert info["TimeLimit.truncated"] == (done and is_truncated)
        totals = [info[name] for name in INFO_TOTALS]
        assert min(totals) >= 0 if done else totals == [0, 0, -1, -1, -1]


def test_evaluate_policy_reports_the_returns_of_single_envs():
    env = sensegym.sb3.make_vec_env(f"sensegym:{PUSHT}", 1, seed=100, max_episode_steps=60)
    model = sb3.PPO("MultiInputPolicy", env, seed=100)
    single = sb3.common.env_util.make_vec_env(PUSHT, seed=100, env_kwargs={"max_episode_steps": 60})
    np.testing.assert_allclose(evaluate_policy(model, env, 3), evaluate_policy(model, single, 3), rtol=1e-5)


def test_rendering_tiles_the_rows():
    env = sensegym.sb3.make_vec_env(PUSHT, 4, seed=100, render_mode="rgb_array")
    env.reset()
    single = gym.make(PUSHT, render_mode="rgb_array")
    single.reset(seed=100)
    first = single.render()
    np.testing.assert_array_equal(env.render()[: first.shape[0], : first.shape[1]], first)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda make: make("CartPole-v1", 2), "unknown task 'CartPole-v1'"),
        (lambda make: make(PUSHT, 0), "n_envs"),
        (lambda make: make(PUSHT, 2, seed=-1), "seed"),
        (lambda make: make(PUSHT, 2, tolerence=3), "tolerence"),
        (lambda make: make(PUSHT, 2).set_attr("cost", 2), "cannot set 'cost'"),
        (lambda make: make(PUSHT, 2).env_method("reset"), "cannot call 'reset'"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        mistake(sensegym.sb3.make_vec_env)


def test_without_the_extra_training_names_it_and_ppo_still_scores():
    script = f"""
import sys
sys.modules["torch"] = sys.modules["stable_baselines3"] = None
import sensegym, sensegym.sb3
print(sensegym.evaluate("ppo", "{PUSHT}", 0.1, episodes=8, seed=100).scheduler)
sensegym.sb3.make_vec_env
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "ppo\n"
    assert "'learn' extra" in run.stderr
