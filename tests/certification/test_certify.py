import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensegym
from sensegym import Clock, NoCertificateError, SenseGymError, certify, load_clock, record_traces
from sensegym.bundled import ROOT, import_file
from sensegym.certification.deadlines import clock_cost, clock_ratios, proved_deadline, with_violations
from sensegym.certification.windows import Part
from sensegym.cli.main import main
from sensegym.core.seeds import Split
from sensegym.datasets.trajectories import from_arrays
from sensegym.models.belief_world import TrackingConfig
from sensegym.stats.guarantee import guarantee
from sensegym.traces.coasts import ModelCoasts
from sensegym.traces.episodes import convert_log


def as_one_line(certificate):
    return " ".join(str(certificate).split())


def walks(episodes, steps=60, seed=100, spread=0.0):
    generator = np.random.default_rng(seed)
    scales = 0.1 * np.exp(spread * generator.normal(size=(episodes, 1, 1)))
    return (scales * generator.normal(size=(episodes, steps, 1))).cumsum(axis=1)


def lines(episodes, steps=40):
    return [np.arange(steps) + 0.5 * start for start in range(episodes)]


def run_clock(part, tolerance, deadline, history):
    return with_violations(clock_cost(part, deadline, history), clock_ratios(part, tolerance, [deadline])[0])


def part_of(episodes, model="hold"):
    coasts = ModelCoasts(TrackingConfig(model), convert_log(from_arrays(episodes)))
    return Part(coasts, coasts.firsts, coasts.ends, coasts.clusters)


def test_steady_motion_has_its_closed_form_deadline():
    certificate = certify(lines(50), 7.5)
    assert (certificate.deadline, certificate.held_out_icv, certificate.sensing_saved) == (7, 0, 7 / 8)
    assert certify(lines(50), 0.5).deadline == 0
    exact = certify(lines(50), 0.5, model="velocity")
    assert (exact.deadline, exact.sensing_saved) == (38, 1 - 3 / 40)
    assert "too short" in as_one_line(exact)


def test_an_error_that_heals_still_ends_the_deadline():
    assert certify([np.tile([0, 0, 0, 2.0], 10) + start for start in range(50)], 1).deadline == 0


@pytest.mark.parametrize(
    ("name", "count", "least_median"),
    [
        ("Gaussian walks", 120, 8),
        ("3% long and wild", 30, 0),
        ("10.5% wild, the rest still", 60, 0),
        ("12% short and wild", 60, 0),
        ("jumps lost by the tracker", 120, 1),
    ],
)
def test_the_guarantee_holds_and_is_not_vacuous(name, count, least_median):
    script = import_file(ROOT / "eval/certify_coverage.py")
    process = script.PROCESSES[name]
    risk, deadlines = script.true_risk(process, 2000), script.deadlines(process, count, repeats=40)
    assert sum(risk(deadline) > 0.1 for deadline in deadlines) <= 2
    assert len(deadlines) > 20
    assert np.median(deadlines) >= least_median


def test_thirty_episodes_certify_with_none_held_out():
    certificate = certify(lines(30), 7.5)
    assert (certificate.deadline, certificate.held_out_icv, certificate.sensing_saved) == (7, None, 7 / 8)
    assert "all 30 episodes were needed" in str(certificate)
    assert certificate.to_dict()["guarantee"] == guarantee(0.1, recorded=True)
    assert certificate.guarantee == guarantee(0.1, recorded=True)
    assert "at most 10% of their intervals violated" in as_one_line(certificate)
    assert "under the recorded actions" in as_one_line(certificate)


def test_trouble_at_the_start_of_episodes_is_caught_by_the_clock_itself():
    certificate = certify([np.append(0, np.full(199, 2.0)) + start for start in range(400)], 1)
    assert 0 < certificate.deadline < 22  # One interval in 200 / (deadline + 1) is violated.
    assert certificate.held_out_icv <= 0.1


@given(st.lists(st.integers(3, 30), min_size=1, max_size=5), st.integers(0, 12), st.sampled_from([1, 2]))
def test_the_score_is_what_a_ticking_clock_gets(lengths, deadline, history):
    episodes = [walks(1, length, seed)[0, :, 0] for seed, length in enumerate(lengths)]
    clock, violated, sizes, readings = Clock(deadline, history), [], [], 0
    for truth in episodes:
        clock.reset()
        readings += sum(clock.tick() for _ in truth)
        for start in range(history - 1, len(truth), deadline + 1):
            coast, speed = truth[start : start + deadline + 1], truth[start] - truth[start - history + 1]
            violated.append(np.abs(coast - coast[0] - speed * np.arange(len(coast))).max() > 0.2)
            sizes.append(len(coast))
    score = run_clock(part_of(episodes, ["hold", "velocity"][history - 1]), 0.2, deadline, history)
    assert (score.icv, score.sensing_saved) == pytest.approx((np.mean(violated), 1 - readings / sum(lengths)))
    assert score.weighted_icv == pytest.approx(np.average(violated, weights=sizes))


