"""A model means the same wherever it is given."""

import collections
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sensegym
from sensegym.models.model import load_model
from sensegym.wrappers import Chunked, Coast, WithController, WithScheduler, vector

STEPS, SENSED_AT = 12, 3
TORQUE = np.array([0.7], np.float32)
GAINS = np.array([0.01, -0.02, 0.15])


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=STEPS)


def by_row(belief, action):
    return np.array(
        [belief[0] + 0.01 * action[0], belief[1] - 0.02 * action[0], belief[2] + 0.15 * action[0]]
    )


def by_batch(beliefs, actions):
    return beliefs + actions[:, :1] * GAINS


by_batch.batched = True


class Flagged:
    batched = True
    predict = staticmethod(by_batch)


class Stretched:
    predict = staticmethod(by_row)

    def distance(self, belief, truth):
        return 100 * abs(belief[2] - truth[2])


class Doubled:
    def encode(self, observation):
        return 2 * observation

    def predict(self, latent, action):
        return 2 * by_row(latent / 2, action)

    def decode(self, latent):
        return latent / 2


class Network(torch.nn.Module):
    """Left in training mode, and in double precision."""

    batched = True

    def __init__(self):
        super().__init__()
        self.gain, self.dropout = torch.nn.Linear(1, 3, bias=False).double(), torch.nn.Dropout()
        self.gain.weight.data = torch.tensor(GAINS[:, None])

    def forward(self, belief, action):
        return belief + self.dropout(self.gain(torch.cat([action[:, :1]], dim=1)))


def straight(truths, age):
    return np.linalg.norm(truths[SENSED_AT] + age * 0.7 * GAINS - truths[SENSED_AT + age])


def extrapolated(truths, age):
    now, before = truths[SENSED_AT], truths[SENSED_AT - 1]
    return np.linalg.norm(now + age * (now - before) - truths[SENSED_AT + age])


def pair(scale):
    return [lambda belief, action, sign=sign: by_row(belief, action * (1 + sign * scale)) for sign in (1, -1)]


# Each model, and its error at an age from the true observations.
MODELS = {
    "function of a row": (by_row, straight),
    "function of a batch": (by_batch, straight),
    "flagged class": (Flagged, straight),
    "torch": (Network(), straight),
    "ensemble": (sensegym.Ensemble(pair(0.5)), straight),
    "latent": (Doubled(), lambda truths, age: 2 * straight(truths, age)),
    "own distance": (
        Stretched(),
        lambda truths, age: 100 * abs(truths[SENSED_AT, 2] + age * 0.105 - truths[SENSED_AT + age, 2]),
    ),
    "hold": ("hold", lambda truths, age: np.linalg.norm(truths[SENSED_AT] - truths[SENSED_AT + age])),
    "velocity": ("velocity", extrapolated),
    "file": ("model.py", straight),
    "file with an object": ("holder.py", straight),
}


