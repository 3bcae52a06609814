from dataclasses import replace

import numpy as np
import pytest

from sensegym.cli.main import main
from sensegym.pusht.camera import frames
from sensegym.storage import read_archive
from sensegym.worldmodel.selfsupervised.encoder import PITCH, place
from sensegym.worldmodel.selfsupervised.model import SelfSupervisedModel
from sensegym.worldmodel.table import corner_errors

torch = pytest.importorskip("torch")

from sensegym.worldmodel.selfsupervised import dynamics  # noqa: E402
from sensegym.worldmodel.training import pipeline, trajectories  # noqa: E402
from sensegym.worldmodel.training.dynamics import Learner  # noqa: E402
from sensegym.worldmodel.training.encoder import train_encoder  # noqa: E402
from sensegym.worldmodel.training.trajectories import simulate_trajectories  # noqa: E402


def train(folder):
    main(["train", "self-supervised", "--effort", "0.004", "--seed", "100", "--out", str(folder)])
    return folder / "self-supervised.npz"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return train(tmp_path_factory.mktemp("weights"))


def test_a_short_training_beats_staying_still(weights):
    model = SelfSupervisedModel(weights)
    episodes = simulate_trajectories(np.random.default_rng(101), 500, margin=220)
    before, after = episodes.before[4], episodes.after[4]
    latents = model.encode(
        {"pixels": frames(before), "agent_pos": before[:, :2], "agent_vel": episodes.velocity[4]}
    )
    assert np.median(corner_errors(model.decode(latents), before[:, 2:])) < 1
    missed = corner_errors(model.decode(model.predict(latents, episodes.target[4])), after[:, 2:])
    assert missed.sum() < 0.7 * corner_errors(before[:, 2:], after[:, 2:]).sum()


def test_false_poses_behind_the_same_frames_change_only_the_decoder(weights, tmp_path, monkeypatch):
    false = np.array([1, 1, 2, 0.5, -1])  # Powers of two, so that the camera can undo them exactly.

    def simulate_with_false_poses(*arguments):
        episodes = simulate_trajectories(*arguments)
        return replace(episodes, before=episodes.before * false, after=episodes.after * false)

    for module in (pipeline, trajectories):
        monkeypatch.setattr(module, "simulate_trajectories", simulate_with_false_poses)
        monkeypatch.setattr(module, "frames", lambda states: frames(states / false))
    first, second = (read_archive(path, "sensegym-self-supervised", 1) for path in (weights, train(tmp_path)))
    assert [
        name for name in first if not all(map(np.array_equal, first[name], second[name], strict=True))
    ] == ["decoder"]


def test_the_encoder_learns_a_shape_that_is_no_t():
    generator, (ys, xs) = np.random.default_rng(100), (np.indices((96, 96)) + 0.5) * PITCH
    x, y, angle = generator.uniform([130, 130, 0], [380, 380, 2 * np.pi], (300, 3)).T[..., None, None]
    along, across = (
        np.cos(angle - turn) * (xs - x) + np.sin(angle - turn) * (ys - y) for turn in (0, np.pi / 2)
    )
    pictures, pushers = np.full((300, 96, 96, 3), 40, np.uint8), generator.uniform(0, 512, (300, 2))
    pictures[(along > -40) & (across > -20) & (along + 2 * across < 50)] = 220, 60, 30  # A right triangle.
    pictures[np.hypot(xs - pushers[:, :1, None], ys - pushers[:, 1:, None]) < 22] = 255
    placements = place(train_encoder(pictures, pushers), pictures, pushers)
    offsets = np.exp(1j * (placements[:, 2] - angle.ravel()))
    assert np.quantile(np.abs(np.angle(offsets / offsets.mean())), 0.9) < 0.05


@pytest.mark.parametrize("kind", range(3))
def test_the_kernel_runs_what_torch_trained(kind):
    torch.manual_seed(100)
    learner, count = Learner(kind), dynamics.PROBES[kind]
    torch.nn.init.normal_(learner.fine)
    probes, notes = 80 * torch.randn(20, count, 2), torch.randn(20, dynamics.OTHER_INPUTS[kind])
    scratch = np.zeros(dynamics.SCRATCH, np.float32)
    for at, noted, expected in zip(
        probes.numpy(), notes.numpy(), learner(probes, notes).tolist(), strict=True
    ):
        answer = dynamics.consult(learner.expert(), count, at, noted, scratch)
        assert answer[: len(expected)] == pytest.approx(expected, abs=1e-3)


def test_parts_are_refused():
    with pytest.raises(SystemExit, match="trained whole"):
        main(["train", "self-supervised", "--parts", "decoder"])
