"""All use of numba's private API. `compiled` imports it only under a tested numba version.

It shortens compilation, and invalidates the disk cache when a callee or a constant in another file changes.
By default numba optimises each callee, wraps it for Python, emits machine code that never runs, and compiles
it again for every literal argument. A `Subroutine` is typed once, and optimised as part of its caller.
"""

import gc
import hashlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes
from numba.extending import intrinsic

# numba would let a function inherit the last two, and `_nrt`, from whichever caller came first.
OPTIONS = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
OPTIONS |= {"forceinline": False, "fastmath": False}
RECORD_ALIGNMENT = 64  # Bytes in the widest vector register.
# They fuse array expressions and comprehensions, which code that cannot allocate does not have.
PASSES_FOR_NEW_ARRAYS = (InlineClosureLikes, NopythonRewrites)


class _Unoptimised(JITCodeLibrary):
    """One function's LLVM code, which is only ever linked into a kernel's."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def with_callees(self) -> list[Any]:
        """Each comes after one that calls it, as the linker needs."""
        return list(dict.fromkeys([self, *self._linking_libraries]))


@cache
class _RememberedTyping:
    """Works out only once what a function of plain numbers returns. numba would for every `+` in the code."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._of_numbers = cache(lambda *call: context.resolve_function_type(*call, {}))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or not all(isinstance(kind, types.Number | types.Boolean) for kind in arguments):
            return self._context.resolve_function_type(function, arguments, keywords)
        return self._of_numbers(function, tuple(arguments))


class _WithoutMachineCode(Compiler):
    def define_pipelines(self) -> Any:
        state = self.state
        state.flags.no_compile = state.flags.no_cpython_wrapper = True
        state.typingctx = _RememberedTyping(state.typingctx)
        state.library = _Unoptimised(state.targetctx.codegen(), state.func_id.func_qualname)
        (pipeline,) = super().define_pipelines()
        if not state.flags.nrt:
            pipeline.passes = [each for each in pipeline.passes if each[0] not in PASSES_FOR_NEW_ARRAYS]
            pipeline.finalize()
        return [pipeline]


class Subroutine(CPUDispatcher):
    """Only compiled code can call it."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=_WithoutMachineCode)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        keywords = {name: types.unliteral(kind) for name, kind in dict(keywords).items()}
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)

    def add_overload(self, result: Any) -> None:
        handle = object()  # numba finds a callee's code by its entry point, and this has none.
        self.targetctx.insert_user_function(handle, result.fndesc, result.library.with_callees())
        kept = result._replace(entry_point=handle, type_annotation=None, metadata=None)
        self.overloads[tuple(result.signature.args)] = kept


def _iterate_dependencies(value: Any, scope: dict[str, Any], package: str, seen: set[Any]) -> Iterator[Any]:
    """All that numba builds into a function: its code, and the package's functions and constants in it."""
    yield getattr(value, "targetoptions", None)
    value, parts = getattr(value, "py_func", value), []
    if inspect.isfunction(value) and value.__module__.startswith(package) and value not in seen:
        seen.add(value)
        scope, parts = value.__globals__, [value.__code__, value.__defaults__]
    elif inspect.iscode(value):
        yield value.co_code, value.co_names
        modules = [vars(scope[name]) for name in value.co_names if inspect.ismodule(scope.get(name))]
        named = [table[name] for table in (scope, *modules) for name in value.co_names if name in table]
        parts = [*value.co_consts, *named]
    elif isinstance(value, tuple):
        yield len(value), getattr(value, "_fields", None)
        parts = [*value]
    elif isinstance(value, np.ndarray):
        yield value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    else:
        yield getattr(value, "__name__", value), getattr(value, "_fields", None)
    for part in parts:
        yield from _iterate_dependencies(part, scope, package, seen)


class _Cache(FunctionCache):
    """numba's own cache looks at a function's file only, and so misses an edit to what it uses elsewhere."""

    def _index_key(self, *arguments: Any) -> tuple[Any, str]:
        package = self._py_func.__module__.partition(".")[0]
        dependencies = _iterate_dependencies(self._py_func, {}, package, set())
        return super()._index_key(*arguments), hashlib.sha256(repr([*dependencies]).encode()).hexdigest()


class _Kernel(CPUDispatcher):
    """What Python calls. To another kernel it is a `Subroutine`."""

    @cached_property
    def _subroutine(self) -> Subroutine:
        return Subroutine(self.py_func, self.targetoptions)

    @property
    def _numba_type_(self) -> Any:
        return self._subroutine._numba_type_


class _CompileListener(event.Listener):
    """Calls `notify` when a kernel starts to compile, and pauses the garbage collector, which slows that."""

    def __init__(self, notify: Callable[[], None]) -> None:
        self._notify = notify
        self._was_collecting: list[bool] = []

    def on_start(self, compiling: Any) -> None:
        if isinstance(compiling.data["dispatcher"], _Kernel):
            self._notify()
            self._was_collecting.append(gc.isenabled())
            gc.disable()

    def on_end(self, compiling: Any) -> None:
        if isinstance(compiling.data["dispatcher"], _Kernel) and self._was_collecting.pop():
            gc.enable()


def register_compile_listener(notify: Callable[[], None]) -> None:
    event.register("numba:compile", _CompileListener(notify))


def make_dispatcher(function: Callable[..., Any], allocates: bool, options: dict[str, Any]) -> Any:
    dispatcher = _Kernel(function, targetoptions=OPTIONS | {"_nrt": allocates} | options)
    with suppress(RuntimeError):  # No cache directory is writable, so each process compiles for itself.
        dispatcher._cache = _Cache(function)
    return dispatcher


def register_inlined(function: Callable[..., Any]) -> None:
    subroutine = Subroutine(function, OPTIONS | {"_nrt": False, "forceinline": True})
    vars(function).update(_subroutine=subroutine, _numba_type_=subroutine._numba_type_)


@intrinsic
def allocate_record(_: Any, dtype: Any) -> Any:
    """An uninitialised record on the stack of the calling kernel, which cannot allocate on the heap."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            record = builder.alloca(context.get_data_type(dtype.dtype))
        record.align = RECORD_ALIGNMENT
        return record

    return dtype.dtype(dtype), build


@intrinsic
def get_lane(_: Any, lanes: Any, index: Any) -> Any:
    """One lane of a spread record. Each of its fields lies beside that of the next lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.bitcast(arguments[0], cgutils.intp_t.as_pointer())
        return builder.bitcast(builder.gep(words, [arguments[1]], inbounds=True), arguments[0].type)

    return lanes(lanes, types.intp), build
