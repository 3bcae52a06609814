"""Parts of one recording count once, honest episodes stay apart, and padding is no data."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

from sensegym import SenseGymError, certify, record_traces
from sensegym.datasets.choices import AmbiguousLogError, Choices
from sensegym.datasets.sources import read_trajectories

SEEDS = st.integers(0, 99)


def read(source):
    return read_trajectories(source, Choices(), with_actions=True)


def recordings(source):
    return len(set(read(source).clusters))


def walk(rng, *shape):
    return rng.normal(size=shape).cumsum(axis=-2)


def wandering(rng, steps, size=2):
    """It keeps returning to the same few places."""
    rows = rng.normal(size=(steps, size))
    for step in range(1, steps):
        rows[step] += 0.9 * rows[step - 1]
    return rows


def windows(rows, length, stride):
    return [rows[first : first + length] for first in range(0, len(rows) - length + 1, stride)]


def shuffled(rng, episodes):
    return [episodes[index] for index in rng.permutation(len(episodes))]


ONE_RECORDING = {
    "cut up": lambda rng: windows(walk(rng, 2000, 2), 25, 25),
    "cut up, one coordinate": lambda rng: windows(walk(rng, 2000, 1), 25, 25),
    "cut up, stationary": lambda rng: windows(wandering(rng, 2000), 25, 25),
    "cut up, on a grid": lambda rng: windows(rng.integers(-1, 2, (2000, 2)).cumsum(0), 25, 25),
    "cut up and shuffled": lambda rng: shuffled(rng, windows(walk(rng, 4000, 3).cumsum(0), 50, 50)),
    "cut up, less a few rows": lambda rng: windows(walk(rng, 4000, 3).cumsum(0), 45, 50),
    "cut up, mostly at rest": lambda rng: windows(
        ((rng.normal(size=(8000, 2)) + 500 * (np.arange(8000) % 397 // 20 == 9)[:, None]).cumsum(0)), 25, 25
    ),
    "sharing an end": lambda rng: windows(walk(rng, 2000, 2), 26, 25),
    "overlapping": lambda rng: windows(walk(rng, 1000, 2), 40, 10),
    "overlapping and shuffled": lambda rng: shuffled(rng, windows(walk(rng, 200, 1), 20, 1)),
    "overlapping, on a grid": lambda rng: windows(rng.integers(-1, 2, (1000, 2)).cumsum(0), 100, 10),
    "repeated, to other lengths": lambda rng: [
        rows[:end] for rows in [walk(rng, 99, 2)] for end in range(9, 99)
    ],
    "shifted copies": lambda rng: walk(rng, 60, 2) + rng.normal(0, 100, (40, 1, 2)),
    "mirrored copies": lambda rng: walk(rng, 60, 6) * rng.choice([-1, 1], (40, 1, 6)),
    "rotated copies": lambda rng: walk(rng, 60, 3).cumsum(0) @ ortho_group.rvs(3, 40, rng),
    "noisy copies": lambda rng: walk(rng, 100, 2) + rng.normal(0, 0.1, (40, 100, 2)),
    "noisy copies of a smooth path": lambda rng: (
        walk(rng, 200, 2).cumsum(0) + rng.normal(0, 0.3, (40, 200, 2))
    ),
    "axes swapped": lambda rng: (walk(rng, 8, 64, 2) + 1000 * rng.normal(size=(8, 1, 2))).swapaxes(0, 1),
}


def grid_paths(rng):
    """From anywhere along the same route to one goal."""
    route = np.array([[0, 1], [1, 0]])[rng.integers(2, size=30)].cumsum(0)
    return [route[first:] for first in range(25)]


def out_and_home(rng):
    paths = walk(rng, 60, 30, 2)
    paths -= paths[:, :1]
    return paths - np.linspace(0, 1, 30)[:, None] * paths[:, -1:] + 0.01 * rng.normal(size=paths.shape)


def circles(rng):
    angles = rng.uniform(0, 7, (60, 1)) + 0.1 * np.arange(80)
    return np.stack([np.cos(angles), np.sin(angles)], axis=2) + rng.normal(0, 9, (60, 1, 2))


def pendulums(rng):
    states = [np.column_stack([rng.uniform(1, 3, 60), np.zeros(60)])]
    for _ in range(100):
        speed = states[-1][:, 1] - 0.1 * np.sin(states[-1][:, 0])
        states.append(np.column_stack([states[-1][:, 0] + 0.1 * speed, speed]))
    return np.stack(states, axis=1)


HONEST = {
    "circles": circles,
    "noisy circles": lambda rng: circles(rng) + rng.normal(0, 0.01, (60, 80, 2)),
    "pendulums": pendulums,
    "wide walks": lambda rng: walk(rng, 60, 24, 64),
    "one reference, tracked": lambda rng: 30 * walk(rng, 80, 2) + walk(rng, 60, 80, 2),
    "walks": lambda rng: walk(rng, 60, 30, 2),
    "short walks": lambda rng: walk(rng, 300, 4, 1),
    "noise": lambda rng: rng.normal(size=(60, 30, 1)),
    "one scripted start": lambda rng: np.hstack(
        [np.tile(walk(rng, 10, 2), (60, 1, 1)), walk(rng, 60, 20, 2)]
    ),
    "waiting at one start": lambda rng: np.hstack([np.zeros((60, 10, 2)), walk(rng, 60, 20, 2)]),
    "out and home": out_and_home,
    "settling at the origin": lambda rng: (rng.normal(size=(60, 1, 2)) * 0.7 ** np.arange(60)[:, None]).round(
        4
    ),
    "braking": lambda rng: (rng.normal(size=(60, 1, 2)) * np.maximum(20 - np.arange(40), 0)[:, None]).cumsum(
        1
    ),
    "pausing": lambda rng: (rng.normal(size=(60, 30, 2)) * (rng.random((60, 30, 1)) < 0.7)).cumsum(1),
    "grid walks": lambda rng: rng.integers(-1, 2, (60, 30, 2)).cumsum(1),
    "grid paths": grid_paths,
    "a light switched on": lambda rng: [1.0 * (np.arange(70) > step) for step in rng.permutation(60)],
    "a sweep of starts": lambda rng: [np.arange(40.0) + start for start in range(100)],
}


@pytest.mark.parametrize("name", ONE_RECORDING)
@settings(max_examples=8)
@given(SEEDS)
def test_parts_of_one_recording_are_found(name, seed):
    assert recordings(ONE_RECORDING[name](np.random.default_rng(seed))) <= 2


@pytest.mark.parametrize("name", HONEST)
@settings(max_examples=8)
@given(SEEDS)
def test_honest_episodes_stay_apart_and_whole(name, seed):
    episodes = HONEST[name](np.random.default_rng(seed))
    data = read(episodes)
    assert (len(set(data.clusters)), len(data.values)) == (len(episodes), sum(map(len, episodes)))


def test_names_do_not_make_episodes_independent():
    rng, row = np.random.default_rng(0), np.arange(1200)
    rows = (walk(rng, 8, 150, 2) + 500 * rng.normal(size=(8, 1, 2))).reshape(-1, 2)
    goals = {"observations": rows, "terminals": row % 25 == 24, "timeouts": row % 150 == 149}
    for source in (
        goals,
        {"state": rows, "episode": row // 25},
        record_traces("hold", windows(rows, 25, 25)),
    ):
        found = certify(source, 5)
        assert (found.episodes, found.deadline) == (8, None)
        assert "48 episodes run on into each other, so they count as 8 recordings" in str(found.reading.notes)


def test_windows_of_neighbouring_tracks_join_only_their_own():
    rng = np.random.default_rng(0)
    tracks = walk(rng, 40, 60, 2) + rng.normal(size=(40, 1, 2))
    assert recordings([window for track in tracks for window in windows(track, 10, 1)]) == 40


def test_augmented_copies_join_only_their_own_recording():
    rng = np.random.default_rng(0)
    tracks = walk(rng, 300, 50, 2)
    copies = tracks[:, :, ::-1] + rng.normal(0, 50, (300, 1, 2)) + rng.normal(0, 0.02, tracks.shape)
    assert read([*tracks, *copies]).clusters.tolist() == [*range(300)] * 2


def test_copies_are_found_through_a_wrapped_angle_and_through_the_ground_truth():
    rng = np.random.default_rng(0)
    yaw = (0.3 * walk(rng, 80, 1) + rng.uniform(0, 7, (40, 1, 1))) % (2 * np.pi)
    assert recordings({"yaw": yaw}) == 1
    truth = np.tile(walk(rng, 80, 2), (40, 1, 1))
    table = {"obs": truth + rng.normal(0, 3, truth.shape), "truth": truth}
    assert len(set(read_trajectories(table, Choices.of(ground_truth="truth"), False).clusters)) == 1


@settings(max_examples=5)
@given(SEEDS)
def test_a_gripper_that_seldom_moves_does_not_join_episodes(seed):
    rng = np.random.default_rng(seed)
    joints = rng.uniform(-500, 500, (50, 1, 3)) + walk(rng, 50, 300, 3)
    joints[1:48:6] += joints[0:47:6, -1:] - joints[1:48:6, :1]  # 8 episodes continue the previous one.
    gripper = np.arange(300) // rng.integers(101, 149, (50, 1)) == 1
    assert recordings(np.dstack([joints, gripper])) == 42


def test_encoders_that_come_to_rest_are_not_padding():
    rng, counts = np.random.default_rng(0), np.zeros((4, 200, 3))
    counts[:, :150] = rng.integers(-20, 21, (4, 150, 3)) * [1, 1, 0.2] // 1
    counts[:, 148:150] = [[1, 0, 0], [0, 0, 1]]  # One count of the slowest joint is a longer step.
    assert len(read(counts.cumsum(axis=1)).values) == 800


def test_real_recordings_keep_their_rows_and_episodes(real_data):
    arm = pl.read_parquet(real_data / "lerobot_so101/data/chunk-000/file-000.parquet")
    assert len(read(real_data / "lerobot_so101").values) == len(read(arm).values) == 1492
    assert recordings(real_data / "pusht_human/pusht_cchi_v7.npz") == 206
    tosses = read(real_data / "cube_tosses/cube_tosses.npz")
    heights = np.split(tosses.values[:, 2], tosses.ends[:-1])  # A copy is rotated about the vertical.
    assert len(set(tosses.clusters)) == len({rows.round(6).tobytes() for rows in heights}) == 537


def test_padding_after_a_noisy_rest_is_found():
    rng = np.random.default_rng(0)
    episodes = [walk(rng, 20, 2)[np.minimum(np.arange(rows), 19)] for rows in range(30, 70)]
    episodes = [rows + rng.normal(0, 1e-3, rows.shape) for rows in episodes]
    padded = [np.pad(rows, [(0, 80 - len(rows)), (0, 0)], "edge") for rows in episodes]
    np.testing.assert_array_equal(read(padded).values, np.concatenate(episodes))


def test_ends_that_are_marked_late_are_named():
    rng = np.random.default_rng(0)
    rows = (walk(rng, 48, 12, 2) + 500 * rng.normal(size=(48, 1, 2))).reshape(-1, 2)
    late = np.arange(len(rows)) % 12 == 0
    late[0] = False
    assert "jumps at the last row of 47 episodes" in str(certify({"obs": rows, "timeouts": late}, 5))


@pytest.mark.parametrize("filler", ["edge", "constant"])
@settings(max_examples=8)
@given(SEEDS)
def test_padding_is_no_data(filler, seed):
    rng = np.random.default_rng(seed)
    episodes = [walk(rng, length, 2) for length in [*rng.integers(5, 40, 30), 49, 50]]
    padded = np.array([np.pad(rows, [(0, 50 - len(rows)), (0, 0)], filler) for rows in episodes])
    lengths = np.array([len(rows) for rows in episodes])
    table = {"state": padded.reshape(-1, 2), "episode": np.arange(32 * 50) // 50}
    mask = np.arange(50) < lengths[:, None]
    for source in (padded, table, {"obs": np.where(mask[..., None], padded, np.nan), "mask": mask}):
        data = read(source)
        np.testing.assert_array_equal(data.values, np.concatenate(episodes))
        np.testing.assert_array_equal(data.ends, lengths.cumsum())


def test_a_mask_keeps_a_real_dead_stop():
    stopped = np.pad(walk(np.random.default_rng(0), 30, 9, 2), [(0, 0), (0, 11), (0, 0)], "edge")
    assert len(read({"obs": stopped}).values) == 30 * 9
    assert len(read({"obs": stopped, "mask": np.ones((30, 20), bool)}).values) == 30 * 20


def test_a_hole_in_the_mask_is_a_missing_reading():
    mask = np.ones((2, 9), bool)
    mask[1, 3] = False
    data = read({"obs": walk(np.random.default_rng(0), 2, 9, 2), "mask": mask})
    assert np.flatnonzero(data.missing).tolist() == [12]


def test_a_rollout_buffer_has_its_steps_first():
    envs, starts = walk(np.random.default_rng(0), 3, 20, 2), np.zeros((20, 3), bool)
    starts[0] = starts[5, 1] = True
    data = read({"observations": envs.swapaxes(0, 1), "episode_starts": starts, "rewards": 0.0 * starts})
    np.testing.assert_array_equal(data.values, envs.reshape(-1, 2))
    assert data.ends.tolist() == [20, 25, 40, 60]


@pytest.mark.parametrize(("robots", "pieces"), [(20, 2), (16, 4), (40, 10)])
@settings(max_examples=5)
@given(seed=SEEDS)
def test_pieces_of_several_robots_may_take_turns(robots, pieces, seed):
    whole = walk(np.random.default_rng(seed), robots, pieces * 50, 3)
    assert recordings(list(whole.reshape(robots, pieces, 50, 3).swapaxes(0, 1).reshape(-1, 50, 3))) == robots


def test_windows_that_were_shifted_to_zero_are_one_recording_and_walks_from_zero_are_not():
    rng = np.random.default_rng(0)
    rows, separate = walk(rng, 120, 2), walk(rng, 60, 60, 2)
    assert recordings([rows[first : first + 60] - rows[first] for first in range(60)]) == 1
    assert recordings(list(separate - separate[:, :1])) == 60


@pytest.mark.parametrize("kind", ["one longer", "two batches", "front", "grid"])
def test_padding_is_found_in_other_layouts(kind):
    rng = np.random.default_rng(0)
    episodes = [walk(rng, length, 2) for length in rng.integers(15, 40, 60)]
    if kind == "grid":
        episodes = [rng.choice([-1.0, 1.0], episode.shape).cumsum(axis=0) for episode in episodes]
    fills = [400 + (kind == "two batches" and index < 10) - len(rows) for index, rows in enumerate(episodes)]
    widths = [[(fill, 0) if kind == "front" else (0, fill), (0, 0)] for fill in fills]
    longer = [walk(rng, 401, 2)] * (kind == "one longer")
    padded = [np.pad(rows, width, "edge") for rows, width in zip(episodes, widths, strict=True)]
    assert np.array_equal(read(padded + longer).values, np.concatenate(episodes + longer))


@pytest.mark.parametrize(
    ("names", "metres"),
    [
        ("GPSLatitude GPSLongitude", True),
        ("position_lat position_long", True),
        ("Lat_dd Lon_dd", True),
        ("accel_lat accel_long", False),
    ],
)
def test_places_are_in_metres_under_their_usual_names(names, metres):
    north, east = names.split()
    table = {north: [48, 48.001, 48.003], east: [11.0] * 3}
    error = record_traces("hold", table, columns=[north, east]).errors[0, 0]
    assert error == pytest.approx(111.2 if metres else 0.001, rel=0.01)


def test_a_coarse_clock_keeps_its_episodes_and_a_repeated_header_is_named(tmp_path):
    rows = walk(np.random.default_rng(0), 45, 40, 2)
    lines = [
        f"{episode},{step // 10},{x},{y}"
        for episode in range(45)
        for step, (x, y) in enumerate(rows[episode])
    ]
    (tmp_path / "log.csv").write_text("\n".join(["episode,time,x,y", *lines]))
    with pytest.raises(AmbiguousLogError) as asked:
        certify(tmp_path / "log.csv", 4)
    assert asked.value.answers == [{"time": ("none",)}]
    (tmp_path / "log.csv").write_text("\n".join(["episode,time,x,y", *lines[:40]] * 2))
    with pytest.raises(SenseGymError, match="line 42: the header comes again"):
        certify(tmp_path / "log.csv", 4, time="none")
