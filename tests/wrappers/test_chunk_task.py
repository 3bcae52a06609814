import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import sensegym
from sensegym.wrappers import Chunked


class Wind(gym.Env):
    """Observes its step and its position. It terminates on a step that its seed draws, or is truncated."""

    observation_space = gym.spaces.Box(-1e4, 1e4, (3,), np.float64)
    action_space = gym.spaces.Box(-1e4, 1e4, (2,), np.float64)

    def __init__(self, min_steps=12):
        self.min_steps = min_steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.actions = np.array([0, *self.np_random.normal(size=2)]), []
        self.step_count = self.np_random.integers(self.min_steps, self.min_steps + 12)
        return self.state.copy(), {}

    def step(self, action):
        self.actions.append(action.tolist())
        self.state += [1, *(action + self.np_random.normal(0, 0.3, 2))]
        distance = np.hypot(*self.state[1:])
        info = {"is_success": distance < 1}
        return self.state.copy(), -distance, len(self.actions) == self.step_count, False, info


def make_env(min_steps=12):
    return gym.wrappers.TimeLimit(Wind(min_steps), min_steps + 8)


def make_envs(num_envs, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([make_env] * num_envs, autoreset_mode=mode)


def return_home(observations):
    return np.repeat(-observations[..., np.newaxis, 1:] / 8, 8, axis=-2)


class Labelled:
    """Action i of the call on step t is (t, i). The chunk's length follows from t."""

    uses_previous_chunk = True

    def __init__(self, lengths):
        self.lengths, self.calls = lengths, []

    def make_chunk(self, step):
        return [[step, index] for index in range(self.lengths[step % len(self.lengths)])]

    def __call__(self, observation, previous_actions, delay):
        self.calls.append((int(observation[0]), previous_actions.tolist(), delay))
        return self.make_chunk(int(observation[0]))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.integers(0, 4),
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.lists(st.booleans(), min_size=1, max_size=20),
)
def test_delayed_chunks_match_a_plain_timeline(delay, extra_lengths, choices):
    policy = Labelled([delay + extra for extra in extra_lengths])
    env = Chunked(make_env(99), policy, delay=delay, lookahead=8)
    obs, _ = env.reset(seed=0)
    timeline, expected_calls = policy.make_chunk(0), [(0, [], 0)]
    for step, choice in enumerate(choices, 1):
        assert obs["actions_left"] == len(timeline) - (step - 1) - delay
        is_forced = not choice and len(timeline) == step + delay
        if choice or is_forced:
            expected_calls.append((step, timeline[step:], delay))
            timeline = timeline[: step + delay] + policy.make_chunk(step)[delay:]
        obs, *_, info = env.step(choice)
        assert (info["sensed"], info["forced"]) == (choice or is_forced, is_forced)
        arrived_step = max(call[0] for call in expected_calls if call[0] <= max(step - delay, 0))
        assert set(obs["plan"][:, 0]) == {arrived_step}
        assert obs["belief"][0] == arrived_step
    assert env.unwrapped.actions == timeline[: len(choices)]
    assert policy.calls == expected_calls


class Noisy:
    batched = False

    def __call__(self, observation):
        return return_home(observation) + np.random.normal(0, 0.1, (3, 8, 2))  # noqa: NPY002


class Blending:
    """It depends on the history, the previous actions and the delay, and takes a row or a batch."""

    uses_previous_chunk = True

    def __call__(self, observations, previous_actions, delay):
        chunks = return_home(observations.mean(axis=-2))
        count = previous_actions.shape[-2]
        chunks[..., :count, :] += (previous_actions - chunks[..., :count, :]) / (2 + delay)
        return chunks


class AnyKey(sensegym.Scheduler):
    """Its choices depend on every number of its observation."""

    threshold = 0.7

    def urgency(self, obs):
        total = sum(values.reshape(len(values), -1).sum(axis=1, dtype=float) for values in obs.values())
        return total * 3 % 1


