"""The self-supervised model, behind the model contract."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sensegym.core.world import Observation
from sensegym.worldmodel.selfsupervised import dynamics, encoder
from sensegym.worldmodel.selfsupervised.latent import (
    DECODER_SIZES,
    HEAD_SIZES,
    LATENT_SIZE,
    decode_poses,
    error_quantiles,
    make_latents,
)
from sensegym.worldmodel.validation import check_array, check_observation, check_paths
from sensegym.worldmodel.weights import SHIPPED, layer_shapes, load_networks

NAME = "self-supervised"
WEIGHTS = SHIPPED / f"{NAME}.npz"
SHAPES: dict[str, Sequence[tuple[int, ...]]] = {
    "encoder": encoder.SHAPES,
    "pusher": [(2, 2)],
    **{
        name: [(dynamics.CELLS**2, channels), *layer_shapes(sizes)]
        for name, channels, sizes in zip(dynamics.EXPERTS, dynamics.CHANNELS, dynamics.SIZES, strict=True)
    },
    "head": layer_shapes(HEAD_SIZES),
    "decoder": layer_shapes(DECODER_SIZES),
}


class SelfSupervisedModel:
    """A model of Push-T that learns from frames. Only its linear decoder, fitted last, has seen a pose.

    It needs no torch, and every method takes a batch. Its parts are these:

    - The encoder is a learned sprite on a learned background. The latent is where the sprite must lie to
      redraw the frame: the best of 24 angles, refined by seven Gauss-Newton steps. Pixels about the pusher
      are ignored. It learned from 8,000 frames, by placing the sprite in each, averaging, and repeating.
    - The gate is a small network that says whether the latent moves. It reads a learned map along the
      pusher's path, and learned from the encoder's outputs in 100,000 scripted episodes of 48 steps.
    - The predictor learned from the same, one step at a time. A linear map moves the pusher. If the gate
      opens, a 3x96 network moves the latent, and near the picture's edge a 3x128 network corrects that.
    - The certificate head is a 2x32 network on the pushes and near misses since the frame. It learned by the
      pinball loss, from distances between predicted and encoded latents in 10,000 more episodes. If the
      sprite redraws the frame badly, its guesses are at least 128 px.
    - The decoder is a linear map from the latent, fitted to the poses of the 8,000 frames.

    It departs from the specification in section 8 of *The Vacuity Barrier* in these ways:

    - The encoder is neither a variance-covariance network nor frozen features. It assumes one rigid thing of
      roughly one colour, which slides before a fixed background.
    - Its sizes suit Push-T. The sprite must fit within 112 px of its middle, and the edge is near at 95 px.
    - It is told the size of a pixel, and that the laws look the same from the sprite wherever it lies. So the
      decoder learns little more than an offset. The edge network's inputs are designed, not learned.
    - The latent also carries the pusher's velocity, which follows from past actions.
    - It learns from 120 times the corpus's 40,000 training steps, on the compiled physics and camera. The
      script that plays them aims its pushes by the true state.

    Args:
        weights: A file that `sensegym train self-supervised` wrote, in place of the shipped one (0.7 MB).

    Examples:
        >>> from sensegym.worldmodel.selfsupervised.model import SelfSupervisedModel
        >>> from sensegym.worldmodel.table import Table, stack
        >>> model = SelfSupervisedModel()
        >>> latents = model.encode(stack([Table(pixels=True).reset(seed=2)]))
        >>> model.decode(model.predict(latents, [[256.0, 256.0]])).shape
        (1, 3)
    """

    obs_type = "pixels"
    batched = True

    def __init__(self, weights: str | Path | None = None) -> None:
        networks = load_networks(Path(weights or WEIGHTS), NAME, SHAPES)
        self.encoder, self.head, self.decoder = (
            encoder.Encoder(*networks["encoder"]),
            networks["head"],
            networks["decoder"],
        )
        self.dynamics = networks["pusher"][0], networks["gate"], networks["push"], networks["edge"]

    def encode(self, obs: Observation) -> np.ndarray:
        """The encoder sees `pixels` and `agent_pos`. `agent_vel` follows from past actions, and is copied."""
        position, velocity, frames = check_observation(obs, "pixels")
        placements = encoder.place(
            self.encoder, np.ascontiguousarray(frames), np.array(position, np.float64, order="C")
        )
        return make_latents(position, velocity, placements)

    def predict(self, latents: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The latents one step later, under (n, 2) targets for the pusher."""
        return dynamics.advance(
            self.dynamics, _check_latents(latents), check_array("actions", actions, len(latents), 2)
        )

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """The T's x, y and angle, of shape (n, 3)."""
        return decode_poses(self.decoder, _check_latents(latents))

    def uncertainty(self, latents: np.ndarray) -> np.ndarray:
        """The model's guess of its median error, in pixels."""
        return error_quantiles(self.head, _check_latents(latents))[:, 0]

    def radius(self, paths: np.ndarray) -> np.ndarray:
        """The 0.9 quantile of the worst error along each path, in pixels, before calibration."""
        return error_quantiles(self.head, _check_latents(check_paths(paths, LATENT_SIZE)[:, -1]))[:, 1]


def _check_latents(latents: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(check_array("latents", latents, len(latents), LATENT_SIZE), np.float64)
