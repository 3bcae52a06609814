import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sensegym import certify, record_traces

EPISODE, STEP = np.divmod(np.arange(40 * 30), 30)
KEYS = {"episode": EPISODE, "t": STEP}


def first_error(columns, **choices):
    return record_traces("hold", columns, **choices).errors[0, 0]


@pytest.mark.parametrize(
    ("latitude", "longitude", "metres"),
    [
        ([0, 0.001], [8, 8], 111.195),  # A degree of a great circle is 111,195 m.
        ([60, 60], [8, 8.001], 111.195 / 2),
        ([0, 0], [179.9995, -179.9995], 111.195),
    ],
)
def test_places_are_measured_in_metres(latitude, longitude, metres):
    assert first_error({"lat": latitude, "lon": longitude}) == pytest.approx(metres, rel=1e-5)
    high = {"Latitude (deg)": latitude, "Longitude (deg)": longitude, "Altitude (m)": [0, 50.0]}
    assert first_error(high) == pytest.approx(np.hypot(metres, 50), rel=1e-5)


def test_a_gps_track_is_certified_in_metres():
    track = KEYS | {"latitude": 40 + EPISODE / 10 + STEP * 20 / 111_195, "longitude": 8.0 + 0 * STEP}
    assert certify(track, 50).deadline == 2


@given(st.integers(0, 999), st.sampled_from([-1, 1]), st.sampled_from(["q{}", "pose.orientation.{}"]))
def test_quaternions_are_measured_by_their_turn(seed, sign, form):
    turns = Rotation.from_quat(np.random.default_rng(seed).normal(size=(2, 4)))
    columns = dict(zip(map(form.format, "xyzw"), (turns.as_quat() * [[1], [sign]]).T, strict=True))
    assert first_error(columns) == pytest.approx((turns[0].inv() * turns[1]).magnitude(), rel=1e-5)


def test_flipped_signs_change_no_certificate():
    rng = np.random.default_rng(0)
    spin = Rotation.from_rotvec(np.outer(STEP, [0, 0, 0.02]))
    attitudes = (Rotation.from_quat(rng.normal(size=(40, 4))[EPISODE]) * spin).as_quat()
    flipped = attitudes * rng.choice([-1, 1], (len(STEP), 1))
    assert certify(KEYS | {"quat": flipped}, 0.11).deadline == 5
    assert certify(KEYS | {"state": flipped}, 0.11, angles="state").deadline == 5
    assert certify(KEYS | {"quat": flipped}, 0.11, model="velocity").deadline == 28


def test_four_joints_called_q_are_no_quaternion():
    assert first_error({"q": np.array([[1.0, 1, 1, 1], [-1, -1, -1, -1]])}) == 4


def test_chosen_columns_of_two_kinds_are_named_and_so_is_the_worst():
    noise = np.random.default_rng(0).normal(size=(3, len(STEP)))
    log = KEYS | {"x": noise[0], "y": noise[1], "volts": 100 * noise[2]}
    mixed = str(certify(log, 1, columns=["x", "y", "volts"]))
    assert "different units: x y; volts" in mixed
    assert "volts, with 100% of the worst errors" in mixed
    assert "different units" not in str(certify(log, 1, columns=["x", "y"]).reading.notes)
    assert certify(log, 1, columns=["x", "y"], distance=lambda a, b: 0.0).reading.main_error is None
