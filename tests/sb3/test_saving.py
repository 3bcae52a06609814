"""A calibrated Stable-Baselines3 policy is saved, loaded and deployed as any other is."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import FilterObservation, FlattenObservation

import sensegym

sb3 = pytest.importorskip("stable_baselines3")
import torch  # noqa: E402
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize, VecTransposeImage  # noqa: E402

from sensegym.sb3 import ModelScheduler, NetworkScheduler, make_vec_env  # noqa: E402

SWITCH, PIXELS = "SenseGym/Switch-Coast-v0", "SenseGym/PushTPixels-Coast-v0"
SHORT_EPISODES = {"episode_steps": 30}
ALGORITHM_SETTINGS = {
    "PPO": {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
    "A2C": {},
    "DQN": {"buffer_size": 16, "learning_starts": 0, "batch_size": 4},
}
OBSERVATION_WRAPPERS = {
    "dict": lambda env: env,
    "flat": FlattenObservation,
    "filtered": lambda env: FilterObservation(env, ["cue", "age"]),
}


class AgeExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, transform=torch.tanh):
        super().__init__(observation_space, 4)
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
        self.transform = transform

    def forward(self, obs):
        return self.transform(self.layers(torch.cat([obs["age"], obs["cue"]], dim=1)))


class ReversedPolicy(sb3.ppo.MultiInputPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return super()._get_action_dist_from_latent(-latent_pi)


def train_model(algorithm, env, policy="MultiInputPolicy", **policy_kwargs):
    settings = ALGORITHM_SETTINGS[algorithm]
    return getattr(sb3, algorithm)(policy, env, seed=0, policy_kwargs=policy_kwargs, **settings).learn(16)


def calibrate_on_switch(scheduler):
    return sensegym.calibrate(scheduler, SWITCH, 0.2, episodes=4, env_kwargs=SHORT_EPISODES)


def reload_policy(policy, directory):
    policy.save(directory / "policy.npz")
    return sensegym.load_policy(directory / "policy.npz")


def collect_observations(task, row_count=8):
    env = gym.make_vec(task, row_count)
    env.reset(seed=100)
    return [env.step((np.arange(row_count) == step).astype(int))[0] for step in range(row_count)][-1]


def compute_expected_urgencies(model, inputs):
    """By the model's public methods, from `inputs` that its wrappers have transformed."""
    model.policy.set_training_mode(False)
    tensor = model.policy.obs_to_tensor(inputs)[0]
    if isinstance(model, sb3.DQN):
        scores = model.q_net(tensor)
    else:
        scores = model.policy.get_distribution(tensor).distribution.logits
    return (scores[:, 1] - scores[:, 0]).detach().numpy()


def assert_same_decisions(policy, loaded):
    obs = collect_observations(SWITCH)
    np.testing.assert_array_equal(loaded.scheduler.urgency(obs), policy.scheduler.urgency(obs))
    expected, actual = (
        sensegym.evaluate(each, SWITCH, episodes=4, env_kwargs=SHORT_EPISODES) for each in (policy, loaded)
    )
    assert (actual.weighted_icv, actual.budget) == (expected.weighted_icv, expected.budget)
    assert (loaded.name, loaded.threshold) == (policy.name, policy.threshold)


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.ELU])
@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("wrapper", OBSERVATION_WRAPPERS)
@pytest.mark.parametrize("algorithm", ALGORITHM_SETTINGS)
def test_a_loaded_policy_decides_as_the_original(algorithm, wrapper, is_normalized, activation, tmp_path):
    env = DummyVecEnv([lambda: OBSERVATION_WRAPPERS[wrapper](gym.make(SWITCH))])
    if is_normalized:
        env = VecNormalize(env)
    kind = "MlpPolicy" if wrapper == "flat" else "MultiInputPolicy"
    model = train_model(algorithm, env, kind, activation_fn=activation, net_arch=[8])
    policy = calibrate_on_switch(ModelScheduler(model))
    assert_same_decisions(policy, reload_policy(policy, tmp_path))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("PPO", {"features_extractor_class": AgeExtractor}),
        ("A2C", {"features_extractor_class": AgeExtractor, "share_features_extractor": False}),
        ("DQN", {"features_extractor_class": AgeExtractor}),
        ("PPO", {"policy": ReversedPolicy}),
    ],
)
def test_a_users_classes_are_saved_but_not_exported(algorithm, settings, tmp_path):
    model = train_model(algorithm, VecNormalize(make_vec_env(SWITCH, 2)), **settings)
    policy = calibrate_on_switch(ModelScheduler(model))
    loaded, obs = reload_policy(policy, tmp_path), collect_observations(SWITCH)
    assert_same_decisions(policy, loaded)
    expected = compute_expected_urgencies(model, model.env.normalize_obs(obs))
    np.testing.assert_array_equal(loaded.scheduler.urgency(obs), expected)
    assert_same_decisions(policy, reload_policy(calibrate_on_switch(loaded.scheduler), tmp_path))
    with pytest.raises(sensegym.SenseGymError, match=r"has (AgeExtractor|ReversedPolicy)"):
        ModelScheduler(model).export(tmp_path / "network.npz")
    model.learn(16)  # The snapshot took nothing from the model.


