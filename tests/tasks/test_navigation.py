import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.models.nested import copy_leaves
from sensegym.tasks import navigation as nav

TASK = "SenseGym/Navigation-Coast-v0"


def simulate(row_count, model, slip_probability, fix_period, step_count=nav.EPISODE_STEPS):
    """Yield each step's env, action, delivered keys and filter state, in a plain loop without delay."""
    env = nav.NavigationEnv(row_count, slip_probability)
    observation, _ = env.reset(seed=101)
    state = model.initialize_state(observation)
    yield env, None, observation, copy_leaves(state)
    for step in range(1, step_count + 1):
        action = nav.drive_to_waypoint(state)
        observation, *_ = env.step(action)
        if step % fix_period:
            del observation["fix"]
        state = model.update_state(model.predict(state, action), observation)
        yield env, action, observation, copy_leaves(state)


def compute_transition(state, action, noise):
    x, y, heading, speed, _, _, _, bias = state
    wheel_speed, yaw_rate = action[0] * (1 + noise[0]), action[1] + noise[1]
    new_speed, heading = wheel_speed - action[0] * noise[2], heading + nav.DT * yaw_rate
    x, y = x + nav.DT * new_speed * np.cos(heading), y + nav.DT * new_speed * np.sin(heading)
    acceleration = (new_speed - speed) / nav.DT
    return np.array([x, y, heading, new_speed, acceleration, wheel_speed, yaw_rate, bias + noise[3]])


def compute_jacobian(function, point):
    """By complex-step differentiation, which is exact to rounding."""
    return np.column_stack([function(point + 1e-20j * unit).imag * 1e20 for unit in np.eye(len(point))])


def step_textbook_filter(mean, covariance, action, observation):
    noise = np.zeros(4)
    f = compute_jacobian(lambda state: compute_transition(state, action, noise), mean)
    g = compute_jacobian(lambda noise: compute_transition(mean, action, noise), noise)
    q = np.diag([nav.MOTOR_STD, nav.STEERING_STD, nav.SLIP_STD, nav.BIAS_DRIFT_STD]) ** 2
    mean, covariance = compute_transition(mean, action, noise), f @ covariance @ f.T + g @ q @ g.T
    z = np.concatenate([observation[key][0] for key in ("odometry", "imu", "fix") if key in observation])
    unit = np.eye(8)
    h = np.array([unit[5], unit[6] + unit[7], unit[4], unit[0], unit[1]])[: len(z)]
    odometry_std = nav.MIN_ODOMETRY_STD + nav.ODOMETRY_STD * action[0]
    r = np.diag([odometry_std, nav.GYRO_STD, nav.ACCELEROMETER_STD, nav.FIX_STD, nav.FIX_STD][: len(z)]) ** 2
    gain = covariance @ h.T @ np.linalg.inv(h @ covariance @ h.T + r)
    return mean + gain @ (z - h @ mean), (unit - gain @ h) @ covariance


def test_the_filter_equals_a_textbook_extended_kalman_filter():
    steps = simulate(1, nav.ExtendedKalmanFilter(), slip_probability=0.05, fix_period=9)
    *_, state = next(steps)
    mean, covariance = state["mean"][0], state["covariance"][0]
    for _, action, observation, state in steps:
        mean, covariance = step_textbook_filter(mean, covariance, action[0], observation)
        np.testing.assert_allclose(state["mean"][0], mean, atol=1e-9)
        np.testing.assert_allclose(state["covariance"][0], covariance, atol=1e-9)


def test_the_covariance_is_consistent_without_slip():
    """The normalised estimation error squared has the mean of its chi-squared distribution."""
    indices, scores = [nav.X, nav.Y, nav.HEADING, nav.GYRO_BIAS], []
    for env, *_, state in simulate(400, nav.ExtendedKalmanFilter(slip_std=0.0), 0.0, fix_period=15):
        errors = (state["mean"] - env.states)[:, indices]
        covariance = state["covariance"][:, indices][:, :, indices]
        scores.append(np.sum(errors * np.linalg.solve(covariance, errors[..., None])[..., 0], axis=1))
    assert np.mean(scores) == pytest.approx(len(indices), rel=0.05)


def test_slip_has_its_documented_statistics_and_the_robot_reaches_waypoints():
    slips, has_arrived = [], np.zeros(400, bool)
    for env, _, observation, _ in simulate(400, nav.ExtendedKalmanFilter(), 0.015, fix_period=12):
        slips.append(env.slips.copy())
        is_near = np.linalg.norm(env.states[:, :2] - observation["waypoint"], axis=1) < 1.5
        has_arrived |= is_near & (env.states[:, nav.SPEED] == 0)
    slips = np.array(slips)
    before, after = slips[:-1] > 0, slips[1:] > 0
    assert after[~before].mean() == pytest.approx(0.015, rel=0.1)
    assert 1 / (~after[before]).mean() == pytest.approx(10, rel=0.1)
    assert np.quantile(slips[slips > 0], [0, 1]) == pytest.approx([0.2, 0.6], abs=0.01)
    assert has_arrived.mean() > 0.9


def test_every_bit_of_a_seed_changes_the_episode():
    seeds = [2**63 - 1, *((2**63 - 1) ^ (1 << bit) for bit in range(63))]
    env = gym.make(TASK)
    assert len({env.reset(seed=seed)[0]["belief"].tobytes() for seed in seeds}) == len(seeds)


def test_a_fix_corrects_the_belief_after_the_delay():
    sensing, coasting = gym.make(TASK, delay=3), gym.make(TASK, delay=3)
    sensing.reset(seed=101), coasting.reset(seed=101)
    differs = [
        (sensing.step(int(step == 10))[0]["belief"] != coasting.step(0)[0]["belief"]).any()
        for step in range(14)
    ]
    assert differs.index(True) == 13


def test_a_second_build_plays_no_trial(monkeypatch):
    gym.make(TASK)
    monkeypatch.delattr(nav.NavigationEnv, "step")
    assert gym.make_vec(TASK, 5).num_envs == 5


def test_it_runs_and_draws_without_torch():
    script = (
        "import sys, gymnasium, sensegym\n"
        f"env = gymnasium.make({TASK!r}, render_mode='rgb_array')\n"
        "env.reset(seed=0), env.step(1), env.render()\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("name", "value"), [("tolerance", 0), ("delay", -1), ("slip_probability", 2)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(sensegym.SenseGymError, match=f"{name}.*{value}"):
        gym.make(TASK, **{name: value})


def test_the_clairvoyant_is_refused():
    with pytest.raises(sensegym.SenseGymError, match="delay=2"):
        sensegym.evaluate("clairvoyant", TASK, 0.1, episodes=2)
