"""Score the schedulers on Push-T as people push it: `python eval/pusht_humans.py DATA.npz`."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import tyro

import sensegym
from sensegym.cli.output import emit
from sensegym.core.seeds import Split, split_of
from sensegym.pusht.geometry import ARENA, pack_poses
from sensegym.pusht.scene import DRAW, MEASURE, MOVE, PLACE, PREDICT, PUBLISH, UPDATE
from sensegym.tasks.pusht import PushT
from sensegym.traces.format import deal_shards

TASK = "SenseGym/PushTHumans-Coast-v0"


def read_demonstrations(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The states (steps, 5), the targets (steps, 2), and the step after each demonstration's last."""
    try:
        with np.load(path) as data:
            states, targets, ends = data["state"], data["action"], data["episode_ends"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise sensegym.SenseGymError(
            f"{path} must be an .npz of state, action and episode_ends: {error}"
        ) from error
    lengths = np.diff(ends.ravel(), prepend=0)
    if ends.ndim != 1 or ends.dtype.kind not in "iu" or len(ends) < 4 or lengths.min() < 2:
        raise sensegym.SenseGymError(f"{path} needs at least 4 demonstrations, each of at least 2 steps")
    for name, values, width in (("state", states, 5), ("action", targets, 2)):
        if values.shape != (ends[-1], width) or not np.isfinite(values).all():
            raise sensegym.SenseGymError(f"{name} in {path} must be finite, of shape ({ends[-1]}, {width})")
    return states, targets.clip(0, ARENA), ends


class HumanPushT(PushT):
    """A person's start and targets, replayed open loop. The seed still draws the hidden centre of gravity."""

    episode_steps = None
    replays = True

    def __init__(self, num_envs: int, states: np.ndarray, targets: np.ndarray, ends: np.ndarray) -> None:
        super().__init__(num_envs)
        self.states, self.targets, self.ends = states, targets, ends
        self.starts = np.append(0, ends[:-1])
        self.shards = deal_shards(np.arange(len(ends)))

    def _demonstration(self, seed: int, split: Split) -> int:
        choices = np.flatnonzero(self.shards == (Split.FIT if split == Split.TRAIN else split))
        return choices[seed % len(choices)]

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        scenes = self.scenes
        chosen = self.report["cluster"][rows] = list(
            map(self._demonstration, seeds, split_of(seeds), strict=True)
        )
        start = self.states[self.starts[chosen]]
        scenes["seed"][rows] = seeds
        self.run(DRAW, rows, self.all_sense)
        scenes["pusher"]["x"][rows], scenes["pusher"]["y"][rows] = start[:, :2].T
        scenes["truth"]["pose"][rows] = pack_poses(start[:, 2:])
        scenes["last_step"][rows] = self.ends[chosen] - self.starts[chosen] - 1
        self._advance(PLACE, rows, self.all_sense)

    def step(self, sense: np.ndarray) -> None:
        self._advance(MOVE, self.all_rows, sense)

    def _advance(self, first_stage: int, rows: np.ndarray, sense: np.ndarray) -> None:
        self.run(first_stage | MEASURE | UPDATE, rows, sense)
        pushers = self.scenes["pusher"]
        targets = self.targets[self.starts[self.report["cluster"][rows]] + self.scenes["step"][rows]]
        pushers["target_x"][rows], pushers["target_y"][rows] = targets.T
        self.run(PREDICT | PUBLISH, rows, sense)

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {}


def main(
    data: Path,
    /,
    schedulers: tuple[str, ...] = (),
    budgets: tuple[float, ...] = (0.05, 0.1, 0.2),
    episodes: int = 2060,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Score schedulers on human demonstrations, replayed with the task's hidden centre of gravity and bumps.

    Args:
        data: An .npz with `state` (steps, 5), `action` (steps, 2) and `episode_ends`.
        schedulers: Names or .py files. The default is every registered scheduler.
        budgets: Senses per step.
        episodes: Test episodes. They cycle through the half of the demonstrations that is held out.
        seed: Picks the episodes.
        json: Print JSON in place of the table.
    """
    states, targets, ends = read_demonstrations(data)
    sensegym.register_task(TASK, partial(HumanPushT, states=states, targets=targets, ends=ends))
    table = sensegym.sweep(
        schedulers or sensegym.list_schedulers(), TASK, budgets, seeds=[seed], episodes=episodes
    )
    emit(json, [comparison.to_dict() for comparison in table.comparisons[TASK].values()], *table.tables())


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except sensegym.SenseGymError as error:
        sys.exit(str(error))
