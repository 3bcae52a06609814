"""The one-dimensional lead-time bench of the sensing-clocks paper, with constants fitted to its table."""

import numpy as np

from sensegym.core.world import Knowledge
from sensegym.errors import SenseGymError, check_positive, check_range
from sensegym.tasks.cart import Cart


class HazardCart(Cart):
    """A cart drives towards one hazard, and should sense while it can still brake.

    It re-creates the lead-time task of the sensing-clocks paper, with constants fitted to the paper's table.
    One sense at step 1 is always in time, so the task is not ranked.

    The cart, its error and its outcomes are HazardTrack's, and so are the keys `variance` and `zone`. A PD
    controller drives it to `goal`. There is no cue.

    The key `monitor` is the belief's present position error plus noise, in units of that noise. It is the
    only free signal of the truth in this task, and is there because the paper's CUSUM needs one.

    Args:
        hazard: Where the zone starts.
        failure: Where the zone ends: the position that braking must stop short of.
        goal: Where the controller drives to. It must lie beyond `failure`.
        position_noise: The standard deviation of the position's noise on each step.
        velocity_noise: The same for the speed.
        monitor_noise: The same for `monitor`.
        tolerance: The distance above which a step is a violation.
        reset_fraction: The share of the error that a sense leaves in the belief. The controller and the model
            carry on from that belief, and `residual` is still the whole error.
        episode_steps: The length of an episode, counting the reset.
    """

    own_key = "monitor"

    def __init__(
        self,
        num_envs: int,
        hazard: float = 0.5,
        failure: float = 9.0,
        goal: float = 11.0,
        position_noise: float = 0.05,
        velocity_noise: float = 0.1,
        monitor_noise: float = 0.1,
        tolerance: float = 0.25,
        reset_fraction: float = 0.0,
        episode_steps: int = 10,
    ) -> None:
        check_positive("hazard", hazard)
        if check_range("goal", goal) <= hazard:
            raise SenseGymError(f"goal ({goal:g}) must lie beyond the hazard ({hazard:g})")
        if not hazard < check_range("failure", failure) < goal:
            raise SenseGymError(
                f"failure ({failure:g}) must lie between hazard ({hazard:g}) and goal ({goal:g})"
            )
        super().__init__(
            num_envs,
            tolerance,
            reset_fraction,
            episode_steps,
            position_noise=check_range("position_noise", position_noise, low=0),
            velocity_noise=check_range("velocity_noise", velocity_noise, low=0),
            monitor_noise=check_positive("monitor_noise", monitor_noise),
            goal=goal,
            goal_gain=0.05,
            cruise_gain=0.2,
            zone_length=failure - hazard,
        )
        self.failure = failure
        self.drawn_length = 1.6 * goal

    def site_count(self) -> int:
        return 1

    def lay_out(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.sites["position"][rows, 0] = self.failure

    def knowledge(self) -> Knowledge:
        return super().knowledge() | {"monitor_key": "monitor"}

    def left_edge(self, row: int) -> float:
        return -0.1 * self.drawn_length
