"""What `ModelScheduler` needs of Stable-Baselines3: checks on a model, and snapshots of its policy."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import dqn, ppo
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import CategoricalDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from sensegym.errors import SenseGymError

SENSING_CHOICE: spaces.Space = spaces.Discrete(2)
# A policy's attributes that only its constructor and its training read. They cannot or need not be saved.
TRAINING_ATTRIBUTES = (
    *("optimizer", "optimizer_class", "optimizer_kwargs", "q_net_target"),
    *("features_extractor_class", "features_extractor_kwargs", "activation_fn", "net_args"),
)
DENSE_MODULES = (
    *(ppo.MlpPolicy, ppo.MultiInputPolicy, dqn.MlpPolicy, dqn.MultiInputPolicy),
    *(QNetwork, MlpExtractor, FlattenExtractor, CombinedExtractor),
    *(nn.Sequential, nn.ModuleDict, nn.Flatten, nn.Linear, nn.ReLU, nn.Tanh),
)


def _has_training_statistics(model: BaseAlgorithm) -> bool:
    """Whether the model's env normalizes as in training. `load` and `set_env` accept any env.

    Stable-Baselines3 has no public record of this. `learn` creates `_logger`, which is not saved; `set_env`
    clears `_last_obs`; and only a model that never had a `VecNormalize` lacks `_last_original_obs`.
    """
    if not model.num_timesteps:
        return True
    if hasattr(model, "_logger") and not model._custom_logger and model._last_obs is not None:
        return True
    normalize = model.get_vec_normalize_env()
    is_trained_on_raw = model._last_original_obs is None
    if normalize is None or not normalize.norm_obs:
        return is_trained_on_raw
    # A new `VecNormalize` has counted fewer steps than the restored one of the training run.
    counts = [moments.count for moments in _get_moments(normalize).values()]
    return not is_trained_on_raw and all(count >= model.num_timesteps for count in counts)


def _get_moments(normalize: VecNormalize | None) -> dict[str, Any]:
    """The running mean and variance of each normalized key. A flat observation has the key ""."""
    if normalize is None or not normalize.norm_obs:
        return {}
    return normalize.obs_rms if isinstance(normalize.obs_rms, dict) else {"": normalize.obs_rms}


def _find_export_obstacle(policy: BasePolicy) -> str | None:
    """The first part of the policy that dense layers cannot reproduce, if it has one."""
    space = policy.observation_space
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if not isinstance(part, spaces.Box) or is_image_space(part):
            return f"the input {part}"
    for module in policy.modules():
        name = type(module).__name__
        if type(module) not in DENSE_MODULES:
            return name
        if module._forward_hooks or module._forward_pre_hooks:
            return f"a hook on {name}"
    if isinstance(policy, ActorCriticPolicy) and type(policy.action_dist) is not CategoricalDistribution:
        return type(policy.action_dist).__name__
    return None


def _extract_dense_layers(policy: Any) -> list[list[Any]]:
    """The `layers` of a `Network` whose one output is the urgency."""
    if isinstance(policy, DQNPolicy):
        parts = [policy.q_net.q_net]
    else:
        parts = [policy.mlp_extractor.policy_net, policy.action_net]
    layers: list[list[Any]] = []
    for _, module in nn.Sequential(*parts).named_modules(remove_duplicate=False):
        match module:
            case nn.Linear(weight=weight, bias=bias):
                bias = torch.zeros(len(weight)) if bias is None else bias
                layers.append([weight.numpy(force=True).copy(), bias.numpy(force=True).copy(), "Identity"])
            case nn.ReLU() | nn.Tanh() as activation:
                if not layers or layers[-1][2] != "Identity":
                    return []
                layers[-1][2] = type(activation).__name__
    if layers[-1][2] != "Identity":
        return []
    layers[-1][:2] = (part[1:] - part[:1] for part in layers[-1][:2])
    return layers


def _copy_for_inference(policy: BasePolicy) -> BasePolicy:
    # Torch cannot copy the distribution that the last training step left in `action_dist`.
    omitted = [policy.optimizer, getattr(getattr(policy, "action_dist", None), "distribution", None)]
    copied = copy.deepcopy(policy, {id(value): None for value in omitted if value is not None})
    copied.set_training_mode(False)
    for module in list(copied.modules()):
        for name in TRAINING_ATTRIBUTES:
            if isinstance(module, BasePolicy) and hasattr(module, name):
                delattr(module, name)
    if type(getattr(copied, "action_dist", None)) is CategoricalDistribution:
        del copied.action_dist
    return copied


def compute_urgency(policy: Any, inputs: Any) -> np.ndarray:
    """Run the `policy` of a snapshot on a batch of normalized `inputs`."""
    with torch.no_grad():
        tensor, _ = policy.obs_to_tensor(inputs)
        if isinstance(policy, DQNPolicy):
            scores = policy.q_net(tensor)
        else:
            policy = copy.copy(policy)  # The snapshot stays without the distribution, which cannot be saved.
            vars(policy).setdefault("action_dist", CategoricalDistribution(2))
            scores = policy.get_distribution(tensor).distribution.logits
    return (scores[:, 1] - scores[:, 0]).cpu().numpy()


class LiveModel:
    """A model's policy and `VecNormalize`, which further training changes. A deep copy is a snapshot."""

    def __init__(self, model: BaseAlgorithm, normalize: Any) -> None:
        if not isinstance(model, BaseAlgorithm):
            raise SenseGymError(f"model must be a Stable-Baselines3 model, as from PPO.load; got {model!r}")
        if model.action_space != SENSING_CHOICE:
            raise SenseGymError(
                f"the policy acts in {model.action_space}, but a scheduler in {SENSING_CHOICE}"
            )
        if not isinstance(model.policy, ActorCriticPolicy | DQNPolicy) or hasattr(model.policy, "lstm_actor"):
            raise SenseGymError(f"the policy must be of PPO, A2C or DQN, got {type(model.policy).__name__}")
        if normalize is not False and not isinstance(normalize, VecNormalize | None):
            raise SenseGymError(
                f"normalize must be a VecNormalize, as from VecNormalize.load; got {normalize!r}"
            )
        self.policy = model.policy
        self.normalize = model.get_vec_normalize_env() if normalize is None else normalize or None
        self.has_statistics = normalize is not None or _has_training_statistics(model)
        cls = type(self.normalize)
        for name in ("normalize_obs", "_normalize_obs"):
            if self.normalize and getattr(cls, name) is not getattr(VecNormalize, name):
                raise SenseGymError(
                    f"normalize is a {cls.__name__}, which overrides {name}; "
                    "put that transformation in a features extractor"
                )

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """The current weights and statistics, in a form that `Policy.save` accepts.

        `statistics` has the mean, standard deviation and clip of each normalized key. A stock multilayer
        network is in `layers`. Any other is in `policy`, and `export_obstacle` names the part at fault.
        """
        normalize: Any = self.normalize
        statistics = {
            key: (moments.mean.copy(), np.sqrt(moments.var + normalize.epsilon), normalize.clip_obs)
            for key, moments in _get_moments(normalize).items()
        }
        obstacle = _find_export_obstacle(self.policy)
        layers = [] if obstacle else _extract_dense_layers(self.policy)
        if layers:
            return {"statistics": statistics, "layers": layers}
        return {
            "statistics": statistics,
            "policy": _copy_for_inference(self.policy),
            "export_obstacle": obstacle or "an activation that is not between linear layers",
        }
