import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import interpn

from sensegym.scheduling.mixture import look_up, make_grid


@given(sizes=st.lists(st.integers(2, 9), min_size=1, max_size=4), seed=st.integers(0, 1000))
def test_agrees_with_scipy_between_on_and_beyond_the_knots(sizes, seed):
    rng = np.random.default_rng(seed)
    knots = {f"key{axis}": rng.integers(1, 4, size).cumsum() for axis, size in enumerate(sizes)}
    values = rng.normal(size=sizes)
    obs = {
        key: rng.integers(-2, 2 * axis[-1] + 3, (50, 1)).astype(np.float32) / 2 for key, axis in knots.items()
    }
    points = np.hstack([obs[key].clip(axis[0], axis[-1]) for key, axis in knots.items()]).astype(float)
    assert look_up(make_grid(knots, values), obs) == pytest.approx(
        interpn(list(knots.values()), values, points)
    )


def test_a_flat_region_gives_exact_ties():
    grid = make_grid({"age": np.array([1]), "cue": np.array([0, 1])}, np.full((1, 2), 0.1))
    obs = {key: np.linspace(0, 2, 99, dtype=np.float32)[:, None] for key in ("age", "cue")}
    assert set(look_up(grid, obs)) == {0.1}
