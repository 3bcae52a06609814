import numpy as np
import pytest

import sensegym
from sensegym.evaluation.check import check_scheduler
from sensegym.scheduling.registry import shipped_schedulers

TASK = {"env": "SenseGym/Switch-Coast-v0", "env_kwargs": {"episode_steps": 60}}


def scheduler(**methods):
    return type("Mine", (sensegym.Scheduler,), methods)


def age(obs):
    return obs["age"][:, 0]


def accumulate(self, obs):
    self.total = self.total + obs["cue"][:, 0]
    return self.total


def careful_reset(self, mask):
    if mask.all():
        self.total = np.zeros(len(mask))
    self.total[mask] = 0


def add_in_place(self, obs):
    urgency = obs["motion"][:, 0]
    urgency += 1
    return urgency


FAULTS = {
    "column": ({"urgency": lambda self, obs: obs["age"]}, r"shape \(7,\).*\[:, 0\]"),
    "scalar": ({"urgency": lambda self, obs: 1.0}, "one number per row"),
    "no urgency": ({}, "must define urgency"),
    "late nan": (
        {"urgency": lambda self, obs: np.where(obs["step"][:, 0] > 50, np.nan, 1)},
        "finite.*step 51",
    ),
    "infinity": ({"urgency": lambda self, obs: age(obs) * np.inf}, "finite"),
    "unseeded": (
        {"urgency": lambda self, obs: np.random.default_rng().random(len(age(obs)))},
        r"not repeatable.*self.random\(\)",
    ),
    "one generator for all batches": (
        {
            "__init__": lambda self: setattr(self, "generator", np.random.default_rng(0)),
            "urgency": lambda self, obs: self.generator.random(len(age(obs))),
        },
        "not repeatable",
    ),
    "unseeded fit": (
        {
            "fit": lambda self, budget, data: setattr(self, "gain", np.random.default_rng().random()),
            "urgency": lambda self, obs: self.gain * age(obs),
        },
        "fitted again.*seed each generator",
    ),
    "writes": ({"urgency": add_in_place}, "writes to the observation's 'motion'.*copy"),
    "removes a key": (
        {"urgency": lambda self, obs: obs.pop("cue")[:, 0]},
        "writes to the observation's 'cue'",
    ),
    "batch mean": ({"urgency": lambda self, obs: age(obs) / age(obs).mean()}, "other episodes.*axis=1"),
    "neighbour": ({"urgency": lambda self, obs: np.roll(age(obs), 1)}, "other episodes"),
    "row number": ({"urgency": lambda self, obs: np.arange(len(age(obs)))}, "its place"),
    "never forgets": ({"total": 0.0, "urgency": accumulate}, r"remembers.*memory\[mask\] = 0"),
    "forgets too much": (
        {"reset": lambda self, mask: setattr(self, "total", np.zeros(len(mask))), "urgency": accumulate},
        "disturbs the other episodes",
    ),
    "raises": ({"urgency": lambda self, obs: obs["speed"]}, r"raised KeyError at test_check.py:\d+.*'speed'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named_with_its_remedy(fault):
    methods, message = FAULTS[fault]
    with pytest.raises(sensegym.SenseGymError, match=f"'Mine' fails the check.*{message}"):
        check_scheduler(scheduler(**methods), **TASK)


def test_memory_draws_and_float32_networks_pass():
    generator = np.random.default_rng(0)
    first, second = (generator.normal(size=shape).astype(np.float32) for shape in [(3, 64), 64])

    def urgency(self, obs):
        inputs = np.hstack([obs["age"], obs["cue"], obs["residual"]])
        return np.tanh(inputs @ first) @ second + accumulate(self, obs) * self.random()

    assert check_scheduler(scheduler(urgency=urgency, reset=careful_reset), **TASK) is None


def test_an_instance_is_left_unfitted():
    instance = sensegym.make_scheduler("conformal")
    check_scheduler(instance, **TASK)
    assert vars(instance) == vars(sensegym.make_scheduler("conformal"))


@pytest.mark.parametrize("name", shipped_schedulers())
def test_every_shipped_scheduler_passes(name):
    assert check_scheduler(name) is None
