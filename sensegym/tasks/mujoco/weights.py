"""What is learned for one robot: a linear controller, and the networks of its ensemble."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.network import Layers, Network
from sensegym.errors import SenseGymError
from sensegym.models.model import Ensemble
from sensegym.storage import read_archive, write_archive
from sensegym.tasks.mujoco.robots import Robot

FORMAT, VERSION = "sensegym-robot", 1
SHIPPED = Path(__file__).parent / "shipped"
BLOCK_SIZE = 4  # Inputs whose terms are added to a sum while it is in a register.


@dataclass(frozen=True, eq=False)
class LinearController:
    gains: np.ndarray  # (actions, observed numbers), or one such matrix for each row.
    centre: np.ndarray

    def __call__(self, beliefs: np.ndarray) -> np.ndarray:
        # Unlike a matrix product, a plain sum is rounded alike in a batch of any size.
        actions = np.add.reduce(self.gains * (beliefs - self.centre)[:, None], axis=2)
        return np.minimum(np.maximum(actions, -1.0), 1.0)


@partial(kernel, fastmath={"contract"})
def _predict_rows(
    beliefs: np.ndarray,
    actions: np.ndarray,
    predictions: np.ndarray,
    scaling: np.ndarray,
    layers: Layers,
    scratch: np.ndarray,
    indices: np.ndarray,
) -> None:
    """It rounds as `forward` does, but is vectorised over units, and so is as fast for a single row.

    A layer's nonzero inputs and their indices are gathered first, so that the others' weights are not read.
    """
    sums, inputs, belief_size = scratch[0], scratch[1], beliefs.shape[1]
    for row in range(len(beliefs)):
        for i in range(scaling.shape[1]):
            value = np.float32(beliefs[row, i] if i < belief_size else actions[row, i - belief_size])
            sums[i] = min(max((value - scaling[0, i]) * scaling[1, i], -scaling[2, i]), scaling[2, i])
        for depth in range(len(layers)):
            layer, count = layers[depth], 0
            for i in range(len(layer) - 1):
                inputs[count], indices[count] = sums[i], i
                count += (sums[i] > 0) | (depth == 0)  # The ReLU, without a branch.
            for i in range(count, count + BLOCK_SIZE):  # Pad the last block.
                inputs[i], indices[i] = 0, 0
            for j in range(layer.shape[1]):
                sums[j] = layer[-1, j]
            for i in range(0, count, BLOCK_SIZE):
                a, b, c, d = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
                p, q, r, s = indices[i], indices[i + 1], indices[i + 2], indices[i + 3]
                for j in range(layer.shape[1]):
                    sums[j] = sums[j] + a * layer[p, j] + b * layer[q, j] + c * layer[r, j] + d * layer[s, j]
        for i in range(belief_size):
            predictions[row, i] = beliefs[row, i] + sums[i]


class Dynamics:
    """One member of the ensemble. Its ReLU network gives the change of the observation over one step."""

    batched = True

    def __init__(self, network: Network) -> None:
        self._scaling = np.array([network[key][:, 0] for key in ("mean", "scale", "clip")])
        packed = (np.vstack([weights.T, biases]) for weights, biases, _ in network["layers"])
        self._layers = tuple(map(np.ascontiguousarray, packed))
        self._width = max(max(layer.shape) for layer in self._layers) + BLOCK_SIZE

    def predict(self, beliefs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        predictions = np.empty(beliefs.shape)
        scratch, indices = np.empty((2, self._width), np.float32), np.empty(self._width, np.uint32)
        _predict_rows(beliefs, actions, predictions, self._scaling, self._layers, scratch, indices)
        return predictions


@kernel
def _compute_distances(
    distances: np.ndarray, beliefs: np.ndarray, truths: np.ndarray, spreads: np.ndarray, terms: np.ndarray
) -> None:
    """Sums 8 to 128 terms in the order of `np.sum`: eight partial sums, pairwise, and then the remainder."""
    size = len(spreads)
    for row in range(len(distances)):
        for i in range(size):
            terms[i] = ((beliefs[row, i] - truths[row, i]) / spreads[i]) ** 2
            if 8 <= i < size - size % 8:
                terms[i % 8] += terms[i]
        total = (terms[0] + terms[1]) + (terms[2] + terms[3])
        total += (terms[4] + terms[5]) + (terms[6] + terms[7])
        for i in range(size - size % 8, size):
            total += terms[i]
        distances[row] = np.sqrt(total / size)


@dataclass(frozen=True, eq=False)
class ScaledDistance:
    """The root mean square of the differences, each in its number's standard deviations while running."""

    spreads: np.ndarray
    batched = True

    def __call__(self, beliefs: np.ndarray, truths: np.ndarray) -> np.ndarray:
        distances = np.empty(len(beliefs))
        _compute_distances(distances, beliefs, truths, self.spreads, np.empty(len(self.spreads)))
        return distances


def _check_network(network: Network, robot: Robot, path: str | Path | None) -> None:
    """`_predict_rows` checks no bounds, and has no other activation."""
    size, layers = robot.model.nq + robot.model.nv - 1, network["layers"]
    sizes = [size + robot.model.nu, *(len(biases) for _, biases, _ in layers[:-1]), size]
    expected = [((outputs, inputs), "ReLU") for inputs, outputs in pairwise(sizes)]
    expected[-1] = expected[-1][0], "Identity"
    actual = [(weights.shape, activation) for weights, _, activation in layers]
    if actual != expected:
        raise SenseGymError(f"the networks in {path} must have the layers {expected}, got {actual}")


@dataclass(frozen=True, eq=False)
class RobotWeights:
    controller: LinearController
    networks: list[Network]
    distance: ScaledDistance

    @property
    def ensemble(self) -> Ensemble:
        return Ensemble(map(Dynamics, self.networks))

    def save(self, path: Path, robot: Robot) -> None:
        content = {"body": robot.name, "controller": vars(self.controller), "networks": self.networks}
        write_archive(path, FORMAT, VERSION, content | {"spreads": self.distance.spreads})

    @classmethod
    def load(cls, robot: Robot, path: str | Path | None = None) -> Self:
        """By default, the shipped one."""
        content = read_archive(SHIPPED / f"{robot.name}.npz" if path is None else path, FORMAT, VERSION)
        if content["body"] != robot.name:
            raise SenseGymError(f"{path} holds the weights of {content['body']}, not of {robot.name}")
        for network in content["networks"]:
            _check_network(network, robot, path)
        controller = LinearController(**content["controller"])
        return cls(controller, content["networks"], ScaledDistance(content["spreads"]))
