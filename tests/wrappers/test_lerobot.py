"""The stand-ins have the interfaces of LeRobot 0.7.1. test_lerobot_parity.py tests its real policies."""

from collections import deque
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.wrappers import Chunked, LeRobotPolicy

torch = pytest.importorskip("torch")

IMAGE, STATE, CAMERAS = "observation.images.top", "observation.state", "observation.images"
FRAME = np.arange(5 * 6 * 3, dtype=np.uint8).reshape(5, 6, 3)


class Camera(gym.Env):
    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Dict(top=gym.spaces.Box(0, 255, FRAME.shape, np.uint8)),
        agent_pos=gym.spaces.Box(0, 512, (2,), np.float64),
    )
    action_space = gym.spaces.Box(0, 512, (2,))

    def reset(self, *, seed=0, options=None):
        self.time = seed - 1
        return self.step(None)[0], {}

    def step(self, action):
        self.time += 1
        obs = {"pixels": {"top": FRAME + np.uint8(self.time)}, "agent_pos": np.full(2, float(self.time))}
        return obs, 0.0, False, False, {}


class Act(torch.nn.Module):
    def __init__(self, n_obs_steps=1, scaling="MEAN_STD", image=(3, 5, 6)):
        super().__init__()
        features = {IMAGE: SimpleNamespace(shape=image), STATE: SimpleNamespace(shape=(2,))}
        self.config = SimpleNamespace(
            input_features=features,
            image_features={IMAGE: features[IMAGE]},
            n_obs_steps=n_obs_steps,
            normalization_mapping={"VISUAL": "IDENTITY", "ACTION": scaling},
        )
        self.batches = []

    def predict_action_chunk(self, batch):
        assert not self.training
        self.batches.append(batch)
        return torch.arange(1.0, 1 + len(batch[STATE]))[:, None, None].expand(-1, 4, 2)


class Diffusion(Act):
    def __init__(self):
        super().__init__(n_obs_steps=2)
        self.reset()

    def reset(self):
        self._queues = {name: deque(maxlen=2) for name in (STATE, CAMERAS, "action")}

    def predict_action_chunk(self, batch):
        queued = {name: torch.stack(list(self._queues[name]), 1) for name in batch if name in self._queues}
        return super().predict_action_chunk(queued)


PROCESSORS = (lambda batch: batch | {STATE: batch[STATE] / 2, "action": None}, lambda action: 100 * action)


def test_the_batch_is_the_configs_and_the_actions_are_scaled_back():
    policy = Act()
    env = Chunked(Camera(), LeRobotPolicy(policy, PROCESSORS, task="push", samples=2))
    obs, _ = env.reset(seed=6)
    (batch,) = policy.batches
    assert batch.keys() == {IMAGE, STATE, "task"}
    assert (batch["task"], batch[STATE].tolist()) == (["push"] * 2, [[3, 3]] * 2)
    assert (batch[IMAGE].shape, batch[IMAGE].dtype) == ((2, 3, 5, 6), torch.float32)
    assert batch[IMAGE][1, 2, 4, 1] == pytest.approx((FRAME[4, 1, 2] + 6) / 255)
    assert obs["action"].tolist() == [100, 100]
    assert obs["uncertainty"][0] == pytest.approx(50 * 2**0.5)


def test_one_policy_gets_each_envs_own_last_two_steps():
    policy = Diffusion()
    envs = [Chunked(Camera(), LeRobotPolicy(policy, PROCESSORS)) for _ in range(2)]
    for env, seed in zip(envs, (0, 100), strict=True):
        env.reset(seed=seed)
    for env in envs * 4:
        env.step(0)
    times = [(2 * batch[STATE][0, :, 0]).tolist() for batch in policy.batches]
    assert times == [[0, 0], [100, 100], [3, 4], [103, 104]]
    assert policy.batches[-1][CAMERAS].shape == (1, 2, 1, 3, 5, 6)


def test_a_policy_without_queues_gets_its_history_along_the_second_axis():
    Chunked(Camera(), policy := Act(n_obs_steps=3, scaling="IDENTITY")).reset(seed=0)
    assert policy.batches[0][IMAGE].shape == (1, 3, 3, 5, 6)


