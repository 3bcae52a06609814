"""The same env, model and controller get the same score on every route, and it is a plain loop's."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st

import sensegym
from sensegym.wrappers import Chunked, Coast, WithController, vector
from tests.filters import CART, STEPS, KalmanFilter, control, play_plain_episode, predict_without_state

EPISODES = 3
SETUPS = [(KalmanFilter(), "position"), (predict_without_state, None), (predict_without_state, "true")]


def list_totals(totals, names):
    return [{name: totals[name][row] for name in names} for row in range(len(totals["steps"]))]


def play_vector_coast(envs, seeds, period):
    """Each row's totals for its first episode."""
    obs, _ = envs.reset(seed=seeds.tolist())
    totals = {}
    while len(totals) < len(seeds):
        obs, _, terminated, truncated, infos = envs.step(obs["age"][:, 0] >= period)
        ended, last = terminated | truncated, infos.get("final_info", infos)
        for row in np.flatnonzero(ended):
            totals.setdefault(row, {name: values[row] for name, values in last.items() if "steps" in name})
        if ended.any() and envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            obs, _ = envs.reset(options={"reset_mask": ended})
    return [totals[row] for row in range(len(seeds))]


@settings(max_examples=25)
@given(
    setup=st.sampled_from(SETUPS),
    period=st.integers(1, 6),
    delay=st.integers(0, 4),
    free_keys=st.sampled_from([(), ("odometry",)]),
    edge=st.sampled_from([np.inf, 0.9]),
    mode=st.sampled_from(list(AutoresetMode)),
    seed=st.integers(0, 99),
)
def test_every_live_route_gives_the_plain_loops_totals(setup, period, delay, free_keys, edge, mode, seed):
    model, ground_truth = setup
    sensing = {"tolerance": 0.5, "delay": delay, "free_keys": free_keys, "ground_truth": ground_truth}
    options = sensing | {"termination": "failure"}

    def make_envs(count):
        return gym.make_vec(CART, count, "sync", {"autoreset_mode": mode}, edge=edge)

    def make_env():
        return WithController(Coast(gym.make(CART, edge=edge), model, **options), control)

    routes = [
        make_env,
        sensegym.make_task(CART, model, control, env_kwargs={"edge": edge}, **options),
        sensegym.make_task(make_envs, model, control, num_envs=2, **options),
    ]
    runs = [
        sensegym.evaluate(sensegym.Clock(period - 1), env, episodes=EPISODES, seed=seed) for env in routes
    ]
    seeds = runs[0].per_episode.seeds
    expected = [play_plain_episode(model, seed, period, edge=edge, **sensing)[0] for seed in seeds]
    for run in runs:
        assert list_totals(run.per_episode.totals, expected[0]) == expected
    envs = vector.WithController(vector.Coast(make_envs(EPISODES), model, **options), control)
    for totals, expected_totals in zip(play_vector_coast(envs, seeds, period), expected, strict=True):
        assert {
            name: totals[name] for name in expected_totals if "steps" in name
        }.items() <= expected_totals.items()


def predict_pendulum(belief, action):
    return belief + np.array([0, 0, 0.15 * action[0]])


@settings(max_examples=10)
@given(
    model=st.sampled_from(["hold", predict_pendulum]), period=st.integers(1, 8), tolerance=st.floats(0.3, 3)
)
def test_chunks_traces_and_logs_score_as_a_task_does_under_the_same_actions(model, period, tolerance):
    torque, clock = np.full(1, 0.7, np.float32), sensegym.Clock(period - 1)
    task = sensegym.make_task(
        "Pendulum-v1",
        model,
        lambda beliefs: np.tile(torque, (len(beliefs), 1)),
        tolerance,
        max_episode_steps=20,
    )

    def make_chunked():
        return Chunked(
            gym.make("Pendulum-v1", max_episode_steps=20), lambda _: [torque] * 9, model, tolerance
        )

    expected = sensegym.evaluate(clock, task, episodes=4).per_episode
    traces = sensegym.record_traces(None, task, episodes=4, seed=int(expected.seeds[0]))
    traces = sensegym.Traces(traces.episode_ends, traces.errors, shards=[3] * 4, tolerance=tolerance)
    chunked = sensegym.evaluate(clock, make_chunked, episodes=4)
    replayed = sensegym.evaluate(clock, "SenseGym/Trace-Coast-v0", episodes=4, env_kwargs={"path": traces})
    assert chunked.weighted_icv == replayed.weighted_icv == expected.weighted_icv
    assert chunked.budget == replayed.budget == pytest.approx(expected.budget)


