"""Call a user's function as it is declared: on each row or on the batch, with arrays or with tensors."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError
from sensegym.models.nested import (
    CONTAINERS,
    WIDE_SIZE,
    convert_like,
    copy_leaves,
    count_rows,
    get_row_shapes,
    is_numeric,
    is_tensor,
    list_leaves,
    map_leaves,
    stack_rows,
    take_rows,
    to_array,
)


def get_owner(function: Any) -> Any:
    """The object whose method `function` is, or else `function` itself."""
    return getattr(function, "__self__", function)


def get_declaration(function: Any, name: str, default: bool = False) -> bool:
    """A flag such as `batched`, set on a function or on the object whose method it is."""
    return bool(getattr(function, name, getattr(get_owner(function), name, default)))


def get_reset(function: Any) -> Callable[..., Any] | None:
    """The `reset` by which a controller or a policy declares a memory. A method has that of its object."""
    return getattr(get_owner(function), "reset", None)


def is_declared_batched(function: Any) -> bool:
    return get_declaration(function, "batched")


def is_torch_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


@contextmanager
def use_evaluation_mode(modules: Iterable[Any]) -> Iterator[None]:
    """Each torch module gets its own mode back afterwards."""
    training = [module for module in modules if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


class ModuleCaller:
    """Calls a torch module or its method with tensors, in evaluation mode and without gradients.

    Arguments get the device and the floating-point dtype of the module's weights. With `keeps_tensors`,
    those that are tensors already stay as they are.
    """

    def __init__(self, function: Callable[..., Any], keeps_tensors: bool = False) -> None:
        self.function, self._keeps_tensors = function, keeps_tensors
        module = get_owner(function)
        self._submodules = list(module.modules())
        weights = (
            weight for weight in (*module.parameters(), *module.buffers()) if weight.is_floating_point()
        )
        self._weight = next(weights, sys.modules["torch"].empty(0))

    def _to_tensor(self, leaf: Any) -> Any:
        if not is_tensor(leaf):
            if isinstance(leaf, int) or not is_numeric(np.asarray(leaf)):
                return leaf
            leaf = sys.modules["torch"].from_numpy(np.asarray(leaf))
        elif self._keeps_tensors:
            return leaf
        return leaf.to(self._weight.device, self._weight.dtype if leaf.is_floating_point() else None)

    def __call__(self, *arguments: Any) -> Any:
        with use_evaluation_mode(self._submodules), sys.modules["torch"].no_grad():
            return self.function(*map_leaves(self._to_tensor, arguments))


def _copy_as_arrays(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    return map_leaves(lambda leaf: to_array(leaf).copy(), value)


def _read_leaf(value: Any) -> Any:
    """An array is copied, since a function may reuse its output buffer."""
    return value.detach() if is_tensor(value) else np.array(value)


def _copy_if_like(result: Any, like: Any) -> Any:
    """A copy of `result` if it has float arrays in the nesting and shapes of `like`, as is usual; or None."""
    kind = type(like)
    if type(result) is not kind:
        return None
    if kind is np.ndarray:
        return result.copy() if result.shape == like.shape and result.dtype.kind == "f" else None
    if kind is tuple and len(result) == len(like):
        items = list(map(_copy_if_like, result, like, strict=True))
    elif kind is dict and result.keys() == like.keys():
        items = [_copy_if_like(result[key], item) for key, item in like.items()]
    else:
        return None
    for item in items:
        if item is None:
            return None
    return tuple(items) if kind is tuple else dict(zip(like, items, strict=True))


def _is_wide_tensor(leaf: Any) -> bool:
    """An inference tensor does not count, since it has no version that would show a change."""
    return is_tensor(leaf) and leaf.numel() >= WIDE_SIZE * len(leaf) and not leaf.is_inference()


class UserFunction:
    """A user's function as a function from batches to a batch, whose result is checked.

    It gets copies of its arguments, but wide tensors as they are once a call has left them unchanged. An
    exception from it keeps its type and traceback, and gains a note.

    Args:
        name: What error messages call it.
        function: The user's function.
        batched: Whether it takes a batch. Otherwise it is called once for each row.
        native_state: Whether it belongs to a model that defines its own state. It then gets the state's
            tensors unchanged, and a tuple that it returns is a nesting and not a vector.
    """

    def __init__(self, name: str, function: Any, batched: bool, native_state: bool = False) -> None:
        if not callable(function):
            raise SenseGymError(f"{name} must be a function, got {function!r:.200}")
        self.name, self.function, self.batched = name, function, batched
        self._is_module = is_torch_module(get_owner(function))
        self._call = ModuleCaller(function, native_state) if self._is_module else function
        self._native_state = native_state
        self._takes_tensors = native_state or self._is_module
        self._copy_argument = copy_leaves if self._takes_tensors else _copy_as_arrays
        self._shares_tensors: bool | None = None if self._takes_tensors and batched else False

    def __call__(self, *arguments: Any, like: Any = None) -> Any:
        """With `like`, the result must have that batch's nesting and shapes, and gets its array types."""
        if self._shares_tensors is not False:
            result = self._call_with_shared_tensors(arguments)
        elif self.batched:
            result = self._call_with_note(list(map(self._copy_argument, arguments)))
        else:
            return self._call_on_rows(list(map(self._copy_argument, arguments)), like)
        copy = _copy_if_like(result, like)
        if copy is None:
            return self._check_result(self._read_result(result, like), count_rows(arguments[0]), like)
        return copy

    def _call_with_shared_tensors(self, arguments: tuple[Any, ...]) -> Any:
        """The first call gets copies, and shows whether the function changes them."""
        tensors = list(filter(_is_wide_tensor, list_leaves(arguments)))
        if self._shares_tensors is None:
            copies = copy_leaves(arguments)
            copied_tensors = filter(_is_wide_tensor, list_leaves(copies))
            result = self._call_with_note(copies)
            pairs = zip(tensors, copied_tensors, strict=False)
            self._shares_tensors = bool(tensors) and all(
                not copy._version and tensor.equal(copy) for tensor, copy in pairs
            )
            return result
        versions = [tensor._version for tensor in tensors]
        shared = map_leaves(lambda leaf: leaf if _is_wide_tensor(leaf) else copy_leaves(leaf), arguments)
        result = self._call_with_note(shared)
        if versions != [tensor._version for tensor in tensors]:
            raise SenseGymError(f"{self.name} changed a tensor of its arguments in place: clone it first")
        return result

    def _call_on_rows(self, arguments: list[Any], like: Any) -> Any:
        row_count = count_rows(arguments[0])
        if row_count == 1:
            result = take_rows(self._call_on_row(arguments, 0, like), np.newaxis)
        else:
            result = self._stack_results(
                [self._call_on_row(arguments, row, like) for row in range(row_count)]
            )
        return self._check_result(result, row_count, like)

    def _check_result(self, result: Any, row_count: int, like: Any) -> Any:
        if like is None:
            return self._check_new_result(result, row_count)
        if type(like) is np.ndarray:
            if type(result) is np.ndarray and result.shape == like.shape and result.dtype.kind == "f":
                return result
            return self._check_leaf(like, result)
        return map_leaves(self._check_leaf, like, result)

    def _call_on_row(self, arguments: list[Any], row: int, like: Any) -> Any:
        row_arguments = [take_rows(argument, row) for argument in arguments]
        return self._read_result(self._call_with_note(row_arguments), like)

    def _call_with_note(self, arguments: Sequence[Any]) -> Any:
        try:
            return self._call(*arguments)
        except Exception as error:
            if self.batched:
                error.add_note(
                    f"SenseGym called {self.name} with a batch of {count_rows(arguments[0])} rows."
                )
            else:
                error.add_note(
                    f"SenseGym called {self.name} with one row. Code that takes a batch sets batched = True."
                )
            raise

    def _read_result(self, result: Any, like: Any) -> Any:
        if type(result) is np.ndarray and not isinstance(like, CONTAINERS):
            return result.copy()
        try:
            if isinstance(like, CONTAINERS):
                return self._read_nested_result(result, like)
            if like is None and isinstance(result, CONTAINERS if self._native_state else dict):
                return map_leaves(_read_leaf, result)
            return _read_leaf(result)
        except SenseGymError:
            raise
        except ValueError as error:
            raise SenseGymError(
                f"{self.name} must return arrays, or a dict or tuple of them: {error}"
            ) from error

    def _read_nested_result(self, result: Any, like: Any) -> Any:
        if isinstance(like, dict):
            if isinstance(result, dict) and result.keys() == like.keys():
                return {key: self._read_item(result[key], like[key]) for key in like}
            expected = f"a dict with the keys {list(like)}"
        else:
            if isinstance(result, tuple | list) and len(result) == len(like):
                items = [self._read_item(*pair) for pair in zip(result, like, strict=True)]
                return tuple(items) if type(like) is tuple else type(like)(*items)
            expected = f"a tuple of {len(like)} items"
        actual = f"the keys {list(result)}" if isinstance(result, dict) else f"{result!r:.60}"
        raise SenseGymError(f"{self.name} changed the structure: it must return {expected}, got {actual}")

    def _read_item(self, item: Any, like: Any) -> Any:
        if like is None and item is not None:
            raise SenseGymError(f"{self.name} changed the structure: it must keep None, got {item!r:.60}")
        return None if like is None else self._read_result(item, like)

    def _stack_results(self, results: list[Any]) -> Any:
        try:
            return stack_rows(results)
        except (ValueError, RuntimeError) as error:
            raise SenseGymError(f"{self.name} must return one shape for every row: {error}") from error

    def _check_new_result(self, result: Any, row_count: int) -> Any:
        if any(leaf.shape[:1] != (row_count,) for leaf in list_leaves(result)):
            shapes = map_leaves(lambda leaf: tuple(leaf.shape), result)
            raise SenseGymError(f"{self.name} got {row_count} rows, and returned shape {shapes}")
        if result is None or not any(map(is_numeric, list_leaves(result))):
            raise SenseGymError(f"{self.name} must return numbers, got {take_rows(result, 0)!r:.80}")
        return result if self._takes_tensors else map_leaves(to_array, result)

    def _check_leaf(self, like: Any, leaf: Any) -> Any:
        if type(leaf) is np.ndarray and leaf.dtype.kind not in "fiub" and is_numeric(like):
            raise SenseGymError(f"{self.name} must return numbers, got {leaf.ravel()[:1].tolist()!s:.80}")
        if leaf.shape != like.shape:
            if self.batched:
                raise SenseGymError(
                    f"{self.name} must return shape {tuple(like.shape)}, got {tuple(leaf.shape)}"
                )
            raise SenseGymError(
                f"{self.name} must return shape {get_row_shapes(like)}, got {get_row_shapes(leaf)}"
            )
        if type(leaf) is type(like):
            return leaf
        return convert_like(leaf, like)
