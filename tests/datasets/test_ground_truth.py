"""Ground-truth and free columns stay aligned with the paid ones, from every kind of table."""

import numpy as np
import polars as pl
import pytest

from sensegym import SenseGymError
from sensegym.datasets.choices import AmbiguousLogError, Choices
from sensegym.datasets.sources import read_trajectories

RNG = np.random.default_rng(0)
EPISODE, STEP = np.divmod(np.arange(60), 20)
TRUTH = RNG.normal(size=(60, 2)).cumsum(axis=0) + 100 * EPISODE[:, None]
FIX, SPEED = TRUTH + RNG.normal(size=(60, 2)), RNG.normal(size=60)
ARRAYS = {"t": STEP, "speed": SPEED, "true": TRUTH, "fix": FIX}
FRAME = pl.DataFrame(
    {"episode": EPISODE, "t": STEP, "speed": SPEED}
    | {
        f"{name}_{axis}": ARRAYS[name][:, index]
        for name in ("true", "fix")
        for index, axis in enumerate("xy")
    }
)


def read(source, **choices):
    return read_trajectories(source, Choices.of(**choices), with_actions=True)


@pytest.mark.parametrize("kind", ["csv", "npz", "shuffled frame", "dict", "stacked dict", "episode dicts"])
def test_every_source_gives_the_same_columns(kind, tmp_path):
    FRAME.write_csv(tmp_path / "log.csv")
    np.savez(tmp_path / "log.npz", episode=EPISODE, **ARRAYS)
    source = {
        "shuffled frame": FRAME.sample(fraction=1, shuffle=True, seed=0),
        "dict": ARRAYS | {"episode": EPISODE},
        "stacked dict": {key: array.reshape(3, 20, -1) for key, array in ARRAYS.items()},
        "episode dicts": [
            {key: array[index == EPISODE] for key, array in ARRAYS.items()} for index in range(3)
        ],
    }.get(kind, tmp_path / f"log.{kind}")
    data = read(source, columns="fix", ground_truth="true", free_keys="speed")
    np.testing.assert_array_equal(data.values, np.column_stack([FIX, SPEED]))
    np.testing.assert_array_equal(data.ground_truth, TRUTH)
    assert data.key_columns == {"fix": slice(0, 2), "speed": slice(2, 3)}
    assert (data.free_keys, data.ends.tolist()) == (("speed",), [20, 40, 60])
    assert (len(data.reading.ground_truth), len(data.reading.free_keys)) == (2, 1)


def test_ground_truth_is_not_a_default_coordinate():
    for source, name in (FRAME.drop("speed"), "true"), ({"state": TRUTH, "obs": FIX}, "state"):
        data = read(source, ground_truth=name)
        np.testing.assert_array_equal(data.values, FIX)
        assert (data.key_columns, data.free_keys) == (None, ())


def test_a_stem_takes_the_axis_order_of_the_coordinates():
    frame = FRAME.select("episode", "fix_x", "fix_y", "true_y", "true_x")
    np.testing.assert_array_equal(read(frame, ground_truth="true").ground_truth, TRUTH)
    np.testing.assert_array_equal(read(frame, ground_truth=["true_y", "true_x"]).ground_truth, TRUTH[:, ::-1])


def test_missing_ground_truth_and_missing_readings_are_independent():
    truth, fix = TRUTH.copy(), FIX.copy()
    truth[3, 0] = fix[5, 1] = np.nan
    rows = np.insert(np.delete(np.arange(60), 30), 10, 10)  # A gap, and a repeated row.
    table = {"episode": EPISODE[rows], "t": STEP[rows], "true": truth[rows], "fix": fix[rows]}
    data = read(table, ground_truth="true")
    truth[30] = np.nan
    np.testing.assert_array_equal(data.ground_truth, truth)
    assert np.flatnonzero(data.missing).tolist() == [5, 30]


def test_padding_is_cut_from_ground_truth_and_a_frozen_sensor_is_not_padding():
    def pad(rows):
        return np.pad(rows.reshape(3, 20, 2), [(0, 0), (0, 30), (0, 0)], "edge")

    np.testing.assert_array_equal(
        read({"obs": pad(FIX), "gt": pad(TRUTH)}, ground_truth="gt").ground_truth, TRUTH
    )
    assert len(read({"obs": pad(FIX), "gt": RNG.normal(size=(3, 50, 2))}, ground_truth="gt").values) == 150


def test_the_metric_describes_the_ground_truth_or_else_all_values():
    yaw = np.arange(60) * 0.5 % (2 * np.pi)
    table = {"x": FIX[:, 0], "y": FIX[:, 1], "yaw": yaw, "true_yaw": np.where(STEP == 4, np.nan, yaw)}
    assert read(table, columns=["x", "y"], free_keys="yaw").metric.periods == {2: 2 * np.pi}
    assert read(table, columns=["x", "yaw"], ground_truth="true_yaw").metric.periods == {0: 2 * np.pi}


def test_invalid_choices_are_named():
    with pytest.raises(SenseGymError, match=r"--ground-truth: .* no column 'mocap'; it has .*true_x"):
        read(FRAME, columns="fix", ground_truth="mocap")
    with pytest.raises(SenseGymError, match=r"--free-keys: .* no column 'imu'; it has .*speed"):
        read(FRAME, columns="fix", free_keys="imu")
    with pytest.raises(SenseGymError, match="column 'fix_x' twice, as 'fix' and as 'fix_x'"):
        read(FRAME, columns="fix", free_keys="fix_x")
    with pytest.raises(AmbiguousLogError, match=r"--free-keys needs --columns.*--columns fix_x fix_y"):
        read(FRAME, ground_truth="true", free_keys="speed")
    with pytest.raises(SenseGymError, match=r"episode 1 must be a dict with the keys \['fix'\], got \['x'\]"):
        read([{"fix": FIX}, {"x": FIX}])
