"""A user's env or scheduler with all the code and weights that it uses, for workers and for resuming."""

import dis
import hashlib
import importlib
import io
import pickle
import re
import sys
import uuid
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from sensegym.bundled import compute_module_name
from sensegym.errors import SenseGymError
from sensegym.evaluation.pickling import Namespace, ValuePickler, is_library_definition, is_user_module
from sensegym.scheduling.registry import get_user_scheduler, register_scheduler

ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):(\S+)")  # "module:attribute", or "module:Env-v0".
MIN_ID_PREFIX = 3  # An f-string holds only the start of an env id.
CODE_FIELDS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)
# Class attributes that are caches, or that say where and how the class was written.
UNHASHED_ATTRIBUTES = {
    *("__annotate_func__", "__annotations_cache__", "__dict__", "__doc__", "__firstlineno__"),
    *("__slotnames__", "__weakref__", "_abc_impl"),
}

type Children = Iterable[tuple[str, Any]]  # Each object, after the dotted name that an error calls it.


class Registrations:
    """What a value refers to by name, and a worker must therefore hold under that name."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        self.main_attributes: dict[str, Any] = {}
        self.env_specs: dict[str, EnvSpec] = {}
        self.schedulers: dict[str, Any] = {}

    def install(self) -> None:
        sys.modules.update(self.modules)
        vars(sys.modules["__main__"]).update(self.main_attributes)
        for spec in self.env_specs.values():
            if spec.id not in gym.registry and isinstance(spec.entry_point, str):
                with suppress(ImportError):  # A library that registered the id later would replace the spec.
                    importlib.import_module(spec.entry_point.partition(":")[0])
        gym.registry.update(self.env_specs)
        for name, cls in self.schedulers.items():
            register_scheduler(name)(cls)


class _Traversal:
    """Visits what `ValuePickler` would write, to hash it and to find what it refers to by name.

    The pickle's bytes are no key: they hold addresses, random ids, line numbers and the order of sets.
    """

    def __init__(self, root_name: str, root: Any) -> None:
        self.hash = hashlib.sha256()
        self.registrations = Registrations()
        self.class_modules: set[str] = set()  # The user's modules that define a visited class.
        self._pickler = ValuePickler(io.BytesIO())
        self._visited: dict[int, tuple[int, Any]] = {}  # With each object, so that its id is not reused.
        self._strings: set[str] = set()
        self._directories = {Path()}
        stack = [(root_name, root)]
        while stack:
            name, value = stack.pop()
            try:
                stack += reversed(list(self._visit(name, value)))
            except (TypeError, ValueError, RuntimeError, pickle.PickleError) as error:
                raise _make_pickling_error(f"{name} (a {type(value).__name__})", error) from error

    def _update(self, *fields: Any) -> None:
        self.hash.update(repr(fields).encode())

    def _visit(self, name: str, value: Any) -> Children:
        kind = type(value)
        if value is None or kind in (bool, int, float, complex):
            self._update(value)
            return []
        if kind is str:
            self._update(value)
            return [] if value in self._strings else self._resolve_string(value)
        if kind in (bytes, bytearray, pickle.PickleBuffer):
            self._update(hashlib.sha256(pickle.PickleBuffer(value).raw()).digest())
            return []
        if kind not in (tuple, frozenset):  # Whether equal constants are one object depends on the compiler.
            if id(value) in self._visited:
                self._update("reference", self._visited[id(value)][0])
                return []
            self._visited[id(value)] = len(self._visited), value
        if kind in (tuple, list, set, frozenset, dict):
            self._update(kind.__name__, len(value))
        if kind in (tuple, list):
            return [(name, item) for item in value]
        if kind in (set, frozenset):
            return [(name, item) for item in sorted(value, key=repr)]
        if kind is dict:
            return [(f"{name}.{pair[0]}" if type(pair[0]) is str else name, pair) for pair in value.items()]
        self._update(kind.__qualname__)
        if isinstance(value, type):
            return self._visit_class(value)
        if kind is FunctionType:
            return self._visit_function(value)
        return [(value.__name__ if kind is ModuleType else name, self._reduce(value))]

    def _visit_class(self, cls: type) -> Children:
        self._update(cls.__module__, cls.__qualname__)
        if cls.__module__ == "builtins" or is_library_definition(cls):
            return []
        if is_user_module(cls.__module__):
            self.class_modules.add(cls.__module__)
        attributes = {name: value for name, value in vars(cls).items() if name not in UNHASHED_ATTRIBUTES}
        return [(cls.__name__, (type(cls), cls.__bases__, attributes))]

    def _visit_function(self, function: FunctionType) -> Children:
        reduction = self._pickler.reducer_override(function)
        if reduction is NotImplemented:
            self._update(function.__module__, function.__qualname__)
            return []
        imports = self._resolve_imports(function.__code__, function.__globals__.get("__package__"))
        return [(function.__name__, reduction), *imports]

    def _reduce(self, value: Any) -> Any:
        """The plain data that stands for `value`."""
        torch, numba = sys.modules.get("torch"), sys.modules.get("numba")
        if isinstance(value, CodeType):
            return [getattr(value, field) for field in CODE_FIELDS]
        if isinstance(value, TypeVar | TypeVarTuple | ParamSpec):
            return value.__name__
        if isinstance(value, Namespace):
            if file := value.variables.get("__file__"):
                self._directories.add(Path(file).parent)
            return value.variables.get("__name__")
        if numba and isinstance(value, numba.core.dispatcher.Dispatcher):
            return value.py_func, value.targetoptions, value.locals
        if torch and type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            dense = value.dequantize() if value.is_quantized else value.detach().resolve_conj().resolve_neg()
            content = dense.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            self._update(value.dtype, value.shape, value.device, value.requires_grad)
            self._update(hashlib.sha256(content.numpy()).digest())
            return vars(value)
        reduction = self._pickler.reducer_override(value)
        if reduction is NotImplemented:
            reducer = self._pickler.dispatch_table.get(type(value))
            reduction = reducer(value) if reducer else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(reduction, str):
            module = getattr(value, "__module__", None)
            if module and is_user_module(module):
                raise pickle.PicklingError("it pickles as its name alone")
            return module, reduction
        # The fourth and fifth elements are iterators over a list's and a dict's items.
        return *reduction[:3], *(items and list(items) for items in reduction[3:5])

    def _resolve_imports(self, code: CodeType, package: str | None) -> Children:
        """The user's modules that the import statements inside a function name."""
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                level, members = (each.argval for each in instructions[index - 2 : index])
                yield from self._import_user_module("." * level + instruction.argval, package, members)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from self._resolve_imports(constant, package)

    def _import_user_module(self, name: str, package: str | None = None, members: Any = None) -> Children:
        if name == "__main__" or not is_user_module(package if name.startswith(".") else name):
            return
        try:
            name = importlib.import_module(name, package).__name__
            importlib.__import__(name, fromlist=members or ())
        except Exception:  # The statement will raise it again, if it ever runs.
            return
        parts = name.split(".")
        parents = [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
        for each in (*parents, *(f"{name}.{member}" for member in members or ())):
            if each in sys.modules:
                self.registrations.modules[each] = sys.modules[each]
                yield each, sys.modules[each]

    def _resolve_string(self, text: str) -> Children:
        """The module, `.py` file, envs or scheduler that a string names."""
        self._strings.add(text)
        found = self.registrations
        if match := ENTRY_POINT.fullmatch(text):
            module, text = match.groups()
            yield from self._import_user_module(module)
            if module == "__main__" and text in vars(sys.modules[module]):
                found.main_attributes[text] = vars(sys.modules[module])[text]
                yield text, found.main_attributes[text]
        if text.endswith(".py") and Path(text).is_file():
            module = compute_module_name(Path(text))
            if module in sys.modules:
                found.modules[module] = sys.modules[module]
                yield text, sys.modules[module]
        if len(text) >= MIN_ID_PREFIX:
            for env_id in sorted(env_id for env_id in gym.registry if env_id.startswith(text)):
                found.env_specs[env_id] = gym.registry[env_id]
                yield env_id, gym.registry[env_id]
        if cls := get_user_scheduler(text):
            found.schedulers[text] = cls
            yield text, cls

    def hash_named_files(self) -> list[str]:
        """The hash of each file that a string names, alone or joined to a string that names a directory.

        A path starts at the working directory or a visited module's. With `*` it is a pattern.
        """
        bases = {directory / text for directory in self._directories for text in ("", *self._strings)}
        bases = {base for base in bases if base.is_dir()}
        paths: set[Path] = set()
        for text in self._strings:
            if not Path(text).suffix[1:].isalnum():
                continue
            paths.update([Path(text)], (base / text.lstrip("/") for base in bases))
            if "*" in text and not Path(text).anchor:
                paths.update(path for directory in self._directories for path in directory.glob(text))
        hashes = []
        for path in sorted({path.absolute() for path in paths if path.is_file()}):
            with path.open("rb") as file:
                hashes.append(hashlib.file_digest(file, "sha256").hexdigest())
        return hashes


def _make_pickling_error(name: str, error: Exception) -> SenseGymError:
    return SenseGymError(
        f"{name} cannot be pickled: {' '.join(str(error).split())}. Workers and resume need it by value; "
        "create it inside the function that uses it, or use workers=1 without resume"
    )


class Snapshot:
    """A value that pickles with the user's code and weights. Errors call it `name`.

    In the process that made it, `value` is the original, also after pickling.
    """

    _originals: weakref.WeakValueDictionary[str, Snapshot] = weakref.WeakValueDictionary()

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value, self.token = name, value, uuid.uuid4().hex
        self._originals[self.token] = self

    @cached_property
    def value(self) -> Any:
        if original := self._originals.get(self.token):
            return original.value
        value, registrations = pickle.loads(self._content)
        registrations.install()
        return value

    @cached_property
    def _traversal(self) -> _Traversal:
        return _Traversal(self.name, self.value)

    @cached_property
    def digest(self) -> str:
        """The same in every process, until the code, a value or a named file changes."""
        return repr((self._traversal.hash.hexdigest(), self._traversal.hash_named_files()))

    def freeze(self) -> None:
        """Pickle the value as it is now, for every later copy of the snapshot."""
        names = self._traversal.class_modules - cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in names if name in sys.modules]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            ValuePickler(file := io.BytesIO()).dump((self.value, self._traversal.registrations))
        except (TypeError, pickle.PickleError) as error:
            raise _make_pickling_error(self.name, error) from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        self._content = file.getvalue()

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "token": self.token, "_content": self._content}
