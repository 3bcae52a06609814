"""A few sums that stand for an episode's observations and errors, so that copies and changes show."""

import math

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.records import Episodes
from sensegym.core.rollout import Batch
from sensegym.core.world import Observation
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.rollout import run_episodes
from sensegym.scheduling.running import Running, Threshold, clone_scheduler
from sensegym.scheduling.scheduler import Scheduler

MAX_COLUMNS = 256  # Of a wider key, such as an image, so many evenly spread numbers are read.


@kernel
def _add(sums: np.ndarray, columns: np.ndarray, playing: np.ndarray, step: int) -> None:
    weight = math.sqrt(step + 0.5)
    for row in range(len(sums)):
        if playing[row]:
            for column, value in enumerate(columns[row]):
                finite = value if math.isfinite(value) else -1.0 if math.isnan(value) else -2.0
                sums[row] += finite * math.sqrt(column + 2) * weight


class _Signatures:
    """Watches a rollout."""

    def __init__(self) -> None:
        self._batches: list[np.ndarray] = []
        self._step = 0

    def __call__(self, batch: Batch, running: Running, obs: Observation | None) -> None:
        if self._step == 0 and obs is not None:
            self._batches.append(np.zeros((1 + len(obs), running.rows)))
            self._playing = batch.get_running()
        self._step += 1
        self._read(0, batch.gather(lambda sensing: sensing.world.report["miss"]))
        self._playing = batch.get_running()
        for index, values in enumerate((obs or {}).values(), 1):
            self._read(index, values)
        self._step *= obs is not None

    def _read(self, index: int, values: np.ndarray) -> None:
        columns = values.reshape(len(values), -1)
        sample = columns[:, :: columns.shape[1] // MAX_COLUMNS + 1]
        _add(self._batches[-1][index], np.array(sample, np.float64, order="C"), self._playing, self._step)

    def rows(self) -> np.ndarray:
        return np.concatenate(self._batches, axis=1).T


def signed_run(
    env_runner: EnvRunner, scheduler: Scheduler, threshold: Threshold, seeds: np.ndarray
) -> tuple[Episodes, np.ndarray]:
    """Play, and return a row of sums for each episode too."""
    signatures = _Signatures()
    return run_episodes(
        env_runner, clone_scheduler(scheduler), threshold, seeds, signatures
    ), signatures.rows()


def first_copies(signatures: np.ndarray) -> np.ndarray:
    """The rows that repeat no earlier one, in order."""
    return np.sort(np.unique(signatures, axis=0, return_index=True)[1])
