"""Seed the global random generators of Python, numpy and torch for a block, and restore them after it."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np


def _list_torch_generators() -> list[Any]:
    """A CUDA generator counts once it is in use. MPS has no such test, so it counts if it is available."""
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    if torch.backends.mps.is_available():
        mps = torch.mps  # Its generator is private.
        generators.append(
            SimpleNamespace(
                get_state=mps.get_rng_state, set_state=mps.set_rng_state, manual_seed=mps.manual_seed
            )
        )
    return generators


@contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        for generator in _list_torch_generators():
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield
