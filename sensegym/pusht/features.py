"""What a scheduler can work out about a pushed T's hidden centre of gravity, from its observations alone.

To first order the coasting error is linear in the centre's offset. The slopes follow from the predicted
motion and the mechanics of a frictionless push, and a Kalman filter learns the offset from each innovation.
"""

import math
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.world import Observation
from sensegym.pusht.contacts import MOMENT
from sensegym.pusht.geometry import CENTRE, inlined, rotate, wrap
from sensegym.pusht.scene import COG_SPREAD

KEYS = ("age", "step", "belief", "prediction", "action", "innovation")
GYRATION = math.sqrt(MOMENT)  # Pixels per radian.
CORNERS = ((60.0, -45.0), (-60.0, -45.0), (15.0, 75.0), (-15.0, 75.0))  # The outer ones, about the centre.
NOISE_VARIANCE, NONLINEAR_SHARE = 1.0, 0.03  # Of an innovation: in px², and per px² of its own size.
STILL = 0.02  # Pixels a step.

MEMORY = np.dtype(
    [
        ("slopes", "f8", (2, 3)),  # The error's (x, y, angle) per pixel of offset along each of the T's axes.
        ("offset", "f8", (2,)),
        ("variance", "f8", (3,)),  # Of the offset: xx, xy, yy.
        ("expected", "f8"),  # The worst corner's expected error in pixels, and its standard deviation.
        ("spread", "f8"),
        ("worst", "f8"),  # The largest expected error since the sense.
        ("surprise", "f8"),  # What the offset left unexplained in the last innovation.
        ("turned", "f8"),
        ("still_steps", "f8"),
    ],
    align=True,
)


@inlined
def _learn(memory: Any, innovation: np.ndarray, cos: float, sin: float) -> None:
    slopes, offset, variance = memory.slopes, memory.offset, memory.variance
    arm_x, arm_y = rotate(cos, sin, *CENTRE)
    turn = float(innovation[2])
    seen = (innovation[0] - turn * arm_y, innovation[1] + turn * arm_x, GYRATION * turn)
    noise = NOISE_VARIANCE + NONLINEAR_SHARE * (seen[0] ** 2 + seen[1] ** 2 + seen[2] ** 2)
    memory.surprise = 0.0
    for axis in range(3):
        scale = GYRATION if axis == 2 else 1.0
        x, y = scale * slopes[0, axis], scale * slopes[1, axis]
        gain_x, gain_y = variance[0] * x + variance[1] * y, variance[1] * x + variance[2] * y
        miss = seen[axis] - x * offset[0] - y * offset[1]
        total = max(x * gain_x + y * gain_y + noise, miss * miss / 4)  # A bump must not drag the estimate.
        offset[0] += gain_x * miss / total
        offset[1] += gain_y * miss / total
        variance[0] -= gain_x * gain_x / total
        variance[1] -= gain_x * gain_y / total
        variance[2] -= gain_y * gain_y / total
        memory.surprise += miss * miss
        slopes[0, axis] = slopes[1, axis] = 0.0
    memory.expected = memory.spread = memory.worst = memory.turned = 0.0


@inlined
def _push(slope: np.ndarray, offset: Any, normal: Any, push: float, turn: float, ahead: float) -> None:
    """Carry one axis's slopes through a push along `normal`. `ahead` is the pusher's place along it."""
    (normal_x, normal_y), arm = normal, MOMENT * turn / push
    inertia = MOMENT + arm * arm
    arm_error = ahead * slope[2] - (slope[0] + offset[0]) * normal_y + (slope[1] + offset[1]) * normal_x
    gap = slope[0] * normal_x + slope[1] * normal_y + arm * slope[2]
    push_error = -(2 * arm * push * arm_error + MOMENT * gap) / inertia
    slope[0] += push_error * normal_x - push * slope[2] * normal_y + turn * offset[1]
    slope[1] += push_error * normal_y + push * slope[2] * normal_x - turn * offset[0]
    slope[2] += (push * (1 - arm * arm / MOMENT) * arm_error - arm * gap) / inertia
    for axis in range(3):
        slope[axis] = min(max(slope[axis], -100.0), 100.0)


