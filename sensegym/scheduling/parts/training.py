"""Training a dense ReLU network in numpy, so that fitting needs no torch."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sensegym.core.network import Network, standardise
from sensegym.errors import SenseGymError, check_count
from sensegym.scheduling.parts.memory import backpropagate_memory, compute_memory

BATCH = 512
"""The number of samples in each update of `trained`."""
WARM_UP_UPDATES = 20
WEIGHT_DECAY = 0.02
CLIP = 6.0  # Standard deviations.
EIGENBASIS_PERIOD = 25  # Updates.
MEMORY_WIDTH, ENCODER_WIDTH = 16, 32
MAX_GATE_BIAS = 4.0  # The initial time constants of the memory range from 2 to exp(4) steps.
SEQUENCE_LENGTH = 32  # The steps through which a gradient is propagated.

# From a batch's outputs and its sample indices to the gradient of each sample's loss by those outputs.
Gradient = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _initialize_layers(widths: Sequence[int], gain: float, generator: np.random.Generator) -> list[list[Any]]:
    """He initialization. The last layer is linear, and its weights are multiplied by `gain`."""
    layers: list[list[Any]] = []
    for input_count, unit_count in pairwise(widths):
        weights = generator.normal(0, np.sqrt(2 / input_count), (unit_count, input_count)).astype("f4")
        layers.append([weights, np.zeros(unit_count, "f4"), "ReLU"])
    layers[-1] = [gain * layers[-1][0], layers[-1][1], "Identity"]
    return layers


def new_network(samples: np.ndarray, widths: Sequence[int], generator: np.random.Generator) -> Network:
    """Make a dense ReLU network in numpy, whose outputs start at zero.

    Args:
        samples: Typical inputs, with shape (samples, inputs). They set how inputs are standardised.
        widths: The units of each layer. The last is the number of outputs.
        generator: Draws the first weights.

    Returns:
        A network for `trained` and `forward`.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import new_network
        >>> generator = np.random.default_rng(0)
        >>> len(new_network(generator.normal(size=(100, 3)), [16, 1], generator)["layers"])
        2
    """
    low, middle, high = np.quantile(samples[:: len(samples) // 20_000 + 1], [0.05, 0.5, 0.95], axis=0)
    spread = np.where(
        high > low, (high - low) / 3.3, samples.std(axis=0)
    )  # Outliers must not flatten an input.
    layers = _initialize_layers([samples.shape[1], *widths], 0.0, generator)
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-12 + 1e-4 * abs(middle))
    mean, scale, clip = np.array([middle, scale, 0 * scale + CLIP], np.float32)[..., None]
    return {"mean": mean, "scale": scale, "clip": clip, "layers": layers}


def add_memory(network: Network, generator: np.random.Generator) -> Network:
    """Give an untrained network a learned memory of its inputs, which `RecurrentRunner` describes.

    Args:
        network: From `new_network`.
        generator: Draws the initial weights.

    Returns:
        A network for `Trainer`, `RecurrentRunner` and `forward_episodes`.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import add_memory, new_network
        >>> generator = np.random.default_rng(0)
        >>> "encoder" in add_memory(new_network(generator.normal(size=(9, 3)), [8, 1], generator), generator)
        True
    """
    input_count, widths = len(network["mean"]), [len(biases) for _, biases, _ in network["layers"]]
    encoder_layers = _initialize_layers([input_count, ENCODER_WIDTH, 2 * MEMORY_WIDTH], 0.2, generator)
    encoder_layers[-1][1][:MEMORY_WIDTH] = np.linspace(0, MAX_GATE_BIAS, MEMORY_WIDTH)
    extended = network | {
        "encoder": {key: network[key] for key in ("mean", "scale", "clip")} | {"layers": encoder_layers},
        "layers": _initialize_layers([input_count + MEMORY_WIDTH, *widths], 0.0, generator),
    }
    for key, value in {"mean": 0, "scale": 1, "clip": np.inf}.items():
        extended[key] = np.vstack([network[key], np.full((MEMORY_WIDTH, 1), value, np.float32)])
    return extended


def _compute_activations(layers: list[list[Any]], inputs: np.ndarray) -> list[np.ndarray]:
    activations = [inputs]
    for weights, biases, activation in layers:
        values = weights @ activations[-1]
        values += biases[:, None]
        activations.append(np.maximum(values, 0, out=values) if activation == "ReLU" else values)
    return activations


def _backpropagate(
    layers: list[list[Any]], activations: list[np.ndarray], gradient: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each layer's gradient, with the biases' as its last column; and the gradient by the first's outputs."""
    gradients: list[np.ndarray] = []
    for index in reversed(range(len(layers))):
        gradients.insert(0, np.column_stack([gradient @ activations[index].T, gradient.sum(axis=1)]))
        if index:
            gradient = layers[index][0].T @ gradient
            gradient *= activations[index] > 0
    return gradients, gradient


