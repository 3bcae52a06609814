import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensegym.board.ranking import linearised, relative_score, standings
from sensegym.core.records import Episodes
from sensegym.evaluation.ranks import shared_ranks
from sensegym.stats.paired import paired_difference


def result(violated, env="a"):
    """Episodes of 100 steps."""
    clusters = np.arange(len(violated))
    totals = {"violated_interval_steps": np.asarray(violated, float), "steps": np.full(len(clusters), 100.0)}
    episodes = Episodes(clusters, clusters, totals, {})
    return SimpleNamespace(env=env, weighted_icv=episodes.weighted_icv, per_episode=episodes)


def entry(name, violated):
    return SimpleNamespace(
        name=name, ranked=True, results=[result(violated)], protocol=SimpleNamespace(tasks=["a"])
    )


def test_the_overall_score_is_a_geometric_mean_of_floored_ratios():
    score = relative_score([result([9]), result([0])], [result([39]), result([3])])
    assert score == pytest.approx(math.sqrt(0.10 / 0.40 * 0.01 / 0.04))


def test_tasks_weigh_alike_however_many_budgets_they_have():
    own = [result([9]), result([9]), result([9]), result([39], "b")]
    reference = [result([39], each.env) for each in own]
    assert relative_score(own, reference) == pytest.approx(math.sqrt(0.25 * 1))


def test_both_pusht_tasks_count_as_one_and_the_robots_as_two():
    scores = {"PushT": 9, "PushTPixels": 4, "HalfCheetah": 19, "Hopper": 79}
    own = [result([score], f"SenseGym/{label}-Coast-v0") for label, score in scores.items()]
    reference = [result([39], each.env) for each in own]
    expected = (math.sqrt(1 / 4 * 1 / 8) * 1 / 2 * 2) ** (1 / 3)
    assert relative_score(own, reference) == pytest.approx(expected)


def test_scores_near_zero_count_as_alike():
    assert relative_score([result([0])], [result([0])]) == 1
    assert relative_score([result([0.01])], [result([0.0001])]) == pytest.approx(1, abs=0.01)


def test_ties_share_a_rank():
    generator = np.random.default_rng(0)
    world, noise = generator.uniform(10, 60, 400), generator.normal(0, 2, 400)
    noise -= noise.mean()
    entries = [entry("uniform", world), entry("b", world - 1 + noise + 0.01), entry("a", world - 1)]
    ranked = standings([*entries, entry("worse", world + 1)])
    assert [(each.entry.name, each.rank, each.tied_with) for each in ranked] == [
        ("a", 1, ["b"]),
        ("b", 1, ["a"]),
        ("uniform", 3, []),
        ("worse", 4, []),
    ]
    assert (ranked[2].score, ranked[2].interval) == (1, (1, 1))


def test_the_overall_error_matches_the_spread_of_replications_when_cells_share_episodes():
    generator, differences = np.random.default_rng(0), []
    for _ in range(400):
        first, second = (
            linearised([result(draws), result(draws / 2), result(draws[:50], "b")])
            for draws in generator.uniform(0, 40, (2, 100))
        )
        differences.append(paired_difference(first, second))
    spread = np.std([difference.value for difference in differences])
    assert np.mean([difference.standard_error for difference in differences]) == pytest.approx(
        spread, rel=0.1
    )


def test_a_significant_but_tiny_gain_is_a_tie():
    world = np.random.default_rng(0).uniform(10, 60, 400)
    ranked = standings([entry("uniform", world), entry("hair", world * 0.999), entry("real", world * 0.98)])
    assert [(each.entry.name, each.rank) for each in ranked] == [("real", 1), ("hair", 2), ("uniform", 2)]


def test_a_noisy_entry_does_not_tie_two_that_differ():
    generator = np.random.default_rng(0)
    world, noise = generator.uniform(30, 60, 40), generator.normal(0, 12, 40)
    entries = [
        entry("a", world - 2),
        entry("noisy", world - 1 + noise - noise.mean()),
        entry("uniform", world),
    ]
    assert [each.rank for each in standings(entries)] == [1, 1, 3]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(200, 260), min_size=1, max_size=8), st.integers(0, 99))
def test_ranks_count_as_in_a_race_and_never_part_scores_that_look_alike(means, seed):
    generator = np.random.default_rng(seed)
    draws = {
        str(index): generator.normal(mean, generator.uniform(0, 30), 20) for index, mean in enumerate(means)
    }
    scores = {name: values.mean() for name, values in draws.items()}
    ranks = shared_ranks(scores, {name: (values, np.ones(20)) for name, values in draws.items()})
    for name, rank in ranks.items():
        ahead = [other for other in ranks if ranks[other] < rank]
        assert rank == 1 + len(ahead)
        assert all(scores[name] > 1.01 * scores[other] for other in ahead)
