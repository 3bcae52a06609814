"""Put frozen policies to the test of `stats.guarantee` in closed loop, and tie the result to its env."""

import hashlib
import itertools
import math
from collections.abc import Iterable

import numpy as np

from sensegym.core.records import Episodes
from sensegym.core.rollout import Batch
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.rollout import run_episodes
from sensegym.evaluation.scoring import cluster_ratio
from sensegym.evaluation.signatures import first_copies, signed_run
from sensegym.models.nested import stack_rows, take_rows
from sensegym.scheduling.clairvoyant import Clairvoyant
from sensegym.scheduling.policy import Policy, Proof
from sensegym.scheduling.registry import scheduler_name
from sensegym.scheduling.running import (
    ALWAYS,
    Running,
    Threshold,
    are_urgencies_close,
    clone_scheduler,
    replay_urgencies,
)
from sensegym.scheduling.scheduler import Scheduler, YesNo
from sensegym.scheduling.source_hash import compute_source_hash
from sensegym.stats.guarantee import episodes_needed, proves, refutes, require_episodes
from sensegym.stats.paired import Ratio

STAGE_ENDS = (1, 2, 3, 4, 6)  # In eighths of the episodes: where a test may stop early.
SMALLEST_STAGE = 32
CHECKED_ROWS, CHECKED_STEPS = 7, 100
MAX_STORED_BYTES = 2**20  # Of the observations in a proof.
ROWS_DEPEND = (
    "a row's urgency depends on the other episodes in the batch, or on its place among them; "
    "reduce along axis=1 only, learn any scale in fit, and draw with self.random()"
)


def guaranteed_ratios(episodes: Episodes) -> list[Ratio]:
    return [cluster_ratio(episodes, share) for share in ("weighted_icv", "icv")]


class _Run:
    """One policy's calibration episodes, played a stage at a time and only as far as they are needed."""

    def __init__(
        self, env_runner: EnvRunner, scheduler: Scheduler, threshold: Threshold, seeds: np.ndarray
    ) -> None:
        self.env_runner, self.scheduler, self.threshold = env_runner, scheduler, threshold
        size = max(math.ceil(len(seeds) / 8), SMALLEST_STAGE)
        ends = [end * size for end in STAGE_ENDS if (end + 0.5) * size < len(seeds)]
        self.stages = [seeds] if env_runner.world.replays else np.split(seeds, ends)  # Those still to play.
        self._played: list[tuple[Episodes, np.ndarray]] = []

    def advance(self) -> None:
        self._played.append(signed_run(self.env_runner, self.scheduler, self.threshold, self.stages.pop(0)))
        episodes, signatures = zip(*self._played, strict=True)
        self.episodes, self.signatures = Episodes.joined(episodes), np.concatenate(signatures)

    def finished(self) -> _Run:
        while self.stages:
            self.advance()
        return self

    def never_senses(self) -> bool:
        return self.episodes.totals["senses"].max() == 1

    def digest(self) -> str:
        setting = repr((self.env_runner.identity, [float(part) for part in self.threshold]))
        return hashlib.sha256(setting.encode() + self.signatures.tobytes()).hexdigest()


def certified_here(policy: Policy, env_runner: EnvRunner) -> bool:
    """Whether the policy's calibration episodes replay on this env exactly as they ran when it was certified.

    So another model, tolerance, wrapper or recording shows, whatever the env is called.
    """
    proof = policy.proof
    if proof is None or proof.env != env_runner.identity:
        return False
    run = _Run(env_runner, policy.scheduler, policy.threshold, proof.seeds).finished()
    return run.digest() == proof.digest and not refutes(guaranteed_ratios(run.episodes), proof.alpha)


