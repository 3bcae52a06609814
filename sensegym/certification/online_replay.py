"""Replay the online clock through a log."""

from dataclasses import dataclass, replace

import numpy as np

from sensegym.certification.windows import Part
from sensegym.core.records import find_intervals
from sensegym.scheduling.online import OnlineClock, longest_deadline

MAX_STEP_COUNT = 20_000  # Each sense depends on the one before, so a replay cannot be batched.


@dataclass(frozen=True)
class Replayed:
    """What the online clock scored on one pass through the episodes, in their order."""

    deadline: int  # Where a saved one starts.
    longest: int
    steps: int
    senses: int  # Those that revealed an error: all but each episode's first.
    late_share: float  # Of those, the ones that ended a coast and found the tolerance passed.
    passed_share: float  # The same, with those that ended no coast.
    icv: float
    weighted_icv: float
    sensing_saved: float


def _last_steps(part: Part) -> Part:
    after = part.lengths.sum() - np.cumsum(part.lengths)
    tail = replace(part, firsts=np.maximum(part.firsts, part.ends - (MAX_STEP_COUNT - after)))
    return tail.select(tail.lengths > 0)


def replay_online(
    part: Part, tolerance: float, alpha: float, deadline: int, horizon: int, history: int
) -> Replayed:
    """Tick the very clock that a user would. A sense needs an error, so no coast may reach `horizon`."""
    part, longest = _last_steps(part), min(longest_deadline(deadline), horizon - 1)
    deadline = min(deadline, longest)
    clock, coasts = OnlineClock(tolerance, alpha, deadline, longest, history), part.coasts
    opens: list[bool] = []
    violations: list[bool] = []
    readings = 0
    for first, end in zip(part.firsts.tolist(), part.ends.tolist(), strict=True):
        clock.reset()
        readings += sum(clock.tick() for _ in range(history))
        error = 0.0
        for row in range(first, end):
            opens.append(clock.steps_to_sense == 0)
            violations.append(not (opens[-1] or error <= tolerance))
            if opens[-1]:
                start, states = row, coasts.begin(np.array([row]))
            if row + 1 == end:
                break
            states, (error,) = coasts.advance(states, np.array([start]), row + 1 - start)
            if clock.tick():
                clock.observe(error)
                readings += 1
    starts, first_violations = find_intervals(np.array(opens), np.array(violations))
    sizes, violated = np.diff(starts, append=len(opens)), np.isfinite(first_violations)
    rows = len(opens) + (history - 1) * len(part.ends)
    return Replayed(
        deadline=deadline,
        longest=longest,
        steps=len(opens),
        senses=clock.senses,
        late_share=clock.late / max(clock.senses, 1),
        passed_share=clock.passed / max(clock.senses, 1),
        icv=float(np.mean(violated)),
        weighted_icv=float(np.average(violated, weights=sizes)),
        sensing_saved=1 - readings / rows,
    )
