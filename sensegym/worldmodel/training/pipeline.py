"""The training pipelines that produce the shipped weights."""

import math
from pathlib import Path

import numpy as np

from sensegym.core.descent import seeded_torch
from sensegym.errors import check_choice, check_count, check_range
from sensegym.pusht.camera import frames
from sensegym.report.progress import spinner
from sensegym.worldmodel.corpus import TRAINING, record_corpus
from sensegym.worldmodel.selfsupervised.dynamics import EXPERTS
from sensegym.worldmodel.selfsupervised.encoder import place
from sensegym.worldmodel.selfsupervised.latent import make_latents
from sensegym.worldmodel.selfsupervised.model import NAME
from sensegym.worldmodel.training.decoder import train_decoder, training_frames
from sensegym.worldmodel.training.dynamics import train_dynamics
from sensegym.worldmodel.training.encoder import train_encoder
from sensegym.worldmodel.training.heads import fit_decoder, train_certificate, train_head
from sensegym.worldmodel.training.predictor import train_predictor
from sensegym.worldmodel.training.trajectories import encode_trajectories, simulate_trajectories
from sensegym.worldmodel.weights import PARTS, load_experts, save_part

ENCODER_FRAMES, EPISODES, HEAD_EPISODES = 8000, 100_000, 10_000  # For the self-supervised model.
MIN_ENCODER_FRAMES = 400


def _prepare_run(directory: Path, seed: int, effort: float, stream: int) -> np.random.Generator:
    """Refuse bad settings before any work is done."""
    generator = np.random.default_rng([check_count("seed", seed, least=0), stream, 1])
    check_range("effort", effort, 0.001)
    directory.mkdir(parents=True, exist_ok=True)
    return generator


def train_part(part: str, directory: Path, seed: int = 0, effort: float = 1.0) -> None:
    """Train one part of the reference model into `directory`, where the certificate head finds its predictor.

    `effort` scales the data and the steps.
    """
    index = list(PARTS).index(check_choice("part", part, PARTS))
    generator = _prepare_run(directory, seed, effort, index)
    with seeded_torch(generator):
        if part == "predictor":
            networks = train_predictor(generator, effort)
        elif part == "decoder":
            corpus = record_corpus(TRAINING[: math.ceil(len(TRAINING) * effort)])
            frames, poses = training_frames(generator, corpus, effort)
            networks = train_decoder(generator, frames, poses, effort)
        else:
            networks = train_certificate(generator, load_experts(directory), effort)
    save_part(directory, part, networks)


def train_self_supervised(directory: Path, seed: int = 0, effort: float = 1.0) -> None:
    """Train the self-supervised model into one file in `directory`."""
    generator = _prepare_run(directory, seed, effort, len(PARTS))
    frame_count = max(MIN_ENCODER_FRAMES, int(ENCODER_FRAMES * min(effort, 1)))
    states = simulate_trajectories(generator, frame_count).after[5]
    images, pushers = frames(states), states[:, :2].copy()
    with seeded_torch(generator):
        with spinner("Training the encoder (1 of 4)"):
            encoder = train_encoder(images, pushers)
        with spinner("Encoding frames of play (2 of 4)"):
            encoded = encode_trajectories(generator, encoder, int(EPISODES * effort))
        with spinner("Training the gate and the predictor (3 of 4)"):
            law, *experts = dynamics = train_dynamics(encoded, effort)
        with spinner("Training the uncertainty (4 of 4)"):
            head = train_head(
                encode_trajectories(generator, encoder, int(HEAD_EPISODES * effort)), dynamics, effort
            )
    networks = {
        "encoder": tuple(encoder),
        "pusher": (law,),
        **dict(zip(EXPERTS, experts, strict=True)),
        "head": head,
    }
    # All else is frozen, and only now is a pose read.
    latents = make_latents(pushers, np.zeros_like(pushers), place(encoder, images, pushers))
    save_part(directory, NAME, networks | {"decoder": fit_decoder(latents, states[:, 2:])})
