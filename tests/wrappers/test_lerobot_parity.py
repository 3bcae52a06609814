"""Small untrained LeRobot policies play the same actions in SenseGym as in LeRobot's own loops.

These tests are optional: they need `pip install 'lerobot[diffusion,pi,smolvla]'`, and download nothing.
"""

from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.wrappers import Chunked, LeRobotPolicy

REASON = "needs LeRobot: pip install 'lerobot[diffusion,pi,smolvla]'"
pytest.importorskip("lerobot", minversion="0.7.1", reason=REASON)
pytest.importorskip("diffusers", reason=REASON)
pytest.importorskip("transformers", reason=REASON)

import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from lerobot.configs import FeatureType, PolicyFeature  # noqa: E402
from lerobot.envs.utils import preprocess_observation  # noqa: E402
from lerobot.inference import ExecutionMode, FeatureSpec, ObservationSnapshot, PolicyRunner  # noqa: E402
from lerobot.policies import factory  # noqa: E402
from lerobot.policies.pi05 import modeling_pi05  # noqa: E402
from lerobot.policies.rtc import ActionQueue, RTCConfig  # noqa: E402
from lerobot.policies.smolvla import smolvlm_with_expert  # noqa: E402
from lerobot.processor import bind_relative_anchor  # noqa: E402

IMAGE, STATE, TASK = "observation.images.top", "observation.state", "push"
IMAGE_SIZE, CHUNK_SIZE, ACTION_STEPS, STEP_COUNT = 48, 8, 6, 13
CAMERA = PolicyFeature(FeatureType.VISUAL, (3, IMAGE_SIZE, IMAGE_SIZE))
INPUT_FEATURES = {IMAGE: CAMERA, STATE: PolicyFeature(FeatureType.STATE, (2,))}
CHUNK_SETTINGS = {"chunk_size": CHUNK_SIZE, "n_action_steps": ACTION_STEPS}
VLA_SETTINGS = CHUNK_SETTINGS | {"max_state_dim": 4, "max_action_dim": 4, "tokenizer_max_length": 16}
SETTINGS = {
    "act": CHUNK_SETTINGS
    | {"dim_model": 16, "n_heads": 2, "dim_feedforward": 16, "n_encoder_layers": 1, "use_vae": False}
    | {"pretrained_backbone_weights": None},
    "diffusion": {"horizon": CHUNK_SIZE, "n_action_steps": ACTION_STEPS, "down_dims": (8, 16)}
    | {"noise_scheduler_type": "DDIM", "num_inference_steps": 2, "clip_sample": False, "crop_shape": None}
    | {"num_train_timesteps": 10, "pretrained_backbone_weights": None},
    "vqbet": {"n_obs_steps": 3, "action_chunk_size": ACTION_STEPS, "crop_shape": None, "gpt_n_layer": 1}
    | {"gpt_input_dim": 16, "gpt_output_dim": 16, "gpt_hidden_dim": 16, "bet_softmax_temperature": 1e-6}
    | {"pretrained_backbone_weights": None},
    "tdmpc": {"use_mpc": False, "n_action_repeats": ACTION_STEPS, "mlp_dim": 16, "latent_dim": 8}
    | {"input_features": {"observation.image": CAMERA, STATE: INPUT_FEATURES[STATE]}},
    "pi05": VLA_SETTINGS | {"image_resolution": (28, 28), "num_inference_steps": 3},
    "smolvla": VLA_SETTINGS | {"resize_imgs_with_padding": (16, 16), "num_steps": 3, "num_vlm_layers": 2},
}
GUIDED, TRAINED = (RTCConfig(mode=mode, execution_horizon=5) for mode in ("guided", "trained"))
RELATIVE = {"use_relative_actions": True, "action_feature_names": ["x", "gripper"]}
CASES = {
    "act": ("act", {}),
    "diffusion": ("diffusion", {}),
    "vqbet": ("vqbet", {}),
    "tdmpc-rename-map": ("tdmpc", {}),
    "pi05-relative": ("pi05", RELATIVE),
    "smolvla-absent-camera": (
        "smolvla",
        {"input_features": INPUT_FEATURES | {"observation.images.wrist": CAMERA}},
    ),
}
RTC_CASES = {
    "pi05-relative-guided": ("pi05", RELATIVE | {"rtc_config": GUIDED}),
    "pi05-relative-trained": ("pi05", RELATIVE | {"rtc_config": TRAINED, "rtc_training_max_delay": 2}),
    "smolvla-guided": ("smolvla", {"rtc_config": GUIDED}),
}

