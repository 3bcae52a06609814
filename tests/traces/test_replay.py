import copy
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import SenseGymError, Traces, load_traces
from sensegym.core.seeds import Split, episode_seeds
from sensegym.storage import write_archive
from sensegym.tasks.trace import make_trace_world
from sensegym.traces.format import PER_STEP, join_traces

TASK = "SenseGym/Trace-Coast-v0"
HORIZON = 4


def make_traces(episodes=12, **changes):
    generator = np.random.default_rng(0)
    ends = np.cumsum(generator.integers(2, 20, episodes))
    rows = np.arange(ends[-1])
    arrays = {
        "errors": (2.5 * generator.random((len(rows), HORIZON))).astype(np.float16),
        "travel": generator.random((len(rows), HORIZON)),
        "cue": rows / 2,
        "belief": rows[:, None],
        "features": np.stack([rows, -rows], axis=1),
    }
    return Traces(ends, **arrays | changes, tolerance=2.0)


@given(st.integers(0, 100), st.lists(st.booleans(), min_size=20, max_size=20))
def test_replay_matches_a_plain_recount(seed, choices):
    traces = make_traces()
    env = gym.make(TASK, path=traces, reveal=True)
    obs, _ = env.reset(seed=seed)
    now = sensed = int(obs["belief"][0])
    violations, done = 0, False
    for sense in choices:
        age = now - sensed + 1
        if age <= HORIZON:
            assert obs["motion"][0] == pytest.approx(traces.travel[sensed, :age].sum() / 2, rel=1e-5)
        obs, _, terminated, truncated, info = env.step(int(sense))
        done = terminated or truncated
        now += 1
        violations += not sense and (age > HORIZON or traces.errors[sensed, age - 1] > 2)
        sensed = now if sense else sensed
        assert (obs["belief"][0], obs["cue"][0], obs["features"][1]) == (sensed, sensed / 2, -sensed)
        assert info["sensed"] == sense
        if done:
            break
    assert now + 1 in traces.episode_ends
    assert info["violated_steps"] == violations


def test_coasting_reveals_nothing():
    traces = make_traces()
    envs = [gym.make(TASK, path=t) for t in (traces, replace(traces, errors=traces.errors * np.nan))]
    for env in envs:
        env.reset(seed=1)
    done = False
    while not done:
        (first, _, _, done, _), (second, *_) = (env.step(0) for env in envs)
        np.testing.assert_equal(first, second)


def test_splits_cycle_evenly_through_disjoint_shards():
    traces = make_traces()
    starts, env = traces.episode_ends - traces.lengths, gym.make_vec(TASK, 18, path=traces)
    for split in Split:
        obs, _ = env.reset(seed=episode_seeds(5, split, 18).tolist())
        played, counts = np.unique(obs["belief"], return_counts=True)
        assert played.tolist() == starts[traces.shards == max(split, Split.FIT)].tolist()
        assert len(set(counts)) == 1
    assert set(env.reset()[0]["belief"][:, 0]) <= set(starts[traces.shards == Split.FIT])


def test_an_empty_shard_is_named():
    with pytest.raises(SenseGymError, match="no test episodes"):
        gym.make(TASK, path=make_traces(1)).reset(seed=int(episode_seeds(0, Split.TEST, 1)[0]))


def test_a_copy_runs_on_its_own():
    env = gym.make(TASK, path=make_traces())
    start = env.reset(seed=0)[0]["belief"][0]
    twin = copy.deepcopy(env)
    assert twin.step(1)[0]["prediction"][0] == start + 1
    assert env.step(0)[0]["prediction"][0] == start


def test_a_rewritten_file_is_read_again(tmp_path):
    for cue in (1, 2):
        traces = make_traces()
        replace(traces, cue=traces.cue * 0 + cue).save(tmp_path / "t.npz")
        assert gym.make(TASK, path=tmp_path / "t.npz").reset(seed=0)[0]["cue"] == cue


def test_files_keep_every_array(tmp_path):
    traces = make_traces()
    traces.save(tmp_path / "t.npz")
    loaded = load_traces(tmp_path / "t.npz")
    np.testing.assert_equal(vars(loaded), vars(traces))
    assert loaded.errors.dtype == np.float16


def test_selecting_and_joining_keep_rows_and_separate_clusters():
    traces = make_traces()
    joined = join_traces([traces, replace(traces, cue=-traces.cue).select(np.arange(12) == 1)])
    assert joined.belief[traces.episode_ends[-1] :, 0].tolist() == list(range(*traces.episode_ends[:2]))
    assert len(set(joined.clusters)) == 13


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cue": np.zeros(3)}, "cue must be numbers of shape"),
        ({"cue": np.full(4, np.nan)}, "cue must be finite"),
        ({"errors": -np.ones((4, 1))}, "negative"),
        ({"errors": None}, "errors must have a column"),
        ({"episode_ends": np.array([3, 4])}, "at least 2 steps"),
        ({"clusters": np.array([0, 0]), "shards": np.array([1, 3])}, "same value in shards"),
    ],
)
def test_faulty_files_are_refused(tmp_path, changes, message):
    content = {"episode_ends": np.array([2, 4]), "errors": np.zeros((4, 1))} | changes
    write_archive(tmp_path / "t.npz", "sensegym-traces", 1, content)
    with pytest.raises(SenseGymError, match=message):
        load_traces(tmp_path / "t.npz")


def test_the_digest_follows_the_contents_and_not_the_file(tmp_path):
    traces = make_traces()
    traces.save(tmp_path / "t.npz")
    assert make_trace_world(1, tmp_path / "t.npz").data_digest() == make_trace_world(2, traces).data_digest()
    changes = [{name: getattr(traces, name) + 1} for name in (*PER_STEP, "clusters", "tolerance")]
    changes += [{}, {"shards": np.roll(traces.shards, 1)}]
    assert len({make_trace_world(1, replace(traces, **change)).data_digest() for change in changes}) == len(
        changes
    )
