"""The two architectures, as functions of named weights. They run on numpy arrays and torch tensors alike.

A latent is 32 numbers: 8 vectors, stored as their x's, y's and z's, and then 8 rotation invariants.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from sensegym.vnjepa.tosses import CHANNELS

Array = Any  # A numpy array or a torch tensor.
Shapes = dict[str, tuple[int, ...]]

VECTORS, INVARIANTS = 8, 8
LATENT = 3 * VECTORS + INVARIANTS
DEPTHS = {"encoder": 2, "predictor": 3}
VECTOR_WIDTH, SCALAR_WIDTH = 32, 48
PLAIN_WIDTH = 64  # Gives the twin as many parameters as the equivariant model, within 5%.
LEAK = 0.2


def split(latents: Array) -> tuple[Array, Array]:
    """(n, 32) latents as (3, n, 8) vectors and (n, 8) invariants."""
    return latents[:, :-INVARIANTS].reshape(-1, 3, VECTORS).swapaxes(0, 1), latents[:, -INVARIANTS:]


def _affine_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    return {name: (inputs, outputs), f"{name}_bias": (outputs,)}


class Network:
    """An encoder, a residual predictor and a linear decoder. `arrays` is the module numpy, or torch."""

    def __init__(self, weights: Mapping[str, Array], arrays: ModuleType) -> None:
        self.weights = weights
        self.arrays = arrays

    @staticmethod
    def shapes() -> Shapes:
        raise NotImplementedError

    def encode(self, vectors: Array) -> Array:
        """(n, 18, 3) sensed vectors to (n, 32) latents."""
        raise NotImplementedError

    def predict(self, latents: Array, up: Array) -> Array:
        """The latents one step later. Gravity and the floor enter through `up`, of shape (3,)."""
        raise NotImplementedError

    def decode(self, latents: Array) -> Array:
        """The (n, 18, 3) sensed vectors that latents stand for."""
        return self.arrays.moveaxis(split(latents)[0] @ self.weights["decoder"], 0, 2)

    def _affine(self, name: str, values: Array) -> Array:
        return values @ self.weights[name] + self.weights[f"{name}_bias"]

    def _silu(self, values: Array) -> Array:
        half = 0.5 * values
        return half + half * self.arrays.tanh(half)


class VectorNeurons(Network):
    """SO(3)-equivariant (Deng et al., 2021): vectors mix only with vectors, and scalars see dot products."""

    @staticmethod
    def shapes() -> Shapes:
        shapes: Shapes = {
            "encoder_in": (CHANNELS, VECTOR_WIDTH),
            "predictor_in": (VECTORS, VECTOR_WIDTH),
            "predictor_up": (1, VECTOR_WIDTH),
            "decoder": (VECTORS, CHANNELS),
            **_affine_shapes("predictor_scalars", INVARIANTS, SCALAR_WIDTH),
        }
        for part, depth in DEPTHS.items():
            shapes[f"{part}_out"] = (VECTOR_WIDTH, VECTORS)
            shapes |= _affine_shapes(f"{part}_out_scalars", SCALAR_WIDTH, INVARIANTS)
            for layer in (f"{part}_{index}" for index in range(depth)):
                shapes |= {f"{layer}_{name}": (VECTOR_WIDTH,) * 2 for name in ("query", "key", "mix")}
                shapes |= _affine_shapes(f"{layer}_hidden", SCALAR_WIDTH + VECTOR_WIDTH, SCALAR_WIDTH)
                shapes |= _affine_shapes(f"{layer}_update", SCALAR_WIDTH, SCALAR_WIDTH)
        return shapes

    def _layers(self, part: str, vectors: Array, scalars: Array) -> Array:
        """(3, n, 32) vectors and (n, 48) scalars to (n, 32) latents."""
        weights, arrays = self.weights, self.arrays
        for layer in (f"{part}_{index}" for index in range(DEPTHS[part])):
            query, key = vectors @ weights[f"{layer}_query"], vectors @ weights[f"{layer}_key"]
            dots = (query * key).sum(0)
            # The vector leaky ReLU: where a query points against its key, shrink its part along the key.
            opposed = (1 - LEAK) * dots.clip(max=0) / ((key * key).sum(0) + 1e-3)
            vectors = vectors + (query - opposed * key) @ weights[f"{layer}_mix"]
            softened = dots / arrays.sqrt(arrays.sqrt(1 + dots * dots))
            hidden = self._affine(f"{layer}_hidden", arrays.hstack([scalars, softened]))
            scalars = scalars + self._affine(f"{layer}_update", self._silu(hidden))
        return arrays.hstack(
            [*(vectors @ weights[f"{part}_out"]), self._affine(f"{part}_out_scalars", scalars)]
        )

    def encode(self, vectors: Array) -> Array:
        scalars = self.arrays.zeros((len(vectors), SCALAR_WIDTH), dtype=vectors.dtype)
        return self._layers(
            "encoder", self.arrays.moveaxis(vectors, 2, 0) @ self.weights["encoder_in"], scalars
        )

    def predict(self, latents: Array, up: Array) -> Array:
        vectors, invariants = split(latents)
        vectors = vectors @ self.weights["predictor_in"] + up[:, None, None] * self.weights["predictor_up"]
        return latents + self._layers("predictor", vectors, self._affine("predictor_scalars", invariants))


class Plain(Network):
    """The twin with no symmetry built in: residual MLPs of the same depth, on the same numbers."""

    @staticmethod
    def shapes() -> Shapes:
        shapes: Shapes = {
            "predictor_up": (3, PLAIN_WIDTH),
            "decoder": (VECTORS, CHANNELS),
            **_affine_shapes("encoder_in", 3 * CHANNELS, PLAIN_WIDTH),
            **_affine_shapes("predictor_in", LATENT, PLAIN_WIDTH),
        }
        for part, depth in DEPTHS.items():
            shapes |= _affine_shapes(f"{part}_out", PLAIN_WIDTH, LATENT)
            for index in range(depth):
                for name in ("hidden", "update"):
                    shapes |= _affine_shapes(f"{part}_{index}_{name}", PLAIN_WIDTH, PLAIN_WIDTH)
        return shapes

    def _layers(self, part: str, values: Array) -> Array:
        for layer in (f"{part}_{index}" for index in range(DEPTHS[part])):
            hidden = self._silu(self._affine(f"{layer}_hidden", values))
            values = values + self._affine(f"{layer}_update", hidden)
        return self._affine(f"{part}_out", values)

    def encode(self, vectors: Array) -> Array:
        return self._layers("encoder", self._affine("encoder_in", vectors.reshape(-1, 3 * CHANNELS)))

    def predict(self, latents: Array, up: Array) -> Array:
        values = self._affine("predictor_in", latents) + up @ self.weights["predictor_up"]
        return latents + self._layers("predictor", values)


ARCHITECTURES: dict[str, type[Network]] = {"vn": VectorNeurons, "plain": Plain}
