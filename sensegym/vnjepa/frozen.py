"""A trained model in numpy, with the paper's certificate norm."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sensegym.storage import read_archive, write_archive
from sensegym.vnjepa.networks import ARCHITECTURES, INVARIANTS, LATENT, VECTORS, Network, split
from sensegym.vnjepa.tosses import MOVE_UNIT, MOVES, OFFSETS, UP, Tosses, corners_of

FORMAT = "sensegym-jepa", 1
CHUNK = 256  # Rows at a time, so that a layer's arrays stay in the cache.
NUDGE = 1e-6  # Of a finite difference in float64.

# Which of 6 blocks each latent number is in: four of two vectors, and two of four invariants.
_BLOCK_OF = np.r_[np.tile(np.arange(VECTORS) // 2, 3), VECTORS // 2 + np.arange(INVARIANTS) // 4]
BLOCKS = np.eye(_BLOCK_OF.max() + 1, dtype=np.float32)[_BLOCK_OF]


def block_lengths(differences: np.ndarray) -> np.ndarray:
    """(..., 32) to (..., 6)."""
    return np.sqrt(np.square(differences) @ BLOCKS)


def one_step_moves(latents: np.ndarray, tosses: Tosses) -> np.ndarray:
    return np.diff(latents, axis=0)[tosses.steps_left[:-1] > 0]


def _probe_inputs(latents: np.ndarray) -> np.ndarray:
    """What no rotation changes: the invariants, the vectors' components along up, and a constant."""
    vectors, invariants = split(latents)
    return np.column_stack([invariants, vectors[2], np.ones(len(latents), latents.dtype)])


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(CHUNK, len(rows), CHUNK))


@dataclass(frozen=True, eq=False)
class FrozenModel:
    """Encodes, predicts and measures, without torch."""

    architecture: str
    weights: dict[str, np.ndarray]
    scales: np.ndarray  # Each block's median one-step displacement on the training tosses.
    height_probe: np.ndarray

    @classmethod
    def from_weights(cls, architecture: str, weights: dict[str, np.ndarray], tosses: Tosses) -> FrozenModel:
        """Freeze trained weights, with the scales and the probe that the training tosses give."""
        unfitted, vectors = cls(architecture, weights, np.empty(0), np.empty(0)), tosses.vectors()
        latents = unfitted.encode(vectors)
        scales = np.median(block_lengths(one_step_moves(latents, tosses)), axis=0)
        probe = np.linalg.lstsq(_probe_inputs(latents), corners_of(vectors)[:, :, 2].mean(axis=1))[0]
        return cls(architecture, weights, scales, probe)

    @property
    def network(self) -> Network:
        return ARCHITECTURES[self.architecture](self.weights, np)

    def encode(self, vectors: np.ndarray) -> np.ndarray:
        """(n, 18, 3) sensed vectors to (n, 32) latents."""
        return np.concatenate([self.network.encode(chunk) for chunk in _chunks(vectors)])

    def predict(self, latents: np.ndarray) -> np.ndarray:
        return np.concatenate([self.network.predict(chunk, UP) for chunk in _chunks(latents)])

    def decode(self, latents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corners, with the centre above the origin, and their moves in the last step: both (n, 8, 3)."""
        vectors, heights = self.network.decode(latents), _probe_inputs(latents) @ self.height_probe
        return vectors[:, OFFSETS] + heights[:, None, None] * UP, MOVE_UNIT * vectors[:, MOVES]

    def norm(self, differences: np.ndarray) -> np.ndarray:
        """The paper's block norm: the largest of the blocks' lengths, each over its scale."""
        return (block_lengths(differences) / self.scales).max(axis=-1)

    def jacobians(self, latents: np.ndarray) -> np.ndarray:
        """The predictor's (n, 32, 32) derivatives, by finite differences."""
        nudged = latents[:, None] + NUDGE * np.eye(1 + LATENT, LATENT, k=-1)
        predicted = self.predict(nudged.reshape(-1, LATENT)).reshape(nudged.shape)
        return (predicted[:, 1:] - predicted[:, :1]).swapaxes(1, 2) / NUDGE

    def save(self, path: Path) -> None:
        write_archive(path, *FORMAT, vars(self))

    @classmethod
    def load(cls, path: Path) -> FrozenModel:
        return cls(**read_archive(path, *FORMAT))
