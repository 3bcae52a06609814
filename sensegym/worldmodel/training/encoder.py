"""Learn the background and the sprite from frames alone: place the sprite in each, average, and repeat."""

import numpy as np
from scipy.ndimage import gaussian_filter

from sensegym.pusht.camera import SIDE
from sensegym.pusht.geometry import rotate
from sensegym.worldmodel.selfsupervised.encoder import INKED, PITCH, WINDOW, Encoder, find_ink, place

BLURRED, SHARP = 5.0, 1.0  # Standard deviations of the sprites' smoothing.
ROUNDS = (3.0, 2.0, 1.5, SHARP, SHARP, SHARP)
VISIBLE = 30  # A change of colour that is more than rounding, summed over the channels.
YS, XS = (np.indices((SIDE, SIDE)) + 0.5) * PITCH


def _colours(frames: np.ndarray, pushers: np.ndarray) -> list[np.ndarray]:
    """What stays is the background, what follows the pusher is the pusher, and the rest is the sprite."""
    background = np.median(frames, axis=0)
    changed = np.abs(frames - background).sum(axis=3) > VISIBLE
    distance = np.hypot(XS - pushers[:, :1, None], YS - pushers[:, 1:, None])
    rings = distance.astype(int).ravel()
    shares = (np.bincount(rings, changed.ravel()) + 1) / (np.bincount(rings) + 1)
    blind_spot = np.argmax(shares < 0.5) + PITCH / 4
    contrast = frames[changed & (distance > blind_spot)].mean(axis=0) - background
    return [background, contrast / np.square(contrast).sum(axis=2, keepdims=True), np.array([blind_spot])]


def _average(inks: np.ndarray, placements: np.ndarray, sharpness: float) -> np.ndarray:
    """The blurred and the sharp mean of the inks, each seen from its own placement."""
    sums, counts = np.zeros((2, 2 * WINDOW, 2 * WINDOW))
    for ink, (x, y, angle) in zip(inks, placements[:, :3], strict=True):
        across, down = rotate(np.cos(angle), -np.sin(angle), XS - x, YS - y)
        seen = (np.maximum(np.abs(across), np.abs(down)) < WINDOW - 1) & ~np.isnan(ink)
        cells = tuple(np.rint(axis[seen]).astype(int) + WINDOW for axis in (down, across))
        np.add.at(sums, cells, ink[seen])
        np.add.at(counts, cells, 1)
    means = [
        gaussian_filter(sums, blur) / (gaussian_filter(counts, blur) + 1e-9) for blur in (BLURRED, sharpness)
    ]
    return np.array(means, np.float32)


def train_encoder(frames: np.ndarray, pushers: np.ndarray) -> Encoder:
    """From (n, 96, 96, 3) frames, and the pusher's (n, 2) positions in them."""
    background, unmixing, blind_spot = (
        part.astype(np.float32) for part in _colours(frames[:1000], pushers[:1000])
    )
    encoder = Encoder(background, unmixing, blind_spot, np.zeros((2, 2 * WINDOW, 2 * WINDOW), np.float32))
    inks = np.empty((len(frames), SIDE, SIDE), np.float32)
    for frame, pusher, ink in zip(frames, pushers, inks, strict=True):
        find_ink(encoder, frame, pusher, ink)
    # With a blank sprite a placement is the ink's middle. The first sprite is the frame with the most ink.
    chosen = (inks > INKED).sum(axis=(1, 2)).argmax(keepdims=True)
    placements = place(encoder, frames, pushers)
    for sharpness in ROUNDS:
        encoder = encoder._replace(sprites=_average(inks[chosen], placements[chosen], sharpness))
        placements = place(encoder, frames, pushers)
        chosen = np.flatnonzero(placements[:, 3] <= np.quantile(placements[:, 3], 0.9))
    return encoder
