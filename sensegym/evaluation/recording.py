"""Record every step of some episodes, errors revealed."""

from collections.abc import Sequence

import numpy as np

from sensegym.core.records import Recording
from sensegym.core.rollout import Batch
from sensegym.core.world import Observation
from sensegym.errors import check_choice
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.rollout import run_episodes
from sensegym.scheduling.running import Running, Threshold
from sensegym.scheduling.scheduler import Scheduler


def _side_by_side(batches: list[list[np.ndarray]]) -> np.ndarray:
    """Join batches of per-step (rows, ...) arrays as (steps, episodes, ...), padding with zeros."""
    sample = batches[0][0]
    sizes = [len(steps[0]) for steps in batches]
    joined = np.zeros((max(map(len, batches)), sum(sizes), *sample.shape[1:]), sample.dtype)
    for steps, stop, size in zip(batches, np.cumsum(sizes), sizes, strict=True):
        np.stack(steps, out=joined[: len(steps), stop - size : stop])
        steps.clear()
    return joined


class _Recorder:
    def __init__(self, keys: Sequence[str] | None) -> None:
        self.keys = keys
        self.obs: dict[str, list[list[np.ndarray]]] = {}
        self.truth: dict[str, list[list[np.ndarray]]] = {}
        self._starting = True

    def _add(self, columns: dict[str, list[list[np.ndarray]]], key: str, values: np.ndarray) -> None:
        if self._starting:
            columns.setdefault(key, []).append([])
        columns[key][-1].append(values)

    def __call__(self, batch: Batch, running: Running, obs: Observation | None) -> None:
        # One entry more than there are choices: the state before the first step, and after each.
        self._add(self.truth, "running", batch.get_running())
        self._add(self.truth, "sensed", batch.gather(lambda sensing: sensing.status["sensed"]))
        self._add(self.truth, "miss", batch.gather(lambda sensing: sensing.world.report["miss"]))
        self._add(self.truth, "event", batch.gather(lambda sensing: sensing.world.report["event"]))
        self._add(self.truth, "risky", batch.gather(lambda sensing: sensing.world.report["risky"]))
        if obs is not None:
            keys = [key for key in obs if obs[key].ndim == 2] if self.keys is None else self.keys
            for key in dict.fromkeys(["age", "cue", *keys]):
                self._add(self.obs, key, obs[key if key in obs else check_choice("key", key, obs)].copy())
        self._starting = obs is None


def record_episodes(
    env_runner: EnvRunner,
    scheduler: Scheduler,
    threshold: Threshold,
    seeds: np.ndarray,
    keys: Sequence[str] | None = None,
) -> Recording:
    """Play and record. `keys` limits the observation keys kept; by default all but images are."""
    recorder = _Recorder(keys)
    episodes = run_episodes(env_runner, scheduler, threshold, seeds, recorder)
    truth = {key: _side_by_side(batches) for key, batches in recorder.truth.items()}
    obs = {key: _side_by_side(batches) for key, batches in recorder.obs.items()}
    misses, cues = truth["miss"][1:], obs["cue"][..., 0]
    if delay := env_runner.world.delay:
        # A choice takes effect that many steps later, or at the episode's end.
        indices = np.minimum(np.arange(len(misses))[:, None] + delay, truth["running"].sum(axis=0) - 1)
        misses, cues = np.take_along_axis(misses, indices, 0), np.take_along_axis(cues, indices, 0)
    return Recording(
        obs=obs,
        running=truth["running"][:-1],
        sensed=truth["sensed"][1:],
        misses=misses if env_runner.world.has_tolerance else None,
        delivered_cue=cues,
        event=truth["event"][1:],
        risky=truth["risky"][:-1] if env_runner.world.has_risk_labels else None,
        episodes=episodes,
    )
