import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import polars as pl
import pytest

import sensegym
from sensegym import NoCertificateError, SenseGymError, certify, load_clock, record_traces
from sensegym.certification import scheduler_proof
from sensegym.cli.main import main
from sensegym.core.seeds import Split, episode_seeds

SEEN = []


class Nosy(sensegym.Scheduler):
    """It heeds every key, and coasts past the horizon where the first coordinate is high."""

    def urgency(self, obs):
        SEEN.append(obs)
        size = obs["motion"] + 0.1 * obs["age"] * (0.3 + np.minimum(obs["residual"], 3) + obs["cue"])
        return size[:, 0] * (obs["belief"][:, 0] < 50)


class Pushed:
    batched = True

    def __init__(self, history):
        self.history = history

    def predict(self, belief, action):
        return belief + (action[:, None] if self.history > 1 else action)


def log(count=70, steps=90, seed=0):
    """Smooth paths of two kinds, wild and calm, with noisy records of their steps as actions."""
    generator = np.random.default_rng(seed)
    noise = generator.choice([0.003, 0.03], (count, 1, 1))
    moves = (noise * generator.normal(size=(count, steps, 2))).cumsum(axis=1)
    actions = moves + 4 * noise * generator.normal(size=moves.shape)
    return list(zip(moves.cumsum(axis=1) - moves, actions, strict=True))


@pytest.fixture
def replayed(monkeypatch):
    """The traces that `certify` last replayed, and the parts that they were made of."""
    kept, make = {}, scheduler_proof._traces

    def keeping(parts, *arguments):
        made = make(parts, *arguments)
        kept.update(parts=parts, traces=made[0])
        return made

    monkeypatch.setattr(scheduler_proof, "_traces", keeping)
    return kept


def replay(policy, traces, number):
    """The senses of one held-out episode, and what the scheduler saw."""
    env = gym.make("SenseGym/Trace-Coast-v0", path=traces)
    seeds = episode_seeds(0, Split.TEST, np.count_nonzero(traces.shards == Split.TEST))
    obs, _ = env.reset(seed=int(seeds[seeds % len(seeds) == number][0]))
    senses, ended = [True], False
    SEEN.clear()
    while not ended:
        senses.append(policy(obs))
        obs, _, terminated, truncated, _ = env.step(int(senses[-1]))
        ended = terminated or truncated
    return senses, SEEN.copy()


def assert_same_view(seen):
    assert len(SEEN) >= len(seen) > 0
    for ours, theirs in zip(SEEN, seen, strict=False):
        np.testing.assert_equal(ours, theirs)


