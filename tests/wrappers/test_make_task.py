import pickle

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from PIL import Image
from scipy.stats import ttest_1samp, ttest_rel

import sensegym
from sensegym.cli.main import main
from sensegym.wrappers import Coast, WithController

WALK, STEPS = "Test/Walk-v0", 30


def model(belief, action):
    return belief + action


def controller(beliefs):
    return np.clip(-0.5 * beliefs, -1, 1)


def walks(mode=AutoresetMode.NEXT_STEP, kind="sync"):
    return lambda count, **settings: gym.make_vec(WALK, count, kind, {"autoreset_mode": mode}, **settings)


def recount(seeds, period, edge=np.inf, forfeits=True):
    """Each episode's senses, played steps, spoiled steps, scored steps and return, on the bare env."""
    env, rows = gym.make(WALK, edge=edge), []
    for seed in seeds:
        belief, _ = env.reset(seed=int(seed))
        intervals, total, ended = [[False]], 0.0, False
        while not ended:
            action = controller(belief).astype(np.float32)
            truth, reward, fell, cut, _ = env.step(action)
            belief, total, ended = model(belief, action), total + reward, fell or cut
            if len(intervals[-1]) == period:
                belief, intervals = truth, [*intervals, [False]]
            else:
                intervals[-1].append(abs(belief - truth)[0] > 0.7)
        played = sum(map(len, intervals))
        intervals[-1] += [True] * (STEPS + 1 - played) * forfeits
        spoiled = sum(len(interval) for interval in intervals if any(interval))
        rows.append((len(intervals), played, spoiled, sum(map(len, intervals)), total))
    return np.array(rows).T


SOURCES = {
    "id": (WALK, {}),
    **{mode.value: (walks(mode), {}) for mode in AutoresetMode},
    **{f"async {mode.value}": (walks(mode, "async"), {"num_envs": 3}) for mode in AutoresetMode},
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_score_is_a_plain_recount_in_which_a_fall_forfeits_the_rest(source):
    env, options = SOURCES[source]
    task = sensegym.make_task(env, model, controller, 0.7, env_kwargs={"edge": 1.2}, **options)
    result = sensegym.evaluate(sensegym.Clock(4), task, episodes=12)
    senses, played, spoiled, steps, returns = recount(result.per_episode.seeds, 5, edge=1.2)
    assert played.min() < played.max() == steps.min() == STEPS + 1
    assert result.per_episode.totals["violated_interval_steps"].tolist() == spoiled.tolist()
    assert result.weighted_icv == spoiled.sum() / steps.sum()
    assert result.budget == pytest.approx(senses.sum() / played.sum())
    assert result.outcomes == pytest.approx({"return": returns.mean(), "steps": played.mean() - 1})


@pytest.mark.parametrize(
    "how",
    [{"env_kwargs": {"edge": 1.2, "goal": True}}, {"env_kwargs": {"edge": 1.2}, "termination": "success"}],
)
def test_reaching_a_goal_forfeits_nothing(how):
    task = sensegym.make_task(WALK, model, controller, 0.7, outcomes=["offset"], **how)
    result = sensegym.evaluate(sensegym.Clock(4), task, episodes=40)
    _, played, spoiled, _, _ = recount(result.per_episode.seeds, 5, edge=1.2, forfeits=False)
    assert result.weighted_icv == spoiled.sum() / played.sum()
    assert result.outcomes["offset"] > 1.2 * np.mean(played <= STEPS) > 0
    if "termination" not in how:
        assert result.outcomes["success"] == pytest.approx(np.mean(played <= STEPS), abs=0.03)


def test_falling_over_never_improves_a_score():
    def score(edge):
        task = sensegym.make_task(
            WALK, model, controller, 0.7, env_kwargs={"edge": edge}, termination="failure"
        )
        return sensegym.evaluate(sensegym.Clock(4), task, episodes=50).per_episode.totals[
            "violated_interval_steps"
        ]

    standing, falling = score(np.inf), score(0.6)
    assert (falling >= standing).all()
    assert falling.sum() > 2 * standing.sum()


def test_an_env_without_a_time_limit_is_measured_against_its_longest_episode(walk):
    class Timed(gym.Wrapper):
        def reset(self, **options):
            self.left = 20
            return self.env.reset(**options)

        def step(self, action):
            self.left -= 1
            obs, reward, fell, _, info = self.env.step(action)
            return obs, reward, fell, not self.left, info

    task = sensegym.make_task(
        lambda count: gym.vector.SyncVectorEnv([lambda: Timed(walk(1.0))] * count), model, controller, 0.7
    )
    totals = sensegym.evaluate("uniform", task, 0.2, episodes=20).per_episode.totals
    assert totals["played_steps"].min() < totals["steps"].min() == totals["steps"].max() == 21


@pytest.mark.parametrize("name", ["uniform", "mb-eig", "clairvoyant"])
def test_it_scores_as_the_single_wrappers_do_at_any_batch_size(name):
    def single():
        return WithController(Coast(gym.make(WALK), model, tolerance=0.7), controller)

    envs = single, *(sensegym.make_task(WALK, model, controller, 0.7, num_envs=rows) for rows in (None, 7))
    scores = [sensegym.evaluate(name, env, 0.15, episodes=20).weighted_icv for env in envs]
    assert scores == pytest.approx(scores[:1] * 3)


@pytest.mark.parametrize("form", ["dict", "image"])
def test_dict_and_image_observations(form):
    def level(beliefs):
        image = beliefs["image"] if form == "dict" else beliefs
        return (128 - image[..., 0, 0, :].astype(float)) / 40

    task = sensegym.make_task(WALK, "hold", level, 0.06, env_kwargs={"form": form})
    single = WithController(Coast(gym.make(WALK, form=form), tolerance=0.06), level)
    env = gym.make(task)
    assert env.observation_space == single.observation_space
    env.reset(seed=3), single.reset(seed=3)
    for sense in (0, 0, 1, 0, 1):
        ours, theirs = env.step(sense)[0], single.step(sense)[0]
        for key in ours:
            np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-5)
    assert sensegym.evaluate("uniform", task, 0.2, episodes=8).weighted_icv > 0
    assert sensegym.record_traces(None, task, episodes=3).lengths.tolist() == [STEPS + 1] * 3