@pytest.mark.parametrize("route", ["task", "factory"])
def test_an_early_end_without_a_success_flag_is_asked_about(route):
    def pump(state):
        return np.where(state[..., 1] < 0, 0, 2)

    def score(**options):
        def make_env():
            return WithController(Coast(gym.make("MountainCar-v0"), tolerance=5, **options), pump)

        env = (
            make_env
            if route == "factory"
            else sensegym.make_task("MountainCar-v0", "hold", pump, 5, **options)
        )
        return sensegym.evaluate(sensegym.Clock(0), env, episodes=2).weighted_icv

    with pytest.raises(sensegym.SenseGymError, match=r'of 200 steps.*termination="success"'):
        score()
    assert score(termination="success") == 0
    assert score(termination="failure") > 0.25


class EndsAt(gym.Wrapper):
    def __init__(self, env, step, terminated=False, truncated=False):
        super().__init__(env)
        self.last_step, self.flags = step, (terminated, truncated)

    def reset(self, **options):
        self.step_count = 0
        return self.env.reset(**options)

    def step(self, action):
        observation, reward, *flags, info = self.env.step(action)
        self.step_count += 1
        return observation, reward, *(self.flags if self.step_count == self.last_step else flags), info


@pytest.mark.parametrize("terminated", [False, True])
def test_a_truncation_is_never_a_failure(terminated):
    def make_bare():
        return EndsAt(gym.make(CART), 9, terminated, truncated=True)

    task = sensegym.make_task(
        lambda count: gym.vector.SyncVectorEnv([make_bare] * count), "hold", control, 99
    )
    for env in (task, lambda: WithController(Coast(make_bare(), tolerance=99), control)):
        result = sensegym.evaluate(sensegym.Clock(2), env, episodes=2)
        assert (result.weighted_icv, result.per_episode.totals["steps"].tolist()) == (0, [10, 10])


def test_a_tasks_timeout_is_truncated_alone_and_its_fall_terminated_alone():
    for edge, expected in ((np.inf, (False, True)), (0.01, (True, False))):
        task = sensegym.make_task(CART, "hold", control, 1, termination="failure", env_kwargs={"edge": edge})
        env, flags = gym.make(task), (False, False)
        env.reset(seed=0)
        while not any(flags):
            flags = env.step(1)[2:4]
        assert flags == expected


def test_an_outer_wrapper_cannot_hide_a_fall():
    def make_env():
        return EndsAt(WithController(Coast(gym.make(CART), tolerance=1), control), 5, terminated=True)

    with pytest.raises(sensegym.SenseGymError, match="put that wrapper inside Coast"):
        sensegym.evaluate("uniform", make_env, 0.5, episodes=2)


class EditInfos(gym.vector.VectorWrapper):
    def __init__(self, env, edit):
        super().__init__(env)
        self.edit = edit

    def step(self, actions):
        *result, infos = self.env.step(actions)
        return *result, self.edit(infos)


def make_same_step_envs(count):
    def mark_success(env):
        class Marked(gym.Wrapper):
            def step(self, action):
                *result, _ = self.env.step(action)
                return *result, {"success": result[2]}

        return Marked(EndsAt(env, 5, terminated=True))

    return gym.make_vec(CART, count, "sync", {"autoreset_mode": "SameStep"}, wrappers=[mark_success])


def test_vector_envs_that_omit_something_are_read_right_or_it_is_named():
    def score(make_envs):
        result = sensegym.evaluate(
            sensegym.Clock(2), sensegym.make_task(make_envs, "hold", control, 0.6), episodes=6
        )
        return result.weighted_icv, result.outcomes

    def without_metadata(count):
        envs = make_same_step_envs(count)
        envs.metadata = {}
        return envs

    def without_mode(count):
        envs = without_metadata(count)
        del envs.autoreset_mode
        return envs

    def inline(infos):
        return {key: infos[key] for key in infos if "final_info" not in key} | infos.get("final_info", {})

    expected = score(make_same_step_envs)
    assert (0 < expected[0] < 1, expected[1]["success"]) == (True, 1)
    assert (
        score(without_metadata)
        == score(lambda count: EditInfos(make_same_step_envs(count), inline))
        == expected
    )
    with pytest.raises(sensegym.SenseGymError, match="autoreset_mode"):
        score(without_mode)
    with pytest.raises(sensegym.SenseGymError, match="final_obs"):
        score(lambda count: EditInfos(make_same_step_envs(count), lambda infos: {}))


