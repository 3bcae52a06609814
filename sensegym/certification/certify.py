"""How long may a model coast?"""

from __future__ import annotations  # Some names are imported only for type checking.

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sensegym.certification.certificate import Certificate
from sensegym.certification.deadlines import (
    MAX_DEADLINE,
    Score,
    clock_cost,
    clock_ratios,
    ladder,
    proved_deadline,
    refutation,
    with_violations,
)
from sensegym.certification.error_attribution import main_error
from sensegym.certification.online_replay import replay_online
from sensegym.certification.splits import MIN_FITTING_COUNT, hold_out, marked_for_test, set_aside_fitting
from sensegym.certification.windows import Envelope, Part, RecordedCoasts, error_envelope
from sensegym.core.global_generators import seed_global_generators
from sensegym.datasets.choices import Choices, Names
from sensegym.datasets.sources import read_trajectories
from sensegym.datasets.trajectories import Reading, counted, note_copies
from sensegym.errors import SenseGymError, check_count, check_level, check_positive
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.model import get_model_name, load_model
from sensegym.stats.certificates import DEFAULT_ALPHA
from sensegym.stats.guarantee import episodes_needed
from sensegym.traces.coasts import ModelCoasts
from sensegym.traces.episodes import convert_log
from sensegym.traces.format import Traces, is_archive, load_traces
from sensegym.traces.model_replay import ModelReplay

if TYPE_CHECKING:
    from sensegym.scheduling.registry import SchedulerLike


@dataclass(frozen=True)
class _Source:
    """A log with its model, or traces. Schedules are scored by `replay` if there is one, else by `coasts`."""

    coasts: ModelCoasts | RecordedCoasts
    replay: ModelReplay | None
    tolerance: float
    horizon: int
    model_name: str
    history: int
    reading: Reading

    def check_deadline(
        self, calibration: Part, held_out: Part, alpha: float, deadline: int
    ) -> tuple[Score, str | None]:
        """A deadline's score, and the reason if the held-out episodes refute it."""
        if not held_out.episodes:
            return clock_cost(calibration, deadline, self.history), None
        if self.replay:
            from sensegym.certification.replayed_deadlines import replay_deadlines

            ratios = replay_deadlines(self.replay, held_out, (deadline,))[0].ratios
        else:
            ratios = clock_ratios(held_out, self.tolerance, [deadline])[0]
        score = with_violations(clock_cost(held_out, deadline, self.history), ratios)
        return score, refutation(ratios, alpha, f"the deadline of {counted(deadline, 'step')}")

    def search_deadline(self, calibration: Part, alpha: float) -> tuple[int | None, Envelope, str | None]:
        """The longest proved deadline, the envelope, and the reason if no deadline is proved."""
        if self.replay:  # A replay loads numba, which coasts do without.
            from sensegym.certification.replayed_deadlines import explain_failure, search_deadlines

            deadline, envelope, every_step = search_deadlines(self.replay, calibration, alpha)
            return deadline, envelope, explain_failure(every_step, alpha) if deadline is None else None
        envelope = error_envelope(calibration, self.tolerance, alpha, self.horizon)
        if calibration.episodes < episodes_needed(alpha):
            return None, envelope, None
        return proved_deadline(calibration, self.tolerance, alpha, envelope.deadline), envelope, None


def _findings(envelope: Envelope, deadline: int | None, horizon: int) -> list[str]:
    notes = []
    if envelope.diverged:
        notes.append("Some errors are missing, NaN or infinite; they count as violations.")
    reached = envelope.estimate if deadline is None else envelope.deadline
    if deadline is not None and deadline < max(ladder(envelope.deadline), default=0):
        notes.append(
            f"The plot suggests a deadline of {counted(envelope.deadline, 'step')}, from coasts that start "
            f"anywhere. The stricter test, which runs the clock through each episode, proves only {deadline}."
        )
    elif reached == horizon:
        notes.append(
            f"Coasts were followed for {counted(horizon, 'step')} only; longer ones may be safe too."
        )
    elif not (envelope.estimate_met_risk if deadline is None else envelope.deadline_met_risk):
        notes.append(f"The episodes are too short or too few to test more than {counted(reached, 'step')}.")
    return notes


def _open_traces(traces: Traces, config: TrackingConfig) -> _Source:
    tolerance = config.tolerance or traces.tolerance
    if tolerance is None:
        raise SenseGymError("these traces were saved without a tolerance: give one")
    if config.delay:
        raise SenseGymError(f"delay={config.delay} cannot be added to traces: give it to record_traces")
    if traces.replay is None and any(
        function is not None for function in (config.model, config.distance, config.cue)
    ):
        raise SenseGymError("traces hold the errors of the model they were recorded with: give no other")
    try:
        reading = Reading(**traces.about.get("reading", {}))
    except (TypeError, AttributeError) as error:
        raise SenseGymError("the traces' about must be a dict, with no reading of your own in it") from error
    history = check_count("the traces' history", traces.about.get("history", 1))
    replay = traces.replay and traces.replay.bind(config.model, config.distance, config.cue, tolerance)
    model_name = str(traces.about.get("model", "recorded"))
    return _Source(RecordedCoasts(traces), replay, tolerance, traces.horizon, model_name, history, reading)


