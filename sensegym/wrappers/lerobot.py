"""A LeRobot policy as a function from Gymnasium observations to chunks. LeRobot itself is not imported.

LeRobot's `PolicyRunner` takes one observation at a time and has no history. This module makes the same calls
on a batch: the preprocessor, `predict_action_chunk`, and the postprocessor on the whole chunk.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError, check_count, import_extra
from sensegym.models.nested import count_rows, stack_rows, take_rows, to_array
from sensegym.models.user_function import is_torch_module, use_evaluation_mode
from sensegym.wrappers.lerobot_features import CAMERAS, FeatureReader

# The config settings that carry state between steps: the value that disables each, and what it enables.
UNSUPPORTED_SETTINGS = {
    "temporal_ensemble_coeff": (None, "temporal ensembling calls the policy on every step"),
    "use_visual_memory": (False, "the memory records every step"),
    "use_proprioceptive_memory": (False, "the memory records every step"),
    "rtc_steps": (0, "only select_action implements it"),
}
# The postprocessor steps that the preprocessor inverts, as real-time chunking requires.
INVERTIBLE_STEPS = ("UnnormalizerProcessorStep", "AbsoluteActionsProcessorStep", "DeviceProcessorStep")

Processor = Callable[[Any], Any]


def _list_observation_queues(policy: Any) -> list[str]:
    """The features that `predict_action_chunk` reads from queues which `select_action` would fill."""
    return [name for name in getattr(policy, "_queues", None) or () if name.startswith("observation.")]


def _check_processors(config: Any, processors: Any) -> None:
    if processors is None:
        modes = getattr(config, "normalization_mapping", None) or {}
        normalizes = any(getattr(mode, "value", mode) != "IDENTITY" for mode in modes.values())
        if normalizes or getattr(config, "use_relative_actions", False):
            raise SenseGymError(
                "without its processors this policy would return unscaled actions: pass "
                "LeRobotPolicy(policy, make_pre_post_processors(policy.config, path_of_the_checkpoint))"
            )
    elif not isinstance(processors, tuple | list) or [*map(callable, processors)] != [True, True]:
        raise SenseGymError(
            f"processors must be a pair (preprocessor, postprocessor), got a {type(processors).__name__}"
        )


def _check_stateless(policy: Any, config: Any, cold_start: bool) -> None:
    """Refuse a policy whose chunk is not a function of its last `n_obs_steps` observations."""
    for name, (disabled, reason) in UNSUPPORTED_SETTINGS.items():
        if (value := getattr(config, name, disabled)) != disabled:
            raise SenseGymError(f"{name}={value!r} is not supported, since {reason}: set it to {disabled}")
    if getattr(config, "conditioning", None) == "history":
        raise SenseGymError("conditioning='history' is not supported: it records the command of every step")
    if getattr(config, "use_mpc", False) and not cold_start:
        raise SenseGymError(
            "use_mpc=True starts each plan from the previous one, which is not supported: pass "
            "LeRobotPolicy(..., cold_start=True) to plan from scratch on each call"
        )
    # LeRobot refuses the policies with queues only because its runner does not fill them.
    if _list_observation_queues(policy) or not hasattr(policy, "chunk_inference_spec"):
        return
    refusal = f"{type(policy).__name__}.chunk_inference_spec()"
    try:
        spec = policy.chunk_inference_spec()
    except ValueError as error:
        raise SenseGymError(f"{refusal} refuses this config: {error}") from error
    if not spec.current_observation_only:
        raise SenseGymError(f"{refusal} has current_observation_only=False, which is not supported")


def _check_real_time_chunking(policy: Any, rtc_config: Any, processors: Any) -> None:
    if not hasattr(policy, "chunk_inference_spec"):
        raise SenseGymError("rtc_config.enabled=True needs chunk_inference_spec(), of LeRobot 0.7.1 or later")
    spec = policy.chunk_inference_spec()
    if f"rtc_{rtc_config.mode}" not in spec.modes:
        raise SenseGymError(
            f"rtc_config.mode={rtc_config.mode!r} is not supported by this {type(policy).__name__}, whose "
            f"chunk_inference_spec() has the modes {', '.join(spec.modes)}"
        )
    if not 0 < rtc_config.execution_horizon <= spec.prediction_steps:
        raise SenseGymError(
            f"rtc_config.execution_horizon must be from 1 to the chunk length {spec.prediction_steps}, "
            f"got {rtc_config.execution_horizon}"
        )
    for step in getattr(processors[1], "steps", processors[1:]) if processors else ():
        if type(step).__name__ not in INVERTIBLE_STEPS:
            raise SenseGymError(
                f"rtc_config.enabled=True cannot invert the postprocessor's {type(step).__name__}, to "
                "convert the previous actions to the model's coordinates"
            )


class LeRobotPolicy:
    """Adapts a policy of LeRobot 0.7.1 or later for `Chunked` and `make_chunk_task`.

    It calls `predict_action_chunk` on the config's input features, from the last `n_obs_steps` observations,
    and postprocesses the whole chunk. Each call first resets the policy and its processors, so one policy can
    serve many envs. A setting that needs state between calls is refused by name. If the config enables
    `rtc_config`, calls use real-time chunking. A policy that needs no processors can also be passed bare.

    Args:
        policy: An object with `predict_action_chunk`.
        processors: The pair from LeRobot's `make_pre_post_processors`. They hold the dataset's scales, so a
            policy that normalises anything is refused without them.
        features: `(observation) -> {feature name: array}`. By default `agent_pos` is `observation.state`,
            `pixels` is `observation.image` or `observation.images.NAME`, and any other `NAME` is
            `observation.NAME`. The preprocessor's `rename_map` applies after it.
        task: The instruction, for a VLA.
        samples: How many chunks to draw in one call. Their spread is the key `uncertainty`. ACT's samples
            are all alike.
        cold_start: Accept that TD-MPC plans without its warm start. Only an episode's first plan is then
            LeRobot's own.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.wrappers import Chunked, LeRobotPolicy
        >>> class StandIn:
        ...     def predict_action_chunk(self, batch):
        ...         return batch["observation.state"].new_zeros(1, 8, 1)
        >>> obs, info = Chunked(gym.make("Pendulum-v1"), LeRobotPolicy(StandIn())).reset(seed=0)
        >>> obs["actions_left"].item()
        8.0
    """

    def __init__(
        self,
        policy: Any,
        processors: tuple[Processor, Processor] | None = None,
        *,
        features: Callable[[Any], Mapping[str, Any]] | None = None,
        task: str | None = None,
        samples: int = 1,
        cold_start: bool = False,
    ) -> None:
        if isinstance(policy, type) or not hasattr(policy, "predict_action_chunk"):
            raise SenseGymError(
                f"a LeRobot policy is an object with predict_action_chunk, got {policy!r:.80}"
            )
        self.policy, self.processors, self.features, self.task = policy, processors, features, task
        self.samples = check_count("samples", samples)
        self._config: Any = getattr(policy, "config", None)
        _check_stateless(policy, self._config, cold_start)
        _check_processors(self._config, processors)
        self.history = getattr(self._config, "n_obs_steps", 1)
        rtc_config = getattr(self._config, "rtc_config", None)
        self.uses_previous_chunk = rtc_config is not None and rtc_config.enabled
        if self.uses_previous_chunk:
            _check_real_time_chunking(policy, rtc_config, processors)
        self._reader = FeatureReader(policy, processors[0] if processors else None)

    def reset(self) -> None:
        """Reset the LeRobot policy and its processors."""
        for part in (self.policy, *(self.processors or ())):
            if hasattr(part, "reset"):
                part.reset()

    def _preprocess_batch(self, tensors: dict[str, Any], device: Any) -> dict[str, Any]:
        batch = {
            name: tensor.to(device).repeat_interleave(self.samples, dim=0) for name, tensor in tensors.items()
        }
        if self.task is not None:
            batch["task"] = [self.task] * count_rows(batch)
        return self.processors[0](batch) if self.processors else batch

    def _merge_history(self, batches: list[dict[str, Any]], torch: Any) -> dict[str, Any]:
        """The preprocessed steps as one batch. Observation queues are filled as `select_action` would."""
        # A preprocessor adds the key "action", whose queue is empty.
        latest = {name: value for name, value in batches[-1].items() if name != "action"}
        queued_names = _list_observation_queues(self.policy)
        if not queued_names and self.history > 1:
            names = [name for name in latest if name.startswith("observation.")]
            return latest | {name: torch.stack([batch[name] for batch in batches], 1) for name in names}
        for name in queued_names:
            for batch in batches:
                if name == CAMERAS:
                    latest[name] = torch.stack([batch[key] for key in self._config.image_features], dim=-4)
                else:
                    latest[name] = batch[name]
                self.policy._queues[name].append(latest[name])
        return latest

    def _build_prefix(self, tensors: dict[str, Any], actions: Any, delay: int, device: Any) -> Any:
        """The previous actions in the model's coordinates, padded or cut to `execution_horizon`."""
        horizon, length = self._config.rtc_config.execution_horizon, actions.shape[1]
        if self._config.rtc_config.mode == "trained":
            max_delay = self.policy.chunk_inference_spec().training_max_delay
            if delay > min(max_delay, horizon):
                raise SenseGymError(
                    f"delay={delay} exceeds rtc_training_max_delay={max_delay} or "
                    f"rtc_config.execution_horizon={horizon}"
                )
        padded = actions[:, np.minimum(np.arange(horizon), length - 1)]
        # The preprocessor converts them as it converts training targets: relative to the current state.
        return self._preprocess_batch(tensors | {"action": padded}, device)["action"]

    def _postprocess_chunks(self, output: Any, batch_size: int, torch: Any) -> Any:
        chunks = torch.as_tensor(output["action"] if isinstance(output, Mapping) else output)
        if getattr(self._config, "type", None) == "tdmpc":
            if self._config.n_action_repeats > 1:
                chunks = chunks[:1].repeat_interleave(self._config.n_action_repeats, dim=0)
            chunks = chunks.transpose(0, 1)  # TD-MPC alone returns (H, batch, actions).
        if chunks.ndim < 2 or len(chunks) != batch_size:
            raise SenseGymError(
                f"predict_action_chunk must return shape ({batch_size}, H, actions) for a batch of "
                f"{batch_size}, got {tuple(chunks.shape)}"
            )
        return self.processors[1](chunks) if self.processors else chunks

    def predict_batch(self, observations: Any, previous_actions: Any = None, delay: int = 0) -> Any:
        """Predict chunks for a batch of observations, in one call of the policy.

        Args:
            observations: Arrays, or nested dicts of them. Axis 0 is the row. If `history` is above 1, axis 1
                is time, oldest first.
            previous_actions: For real-time chunking, the (rows, L, actions) that would be played from this
                step on, in the env's units.
            delay: For real-time chunking, how many of them are played before the new chunk arrives.

        Returns:
            A tensor of shape (rows, samples, H, actions).
        """
        torch, steps = import_extra("torch", "learn"), [observations]
        if self.history > 1:
            steps = [take_rows(observations, np.s_[:, index]) for index in range(self.history)]
        inputs = [self._reader.read_tensors(step, self.features, torch) for step in steps]
        weights = self.policy.parameters() if is_torch_module(self.policy) else iter(())
        device = next(weights, torch.empty(0)).device
        self.reset()
        with ExitStack() as contexts:
            contexts.callback(self.reset)  # Leftover observations would change a sweep's resume key.
            contexts.enter_context(torch.no_grad())  # Not inference_mode: guided RTC takes gradients.
            if is_torch_module(self.policy):
                contexts.enter_context(use_evaluation_mode(self.policy.modules()))
            if getattr(self._config, "use_amp", False):
                contexts.enter_context(torch.autocast(device.type))
            rtc_arguments: dict[str, Any] = {}
            if self.uses_previous_chunk:
                rtc_arguments = {"inference_delay": 0, "prev_chunk_left_over": None}
                if previous_actions is not None and previous_actions.shape[1]:
                    actions = torch.tensor(to_array(previous_actions), dtype=torch.float32)
                    prefix = self._build_prefix(inputs[-1], actions, delay, device)
                    rtc_arguments = {"inference_delay": delay, "prev_chunk_left_over": prefix}
            batch = self._merge_history([self._preprocess_batch(step, device) for step in inputs], torch)
            output = self.policy.predict_action_chunk(batch, **rtc_arguments)
            chunks = self._postprocess_chunks(output, count_rows(observations) * self.samples, torch)
        return chunks.unflatten(0, (-1, self.samples))

    def __call__(self, observation: Any) -> Any:
        """The (samples, H, actions) chunk for an observation, or for a stack of `history` of them."""
        return self.predict_batch(stack_rows([observation]))[0]
