"""One topic of a ROS 1 bag, a ROS 2 bag or an MCAP file, as a table of its messages' fields."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import polars as pl

from sensegym.datasets.choices import AmbiguousLogError
from sensegym.datasets.names import CLOCK, named
from sensegym.datasets.stores import EXTRA, blaming
from sensegym.datasets.table import WIDEST_VECTOR, Scan
from sensegym.datasets.trajectories import check_size, listed
from sensegym.errors import SenseGymError, import_extra

STAMP = "header.stamp"
TRANSFORM_TYPE = "(TF|tf)Message$"
POSE_TYPES = f"Pose|Odometry|NavSatFix|Point|Transform|JointState|{TRANSFORM_TYPE}"  # Offered first.
COMPRESSED = r"(?i)compression_mode:\W*(file|message)"


@dataclass(frozen=True)
class _Bag:
    types: dict[str, str]  # By topic.
    counts: Counter[str]
    messages: Callable[[str], Iterator[tuple[int, Any]]]  # A topic's, each after its nanosecond of arrival.


@contextmanager
def _open_rosbag(path: Path) -> Iterator[_Bag]:
    highlevel, typesys = import_extra("rosbags.highlevel", EXTRA), import_extra("rosbags.typesys", EXTRA)

    def messages(topic: str) -> Iterator[tuple[int, Any]]:
        connections = [connection for connection in reader.connections if connection.topic == topic]
        for connection, arrival, raw in reader.messages(connections):
            yield arrival, reader.deserialize(raw, connection.msgtype)

    # Bags of Humble and before do not carry their message definitions.
    standard = typesys.get_typestore(typesys.Stores.LATEST)
    with highlevel.AnyReader([path], default_typestore=standard) as reader:
        types = {name: str(topic.msgtype) for name, topic in reader.topics.items()}
        yield _Bag(types, Counter({name: topic.msgcount for name, topic in reader.topics.items()}), messages)


def _decoder(path: Path, encoding: str, schema: Any) -> Callable[[bytes], Any]:
    if encoding == "json":
        return partial(json.loads, object_hook=lambda entries: SimpleNamespace(**entries))
    if schema is None or schema.encoding not in ("ros1msg", "ros2msg"):
        found = schema.encoding if schema else encoding
        raise SenseGymError(f"{path}: messages in {found} are not read, only those of ROS 1, ROS 2 and JSON")
    typesys = import_extra("rosbags.typesys", EXTRA)
    name = schema.name if "/msg/" in schema.name else schema.name.replace("/", "/msg/")
    store = typesys.get_typestore(typesys.Stores.EMPTY)
    store.register(typesys.get_types_from_msg(schema.data.decode(), name))
    return partial(store.deserialize_ros1 if encoding == "ros1" else store.deserialize_cdr, typename=name)


@contextmanager
def _open_mcap(path: Path) -> Iterator[_Bag]:
    def messages(topic: str) -> Iterator[tuple[int, Any]]:
        decoders = {}
        for schema, channel, message in reader.iter_messages([topic], log_time_order=False):
            if channel.id not in decoders:
                decoders[channel.id] = _decoder(path, channel.message_encoding, schema)
            yield message.log_time, decoders[channel.id](message.data)

    with path.open("rb") as file:
        reader = import_extra("mcap.reader", EXTRA).make_reader(file)
        summary = reader.get_summary()
        if summary is None or summary.statistics is None:
            raise SenseGymError(f"{path} has no summary: write one with `mcap recover`")
        types, counts = {}, Counter[str]()
        for number, channel in summary.channels.items():
            types[channel.topic] = getattr(summary.schemas.get(channel.schema_id), "name", "")
            counts[channel.topic] += summary.statistics.channel_message_counts.get(number, 0)
        yield _Bag(types, counts, messages)


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, pl.DataType]]:
    """The numbers and vectors in a message, by their dotted paths."""
    if is_dataclass(value) or isinstance(value, SimpleNamespace):
        names = [item.name for item in fields(value)] if is_dataclass(value) else list(vars(value))
        for name in names:
            if name.isidentifier() and not name.isupper():  # Capitals are the type's constants.
                yield from _fields(getattr(value, name), f"{path}.{name}".lstrip("."))
    elif isinstance(value, bool | int | float):
        yield path, pl.Boolean() if isinstance(value, bool) else pl.Float64()
    elif isinstance(value, np.ndarray | list) and 0 < len(value) <= WIDEST_VECTOR:
        numbers = all(isinstance(entry, int | float | np.number | None) for entry in value)
        yield from [(path, pl.Array(pl.Float64, len(value)))] * numbers


def _topic(path: Path, bag: _Bag, given: str) -> str:
    topics = [topic for topic, count in bag.counts.most_common() if count]
    found = [topic for topic in topics if not given or topic.lstrip("/") == given.lstrip("/")]
    if len(found) == 1:
        return found[0]
    if not topics:
        raise SenseGymError(f"{path} holds no messages")
    topics.sort(key=lambda topic: not re.search(POSE_TYPES, bag.types[topic]))
    problem = f"has no messages on {given}" if given else "has several topics"
    cause = f"{path} {problem}, so choose among {listed(topics, 40)}"
    raise AmbiguousLogError(cause, [{"topic": (topic,)} for topic in topics])


def _get_field(message: Any, name: str, default: Any) -> Any:
    """A field of a JSON message may be null or absent."""
    for part in name.split("."):
        message = getattr(message, part, None)
    return default if message is None else message


def _collect(
    messages: Iterator[tuple[int, Any]], schema: dict[str, pl.DataType], joints: Any
) -> tuple[pl.DataFrame, np.ndarray]:
    """Every field in one pass, and the seconds of arrival. A vector of another length or joints is NaN."""
    widths = {name: dtype.size for name, dtype in schema.items() if isinstance(dtype, pl.Array)}
    scalars = [name for name in schema if name not in widths]
    numbers, arrivals, vectors = array("d"), array("q"), {name: array("d") for name in widths}
    get_scalars = attrgetter(*scalars, scalars[0]) if scalars else lambda _: (0,)  # Always a tuple.
    for arrival, message in messages:
        arrivals.append(arrival)
        if isinstance(message, SimpleNamespace):
            values = (_get_field(message, name, np.nan) for name in scalars)
            numbers.extend(value if isinstance(value, int | float) else np.nan for value in values)
        else:
            numbers.extend(get_scalars(message))
        for name, width in widths.items():
            vector = _get_field(message, name, ())
            if len(vector) != width or (joints and getattr(message, "name", None) != joints):
                vector = [np.nan] * width
            vectors[name].frombytes(np.asarray(vector, float).tobytes())
    columns = dict(zip(scalars, np.reshape(numbers, (len(arrivals), -1)).T, strict=False))
    columns |= {name: np.reshape(vectors[name], (-1, width)) for name, width in widths.items()}
    flags = [name for name in scalars if schema[name] == pl.Boolean]
    frame = pl.DataFrame(columns).with_columns(pl.col(name) == 1 for name in flags)
    return frame, (np.asarray(arrivals) - arrivals[0]) / 1e9


def _scan_messages(path: Path, bag: _Bag, topic: str) -> Scan:
    _, first = next(bag.messages(topic))
    schema, joints = dict(_fields(first)), getattr(first, "name", None)
    if isinstance(first, SimpleNamespace):  # JSON, whose first message may lack any field.
        for _, message in bag.messages(topic):
            found = dict(_fields(message))
            if not found.keys() <= schema.keys():
                schema = found | schema  # In the order of the fuller message, with the first lengths.
    schema = {name: dtype for name, dtype in schema.items() if "covariance" not in name}
    stamps = [name for name in schema if name.startswith(STAMP)]
    if not schema.keys() - {*stamps, "header.seq"}:
        raise SenseGymError(
            f"{path}: {topic} has no numeric fields; of lists of messages, only /tf's is read"
        )
    check_size(str(path), bag.counts[topic], sum(getattr(dtype, "size", 1) for dtype in schema.values()))
    frame, arrivals = _collect(bag.messages(topic), schema, joints if isinstance(joints, list) else None)
    if not any(frame[name].to_numpy().any() for name in stamps):  # The publisher never set them.
        frame = frame.drop(stamps)
    # The first of several clocks is the default, and a message's own is more exact than its arrival.
    index = frame.width if named(schema, CLOCK) else 0
    taken = any(name.partition(".")[0].casefold() == "time" for name in schema)
    name = "log_time" if taken else "time"
    if name not in schema:
        frame.insert_column(index, pl.Series(name, arrivals))
    return Scan(frame.lazy(), len(frame), [f"Read the topic {topic}."])


def _scan_transforms(path: Path, bag: _Bag, topic: str, frames: list[str]) -> Scan:
    """`frames` is a frame, or a reference frame and a frame. The default reference is the tree's root."""
    from sensegym.datasets import transforms as tf  # Its rotations are slow to import.

    check_size(str(path), bag.counts[topic])
    transforms: dict[str, tf.Transform] = {}
    for name in f"{topic}_static", topic:
        if bag.counts[name]:
            messages = (message for _, message in bag.messages(name))
            transforms |= tf.collect_transforms(messages, static=name.endswith("_static"))
    children = sorted(transforms, key=lambda name: (len(transforms[name].samples) == 1, "base" not in name))
    known = list(dict.fromkeys([*children, *(name for each in transforms.values() for name in each.parents)]))
    frames = [name.lstrip("/") for name in frames]
    if len(frames) not in (1, 2) or not set(frames) <= set(known):
        problem = f"has no frame {':'.join(frames)!r}" if frames else "holds transforms"
        advice = f"choose {topic}:FRAME or {topic}:REFERENCE:FRAME among {listed(known, 40)}"
        cause = f"{path}: {topic} {problem}, so {advice}"
        raise AmbiguousLogError(cause, [{"topic": (f"{topic}:{name}",)} for name in children])
    reference = frames[0] if len(frames) == 2 else tf.find_ancestors(transforms, frames[0])[-1]
    poses = pl.DataFrame(
        tf.compute_poses(transforms, reference, frames[-1]), [STAMP, *tf.POSE_COLUMNS], orient="row"
    )
    return Scan(poses.lazy(), len(poses), [f"Read the pose of {frames[-1]} in {reference} from {topic}."])


def scan_bag(path: Path, given: tuple[str, ...]) -> Scan:
    metadata = path.with_name("metadata.yaml")
    if path.is_file() and metadata.is_file() and re.search(COMPRESSED, metadata.read_text()):
        path = path.parent  # Only the bag's metadata says how to decompress its data file.
    elif path.suffix.lower() == ".zstd":
        raise SenseGymError(f"{path} is compressed, and its bag's metadata.yaml is not beside it")
    opener = _open_mcap if path.suffix.lower() == ".mcap" else _open_rosbag
    with blaming(path), opener(path) as bag:
        name = given[0] if given else ""
        name, *frames = [name] if name in bag.types else name.split(":")
        topic = _topic(path, bag, name)
        if re.search(TRANSFORM_TYPE, bag.types[topic]):
            return _scan_transforms(path, bag, topic, frames)
        if frames:
            raise SenseGymError(f"--topic {given[0]} names a frame, but {topic} holds {bag.types[topic]}")
        return _scan_messages(path, bag, topic)
