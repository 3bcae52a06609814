"""Fit the decoder's stages to true poses, on the corpus's training frames and on extra rendered ones."""

import math

import numpy as np
import torch

from sensegym.core.descent import descend, export, perceptron, tensors
from sensegym.core.network import Layers
from sensegym.pusht.camera import FRAME
from sensegym.pusht.geometry import ARENA, GOAL, rotate
from sensegym.worldmodel.corpus import Corpus
from sensegym.worldmodel.decoder import SIZES, SPOTS, TIGHT_PATCH, WIDE_PATCH, nudged, patches, spot_colours
from sensegym.worldmodel.predictor import LEVER
from sensegym.worldmodel.table import photograph
from sensegym.worldmodel.training.trajectories import STEPS, centres, simulate_trajectories

EXTRA_FRAMES = 24_000
CORPUS_STRIDE = 4  # Its T seldom moves.
BATCH = 128


def _spread(generator: np.random.Generator, count: int, least: float, most: float) -> np.ndarray:
    """(count, 3) Gaussian moves, each of its own size."""
    return generator.normal(size=(count, 3)) * least * (most / least) ** generator.random((count, 1))


def _extra_states(generator: np.random.Generator, count: int) -> np.ndarray:
    """States from play. A third are carried, pusher and all, to around the goal, where precision counts."""
    states = simulate_trajectories(generator, count).after[
        generator.integers(STEPS // 3, size=count), np.arange(count)
    ]
    carried = states[: count // 3]
    poses = nudged(np.tile(GOAL, (len(carried), 1)), _spread(generator, len(carried), 2, 30))
    turn = poses[:, 2] - carried[:, 4]
    pushers = np.column_stack(rotate(np.cos(turn), np.sin(turn), *(carried[:, :2] - carried[:, 2:4]).T))
    carried[:] = np.hstack([poses[:, :2] + pushers, poses])
    return states


def training_frames(generator: np.random.Generator, corpus: Corpus, effort: float) -> list[np.ndarray]:
    """Frames that show the T's centre, and their poses."""
    part = np.s_[:, ::CORPUS_STRIDE]
    states = _extra_states(generator, math.ceil(EXTRA_FRAMES * effort))
    extra = photograph(states)
    frames = np.concatenate([corpus["pixels"][part].reshape(-1, *FRAME), extra])
    poses = np.concatenate([corpus["block_pose"][part].reshape(-1, 3), states[:, 2:]])
    seen = np.abs(centres(poses) - ARENA / 2).max(axis=1) < ARENA / 2
    return [frames[seen], poses[seen]]


def train_decoder(
    generator: np.random.Generator, frames: np.ndarray, poses: np.ndarray, effort: float
) -> dict[str, Layers]:
    networks = {name: perceptron(sizes) for name, sizes in SIZES.items()}
    middles, (spots,) = centres(poses), tensors(SPOTS)

    def distance(name: str, *arrays: np.ndarray) -> torch.Tensor:
        inputs, answers = tensors(*arrays)
        return torch.linalg.vector_norm(networks[name](inputs) - answers, dim=1)

    def locate() -> torch.Tensor:
        rows = generator.integers(len(frames), size=16)
        colours, middle = tensors(spot_colours(frames[rows]), middles[rows])
        return (networks["locate"](colours)[..., 0].softmax(1) @ spots - middle).abs().mean()

    def orient() -> torch.Tensor:
        rows = generator.integers(len(frames), size=BATCH)
        offset, angle = _spread(generator, BATCH, 4, 20)[:, :2], generator.uniform(0, math.tau, BATCH)
        middle = middles[rows] - np.column_stack(rotate(np.cos(angle), np.sin(angle), *offset.T))
        turn = poses[rows, 2] - angle
        inputs = patches(frames, rows, np.column_stack([middle, angle]), WIDE_PATCH)
        return distance(
            "orient", inputs, np.column_stack([offset / LEVER, np.cos(turn), np.sin(turn)])
        ).mean()

    def refine() -> torch.Tensor:
        rows, moves = generator.integers(len(frames), size=BATCH), _spread(generator, BATCH, 0.3, 8)
        start = nudged(poses[rows], -moves)
        way = middles[rows] - centres(start)
        moves[:, :2] = np.column_stack(rotate(np.cos(start[:, 2]), -np.sin(start[:, 2]), *way.T))
        return distance("refine", patches(frames, rows, start, TIGHT_PATCH), moves).mean()

    for loss, steps, rate in ((locate, 500, 1e-2), (orient, 6000, 2e-3), (refine, 24_000, 1e-3)):
        descend(networks[loss.__name__], loss, math.ceil(steps * effort), rate)
    return {name: export(network) for name, network in networks.items()}
