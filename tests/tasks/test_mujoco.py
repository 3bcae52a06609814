import subprocess
import sys

import gymnasium as gym
import mujoco
import numba
import numpy as np
import pytest

import sensegym
from sensegym.cli.main import main
from sensegym.core.network import forward
from sensegym.tasks.mujoco import tasks
from sensegym.tasks.mujoco.envs import Motors, RobotVectorEnv
from sensegym.tasks.mujoco.robots import ROBOTS, compute_capsules
from sensegym.tasks.mujoco.weights import Dynamics, RobotWeights

TASKS = {"half-cheetah": "SenseGym/HalfCheetah-Coast-v0", "hopper": "SenseGym/Hopper-Coast-v0"}
GYMNASIUM_IDS = {"half-cheetah": "HalfCheetah-v5", "hopper": "Hopper-v5"}


@pytest.fixture(params=ROBOTS)
def robot(request):
    return ROBOTS[request.param]


@pytest.fixture
def real(robot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs into the working folder.
    return gym.make(GYMNASIUM_IDS[robot.name])


def test_with_perfect_motors_it_is_gymnasiums_env(robot, real):
    ours, controller = RobotVectorEnv(2, robot, Motors(), 200), RobotWeights.load(robot).controller
    observations = ours.reset(seed=[3, 8])[0]
    assert np.array_equal(observations[1], real.reset(seed=8)[0])
    for _ in range(30):
        actions = controller(observations).astype(np.float32)
        observations, rewards, fallen, *_ = ours.step(actions)
        observation, reward, terminated, *_ = real.step(actions[1])
        assert observations[1] == pytest.approx(observation, abs=1e-5)
        assert (rewards[1], fallen[1]) == (pytest.approx(reward, abs=1e-5), terminated)


def test_the_model_loads_without_a_warning_and_steps_to_gymnasiums_bits(robot, real, capfd):
    capfd.readouterr()
    model, expected_model = type(robot)().model, real.unwrapped.model
    assert capfd.readouterr() == ("", "")
    expected_model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND
    assert model.stat.meaninertia == expected_model.stat.meaninertia
    data, expected = mujoco.MjData(model), mujoco.MjData(expected_model)
    for controls in np.random.default_rng(0).uniform(-1, 1, (500, model.nu)):
        data.ctrl = expected.ctrl = controls
        mujoco.mj_step(model, data, 5), mujoco.mj_step(expected_model, expected, 5)
    assert np.array_equal(data.qpos, expected.qpos)


@pytest.mark.parametrize("field", ["body_mass", "actuator_gear", "dof_damping", "pair_solref"])
def test_a_task_is_refused_if_its_dynamics_change_by_a_thousandth(robot, field, monkeypatch):
    changed = type(robot)()
    getattr(changed.model, field)[:] *= 1.001
    monkeypatch.setitem(ROBOTS, robot.name, changed)
    tasks._shipped_task.cache_clear()
    with pytest.raises(sensegym.SenseGymError, match=r"reference rollout .* pip install mujoco==4\.2\.0"):
        gym.make(TASKS[robot.name])


def test_another_mujoco_version_with_the_same_dynamics_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(mujoco, "__version__", "4.2.0")
    ROBOTS["hopper"].check_dynamics()
    assert not caplog.records
    monkeypatch.setattr(mujoco, "__version__", "4.2.99")
    ROBOTS["hopper"].check_dynamics()
    assert "Under mujoco 4.2.99" in caplog.text


def test_a_limp_hopper_falls_when_gymnasiums_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours, real = RobotVectorEnv(1, ROBOTS["hopper"], Motors(), 400), gym.make("Hopper-v5")
    ours.reset(seed=1), real.reset(seed=1)
    terminated = False
    while not terminated:
        _, reward, terminated, *_ = real.step(np.zeros(3))
        _, rewards, fallen, *_ = ours.step(np.zeros((1, 3)))
        assert (rewards[0], fallen[0]) == (pytest.approx(reward, abs=1e-5), terminated)


def test_the_change_is_lasting_and_as_common_as_set():
    envs = RobotVectorEnv(600, ROBOTS["hopper"], Motors(0.0, 0.5, (0.6, 0.8)), 50)
    envs.reset(seed=0)
    left = envs.strengths[:, -1]
    assert (left < 1).mean() == pytest.approx(0.5, abs=0.06)
    assert 0.6 <= left.min() < left[left < 1].max() <= 0.8
    assert (np.count_nonzero(np.diff(envs.strengths), axis=1) <= 1).all()
    assert (envs.strengths[left < 1] == 1).mean() == pytest.approx(0.5, abs=0.06)
    envs.step(np.full((600, 3), 0.5))
    assert np.array_equal(envs.applied[:, 0], 0.5 * envs.strengths[:, 0])


def test_an_ended_row_idles_until_it_is_given_a_seed():
    envs, actions = RobotVectorEnv(2, ROBOTS["hopper"], Motors(), 3), np.zeros((2, 3))
    first_observations = envs.reset(seed=[1, 1])[0]
    first_results = envs.step(actions)
    envs.reset(seed=[None, 1])
    envs.step(actions)
    last_observations, *_, truncated, _ = envs.step(actions)
    assert truncated.tolist() == [True, False]
    envs.reset(options={"reset_mask": truncated})
    observations, rewards, _, truncated, _ = envs.step(actions)
    assert np.array_equal(observations, last_observations[[0, 0]])
    assert (rewards[0], truncated.tolist()) == (0, [False, True])
    assert np.array_equal(envs.reset(seed=[1, None])[0], [first_observations[0], observations[1]])
    assert np.array_equal(envs.step(actions)[0][0], first_results[0][0])


def test_threads_follow_numbas_limit_and_change_no_result(robot, monkeypatch):
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", thread_count)
        envs = RobotVectorEnv(32, robot, Motors(noise=0.5), 20)
        envs.reset(seed=0)
        results.append([envs.step(np.zeros(envs.applied.shape))[0] for _ in range(20)])
        assert envs._engine[0].nthread == thread_count
    assert np.array_equal(*results)


@pytest.mark.parametrize("row_count", [1, 9])
def test_the_kernels_round_as_forward_and_numpy_do(robot, row_count):
    trained, generator = RobotWeights.load(robot), np.random.default_rng(0)
    spreads = trained.distance.spreads
    beliefs, truths = trained.controller.centre + generator.normal(
        0, 4 * spreads, (2, row_count, len(spreads))
    )
    actions = trained.controller(beliefs).astype(np.float32)
    for network in trained.networks:
        expected = beliefs + forward(network, np.hstack([beliefs, actions]).T).T
        assert np.array_equal(Dynamics(network).predict(beliefs, actions), expected)
    expected = np.sqrt(np.square((beliefs - truths) / spreads).mean(axis=1))
    assert np.array_equal(trained.distance(beliefs, truths), expected)


def test_weights_with_other_layers_are_refused(tmp_path):
    robot, path = ROBOTS["hopper"], tmp_path / "hopper.npz"
    with_tanh, without_first_layer = RobotWeights.load(robot), RobotWeights.load(robot)
    with_tanh.networks[1]["layers"][0][2] = "Tanh"
    del without_first_layer.networks[1]["layers"][0]
    for weights in (with_tanh, without_first_layer):
        weights.save(path, robot)
        with pytest.raises(sensegym.SenseGymError, match=r"hopper\.npz must have the layers"):
            gym.make(TASKS["hopper"], weights=path)


def test_the_ensemble_predicts_unseen_steps_far_better_than_holding_still(robot):
    envs, trained = RobotVectorEnv(8, robot, Motors(), 200), RobotWeights.load(robot)
    before, errors, moves = envs.reset(seed=12345)[0], [], []
    for _ in range(100):
        after = envs.step(actions := trained.controller(before))[0]
        predicted = np.mean([Dynamics(each).predict(before, actions) for each in trained.networks], axis=0)
        errors.append(trained.distance(predicted, after)), moves.append(trained.distance(before, after))
        before = after
    assert np.mean(errors) < 0.1 * np.mean(moves)


def test_the_robot_runs_and_weak_motors_cause_violations(robot):
    healthy, weakened = (
        sensegym.evaluate(
            "uniform", TASKS[robot.name], 0.15, episodes=24, env_kwargs={"change_chance": chance}
        )
        for chance in (0, 1)
    )
    assert healthy.outcomes["return"] > 450  # Standing still earns 200 at most.
    assert weakened.weighted_icv > 1.5 * healthy.weighted_icv


def test_a_blind_cheetah_may_turn_over_and_then_loses_the_rest_of_its_episode():
    envs = gym.make_vec(TASKS["half-cheetah"], 32)
    envs.reset(seed=0)
    for _ in range(150):
        *_, ended, _, info = envs.step(np.zeros(32, int))
        if ended.any():
            break
    assert set(info["steps"][ended]) == set(info["violated_interval_steps"][ended]) == {201}


def test_the_drawn_limbs_are_where_gymnasium_has_them(robot, real):
    real.reset(seed=0)
    for _ in range(12):
        observation = real.step(np.full(real.action_space.shape, 0.4))[0]
    base = real.unwrapped
    base.set_state(base.data.qpos, base.data.qvel)  # Brings the limbs' places up to date.
    limbs, radii = compute_capsules(robot, observation)
    assert limbs.mean(axis=1) == pytest.approx(base.data.geom_xpos[1:, ::2] - (base.data.qpos[0], 0))
    assert np.linalg.norm(limbs[:, 0] - limbs[:, 1], axis=1) == pytest.approx(2 * base.model.geom_size[1:, 1])
    assert np.array_equal(radii, base.model.geom_size[1:, 0])


def test_it_needs_no_torch_and_leaves_no_file_or_message(tmp_path):
    script = (
        "import sys, gymnasium, sensegym\n"
        f"env = gymnasium.make({TASKS['half-cheetah']!r}, render_mode='rgb_array')\n"
        "env.reset(seed=0), env.step(0), env.render()\n"
        "assert not {'torch', 'imageio'} & set(sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stdout, list(tmp_path.iterdir())) == (0, "", [])
    assert "WARNING" not in run.stderr


def test_the_train_command_writes_weights_that_the_task_takes(tmp_path):
    main(["train", "hopper", "--effort", "0.002", "--out", str(tmp_path)])
    own, shipped = (
        sensegym.evaluate("uniform", TASKS["hopper"], 0.2, episodes=4, env_kwargs=settings)
        for settings in ({"weights": tmp_path / "hopper.npz"}, {})
    )
    assert own.outcomes["return"] < shipped.outcomes["return"]
    with pytest.raises(sensegym.SenseGymError, match="weights of hopper, not of half-cheetah"):
        gym.make(TASKS["half-cheetah"], weights=tmp_path / "hopper.npz")


@pytest.mark.parametrize(
    "setting",
    [{"noise": -1}, {"change_chance": 2}, {"weakened": 0.5}, {"weakened": (0.9, 0.5)}, {"tolerance": [1]}],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(sensegym.SenseGymError, match=next(iter(setting))):
        gym.make(TASKS["hopper"], **setting)


def test_a_robot_that_falls_however_often_it_senses_has_no_certificate():
    settings = {"change_chance": 1, "weakened": (0, 0)}
    with pytest.raises(sensegym.NoCertificateError, match="even when it senses on every step"):
        sensegym.calibrate("uniform", TASKS["hopper"], alpha=0.2, episodes=16, env_kwargs=settings)
