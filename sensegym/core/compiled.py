"""How kernels are compiled, and spread over threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, wraps
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from sensegym.errors import format_pip_command
from sensegym.report.notices import claim_notice, warn_once

ROWS_PER_THREAD = 512  # Below this, waking a thread costs more than it saves.
COMPILING = "SenseGym is compiling code for this machine. That takes some seconds, once for each task."
TESTED_NUMBA_VERSION = "0.68"  # With any patch number.
USES_NUMBA_INTERNALS = (
    numba.__version__.startswith(f"{TESTED_NUMBA_VERSION}.") and not numba.config.DISABLE_JIT
)


def _announce_compilation() -> None:
    if claim_notice():
        warn_once(COMPILING)


if USES_NUMBA_INTERNALS:
    from sensegym.core import numba_internals

    numba_internals.register_compile_listener(_announce_compilation)
elif not numba.config.DISABLE_JIT and claim_notice():
    warn_once(
        f"SenseGym is not tested with numba {numba.__version__}, so each process recompiles its kernels. "
        f"To cache them: {format_pip_command(f'numba~={TESTED_NUMBA_VERSION}.0')}"
    )


def _view_as_records(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return value.view((np.record, value.dtype))
    return value


def _interpret(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run a kernel in Python with numba's semantics: fields are attributes, and overflow is silent."""

    @wraps(function)
    def call_kernel(*arguments: Any, **keywords: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*map(_view_as_records, arguments), **keywords)

    return call_kernel


def _compile(function: Callable[..., Any], allocates: bool, options: dict[str, Any]) -> Any:
    if USES_NUMBA_INTERNALS:
        return numba_internals.make_dispatcher(function, allocates, options)
    if numba.config.DISABLE_JIT:
        return _interpret(function)
    # Without `cache=True`, which would load stale code after a callee in another file changes.
    return numba.njit(function, nogil=True, error_model="numpy", **options)


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile with numba, free of the GIL, and cached on disk."""
    return _compile(function, allocates=True, options=options)


def kernel[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Like `compiled`, without reference counting: faster calls, but it cannot allocate arrays."""
    return _compile(function, allocates=False, options=options)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile into every kernel that calls it. Called from Python, it stays plain Python."""
    if USES_NUMBA_INTERNALS:
        numba_internals.register_inlined(function)
    else:
        register_jitable(error_model="numpy")(function)
    return function


def thread_count(rows: int) -> int:
    """Threads worth using for a batch; the `NUMBA_NUM_THREADS` variable caps it."""
    return max(1, min(numba.config.NUMBA_NUM_THREADS, rows // ROWS_PER_THREAD))


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool per process, since threads do not survive a fork."""
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS)


def across_rows(function: Callable[..., None], rows: int, threads: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` on one range of rows per thread."""
    if threads == 1:
        function(0, rows, *arguments)
        return
    edges = [rows * part // threads for part in range(threads + 1)]
    pool = _pool(os.getpid())
    others = [pool.submit(function, *edges[part : part + 2], *arguments) for part in range(1, threads)]
    function(0, edges[1], *arguments)
    for other in others:
        other.result()
