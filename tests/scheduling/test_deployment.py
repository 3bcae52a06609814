"""A deployed clock makes the decisions that were scored, and a certificate is tied to its code."""

import collections

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.bundled import import_file
from sensegym.wrappers import Coast, SensingBudget, WithController
from tests.filters import CART, KalmanFilter, control, predict_without_state


class ReadsEveryKey(sensegym.Scheduler):
    def urgency(self, obs):
        return obs["age"][:, 0] + np.sin(sum(7 * values.sum(axis=1) for _, values in sorted(obs.items())))


def run_clock(clock, seed, free_keys=(), latency=0):
    """A user's loop, whose sensor answers after `latency` steps. Returns the ticks and beliefs."""
    env, in_flight, ticks, beliefs = gym.make(CART), collections.deque(), [], []
    observation, action, ended = env.reset(seed=seed)[0], None, False
    clock.reset()
    while True:
        ticks.append(clock.tick(action))
        if free_keys:
            clock.observe({key: observation[key] for key in free_keys})
        if ticks[-1]:
            paid = {key: observation[key] for key in observation if key not in free_keys}
            in_flight.append((len(ticks) + (latency if len(ticks) > 1 else 0), paid))
        while in_flight and in_flight[0][0] == len(ticks):
            clock.observe(in_flight.popleft()[1])
        belief, action = clock.belief, control(clock.state)
        beliefs.append(np.concatenate(list(belief.values())) if isinstance(belief, dict) else belief)
        if ended:
            return ticks, beliefs
        observation, _, terminated, truncated, _ = env.step(action)
        ended = terminated or truncated


def run_task(task, policy, seed):
    env = gym.make(task)
    (obs, _), ticks, ended = env.reset(seed=seed), [True], False
    beliefs = [obs["belief"]]
    while not ended:
        ticks.append(policy(obs))
        obs, _, terminated, truncated, _ = env.step(int(ticks[-1]))
        beliefs.append(obs["belief"])
        ended = terminated or truncated
    return ticks, beliefs


@pytest.mark.parametrize("free_keys", [(), ("odometry",)])
@pytest.mark.parametrize("delay", [0, 4])
@pytest.mark.parametrize("is_filter", [False, True])
def test_a_deployed_clock_decides_as_the_policy_was_scored(is_filter, delay, free_keys, tmp_path):
    model, ground_truth = (KalmanFilter(), "position") if is_filter else (predict_without_state, "true")

    def read_cue(observation):
        return observation["fix"][0]

    options = {"delay": delay, "free_keys": free_keys, "ground_truth": ground_truth, "cue": read_cue}
    task = sensegym.make_task(CART, model, control, 0.6, **options)
    policy = sensegym.calibrate(ReadsEveryKey, task, 0.35, episodes=4)
    policy.save(tmp_path / "policy.npz")
    loaded = sensegym.load_clock(tmp_path / "policy.npz", model=model, cue=read_cue, scheduler=ReadsEveryKey)
    for clock, latency in ((policy.make_clock(model), 0), (loaded, delay)):
        for seed in range(2):
            (ticks, beliefs), expected = (
                run_clock(clock, seed, free_keys, latency),
                run_task(task, policy, seed),
            )
            assert ticks == expected[0]
            assert len(set(np.diff(np.flatnonzero(ticks)))) > 1
            np.testing.assert_allclose(beliefs, expected[1], atol=1e-6)


def test_a_policy_from_a_factory_with_a_history_and_discrete_actions_deploys(tmp_path):
    def balance(state):
        return int(state @ [0.1, 0.3, 5, 1] > 0)

    def make_env():
        return WithController(
            Coast(gym.make("CartPole-v1", max_episode_steps=20), "velocity", tolerance=0.3), balance
        )

    policy = sensegym.calibrate(ReadsEveryKey, make_env, 0.5, episodes=3)
    policy.save(tmp_path / "policy.npz")
    clock, scored, env = (
        sensegym.load_clock(tmp_path / "policy.npz", scheduler=ReadsEveryKey),
        make_env(),
        gym.make("CartPole-v1"),
    )
    obs, observations = scored.reset(seed=0)[0], [env.reset(seed=0)[0]]
    assert clock.tick()
    clock.observe(observations[0])
    for _ in range(12):
        action = balance(clock.belief)
        observations.append(env.step(action)[0])
        sense = clock.tick(action)
        assert sense == policy(obs)
        if sense:
            clock.observe(observations[-2:])
        obs = scored.step(int(sense))[0]


@pytest.fixture(scope="module")
def policy_path(tmp_path_factory):
    task = sensegym.make_task(
        CART, KalmanFilter, control, 0.6, ground_truth="position", free_keys=["odometry"]
    )
    path = tmp_path_factory.mktemp("policy") / "policy.npz"
    sensegym.calibrate("uniform", task, 0.3, episodes=2).save(path)
    return path


