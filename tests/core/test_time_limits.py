"""The last `info` has the episode's totals, whoever ends it."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import Autoreset, RecordEpisodeStatistics, TimeLimit
from hypothesis import given
from hypothesis import strategies as st

from sensegym.wrappers import Coast, RecordTotals, SensingBudget, WithController

TASK, LIMIT = "SenseGym/Linear-Coast-v0", 30
SETTINGS = {"reveal": True, "tolerance": 0.05}
TOTALS = ("steps", "intervals", "violated_intervals", "violated_interval_steps", "violated_steps")


def pendulum(**settings):
    return WithController(Coast(gym.make("Pendulum-v1"), **settings), lambda belief: np.ones(1))


STACKS = {
    "make": lambda limit: gym.make(TASK, max_episode_steps=limit, **SETTINGS),
    "by hand": lambda limit: TimeLimit(SensingBudget(gym.make(TASK, **SETTINGS), 3), limit),
    "two limits": lambda limit: TimeLimit(gym.make(TASK, max_episode_steps=99, **SETTINGS), limit),
    "monitored": lambda limit: RecordEpisodeStatistics(STACKS["make"](limit)),
    "coast": lambda limit: TimeLimit(pendulum(**SETTINGS), limit),
}


def assert_totals_come_last(infos):
    """Against a recount from the revealed errors of one episode's steps."""
    intervals = [[False]]
    for info in infos:
        intervals += [[]] if info["sensed"] else []
        intervals[-1].append(not info["sensed"] and info["error"] > 1)
    violated = [interval for interval in intervals if any(interval)]
    recount = [
        len(infos) + 1,
        len(intervals),
        len(violated),
        sum(map(len, violated)),
        sum(map(sum, violated)),
    ]
    assert [infos[-1][name] for name in TOTALS] == recount
    assert all([info[name] for name in TOTALS] == [0, 0, -1, -1, -1] for info in infos[:-1])


@pytest.mark.parametrize("stack", STACKS)
@given(senses=st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=20))
def test_a_time_limit_gets_the_totals(stack, senses):
    env = RecordTotals(STACKS[stack](len(senses)))
    for seed in (0, 1):
        env.reset(seed=seed)
        assert_totals_come_last([env.step(sense)[4] for sense in senses])


def test_a_copy_and_an_automatic_reset_keep_the_limit():
    env = Autoreset(RecordTotals(STACKS["make"](LIMIT)))
    env.reset(seed=0)
    env = copy.deepcopy(env)
    for _ in range(2):
        assert_totals_come_last([env.step(0)[4] for _ in range(LIMIT)])
        env.step(0)


@pytest.mark.parametrize("vectorization", ["sync", "async", "vector_entry_point"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_kind_of_batch_gets_the_totals(vectorization, mode):
    options = {"autoreset_mode": mode}
    options = (
        options
        if vectorization == "vector_entry_point"
        else {"vector_kwargs": options, "wrappers": [RecordTotals]}
    )
    envs = gym.make_vec(TASK, 2, vectorization, max_episode_steps=LIMIT, **options, **SETTINGS)
    envs.reset(seed=0)
    steps = [envs.step(np.array([0, step % 9 == 0]))[4] for step in range(LIMIT)]
    envs.close()
    steps[-1] = steps[-1].get("final_info", steps[-1])
    assert steps[-1]["violated_steps"].all()
    for row in range(2):
        assert_totals_come_last([{key: values[row] for key, values in infos.items()} for infos in steps])


def test_the_sb3_adapter_gets_the_totals():
    pytest.importorskip("stable_baselines3")
    from sensegym.sb3 import make_vec_env

    env = make_vec_env(TASK, 1, seed=0, max_episode_steps=LIMIT, **SETTINGS)
    env.reset()
    assert_totals_come_last([env.step(np.zeros(1))[3][0] for _ in range(LIMIT)])


def test_a_limit_counts_its_own_steps_through_an_action_repeat():
    class Twice(gym.Wrapper):
        def step(self, action):
            self.env.step(action)
            return self.env.step(action)

    env = RecordTotals(TimeLimit(Twice(gym.make(TASK)), 5))
    env.reset(seed=0)
    assert [env.step(0)[4]["steps"] for _ in range(5)] == [0, 0, 0, 0, 11]


def test_unknown_violations_do_not_read_as_none():
    class GivesUp(gym.Wrapper):
        def step(self, action):
            obs, reward, terminated, _, info = self.env.step(action)
            return obs, reward, terminated, True, info

    for env in (
        GivesUp(gym.make(TASK)),
        GivesUp(pendulum(tolerance=1)),
        RecordTotals(TimeLimit(pendulum(), 1)),
        STACKS["make"](1),
    ):
        env.reset(seed=0)
        *_, truncated, info = env.step(0)
        assert truncated
        assert [info[name] for name in TOTALS[2:]] == [-1, -1, -1]
