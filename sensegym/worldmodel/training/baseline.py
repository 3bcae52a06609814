"""The paper's model, re-created small: a variance-covariance encoder, a residual predictor and a decoder.

The paper does not define its rank-r coupling. Our reading: the prediction loss's gradient on the latents
reaches the encoder through a rank-r projection.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from sensegym.core.descent import batch_of, descend, perceptron, seeded_torch, tensors
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_choice, check_count
from sensegym.pusht.geometry import ARENA
from sensegym.worldmodel.corpus import Corpus, record_episode
from sensegym.worldmodel.table import Table, stack

LATENT_SIZE = 128
SIDE = 24  # Frames are averaged down to this many pixels a side.
BATCH = 128
# The first r coordinates; the same, driven by shuffled targets; a random subspace.
COUPLINGS = ("coordinate", "shuffled", "random")
DEPARTURES = (
    "The corpus and the model are re-creations: 24x24 frames, two convolutions and 800 training steps.",
    "The paper does not define its coupling. In ours, the prediction loss trains only the coupled latents.",
)


def shrink(frames: np.ndarray) -> np.ndarray:
    """(n, SIDE, SIDE, 3) uint8 frames from square ones. Those of that size stay as they are."""
    images = torch.from_numpy(frames).permute(0, 3, 1, 2).float()
    return nn.functional.adaptive_avg_pool2d(images, SIDE).round().byte().permute(0, 2, 3, 1).numpy()


def small_corpus(episodes: Iterable[int], seed: int = 0) -> Corpus:
    """Record episodes of the Push-T corpus, with their frames shrunk to 24x24. It needs the `learn` extra.

    Args:
        episodes: Their indices. The corpus has 0 to 199 for training, and holds out 200 to 249.
        seed: Fixes the starts and the targets.

    Returns:
        A dict of arrays with a row for each episode: `Table`'s keys, `action`, `pushed` and `flagged`.

    Examples:
        >>> from sensegym.worldmodel.training.baseline import small_corpus
        >>> small_corpus([0])["pixels"].shape
        (1, 201, 24, 24, 3)
    """
    table = Table(pixels=True)
    recordings = (record_episode(table, episode, seed) for episode in episodes)
    return stack([episode | {"pixels": shrink(episode["pixels"])} for episode in recordings])


def _centred(positions: torch.Tensor) -> torch.Tensor:
    return (positions - ARENA / 2) / (ARENA / 4)


class Baseline(nn.Module):
    """It has the interface that `sensegym.audit` reads."""

    obs_type = "pixels"
    batched = True

    def __init__(self) -> None:
        super().__init__()
        self.eye = nn.Sequential(
            nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU(), nn.Flatten()
        )
        self.encoder = perceptron((32 * (SIDE // 4) ** 2 + 2, 256, LATENT_SIZE))
        self.predictor = perceptron((LATENT_SIZE + 2, 256, LATENT_SIZE))
        self.decoder = perceptron((LATENT_SIZE, 128, 128, 4))
        for parameter in self.predictor[-1].parameters():
            nn.init.zeros_(parameter)

    def embed(self, frames: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        seen = self.eye((255 - frames.permute(0, 3, 1, 2).float()) / 64)
        return self.encoder(torch.hstack([seen, _centred(positions)]))

    def forward(self, latents: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return latents + self.predictor(torch.hstack([latents, _centred(actions)]))

    @torch.no_grad()
    def encode(self, obs: Observation) -> np.ndarray:
        return self.embed(*tensors(shrink(np.asarray(obs["pixels"])), np.asarray(obs["agent_pos"]))).numpy()

    @torch.no_grad()
    def predict(self, latents: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self(*tensors(np.asarray(latents), np.asarray(actions))).numpy()

    @torch.no_grad()
    def decode(self, latents: np.ndarray) -> np.ndarray:
        out = self.decoder(*tensors(np.asarray(latents))).numpy()
        return np.column_stack([ARENA / 2 + ARENA / 4 * out[:, :2], np.arctan2(out[:, 3], out[:, 2])])


def variance_covariance(latents: torch.Tensor) -> torch.Tensor:
    """Low when every coordinate has a spread of at least 1, and no two are correlated."""
    covariance = torch.cov(latents.T)
    variances = covariance.diagonal()
    crossed = (covariance.square().sum() - variances.square().sum()) / LATENT_SIZE
    return (1 - (variances + 1e-4).sqrt()).relu().mean() + crossed / 25


def coupling_projection(generator: np.random.Generator, rank: int, coupling: str) -> torch.Tensor:
    if check_count("rank", rank, least=0) > LATENT_SIZE:
        raise SenseGymError(f"rank must be at most {LATENT_SIZE}, got {rank}")
    rotation = np.linalg.qr(generator.normal(size=(LATENT_SIZE, LATENT_SIZE))).Q
    basis = rotation if check_choice("coupling", coupling, COUPLINGS) == "random" else np.eye(LATENT_SIZE)
    return tensors(basis[:, :rank] @ basis[:, :rank].T)[0]


def joint_loss(
    model: Baseline, latents: torch.Tensor, actions: torch.Tensor, projection: torch.Tensor, shuffled: bool
) -> torch.Tensor:
    """`latents` stacks a batch before and after its step. The predictor always learns from true targets."""
    cut = latents.detach().requires_grad_()
    before, after = cut.chunk(2)
    predicted = model(before, actions)
    coupled = nn.functional.mse_loss(predicted, after.roll(1, 0) if shuffled else after)
    (pull,) = torch.autograd.grad(coupled, cut, retain_graph=True)
    fit = nn.functional.mse_loss(predicted, after)
    return variance_covariance(latents) + fit + (latents * (pull @ projection)).sum()


def train_baseline(
    corpus: Corpus, rank: int = 0, coupling: str = "coordinate", seed: int = 0, steps: int = 800
) -> Baseline:
    """Train our small re-creation of the failing model in *The Vacuity Barrier*. It needs the `learn` extra.

    Args:
        corpus: What `small_corpus` returned.
        rank: How many directions of the latent the prediction loss may train, from 0 to 128.
        coupling: Which directions. "coordinate" takes the first coordinates, and "random" a random subspace.
            "shuffled" takes the first coordinates and trains them on shuffled targets, as a control.
        seed: Models of one seed share their starting weights and their batches.
        steps: Training steps. The decoder then takes twice as many.

    Returns:
        A torch model that `sensegym.audit` accepts.

    Examples:
        >>> from sensegym.worldmodel.training.baseline import small_corpus, train_baseline
        >>> train_baseline(small_corpus([0]), steps=2).obs_type
        'pixels'
    """
    generator = np.random.default_rng(check_count("seed", seed, least=0))
    projection = coupling_projection(generator, rank, coupling)
    frames = torch.from_numpy(np.array(corpus["pixels"]))
    positions, actions, poses = tensors(
        *(np.array(corpus[key]) for key in ("agent_pos", "action", "block_pose"))
    )
    with seeded_torch(generator):
        model = Baseline()

        def loss() -> torch.Tensor:
            episode, step = (torch.randint(size, (BATCH,)) for size in actions.shape[:2])
            both = episode.repeat(2), torch.cat([step, step + 1])
            latents = model.embed(frames[both], positions[both])
            return joint_loss(model, latents, actions[episode, step], projection, coupling == "shuffled")

        descend(model, loss, check_count("steps", steps), rate=2e-3)
        with torch.no_grad():
            frozen = torch.cat([model.embed(*episode) for episode in zip(frames, positions, strict=True)])
        x, y, angle = poses.flatten(0, 1).T
        answers = torch.column_stack([_centred(x), _centred(y), angle.cos(), angle.sin()])

        def decoding_loss() -> torch.Tensor:
            latents, answer = batch_of(2 * BATCH, frozen, answers)
            return nn.functional.smooth_l1_loss(model.decoder(latents), answer)

        descend(model.decoder, decoding_loss, 2 * steps, rate=3e-3)
    return model