def test_an_inner_record_of_episodes_survives_a_same_step_reset():
    envs = vector.Coast(gym.wrappers.vector.RecordEpisodeStatistics(make_same_step_envs(2)))
    envs.reset(seed=0)
    infos = [envs.step(np.zeros((2, 2)))[4] for _ in range(5)][-1]
    assert infos["final_info"]["episode"]["l"].tolist() == [5, 5]


def test_an_env_may_return_tensors():
    torch = pytest.importorskip("torch")

    class ToTensors(gym.vector.VectorWrapper):
        def step(self, actions):
            observations, *rest, infos = self.env.step(actions)
            return (
                {key: torch.as_tensor(observations[key]) for key in observations},
                *map(torch.as_tensor, rest),
                infos,
            )

    first, second = (
        sensegym.evaluate(sensegym.Clock(2), sensegym.make_task(make_envs, "hold", control, 0.6), episodes=4)
        for make_envs in (make_same_step_envs, lambda count: ToTensors(make_same_step_envs(count)))
    )
    assert first == second


@pytest.mark.parametrize("is_custom", [False, True])
def test_text_in_a_dict_reaches_the_controller_and_is_no_part_of_the_error(is_custom):
    class Instruction(gym.Space):
        def sample(self, mask=None, probability=None):
            return "stay"

        def __eq__(self, other):
            return isinstance(other, Instruction)

    def make_bare():
        env = gym.make(CART)
        space = gym.spaces.Dict(
            dict(env.observation_space, goal=Instruction() if is_custom else gym.spaces.Text(9))
        )
        return gym.wrappers.TransformObservation(
            env, lambda observation: observation | {"goal": "stay"}, space
        )

    def obey(belief):
        assert set(np.ravel(belief["goal"])) == {"stay"}
        return control(belief)

    def model(belief, action):
        return belief | predict_without_state(belief, action)

    task = sensegym.make_task(lambda count: gym.vector.SyncVectorEnv([make_bare] * count), model, obey, 0.6)
    plain = sensegym.make_task(CART, predict_without_state, control, 0.6)
    envs = plain, task, lambda: WithController(Coast(make_bare(), model, tolerance=0.6), obey)
    assert len({sensegym.evaluate(sensegym.Clock(2), env, episodes=4).weighted_icv for env in envs}) == 1


@pytest.mark.parametrize("route", ["task", "factory"])
def test_a_nan_reward_is_named_on_its_step(route):
    def make_bare():
        return gym.wrappers.TransformReward(gym.make(CART), lambda reward: np.nan)

    def score():
        if route == "factory":
            return sensegym.evaluate("uniform", lambda: WithController(Coast(make_bare()), control), 0.5)
        return sensegym.make_task(
            lambda count: gym.vector.SyncVectorEnv([make_bare] * count), "hold", control
        )

    with pytest.raises(sensegym.SenseGymError, match="reward must be finite, got nan on step 1"):
        score()


def test_forced_senses_are_those_that_the_scheduler_did_not_choose():
    class Never(sensegym.Scheduler):
        threshold = 1

        def urgency(self, obs):
            return obs["step"][:, 0] == 2

    task = sensegym.make_task(CART, "hold", control, 1)
    assert sensegym.evaluate("uniform", task, 0.2, episodes=2).forced_sense_fraction == 0
    # It chooses step 2, and the watchdog forces steps 8, 14 and 20.
    assert sensegym.evaluate(Never, task, 0.5, episodes=2).forced_sense_fraction == 3 / 4
    chunks = sensegym.evaluate(
        sensegym.Clock(STEPS), lambda: Chunked(gym.make(CART), lambda _: np.zeros((5, 1))), episodes=2
    )
    assert chunks.forced_sense_fraction == 1
