import gymnasium as gym
import numpy as np
import pytest


class Walk(gym.Env):
    """A noisy point to be held near 0. It falls off beyond `edge`, and with `goal` that is a success."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, edge=np.inf, goal=False, form="box"):
        self.edge, self.goal, self.form = edge, goal, form
        position, image = (
            gym.spaces.Box(-np.inf, np.inf, (1,), float),
            gym.spaces.Box(0, 255, (2, 2, 1), np.uint8),
        )
        self.observation_space = {
            "box": position,
            "dict": gym.spaces.Dict(x=position, image=image),
            "image": image,
        }[form]

    def observe(self):
        image = np.full((2, 2, 1), np.clip(128 + 20 * self.x, 0, 255), np.uint8)
        return {"box": np.array([self.x]), "dict": {"x": np.array([self.x]), "image": image}, "image": image}[
            self.form
        ]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(0, 0.1)
        return self.observe(), {}

    def step(self, action):
        self.x += float(action[0]) + self.np_random.normal(0, 0.3)
        fell = abs(self.x) > self.edge
        info = {"offset": abs(self.x)} | ({"is_success": True} if fell and self.goal else {})
        return self.observe(), -abs(self.x), bool(fell), False, info

    def render(self):
        return np.full((30, 60, 3), 200, np.uint8)


gym.register("Test/Walk-v0", Walk, max_episode_steps=30)


@pytest.fixture
def walk():
    return Walk
