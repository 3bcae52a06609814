import json

import gymnasium as gym
import numpy as np
import pytest

from sensegym import SenseGymError
from sensegym.bundled import ROOT, import_file
from sensegym.pusht.camera import frames
from sensegym.pusht.real import RealPushT
from sensegym.tasks.pusht_control import PlanningController
from sensegym.wrappers import WithScheduler

TASK = "SenseGym/PushT-Control-v0"


def test_reward_and_ending_are_gym_pushts():
    env = WithScheduler(gym.make(TASK, cost=0.0), lambda obs: obs["age"][0] >= 3)
    controller, real = PlanningController(), RealPushT()
    belief, _ = env.reset(seed=100)
    world, done = env.unwrapped.sensing.world, False
    while not done:
        belief, reward, done, truncated, info = env.step(controller(belief))
        real.reset(world.true_states()[0])
        covered = real.env._get_coverage()
        assert reward == pytest.approx(min(covered / 0.95, 1), abs=1e-9)
        assert done == info["is_success"] == (covered > 0.95)
        assert not truncated
    assert world.outcomes()["success"][0] == 1


def test_trying_controls_changes_nothing():
    plain, curious = gym.make(TASK), gym.make(TASK)
    obs, _ = plain.reset(seed=101)
    curious.reset(seed=101)
    start, generator = obs["belief"], np.random.default_rng(0)
    for step in range(60):
        action = np.append(obs["belief"][2:4] / 256 - 1, step % 6 == 0)
        curious.unwrapped.plan(generator.uniform(-1, 1, 2))
        obs, other = plain.step(action)[0], curious.step(action)[0]
        for key in obs:
            np.testing.assert_array_equal(obs[key], other[key])
    assert np.abs(obs["belief"] - start)[2:4].max() > 10


def test_observations_stay_in_their_space_when_the_t_is_rammed_through_a_wall():
    rows = 64
    envs = gym.make_vec(TASK, rows)
    obs, _ = envs.reset(seed=100)
    generator, escaped = np.random.default_rng(0), False
    for _ in range(299):
        x, y, angle = obs["belief"][:, 2:].T
        centres = np.column_stack([x - 45 * np.sin(angle), y + 45 * np.cos(angle)])
        aims = centres + generator.normal(0, 25, (rows, 2))
        obs = envs.step(np.column_stack([aims / 256 - 1, generator.uniform(-1, 9, rows)]))[0]
        assert obs in envs.observation_space
        escaped |= (np.abs(centres - 256) > 256).any()
    assert escaped


def test_the_planner_needs_its_senses(tmp_path, capsys):
    script = import_file(ROOT / "eval" / "pusht_control.py")
    script.main(("uniform",), (0.2,), episodes=10, calibration_episodes=3, seed=100, out=tmp_path, json=True)
    never, uniform, always = json.loads(capsys.readouterr().out)
    assert never["outcomes"]["success"] <= 0.3
    assert min(uniform["outcomes"]["success"], always["outcomes"]["success"]) >= 0.9
    assert uniform["budget"] < 0.22
    assert (tmp_path / "control.png").stat().st_size > 0


def test_a_batch_tells_a_success_from_a_timeout():
    envs, controller = gym.make_vec(TASK, 2), PlanningController()
    obs, _ = envs.reset(seed=100)
    ends = {}
    while len(ends) < 2:
        first = [0, 0] if 0 in ends else controller(obs["belief"][0])
        obs, _, terminated, truncated, infos = envs.step(np.array([[*first, 1], [-1, -1, -1]]))
        for row in np.flatnonzero(terminated | truncated):
            ends.setdefault(row, (infos["is_success"][row], truncated[row], infos["steps"][row] == 300))
    assert ends == {0: (True, False, False), 1: (False, True, True)}


def test_pixels_show_the_truth_at_the_last_sense_and_change_nothing_else():
    plain, seeing = gym.make_vec(TASK, 3), gym.make_vec(TASK, 3, obs_type="pixels")
    assert set(seeing.single_observation_space) - set(plain.single_observation_space) == {"pixels"}
    obs, expected = seeing.reset(seed=100)[0], frames(seeing.unwrapped.sensing.world.true_states())
    plain.reset(seed=100)
    for sense in np.random.default_rng(0).random((30, 3)) < 0.3:
        assert np.array_equal(obs["pixels"], expected)
        action = np.column_stack([obs["belief"][:, 2:4] / 256 - 1, 2 * sense - 1])
        obs, other = seeing.step(action)[0], plain.step(action)[0]
        expected[sense] = frames(seeing.unwrapped.sensing.world.true_states())[sense]
        assert all(np.array_equal(obs[key], other[key]) for key in other)
    with pytest.raises(SenseGymError, match="unknown obs_type"):
        gym.make(TASK, obs_type="keypoints")
