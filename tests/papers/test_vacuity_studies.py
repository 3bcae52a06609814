import json

import numpy as np
import pytest
from scipy.stats import beta, norm

from eval.studies.vacuity_bounds import compute_position_widths, measure_contact_blindness
from sensegym.auditing import closed_loop, offline
from sensegym.auditing.interface import audited_model
from sensegym.bundled import ROOT, import_file
from sensegym.papers import run_study
from sensegym.papers.running import save_plot


def test_oracle_planner(tmp_path, monkeypatch):
    monkeypatch.setattr(closed_loop, "STEP_LIMIT", 120)
    findings = run_study("oracle-planner", seed=100, quick=True)
    rows = {row["cost"]: row for row in findings.to_dict()["tables"][0]["rows"]}
    assert (rows["pose"]["successes"], rows["random actions"]["successes"]) == (2, 0)
    assert rows["random actions"]["upper 95"] == pytest.approx(beta.ppf(0.95, 1, 2))
    save_plot(findings, tmp_path / "plot.png")


def test_rank_sweep(tmp_path):
    pytest.importorskip("torch")
    findings = run_study("rank-sweep", seed=100, quick=True)
    *models, truth = json.loads(json.dumps(findings.to_dict(), allow_nan=False))["tables"][0]["rows"]
    assert [row["rank"] for row in models] == [0, 8, 16, 32, 64, 128, 16, 64, 16, 64]
    assert len({row["selectivity"] for row in models}) == 10
    assert all(row["corner floor"] > row["floor"] for row in models)
    assert truth["by pusher"] > 100 > 2 > max(row["by pusher"] for row in models)
    save_plot(findings, tmp_path / "plot.png")


def test_wilcoxon_finds_a_gain_that_all_eight_seeds_share():
    values = np.tile(np.arange(1.0, 9), (10, 1)) * (-1) ** np.arange(8)
    values[0], values[[1, 6]] = 0, np.arange(1.0, 9) ** 4  # Too skewed for a t-test.
    p_values = import_file(ROOT / "eval/studies/rank_sweep.py").against_uncoupled(values)
    assert p_values[[0, 5]] == pytest.approx([5 * 2 / 2**8, 4 * 2 / 2**8])
    assert np.delete(p_values, [0, 5]).min() > 0.5


def test_the_proxy_width_understates_an_error_that_grows_steadily():
    episode, start = np.indices((40, 185)).reshape(2, -1)
    generator = np.random.default_rng(100)
    drift = generator.normal(size=(len(start), 1, 1)) * np.arange(17)[:, None] * [1, 0, 0]
    widths = compute_position_widths(offline.Windows(episode, start, {}, drift, 0 * drift, {}), generator)
    for steps in (4, 8, 16):
        expected = norm.ppf(0.95) * np.array([steps**0.5, steps])
        assert [widths[f"proxy {steps}"], widths[f"measured {steps}"]] == pytest.approx(expected, rel=0.03)
    assert [widths["random"], widths["chronological"]] == pytest.approx([0.9, 0.9], abs=0.02)


class Blind:
    """Its latent is the pusher's position, and it has the T lie in one place."""

    obs_type, batched = "state", True

    def encode(self, obs):
        return obs["agent_pos"]

    def predict(self, latents, actions):
        return latents

    def decode(self, latents):
        return np.zeros((len(latents), 3))


def test_theorem_7_bounds_a_blind_latent_by_half_the_value_gap():
    corpus = {
        "pushed": np.array([[True, False, False, False]]),
        "action": np.zeros((1, 4, 2)),
        "agent_vel": np.zeros((1, 5, 2)),
        "agent_pos": np.array([[(x, 0.0) for x in (0, 0, 3, 9, 0)]]),
        "block_pose": np.array([[(256 + shift, 256, np.pi / 4) for shift in (0, 10, 50, 80, 0)]]),
    }
    terms = measure_contact_blindness(audited_model(Blind()), corpus)
    assert [terms[key] for key in ("G", "delta", "L", "bound")] == pytest.approx([40, 3, 0, 20])


def test_vacuity_bounds(tmp_path):
    pytest.importorskip("torch")
    findings = run_study("vacuity-bounds", seed=100, quick=True)
    assert [claim.verdict for claim in findings.claims if "vacuous at" in claim.what] == ["holds"] * 6
    assert [row["rank"] for row in findings.to_dict()["tables"][1]["rows"]] == [0, 64, 128]
    save_plot(findings, tmp_path / "plot.png")
