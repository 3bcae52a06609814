import csv
import io
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from distributed import LocalCluster
from PIL import Image

import sensegym
from sensegym.evaluation import rollout
from sensegym.scheduling.registry import shipped_schedulers

TASK = "Test/Process-v0"
CUED = {"episodes": 40, "env_kwargs": {"spread": 0.5, "steps": 40}}


def pendulum(gain=0.15):
    def model(beliefs, actions):
        return beliefs + gain * actions * np.array([0, 0, 1])

    return sensegym.make_task(
        "Pendulum-v1", model, lambda beliefs: -beliefs[:, 2:], 2.0, max_episode_steps=30
    )


def weighted(weight):
    class Weighted(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["age"][:, 0] + weight * obs["motion"][:, 0]

    return Weighted


@pytest.fixture
def played(monkeypatch):
    """The scheduler's class name and the episodes, for each batch that is played."""
    batches, play = [], rollout._play

    def counted(batch, running, seeds, watch):
        batches.append((type(running.scheduler).__name__, seeds))
        return play(batch, running, seeds, watch)

    monkeypatch.setattr(rollout, "_play", counted)
    return batches


def test_each_row_is_what_evaluate_gives(odometer):
    schedulers = ["uniform", "mb-eig", "mb-cvar", "conformal", "eq-spec", odometer()]
    table = sensegym.sweep(schedulers, TASK, [0.2, 0.1], seeds=range(2), **CUED)
    rows = table.to_frame().to_dicts()
    assert len({(row["scheduler"], row["target_budget"], row["seed"]) for row in rows}) == len(rows) == 24
    for row in rows:
        scheduler = odometer if row["scheduler"] == "Odometer" else row["scheduler"]
        alone = sensegym.evaluate(
            scheduler, TASK, row["target_budget"], seed=row.pop("seed"), **CUED
        ).to_dict()
        assert row | {"outcomes": {}} == alone
    both = [
        row["weighted_icv"] for row in rows if (row["scheduler"], row["target_budget"]) == ("uniform", 0.1)
    ]
    pooled = table.comparisons[TASK][0.1]["uniform"]
    assert (pooled.weighted_icv, pooled.episodes) == (pytest.approx(np.mean(both)), 80)


def test_fitting_rollouts_are_played_once_and_a_score_takes_few_passes(played):
    names = shipped_schedulers()
    table = sensegym.sweep(names, TASK, [0.1, 0.2], episodes=200, env_kwargs=CUED["env_kwargs"])
    assert sum(len(seeds) for _, seeds in played) / 200 / len(table) <= 7
    played.clear()
    sensegym.sweep(["mb-eig", "mb-cvar", "mb-worst-case"], TASK, [0.1], **CUED)
    assert [name for name, _ in played].count("_Coin") == 1


def test_workers_and_a_cluster_give_the_same():
    def rows(**where):
        return (
            sensegym.sweep(["random", weighted(2)], pendulum(), [0.2, 0.3], episodes=8, **where)
            .to_frame()
            .rows()
        )

    with LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        processes=False,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address=None,
    ) as cluster:
        assert rows() == rows(workers=2) == rows(cluster=cluster.scheduler_address)


def test_a_sweep_resumes_only_what_is_unchanged(played, tmp_path):
    def scored(scheduler, task, seeds):
        played.clear()
        table = sensegym.sweep(["uniform", scheduler], task, [0.2], seeds=seeds, episodes=33, resume=tmp_path)
        return table.to_frame().rows(), {(name, seeds[0]) for name, seeds in played if len(seeds) == 33}

    first, _ = scored(weighted(2), pendulum(), [0])
    assert scored(weighted(2), pendulum(), [0]) == (first, set())
    assert len(scored(weighted(2), pendulum(), [0, 1])[1]) == 2
    assert [name for name, _ in scored(weighted(2.001), pendulum(), [0])[1]] == ["Weighted"]
    assert len(scored(weighted(2), pendulum(0.1501), [0])[1]) == 2


def test_tables_mark_ties_and_keep_names_as_text(odometer, tmp_path):
    names = {
        "=1+1": odometer,
        r"[a_b] & \c 100%": odometer,
        "uniform": "uniform",
        "Oracle": "clairvoyant",
    }
    table = sensegym.sweep(names, TASK, [0.1], episodes=300, env_kwargs={"spread": 0.7})
    assert table.to_csv(tmp_path / "scores.csv") == (tmp_path / "scores.csv").read_text()
    assert [row["scheduler"] for row in csv.DictReader(io.StringIO(table.to_csv()))] == [
        "'=1+1",
        *list(names)[1:],
    ]
    rows = dict(
        line.rsplit(" & ", 1) for line in table.to_latex().splitlines() if " & $" in line or "textbf" in line
    )
    escaped = r"{[}a\_b] \& \textbackslash{}c 100\%"
    assert {name: "textbf" in entry for name, entry in rows.items()} == {
        "Oracle": False,
        "=1+1": True,
        escaped: True,
        "uniform": False,
    }
    assert f"{table.results[2].weighted_icv:.3f}" in rows["uniform"]
    assert str(table).count(") *") == 2
    table.plot(tmp_path / "frontier.png")
    assert Image.open(tmp_path / "frontier.png").width > 400


def test_a_sweep_ranks_by_any_outcome():
    table = sensegym.sweep(
        {"often": sensegym.Clock(1), "seldom": sensegym.Clock(5)},
        pendulum(),
        [0.6],
        episodes=30,
        metric="-return",
    )
    first, second = table.comparisons["Pendulum-v1"][0.6]
    assert first.outcomes["return"] < second.outcomes["return"]
    assert sorted(table.to_frame()["return"]) == [first.outcomes["return"], second.outcomes["return"]]