@pytest.mark.parametrize("model", ["hold", "velocity", Pushed(1), Pushed(3)])
def test_the_loop_sees_and_senses_as_the_replay_did(model, replayed, tmp_path):
    episodes = log()
    found = certify(episodes, 1.0, model=model, scheduler=Nosy)
    found.save(tmp_path / "c.json")
    clock = load_clock(tmp_path / "c.json", scheduler=Nosy, model=None if isinstance(model, str) else model)
    history, held_out, readings, senses = clock.history, replayed["parts"][2], 0, 0
    for number, first in enumerate(held_out.firsts):
        sensed, seen = replay(found.scheduled.policy, replayed["traces"], number)
        SEEN.clear()
        clock.reset()
        ticks, action = [], None
        for truth, coming in zip(*episodes[first // 90], strict=True):
            ticks.append(clock.tick(action))
            if ticks[-1]:
                clock.observe(truth)
                assert np.array_equal(clock.belief, truth)
            action = coming
        assert_same_view(seen)
        needed = np.convolve(sensed, np.ones(history)) > 0
        assert ticks[: len(sensed)] == needed[: len(sensed)].tolist()
        readings, senses = readings + sum(ticks), senses + sum(sensed)
    count = len(held_out.firsts)
    assert found.budget == senses / held_out.lengths.sum() < 0.6
    assert 0 <= round((1 - found.sensing_saved) * 90 * count) - readings <= (history - 1) * count


@pytest.mark.parametrize("model", ["hold", "velocity"])
def test_a_clock_from_traces_is_told_their_rows_and_agrees_past_the_horizon(model, replayed):
    paths = [path for path, _ in log(120)]
    for path in paths[::30]:
        path += 100
    traces = record_traces(model, paths, tolerance=1.0, horizon=12, cue=lambda row: abs(row.sum()) % 1)
    traces = replace(traces, features=traces.belief**2, shards=np.where(np.arange(120) % 10, 1, 3))
    found = certify(traces, alpha=0.3, scheduler=Nosy)
    found = replace(found, reason=None)
    policy = found.scheduled.policy
    policy.threshold = policy.threshold._replace(watchdog=20)
    clock, held_out, oldest = found.clock(), replayed["parts"][2], 0
    for number, (first, end) in enumerate(zip(held_out.firsts, held_out.ends, strict=True)):
        sensed, seen = replay(policy, replayed["traces"], number)
        SEEN.clear()
        clock.reset()
        senses = []
        for row in range(first - clock.history + 1, end):
            if clock.tick() and clock.completes_sense:
                age = row - senses[-1] if senses else 0
                error = traces.errors[senses[-1], age - 1] if 0 < age <= 12 else 7.0
                keys = ("belief", "features", "cue", "travel")
                clock.observe(error, **{key: getattr(traces, key)[row] for key in keys})
                senses.append(row)
                oldest = max(oldest, age)
        assert_same_view(seen)
        assert senses == (first + np.flatnonzero(sensed)).tolist()
    assert oldest > 12


def test_the_three_parts_lie_apart_and_held_out_episodes_only_refute(replayed, tmp_path):
    paths = [path for path, _ in log(100)]
    found = certify(paths, 1.0, model="velocity", scheduler="hazard-clock")
    numbers = [part.firsts // 90 for part in replayed["parts"]]
    assert sorted(np.concatenate(numbers)) == list(range(100))
    assert [*map(len, numbers)] == [found.fitting_episodes, found.calibration_episodes, 20] == [26, 54, 20]
    assert (found.certified, found.deadline) == (True, None)
    assert found.budget < 0.8 * found.fixed.budget
    for number in numbers[2]:
        paths[number] = paths[number] + np.random.default_rng(number).normal(size=(90, 2))
    spoiled = certify(paths, 1.0, model="velocity", scheduler="hazard-clock")
    assert spoiled.scheduled.policy.threshold == found.scheduled.policy.threshold
    assert "refute hazard-clock" in spoiled.reason
    assert spoiled.online.late_share <= 0.1
    spoiled.save(tmp_path / "c.json")
    with pytest.raises(NoCertificateError, match="refute"):
        load_clock(tmp_path / "c.json")


def test_few_episodes_and_rash_policies():
    class Rash(Nosy):
        threshold = 1e9

    few = certify(log(37), 1.0, scheduler=Nosy)
    assert (few.scheduler, few.deadline) == (None, certify(log(37), 1.0).deadline)
    assert "at least 38 episodes" in " ".join(str(few).split())
    fewest = certify(log(38), 1.0, scheduler=Nosy)
    assert (fewest.certified, fewest.calibration_episodes, fewest.held_out_icv) == (True, 30, None)
    assert "fails level 0.1" in str(certify(log(), 1.0, scheduler=Rash))


def test_a_clock_refuses_another_model_and_names_misuse(tmp_path):
    path, model = tmp_path / "c.json", Pushed(1)
    certify(log(), 1.0, model=model, scheduler=Nosy).save(path)
    for options, message in [
        ({"model": model}, "scheduler="),
        ({"scheduler": Nosy}, "model="),
        ({"scheduler": Nosy, "model": "hold"}, "not the errors"),
        ({"scheduler": Nosy, "model": model, "distance": lambda a, b: abs(a - b).sum()}, "not the errors"),
    ]:
        with pytest.raises(SenseGymError, match=message):
            load_clock(path, **options)
    clock = load_clock(path, model=model, scheduler=Nosy)
    assert clock.tick()
    for call, message in [(clock.tick, "observe"), (lambda: clock.observe([1, 2, 3]), "shape")]:
        with pytest.raises(SenseGymError, match=message):
            call()
    clock.observe([np.nan, 0])
    assert clock.tick()
    clock.observe([0, 0])
    with pytest.raises(SenseGymError, match="takes actions"):
        clock.tick()


def test_the_command_saves_a_clock_that_measures_angles_as_the_log_did(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    yaws = (np.arange(5000) * 7.01 + np.random.default_rng(0).uniform(0, 360, 50).repeat(100)) % 360
    pl.DataFrame({"episode": np.arange(5000) // 100, "yaw": yaws}).write_csv("a.csv")
    (tmp_path / "mine.py").write_text(
        "import sensegym\nclass Mine(sensegym.Scheduler):\n"
        "    def urgency(self, obs): return obs['age'][:, 0] + 100 * (obs['residual'][:, 0] > 5)"
    )
    main(["certify", "a.csv", "--tolerance", "30", "--angles", "yaw", "--scheduler", "mine.py", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["scheduler"], printed["held_out_icv"], printed["fixed"]["deadline"]) == ("Mine", 0, 4)
    clock, senses = load_clock(printed["path"], scheduler="mine.py"), 0
    for step in range(100):
        if clock.tick():
            clock.observe(step * 7.01 % 360)
            senses += 1
    assert senses == round(100 * printed["budget"]) <= 21


def test_a_saved_clock_sees_no_flip_in_a_quaternion(tmp_path):
    generator = np.random.default_rng(0)
    turns = (0.002 * generator.normal(size=(50, 80))).cumsum(axis=1).cumsum(axis=1) + generator.random(
        (50, 1)
    )
    rows = np.stack([np.cos(turns), 0.6 * np.sin(turns), 0.8 * np.sin(turns), 0 * turns], axis=2)
    table = dict(zip(["qw", "qx", "qy", "qz"], rows.reshape(-1, 4).T, strict=True))
    certify(table | {"episode": np.arange(4000) // 80}, 0.2, model="velocity", scheduler=Nosy).save(
        tmp_path / "c.json"
    )
    clock, runs = load_clock(tmp_path / "c.json", scheduler=Nosy), []
    for signs in (np.ones(80), (-1) ** np.arange(80)):
        clock.reset()
        beliefs = []
        for row in signs[:, None] * rows[0]:
            if clock.tick():
                clock.observe(row)
            beliefs.append(clock.belief)
        runs.append(beliefs)
    assert not np.array_equal(runs[0], rows[0])
    assert np.array_equal(*runs)


def test_traces_hold_out_a_chosen_test_shard_whole_and_a_dealt_one_in_part(replayed):
    dealt = record_traces("hold", log(120, 30), tolerance=1.0)
    chosen = replace(dealt, shards=np.where(np.arange(120) < 50, Split.TEST, Split.FIT))
    for traces, count in [(dealt, 24), (chosen, 50)]:
        assert certify(traces, scheduler="uniform").held_out_episodes == count
        assert (traces.shards[replayed["parts"][2].firsts // 30] == Split.TEST).all()
