"""A cart on a mapped track of many hazards and changing roughness."""

from collections.abc import Sequence

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.draws import uniform
from sensegym.errors import SenseGymError, check_positive
from sensegym.tasks.cart import Cart

_GAP, _ROUGHNESS = 2, 3  # The dynamics use the channels before these.
SHORTEST_GAP, LONGEST_GAP = 15.0, 45.0
ZONE_LENGTH = 5.0
CUE_STEPS = 14


@kernel
def _lay_out(
    rows: np.ndarray, seeds: np.ndarray, sites: np.ndarray, roads: np.ndarray, levels: np.ndarray
) -> None:
    for index, row in enumerate(rows):
        position = 0.0
        for site in range(sites.shape[1] - 1):
            position += SHORTEST_GAP + (LONGEST_GAP - SHORTEST_GAP) * uniform(seeds[index], site, _GAP)
            sites[row, site].position = position
        for stretch in range(roads.shape[1]):
            roads[row, stretch] = levels[int(len(levels) * uniform(seeds[index], stretch, _ROUGHNESS))]


class HazardTrack(Cart):
    """A cart cruises past hazards, on a road whose roughness changes. Each episode has a new, known map.

    The cart starts at position 0 and speed 1, and moves by `p' = p + v + noise` and `v' = v + u + noise`. Its
    controller acts on the belief, and holds the speed at 1 with `u` between -0.5 and 0.5. The error is the
    position's. Each stretch of length 40 has its own roughness, the standard deviation of both noises there.

    Hazards lie 15 to 45 apart, and each has a zone of length 5 before it. A hazard's *lead time* is the last
    step from which full braking would stop short of it, minus the step of the first sense at or past the
    zone's start. If no such sense comes, the episode's end stands in for it. The cart never really brakes.

    Over the hazards passed, the outcome `lead_time` is the mean lead time, and `timely` is the share above 0.
    A zone leaves about 2.5 steps for a timely sense. Ranks go by weighted ICV, which rewards sensing on rough
    road instead. The task is our own, and the study `lead-time` holds it against the paper's conditions.

    | Key | Meaning |
    |---|---|
    | `belief`, `prediction` | Position and speed. |
    | `action` | The control `u`. |
    | `cue` | The error's standard deviation after 14 coasting steps, by the map, in tolerances. |
    | `variance` | The model's variance of the coming step's error, in tolerances squared. |
    | `zone` | The distance from the predicted position to the first zone that no sense reached, or 10,000. |
    | `road` | The roughness at the predicted position, that of the next stretch, and the distance to it. |

    Args:
        roughness: Each stretch draws one of these.
        tolerance: The distance above which a step is a violation.
        reset_fraction: The share of the error that a sense leaves in the belief. The controller and the model
            carry on from that belief, and `residual` is still the whole error.
        episode_steps: The length of an episode, counting the reset.
    """

    own_key = "road"
    drawn_length = 60.0

    def __init__(
        self,
        num_envs: int,
        roughness: Sequence[float] = (0.01, 0.01, 0.035, 0.035, 0.12),
        tolerance: float = 2.5,
        reset_fraction: float = 0.0,
        episode_steps: int = 1000,
    ) -> None:
        if np.ndim(roughness) != 1 or not len(roughness):
            raise SenseGymError(f"roughness must be a list of positive numbers, got {roughness!r}")
        self.levels = np.array([check_positive("roughness", level) for level in roughness])
        super().__init__(
            num_envs,
            tolerance,
            reset_fraction,
            episode_steps,
            position_noise=1.0,
            velocity_noise=1.0,
            cruise=1.0,
            cruise_gain=0.5,
            zone_length=ZONE_LENGTH,
            cue_steps=CUE_STEPS,
        )

    def site_count(self) -> int:
        return int(self.episode_steps / SHORTEST_GAP) + 1

    def lay_out(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        _lay_out(rows, seeds, self.sites, self.roads, self.levels)