def test_a_native_vector_env_with_discrete_actions():
    def balance(states):
        return states @ [0.1, 0.3, 5, 1] > 0

    task = sensegym.make_task(
        lambda count: gym.make_vec("CartPole-v1", count, max_episode_steps=60), "hold", balance, 0.3
    )
    often, seldom = (sensegym.evaluate("uniform", task, budget, episodes=16) for budget in (1, 0.1))
    assert (often.env, often.outcomes["return"], often.weighted_icv) == ("CartPole-v1", 60, 0)
    assert seldom.outcomes["return"] < 30
    assert seldom.weighted_icv > 0.9


def test_a_torch_ensembles_uncertainty_reaches_the_scheduler():
    class Member(torch.nn.Linear):
        def forward(self, belief, action):
            return belief + action + self.bias

    class Disagreement(sensegym.Scheduler):
        def urgency(self, obs):
            assert obs["uncertainty"] == pytest.approx(obs["age"] * spread / 0.7, rel=1e-3)
            return obs["uncertainty"][:, 0]

    members = [Member(1, 1) for _ in range(3)]
    spread = np.std([member.bias.item() for member in members])
    task = sensegym.make_task(WALK, sensegym.Ensemble(members), controller, 0.7)
    envs = gym.make_vec(task, 4)
    obs, _ = envs.reset(seed=0)
    for _ in range(9):
        obs, *_ = envs.step(Disagreement().urgency(obs) > 3.5 * spread / 0.7)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_rows_restart_alone_and_a_controllers_memory_follows(mode):
    class Integrator:
        def reset(self, mask):
            self.total = np.where(mask[:, None], 0, getattr(self, "total", 0))

        def __call__(self, beliefs):
            self.total = self.total + beliefs
            return np.clip(-0.4 * beliefs - 0.05 * self.total, -1, 1)

    task = sensegym.make_task(
        walks(mode), model, Integrator(), 0.7, env_kwargs={"edge": 0.9}, termination="failure"
    )
    native, separate = (gym.make_vec(task, 3, kind) for kind in ("vector_entry_point", "sync"))
    np.testing.assert_equal(native.reset(seed=5)[0], separate.reset(seed=5)[0])
    endings = 0
    for step in range(60):
        ours, theirs = (envs.step(np.full(3, step % 3 == 0, int)) for envs in (native, separate))
        np.testing.assert_equal(ours[:4], theirs[:4])
        endings += (ours[2] | ours[3]).sum()
    assert endings > 5


