"""Each format is written by its own library, in the layout of those who use it."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing

import numcodecs
import numpy as np
import polars as pl
import pytest
import xlsxwriter
import zarr
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from sensegym import SenseGymError, certify
from sensegym.datasets import trajectories
from sensegym.datasets.choices import Choices
from sensegym.datasets.sources import read_trajectories

LENGTHS = [12, 9, 14]
ENDS = np.cumsum(LENGTHS)
IDS, STEPS = np.repeat([0, 2, 10], LENGTHS), np.concatenate([np.arange(length) for length in LENGTHS])
POINTS = np.random.default_rng(0).normal(size=(len(IDS), 3)).cumsum(0) + 50 * IDS[:, None]
PUSHES = np.random.default_rng(1).normal(size=(len(IDS), 2))
LAST = np.roll(STEPS == 0, -1)
IMAGES = np.zeros((len(IDS), 8, 8, 3), np.uint8)


def read(source, **choices):
    return read_trajectories(source, Choices.of(*map(choices.get, vars(Choices()))), with_actions=True)


def assert_clean(data, with_actions=True):
    np.testing.assert_array_equal(data.values, POINTS)
    np.testing.assert_array_equal(data.ends, ENDS)
    if with_actions:
        np.testing.assert_array_equal(data.actions[~LAST], PUSHES[~LAST])


def answers(source, **choices):
    with pytest.raises(SenseGymError) as question:
        read(source, **choices)
    return question.value.answers


def import_h5py():
    return pytest.importorskip("h5py", reason="h5py has no wheel for Python 3.15")


def write_hdf5(path, arrays):
    h5py = import_h5py()
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        file.update(arrays)
    return path


def test_robomimic(tmp_path):
    path = write_hdf5(tmp_path / "low_dim.hdf5", {"mask/train": np.array([b"demo_0", b"demo_2"])})
    seen = {"robot0_eef_pos": POINTS, "robot0_joint_vel": -POINTS, "agentview_image": IMAGES}
    arrays = {f"{group}/{key}": array for group in ("obs", "next_obs") for key, array in seen.items()}
    arrays |= {
        "states": np.c_[STEPS / 20, POINTS],
        "actions": PUSHES,
        "rewards": 0.0 * IDS,
        "dones": STEPS > 6,
    }
    for demo in set(IDS):
        write_hdf5(path, {f"data/demo_{demo}/{key}": array[demo == IDS] for key, array in arrays.items()})
    assert answers(path)[0] == {"columns": ("obs/robot0_eef_pos",)}
    assert_clean(read(path, columns="obs/robot0_eef_pos"))


@pytest.mark.parametrize("has_clock", [True, False])
def test_robosuites_clock_is_not_a_coordinate(tmp_path, has_clock):
    states = np.c_[STEPS / 20, POINTS] if has_clock else POINTS
    for demo in set(IDS):
        arrays = {
            f"data/demo_{demo}/states": states[demo == IDS],
            f"data/demo_{demo}/actions": PUSHES[demo == IDS],
        }
        path = write_hdf5(tmp_path / "demo.hdf5", arrays)
    assert_clean(read(path))
    np.testing.assert_array_equal(read(path, columns="states[1]").values[:, 0], states[:, 1])


def test_imitation_splits_at_the_indices_of_its_actions(tmp_path):
    arrays = {"obs": POINTS, "acts": PUSHES[~LAST], "infos": np.full(32, {}), "terminal": np.ones(3, bool)}
    np.savez(tmp_path / "a.npz", **arrays, rews=np.zeros(32), indices=np.array([11, 19]))
    assert_clean(read(tmp_path / "a.npz"))
    np.savez(tmp_path / "a.npz", **arrays, indices=np.array([11]))
    with pytest.raises(SenseGymError, match="indices does not split"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize("storage", ["arrow", "parquet"])
@pytest.mark.parametrize("nested", [False, True])
def test_minari_pads_the_last_row_of_its_tables(tmp_path, storage, nested):
    frame = pl.DataFrame({"observations": POINTS, "actions": PUSHES, "terminations": np.roll(LAST, -1)})
    if nested:
        frame = frame.with_columns(observations=pl.struct(arm=pl.struct(position="observations")))
    for episode in set(IDS):
        (directory := tmp_path / "data" / str(episode)).mkdir(parents=True)
        (directory / "metadata.json").write_text("{}")
        write = pl.DataFrame.write_ipc if storage == "arrow" else pl.DataFrame.write_parquet
        write(frame.filter(episode == IDS), directory / f"part-0.{storage}")
    (tmp_path / "data/metadata.json").write_text(json.dumps({"data_format": storage}))
    assert_clean(read(tmp_path))
    assert_clean(read(tmp_path / "data", columns="observations/arm/position" if nested else None))


def test_d4rl(tmp_path):
    arrays = {"observations": POINTS, "next_observations": -POINTS, "actions": PUSHES, "rewards": 0.0 * IDS}
    arrays |= {"terminals": LAST & (IDS == 2), "timeouts": LAST & (IDS != 2), "infos/qpos": POINTS}
    arrays |= {"metadata/algorithm": "SAC", "metadata/policy/fc0/weight": np.zeros((256, 3))}
    assert_clean(read(write_hdf5(tmp_path / "hopper.hdf5", arrays)))


@pytest.mark.parametrize("key", ["observations", "observations/observation"])
def test_minari_has_one_more_observation_than_actions(tmp_path, key):
    for episode in set(IDS):
        acted = (episode == IDS) & ~LAST
        arrays = {key: POINTS[episode == IDS], "actions": PUSHES[acted], "rewards": 0.0 * IDS[acted]}
        arrays |= {"terminations": LAST[acted], "truncations": LAST[acted]}
        write_hdf5(tmp_path / "data/main_data.hdf5", {f"episode_{episode}/{k}": v for k, v in arrays.items()})
    (tmp_path / "data/metadata.json").write_text("{}")
    assert_clean(read(tmp_path))


def test_a_file_per_episode_as_aloha_has(tmp_path):
    arrays = {"observations/qpos": POINTS, "observations/qvel": -POINTS, "action": PUSHES}
    for episode in set(IDS):
        write_hdf5(tmp_path / f"episode_{episode}.hdf5", {k: v[episode == IDS] for k, v in arrays.items()})
    assert_clean(read(tmp_path, **answers(tmp_path)[0]))


def write_replay(path, version=2):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    arrays = {"state": POINTS, "action": PUSHES, "img": IMAGES, "keypoint": np.zeros((len(IDS), 9, 2))}
    for key, array in arrays.items():
        root.create_array(f"data/{key}", data=array)
    root.create_array("meta/episode_ends", data=ENDS)
    return root


@pytest.mark.parametrize("version", [2, 3])
def test_diffusion_policy(tmp_path, version):
    write_replay(path := tmp_path / "replay.zarr", version)
    assert_clean(read(path))
    assert_clean(read(shutil.make_archive(path, "zip", path)))
    assert_clean(read(shutil.make_archive(tmp_path / "outer.zarr", "zip", tmp_path, "replay.zarr")))


@pytest.mark.parametrize("codec", ["pickle", "imagecodecs_jpeg2k"])
def test_an_array_in_a_foreign_codec_is_never_decoded(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("a pickle was loaded"))
    write_replay(path := tmp_path / "replay.zarr").create_array("data/extra", data=POINTS)
    header = path / "data/extra/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"filters": [{"id": codec}]}))
    assert_clean(read(path))
    with pytest.raises(SenseGymError, match=r"pickle|jpeg2k"):
        read(path, columns="extra")


def test_no_unused_array_or_column_rejects_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(trajectories, "MAX_BYTES", 10_000)
    unused = {"infos": np.array([{}] * len(IDS)), "depth": np.zeros((len(IDS), 30, 30)), "short": POINTS[5:]}
    np.savez(tmp_path / "a.npz", obs=POINTS, action=PUSHES, episode_ends=ENDS, **unused)
    assert_clean(read(tmp_path / "a.npz"))
    frame = pl.DataFrame({"episode": IDS, "state": POINTS, "action": PUSHES})
    assert_clean(read(frame.with_columns(contacts=pl.int_ranges(pl.Series(STEPS + 1)), raw=pl.lit(b"\xff"))))
    (tmp_path / "runs").mkdir()
    for number, part in enumerate(frame.drop("episode").with_columns(n=IDS).partition_by("n")):
        part.rename({"n": f"extra_{number}"}).write_parquet(tmp_path / "runs" / f"{number}.parquet")
    assert_clean(read(tmp_path / "runs"))


def stamped(store, step, point):
    """A pose at 10 Hz."""
    kinds = {name.rsplit("/")[-1]: kind for name, kind in store.types.items()}
    counter = {"seq": step} if "seq" in kinds["Header"].__dataclass_fields__ else {}
    stamp = store.types["builtin_interfaces/msg/Time"](1_700_000_000 + step // 10, step % 10 * 10**8)
    pose = kinds["Pose"](kinds["Point"](*point), kinds["Quaternion"](0.0, 0.0, 0.0, 1.0))
    return kinds["PoseStamped"](kinds["Header"](**counter, stamp=stamp, frame_id="map"), pose)


def write_bag(path, points, form):
    """Messages arrive in bursts, so only their stamps are even."""
    old, pose = "1" in form, "geometry_msgs/msg/PoseStamped"
    store = get_typestore(Stores.ROS1_NOETIC if old else Stores.LATEST)
    serialize = store.serialize_ros1 if old else store.serialize_cdr
    sent = [("/pose", pose, stamped(store, step, point)) for step, point in enumerate(points)]
    sent += [("/say", "std_msgs/msg/String", store.types["std_msgs/msg/String"]("hello"))] * 50
    arrivals = [10**18 + number // 3 * 10**8 + number for number in range(len(sent))]
    if form == "ros1.mcap":
        definition = store.generate_msgdef(pose)[0].encode()
        messages = [serialize(message, pose) for _, _, message in sent[: len(points)]]
        return write_mcap(path, ("geometry_msgs/PoseStamped", "ros1msg", definition), "ros1", messages)
    plugin = rosbag2.StoragePlugin.MCAP if "mcap" in form else rosbag2.StoragePlugin.SQLITE3
    with rosbag1.Writer(path) if old else rosbag2.Writer(path, version=9, storage_plugin=plugin) as writer:
        kinds = {topic: kind for topic, kind, _ in sent}
        links = {topic: writer.add_connection(topic, kind, typestore=store) for topic, kind in kinds.items()}
        for (topic, kind, message), arrival in zip(sent, arrivals, strict=True):
            writer.write(links[topic], arrival, serialize(message, kind))
    return path


def write_mcap(path, schema, encoding, messages):
    with path.open("wb") as file:
        writer = McapWriter(file)
        writer.start()
        channel = writer.register_channel("/pose", encoding, writer.register_schema(*schema))
        for step, message in enumerate(messages):
            writer.add_message(channel, step * 10**8, bytes(message), 0)
        writer.finish()
    return path


@pytest.mark.parametrize("form", ["ros1.bag", "ros1.mcap", "sqlite", "mcap"])
def test_a_folder_of_bags_has_an_episode_each(tmp_path, form):
    for episode in set(IDS):
        write_bag(tmp_path / f"{episode}-{form}", POINTS[episode == IDS], form)
    first = answers(tmp_path)[0]
    assert first["columns"] == ("pose.position.x", "pose.position.y", "pose.position.z")
    data = read(tmp_path, **first)
    assert_clean(data, with_actions=False)
    assert data.reading.step == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize(("form", "suffix"), [("sqlite", "db3"), ("mcap", "mcap")])
def test_the_file_within_a_bag_can_be_given(tmp_path, form, suffix):
    (file,) = write_bag(tmp_path / "run", POINTS, form).glob(f"*.{suffix}")
    np.testing.assert_array_equal(read(file, topic="pose", columns="pose.position").values, POINTS)
    assert [answer["topic"] for answer in answers(file, topic="/odom")] == [("/pose",)]


def test_a_bag_of_humble_has_no_definitions(tmp_path):
    bag = write_bag(tmp_path / "run", POINTS, "sqlite")
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as database:
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3;")
    np.testing.assert_array_equal(read(bag, topic="/pose", columns="pose.position").values, POINTS)


def test_json_messages_and_joints_that_change(tmp_path):
    states = [{"name": ["a", "b", "c"], "position": point.tolist()} for point in POINTS]
    states[4]["name"] = ["c", "b", "a"]
    messages = [json.dumps(state).encode() for state in states]
    data = read(write_mcap(tmp_path / "arm.mcap", ("Joints", "jsonschema", b"{}"), "json", messages))
    assert np.flatnonzero(data.missing).tolist() == [4]
    np.testing.assert_array_equal(data.values[5:], POINTS[5:])
    with pytest.raises(SenseGymError, match="protobuf are not read"):
        read(write_mcap(tmp_path / "p.mcap", ("Pose", "protobuf", b""), "protobuf", messages))


def read_json(tmp_path, records, **choices):
    messages = [json.dumps(record).encode() for record in records]
    return read(write_mcap(tmp_path / "log.mcap", ("Pose", "jsonschema", b"{}"), "json", messages), **choices)


@pytest.mark.parametrize("name", ["time", "timestamp"])
def test_a_messages_own_time_comes_before_its_arrival(tmp_path, name):
    records = [{name: step / 2 + 5 * (step > 20), "x": x} for step, x in enumerate(POINTS[:, 0])]
    data = read_json(tmp_path, records)
    assert (data.reading.time, data.reading.step, data.missing.sum()) == (name, 0.5, 10)
    arrival = "log_time" if name == "time" else "time"
    assert read_json(tmp_path, records, time=arrival).reading.step == pytest.approx(0.1)


@pytest.mark.parametrize(("first", "step"), [(0, 0.5), (100, 0.5), (None, 0.1)])
def test_stamps_may_start_at_zero_or_be_unset(tmp_path, first, step):
    stamps = [(0, 0) if first is None else (first + row // 2, row % 2 * 5 * 10**8) for row in range(len(IDS))]
    records = [
        {"header": {"stamp": {"sec": sec, "nanosec": nanosec}}, "x": x}
        for (sec, nanosec), x in zip(stamps, POINTS[:, 0], strict=True)
    ]
    assert read_json(tmp_path, records).reading.step == pytest.approx(step)


@pytest.mark.parametrize("pose", [None, {"x": 1, "y": None, "z": 1}, {"x": 1}])
@pytest.mark.parametrize("row", [0, 7])
def test_a_null_is_a_missing_reading(tmp_path, pose, row):
    records = [{"pose": dict(zip("xyz", point, strict=True))} for point in POINTS.tolist()]
    records[row]["pose"] = pose
    data = read_json(tmp_path, records)
    assert np.flatnonzero(data.missing).tolist() == [row]
    np.testing.assert_array_equal(data.values[8:], POINTS[8:])


@pytest.mark.parametrize("mode", ["FILE", "MESSAGE"])
def test_the_data_file_of_a_compressed_bag_can_be_given(tmp_path, mode):
    store, kind = get_typestore(Stores.LATEST), "geometry_msgs/msg/PoseStamped"
    writer = rosbag2.Writer(tmp_path / "run", version=9)
    writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection("/pose", kind, typestore=store)
        for step, point in enumerate(POINTS):
            writer.write(connection, step, store.serialize_cdr(stamped(store, step, point), kind))
    (file,) = (tmp_path / "run").glob("*.db3*")
    np.testing.assert_array_equal(read(file, columns="pose.position").values, POINTS)


def test_a_workbook(tmp_path):
    rows = [["Walks"], [], ["Trial", "Time", "X", "Y", "Z"], *np.c_[IDS, STEPS, POINTS / 1e9].tolist()]
    rows.insert(9, [])
    with xlsxwriter.Workbook(path := tmp_path / "walks.xlsx") as book:
        book.add_worksheet("About").write(0, 0, "Made up")
        for sheet in map(book.add_worksheet, ["Day 1", "Day 2"]):
            for number, row in enumerate(rows, 1):
                sheet.write_row(number, 1, row)
        sheet.write(6, 3, "lost it")
    assert answers(path) == [{"topic": ("Day 1",)}]
    data = read(path, topic="Day 1")
    np.testing.assert_allclose(data.values, POINTS / 1e9, rtol=1e-14)
    np.testing.assert_array_equal(data.ends, ENDS)
    with pytest.raises(SenseGymError, match="row 7: 'lost it' in column 'X'"):
        read(path, topic="Day 2")


def write_lerobot(folder, version, columns):
    keys = {"timestamp": (STEPS / 30).astype(np.float32), "frame_index": STEPS, "episode_index": IDS}
    frame = pl.DataFrame(columns | keys | {"next.done": LAST, "task_index": 0 * IDS}).with_row_index()
    (folder / "data/chunk-000").mkdir(parents=True)
    (folder / "meta").mkdir()
    features = {key: {"shape": list(array.shape[1:]), "names": None} for key, array in columns.items()}
    (folder / "meta/info.json").write_text(json.dumps({"codebase_version": version, "features": features}))
    if version == "v3.0":
        frame.write_parquet(folder / "data/chunk-000/file-000.parquet")
        frame[:3, -3:].write_parquet(folder / "meta/tasks.parquet")
    else:
        frame = frame.with_columns(pl.col(key).arr.to_list() for key in columns)
        for (episode,), part in frame.partition_by("episode_index", as_dict=True).items():
            part.write_parquet(folder / f"data/chunk-000/episode_{episode:06}.parquet")
    return folder


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_hands_the_model_its_action_alone(tmp_path, version):
    parts = {"action.gripper_position": PUSHES[:, :1], "action.joint_velocity": POINTS}
    parts |= {"observation.state.joint_position": -POINTS, "observation.state": POINTS}
    assert_clean(read(write_lerobot(tmp_path / "droid", version, parts | {"action": PUSHES})))
    moves = np.diff(POINTS, axis=0, append=0)
    exact = write_lerobot(tmp_path / "exact", version, parts | {"action": moves})
    found = certify(exact, 1e-6, model=lambda belief, action: belief + action)
    assert (found.reading.actions, found.estimate.deadline > 0, found.estimate.icv) == (["action"], True, 0)
    assert ["Actions", "action"] in [line.split() for line in str(found).splitlines()]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_lerobot_state_in_parts_is_asked_about(tmp_path, version):
    parts = {"observation.states.joint.current": -POINTS, "observation.states.end.position": POINTS}
    folder = write_lerobot(tmp_path, version, parts | {"action": PUSHES})
    assert_clean(read(folder, **answers(folder)[0]))


HEADERS = {
    "DeepLabCut": (
        "scorer,net,net,net,net,net,net,net\nbodyparts,tail,tail,tail,head,head,head,head\n"
        "coords,x,y,likelihood,x,y,z,likelihood",
        "head",
    ),
    "Motive": (
        "Format Version,1.23,Take Name,7,Capture Frame Rate,120.0,Export Frame Rate,120.0\n\n"
        ",Marker,Marker,Marker,Rigid Body,Rigid Body,Rigid Body,Rigid Body\n,a,a,a,drone,drone,drone,drone\n"
        ",1,1,1,2,2,2,2\n,Position,Position,Position,Position,Position,Position,Mean Marker Error\n"
        "Frame,X,Y,Z,X,Y,Z,",
        "Rigid Body",
    ),
    "Vicon": (
        "Trajectories\n100\n,Ann:heel,,,Ann:toe,,,\nFrame,X,Y,Z,X,Y,Z,Q\n,mm,mm,mm,mm,mm,mm,",
        "ann:toe",
    ),
}


@pytest.mark.parametrize("program", HEADERS)
def test_a_body_is_named_in_a_header_of_several_rows(tmp_path, program):
    header, body = HEADERS[program]
    rows = np.c_[np.arange(len(IDS)), -POINTS, POINTS, PUSHES[:, 0]]
    np.savetxt(tmp_path / "take.csv", rows, "%.17g", ",", header=header, comments="")
    np.testing.assert_array_equal(read(tmp_path / "take.csv", columns=body).values, POINTS)


def test_a_header_cell_may_be_blank(tmp_path):
    rows = np.c_[np.arange(len(IDS)), POINTS[:, :2], PUSHES[:, 0], POINTS[:, 2]]
    np.savetxt(tmp_path / "take.csv", rows, "%.17g", ",", header="Frame,X,Y,,Z", comments="")
    np.testing.assert_array_equal(read(tmp_path / "take.csv").values, POINTS)


MODULES = {
    "h5": "h5py",
    "zarr.zip": "zarr",
    "bag": "rosbags.highlevel",
    "mcap": "mcap.reader",
    "xlsx": "fastexcel",
}


@pytest.mark.parametrize("suffix", MODULES)
def test_a_damaged_file_and_a_missing_extra_are_named(tmp_path, monkeypatch, suffix):
    if suffix == "h5":
        import_h5py()
    (path := tmp_path / f"log.{suffix}").write_bytes(b"half a download" * 9)
    with pytest.raises(SenseGymError, match="is damaged"):
        read(path)
    monkeypatch.setitem(sys.modules, MODULES[suffix], None)
    with pytest.raises(SenseGymError, match="install the 'logs' extra"):
        read(path)