pytestmark = pytest.mark.filterwarnings("ignore:To evaluate in the environment, your VQ-BeT")


class TargetEnv(gym.Env):
    """A point that moves towards each action. The image depends on its position."""

    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Dict(top=gym.spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)),
        agent_pos=gym.spaces.Box(-1e4, 1e4, (2,)),
    )
    action_space = gym.spaces.Box(-1e4, 1e4, (2,))

    def observe(self):
        return {"pixels": {"top": self.image.copy()}, "agent_pos": self.position.copy()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_seed, self.actions = seed, []
        self.position = self.np_random.uniform(0, 4, 2).astype(np.float32)
        self.image = self.np_random.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        return self.observe(), {}

    def step(self, action):
        self.actions.append(np.array(action))
        self.position += (action - self.position) / 2
        self.image = np.roll(self.image, 3, axis=int(self.position[0] > self.position[1]))
        return self.observe(), 0.0, False, False, {}


def save_backbone(directory):
    """A tokenizer of numbers and a small SmolVLM config, in place of pretrained ones."""
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", *map(str, range(256))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
        directory
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.SmolVLMConfig(
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
        text_config=sizes | {"model_type": "llama", "vocab_size": 258, "head_dim": 16},
        pad_token_id=0,
    ).save_pretrained(directory)


def build_pi05(config, patch):
    """LeRobot hard-codes the sizes of Pi0.5's backbone, so they are patched."""
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vision_use_head": False}
    paligemma = partial(transformers.PaliGemmaConfig, vision_config=sizes | {"patch_size": 14})
    patch.setattr(
        modeling_pi05, "CONFIG_MAPPING", {"paligemma": paligemma, "gemma": transformers.GemmaConfig}
    )
    patch.setattr(modeling_pi05, "get_gemma_config", lambda _: modeling_pi05.GemmaConfig(8, 1, 16, 8, 1, 4))
    policy = modeling_pi05.PI05Policy(config)
    policy.model.paligemma_with_expert.paligemma.model.multi_modal_projector.linear = torch.nn.Linear(16, 8)
    return policy


def fix_noise(policy, action_size):
    """Give every row of every call the same noise, so that it does not depend on the batch."""
    fixed_noise = torch.randn(1, CHUNK_SIZE, action_size)

    def call_with_noise(method, batch, noise=None, **arguments):
        return method(batch, noise=fixed_noise.repeat(len(batch[STATE]), 1, 1), **arguments)

    policy.predict_action_chunk = partial(call_with_noise, policy.predict_action_chunk)
    policy.select_action = partial(call_with_noise, policy.select_action)


@pytest.fixture(scope="module")
def build_policy(tmp_path_factory):
    directory = str(tmp_path_factory.mktemp("backbone"))
    save_backbone(directory)
    backbones = {"pi05": {"text_tokenizer_name": directory}, "smolvla": {"vlm_model_name": directory}}
    processor = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=1, global_image_token_id=1))
    statistics = {"mean": 2.0, "std": 1.5, "min": -1.0, "max": 5.0, "q01": -0.5, "q99": 4.5}
    vector_stats = {name: torch.tensor([value, 1.25 * value]) for name, value in statistics.items()}
    image_stats = {"mean": torch.full((3, 1, 1), 0.5), "std": torch.full((3, 1, 1), 0.3)}

    def build(policy_type, settings):
        torch.manual_seed(0)
        features = {
            "input_features": dict(INPUT_FEATURES),
            "output_features": {"action": PolicyFeature(FeatureType.ACTION, (2,))},
        }
        settings = features | SETTINGS[policy_type] | backbones.get(policy_type, {}) | settings
        config = factory.make_policy_config(policy_type, device="cpu", **settings)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(smolvlm_with_expert.AutoProcessor, "from_pretrained", lambda *_, **__: processor)
            if policy_type == "pi05":
                policy = build_pi05(config, patch)
            else:
                policy = factory.get_policy_class(policy_type)(config)
        with torch.no_grad():  # Some layers start at zero, which would hide their inputs.
            for weight in policy.parameters():
                if not weight.any():
                    weight.normal_(0, 0.1)
        if policy_type in ("diffusion", "pi05", "smolvla"):
            fix_noise(policy, getattr(config, "max_action_dim", 2))
        stats = {STATE: vector_stats, "action": vector_stats, IMAGE: image_stats}
        processors = factory.make_pre_post_processors(config, dataset_stats=stats)
        if policy_type == "tdmpc":  # It accepts no other name for its camera.
            processors[0].steps[0].rename_map = {IMAGE: "observation.image"}
        return policy.eval(), processors

    return build


