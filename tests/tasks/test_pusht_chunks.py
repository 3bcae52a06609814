import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.cli.main import main
from sensegym.pusht.geometry import corners
from sensegym.tasks.pusht_chunks.env import DRAW, PushTVectorEnv
from sensegym.tasks.pusht_chunks.policy import SHIPPED, FlowPolicy, to_block_frame, to_table_frame

TASK = "SenseGym/PushTChunks-Coast-v0"


def test_the_env_plays_the_control_tasks_episode():
    envs, task, policy = PushTVectorEnv(2), gym.make("SenseGym/PushT-Control-v0"), FlowPolicy()
    observations, _ = envs.reset(seed=[8, 3])
    expected, expected_info = task.reset(seed=3)
    rewards, ended = [], False
    while not ended:
        assert observations[1, :5].tolist() == expected["belief"].tolist()
        targets = policy(observations)[:, 0].round()  # Scaling whole pixels is exact in float32.
        observations, reward, terminated, truncated, info = envs.step(targets)
        expected, _, *end_flags, expected_info = task.step([*(targets[1] / 256 - 1), 1])
        assert [terminated[1], truncated[1]] == end_flags
        rewards.append(reward[1])
        ended = any(end_flags)
    assert info["is_success"][1] == expected_info["is_success"] == 1
    assert rewards == [0] * (len(rewards) - 1) + [1]
    later_observations, reward, terminated, *_ = envs.step(np.zeros((2, 2)))
    assert (later_observations[1].tolist(), reward[1], terminated[1]) == (observations[1].tolist(), 0, False)


def test_an_idle_episode_times_out_and_draws_ignore_the_actions():
    envs, draws = PushTVectorEnv(2), []
    envs.reset(seed=[5, 5])
    for step in range(1, 300):
        observations, _, terminated, truncated, _ = envs.step([[0, 0], [512, step]])
        assert not terminated.any()
        assert truncated.tolist() == [step == 299] * 2
        draws.append(observations[:, DRAW])
    first, second = np.transpose(draws)
    assert (first == second).all()
    assert (first.mean(), first.var()) == pytest.approx((1 / 2, 1 / 12), rel=0.15)


def test_a_masked_reset_restarts_only_its_rows():
    envs = PushTVectorEnv(3)
    starts, _ = envs.reset(seed=4)
    before, *_ = envs.step(np.zeros((3, 2)))
    after, _ = envs.reset(seed=[6, None, None], options={"reset_mask": np.array([True, True, False])})
    assert after[[0, 2]].tolist() == [starts[2].tolist(), before[2].tolist()]
    assert not np.isin(after[1, :5], starts).any()


def test_the_block_frame_is_centred_on_the_t():
    poses = np.array([[100.0, 200.0, 1.0], [300.0, 50.0, 4.0]])
    local = to_block_frame(poses, corners(poses))
    assert local[:, 0] == pytest.approx(np.array([[-60, -45]] * 2))
    assert to_table_frame(poses, local) == pytest.approx(corners(poses))


def test_a_chunk_depends_on_its_own_row_alone():
    observations, _ = PushTVectorEnv(300).reset(seed=0)
    chunks, samples = FlowPolicy()(observations), FlowPolicy(samples=3)(observations)
    for rows in (slice(1), slice(7, 10), slice(250, 291), slice(None, None, -1), slice(0)):
        assert np.array_equal(FlowPolicy()(observations[rows]), chunks[rows])
    assert np.array_equal(samples[:, 0], chunks)
    assert (samples[:, 1] != chunks).any(axis=(1, 2)).all()
    observations[:, DRAW] /= 2
    assert (FlowPolicy()(observations) != chunks).any(axis=(1, 2)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FlowPolicy(samples=0), "samples"),
        (lambda: FlowPolicy()(np.zeros(8)), r"shape \(rows, 8\), got \(8,\)"),
        (lambda: FlowPolicy()(np.full((1, 8), np.nan)), "observations must be finite"),
        (lambda: PushTVectorEnv(2).reset(seed=[1]), "seed"),
        (lambda: PushTVectorEnv(2).reset(seed=-1), "seed"),
        (lambda: PushTVectorEnv(2).step(np.zeros((2, 2))), "reset"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((sensegym.SenseGymError, gym.error.ResetNeeded), match=message):
        call()


def test_the_train_command_is_repeatable(tmp_path):
    observations, chunks = PushTVectorEnv(4).reset(seed=0)[0], []
    for name in ("first", "second"):
        main(["train", "pusht-chunks", "--effort", "0.0005", "--out", str(tmp_path / name)])
        chunks.append(FlowPolicy(weights=tmp_path / name / SHIPPED.name)(observations))
    assert np.array_equal(*chunks)
    assert not np.array_equal(chunks[0], FlowPolicy()(observations))


@pytest.mark.parametrize("delay", [0, 3])
def test_the_task_matches_a_plain_loop_over_the_env_and_the_policy(delay):
    task, envs, policy = gym.make(TASK, delay=delay, samples=2), PushTVectorEnv(1), FlowPolicy()
    (observation, _), (states, _) = task.reset(seed=11), envs.reset(seed=11)
    chunks, current_call, step, ended = {0: policy(states)}, 0, 0, False
    while not ended:
        if step - delay in chunks:
            current_call = step - delay
        targets = chunks[current_call][:, step - current_call]
        assert observation["action"].tolist() == targets[0].tolist()
        assert observation["uncertainty"] > 0
        step += 1
        states, success, terminated, truncated, _ = envs.step(targets)
        observation, reward, *end_flags, _ = task.step(step % 8 == 0)
        assert end_flags == [terminated[0], truncated[0]]
        assert reward == pytest.approx(success[0] - 0.01 * ((step % 8 == 0) + (step == 1)))
        if step % 8 == 0:
            chunks[step] = policy(states)
        ended = any(end_flags)
    assert success == 1
    assert task.unwrapped.sensing.world.envs.world.scenes["step"] == step  # The last picture is of this step.


def test_the_shipped_policy_is_small_and_succeeds_without_torch():
    script = (
        "import sys, sensegym\n"
        f"result = sensegym.evaluate(sensegym.Clock(7), {TASK!r}, episodes=200)\n"
        "print(result.outcomes['success'], 'torch' in sys.modules)"
    )
    success, imports_torch = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert float(success) >= 0.98
    assert imports_torch == "False"
    assert SHIPPED.stat().st_size <= 10**6


def test_sweeping_the_plain_env_and_the_policy_gives_the_tasks_results():
    settings = {"horizons": [24], "delays": [4], "episodes": 12}
    (own,) = sensegym.sweep_horizons(PushTVectorEnv, FlowPolicy(), **settings)
    (shipped,) = sensegym.sweep_horizons(TASK, **settings)
    assert own.outcomes == shipped.outcomes
    assert 0 < own.outcomes["success"] < 1
