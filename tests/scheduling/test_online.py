import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sensegym
from sensegym import OnlineClock, SenseGymError
from sensegym.scheduling.online import MOST_CREDIT


def next_sense(clock):
    """Tick up to a reading, and return the steps that were coasted."""
    coasted = 0
    while not clock.tick():
        coasted += 1
    return coasted


def started(*arguments, **settings):
    clock = OnlineClock(*arguments, **settings)
    assert clock.tick()
    return clock


# Each move lasts for some senses: the adversary lets coasts up to a limit be, and breaks all longer ones.
MOVES = st.tuples(st.sampled_from([-1, 0, 1, 4, 20, math.inf, "reset", "silent"]), st.integers(1, 80))


@given(st.lists(MOVES, max_size=12), st.floats(0.02, 0.9), st.integers(0, 40))
def test_the_bounds_hold_against_an_adversary_who_sees_the_deadline(moves, alpha, deadline):
    clock, late = started(1.0, alpha, deadline), [False]
    for limit, count in moves:
        for _ in range(count):
            if limit == "reset":
                clock.tick()
                clock.reset()
                assert clock.tick()
                continue
            coasted = next_sense(clock)
            passed = limit == "silent" or coasted > limit
            if limit != "silent":
                clock.observe(2.0 * passed)
            late.append(passed and coasted > 0)
            assert coasted <= clock.longest
    excess = np.cumsum(late) - alpha * np.arange(len(late))
    assert excess.max() <= 1e-9
    assert (excess - np.minimum.accumulate(excess)).max() <= MOST_CREDIT + 1e-9


@pytest.mark.parametrize("first", [0, 10, 200])
def test_it_finds_the_true_deadline_from_either_side(first):
    clock, coasts = started(1.0, deadline=first, longest=300), []
    for _ in range(1500):
        coasts.append(next_sense(clock))
        clock.observe((coasts[-1] + 1) / 20)
    assert 17 <= np.median(coasts[-500:]) <= 19
    assert np.mean(np.array(coasts[-500:]) >= 20) == pytest.approx(0.1, abs=0.005)


def test_neither_a_long_calm_nor_a_long_storm_is_remembered():
    clock = started(1.0, deadline=4)
    for error, deadline in [(0, 30), (9, 0)]:
        for _ in range(1000):
            next_sense(clock)
            clock.observe(error)
        assert clock.deadline == deadline
    assert (clock.passed, clock.late) == (1000, 5)
    for _ in range(61):
        next_sense(clock)
        clock.observe(0)
    assert clock.deadline > 0


def test_a_clock_that_is_told_nothing_senses_every_step():
    clock = OnlineClock(1.0, deadline=9)
    assert all(clock.tick() for _ in range(100))


def test_a_deadline_that_outlasts_every_episode_shrinks():
    clock = OnlineClock(1.0, deadline=50)
    for _ in range(60):
        clock.reset()
        for _ in range(10):
            if clock.tick():
                clock.observe(0)
    assert clock.senses > 40
    assert clock.deadline < 12


def test_mistakes_are_named():
    clock = OnlineClock(1.0)
    with pytest.raises(SenseGymError, match="after a tick"):
        clock.observe(0)
    assert [clock.tick(), clock.tick()] == [True, True]
    for error in (-1, np.zeros(3), None):
        with pytest.raises(SenseGymError, match="one distance"):
            clock.observe(error)
    with pytest.raises(SenseGymError, match="longest"):
        OnlineClock(1.0, deadline=5, longest=4)


def test_the_baseline_at_its_own_threshold_is_the_clock():
    task, settings = "Test/Process-v0", {"steps": 600}
    policy = sensegym.calibrate("adaptive-conformal", task, episodes=20, watchdog=False, env_kwargs=settings)
    clock, env = started(1.0, deadline=int(policy.scheduler.deadline)), gym.make(task, **settings)
    obs, _ = env.reset(seed=0)
    for _ in range(599):
        sense = policy(obs)
        assert sense == clock.tick()
        obs, *_ = env.step(int(sense))
        if sense:
            clock.observe(obs["residual"][0])
    assert 0 < clock.late < clock.senses < 150


def test_the_baseline_beats_a_steady_clock_where_episodes_differ():
    generator = np.random.default_rng(0)
    scales = 0.15 * generator.choice([1, 3], (120, 1, 1))
    walks = (scales * generator.normal(size=(120, 400, 1))).cumsum(axis=1)
    settings = {"path": sensegym.record_traces("hold", walks, tolerance=1, horizon=32)}
    steady, adaptive = (
        sensegym.evaluate(name, "SenseGym/Trace-Coast-v0", 0.15, episodes=60, env_kwargs=settings)
        for name in ("uniform", "adaptive-conformal")
    )
    assert adaptive.budget == pytest.approx(0.15)
    assert adaptive.weighted_icv < steady.weighted_icv
