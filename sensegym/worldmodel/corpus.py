"""A re-creation of the vacuity-barrier paper's corpus: random pushes in real gym-pusht."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sensegym.errors import check_count
from sensegym.pusht.geometry import ARENA
from sensegym.storage import read_archive, write_archive
from sensegym.worldmodel.table import Table, stack

EPISODES, STEPS, HOLD = 250, 200, 10
TRAINING, HELD_OUT = range(200), range(200, EPISODES)
FORMAT = ("sensegym-pusht-corpus", 1)

# Arrays of (episodes, steps + 1, ...) for what a `Table` reads, and of (episodes, steps, ...) for `action`,
# `pushed` and `flagged`.
Corpus = dict[str, np.ndarray]


def record_episode(table: Table, episode: int, seed: int) -> Corpus:
    generator = np.random.default_rng([seed, episode])
    readings = [table.reset(int(generator.integers(2**32, 2**62)))]
    actions = generator.uniform(0, ARENA, (STEPS // HOLD, 2)).repeat(HOLD, axis=0)
    contacts = []
    for action in actions:
        readings.append(table.step(action))
        contacts.append((table.pushed, table.flagged))
    pushed, flagged = np.array(contacts).T
    return stack(readings) | {"action": actions, "pushed": pushed, "flagged": flagged}


def record_corpus(episodes: Iterable[int] = range(EPISODES), seed: int = 0, pixels: bool = True) -> Corpus:
    """Record the numbered episodes. Each depends on its number and the seed alone."""
    table, seed = Table(pixels), check_count("seed", seed, least=0)
    return stack([record_episode(table, episode, seed) for episode in episodes])


def save_corpus(path: Path, corpus: Corpus) -> None:
    write_archive(path, *FORMAT, corpus)


def load_corpus(path: Path) -> Corpus:
    return read_archive(path, *FORMAT)