def _record_first_steps(
    env_runner: EnvRunner, scheduler: Scheduler, threshold: Threshold, seeds: np.ndarray
) -> tuple[Observation, np.ndarray] | tuple[None, None]:
    """The first episode's first observations and urgencies, if the scheduler repeats them.

    The proof needs independent episodes, so a row's urgency must be what it would be alone.
    """
    if type(scheduler) is Clairvoyant:  # It reads its own row only, from a key that no replay has.
        return None, None
    rows: list[Observation] = []
    urgencies: list[float] = []

    def watch(batch: Batch, running: Running, obs: Observation | None) -> None:
        if len(urgencies) < len(rows):
            urgencies.append(running.urgencies[0])
        if obs is not None and len(rows) < CHECKED_STEPS:
            rows.append({key: values[0].copy() for key, values in obs.items()})

    run_episodes(
        env_runner,
        clone_scheduler(scheduler),
        threshold,
        seeds[: min(env_runner.max_batch_size, CHECKED_ROWS)],
        watch,
    )
    steps = stack_rows(rows)
    alone = replay_urgencies(scheduler, threshold, seeds[0], steps)
    if are_urgencies_close(alone, np.array(urgencies)):
        kept = slice(max(MAX_STORED_BYTES // sum(values.nbytes for values in rows[0].values()), 1))
        return take_rows(steps, kept), alone[kept]
    if are_urgencies_close(alone, replay_urgencies(scheduler, threshold, seeds[0], steps)):
        raise SenseGymError(f"{scheduler_name(scheduler)!r} cannot be certified: {ROWS_DEPEND}")
    return None, None  # It is random, which does no harm.


def _distinct(env_runner: EnvRunner, seeds: np.ndarray, needed: int) -> tuple[np.ndarray, int]:
    """The indices of the episodes that copy no earlier one, and how many of them are independent.

    A live env is searched further only if its first few episodes show a copy.
    """
    for count in (len(seeds),) if env_runner.world.replays else (max(needed, SMALLEST_STAGE), len(seeds)):
        episodes, signatures = signed_run(
            env_runner, YesNo(lambda obs: obs["age"][:, 0]), ALWAYS, seeds[:count]
        )
        if env_runner.world.replays:
            distinct = first_copies(np.column_stack([episodes.clusters, signatures]))
            return distinct, len(np.unique(episodes.clusters[distinct]))
        if len(distinct := first_copies(signatures)) == len(signatures):
            return np.arange(len(seeds)), len(seeds)
    return distinct, len(distinct)


class Prover:
    """Tests policies at level `alpha` on calibration episodes, which must have had no part in making them."""

    def __init__(self, env_runner: EnvRunner, seeds: np.ndarray, alpha: float) -> None:
        env_runner.require_errors("a certificate")
        needed = episodes_needed(alpha)
        require_episodes(len(seeds), needed, alpha)
        self._distinct, independent = _distinct(env_runner, seeds, needed)
        require_episodes(independent, needed, alpha)
        self.env_runner, self.alpha = env_runner, alpha
        self.seeds = seeds[self._distinct] if env_runner.world.replays else seeds

    def _run(self, scheduler: Scheduler, threshold: Threshold) -> _Run:
        return _Run(self.env_runner, scheduler, threshold, self.seeds)

    def _proved(self, run: _Run) -> bool:
        if self.env_runner.world.replays:
            return proves(guaranteed_ratios(run.episodes), self.alpha)
        # Copies count once. A live env may repeat itself by chance, so all episodes must pass as well.
        distinct = np.intersect1d(self._distinct, first_copies(run.signatures))
        samples = run.episodes, run.episodes.select(distinct)
        return all(proves(guaranteed_ratios(sample), self.alpha, sequential=True) for sample in samples)

    def _passes(self, run: _Run) -> bool:
        while run.stages:
            run.advance()
            if self._proved(run):
                return True
        return False

    def _search(self, scheduler: Scheduler, thresholds: Iterable[Threshold]) -> _Run:
        """Test up to the first failure. An order fixed beforehand needs no correction for many tests.

        Sensing on every step comes first, since even that can fail, as with a noisy sensor or a fall.
        """
        passed: list[_Run] = []
        for threshold in itertools.chain([ALWAYS], thresholds):
            if not self._passes(run := self._run(scheduler, threshold)):
                break
            passed.append(run)
            if run.never_senses() and run.finished().never_senses():  # No lazier one can be told from it.
                break
        # Any of those may be chosen. The choice must keep its pooled bounds over all of the episodes.
        kept = (run for run in reversed(passed) if self._proved(run.finished()))
        return next(kept, passed[0] if passed else run)

    def _frozen(self, run: _Run) -> Policy:
        env_runner = self.env_runner
        first_steps = _record_first_steps(env_runner, run.scheduler, run.threshold, self.seeds)
        digest, source_hash = run.finished().digest(), compute_source_hash(type(run.scheduler))
        recorded = env_runner.world.replays
        proof = Proof(
            self.alpha, env_runner.identity, self.seeds, digest, recorded, source_hash, *first_steps
        )
        return Policy(run.scheduler, run.threshold, run.episodes.budget, proof if self._proved(run) else None)

    def last_to_pass(self, scheduler: Scheduler, thresholds: Iterable[Threshold]) -> Threshold:
        """The last of these ever lazier thresholds that is certified, or else `ALWAYS`."""
        return self._search(scheduler, thresholds).threshold

    def laziest_policy(self, scheduler: Scheduler, thresholds: Iterable[Threshold]) -> Policy:
        """The policy at that threshold, with its proof."""
        return self._frozen(self._search(scheduler, thresholds))

    def policy(self, scheduler: Scheduler, threshold: Threshold) -> Policy:
        """The frozen policy, with its proof if it passes."""
        return self._frozen(self._run(scheduler, threshold))
