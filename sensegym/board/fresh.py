"""Test episodes that are derived from a secret key, so that no entry can have seen them or can find them."""

import hashlib
import secrets
from dataclasses import dataclass, field, replace

import numpy as np
from gymnasium.envs.registration import EnvSpec

from sensegym.errors import check_count
from sensegym.evaluation.checkpoints import Outcome
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.evaluate import calibrate, evaluate
from sensegym.evaluation.protocol import AnyCell, Cell, Protocol
from sensegym.evaluation.sweep import score_cell
from sensegym.evaluation.sweep_certificates import Cheapest
from sensegym.report.notices import warn_once
from sensegym.scheduling.scheduler import Scheduler

REPLAYED = "SenseGym/VNJEPA-Coast-v0"  # On every other ranked task, a new seed makes a new episode.
KEY_BITS, SEED_BITS = 128, 63


def draw_key() -> int:
    return secrets.randbits(KEY_BITS)


def derive_seeds(key: int, label: str, count: int) -> np.ndarray:
    """Return `count` int64 seeds of `SEED_BITS` bits. Without `key`, some of them do not reveal the rest."""
    stream = hashlib.shake_256(f"{key} {label}".encode()).digest(8 * count)
    return (np.frombuffer(stream, "<u8") >> (64 - SEED_BITS)).astype(np.int64)


@dataclass(frozen=True)
class Fresh:
    """A key, and the replayed task with test tosses simulated from it. Neither is ever put in a file."""

    key: int
    replayed: EnvSpec | None = field(default=None, repr=False)

    @classmethod
    def from_key(cls, protocol: Protocol, key: int) -> Fresh:
        if check_count("fresh_seed", key, least=0).bit_length() < SEED_BITS:
            warn_once(f"An entry could guess fresh_seed={key}. Omit it, and a secret one is drawn.")
        cells: tuple[AnyCell, ...] = (*protocol.cells, *protocol.certificates)
        if not (count := max((cell.episodes for cell in cells if cell.env == REPLAYED), default=0)):
            return cls(key)
        from sensegym.tasks.vnjepa import NewTosses

        task = NewTosses.simulated(REPLAYED, derive_seeds(key, REPLAYED, count))
        return cls(key, EnvSpec(REPLAYED, kwargs={"task": task}))

    def get_env(self, task: str) -> str | EnvSpec:
        return self.replayed if self.replayed and task == REPLAYED else task

    def score(self, name: str, scheduler: type[Scheduler], env_runner: EnvRunner, cell: AnyCell) -> Outcome:
        """A budget is fitted on other episodes too. For a certificate, only the test episodes are new.

        So it is the very policy that the board certified, and the luck of another calibration plays no part.
        """
        # On the replayed task, the public seeds are only indices of the new tosses. Elsewhere no two runs
        # share seeds, since a finished run is stored with its own.
        seeds = None if cell.env == REPLAYED else derive_seeds(self.key, f"{name} {cell}", cell.episodes)
        if isinstance(cell, Cell):
            cell = replace(cell, seed=int(derive_seeds(self.key, "fitting", 1)[0]))
            return score_cell(name, scheduler, env_runner, cell, test_seeds=seeds)
        policy = calibrate(
            scheduler, cell.env, alpha=cell.alpha, episodes=cell.calibration_episodes, seed=cell.seed
        )
        result = evaluate(policy, env_runner, episodes=cell.episodes, seed=cell.seed, test_seeds=seeds)
        return Outcome(certificates=[Cheapest(name, cell.env, replace(result, scheduler=name))])
