import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sensegym.vnjepa.tosses import CORNERS, HALF_WIDTH, RESOLUTION, Tosses, corner_offsets, corners_of


def random_tosses(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=(length + 1, 7)) for length in lengths]


@given(st.integers(0, 1000))
def test_corners_agree_with_scipy(seed):
    quaternion = np.random.default_rng(seed).normal(size=4)
    expected = Rotation.from_quat(np.roll(quaternion, -1)).apply(CORNERS)
    np.testing.assert_allclose(corner_offsets(quaternion[None])[0], expected, atol=1e-12)


def test_a_sense_holds_the_corners_and_their_moves():
    poses = np.array([[5, 5, 3, 1, 0, 0, 0], [5.16, 5, 2.68, 1, 0, 0, 0]])
    (vectors,) = Tosses.from_poses([poses]).vectors()
    np.testing.assert_allclose(corners_of(vectors[None])[0], CORNERS + np.array([0, 0, 2.68]), atol=1e-6)
    np.testing.assert_allclose(vectors[8:16], np.tile([1, 0, -2], (8, 1)), atol=1e-6)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5))
def test_no_step_straddles_two_tosses(lengths):
    each = random_tosses(lengths)
    together = Tosses.from_poses(each)
    apart = np.concatenate([Tosses.from_poses([poses]).vectors() for poses in each])
    np.testing.assert_array_equal(together.vectors(), apart)
    assert together.steps_left.tolist() == [left for length in lengths for left in reversed(range(length))]


def test_a_random_phase_is_any_start_that_leaves_twenty_steps():
    each = random_tosses([25] * 200 + [12])
    cut = Tosses.from_poses(each).from_random_phases(0)
    assert set(cut.lengths[:-1]) == set(range(20, 26))
    assert cut.lengths[-1] == 12
    for whole, part in zip(each, cut.split(), strict=True):
        np.testing.assert_array_equal(whole[-len(part) :], part)


def test_saving_rounds_and_does_not_accumulate(tmp_path):
    tosses = Tosses.from_poses(random_tosses([300, 5]))
    tosses.save(tmp_path / "tosses.npz")
    loaded = Tosses.load(tmp_path / "tosses.npz")
    assert np.abs(loaded.poses - tosses.poses).max() <= RESOLUTION / 2
    assert loaded.lengths.tolist() == [300, 5]


def test_a_simulated_cube_falls_freely_and_rests_on_a_face():
    pytest.importorskip("mujoco")
    from sensegym.vnjepa.simulation import simulate

    tosses = simulate(range(12))
    np.testing.assert_array_equal(simulate([7])[0], tosses[7])
    for frames in tosses:
        assert np.diff(frames[:3, 2], 2)[0] * HALF_WIDTH * 148**2 == pytest.approx(-9.81, abs=0.01)
        assert frames[-1, 2] == pytest.approx(1, abs=0.01)
