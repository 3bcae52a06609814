import json
import tracemalloc
from collections import deque
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sensegym
from sensegym.core.draws import random_bits
from sensegym.core.seeds import Split, split_of
from sensegym.wrappers import SensingBudget

TASK = "Test/Process-v0"
PUSHT = "SenseGym/PushT-Coast-v0"


def scheduler(urgency, threshold=None, name="Mine"):
    return type(
        name, (sensegym.Scheduler,), {"urgency": lambda self, obs: urgency(obs), "threshold": threshold}
    )


def age(obs):
    return obs["age"][:, 0]


def test_the_score_equals_a_plain_recount_from_revealed_errors(odometer):
    policy = sensegym.calibrate(odometer, PUSHT, 0.04, episodes=50)
    result = sensegym.evaluate(policy, PUSHT, episodes=25)
    env, intervals, lost = gym.make(PUSHT, reveal=True), [], 0
    for seed in result.per_episode.seeds:
        (obs, _), done = env.reset(seed=int(seed)), False
        intervals.append([False])
        while not done:
            obs, _, done, _, info = env.step(policy(obs))
            lost += info["error"] > 5
            if info["sensed"]:
                intervals.append([False])
            else:
                intervals[-1].append(info["error"] > 1)
    steps = 25 * 300
    assert result.budget == pytest.approx(len(intervals) / steps)
    assert result.icv == np.mean([any(interval) for interval in intervals]) > 0
    assert result.weighted_icv == sum(len(interval) for interval in intervals if any(interval)) / steps
    assert result.violated_time == sum(map(sum, intervals)) / steps
    assert result.longest_coast == max(map(len, intervals)) - 1
    assert result.lost_time == lost / steps > 0


def test_pusht_separates_schedulers_and_cannot_be_gamed(odometer):
    burst = scheduler(lambda obs: -obs["step"][:, 0], name="Burst")
    comparison = sensegym.compare([burst, "random", "uniform", odometer], PUSHT, 0.1, episodes=300)
    unwatched = sensegym.evaluate(burst, PUSHT, 0.1, episodes=300, watchdog=False)
    assert unwatched.weighted_icv > comparison["uniform"].weighted_icv + 0.5
    assert [result.scheduler for result in comparison] == ["Odometer", "uniform", "random", "Burst"]
    assert all(test.significant for test in comparison.tests)
    assert comparison["Odometer"].weighted_icv < 0.65 * comparison["uniform"].weighted_icv
    assert unwatched.icv < comparison["uniform"].icv  # Why the paper's ICV cannot rank.
    assert comparison["uniform"].icv == pytest.approx(comparison["uniform"].weighted_icv)
    assert comparison.test("Burst", "uniform").difference > 0.25
    assert [comparison.rank(result.scheduler) for result in comparison] == [1, 2, 3, 4]


def test_overspending_is_charged_and_underspending_earns_nothing():
    on_budget, over, under = (
        sensegym.evaluate(scheduler(age, period), PUSHT, 0.1, episodes=300) for period in (10, 6, 15)
    )
    uncharged = sensegym.evaluate(scheduler(age, 6), PUSHT, episodes=300)
    assert over.overspent
    assert not on_budget.overspent
    assert uncharged.weighted_icv < on_budget.weighted_icv < over.weighted_icv
    assert over.weighted_icv == pytest.approx(1 - (1 - uncharged.weighted_icv) * 0.6)
    assert under.weighted_icv == sensegym.evaluate(scheduler(age, 15), PUSHT, episodes=300).weighted_icv


URGENCIES = {
    "constant": lambda obs: 0 * age(obs),
    "age": age,
    "falling": lambda obs: -age(obs),
    "cue": lambda obs: obs["cue"][:, 0],
    "yes or no": lambda obs: obs["cue"][:, 0] > 0.3,
    "huge": lambda obs: 1e300 * obs["motion"][:, 0].astype(float),
    "late": lambda obs: obs["step"][:, 0],
}


@pytest.mark.parametrize("name", URGENCIES)
@settings(max_examples=5)
@given(budget=st.floats(0.01, 0.95) | st.just(1.0))
def test_any_urgency_reaches_any_budget(name, budget):
    result = sensegym.evaluate(
        scheduler(URGENCIES[name]), TASK, budget, episodes=150, env_kwargs={"spread": 0.5}
    )
    assert result.budget == pytest.approx(budget, rel=1e-6)
    assert not result.overspent


def test_a_budget_between_two_schedules_scores_their_interpolation():
    low, middle, high = (
        sensegym.evaluate("uniform", TASK, budget, episodes=200) for budget in (0.05, 0.055, 0.06)
    )
    assert low.weighted_icv > middle.weighted_icv > high.weighted_icv
    assert middle.weighted_icv == pytest.approx((low.weighted_icv + high.weighted_icv) / 2)