@pytest.fixture(scope="module")
def case(request, build_policy):
    return build_policy(*(CASES | RTC_CASES)[request.param])


def select_action(policy, processors, observation):
    """One step of `lerobot-eval`."""
    batch = processors[0](preprocess_observation(observation) | {"task": [TASK]})
    with torch.no_grad():
        return processors[1](policy.select_action(batch))[0]


def play_select_action(policy, processors, seed):
    env = TargetEnv()
    observation, _ = env.reset(seed=seed)
    policy.reset()
    bind_relative_anchor(policy, processors[0])
    for _ in range(STEP_COUNT):
        observation, *_ = env.step(select_action(policy, processors, observation).numpy())
    return np.array(env.actions)


class RunnerPredictor:
    """Chunks from LeRobot's `PolicyRunner`."""

    def __init__(self, policy, processors):
        rtc_config = getattr(policy.config, "rtc_config", None)
        self.mode = ExecutionMode(f"rtc_{rtc_config.mode}" if rtc_config else "chunk")
        camera = FeatureSpec(IMAGE, (IMAGE_SIZE, IMAGE_SIZE, 3), "uint8", "rgb", semantics="rgb")
        names = ("x", "gripper")
        state, action = (
            FeatureSpec(name, (2,), "float32", names=names, semantics="m") for name in (STATE, "action")
        )
        self.runner = PolicyRunner(
            policy,
            *processors,
            action_interval=0.1,
            features=(camera, state),
            action_feature=action,
            modes=(self.mode,),
        )

    def observe(self, observation):
        features = {IMAGE: observation["pixels"]["top"], STATE: observation["agent_pos"]}
        self.observation = ObservationSnapshot(features, 0.0, TASK)

    def predict(self, snapshot, delay):
        chunk = self.runner.predict(
            self.observation,
            mode=self.mode,
            inference_delay=delay,
            model_continuation=snapshot.model_actions,
            canonical_continuation=snapshot.canonical_actions,
        )
        actions = chunk.canonical_actions
        return actions if chunk.model_actions is None else chunk.model_actions, actions


class QueuePredictor:
    """Chunks from `select_action`, for the policies that `PolicyRunner` refuses."""

    def __init__(self, policy, processors):
        self.policy, self.processors = policy, processors
        policy.reset()

    def observe(self, observation):
        self.policy.drop_queued_actions()
        self.first_action = select_action(self.policy, self.processors, observation)

    def predict(self, snapshot, delay):
        queued_actions = [self.processors[1](action)[0] for action in self.policy._queues["action"]]
        return (torch.stack([self.first_action, *queued_actions]),) * 2


def play_action_queue(policy, processors, seed, horizon, delay):
    """Call every `horizon` steps, and merge each chunk into LeRobot's `ActionQueue` `delay` steps later."""
    has_history = policy.config.type in ("diffusion", "vqbet", "tdmpc")
    predictor = (QueuePredictor if has_history else RunnerPredictor)(policy, processors)
    env, queue, arrivals = TargetEnv(), ActionQueue(RTCConfig()), {}
    observation, _ = env.reset(seed=seed)
    for step in range(STEP_COUNT):
        predictor.observe(observation)
        if step % horizon == 0:
            snapshot, call_delay = queue.snapshot(), delay if step else 0
            chunk = predictor.predict(snapshot, call_delay)
            arrivals[step + call_delay] = partial(queue.merge, *chunk, call_delay, snapshot=snapshot)
        if step in arrivals:
            assert arrivals[step]()
        observation, *_ = env.step(queue.get().numpy())
    return np.array(env.actions)


