import json
import re
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import SenseGymError
from sensegym.datasets import trajectories
from sensegym.datasets.choices import Choices
from sensegym.datasets.sources import read_trajectories

LENGTHS = [12, 9, 14]
ENDS = np.cumsum(LENGTHS).tolist()
IDS = np.repeat([1, 2, 10], LENGTHS)
STEPS = np.concatenate([np.arange(length) for length in LENGTHS])
POINTS = (np.random.default_rng(0).normal(size=(len(IDS), 2)).cumsum(0) + 20 * IDS[:, None]).round(4)
FRAME = pl.DataFrame({"episode": IDS, "time": STEPS / 2, "x": POINTS[:, 0], "y": POINTS[:, 1]})
CLEAN = FRAME.write_csv()
HEADER, BODY = CLEAN.split("\n", 1)
FIFTH_LINE = CLEAN.splitlines()[4]


def read(source, **choices):
    return read_trajectories(source, Choices.of(*map(choices.get, vars(Choices()))), with_actions=True)


def assert_clean(data):
    np.testing.assert_array_equal(data.values, POINTS)
    assert data.ends.tolist() == ENDS


def notes(data):
    return " ".join(data.reading.notes)


@pytest.fixture
def saved(tmp_path):
    def save(text):
        (tmp_path / "walks [1].csv").write_bytes(text.encode())
        return tmp_path / "walks [1].csv"

    return save


def dated(form, start=datetime(2024, 3, 1, 23, 55)):
    times = [(start + timedelta(minutes=int(step))).strftime(form) for step in STEPS]
    return FRAME.with_columns(time=pl.Series(times)).write_csv()


