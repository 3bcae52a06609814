import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

import sensegym
from sensegym.scheduling.scheduler import YesNo
from sensegym.tasks.cart import stopping_distance

CART, TRACK = "SenseGym/HazardCart-Coast-v0", "SenseGym/HazardTrack-Coast-v0"


def brake(position, velocity):
    while velocity > 0:
        position, velocity = position + velocity, velocity - 0.5
    return position


@given(st.floats(-3, 20))
def test_stopping_distance_is_that_of_braking_step_by_step(velocity):
    assert stopping_distance(velocity) == pytest.approx(brake(0, velocity))


@pytest.mark.parametrize(("task", "steps"), [(CART, 10), (TRACK, 200)])
@given(seed=st.integers(0, 2**32), rate=st.floats(0, 0.6))
def test_lead_times_equal_a_recount_from_the_true_path(task, steps, seed, rate):
    env = gym.make(task, episode_steps=steps).unwrapped
    env.reset(seed=seed)
    world, path = env.sensing.world, [(0.0, 1.0)]
    sensed = np.append(False, np.random.default_rng(seed).random(steps - 1) < rate)
    for choice in sensed[1:]:
        env.step(int(choice))
        path.append((world.carts["position"][0], world.carts["velocity"][0]))
    positions, stops = np.array(path)[:, 0], np.array([brake(*state) for state in path])
    leads = []
    for site in world.sites["position"][0]:
        if site <= positions.max():
            triggers = np.flatnonzero(sensed & (positions >= site - world.knowledge()["zone_length"]))
            leads.append(np.argmax(stops >= site) - 1 - min(triggers, default=steps))
    world.step(np.array([True]))  # An ended row keeps its outcomes.
    outcomes = {name: (total[0], count[0]) for name, (total, count) in world.outcomes().items()}
    assert outcomes == {
        "timely": (sum(lead > 0 for lead in leads), len(leads)),
        "lead_time": (sum(leads), len(leads)),
    }


def test_the_cart_matches_its_reference_figures():
    options = {"episodes": 20_000, "seed": 100}
    assert sensegym.evaluate("uniform", CART, 0.5, **options).outcomes["timely"] == pytest.approx(
        0.952, abs=0.005
    )
    assert (
        sensegym.evaluate(YesNo(lambda obs: obs["step"][:, 0] == 1), CART, **options).outcomes["timely"]
        > 0.999
    )


def test_an_even_track_matches_its_reference_figure():
    result = sensegym.evaluate(
        "uniform", TRACK, 0.06, episodes=300, seed=100, env_kwargs={"roughness": [0.05]}
    )
    assert result.outcomes["timely"] == pytest.approx(0.145, abs=0.012)


@pytest.mark.parametrize(("task", "kept"), [(CART, 0), (TRACK, 0), (TRACK, 0.5)])
def test_variance_is_the_mean_squared_error_of_the_coming_step(task, kept):
    envs = gym.make_vec(task, 2000, reveal=True, reset_fraction=kept, episode_steps=61)
    obs, _ = envs.reset(seed=100)
    ratios = []
    for step in range(1, 61):
        variance = obs["variance"][:, 0]
        obs, *_, info = envs.step(np.full(2000, step % 6 == 0))
        if step % 6:
            ratios.append(info["error"] ** 2 / variance)
    # On the track the model reads the map at the believed position, and is a little off at a boundary.
    assert np.mean(ratios) == pytest.approx(1, rel=0.1)


def test_the_track_shows_the_map_ahead():
    env = gym.make(TRACK).unwrapped
    obs, _ = env.reset(seed=100)
    world = env.sensing.world
    for _ in range(300):
        obs, *_ = env.step(1)
        coming = float(world.carts["predicted_position"][0])
        stretch, zones = int(coming // 40), world.sites["position"][0] - 5
        assert obs["road"] == pytest.approx([*world.roads[0, stretch : stretch + 2], 40 - coming % 40])
        assert obs["zone"][0] == pytest.approx(zones[zones > obs["belief"][0]][0] - coming, abs=1e-3)


def test_the_cue_is_the_spread_after_fourteen_steps():
    obs, _ = gym.make(TRACK, roughness=[0.05]).reset(seed=0)
    assert obs["cue"][0] == pytest.approx(0.05 * np.sqrt(14 + 13 * 14 * 27 / 6) / 2.5)


def test_coasting_on_the_track_shows_nothing_of_the_truth():
    calm, shaken = gym.make(TRACK).unwrapped, gym.make(TRACK).unwrapped
    calm.reset(seed=100), shaken.reset(seed=100)
    shaken.sensing.world.carts["velocity"] += 2
    for _ in range(100):
        assert data_equivalence(calm.step(0)[0], shaken.step(0)[0], exact=True)


def test_only_the_cart_has_a_monitor_and_it_reads_the_error_in_noise():
    assert "monitor" not in gym.make(TRACK).observation_space.spaces
    envs = gym.make_vec(CART, 20_000)
    envs.reset(seed=100)
    for _ in range(2):
        obs, *_ = envs.step(np.zeros(20_000))
    assert obs["monitor"].var() == pytest.approx((2 * 0.05**2 + 0.1**2) / 0.1**2 + 1, rel=0.04)


@pytest.mark.parametrize(
    ("task", "name", "value"),
    [
        (CART, "goal", 0.2),
        (CART, "hazard", 20),
        (CART, "failure", 12),
        (CART, "tolerance", -1),
        (CART, "velocity_noise", -1),
        (CART, "monitor_noise", 0),
        (TRACK, "roughness", []),
        (TRACK, "roughness", 0.1),
        (TRACK, "roughness", [0.1, 0]),
        (TRACK, "reset_fraction", -1),
    ],
)
def test_impossible_settings_are_refused_by_name(task, name, value):
    with pytest.raises(sensegym.SenseGymError, match=name):
        gym.make(task, **{name: value})
