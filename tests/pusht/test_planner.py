import numpy as np
import pytest

from sensegym import SenseGymError
from sensegym.pusht.geometry import GOAL, corners
from sensegym.pusht.planner import Planner
from sensegym.pusht.real import RealPushT
from sensegym.pusht.simulator import Simulator, coverage, roll_out

START = (100, 400, 300, 200, 2.0)


@pytest.mark.parametrize("seed", range(100, 105))
def test_it_solves_real_gym_pusht(seed):
    env, planner = RealPushT().env, Planner()
    state, _ = env.reset(seed=seed)
    for _ in range(300):
        state, _, solved, _, _ = env.step(planner(state))
        if solved:
            break
    assert solved


def test_it_reaches_another_goal_and_predicts_each_step():
    goal = (200, 300, -1.0)
    simulator, planner = Simulator(), Planner(goal=goal)
    simulator.reset(START)
    state, misses = simulator.states[0], []
    while coverage(state[2:], goal) < 0.95 and len(misses) < 300:
        target = planner(state)
        assert np.linalg.norm(target - state[:2]) <= planner.reach + 1e-9
        state = simulator.step(target)[0]
        misses.append(np.abs(planner.predicted[0, :4] - state[:4]).max())
    assert len(misses) < 300
    assert np.median(misses) < 1e-9


def test_it_plans_on_the_model_that_it_is_given():
    pose = np.array([250, 270, 1.0])

    def stuck(state, velocity, targets):
        return np.concatenate([targets, np.broadcast_to(pose, (*targets.shape[:2], 3))], axis=-1)

    distance = np.sqrt(np.square(corners(pose) - corners(GOAL)).sum(axis=1).mean())
    expected = {
        "pose": 2 * distance,
        "terminal-pose": distance,
        "coverage": 100 * (1 - coverage(pose)),
        "hybrid": distance + 20 * (1 - coverage(pose)),
    }
    for cost, value in expected.items():
        planner = Planner(stuck, cost)
        planner((250, 300, *pose))
        assert planner.predicted_cost == pytest.approx(value)


def test_it_follows_the_target_that_was_really_sent():
    velocities = []

    def watched(state, velocity, targets):
        velocities.append(velocity)
        return roll_out(state, velocity, targets)

    simulator, planner = Simulator(), Planner(watched)
    simulator.reset(START)
    planner(START)
    planner.overrule(START, (20, 500))
    planner(simulator.step((20, 500))[0])
    np.testing.assert_allclose(velocities[-1], simulator.pusher_velocities[0])
    planner.reset(velocity=(30, -40))
    planner(START)
    np.testing.assert_array_equal(velocities[-1], (30, -40))


def test_reset_repeats_an_episode():
    planner = Planner()
    first = [planner(START) for _ in range(3)]
    planner.reset()
    np.testing.assert_array_equal([planner(START) for _ in range(3)], first)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cost": "area"}, "the choices are pose"),
        ({"samples": 4}, "samples"),
        ({"rollout": lambda state, velocity, targets: targets}, "must return shape"),
        ({"rollout": lambda *arguments: roll_out(*arguments) * np.nan}, "NaN"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(SenseGymError, match=message):
        Planner(**settings)(START)
