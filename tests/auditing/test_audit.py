import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensegym
from sensegym.auditing import closed_loop, offline, online
from sensegym.auditing.audit import build_audit_tables
from sensegym.auditing.batching import alone, together
from sensegym.auditing.fast_pusht import FastTable
from sensegym.auditing.interface import audited_model
from sensegym.cli.main import main
from sensegym.pusht.geometry import pack_poses
from sensegym.report.tables import render_text
from sensegym.worldmodel.corpus import record_episode
from sensegym.worldmodel.latent import as_records
from sensegym.worldmodel.model import GatedModel
from sensegym.worldmodel.table import Table, stack

SMALL = {"episodes": 3, "seed": 100}
STILL = """
class model:
    obs_type = "state"
    batched = True
    def encode(self, obs): return obs["block_pose"]
    def predict(self, latents, actions): return latents
    def decode(self, latents): return latents
"""


@pytest.fixture
def still(tmp_path):
    (tmp_path / "still.py").write_text(STILL)
    return tmp_path / "still.py"


@pytest.fixture
def short_episodes(monkeypatch):
    monkeypatch.setattr(closed_loop, "STEP_LIMIT", 70)


@pytest.fixture(scope="module")
def shipped():
    return sensegym.audit(**SMALL)


def test_the_shipped_model_reads_pixels_and_solves_the_task(shipped):
    assert shipped.obs_type == "pixels"
    assert [name for name, premise in shipped.premises.items() if not premise.passed] in (
        [],
        ["P3"],
    )  # 3 episodes.
    assert shipped.premises["P1"].value < 2
    assert shipped.figures["closed_loop"]["successes"] == 3
    assert shipped.figures["oracle"]["lower_95"] == pytest.approx(0.05 ** (1 / 3))
    assert "n_contacts" in "".join(map(render_text, build_audit_tables(shipped)))


def test_printing_gives_the_verdicts(shipped):
    lines = str(shipped).splitlines()
    assert [line.split()[0] for line in lines if line.startswith("  P")] == list(shipped.premises)
    assert all(premise.what in str(shipped) for premise in shipped.premises.values())
    assert len(lines) < 35


def test_every_table_fits_100_columns(shipped):
    assert max(map(len, "".join(map(render_text, build_audit_tables(shipped))).splitlines())) <= 100


class Jolted(GatedModel):
    """It knows when the T is touched, and then moves it at random."""

    batched = True

    def __init__(self):
        super().__init__("state")
        self.generator = np.random.default_rng(100)

    def predict(self, latents, actions):
        after = super().predict(latents, actions)
        touched = (self.decode(after) != self.decode(latents)).any(axis=1, keepdims=True)
        jolts = self.generator.normal(0, (5, 5, 0.05), (len(latents), 3))
        as_records(after)["pose"] = pack_poses(self.decode(latents) + touched * jolts)
        return after


class Spun(Jolted):
    """It moves a touched T to the right place, at a random angle."""

    def predict(self, latents, actions):
        after = GatedModel.predict(self, latents, actions)
        poses = self.decode(after)
        poses[:, 2] += (poses != self.decode(latents)).any(axis=1) * self.generator.normal(size=len(poses))
        as_records(after)["pose"] = pack_poses(poses)
        return after


def untrained():
    model, generator = GatedModel("state"), np.random.default_rng(100)
    model.experts = tuple(
        tuple(np.float32(generator.uniform(-1, 1, layer.shape) / len(layer) ** 0.5) for layer in network)
        for network in model.experts
    )
    return model


@pytest.mark.parametrize(
    ("make", "real"),
    [(Jolted, False), (Spun, False), (untrained, False), (lambda: GatedModel("state"), True)],
)
def test_p2_and_p3_tell_a_null_model_from_a_real_one(shipped, make, real, monkeypatch):
    monkeypatch.setattr(closed_loop, "STEP_LIMIT", 30)
    model = audited_model(make())
    contact = offline.contact_selectivity(offline.held_out_windows(model, range(4), 100))
    plans = online.plan_band(online.run_trials(model, range(100, 108)), np.random.default_rng(100))
    granted = {"coverage": 0.9, "contact_coverage": 0.9}  # On so few episodes, coverage is noise.
    bands = [row | granted for row in shipped.figures["bands"]]
    figures = shipped.figures | {"contact": contact, "plan_band": plans | granted, "bands": bands}
    premises = replace(shipped, figures=figures).premises
    assert premises["P2"].value > 20  # The paper's figure cannot tell them apart.
    assert (premises["P2"].passed, premises["P3"].passed) == (real, real)


