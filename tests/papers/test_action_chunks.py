import json

import pytest

from sensegym.bundled import import_file, named_files
from sensegym.papers import Setup
from sensegym.papers.running import FOLDER, save_plot

STUDY = import_file(named_files(FOLDER)["action-chunks"])


def test_a_fixed_horizon_gains_nothing_over_itself(monkeypatch):
    monkeypatch.setitem(STUDY.TRIGGERS, "uniform", 1)
    row = STUDY.compare_trigger(Setup(quick=True), "uniform", 0, 8, episodes=4)
    assert (row.call_ratio, row.gain) == pytest.approx((1, 0), abs=0.01)
    assert row.gain_low < 0 < row.gain_high


def test_the_study_matches_calls_and_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(STUDY, "TRIGGERS", {"random": 1})  # The others take seconds to tune.
    findings = STUDY.study(Setup(seed=9, quick=True))
    horizons, triggers = json.loads(json.dumps(findings.to_dict(), allow_nan=False))["tables"]
    assert len({(row["delay"], row["horizon"]) for row in horizons["rows"]}) == 6
    assert [row["call_ratio"] for row in triggers["rows"]] == pytest.approx([1], abs=0.01)
    save_plot(findings, tmp_path / "plot.png")
