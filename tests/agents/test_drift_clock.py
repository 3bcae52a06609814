import gymnasium as gym
import numpy as np
import pytest

import sensegym

TASK = "Test/Process-v0"
ALPHA = 0.05


def envelope_deadline(settings):
    """The paper's T_drift: the last horizon whose own 95th percentile is within the tolerance."""
    envs = gym.make_vec(TASK, 4000, reveal=True, **settings)
    envs.reset(seed=0)
    envelope = [np.quantile(envs.step(np.zeros(4000))[4]["error"], 1 - ALPHA) for _ in range(60)]
    return np.flatnonzero(np.array(envelope) <= 1).max() + 1


@pytest.mark.parametrize(
    "settings",
    [
        {"noise": 0.1},
        {"keep": 0.98, "noise": 0.12},
        {"noise": 0.06, "jitter": 0.3},
        {"keep": 0.9, "noise": 0.22},
    ],
)
def test_holds_its_level_where_a_per_horizon_envelope_fails(settings):
    options = {"episodes": 1000, "env_kwargs": settings | {"steps": 300}}
    deadline = envelope_deadline(settings)

    class Envelope(sensegym.Scheduler):
        threshold = deadline + 1

        def urgency(self, obs):
            return obs["age"][:, 0]

    result = sensegym.evaluate(sensegym.make_scheduler("drift-clock", alpha=ALPHA), TASK, **options)
    assert result.certified
    assert ALPHA / 2 < result.icv <= ALPHA < sensegym.evaluate(Envelope, TASK, **options).icv


def test_throttled_it_is_periodic_sensing_and_not_certified():
    clock, uniform = (sensegym.evaluate(name, TASK, 0.1, episodes=100) for name in ("drift-clock", "uniform"))
    assert not clock.certified
    assert clock.weighted_icv == uniform.weighted_icv


def test_too_few_episodes_say_how_many_are_needed():
    with pytest.raises(sensegym.NoCertificateError, match=r"at least 30 .* got 10"):
        sensegym.calibrate("drift-clock", TASK, episodes=10)


@pytest.mark.parametrize(("noise", "budget"), [(1e-6, 0.01), (100, 1)])
def test_a_perfect_model_never_senses_and_a_useless_one_always_does(noise, budget):
    assert sensegym.evaluate("drift-clock", TASK, episodes=50, env_kwargs={"noise": noise}).budget == budget


@pytest.mark.parametrize("name", ["drift-clock", "conformal"])
def test_partial_senses_still_allow_coasting(name):
    result = sensegym.evaluate(
        name, "SenseGym/PushT-Coast-v0", episodes=400, env_kwargs={"reset_fraction": 0.5}
    )
    assert result.budget <= 0.5
    assert result.icv <= 0.1


@pytest.mark.parametrize("name", ["drift-clock", "conformal", "spectral-clock", "eq-spec", "hazard-clock"])
def test_certificates_hold_where_risk_depends_on_the_phase_of_a_short_episode(name):
    rng, step = np.random.default_rng(0), np.tile(np.arange(34), 600)
    rough = (step % 17 > 3) & (step % 17 < 12)  # Windows that start on steps 0 and 17 look calm.
    errors = np.abs(rng.normal(size=(len(step), 16)).cumsum(axis=1)) * np.where(rough, 0.45, 0.05)[:, None]
    traces = sensegym.Traces(np.arange(1, 601) * 34, errors, cue=rng.random(len(step)), tolerance=1)
    clock = sensegym.make_scheduler(name, alpha=0.1)
    result = sensegym.evaluate(clock, "SenseGym/Trace-Coast-v0", episodes=300, env_kwargs={"path": traces})
    assert result.icv <= 0.11
    assert result.budget <= 0.5


def test_the_deadline_holds_with_95_percent_confidence():
    options = {"env_kwargs": {"spread": 0.4, "steps": 40}}
    clocks = [
        sensegym.calibrate("drift-clock", TASK, episodes=80, seed=seed, **options) for seed in range(60)
    ]
    by_deadline = {clock.scheduler.deadline: clock for clock in clocks}
    truths = {
        deadline: sensegym.evaluate(clock, TASK, episodes=10_000, seed=100, **options).icv
        for deadline, clock in by_deadline.items()
    }
    assert np.mean([truths[clock.scheduler.deadline] <= 0.1 for clock in clocks]) >= 0.95
    assert max(truths.values()) > 0.05