def test_p3_needs_coverage_on_the_plans_as_well_as_on_the_corpus(shipped):
    good = {"coverage": 0.9, "contact_coverage": 0.85, "contact_width": 99.0}
    bands = [row | good for row in shipped.figures["bands"]]
    for change in ({}, {"coverage": 0.86}, {"contact_coverage": 0.79}, {"contact_width": 101.0}):
        figures = shipped.figures | {"bands": bands, "plan_band": good | change}
        assert replace(shipped, figures=figures).premises["P3"].passed == (not change)


def test_theorem_3_counts_the_plans_own_cost_and_the_shift(shipped):
    for cost, vacuous in ((89.4, False), (89.6, True)):
        gate = shipped.figures["exploitability_gate"] | {
            "median_model_cost": cost,
            "gap_quantile": 10,
            "shift": 0.5,
        }
        assert (
            replace(shipped, figures=shipped.figures | {"exploitability_gate": gate}).guarantees[2].vacuous
            == vacuous
        )


@pytest.mark.usefixtures("short_episodes")
def test_a_model_in_which_nothing_moves_is_rejected(still, capsys):
    main(["audit", str(still), "--episodes", "3", "--seed", "100", "--json"])
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert len(re.findall(r"^Audit: [^:\n]+$", printed.err, re.MULTILINE)) == 5  # Without progress counts.
    assert all({"value", "threshold", "passed"} <= set(report[f"P{number}"]) for number in range(1, 7))
    assert [report[name]["passed"] for name in ("P1", "P2", "P3", "P5")] == [True, False, False, False]
    assert report["P2"]["value"] == 1
    assert report["P5"]["criterion"].endswith("solved (got 0%)")  # Its value alone would pass.
    assert report["figures"]["contact"]["pusher"]["contact_skill"] == 0
    assert report["guarantees"][0]["vacuous"]
    assert not report["passed"]


class Magnet:
    """It believes that the T drifts towards the target, touched or not."""

    obs_type = "state"
    batched = True

    def encode(self, obs):
        return obs["block_pose"]

    def predict(self, latents, actions):
        latents[:, :2] += 0.1 * (actions - latents[:, :2])
        return latents

    def decode(self, latents):
        return latents


def test_an_exploitable_model_fails_p6(shipped):
    recordings = [closed_loop.drive_oracle(Table(), seed) for seed in range(100, 103)]
    replay = online.replay_gap(audited_model(Magnet()), recordings, np.random.default_rng(100))
    assert replay["usual"]["lead"] > 5
    assert not replace(shipped, figures=shipped.figures | {"replay": replay}).premises["P6"].passed


@pytest.mark.usefixtures("short_episodes")
def test_a_model_that_goes_wrong_after_calibration_violates_the_gate(monkeypatch):
    model, run_trials = GatedModel("state"), online.run_trials

    def spoil_afterwards(*arguments):
        trials = run_trials(*arguments)
        push, wall = model.experts
        model.experts = ((*push[:-1], 0.5 * push[-1]), wall)
        return trials

    monkeypatch.setattr(online, "run_trials", spoil_afterwards)
    gate = online.gated_loop(audited_model(model), range(100, 103), range(103, 106), 15)["certificate_gate"]
    assert gate["violations"] > 0.1 + gate["decoder_slack"]


@pytest.mark.usefixtures("short_episodes")
def test_under_a_closed_gate_the_pusher_stays_put():
    pilot = closed_loop.Pilot(audited_model(GatedModel("state")), widest=1e-6, seed=100)
    episode = alone(closed_loop.driving(Table(), 101, pilot.deciding))
    assert not any(plan.executed for plan in pilot.plans)
    assert np.ptp(episode.actions, axis=0).max() == 0


def test_a_branch_along_the_recorded_actions_is_the_recording():
    episode = closed_loop.drive_oracle(Table(), 100)
    for start in range(0, len(episode.actions) - 3, 4):
        poses, pushed = closed_loop.branch(FastTable(), episode, start, episode.actions[start : start + 3])
        assert np.array_equal(poses, episode.poses[start : start + 4])
        assert pushed or np.allclose(poses[1], poses[-1])
    assert closed_loop.branch(FastTable(), episode, 0, episode.actions)[1]
    assert not closed_loop.branch(FastTable(), episode, 0, episode.actions[:0])[1]


def test_the_fast_table_is_gym_pusht_to_the_bit():
    fast, real = (record_episode(kind(pixels=True), 3, 100) for kind in (FastTable, Table))
    assert real["pushed"].any()
    assert all(np.array_equal(fast[key], real[key]) for key in real)
    for seed in range(100, 104):
        episode = closed_loop.drive_oracle(Table(), seed)
        assert episode.solved
        assert np.array_equal(closed_loop.drive_oracle(FastTable(), seed).poses, episode.poses)
    table = Table(pixels=True)
    last = [table.reset(seed), *map(table.step, episode.actions[:30])][-1]
    replayed = FastTable(pixels=True).replay(seed, episode.actions[:30])
    assert all(np.array_equal(replayed[key], last[key]) for key in last)


