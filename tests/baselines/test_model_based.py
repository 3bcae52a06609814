"""The paper's schedulers beyond the switch bench, whose exact values are in tests/tasks/test_switch.py."""

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.wrappers import Coast, WithController

MODEL_BASED = ["mb-eig", "mb-cvar", "mb-worst-case"]
PAPERS = [*MODEL_BASED, "cusum", "eq-spec", "spectral-clock"]


def test_on_push_t_the_best_is_no_worse_than_the_odometer(odometer):
    ranking = sensegym.compare(
        [odometer, *MODEL_BASED], "SenseGym/PushT-Coast-v0", 0.1, episodes=200, seed=100
    )
    assert ranking.results[-1].scheduler == "Odometer"
    assert ranking.test("mb-cvar", "Odometer").significant


@pytest.mark.parametrize(
    ("task", "budget", "settings"),
    [
        ("SenseGym/HazardTrack-Coast-v0", 0.06, {}),
        ("SenseGym/Switch-Coast-v0", 0.08, {"persistent": True}),
        ("SenseGym/VNJEPA-Coast-v0", 0.25, {}),
        ("Test/Process-v0", 0.15, {"spread": 0.7}),
    ],
)
def test_they_clearly_beat_uniform(task, budget, settings):
    ranking = sensegym.compare(
        ["uniform", *MODEL_BASED], task, budget, episodes=150, seed=100, env_kwargs=settings
    )
    # Where risk persists, guarding against its worst case starves the other intervals.
    names = MODEL_BASED[:2] if settings.get("persistent") else MODEL_BASED
    assert max(ranking[name].weighted_icv for name in names) < 0.8 * ranking["uniform"].weighted_icv


def test_moment_matching_changes_mb_eig_only_where_there_are_branches():
    def score(task, **settings):
        scheduler = sensegym.make_scheduler("mb-eig", **settings)
        return sensegym.evaluate(scheduler, f"SenseGym/{task}-Coast-v0", 0.07, episodes=32).weighted_icv

    assert score("Switch") != score("Switch", moment_matched=True)
    assert score("Linear") == score("Linear", moment_matched=True)


@pytest.mark.parametrize("name", [*MODEL_BASED, "eq-spec", "spectral-clock"])
def test_none_coasts_past_a_replays_horizon(name, tmp_path):
    ends = np.cumsum(np.random.default_rng(0).integers(30, 70, 200))
    cue = np.arange(ends[-1]) % 2
    errors = np.where(cue[:, None], [0.1, 0.5, 2, 3, 4, 5, 6, np.inf], 0)
    sensegym.Traces(ends, errors, cue=cue, tolerance=1).save(tmp_path / "traces.npz")
    settings = {"path": tmp_path / "traces.npz"}
    policy = sensegym.calibrate(name, "SenseGym/Trace-Coast-v0", 0.16, episodes=50, env_kwargs=settings)
    env = gym.make("SenseGym/Trace-Coast-v0", **settings)
    for seed in range(5):
        (obs, _), done = env.reset(seed=seed), False
        while not done:
            assert obs["age"][0] <= 9
            obs, _, terminated, truncated, _ = env.step(int(policy(obs)))
            done = terminated or truncated


@pytest.mark.parametrize("name", PAPERS)
@pytest.mark.parametrize(("budget", "steps"), [(1, 20), (0.05, 20), (0.5, 2)])
@pytest.mark.parametrize("task", ["Test/Process-v0", "SenseGym/Switch-Coast-v0"])
def test_extreme_budgets_are_spent(name, task, budget, steps):
    settings = {"steps" if task.startswith("Test") else "episode_steps": steps}
    assert sensegym.evaluate(name, task, budget, episodes=20, env_kwargs=settings).budget == budget


@pytest.mark.parametrize("name", PAPERS)
@pytest.mark.parametrize("error", [0, np.inf, np.nan])
@pytest.mark.filterwarnings("error")
def test_ragged_traces_of_a_perfect_or_a_diverged_model(name, error, tmp_path):
    ends = np.cumsum(np.random.default_rng(0).integers(30, 70, 100))
    sensegym.Traces(ends, np.full((ends[-1], 16), error), tolerance=1).save(tmp_path / "traces.npz")
    settings = {"path": tmp_path / "traces.npz"}
    result = sensegym.evaluate(name, "SenseGym/Trace-Coast-v0", 0.2, episodes=50, env_kwargs=settings)
    assert result.budget == pytest.approx(0.2)
    # Where every coast is violated, only senses that follow one another are not.
    assert result.weighted_icv >= 0.8 if error != 0 else result.weighted_icv == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("name", PAPERS)
def test_they_run_on_a_users_wrapped_env(name):
    def make():
        env = Coast(gym.make("Pendulum-v1", max_episode_steps=20), tolerance=1.5, reset_fraction=0.2)
        return WithController(env, lambda belief: np.zeros(1, np.float32))

    result = sensegym.evaluate(name, make, 0.4, episodes=8, calibration_episodes=8, seed=100)
    assert result.budget == pytest.approx(0.4, abs=0.05)
    assert result.weighted_icv < 0.5


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("mb-cvar", "tail"),
        ("mb-worst-case", "least_weight"),
        ("cusum", "gain"),
        ("cusum", "allowance"),
        ("eq-spec", "alpha"),
        ("eq-spec", "alpha_mode"),
        ("spectral-clock", "alpha"),
        ("spectral-clock", "gain"),
    ],
)
def test_impossible_settings_are_refused_by_name(name, setting):
    with pytest.raises(sensegym.SenseGymError, match=setting):
        sensegym.make_scheduler(name, **{setting: -1})


@pytest.mark.parametrize("name", MODEL_BASED)
def test_they_read_the_models_uncertainty(name, share_of_uniform):
    assert share_of_uniform(name, redrawn=True) < 0.5


@pytest.mark.parametrize("name", MODEL_BASED)
def test_they_follow_a_lasting_change(name, share_of_uniform):
    assert share_of_uniform(name) < 0.6


def test_on_vn_jepa_they_keep_up_with_conformal():
    """Each one's fit moves its score by a tenth from seed to seed, so several are averaged."""
    names = ["conformal", *MODEL_BASED]
    runs = [
        sensegym.compare(names, "SenseGym/VNJEPA-Coast-v0", 0.15, episodes=1500, seed=seed)
        for seed in (101, 102, 103)
    ]
    scores = {name: np.mean([run[name].weighted_icv for run in runs]) for name in names}
    assert max(scores[name] for name in MODEL_BASED) < 1.05 * scores["conformal"]
