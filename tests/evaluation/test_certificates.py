import gymnasium as gym
import numpy as np
import pytest
from scipy.special import ndtri

import sensegym
from sensegym.core.draws import fill_uniform
from sensegym.core.seeds import Split, split_of
from sensegym.wrappers import Coast, WithController

TASK = "Test/Process-v0"
PUSHT = "SenseGym/PushT-Coast-v0"
TRACE = "SenseGym/Trace-Coast-v0"


class Uneven(sensegym.World):
    """A random walk. The share `rough` of the episodes is noisy, and lasts `rough_steps`; the rest, 30.

    `test_noise` scales the noise of the test episodes alone, and `seeded=False` replays a single episode.
    """

    def __init__(self, num_envs, rough=0.0, rough_steps=150, test_noise=1.0, seeded=True):
        super().__init__(num_envs)
        self.rough, self.rough_steps, self.test_noise, self.seeded = rough, rough_steps, test_noise, seeded
        self.expose("belief", (1,))
        self.expose("prediction", (1,))
        self.seeds, self.steps, self.last = np.zeros((3, num_envs), np.int64)
        self.error, self.noise, self.draws = np.zeros((3, num_envs))

    def reset(self, rows, seeds):
        self.seeds[rows], self.steps[rows], self.error[rows] = seeds * self.seeded, 0, 0
        fill_uniform(self.draws, self.seeds, self.steps, 1)
        rough = self.draws[rows] < self.rough
        self.last[rows] = np.where(rough, self.rough_steps, 30)
        self.noise[rows] = np.where(rough, 1, 0.2) * np.where(
            split_of(seeds) == Split.TEST, self.test_noise, 1
        )

    def step(self, sense):
        self.steps += 1
        fill_uniform(self.draws, self.seeds, self.steps, 0)
        self.error += self.noise * ndtri(self.draws)
        self.report["miss"] = self.report["residual"] = abs(self.error)
        self.report["done"] = self.steps >= self.last
        self.error[sense] = 0


sensegym.register_task("Test/Uneven-v0", Uneven)


class Age(sensegym.Scheduler):
    scale, offset = 1.0, 0.0

    def urgency(self, obs):
        return self.scale * obs["age"][:, 0].astype(float) + self.offset


def expected_shares(policy, task, settings):
    """The two means of the guarantee, by a plain recount of new episodes."""
    envs = gym.make_vec(task, 1500, reveal=True, **settings)
    obs, _ = envs.reset(seed=0)
    playing, violated = np.ones(1500, bool), np.zeros(1500, bool)
    steps, intervals, length = np.ones((3, 1500))
    bad_steps, bad_intervals = np.zeros((2, 1500))
    while playing.any():
        obs, _, terminated, truncated, info = envs.step(policy(obs))
        sensed = info["sensed"]
        bad_steps += playing * sensed * violated * length
        bad_intervals += playing * sensed * violated
        violated, length = ~sensed & (violated | (info["error"] > 1)), np.where(sensed, 1, length + 1)
        steps, intervals = steps + playing, intervals + playing * sensed
        ending = playing & (terminated | truncated)
        bad_steps += ending * violated * length
        bad_intervals += ending * violated
        playing &= ~ending
    return np.mean(bad_steps / steps), np.mean(bad_intervals / intervals)


@pytest.mark.parametrize(
    "settings", [{"rough": 0.06}, {"rough": 0.08, "rough_steps": 8}], ids=["long", "short"]
)
@pytest.mark.parametrize(
    ("scheduler", "aim"), [("drift-clock", {}), ("conformal", {}), (Age, {"alpha": 0.1})]
)
def test_the_guarantee_is_wrong_in_at_most_5_percent_of_repeats(scheduler, aim, settings):
    task = "Test/Uneven-v0"
    policies = [
        sensegym.calibrate(scheduler, task, **aim, episodes=60, seed=seed, env_kwargs=settings)
        for seed in range(20)
    ]
    worst = [max(expected_shares(policy, task, settings)) for policy in policies]
    assert all(policy.certified for policy in policies)
    assert np.mean(np.array(worst) > 0.1) <= 0.05
    assert max(worst) > 0.01


def test_the_odometer_is_certified_on_far_fewer_senses_than_uniform(odometer):
    comparison = sensegym.compare(["uniform", odometer], PUSHT, alpha=0.1, episodes=400)
    assert [(result.scheduler, result.certified) for result in comparison] == [
        ("Odometer", True),
        ("uniform", True),
    ]
    assert comparison["Odometer"].budget <= 0.65 * comparison["uniform"].budget
    assert comparison.rank("uniform") == 2
    assert "at most 0.1, and so is the expected share of its intervals" in " ".join(str(comparison).split())


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e200, 0), (0.5, -1e6)])
def test_the_scale_of_an_urgency_does_not_matter(scale, offset):
    scaled = type("Scaled", (Age,), {"scale": scale, "offset": offset})
    plain, policy = (sensegym.calibrate(each, TASK, alpha=0.1, episodes=100) for each in (Age, scaled))
    assert 0.07 < policy.budget == plain.budget < 0.15
    assert "with 95% confidence" in str(policy)


@pytest.mark.parametrize(("noise", "budget"), [(1e-6, 0.01), (100, 1)])
def test_a_perfect_model_never_senses_and_a_useless_one_nearly_always_does(noise, budget):
    result = sensegym.evaluate("uniform", TASK, alpha=0.1, episodes=50, env_kwargs={"noise": noise})
    assert result.certified
    assert 0.95 * budget <= result.budget <= budget  # A useless coast spoils two steps, so 5% may coast.


