import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from sensegym.core.lazy_observation import LazyObservation
from sensegym.models.layout import compute_euclidean_distance
from sensegym.wrappers import Coast, WithController

torch = pytest.importorskip("torch")

WIDTH, STEP_COUNT = 6000, 12


class Wide(torch.nn.Module):
    batched = True

    def encode(self, observations):
        return observations.repeat(1, WIDTH // 3)

    def predict(self, latents, actions):
        return latents + 0.01 * actions


class InPlace(Wide):
    def predict(self, latents, actions):
        latents += 0.01 * actions
        return latents


class Brake(torch.nn.Module):
    def forward(self, latents):
        return -latents[..., 2:3]


class ReadsBelief(sensegym.Scheduler):
    threshold = 3.5

    def urgency(self, obs):
        assert isinstance(obs, dict)
        assert (obs["belief"].shape[1:], obs["belief"].dtype) == ((WIDTH,), np.float32)
        return obs["age"][:, 0]


def make_task(model):
    return sensegym.make_task("Pendulum-v1", model, Brake(), 20.0, max_episode_steps=STEP_COUNT)


class CountingMode(torch.overrides.TorchFunctionMode):
    """Counts the copies of wide tensors: to the host, and on the device."""

    def __init__(self):
        super().__init__()
        self.counts = {"host": 0, "device": 0}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in ("numpy", "cpu", "tolist", "__array__", "clone") and args[0].numel() > WIDTH:
            self.counts["device" if name == "clone" else "host"] += 1
        return function(*args, **kwargs or {})


def count_copies_per_step(scheduler):
    counts = []
    for step_count in (STEP_COUNT, 2 * STEP_COUNT):
        task = sensegym.make_task("Pendulum-v1", Wide(), Brake(), 20.0, max_episode_steps=step_count)
        with CountingMode() as mode:
            sensegym.evaluate(scheduler, task, episodes=4, watchdog=False)
        counts.append(mode.counts)
    return {name: (counts[1][name] - counts[0][name]) / STEP_COUNT for name in counts[0]}


def test_a_wide_state_is_copied_only_for_a_scheduler_that_reads_it():
    assert count_copies_per_step(sensegym.Clock(3)) == {"host": 0, "device": 0}
    assert count_copies_per_step(ReadsBelief) == {"host": 1, "device": 0}


def test_every_route_and_a_model_that_works_in_place_score_alike():
    def make_env():
        env = Coast(gym.make("Pendulum-v1", max_episode_steps=STEP_COUNT), Wide(), tolerance=20.0)
        return WithController(env, lambda latent: -latent[2:3])

    envs = make_task(Wide()), make_task(InPlace()), make_env
    first, *others = (sensegym.evaluate(ReadsBelief, env, episodes=6).violated_time for env in envs)
    assert 0 < first < 1
    assert others == [first, first]


def test_a_gymnasium_env_returns_a_plain_dict_of_the_current_values():
    env = gym.make(make_task(Wide()))
    before, _ = env.reset(seed=0)
    after, *_ = env.step(0)
    assert type(after) is dict
    assert np.array_equal(after["belief"], before["prediction"])
    assert after["prediction"] == pytest.approx(after["belief"] + 0.01 * after["action"], abs=1e-6)


def test_a_later_change_in_place_is_refused():
    class Late(Wide):
        def predict(self, latents, actions):
            if len(latents) == 3 and (latents[:, 0] ** 2 + latents[:, 1] ** 2 - 1).abs().max() > 1e-3:
                return latents.add_(0.01 * actions)
            return super().predict(latents, actions)

    with pytest.raises(sensegym.SenseGymError, match="changed a tensor of its arguments in place"):
        sensegym.evaluate(sensegym.Clock(3), make_task(Late()), episodes=3)


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        lambda obs: {**obs},
        lambda obs: {} | obs,
        lambda obs: obs | {},
        lambda obs: dict(obs.items()),
        lambda obs: dict(zip(obs.keys(), obs.values(), strict=True)),
        lambda obs: {key: obs.get(key) for key in obs},
        lambda obs: {key: obs.pop(key) for key in list(obs)},
        copy.deepcopy,
        lambda obs: pickle.loads(pickle.dumps(obs)),
    ],
)
def test_a_lazy_observation_reads_as_a_dict(convert):
    assert convert(LazyObservation(age=1, belief=lambda: 2)) == {"age": 1, "belief": 2}
    assert (LazyObservation(belief=lambda: 2) != {"belief": 2}) is False


def test_tensors_in_float64_keep_their_precision():
    first = torch.full((1, 2), 5e6, dtype=torch.float64)
    assert compute_euclidean_distance(first, first + torch.tensor([0.03, 0.04])) == pytest.approx([0.05])
