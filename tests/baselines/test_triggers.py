import numpy as np
import pytest

import sensegym
from sensegym.core.seeds import Split
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData

TASK = "Test/Process-v0"


@pytest.mark.parametrize("name", ["self-triggered", "disagreement"])
def test_it_gains_where_motion_tells_of_the_error_and_loses_nothing_elsewhere(name):
    def ratio(spread):
        comparison = sensegym.compare(
            [name, "uniform"], TASK, 0.1, episodes=300, env_kwargs={"spread": spread}
        )
        return comparison[name].weighted_icv / comparison["uniform"].weighted_icv

    assert ratio(0.7) < 0.7
    assert ratio(0) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("unit", "key"), [(1e-4, "uncertainty"), (1e4, "uncertainty"), (0, "motion")])
def test_disagreement_reads_an_uncertainty_in_any_unit_if_it_varies(unit, key):
    class Unsure:
        def predict(self, belief, action):
            return belief + np.array([0, 0, 0.15 * action[0]])

        def uncertainty(self, belief):
            return unit * abs(belief[2])

    def scored(model):
        task = sensegym.make_task("Pendulum-v1", model, lambda beliefs: -beliefs[:, 2:], max_episode_steps=20)
        return sensegym.calibrate(sensegym.make_scheduler("disagreement", power=1), task, 0.2, episodes=8)

    policy = scored(Unsure())
    assert policy.scheduler.key == key
    assert 1 < policy.threshold.level < 20


@pytest.mark.parametrize("name", ["cusum", "adaptive-conformal"])
def test_it_follows_a_lasting_change(name, share_of_uniform):
    assert share_of_uniform(name) < 0.8


@pytest.mark.parametrize("name", ["self-triggered", "disagreement", "cusum", "adaptive-conformal"])
def test_fitting_takes_one_pass(name, monkeypatch):
    env_runner, played = EnvRunner(TASK, {"spread": 0.7}), []
    monkeypatch.setattr(
        env_runner, "get_batch", lambda rows: played.append(rows) or EnvRunner.get_batch(env_runner, rows)
    )
    sensegym.make_scheduler(name).fit(0.1, RunnerFittingData(env_runner, 0.1, 40, 101, Split.FIT))
    assert played == [40]
