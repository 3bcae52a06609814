"""Small dense networks as plain data. However they are run, a row is rounded alike in a batch of any size.

`forward` takes a column per row of the batch, and suits wide batches. `forward_row` suits a kernel that runs
a network for only some of its rows.
"""

from functools import partial
from typing import Any

import numpy as np

from sensegym.core.compiled import compiled, kernel
from sensegym.errors import SenseGymError

ACTIVATIONS = ("ReLU", "Tanh", "Identity")
CHUNK = 256  # Rows whose activations stay in cache.
NARROW = 4  # Fewer rows fill no vector register.

Network = dict[str, Any]
"""A small dense network as plain data.

`layers` lists each layer's weights (outputs, inputs), biases and activation: "ReLU", "Tanh" or "Identity".
`mean`, `scale` and `clip` are columns with an entry for each input. An input is shifted by its mean,
multiplied by its scale, and then clipped. All arrays are float32.
"""
# ReLU layers packed for `forward_row`: each is a float32 (inputs + 1, outputs) matrix, with its biases last.
Layers = tuple[np.ndarray, ...]


@partial(kernel, fastmath={"contract"})
def _affine(
    out: np.ndarray, weights: np.ndarray, biases: np.ndarray, inputs: np.ndarray, rectify: bool
) -> None:
    """`weights @ inputs + biases`, two units at a time. If their number is odd, `out` has a spare line."""
    width, rows = inputs.shape
    for unit in range(0, len(biases), 2):
        other = min(unit + 1, len(biases) - 1)
        sums, other_sums, w, v = out[unit], out[unit + 1], weights[unit], weights[other]
        for row in range(rows):
            sums[row], other_sums[row] = biases[unit], biases[other]
        for first in range(0, width - 7, 8):
            for row in range(rows):
                total, other_total = sums[row], other_sums[row]
                for offset in range(8):
                    at = np.uint64(first + offset)
                    total += w[at] * inputs[at, row]
                    other_total += v[at] * inputs[at, row]
                sums[row], other_sums[row] = total, other_total
        for i in range(width - width % 8, width):
            weight, other_weight, values = w[i], v[i], inputs[i]
            for row in range(rows):
                sums[row] += weight * values[row]
                other_sums[row] += other_weight * values[row]
        if rectify:
            for line in (sums, other_sums):
                for row in range(rows):
                    line[row] = line[row] if line[row] > 0 else np.float32(0)


@partial(kernel, fastmath={"contract"})
def _narrow_affine(
    out: np.ndarray, weights: np.ndarray, biases: np.ndarray, inputs: np.ndarray, rectify: bool
) -> None:
    """The same sums in the same order, for too few rows to fill a vector. Four units are summed at once."""
    last = len(biases) - 1
    for row in range(inputs.shape[1]):
        for first in range(0, len(biases), 4):
            second, third, fourth = min(first + 1, last), min(first + 2, last), min(first + 3, last)
            a, b, c, d = biases[first], biases[second], biases[third], biases[fourth]
            for i in range(len(inputs)):
                value = inputs[i, row]
                a += weights[first, i] * value
                b += weights[second, i] * value
                c += weights[third, i] * value
                d += weights[fourth, i] * value
            for unit, total in ((first, a), (second, b), (third, c), (fourth, d)):
                out[unit, row] = total if total > 0 or not rectify else np.float32(0)


@kernel
def _standardise(values: np.ndarray, mean: np.ndarray, scale: np.ndarray, clip: np.ndarray) -> None:
    for i in range(len(values)):
        line, centre, factor, limit = values[i], mean[i, 0], scale[i, 0], clip[i, 0]
        for row in range(len(line)):
            value = (line[row] - centre) * factor
            value = value if value > -limit else -limit
            line[row] = value if value < limit else limit


def standardise(network: Network, inputs: np.ndarray) -> np.ndarray:
    values = np.array(inputs, np.float32, order="C")
    _standardise(values, network["mean"], network["scale"], network["clip"])
    return values


def forward(network: Network, inputs: np.ndarray) -> np.ndarray:
    """Run a `Network` on a batch. A row is rounded alike in a batch of any size.

    Args:
        network: The network.
        inputs: An array of shape (inputs, rows). Each is clipped, and NaN counts as the lowest value.

    Returns:
        A float32 array of shape (outputs, rows).

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import forward
        >>> one = np.ones((1, 1), np.float32)
        >>> network = {"mean": 0 * one, "scale": one, "clip": 9 * one, "layers": [[2 * one, one[0], "ReLU"]]}
        >>> forward(network, np.array([[-3.0, 3.0]])).tolist()
        [[0.0, 7.0]]
    """
    if inputs.shape[:-1] != (width := len(network["mean"]),):
        raise SenseGymError(f"the network's inputs must have shape ({width}, rows), got {inputs.shape}")
    if inputs.shape[1] > CHUNK:
        chunks = (inputs[:, start : start + CHUNK] for start in range(0, inputs.shape[1], CHUNK))
        return np.concatenate([forward(network, chunk) for chunk in chunks], axis=1)
    values = standardise(network, inputs)
    affine = _narrow_affine if inputs.shape[1] < NARROW else _affine
    for weights, biases, activation in network["layers"]:
        if activation not in ACTIVATIONS or weights.shape != (len(biases), len(values)):
            raise SenseGymError(
                f"a layer needs weights of shape {len(biases), len(values)} and one of "
                f"{', '.join(ACTIVATIONS)}; got {weights.shape} and {activation!r}"
            )
        out = np.empty((len(biases) + len(biases) % 2, values.shape[1]), np.float32)
        affine(out, weights, biases, values, activation == "ReLU")
        values = out[: len(biases)]
        if activation == "Tanh":
            np.tanh(values, out=values)
    return values


@kernel
def forward_row(layers: Layers, scratch: np.ndarray) -> None:
    """Fill row k + 1 of `scratch` with layer k's outputs, from the inputs in row 0."""
    for index in range(len(layers)):
        w, x, out = layers[index], scratch[index], scratch[index + 1]
        inputs, outputs = len(w) - 1, w.shape[1]
        for j in range(outputs):
            out[j] = w[inputs, j]
        for block in range(inputs // 8):
            i = 8 * block
            a, b, c, d = x[i], x[i + 1], x[i + 2], x[i + 3]
            e, f, g, h = x[i + 4], x[i + 5], x[i + 6], x[i + 7]
            for j in range(outputs):
                low = (a * w[i, j] + b * w[i + 1, j]) + (c * w[i + 2, j] + d * w[i + 3, j])
                high = (e * w[i + 4, j] + f * w[i + 5, j]) + (g * w[i + 6, j] + h * w[i + 7, j])
                out[j] += low + high
        for i in range(inputs - inputs % 8, inputs):
            for j in range(outputs):
                out[j] += x[i] * w[i, j]
        if index < len(layers) - 1:
            for j in range(outputs):
                out[j] = max(out[j], np.float32(0))


@compiled
def forward_rows(layers: Layers, inputs: np.ndarray) -> np.ndarray:
    """From (rows, inputs) to (rows, outputs)."""
    out, widest = np.empty((len(inputs), layers[-1].shape[1])), inputs.shape[1]
    for layer in layers:
        widest = max(widest, len(layer), layer.shape[1])
    scratch = np.empty((len(layers) + 1, widest), np.float32)
    for row in range(len(inputs)):  # Assigning slices would take a second longer to compile.
        for i in range(inputs.shape[1]):
            scratch[0, i] = inputs[row, i]
        forward_row(layers, scratch)
        for j in range(out.shape[1]):
            out[row, j] = scratch[-1, j]
    return out
