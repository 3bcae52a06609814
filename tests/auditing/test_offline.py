"""The offline measurements, on made-up windows whose answers have closed forms."""

import numpy as np
import pytest
from scipy.stats import norm

from sensegym.auditing import offline

EPISODES, STARTS = 40, 185


def windows(predicted_x, true_x, pushed):
    episode, start = np.indices((EPISODES, STARTS)).reshape(2, -1)
    predicted, true = (x[..., None] * [1.0, 0, 0] for x in (predicted_x, true_x))
    contact = np.tile(pushed[:, None], 16)
    return offline.Windows(episode, start, {}, predicted, true, {"pusher": contact})


def bands(made):
    rows = offline.conformal_bands(made, np.random.default_rng(100))
    return {(row["horizon"], row["method"], row["split"]): row for row in rows}


def test_selectivity_skill_and_floor():
    pushed = np.arange(EPISODES * STARTS) % 4 == 0
    steps = np.arange(17.0)
    made = windows(
        3 + np.where(pushed, 6, 2)[:, None] * steps, np.where(pushed, 8, 1)[:, None] * steps, pushed
    )
    figures = offline.contact_selectivity(made)["pusher"]
    assert (figures["model"]["selectivity"], figures["truth"]["selectivity"]) == (3, 8)
    assert (figures["contact_rate"], figures["contact_skill"], figures["free_skill"]) == (0.25, 0.75, 0)
    assert figures["corner_skill"] == pytest.approx(0.75)  # Nothing turns.
    assert offline.decoder_floor(made)["corner_median"] == 3
    assert offline.mode_errors(made)["misclassified"] == 0.75


def test_mondrian_widths_are_each_modes_gaussian_quantile():
    generator = np.random.default_rng(100)
    pushed = generator.random(EPISODES * STARTS) < 0.3
    predicted = 5 * pushed[:, None] * np.arange(17.0)
    drift = np.where(pushed, 10, 1) * generator.normal(size=len(pushed))
    found = bands(windows(predicted, predicted + drift[:, None] * np.arange(17), pushed))
    mondrian, split = found[16, "mondrian", "random"], found[16, "split", "random"]
    assert mondrian["horizon_weight"] == pytest.approx(16)
    assert mondrian["free_width"] == pytest.approx(16 * norm.ppf(0.95), rel=0.05)
    assert mondrian["contact_width"] == pytest.approx(160 * norm.ppf(0.95), rel=0.05)
    assert (mondrian["coverage"], mondrian["contact_coverage"]) == pytest.approx((0.9, 0.9), abs=0.02)
    assert (split["coverage"], split["contact_coverage"]) == pytest.approx((0.9, 1 - 0.1 / 0.3), abs=0.03)


def test_only_the_chronological_split_notices_errors_that_grow_late():
    late = np.arange(EPISODES * STARTS) % STARTS >= 100
    errors = (
        np.random.default_rng(100).normal(size=(len(late), 1)) * np.where(late, 2, 1)[:, None] * np.ones(17)
    )
    found = bands(windows(0 * errors, errors, late))
    assert found[4, "split", "random"]["coverage"] == pytest.approx(0.9, abs=0.02)
    expected = 2 * norm.cdf(norm.ppf(0.95) / 2) - 1
    assert found[4, "split", "chronological"]["coverage"] == pytest.approx(expected, abs=0.04)
