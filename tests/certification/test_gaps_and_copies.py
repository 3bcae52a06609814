from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import Traces, certify, load_traces, record_traces
from sensegym.core.seeds import Split, episode_seeds
from sensegym.storage import write_archive
from sensegym.tasks.trace import make_trace_world


def jumpy(episodes, steps=60, seed=0, healing=False):
    """Calm walks, and the 2% of rows on which they jump."""
    rng = np.random.default_rng(seed)
    jumps = rng.random((episodes, steps)) < 0.02
    calm = rng.normal(0, 0.03, jumps.shape).cumsum(axis=1)
    return (calm + 3 * (jumps if healing else jumps.cumsum(axis=1)))[..., None], jumps


def as_table(values, keep=True):
    episode, time = np.indices(values.shape[:2])
    keep = np.broadcast_to(keep, episode.shape)
    return {"episode": episode[keep], "time": time[keep] / 10, "x": values[keep, 0]}


def violations(traces, period):
    """Per episode, as replay counts them for a clock."""
    count = len(traces.lengths)
    traces = replace(traces, shards=np.full(count, Split.FIT))
    env, totals = gym.make("SenseGym/Trace-Coast-v0", path=traces, reveal=True), []
    for seed in range(count):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            obs, _, terminated, truncated, info = env.step(int(obs["age"][0] >= period))
            done = terminated or truncated
        totals.append(info["violated_steps"])
    return np.array(totals)


@given(
    seed=st.integers(0, 999),
    healing=st.booleans(),
    jumps_lost=st.booleans(),
    others_lost=st.sampled_from([0, 0.002, 0.02]),
    model=st.sampled_from(["hold", "velocity"]),
)
def test_dropping_rows_never_gives_a_longer_deadline(seed, healing, jumps_lost, others_lost, model):
    values, jumps = jumpy(80, seed=seed, healing=healing)
    lost = (jumps & jumps_lost) | (np.random.default_rng(seed + 1).random(jumps.shape) < others_lost)
    blanked, skipped = np.where(lost[..., None], np.nan, values), lost.copy()
    skipped[:, [0, -1]] = False  # An episode that merely starts later, or ends sooner, shows no gap.
    complete = certify(values, 1, model=model)
    for source in (blanked, as_table(blanked), as_table(values, ~skipped)):
        found = certify(source, 1, model=model)
        assert found.score.deadline <= complete.score.deadline
        assert found.estimate.deadline <= complete.estimate.deadline
    whole, holed = (record_traces(model, source, tolerance=1) for source in (values, blanked))
    assert certify(holed).score.deadline <= certify(whole).score.deadline
    few = np.arange(80) < 3
    assert (violations(holed.select(few), 7) >= violations(whole.select(few), 7)).all()


def test_a_tracker_that_drops_each_jump_gets_the_deadline_of_the_jumps():
    values, jumps = jumpy(200, 200)
    complete = certify(values, 1).deadline
    assert 2 <= certify(as_table(values, ~jumps), 1).deadline <= complete <= 5  # 1 - 0.98 ** 6 is above 0.1.


def test_a_few_gaps_cost_little_and_no_model_sees_them():
    def predict(belief, action):
        assert np.isfinite([belief, action]).all()
        return belief

    lines = np.arange(200.0) + np.arange(100)[:, None] / 2
    lines[::10, 50] = lines[3, 0] = np.nan
    assert certify([(line, line[:, None]) for line in lines], 7.5, model=predict).deadline == 7


def test_episodes_that_are_lost_alike_all_count():
    lines = np.arange(40.0) + np.arange(100)[:, None]
    lines[:30] = [0] + [np.nan] * 39
    for certificate in (certify(list(lines), 7.5), certify(record_traces("hold", list(lines)), 7.5)):
        assert (certificate.episodes, certificate.deadline) == (100, 0)


def test_traces_that_were_cut_at_their_gaps_are_joined_again(tmp_path):
    pieces = record_traces("hold", [[0, 1, 3.0], [10, 14.0], [5, 6.0]])
    notes = ["Missing values in 1 row, first in episode 0: left out, and no coast runs across them."]
    cut = replace(pieces, clusters=np.array([0, 0, 1]), shards=None, about={"reading": {"notes": notes}})
    cut.save(tmp_path / "t.npz")
    joined = load_traces(tmp_path / "t.npz")
    assert joined.lengths.tolist() == [6, 2]
    np.testing.assert_array_equal(joined.errors[:5, 0], [1, 2, np.nan, np.nan, 4])
    np.testing.assert_array_equal(joined.errors[:2, 1], [3, np.nan])


@pytest.mark.parametrize("form", [np.array, as_table, lambda values: record_traces("hold", values)])
def test_copies_change_nothing(form):
    values, _ = jumpy(70)
    plain, padded = (certify(form(rows), 1) for rows in (values, np.concatenate([values, values[[3] * 40]])))
    assert (padded.episodes, padded.score, padded.estimate) == (70, plain.score, plain.estimate)
    assert "40 repeated episodes" in str(padded)
    alone = certify(form(values[[0] * 40]), 1)
    assert (alone.episodes, alone.deadline) == (1, None)


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", "Pendulum-v1"])
def test_an_env_that_repeats_itself_gives_one_episode(env):
    class Repeating(gym.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=0)

    env = Repeating(gym.make(env))
    action = np.zeros(env.action_space.shape, env.action_space.dtype)[()]
    traces = record_traces("hold", env, episodes=5, horizon=2, policy=lambda _: action)
    assert certify(traces, 1).episodes == len(set(traces.clusters)) == 1


def test_stored_copies_share_a_cluster_and_a_shard(tmp_path):
    rng = np.random.default_rng(0)
    errors = np.tile(rng.random((12, 10, 3)), (2, 1, 1))
    errors[:, -1] = rng.random((24, 3))  # Never scored.
    content = {
        "episode_ends": np.arange(10, 241, 10),
        "errors": errors.reshape(240, 3),
        "clusters": np.arange(24),
        "shards": np.append(np.arange(12) % 3 + 1, np.full(12, Split.TEST)),
    }
    write_archive(tmp_path / "t.npz", "sensegym-traces", 1, content)
    assert certify(tmp_path / "t.npz", 1).episodes == 12
    world = make_trace_world(8, tmp_path / "t.npz", 1)
    for split in (Split.FIT, Split.THRESHOLD, Split.TEST):
        world.reset(np.arange(8), episode_seeds(0, split, 8))
        assert sorted(world.report["cluster"]) == sorted([*range(split - 1, 12, 3)] * 2)


def test_a_shared_piece_joins_two_recordings():
    errors = np.random.default_rng(0).random((4, 5, 1))[[0, 1, 1, 2, 3]].reshape(25, 1)
    traces = Traces(np.arange(5, 26, 5), errors, clusters=np.array([7, 7, 8, 8, 9]))
    assert traces.clusters.tolist() == [7, 7, 7, 7, 9]


def test_a_perfect_models_episodes_stay_apart():
    lines = [np.arange(20.0) + start for start in range(50)]
    for traces in (record_traces("velocity", lines), Traces(np.arange(20, 1001, 20), np.zeros((1000, 19)))):
        assert not traces.errors.any()
        assert certify(traces, 1).episodes == 50
