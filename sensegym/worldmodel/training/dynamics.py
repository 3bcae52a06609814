"""Fit the self-supervised predictor: the pusher's map, the gate, the push network and the edge network."""

import math

import numpy as np
import torch
from torch.nn import functional

from sensegym.core.compiled import compiled
from sensegym.core.descent import batch_of, descend, export, perceptron, tensors
from sensegym.pusht.geometry import rotate, wrap
from sensegym.worldmodel.selfsupervised.dynamics import (
    CELLS,
    CHANNELS,
    EDGE,
    GATE,
    LEVER,
    NEAR_EDGE,
    OPEN_ABOVE,
    OTHER_INPUTS,
    PROBES,
    PUSH,
    REACH,
    SCRATCH,
    SIZES,
    Dynamics,
    Expert,
    consult,
    describe_edges,
    describe_path,
    to_edge,
)
from sensegym.worldmodel.selfsupervised.latent import as_records
from sensegym.worldmodel.training.trajectories import EncodedTrajectories

MOVED = 1.0  # Pixels. Less may be the encoder's jitter.
WORST_MISFIT = 0.25  # Frames that the sprite redraws any worse are not learned from.
BATCH = 512
STEPS = (10_000, 50_000, 50_000)  # By expert.
COARSE_CELLS = 16
STILL = tuple(np.zeros(4, np.float32))


class Learner(torch.nn.Module):
    """An `Expert` in torch. Its map is the sum of a coarse one, which learns fast, and a fine one."""

    def __init__(self, kind: int) -> None:
        super().__init__()
        self.coarse = torch.nn.Parameter(0.1 * torch.randn(1, CHANNELS[kind], COARSE_CELLS, COARSE_CELLS))
        self.fine = torch.nn.Parameter(torch.zeros(1, CHANNELS[kind], CELLS, CELLS))
        self.network = perceptron(SIZES[kind])

    def grid(self) -> torch.Tensor:
        return 4 * functional.interpolate(self.coarse, CELLS, mode="bilinear", align_corners=True) + self.fine

    def forward(self, probes: torch.Tensor, notes: torch.Tensor) -> torch.Tensor:
        read = functional.grid_sample(
            self.grid(), probes[None] / REACH, padding_mode="border", align_corners=True
        )
        return self.network(torch.hstack([read[0].permute(1, 2, 0).flatten(1), notes]))

    def expert(self) -> Expert:
        return self.grid()[0].flatten(1).T.detach().contiguous().numpy(), *export(self.network)


@compiled
def _describe(latents: np.ndarray, targets: np.ndarray, dynamics: Dynamics) -> tuple[np.ndarray, ...]:
    """Each step's probes, notes and scale; whether the gate opens; and whether it then nears an edge."""
    law, gate, push, _ = dynamics
    count, scratch = len(latents), np.zeros(SCRATCH, np.float32)
    probes = np.zeros((count, PROBES[EDGE], 2), np.float32)
    notes = np.zeros((count, OTHER_INPUTS[EDGE]), np.float32)
    scales, opens, near_edge = np.empty(count), np.empty(count, np.bool_), np.empty(count, np.bool_)
    for row in range(count):
        at, noted = probes[row], notes[row]
        scales[row] = describe_path(latents[row], targets[row], law, at, noted)
        opens[row] = consult(gate, PROBES[GATE], at, noted, scratch)[0] > OPEN_ABOVE
        move = consult(push, PROBES[PUSH], at, noted, scratch) if opens[row] else STILL
        near_edge[row] = describe_edges(latents[row].body, move, scales[row], at, noted)
    return probes, notes, scales, opens, near_edge


def moves_between(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(n, 3) shifts as the first placement sees them, and turns times `LEVER`, between latents."""
    first, second = as_records(before)["body"], as_records(after)["body"]
    shift = rotate(first["cos"], -first["sin"], second["x"] - first["x"], second["y"] - first["y"])
    return np.column_stack([*shift, LEVER * wrap(second["angle"] - first["angle"])])


def _examples(encoded: EncodedTrajectories, dynamics: Dynamics, kind: int) -> list[torch.Tensor]:
    """The probes, notes, scales and moves still to be explained, of the steps that fall to one expert."""
    parts = []
    for before, after, targets in zip(encoded.latents, encoded.latents[1:], encoded.targets, strict=False):
        probes, notes, scales, opens, near_edge = _describe(
            as_records(before.astype(float)), targets.astype(float), dynamics
        )
        moves = moves_between(before, after)
        seen = np.maximum(as_records(before)["misfit"], as_records(after)["misfit"]) < WORST_MISFIT
        if kind == EDGE:
            kept, moves = opens & near_edge, moves - scales[:, None] * notes[:, -4:-1]
        else:
            end = as_records(after)["body"]
            ends_clear = np.minimum(to_edge(end["x"]), to_edge(end["y"])) > NEAR_EDGE
            kept = ~near_edge & ends_clear & (opens | (kind == GATE))
        columns = probes[:, : PROBES[kind]], notes[:, : OTHER_INPUTS[kind]], scales, moves
        parts.append([column[kept & seen] for column in columns])
    return tensors(*map(np.concatenate, zip(*parts, strict=True)))


def _gate_loss(answers: torch.Tensor, scales: torch.Tensor, moves: torch.Tensor) -> torch.Tensor:
    return functional.binary_cross_entropy_with_logits(answers[:, 0], (moves.norm(dim=1) > MOVED).float())


def _move_loss(answers: torch.Tensor, scales: torch.Tensor, moves: torch.Tensor) -> torch.Tensor:
    """The error, halfway between pixels and a share of the push; and how well its log was foreseen."""
    errors = torch.linalg.vector_norm(answers[:, :3] - moves / scales[:, None], dim=1)
    foresight = functional.smooth_l1_loss(answers[:, 3], (errors.detach() + 1e-3).log())
    return errors @ scales.sqrt() / len(errors) + 0.03 * foresight


def fit_expert(kind: int, examples: list[torch.Tensor], steps: int) -> Expert:
    learner = Learner(kind)

    def loss() -> torch.Tensor:
        probes, notes, scales, moves = batch_of(BATCH, *examples)
        return (_gate_loss if kind == GATE else _move_loss)(learner(probes, notes), scales, moves)

    descend(learner, loss, steps, rate=1e-2 if kind == GATE else 4e-3)
    return learner.expert()


def _pusher_law(encoded: EncodedTrajectories) -> np.ndarray:
    """Least squares, from an axis's way to the target and velocity, to its shift and next velocity."""
    before, after = encoded.latents[3].astype(float), encoded.latents[4].astype(float)
    causes = np.column_stack([(encoded.targets[3] - before[:, :2]).ravel(), before[:, 2:4].ravel()])
    effects = np.column_stack([(after - before)[:, :2].ravel(), after[:, 2:4].ravel()])
    return np.ascontiguousarray(np.linalg.lstsq(causes, effects)[0], np.float32)


def train_dynamics(encoded: EncodedTrajectories, effort: float) -> Dynamics:
    law, experts = _pusher_law(encoded), [Learner(kind).expert() for kind in (GATE, PUSH, EDGE)]
    for kind in (GATE, PUSH, EDGE):
        examples = _examples(encoded, (law, experts[GATE], experts[PUSH], experts[EDGE]), kind)
        experts[kind] = fit_expert(kind, examples, math.ceil(STEPS[kind] * effort))
    return law, experts[GATE], experts[PUSH], experts[EDGE]
