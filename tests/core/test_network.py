import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import SenseGymError
from sensegym.core.network import forward, forward_rows
from sensegym.scheduling.parts.training import new_network, trained


@given(st.integers(1, 20), st.integers(1, 600), st.sampled_from(["ReLU", "Tanh"]))
def test_forward_is_the_plain_formula_and_rounds_a_row_alike_in_any_batch(width, rows, activation):
    rng = np.random.default_rng(width)
    inputs = rng.normal(3, 2, (width, rows)).astype(np.float32)
    network = new_network(rng.normal(size=(50, width)), (9, 2), rng)
    (first, bias, _), (last, *_) = network["layers"]
    network["layers"][0][2], last[:], bias[:] = activation, rng.normal(size=last.shape), 0.5
    hidden = first @ np.clip((inputs - network["mean"]) * network["scale"], -6, 6) + 0.5
    outputs = forward(network, inputs)
    assert outputs == pytest.approx(
        last @ (np.tanh(hidden) if activation == "Tanh" else hidden.clip(0)), abs=1e-3
    )
    for few in (1, 3, 4):
        assert (outputs[:, -few:] == forward(network, inputs[:, -few:])).all()


@given(st.integers(1, 20), st.integers(1, 20))
def test_packed_layers_are_the_plain_formula(width, hidden):
    rng = np.random.default_rng(width)
    shapes = (5, width), (width + 1, hidden), (hidden + 1, 3)
    inputs, first, last = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    expected = (inputs @ first[:-1] + first[-1]).clip(0) @ last[:-1] + last[-1]
    assert forward_rows((first, last), inputs) == pytest.approx(expected, abs=1e-4)


def test_training_fits_a_curve_despite_a_constant_input():
    rng = np.random.default_rng(0)
    samples = np.column_stack([rng.uniform(-200, 200, 2000), np.full(2000, 0.1)]).astype(np.float32)
    targets = np.sin(samples[:, 0] / 100)
    network = new_network(samples, (16, 16, 1), rng)
    network = trained(network, samples, lambda outputs, picks: outputs - targets[picks], 500, 0.01, rng)
    assert np.abs(forward(network, samples.T)[0] - targets).mean() < 0.03


@pytest.mark.parametrize(
    ("shape", "width", "activation"),
    [((5, 3), 3, "ReLU"), ((3,), 3, "ReLU"), ((3, 5), 4, "ReLU"), ((3, 5), 3, "relu")],
)
def test_what_does_not_fit_is_refused(shape, width, activation):
    ones = np.ones((3, 1), np.float32)
    layers = [[np.ones((2, width), np.float32), np.ones(2, np.float32), activation]]
    with pytest.raises(SenseGymError, match="shape"):
        forward({"mean": ones, "scale": ones, "clip": ones, "layers": layers}, np.ones(shape))
