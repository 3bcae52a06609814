import numpy as np
import pytest

from sensegym import SenseGymError
from sensegym.cli.main import main
from sensegym.worldmodel.corpus import record_corpus
from sensegym.worldmodel.model import GatedModel
from sensegym.worldmodel.table import corner_errors

torch = pytest.importorskip("torch")
baseline = pytest.importorskip("sensegym.worldmodel.training.baseline")


def test_a_short_training_beats_staying_still_and_repeats(tmp_path):
    short = ["train", "--effort", "0.003", "--seed", "100", "--out"]
    main([*short, str(tmp_path / "a")])
    main([*short, str(tmp_path / "b"), "--parts", "certificate", "predictor"])
    for part in ("predictor.npz", "certificate.npz"):
        assert (tmp_path / "a" / part).read_bytes() == (tmp_path / "b" / part).read_bytes()
    model, corpus = GatedModel("state", tmp_path / "b"), record_corpus(range(5), 100, pixels=False)
    episode, step = np.nonzero(corpus["pushed"])
    before = {key: array[episode, step] for key, array in corpus.items()}
    predicted = model.decode(model.predict(model.encode(before), before["action"]))
    true = corpus["block_pose"][episode, step + 1]
    assert corner_errors(predicted, true).sum() < 0.6 * corner_errors(before["block_pose"], true).sum()


@pytest.mark.parametrize("coupling", baseline.COUPLINGS)
@pytest.mark.parametrize("rank", [0, 8, 128])
def test_the_prediction_loss_reaches_the_encoder_with_the_given_rank(rank, coupling):
    torch.manual_seed(100)
    model, latents, actions = (
        baseline.Baseline(),
        torch.randn(400, 128, requires_grad=True),
        torch.rand(200, 2),
    )
    projection = baseline.coupling_projection(np.random.default_rng(100), rank, coupling)
    joint = baseline.joint_loss(model, latents, actions, projection, coupling == "shuffled")
    pull = torch.autograd.grad(joint - baseline.variance_covariance(latents), latents)[0]
    assert torch.linalg.matrix_rank(pull, atol=1e-7) == rank
    plain = torch.nn.functional.mse_loss(model(latents[:200], actions), latents[200:])
    is_plain = torch.allclose(pull, torch.autograd.grad(plain, latents)[0], atol=1e-8)
    assert is_plain == (rank == 128 and coupling != "shuffled")


def test_bad_settings_are_refused():
    with pytest.raises(SenseGymError, match="at most 128"):
        baseline.train_baseline({}, rank=129)
    with pytest.raises(SenseGymError, match="unknown coupling"):
        baseline.train_baseline({}, coupling="none")
    with pytest.raises(SystemExit, match="effort"):
        main(["train", "--effort", "0"])
