"""Frictionless contacts of the T with the pusher and the walls, worked out in the T's frame.

The model is that of Chipmunk2D (Scott Lembcke and Howling Moon Software), the engine inside pymunk and
gym-pusht: sequential impulses, remembered for three substeps, with overlap undone by a separate bias impulse.
"""

import math
from typing import Any

import numpy as np

from sensegym.pusht.geometry import BAR, PUSHER_RADIUS, STEM, Rectangle, clamp, inlined, rotate

SUBSTEP_SECONDS = 0.01
MOMENT = 3000.0  # The mass is 1.
SLOP = float(np.float32(0.1))  # The overlap that is left alone.
BIAS_RATE = (1 - 0.0017970074436457143**SUBSTEP_SECONDS) / SUBSTEP_SECONDS
MEMORY = 3  # Substeps.
SWEEPS = 10
WALL_LOW, WALL_HIGH, WALL_RADIUS = 5.0, 506.0, 2.0
WALL_MIDDLE = (WALL_LOW + WALL_HIGH) / 2
RECTANGLES = (BAR, STEM)

CONTACT = np.dtype(
    [
        ("touched", "i8"),  # The block's clock when this last touched.
        ("corner", "i8"),  # Which corner touched a wall.
        ("impulse", "f8"),
        ("bias_impulse", "f8"),
        ("normal_x", "f8"),  # Into the T.
        ("normal_y", "f8"),
        ("arm", "f8"),  # The torque of a unit impulse about the centre of gravity.
        ("speed", "f8"),  # The speed that the T must reach along the normal.
        ("bias", "f8"),
    ],
    align=True,
)
# In the order of solving: the pusher on each rectangle, then two points for each rectangle and axis.
CONTACT_SLOTS = 10

Twist = tuple[float, float, float]
Touch = tuple[float, float, float]  # A normal and a depth.


@inlined
def pusher_touches(rectangle: Rectangle, x: float, y: float) -> bool:
    left, top, right, bottom = rectangle
    dx, dy = clamp(x, left, right) - x, clamp(y, top, bottom) - y
    return dx * dx + dy * dy <= PUSHER_RADIUS**2


@inlined
def pusher_touch(rectangle: Rectangle, x: float, y: float) -> Touch:
    """How a pusher at (x, y) meets a rectangle: at a corner, or else at the nearest face."""
    left, top, right, bottom = rectangle
    dx, dy = (left + right) / 2 - x, (top + bottom) / 2 - y
    gap_x, gap_y = abs(dx) - (right - left) / 2, abs(dy) - (bottom - top) / 2
    if gap_x > 0 and gap_y > 0:
        gap = math.sqrt(gap_x * gap_x + gap_y * gap_y)
        return math.copysign(gap_x, dx) / gap, math.copysign(gap_y, dy) / gap, PUSHER_RADIUS - gap
    if gap_x > gap_y:
        return math.copysign(1.0, dx), 0.0, PUSHER_RADIUS - gap_x
    return 0.0, math.copysign(1.0, dy), PUSHER_RADIUS - gap_y


@inlined
def _bias(depth: float) -> float:
    return BIAS_RATE * clamp(depth - SLOP, 0.0, math.inf)


@inlined
def stale_impulse(contact: Any, clock: int) -> float:
    """The impulse that is still counted, though not applied, after a short gap."""
    idle = clock - contact.touched
    return contact.impulse * ((idle > 1) & (idle <= MEMORY))


@inlined
def push(
    block: Any, rectangle: Rectangle, stale: float, x: float, y: float, vx: float, vy: float
) -> tuple[Twist, float]:
    """The twist and the impulse of a lone contact with the pusher."""
    normal_x, normal_y, depth = pusher_touch(rectangle, x, y)
    arm = (x - block.cog_x) * normal_y - (y - block.cog_y) * normal_x
    mass = MOMENT / (MOMENT + arm * arm)
    impulse = clamp(stale + mass * (vx * normal_x + vy * normal_y), 0.0, math.inf)
    total = impulse + (mass * _bias(depth) - stale)
    return (total * normal_x, total * normal_y, total * (arm * (1 / MOMENT))), impulse


@inlined
def solve_push(block: Any, slot: int, x: float, y: float, vx: float, vy: float) -> Twist:
    """What `solve_contacts` comes to when the pusher touches one rectangle and nothing else touches."""
    contact = block.contacts[slot]
    twist, contact.impulse = push(
        block, STEM if slot else BAR, stale_impulse(contact, block.clock), x, y, vx, vy
    )
    contact.touched = block.clock
    return twist


@inlined
def _wall_touch(rectangle: Rectangle, origin: float, axis_x: float, axis_y: float) -> Touch:
    """How a rectangle meets the nearer wall across a world axis, on which the T's origin is at `origin`."""
    left, top, right, bottom = rectangle
    middle = origin + axis_x * (left + right) / 2 + axis_y * (top + bottom) / 2
    offset = middle - (WALL_LOW if middle < WALL_MIDDLE else WALL_HIGH)
    extent = abs(axis_x) * (right - left) / 2 + abs(axis_y) * (bottom - top) / 2
    side = math.copysign(1.0, offset)
    return side * axis_x, side * axis_y, extent + WALL_RADIUS - abs(offset)


