import json

import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import ttest_rel

import sensegym
from sensegym.cli.main import main
from sensegym.core.seeds import Split, episode_seeds
from sensegym.stats.paired import paired_interval
from sensegym.wrappers import Chunked

STEP_COUNT, CHUNK_LENGTH = 24, 8


class Wind(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1e4, 1e4, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.normal(size=1), 0
        return self.position, {}

    def step(self, action):
        self.position, self.step_count = self.position + action + self.np_random.normal(), self.step_count + 1
        distance = abs(self.position[0])
        return self.position, -distance, False, self.step_count == STEP_COUNT, {"is_success": distance < 1.5}


def make_envs(num_envs):
    return gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Wind(), STEP_COUNT)] * num_envs)


def return_home(observations):
    return -observations[..., np.newaxis, :] * 0.6 ** np.arange(1, CHUNK_LENGTH + 1)[:, np.newaxis] / 1.5


def play_plain_loop(horizon, delay, seed):
    env, total = Wind(), 0
    observation, _ = env.reset(seed=seed)
    timeline = list(return_home(observation))
    for step in range(STEP_COUNT):
        if step and step % horizon == 0:
            timeline[step + delay :] = return_home(observation)[delay:]
        observation, reward, _, _, info = env.step(timeline[step])
        total += reward
    return total, info["is_success"]


@pytest.fixture(scope="module")
def table():
    return sensegym.sweep_horizons(make_envs, return_home, [8, 1, 3], [0, 2, 9], episodes=40, metric="return")


def test_every_cell_matches_a_plain_loop(table):
    frame, seeds = table.to_frame(), episode_seeds(0, Split.TEST, 40).tolist()
    assert frame["allowed"].to_list() == [True] * 5 + [False] * 4
    assert frame.filter(~frame["allowed"])["return"].null_count() == 4
    played = {}
    for row in frame.filter("allowed").iter_rows(named=True):
        episodes = np.array([play_plain_loop(row["horizon"], row["delay"], seed) for seed in seeds])
        assert [row["return"], row["success"]] == pytest.approx(episodes.mean(axis=0))
        played[row["horizon"], row["delay"]] = episodes[:, 0]
    assert table.best[0] == [1]
    row = frame.row(1, named=True)
    expected = ttest_rel(played[3, 0], played[1, 0]).confidence_interval(1 - 0.05 / 3)
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(expected)
    assert (row["horizon"], row["best"]) == (3, False)


def test_it_prints_plots_and_exports(table, tmp_path):
    rows = [line for line in repr(table).splitlines() if line.strip().startswith(("1 ", "8 "))]
    assert [row.count("chunk too short") for row in rows] == [1, 2] * 3
    assert ["*" in row for row in rows[:2]] == [True, False]
    assert table.to_csv().startswith("horizon,delay,allowed,best,return,return_low")
    assert table.to_latex().count(r"\begin{tabular}") == 3
    first_line = table.plot(tmp_path / "horizons.png").axes[0].lines[0]
    assert first_line.get_xydata().tolist() == table.to_frame()[:3, ["horizon", "return"]].to_numpy().tolist()


def test_a_function_that_makes_chunked_envs_gives_the_same_table(table):
    def make_env(delay):
        return Chunked(Wind(), return_home, delay=delay)

    actual = sensegym.sweep_horizons(make_env, horizons=[1, 3], delays=[2], episodes=40).to_frame()
    assert actual["return"].to_list() == pytest.approx(table.to_frame()["return"][3:5].to_list())


class Counting:
    row_counts = []

    def __call__(self, observations):
        self.row_counts.append(len(observations))
        return return_home(observations)


def test_a_cell_costs_one_pass():
    task = sensegym.make_chunk_task(make_envs, Counting())
    Counting.row_counts.clear()
    sensegym.sweep_horizons(task, horizons=[5, 7], delays=[0, 3], episodes=6)
    assert Counting.row_counts == [1] + [6] * (5 + 4 + 5)  # One call shows the chunk's length.


