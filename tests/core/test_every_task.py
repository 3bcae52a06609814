"""The contract of a step, on every shipped task."""

import copy
import itertools
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode

import sensegym

TASKS = [task for task in sensegym.list_tasks() if task.startswith("SenseGym/")]
COASTING = [task for task in TASKS if "-Coast-" in task]
ROBOTS = ["SenseGym/HalfCheetah-Coast-v0", "SenseGym/Hopper-Coast-v0"]
SCALARS = {"age", "step", "senses", "residual", "cue"}


@pytest.fixture
def make(task, task_settings):
    return lambda **settings: gym.make(task, **task_settings(task), **settings)


def sample_action(env, rng):
    """Mostly coasts."""
    if env.action_space.shape:
        return np.append(rng.uniform(-0.7, 0.7, 2), rng.uniform(-1, 0.2)).astype(np.float32)
    return int(rng.random() < 0.15)


def play(env, seed):
    rng = np.random.default_rng(seed)
    obs, info = env.reset(seed=seed)
    steps = [(obs, 0.0, False, False, info)]
    while not any(steps[-1][2:4]):
        steps.append(env.step(sample_action(env, rng)))
    return steps


def list_deliveries(env, steps):
    """Whether a sense arrives on each step. That of the reset has no delay."""
    requests, delay = [info["sensed"] for *_, info in steps], env.unwrapped.sensing.world.delay
    return [requests[0], *[False] * delay, *requests[1:]][: len(steps)]


