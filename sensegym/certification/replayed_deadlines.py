"""Test deadlines by running the tracker through a log, where the errors of coasts cannot be looked up."""

import itertools
from dataclasses import dataclass

import numpy as np

from sensegym.certification.deadlines import MAX_DEADLINE, ladder
from sensegym.certification.windows import Envelope, Part
from sensegym.core.rollout import NativeBatch, run_rollout
from sensegym.core.sensing import Sensing
from sensegym.report.progress import progress
from sensegym.stats.bounds import by_cluster, padded_bound
from sensegym.stats.guarantee import episodes_needed, proves
from sensegym.stats.paired import Ratio
from sensegym.traces.model_replay import ModelReplay, ModelReplayWorld

DEADLINES_PER_ROLLOUT = 8  # For a batched model, which takes more rows at little cost.
MAX_ESTIMATE_STEPS = 20_000  # Of each episode, where they are too few for a proof.
SHARES = (("violated_interval_steps", "steps"), ("violated_intervals", "intervals"))


@dataclass(frozen=True)
class DeadlineRun:
    deadline: int
    ratios: list[Ratio]  # By episode, for each of `SHARES`.
    peaks: np.ndarray  # Each interval's largest error, in tolerances.

    @property
    def worst_share(self) -> float:
        return max(float(violated.sum() / whole.sum()) for violated, whole in self.ratios)


def replay_deadlines(
    replay: ModelReplay, part: Part, deadlines: tuple[int, ...], max_steps: int | None = None
) -> list[DeadlineRun]:
    """Play every episode of `part` under each deadline, in one batch."""
    spans = np.tile(np.column_stack([part.firsts, part.ends - 1, part.clusters]), (len(deadlines), 1))
    row_deadlines = np.repeat(deadlines, len(part.ends))
    sensing = Sensing(ModelReplayWorld(len(spans), replay, lambda seeds: spans))
    ledger, peaks, interval_counts = sensing.ledger, np.zeros(len(spans)), np.ones(len(spans), int)
    closed: list[tuple[np.ndarray, np.ndarray]] = []

    def track_peaks() -> None:
        rows = np.flatnonzero(ledger["intervals"] > interval_counts)
        closed.append((row_deadlines[rows], peaks[rows]))
        peaks[rows], interval_counts[:] = 0, ledger["intervals"]
        np.maximum(peaks, sensing.status["error"], out=peaks)

    def choose(obs: dict[str, np.ndarray]) -> np.ndarray:
        track_peaks()
        return obs["age"][:, 0] > row_deadlines

    run_rollout(NativeBatch(sensing), np.arange(len(spans)), choose, max_steps=max_steps)
    track_peaks()
    peak_deadlines, all_peaks = map(np.concatenate, zip(*closed, (row_deadlines, peaks), strict=True))
    runs = []
    for deadline, totals in zip(deadlines, ledger.reshape(len(deadlines), -1), strict=True):
        ratios = [tuple(by_cluster(part.clusters, totals[bad], totals[whole])) for bad, whole in SHARES]
        runs.append(DeadlineRun(deadline, ratios, all_peaks[peak_deadlines == deadline]))  # type: ignore[arg-type]
    return runs


def search_deadlines(
    replay: ModelReplay, part: Part, alpha: float
) -> tuple[int | None, Envelope, DeadlineRun]:
    """The longest proved deadline, the envelope with its estimate, and the run that senses on every step.

    Deadlines are tested in order from 0. The proof ends at the first that fails the test, and the estimate at
    the first whose violated share is above `alpha`.
    """
    tolerance, is_proving = replay.spec.config.tolerance or 1.0, part.episodes >= episodes_needed(alpha)
    max_steps = None if is_proving else MAX_ESTIMATE_STEPS
    deadlines = [0, *ladder(min(MAX_DEADLINE, int(part.lengths.max()) - 1))]
    groups = itertools.batched(
        deadlines, DEADLINES_PER_ROLLOUT if replay.spec.is_batched else 1, strict=False
    )
    proved, envelope, runs = None, Envelope(), []
    for group in progress(groups, "Replaying deadlines"):
        for run in replay_deadlines(replay, part, group, max_steps):
            runs.append(run)
            quantiles = tolerance * np.quantile(run.peaks, [0.5, 1 - alpha], method="higher")
            violated, intervals = run.ratios[1]
            share = violated.sum() / intervals.sum()
            envelope.points.append((run.deadline, *quantiles, share, padded_bound(violated, intervals)))
            is_proving = is_proving and proves(run.ratios, alpha)
            if is_proving:
                proved = run.deadline
            if run.worst_share > alpha:
                return proved, envelope, runs[0]
            envelope.estimate = run.deadline
    return proved, envelope, runs[0]


def explain_failure(every_step: DeadlineRun, alpha: float) -> str:
    """Why not even deadline 0 is proved."""
    share = f"{every_step.worst_share:.1%} of the steps are past the tolerance"
    if every_step.worst_share <= alpha:
        return f"with a sense on every step {share}, and proving level {alpha:g} for that takes more episodes"
    return (
        f"even with a sense on every step {share}, and the level allows {100 * alpha:g}%: the sensor is too "
        "noisy or too late for this tolerance"
    )