def test_it_goes_wherever_an_id_does():
    task = pickle.loads(cloudpickle.dumps(sensegym.make_task(WALK, model, controller, 0.7)))
    check_env(gym.make(task).unwrapped, skip_render_check=True)
    sensegym.check_scheduler("cusum", task, 0.2)
    policy = sensegym.calibrate("uniform", task, alpha=0.1, episodes=60)
    assert sensegym.evaluate(policy, task, episodes=40).certified
    assert not sensegym.evaluate(
        policy, sensegym.make_task(WALK, "hold", controller, 0.7), episodes=40
    ).certified
    own = sensegym.record_traces(model, WALK, episodes=5, policy=controller, tolerance=0.7)
    traces = sensegym.record_traces(None, task, episodes=5)
    assert traces.tolerance == 0.7
    np.testing.assert_allclose(traces.errors, own.errors, atol=1e-5)
    envs = sensegym.sb3.make_vec_env(task, 3, seed=0)
    envs.reset()
    *_, infos = [envs.step(np.zeros(3, int)) for _ in range(STEPS)][-1]
    assert [info["episode"]["r"] for info in infos] == [
        -1 - info["violated_interval_steps"] for info in infos
    ]


def test_the_commands_take_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    parts = "lambda belief, action: belief + action, lambda beliefs: -beliefs / 2"
    (tmp_path / "mine.py").write_text(f"import sensegym\ntask = sensegym.make_task({WALK!r}, {parts}, 0.7)")
    main(["evaluate", "uniform", "--env", "mine.py", "--budget", "0.2", "--episodes", "20"])
    figure = f"{sensegym.evaluate('uniform', 'mine.py', 0.2, episodes=20).weighted_icv:.4f}"
    assert figure in capsys.readouterr().out
    main(
        [
            "bench",
            "--env",
            "mine.py",
            "--schedulers",
            "uniform",
            "clairvoyant",
            "--budgets",
            "0.2",
            "--episodes",
            "20",
            "--workers",
            "1",
        ]
    )
    assert figure[:4] in (tmp_path / "runs/bench.csv").read_text()
    main(["watch", "uniform", "--env", "mine.py", "--budget", "0.2", "--out", "walk.gif"])
    assert Image.open("walk.gif").n_frames == STEPS + 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"model": lambda belief, action: np.append(belief, action)},
            r"the model's predict.* must return shape",
        ),
        ({"model": lambda belief, action: belief * np.nan}, "the model predicted NaN"),
        (
            {"controller": lambda belief: np.array([-belief[0]])},
            r"the controller must return shape \(7, 1\), got \(1, 1\)",
        ),
        ({"controller": lambda beliefs: beliefs * np.nan}, "the controller returned NaN"),
        ({"controller": None}, "the controller.* must be a function"),
        ({"env": "Wlak-v0"}, "cannot make Wlak-v0"),
        ({"env": lambda count: gym.make(WALK)}, "expected a Gymnasium vector env"),
        ({"env": lambda count: gym.make_vec(WALK, 2)}, "asked for 7 envs"),
        ({"env": gym.make_vec(WALK, 2)}, "a function from num_envs"),
        ({"env": lambda count: gym.wrappers.vector.DictInfoToList(walks()(count))}, "infos must be a dict"),
        ({"max_episode_steps": 0}, "max_episode_steps must be"),
        ({"outcomes": ["ofset"]}, "no number 'ofset'; it has offset"),
        ({"tolerance": -1}, "tolerance"),
    ],
)
def test_a_mistake_is_named_at_once(changes, cause):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        sensegym.make_task(
            **{"env": WALK, "model": model, "controller": controller, "tolerance": 1} | changes
        )


@pytest.mark.parametrize(
    ("changes", "error_type", "note"),
    [
        ({"model": lambda belief: belief}, TypeError, "predict.* with one row"),
        ({"model": lambda beliefs, actions: beliefs[:, :1]}, IndexError, "sets batched = True"),
        (
            {"controller": lambda belief: [1] if belief > 0 else [0]},
            ValueError,
            "controller with a batch of 7",
        ),
        ({"env": lambda: gym.make_vec(WALK, 2)}, TypeError, "num_envs=7"),
    ],
)
def test_a_users_exception_keeps_its_type_and_gains_a_note(changes, error_type, note):
    with pytest.raises(error_type, match=note) as caught:
        sensegym.make_task(
            **{"env": WALK, "model": model, "controller": controller, "tolerance": 1} | changes
        )
    assert caught.type is error_type


