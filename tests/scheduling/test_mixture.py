import numpy as np
import pytest
from scipy.special import logit, ndtri

from sensegym.core.seeds import Split
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData
from sensegym.scheduling.mixture import look_up, published_mixture, shaped_mixture
from sensegym.scheduling.parts.error_law import Inputs, error_quantiles, error_shapes, fit_error_law


def fitting_data(task, episodes=500, **settings):
    return RunnerFittingData(EnvRunner(task, settings), 0.1, episodes, 100, Split.FIT)


def mean_variance(data, **columns):
    grid = published_mixture(data.knowledge).tabulate(
        lambda weights, variances: np.sum(weights * variances, axis=-1)
    )
    return look_up(grid, {key: np.array(values, np.float32)[:, None] for key, values in columns.items()})


def fitted_quantiles(data, tails, **columns):
    """With no surprise so far."""
    law, _ = fit_error_law(data.rollout(), last_age=100)
    usual = {key: np.ones(len(columns["age"])) for key in law["splines"]["keys"]}
    columns = usual | {key: np.array(values, float) for key, values in columns.items()}
    return error_quantiles(error_shapes(law, columns), np.array(tails))


def test_the_fitted_law_recovers_a_random_walks_quantiles():
    age, scale = np.array([5.0, 10, 10, 20]), np.array([0.3, 0.2, 0.3, 0.15])
    data, tails = fitting_data("Test/Process-v0", spread=0.4), np.array([0.1, 0.4])
    found = fitted_quantiles(data, tails, age=age, cue=scale, motion=age * scale, residual=[0.5] * 4)
    assert found == pytest.approx(np.outer(scale * np.sqrt(age), ndtri(1 - tails / 2)), rel=0.12)


def test_the_table_of_shapes_gives_a_log_logistic_errors_quantile():
    # With the same fall in every gap, the log odds of exceeding e are odds - log2(e) / width.
    odds, width = np.array([[-7.3], [-2.5], [0.4]]), np.array([[0.13], [0.5], [0.3]])
    shapes = {"log odds": odds, "low width": width, "middle width": width, "high width": width}
    grid = shaped_mixture().tabulate(lambda weights, variances: np.log2(variances[..., 0]) / 2)
    assert look_up(grid, shapes) == pytest.approx((width * (odds - logit(0.0025)))[:, 0], abs=0.01)


def test_a_surprise_counts_once_and_a_reset_forgets_it():
    law, _ = fit_error_law(fitting_data("Test/Process-v0").rollout(), last_age=100)
    inputs = Inputs(law, 1)

    def recent(age, residual):
        obs = {"age": age, "motion": 0.2 * age, "residual": residual}
        return np.log(
            inputs({key: np.full((1, 1), value) for key, value in obs.items()})["recent surprise"][0]
        )

    assert [recent(age, 5) for age in (1, 2, 3, 4)] == [0] * 4
    # For a random walk, log |error| has mean log(sd) - 0.635, and a little more where it is floored.
    assert recent(1, 5) == recent(2, 5) == pytest.approx((np.log(5 / 0.4) + 0.635) / 2, rel=0.1)
    inputs.reset(np.ones(1, bool))
    assert recent(1, 5) == 0


def test_a_published_switch_model_is_read_exactly():
    variances = mean_variance(fitting_data("SenseGym/Switch-Coast-v0"), age=[1, 2, 2], cue=[0.3, 0, 0.5])
    switched = 0.5 * (1 - 0.95**2)
    growths = np.array([0, 0.98**2, (1 - switched) * 0.98**2 + switched * 1.4**2])
    assert variances == pytest.approx(0.12**2 * (1 + growths))


def test_a_published_variance_is_read_exactly():
    variances = [1e-5, 0.3, 40]
    data = fitting_data("SenseGym/HazardTrack-Coast-v0")
    assert mean_variance(data, variance=variances) == pytest.approx(variances)


def test_partial_sensing_is_fitted_so_that_the_residual_counts():
    data = fitting_data("SenseGym/Linear-Coast-v0", reset_fraction=0.5)
    law, columns = fit_error_law(data.rollout(), last_age=100)
    medians = error_quantiles(error_shapes(law, columns), np.array([0.5]))[columns["age"] == 8]
    residuals = columns["residual"][columns["age"] == 8]
    assert np.median(medians[residuals > 0.8]) ** 2 > 3 * np.median(medians[residuals < 0.1]) ** 2
