"""Certify any scheduler, by the evaluator's own test on a replay of the log.

The replay shows a scheduler only what its clock can know in time.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from sensegym.certification.clocks import LAST_ERROR, Shown
from sensegym.certification.deadlines import Score, refutation, with_violations
from sensegym.certification.packing import Scheduled, model_sample
from sensegym.certification.windows import Part, RecordedCoasts, error_envelope
from sensegym.core.records import Recording
from sensegym.core.seeds import Split, episode_seeds
from sensegym.datasets.trajectories import check_size
from sensegym.errors import SenseGymError
from sensegym.evaluation.certificate_search import cheapest_certificate
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.hypothesis_test import guaranteed_ratios
from sensegym.evaluation.recording import record_episodes
from sensegym.scheduling.clairvoyant import Clairvoyant
from sensegym.scheduling.registry import SchedulerLike, make_scheduler, scheduler_name
from sensegym.scheduling.running import clone_scheduler
from sensegym.scheduling.scheduler import Scheduler
from sensegym.traces.coasts import (
    MAX_ERROR_COUNT,
    SHORTEST_HORIZON,
    ModelCoasts,
    acts,
    drift_from,
    spans_to_rows,
    stored_beliefs,
)
from sensegym.traces.format import Traces
from sensegym.traces.model_replay import ModelReplay

REPLAY = "SenseGym/Trace-Coast-v0"
SPLITS = Split.FIT, Split.THRESHOLD, Split.TEST
HORIZON_PERIODS = 8  # Of a fixed deadline. A scheduler may halve the senses, and coast for three of its own.


def own_scheduler(scheduler: SchedulerLike) -> Scheduler:
    if isinstance(made := make_scheduler(scheduler), Clairvoyant):
        raise SenseGymError("the clairvoyant reads the truth, so no control loop can run it")
    return copy.deepcopy(made)


def _modelled(coasts: ModelCoasts, rows: np.ndarray, horizon: int) -> dict[str, Any]:
    horizon = min(horizon, max(SHORTEST_HORIZON, MAX_ERROR_COUNT // len(rows)))
    check_size(f"a scheduler's replay of horizon {horizon}", len(rows), 2 * horizon)
    errors, travel = drift_from(coasts, rows, horizon, None)
    return {"errors": errors, "travel": travel, "belief": stored_beliefs(coasts, rows)}


def _recorded(traces: Traces, rows: np.ndarray) -> dict[str, Any]:
    names = ("errors", "travel", "cue", "belief", "features")
    return {name: getattr(traces, name)[rows].astype(np.float32) for name in names}


def _traces(
    parts: list[Part], replay: ModelReplay | None, tolerance: float, alpha: float, history: int
) -> tuple[Traces, Shown | None]:
    """The fitting, calibration and held-out episodes as three splits."""
    coasts = parts[0].coasts
    firsts, lengths, clusters = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("firsts", "lengths", "clusters")
    )
    rows = spans_to_rows(firsts, lengths)
    shards = np.repeat(SPLITS, [len(part.ends) for part in parts])
    if replay:  # It measures its own errors.
        errors, replay = np.zeros((len(rows), 1)), replay.select(rows)
        return Traces(
            np.cumsum(lengths), errors, clusters=clusters, shards=shards, tolerance=tolerance, replay=replay
        ), None
    if isinstance(coasts, RecordedCoasts):
        arrays, acting = _recorded(coasts.traces, rows), bool(coasts.traces.about.get("acts"))
    else:
        longest = int(parts[0].lengths.max()) - 1
        period = error_envelope(parts[0], tolerance, alpha, longest).estimate + 1
        horizon = max(SHORTEST_HORIZON, min(HORIZON_PERIODS * period, longest))
        arrays, acting = _modelled(coasts, rows, horizon), acts(coasts)
    # Past the horizon a replay reports the last recorded error, which a clock has not seen, if it is large.
    arrays["errors"][:, -1] = np.fmin(arrays["errors"][:, -1], LAST_ERROR * tolerance)
    if acting and history > 1:  # A sense is decided before its first reading, and so before these actions.
        arrays["travel"] = None
    traces = Traces(np.cumsum(lengths), **arrays, clusters=clusters, shards=shards, tolerance=tolerance)
    return traces, Shown.of(traces, history, acting)


def _cost(recording: Recording, history: int) -> Score:
    """Rows that two senses share are read once. An episode's end is taken to cut a sense short."""
    ages, running, sensed = recording.obs["age"][..., 0].astype(int), recording.running, recording.sensed
    episodes, last = recording.episodes, (running.sum(axis=0) - 1, np.arange(running.shape[1]))
    later = np.minimum(ages, history)[running & sensed].sum()
    cut_short = np.minimum(ages[last], history - 1)[~sensed[last]].sum()
    read = history * len(episodes.seeds) + later + cut_short
    rows = (episodes.totals["steps"] + history - 1).sum()
    return Score(episodes.longest_coast, episodes.budget, float(1 - read / rows))


def certify_scheduler(
    scheduler: Any,
    parts: list[Part],
    replay: ModelReplay | None,
    tolerance: float,
    alpha: float,
    history: int,
) -> tuple[Scheduled, Score, str | None]:
    """Fit on the first part, prove on the second and check on the third. A reason withholds it."""
    traces, shown = _traces(parts, replay, tolerance, alpha, history)
    counts = {split: np.count_nonzero((traces.shards == split) & ~traces.copies) for split in SPLITS}
    scored = Split.TEST if counts[Split.TEST] else Split.THRESHOLD
    with EnvRunner(REPLAY, {"path": traces}) as env_runner:
        episodes = int(max(counts[Split.FIT], counts[Split.THRESHOLD]))
        policy = cheapest_certificate(scheduler, env_runner, alpha, episodes, seed=0, watchdog=True)
        seeds = episode_seeds(0, scored, int(counts[scored]))
        recording = record_episodes(
            env_runner, clone_scheduler(policy.scheduler), policy.threshold, seeds, keys=()
        )
    score, name, reason = _cost(recording, history), scheduler_name(scheduler), None
    if scored == Split.TEST:
        ratios = guaranteed_ratios(recording.episodes)
        score, reason = with_violations(score, ratios), refutation(ratios, alpha, name)
    if not policy.certified:
        how = "even with a sense on every step" if scheduler.threshold is None else "at its fixed threshold"
        reason = f"the scheduler {name} fails level {alpha:g} {how}"
    policy.tracking = replay.spec if replay else None
    scheduled, coasts = Scheduled(policy, shown, parts[0].episodes), parts[0].coasts
    if isinstance(coasts, ModelCoasts) and not replay:
        rows = spans_to_rows(parts[0].firsts, parts[0].lengths - 1)
        scheduled = replace(scheduled, model=coasts.model, sample=model_sample(coasts, rows))
    return scheduled, score, reason
