"""The self-supervised latent, and its readouts: the T's pose, and the quantiles of that pose's error.

A latent is the pusher's motion, the sprite's placement, and tallies of what has happened since a frame.
"""

import math

import numpy as np

from sensegym.core.compiled import compiled
from sensegym.core.network import Layers, forward_rows
from sensegym.pusht.geometry import ARENA, POSE, clamp

TALLIES = (
    "misfit",  # How badly the sprite redrew the frame. The others are in pixels.
    "doubt",  # The errors that the networks foresaw for their own answers.
    "compounded",  # The travel, weighted by the doubt before it: later pushes magnify earlier errors.
    "travel",
    "edge_travel",
    "grazes",  # The pusher's travel where the gate nearly opened.
    "late_grazes",  # The same, weighted by the doubt before it.
)
LATENT = np.dtype([("pusher", "f8", (4,)), ("body", POSE), *((name, "f8") for name in TALLIES)])
LATENT_SIZE = LATENT.itemsize // 8  # Every field is a float64, so a latent is also a row of numbers.
BODY, MISFIT = LATENT["pusher"].itemsize // 8, LATENT_SIZE - len(TALLIES)  # Places in that row.

DECODER_SIZES = (4, 4)  # A linear map, from a placement to a pose, each as x, y, cosine and sine.
HEAD_SIZES = (len(TALLIES) + 1, 32, 32, 2)
QUANTILES = (0.5, 0.9)  # The head's answers: of the error now, and of the worst since the last frame.
# Past this misfit the sprite was not found. Two such latents may agree, so the head cannot learn their error.
LOST_MISFIT, LOST_ERROR = 0.2, ARENA / 4
_PLACEMENT = BODY + np.array([0, 1, 3, 4])


def make_latents(positions: np.ndarray, velocities: np.ndarray, placements: np.ndarray) -> np.ndarray:
    """(n, LATENT_SIZE) latents, from the pusher's motion and the encoder's (n, 4) answers."""
    latents, angles = np.zeros((len(placements), LATENT_SIZE)), placements[:, 2]
    latents[:, :2], latents[:, 2:BODY], latents[:, BODY : BODY + 3] = positions, velocities, placements[:, :3]
    latents[:, BODY + 3], latents[:, BODY + 4], latents[:, MISFIT] = (
        np.cos(angles),
        np.sin(angles),
        placements[:, 3],
    )
    return latents


def as_records(latents: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(latents, np.float64).view(LATENT)[..., 0]


@compiled
def decoder_inputs(latents: np.ndarray) -> np.ndarray:
    return latents[:, _PLACEMENT]


@compiled
def decode_poses(decoder: Layers, latents: np.ndarray) -> np.ndarray:
    answers = forward_rows(decoder, decoder_inputs(latents))
    for answer in answers:
        answer[2] = math.atan2(answer[3], answer[2]) % math.tau
    return answers[:, :3]


@compiled
def head_inputs(latents: np.ndarray) -> np.ndarray:
    """The tallies on a log scale, and how far the placement is from the middle."""
    inputs = np.empty((len(latents), HEAD_SIZES[0]))
    for row, latent in enumerate(latents):
        for index in range(len(TALLIES)):
            inputs[row, index] = math.log1p(latent[MISFIT + index] * (1.0 if index else 20.0)) / 2 - 1
        inputs[row, -1] = max(abs(latent[BODY] / (ARENA / 2) - 1), abs(latent[BODY + 1] / (ARENA / 2) - 1))
    return inputs


@compiled
def error_quantiles(head: Layers, latents: np.ndarray) -> np.ndarray:
    """(n, 2) `QUANTILES`, in pixels."""
    quantiles = forward_rows(head, head_inputs(latents))
    for row in range(len(latents)):
        least = LOST_ERROR if latents[row, MISFIT] > LOST_MISFIT else 0.0
        for index in range(len(QUANTILES)):
            quantiles[row, index] = clamp(math.exp(quantiles[row, index]), least, ARENA)
    return quantiles
