"""What a user may pass as a model, and the one adapter that runs it on batches.

A model moves a *state* forward. The *estimate* is the part that distances compare: the decoded state of a
model with `update_state`, the members' mean of an `Ensemble`, and else the state itself. The *belief* is the
estimate, without the older rows of a `history`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.bundled import import_file
from sensegym.core.global_generators import seed_global_generators
from sensegym.errors import SenseGymError, check_count
from sensegym.models.layout import Layout, compute_euclidean_distance, infer_space, is_image, sample_batch
from sensegym.models.nested import (
    are_equal,
    concatenate_rows,
    count_rows,
    get_row_shapes,
    map_leaves,
    stack_rows,
)
from sensegym.models.user_function import UserFunction, get_declaration, is_declared_batched

Distance = Callable[[Any, Any], Any]


class Hold:
    """The last observation stands."""

    def predict(self, belief: Any, action: Any) -> Any:
        return belief


class Velocity:
    """The change between the last two observations repeats."""

    history = 2

    def predict(self, belief: np.ndarray, action: Any) -> np.ndarray:
        return belief + (belief[:, 1:] - belief[:, :1])


BUILT_IN = {"hold": Hold, "velocity": Velocity}


class Ensemble:
    """Several models as one. Each predicts from its own state, and the belief is their mean.

    The uncertainty is their spread: the root mean square of their distances from that mean.

    Args:
        members: At least two models without `update_state`. They must have the same `history`, encoder and
            distance.

    Examples:
        >>> import gymnasium as gym, sensegym
        >>> from sensegym.wrappers import Coast, WithController
        >>> model = sensegym.Ensemble([lambda belief, action: belief, lambda belief, action: 0.9 * belief])
        >>> env = WithController(Coast(gym.make("CartPole-v1"), model, tolerance=0.05), lambda belief: 1)
        >>> obs, info = env.reset(seed=0)
        >>> obs["uncertainty"].item() > 0
        True
    """

    def __init__(self, members: Iterable[Any]) -> None:
        self.members = [resolve_model(member) for member in members]
        if len(self.members) < 2:
            raise SenseGymError(f"an ensemble needs at least two members, got {len(self.members)}")


def resolve_model(model: Any) -> Any:
    """The function or object behind a built-in name, a `.py` file or a class. None is "hold"."""
    source = "hold" if model is None else model
    if isinstance(source, str) and source in BUILT_IN:
        source = BUILT_IN[source]
    if isinstance(source, str | Path):
        if Path(source).suffix != ".py":
            raise SenseGymError(f"unknown model {str(source)!r}; give {', '.join(BUILT_IN)} or a .py file")
        source = import_file(source)
        # A file is a model itself, or else holds one as `model`.
        inner = getattr(source, "model", None)
        if not hasattr(source, "predict") or (hasattr(inner, "encode") and not hasattr(source, "encode")):
            source = inner
    if isinstance(source, type):
        try:
            source = source()
        except Exception as error:
            error.add_note(
                f"SenseGym called {source.__name__}() to build the model. You may pass an instance."
            )
            raise
    if not (isinstance(source, Ensemble) or callable(getattr(source, "predict", source))):
        raise SenseGymError(
            "a model must be, or define, predict(belief, action) -> belief, and a file may define `model` "
            f"instead; got {model!s:.200}"
        )
    return source


def get_model_name(model: Any) -> str:
    model = "hold" if model is None else model
    return str(model) if isinstance(model, str | Path) else getattr(model, "__name__", type(model).__name__)


class Model:
    """A user's model, whose methods take and return batches.

    Attributes:
        is_filter: Whether it defines `update_state`, so that a sense keeps the prior.
        defines_state: Whether it defines `initialize_state` or `update_state`.
        is_latent: Whether its belief has another form than an observation.
        layout: How the belief is laid out as observation keys. `configure` sets it.
        free_keys, paid_keys: The two parts of a `Dict` observation, if it has free keys.
        encoder_samples: Whether encoding an observation draws from the global generators.
    """

    layout: Layout
    free_keys: tuple[str, ...] = ()
    paid_keys: tuple[str, ...] = ()

    def __init__(self, source: Any, distance: Distance | None = None) -> None:
        self.source = source
        self.members = [self]  # The single models in it.
        self.history = check_count("the model's history", getattr(source, "history", 1))
        self.uses_actions = type(source) not in BUILT_IN.values()
        self.is_filter = callable(getattr(source, "update_state", None))
        self.defines_state = self.is_filter or callable(getattr(source, "initialize_state", None))
        self.predictor = self._wrap("predict(belief, action)", getattr(source, "predict", source))
        self.encoder, self.decoder = self.get_function("encode"), self.get_function("decode")
        self.initializer = self.get_function("initialize_state") or self.encoder
        self.updater = self.get_function("update_state")
        self.uncertainty = self.get_function("uncertainty")
        self.has_uncertainty = self.uncertainty is not None
        self.distance = self.get_function("distance")
        if distance is not None:
            self.distance = UserFunction(
                "the distance", distance, is_declared_batched(distance), self.defines_state
            )
        self.is_latent = self.initializer is not None
        self.default_distance: Distance = compute_euclidean_distance
        self._keeps_window = self.history > 1 and not (self.is_latent or self.is_filter)

    def _wrap(self, name: str, function: Any) -> UserFunction:
        batched = get_declaration(function, "batched", is_declared_batched(self.source))
        return UserFunction(f"the model's {name}", function, batched, self.defines_state)

    def get_function(self, name: str) -> UserFunction | None:
        function = getattr(self.source, name, None)
        return (
            self._wrap(name, function) if callable(function) else None
        )  # A file may import scipy's `distance`.

    def configure(
        self, observation_space: spaces.Space, metric: Distance | None = None, sample: Any = None
    ) -> Any:
        """Derive the layout and the default distance, and return a sample belief.

        `metric` is a log's own distance. It replaces the default, except between the latents of an encoder.
        """
        is_plain = isinstance(observation_space, spaces.Box) and (
            self.is_latent or not is_image(observation_space)
        )
        if self.history > 1 and not is_plain:
            raise SenseGymError(
                "a model with a history needs plain vectors, and so no free_keys: for an env, add "
                "gym.wrappers.FlattenObservation"
            )
        observation = sample_batch(observation_space) if sample is None else sample
        with seed_global_generators(0):
            belief = self.get_belief(
                self.compute_estimate(self.initialize_state(self.fill_window(observation)))
            )
        self._inspect_encoder(self.fill_window(observation), belief)
        if self.is_filter:
            self.is_latent = self._estimate_is_encoding or get_row_shapes(belief) != get_row_shapes(
                observation
            )
        self.layout = Layout(infer_space(belief) if self.is_latent else observation_space)
        if metric is not None and (self.is_filter or not self.is_latent):
            self.default_distance = partial(_apply_metric, metric, self.layout)
        elif not self.is_latent:
            self.default_distance = self.layout.compute_distance
        return belief

    def _inspect_encoder(self, observation: Any, belief: Any) -> None:
        encoder = self.encoder if self.is_filter else self.initializer
        self.encoder_samples = self._estimate_is_encoding = False
        if encoder is None:
            return
        encodings = []
        for seed in (0, 1):
            with seed_global_generators(seed):
                encodings.append(encoder(observation))
        self.encoder_samples = not are_equal(*encodings)
        # A filter's estimate is a latent if it is the state, or if it starts as the observation's encoding.
        self._estimate_is_encoding = self.decoder is None or are_equal(encodings[0], belief)

    def fill_window(self, observation: Any) -> Any:
        """What a sense reads at an episode's start: with a `history`, its first observation repeated."""
        if self.history == 1 or observation is None:
            return observation
        return np.repeat(observation[:, np.newaxis], self.history, axis=1)

    def get_newest(self, window: Any) -> Any:
        """The last observation of each row's window."""
        return window if self.history == 1 else window[:, -1]

    def initialize_state(self, observation: Any) -> Any:
        return observation if self.initializer is None else self.initializer(observation)

    def predict(self, state: Any, action: Any) -> Any:
        if not self.uses_actions:
            return self.source.predict(state, action)  # A built-in needs no copies and no checks.
        return self.predictor(state, action, like=state)

    def update_state(self, state: Any, observation: Any) -> Any:
        """The state after a paid observation. Without `update_state`, the prior `state` is discarded."""
        if self.updater is None:
            return self.initialize_state(observation)
        return self.updater(state, observation, like=state)

    def apply_free_keys(self, state: Any, free_observation: dict[str, Any]) -> Any:
        if self.updater is None:
            return state | free_observation
        return self.updater(state, free_observation, like=state)

    def compute_estimate(self, state: Any) -> Any:
        return self.decoder(state) if self.is_filter and self.decoder else state

    def get_belief(self, estimate: Any) -> Any:
        return estimate[:, -1] if self._keeps_window else estimate

    def get_controller_input(self, state: Any) -> Any:
        return state if self.is_filter else self.get_belief(self.compute_estimate(state))

    def decode_observation(self, estimate: Any) -> Any:
        """The belief in the form of the env's observations."""
        if not self.is_latent:
            return self.get_belief(estimate)
        if self.is_filter or self.decoder is None:
            raise SenseGymError(
                "to stand in for the env's observations, a model needs a decode that returns one"
            )
        return self.decoder(estimate)

    def convert_to_estimate(self, value: Any, estimate: Any) -> Any:
        """For a filter: an observation or a truth in the form of `estimate`, or None if it has another."""
        shapes, newest = get_row_shapes(estimate), self.get_newest(value)
        if self.encoder and (self._estimate_is_encoding or get_row_shapes(newest) != shapes):
            newest = self.encoder(value)
        return newest if get_row_shapes(newest) == shapes else None

    def _complete_truth(self, truth: Any, belief: Any) -> Any:
        """A truth may cover some keys of a dict, or concatenate its paid keys. Other keys add no error."""
        if self.is_latent or not isinstance(belief, dict):
            return truth
        if isinstance(truth, dict):
            return belief | truth
        if len(self.paid_keys) == 1:
            return belief | {self.paid_keys[0]: truth}
        widths = [belief[key].shape[-1] for key in self.paid_keys]
        if not isinstance(truth, np.ndarray) or not widths or truth.shape[1:] != (sum(widths),):
            return truth
        return belief | dict(
            zip(self.paid_keys, np.split(truth, np.cumsum(widths)[:-1], axis=1), strict=True)
        )

    def check_ground_truth(self, truth: Any, observation: Any) -> None:
        if not self.is_filter and get_row_shapes(self._complete_truth(truth, observation)) != get_row_shapes(
            observation
        ):
            raise SenseGymError(
                f"ground_truth has shape {get_row_shapes(truth)}, and the observation "
                f"{get_row_shapes(observation)}: a model without update_state needs it in that form, or as "
                "a dict of some of its keys"
            )

    def convert_truth(self, truth: Any, estimate: Any) -> Any:
        """`truth` in the form of `estimate`."""
        if not self.is_filter:
            return self.compute_estimate(self.initialize_state(self._complete_truth(truth, estimate)))
        true_estimate = self.convert_to_estimate(truth, estimate)
        if true_estimate is None:
            raise SenseGymError(
                f"the model's estimate has shape {get_row_shapes(estimate)}, and the truth "
                f"{get_row_shapes(truth)}: let decode(state) return the truth's form, or pass a "
                "ground_truth of the estimate's form"
            )
        return true_estimate

    def compute_distance(self, first: Any, second: Any) -> np.ndarray:
        """Between two estimates, for each row."""
        if self.distance is not None:
            return _call_nonnegative(self.distance, first, second)
        if self._keeps_window:
            first, second = first[:, -1], second[:, -1]
        return self.default_distance(first, second)

    def compute_uncertainty(self, state: Any) -> np.ndarray:
        assert self.uncertainty is not None
        return _call_nonnegative(self.uncertainty, state)


