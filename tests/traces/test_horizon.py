import numpy as np
import pytest

from sensegym import SenseGymError, evaluate, record_traces
from sensegym.tasks.trace import make_trace_world

LINES = [np.arange(200.0) + start for start in range(40)]


@pytest.mark.parametrize("tolerance", [0.5, None])
def test_a_perfect_model_scores_zero_by_default(tolerance):
    settings = {"path": record_traces("velocity", LINES, tolerance=tolerance), "tolerance": 0.5}
    result = evaluate("uniform", "SenseGym/Trace-Coast-v0", 0.02, episodes=20, env_kwargs=settings)
    assert result.weighted_icv == 0


@pytest.mark.parametrize(("tolerance", "horizon"), [(2.5, 32), (70.5, 71), (1000, 199)])
def test_recording_goes_on_while_coasts_are_clean(tolerance, horizon):
    traces = record_traces("hold", LINES, tolerance=tolerance)
    assert traces.errors[0].tolist() == list(range(1, horizon + 1))


def test_the_default_horizon_keeps_to_its_memory(monkeypatch):
    monkeypatch.setattr("sensegym.traces.recording.MAX_ERROR_COUNT", 8000 * 50)
    assert record_traces("hold", LINES, tolerance=1000).horizon == 50


def test_a_budget_that_needs_unrecorded_steps_is_refused(caplog):
    traces = record_traces("hold", LINES, horizon=19)
    make_trace_world(1, traces, tolerance=18.5).check_budget(0.01)  # Every coast is violated by then.
    world = make_trace_world(1, traces, tolerance=1000)
    with pytest.raises(SenseGymError, match=r"budget of at least 0\.05, or record with horizon=150"):
        world.check_budget(0.02)
    world.check_budget(0.2)
    assert not caplog.text
    world.check_budget(0.05)
    assert "horizon=60" in caplog.text
    make_trace_world(1, record_traces("hold", LINES, tolerance=1000)).check_budget(0.001)
