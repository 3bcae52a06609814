import itertools

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.scheduling.registry import shipped_schedulers
from sensegym.storage import read_archive, write_archive

TASK = "Test/Process-v0"
CHUNKS = "SenseGym/PushTChunks-Coast-v0"  # It has no tolerance, which most schedulers need.
COASTING = [task for task in sensegym.list_tasks() if "-Coast-" in task and task != CHUNKS]


def senses(policy, envs, steps):
    obs, _ = envs.reset(seed=0)
    choices = []
    for _ in range(steps):
        choices.append(policy(obs))
        obs, *_ = envs.step(choices[-1])
    return np.array(choices)


CASES = [
    (name, task)
    for name, task in itertools.product(shipped_schedulers(), COASTING)
    if name != "hazard-clock-physics" or "PushT" in task  # Elsewhere it is hazard-clock.
]


@pytest.mark.parametrize(("name", "task"), [*CASES, ("uniform", CHUNKS)])
def test_every_scheduler_spends_its_budget_on_every_task_and_survives_saving(
    name, task, task_settings, tmp_path, limit_episode_steps
):
    limit_episode_steps(40)  # tests/test_pins.py plays whole episodes of the ranked tasks.
    scheduler = sensegym.make_scheduler(name, **({"rounds": 1} if name.startswith("hazard-clock") else {}))
    policy = sensegym.calibrate(scheduler, task, 0.25, episodes=16, env_kwargs=task_settings(task))
    assert 0.18 < policy.budget <= 0.25
    policy.save(tmp_path / "policy")
    loaded = sensegym.load_policy(tmp_path / "policy")
    envs = gym.make_vec(task, 8, **task_settings(task))
    obs, sense_count = envs.reset(seed=0)[0], 0
    for _ in range(60):
        choices = policy(obs)
        assert np.array_equal(loaded(obs), choices)
        obs, sense_count = envs.step(choices)[0], sense_count + choices.sum()
    assert sense_count > 0


def test_a_constant_urgency_senses_at_the_ceiling_of_n_over_the_budget():
    policy = sensegym.calibrate("uniform", TASK, 0.15, episodes=1)
    steps = np.flatnonzero(senses(policy, gym.make_vec(TASK, 1), 99)) + 1
    assert steps.tolist() == [-(-n * 100 // 15) for n in range(1, 15)]


def test_a_policy_is_frozen_and_clears_its_memory_as_episodes_start():
    class Remembers(sensegym.Scheduler):
        def fit(self, budget, data):
            self.fitted_to = budget

        def reset(self, mask):
            self.count = np.where(mask, 0, getattr(self, "count", 0))

        def urgency(self, obs):
            self.count += 1
            assert (self.count == obs["step"][:, 0]).all()
            return self.random()

    scheduler = Remembers()
    policy = sensegym.calibrate(scheduler, TASK, 0.2, episodes=100)
    sensegym.calibrate(scheduler, TASK, 0.5, episodes=10)
    assert policy.scheduler.fitted_to == 0.2
    choices = senses(policy, gym.make_vec(TASK, 30), 300)
    assert choices.mean() == pytest.approx(0.19, abs=0.02)
    assert (choices[:100] != choices[100:200]).any()


def test_a_failed_save_names_the_attribute_and_keeps_the_old_file(tmp_path):
    policy, path = sensegym.calibrate("uniform", TASK, 0.1, episodes=1), tmp_path / "policy.npz"
    policy.save(path)
    policy.scheduler.network = object()
    with pytest.raises(sensegym.SenseGymError, match="'network'"):
        policy.save(path)
    assert sensegym.load_policy(path).threshold == policy.threshold
    assert list(tmp_path.iterdir()) == [path]


def test_an_archive_returns_plain_data_unchanged(tmp_path):
    content = {
        "a": (1, [2.5, None, "é"]),
        "b": {"c": np.eye(2), "d": np.float32(3)},
        "b.c": np.arange(2),
        "e": np.inf,
    }
    write_archive(tmp_path / "a", "kind", 1, content)
    assert repr(read_archive(tmp_path / "a", "kind", 1)) == repr(content)


def test_wrong_damaged_and_newer_files_are_named(tmp_path):
    path = tmp_path / "a"
    write_archive(path, "sensegym-policy", 99, {})
    with pytest.raises(sensegym.SenseGymError, match="version 99"):
        sensegym.load_policy(path)
    with pytest.raises(sensegym.SenseGymError, match="not a trace file"):
        read_archive(path, "trace", 1)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(sensegym.SenseGymError, match="damaged"):
        sensegym.load_policy(path)


def test_a_policy_loads_only_as_the_scheduler_that_it_was(tmp_path, odometer):
    sensegym.calibrate(odometer, TASK, 0.1, episodes=5).save(tmp_path / "a")
    assert isinstance(sensegym.load_policy(tmp_path / "a", odometer).scheduler, odometer)
    with pytest.raises(sensegym.SenseGymError, match="pass scheduler="):
        sensegym.load_policy(tmp_path / "a")
    with pytest.raises(sensegym.SenseGymError, match="not from 'uniform'"):
        sensegym.load_policy(tmp_path / "a", "uniform")


def test_a_fork_shares_no_memory():
    class Counting(sensegym.Scheduler):
        threshold = 3

        def __init__(self):
            self.memory = {}

        def reset(self, mask):
            self.memory["calls"] = 0

        def urgency(self, obs):
            self.memory["calls"] = self.memory["calls"] % 3 + 1
            return np.full(len(obs["age"]), self.memory["calls"])

    policy = sensegym.calibrate(Counting, TASK, episodes=2)
    forks, ones = [policy.fork() for _ in range(2)], np.ones(1)
    choices = [
        [fork({"step": step * ones, "age": ones, "senses": ones}) for fork in forks] for step in (1, 2, 3)
    ]
    assert choices == [[False, False], [False, False], [True, True]]
