import copy
import random

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import sensegym
from sensegym.core.global_generators import seed_global_generators
from sensegym.wrappers import Chunked, Coast, RecordTotals, SensingBudget


class Walk(gym.Env):
    """Observes its step and its position, which the action and a hidden wind move."""

    observation_space = gym.spaces.Box(-1e4, 1e4, (3,), np.float64)
    action_space = gym.spaces.Box(-100, 100, (2,), np.float64)

    def __init__(self, steps=20):
        self.steps = steps

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.played = np.zeros(3), []
        return self.state, {}

    def step(self, action):
        self.played.append(action)
        self.state += [1, *(action + self.np_random.normal(0, 0.3, 2))]
        ended = len(self.played) == self.steps
        return self.state, 1.0, ended, False, {"is_success": np.hypot(*self.state[1:]) < 1}


class Scripted:
    """Returns these chunks in turn, and keeps what it was shown."""

    def __init__(self, *chunks):
        self.chunks, self.seen, self.resets = chunks, [], 0

    def reset(self):
        self.resets += 1

    def __call__(self, obs):
        self.seen.append(obs)
        return self.chunks[(len(self.seen) - 1) % len(self.chunks)]


def home(obs):
    return np.vstack([-obs[1:], np.zeros((7, 2))])


def drift(belief, action):
    return belief + np.array([1, *action])


def scalars(obs, *keys):
    return [pytest.approx(float(obs[key][0]), abs=1e-6) for key in keys]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=4),
    st.lists(st.booleans(), min_size=1, max_size=15),
    st.booleans(),
)
def test_calls_senses_and_bills_match_a_plain_recount(lengths, choices, cut_outside):
    policy = Scripted(*([[which, at] for at in range(size)] for which, size in enumerate(lengths)))
    env = Chunked(Walk(99 if cut_outside else len(choices)), policy, cost=0.25)
    env = RecordTotals(gym.wrappers.TimeLimit(env, len(choices) if cut_outside else 99))
    assert not policy.seen
    obs, _ = env.reset(seed=0)
    looks, actions, at, total = [0], [], 0, 0
    for step, asked in enumerate(choices, 1):
        which = (len(looks) - 1) % len(lengths)
        assert obs["actions_left"] == lengths[which] - at
        actions.append([which, at])
        at += 1
        forced = not asked and at == lengths[which] and (step < len(choices) or cut_outside)
        if asked or forced:
            looks, at = [*looks, step], 0
        obs, reward, *_, info = env.step(asked)
        total += reward
        assert (info["sensed"], info["forced"]) == (asked or forced, forced)
        assert obs in env.observation_space
    assert [seen[0] for seen in policy.seen] == looks
    assert np.array_equal(env.unwrapped.played, actions)
    assert (info["intervals"], policy.resets) == (len(looks), 1)
    assert total == len(choices) - 0.25 * len(looks)


@pytest.mark.parametrize(
    ("actions", "motions"), [("absolute", [0, 5, 10, 15]), ("increments", [5, 15, 0, 5])]
)
def test_motion_and_residual_follow_from_the_chunks(actions, motions):
    old, new = [[3, 4], [6, 8], [0, 1], [3, 7]], [[0, 0], [3, 4], [9, 9]]
    env = Chunked(Walk(), Scripted(old, new), actions=actions)
    seen = [env.reset(seed=0)[0], *(env.step(choice)[0] for choice in (0, 1, 0, 0, 0))]
    assert [obs["motion"][0] for obs in seen[:4]] == motions
    assert [obs["residual"][0] for obs in seen] == [0, 0, 2, 2, 2, 0]  # A chunk that ran out has no rest.
    assert [obs["uncertainty"][0] for obs in seen] == [0] * 6
    assert seen[1]["action"].tolist() == [6, 8]


def test_the_first_sample_is_played_and_the_spread_is_the_uncertainty():
    env = Chunked(Walk(), Scripted([[[1, 0], [3, 4], [0, 0]], [[-1, 0], [-3, -4], [0, 0]]]))
    spreads = [obs["uncertainty"][0] for obs in (env.reset(seed=0)[0], env.step(0)[0], env.step(0)[0])]
    assert spreads == [1, 5, 0]
    assert np.array_equal(env.unwrapped.played, [[1, 0], [3, 4]])


def test_the_plan_starts_at_the_coming_action():
    env = Chunked(Walk(), Scripted([[1, 2], [3, 4], [5, 6]]), lookahead=3)
    env.reset(seed=0)
    obs = env.step(0)[0]
    assert obs["plan"].tolist() == [[3, 4], [5, 6], [5, 6]]
    assert obs in env.observation_space


def test_a_models_keys_go_beside_the_chunks():
    env = Chunked(Walk(), Scripted([[2, 2]] * 4), drift, tolerance=0.5)
    env.reset(seed=0)
    obs = env.step(0)[0]
    assert scalars(obs, "motion", "model_motion") == [0, 12]
    assert obs["prediction"].tolist() == [2, 4, 4]
    miss = np.linalg.norm((obs := env.step(1)[0])["belief"] - [2, 4, 4])
    assert scalars(obs, "residual", "model_residual") == [0, miss / 0.5]