class OtherFilter(KalmanFilter):
    def decode(self, state):
        return 100 * state["mean"][:1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "made with the model KalmanFilter: pass it as model="),
        ({"model": OtherFilter}, "decode differs"),
        ({"model": KalmanFilter, "distance": lambda first, second: 1.0}, "the distance differs"),
        ({"model": KalmanFilter, "online": True}, "needs a file from certify"),
    ],
)
def test_a_clock_refuses_other_functions_than_the_policys(policy_path, arguments, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        sensegym.load_clock(policy_path, **arguments)


FULL = {"fix": [0.0], "odometry": [0.0]}


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("tick",), ("tick", [0.0])], "free keys .* and the observation that tick"),
        ([("tick",), ("observe", FULL), ("tick",)], r"call tick\(action\)"),
        ([("tick",), ("observe", FULL), ("tick", [0.0, 0.0])], r"action must have shape \(1,\)"),
        (
            [("tick",), ("observe", FULL), ("tick", [0.0]), ("observe", FULL)],
            "for each tick.. that returned True",
        ),
        ([("tick",), ("observe", FULL), ("observe", {"odometry": [0.0]})], "once after each tick"),
        ([("tick",), ("observe", {"fix": [0.0, 1.0]})], "must have shape"),
        ([("tick",), ("observe", FULL | {"odometry": [np.nan]})], "free keys .* must be finite"),
        ([("tick",), ("observe", FULL | {"fix": [np.nan]})], "first observation must be finite"),
        ([("tick",), ("observe", {"gps": [0.0]})], "dict with keys of"),
    ],
)
def test_a_slip_in_the_loop_is_named(policy_path, calls, message):
    clock = sensegym.load_clock(policy_path, model=KalmanFilter)
    for name, *arguments in calls[:-1]:
        getattr(clock, name)(*arguments)
    with pytest.raises(sensegym.SenseGymError, match=message):
        getattr(clock, calls[-1][0])(*calls[-1][1:])


def test_a_lost_fix_leaves_the_filter_as_if_it_had_coasted(policy_path):
    clock, model, ticks = sensegym.load_clock(policy_path, model=KalmanFilter), KalmanFilter(), []
    clock.tick(), clock.observe(FULL)
    expected = model.initialize_state({key: np.array(value) for key, value in FULL.items()})
    for _ in range(6):
        ticks.append(clock.tick([1.0]))
        clock.observe({"odometry": [0.3]} | ({"fix": [np.nan]} if ticks[-1] else {}))
        expected = model.update_state(model.predict(expected, [1.0]), {"odometry": [0.3]})
    assert any(ticks)
    np.testing.assert_equal(clock.state, expected)


def test_a_policy_whose_observation_cannot_be_built_makes_no_clock():
    def make_capped():
        return SensingBudget(WithController(Coast(gym.make(CART)), control), 9)

    for env in ("SenseGym/Linear-Coast-v0", make_capped):
        with pytest.raises(sensegym.SenseGymError, match="does not know how to build its observation"):
            sensegym.calibrate("uniform", env, 0.3, episodes=2).make_clock()


def test_all_clocks_share_one_protocol(policy_path):
    walks = np.random.default_rng(0).normal(0, 0.1, (45, 20, 1)).cumsum(axis=1)
    clocks = [
        sensegym.Clock(2),
        sensegym.OnlineClock(1.0),
        sensegym.load_clock(policy_path, model=KalmanFilter),
        sensegym.certify(walks, 2.0, scheduler="uniform").clock(),
        sensegym.certify(sensegym.record_traces("hold", walks, tolerance=2.0), scheduler="uniform").clock(),
    ]
    assert len(set(map(type, clocks))) == 5
    assert all(isinstance(clock, sensegym.SensingClock) and clock.tick(None) for clock in clocks)


SOURCE = """
import sensegym

RARE_AGE = 1000


class Mine(sensegym.Scheduler):
    def urgency(self, obs):
        return obs["age"][:, 0] * (obs["age"][:, 0] < RARE_AGE)
"""


@pytest.mark.parametrize(
    ("old", "new", "stays_certified"),
    [
        ("return obs", "return 0.3 * obs", False),
        ("1000", "999", False),
        ("    def", '    """A docstring."""\n\n    # A comment.\n    def', True),
        ("import sensegym", "import sensegym\nUNRELATED = 1", True),
    ],
)
def test_a_certificate_lapses_when_the_schedulers_code_changes(old, new, stays_certified, tmp_path):
    path, walks = tmp_path / "mine.py", np.random.default_rng(0).normal(0, 0.1, (45, 20, 1)).cumsum(axis=1)
    path.write_text(SOURCE)
    sensegym.calibrate(import_file(path).Mine, "Test/Process-v0", alpha=0.2, episodes=32).save(
        tmp_path / "p.npz"
    )
    sensegym.certify(walks, 2.0, scheduler=import_file(path).Mine).save(tmp_path / "c.json")
    path.write_text(SOURCE.replace(old, new))
    assert sensegym.load_policy(tmp_path / "p.npz", import_file(path).Mine).certified == stays_certified
    if stays_certified:
        assert sensegym.load_clock(tmp_path / "c.json", scheduler=import_file(path).Mine).tick()
    else:
        with pytest.raises(sensegym.NoCertificateError, match="has changed"):
            sensegym.load_clock(tmp_path / "c.json", scheduler=import_file(path).Mine)


def test_a_certificate_lapses_when_code_outside_the_schedulers_file_changes_its_urgency(
    tmp_path, monkeypatch
):
    class Scaled(sensegym.Scheduler):
        def urgency(self, obs):
            return np.sqrt(obs["age"][:, 0])

    sensegym.calibrate(Scaled, "Test/Process-v0", alpha=0.2, episodes=32).save(tmp_path / "p.npz")
    assert sensegym.load_policy(tmp_path / "p.npz", Scaled).certified
    monkeypatch.setattr(np, "sqrt", np.cbrt)
    assert not sensegym.load_policy(tmp_path / "p.npz", Scaled).certified
