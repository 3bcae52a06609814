"""Play episodes under a scheduler and its watchdog, and collect their totals."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sensegym.core.ledger import TOTALS
from sensegym.core.records import Episodes
from sensegym.core.rollout import Batch, run_rollout
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.scheduling import clairvoyant
from sensegym.scheduling.running import PACE_SLACK, Running, Threshold, clone_scheduler
from sensegym.scheduling.scheduler import Scheduler

# Called with each step's observation, before the world moves, and once more with None after a batch's last.
StepCallback = Callable[[Batch, Running, Observation | None], None]


def _play(batch: Batch, running: Running, seeds: np.ndarray, watch: StepCallback | None) -> np.ndarray:
    """Return each row's count of senses that the scheduler did not choose."""
    has_foresight = type(running.scheduler) is clairvoyant.Clairvoyant
    forced_senses, playing, foreseen = np.zeros(len(seeds)), np.ones(len(seeds), bool), np.zeros(len(seeds))

    def choose(obs: Observation) -> np.ndarray:
        if watch:
            watch(batch, running, obs)
        if has_foresight:
            foreseen[:] = batch.foresee()
            obs = obs | {clairvoyant.KEY: foreseen[:, None]}
        return running.choose(obs)

    def after_step() -> None:
        sensed = batch.gather(lambda sensing: sensing.status["sensed"])
        forced_senses[:] += playing & (sensed > running.own_choices)
        if has_foresight:
            misses = batch.gather(lambda sensing: sensing.world.report["miss"])
            if not np.allclose(misses[playing], foreseen[playing], 1e-3, 1e-3, equal_nan=True):
                raise SenseGymError(
                    "World.foresee() differs from the next step's miss: override it in this world"
                )
        playing[:] = batch.get_running()

    run_rollout(batch, seeds, choose, after_step)
    if watch:
        watch(batch, running, None)
    return forced_senses


def _collect_episodes(batch: Batch, seeds: np.ndarray, forced_senses: np.ndarray) -> Episodes:
    ledger = batch.gather(lambda sensing: sensing.ledger)
    clusters = seeds
    if batch.sensings[0].world.replays:
        clusters = batch.gather(lambda sensing: sensing.world.report["cluster"])
    worlds = [sensing.world.outcomes() for sensing in batch.sensings]
    blank = np.tile([[0.0], [1.0]], len(seeds) // len(worlds))
    outcomes = {
        name: np.concatenate([np.array(world.get(name, blank), float).T for world in worlds])
        for name in dict.fromkeys(name for world in worlds for name in world)
    }
    totals = {name: ledger[name].astype(float) for name in TOTALS} | {"forced_senses": forced_senses}
    return Episodes(seeds, clusters, totals, outcomes, int(ledger["longest_coast"].max()))


def run_episodes(
    env_runner: EnvRunner,
    scheduler: Scheduler,
    threshold: Threshold,
    seeds: np.ndarray,
    watch: StepCallback | None = None,
) -> Episodes:
    """Play one episode per seed, in batches of bounded size."""
    parts = []
    for start in range(0, len(seeds), env_runner.max_batch_size):
        batch_seeds = seeds[start : start + env_runner.max_batch_size]
        batch = env_runner.get_batch(len(batch_seeds))
        forced_senses = _play(batch, Running(scheduler, threshold, batch_seeds), batch_seeds, watch)
        parts.append(_collect_episodes(batch, batch_seeds, forced_senses))
        env_runner.check_early_endings(batch, batch_seeds)
    return replace(Episodes.joined(parts), foreseen=type(scheduler) is clairvoyant.Clairvoyant)


WATCHDOG_PERIODS = 3


def get_watchdog_age(budget: float | None, watchdog: bool = True) -> float:
    """The age at which a sense is forced."""
    return math.ceil(WATCHDOG_PERIODS / budget - PACE_SLACK) if watchdog and budget else math.inf


def run_with_watchdog(
    env_runner: EnvRunner,
    scheduler: Scheduler,
    level: float,
    seeds: np.ndarray,
    budget: float | None,
    watchdog: bool,
) -> tuple[Threshold, Episodes]:
    """Play at a fixed level. With no budget, the mean period is the one that it keeps on these episodes."""
    age = get_watchdog_age(budget, watchdog)
    while True:  # Forced senses shorten the mean period, and so may force more.
        episodes = run_episodes(env_runner, clone_scheduler(scheduler), Threshold(level, watchdog=age), seeds)
        played, age = age, min(age, get_watchdog_age(budget or episodes.budget, watchdog))
        if age == played or episodes.longest_coast < age:
            return Threshold(level, watchdog=age), episodes