def test_without_a_tolerance_there_are_outcomes_and_no_icv():
    task = sensegym.make_task(WALK, model, controller)
    comparison = sensegym.compare(
        {"often": sensegym.Clock(1), "seldom": sensegym.Clock(14)}, task, episodes=40
    )
    returns = {
        name: recount(comparison[name].per_episode.seeds, period)[4]
        for name, period in (("often", 2), ("seldom", 15))
    }
    test = comparison.test("often", "seldom")
    expected = ttest_rel(returns["often"], returns["seldom"])
    assert (comparison.metric, comparison.rank("often"), comparison.rank("seldom")) == ("return", 1, 2)
    assert test.p_value == pytest.approx(expected.pvalue, rel=1e-3)
    assert comparison["often"].interval("return") == pytest.approx(
        ttest_1samp(returns["often"], 0).confidence_interval()
    )
    assert np.isnan(comparison["often"].weighted_icv)
    assert comparison["often"].to_dict()["icv"] is None
    assert "ICV" not in str(comparison)
    for needy in (
        {"scheduler": "mb-eig", "budget": 0.2},
        {"scheduler": "uniform", "alpha": 0.1},
        {"scheduler": "clairvoyant", "budget": 0.2},
    ):
        with pytest.raises(sensegym.SenseGymError, match="has no tolerance"):
            sensegym.evaluate(env=task, episodes=40, **needy)


def test_without_a_time_limit_slower_episodes_are_not_cut_off(walk):
    def make(count):
        return gym.vector.SyncVectorEnv([lambda: walk(edge=3, goal=True)] * count)

    task = sensegym.make_task(make, "hold", lambda beliefs: np.clip(0.15 + beliefs, 0.15, 1))
    comparison = sensegym.compare([sensegym.Clock(0), sensegym.Clock(50)], task, episodes=20)
    assert comparison["deadline 50"].outcomes["steps"] > 1.5 * comparison["deadline 0"].outcomes["steps"]
    assert [result.outcomes["success"] for result in comparison] == [1, 1]


def test_a_budget_that_falling_puts_out_of_reach_is_scored_as_overspent():
    task = sensegym.make_task(WALK, model, controller, 0.7, env_kwargs={"edge": 0.3}, termination="failure")
    assert sensegym.evaluate("uniform", task, 0.05, episodes=10).overspent


def test_a_torch_controller_with_a_memory_keeps_its_own_weights():
    class Recurrent(torch.nn.Linear):
        def reset(self, mask):
            self.starts = [*getattr(self, "starts", []), mask.all()]

    own = Recurrent(1, 1)
    weight = torch.nn.init.zeros_(own.weight)
    torch.nn.init.zeros_(own.bias)
    envs = sensegym.wrappers.vector.Coast(walks(AutoresetMode.DISABLED)(3, edge=0.3))
    envs = sensegym.wrappers.vector.WithController(envs, own)
    envs.reset(seed=0)
    for _ in range(10):
        if (ended := envs.step(np.ones(3, int))[2]).any():
            envs.reset(options={"reset_mask": ended})
    assert own.weight is weight
    assert not all(own.starts)


def test_an_env_that_does_not_repeat_itself_is_pointed_out(caplog):
    sensegym.make_task(walks(), model, controller)
    assert not caplog.text
    sensegym.make_task(
        lambda count: gym.wrappers.vector.NormalizeObservation(walks()(count)), model, controller
    )
    assert "other episodes the second time" in caplog.text


def test_a_task_draws_with_its_own_function():
    def draw(truth, belief):
        return np.full((20, 400, 3), 255 * np.allclose(truth, belief), np.uint8)

    def first_pixels(draw):
        task = sensegym.make_task("Test/Walk-v0", "hold", np.zeros_like, 0.5, draw=draw)
        env = gym.make(task, render_mode="rgb_array")
        env.reset(seed=0)
        return [(env.step(sense), env.render()[10, 200, 0])[1] for sense in (0, 1)]

    assert first_pixels(draw) == [0, 255]
    with pytest.raises(sensegym.SenseGymError, match="draw must return"):
        first_pixels(lambda truth, belief: truth)
    with pytest.raises(TypeError):
        first_pixels(lambda truth: truth)


def test_a_controller_that_samples_gives_the_same_score_twice():
    def noisy(beliefs):
        return np.random.normal(size=beliefs.shape)  # noqa: NPY002

    task = sensegym.make_task("Test/Walk-v0", "hold", noisy, 0.5)
    first, again, other = (
        sensegym.evaluate("uniform", task, 0.2, episodes=6, seed=seed) for seed in (1, 1, 2)
    )
    assert first.outcomes == again.outcomes != other.outcomes


@pytest.mark.parametrize(("declared", "expected_seed"), [(False, 2**31 + 5), (True, 2**62 + 5)])
def test_a_large_seed_is_folded_unless_the_env_accepts_63_bits(declared, expected_seed):
    def make_envs(count):
        envs = walks()(count)
        envs.metadata = envs.metadata | {"accepts_63_bit_seeds": declared}
        return envs

    observation, _ = gym.make(sensegym.make_task(make_envs, model, controller)).reset(seed=2**62 + 5)
    assert observation["belief"] == pytest.approx(gym.make(WALK).reset(seed=expected_seed)[0])
