"""Time and peak memory of the whole `sensegym certify` command: python eval/speed/certify.py"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import tyro

from sensegym.cli.output import emit
from sensegym.report.progress import progress
from sensegym.report.tables import Table

EPISODE_STEPS = 1000
MODEL = "def predict(belief, action):\n    return belief\n"
# The file, and the options of its run.
CASES = {
    "CSV": ("walks.csv", "--tolerance 5"),
    "CSV, long deadline": ("walks.csv", "--tolerance 35"),
    "CSV, Python model": ("walks.csv", "--tolerance 5 --model model.py"),
    "CSV, dates, shuffled": ("dated.csv", "--tolerance 5"),
    "spaced, no header, interleaved": ("walks.txt", "--tolerance 5 --episode 1 --time 2"),
    "Parquet": ("walks.parquet", "--tolerance 5"),
    "a CSV per episode": ("episodes", "--tolerance 5"),
    "npz": ("walks.npz", "--tolerance 5"),
    "HDF5, flat": ("flat.hdf5", "--tolerance 5"),
    "HDF5, a group per episode": ("groups.hdf5", "--tolerance 5"),
    "zarr": ("walks.zarr", "--tolerance 5"),
    "xlsx": ("walks.xlsx", "--tolerance 5"),
    "ROS 1 bag": ("walks.bag", "--tolerance 5"),
    "ROS 2 bag": ("sqlite", "--tolerance 5"),
    "MCAP": ("mcap/mcap.mcap", "--tolerance 5"),
}
SHEET_ROWS = 2**20 - 1


def write_arrays(path: Path, state: np.ndarray) -> None:
    import h5py
    import zarr

    ends = np.append(np.arange(EPISODE_STEPS, len(state), EPISODE_STEPS), len(state))
    if path.suffix == ".npz":
        np.savez(path, state=state, episode_ends=ends)
    elif path.suffix == ".zarr":
        root = zarr.open_group(path, mode="w", zarr_format=2)
        root.create_array("data/state", data=state)
        root.create_array("meta/episode_ends", data=ends)
    else:
        with h5py.File(path, "w") as file:
            if path.stem == "flat":
                file.update(observations=state, timeouts=np.isin(np.arange(len(state)), ends - 1))
            else:
                parts = enumerate(np.split(state, ends[:-1]))
                file.update({f"episode_{number}/observations": part for number, part in parts})


def write_bag(path: Path, state: np.ndarray) -> None:
    """One recording of stamped points."""
    from rosbags import rosbag1, rosbag2
    from rosbags.typesys import Stores, get_typestore

    old, kind = path.suffix == ".bag", "geometry_msgs/msg/PointStamped"
    store = get_typestore(Stores.ROS1_NOETIC if old else Stores.LATEST)
    types: dict[str, Any] = dict(store.types)
    stamp, point = types["builtin_interfaces/msg/Time"](0, 0), types["geometry_msgs/msg/Point"](0.0, 0.0, 0.0)
    message = types[kind](types["std_msgs/msg/Header"](*[0] * old, stamp, "map"), point)
    serialize = store.serialize_ros1 if old else store.serialize_cdr
    plugin = rosbag2.StoragePlugin.MCAP if path.name == "mcap" else rosbag2.StoragePlugin.SQLITE3
    with rosbag1.Writer(path) if old else rosbag2.Writer(path, version=9, storage_plugin=plugin) as writer:
        connection = writer.add_connection("/point", kind, typestore=store)
        for second, (point.x, point.y) in enumerate(state, 1):
            stamp.sec = second
            writer.write(connection, second * 10**9, serialize(message, kind))


def write_walks(folder: Path, rows: int, names: set[str]) -> None:
    """Planar random walks with unit steps."""
    episode, step = np.divmod(np.arange(rows), EPISODE_STEPS)
    moves = np.random.default_rng(0).normal(size=(2, rows))
    walks = pl.DataFrame({"episode": episode, "time": step, "x": moves[0], "y": moves[1]})
    walks = walks.with_columns(pl.col("x", "y").cum_sum().over("episode").round(4))
    (folder / "model.py").write_text(MODEL)
    walks.write_csv(folder / "walks.csv")
    walks.write_parquet(folder / "walks.parquet")
    if "walks.txt" in names:
        walks.sort("time", "episode").write_csv(folder / "walks.txt", separator=" ", include_header=False)
    if "dated.csv" in names:
        dated = walks.with_columns(time=pl.from_epoch(pl.col("time") + 1_700_000_000))
        dated.sample(fraction=1, shuffle=True, seed=0).write_csv(folder / "dated.csv")
    if "episodes" in names:
        (folder / "episodes").mkdir()
        for number, part in enumerate(walks.drop("episode").iter_slices(EPISODE_STEPS)):
            part.write_csv(folder / "episodes" / f"{number}.csv")
    if "walks.xlsx" in names:
        walks.write_excel(folder / "walks.xlsx")
    for name in names & {"walks.npz", "flat.hdf5", "groups.hdf5", "walks.zarr"}:
        write_arrays(folder / name, walks["x", "y"].to_numpy(order="c"))
    for name in names & {"walks.bag", "sqlite", "mcap/mcap.mcap"}:
        write_bag(folder / name.partition("/")[0], walks["x", "y"].to_numpy())


def measure(folder: Path, name: str, options: str) -> list[Any]:
    """The deadline, CPU seconds and peak megabytes of one run, from start-up to the saved plot."""
    command = [sys.executable, "-m", "sensegym", "certify", name, *options.split(), "--json"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, _, usage = os.wait4(process.pid, 0)
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return [json.loads(output)["deadline"], f"{usage.ru_utime + usage.ru_stime:.1f}", round(megabytes)]


def main(rows: tuple[int, ...] = (1_000_000, 10_000_000), cases: tuple[str, ...] = tuple(CASES)) -> None:
    results = []
    for count in rows:
        fitting = [case for case in cases if case != "xlsx" or count <= SHEET_ROWS]
        with tempfile.TemporaryDirectory() as scratch:
            # A child's peak memory starts from its parent's, so the data is made elsewhere.
            arguments = (Path(scratch), count, {CASES[case][0] for case in fitting})
            writer = multiprocessing.get_context("spawn").Process(target=write_walks, args=arguments)
            writer.start()
            writer.join()
            for case in progress(fitting, f"{count:,} rows"):
                results.append([case, f"{count:,}", *measure(Path(scratch), *CASES[case])])
    emit(
        False,
        None,
        Table("sensegym certify", ["input", "rows", "deadline", "CPU seconds", "peak MB"], results),
    )


if __name__ == "__main__":
    tyro.cli(main)
