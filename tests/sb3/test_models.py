import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FilterObservation, FlattenObservation

import sensegym
from sensegym.sb3 import NetworkScheduler
from sensegym.sb3.network import save_network

sb3 = pytest.importorskip("stable_baselines3")
import torch  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize  # noqa: E402

from sensegym.sb3 import ModelScheduler, make_vec_env  # noqa: E402

PUSHT = "SenseGym/PushT-Coast-v0"
TINY = {"PPO": {"n_steps": 16, "batch_size": 16, "n_epochs": 1}, "A2C": {}, "DQN": {"buffer_size": 100}}
VIEWS = {
    "dict": lambda env: env,
    "flat": FlattenObservation,
    "filtered": lambda env: FilterObservation(env, ["motion", "age"]),
}
FEW = {"episodes": 8, "seed": 100}


def trained(algorithm="PPO", view="dict", normalized=False, **policy):
    env = DummyVecEnv([lambda: VIEWS[view](gym.make(PUSHT))] * 2)
    env = VecNormalize(env, clip_obs=2) if normalized else env
    kind = "MlpPolicy" if view == "flat" else "MultiInputPolicy"
    return getattr(sb3, algorithm)(kind, env, seed=0, policy_kwargs=policy, **TINY[algorithm]).learn(64)


def fitted(scheduler):
    return sensegym.calibrate(scheduler, PUSHT, 1.0, episodes=1, seed=100).scheduler


def own_preference(model, seen):
    """By the model's public methods, one observation at a time."""
    normalize = model.get_vec_normalize_env()
    seen = normalize.normalize_obs(seen) if normalize else seen
    tensor = model.policy.obs_to_tensor(seen)[0]
    if isinstance(model, sb3.DQN):
        coast, sense = model.q_net(tensor)[0].tolist()
    else:
        coast, sense = model.policy.evaluate_actions(tensor, torch.tensor([0, 1]))[1].tolist()
    assert model.predict(seen, deterministic=True)[0] == (sense > coast)
    return sense - coast


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("algorithm", TINY)
def test_urgency_is_the_models_own_preference_with_torch_and_without(algorithm, view, normalized, tmp_path):
    model = trained(algorithm, view, normalized)
    ModelScheduler(model).export(tmp_path / "policy.npz")
    env = gym.make(PUSHT)
    env.reset(seed=100)
    steps = [env.step(int(step % 7 == 0))[0] for step in range(20)]
    seen = steps if view == "dict" else map(VIEWS[view](env).observation, steps)
    expected = [own_preference(model, obs) for obs in seen]
    batch = {key: np.stack([obs[key] for obs in steps]) for key in steps[0]}
    for scheduler in (ModelScheduler(model), NetworkScheduler(tmp_path / "policy.npz")):
        np.testing.assert_allclose(
            fitted(scheduler).urgency(batch), expected, rtol=1e-4, atol=1e-4 * np.ptp(expected) + 3e-7
        )


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_a_loaded_model_is_refused_if_it_lacks_its_statistics(algorithm, view, tmp_path):
    trained(algorithm, view).save(tmp_path / "raw")
    normalize = False if algorithm == "DQN" else None
    fitted(ModelScheduler(getattr(sb3, algorithm).load(tmp_path / "raw"), normalize))
    model = trained(algorithm, view, normalized=True)
    model.save(tmp_path / "rescaled")
    loaded = type(model).load(tmp_path / "rescaled")
    fitted(ModelScheduler(loaded, model.get_vec_normalize_env()))
    for use in (fitted, lambda scheduler: scheduler.export(tmp_path / "policy.npz")):
        with pytest.raises(sensegym.SenseGymError, match=r"VecNormalize\.load"):
            use(ModelScheduler(loaded))


@pytest.mark.parametrize("view", ["dict", "flat"])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
@pytest.mark.parametrize("normalized", [False, True])
def test_a_model_loaded_with_any_env_is_scored_as_trained_or_refused(algorithm, view, normalized, tmp_path):
    model = trained(algorithm, view, normalized)
    model.save(tmp_path / "model")
    own = model.get_vec_normalize_env()
    raw = own.venv if own else model.env
    obs = gym.make_vec(PUSHT, 4).reset(seed=100)[0]
    expected = fitted(ModelScheduler(model, own or False)).urgency(obs)
    for env in (None, raw, VecNormalize(raw), model.env):
        loaded = type(model).load(tmp_path / "model", env=env)
        np.testing.assert_array_equal(fitted(ModelScheduler(loaded, own or False)).urgency(obs), expected)
        right = env is model.env or (env is None and not normalized)
        evident = normalized or algorithm == "PPO"
        if right and evident:
            np.testing.assert_array_equal(fitted(ModelScheduler(loaded)).urgency(obs), expected)
        else:
            for use in (fitted, lambda scheduler: scheduler.export(tmp_path / "policy.npz")):
                with pytest.raises(sensegym.SenseGymError, match="normalize=False"):
                    use(ModelScheduler(loaded))