@pytest.mark.parametrize(  # PushTChunks has no tolerance.
    "task", [task for task in sensegym.list_tasks() if "-Coast-" in task and "Chunks" not in task]
)
def test_the_clairvoyant_has_no_violation_given_enough_senses(task, task_settings, limit_episode_steps):
    limit_episode_steps(100)
    settings = {"delay": 0} if "Navigation" in task else task_settings(task)  # It is refused under delay.
    comparison = sensegym.compare(["uniform", "clairvoyant"], task, 0.3, episodes=12, env_kwargs=settings)
    totals = comparison["clairvoyant"].per_episode.totals
    fell = totals["played_steps"] < totals["steps"]  # No sense can save a robot from every fall.
    assert fell.mean() < 0.2
    assert not totals["violated_intervals"][~fell].any()
    assert (comparison.rank("clairvoyant"), comparison.rank("uniform")) == (None, 1)


def test_the_clairvoyant_leads_the_best_scheduler_and_lends_nobody_its_sight():
    task = "SenseGym/PushT-Coast-v0"
    comparison = sensegym.compare(["hazard-clock", "clairvoyant"], task, 0.04, episodes=100)
    assert comparison["clairvoyant"].weighted_icv < 0.7 * comparison["hazard-clock"].weighted_icv
    heir = type("Heir", (type(sensegym.make_scheduler("clairvoyant")),), {})
    for attempt in (
        lambda: sensegym.evaluate(heir, task, 0.1),
        lambda: sensegym.calibrate("clairvoyant", task, 0.1),
        lambda: sensegym.check_scheduler("clairvoyant"),
    ):
        with pytest.raises(sensegym.SenseGymError, match="cannot be deployed"):
            attempt()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"budgets": []}, "at least one of its budgets"),
        ({"budgets": [0.1, 2]}, "budget"),
        ({"seeds": [0, -1]}, "seed"),
        ({"seeds": 3}, "a list of seeds"),
        ({"metric": "retrun"}, "unknown metric 'retrun'"),
        ({"schedulers": ["uniform", "uniform"]}, "different names"),
        ({"workers": 0}, "workers"),
    ],
)
def test_bad_input_is_named_before_any_work(changes, cause, played):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        sensegym.sweep(**{"schedulers": ["uniform"], "env": TASK, "budgets": [0.1]} | changes)
    assert played == []


def test_settings_that_show_only_on_long_coasts_void_a_kept_score(tmp_path):
    def every(period):
        class Every(sensegym.Scheduler):
            threshold = 1

            def urgency(self, obs):
                return obs["age"][:, 0] >= period

        return Every

    def budget(period):
        (result,) = sensegym.sweep([every(period)], TASK, [0.2], episodes=4, resume=tmp_path)
        return result.budget

    assert [budget(8), budget(10)] == [0.13, 0.1]


def test_one_table_has_one_metric_and_shows_who_overspends():
    def goal(count):
        def make():
            env = gym.make("Pendulum-v1", max_episode_steps=12)
            step = env.step
            env.step = lambda action: (*step(action)[:4], {"is_success": True} if action[0] > 0.99 else {})
            return env

        return gym.vector.SyncVectorEnv([make] * count)

    class Always(sensegym.Scheduler):
        threshold = 0

        def urgency(self, obs):
            return obs["age"][:, 0]

    # The belief counts the steps since the last sense, and only a fresh one succeeds.
    task = sensegym.make_task(
        goal, lambda belief, action: belief + 100, lambda beliefs: 1.0 * (beliefs[:, :1] < 50)
    )
    table = sensegym.sweep(["uniform"], task, [2 / 13, 1], episodes=4)
    assert [
        (each.metric, each["uniform"].outcomes["success"]) for each in table.comparisons["task"].values()
    ] == [("success", 0), ("success", 1)]
    table = sensegym.sweep(["uniform", Always], task, [2 / 13], episodes=4)
    assert "spends 1" in str(table)
    assert "spends 1" in table.to_latex()
    assert table.comparisons["task"][2 / 13].rank("Always") == 2


def test_the_clairvoyant_does_not_trail_uniform_where_giving_up_is_fatal():
    def balance(states):
        return states @ [0.1, 0.3, 5, 1] > 0

    task = sensegym.make_task("CartPole-v1", "velocity", balance, 0.3, max_episode_steps=60)
    comparison = sensegym.compare(["uniform", "clairvoyant"], task, 0.3, episodes=32)
    assert comparison["clairvoyant"].weighted_icv <= comparison["uniform"].weighted_icv


def test_a_sweep_takes_little_more_memory_than_evaluate_on_wide_observations():
    class Wide(gym.Env):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (2000,))
        action_space = gym.spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.zeros(2000, np.float32), {}

        def step(self, action):
            return np.full(2000, self.np_random.normal(), np.float32), 0.0, False, False, {}

    def make_envs(count):
        return gym.vector.SyncVectorEnv([lambda: gym.wrappers.TimeLimit(Wide(), 20)] * count)

    def measure_peak(function):
        tracemalloc.start()
        try:
            function()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    task = sensegym.make_task(make_envs, "hold", lambda beliefs: np.zeros(len(beliefs), int), 50)
    sizes = {"episodes": 16, "calibration_episodes": 16}
    sensegym.sweep(["mb-cvar"], task, [0.2], **sizes)  # Imports and compiles.
    evaluate_peak = measure_peak(lambda: sensegym.evaluate("mb-cvar", task, 0.2, **sizes))
    assert measure_peak(lambda: sensegym.sweep(["mb-cvar"], task, [0.2], **sizes)) < 1.3 * evaluate_peak
