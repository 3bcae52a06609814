"""One Push-T episode as a record, and the stages that step it.

The task runs every stage in one call. A variant runs some, and does the others itself by writing the record.
"""

import math
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.draws import normal_pair, uniform
from sensegym.pusht.controller import NO_SPOT, steer
from sensegym.pusht.geometry import (
    ARENA,
    CENTRE,
    POSE,
    clamp,
    copy_pose,
    corner_distance,
    inlined,
    set_pose,
    to_world,
    wrap,
)
from sensegym.pusht.lanes import LANES, advance_blocks
from sensegym.pusht.physics import (
    BLOCK,
    PUSHER,
    SUBSTEPS,
    advance_pusher,
    place_block,
    place_pusher,
    pusher_at,
)

EPISODE_STEPS = 300
COG_SPREAD = 15.0  # Lengths are in pixels, and each spread is a standard deviation per axis.
BUMP_CHANCE, BUMP_SPREAD = 0.002, 8.0
POSITION_NOISE, ANGLE_NOISE = 0.5, 0.005
START_RANGE, START_GAP = (180.0, 332.0), 120.0  # Of the T's centre, and from it to the pusher.
GOAL_RANGE = (200.0, 312.0)
GOAL_BELIEVED, GOAL_REACHED, GOAL_TIMEOUT_STEPS = 6.0, 10.0, 120
CUE_PRIOR = (0.5, 3.0)  # The residuals and travel that the cue starts from.
POSITION_BOUNDS = (-ARENA, 2 * ARENA)  # The pusher can ram the T through a wall.

# The stages, in the order that they run, and what each writes.
DRAW = 1  # On a reset: the hidden centre of gravity, and where `pusher` and `truth.pose` start.
PLACE = 2  # On a reset: everything else, at rest there.
MOVE = 4  # On a step: `truth` and `pusher`, under the pusher's target.
MEASURE = 8  # `measured`, where the row senses.
UPDATE = 16  # `belief`, from `model.pose` and `measured`; and the report of the step just made.
STEER = 32  # `goal`, and the pusher's target.
PREDICT = 64  # `model`, one step ahead of `belief`.
PUBLISH = 128  # The observation, and the predicted travel.
RESET = DRAW | PLACE | MEASURE | UPDATE | STEER | PREDICT | PUBLISH
STEP = MOVE | MEASURE | UPDATE | STEER | PREDICT | PUBLISH

SCENE = np.dtype(
    [
        ("seed", "i8"),
        ("step", "i8"),
        ("last_step", "i8"),
        ("over", "?"),  # Set by a move past the last step. No stage touches the scene until it is reset.
        ("spot", "i8"),
        ("goal_index", "i8"),
        ("goal_step", "i8"),  # When the goal was drawn.
        ("goals", "i8"),  # How many the truth has reached.
        ("bump_x", "f8"),  # The bump of the step just made.
        ("bump_y", "f8"),
        ("travelled", "f8"),  # The episode's predicted travel and its residuals, summed, in tolerances.
        ("revealed", "f8"),
        ("pusher", PUSHER),
        ("belief", POSE),
        ("goal", POSE),
        ("measured", POSE),
        ("truth", BLOCK),
        ("model", BLOCK),
    ],
    align=True,
)

# Channels of random draws. A pose takes three.
_COG, _BEARING, _BUMP, _BUMP_SIZE, _POSITION_NOISE, _ANGLE_NOISE, _START, _GOAL = 0, 1, 2, 3, 4, 5, 6, 9
FREE_CHANNEL = 12  # This one and those above it are left to variants.


@kernel
def _draw_pose(pose: Any, seed: int, index: int, channel: int, limits: tuple[float, float]) -> None:
    low, high = limits
    set_pose(pose, 0.0, 0.0, math.tau * uniform(seed, index, channel))
    x, y = to_world(pose, *CENTRE)
    pose.x = low + (high - low) * uniform(seed, index, channel + 1) - x
    pose.y = low + (high - low) * uniform(seed, index, channel + 2) - y


@inlined
def _draw(scene: Any) -> None:
    seed, truth = scene.seed, scene.truth
    x, y = normal_pair(seed, 0, _COG)
    truth.cog_x, truth.cog_y = CENTRE[0] + COG_SPREAD * x, CENTRE[1] + COG_SPREAD * y
    _draw_pose(truth.pose, seed, 0, _START, START_RANGE)
    bearing = math.tau * uniform(seed, 0, _BEARING)
    x, y = to_world(truth.pose, *CENTRE)
    scene.pusher.x, scene.pusher.y = x + START_GAP * math.cos(bearing), y + START_GAP * math.sin(bearing)
    scene.last_step = EPISODE_STEPS - 1


@inlined
def _place(scene: Any) -> None:
    pusher, pose = scene.pusher, scene.truth.pose
    scene.step = scene.goals = scene.goal_step = scene.goal_index = 0
    scene.bump_x = scene.bump_y = 0.0
    scene.revealed, scene.travelled = CUE_PRIOR
    scene.spot, scene.over = NO_SPOT, False
    scene.model.cog_x, scene.model.cog_y = CENTRE
    place_pusher(pusher, pusher.x, pusher.y)
    place_block(scene.truth, pusher, pose.x, pose.y, pose.angle)
    _draw_pose(scene.goal, scene.seed, 0, _GOAL, GOAL_RANGE)