def test_deadlines_score_the_same_together_as_alone():
    part, deadlines = part_of(walks(9)), [1, 2, 5, 11, 70]
    alone = [clock_ratios(part, 0.2, [deadline])[0] for deadline in deadlines]
    np.testing.assert_array_equal(clock_ratios(part, 0.2, deadlines), alone)


def test_a_sample_of_intervals_is_unbiased():
    part = part_of([np.minimum(np.arange(43.0), 12) + start for start in range(2000)])
    (steps, intervals), *_ = clock_ratios(part, 1, [3], most=2)
    assert np.mean([*steps, *intervals], axis=1) == pytest.approx([12, 43, 3, 11], rel=0.05)


@pytest.mark.parametrize("shape", [(400, 400), (60, 3000)])
def test_cheap_looks_at_a_large_file_give_the_plain_answer(shape, monkeypatch):
    episodes = walks(*shape)
    quick = certify(episodes, 1).deadline
    monkeypatch.setattr("sensegym.certification.deadlines.LARGE_ROWS", np.inf)
    assert quick == certify(episodes, 1).deadline > 10


def test_the_first_failure_ends_the_search():
    """Period 3 puts a jump in one interval of 7, and period 4 meets each jump with a sense."""
    episodes = [2.0 * (np.arange(420) // 20) + start for start in range(400)]
    assert run_clock(part_of(episodes), 1, 3, 1).icv == 0
    assert proved_deadline(part_of(episodes), 1, 0.09, longest=3) == 1


def test_held_out_icv_is_what_the_evaluator_scores_and_never_informs_the_deadline(tmp_path):
    traces = record_traces("hold", walks(200), tmp_path / "t.npz", tolerance=0.5)
    certificate = certify(tmp_path / "t.npz")

    class Deadline(sensegym.Scheduler):
        threshold = certificate.deadline + 0.5

        def urgency(self, obs):
            return obs["age"][:, 0]

    result = sensegym.evaluate(Deadline, "SenseGym/Trace-Coast-v0", episodes=100, env_kwargs={"path": traces})
    assert result.icv > 0
    assert (certificate.held_out_icv, certificate.held_out_icv_u95) == pytest.approx(
        (result.icv, result.icv_u95)
    )
    traces.errors[np.repeat(traces.shards == Split.TEST, traces.lengths)] = 9
    spoiled = certify(traces)
    assert (spoiled.deadline, spoiled.certified, spoiled.guarantee) == (None, False, None)
    assert spoiled.held_out.deadline == certificate.deadline
    assert spoiled.held_out_icv > 0.8
    assert "refute" in str(spoiled)
    spoiled.save(tmp_path / "c.json")
    spoiled.plot(tmp_path / "c.png")
    for load in (spoiled.clock, lambda: load_clock(tmp_path / "c.json")):
        with pytest.raises(NoCertificateError, match="refute"):
            load()


def test_a_deadline_never_passes_the_recorded_horizon():
    certificate = certify(record_traces("hold", lines(80), horizon=5), 100)
    assert certificate.deadline == 5
    assert "5 steps only" in as_one_line(certificate)


@pytest.mark.parametrize("episodes", [1, 2, 29])
def test_too_few_episodes_give_an_estimate_and_no_clock(tmp_path, episodes):
    certificate = certify(lines(episodes, 400), 7.5)
    assert (certificate.deadline, certificate.held_out_icv, certificate.estimate.deadline) == (None, None, 7)
    assert "needs at least 30" in as_one_line(certificate)
    certificate.save(tmp_path / "c.json")
    with pytest.raises(NoCertificateError, match="online=True"):
        load_clock(tmp_path / "c.json")


@given(st.lists(st.lists(st.sampled_from([0.0, 1.0, np.nan]), max_size=7), min_size=1, max_size=3))
def test_tiny_inputs_give_a_result_or_a_message(episodes):
    try:
        outcome = json.dumps(certify(episodes, 0.5).to_dict(), allow_nan=False)
    except SenseGymError as error:
        outcome = str(error)
    assert '"deadline": null' in outcome or "no episode" in outcome


def test_angles_are_measured_the_short_way_round():
    table = {"run": np.repeat(np.arange(50), 100), "yaw": np.arange(5000) * 7.01 % 360}
    table["yaw"] = (table["yaw"] + 97 * table["run"]) % 360
    assert certify(table, 30).deadline == 4


def test_a_diverged_model_is_violated_and_named():
    certificate = certify(lines(50), 1, model=lambda belief, action: belief * np.nan)
    assert certificate.deadline == 0
    assert "NaN" in str(certificate)


def test_a_model_file_may_import_scipys_distance_and_is_told_of_absent_actions(tmp_path):
    path = tmp_path / "my.py"
    path.write_text("from scipy.spatial import distance\ndef predict(belief, action): return belief")
    assert certify(lines(50), 2.5, model=path).deadline == 2
    with pytest.raises(TypeError, match="--actions"):
        certify(lines(50), 2.5, model=lambda belief, action: belief + action)


@pytest.mark.parametrize("about", [{"history": "2"}, {"reading": "lidar"}, "lidar"])
def test_what_traces_say_of_themselves_is_checked(about):
    with pytest.raises(SenseGymError, match="the traces'"):
        certify(sensegym.Traces(np.array([9]), np.ones((9, 2)), about=about), 1)


def test_clock_files_are_checked(tmp_path):
    path = tmp_path / "c.json"
    certify(lines(50), 2.5).save(path)
    clock = load_clock(path)
    assert [clock.tick() for _ in range(5)] == [True, False, False, True, False]
    for text, message in [
        (path.read_text().replace('"version": 3', '"version": 4'), "upgrade"),
        ("[", "damaged"),
    ]:
        path.write_text(text)
        with pytest.raises(SenseGymError, match=message):
            load_clock(path)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pushes = np.random.default_rng(100).integers(1, 4, 1000)
    columns = {"id": np.arange(1000) // 20, "[b]$x$": (pushes.cumsum() - pushes) / 2, "action": pushes}
    columns["[b]$x$"] += 100 * columns["id"]
    pl.DataFrame(columns).write_csv("pushes.csv")
    return "pushes.csv"


def test_the_command_runs_a_model_file_and_prints_only_json(table, tmp_path, capsys):
    (tmp_path / "my.py").write_text("print('hello')\ndef predict(belief, action): return belief + action / 2")
    main(["certify", table, "--tolerance", "0.1", "--model", "my.py", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["deadline"], printed["episodes"], printed["held_out_icv"]) == (19, 50, 0)
    assert load_clock(printed["path"]).deadline == 19
    assert (tmp_path / printed["plot"]).read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="no column 'z'"):
        main(["certify", table, "--tolerance", "1", "--columns", "z"])


def test_the_command_replaces_no_other_certificate(table, tmp_path, capsys):
    def run(*arguments):
        main(["certify", *arguments, "--json"])
        printed = json.loads(capsys.readouterr().out)
        return printed["path"], printed["deadline"]

    (tmp_path / "b").mkdir()
    pl.read_csv(table).with_columns(pl.nth(1) / 3).write_csv(tmp_path / "b" / table)
    runs = [
        run(file, "--tolerance", limit) for file, limit in [(table, "4"), (f"b/{table}", "4"), (table, "6")]
    ]
    assert len({deadline for _, deadline in runs}) == 3
    assert run(table, "--tolerance", "4") == runs[0]
    assert [(path, load_clock(path).deadline) for path, _ in runs] == runs
    assert len(list((tmp_path / "runs").iterdir())) == 6


def test_the_command_prints_names_as_they_are_and_loads_no_compiler(table):
    script = (
        "import sys; from sensegym.cli.main import main;"
        f"main(['certify', '{table}', '--tolerance', '2']); assert 'numba' not in sys.modules"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "[b]$x$" in run.stdout


def test_real_recordings(real_data):
    path = real_data / "ucy_pedestrians" / "students003.txt"
    walkers = certify(path, 0.5, model="velocity", episode=2, time=1)
    rows = np.loadtxt(path)
    tracks = [rows[rows[:, 1] == track, 2:] for track in np.unique(rows[:, 1])]
    assert walkers.held_out == certify(tracks, 0.5, model="velocity").held_out
    assert (walkers.episodes, walkers.deadline > 0, walkers.held_out_icv_u95 < 0.15) == (434, True, True)
    arm = certify(real_data / "lerobot_so101", 10)
    assert (arm.episodes, arm.deadline, len(arm.reading.columns)) == (4, None, 6)
    camera = certify(real_data / "tum_rgbd" / "freiburg1_xyz-groundtruth.txt", 0.05, columns="tx,ty,tz")
    assert (camera.episodes, camera.deadline, camera.estimate.deadline > 0) == (1, None, True)
    assert "1 gap" in as_one_line(camera)
    flights = certify(
        real_data / "crazyflie_flights/flights.parquet", 0.1, columns="px,py,pz", episode="flight"
    )
    assert (flights.episodes, flights.deadline > 0) == (80, True)


def test_the_summary_fits_a_terminal_and_explains_a_sense_of_two_readings():
    paths = np.random.default_rng(0).normal(0, 0.01, (60, 100, 2)).cumsum(axis=1).cumsum(axis=1)
    certified, too_few = (certify(some, 1.0, model="velocity") for some in (paths, paths[:5]))
    assert max(map(len, f"{certified}\n{too_few}".splitlines())) <= 80
    assert f"Sense every {certified.deadline + 1} steps" in as_one_line(certified)
    saving = f"{certified.sensing_saved:.1%} of the sensor's readings. Each sense takes 2 readings"
    assert saving in as_one_line(certified)
