import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import SenseGymError
from sensegym.pusht.simulator import Simulator
from sensegym.worldmodel.corpus import record_corpus
from sensegym.worldmodel.model import GatedModel
from sensegym.worldmodel.table import corner_errors, photograph
from sensegym.worldmodel.weights import SHIPPED, load_part, save_part


@pytest.fixture(scope="module")
def model():
    return GatedModel("state")


@pytest.fixture(scope="module")
def steps():
    """Real gym-pusht's transitions, in episodes that no training saw."""
    corpus = record_corpus(range(12), 100, pixels=False)
    flat = {key: array[:, :200].reshape(2400, *array.shape[2:]) for key, array in corpus.items()}
    return flat | {"next": corpus["block_pose"][:, 1:].reshape(-1, 3)}


def at_rest(states):
    states = np.atleast_2d(states).astype(float)
    return {"agent_pos": states[:, :2], "agent_vel": np.zeros((len(states), 2)), "block_pose": states[:, 2:]}


def step(model, obs, actions):
    return model.decode(model.predict(model.encode(obs), np.atleast_2d(actions)))


def test_the_gate_opens_on_real_contact_and_the_move_is_close(model, steps):
    predicted, pushed = step(model, steps, steps["action"]), steps["pushed"]
    assert np.mean((predicted != steps["block_pose"]).any(axis=1) == pushed) > 0.99
    missed, moved = (
        corner_errors(poses, steps["next"])[pushed] for poses in (predicted, steps["block_pose"])
    )
    assert missed.sum() < 0.3 * moved.sum()


def test_a_prediction_does_not_depend_on_its_batch(model, steps):
    latents = model.encode(steps)
    together = model.predict(latents, steps["action"])
    for row in np.flatnonzero(steps["pushed"])[::10]:
        assert np.array_equal(model.predict(latents[[row]], steps["action"][[row]])[0], together[row])


@given(st.floats(-55, 55), st.floats(15.5, 20), st.floats(-20, 20), st.floats(0, 6.28))
def test_a_gentle_push_on_the_bar_matches_the_physics_at_any_angle(model, x, gap, slant, angle):
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    pusher, target = 256 + turn @ [x, -gap], 256 + turn @ [x + slant, 35 - gap]
    simulator = Simulator()
    simulator.reset(state := [*pusher, 256, 256, angle])
    true = simulator.step(target)[:, 2:]
    assert corner_errors(true, np.array(state[2:])) > 3
    assert corner_errors(step(model, at_rest(state), target), true) < 1


def test_the_decoder_reads_unseen_frames_to_about_a_pixel():
    states = np.random.default_rng(100).uniform([30, 30, 130, 130, 0], [480, 480, 380, 380, 6.28], (300, 5))
    model = GatedModel()
    obs = at_rest(states) | {"pixels": photograph(states), "block_pose": None}
    errors = corner_errors(model.decode(model.encode(obs)), states[:, 2:])
    assert np.median(errors) < 1
    assert np.quantile(errors, 0.99) < 3


def test_the_head_is_wider_for_a_swipe_than_for_a_miss(model):
    path = [model.encode(at_rest([[280, 100, 256, 200, 0]] * 2))]
    for _ in range(8):
        path.append(model.predict(path[-1], np.array([[280, 500], [280, 20]])))
    swipe, miss = model.radius(np.stack(path, axis=1))
    assert swipe > 3 * miss > 0


def test_bad_input_is_named(model):
    obs = at_rest([100, 100, 256, 256, 0])
    latents, seeing = model.encode(obs), GatedModel()
    for call, message in [
        (lambda: model.predict(latents, np.zeros((2, 2))), r"actions must have shape \(1, 2\)"),
        (lambda: model.predict(latents[:, :3], np.zeros((1, 2))), "latents must have shape"),
        (lambda: model.predict(latents, np.full((1, 2), np.nan)), "actions must be finite"),
        (lambda: model.predict(latents, [[None, 0]]), "actions must be numbers"),
        (lambda: model.radius(latents), "paths must have shape"),
        (lambda: model.radius(latents[:, None]), "a step or more"),
        (lambda: seeing.encode(obs), "has no pixels"),
        (
            lambda: seeing.encode(obs | {"pixels": np.zeros((1, 64, 64, 3), np.uint8)}),
            "pixels must have shape",
        ),
        (lambda: seeing.encode(obs | {"pixels": np.zeros((1, 96, 96, 3))}), "uint8"),
        (lambda: GatedModel("keypoints"), "unknown obs_type"),
    ]:
        with pytest.raises(SenseGymError, match=message):
            call()


DAMAGE = {
    "is damaged, or": lambda path, _: path.write_bytes(path.read_bytes()[:5000]),
    "is not a file": lambda path, _: path.unlink(),
    "not a sensegym-predictor file": lambda path, _: shutil.copy(SHIPPED / "certificate.npz", path),
    "damaged, or is not": lambda path, _: np.savez(path, header=np.array([{}], object)),
    "no wall network": lambda path, good: save_part(path.parent, "predictor", {"push": good["push"]}),
    "have shapes": lambda path, good: save_part(path.parent, "predictor", good | {"push": good["wall"]}),
    "NaN": lambda path, good: save_part(
        path.parent, "predictor", good | {"push": [layer * np.nan for layer in good["push"]]}
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_weights_are_refused(tmp_path, message):
    shutil.copytree(SHIPPED, tmp_path, dirs_exist_ok=True)
    DAMAGE[message](tmp_path / "predictor.npz", load_part(SHIPPED, "predictor"))
    with pytest.raises(SenseGymError, match=message):
        GatedModel(weights=tmp_path)


def test_the_shipped_weights_are_small():
    assert 0 < sum(path.stat().st_size for path in SHIPPED.iterdir()) < 10e6
