import numpy as np
import pytest

import sensegym
from sensegym.core.draws import fill_uniform


class Wearing(sensegym.World):
    """The error grows by a random step, whose hidden scale lasts for the episode unless it is `redrawn`.

    Then each sense draws it afresh, and only `uncertainty` tells of it.
    """

    episode_steps = 150

    def __init__(self, num_envs, redrawn=False):
        super().__init__(num_envs)
        self.redrawn = redrawn
        for key in ("belief", "prediction", *["uncertainty"] * redrawn):
            self.expose(key, (1,))
        self.seeds, self.steps = np.zeros((2, num_envs), np.int64)
        self.error, self.scale = np.zeros((2, num_envs))

    def uniform(self, channel):
        draws = np.empty(self.num_envs)
        fill_uniform(draws, self.seeds, self.steps, channel)
        return draws

    def draw_scale(self, rows):
        self.scale[rows] = 0.06 * 6 ** self.uniform(1)[rows]
        if self.redrawn:
            self.arrays["uncertainty"][:, 0] = self.scale

    def reset(self, rows, seeds):
        self.seeds[rows], self.steps[rows], self.error[rows] = seeds, 0, 0
        self.draw_scale(rows)

    def step(self, sense):
        self.steps += 1
        self.error += self.scale * 3 * self.uniform(0) ** 2
        self.report["miss"] = self.report["residual"] = self.error
        self.error[sense] = 0
        self.draw_scale(sense & self.redrawn)


sensegym.register_task("Test/Wearing-v0", Wearing)


@pytest.fixture
def share_of_uniform():
    """A scheduler's weighted ICV on `Wearing`, over that of `uniform`."""

    def share(name, **settings):
        both = sensegym.compare(
            [name, "uniform"], "Test/Wearing-v0", 0.25, episodes=200, seed=101, env_kwargs=settings
        )
        return both[name].weighted_icv / both["uniform"].weighted_icv

    return share
