import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from sensegym import SenseGymError
from sensegym.auditing.batching import alone
from sensegym.auditing.closed_loop import Pilot, driving
from sensegym.auditing.interface import audited_model
from sensegym.pusht.camera import frames
from sensegym.worldmodel.corpus import record_corpus
from sensegym.worldmodel.selfsupervised.model import WEIGHTS, SelfSupervisedModel
from sensegym.worldmodel.table import Table, corner_errors, photograph
from sensegym.worldmodel.weights import SHIPPED


@pytest.fixture(scope="module")
def model():
    return SelfSupervisedModel()


@pytest.fixture(scope="module")
def corpus():
    """Real gym-pusht, on a seed that no training saw."""
    return record_corpus(range(6), 100)


def at_rest(states, camera=frames):
    states = np.atleast_2d(states).astype(float)
    return {"agent_pos": states[:, :2], "agent_vel": np.zeros((len(states), 2)), "pixels": camera(states)}


def coast(model, corpus, steps):
    """The latents along every stretch of so many steps, and the true poses."""
    episode, start = np.indices((6, 201 - steps)).reshape(2, -1)
    path = [model.encode({key: corpus[key][episode, start] for key in ("agent_pos", "agent_vel", "pixels")})]
    for step in range(steps):
        path.append(model.predict(path[-1], corpus["action"][episode, start + step]))
    return np.stack(path, axis=1), corpus["block_pose"][
        episode[:, None], start[:, None] + np.arange(steps + 1)
    ]


def test_it_reads_gym_pushts_own_frames_to_under_a_pixel(model):
    states = np.random.default_rng(100).uniform([30, 30, 130, 130, 0], [480, 480, 380, 380, 6.28], (200, 5))
    errors = corner_errors(model.decode(model.encode(at_rest(states, photograph))), states[:, 2:])
    assert np.median(errors) < 0.7
    assert np.quantile(errors, 0.98) < 2.5


def test_the_learned_gate_opens_on_real_contact_and_the_move_is_close(model, corpus):
    (path, true), pushed = coast(model, corpus, 1), corpus["pushed"].ravel()
    before, after = model.decode(path[:, 0]), model.decode(path[:, 1])
    assert np.mean((before != after).any(axis=1) == pushed) > 0.97
    missed, moved = corner_errors(after, true[:, 1]), corner_errors(true[:, 0], true[:, 1])
    assert missed[pushed].sum() < 0.3 * moved[pushed].sum()
    assert path[:, 1, :2] == pytest.approx(corpus["agent_pos"][:, 1:].reshape(-1, 2), abs=0.01)


def test_it_knows_when_it_is_wrong(model, corpus):
    path, true = coast(model, corpus, 16)
    errors = corner_errors(model.decode(path.reshape(-1, path.shape[2])).reshape(true.shape), true)
    guesses = model.uncertainty(path[:, -1])
    assert spearmanr(guesses, errors[:, -1]).statistic > 0.6
    assert 0.5 < np.median(errors[:, -1] / guesses) < 2
    assert 0.7 < np.mean(errors.max(axis=1) <= model.radius(path)) < 0.99


def test_a_planner_solves_real_gym_pusht_on_it(model):
    pilot = Pilot(audited_model(model), seed=100)
    assert alone(driving(Table(pixels=True), 100, pilot.deciding)).solved


@given(st.lists(st.lists(st.floats(-100, 600), min_size=5, max_size=5), min_size=2, max_size=4))
def test_any_scene_gives_finite_answers_that_do_not_depend_on_the_batch(model, states):
    def answers(rows):
        latents = model.predict(model.encode(at_rest(rows)), np.array(rows)[:, 2:4])
        return np.column_stack([latents, model.decode(latents), model.uncertainty(latents)])

    assert np.isfinite(answers(states)).all()
    assert np.array_equal(answers(states)[-1:], answers(states[-1:]))


def test_a_frame_of_something_else_is_distrusted(model):
    obs = at_rest([[100, 100, 256, 256, 0]] * 4)
    obs["pixels"][1], obs["pixels"][2] = 0, 255
    obs["pixels"][3] = np.random.default_rng(0).integers(256, size=(96, 96, 3))
    usual, *others = model.uncertainty(model.encode(obs))
    assert usual < 1
    assert min(others) > 8


def test_bad_input_is_named(model):
    obs = at_rest([100, 100, 256, 256, 0])
    latents = model.encode(obs)
    for call, message in [
        (lambda: model.predict(latents, np.zeros((2, 2))), r"actions must have shape \(1, 2\)"),
        (lambda: model.uncertainty(latents[:, :3]), "latents must have shape"),
        (lambda: model.decode(latents * np.nan), "latents must be finite"),
        (lambda: model.radius(latents), "paths must have shape"),
        (lambda: model.encode(obs | {"pixels": obs["pixels"] / 255}), "uint8"),
        (lambda: SelfSupervisedModel(SHIPPED), "is not a file"),
        (lambda: SelfSupervisedModel(SHIPPED / "decoder.npz"), "not a sensegym-self-supervised file"),
    ]:
        with pytest.raises(SenseGymError, match=message):
            call()


def test_the_shipped_weights_are_small():
    assert WEIGHTS.stat().st_size < 5e6