@pytest.fixture(params=MODELS)
def case(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (
        f"import numpy\ndef {{}}(belief, action): return belief + numpy.outer(action, {GAINS.tolist()})[0]"
    )
    (tmp_path / "model.py").write_text(source.format("predict"))
    (tmp_path / "holder.py").write_text(source.format("model"))
    model, error = MODELS[request.param]
    env = pendulum()
    truths = np.array([env.reset(seed=0)[0], *(env.step(TORQUE)[0] for _ in range(STEPS))], float)
    return model, pytest.approx([error(truths, age) for age in range(1, 6)], rel=1e-4, abs=1e-5)


def test_in_coast(case):
    model, expected = case
    env = Coast(pendulum(), model, reveal=True)
    env.reset(seed=0)
    infos = [env.step(np.append(TORQUE, step == SENSED_AT))[4] for step in range(1, SENSED_AT + 6)]
    assert [info["error"] for info in infos[SENSED_AT:]] == expected


def test_in_traces(case):
    model, expected = case
    traces = sensegym.record_traces(model, pendulum(), episodes=1, policy=lambda _: TORQUE)
    assert traces.errors[SENSED_AT + 1 - traces.about["history"], :5].tolist() == expected


def test_in_certify(case):
    model, _ = case
    traces = sensegym.record_traces(model, pendulum(), episodes=40, policy=lambda _: TORQUE)
    env, episodes = pendulum(), []
    for seed in range(40):
        truths = [env.reset(seed=seed)[0], *(env.step(TORQUE)[0] for _ in range(STEPS))]
        episodes.append((np.array(truths), np.tile(TORQUE, (STEPS, 1))))
    tolerance = float(np.quantile(traces.errors[:, 2], 0.99))
    assert (
        sensegym.certify(episodes, tolerance, model=model).deadline
        == sensegym.certify(traces, tolerance).deadline
        > 0
    )


@given(st.floats(0, 2), st.floats(0.1, 10))
def test_an_ensembles_uncertainty_is_its_spread_for_the_coming_step_in_tolerances(scale, tolerance):
    env = WithController(
        Coast(pendulum(), sensegym.Ensemble(pair(scale)), tolerance=tolerance), lambda _: TORQUE
    )
    spreads = [env.reset(seed=0)[0], env.step(0)[0], env.step(0)[0], env.step(1)[0]]
    unit = 0.7 * scale * np.linalg.norm(GAINS) / tolerance
    assert [obs["uncertainty"][0] for obs in spreads] == pytest.approx(
        np.array([1, 2, 3, 1]) * unit, abs=1e-5
    )


def test_a_models_own_uncertainty_reaches_the_scheduler_only_once_the_control_is_known():
    class Unsure(Stretched):
        def uncertainty(self, belief):
            return abs(belief[2])

    coast = Coast(pendulum(), Unsure(), tolerance=2)
    assert "uncertainty" not in coast.reset(seed=0)[0]
    obs, _ = WithController(coast, lambda _: TORQUE).reset(seed=0)
    assert obs["uncertainty"][0] == pytest.approx(abs(obs["prediction"][2]) / 2)


def test_a_torch_module_is_left_as_it_was_and_gets_tensors_on_its_own_device():
    class Elsewhere(torch.nn.Linear):
        def forward(self, belief, action):
            assert (belief.device.type, self.training, torch.is_grad_enabled()) == ("meta", False, False)
            return torch.ones(3)

    module = Elsewhere(3, 3, device="meta")
    assert load_model(module).predict(np.zeros((1, 3)), TORQUE[None]).tolist() == [[1, 1, 1]]
    assert module.training


def test_only_code_that_is_declared_batched_gets_a_batch():
    shapes = set()

    def predict(belief, action):
        shapes.add(belief.shape)
        return belief

    def measure(belief, truth):
        shapes.add(belief.shape)
        return np.abs(belief - truth).sum(axis=-1)

    def read_cue(observation):
        shapes.add(observation.shape)
        return observation[..., 0]

    def list_shapes():
        shapes.clear()
        sensegym.make_task(
            "Pendulum-v1", predict, lambda beliefs: beliefs[:, :1], distance=measure, cue=read_cue
        )
        return shapes

    assert list_shapes() == {(3,)}
    predict.batched = measure.batched = read_cue.batched = True
    assert list_shapes() == {(7, 3)}


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([by_row], "at least two"),
        ([by_row, "velocity"], "same history"),
        ([by_row, 3], "got 3"),
        ([by_row, Stretched], "different distances"),
    ],
)
def test_a_bad_ensemble_is_named(members, cause):
    with pytest.raises(sensegym.SenseGymError, match=cause):
        Coast(pendulum(), sensegym.Ensemble(members))


def test_a_certificates_clock_is_a_policy():
    clock = sensegym.Clock(3)
    ticks = [clock.tick() for _ in range(STEPS + 1)]
    env = WithScheduler(Coast(pendulum()), clock)
    assert [env.reset(seed=0)[1]["sensed"], *(env.step(TORQUE)[4]["sensed"] for _ in range(STEPS))] == ticks
    result = sensegym.evaluate(clock, "Test/Process-v0", episodes=50)
    assert (
        result.weighted_icv == sensegym.evaluate("uniform", "Test/Process-v0", 0.25, episodes=50).weighted_icv
    )
    assert (result.budget, result.longest_coast) == (0.25, 3)