def play_chunked(adapter, seed, horizon, delay=0):
    env = Chunked(TargetEnv(), adapter, delay=delay)
    env.reset(seed=seed)
    for step in range(1, STEP_COUNT + 1):
        env.step(int(step % horizon == 0))
    return np.array(env.unwrapped.actions)


@pytest.mark.parametrize("case", CASES, indirect=True)
def test_chunked_plays_the_actions_of_select_action(case):
    expected = play_select_action(*case, seed=3)
    actual = play_chunked(LeRobotPolicy(*case, task=TASK), 3, ACTION_STEPS)
    np.testing.assert_array_equal(actual, expected)
    assert not np.allclose(expected[0], expected[ACTION_STEPS], rtol=1e-5)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("case", CASES | RTC_CASES, indirect=True)
def test_chunked_plays_the_actions_of_the_runner(case, delay):
    expected = play_action_queue(*case, 3, 4, delay)
    actual = play_chunked(LeRobotPolicy(*case, task=TASK), 3, 4, delay)
    # With absolute actions LeRobot keeps the model's own output as the prefix. SenseGym normalizes again.
    is_renormalized = case[0].config.type == "smolvla" and case[0].config.rtc_config
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 if is_renormalized else 0)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("case", CASES | RTC_CASES, indirect=True)
def test_a_chunk_task_plays_the_actions_of_the_runner(case, delay):
    created_envs, horizons = [], np.array([4, 3, 4])

    def make_envs(num_envs):
        created_envs.append(gym.vector.SyncVectorEnv([TargetEnv] * num_envs))
        return created_envs[-1]

    adapter = LeRobotPolicy(*case, task=TASK, samples=2)
    task = sensegym.make_chunk_task(make_envs, adapter, delay, max_episode_steps=2 * STEP_COUNT)
    envs = gym.make_vec(task, len(horizons))
    envs.reset(seed=0)
    for step in range(1, STEP_COUNT + 1):
        envs.step(step % horizons == 0)
    for env, horizon in zip(created_envs[-1].envs, horizons, strict=True):
        expected = play_action_queue(*case, env.episode_seed, horizon, delay)
        # A matrix product rounds differently at another batch size.
        np.testing.assert_allclose(env.actions, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", RTC_CASES, indirect=True)
def test_the_previous_chunk_changes_the_actions(case):
    adapter = LeRobotPolicy(*case, task=TASK)
    with_prefix = play_chunked(adapter, 3, 4, delay=2)
    adapter.uses_previous_chunk = False
    assert abs(play_chunked(adapter, 3, 4, delay=2) - with_prefix).max() > 1e-3


def test_use_amp_plays_as_under_autocast(build_policy):
    policy, processors = build_policy("act", {"use_amp": True})
    observation, _ = TargetEnv().reset(seed=3)
    with torch.autocast("cpu"):
        expected = select_action(policy, processors, observation)
    assert expected.dtype == torch.bfloat16
    assert torch.equal(LeRobotPolicy(policy, processors)(observation)[0, 0], expected)


def test_the_first_plan_of_tdmpc_is_that_of_select_action(build_policy):
    settings = {
        "use_mpc": True,
        "n_action_repeats": 1,
        "n_action_steps": 5,
        "horizon": 5,
        "cem_iterations": 1,
    }
    policy, processors = build_policy("tdmpc", settings)
    observation, _ = TargetEnv().reset(seed=3)
    torch.manual_seed(1)
    expected = torch.stack([select_action(policy, processors, observation) for _ in range(5)])
    adapter = LeRobotPolicy(policy, processors, cold_start=True)
    torch.manual_seed(1)
    assert torch.equal(adapter(observation), expected[None])


@pytest.mark.parametrize(
    ("policy_type", "settings", "message"),
    [
        ("act", {"temporal_ensemble_coeff": 0.01, "n_action_steps": 1}, "temporal_ensemble_coeff=0.01"),
        ("pi05", {"use_proprioceptive_memory": True}, "use_proprioceptive_memory=True"),
        ("smolvla", {"n_obs_steps": 2}, "n_obs_steps=1"),
        ("pi05", {"rtc_config": RTCConfig(execution_horizon=9)}, "execution_horizon must be from 1 to"),
    ],
)
def test_unsupported_settings_are_refused_by_name(build_policy, policy_type, settings, message):
    with pytest.raises(sensegym.SenseGymError, match=message):
        LeRobotPolicy(*build_policy(policy_type, settings))
