"""A run's tracking as plain data, so that a clock or a replay can track exactly as the run did."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from gymnasium import spaces

from sensegym.datasets.distances import Metric
from sensegym.errors import SenseGymError
from sensegym.models.belief_world import BeliefWorld, TrackingConfig
from sensegym.models.layout import decode_space, encode_space
from sensegym.models.model import BUILT_IN, get_model_name, load_model
from sensegym.models.nested import map_leaves
from sensegym.models.purity import are_close, check_purity, compute_fingerprint

FUNCTIONS = ("model", "distance", "cue")
STORED_SETTINGS = ("tolerance", "reset_fraction", "delay", "free_keys")
FINGERPRINT_TOLERANCE = 1e-3  # Another machine rounds differently.


def encode_metric(metric: Metric) -> dict[str, Any]:
    return asdict(metric) | {"periods": list(metric.periods.items())}


def decode_metric(encoded: dict[str, Any]) -> Metric:
    return Metric(dict(encoded["periods"]), encoded["quaternions"], encoded["places"])


def encode_text(batch: Any) -> Any:
    """With text as arrays of str, which an archive can hold."""
    return map_leaves(lambda leaf: leaf.astype(str) if leaf.dtype == object else leaf, batch)


def decode_text(batch: Any) -> Any:
    return map_leaves(lambda leaf: leaf.astype(object) if leaf.dtype.kind == "U" else leaf, batch)


@dataclass(frozen=True, eq=False)
class TrackingSpec:
    """A file cannot hold the user's functions. It holds their names and their results on a probe.

    Attributes:
        config: After loading, it lacks those functions until `bind` supplies them.
        function_names: By the argument's name, for each function that the run had.
        probe: One row's two observations, as a sense reads them, and an action.
    """

    observation_space: spaces.Space
    action_space: spaces.Space | None
    metric: Metric | None
    config: TrackingConfig
    history: int
    function_names: dict[str, str]
    probe: tuple[Any, Any, Any]
    fingerprint: dict[str, Any]

    @classmethod
    def describe(cls, world: BeliefWorld, probe: tuple[Any, Any, Any]) -> Self:
        config = replace(world.config, ground_truth=None, free_keys=world.free_keys, delay=world.delay)
        functions = {name: getattr(config, name) for name in FUNCTIONS}
        names = {name: get_model_name(value) for name, value in functions.items() if value is not None}
        fingerprint = compute_fingerprint(world.model, world.cue, probe[1], probe[2])
        return cls(
            world.observation_space,
            world.action_space,
            world.metric,
            config,
            world.model.history,
            names,
            probe,
            fingerprint,
        )

    @property
    def is_batched(self) -> bool:
        model = load_model(self.config.model)
        return model.predictor.batched or not model.uses_actions

    @property
    def sample(self) -> Any:
        """One observation, out of the window that a sense reads."""
        return self.probe[0] if self.history == 1 else self.probe[0][:, -1]

    @property
    def world_arguments(self) -> tuple[Any, ...]:
        """Those of `BeliefWorld`, after `num_envs`."""
        return self.observation_space, self.action_space, self.config, self.metric, self.sample

    def bind(self, model: Any, distance: Any, cue: Any, owner: str) -> Self:
        """With these functions, where they are not None. They must give the results that the run's gave."""
        functions = dict(zip(FUNCTIONS, (model, distance, cue), strict=True))
        config = replace(
            self.config, **{name: value for name, value in functions.items() if value is not None}
        )
        for argument, name in self.function_names.items():
            if getattr(config, argument) is None:
                raise SenseGymError(f"{owner} was made with the {argument} {name}: pass it as {argument}=")
        history = load_model(config.model).history
        if history != self.history:
            raise SenseGymError(
                f"{owner} was made with a model whose history is {self.history}, got {history}"
            )
        bound = replace(self, config=config)
        world = BeliefWorld(1, *bound.world_arguments)
        check_purity(world.model, world.cue, self.probe[:2], self.probe[2], self.action_space)
        actual = compute_fingerprint(world.model, world.cue, self.probe[1], self.probe[2])
        for name in {**self.fingerprint, **actual}:
            if name in self.fingerprint and name in actual:
                expected = self.fingerprint[name]
                if expected is None or (
                    actual[name] is not None and are_close(expected, actual[name], FINGERPRINT_TOLERANCE)
                ):
                    continue
            raise SenseGymError(
                f"{name} differs from the one that {owner} was made with: pass the same model, distance= and "
                "cue=, or make it again with these"
            )
        return bound

    def to_dict(self) -> dict[str, Any]:
        return {
            "observation_space": encode_space(self.observation_space),
            "action_space": None if self.action_space is None else encode_space(self.action_space),
            "metric": None if self.metric is None else encode_metric(self.metric),
            "settings": {name: getattr(self.config, name) for name in STORED_SETTINGS},
            "history": self.history,
            "function_names": self.function_names,
            "probe": encode_text(self.probe),
            "fingerprint": self.fingerprint,
        }

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        model_name = content["function_names"].get("model")
        return cls(
            decode_space(content["observation_space"]),
            content["action_space"] and decode_space(content["action_space"]),
            content["metric"] and decode_metric(content["metric"]),
            TrackingConfig(model_name if model_name in BUILT_IN else None, **content["settings"]),
            content["history"],
            content["function_names"],
            decode_text(content["probe"]),
            content["fingerprint"],
        )
