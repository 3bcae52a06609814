import numpy as np
import pytest
from scipy.special import expit

import sensegym
from sensegym.scheduling.parts.memory import backpropagate_memory, compute_memory
from sensegym.toolkit import RecurrentRunner, Trainer, add_memory, forward_episodes, new_network

IS_FIRST = np.array([False, False, True, False, False, False])  # Two sequences of three steps.


def compute_expected_memory(encoded, states):
    gates, candidates, columns = expit(encoded[:2]), encoded[2:], []
    for step in range(6):
        previous = columns[-1] if step % 3 else states[:, step // 3]
        kept = 0 if IS_FIRST[step] else gates[:, step] * previous
        columns.append(kept + (1 - gates[:, step]) * candidates[:, step])
    return np.transpose(columns)


def test_the_memory_follows_its_recurrence_and_its_gradient_matches_finite_differences():
    generator = np.random.default_rng(0)
    encoded, states, weights = (generator.normal(size=shape) for shape in [(4, 6), (2, 2), (2, 6)])
    final_states = states.astype("f4")
    memory, gates = compute_memory(encoded.astype("f4"), final_states, IS_FIRST)
    assert np.allclose(memory, compute_expected_memory(encoded, states), atol=1e-5)
    assert np.array_equal(final_states, memory[:, [2, 5]])
    expected = [
        np.sum(
            weights
            * (compute_expected_memory(encoded + offset, states) - compute_expected_memory(encoded, states))
        )
        for offset in 1e-6 * np.eye(24).reshape(24, 4, 6)
    ]
    actual = backpropagate_memory(weights.astype("f4"), encoded.astype("f4"), memory, gates)
    assert np.allclose(actual.ravel(), 1e6 * np.array(expected), atol=1e-4)


def test_a_trained_memory_holds_a_rare_signal_and_runs_online_as_on_a_recording():
    generator = np.random.default_rng(0)
    pulses = generator.choice([-1, 0, 1], (100, 40), p=[0.05, 0.9, 0.05]).astype("f4")
    latest_indices = np.maximum.accumulate((pulses != 0) * np.arange(40), axis=1)
    targets = np.take_along_axis(pulses, latest_indices, axis=1).ravel()
    samples, last = pulses.reshape(-1, 1), np.arange(4000) % 40 == 39
    network = add_memory(new_network(samples, [16, 1], generator), generator)
    trainer = Trainer(network, generator)
    with pytest.raises(sensegym.SenseGymError, match="needs last="):
        trainer.train(samples, None, 1, 0.01)
    trainer.train(samples, lambda outputs, indices: outputs - targets[indices], 150, 0.02, last)
    recorded = forward_episodes(network, samples, last)[0]
    assert np.mean((recorded - targets) ** 2) < 0.05 * targets.var()

    runner = RecurrentRunner(network, rows=100)
    runner(np.ones((1, 100)))
    runner.reset(np.ones(100, bool))
    online = np.transpose([runner(pulses[None, :, step])[0] for step in range(40)])
    assert np.allclose(online.ravel(), recorded, atol=1e-5)