@pytest.mark.parametrize(
    ("algorithm", "wrap_env", "settings"),
    [
        ("DQN", lambda env: env, {}),
        ("PPO", lambda env: VecNormalize(env, norm_obs_keys=["age"]), {}),
        (
            "A2C",
            lambda env: VecNormalize(VecTransposeImage(env)),
            {"features_extractor_kwargs": {"normalized_image": True, "cnn_output_dim": 4}},
        ),
        ("PPO", VecNormalize, {}),
    ],
    ids=["raw", "vectors normalized", "normalized channels first", "normalized channels last"],
)
def test_an_image_policy_gets_the_inputs_of_its_training(algorithm, wrap_env, settings, tmp_path):
    settings = {"features_extractor_kwargs": {"cnn_output_dim": 4}, "net_arch": [8]} | settings
    model = train_model(algorithm, wrap_env(make_vec_env(PIXELS, 2)), **settings)
    scheduler = ModelScheduler(model)
    policy = sensegym.calibrate(scheduler, PIXELS, 1.0, episodes=1)
    if normalize := model.get_vec_normalize_env():
        normalize.training = False
    model.env.seed(100)
    expected = compute_expected_urgencies(model, model.env.reset())
    obs = gym.make_vec(PIXELS, 2).reset(seed=100)[0]
    assert any(values.ndim == 4 for values in obs.values())
    np.testing.assert_allclose(policy.scheduler.urgency(obs), expected, rtol=1e-3, atol=3e-7)
    loaded = reload_policy(policy, tmp_path)
    np.testing.assert_array_equal(loaded.scheduler.urgency(obs), policy.scheduler.urgency(obs))


def predict_decay(states, actions):
    return 0.99 * states


@pytest.mark.parametrize("kind", ["dense", "extractor", "exported"])
def test_a_certified_policy_stays_certified_and_its_clock_decides_as_it_does(kind, tmp_path):
    task = sensegym.make_task("Pendulum-v1", predict_decay, lambda beliefs: -0.1 * beliefs[:, 2:], 3.0)
    settings = {"features_extractor_class": AgeExtractor} if kind == "extractor" else {}
    scheduler = ModelScheduler(train_model("PPO", VecNormalize(make_vec_env(task, 2)), **settings))
    if kind == "exported":
        scheduler.export(tmp_path / "network.npz")
        scheduler = NetworkScheduler(tmp_path / "network.npz")
    policy = sensegym.calibrate(scheduler, task, alpha=0.4, episodes=32)
    assert policy.certified
    assert reload_policy(policy, tmp_path).guarantee == policy.guarantee
    clock = sensegym.load_clock(tmp_path / "policy.npz", model=predict_decay)
    env = gym.make("Pendulum-v1")
    expected_clock, decisions = policy.make_clock(), []
    observation, action = env.reset(seed=100)[0], None
    for _ in range(100):
        decisions.append(clock.tick(action))
        assert decisions[-1] == expected_clock.tick(action)
        if decisions[-1]:
            clock.observe(observation)
            expected_clock.observe(observation)
        action = -0.1 * clock.belief[2:]
        observation = env.step(action)[0]
    assert 1 < sum(decisions) < len(decisions)


@pytest.mark.parametrize(
    ("activation", "blocked_modules"), [(torch.nn.Tanh, ["torch", "stable_baselines3"]), (torch.nn.ELU, [])]
)
def test_a_new_process_loads_it_and_needs_no_torch_for_a_stock_mlp(activation, blocked_modules, tmp_path):
    model = train_model("PPO", VecNormalize(make_vec_env(SWITCH, 2)), activation_fn=activation)
    policy, obs = calibrate_on_switch(ModelScheduler(model)), collect_observations(SWITCH)
    policy.save(tmp_path / "policy.npz")
    np.savez(tmp_path / "obs.npz", **obs)
    script = f"""
import sys
sys.modules.update(dict.fromkeys({blocked_modules}))
import numpy, sensegym
scheduler = sensegym.load_policy(sys.argv[1] + "/policy.npz").scheduler
print(scheduler.urgency(dict(numpy.load(sys.argv[1] + "/obs.npz"))).tolist())
"""
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert run.stdout == f"{policy.scheduler.urgency(obs).tolist()}\n", run.stderr


def test_code_in_a_policy_is_scored_and_refused_by_name_at_save(tmp_path):
    with_lambda = train_model(
        "PPO",
        make_vec_env(SWITCH, 2),
        features_extractor_class=AgeExtractor,
        features_extractor_kwargs={"transform": lambda values: 2 * values},
    )
    with_hook = train_model("PPO", make_vec_env(SWITCH, 2))
    with_hook.policy.action_net.register_forward_hook(lambda module, inputs, output: -output)
    for model, message in [
        (with_lambda, r"extractor\.transform'.*function"),
        (with_hook, "action_net.*hook"),
    ]:
        policy, obs = calibrate_on_switch(ModelScheduler(model)), collect_observations(SWITCH)
        np.testing.assert_array_equal(policy.scheduler.urgency(obs), compute_expected_urgencies(model, obs))
        with pytest.raises(sensegym.SenseGymError, match=message):
            policy.save(tmp_path / "policy.npz")
    assert not list(tmp_path.iterdir())


def test_a_users_class_with_an_adapters_name_is_not_loaded_as_the_adapter(tmp_path):
    class NetworkScheduler(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["age"][:, 0]

    with pytest.raises(sensegym.SenseGymError, match="pass scheduler="):
        reload_policy(calibrate_on_switch(NetworkScheduler), tmp_path)


def test_a_space_without_a_plain_form_is_refused_by_name(tmp_path):
    policy = calibrate_on_switch("uniform")
    policy.scheduler.prompt_space = gym.spaces.Text(8)
    with pytest.raises(sensegym.SenseGymError, match=r"'prompt_space'.*Text"):
        policy.save(tmp_path / "policy.npz")
