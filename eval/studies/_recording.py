"""Record a frozen policy's episodes, which studies need beside `evaluate`."""

from typing import Any

from sensegym.core.records import Recording
from sensegym.core.seeds import Split, episode_seeds
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.recording import record_episodes
from sensegym.scheduling.policy import Policy


def record_policy(
    policy: Policy, task: str, split: Split, episodes: int, seed: int, **settings: Any
) -> Recording:
    """Every step's error, age and cue, on the first episodes of a split."""
    with EnvRunner(task, settings) as env_runner:
        seeds = episode_seeds(seed, split, episodes)
        return record_episodes(env_runner, policy.scheduler, policy.threshold, seeds, keys=())
