"""A comparison ties as the leaderboard does, and its table fits a terminal."""

from dataclasses import replace

import numpy as np
import pytest

import sensegym
from sensegym.core.records import Episodes


@pytest.fixture(scope="module")
def result():
    played = sensegym.evaluate("uniform", "SenseGym/Switch-Coast-v0", 0.1, episodes=2, seed=101)

    def made(name, share=0.1, gain=0.0, **fields):
        """Twenty equal episodes, so that any difference is significant."""
        seeds, ones = np.arange(20), np.ones(20)
        totals = {"violated_interval_steps": share * ones, "steps": ones}
        episodes = Episodes(seeds, seeds, totals, {"return": np.column_stack([gain * ones, ones])})
        figures = {"weighted_icv": share, "outcomes": {"return": gain}, "per_episode": episodes}
        return replace(played, scheduler=name, **figures, **fields)

    return made


def ranks(results, metric=None):
    comparison = sensegym.Comparison(results, metric)
    return [comparison.rank(each.scheduler) for each in results]


@pytest.mark.parametrize("shares", [(0.2, 0.201, 0.21), (0.0001, 0.00015, 0.001)])
def test_shares_within_a_percent_tie_however_significant(result, shares):
    assert ranks([result(name, share) for name, share in zip("abc", shares, strict=True)]) == [1, 1, 3]


@pytest.mark.parametrize("gains", [(100, 99.5, 90), (-100, -100.5, -110)])
def test_outcomes_of_either_sign_tie_alike_and_overspending_comes_last(result, gains):
    results = [result(name, gain=gain) for name, gain in zip("abc", gains, strict=True)]
    assert ranks([*results, result("d", gain=500, overspent=True)], "return") == [1, 1, 3, 4]


@pytest.mark.parametrize("metric", [None, "return"])
def test_a_comparison_fits_100_columns(result, metric):
    text = str(sensegym.Comparison([result("adaptive-conformal", gain=-1234.5, pretrained=True)], metric))
    assert max(map(len, text.splitlines())) <= 100
    assert all(each in text for each in ("(pretrained)", "upper bound", "-1234.5000"))