def _open_log(source: Any, choices: Choices, config: TrackingConfig) -> _Source:
    if config.tolerance is None:
        raise SenseGymError("give a tolerance: the largest acceptable error, in the data's own units")
    if config.cue is not None:
        raise SenseGymError("cue does not apply to a log: give it to record_traces, and certify those traces")
    log = read_trajectories(source, choices, load_model(config.model).uses_actions)
    coasts = ModelCoasts(replace(config, free_keys=log.free_keys), convert_log(log))
    reading, model_name = replace(log.reading, notes=coasts.notes), get_model_name(config.model)
    return _Source(coasts, coasts.replay, config.tolerance, MAX_DEADLINE, model_name, coasts.history, reading)


def _certify_source(source: _Source, alpha: float, scheduler: Any) -> Certificate:
    coasts, replay, tolerance, history = source.coasts, source.replay, source.tolerance, source.history
    needed = episodes_needed(alpha)
    whole = Part(coasts, coasts.firsts, coasts.ends, coasts.clusters).select(~coasts.copies)
    fits = scheduler is not None and whole.episodes >= needed + MIN_FITTING_COUNT
    marked = marked_for_test(coasts.traces, fits) if isinstance(coasts, RecordedCoasts) else None
    calibration, held_out = hold_out(whole, needed + fits * MIN_FITTING_COUNT, marked)
    if replay:
        calibration, held_out = calibration.sample(needed), held_out.sample(needed)
    deadline, envelope, reason = source.search_deadline(calibration, alpha)
    check = cache(partial(source.check_deadline, calibration, held_out, alpha))
    score = None
    if calibration.episodes < needed:
        reason = (
            f"too few independent episodes: {whole.episodes}, and level {alpha:g} needs at least {needed}"
        )
    elif deadline is not None:
        score, reason = check(deadline)
    notes, scheduled, fixed, tracked_deadline = [*source.reading.notes], None, None, None
    if fits and deadline is not None:
        from sensegym.certification.scheduler_proof import certify_scheduler

        parts = [part.sample(needed) for part in (*set_aside_fitting(calibration, needed), held_out)]
        _, calibration, held_out = parts
        if not reason:
            fixed = source.check_deadline(calibration, held_out, alpha, deadline)[0]
        deadline = None
        scheduled, score, reason = certify_scheduler(scheduler, parts, replay, tolerance, alpha, history)
    elif replay is None:
        notes += _findings(envelope, deadline, source.horizon)
    elif deadline is not None:
        from sensegym.certification.packing import track_deadline

        tracked_deadline = track_deadline(deadline, replay.spec)
    if scheduler is not None and not fits:
        notes.append(f"No scheduler was fitted: that takes at least {needed + MIN_FITTING_COUNT} episodes.")
    if copies := np.count_nonzero(coasts.copies):
        notes.append(note_copies(copies))
    reading, online = replace(source.reading, notes=notes), None
    if isinstance(coasts, ModelCoasts) and not replay:
        reading = replace(reading, main_error=main_error(coasts, envelope.estimate))
    if reason and not replay:
        online = replay_online(whole, tolerance, alpha, envelope.estimate, source.horizon, history)
    return Certificate(
        deadline=None if reason else deadline,
        reason=reason,
        score=score,
        scheduled=scheduled,
        fixed=fixed,
        online=online,
        estimate=check(envelope.estimate)[0],
        tolerance=float(tolerance),
        alpha=float(alpha),
        model=source.model_name,
        history=history,
        delay=replay.spec.config.delay if replay else 0,
        replayed=replay is not None,
        tracked_deadline=tracked_deadline,
        episodes=whole.episodes,
        calibration_episodes=calibration.episodes,
        held_out_episodes=held_out.episodes,
        episodes_needed=needed,
        reading=reading,
        envelope=np.array(envelope.points),
    )


