from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from sensegym.core.seeds import Split
from sensegym.vnjepa.shipped import CHECKPOINTS, TRACED, load_model, load_tosses
from sensegym.vnjepa.tosses import HALF_WIDTH, corners_of
from sensegym.vnjepa.tracing import compute_features

STEPS = np.arange(0, 6000, 60)


def sensed():
    return load_tosses(Split.THRESHOLD).vectors(STEPS).astype(float)


def turned(latents, rotation):
    vectors = np.einsum("ij,njc->nic", rotation, latents[:, :24].reshape(-1, 3, 8))
    return np.hstack([vectors.reshape(-1, 24), latents[:, 24:]])


def symmetry_gap(checkpoint, seed):
    """After 12 steps, between rotating the inputs and rotating the result."""
    network, rotation = load_model(checkpoint).network, Rotation.random(random_state=seed).as_matrix()
    ends = []
    for vectors in (sensed(), sensed() @ rotation.T):
        latents = network.encode(vectors)
        for _ in range(12):
            latents = network.predict(latents, vectors[0, -1])
        ends.append(latents)
    return np.abs(turned(ends[0], rotation) - ends[1]).max()


@given(st.sampled_from(TRACED), st.integers(0, 1000))
def test_the_shipped_models_are_equivariant(checkpoint, seed):
    assert symmetry_gap(checkpoint, seed) < 1e-10


def test_the_twin_is_not_and_is_as_large():
    assert symmetry_gap("plain-1", 0) > 1
    plain, equivariant = (
        sum(w.size for w in load_model(name).weights.values()) for name in ("plain-1", "vn-1")
    )
    assert plain == pytest.approx(equivariant, rel=0.05)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_each_model_beats_standing_still_and_has_not_collapsed(checkpoint):
    model, tosses = load_model(checkpoint), load_tosses(Split.THRESHOLD)
    starts = np.flatnonzero(tosses.steps_left >= 4)[::40]
    start, truth = model.encode(tosses.vectors(starts)), model.encode(tosses.vectors(starts + 4))
    predicted = start
    for _ in range(4):
        predicted = model.predict(predicted)
    assert model.norm(predicted - truth).mean() < 0.7 * model.norm(start - truth).mean()
    assert start.std(axis=0).min() > 0.1


def test_the_latent_decodes_to_the_cube():
    model = load_model()
    corners, _ = model.decode(model.encode(sensed()))
    assert np.linalg.norm(corners - corners_of(sensed()), axis=2).mean() * HALF_WIDTH < 0.004


def test_the_block_norm_is_the_largest_scaled_block():
    model = replace(load_model(), scales=np.array([1, 2, 1, 1, 1, 10]))
    difference = np.zeros((3, 32))
    difference[0, [2, 8 + 3, 16 + 2]] = 2, 3, 6  # Vectors 2 and 3 are block 1.
    difference[1, [28, 31, 0]] = 30, 40, 1
    difference[2, [24, 28]] = 2, 10
    np.testing.assert_allclose(model.norm(difference), [3.5, 5, 2])


@given(st.floats(0, 7))
def test_features_ignore_the_heading(angle):
    model, travel = load_model(), np.ones((len(STEPS), 16))
    rotation = Rotation.from_euler("z", angle).as_matrix()
    first, second = (
        compute_features(model, model.encode(each), travel) for each in (sensed(), sensed() @ rotation.T)
    )
    np.testing.assert_allclose(first, second, atol=1e-8)
