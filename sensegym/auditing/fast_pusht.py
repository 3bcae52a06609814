"""gym-pusht without the work that the audit does not use. States, frames and successes are identical."""

from functools import cache
from typing import Any

import numpy as np

from sensegym.core.world import Observation
from sensegym.pusht.geometry import GOAL, SUCCESS_COVERAGE
from sensegym.pusht.real import import_gym_pusht
from sensegym.pusht.simulator import coverage
from sensegym.worldmodel.table import Table

# Pixels. With its origin further than this from the goal's, the T covers far less than success needs.
NEAR_GOAL = 12.0


@cache
def _define_env_class() -> type:
    """Return the subclass of gym-pusht's env. It is defined on first use, since gym-pusht is optional."""
    base_class: Any = import_gym_pusht().PushTEnv
    import cv2
    from gym_pusht.envs.pymunk_override import DrawOptions

    empty_env = base_class()
    empty_env.reset(seed=0)
    empty_env.space.remove(*empty_env.space.shapes)
    background = empty_env._draw()  # The floor and the goal.
    draw_options = DrawOptions(background.copy())

    class FastPushTEnv(base_class):
        """While `skip_observations` is set, `reset` and `step` return None as the observation."""

        skip_observations = False

        def step(self, action: np.ndarray) -> Any:
            # The controller computes the same values on pymunk's vectors as on arrays, and is faster.
            return super().step(type(self.agent.position)(*map(float, action)))

        def get_obs(self) -> Any:
            return None if self.skip_observations else super().get_obs()

        def _get_coverage(self) -> float:
            """Return the exact coverage where it could be a success, and 0 elsewhere."""
            is_near_goal = abs(self.block.position - GOAL[:2]) < NEAR_GOAL
            if is_near_goal and coverage((*self.block.position, self.block.angle)) > SUCCESS_COVERAGE - 1e-6:
                return super()._get_coverage()
            return 0.0

        def _draw(self) -> Any:
            draw_options.surface.blit(background, (0, 0))
            self.space.debug_draw(draw_options)
            return draw_options.surface

        def _get_img(self, screen: Any, width: int, height: int, render_action: bool = False) -> np.ndarray:
            """Resize the screen's buffer directly, without a transposed copy."""
            shape = screen.get_height(), screen.get_width(), 4
            pixels = np.frombuffer(screen.get_buffer(), np.uint8).reshape(shape)
            channels = [shift // 8 for shift in screen.get_shifts()[:3]]
            return cv2.resize(pixels, (width, height)).take(channels, axis=2)

    return FastPushTEnv


class FastTable(Table):
    def _make_env(self, obs_type: str) -> Any:
        return _define_env_class()(obs_type=obs_type)

    def replay(self, seed: int, actions: np.ndarray) -> Observation:
        """Return the observation after `actions`. Earlier frames and contacts are skipped."""
        env = self.env
        env.skip_observations = True
        try:
            self.reset(seed)
            env.collision_handeler.post_solve = lambda *_: None
            for action in actions:
                env.step(action)
        finally:
            env.skip_observations = False
        env.collision_handeler.post_solve = self._on_contact
        return self._read(env.get_obs(), env._get_info())
