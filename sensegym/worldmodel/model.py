"""The physics-informed reference model, behind the interface that `sensegym.audit` reads."""

from pathlib import Path

import numpy as np

from sensegym.core.network import forward_rows
from sensegym.core.world import Observation
from sensegym.errors import check_choice
from sensegym.worldmodel.decoder import decode_frames
from sensegym.worldmodel.latent import LATENT_SIZE, advance, make_latents, poses_of, summarise_paths
from sensegym.worldmodel.table import OBS_TYPES
from sensegym.worldmodel.validation import check_array, check_observation, check_paths
from sensegym.worldmodel.weights import SHIPPED, load_experts, load_part


class GatedModel:
    """The reference model of Push-T, which learns from true poses and is built with knowledge of the physics.

    It needs no torch, and every method takes a batch. Its parts are these:

    - The decoder is three small networks. One finds the T by colour, one reads a rough pose from a patch
      there, and one corrects that pose three times. It learned from every fourth frame of the corpus's 200
      training episodes, and from 24,000 more frames, a third of them near the goal.
    - The predictor's gate tests whether the pusher's path meets the T. If not, the T stays. If so, a 3x64
      network moves it, and a 3x128 network corrects moves that meet a wall. They learned from the contact
      steps of 450,000 scripted episodes of 48 steps, on the compiled physics.
    - The certificate head is a 2x64 network on a predicted path's pushes and near misses. It learned by the
      pinball loss, from the predictor's errors in 80,000 more episodes.

    It departs from the specification in section 8 of *The Vacuity Barrier* in these ways:

    - The latent is the pusher's motion and the T's pose, so `encode` needs labels and `decode` is a slice.
    - The gate is geometry, from the T's known shape. So without contact it predicts no move, by construction.
    - The networks' inputs are from the physics engine: the normal, depth and lever arm of the touch, and each
      wall's gap. They also use the T's mirror symmetry and its usual centre of gravity.
    - The pusher moves by the engine's own law, and its velocity is given.
    - The predictor and the head learn from true states, 540 times as many as the corpus has.

    Args:
        obs_type: What it encodes: "pixels", or "state" for the true pose.
        weights: A folder that `sensegym train` wrote, in place of the shipped one (1.9 MB).

    Examples:
        >>> from sensegym.worldmodel.model import GatedModel
        >>> from sensegym.worldmodel.table import Table, stack
        >>> model = GatedModel()
        >>> latents = model.encode(stack([Table(pixels=True).reset(seed=2)]))
        >>> model.decode(model.predict(latents, [[256.0, 256.0]])).shape
        (1, 3)
    """

    batched = True

    def __init__(self, obs_type: str = "pixels", weights: str | Path = SHIPPED) -> None:
        self.obs_type = check_choice("obs_type", obs_type, OBS_TYPES)
        self.experts = load_experts(weights)
        if self.obs_type == "pixels":
            self.decoder = load_part(weights, "decoder")
        self.head = load_part(weights, "certificate")["certificate"]

    def encode(self, obs: Observation) -> np.ndarray:
        """The latents of a batch of `Table`'s observations."""
        position, velocity, block = check_observation(obs, OBS_TYPES[self.obs_type])
        poses = block if self.obs_type == "state" else decode_frames(self.decoder, block)
        return make_latents(position, velocity, poses)

    def predict(self, latents: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The latents one step later, under (n, 2) targets for the pusher."""
        latents = check_array("latents", latents, len(latents), LATENT_SIZE)
        return advance(self.experts, latents, check_array("actions", actions, len(latents), 2))

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """The T's x, y and angle, of shape (n, 3)."""
        return poses_of(check_array("latents", latents, len(latents), LATENT_SIZE)).copy()

    def radius(self, paths: np.ndarray) -> np.ndarray:
        """The 0.9 quantile of the worst corner's error along each path, in pixels, before calibration."""
        return np.exp(forward_rows(self.head, summarise_paths(check_paths(paths, LATENT_SIZE)))[:, 0])
