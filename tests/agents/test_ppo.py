import shutil

import numpy as np
import pytest

import sensegym
from sensegym.bundled import ROOT, import_file
from sensegym.core.seeds import Split, split_of
from sensegym.evaluation.protocol import load_protocol
from sensegym.traces.format import Traces

PUSHT = "SenseGym/PushT-Coast-v0"
FEW = {"episodes": 200, "calibration_episodes": 64, "seed": 100}


def score(scheduler, task, budget, **settings):
    options = FEW | {"episodes": 80} if task in load_protocol().slow else FEW
    return sensegym.evaluate(scheduler, task, budget, env_kwargs=settings, **options).weighted_icv


@pytest.mark.parametrize("cell", load_protocol().cells[1::3], ids=lambda cell: cell.env)
def test_each_ranked_task_has_a_network_far_ahead_of_uniform(cell):
    policy = sensegym.calibrate("ppo", cell.env, cell.budget, episodes=8, seed=100)
    assert f"SenseGym/{policy.scheduler.name}" == cell.env
    assert score("ppo", cell.env, cell.budget) < 0.6 * score("uniform", cell.env, cell.budget)


def test_it_at_least_halves_uniforms_score_on_pusht():
    assert score("ppo", PUSHT, 0.1) <= score("uniform", PUSHT, 0.1) / 2


def test_the_general_network_alone_beats_uniform(tmp_path):
    shutil.copy(ROOT / "agents/weights/ppo/general.npz", tmp_path)
    general = sensegym.make_scheduler("ppo", weights=tmp_path)
    assert score(general, PUSHT, 0.1) < 0.75 * score("uniform", PUSHT, 0.1)


@pytest.mark.parametrize(
    "settings", [{"risky_share": 0.0}, {"cue_separation": 0.0, "noise": 0.25}, {"growth": 1.2}]
)
def test_under_changed_settings_it_does_not_trail_uniform(settings):
    ppo, uniform = (score(name, "SenseGym/Switch-Coast-v0", 0.1, **settings) for name in ("ppo", "uniform"))
    assert ppo <= 1.15 * uniform + 0.001


def test_where_only_age_matters_it_is_as_good_as_uniform():
    task = "SenseGym/Linear-Coast-v0"
    assert score("ppo", task, 0.05) < 1.1 * score("uniform", task, 0.05)


@pytest.mark.parametrize("unit", [1e-3, -500])
def test_it_uses_a_users_cue_in_any_unit_and_sign(unit, tmp_path):
    generator = np.random.default_rng(100)
    rates = generator.uniform(0.05, 0.3, 400 * 60)
    errors = rates[:, None] * np.abs(generator.normal(size=(len(rates), 40)).cumsum(axis=1))
    Traces(np.cumsum([60] * 400), errors, cue=unit * rates, tolerance=1).save(tmp_path / "traces.npz")
    ppo, uniform = (
        score(name, "SenseGym/Trace-Coast-v0", 0.1, path=tmp_path / "traces.npz")
        for name in ("ppo", "uniform")
    )
    assert ppo < 0.8 * uniform


def test_it_passes_the_leaderboards_checks():
    sensegym.check_scheduler("ppo")


@pytest.fixture
def training():
    pytest.importorskip("stable_baselines3")
    return import_file(ROOT / "agents/training/train_ppo.py")


def test_a_short_training_beats_uniform_and_plays_only_ordinary_seeds(training, tmp_path, monkeypatch):
    from sensegym.core.sensing import Sensing

    played, reset = [], Sensing.reset
    with monkeypatch.context() as patch:
        patch.setattr(Sensing, "reset", lambda *given: (played.append(given[2].copy()), reset(*given)))
        training.main(training.Settings(("Switch-Coast-v0",), frames=400_000, envs=320, out=tmp_path))
        training.main(training.Settings(("general",), frames=1, envs=15, out=tmp_path))
    assert set(split_of(np.concatenate(played))) == {Split.TRAIN}
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["Switch-Coast-v0.npz", "general.npz"]
    task, trained = "SenseGym/Switch-Coast-v0", sensegym.make_scheduler("ppo", weights=tmp_path)
    assert score(trained, task, 0.068) < 0.7 * score("uniform", task, 0.068)


def test_training_keeps_the_network_of_another_run_unless_told_to_replace_it(training, tmp_path):
    path = tmp_path / "VNJEPA-Coast-v0.npz"
    path.write_bytes(b"another run")
    arguments = {"networks": (path.stem,), "frames": 1, "envs": 5, "out": tmp_path}
    with pytest.raises(sensegym.SenseGymError, match="--replace"):
        training.main(training.Settings(**arguments))
    assert path.read_bytes() == b"another run"
    training.main(training.Settings(**arguments, replace=True))
    assert len(sensegym.toolkit.load_network(path)["layers"]) == 3


def test_training_names_an_unknown_network(training):
    with pytest.raises(sensegym.SenseGymError, match=r"'PushT'.*PushT-Coast-v0"):
        training.main(training.Settings(("PushT",)))