def certify(
    source: Any,
    tolerance: float | None = None,
    *,
    alpha: float = DEFAULT_ALPHA,
    scheduler: SchedulerLike | None = None,
    model: Any = None,
    distance: Callable[[Any, Any], float] | None = None,
    cue: Callable[[Any], float] | None = None,
    ground_truth: Names = None,
    delay: int = 0,
    free_keys: Names = None,
    columns: Names = None,
    episode: Names = None,
    time: Names = None,
    actions: Names = None,
    angles: Names = None,
    topic: str | None = None,
) -> Certificate:
    """Find how long a model may coast on a log, and certify that deadline.

    With 95% confidence, the expected share of a new episode's steps that lie in violated intervals is at most
    `alpha`, and so is the expected share of its intervals. This holds under the recorded actions, for
    episodes like the log's. If episodes are too few, or the held-out ones refute the deadline, `certified` is
    false and `reason` says why.

    Columns go by name, in any case, or by number from 1. Those that you do not give are found as described
    below. Where the log is ambiguous, a `SenseGymError` names the options to choose from.

    A file of arrays may have any of these layouts. An array in a group goes by its path, such as
    `obs/robot0_eef_pos`, and a bare matrix is a table without a header.

    | Layout | As written by |
    |---|---|
    | A row per step, with `episode_ends`, `lengths` or an episode column | Diffusion Policy |
    | A row per step, with flags such as `terminals` and `timeouts` | D4RL |
    | A numbered group or array per episode, such as `data/demo_0` or `episode_0` | robomimic, Minari |
    | `(episodes, steps, size)`, with `lengths` or a `mask` if their lengths differ | Batched rollouts |
    | `obs` and `acts`, split by `indices` | imitation |
    | `(steps, envs, size)`, with `episode_starts` | Stable-Baselines3's rollout buffer |

    Args:
        source: The path of a log or of traces, `Traces`, a polars frame, a dict of columns, or a list of
            episodes. An episode is a `(steps, size)` array, a tuple of that and its actions, or a dict of
            arrays. An episode's actions may be one row short.
        tolerance: The largest acceptable error, in the data's units. Traces may bring their own.
        alpha: The level: the acceptable share of violated intervals, and of steps in them.
        scheduler: A name, class, instance or `.py` file, to fit and certify in place of a fixed deadline. Of
            a large log, fitting, calibration and the check each take a sample of about 200,000 rows, and at
            level 0.1 of 90 to 1,000 episodes.
        model: `"hold"` (the default), `"velocity"`, a function `(belief, action) -> belief`, or any other
            model. A belief is one row of coordinates.
        distance: A function `(belief, truth) -> float`. By default it is Euclidean.
        cue: Only for a file of traces that keep their episodes: the cue that they were recorded with.
        ground_truth: The columns that the error is measured against. Nothing else sees them. By default the
            coordinates are the truth.
        delay: The rows from a sense to its delivery.
        free_keys: The columns that arrive unbilled on every row. The model then gets a dict, with a key for
            each name that you give here and in `columns`.
        columns: The coordinates, or the stem of their names, such as `joint`. By default, a vector called
            `state`, `obs` or `observations`. Else the remaining numbers without indices, rewards and
            `next_*`, if they are one quantity: their names differ only in an axis or a number, and state
            the same unit.
        episode: The columns that tell episodes apart, or `"none"`. By default, a name such as `episode`,
            `track`, `trial` or `run`. Else a name such as `id` or `agent_id`, a time that starts again, and
            flags such as `done`, `timeouts` or `is_first`.
        time: The column that orders and spaces the rows, or `"none"`. By default a `stamp`, else a name such
            as `t`, `time` or `sec` (with its `nanosec` or `nanos`), else `frame` or `step`, else a column of
            dates. In a bag it is `header.stamp`, else the message's own clock, else its arrival, which is the
            column `time` (`log_time` if the message has a `time`).
        actions: The columns that the model gets as its action. By default `action`, `actions`, `acts`, or
            `action_0` and so on. Else the names that start with `action` or `control`, if they are of one
            kind.
        angles: The coordinates that wrap around, or the four of a quaternion. By default, an angle is a
            column that jumps by nearly a full turn, with a name such as `yaw`, `theta` or `heading`. A
            quaternion is four columns of unit length, called `qx qy qz qw`, `quat` or `orientation`.
        topic: The topic of a bag or an MCAP file, or the sheet of a workbook. For `/tf`, add the frame:
            `/tf:base_link`, or `/tf:odom:base_link` for its pose in `odom`.

    Returns:
        The certificate, or the reason why there is none. Print it for a summary.

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> walks = np.random.default_rng(0).normal(0, 0.1, (60, 100, 2)).cumsum(axis=1)
        >>> certificate = sensegym.certify(walks, tolerance=1.0)
        >>> certificate.certified, certificate.episodes
        (True, 60)
    """
    check_level("alpha", alpha)
    if tolerance is not None:
        check_positive("tolerance", tolerance)
    if scheduler is not None:  # Schedulers load numba, which a deadline does without.
        from sensegym.certification.scheduler_proof import own_scheduler

        scheduler = own_scheduler(scheduler)
    config = TrackingConfig(model, tolerance, distance, cue, delay=delay)
    choices = Choices.of(
        columns, episode, time, actions, angles, topic, ground_truth=ground_truth, free_keys=free_keys
    )
    if isinstance(source, str | PathLike) and is_archive(Path(source)):
        source = load_traces(Path(source))
    with seed_global_generators(0):
        if isinstance(source, Traces):
            choices.refuse("traces")
            return _certify_source(_open_traces(source, config), alpha, scheduler)
        return _certify_source(_open_log(source, choices, config), alpha, scheduler)