def test_it_resumes_until_the_policy_changes(tmp_path, capsys):
    def run(gain, horizons):
        def policy(observations):
            return gain * return_home(observations)

        table = sensegym.sweep_horizons(make_envs, policy, horizons, [0, 1], episodes=3, resume=tmp_path)
        return table.to_frame()["return"].to_list(), capsys.readouterr().err

    first, _ = run(1.0, [2])
    second, message = run(1.0, [2, 4])
    assert (second[::2], message) == (first, "Resuming: 2 of 4 jobs are done.\n")
    third, message = run(0.5, [2])
    assert (third != first, message) == (True, "")


def test_a_horizon_that_a_later_chunk_does_not_allow_is_marked():
    def policy(observations):
        return return_home(observations)[:, : CHUNK_LENGTH if len(observations) == 1 else 4]

    frame = sensegym.sweep_horizons(make_envs, policy, episodes=3).to_frame()
    assert frame["horizon", "allowed"].rows() == [(1, True), (2, True), (4, True), (8, False)]


class Offset(Wind):
    """Each step earns a large constant, less the index of its action in the chunk."""

    def __init__(self, scale):
        self.scale = scale

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        return observation, self.scale * (1000 - action[0]), terminated, truncated, {}


@pytest.mark.parametrize("scale", [1, 1e-5])
def test_a_small_sure_difference_is_no_tie_at_any_scale(scale):
    def make_env(delay):
        return Chunked(Offset(scale), lambda observation: np.arange(8)[:, np.newaxis], delay=delay)

    assert sensegym.sweep_horizons(make_env, horizons=range(1, 9), episodes=3).best == {0: [1]}


def test_the_defaults_follow_the_tasks_own_delay():
    table = sensegym.sweep_horizons(sensegym.make_chunk_task(make_envs, return_home, delay=3), episodes=2)
    assert (table.delays, table.horizons) == ([3], [1, 2, 4, 5, 8])


def test_a_shared_policy_that_depends_on_earlier_calls_is_reported(caplog):
    generator = np.random.default_rng(0)

    def policy(observation):
        return generator.normal(size=(8, 1))

    sensegym.evaluate(sensegym.Clock(3), lambda: Chunked(Wind(), policy), episodes=2)
    assert "policy with a memory" in caplog.text


def test_the_paired_interval_covers_success_rates_near_one():
    generator, ones = np.random.default_rng(0), np.ones(50)
    covered = 0
    for _ in range(1000):
        first, second = (generator.random(50) < rate for rate in (0.96, 0.999))
        _, low, high = paired_interval((first * ones, ones), (second * ones, ones))
        covered += low <= 0.96 - 0.999 <= high
    assert covered >= 950


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (make_envs, {"policy": return_home, "horizons": [7], "delays": [2]}, r"chunk's 8 actions.* 7 \+ 2"),
        (make_envs, {"policy": return_home, "horizons": [0]}, "horizon must be"),
        (make_envs, {"policy": return_home, "horizons": 4}, "give a list of horizons"),
        (make_envs, {"policy": return_home, "delay": 4}, r"delays=\[0, 4\]"),
        (lambda delay: Chunked(Wind(), return_home), {"delays": [2]}, "made with delay=2, but has delay=0"),
        ("SenseGym/PushTChunks-Coast-v0", {"policy": [1, 2]}, r"write horizons=\[1, 2\]"),
        ("Pendulum-v1", {}, "Pendulum-v1 has no chunking policy"),
        ("SenseGym/PushT-Control-v0", {"policy": return_home}, "already charges"),
    ],
)
def test_a_mistake_is_named(env, arguments, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        sensegym.sweep_horizons(env, **arguments)


def test_the_command_writes_what_the_function_returns(tmp_path, capsys):
    path = tmp_path / "task.py"
    path.write_text(
        "import numpy as np, sensegym\n"
        "task = sensegym.make_chunk_task('Pendulum-v1', lambda obs: np.stack([-obs[:, 2:]] * 4, axis=1))\n"
    )
    main(
        [
            "horizons",
            "--env",
            str(path),
            "--delays",
            "0",
            "1",
            "--episodes",
            "2",
            "--out",
            str(tmp_path),
            "--json",
        ]
    )
    expected = sensegym.sweep_horizons(path, delays=[0, 1], episodes=2)
    rows = json.loads(capsys.readouterr().out)
    assert [row["return"] for row in rows] == expected.to_frame()["return"].to_list()
    assert (tmp_path / "horizons.csv").read_text() == expected.to_csv()
    assert (tmp_path / "horizons.png").is_file()
