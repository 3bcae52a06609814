import logging
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from scipy.special import ndtri

import sensegym
from sensegym.core.compiled import COMPILING
from sensegym.core.draws import fill_uniform
from sensegym.core.registry import make_world

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Which test meets an empty cache first is a matter of chance.
logging.getLogger("sensegym").addFilter(lambda record: record.msg != COMPILING)

REAL_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def real_data():
    """The folder of other people's recordings, which this repository does not redistribute."""
    if not REAL_DATA.is_dir():
        pytest.skip("the third-party recordings are not in ../shared/data")
    return REAL_DATA


class Process(sensegym.World):
    """A scalar error e' = keep * e + noise, seen through white `jitter`; a sense zeroes it.

    With `spread`, each sense draws the noise's scale afresh, and gives it away as the cue.
    """

    def __init__(self, num_envs, keep=1.0, noise=0.2, jitter=0.0, spread=0.0, steps=100):
        super().__init__(num_envs)
        self.keep, self.noise, self.jitter, self.spread, self.episode_steps = (
            keep,
            noise,
            jitter,
            spread,
            steps,
        )
        self.expose("belief", (1,))
        self.expose("prediction", (1,))
        self.seeds, self.steps = np.zeros((2, num_envs), np.int64)
        self.error, self.scale = np.zeros((2, num_envs))

    def normal(self, channel):
        draws = np.empty(self.num_envs)
        fill_uniform(draws, self.seeds, self.steps, channel)
        return ndtri(draws)

    def sense(self, rows):
        self.error[rows] = 0
        self.scale[rows] = self.noise * np.exp(self.spread * self.normal(2)[rows])
        self.report["cue"] = self.report["travel"] = self.scale

    def reset(self, rows, seeds):
        self.seeds[rows], self.steps[rows] = seeds, 0
        self.sense(rows)

    def step(self, sense):
        self.steps += 1
        self.error = self.keep * self.error + self.scale * self.normal(0)
        self.report["miss"] = self.report["residual"] = abs(self.error + self.jitter * self.normal(1))
        self.sense(sense)


sensegym.register_task("Test/Process-v0", Process)


@pytest.fixture
def odometer():
    class Odometer(sensegym.Scheduler):
        def urgency(self, obs):
            return obs["motion"][:, 0] + 0.04 * obs["age"][:, 0]

    return Odometer


@pytest.fixture
def limit_episode_steps(monkeypatch):
    """A function that shortens the fixed-length episodes of every task that is then scored or calibrated."""

    def set_limit(max_steps):
        def make_short_world(*arguments, **settings):
            world = make_world(*arguments, **settings)
            if world.episode_steps:
                world.episode_steps = min(world.episode_steps, max_steps)
            return world

        monkeypatch.setattr("sensegym.evaluation.env_runner.make_world", make_short_world)

    return set_limit


@pytest.fixture(scope="session")
def task_settings(tmp_path_factory):
    """The settings that a task cannot be built without."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("traces") / "walks.npz"
    ends = np.cumsum(rng.integers(25, 60, 160))
    steps = ends[-1]
    errors = np.abs(rng.normal(size=(steps, 16)).cumsum(axis=1))
    signals = {
        "travel": rng.random((steps, 1)),
        "cue": rng.random(steps),
        "belief": rng.normal(size=(steps, 2)),
    }
    sensegym.Traces(ends, errors, tolerance=4, **signals).save(path)
    return lambda task: {"path": str(path)} if task == "SenseGym/Trace-Coast-v0" else {}
