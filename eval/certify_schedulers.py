"""A certified scheduler against the certified deadline, on the held-out episodes of real logs."""

from itertools import product
from pathlib import Path
from typing import Any

import tyro

import sensegym
from sensegym.cli.output import emit
from sensegym.report.progress import progress
from sensegym.report.tables import Table

HEADS = ["log", "model", "tolerance", "deadline's budget", "saved", "scheduler's", "saved", "its ICV"]


def _row(found: sensegym.Certificate) -> list[str]:
    scores = found.fixed, found.score if found.certified else None
    costs = [[f"{score.budget:.3f}", f"{score.sensing_saved:.1%}"] if score else ["", ""] for score in scores]
    return [found.model, f"{found.tolerance:g}", *costs[0], *costs[1], f"{found.held_out_icv:.3f}"]


def main(flights: Path, pedestrians: Path, /, scheduler: str = "hazard-clock") -> None:
    """Certify a scheduler at level 0.1, with both built-in models and at three tolerances.

    Args:
        flights: NanoBench's Crazyflie flights, as one table with the columns flight, t, px, py and pz.
        pedestrians: UCY's students003.txt.
        scheduler: Its name, or its .py file.
    """
    logs: dict[Path, tuple[tuple[float, ...], dict[str, Any]]] = {
        flights: ((0.05, 0.1, 0.2), {"columns": "px,py,pz", "episode": "flight"}),
        pedestrians: ((0.25, 0.5, 1.0), {"episode": "2", "time": "1"}),
    }
    rows = []
    for path, (tolerances, options) in logs.items():
        for model, tolerance in progress(list(product(("velocity", "hold"), tolerances)), path.name):
            found = sensegym.certify(path, tolerance, model=model, scheduler=scheduler, **options)
            rows.append([path.stem, *_row(found)])
    emit(False, None, Table("Senses per step, and readings saved", HEADS, rows))


if __name__ == "__main__":
    tyro.cli(main)
