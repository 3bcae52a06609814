"""A Kalman filter over a pushed T's pose and hidden centre of gravity, from a scheduler's observations alone.

Each row pushes six Ts with the agent's own actions: the filter's mean, and one a little off it along each
of the five unknowns. Where the mean parts from the agent's prediction, so will the truth, bumps aside.
"""

import math

import numpy as np

from sensegym.core.world import REPORT, Observation
from sensegym.pusht.geometry import CENTRE, pack_poses
from sensegym.pusht.physics import PATH, PUSHER
from sensegym.pusht.scene import (
    ANGLE_NOISE,
    BUMP_CHANCE,
    BUMP_SPREAD,
    COG_SPREAD,
    POSITION_NOISE,
    PREDICT,
    SCENE,
    run_stages,
)

# A state is the centre of gravity's x and y, and then the pose's x, y and angle.
COG, POSE = slice(0, 2), slice(2, 5)
MEMBERS = 6
CORNERS = np.array([60, -60, 15 + 120j, -15 + 120j], np.complex64)  # The outer ones, in the T's frame.
NOISE = np.diag(np.square([POSITION_NOISE, POSITION_NOISE, ANGLE_NOISE]))
BUMP = np.diag(np.square([BUMP_SPREAD, BUMP_SPREAD, 0.05]))
FARTHEST_COG = 4 * COG_SPREAD
STEP = 0.3  # How far the other Ts are from the mean, in standard deviations.
NONLINEAR_SHARE = 0.15  # Of the spread: what six Ts cannot show of it, in every direction.
COG_DRIFT, COG_DOUBT = 0.02, 50.0  # The px² added to its variance at a sense, and after a seeming bump.


def _wrapped(angles: np.ndarray) -> np.ndarray:
    return (angles + math.pi) % math.tau - math.pi


