"""The predictor and its contact gate, all learned from how the encoder's outputs answer actions.

The pusher moves by a fitted linear map. Its path, seen from the sprite's placement, is read at a few points
of a learned map of features, and a network answers from those. The gate's network says whether the placement
moves, the push network says how, and near the picture's edge a third corrects that move.
"""

import math
from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.network import forward_row
from sensegym.pusht.geometry import ARENA, clamp, inlined, rotate, set_pose, to_local, to_world
from sensegym.worldmodel.selfsupervised.latent import as_records

EXPERTS = ("gate", "push", "edge")
GATE, PUSH, EDGE = range(3)
CELLS, REACH = 64, 126.0  # A map has this many cells a side, and extends this far each way.
PATH_PROBES = 6  # The points of the path at which a map is read.
NOTES = 10  # The inputs that `describe_path` gives beside the probes.
# By expert. The edge network also probes the direction of each near edge, before and after the move.
PROBES, CHANNELS = (PATH_PROBES, PATH_PROBES, PATH_PROBES + 4), (4, 8, 8)
OTHER_INPUTS = (4, NOTES, NOTES + 14)
HIDDEN = ((16, 1), (96, 96, 96, 4), (128, 128, 128, 4))
SIZES = [(PROBES[i] * CHANNELS[i] + OTHER_INPUTS[i], *HIDDEN[i]) for i in (GATE, PUSH, EDGE)]
SCRATCH = (max(map(len, SIZES)), max(map(max, SIZES)))

LEVER = 50.0  # Pixels. It turns angles into lengths.
OPEN_ABOVE = -1.0  # The gate's log odds.
NEAR_EDGE = 95.0  # Pixels, from the placement.
STEP_SECONDS = 0.1

Expert = tuple[np.ndarray, ...]  # A (CELLS * CELLS, channels) map, and then the network's layers.
Dynamics = tuple[np.ndarray, Expert, Expert, Expert]  # The pusher's (2, 2) map, then the three experts.

_TIMES = np.linspace(0, 1, PATH_PROBES)
_HERMITE = np.array([[0, 1, 0], [3, -2, -1], [-2, 1, 1]])
# A cubic through a step, as weights on the shift and on the first and last velocity.
_CUBIC = _TIMES[:, None] ** [1, 2, 3] @ _HERMITE * [1, STEP_SECONDS, STEP_SECONDS]


@inlined
def describe_path(
    latent: Any, target: np.ndarray, law: np.ndarray, probes: np.ndarray, notes: np.ndarray
) -> float:
    """Move the pusher, and describe its path from the body. Returns the length that scales the answers."""
    pusher, body = latent.pusher, latent.body
    x, y = to_local(body, pusher[0], pusher[1])
    vx, vy = rotate(body.cos, -body.sin, pusher[2], pusher[3])
    for axis in range(2):
        way, speed = target[axis] - pusher[axis], pusher[2 + axis]
        pusher[axis] += law[0, 0] * way + law[1, 0] * speed
        pusher[2 + axis] = law[0, 1] * way + law[1, 1] * speed
    end_x, end_y = to_local(body, pusher[0], pusher[1])
    end_vx, end_vy = rotate(body.cos, -body.sin, pusher[2], pusher[3])
    dx, dy = end_x - x, end_y - y
    for probe in range(PATH_PROBES):
        probes[probe, 0] = x + _CUBIC[probe, 0] * dx + _CUBIC[probe, 1] * vx + _CUBIC[probe, 2] * end_vx
        probes[probe, 1] = y + _CUBIC[probe, 0] * dy + _CUBIC[probe, 1] * vy + _CUBIC[probe, 2] * end_vy
    vx, vy = STEP_SECONDS / 2 * vx, STEP_SECONDS / 2 * vy
    scale = 2 + math.sqrt(dx * dx + dy * dy + vx * vx + vy * vy)
    notes[0], notes[1], notes[2], notes[3] = dx / scale, dy / scale, math.sqrt(scale) / 2 - 2, 8 / scale - 1
    notes[4], notes[5], notes[6], notes[7] = vx / scale, vy / scale, x / LEVER, y / LEVER
    notes[8], notes[9] = body.cos / 4, body.sin / 4
    return scale


@inlined
def to_edge(at: Any) -> Any:
    return ARENA / 2 - abs(at - ARENA / 2)