def test_fitting_certifying_and_test_episodes_are_disjoint():
    seen = {"fit": set(), "after": set()}
    phase = ["after"]

    class Spy(gym.Wrapper):
        def reset(self, seed):
            seen[phase[0]].add(seed)
            return self.env.reset(seed=seed)

    class Fitted(scheduler(age)):
        def fit(self, budget, data):
            phase[0] = "fit"
            data.rollout()
            data.score(self)
            phase[0] = "after"

    result = sensegym.evaluate(
        Fitted, lambda: Spy(gym.make(TASK, steps=10)), alpha=0.5, episodes=5, calibration_episodes=6
    )
    tested = set(result.per_episode.seeds)
    assert set(split_of(np.array(list(seen["fit"])))) == {Split.FIT}
    assert set(split_of(np.array(list(seen["after"] - tested)))) == {Split.FIT, Split.THRESHOLD}
    assert set(split_of(result.per_episode.seeds)) == {Split.TEST}


def test_a_scheduler_sees_each_step_once_and_keeps_its_row():
    keys = set(gym.make(TASK).observation_space)

    class Counter(sensegym.Scheduler):
        def reset(self, mask):
            if not hasattr(self, "calls"):
                self.calls = np.zeros(len(mask))
            self.calls[mask] = 0

        def urgency(self, obs):
            self.calls += 1
            assert (self.calls == obs["step"][:, 0]).all()
            assert set(obs) == keys
            for values in obs.values():
                values[:] = 5  # Scribbling on its own copy gains it nothing.
            return 0 * self.calls

    results = [sensegym.evaluate(each, TASK, 0.1, episodes=70) for each in (Counter, "uniform")]
    assert results[0].weighted_icv == results[1].weighted_icv


@pytest.mark.parametrize("name", ["random", "conformal"])
def test_results_do_not_depend_on_batch_size_or_on_single_envs(name, monkeypatch):
    def run(env):
        options = {"episodes": 40, "calibration_episodes": 12, "env_kwargs": {"spread": 0.5, "steps": 20}}
        return sensegym.evaluate(name, env, 0.2, **options)

    whole = run(TASK)
    assert run(lambda **settings: gym.wrappers.RecordEpisodeStatistics(gym.make(TASK, **settings))) == whole
    monkeypatch.setattr(sensegym.World, "max_batch_size", 7)
    assert run(TASK) == whole


def test_the_evaluator_counts_what_was_granted_under_extra_wrappers():
    def capped():
        return gym.wrappers.TimeLimit(SensingBudget(gym.make(TASK), 3), 49)

    assert sensegym.evaluate(scheduler(age, 1), capped, episodes=5).budget == 3 / 50


def test_memory_grows_only_by_per_episode_totals():
    def peak(episodes):
        tracemalloc.start()
        sensegym.evaluate("uniform", TASK, 0.1, episodes=episodes, env_kwargs={"steps": 50})
        _, used = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return used

    assert peak(40_960) - peak(4096) < 400 * (40_960 - 4096)


def test_a_result_is_json_and_has_no_eventful_icv_without_events():
    result = sensegym.evaluate("uniform", TASK, 0.1, episodes=50, bound="bootstrap")
    assert json.loads(json.dumps(result.to_dict()))["eventful_icv"] is None
    assert result.icv < result.icv_u95 < sensegym.evaluate("uniform", TASK, 0.1, episodes=50).icv_u95


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"budget": 1.5}, "budget"),
        ({"budget": float("nan")}, "budget"),
        ({"budget": 0}, "below 1/T"),
        ({"budget": 0.005}, "below 1/T = 0.01"),
        ({"budget": None}, "give it a budget"),
        ({"episodes": 0}, "episodes"),
        ({"episodes": 10**9}, "at most 10,000,000"),
        ({"alpha": 0.1}, "not both"),
        ({"budget": None, "alpha": 10}, "alpha must be"),
        ({"seed": -1}, "seed"),
        ({"bound": "exact"}, "padded, bootstrap"),
        ({"scheduler": "unifrom"}, "unknown scheduler 'unifrom'.*uniform"),
        ({"scheduler": "absent.py"}, "absent.py does not exist"),
        ({"scheduler": age}, "a scheduler is"),
        ({"scheduler": sensegym.Scheduler}, "must define urgency"),
        ({"scheduler": scheduler(lambda obs: obs["age"])}, r"'Mine' must return shape \(\d+,\)"),
        ({"scheduler": scheduler(lambda obs: 1.0)}, "must return shape"),
        ({"scheduler": scheduler(lambda obs: "soon")}, "must return numbers"),
        (
            {"scheduler": scheduler(lambda obs: np.where(age(obs) > 3, np.nan, 0))},
            "finite, got nan at step 4",
        ),
        ({"env": "SenseGym/Push-v0"}, "unknown task.*PushT-Coast-v0"),
        ({"env": lambda: gym.make("CartPole-v1")}, "Coast"),
        ({"env": gym.make(TASK)}, "a function that makes"),
    ],
)
def test_bad_input_is_named(changes, cause):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        sensegym.evaluate(**{"scheduler": "uniform", "env": TASK, "budget": 0.1, "episodes": 10} | changes)