@pytest.mark.parametrize("name", ["uniform", "self-triggered"])
def test_the_cheapest_certificate_takes_few_passes_and_spends_its_level(name):
    class Counted(Uneven):
        played = 0

        def reset(self, rows, seeds):
            Counted.played += len(rows)
            super().reset(rows, seeds)

    sensegym.register_task(task := f"Test/Counted-{name}-v0", Counted)
    result = sensegym.evaluate(name, task, alpha=0.1, episodes=400, seed=101)
    assert result.certified
    assert Counted.played <= 12 * 400
    assert 0.06 < max(result.icv, result.weighted_icv) < 0.1


def test_a_certificate_that_was_proved_in_stages_replays():
    policy = sensegym.calibrate("uniform", TASK, alpha=0.1, episodes=300)
    assert len(policy.proof.seeds) == 300
    assert sensegym.evaluate(policy, TASK, episodes=30).certified


def test_a_fixed_policy_is_tested_at_its_own_threshold():
    safe, rash = (type("Fixed", (Age,), {"threshold": period}) for period in (4, 40))
    comparison = sensegym.compare({"rash": rash, "safe": safe}, TASK, alpha=0.1, episodes=100)
    assert [(result.scheduler, result.certified) for result in comparison] == [
        ("safe", True),
        ("rash", False),
    ]
    with pytest.raises(sensegym.NoCertificateError, match="fixed threshold"):
        sensegym.calibrate(rash, TASK, alpha=0.1, episodes=100)


@pytest.mark.parametrize(("period", "certified"), [(4, True), (40, False)])
def test_a_clock_is_not_taken_at_its_word(period, certified):
    class Boastful(Age, sensegym.CertifiedClock):
        alpha = 0.1

        def certify(self, data):
            return period

    assert sensegym.calibrate(Boastful, TASK, episodes=100).certified == certified


def test_test_episodes_can_refute_a_certificate():
    def result(test_noise):
        options = {"episodes": 100, "env_kwargs": {"test_noise": test_noise}}
        return sensegym.evaluate("uniform", "Test/Uneven-v0", alpha=0.1, **options)

    assert result(1).certified
    assert (result(1.6).certified, result(1.6).guarantee) == (False, None)


def test_copies_of_an_episode_count_once():
    with pytest.raises(sensegym.NoCertificateError, match=r"got 1$"):
        sensegym.calibrate("drift-clock", "Test/Uneven-v0", episodes=40, env_kwargs={"seeded": False})


def test_a_certificate_counts_only_on_the_task_and_settings_where_it_was_made(tmp_path):
    sensegym.calibrate("drift-clock", TASK, episodes=100).save(tmp_path / "policy")
    policy = sensegym.load_policy(tmp_path / "policy")
    assert sensegym.evaluate(policy, f"sensegym:{TASK}", episodes=30, env_kwargs={"noise": 0.2}).certified
    assert not sensegym.evaluate(policy, TASK, episodes=30, env_kwargs={"noise": 0.19}).certified
    assert not sensegym.evaluate(policy, PUSHT, episodes=30).certified
    assert not sensegym.evaluate(policy, TASK, 0.02, episodes=30).certified
    with pytest.raises(sensegym.SenseGymError, match="frozen"):
        sensegym.evaluate(policy, TASK, alpha=0.05)


def test_a_certificate_counts_only_for_its_model_and_tolerance():
    def cartpole(gain=9.5, tolerance=0.05):
        def model(state, action):
            push = 1 if action else -1
            return state + 0.02 * np.array([state[1], gain * push, state[3], 15 * state[2] - 14 * push])

        env = Coast(gym.make("CartPole-v1", max_episode_steps=30), model, tolerance=tolerance)
        return WithController(env, lambda state: int(state @ [0.1, 0.3, 5, 1] > 0))

    policy = sensegym.calibrate("drift-clock", cartpole, episodes=30)
    assert sensegym.evaluate(policy, cartpole, episodes=10).certified
    for change in ({"gain": 9.51}, {"tolerance": 0.0501}):  # Too small for any episode to refute.
        assert not sensegym.evaluate(policy, cartpole, episodes=10, env_kwargs=change).certified


def test_a_certificate_counts_only_for_its_recordings(tmp_path):
    errors = np.abs(np.random.default_rng(0).normal(size=(8000, 16)).cumsum(axis=1))
    traces = sensegym.Traces(np.arange(1, 201) * 40, errors, tolerance=4)
    options = {"episodes": 100, "env_kwargs": {"path": str(tmp_path / "traces.npz")}}
    traces.save(tmp_path / "traces.npz")
    policy = sensegym.calibrate("drift-clock", TRACE, **options)
    assert sensegym.evaluate(policy, TRACE, **options).certified
    errors[np.repeat(traces.shards, 40) == Split.TEST] *= 0.99  # The calibration episodes stay as they were.
    traces.save(tmp_path / "traces.npz")
    assert not sensegym.evaluate(policy, TRACE, **options).certified


def test_a_scheduler_that_looks_across_rows_is_not_certified():
    class Relative(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["age"][:, 0] * obs["cue"][:, 0] / obs["cue"].mean()

    with pytest.raises(sensegym.SenseGymError, match="depends on the other episodes"):
        sensegym.calibrate(Relative, TASK, alpha=0.1, episodes=60, env_kwargs={"spread": 0.3})
