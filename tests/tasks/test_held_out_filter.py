import re

import numpy as np
import pytest

from eval import held_out_filter as reactor


def test_the_covariance_is_consistent_without_inhibition(monkeypatch):
    """The normalised estimation error squared has the mean of its chi-squared distribution."""
    monkeypatch.setattr(reactor, "INHIBITION_PROBABILITY", 0)
    env, model, scores = reactor.ReactorEnv(300), reactor.ReactorFilter(), []
    model.process_covariance = np.diag([reactor.MIXING_STD, 0, 0, reactor.COOLANT_DRIFT_STD]) ** 2
    state = model.initialize_state(env.reset(seed=range(300))[0])
    for step in range(1, reactor.EPISODE_STEPS + 1):
        action = reactor.control_coolant(state)
        observation, *_ = env.step(action)
        if step % 10:
            del observation["assay"]
        state = model.update_state(model.predict(state, action), observation)
        errors = state["mean"] - env.states
        scores.append(
            np.sum(errors * np.linalg.solve(state["covariance"], errors[..., None])[..., 0], axis=1)
        )
    assert np.mean(scores) == pytest.approx(4, rel=0.08)


def test_a_scheduler_is_divided_by_the_best_baseline(capsys):
    reactor.main(("random", "drift-clock", "uniform"), episodes=100, fitting_episodes=16, seed=101)
    ratio = re.search(r"drift-clock / uniform = (\S+)", capsys.readouterr().out)[1]
    assert float(ratio) == pytest.approx(1, abs=0.01)  # Without a cue, it has a fixed period too.
