"""Real gym-pusht, on pymunk. It is an optional install, and is imported on first use."""

import importlib
import math
from types import ModuleType
from typing import Any

import numpy as np

from sensegym.errors import MissingDependencyError, format_pip_command
from sensegym.pusht.geometry import CENTRE, rotate

# The dependency group `gym-pusht` of pyproject.toml, which says why it is installed with --no-deps.
GYM_PUSHT_PACKAGES = (
    "gym-pusht==0.1.8",
    "pymunk==6.11.1",
    "cffi",
    "pycparser",
    "pygame-ce",
    "opencv-python-headless",
    "shapely",
)


def import_gym_pusht() -> ModuleType:
    """Import `gym_pusht.envs`, which also registers `gym_pusht/PushT-v0`."""
    try:
        return importlib.import_module("gym_pusht.envs")
    except ImportError as error:
        command = format_pip_command("--no-deps", *GYM_PUSHT_PACKAGES)
        raise MissingDependencyError(
            f"this needs gym-pusht ({error}). Its pymunk needs a C compiler. Install it with: {command}"
        ) from error


class RealPushT:
    """One gym-pusht env that starts exactly where it is told. `settings` go to its constructor."""

    def __init__(self, **settings: Any) -> None:
        self.env = import_gym_pusht().PushTEnv(**settings)

    def reset(self, state: Any, cog: Any = CENTRE) -> Any:
        """Start at rest from a five-number observation, and return gym-pusht's own observation."""
        pusher_x, pusher_y, x, y, angle = map(float, state)
        cog_x, cog_y = self.env.block_cog = tuple(map(float, cog))
        # gym-pusht sets the position first, and then turns the T about its centre of gravity.
        turned_x, turned_y = rotate(math.cos(angle), math.sin(angle), cog_x, cog_y)
        start = [pusher_x, pusher_y, x + turned_x - cog_x, y + turned_y - cog_y, angle]
        return self.env.reset(options={"reset_to_state": start})[0]

    def step(self, target: Any) -> Any:
        return self.env.step(np.asarray(target, np.float64))[0]

    def shift(self, dx: float, dy: float) -> None:
        self.env.block.position += (dx, dy)

    @property
    def pose(self) -> tuple[float, float, float]:
        """The T's x, y and angle, which is not wrapped."""
        return (*self.env.block.position, self.env.block.angle)