class Stacking:
    """Reads a velocity off the frame that it met before."""

    def __init__(self):
        self.frames = collections.deque(maxlen=2)

    def encode(self, observation):
        self.frames.append(observation)
        return np.concatenate([observation, observation - self.frames[0]], axis=-1)

    def predict(self, latent, action):
        return np.concatenate([latent[..., :3] + latent[..., 3:], latent[..., 3:]], axis=-1)


class Smoothing:
    mean = 0.0

    def predict(self, belief, action):
        self.mean = 0.9 * self.mean + 0.1 * belief
        return self.mean


FRAMES = []


class GlobalFrames:
    """Its encoder would pass unpaid observations to `predict`."""

    def encode(self, observation):
        FRAMES.append(observation)
        return observation

    def predict(self, belief, action):
        return FRAMES[-1]


class MemoryAcrossMembers:
    batched, hidden = True, 0.0

    def encode(self, observation):
        return observation + self.hidden

    def predict(self, belief, action):
        self.hidden = belief.mean()
        return belief


class LastAction:
    action = None

    def predict(self, belief, action):
        previous, self.action = self.action, action
        return belief if previous is None else belief + previous


class OwnGenerator:
    generator = np.random.default_rng(0)

    def predict(self, belief, action):
        return belief + self.generator.normal(size=3)


def step_once(env):
    env.reset(seed=0)
    env.step(env.action_space.sample())


ROUTES = {
    "Coast": lambda model: step_once(Coast(pendulum(), model, tolerance=1)),
    "vector.Coast": lambda model: step_once(vector.Coast(gym.make_vec("Pendulum-v1", 2), model)),
    "Chunked": lambda model: step_once(Chunked(pendulum(), lambda obs: np.zeros((3, 1)), model)),
    "make_task": lambda model: sensegym.make_task("Pendulum-v1", model, lambda beliefs: beliefs[:, :1]),
    "record_traces": lambda model: sensegym.record_traces(model, pendulum(), episodes=2),
    "certify": lambda model: sensegym.certify(
        [(rows, rows[:, :1]) for rows in np.random.default_rng(0).random((4, 9, 3))], 1.0, model=model
    ),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "model", [Stacking, Smoothing, GlobalFrames, MemoryAcrossMembers, LastAction, OwnGenerator]
)
def test_a_model_that_depends_on_earlier_calls_is_refused(model, route):
    with pytest.raises(sensegym.SenseGymError, match=r"earlier calls.*update_state"):
        ROUTES[route](model)


def test_an_ensembles_members_are_checked_too():
    with pytest.raises(sensegym.SenseGymError, match="update_state"):
        ROUTES["Coast"](sensegym.Ensemble([by_row, Smoothing]))


def test_a_model_may_sample_from_the_global_generators():
    first, again = (
        sensegym.record_traces(lambda belief, action: belief + random.random(), pendulum(), episodes=2).errors
        for _ in range(2)
    )
    assert first.any()
    assert np.array_equal(first, again)


@pytest.mark.parametrize("route", ROUTES)
def test_a_compiled_module_runs_on_every_route(route):
    class Shrink(torch.nn.Module):
        def forward(self, belief, action):
            calls.append(type(belief))
            return 0.9 * belief

    calls = []
    with torch.compiler.set_stance("force_eager"):
        ROUTES[route](torch.compile(Shrink()))
    assert set(calls) == {torch.Tensor}


def test_a_torch_module_may_be_in_bfloat16():
    found = load_model(Network().to(torch.bfloat16)).predict(np.zeros((40, 3)), np.ones((40, 1)))
    assert found == pytest.approx(np.tile(GAINS, (40, 1)), rel=0.01)


def test_a_torch_module_gets_tensors_even_if_arrays_would_run():
    class Tiling(torch.nn.Module):
        def forward(self, belief, action):
            return belief + action.repeat(2)

    assert load_model(Tiling()).predict(np.zeros((1, 4)), np.array([[1.0, 2.0]])).tolist() == [[1, 2, 1, 2]]
