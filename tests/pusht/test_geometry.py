import math

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from sensegym.pusht.geometry import GOAL, corner_distance, corners, pack_poses
from sensegym.pusht.simulator import coverage

poses = st.tuples(st.floats(0, 512), st.floats(0, 512), st.floats(-10, 10))


def shapely_coverage(poses, goal):
    target = shapely.polygons(corners(goal))
    return shapely.area(shapely.intersection(shapely.polygons(corners(poses)), target)) / target.area


@pytest.mark.parametrize("spread", [(2, 2, 0.03), (60, 60, 3)])
def test_coverage_matches_shapely_on_both_sides_of_success(spread):
    poses = np.random.default_rng(0).normal(GOAL, spread, (2000, 3))
    expected = shapely_coverage(poses, GOAL)
    assert expected.min() < 0.95
    assert expected.max() > (0.95 if spread[0] < 10 else 0.5)
    np.testing.assert_allclose(coverage(poses), expected, atol=1e-12)


def test_coverage_of_poses_with_parallel_edges():
    assert coverage(GOAL) == pytest.approx(1)
    # Slid 10 px along the bar, each rectangle loses 10 px of its width.
    assert coverage((10, 0, 0), goal=(0, 0, 0)) == pytest.approx((110 * 30 + 20 * 90) / 6300)
    # Turned over in place, the bars and stems swap ends, and share a strip as wide as the stem.
    assert coverage((0, 120, math.pi), goal=(0, 0, 0)) == pytest.approx(30 * 120 / 6300)


@given(poses, poses)
def test_corner_distance_is_that_of_the_worst_corner(first, second):
    expected = np.linalg.norm(corners(first) - corners(second), axis=1).max()
    assert corner_distance(*pack_poses([first, second]).view(np.recarray)) == pytest.approx(
        expected, abs=1e-9
    )
