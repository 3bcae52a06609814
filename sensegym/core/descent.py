"""One optimiser loop for every torch network, and the way to plain arrays. Needs the extra `learn`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import TYPE_CHECKING

import numpy as np

from sensegym.core.network import Layers
from sensegym.errors import import_extra
from sensegym.report.progress import progress

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "learn")


@contextmanager
def seeded_torch(generator: np.random.Generator) -> Iterator[None]:
    """Seed torch and hold it to one thread, which is repeatable and, for networks this small, no slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(generator.integers(2**62)))
            yield
    finally:
        torch.set_num_threads(threads)


def perceptron(sizes: Sequence[int]) -> torch.nn.Sequential:
    pairs = [(torch.nn.Linear(*pair), torch.nn.ReLU(inplace=True)) for pair in pairwise(sizes)]
    return torch.nn.Sequential(*list(chain(*pairs))[:-1])


def export(network: torch.nn.Sequential) -> Layers:
    linear = [layer for layer in network if isinstance(layer, torch.nn.Linear)]
    return tuple(torch.vstack([part.weight.T, part.bias]).detach().contiguous().numpy() for part in linear)


def descend(
    network: torch.nn.Module,
    loss: Callable[[], torch.Tensor],
    steps: int,
    rate: float,
    one_cycle: bool = False,
    description: str = "Training",
) -> None:
    """AdamW on a fresh `loss()` each step: a short warm-up and a linear decay, or one cycle with clipping."""
    betas = (0.9, 0.999 if one_cycle else 0.99)
    optimiser = torch.optim.AdamW(network.parameters(), rate, betas, weight_decay=0.01, fused=True)
    ramp = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda at: min(30 * (at + 1), steps - at) / steps)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps) if one_cycle else ramp
    for _ in progress(range(steps), description):
        optimiser.zero_grad()
        loss().backward()
        if one_cycle:
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()


def batch_of(size: int, *columns: torch.Tensor) -> list[torch.Tensor]:
    """The same random rows of each column."""
    rows = torch.randint(len(columns[0]), (size,))
    return [column.index_select(0, rows) for column in columns]


def tensors(*arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.from_numpy(np.ascontiguousarray(array, np.float32)) for array in arrays]
