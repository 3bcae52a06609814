"""The one copy of the bookkeeping: ages, senses, intervals, violations and the bill.

A sense is billed, and restarts the age, when it is requested. It opens an interval when it is delivered.
"""

from typing import Any

import numpy as np

from sensegym.core.compiled import kernel
from sensegym.core.world import MAX_DISTANCE, SCALAR_KEYS

AGE, STEP, SENSES, MOTION, RESIDUAL, CUE = range(len(SCALAR_KEYS))
LOST_DISTANCE = 5.0  # Tolerances.

# An episode's counts so far, its open interval included.
TOTALS = (
    "steps",
    "intervals",
    "violated_intervals",
    "violated_interval_steps",
    "violated_steps",
    "eventful_intervals",
    "violated_eventful_intervals",
    "lost_steps",
    "played_steps",  # Without those forfeited.
    "senses",  # One for each interval, and those not yet delivered.
)
LEDGER = np.dtype(
    [
        *((name, "i8") for name in TOTALS),
        ("longest_coast", "i8"),
        ("age", "i8"),
        ("interval_steps", "i8"),  # Of the open interval, as are `violated` and `eventful`.
        ("travelled", "f8"),  # Predicted path length from the last sense to the current step.
        ("motion", "f8"),  # The same through the coming step.
        ("violated", "?"),
        ("eventful", "?"),
    ],
    align=True,
)
# The result of the last step.
STATUS = np.dtype(
    [("reward", "f8"), ("cost", "f8"), ("error", "f8"), ("sensed", "?"), ("done", "?")], align=True
)


@kernel
def _cap_distance(distance: float) -> float:
    return distance if distance < MAX_DISTANCE else MAX_DISTANCE


@kernel
def _count_choice(entry: Any, sense: bool) -> None:
    if sense:
        entry.senses += 1
        entry.age = 1
        entry.travelled = 0.0
    else:
        entry.longest_coast = max(entry.longest_coast, entry.age)
        entry.age += 1
        entry.travelled = entry.motion


@kernel
def _open_interval(entry: Any, report: Any, scalars: np.ndarray, row: int) -> None:
    entry.intervals += 1
    entry.interval_steps = 0
    entry.violated = entry.eventful = False
    scalars[RESIDUAL, row] = _cap_distance(report.residual)
    scalars[CUE, row] = report.cue


@kernel
def _extend_interval(entry: Any, step_count: int, violation: bool, event: bool) -> None:
    """Add steps to the open interval. Its first violation makes all of its earlier steps count too."""
    was_violated, was_eventful = entry.violated, entry.eventful
    entry.violated |= violation
    entry.eventful |= event
    entry.steps += step_count
    entry.interval_steps += step_count
    entry.violated_steps += step_count * violation
    if was_violated:
        entry.violated_interval_steps += step_count
    elif violation:
        entry.violated_intervals += 1
        entry.violated_interval_steps += entry.interval_steps
    entry.eventful_intervals += entry.eventful and not was_eventful
    if entry.violated and entry.eventful and not (was_violated and was_eventful):
        entry.violated_eventful_intervals += 1


@kernel
def _count_error(entry: Any, state: Any, report: Any, delivered: bool, counts_sense_error: bool) -> None:
    state.error = report.sense_error if delivered else report.miss
    violation = not state.error <= 1.0 and (counts_sense_error or not delivered)
    _extend_interval(entry, 1, violation, report.event and not delivered)
    entry.played_steps += 1
    entry.lost_steps += not state.error <= LOST_DISTANCE


@kernel
def _update_scalars(entry: Any, report: Any, scalars: np.ndarray, row: int) -> None:
    entry.motion = _cap_distance(entry.travelled + report.travel)
    scalars[AGE, row] = entry.age
    scalars[STEP, row] = entry.played_steps
    scalars[SENSES, row] = entry.senses
    scalars[MOTION, row] = entry.motion


@kernel
def record_plan(ledger: np.ndarray, reports: np.ndarray, scalars: np.ndarray) -> None:
    """Bring `motion` up to date with a newly chosen control."""
    for row in range(len(ledger)):
        _update_scalars(ledger[row], reports[row], scalars, row)


@kernel
def record_reset(
    rows: np.ndarray,
    ledger: np.ndarray,
    status: np.ndarray,
    reports: np.ndarray,
    scalars: np.ndarray,
    counts_sense_error: bool,
) -> None:
    """Count step 0, a sense that is delivered at once, on rows whose ledger and status have been zeroed."""
    for row in rows:
        entry, state, report = ledger[row], status[row], reports[row]
        state.sensed = True
        _count_choice(entry, state.sensed)
        _open_interval(entry, report, scalars, row)
        _count_error(entry, state, report, state.sensed, counts_sense_error)
        _update_scalars(entry, report, scalars, row)


@kernel
def record_step(
    sense: np.ndarray,
    ledger: np.ndarray,
    status: np.ndarray,
    reports: np.ndarray,
    scalars: np.ndarray,
    cost: float,
    violation_cost: float,
    episode_steps: int,
    has_delay: bool,
    counts_sense_error: bool,
) -> int:
    """Count one step on every running row, and return how many rows have ended.

    `scalars` is (6, rows), in the order of `SCALAR_KEYS`.
    """
    ended = 0
    for row in range(len(ledger)):
        entry, state, report = ledger[row], status[row], reports[row]
        if not state.done:
            is_first = entry.steps == 1  # The reset's cost, and its violation, are charged with step 1.
            charged_steps = 0 if is_first else entry.violated_interval_steps
            state.sensed = sense[row] or report.forced
            _count_choice(entry, state.sensed)
            delivered = report.delivered if has_delay else state.sensed
            if delivered:
                _open_interval(entry, report, scalars, row)
            _count_error(entry, state, report, delivered, counts_sense_error)
            _update_scalars(entry, report, scalars, row)
            state.done = report.done or entry.steps == episode_steps
            if report.forfeited:
                _extend_interval(entry, report.forfeited, True, False)
                entry.lost_steps += report.forfeited
            state.cost = cost * (int(state.sensed) + is_first)
            state.reward = report.reward - state.cost
            state.reward -= violation_cost * (entry.violated_interval_steps - charged_steps)
        ended += state.done
    return ended
