"""How often the guarantee that `sensegym.certify` prints is wrong: python eval/certify_coverage.py

The truth is a plain recount on a large, independent simulation. The model is `hold`, and the tolerance 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import tyro

import sensegym
from sensegym.cli.output import emit
from sensegym.report.progress import progress
from sensegym.report.tables import Table

ALPHA = 0.1
JUMP = 3.0
Draw = Callable[[np.random.Generator], np.ndarray]


def walk(rng: np.random.Generator, steps: int, noise: float) -> np.ndarray:
    return rng.normal(0, noise, steps).cumsum()


def mixture(share: float, rare: tuple[int, float], usual: tuple[int, float]) -> Draw:
    """Walks of two kinds, each given as its steps and its noise."""
    return lambda rng: walk(rng, *(rare if rng.random() < share else usual))


def jumps(rng: np.random.Generator) -> np.ndarray:
    return walk(rng, 200, 0.02) + JUMP * np.cumsum(rng.random(200) < 0.02)


def timed_jump(rng: np.random.Generator) -> np.ndarray:
    """Most episodes jump at step 12, so the risk falls at every period that divides 12."""
    return walk(rng, 60, 0.05) + JUMP * (np.arange(60) >= 12) * (rng.random() < 0.9)


def lose_jumps(episodes: list[np.ndarray]) -> list[np.ndarray]:
    return [np.where(np.diff(rows, prepend=rows[0]) > JUMP / 2, np.nan, rows) for rows in episodes]


@dataclass(frozen=True)
class Process:
    draw: Draw
    logged: Callable[[list[np.ndarray]], list[np.ndarray]] = list  # What reaches the file.
    counts: tuple[int, ...] = (30, 60, 120, 400)


PROCESSES = {
    "Gaussian walks": Process(lambda rng: walk(rng, 100, 0.15)),
    "3% long and wild": Process(mixture(0.03, (500, 1), (50, 0.1))),
    "6% long and wild": Process(mixture(0.06, (180, 1), (60, 0.1))),
    "jumps lost by the tracker": Process(jumps, lose_jumps),
    "copies of one recording": Process(
        lambda rng: walk(rng, 100, 0.15), lambda episodes: episodes[:1] * len(episodes), (40,)
    ),
    "10.5% wild, the rest still": Process(mixture(0.105, (40, 100), (40, 0.001))),
    "12% short and wild": Process(mixture(0.12, (10, 5), (150, 0.05))),
    "heavy-tailed noise and length": Process(
        lambda rng: walk(rng, 5 + int(rng.exponential(60)), 0.12 * rng.lognormal(0, 0.8))
    ),
    "a jump at a fixed step": Process(timed_jump),
    # Large enough for the cheap looks at part of the data.
    "large, 10.5% wild": Process(mixture(0.105, (400, 100), (400, 0.1)), counts=(400,)),
    "large, few long walks": Process(lambda rng: walk(rng, 2000, 0.15), counts=(80,)),
}


def recount(episodes: list[np.ndarray], deadline: int) -> float:
    """The larger of the mean shares: of an episode's steps in violated intervals, and of its intervals."""
    shares, period = [], deadline + 1
    for rows in episodes:
        starts = np.arange(0, len(rows), period)
        errors = np.abs(rows - rows[np.arange(len(rows)) // period * period])
        violated = np.maximum.reduceat(errors, starts) > 1
        shares.append((violated @ np.diff(starts, append=len(rows)) / len(rows), violated.mean()))
    return float(np.mean(shares, axis=0).max())


def true_risk(process: Process, episodes: int) -> Callable[[int], float]:
    rng = np.random.default_rng(0)
    population = [process.draw(rng) for _ in range(episodes)]
    return cache(lambda deadline: recount(population, deadline))


def deadlines(process: Process, count: int, repeats: int) -> list[int]:
    """Those of the repeats that gave a certificate."""
    found = []
    for repeat in range(repeats):
        rng = np.random.default_rng([count, repeat])
        episodes = process.logged([process.draw(rng) for _ in range(count)])
        found.append(sensegym.certify(episodes, 1.0, alpha=ALPHA).deadline)
    return [deadline for deadline in found if deadline is not None]


def main(repeats: int = 200, population: int = 20_000) -> None:
    rows = []
    for name, process in progress(PROCESSES.items(), "Certifying"):
        risk = true_risk(process, population)
        for count in process.counts:
            found = deadlines(process, count, repeats)
            wrong = sum(risk(deadline) > ALPHA for deadline in found)
            rows.append([name, count, len(found), wrong, f"{np.median(found):g}" if found else "none"])
    columns = ["process", "episodes", "certified", "wrong", "median deadline"]
    emit(False, None, Table(f"Of {repeats} repeats at level {ALPHA}", columns, rows))


if __name__ == "__main__":
    tyro.cli(main)