def test_a_bare_vector_is_the_state():
    policy = SimpleNamespace(predict_action_chunk=lambda batch: batch[STATE][:, :, None])
    obs, _ = Chunked(gym.make("Pendulum-v1"), policy).reset(seed=0)
    assert (obs["action"], obs["actions_left"]) == (obs["belief"][0], 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Act, "unscaled actions"),
        (lambda: LeRobotPolicy(Act(), PROCESSORS[0]), "must be a pair"),
        (
            lambda: LeRobotPolicy(Act(image=(3, 9, 9)), PROCESSORS),
            r"\(3, 9, 9\), but the env's is \(3, 5, 6\)",
        ),
        (
            lambda: LeRobotPolicy(Act(), PROCESSORS, features=lambda obs: {STATE: obs["agent_pos"]}),
            f"expects {IMAGE}, but the env gives {STATE}",
        ),
    ],
)
def test_nothing_is_guessed(make, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        Chunked(Camera(), make()).reset(seed=0)


class StandIn:
    """It returns `predict(batch, **arguments)`. Other keywords are its config."""

    def __init__(self, predict=lambda batch: batch[STATE][:, :, None], spec=None, **config):
        self.predict_action_chunk, self.config = predict, SimpleNamespace(**config)
        if spec:
            self.chunk_inference_spec = spec


class Pipeline:
    def __init__(self, *steps):
        self.steps = steps

    def __call__(self, value):
        for step in self.steps:
            value = step(value)
        return value


def make_spec(**fields):
    defaults = {"current_observation_only": True, "prediction_steps": 6, "training_max_delay": 1}
    return lambda: SimpleNamespace(**defaults | {"modes": ("chunk", "rtc_guided", "rtc_trained")} | fields)


def make_rtc_config(mode="guided", execution_horizon=4, enabled=True):
    return SimpleNamespace(enabled=enabled, mode=mode, execution_horizon=execution_horizon)


@pytest.mark.parametrize("features", [None, lambda observation: {STATE: observation}])
def test_predict_batch_returns_rows_by_samples(features):
    adapter = LeRobotPolicy(StandIn(), features=features, samples=2)
    chunks = adapter.predict_batch(np.arange(6.0).reshape(2, 3))
    assert chunks[..., 0].tolist() == [[[0, 1, 2]] * 2, [[3, 4, 5]] * 2]


def test_predict_batch_keeps_each_rows_history():
    policy = Diffusion()
    times = np.array([[1, 2], [5, 6], [8, 9]])
    observations = {
        "agent_pos": np.repeat(times[..., None], 2, axis=2),
        "pixels": {"top": FRAME + times.astype(np.uint8)[..., None, None, None]},
    }
    LeRobotPolicy(policy, PROCESSORS).predict_batch(observations)
    (batch,) = policy.batches
    assert (2 * batch[STATE][..., 0]).tolist() == times.tolist()
    assert (255 * batch[CAMERAS][:, :, 0, 0, 0, 0]).round().tolist() == times.tolist()
    assert policy.training
    assert not any(policy._queues.values())


def test_delta_actions_are_summed_over_the_whole_chunk():
    processors = (dict, lambda deltas: deltas.cumsum(1) if deltas.ndim == 3 else deltas)
    assert LeRobotPolicy(StandIn(), processors)(np.ones(4))[0, :, 0].tolist() == [1, 2, 3, 4]


def test_a_call_does_not_depend_on_earlier_calls():
    class Anchor:
        def reset(self):
            self.states = []

        def __call__(self, batch):
            self.states.append(batch[STATE])
            return {STATE: self.states[0]}

    adapter = LeRobotPolicy(StandIn(), (Anchor(), torch.clone))
    assert [adapter(np.array([state])).item() for state in (1, 2)] == [1, 2]


def test_a_dict_result_gives_its_action():
    policy = StandIn(lambda batch: {"action": batch[STATE][:, :, None], "prediction": {"subtask": ["push"]}})
    assert LeRobotPolicy(policy, (dict, torch.neg))(np.array([1, 2])).tolist() == [[[-1], [-2]]]


@pytest.mark.parametrize(("repeats", "expected"), [(1, [1, 2, 3]), (2, [1, 1])])
def test_the_plan_of_tdmpc_is_time_major(repeats, expected):
    policy = StandIn(lambda batch: batch[STATE].T[:, :, None], type="tdmpc", n_action_repeats=repeats)
    chunks = LeRobotPolicy(policy).predict_batch(np.array([[1, 2, 3], [-1, -2, -3]]))
    assert chunks[:, 0, :, 0].tolist() == [expected, [-action for action in expected]]


def test_the_loss_of_the_warm_start_must_be_accepted():
    with pytest.raises(sensegym.SenseGymError, match=r"use_mpc=True.*cold_start=True"):
        LeRobotPolicy(StandIn(use_mpc=True))


def test_a_rename_map_applies_before_features_are_checked():
    def rename(batch):
        return {rename.rename_map.get(name, name): value for name, value in batch.items()}

    rename.rename_map, policy = {f"{CAMERAS}.front": IMAGE}, Act()
    adapter = LeRobotPolicy(policy, (Pipeline(rename), torch.clone))
    adapter({"pixels": {"front": FRAME, "unused": FRAME}, "agent_pos": np.zeros(2)})
    assert policy.batches[0].keys() == {IMAGE, STATE}


def test_the_policy_decides_on_absent_cameras_and_image_sizes():
    def validate(features):
        if ("rgb", (5, 6, 3)) not in [(feature.kind, feature.shape) for feature in features]:
            raise ValueError("requires at least one camera")

    policy = Act(image=(3, 9, 9))
    policy.config.input_features[f"{CAMERAS}.wrist"] = SimpleNamespace(shape=(3, 9, 9))
    policy.validate_chunk_input_features = validate
    Chunked(Camera(), adapter := LeRobotPolicy(policy, PROCESSORS)).reset(seed=0)
    assert policy.batches[0].keys() == {IMAGE, STATE}
    with pytest.raises(sensegym.SenseGymError, match=f"expects {IMAGE}"):
        adapter({"agent_pos": np.zeros(2)})


@pytest.mark.parametrize(("use_amp", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_use_amp_enables_autocast(use_amp, dtype):
    policy = StandIn(lambda batch: (batch[STATE] @ torch.eye(2))[:, None], use_amp=use_amp)
    assert LeRobotPolicy(policy)(np.ones(2)).dtype == dtype


def test_real_time_chunking_gets_the_previous_actions_in_model_coordinates():
    class UnnormalizerProcessorStep:
        def __call__(self, actions):
            return 10 * actions

    def normalize(batch):
        return batch | {"action": batch["action"] / 10} if "action" in batch else batch

    def predict(batch, inference_delay, prev_chunk_left_over):
        assert "action" not in batch
        prefix = None if prev_chunk_left_over is None else prev_chunk_left_over[0, :, 0].tolist()
        calls.append((inference_delay, prefix))
        return torch.arange(6.0)[None, :, None]

    calls, policy = [], StandIn(predict, make_spec(), rtc_config=make_rtc_config())
    adapter = LeRobotPolicy(policy, (normalize, Pipeline(UnnormalizerProcessorStep())))
    env = Chunked(gym.make("Pendulum-v1"), adapter, delay=1)
    env.reset(seed=0)
    for choice in (1, 0, 0, 1):
        env.step(choice)
    assert calls == [(0, None), (1, [1, 2, 3, 4]), (1, [3, 4, 5, 5])]


def test_a_disabled_rtc_config_is_ignored():
    assert not LeRobotPolicy(StandIn(rtc_config=make_rtc_config(enabled=False))).uses_previous_chunk


def test_a_delay_beyond_trained_real_time_chunking_is_refused():
    adapter = LeRobotPolicy(StandIn(spec=make_spec(), rtc_config=make_rtc_config("trained")))
    with pytest.raises(sensegym.SenseGymError, match="delay=2 exceeds rtc_training_max_delay=1"):
        adapter.predict_batch(np.zeros((1, 2)), np.zeros((1, 4, 1)), 2)


def refuse_history():
    raise ValueError("Chunk inference requires n_obs_steps=1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temporal_ensemble_coeff": 0.01}, "temporal_ensemble_coeff=0.01"),
        ({"temporal_ensemble_coeff": 0.0}, "temporal_ensemble_coeff=0.0"),
        ({"use_visual_memory": True}, "use_visual_memory=True"),
        ({"use_proprioceptive_memory": True}, "use_proprioceptive_memory=True"),
        ({"rtc_steps": 2}, "rtc_steps=2"),
        ({"conditioning": "history"}, "conditioning='history'"),
        ({"spec": refuse_history}, "n_obs_steps=1"),
        ({"spec": make_spec(current_observation_only=False)}, "current_observation_only=False"),
        ({"rtc_config": make_rtc_config()}, "rtc_config.enabled=True .* chunk_inference_spec"),
        ({"spec": make_spec(modes=("chunk",)), "rtc_config": make_rtc_config()}, "rtc_config.mode='guided'"),
        ({"spec": make_spec(), "rtc_config": make_rtc_config(execution_horizon=7)}, "horizon .* got 7"),
        ({"spec": make_spec(), "rtc_config": make_rtc_config()}, "rtc_config.enabled=True .* function"),
        ({"predict": lambda batch: torch.zeros(5, 1, 2)}, r"\(1, H, actions\) .* got \(5, 1, 2\)"),
    ],
)
def test_unsupported_settings_are_refused_by_name(arguments, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        LeRobotPolicy(StandIn(**arguments), PROCESSORS)(np.zeros(2))


def test_relative_actions_need_processors():
    with pytest.raises(sensegym.SenseGymError, match="without its processors"):
        LeRobotPolicy(StandIn(use_relative_actions=True))
