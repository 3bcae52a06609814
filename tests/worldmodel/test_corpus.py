import hashlib
import json

import gymnasium as gym
import numpy as np
import pytest

from sensegym import SenseGymError
from sensegym.cli.main import main
from sensegym.pusht.simulator import Simulator
from sensegym.worldmodel.corpus import load_corpus, record_corpus
from sensegym.worldmodel.table import Table


def test_the_command_prints_the_same_hash_twice(tmp_path, capsys):
    printed = []
    for folder in "ab":
        main(["corpus", "--episodes", "1", "--seed", "100", "--out", str(tmp_path / folder), "--json"])
        printed.append(json.loads(capsys.readouterr().out)["sha256"])
    path = tmp_path / "b" / "corpus.npz"
    assert printed[0] == printed[1] == hashlib.sha256(path.read_bytes()).hexdigest()
    corpus = load_corpus(path)
    assert corpus["pixels"].shape == (1, 201, 96, 96, 3)
    assert np.flatnonzero(np.diff(corpus["action"][0, :, 0])).tolist() == list(range(9, 199, 10))


def test_an_episode_depends_on_its_number_and_the_seed_alone():
    both, second, other = (
        record_corpus(*case, pixels=False) for case in [([0, 1], 100), ([1], 100), ([1], 101)]
    )
    assert np.array_equal(both["block_pose"][1], second["block_pose"][0])
    assert not np.array_equal(second["action"], other["action"])
    with pytest.raises(SenseGymError, match="seed"):
        record_corpus([0], -1)


def test_a_table_is_gym_pusht_itself():
    table, env = Table(pixels=True), gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels")
    start = table.reset(100)
    env.reset(seed=100)
    for _ in range(12):
        reading = table.step(start["block_pose"][:2])
        frame, _, _, _, info = env.step(start["block_pose"][:2])
        assert np.array_equal(reading["pixels"], frame)
        assert table.flagged == (info["n_contacts"] > 0)
    assert not np.array_equal(reading["block_pose"], start["block_pose"])


def test_only_the_pushers_touch_counts_as_pushed():
    corpus = record_corpus(range(4), 100, pixels=False)
    assert np.all(corpus["flagged"] >= corpus["pushed"])
    assert np.sum(corpus["flagged"] & ~corpus["pushed"]) > 50  # The T rests on a wall.
    simulator = Simulator(4 * 200)
    simulator.reset(np.dstack([corpus["agent_pos"], corpus["block_pose"]])[:, :-1].reshape(-1, 5))
    simulator.pushers["vx"], simulator.pushers["vy"] = corpus["agent_vel"][:, :-1].reshape(-1, 2).T
    simulator.step(corpus["action"].reshape(-1, 2))
    assert np.mean(simulator.pushed == corpus["pushed"].ravel()) > 0.98
