import copy
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import SenseGymError
from sensegym.pusht.geometry import corners
from sensegym.pusht.real import RealPushT
from sensegym.pusht.simulator import Simulator, roll_out


def deviation(first, second):
    return np.linalg.norm(corners(first[..., 2:]) - corners(second[..., 2:]), axis=-1).max(axis=-1)


def test_human_demonstrations_replay(real_data):
    with np.load(real_data / "pusht_human" / "pusht_cchi_v7.npz") as data:
        states, targets, ends = data["state"], data["action"], data["episode_ends"]
    starts = np.append(0, ends[:-1])
    simulator = Simulator(len(ends))
    simulator.reset(states[starts])
    worst = np.zeros(len(ends))
    for step in range(1, (ends - starts).max()):
        index = np.minimum(starts + step, ends - 1)
        errors = deviation(simulator.step(targets[index - 1]), states[index])
        worst = np.maximum(worst, errors * (starts + step < ends))
    assert len(worst) == 206
    assert np.count_nonzero(worst < 0.01) >= 204


PUSHES = {
    "face": ((290, 200, 256, 256, 0), (290, 300)),
    "corner": ((350, 222, 256, 256, 0), (280, 290)),
    "inner corner": ((330, 345, 256, 256, 0), (240, 255)),
    "from an overlap": ((300, 250, 256, 256, 0), (300, 270)),
    "a hard blow": ((20, 350, 256, 256, 0.1), (500, 360)),
    "off a wall": ((400, 400, 256, 10, 0.3), (400, 400)),
    "off the far wall": ((100, 100, 470, 256, 0.2), (100, 100)),
    "flat on a wall": ((100, 400, 256, 3, 0.01), (100, 400)),
}


@pytest.mark.parametrize("cog", [(0, 45), (-12, 60)])
@pytest.mark.parametrize("push", PUSHES)
def test_each_kind_of_contact_matches_gym_pusht(push, cog):
    start, target = PUSHES[push]
    real, simulator = RealPushT(), Simulator()
    real.reset(start, cog)
    simulator.reset(start, cog)
    for _ in range(8):
        expected, state = real.step(target), simulator.step(target)[0]
        np.testing.assert_allclose(state[:2], expected[:2], atol=1e-9)
        assert deviation(state, expected) < 1e-6
    assert deviation(state, np.array(start)) > 1


@given(st.floats(0, math.tau, exclude_max=True), st.floats(-30, 30), st.floats(15, 75))
def test_a_state_reads_back_at_every_angle(angle, cog_x, cog_y):
    state = np.array([40, 40, 250, 260, angle])
    simulator = Simulator()
    simulator.reset(state, (cog_x, cog_y))
    np.testing.assert_array_equal(simulator.states[0], state)
    assert deviation(RealPushT().reset(state, (cog_x, cog_y)), state) < 1e-9


def test_only_the_pusher_sets_the_contact_flag():
    starts, targets = zip(PUSHES["face"], PUSHES["off a wall"], strict=True)
    simulator = Simulator(2)
    simulator.reset(starts)
    flags = []
    for _ in range(3):
        simulator.step(targets)
        flags.append(simulator.pushed.tolist())
    assert flags == [[False, False], [True, False], [True, False]]


def test_a_copy_and_a_rollout_from_mid_contact_carry_on_alike():
    start, target = PUSHES["face"]
    simulator = Simulator()
    simulator.reset(start)
    for _ in range(3):
        state = simulator.step(target)[0]
    assert simulator.blocks["spin"][0] != 0
    twin = copy.deepcopy(simulator)
    rolled = roll_out(state, simulator.pusher_velocities[0], np.full((2, 5, 2), target, float))
    for step in range(5):
        state = simulator.step(target)
        np.testing.assert_array_equal(twin.step(target), state)
        assert deviation(rolled[:, step], state).max() < 1e-9


def test_bad_input_is_named():
    simulator = Simulator(2)
    with pytest.raises(SenseGymError, match=r"states must have shape \(2, 5\)"):
        simulator.reset(np.zeros((3, 5)))
    with pytest.raises(SenseGymError, match="targets must be finite"):
        simulator.step([np.nan, 0])
    with pytest.raises(SenseGymError, match="targets"):
        roll_out(np.zeros(5), np.zeros(2), np.zeros((4, 2)))
