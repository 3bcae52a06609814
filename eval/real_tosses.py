"""Certify and schedule the shipped VN-JEPA, trained in simulation only, on ContactNets' real cube tosses."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import sensegym
from sensegym.core.seeds import Split
from sensegym.traces.format import Traces
from sensegym.vnjepa.frozen import FrozenModel
from sensegym.vnjepa.shipped import cue_weights, load_model, load_tosses
from sensegym.vnjepa.tosses import HALF_WIDTH, Tosses, corners_of
from sensegym.vnjepa.tracing import TOLERANCE, trace, with_senses

CHECKPOINT = "vn-1"
HORIZONS = (1, 4, 12)
BUDGET = 0.15


def read_tosses(path: Path) -> Tosses:
    try:
        with np.load(path) as file:
            return Tosses.from_frames(np.split(file["state"][:, range(7)], file["episode_ends"][:-1]))
    except (ValueError, LookupError, TypeError) as error:
        raise sensegym.SenseGymError(f"{path} is not an .npz of `state` and `episode_ends`") from error


def real_traces(tosses: Tosses) -> Traces:
    """Nothing is refitted: the norm's scales and the cue come from simulation too."""
    model = load_model(CHECKPOINT)
    traces = replace(trace(model, tosses), about={"model": CHECKPOINT, "history": 2})
    return with_senses(traces, model, tosses, cue_weights(CHECKPOINT))


def accuracy(model: FrozenModel, tosses: Tosses) -> str:
    """The mean error over that of standing still, and the decoded corners' error in mm."""
    vectors, starts = tosses.vectors(), np.flatnonzero(tosses.steps_left >= HORIZONS[-1])
    latents, corners = model.encode(vectors), corners_of(vectors)
    predicted, parts = latents[starts], []
    for age in range(1, HORIZONS[-1] + 1):
        predicted = model.predict(predicted)
        if age in HORIZONS:
            error, still = (
                model.norm(each - latents[starts + age]).mean() for each in (predicted, latents[starts])
            )
            distance = np.linalg.norm(model.decode(predicted)[0] - corners[starts + age], axis=2).mean()
            parts.append(f"step {age}: {error / still:.2f}, {1000 * HALF_WIDTH * distance:.1f} mm")
    return "; ".join(parts)


def main(path: Path, /, tolerance: float = TOLERANCE, seed: int = 0) -> None:
    """Certify and schedule the shipped VN-JEPA on real tosses.

    Args:
        path: An .npz with `episode_ends` (exclusive) and `state`, whose 148 Hz rows start with a position in
            cube half-widths and a wxyz quaternion.
        tolerance: In the VNJEPA task's units.
        seed: Selects the episodes.
    """
    tosses = read_tosses(path)
    traces = replace(real_traces(tosses), tolerance=tolerance)
    print("The model's error as a share of standing still's, and the decoded corners' error")
    for name, each in {"simulated": load_tosses(Split.TEST), "real": tosses}.items():
        print(f"  {name:<10}{accuracy(load_model(CHECKPOINT), each)}")
    for scheduler in (None, "hazard-clock"):
        print(f"\n{sensegym.certify(traces, scheduler=scheduler)}\n")
    held_out = int(np.count_nonzero(traces.shards == Split.TEST))
    for schedulers, budget in [
        (["drift-clock", "conformal", "hazard-clock"], None),
        (["uniform", "conformal", "hazard-clock"], BUDGET),
    ]:
        options: dict[str, Any] = {"episodes": held_out, "seed": seed, "env_kwargs": {"path": traces}}
        print(sensegym.compare(schedulers, "SenseGym/Trace-Coast-v0", budget, **options))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (sensegym.SenseGymError, OSError) as error:
        sys.exit(f"sensegym: {error}")
