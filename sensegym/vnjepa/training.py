"""The JEPA as a torch module, and its training. Needs the extra `learn`."""

import copy
import itertools
import math
from collections.abc import Sequence

import numpy as np

from sensegym.core.descent import descend, torch
from sensegym.errors import check_choice
from sensegym.vnjepa.networks import ARCHITECTURES, LATENT, Network, split
from sensegym.vnjepa.tosses import CHANNELS, CORNERS, STRIDE, Tosses

BATCH, ROLLOUT = 96, 4
PEAK_RATE, TARGET_DECAY = 0.004, 0.99
COVARIANCE_WEIGHT = 0.3
FIRST_STEP_SCALE = 0.05  # The predictor starts close to standing still.


class JEPA(torch.nn.Module):
    """A trainable `Network`: "vn" is SO(3)-equivariant, and "plain" is its twin."""

    def __init__(self, architecture: str = "vn", seed: int = 0) -> None:
        super().__init__()
        self.architecture = ARCHITECTURES[check_choice("architecture", architecture, ARCHITECTURES)]
        self.weights = torch.nn.ParameterDict()
        generator = torch.Generator().manual_seed(seed)
        shapes = self.architecture.shapes()
        for name, shape in shapes.items():
            inputs = shapes["predictor_in" if name == "predictor_up" else name.removesuffix("_bias")][0]
            bound = (FIRST_STEP_SCALE if name.startswith("predictor_out") else 1) / math.sqrt(inputs)
            self.weights[name] = torch.empty(shape).uniform_(-bound, bound, generator=generator)

    @property
    def network(self) -> Network:
        return self.architecture(dict(self.weights), torch)

    def forward(self, vectors: torch.Tensor, steps: int) -> torch.Tensor:
        """Encode (n, 18, 3) sensed vectors and coast: (1 + steps, n, 32) latents. The last vector is up."""
        network = self.network
        latents = [network.encode(vectors)]
        for _ in range(steps):
            latents.append(network.predict(latents[-1], vectors[0, -1]))
        return torch.stack(latents)


def relabellings() -> np.ndarray:
    """(24, 18): the order of the sensed vectors under each rotation that maps the cube onto itself."""
    orders = []
    for axes, signs in itertools.product(itertools.permutations(range(3)), CORNERS):
        rotation = np.eye(3)[list(axes)] * signs
        if np.linalg.det(rotation) > 0:
            corners = (CORNERS @ rotation @ CORNERS.T).argmax(axis=1)
            orders.append(np.r_[corners, corners + len(CORNERS), 2 * len(CORNERS) : CHANNELS])
    return np.array(orders)


def _spread_loss(samples: torch.Tensor) -> torch.Tensor:
    """Against collapse: each channel of (..., n, channels) should have unit spread, and no two agree."""
    centred = (samples - samples.mean(-2, keepdim=True)).flatten(0, -2)
    covariance = centred.T @ centred / len(centred)
    variances = covariance.diagonal()
    shared = (covariance.square().sum() - variances.square().sum()) / len(variances)
    return (1 - (variances + 1e-4).sqrt()).relu().mean() + COVARIANCE_WEIGHT * shared


def _loss(model: JEPA, target: JEPA, clips: torch.Tensor) -> torch.Tensor:
    """`clips` is (1 + ROLLOUT, n, 18, 3)."""
    latents = model(clips[0], ROLLOUT)
    with torch.no_grad():
        truths = target.network.encode(clips[1:].flatten(0, 1)).view(ROLLOUT, -1, LATENT)
    return (
        torch.nn.functional.smooth_l1_loss(latents[1:], truths, beta=0.1)
        + torch.nn.functional.mse_loss(model.network.decode(latents[0]), clips[0])
        + sum(_spread_loss(part) for part in split(latents[0]))
    )


def train(
    architecture: str,
    frames: Sequence[np.ndarray],
    seed: int,
    updates: int,
) -> dict[str, np.ndarray]:
    """Fit on tosses given as (frames, 7) poses at 148 Hz, and return the weights."""
    tosses = Tosses.from_frames([toss[offset:] for toss in frames for offset in range(STRIDE)])
    vectors, starts = tosses.vectors(), np.flatnonzero(tosses.steps_left >= ROLLOUT)
    orders, generator = relabellings(), np.random.default_rng(seed)
    model = JEPA(architecture, seed)
    target = copy.deepcopy(model).requires_grad_(False)

    def loss() -> torch.Tensor:
        for average, parameter in zip(target.parameters(), model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 1 - TARGET_DECAY)
        steps = generator.choice(starts, BATCH) + np.arange(1 + ROLLOUT)[:, None]
        clips = vectors[steps[:, :, None], generator.choice(orders, BATCH)]
        return _loss(model, target, torch.from_numpy(clips))

    descend(model, loss, updates, PEAK_RATE, one_cycle=True, description=f"Training {architecture}-{seed}")
    return {name: weight.detach().numpy() for name, weight in model.weights.items()}