def test_a_history_is_of_consecutive_steps_even_if_the_env_reuses_its_array():
    env = Chunked(Walk(), policy := Scripted(np.zeros((4, 2))), history=3)
    env.reset(seed=0)
    for choice in (1, 0, 0, 1):
        env.step(choice)
    assert [seen[:, 0].tolist() for seen in policy.seen] == [[0, 0, 0], [0, 0, 1], [2, 3, 4]]


def test_torch_modules_get_tensors_once_and_may_return_any_precision():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Linear):
        calls = 0

        def forward(self, obs):
            self.calls += 1
            return super().forward(obs).view(1, 4, 2)

    net = Net(3, 8).bfloat16()
    env = Chunked(Walk(), net)
    assert env.reset(seed=0)[0]["action"].tolist() == net.bias[:2].tolist()
    assert net.calls == 1
    env = Chunked(Walk(), lambda obs: list(torch.ones(4, 2, requires_grad=True)))
    assert env.reset(seed=0)[0]["action"].tolist() == [1, 1]


def test_images_in_a_dict_reach_the_policy_as_the_env_made_them():
    def make():
        return gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")

    env, plain = Chunked(make(), policy := Scripted(np.full((3, 2), 200))), make()
    first = env.reset(seed=0)[0]
    plain.reset(seed=0)
    seen = [env.step(0)[0] for _ in range(3)]
    truth = [plain.step(np.full(2, 200, np.float32))[0] for _ in range(3)][-1]
    np.testing.assert_equal(policy.seen[1:], [truth])
    assert np.array_equal(seen[1]["belief_pixels"], first["belief_pixels"])


def test_discrete_actions():
    env = Chunked(gym.make("CartPole-v1"), Scripted([[0, 0, 1, 1], [0, 1, 1, 1]]))
    seen = [env.reset(seed=0)[0], env.step(0)[0], env.step(0)[0]]
    assert [obs["action"].argmax() for obs in seen] == [0, 0, 1]
    assert [scalars(obs, "motion", "uncertainty") for obs in seen] == [[0, 0], [0, 0.5**0.5], [2**0.5, 0]]
    for chunk in ([0, 2], [0.5, 1]):
        with pytest.raises(sensegym.SenseGymError, match=r"must be in Discrete\(2\)"):
            Chunked(gym.make("CartPole-v1"), Scripted(chunk)).reset()


def test_the_control_task_is_billed_once():
    env = Chunked(gym.make("SenseGym/PushT-Control-v0"), lambda obs: np.zeros((4, 2)), cost=0.5)
    free = gym.make("SenseGym/PushT-Control-v0", cost=0)
    env.reset(seed=1), free.reset(seed=1)
    bills = [free.step([0, 0, 1])[1] - env.step(0)[1] for _ in range(5)]
    assert bills == pytest.approx([0.5, 0, 0, 0.5, 0])