def test_compare_refuses_twins_and_prints_names_as_text():
    with pytest.raises(sensegym.SenseGymError, match="different names"):
        sensegym.compare(["uniform", "uniform"], TASK, 0.1)
    comparison = sensegym.compare({"[bold]a[/]": "uniform", ":smile:": "uniform"}, TASK, 0.1, episodes=10)
    assert "[bold]a[/]" in str(comparison)
    assert ":smile:" in str(comparison)
    assert comparison.rank(":smile:") == 1


@pytest.mark.parametrize("name", ["constant", "age", "cue"])
@pytest.mark.parametrize("budget", [0.1, 0.2, 0.25, 0.5])
def test_budgets_are_met_on_episodes_of_varying_length(name, budget, task_settings):
    task = "SenseGym/Trace-Coast-v0"
    options = {"episodes": 80, "env_kwargs": task_settings(task)}
    assert (
        0.9 * budget
        < sensegym.calibrate(scheduler(URGENCIES[name]), task, budget, **options).budget
        <= budget
    )
    result = sensegym.evaluate(scheduler(URGENCIES[name]), task, budget, **options)
    assert result.budget == pytest.approx(budget, rel=0.02)


@pytest.mark.parametrize("holder", ["instance", "nested", "class"])
def test_one_pass_over_the_test_episodes_tells_the_next_nothing(holder):
    class Diary(scheduler(lambda obs: obs["cue"][:, 0] * age(obs))):
        shared = []

        def __init__(self):
            self.own, self.nested = [], SimpleNamespace(pages=deque())

        def reset(self, mask):
            pages = {"instance": self.own, "nested": self.nested.pages, "class": self.shared}[holder]
            assert not pages
            pages.append(mask)

    result = sensegym.evaluate(Diary, TASK, 0.1, episodes=77, env_kwargs={"spread": 0.5})
    assert (result.per_episode.totals["intervals"] % 1).any()  # So there were two runs.


def test_thresholds_are_found_without_the_errors(odometer):
    def senses(jitter):
        result = sensegym.evaluate(
            odometer, TASK, 0.1, episodes=40, env_kwargs={"spread": 0.5, "jitter": jitter}
        )
        return result.per_episode.totals["intervals"].tolist(), result.weighted_icv

    (calm, low), (wild, high) = senses(0), senses(1)
    assert calm == wild
    assert low < high


@pytest.mark.parametrize(("task", "budget"), [("SenseGym/VNJEPA-Coast-v0", 0.15), (PUSHT, 0.1)])
def test_few_episodes_carry_no_penalty_and_take_few_passes(task, budget, odometer):
    rows = []

    class Counted(odometer):
        def reset(self, mask):
            rows.append(len(mask))

    few = [
        sensegym.evaluate(Counted, task, budget, episodes=32, seed=seed).weighted_icv for seed in range(100)
    ]
    assert sum(rows) / 3200 <= 4.5
    many = sensegym.evaluate(odometer, task, budget, episodes=1500).weighted_icv
    assert abs(np.mean(few) - many) <= 2 * np.std(few) / 10


def test_a_schedulers_draws_cannot_be_worked_back_to_the_worlds_seed():
    def unscramble(bits):
        for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
        return bits

    def seeds_behind(bits, step, channel):
        return unscramble((unscramble(bits) - ((step << 16) + channel + 1) * 0x9E3779B97F4A7C15) % 2**64)

    draws = []

    class Listener(sensegym.Scheduler):
        threshold = 2

        def urgency(self, obs):
            draws.append(int(self.random()[0] * 2**53))
            return 0 * age(obs)

    (seed,) = sensegym.evaluate(Listener, TASK, episodes=1).per_episode.seeds.tolist()
    assert seeds_behind(int(random_bits(seed, 3, 5)), 3, 5) == seed  # The world's hash is no secret.
    keys = [seeds_behind(draws[0] << 11 | low, 1, 0) for low in range(2048)]
    (key,) = (key for key in keys if key < 2**63 and int(random_bits(key, 2, 0)) >> 11 == draws[1])
    guesses = [seeds_behind((key << 2 | low) % 2**64, 0, 65_534) for low in range(4)]
    assert min(key, *guesses) > 2**32  # No evaluation seed is so large.


@pytest.mark.parametrize("name", ["uniform", "cusum", "hazard-clock", "ppo"])
def test_results_say_whether_weights_were_brought(name):
    def pretrained(**settings):
        task = "SenseGym/Switch-Coast-v0"
        return sensegym.evaluate(name, task, 0.068, episodes=32, env_kwargs=settings).pretrained

    assert pretrained() == (name == "ppo")
    assert pretrained(episode_steps=100) == (name == "ppo")


def test_a_fixed_policy_cannot_be_calibrated_to_less_than_it_spends():
    with pytest.raises(sensegym.SenseGymError, match=r"spends 0\.2"):
        sensegym.calibrate(scheduler(age, 5), TASK, 0.05, episodes=5)
