"""A pose from /tf equals the product of its chain's homogeneous matrices."""

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from sensegym import SenseGymError
from sensegym.datasets.choices import Choices
from sensegym.datasets.sources import read_trajectories

TYPE = "tf2_msgs/msg/TFMessage"
TICKS = range(63)  # At 10 Hz.
# Each frame's parent, its period in ticks (None if static), and its x, y and yaw at a tick.
TREE = {
    "odom": ("map", 5, lambda tick: (1 + 0.01 * tick, -2, 0.3 + 0.01 * tick)),
    "base_link": ("odom", 1, lambda tick: (np.sin(0.1 * tick), 0.001 * tick**2, 0.2 * tick)),
    "camera": ("base_link", None, lambda tick: (0.3, 0.1, 1.0)),
    "dock": ("map", None, lambda tick: (5, 6, -2.0)),
}


def compute_matrix(frame, tick):
    if frame == "map":
        return np.eye(3)
    parent, _, get_pose = TREE[frame]
    x, y, yaw = get_pose(tick)
    local = [[np.cos(yaw), -np.sin(yaw), x], [np.sin(yaw), np.cos(yaw), y], [0, 0, 1]]
    return compute_matrix(parent, tick) @ local


def write_bag(path, dropped=(), extra=()):
    """`dropped` holds (frame, tick) pairs, and `extra` (frame, parent) pairs to publish at the first tick."""
    ros1 = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.LATEST)
    if ros1:
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", TYPE))
    types = {name.rpartition("/")[2]: kind for name, kind in store.types.items()}
    serialize = store.serialize_ros1 if ros1 else store.serialize_cdr
    rows = [
        (frame, parent, tick)
        for tick in TICKS
        for frame, (parent, period, _) in TREE.items()
        if tick % (period or len(TICKS)) == 0 and (frame, tick) not in dropped
    ]
    with rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=9) as writer:
        dynamic, static = (
            writer.add_connection(name, TYPE, typestore=store) for name in ("/tf", "/tf_static")
        )
        for index, (frame, parent, tick) in enumerate([*rows, *((*pair, 0) for pair in extra)]):
            x, y, yaw = TREE[frame][2](tick)
            stamp = store.types["builtin_interfaces/msg/Time"](tick // 10, tick % 10 * 10**8)
            pose = types["Transform"](
                types["Vector3"](x, y, 0), types["Quaternion"](0, 0, np.sin(yaw / 2), np.cos(yaw / 2))
            )
            header = types["Header"](*[0] * ros1, stamp, "/" * ros1 + parent)
            message = store.types[TYPE]([types["TransformStamped"](header, frame, pose)])
            writer.write(dynamic if TREE[frame][1] else static, index + 1, serialize(message, TYPE))
    return path


def read(path, topic=None, columns=("translation", "rotation")):
    return read_trajectories(path, Choices.of(columns, topic=topic), with_actions=False)


@pytest.mark.parametrize("name", ["ros1.bag", "ros2"])
@pytest.mark.parametrize(
    ("topic", "reference", "row_count"),
    [("/tf:camera", "map", 61), ("tf:odom:camera", "odom", 63), ("/tf:dock:camera", "dock", 61)],
)
def test_the_chain_is_composed(tmp_path, name, topic, reference, row_count):
    data = read(write_bag(tmp_path / name), topic)
    expected = np.array(
        [
            np.linalg.inv(compute_matrix(reference, tick)) @ compute_matrix("camera", tick)
            for tick in range(row_count)
        ]
    )
    np.testing.assert_allclose(data.values[:, :2], expected[:, :2, 2], atol=1e-9)
    yaw = 2 * np.arctan2(data.values[:, 5], data.values[:, 6])
    np.testing.assert_allclose(np.c_[np.cos(yaw), np.sin(yaw)], expected[:, :2, 0], atol=1e-9)
    assert (data.reading.step, data.metric.quaternions) == (pytest.approx(0.1), [[3, 4, 5, 6]])


def test_a_gap_in_any_transform_is_a_missing_reading(tmp_path):
    dropped = [("base_link", 3), ("odom", 25), ("odom", 30), ("odom", 35)]
    data = read(write_bag(tmp_path / "run", dropped), "/tf:base_link")
    assert np.flatnonzero(data.missing).tolist() == [3, *range(21, 40)]


@pytest.mark.parametrize("topic", [None, "/tf", "/tf:gripper"])
def test_the_frame_is_asked_for(tmp_path, topic):
    with pytest.raises(SenseGymError) as question:
        read(write_bag(tmp_path / "run"), topic, columns=None)
    expected = {"topic": ("/tf:base_link",), "columns": ("translation.x", "translation.y", "translation.z")}
    assert question.value.answers[0] == expected


def test_a_static_frame_and_two_parents_are_named(tmp_path):
    with pytest.raises(SenseGymError, match="'dock' is static in 'map'"):
        read(write_bag(tmp_path / "static"), "/tf:dock")
    with pytest.raises(SenseGymError, match=r"'base_link' has the parents \['map', 'odom'\]"):
        read(write_bag(tmp_path / "parents", extra=[("base_link", "map")]), "/tf:camera")