@inlined
def _forecast(memory: Any, cos: float, sin: float) -> None:
    slopes, offset, variance = memory.slopes, memory.offset, memory.variance
    expected = spread = 0.0
    for corner in CORNERS:
        x, y = rotate(cos, sin, corner[0], corner[1])
        a, b = slopes[0, 0] - slopes[0, 2] * y, slopes[1, 0] - slopes[1, 2] * y
        c, d = slopes[0, 1] + slopes[0, 2] * x, slopes[1, 1] + slopes[1, 2] * x
        expected = max(expected, (a * offset[0] + b * offset[1]) ** 2 + (c * offset[0] + d * offset[1]) ** 2)
        unsure = (
            variance[0] * (a * a + c * c) + 2 * variance[1] * (a * b + c * d) + variance[2] * (b * b + d * d)
        )
        spread = max(spread, unsure)
    memory.expected, memory.spread = math.sqrt(expected), math.sqrt(spread)


@kernel
def _track(
    out: np.ndarray,
    memories: np.ndarray,
    ages: np.ndarray,
    steps: np.ndarray,
    beliefs: np.ndarray,
    predictions: np.ndarray,
    actions: np.ndarray,
    innovations: np.ndarray,
) -> None:
    """Update each row's memory with one observation, and fill `out`, (features, rows), in pixels."""
    for row in range(len(memories)):
        memory, belief, prediction = memories[row], beliefs[row], predictions[row]
        cos, sin = math.cos(belief[4]), math.sin(belief[4])
        if steps[row, 0] == 1:
            memory.variance[0] = memory.variance[2] = COG_SPREAD**2
        if ages[row, 0] == 1:
            _learn(memory, innovations[row], cos, sin)
        arm_x, arm_y = rotate(cos, sin, *CENTRE)
        from_x, from_y = belief[0] - belief[2] - arm_x, belief[1] - belief[3] - arm_y
        turn = wrap(float(prediction[4] - belief[4]))
        swing_x, swing_y = rotate(-turn * turn / 2, turn, arm_x, arm_y)
        dx, dy = prediction[2] - belief[2] + swing_x, prediction[3] - belief[3] + swing_y
        push, before = math.sqrt(dx * dx + dy * dy), memory.expected
        memory.worst = max(memory.worst, before)
        memory.still_steps = 0 if push > STILL else memory.still_steps + 1
        if push > STILL:
            normal = dx / push, dy / push
            ahead = from_x * normal[0] + from_y * normal[1]
            _push(memory.slopes[0], (cos, sin), normal, push, turn, ahead)
            _push(memory.slopes[1], (-sin, cos), normal, push, turn, ahead)
            memory.turned += abs(turn)
            _forecast(memory, cos, sin)
        x, y = rotate(cos, -sin, from_x, from_y)
        aim_x, aim_y = rotate(cos, -sin, actions[row, 0] - belief[0], actions[row, 1] - belief[1])
        out[0, row], out[1, row], out[2, row], out[3, row] = (
            memory.expected,
            before,
            memory.worst,
            memory.spread,
        )
        out[4, row] = math.sqrt(memory.surprise)
        out[5, row] = math.sqrt(memory.offset[0] ** 2 + memory.offset[1] ** 2)
        out[6, row], out[7, row], out[8, row] = push, GYRATION * abs(turn), GYRATION * memory.turned
        out[9, row] = memory.still_steps
        # The T is its own mirror image.
        out[10, row], out[11, row], out[12, row], out[13, row] = abs(x), y, math.copysign(1, x) * aim_x, aim_y


class PushingFeatures:
    """Inputs for `Features` on the Push-T tasks, from a first-order model of the push.

    A Kalman filter learns the T's hidden centre of gravity from each sense's `innovation`. The inputs say how
    large an error that should cause. They use the task's true mechanics, but only a scheduler's observations.

    Args:
        rows: The number of episodes in a batch.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.toolkit import Features, PushingFeatures, input_choices
        >>> obs, info = gym.make_vec("SenseGym/PushT-Coast-v0", 2).reset(seed=0)
        >>> Features(input_choices(obs, 300)[0], 2, PushingFeatures(2))(obs).shape
        (..., 2)
    """

    width = 14
    lengths = 10  # The first so many are lengths, and go in as their roots.

    def __init__(self, rows: int) -> None:
        self._memory = np.zeros(rows, MEMORY)

    def reset(self, mask: np.ndarray) -> None:
        """Clear the memory of the rows that start an episode."""
        self._memory[mask] = 0

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        """Take in one step's observations, and write the inputs to `out`, of shape (width, rows)."""
        _track(out, self._memory, *(obs[key] for key in KEYS))
        np.sqrt(out[: self.lengths], out=out[: self.lengths])