SPELLINGS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "  \t ").replace("\n", " \n  "),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "spaced decimal comma": CLEAN.replace(",", " ").replace(".", ","),
    "padded": CLEAN.replace(",", ", "),
    "quoted": FRAME.write_csv(quote_style="always"),
    "capitals and units": "Track ID,TIME (s),X [m],Y [m]\n" + BODY,
    "title": "Walks, 2024,,\n,,,\n" + CLEAN,
    "comments": '# made by "me\n# 3 walks\n' + CLEAN.replace(FIFTH_LINE, "# pause, 1\n" + FIFTH_LINE),
    "commented header": "# walks\n# " + CLEAN.replace(",", " "),
    "units row": f"{HEADER}\n-,s,m,m\n{BODY}",
    "empty rows": CLEAN.replace(FIFTH_LINE, "\n  \n,,,\n" + FIFTH_LINE) + "\n,,,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row index": FRAME.with_row_index("").write_csv(),
    "row id": FRAME.rename({"episode": "agent"}).with_row_index("id").write_csv(),
    "bookkeeping": FRAME.with_columns(frame=STEPS, reward=1.5, remark=pl.lit("a, b")).write_csv(),
    "named episodes": FRAME.with_columns(episode=pl.format("run {}", "episode")).write_csv(),
    "hard spaces": re.sub(r"\n(\d+),", r"\nrun \1,", CLEAN).replace("run 1", "run\xa01", 1),
    "quoted line ends": FRAME.select(pl.lit("a\nb").alias("remark"), pl.all()).write_csv(),
    "frame ids": CLEAN.replace("episode,time", "ped_id,frame_id"),
    "float ids": CLEAN.replace("\n1,0.0", "\n1.0,0.0"),
    "time starts again": FRAME.drop("episode").write_csv(),
    "end flags": FRAME.drop("episode", "time").with_columns(done=np.roll(STEPS == 0, -1)).write_csv(),
    "start flags": FRAME.drop("episode").with_columns(time=np.arange(35), is_first=STEPS == 0).write_csv(),
    "flags, interleaved": FRAME.rename({"episode": "env"})
    .with_columns(done=np.roll(STEPS == 0, -1))
    .sort("time")
    .write_csv(),
    "second clock": FRAME.with_columns(wall_clock=1e9 + STEPS / 2).write_csv(),
    "typeset minus": FRAME.with_columns(pl.col("time") - 2).write_csv().replace("-", "\N{MINUS SIGN}"),
    "a list in a cell": FRAME.with_columns(spread=pl.lit("[0.1, 0.2]")).write_csv(),
    "next observations": FRAME.with_columns(next_x=pl.col("x") + 1, next_y=pl.col("y")).write_csv(),
    "comment names too many": "# episode time x y sx sy\n" + BODY.replace(",", " "),
    "seconds and nanoseconds": FRAME.drop("time")
    .with_columns(sec=STEPS // 4, nanosec=STEPS % 4 * 250_000_000)
    .write_csv(),
    "seconds and nanos": FRAME.drop("time")
    .with_columns(arm_time_seconds=STEPS // 4, arm_time_nanos=STEPS % 4 * 250_000_000)
    .write_csv(),
    "rostopic echo": FRAME.select(
        "episode",
        pl.Series("%time", STEPS**3),
        pl.Series("field.header.seq", STEPS + 7),
        pl.Series("field.header.stamp", 10**18 + STEPS * 10**8),
        pl.lit("map").alias("field.header.frame_id"),
        pl.col("x", "y").name.prefix("field.point."),
    ).write_csv(),
    "one robot, end flags": FRAME.drop("episode", "time")
    .with_columns(robot_id=pl.lit("r1"), done=np.roll(STEPS == 0, -1))
    .write_csv(),
    "zone in hours": dated("%Y-%m-%d %H:%M:%S+00"),
    "no time": FRAME.drop("time").write_csv(),
    "iso dates": dated("%Y-%m-%dT%H:%M:%S.%fZ"),
    "zoned dates": dated("%Y-%m-%d %H:%M:%S+02:00"),
    "german dates": dated("%d.%m.%Y %H:%M"),
    "us dates": dated("%m/%d/%Y %I:%M:%S %p", datetime(2024, 3, 12, 23, 55)),
    "harmless day order": dated("%d/%m/%y %H:%M", datetime(2024, 3, 1)),
    "month names": dated("%b %d, %Y %H:%M"),
    "time of day": dated("%H:%M:%S,%f", datetime(2024, 3, 1)),
    "date beside time": dated("%Y-%m-%d@%H:%M").replace("@", ",").replace("time", "Date,Time"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_clean_result(saved, name):
    assert_clean(read(saved(SPELLINGS[name])))


@given(st.permutations(range(len(IDS))))
def test_row_order_does_not_matter(order):
    assert_clean(read(FRAME[order]))


def test_flags_of_any_kind_end_episodes_unless_declined():
    last = np.arange(1, len(IDS) + 1)
    arrays = {"obs": POINTS, "terminals": np.isin(last, [11, 12]), "timeouts": 1.0 * (last == 21)}
    assert_clean(read(arrays))
    assert read(arrays, episode="None").ends.tolist() == [35]


def test_a_reused_id_is_named():
    assert "resumes after other rows, as at the table, row 22" in notes(
        read(FRAME.drop("time").with_columns(episode=IDS % 9))
    )
    assert "resumes" not in notes(read(FRAME.drop("time")))


def test_arrays_that_could_be_read_two_ways_are_refused():
    with pytest.raises(SenseGymError, match="one episode's rows or many"):
        read(POINTS.tolist())
    with pytest.raises(SenseGymError, match="per row or per column"):
        read({"x": POINTS[:, 0].reshape(5, 7), "y": POINTS[:, 1].reshape(5, 7)})
    np.testing.assert_array_equal(read([[POINTS, -POINTS]]).actions, -POINTS)


def test_columns_are_chosen_by_name_or_number(saved):
    assert_clean(read(saved(BODY), episode=1, time="2", columns=["3", "4"]))
    assert_clean(read(saved("Lauf,Zeit,a,b\n" + BODY), columns="A,B", episode="lauf", time="zeit"))
    paired = FRAME.with_columns(scene_id=IDS // 10, agent_id=IDS % 9).drop("episode")
    assert_clean(read(paired, episode=["scene_id", "agent_id"]))
    with pytest.raises(SenseGymError, match="scene_id, agent_id could each"):
        read(paired)


REFUSALS = {
    "most steps are missing": FRAME.with_columns(time=STEPS + 1e12 * (STEPS > 12)).write_csv(),
    "is empty": "",
    "no rows of numbers": HEADER,
    "not a table in UTF-8": "\0".join(CLEAN),
    "line 5: 'about 3' in column 'x' is not a number": CLEAN.replace(FIFTH_LINE, "1,1.5,about 3,0"),
    "line 5 has more fields": CLEAN.replace(FIFTH_LINE, FIFTH_LINE + ",5"),
    "decimal commas in a comma-separated": CLEAN.replace(".", ","),
    "decimals or thousands": "x\ty\n1,234\t5\n2,345\t6\n",
    "a point, among decimal commas": "x;y\n1,5;5\n2.345;6\n",
    "'1 mm' in column 'depth'": "depth\tnote\n0.5\ta\n1 mm\tb\n0.7\tc\n",
    "day or the month first": dated("%d/%m/%Y %H:%M"),
    "repeated timestamp": FRAME.drop("episode").sort("time").write_csv(),
    "are uneven": FRAME.with_columns(time=2.0**STEPS).write_csv(),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_doubtful_files_are_refused_with_the_cause(saved, message):
    with pytest.raises(SenseGymError, match=re.escape(message)):
        read(saved(REFUSALS[message]))


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("", "1 gap in time.*line 6"),
        ("1,1.5,,0", "Missing.* x in 1 row.*line 5"),
        ("1,1.5,inf,n/a", "Missing.* x, y in 1 row"),
        ("1,,3,0", "Missing.* time in 1 row"),
        (",1.5,3,0", "Missing.* episode in 1 row"),
        (FIFTH_LINE + "\n1,1.5,3,0", "Repeated timestamps in 1 row.*line 6.*disagree"),
    ],
)
def test_a_hole_is_named_and_keeps_its_step(saved, line, note):
    data = read(saved(CLEAN.replace(FIFTH_LINE, line)))
    np.testing.assert_array_equal(data.values[~data.missing], np.delete(POINTS, 3, axis=0))
    assert (data.ends.tolist(), np.flatnonzero(data.missing).tolist()) == (ENDS, [3])
    assert re.search(note, notes(data))


@pytest.mark.parametrize("values", ["inf,3", "NaN,NaN", ",", "about 2,3", "two,three"])
def test_a_faulty_first_row_is_not_a_header(saved, values):
    header, first, *rest = dated("%Y-%m-%d %H:%M").replace("\n1,", "\nrun1,").splitlines()
    try:
        outcome = notes(read(saved("\n".join([header, f"{first.rsplit(',', 2)[0]},{values}", *rest]))))
    except SenseGymError as error:
        outcome = str(error)
    assert re.search("Missing.*line 2|line 2.*not a number", outcome)


@pytest.mark.parametrize("lost", [[], [50], [16, 17, 90]])
def test_late_rows_are_not_lost_rows(lost):
    times = np.arange(200.0)
    times[5::10] += 0.8
    times[120:128] = 127 + np.arange(8) / 100  # A stall, and then a burst.
    data = read({"time": np.delete(times, lost), "x": np.delete(np.arange(200.0), lost)})
    assert (len(data.values), len(data.missing.nonzero()[0])) == (200, len(lost))
    assert data.values[-1] == 199


def test_a_coarse_clock_does_not_hide_a_lost_row():
    times = np.delete(np.round(np.arange(200) * 100 / 60), 51)  # 60 Hz, in hundredths of a second.
    assert np.flatnonzero(read({"time": times, "x": np.arange(199.0)}).missing).tolist() == [51]


def test_advice_skips_sparse_columns_and_constant_ids():
    sparse = np.where(STEPS > 9, 1.0, np.nan)
    position = {"lat": POINTS[:, 0] / 9, "lon": POINTS[:, 1] / 9, "alt": POINTS[:, 0]}
    for table, expected in [
        (position | {"delta_alt": -POINTS[:, 0], "terrain_alt": sparse}, ("lat", "lon", "alt")),
        (FRAME.with_columns(z=sparse, volts=STEPS), ("x", "y")),
    ]:
        with pytest.raises(SenseGymError) as question:
            read(table)
        assert question.value.answers[0]["columns"] == expected
    rows = np.arange(len(IDS))
    with pytest.raises(SenseGymError, match=r"Pass --time tick$"):
        read({"camera": 0 * rows, "x": POINTS[:, 0], "time": rows // 9, "tick": rows}, columns="x")


def test_copies_are_named():
    data = read(pl.concat([FRAME, FRAME[3]]))
    assert_clean(data)
    assert "Repeated timestamps in 1 row" in notes(data)
    assert read([POINTS] * 3).originals.tolist() == [0, 0, 0]
    assert read({"run": [1, 1, 1, 2, 2, 2], "x": [0, 1, 2, 1, 0, 2]}).originals.tolist() == [0, 1]
    repeated = pl.concat([FRAME, FRAME[:12].with_columns(episode=IDS[:12] * 7)])
    assert read(repeated).originals.tolist() == [0, 1, 0, 3]


@pytest.mark.parametrize("turn", [2 * np.pi, 360])
def test_angles_wrap_only_where_named_or_declared(turn):
    angle = np.arange(100) * 0.03 * turn % turn
    assert read({"heading": angle}).metric.periods == {0: turn}
    assert read({"a": angle}, angles="a").metric.periods == {0: turn}
    assert read({"a": angle}, columns="a").metric.periods == {}
    assert "name it in --angles" in notes(read({"a": angle}, columns="a"))


def test_arrays_and_parquet(tmp_path):
    path = tmp_path / "walks.npz"
    for arrays in (
        FRAME.to_dict(),
        {"state": POINTS, "action": -POINTS, "episode_ends": ENDS, "dt": 0.1},
        {"markers": POINTS[:, None], "episode": IDS},
        {"obs": [np.resize(POINTS[number == IDS], (14, 2)) for number in (1, 2, 10)], "lengths": LENGTHS},
        {f"run{number}": POINTS[number == IDS] for number in (10, 2, 1)},
    ):
        np.savez(path, **arrays)
        assert_clean(read(path))
    np.savez(path, obs=POINTS.reshape(5, 7, 2), actions=np.ones((5, 6)))
    assert (read(path).ends.tolist(), read(path).actions.shape) == ([7, 14, 21, 28, 35], (35, 1))
    with pytest.raises(SenseGymError, match="y has 35 rows, where the others have 34"):
        read({"x": POINTS[1:, 0], "y": POINTS[:, 1]})
    np.savez(path, state=np.array([{}]))
    with pytest.raises(SenseGymError, match="pickled"):
        read(path)
    FRAME.write_parquet(tmp_path / "walks.parquet")
    assert_clean(read(tmp_path / "walks.parquet"))
    with pytest.raises(SenseGymError, match="cannot be read"):
        read(path.rename(tmp_path / "broken.parquet"))


def test_a_folder_has_an_episode_per_file(tmp_path):
    first, second, third = FRAME.partition_by("episode", include_key=False)
    first.write_csv(tmp_path / "run1.csv")
    second.write_csv(tmp_path / "run2.csv")
    third[:, [2, 1, 0]].rename(str.upper).write_csv(tmp_path / "run10.csv", separator=";")
    (tmp_path / "README.txt").write_text("Walks")
    assert_clean(read(tmp_path))
    (tmp_path / "run2.csv").write_text("time,x,y\n0,1,2\n1,two,3\n")
    with pytest.raises(SenseGymError, match=r"run2\.csv, line 3: 'two'"):
        read(tmp_path)
    second.drop("y").write_csv(tmp_path / "run2.csv")
    with pytest.raises(SenseGymError, match=r"run2\.csv lacks the column 'y'"):
        read(tmp_path)


def test_a_lerobot_episode_may_span_files(tmp_path):
    (tmp_path / "meta").mkdir()
    (tmp_path / "data").mkdir()
    features = {"observation.state": {"names": {"motors": ["hip", "knee"]}}}
    (tmp_path / "meta" / "info.json").write_text(json.dumps({"features": features}))
    columns = {"action": (-POINTS).tolist(), "observation.state": POINTS.tolist(), "timestamp": STEPS / 30}
    frame = pl.DataFrame(columns | {"episode_index": IDS, "task_index": IDS * 0}).with_row_index()
    for number, part in enumerate(frame.iter_slices(20)):
        part.write_parquet(tmp_path / "data" / f"file-{number}.parquet")
    data = read(tmp_path)
    assert_clean(data)
    assert data.reading.columns == ["hip", "knee"]
    np.testing.assert_array_equal(data.actions, -POINTS)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_NUMBERS", "MAX_BYTES"])
def test_input_past_a_limit_is_refused(saved, monkeypatch, limit):
    monkeypatch.setattr(trajectories, limit, 30)
    with pytest.raises(SenseGymError, match="limit"):
        read(saved(CLEAN))
