"""Pickle a user's functions, classes and modules by value, and installed libraries by reference."""

import builtins
import dis
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from sensegym.bundled import FILE_MODULE, is_users_file
from sensegym.core.registry import TaskId

CachedFunction = type(functools.cache(len))
FUNCTION_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__")
# What the import system sets in a module.
IMPORT_ATTRIBUTES = {"__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"}


def is_user_module(name: str | None) -> bool:
    """Whether the module's package is Python source outside SenseGym, Python and the installed libraries."""
    if not name or name.startswith(("__main__", FILE_MODULE)):
        return True
    package = name.partition(".")[0]
    if package in sys.modules:
        file = getattr(sys.modules[package], "__file__", None)
        directories = getattr(sys.modules[package], "__path__", None)
    elif spec := importlib.util.find_spec(package):
        file, directories = spec.origin, spec.submodule_search_locations
    else:
        return False
    if file:
        return file.endswith(".py") and is_users_file(Path(file))
    return any(is_users_file(Path(directory)) for directory in directories or ())


def is_library_definition(definition: Any) -> bool:
    """Whether another process gets this function or class by importing its name from a library."""
    if is_user_module(definition.__module__):
        return False
    found = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _find_global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_global_names(constant)


class Namespace:
    """The globals of functions that are pickled by value. It unpickles as an empty module."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = [self.variables.get(name) for name in ("__name__", "__package__", "__file__")]
        return _make_module, (*arguments, list(self.variables.get("__path__", ())))


def _make_module(name: str | None, package: str | None, file: str | None, path: list[str]) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file) if name and file else None
    module = importlib.util.module_from_spec(spec) if spec else ModuleType(name or "")
    vars(module).update(__package__=package, __builtins__=vars(builtins))
    if path:
        module.__path__ = path
    return module


def _get_module(namespace: ModuleType) -> ModuleType:
    return namespace


def _fill_module(module: ModuleType, variables: dict[str, Any]) -> None:
    vars(module).update(variables)


def _make_function(code: CodeType, module: ModuleType, cells: dict[str, CellType]) -> FunctionType:
    return FunctionType(code, vars(module), closure=tuple(cells.values()))


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    attributes, variables = state
    function.__globals__.update(variables)
    for name, value in attributes.items():
        setattr(function, name, value)


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    (cell.cell_contents,) = contents


def _cache_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


class ValuePickler(cloudpickle.Pickler):
    """Unlike cloudpickle's own, it keeps a module and its functions on one dict of globals.

    So a global that one function assigns, such as weights loaded on first use, is the module's attribute
    too. Classes are left to cloudpickle, and go by value if their module is registered with it.
    """

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._namespaces: dict[int, Namespace] = {}

    def _get_namespace(self, variables: dict[str, Any]) -> Namespace:
        return self._namespaces.setdefault(id(variables), Namespace(variables))

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...]:
        code, scope = function.__code__, function.__globals__
        module: Any = sys.modules.get(scope.get("__name__", ""))
        variables = {}
        if getattr(module, "__dict__", None) is not scope or is_user_module(scope["__name__"]):
            module = self._get_namespace(scope)
            names = [name for name in _find_global_names(code) if name not in IMPORT_ATTRIBUTES]
            variables = {name: scope[name] for name in names if name in scope}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        attributes = {name: getattr(function, name) for name in FUNCTION_ATTRIBUTES}
        for name, value in vars(function).items():
            if not (type(value) is int and value == id(function)):  # `torch.compile` stores the address.
                attributes[name] = value
        return _make_function, (code, module, cells), (attributes, variables), None, None, _fill_function

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return NotImplemented if is_library_definition(value) else self._reduce_function(value)
        if isinstance(value, CachedFunction) and not is_library_definition(value):
            return _cache_function, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, TaskId):  # By itself it would hand its task to cloudpickle.
            return TaskId, (str(value),), {"task": value.task}
        if isinstance(value, CellType):
            with suppress(ValueError):  # The cell is empty.
                return _make_cell, (), [value.cell_contents], None, None, _fill_cell
            return _make_cell, ()
        if isinstance(value, ModuleType) and is_source_module(value):
            variables = {name: item for name, item in vars(value).items() if _is_module_state(name)}
            return _get_module, (self._get_namespace(vars(value)),), variables, None, None, _fill_module
        return super().reducer_override(value)


def _is_module_state(name: str) -> bool:
    """Dunder names are the interpreter's, and some appear only once the module's code has run."""
    return not name.startswith("__") or name in ("__all__", "__getattr__", "__version__")


def is_source_module(module: ModuleType) -> bool:
    """Whether it is a user's module, and no compiled extension in a user's package."""
    return is_user_module(module.__name__) and (vars(module).get("__file__") or ".py").endswith(".py")
