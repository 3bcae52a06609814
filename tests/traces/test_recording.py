from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from sensegym import SenseGymError, record_traces

PARABOLA = np.arange(8.0) ** 2


def test_built_in_models_have_their_closed_form_errors():
    hold = record_traces("hold", [PARABOLA], horizon=3)
    assert hold.errors[2].tolist() == [9 - 4, 16 - 4, 25 - 4]
    assert not hold.travel.any()
    velocity = record_traces("velocity", [PARABOLA], horizon=3, cue=lambda observation: observation[0])
    assert velocity.lengths.tolist() == [7]
    assert (velocity.errors[:4] == [2, 6, 12]).all()
    assert velocity.travel[1].tolist() == [3, 3, 3]
    assert velocity.cue[:3].tolist() == [1, 4, 9]


def test_a_model_may_write_into_its_input_and_reuse_its_output():
    buffer = np.zeros(1)

    def predict(belief, action):
        belief += action
        buffer[:] = belief
        return buffer

    traces = record_traces(predict, [(PARABOLA, np.diff(PARABOLA))], horizon=3)
    assert not traces.errors.any()
    assert traces.travel[0].tolist() == [1, 3, 5]


def test_latent_batched_and_distance_hooks():
    model = SimpleNamespace(batched=True, encode=np.sqrt, predict=lambda latent, action: latent + 0.5)
    assert record_traces(model, [PARABOLA], horizon=2).errors[0].tolist() == [0.5, 1]
    doubled = record_traces(model, [PARABOLA], horizon=2, distance=lambda a, b: 2 * abs(a[0] - b[0]))
    assert doubled.errors[0].tolist() == [1, 2]


def test_an_env_is_recorded_under_its_own_actions():
    physics = gym.make("Pendulum-v1").unwrapped

    def predict(belief, action):
        physics.state = np.array([np.arctan2(belief[1], belief[0]), belief[2]])
        return physics.step(action)[0]

    exact, held = (record_traces(model, "Pendulum-v1", episodes=2, horizon=3) for model in (predict, "hold"))
    assert exact.errors.max() < 1e-4 < np.median(held.errors)
    assert exact.lengths.tolist() == [201, 201]
    np.testing.assert_array_equal(exact.belief, held.belief)


@pytest.mark.parametrize("model", ["hold", lambda belief, action: belief])
def test_observations_keep_their_own_form(model):
    env = gym.make("FrozenLake-v1", is_slippery=False)
    traces = record_traces(model, env, episodes=1, policy=lambda state: 1)
    assert traces.belief.argmax(axis=1).tolist() == [0, 4, 8, 12]
    assert traces.errors[0] == pytest.approx(np.sqrt([2, 2, 2]))


def test_a_missing_row_spoils_every_coast_that_meets_it(caplog):
    traces = record_traces("hold", [np.where(PARABOLA == 9, np.nan, PARABOLA)])
    np.testing.assert_array_equal(traces.errors[:5, 0], [1, 3, np.nan, np.nan, 9])
    np.testing.assert_array_equal(traces.errors[0, :4], [1, 4, np.nan, np.nan])
    assert "Missing values in 1 row" in caplog.text


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        (lambda belief, action: [1, 2], [PARABOLA], r"must return shape \(1,\)"),
        ("kalman", [PARABOLA], "unknown model"),
        ("hold", np.zeros((5, 2)), "one episode or many"),
        ("hold", [np.zeros((5, 2)), np.zeros((5, 3))], "episode 1 has"),
        ("hold", [(PARABOLA, np.zeros(3))], "8 observations but 3 actions"),
        ("hold", [], "no episodes"),
        ("hold", [[np.nan, np.nan]], "no episode has"),
        ("velocity", [[1, 2]], "3 consecutive rows"),
    ],
)
def test_mistakes_are_named(model, source, message):
    with pytest.raises(SenseGymError, match=message):
        record_traces(model, source)


def test_an_exception_of_the_model_keeps_its_type_and_names_the_call():
    with pytest.raises(TypeError, match=r"predict\(belief, action\)"):
        record_traces(lambda belief: belief, [PARABOLA])


def test_traces_never_replace_their_source(tmp_path):
    path = tmp_path / "walks.npz"
    np.savez(path, obs=np.arange(60.0).reshape(3, 10, 2) / 7)
    before = path.read_bytes()
    with pytest.raises(SenseGymError, match="is the source"):
        record_traces("hold", str(path), path)
    assert path.read_bytes() == before


def test_an_unknown_env_id_gets_gymnasiums_advice():
    with pytest.raises(SenseGymError, match="Did you mean: `Pendulum`"):
        record_traces("hold", "Pendulun-v1")