def _apply_metric(metric: Distance, layout: Layout, first: Any, second: Any) -> np.ndarray:
    return metric(layout.split(first)[""].astype(float, copy=False), layout.split(second)[""])


def _call_nonnegative(function: UserFunction, *arguments: Any) -> np.ndarray:
    result = function(*arguments, like=np.empty(count_rows(arguments[0])))
    if np.count_nonzero(result < 0):
        raise SenseGymError(f"{function.name} must be at least 0, got {np.nanmin(result):g}")
    return result


def _compute_mean(*leaves: Any) -> Any:
    """`np.mean` gives the same bits, at three times the cost on small arrays."""
    if type(leaves[0]) is np.ndarray and leaves[0].dtype.char in "fd":
        return np.add.reduce(np.array(leaves)) / len(leaves)
    return stack_rows(leaves).mean(0)


class _EnsembleModel(Model):
    """The state is the members' mean, and then each one's own. The first member has the other functions."""

    def __init__(self, ensemble: Ensemble, distance: Distance | None) -> None:
        if any(isinstance(member, Ensemble) for member in ensemble.members):
            raise SenseGymError("an ensemble's members must be single models")
        super().__init__(ensemble.members[0], distance)
        self.members = [Model(member) for member in ensemble.members]
        self.uses_actions = any(member.uses_actions for member in self.members)
        if any(member.is_filter for member in self.members):
            raise SenseGymError(
                "an ensemble's members cannot define update_state: keep them in one model's state"
            )
        if len({(member.history, member.is_latent) for member in self.members}) > 1:
            raise SenseGymError(
                "an ensemble's members must have the same history, and all or none an encoder"
            )
        functions = [member.distance.function if member.distance else None for member in self.members]
        if distance is None and len({getattr(function, "__func__", function) for function in functions}) > 1:
            raise SenseGymError(
                "an ensemble's members have different distances: give them one, or pass distance="
            )
        self._encoders_checked, self.has_uncertainty = not self.is_latent, True

    def _check_encoders(self, observation: Any, state: Any) -> None:
        for member in self.members[1:]:
            if not are_equal(member.initialize_state(observation), state):
                raise SenseGymError(
                    "an ensemble's members must share one encoder, or their mean means nothing"
                )
        self._encoders_checked = True

    def initialize_state(self, observation: Any) -> Any:
        state = super().initialize_state(observation)
        if not self._encoders_checked:
            self._check_encoders(observation, state)
        return (state,) * (1 + len(self.members))

    def predict(self, state: Any, action: Any) -> Any:
        states = [member.predict(own, action) for member, own in zip(self.members, state[1:], strict=True)]
        return map_leaves(_compute_mean, *states), *states

    def apply_free_keys(self, state: Any, free_observation: dict[str, Any]) -> Any:
        return tuple(own | free_observation for own in state)

    def compute_estimate(self, state: Any) -> Any:
        return state[0]

    def compute_uncertainty(self, state: Any) -> np.ndarray:
        mean, *states = state
        count = len(states)
        spreads = self.compute_distance(concatenate_rows(states), concatenate_rows([mean] * count))
        return np.sqrt(np.add.reduce((spreads * spreads).reshape(count, -1)) / count)


def load_model(model: Any, distance: Distance | None = None) -> Model:
    source = resolve_model(model)
    return _EnsembleModel(source, distance) if isinstance(source, Ensemble) else Model(source, distance)
