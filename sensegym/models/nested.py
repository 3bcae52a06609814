"""Nested values: numpy arrays or torch tensors, in any nesting of dicts and tuples.

In a batch, the first axis of every leaf is the row. No function here modifies its arguments.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

CONTAINERS = (dict, tuple)
SMALL_SIZE = 64  # Below this many numbers, the cost of a numpy call outweighs its speed.
WIDE_SIZE = 4096  # From this many numbers in a row on, a copy costs more than the code that avoids it.


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the corresponding leaves of the values, and keep the nesting. None stays None."""
    if not isinstance(first, CONTAINERS):
        return None if first is None else function(first, *others)
    if isinstance(first, dict):
        return {key: map_leaves(function, first[key], *[other[key] for other in others]) for key in first}
    items = [map_leaves(function, *parts) for parts in zip(first, *others, strict=True)]
    return tuple(items) if type(first) is tuple else type(first)(*items)


def list_leaves(value: Any) -> list[Any]:
    if not isinstance(value, CONTAINERS):
        return [] if value is None else [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in list_leaves(item)]


class _Shape(str):
    __repr__ = str.__str__  # Without quotes, also inside a dict or a tuple.


def get_row_shapes(batch: Any) -> Any:
    """The nesting of a batch with each leaf's row shape as text, for comparisons and error messages."""
    return map_leaves(lambda leaf: _Shape(str(tuple(leaf.shape[1:]))), batch)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_numeric(leaf: Any) -> bool:
    """False for a leaf that holds text or other objects."""
    return is_tensor(leaf) or leaf.dtype.kind in "fiub"


def sum_numbers(array: np.ndarray) -> float:
    """A NaN or an infinity shows in it. Python sums a few numbers several times faster than numpy."""
    return sum(array.ravel().tolist()) if array.size < SMALL_SIZE else np.add.reduce(array, None, float)


def is_finite(value: Any) -> bool:
    """Whether no leaf has a NaN or an infinity."""
    if type(value) is np.ndarray:
        return value.dtype.kind != "f" or math.isfinite(sum_numbers(value))
    if isinstance(value, CONTAINERS):
        return all(map(is_finite, list_leaves(value)))
    return math.isfinite(value.sum()) or bool(value.isfinite().all())  # A sum may overflow.


def to_array(value: Any) -> np.ndarray:
    """One leaf as a numpy array, which may share memory with `value`."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        if value.dtype == sys.modules["torch"].bfloat16:  # numpy has no such dtype.
            value = value.float()
        return value.numpy(force=True)
    return np.asarray(value)


def are_equal(first: Any, second: Any) -> bool:
    """Whether two batches have the same nesting, and the same numbers but for a device's rounding."""
    if get_row_shapes(first) != get_row_shapes(second):
        return False

    def compare_leaf(left: Any, right: Any) -> bool:
        return not is_numeric(left) or np.allclose(to_array(left), to_array(right), equal_nan=True)

    return all(list_leaves(map_leaves(compare_leaf, first, second)))


def convert_like(value: Any, template: Any) -> Any:
    """One leaf as a tensor on the device of `template` if that is a tensor, and else as an array."""
    if is_tensor(template):
        return sys.modules["torch"].as_tensor(value, device=template.device)
    return to_array(value)


def _copy_leaf(leaf: Any) -> Any:
    return leaf.clone() if is_tensor(leaf) else leaf.copy()


def copy_leaves(value: Any) -> Any:
    """Plain dicts and tuples are spelled out, here and in `take_rows`, since every step calls both often."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is dict:
        return {key: copy_leaves(item) for key, item in value.items()}
    if kind is tuple:
        return tuple([copy_leaves(item) for item in value])
    return map_leaves(_copy_leaf, value)


def count_rows(batch: Any) -> int:
    while isinstance(batch, CONTAINERS):
        batch = next(iter(batch.values())) if isinstance(batch, dict) else batch[0]
    return len(batch)


def take_rows(batch: Any, rows: Any) -> Any:
    """The rows at an index array or a slice, or one row without its batch axis at an integer."""
    kind = type(batch)
    if kind is np.ndarray:
        return batch[rows]
    if kind is dict:
        return {key: take_rows(item, rows) for key, item in batch.items()}
    if kind is tuple:
        return tuple([take_rows(item, rows) for item in batch])
    return map_leaves(lambda leaf: leaf[rows], batch)


def _stack_leaves(*leaves: Any) -> Any:
    if is_tensor(leaves[0]):
        return sys.modules["torch"].stack(leaves)
    return np.array(leaves)


def stack_rows(rows: Sequence[Any]) -> Any:
    return map_leaves(_stack_leaves, *rows)


def _concatenate_leaves(*leaves: Any) -> Any:
    return sys.modules["torch"].cat(leaves) if is_tensor(leaves[0]) else np.concatenate(leaves)


def concatenate_rows(batches: Sequence[Any]) -> Any:
    if type(batches[0]) is np.ndarray:
        return np.concatenate(batches)
    return map_leaves(_concatenate_leaves, *batches)


def replace_rows(batch: Any, rows: np.ndarray, values: Any) -> Any:
    """A batch with `values` in the ascending `rows`. Each leaf gets a dtype that holds both."""

    def replace_leaf(old: Any, new: Any) -> Any:
        if len(rows) == len(old) and old.dtype == new.dtype:
            return new
        if is_tensor(old):
            result = old.to(sys.modules["torch"].promote_types(old.dtype, new.dtype), copy=True)
            result[rows] = new.to(result.dtype)
        else:
            result = old.astype(np.promote_types(old.dtype, new.dtype))
            result[rows] = new
        return result

    return map_leaves(replace_leaf, batch, values)