@inlined
def clear_of_walls(pose: Any) -> bool:
    """A quick, safe test: no corner is more than 77 px from the centre."""
    x, y = pose.x - 45 * pose.sin, pose.y + 45 * pose.cos
    return (abs(x - WALL_MIDDLE) < 170) & (abs(y - WALL_MIDDLE) < 170)


@inlined
def touches_wall(pose: Any) -> bool:
    if clear_of_walls(pose):
        return False
    x, y, cos, sin = pose.x, pose.y, pose.cos, pose.sin
    across_x = max(_wall_touch(BAR, x, cos, -sin)[2], _wall_touch(STEM, x, cos, -sin)[2])
    across_y = max(_wall_touch(BAR, y, sin, cos)[2], _wall_touch(STEM, y, sin, cos)[2])
    return max(across_x, across_y) >= 0


@inlined
def _open(block: Any, slot: int, corner: int, x: float, y: float, touch: Touch, speed: float) -> Twist:
    """Fill a slot with a contact at (x, y), and return the twist that its last impulse starts off."""
    contact = block.contacts[slot]
    contact.normal_x, contact.normal_y, depth = touch
    contact.arm = (x - block.cog_x) * contact.normal_y - (y - block.cog_y) * contact.normal_x
    contact.speed, contact.bias, contact.bias_impulse = speed, _bias(depth), 0.0
    idle = block.clock - contact.touched
    if idle > MEMORY or corner != contact.corner:
        contact.impulse = 0.0
    contact.touched, contact.corner = block.clock, corner
    # After a gap the old impulse is counted but not applied, so the contact can pull. Chipmunk does the same.
    warm = contact.impulse if idle == 1 else 0.0
    return warm * contact.normal_x, warm * contact.normal_y, warm * contact.arm / MOMENT


@inlined
def _add(first: Twist, second: Twist) -> Twist:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


@inlined
def _open_walls(block: Any) -> Twist:
    """Find the corners that touch walls: the two ends of the edge that faces each wall."""
    x, y, cos, sin = block.pose.x, block.pose.y, block.pose.cos, block.pose.sin
    twist = (0.0, 0.0, 0.0)
    for pair in range(4):
        left, top, right, bottom = rectangle = RECTANGLES[pair // 2]
        origin, axis_x, axis_y = (y, sin, cos) if pair % 2 else (x, cos, -sin)
        normal_x, normal_y, depth = _wall_touch(rectangle, origin, axis_x, axis_y)
        if depth < 0:
            continue
        edge = (3 if normal_x > 0 else 1) if abs(normal_x) > abs(normal_y) else (0 if normal_y > 0 else 2)
        deepest = min(left * normal_x, right * normal_x) + min(top * normal_y, bottom * normal_y)
        for end in range(2):
            slot, corner = 2 + 2 * pair + end, (edge + 1 - end) % 4
            corner_x, corner_y = (right if 1 <= corner <= 2 else left), (bottom if corner >= 2 else top)
            touch = normal_x, normal_y, depth - (corner_x * normal_x + corner_y * normal_y - deepest)
            dx, dy = rotate(cos, sin, corner_x, corner_y)
            along = x + dx if pair % 2 else y + dy
            if touch[2] >= 0 and WALL_LOW - WALL_RADIUS <= along <= WALL_HIGH + WALL_RADIUS:
                twist = _add(twist, _open(block, slot, corner, corner_x, corner_y, touch, 0.0))
            else:
                block.contacts[slot].impulse = 0.0
    return twist


@inlined
def _relax(contact: Any, twist: Twist, speed: float, impulse: float) -> tuple[Twist, float]:
    """Raise or lower one contact's impulse, never below zero, to bring the T to `speed` there."""
    x, y, arm = contact.normal_x, contact.normal_y, contact.arm
    lag = speed - twist[0] * x - twist[1] * y - twist[2] * arm
    change = clamp(lag * (MOMENT / (MOMENT + arm * arm)), -impulse, math.inf)
    return _add(twist, (change * x, change * y, change * (arm * (1 / MOMENT)))), change


@inlined
def solve_contacts(block: Any, x: float, y: float, vx: float, vy: float) -> Twist:
    """The T's twist for the next substep, bias included, given the pusher's position and velocity."""
    twist = bias_twist = (0.0, 0.0, 0.0)
    slots = 2
    if touches_wall(block.pose):
        twist, slots = _open_walls(block), CONTACT_SLOTS
    for slot in range(2):
        if pusher_touches(RECTANGLES[slot], x, y):
            touch = pusher_touch(RECTANGLES[slot], x, y)
            twist = _add(twist, _open(block, slot, 0, x, y, touch, vx * touch[0] + vy * touch[1]))
    for _ in range(SWEEPS):
        changed = 0.0
        for slot in range(slots):
            contact = block.contacts[slot]
            if contact.touched == block.clock:
                bias_twist, bias_change = _relax(contact, bias_twist, contact.bias, contact.bias_impulse)
                twist, change = _relax(contact, twist, contact.speed, contact.impulse)
                contact.bias_impulse += bias_change
                contact.impulse += change
                changed += abs(bias_change) + abs(change)
        if changed < 1e-12:
            break
    return _add(twist, bias_twist)
