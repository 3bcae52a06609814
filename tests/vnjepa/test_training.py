import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from sensegym.core.seeds import Split
from sensegym.errors import SenseGymError
from sensegym.traces.format import load_traces
from sensegym.vnjepa.shipped import FOLDER, load_model, load_tosses
from sensegym.vnjepa.tosses import CORNERS, Tosses

torch = pytest.importorskip("torch")

from sensegym.vnjepa.__main__ import regenerate  # noqa: E402
from sensegym.vnjepa.training import JEPA, relabellings, train  # noqa: E402


@pytest.mark.parametrize(("architecture", "equivariant"), [("vn", True), ("plain", False)])
def test_equivariance_is_built_in_and_not_learned(architecture, equivariant):
    model = JEPA(architecture).double()
    vectors = torch.tensor(np.random.default_rng(0).normal(size=(5, 18, 3)))
    rotation = torch.tensor(Rotation.random(random_state=0).as_matrix())
    latents, rotated = model(vectors, 12), model(vectors @ rotation.T, 12)
    expected = torch.cat(
        [(rotation @ latents[..., :24].unflatten(-1, (3, 8))).flatten(-2), latents[..., 24:]], -1
    )
    assert torch.allclose(rotated, expected, atol=1e-11) == equivariant


@pytest.mark.parametrize("checkpoint", ["vn-1", "plain-1"])
def test_numpy_agrees_with_torch_and_its_derivatives(checkpoint):
    frozen = load_model(checkpoint)
    model = JEPA(frozen.architecture).double()
    model.weights.load_state_dict({name: torch.tensor(weight) for name, weight in frozen.weights.items()})
    vectors = load_tosses(Split.FIT).vectors(np.arange(300)).astype(float)
    start, predicted = model(torch.tensor(vectors), 1).detach()
    np.testing.assert_allclose(frozen.predict(frozen.encode(vectors)), predicted, atol=1e-10)
    up = torch.tensor(vectors[0, -1])
    exact = torch.autograd.functional.jacobian(lambda z: model.network.predict(z[None], up)[0], start[0])
    np.testing.assert_allclose(frozen.jacobians(start[:1].numpy())[0], exact, atol=1e-4)


def test_relabellings_are_the_24_rotations_of_the_cube():
    orders = relabellings()
    assert len(np.unique(orders, axis=0)) == 24
    for order in orders:
        assert Rotation.align_vectors(CORNERS[order[:8]], CORNERS)[1] < 1e-6
        assert order[8:].tolist() == [*(order[:8] + 8), 16, 17]


def test_training_is_seeded_and_learns_to_decode():
    tosses = load_tosses(Split.FIT)
    frames, vectors = tosses.split()[:40], tosses.vectors(np.arange(500))
    first, again, other = (
        train("vn", frames, seed, updates)["decoder"] for seed, updates in [(1, 3), (1, 3), (2, 3)]
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    errors = []
    for updates in (3, 100):
        network = JEPA().architecture(train("vn", frames, 1, updates), np)
        errors.append(np.square(network.decode(network.encode(vectors)) - vectors).mean())
    assert errors[1] < errors[0] / 2


def test_the_command_writes_every_shipped_file(tmp_path):
    regenerate(tmp_path, tosses=4, updates=3)
    visible_names = sorted(path.name for path in tmp_path.glob("[!.]*"))  # Locks and run records are hidden.
    assert visible_names == sorted(path.name for path in FOLDER.iterdir())
    traces = load_traces(tmp_path / "traces-vn-2-test.npz")
    assert traces.shards.tolist() == [Split.TEST] * 6
    assert traces.about == load_traces(FOLDER / "traces-vn-2-test.npz").about
    poses = Tosses.load(tmp_path / "tosses-test.npz").poses
    np.testing.assert_allclose(poses, load_tosses(Split.TEST).poses[: len(poses)], atol=0.01)
    with pytest.raises(SenseGymError, match="tosses"):
        regenerate(tmp_path, tosses=0)
