"""`python -m sensegym.vnjepa`: regenerate the shipped tosses, checkpoints and traces."""

import dataclasses
import sys
from pathlib import Path

import tyro

from sensegym.core.seeds import Split, episode_seeds
from sensegym.errors import SenseGymError, check_count
from sensegym.report.output_files import claim_outputs
from sensegym.report.progress import progress
from sensegym.vnjepa.frozen import FrozenModel
from sensegym.vnjepa.shipped import CHECKPOINTS, TRACED, file_name, load_shard
from sensegym.vnjepa.simulation import simulate, simulate_tosses
from sensegym.vnjepa.tosses import Tosses
from sensegym.vnjepa.tracing import fit_cue, trace, with_senses

SHARD_SIZES = {Split.FIT: 2.5, Split.THRESHOLD: 1.0, Split.TEST: 1.5}  # Relative to the training tosses.


def regenerate(
    out: Path = Path("runs/vnjepa"),
    seed: int = 0,
    tosses: int = 1000,
    updates: int = 4000,
    replace: bool = False,
) -> None:
    """Simulate tosses, train the checkpoints and record their traces. The defaults give the shipped files.

    Args:
        out: The folder to write to.
        seed: Chooses the tosses.
        tosses: How many to train on. The fitting, calibration and test tosses are others, in proportion.
        updates: Training updates per checkpoint.
        replace: Overwrite files in OUT that were made with other arguments.
    """
    sizes = {shard: round(share * check_count("tosses", tosses)) for shard, share in SHARD_SIZES.items()}
    check_count("updates", updates)
    arguments = {"seed": seed, "tosses": tosses, "updates": updates}
    # A run writes the fitting tosses before any other file.
    paths = [out / file_name("tosses", shard) for shard in (Split.TEST, Split.FIT)]
    with claim_outputs(paths, arguments, replace):
        _write_all(out, seed, tosses, updates, sizes)


def get_shipped_test_seed() -> int:
    return load_shard(TRACED[0], Split.TEST).about.get("seed", 0)


def _write_all(out: Path, seed: int, tosses: int, updates: int, sizes: dict[Split, int]) -> None:
    from sensegym.vnjepa.training import train

    frames = simulate(episode_seeds(seed, Split.TRAIN, tosses))
    shards, test_seed = {}, seed + get_shipped_test_seed()
    for shard in progress(sizes, "Simulating"):
        shard_seed = test_seed if shard == Split.TEST else seed
        shards[shard] = simulate_tosses(episode_seeds(shard_seed, shard, sizes[shard]))
        shards[shard].save(out / file_name("tosses", shard))
    for checkpoint in CHECKPOINTS:
        architecture, number = checkpoint.split("-")
        weights = train(architecture, frames, int(number), updates)
        model = FrozenModel.from_weights(architecture, weights, Tosses.from_frames(frames))
        model.save(out / file_name(checkpoint))
        for shard in progress(shards, f"Tracing {checkpoint}") if checkpoint in TRACED else ():
            traces = trace(model, shards[shard], shard)
            if shard == Split.FIT:
                cue_weights = fit_cue(with_senses(traces, model, shards[shard], None))
                traces = dataclasses.replace(traces, about={"cue_weights": cue_weights})
            elif shard == Split.TEST:
                traces = dataclasses.replace(traces, about={"seed": test_seed})
            traces.save(out / file_name("traces", checkpoint, shard))


if __name__ == "__main__":
    try:
        tyro.cli(regenerate, prog="python -m sensegym.vnjepa")
    except (SenseGymError, OSError) as error:
        sys.exit(f"sensegym: {error}")