@pytest.mark.parametrize("task", TASKS)
class TestEveryTask:
    def test_passes_gymnasium_checks_without_warnings(self, make):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            check_env(make().unwrapped)

    def test_observations_and_info_keep_their_form(self, task, make):
        env = make()
        steps = play(env, 3)
        assert SCALARS | {"belief"} <= set(env.observation_space)
        times_out = task in ROBOTS or any(
            name in task for name in ("VNJEPA", "Trace", "Control", "Navigation")
        )
        falls = task in ROBOTS and steps[-1][4]["steps"] > len(steps)
        assert steps[-1][2:4] == ((False, True) if times_out and not falls else (True, False))
        for obs, *_, info in steps:
            assert obs in env.observation_space
            assert info.keys() == steps[0][4].keys()
            assert type(info["cost"]) is float
        for *_, info in steps[:-1]:
            assert all(info[key] == -key.startswith("violated") for key in info.keys() - {"sensed", "cost"})
        with pytest.raises(gym.error.ResetNeeded):
            env.step(env.action_space.sample())

    def test_clock_keys_follow_the_senses(self, make):
        last_sense = senses = 0
        env = make()
        steps = play(env, 4)
        deliveries = list_deliveries(env, steps)
        for index, (obs, *_, info) in enumerate(steps):
            if info["sensed"]:
                last_sense, senses = index, senses + 1
            if deliveries[index]:
                latched = obs["residual"], obs["cue"]
            assert (obs["step"], obs["age"], obs["senses"]) == (index + 1, index + 1 - last_sense, senses)
            assert (obs["residual"], obs["cue"]) == latched

    def test_totals_and_return_equal_a_recount_from_revealed_errors(self, task, make):
        env = make(reveal=True, cost=0.25)
        steps = play(env, 5)
        intervals, sense_count = [], sum(info["sensed"] for *_, info in steps)
        for (*_, info), delivered in zip(steps, list_deliveries(env, steps), strict=True):
            if delivered:
                intervals.append([])
            intervals[-1].append(info["error"] > 1)
        whole = env.unwrapped.sensing.world.episode_steps if task in ROBOTS else len(steps)
        intervals[-1] += [True] * (whole - len(steps))  # A fall loses the rest of the episode.
        spoiled = sum(len(interval) for interval in intervals if any(interval))
        totals = steps[-1][4]
        assert (totals["steps"], totals["intervals"]) == (whole, len(intervals))
        assert sum(step[4]["cost"] for step in steps) == 0.25 * sense_count
        if not env.unwrapped.sensing.world.has_tolerance:  # The reward is then the env's: 1 on success.
            assert {totals[key] for key in totals if key.startswith("violated")} == {-1}
            assert sum(step[1] for step in steps) == steps[-1][2] - 0.25 * sense_count
            return
        assert totals["violated_intervals"] == sum(map(any, intervals))
        assert totals["violated_interval_steps"] == spoiled
        assert totals["violated_steps"] == sum(map(sum, intervals))
        if task in COASTING:
            assert sum(step[1] for step in steps) == -spoiled - 0.25 * sense_count

    @pytest.mark.parametrize("mode", AutoresetMode)
    def test_native_batch_equals_gymnasiums_loop_over_single_envs(self, task, task_settings, mode):
        settings = task_settings(task) | {"max_episode_steps": 40}
        native = gym.make_vec(task, 3, autoreset_mode=mode, **settings)
        looped = gym.make_vec(task, 3, "sync", vector_kwargs={"autoreset_mode": mode}, **settings)
        single, rng = looped.envs[0], np.random.default_rng(0)
        assert data_equivalence(native.reset(seed=7), looped.reset(seed=7), exact=True)
        for _ in range(90):
            actions = np.array([sample_action(single, rng) for _ in range(3)])
            *ours, info = native.step(actions)
            *theirs, looped_info = looped.step(actions)
            assert data_equivalence(ours, theirs, exact=True)
            assert all((info[key] == looped_info[key]).all() for key in ("sensed", "cost"))
            ended = ours[2] | ours[3]
            if ended.any() and mode is AutoresetMode.SAME_STEP:
                assert data_equivalence(list(info["final_obs"]), list(looped_info["final_obs"]), exact=True)
                assert (info["final_info"]["cost"] == looped_info["final_info"]["cost"])[ended].all()
            if ended.any() and mode is AutoresetMode.DISABLED:
                restarts = [envs.reset(options={"reset_mask": ended}) for envs in (native, looped)]
                assert data_equivalence(*restarts, exact=True)

    def test_rendering_shows_the_episode_and_changes_nothing(self, make):
        drawn, plain, rng = make(render_mode="rgb_array"), make(), np.random.default_rng(0)
        drawn.reset(seed=1), plain.reset(seed=1)
        scenes = set()
        for _ in range(4):
            frame = drawn.render()
            scenes.add(frame[8:-40, 8:-8].tobytes())
            action = sample_action(plain, rng)
            assert data_equivalence(drawn.step(action), plain.step(action), exact=True)
        assert (frame.dtype, frame.shape[2]) == (np.uint8, 3)
        assert len(scenes) > 1

    @pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
    def test_a_copy_taken_mid_episode_replays_identically(self, make, clone):
        env, rng = make(reveal=True), np.random.default_rng(0)
        env.reset(seed=2)
        for _ in range(3):
            env.step(sample_action(env, rng))
        twin, done = clone(env), False
        while not done:
            action = sample_action(env, rng)
            step = env.step(action)
            assert data_equivalence(step, twin.step(action), exact=True)
            done = step[2] or step[3]

    def test_the_spec_survives_json(self, make):
        env = make(cost=0.375)
        rebuilt = gym.make(gym.envs.registration.EnvSpec.from_json(env.spec.to_json()))
        assert data_equivalence(play(env, 0), play(rebuilt, 0), exact=True)

    def test_seeds_matter(self, make):
        errors = [[step[4]["error"] for step in play(make(reveal=True), seed)] for seed in (0, 1)]
        assert errors[0] != errors[1]


@pytest.mark.parametrize("task", COASTING)
def test_motion_adds_up_from_the_last_sense(make):
    steps = play(make(), 6)
    for (before, *_), (after, *_, info) in itertools.pairwise(steps):
        assert "prediction" in after
        assert info["sensed"] or after["motion"] >= before["motion"]
        if "free_residual" not in after:  # Free keys correct the prediction on every step.
            assert info["sensed"] or (after["belief"] == before["prediction"]).all()