def test_a_loaded_model_with_only_some_keys_normalized_is_refused_without_its_statistics(tmp_path):
    env = VecNormalize(make_vec_env(PUSHT), norm_obs_keys=["belief"])
    sb3.PPO("MultiInputPolicy", env, **TINY["PPO"]).learn(16).save(tmp_path / "model")
    with pytest.raises(sensegym.SenseGymError, match=r"VecNormalize\.load"):
        fitted(ModelScheduler(sb3.PPO.load(tmp_path / "model")))


def test_a_vec_normalize_with_its_own_transformation_is_refused():
    class SquashingNormalize(VecNormalize):
        def _normalize_obs(self, obs, obs_rms):
            return np.tanh(obs - obs_rms.mean)

    with pytest.raises(sensegym.SenseGymError, match="SquashingNormalize, which overrides _normalize_obs"):
        ModelScheduler(sb3.PPO("MultiInputPolicy", SquashingNormalize(make_vec_env(PUSHT))))


def test_a_scheduler_follows_its_model_until_it_is_calibrated():
    model = trained(normalized=True)
    scheduler = ModelScheduler(model)
    obs = gym.make_vec(PUSHT, 4).reset(seed=100)[0]
    fitted(scheduler)
    model.learn(64)
    np.testing.assert_array_equal(fitted(scheduler).urgency(obs), fitted(ModelScheduler(model)).urgency(obs))


def test_a_calibrated_policy_is_not_changed_by_further_training():
    model = trained(normalized=True)
    scheduler = fitted(ModelScheduler(model))
    obs = gym.make_vec(PUSHT, 4).reset(seed=100)[0]
    before = scheduler.urgency(obs)
    model.learn(64)
    np.testing.assert_array_equal(scheduler.urgency(obs), before)
    assert not np.array_equal(fitted(ModelScheduler(model)).urgency(obs), before)


@pytest.mark.parametrize("first_format", [False, True])
def test_a_flat_policy_fits_its_task_under_any_print_options(first_format, tmp_path):
    with np.printoptions(precision=1, threshold=3):
        network = ModelScheduler(trained(view="flat")).network()
    if first_format:
        del network["trained_on"]["bounds"]
    save_network(tmp_path / "policy.npz", network)
    scheduler = NetworkScheduler(tmp_path / "policy.npz")
    assert list(fitted(scheduler).shapes) == list(gym.make(PUSHT).observation_space)
    with pytest.raises(sensegym.SenseGymError, match="the policy observes"):
        sensegym.evaluate(scheduler, "SenseGym/Switch-Coast-v0", 0.1, **FEW)


def test_other_layers_are_scored_but_not_exported(tmp_path):
    scheduler = ModelScheduler(trained(activation_fn=torch.nn.ELU))
    assert sensegym.evaluate(scheduler, PUSHT, 1.0, **FEW).weighted_icv == 0
    with pytest.raises(sensegym.SenseGymError, match="ELU"):
        scheduler.export(tmp_path / "policy.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "make_env"),
    [
        ("MlpPolicy", lambda: gym.make("CartPole-v1")),
        ("MultiInputPolicy", lambda: VecFrameStack(make_vec_env(PUSHT), 2)),
        ("MultiInputPolicy", lambda: sensegym.wrappers.SensingBudget(gym.make(PUSHT), 30)),
    ],
)
def test_other_observations_are_refused_with_both_spaces(kind, make_env, tmp_path):
    model = sb3.PPO(kind, make_env())
    ModelScheduler(model).export(tmp_path / "policy.npz")
    for scheduler in (ModelScheduler(model), NetworkScheduler(tmp_path / "policy.npz")):
        with pytest.raises(sensegym.SenseGymError) as refusal:
            sensegym.evaluate(scheduler, PUSHT, 0.1, **FEW)
        for space in (model.observation_space, gym.make(PUSHT).observation_space):
            assert " ".join(str(space).split()) in str(refusal.value)


def test_other_actions_are_refused_with_both_spaces():
    with pytest.raises(sensegym.SenseGymError, match=r"Box\(-2.0, 2.0, \(1,\), float32\).*Discrete\(2\)"):
        ModelScheduler(sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=10))


def test_paths_are_not_mistaken_for_objects():
    with pytest.raises(sensegym.SenseGymError, match=r"PPO\.load"):
        ModelScheduler("model.zip")
    with pytest.raises(sensegym.SenseGymError, match=r"VecNormalize\.load"):
        ModelScheduler(trained(), "normalize.pkl")


def test_a_calibrated_policy_refuses_another_task(tmp_path):
    ModelScheduler(trained()).export(tmp_path / "policy.npz")
    for scheduler in (ModelScheduler(trained()), NetworkScheduler(tmp_path / "policy.npz"), "ppo"):
        policy = sensegym.calibrate(scheduler, PUSHT, 1.0, episodes=1, seed=100)
        with pytest.raises(sensegym.SenseGymError, match=r"'belief': \(5,\).*gives.*'belief': \(1,\)"):
            sensegym.evaluate(policy, "SenseGym/Switch-Coast-v0", **FEW)
