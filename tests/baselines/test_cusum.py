import numpy as np
import pytest

import sensegym


def fitted(task, budget, **settings):
    scheduler = sensegym.make_scheduler("cusum", gain=1.0, allowance=0.5)
    scheduler = sensegym.calibrate(scheduler, task, budget, episodes=100, env_kwargs=settings).scheduler
    scheduler.reset(np.ones(1, bool))
    return scheduler


def urgency(scheduler, **values):
    return scheduler.urgency({key: np.array([[value]], np.float32) for key, value in values.items()})[0]


def test_a_surprise_shortens_the_clock_once_and_quiet_senses_undo_it():
    cusum = fitted("Test/Process-v0", 0.2)
    assert [urgency(cusum, age=age, residual=0) for age in (1, 2)] == [1, 2]
    # For a random walk, log |error| has mean log(sd) - 0.635 and deviation 1.11, less where it is floored.
    raised = urgency(cusum, age=1, residual=5)
    assert raised - 1 == pytest.approx((np.log(5 / (0.2 * 2**0.5)) + 0.635) / 1.11 - 0.5, rel=0.2)
    assert urgency(cusum, age=2, residual=5) == 2 * raised
    assert [urgency(cusum, age=1, residual=0) for _ in range(3)][-1] == 1


def test_a_reset_forgets_the_statistic():
    cusum = fitted("Test/Process-v0", 0.2)
    assert [urgency(cusum, age=1, residual=50) > 1 for _ in range(2)] == [False, True]
    cusum.reset(np.ones(1, bool))
    assert urgency(cusum, age=1, residual=0) == 1


def test_a_declared_monitor_adds_up_while_coasting_and_a_sense_clears_it():
    cusum, excess = fitted("SenseGym/HazardCart-Coast-v0", 0.3), 3 - np.sqrt(2 / np.pi) - 0.5
    urgencies = [urgency(cusum, age=age, monitor=-3) for age in (1, 2, 3, 1)]
    assert urgencies == pytest.approx([1, 2 * (1 + excess), 3 * (1 + 2 * excess), 1])


def test_it_beats_uniform_where_risk_lasts():
    settings = {"persistent": True, "switch_chance": 0.3, "redraw_chance": 0.002}
    ranking = sensegym.compare(
        ["uniform", "cusum"], "SenseGym/Switch-Coast-v0", 0.1, episodes=200, seed=100, env_kwargs=settings
    )
    assert ranking["cusum"].weighted_icv < 0.8 * ranking["uniform"].weighted_icv


def test_it_beats_uniform_on_a_robot_whose_motors_weaken():
    ranking = sensegym.compare(["uniform", "cusum"], "SenseGym/Hopper-Coast-v0", 0.1, episodes=80, seed=101)
    test = ranking.test("cusum", "uniform")
    assert test.difference < 0
    assert test.significant