def _surprise(miss: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Minus twice the log density of each miss, but for a constant."""
    return (
        np.sum(miss * np.linalg.solve(covariance, miss[..., None])[..., 0], 1)
        + np.linalg.slogdet(covariance)[1]
    )


class PushingFilter:
    """Inputs for `Features` on the Push-T tasks, which say how far the prediction has probably strayed.

    A Kalman filter learns the T's pose and centre of gravity from each sense's `innovation`, by pushing six
    Ts with the agent's actions. It uses the task's true physics, even where the agent's own model is learned,
    but never its hidden state.

    Args:
        rows: The number of episodes in a batch.

    Examples:
        >>> import gymnasium as gym
        >>> from sensegym.toolkit import Features, PushingFilter, input_choices
        >>> obs, info = gym.make_vec("SenseGym/PushT-Coast-v0", 2).reset(seed=0)
        >>> Features(input_choices(obs, 300)[0], 2, PushingFilter(2))(obs).shape
        (..., 2)
    """

    width = 8

    def __init__(self, rows: int) -> None:
        self._scenes = np.zeros((rows, MEMBERS), SCENE)
        self._velocity = np.zeros((rows, 2))  # The pusher's, which follows from its targets.
        self._predicted, self._age = np.zeros((rows, 3)), np.ones(rows)  # On the step before.
        self._memory = np.zeros((4, rows), np.float32)

    def reset(self, mask: np.ndarray) -> None:
        """Clear the memory of the rows that start an episode."""
        self._scenes[mask] = self._velocity[mask] = self._memory[:, mask] = 0

    def states(self, rows: np.ndarray) -> np.ndarray:
        """The centre of gravity and the pose of these rows' six Ts, with shape (rows, 6, 5)."""
        blocks = self._scenes["model"]
        pose = blocks["pose"][rows]
        return np.stack(
            [blocks["cog_x"][rows], blocks["cog_y"][rows], pose["x"], pose["y"], pose["angle"]], -1
        )

    def _spread_out(self, rows: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> None:
        states = np.repeat(mean[:, None], MEMBERS, axis=1)
        states[:, 1:] += STEP * np.linalg.cholesky(covariance).swapaxes(1, 2)
        blocks = self._scenes["model"]
        blocks["cog_x"][rows], blocks["cog_y"][rows] = states[..., 0], states[..., 1]
        blocks["pose"][rows] = pack_poses(states[..., POSE].reshape(-1, 3)).reshape(-1, MEMBERS)
        self._memory[2, rows] = np.sqrt(covariance[:, 0, 0] + covariance[:, 1, 1])

    def _start(self, rows: np.ndarray, measured: np.ndarray) -> None:
        covariance = np.zeros((len(rows), 5, 5))
        covariance[:, COG, COG], covariance[:, POSE, POSE] = COG_SPREAD**2 * np.eye(2), NOISE
        self._spread_out(rows, np.column_stack([np.tile(CENTRE, (len(rows), 1)), measured]), covariance)

    def _correct(self, rows: np.ndarray, measured: np.ndarray, coasted: np.ndarray) -> None:
        states = self.states(rows)
        mean, offsets = states[:, 0], (states[:, 1:] - states[:, :1]) / STEP
        covariance = offsets.swapaxes(1, 2) @ offsets
        miss = measured - mean[:, POSE]
        miss[:, 2] = _wrapped(miss[:, 2])
        size = np.einsum("rii,i->r", covariance[:, POSE, POSE], 1 / NOISE.diagonal())
        covariance[:, POSE, POSE] += (NONLINEAR_SHARE**2 * size)[:, None, None] * NOISE
        plain = covariance[:, POSE, POSE] + NOISE
        bumped = _surprise(miss, plain) - _surprise(miss, plain + BUMP) > -2 * np.log(BUMP_CHANCE * coasted)
        covariance[bumped, POSE, POSE] += BUMP
        covariance[:, COG, COG] += (COG_DRIFT + bumped * COG_DOUBT)[:, None, None] * np.eye(2)
        gain = np.linalg.solve(covariance[:, POSE, POSE] + NOISE, covariance[:, POSE]).swapaxes(1, 2)
        mean = mean + (gain @ miss[..., None])[..., 0]
        mean[:, COG] = CENTRE + np.clip(mean[:, COG] - CENTRE, -FARTHEST_COG, FARTHEST_COG)
        self._spread_out(rows, mean, covariance - gain @ covariance[:, POSE])
        self._memory[:2, rows] = 0
        self._memory[3, rows] = np.sqrt(miss**2 @ (POSITION_NOISE**2 / NOISE.diagonal()))

    def _push(self, place: np.ndarray, target: np.ndarray) -> None:
        pushers, scenes = self._scenes["pusher"], self._scenes.ravel()
        pushers[:] = np.hstack([place, self._velocity, target]).view(PUSHER)
        self._velocity = PATH[-1, 2] * (target - place) + PATH[-1, 3] * self._velocity
        # This stage reads and writes the scenes alone.
        sense, reports, none = np.zeros(0, bool), np.zeros(0, REPORT), np.zeros((0, 0), np.float32)
        rows = np.arange(len(scenes))
        run_stages(0, len(rows), PREDICT, rows, sense, scenes, reports, none, none, none, none, 1.0, 0.0)

    def fill(self, out: np.ndarray, obs: Observation) -> None:
        """Take in one step's observations, and write the inputs to `out`, in square roots of pixels."""
        step, belief = obs["step"][:, 0], obs["belief"].astype(float)
        if len(rows := np.flatnonzero(step == 1)):
            self._start(rows, belief[rows, 2:])
        if len(rows := np.flatnonzero((obs["age"][:, 0] == 1) & (step > 1))):
            self._correct(rows, self._predicted[rows] + obs["innovation"][rows], self._age[rows])
        self._push(belief[:, :2], obs["action"])
        self._predicted, self._age = obs["prediction"][:, 2:].astype(float), obs["age"][:, 0].copy()
        pose, (x, y, angle) = self._scenes["model"]["pose"].T, self._predicted.T
        place, turn = (pose["x"] + 1j * pose["y"]).astype("c8"), (pose["cos"] + 1j * pose["sin"]).astype("c8")
        errors = (place[0] - (x + 1j * y)) + CORNERS[:, None] * (turn[0] - np.exp(1j * angle))
        worst = np.abs(errors).argmax(axis=0)
        error = errors[worst, np.arange(len(worst))]
        offsets = (place[1:] - place[0]) + CORNERS[worst] * (turn[1:] - turn[0])
        expected = np.abs(error)
        before, highest, unsure, surprise = self._memory
        np.maximum(highest, before, out=highest)
        along = np.linalg.norm((offsets * error.conj()).real, axis=0) / (expected + 1e-6)
        out[:] = (
            expected,
            before,
            highest,
            np.linalg.norm(offsets, axis=0),
            along,
            expected + along,
            unsure,
            surprise,
        )
        np.sqrt(out, out=out)
        before[:] = expected