@given(st.lists(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2)), max_size=4)), st.integers(1, 5))
def test_jobs_get_together_what_they_get_alone(shapes, lanes):
    def job(number):
        answers = []
        for shape in shapes[number]:
            answers.append((yield np.negative, np.full(shape, number + len(answers))).tolist())
        return answers

    expected = {number: alone(job(number)) for number in range(len(shapes))}
    assert dict(together(map(job, range(len(shapes))), lanes)) == expected


def test_a_pixel_model_is_not_shown_the_pose():
    class Spy(Magnet):
        obs_type = "pixels"

        def encode(self, obs):
            raise sensegym.SenseGymError(" ".join(sorted(obs)))

    with pytest.raises(sensegym.SenseGymError, match=r"^agent_pos agent_vel pixels\n"):
        sensegym.audit(Spy, **SMALL)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("encode", lambda obs: obs["block_pose"][:1], r"got 185 rows, and returned shape \(1, 3\)"),
        ("encode", lambda obs: obs, "encode must return an array of numbers"),
        ("predict", lambda latents, actions: (latents, actions), "predict.* must return arrays"),
        ("predict", lambda latents, actions: actions, r"predict.* must return shape \(185, 3\)"),
        ("predict", lambda latents, actions: latents * np.nan, "predict returned NaN"),
        ("decode", lambda latents: latents[:, :2], "decode must return shape"),
        ("decode", None, "lacks decode"),
        ("radius", lambda paths: np.zeros(len(paths)), "radius must be positive"),
        ("obs_type", "sound", "unknown obs_type"),
    ],
)
def test_a_broken_model_is_told_what_is_wrong(name, value, message):
    model = Magnet()
    model.batched = True
    setattr(model, name, value)
    with pytest.raises(sensegym.SenseGymError, match=message):
        sensegym.audit(model, **SMALL)


@pytest.mark.parametrize(
    ("name", "value", "error_type", "note"),
    [
        ("obs_type", "pixels", KeyError, "given agent_pos, agent_vel, pixels as its obs_type"),
        ("predict", lambda latents: latents, TypeError, r"predict\(belief, action\)"),
    ],
)
def test_an_exception_of_the_model_keeps_its_type_and_names_the_call(name, value, error_type, note):
    model = Magnet()
    setattr(model, name, value)
    with pytest.raises(error_type, match=note):
        sensegym.audit(model, **SMALL)


def test_a_model_may_import_its_neighbours_and_have_a_radius_that_is_no_head(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "neighbour_of_a_model.py").write_text(STILL + "    radius = 15.0")
    (tmp_path / "mine.py").write_text("from neighbour_of_a_model import model")
    assert not audited_model(tmp_path / "mine.py").has_head


def test_bad_arguments_are_named(still, tmp_path):
    (tmp_path / "needy.py").write_text(STILL + "    def __init__(self, checkpoint): pass")
    (tmp_path / "empty.py").write_text("")
    for arguments, message in [
        (["--episodes", "2"], "at least 3"),
        (["--tolerance", "0"], "tolerance must be"),
        ([str(tmp_path / "empty.py")], "may define `model`"),
        ([str(tmp_path / "absent")], "does not exist"),
        ([str(tmp_path / "absent"), "--obs-type", "state"], "does not exist"),
        ([str(tmp_path)], "predictor.npz is not a file"),
        ([str(still), "--obs-type", "state"], "declares `obs_type`"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["audit", *arguments])
    with pytest.raises(TypeError, match="You may pass an instance"):
        main(["audit", str(tmp_path / "needy.py")])
    assert audited_model(None, "state").obs_type == "state"


def test_the_audit_loads_no_torch():
    script = "import sys, sensegym; sensegym.audit; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_written_for_single_rows_and_an_ensemble_are_audited_as_the_batched_one_is():
    class OneRow:
        obs_type = "state"

        def encode(self, obs):
            x, y, angle = obs["block_pose"]
            return np.array([x, y, angle])

        def predict(self, latent, action):
            return latent + np.array([action[0] - action[1], 0, 0]) / 100

        def decode(self, latent):
            return latent

    readings = stack([Table().reset(seed) for seed in range(4)])
    actions = np.random.default_rng(0).uniform(0, 512, (4, 5, 2))
    expected = readings["block_pose"][:, 0] - np.diff(actions).sum(axis=(1, 2)) / 100
    for model in map(audited_model, (OneRow, sensegym.Ensemble([OneRow, OneRow]))):
        poses = model.decode(model.roll_out(model.encode(readings), actions))
        assert poses[:, -1, 0] == pytest.approx(expected)