@inlined
def describe_edges(body: Any, move: Any, scale: float, probes: np.ndarray, notes: np.ndarray) -> bool:
    """Add the picture's two nearest edges, before and after the move. Says whether either is near."""
    moved = to_world(body, scale * move[0], scale * move[1])
    if min(to_edge(body.x), to_edge(body.y), to_edge(moved[0]), to_edge(moved[1])) > NEAR_EDGE:
        return False
    turn = scale * move[2] / LEVER
    cos, sin = math.cos(turn), math.sin(turn)
    first = int(to_edge(moved[1]) < to_edge(moved[0]))
    for rank in range(2):
        axis, probe, note = first ^ rank, PATH_PROBES + 2 * rank, NOTES + 5 * rank
        at = (body.x, body.y)[axis]
        side = math.copysign(1.0, ARENA / 2 - at)
        x, y = rotate(body.cos, -body.sin, side * (1 - axis), side * axis)
        gap, approach = to_edge(at), side * (moved[axis] - at)
        shown = clamp((1.5 * NEAR_EDGE - gap - min(approach, 0.0)) / (NEAR_EDGE / 2), 0.0, 1.0)
        x, y = shown * x, shown * y  # A far edge fades out.
        probes[probe, 0], probes[probe, 1] = REACH * x, REACH * y
        probes[probe + 1, 0], probes[probe + 1, 1] = rotate(cos, -sin, REACH * x, REACH * y)
        notes[note], notes[note + 1], notes[note + 2] = x, y, shown * approach / scale
        notes[note + 3], notes[note + 4] = min(gap / 12 - 5, 5.0), min((gap + approach) / 12 - 5, 5.0)
    for index in range(4):
        notes[NOTES + 10 + index] = move[index]
    return True


@kernel
def consult(expert: Expert, count: int, probes: np.ndarray, notes: np.ndarray, scratch: np.ndarray) -> Any:
    """Read the map at the first `count` probes, and run the network. Returns four of its outputs."""
    grid, inputs = expert[0], scratch[0]
    channels = grid.shape[1]
    for probe in range(count):
        x = clamp((probes[probe, 0] + REACH) * ((CELLS - 1) / (2 * REACH)), 0.0, CELLS - 1.001)
        y = clamp((probes[probe, 1] + REACH) * ((CELLS - 1) / (2 * REACH)), 0.0, CELLS - 1.001)
        cell, across, down = int(y) * CELLS + int(x), np.float32(x - int(x)), np.float32(y - int(y))
        a, b, c, d = grid[cell], grid[cell + 1], grid[cell + CELLS], grid[cell + CELLS + 1]
        out = inputs[probe * channels :]
        for k in range(channels):
            top, bottom = a[k] + across * (b[k] - a[k]), c[k] + across * (d[k] - c[k])
            out[k] = top + down * (bottom - top)
    rest = inputs[count * channels : len(expert[1]) - 1]
    for k in range(len(rest)):
        rest[k] = notes[k]
    forward_row(expert[1:], scratch)
    answer = scratch[len(expert) - 1]
    return answer[0], answer[1], answer[2], answer[3]


@kernel
def advance_latents(
    latents: np.ndarray,
    targets: np.ndarray,
    dynamics: Dynamics,
    probes: np.ndarray,
    notes: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Step `LATENT` records in place. An answer is a shift, a turn and the log of its error, over `scale`."""
    law, gate, push, edge = dynamics
    for row in range(len(latents)):
        latent = latents[row]
        body, scale = latent.body, describe_path(latent, targets[row], law, probes, notes)
        odds = consult(gate, PROBES[GATE], probes, notes, scratch)[0]
        if odds <= OPEN_ABOVE:
            graze = scale / (1 + (odds - OPEN_ABOVE) ** 2)
            latent.grazes += graze
            latent.late_grazes += graze * latent.doubt / LEVER
            continue
        move = consult(push, PROBES[PUSH], probes, notes, scratch)
        near_edge = describe_edges(body, move, scale, probes, notes)
        if near_edge:
            change = consult(edge, PROBES[EDGE], probes, notes, scratch)
            move = move[0] + change[0], move[1] + change[1], move[2] + change[2], change[3]
        x, y = to_world(body, scale * move[0], scale * move[1])
        x, y = clamp(x, -ARENA, 2 * ARENA), clamp(y, -ARENA, 2 * ARENA)
        set_pose(body, x, y, body.angle + scale * move[2] / LEVER)
        length = scale * math.sqrt(move[0] ** 2 + move[1] ** 2 + move[2] ** 2)
        latent.compounded += latent.doubt * length / LEVER
        latent.doubt += scale * math.exp(min(move[3], 1.0))
        latent.travel += length
        latent.edge_travel += length * near_edge


def advance(dynamics: Dynamics, latents: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The next (n, LATENT_SIZE) latents, under (n, 2) targets."""
    after = np.array(latents, np.float64, order="C")
    work = (np.empty(shape, np.float32) for shape in ((PROBES[EDGE], 2), OTHER_INPUTS[EDGE], SCRATCH))
    advance_latents(as_records(after), np.ascontiguousarray(targets, np.float64), dynamics, *work)
    return after
