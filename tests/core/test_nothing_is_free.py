"""Two copies of an episode whose truths part after a sense look the same until the next one."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import sensegym
from sensegym.core.registry import Task
from sensegym.tasks.cart import Cart
from sensegym.tasks.linear import Linear
from sensegym.tasks.mujoco.envs import RobotVectorEnv
from sensegym.tasks.navigation import NavigationEnv
from sensegym.tasks.plant import Plant
from sensegym.tasks.pusht import PushT
from sensegym.tasks.pusht_chunks.task import PushTChunks
from sensegym.traces.replay import Replay
from sensegym.wrappers import Chunked, Coast, WithController

SHIPPED = [task for task in sensegym.list_tasks() if task.startswith("SenseGym/")]
VARIANTS = [
    ("SenseGym/PushT-Control-v0", {"obs_type": "pixels"}),
    ("SenseGym/PushT-Coast-v0", {"reset_fraction": 0.3}),
    ("SenseGym/Switch-Coast-v0", {"persistent": True, "reset_fraction": 0.3}),
    ("SenseGym/HazardTrack-Coast-v0", {"reset_fraction": 0.3}),
    ("SenseGym/VNJEPA-Coast-v0", {"reset_fraction": 0.3}),
]
FREE_BY_DESIGN = {"SenseGym/HazardCart-Coast-v0": {"monitor"}}


def change_the_truth(env):
    """Move all that is hidden, and nothing that was sensed. A new kind of world adds its case here."""
    world = env.get_wrapper_attr("sensing").world
    if isinstance(world, PushTChunks):
        world = world.envs.world
    if isinstance(world, PushT):
        truth = world.scenes["truth"]
        truth["pose"]["x"] += 40
        truth["cog_y"] += 10
    elif isinstance(world, Plant):
        world.plants["truth"] += 3
        world.plants["seed"] += 1
        world.plants["risky"] ^= True
        world.plants["expansive"] ^= True
    elif isinstance(world, Cart):
        world.carts["position"] += 45
        world.carts["velocity"] += 0.5
        world.carts["seed"] += 1
    elif isinstance(world, Replay):
        errors, *recorded = world.traces.single_precision
        errors += 100
        for array in (*recorded, world.traces.belief):
            array[world.cursors["sensed"][0] + 1 :] += 1
    elif isinstance(getattr(world, "envs", None), RobotVectorEnv):
        world.envs.states[:, -1] += 1
        world.envs.strengths *= 0.8
    elif isinstance(getattr(world, "envs", None), NavigationEnv):
        world.envs.states[:, :3] += 1  # The pose, which no free sensor measures.
    else:
        env.unwrapped.state = env.unwrapped.state + 0.5


def free_keys(make):
    """The keys of the observation and the info that tell the two truths apart on some coasting step."""
    found, compared = set(), 0
    for seed, lead in enumerate([(), (0, 1), (1, 0, 0, 1), (0,) * 19 + (1,)]):
        env = make()
        env.get_wrapper_attr("sensing").world.measures_error = True  # Also without a tolerance.
        env.reset(seed=seed)
        env.action_space.seed(seed)

        def action(sense, space=env.action_space):
            return np.append(space.sample()[:-1], sense) if space.shape else sense

        if any(any(env.step(action(sense))[2:4]) for sense in lead):
            continue
        twin = copy.deepcopy(env)
        change_the_truth(twin)
        for _ in range(25):
            coast = action(0)
            obs, _, *end_flags, info = env.step(coast)
            other, _, *other_end_flags, other_info = twin.step(coast)
            if any(end_flags + other_end_flags):
                break
            errors = {each.get_wrapper_attr("sensing").status["error"][0] for each in (env, twin)}
            compared += len(errors) == 2
            seen, other_seen = obs | info, other | other_info
            found |= seen.keys() ^ other_seen.keys()
            found |= {key for key in seen if not data_equivalence(seen[key], other_seen.get(key), exact=True)}
    assert compared >= 10, "the truths hardly differed, so nothing was tested"
    return found


@pytest.mark.parametrize(("task", "settings"), [(task, {}) for task in SHIPPED] + VARIANTS)
def test_no_task_shows_its_truth(task, settings, task_settings):
    assert free_keys(lambda: gym.make(task, **task_settings(task), **settings)) == FREE_BY_DESIGN.get(
        task, set()
    )


class Smoother:
    def initialize_state(self, observation):
        return observation

    def update_state(self, state, observation):
        return (state + observation) / 2

    def predict(self, state, action):
        return 0.9 * state


class Telling(gym.Wrapper):
    def step(self, action):
        obs, *rest, info = self.env.step(action)
        return obs, *rest, info | {"state": obs, "is_success": obs[0] > 0}


@pytest.mark.parametrize("model", [lambda: None, Smoother])
@pytest.mark.parametrize("controlled", [False, True])
def test_coast_does_not_show_its_truth(model, controlled):
    def make():
        env = Coast(Telling(gym.make("Pendulum-v1")), model(), tolerance=0.1, cue=lambda obs: obs[2])
        return WithController(env, lambda belief: -belief[:1]) if controlled else env

    assert not free_keys(make)


@pytest.mark.parametrize("model", [lambda: None, Smoother])
@pytest.mark.parametrize("history", [1, 2])
def test_chunked_does_not_show_its_truth(model, history):
    def policy(obs):
        return np.sin(obs.sum() * np.arange(2 * 60).reshape(2, 60, 1))

    def make():
        return Chunked(Telling(gym.make("Pendulum-v1")), policy, model(), tolerance=0.1, history=history)

    assert not free_keys(make)


class LeaksItsTruth(Linear):
    def step(self, sense):
        super().step(sense)
        self.predictions[:, 0] += 1e-4 * self.plants["truth"]


class LeaksAViolation(Linear):
    def step(self, sense):
        super().step(sense)
        self.report["travel"] = self.report["miss"] > 1


@pytest.mark.parametrize(
    ("world", "reveal", "leaks"),
    [(LeaksItsTruth, False, {"prediction"}), (LeaksAViolation, False, {"motion"}), (Linear, True, {"error"})],
)
def test_a_leak_is_caught(world, reveal, leaks, monkeypatch):
    task = "SenseGym/Linear-Coast-v0"
    monkeypatch.setattr(gym.spec(task).kwargs["task"], "task", Task(world, ""))
    assert free_keys(lambda: gym.make(task, reveal=reveal)) == leaks
