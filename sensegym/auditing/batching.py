"""Play many episodes side by side, so that the model is called on few large batches and not many small ones.

A job is a generator. It yields a function and its batched arguments, and is sent the batched result.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from sensegym.models.nested import concatenate_rows, list_leaves, map_leaves
from sensegym.report.progress import progress

type Job[Result] = Generator[tuple[Any, ...], Any, Result]

LANES = 16


def _answer(calls: list[tuple[Any, ...]]) -> list[Any]:
    """Make calls of one function as one, and hand each its own rows."""
    result = calls[0][0](*concatenate_rows([call[1:] for call in calls]))
    ends = np.cumsum([len(list_leaves(call[1:])[0]) for call in calls])
    spans = map(slice, [0, *ends], ends, strict=False)
    return [map_leaves(lambda array, rows=rows: array[rows].copy(), result) for rows in spans]


def together[Result](jobs: Iterable[Job[Result]], lanes: int = LANES) -> Iterator[tuple[int, Result]]:
    """Each job's number and result, as it ends. The call that most jobs are waiting for is made first."""
    queue = enumerate(jobs)
    ready: list[tuple[int, Job[Result], Any]] = [(*entry, None) for entry in islice(queue, lanes)]
    waiting = defaultdict(list)
    while ready:
        for number, job, answer in ready:
            try:
                call = job.send(answer)
            except StopIteration as end:
                yield number, end.value
                ready += [(*entry, None) for entry in islice(queue, 1)]
            else:
                waiting[call[0], *(leaf.shape[1:] for leaf in list_leaves(call[1:]))].append(
                    (number, job, call)
                )
        if not waiting:
            return
        numbers, served, calls = zip(
            *waiting.pop(max(waiting, key=lambda kind: len(waiting[kind]))), strict=True
        )
        ready = list(zip(numbers, served, _answer(list(calls)), strict=True))


def in_order[Result](jobs: list[Job[Result]], description: str, lanes: int = LANES) -> list[Result]:
    """The jobs' results, with a progress bar on the way."""
    results = dict(progress(together(jobs, lanes), description, len(jobs), announce=True))
    return [results[number] for number in range(len(jobs))]


def alone[Result](job: Job[Result]) -> Result:
    return next(together([job]))[1]
