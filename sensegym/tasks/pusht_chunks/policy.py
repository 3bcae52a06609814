"""A flow-matching policy for Push-T, which runs without torch."""

from pathlib import Path

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.draws import normal_pair
from sensegym.core.network import forward_rows
from sensegym.errors import SenseGymError, check_count
from sensegym.pusht.controller import GYRATION
from sensegym.pusht.geometry import ARENA, CENTRE, GOAL, rotate, wrap
from sensegym.tasks.pusht_chunks.env import DRAW, OBSERVATION_SIZE, POSE, PUSHER, VELOCITY
from sensegym.worldmodel.weights import layer_shapes, load_networks

NAME = "pusht-chunks"
SHIPPED = Path(__file__).parent / f"{NAME}.npz"
CHUNK_LENGTH, EULER_STEPS = 32, 4
LENGTH_UNIT, SPEED_UNIT = 50.0, 150.0  # Pixels, and pixels per second.
ERROR_SCALES = (2.0, 8.0, 32.0, 128.0)  # Pixels.
FEATURE_COUNT = 11 + 3 * len(ERROR_SCALES)
# The inputs are the features, the flow time and the noisy chunk. The output is the clean chunk.
SIZES = (FEATURE_COUNT + 1 + 2 * CHUNK_LENGTH, *[192] * 5, 2 * CHUNK_LENGTH)


def to_block_frame(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(rows, n, 2) points on the table, relative to the centre and the axes of the T at (rows, 3) `poses`."""
    x, y, angle = poses.T[..., None]
    local = rotate(np.cos(angle), -np.sin(angle), points[..., 0] - x, points[..., 1] - y)
    return np.stack(local, axis=-1) - CENTRE


def to_table_frame(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The inverse of `to_block_frame`."""
    x, y, angle = poses.T[..., None]
    dx, dy = rotate(np.cos(angle), np.sin(angle), points[..., 0] + CENTRE[0], points[..., 1] + CENTRE[1])
    return np.stack([x + dx, y + dy], axis=-1)


def compute_features(observations: np.ndarray) -> np.ndarray:
    """The (rows, FEATURE_COUNT) inputs in the T's frame. The pose error saturates at each `ERROR_SCALES`."""
    observations = observations.astype(np.float64)
    poses = observations[:, POSE]
    goal_centre = to_table_frame(np.array([GOAL]), np.zeros((1, 1, 2)))
    turn = wrap(GOAL[2] - poses[:, 2])
    error = np.column_stack([to_block_frame(poses, goal_centre)[:, 0], GYRATION * turn])
    distance = np.linalg.norm(error, axis=1, keepdims=True)
    pusher = to_block_frame(poses, observations[:, None, PUSHER])[:, 0] / LENGTH_UNIT
    radius = np.linalg.norm(pusher, axis=1, keepdims=True)
    velocity = rotate(np.cos(poses[:, 2]), -np.sin(poses[:, 2]), *observations[:, VELOCITY].T / SPEED_UNIT)
    columns = [
        *(2 * error / np.sqrt(distance**2 + scale**2) for scale in ERROR_SCALES),
        np.log1p(distance) - 3,
        np.cos(turn),
        np.sin(turn),
        pusher,
        2 * pusher / (radius + 0.1),
        2 * np.tanh(2 * (radius - 1.5)),
        radius - 1.5,
        *velocity,
    ]
    return np.column_stack(columns).astype(np.float32)


@kernel
def _fill_noise(noise: np.ndarray, keys: np.ndarray) -> None:
    for row in range(len(noise)):
        for sample in range(noise.shape[1]):
            for index in range(CHUNK_LENGTH):
                point = noise[row, sample, index]
                point[0], point[1] = normal_pair(keys[row], sample, index)


class FlowPolicy:
    """A trained chunking policy: from a batch of `PushTVectorEnv`'s observations to the next 32 targets.

    It integrates a flow from noise to a chunk in 4 Euler steps. The noise is derived from the observation's
    uniform draw, so a row's result depends on that row alone.

    Args:
        samples: The chunks per row. At 1 the result has shape (rows, 32, 2), and above it
            (rows, samples, 32, 2). The first sample is the same for any count.
        weights: A file that `sensegym train pusht-chunks` wrote, in place of the shipped one.

    Examples:
        >>> from sensegym.tasks.pusht_chunks.env import PushTVectorEnv
        >>> from sensegym.tasks.pusht_chunks.policy import FlowPolicy
        >>> FlowPolicy()(PushTVectorEnv(3).reset(seed=0)[0]).shape
        (3, 32, 2)
    """

    batched = True

    def __init__(self, samples: int = 1, weights: str | Path | None = None) -> None:
        self.samples = check_count("samples", samples)
        self.layers = load_networks(Path(weights or SHIPPED), NAME, {"flow": layer_shapes(SIZES)})["flow"]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        observations = np.asarray(observations, np.float64)
        if observations.shape[1:] != (OBSERVATION_SIZE,):
            raise SenseGymError(
                f"observations must have shape (rows, {OBSERVATION_SIZE}), got {observations.shape}"
            )
        if not np.isfinite(observations).all():
            raise SenseGymError("observations must be finite, got NaN or infinity")
        noise = np.empty((len(observations), self.samples, CHUNK_LENGTH, 2), np.float32)
        _fill_noise(noise, (observations[:, DRAW] * 2**53).astype(np.int64))
        features = compute_features(observations).repeat(self.samples, axis=0)
        chunks = noise.reshape(-1, 2 * CHUNK_LENGTH)
        for step in range(EULER_STEPS):
            times = np.full((len(chunks), 1), step / EULER_STEPS, np.float32)
            clean = forward_rows(self.layers, np.hstack([features, times, times * chunks], dtype=np.float32))
            chunks = chunks + (clean - chunks) / (EULER_STEPS - step)
        points = LENGTH_UNIT * chunks.reshape(len(observations), self.samples * CHUNK_LENGTH, 2)
        targets = to_table_frame(observations[:, POSE], points).clip(0, ARENA).astype(np.float32)
        return targets if self.samples == 1 else targets.reshape(noise.shape)
