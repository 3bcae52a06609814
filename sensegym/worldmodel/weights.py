"""Weights on disk, as checked `.npz` files: one for each part of the reference, or for a whole model."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from sensegym.core.network import Layers
from sensegym.errors import SenseGymError
from sensegym.storage import read_archive, write_archive
from sensegym.worldmodel import decoder, latent
from sensegym.worldmodel.predictor import PUSH_SIZES, WALL_SIZES, Experts

SHIPPED = Path(__file__).parent / "shipped"
VERSION = 1
PARTS: dict[str, Mapping[str, tuple[int, ...]]] = {
    "predictor": {"push": PUSH_SIZES, "wall": WALL_SIZES},
    "decoder": decoder.SIZES,
    "certificate": latent.CERTIFICATE_SIZES,
}

Networks = dict[str, Layers]


def save_part(folder: Path, part: str, networks: Networks) -> None:
    write_archive(folder / f"{part}.npz", f"sensegym-{part}", VERSION, networks)


def layer_shapes(sizes: Sequence[int]) -> list[tuple[int, ...]]:
    return [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]


def load_networks(path: Path, part: str, layout: Mapping[str, Sequence[tuple[int, ...]]]) -> Networks:
    """Kernels do not check bounds, so every array's shape is checked here."""
    stored = read_archive(path, f"sensegym-{part}", VERSION)
    networks = {}
    for name, wanted in layout.items():
        try:
            layers = networks[name] = tuple(np.ascontiguousarray(each, np.float32) for each in stored[name])
        except (KeyError, TypeError, ValueError) as error:
            raise SenseGymError(f"{path} is damaged: it has no {name} network") from error
        if (shapes := [layer.shape for layer in layers]) != list(wanted):
            raise SenseGymError(f"{path} is damaged: the {name} layers have shapes {shapes}, not {wanted}")
        if not all(np.isfinite(layer).all() for layer in layers):
            raise SenseGymError(f"{path} is damaged: the {name} network holds NaN or infinity")
    return networks


def load_part(folder: str | Path, part: str) -> Networks:
    layout = {name: layer_shapes(sizes) for name, sizes in PARTS[part].items()}
    return load_networks(Path(folder) / f"{part}.npz", part, layout)


def load_experts(folder: str | Path) -> Experts:
    networks = load_part(folder, "predictor")
    return networks["push"], networks["wall"]
