"""A Gymnasium space's values as batches and observation keys, their default distance, and its plain form."""

import copy
import math
import sys
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.errors import SenseGymError
from sensegym.models.nested import WIDE_SIZE, is_numeric, is_tensor, list_leaves, map_leaves, to_array

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_image(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1


def is_numeric_space(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return any(map(is_numeric_space, space.values()))
    if isinstance(space, spaces.Tuple):
        return any(map(is_numeric_space, space))
    return isinstance(space, ARRAY_SPACES)


def read_batch(space: spaces.Space, value: Any, add_axis: bool = False) -> Any:
    """A vector env's value as new numpy arrays, or with `add_axis` a single env's as a batch of one row.

    Text and other objects become arrays of dtype object.
    """
    if isinstance(space, ARRAY_SPACES):
        array = to_array(value).copy()
        return array[np.newaxis] if add_axis else array
    if isinstance(space, spaces.Dict):
        return {key: read_batch(entry, value[key], add_axis) for key, entry in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(read_batch(entry, item, add_axis) for entry, item in zip(space, value, strict=True))
    return np.fromiter([value] if add_axis else value, object)


def sample_batch(space: spaces.Space, seed: int = 0) -> Any:
    """A batch of one row. The generator of `space` is left as it is."""
    if isinstance(space, spaces.Dict):
        return {key: sample_batch(entry, seed) for key, entry in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample_batch(entry, seed) for entry in space)
    space = copy.deepcopy(space)
    space.seed(seed)
    return read_batch(space, space.sample(), add_axis=True)


def flatten(space: spaces.Space, batch: Any) -> np.ndarray:
    """As Gymnasium's for each row, but without text, and without rounding to the space's dtype."""
    if isinstance(space, (spaces.Box, spaces.MultiBinary)):
        return to_array(batch).reshape(len(batch), -1)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        parts = [flatten(space[key], batch[key]) for key in keys if is_numeric_space(space[key])]
        return np.concatenate(parts, axis=1)
    if isinstance(space, spaces.Discrete):
        sizes, offsets = space.n, 0
    else:
        assert isinstance(space, spaces.MultiDiscrete)
        sizes = space.nvec.ravel().astype(int)
        offsets = sizes.cumsum() - sizes
    indices = (to_array(batch).astype(int) - space.start).reshape(len(batch), -1)
    if np.count_nonzero((indices < 0) | (indices >= sizes)):
        raise SenseGymError(f"a value is outside {space}")
    one_hot = np.zeros((len(batch), np.add.reduce(sizes, None)))
    one_hot[np.arange(len(batch))[:, None], offsets + indices] = 1
    return one_hot


def clip_to_space(space: spaces.Space, value: Any) -> Any:
    """Bring a prediction into the space that a controller was written for."""
    if isinstance(space, spaces.Box):
        return np.minimum(np.maximum(to_array(value), space.low), space.high).astype(space.dtype, copy=False)
    if isinstance(space, spaces.Dict):
        return {key: clip_to_space(entry, value[key]) for key, entry in space.items()}
    return value


def infer_space(batch: Any) -> spaces.Space:
    """An unbounded space with the nesting and row shapes of `batch`."""
    if isinstance(batch, dict):
        return spaces.Dict([(key, infer_space(item)) for key, item in batch.items()])
    if isinstance(batch, tuple):
        return spaces.Tuple(map(infer_space, batch))
    if batch is None or not is_numeric(batch):
        return spaces.Text(1)
    return spaces.Box(-np.inf, np.inf, tuple(batch.shape[1:]), np.float64)


def encode_space(space: spaces.Space) -> dict[str, Any]:
    """As plain data, with what `Layout` and `flatten` read of it. `decode_space` is the inverse."""
    if isinstance(space, spaces.Dict):
        return {"dict": [[key, encode_space(entry)] for key, entry in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [encode_space(entry) for entry in space]}
    if isinstance(space, spaces.Box):
        return {"box": [space.low, space.high]}
    if isinstance(space, spaces.Discrete):
        return {"discrete": [int(space.n), int(space.start)]}
    if isinstance(space, spaces.MultiDiscrete):
        return {"multi_discrete": [space.nvec, space.start]}
    return {"multi_binary": space.shape} if isinstance(space, spaces.MultiBinary) else {"text": None}


def decode_space(encoded: dict[str, Any]) -> spaces.Space:
    match encoded:
        case {"dict": entries}:
            return spaces.Dict([(key, decode_space(entry)) for key, entry in entries])
        case {"tuple": entries}:
            return spaces.Tuple(map(decode_space, entries))
        case {"box": [low, high]}:
            return spaces.Box(np.asarray(low), np.asarray(high), dtype=low.dtype)
        case {"discrete": [size, start]}:
            return spaces.Discrete(size, start=start)
        case {"multi_discrete": [sizes, starts]}:
            return spaces.MultiDiscrete(sizes, start=starts)
        case {"multi_binary": shape}:
            return spaces.MultiBinary(shape)
    return spaces.Text(1)


def _sum_squared_tensor_differences(left: Any, right: Any) -> Any:
    torch = sys.modules["torch"]
    dtype = torch.promote_types(left.dtype, torch.float32)
    left, right = (leaf.to(dtype).reshape(len(leaf), -1) for leaf in (left, right))
    if not left.is_cpu or left.shape[1] < WIDE_SIZE:
        return (left - right).norm(dim=1).square()
    difference, sums = left.new_empty(left.shape[1]), []  # One row at a time stays in the cache.
    for left_row, right_row in zip(left, right, strict=True):
        torch.sub(left_row, right_row, out=difference)
        sums.append(difference.dot(difference))
    return torch.stack(sums)


def _sum_squared_differences(left: Any, right: Any) -> Any:
    if is_tensor(left) and is_tensor(right):
        return to_array(_sum_squared_tensor_differences(left, right)).astype(float)
    if not is_numeric(left):
        return np.zeros(len(left))
    squares = np.square(np.subtract(to_array(left), to_array(right), dtype=float))
    return np.add.reduce(squares.reshape(len(left), -1), 1)


def compute_euclidean_distance(first: Any, second: Any) -> np.ndarray:
    """For each row, over all numbers of two nested batches. Tensors are reduced on their device."""
    if type(first) is type(second) is np.ndarray and first.ndim == 2 and first.dtype.kind == "f":
        return _compute_vector_distance(first, second)
    return np.sqrt(sum(list_leaves(map_leaves(_sum_squared_differences, first, second))))


def _compute_image_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    difference = np.subtract(first, second, dtype=np.float32).reshape(len(first), -1)
    return np.sqrt(np.vecdot(difference, difference)) / (255 * math.sqrt(difference.shape[1]))


def _compute_vector_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    difference = np.subtract(first, second, dtype=float)
    return np.sqrt(np.vecdot(difference, difference))


class Layout:
    """Splits a batch into parts by key suffix: images as they are, and all other numbers as one vector.

    The suffix "" holds the vector, or else the first image. Other images in a `Dict` get "_" and their name.
    """

    def __init__(self, space: spaces.Space) -> None:
        if not is_numeric_space(space):
            raise SenseGymError(f"a belief must hold numbers of a fixed size, but its space is {space}")
        self.space = space
        entries = space.spaces if isinstance(space, spaces.Dict) else {}
        self._images = {f"_{name}": name for name, entry in entries.items() if is_image(entry)}
        self._rest = spaces.Dict({name: entry for name, entry in entries.items() if not is_image(entry)})
        self._has_vector = is_numeric_space(self._rest)
        if self._images and not self._has_vector:
            self._images[""] = self._images.pop(next(iter(self._images)))
        self._is_image = is_image(space)
        self.is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1

    def holds_image(self, suffix: str) -> bool:
        return self._is_image or suffix in self._images

    def split(self, batch: Any) -> dict[str, np.ndarray]:
        if self.is_vector or self._is_image:
            return {"": to_array(batch)}
        if not self._images:
            return {"": flatten(self.space, batch)}
        parts = {suffix: to_array(batch[name]) for suffix, name in self._images.items()}
        if self._has_vector:
            parts[""] = flatten(self._rest, batch)
        return parts

    def convert_part(self, batch: Any, suffix: str) -> np.ndarray:
        """One part as a new array in the dtype of its key: uint8 for an image, and else float32."""
        part = to_array(batch[self._images[suffix]]) if suffix in self._images else self.split(batch)[suffix]
        if not self.holds_image(suffix):
            return part.astype(np.float32)
        return (np.rint(part).clip(0, 255) if part.dtype.kind == "f" else part).astype(np.uint8)

    def compute_distance(self, first: Any, second: Any) -> np.ndarray:
        """The largest over parts: Euclidean for the vector, and RMS on a 0 to 1 scale for images."""
        if self.is_vector and type(first) is type(second) is np.ndarray:
            return _compute_vector_distance(first, second)
        second_parts, distances = self.split(second), []
        for suffix, part in self.split(first).items():
            compute = _compute_image_distance if self.holds_image(suffix) else _compute_vector_distance
            distances.append(compute(part, second_parts[suffix]))
        return np.maximum.reduce(distances)