def predict(belief, action):
    return belief + np.array([1, *action])


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    ("policy", "arguments"),
    [
        (return_home, {"delay": 0, "actions": "increments"}),
        (Noisy(), {"delay": 2, "lookahead": 3}),
        (Blending(), {"delay": 3, "history": 2, "model": predict, "tolerance": 0.8}),
    ],
)
def test_a_task_scores_as_chunked_does(mode, policy, arguments):
    task = sensegym.make_chunk_task(make_envs, policy, env_kwargs={"mode": mode}, num_envs=5, **arguments)
    actual, expected = (
        sensegym.evaluate(AnyKey, env, episodes=8, watchdog=False).per_episode
        for env in (task, lambda: Chunked(make_env(), policy, **arguments))
    )
    assert 0 < actual.totals["forced_senses"].sum() < actual.totals["senses"].sum() - 8
    np.testing.assert_equal(actual.totals, expected.totals)
    for name in ("return", "success"):
        np.testing.assert_allclose(actual.outcomes[name], expected.outcomes[name])


def test_rows_that_restart_play_as_single_envs_do():
    task = sensegym.make_chunk_task(make_envs, Blending(), 3, history=2, model=predict, lookahead=2)
    envs, singles = gym.make_vec(task, 3), [gym.make(task) for _ in range(3)]
    envs.reset(seed=0)
    for row, env in enumerate(singles):
        env.reset(seed=row)
    ended, reset_count = np.zeros(3, bool), 0
    for choices in np.random.default_rng(0).random((60, 3)) < 0.3:
        obs, _, terminated, truncated, infos = envs.step(choices)
        for row, env in enumerate(singles):
            expected, *_, info = env.reset() if ended[row] else env.step(choices[row])
            np.testing.assert_equal({key: values[row] for key, values in obs.items()}, expected)
            assert infos["forced"][row] == info["forced"]
        ended, reset_count = terminated | truncated, reset_count + ended.sum()
    assert reset_count >= 6


@pytest.mark.parametrize("delay", [0, 3])
def test_the_policy_is_called_once_a_step_and_only_on_billed_senses(delay):
    batch_sizes = []

    def policy(observations):
        assert len(set(observations[:, 0])) == 1
        batch_sizes.append((observations[0, 0], len(observations)))
        return return_home(observations)

    task = sensegym.make_chunk_task(make_envs, policy, delay)
    batch_sizes.clear()
    result = sensegym.evaluate(AnyKey, task, episodes=16, watchdog=False)
    steps, sizes = np.transpose(batch_sizes)
    assert (np.diff(steps) > 0).all()
    assert sizes.sum() == result.per_episode.totals["senses"].sum()


def test_the_reward_is_the_envs_own_minus_the_cost():
    env = gym.make(sensegym.make_chunk_task(make_envs, return_home), cost=0.5)
    env.reset(seed=0)
    obs, reward, *_ = env.step(1)
    assert reward == pytest.approx(-np.hypot(*obs["belief"][1:]) - 1)


def test_a_torch_module_gets_tensors_and_an_integer_delay():
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Linear):
        uses_previous_chunk = True

        def forward(self, observations, previous_actions, delay):
            assert (type(delay), previous_actions.dtype) == (int, torch.float32)
            return super().forward(observations).view(-1, 4, 2)

    network = Network(3, 8)
    obs, _ = gym.make(sensegym.make_chunk_task(make_envs, network, 1)).reset(seed=0)
    expected = torch.nn.Linear.forward(network, torch.tensor(obs["belief"]))[:2]
    assert obs["action"] == pytest.approx(expected.tolist(), abs=1e-5)


def test_the_least_budget_allows_for_the_delay():
    task = sensegym.make_chunk_task(make_envs, return_home, delay=3)
    assert sensegym.evaluate("uniform", task, 0.25, episodes=4).budget <= 0.25
    with pytest.raises(sensegym.SenseGymError, match=r"budget 0.19 is below 1/H = 0.2"):
        sensegym.evaluate("uniform", task, 0.19, episodes=4)


class WithMemory:
    def reset(self):
        self.call_count = 0

    def __call__(self, observations):
        return return_home(observations)


@pytest.mark.parametrize(
    ("policy", "delay", "message"),
    [
        (return_home, 8, "delay=8 skips that many actions of each chunk, but the policy returned only 8"),
        (return_home, -1, "delay must be"),
        (lambda observation: np.zeros((8, 2)), 0, r"\(7, H, 2\) .* got \(8, 2\);.* batched = False"),
        (lambda observations: np.zeros((1, 8, 2)), 0, r"got 7 rows.* got \(1, 8, 2\)"),
        (WithMemory(), 0, r"has a reset\(\)"),
    ],
)
def test_a_mistake_is_named_when_the_task_is_made(policy, delay, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        sensegym.make_chunk_task(make_envs, policy, delay)