@pytest.mark.filterwarnings("ignore:.*(unwrapped|Box|render)")
def test_it_is_a_gymnasium_env_that_can_be_copied_and_rebuilt():
    env = Chunked(gym.make("Pendulum-v1"), lambda obs: np.tile(obs[:1], (4, 1)))
    check_env(env, skip_render_check=True)
    np.testing.assert_equal(gym.make(env.spec).reset(seed=0), env.reset(seed=0))
    np.testing.assert_equal(copy.deepcopy(env).step(1), env.step(1))


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (np.zeros(2), r"shape \(H, 2\) or \(samples, H, 2\), got \(2,\)"),
        (np.zeros((2, 5)), r"got \(2, 5\)"),
        (np.zeros((0, 2)), r"got \(0, 2\)"),
        ([[0, 0], [0]], "ragged"),
        (None, "NoneType"),
        ({"action": np.zeros((4, 2))}, "dict"),
        ([[0, 0], [0, np.nan]], "NaN"),
    ],
)
def test_a_bad_chunk_is_named(chunk, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        Chunked(Walk(), Scripted(chunk)).reset()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Chunked(Walk(), Scripted), "must be a function"),
        (lambda: Chunked(Walk(), home, actions="relative"), "absolute, increments"),
        (lambda: Chunked(Coast(Walk()), home), "takes the place of Coast"),
        (lambda: Chunked(gym.make("SenseGym/Switch-Coast-v0"), home), "controls itself"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        make()


def test_a_bucket_lends_a_forced_sense():
    env = SensingBudget(Chunked(Walk(), Scripted(np.zeros((2, 2)), np.zeros((9, 2)))), 1, refill=0.25)
    env.reset(seed=0)
    infos = [env.step(1)[-1] for _ in range(8)]
    assert [step for step, info in enumerate(infos, 1) if info["sensed"]] == [2, 8]
    assert all(info["refused"] != info["sensed"] for info in infos)


def tracked():
    return Chunked(Walk(40), home, drift, tolerance=1.0)


@pytest.mark.parametrize("entry", [sensegym.evaluate, sensegym.calibrate])
def test_a_budget_below_one_call_a_chunk_is_named(entry):
    with pytest.raises(sensegym.SenseGymError, match=r"budget 0.12 is below 1/H = 0.125"):
        entry("uniform", tracked, 0.12, episodes=4)
    assert entry("uniform", tracked, 0.125, episodes=4).budget <= 0.125


def test_a_clock_is_a_fixed_horizon_up_to_the_chunks_length():
    short, long = (sensegym.evaluate(sensegym.Clock(coast), tracked, episodes=8) for coast in (3, 30))
    assert (short.budget, long.budget) == pytest.approx((11 / 41, 5 / 41))
    assert 0 < short.weighted_icv < long.weighted_icv
    assert short.outcomes["return"] == 40
    assert short.outcomes["success"] > long.outcomes["success"]


def test_schedulers_are_checked_calibrated_and_deployed():
    sensegym.check_scheduler("cusum", tracked, 0.25)
    policy = sensegym.calibrate("random", tracked, 0.25, episodes=32)
    env, senses = tracked(), 0
    for seed in range(32):
        obs, _ = env.reset(seed=seed)
        for _ in range(40):
            obs, *_, info = env.step(policy(obs))
        senses += info["intervals"]
    assert senses / (32 * 41) == pytest.approx(0.25, abs=0.03)


def test_without_a_model_schedulers_are_ranked_by_their_outcomes():
    def make():
        return Chunked(Walk(40), home)

    clocks = {"long": sensegym.Clock(7), "short": sensegym.Clock(2)}
    ranking = sensegym.compare(clocks, make, episodes=64, metric="success")
    assert [result.scheduler for result in ranking] == ["short", "long"]
    assert np.isnan(ranking["short"].weighted_icv)
    frame = sensegym.sweep(["uniform", "random"], make, [0.2, 0.5], episodes=8).to_frame()
    assert list(frame["budget"]) == pytest.approx(list(frame["target_budget"]), abs=0.01)
    with pytest.raises(sensegym.SenseGymError, match="below 1/H"):
        sensegym.sweep(["uniform"], make, [0.5, 0.12], episodes=8)


def test_the_clairvoyant_sees_each_planned_action_played_once():
    ranking = sensegym.compare(["uniform", "clairvoyant"], tracked, 0.25, episodes=16)
    assert ranking["clairvoyant"].weighted_icv < ranking["uniform"].weighted_icv
    assert ranking["clairvoyant"].outcomes["return"] == 40


def test_global_noise_follows_the_seed_and_the_step_and_is_put_back():
    torch = pytest.importorskip("torch")

    def draws():
        return [random.random() + np.random.rand(), float(torch.rand(1))]  # noqa: NPY002

    def last_action(seed, choices):
        env = Chunked(Walk(), lambda obs: [draws()] * 9)
        env.reset(seed=seed)
        return [env.step(choice)[0]["action"].tolist() for choice in choices][-1]

    assert last_action(1, [0, 0, 1]) == last_action(1, [1, 1, 1])
    others = np.array([last_action(1, [0, 0, 1]), last_action(2, [0, 0, 1]), last_action(1, [0, 1])])
    assert len(np.unique(others)) == 6
    with seed_global_generators(5):
        undisturbed = draws()
    with seed_global_generators(5):
        last_action(1, [1])
        assert draws() == undisturbed


@pytest.mark.parametrize("part", [lambda policy: policy, lambda policy: policy.__call__])
def test_a_policy_that_remembers_cannot_serve_two_running_envs(part):
    policy = Scripted(np.zeros((4, 2)))
    first, second = (Chunked(Walk(), part(policy)) for _ in range(2))
    first.reset(), second.reset(), second.step(1)
    assert policy.resets == 2
    with pytest.raises(sensegym.SenseGymError, match="build one for each env"):
        first.step(1)


@pytest.mark.parametrize("chunk", [[[0], [1], [1]], [[1, 0], [0, 1], [0, 1]]])
def test_discrete_actions_in_rows_are_not_read_as_samples(chunk):
    with pytest.raises(sensegym.SenseGymError, match="could be 3 samples"):
        Chunked(gym.make("CartPole-v1"), Scripted(chunk)).reset()


def test_calibration_refuses_a_budget_that_forced_senses_pass():
    def make():
        env = gym.wrappers.TimeLimit(Walk(40), 40)
        return Chunked(env, lambda obs: np.zeros((2 if obs[0] else 10, 2)), drift, tolerance=1.0)

    with pytest.raises(sensegym.SenseGymError, match=r"budget 0\.2 is below 0\.39"):
        sensegym.calibrate("random", make, 0.2, episodes=4)
