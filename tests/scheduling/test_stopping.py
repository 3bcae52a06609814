import numpy as np
import pytest

from sensegym.core.seeds import Split
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData
from sensegym.toolkit import Steps


def test_a_random_recording_foretells_what_a_clock_then_plays():
    data = RunnerFittingData(EnvRunner("Test/Process-v0"), 0.05, 2000, 101, Split.FIT)
    steps = Steps.of(data.rollout(), lambda obs: obs["age"].T, 0.05)
    played = data.totals(data.periodic(15))
    assert steps.budget(steps.age > 15) == pytest.approx(played.budget, rel=0.1)
    shares = played.weighted_icv, played.ratio("violated_intervals", "intervals")
    assert steps.shares(steps.age > 15) == pytest.approx(shares, rel=0.15)


def test_costs_to_go_follow_the_rule_and_not_the_recording():
    sensed, last = np.array([[0, 0, 1, 0], [0, 0, 0, 1]], bool)
    steps = Steps(None, None, None, np.array([1.0, 2, 3, 1]), sensed, last, np.full(4, 0.5))
    chances, costs = np.array([0, 0.5, 1, 0]), np.array([1.0, 2, 3, 4])
    targets, gains = steps.backed_up(chances, costs, np.full(4, 10.0), np.full(4, 20.0), 1.0, 1.0)
    assert targets.tolist() == [1 + (10 + 9) / 2, 2 + 7, 3 + 4, 4]
    assert gains.tolist() == [1 + (10 + 12) / 2 - 10, 2 + 10 - 10, 20 - 10, 4 - 10]