def compute_eigenbasis(covariance: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(covariance)[1]


class _Preconditioner:
    """SOAP for one matrix: Adam in the eigenbases of its gradients' two covariances."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self._mean, self._square = np.zeros((2, *shape), np.float32)
        self._covariances = [np.zeros((size, size), np.float32) for size in shape]
        self._left, self._right = (np.eye(size, dtype=np.float32) for size in shape)
        self._update_count = 0

    def compute_direction(self, gradient: np.ndarray) -> np.ndarray:
        self._update_count += 1
        gradient = gradient + np.float32(1e-15)  # Keeps the moments of dead units out of the denormal range.
        for covariance, matrix in zip(self._covariances, (gradient, gradient.T), strict=True):
            covariance += 0.03 * (matrix @ matrix.T - covariance)
        if self._update_count % EIGENBASIS_PERIOD == 0 or self._update_count < 5:
            left, right = map(compute_eigenbasis, self._covariances)
            self._square = (left.T @ self._left) ** 2 @ self._square @ (self._right.T @ right) ** 2
            self._left, self._right = left, right
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.01 * ((self._left.T @ gradient @ self._right) ** 2 - self._square)
        scale = np.sqrt(self._square / (1 - 0.99**self._update_count)) + 1e-8
        return self._left @ (self._left.T @ self._mean @ self._right / scale) @ self._right.T


class Trainer:
    """Trains a network in place with SOAP, a second-order variant of AdamW. It keeps its state between calls.

    Args:
        network: From `new_network` or `add_memory`. If you add the key "jitter" before any memory, each
            standardised input gets that much noise, against overfitting.
        generator: Draws the batches.
        batch_size: The samples in each update. With a memory, it must be a multiple of 32.
        weight_decay: The decoupled weight decay.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import Trainer, forward, new_network
        >>> generator = np.random.default_rng(0)
        >>> x = generator.normal(size=(500, 1)).astype("f4")
        >>> network = new_network(x, [16, 1], generator)
        >>> Trainer(network, generator).train(x, lambda out, indices: out - 2 * x[indices].T, 200, 0.03)
        >>> round(forward(network, np.ones((1, 1), "f4")).item())
        2
    """

    def __init__(
        self,
        network: Network,
        generator: np.random.Generator,
        batch_size: int = BATCH,
        weight_decay: float = WEIGHT_DECAY,
    ) -> None:
        self.network, self._generator = network, generator
        self._batch_size, self._weight_decay = batch_size, weight_decay
        self._encoder = network.get("encoder")
        check_count("batch_size", batch_size)
        if self._encoder and batch_size % SEQUENCE_LENGTH:
            raise SenseGymError(
                f"with a memory, batch_size must be a multiple of {SEQUENCE_LENGTH}, got {batch_size}"
            )
        self._layers = [*(self._encoder["layers"] if self._encoder else []), *network["layers"]]
        self._preconditioners = [
            _Preconditioner((len(weights), weights.shape[1] + 1)) for weights, _, _ in self._layers
        ]

    def train(
        self,
        samples: np.ndarray,
        gradient: Gradient,
        update_count: int,
        learning_rate: float,
        last: np.ndarray | None = None,
    ) -> None:
        """Make `update_count` updates. The learning rate warms up for 20 of them, and then falls to zero.

        `samples` and `gradient` are as for `trained`. For a network with a memory, the samples are the steps
        of one episode after another, and `last` marks each episode's last step.
        """
        if self._encoder and last is None:
            raise SenseGymError("a network with a memory needs last=, the mask of each episode's last step")
        generator, batch_size = self._generator, self._batch_size
        noise = None
        if "jitter" in self.network:  # Drawn once, since fresh draws would cost as much as the training.
            noise = generator.standard_normal((samples.shape[1], 4 * batch_size), np.float32)
            noise *= self.network["jitter"]
        if self._encoder:  # Truncated backpropagation: each sequence continues where the last batch's ended.
            starts = generator.integers(len(samples), size=(batch_size // SEQUENCE_LENGTH, 1))
            states = np.zeros((MEMORY_WIDTH, len(starts)), np.float32)
        for update in range(1, update_count + 1):
            if self._encoder:
                indices = (starts + np.arange(SEQUENCE_LENGTH)).ravel() % len(samples)
                starts += SEQUENCE_LENGTH
            else:
                indices = generator.integers(len(samples), size=batch_size)
            inputs = standardise(self._encoder or self.network, samples[indices].T)
            if noise is not None:
                offset = generator.integers(3 * batch_size)
                inputs += noise[:, offset : offset + batch_size]
            if self._encoder and last is not None:
                encoded = _compute_activations(self._encoder["layers"], inputs)
                memory, gates = compute_memory(encoded[-1], states, last[indices - 1])
                inputs = np.vstack([inputs, memory])
            activations = _compute_activations(self.network["layers"], inputs)
            output_gradient = gradient(activations[-1], indices) / np.float32(batch_size)
            gradients, first_gradient = _backpropagate(self.network["layers"], activations, output_gradient)
            if self._encoder:
                memory_gradient = self.network["layers"][0][0][:, -MEMORY_WIDTH:].T @ first_gradient
                encoded_gradient = backpropagate_memory(memory_gradient, encoded[-1], memory, gates)
                gradients[:0] = _backpropagate(self._encoder["layers"], encoded, encoded_gradient)[0]
            self._apply(gradients, learning_rate * min(update / WARM_UP_UPDATES, 1 - update / update_count))

    def _apply(self, gradients: list[np.ndarray], learning_rate: float) -> None:
        for (weights, biases, _), gradient, preconditioner in zip(
            self._layers, gradients, self._preconditioners, strict=True
        ):
            direction = preconditioner.compute_direction(gradient)
            weights -= learning_rate * (direction[:, :-1] + self._weight_decay * weights)
            biases -= learning_rate * direction[:, -1]


def trained(
    network: Network,
    samples: np.ndarray,
    gradient: Gradient,
    updates: int,
    rate: float,
    generator: np.random.Generator,
    decay: float = WEIGHT_DECAY,
) -> Network:
    """Train a copy of a network with `Trainer`, on random batches of `BATCH` samples.

    Args:
        network: From `new_network`. If you add the key "jitter", each standardised input gets that much
            noise, against overfitting.
        samples: The inputs, with shape (samples, inputs).
        gradient: Takes a batch's (outputs, `BATCH`) array and its samples' indices. It returns the
            gradient of each sample's loss by those outputs.
        updates: The number of batches.
        rate: The learning rate, which warms up for 20 updates and then falls to zero.
        generator: Draws the batches.
        decay: The weight decay.

    Returns:
        The trained copy.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import forward, new_network, trained
        >>> generator = np.random.default_rng(0)
        >>> x = generator.normal(size=(500, 1)).astype("f4")
        >>> network = new_network(x, [16, 1], generator)
        >>> network = trained(network, x, lambda out, picks: out - 2 * x[picks].T, 200, 0.03, generator)
        >>> round(forward(network, np.ones((1, 1), "f4")).item())
        2
    """
    network = copy.deepcopy(network)
    Trainer(network, generator, BATCH, decay).train(samples, gradient, updates, rate)
    return network