@inlined
def _begin_step(scene: Any, report: Any) -> None:
    scene.step += 1
    report.done = scene.step == scene.last_step
    scene.bump_x = scene.bump_y = 0.0
    report.event = uniform(scene.seed, scene.step, _BUMP) < BUMP_CHANCE
    if report.event:
        x, y = normal_pair(scene.seed, scene.step, _BUMP_SIZE)
        scene.bump_x, scene.bump_y = BUMP_SPREAD * x, BUMP_SPREAD * y
        scene.truth.pose.x += scene.bump_x
        scene.truth.pose.y += scene.bump_y


@inlined
def _measure(scene: Any) -> None:
    x, y = normal_pair(scene.seed, scene.step, _POSITION_NOISE)
    turn = ANGLE_NOISE * normal_pair(scene.seed, scene.step, _ANGLE_NOISE)[0]
    pose = scene.truth.pose
    set_pose(scene.measured, pose.x + POSITION_NOISE * x, pose.y + POSITION_NOISE * y, pose.angle + turn)


@inlined
def _correct(scene: Any, report: Any, innovation: np.ndarray, per_pixel: float, kept: float) -> None:
    """Move the model's T to the measurement, short of the share `kept` of the way."""
    pose, measured = scene.model.pose, scene.measured
    if scene.step == 0:
        place_block(scene.model, scene.pusher, measured.x, measured.y, measured.angle)
    dx, dy, turn = measured.x - pose.x, measured.y - pose.y, wrap(measured.angle - pose.angle)
    innovation[0], innovation[1], innovation[2] = dx, dy, turn
    report.residual = corner_distance(pose, measured) * per_pixel
    scene.revealed += report.residual
    report.cue = scene.revealed / scene.travelled
    if kept:
        set_pose(pose, measured.x - kept * dx, measured.y - kept * dy, measured.angle - kept * turn)
    else:
        copy_pose(pose, measured)
    report.sense_error = corner_distance(pose, scene.truth.pose) * per_pixel


@inlined
def _tour(scene: Any) -> None:
    arrived = corner_distance(scene.belief, scene.goal) < GOAL_BELIEVED
    if arrived or scene.step - scene.goal_step >= GOAL_TIMEOUT_STEPS:
        scene.goals += arrived and corner_distance(scene.truth.pose, scene.goal) < GOAL_REACHED
        scene.goal_step, scene.spot = scene.step, NO_SPOT
        scene.goal_index += 1
        _draw_pose(scene.goal, scene.seed, scene.goal_index, _GOAL, GOAL_RANGE)
    scene.spot = steer(scene.pusher, scene.belief, scene.goal, scene.spot)


@inlined
def _write_state(out: np.ndarray, pusher_x: float, pusher_y: float, pose: Any) -> None:
    out[0], out[1] = pusher_x, pusher_y
    out[2], out[3] = clamp(pose.x, *POSITION_BOUNDS), clamp(pose.y, *POSITION_BOUNDS)
    out[4] = clamp(wrap(pose.angle - math.pi) + math.pi, 0.0, math.tau)


@inlined
def _publish(scene: Any, belief: np.ndarray, action: np.ndarray, prediction: np.ndarray) -> None:
    pusher = scene.pusher
    x, y, _, _ = pusher_at(pusher, SUBSTEPS - 1)
    _write_state(belief, pusher.x, pusher.y, scene.belief)
    _write_state(prediction, x, y, scene.model.pose)
    action[0], action[1] = pusher.target_x, pusher.target_y


@kernel
def run_stages(
    start: int,
    stop: int,
    stages: int,
    rows: np.ndarray,
    sense: np.ndarray,
    scenes: np.ndarray,
    reports: np.ndarray,
    beliefs: np.ndarray,
    actions: np.ndarray,
    predictions: np.ndarray,
    innovations: np.ndarray,
    tolerance: float,
    reset_fraction: float,
) -> None:
    """Run the stages whose bits are set, on `rows[start:stop]`. The other arrays have every row."""
    per_pixel = 1 / tolerance
    for first in range(start, stop, LANES):
        tile = rows[first : min(first + LANES, stop)]
        for row in tile:
            scene = scenes[row]
            if stages & DRAW:
                _draw(scene)
            if stages & PLACE:
                _place(scene)
            if stages & MOVE:
                scene.over = scene.step == scene.last_step
                if not scene.over:
                    _begin_step(scene, reports[row])
        if stages & MOVE:
            advance_blocks(scenes, tile, True)
        for row in tile:
            scene, report = scenes[row], reports[row]
            if scene.over:
                continue
            if stages & MOVE:
                advance_pusher(scene.pusher)
            if stages & MEASURE and sense[row]:
                _measure(scene)
            if stages & UPDATE:
                report.miss = (
                    corner_distance(scene.model.pose, scene.truth.pose) * per_pixel if scene.step else 0.0
                )
                scene.travelled += report.travel
                if sense[row]:
                    _correct(scene, report, innovations[row], per_pixel, reset_fraction)
                copy_pose(scene.belief, scene.model.pose)
            if stages & STEER:
                _tour(scene)
        if stages & PREDICT:
            advance_blocks(scenes, tile, False)
        if stages & PUBLISH:
            for row in tile:
                if not scenes[row].over:
                    _publish(scenes[row], beliefs[row], actions[row], predictions[row])
                    reports[row].travel = (
                        corner_distance(scenes[row].belief, scenes[row].model.pose) * per_pixel
                    )
