"""What played episodes leave behind: their totals, their steps with errors revealed, and their intervals."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sensegym.core.world import Observation
from sensegym.errors import SenseGymError


@dataclass(frozen=True)
class Episodes:
    """Per-episode totals. Every array has one entry per seed."""

    seeds: np.ndarray
    clusters: np.ndarray  # The seed, or the recording where the task replays.
    totals: dict[str, np.ndarray]  # By the names in `ledger.TOTALS`.
    outcomes: dict[str, np.ndarray]  # (episodes, 2): numerator and denominator.
    longest_coast: int = 0  # Of them all.
    foreseen: bool = False  # Whether the clairvoyant played them.
    # By metric, where the threshold was found on these episodes: what each one adds to the numerator through
    # its effect on that threshold. They sum to 0, so they change intervals and tests, and no estimate.
    adjustments: dict[str, np.ndarray] = field(default_factory=dict)
    # Adjustments are proportional to an estimated slope, and use the steep end of its error bar. By metric,
    # this is the factor that gives them at the flat end.
    flat_scales: dict[str, float] = field(default_factory=dict)

    def select(self, rows: np.ndarray | slice) -> Episodes:
        """These rows, without adjustments, which hold only for all episodes together."""
        return replace(
            self,
            seeds=self.seeds[rows],
            clusters=self.clusters[rows],
            totals={name: column[rows] for name, column in self.totals.items()},
            outcomes={name: pairs[rows] for name, pairs in self.outcomes.items()},
            adjustments={},
            flat_scales={},
        )

    @classmethod
    def joined(cls, parts: Sequence[Episodes]) -> Episodes:
        """One after another, with the totals that every part has."""
        names = dict.fromkeys(name for part in parts for name in part.outcomes)
        parts = [part.with_outcomes(names) for part in parts]
        total_names = [name for name in parts[0].totals if all(name in part.totals for part in parts)]
        metrics = dict.fromkeys(metric for part in parts for metric in part.adjustments)
        return cls(
            seeds=np.concatenate([part.seeds for part in parts]),
            clusters=np.concatenate([part.clusters for part in parts]),
            totals={name: np.concatenate([part.totals[name] for part in parts]) for name in total_names},
            outcomes={name: np.concatenate([part.outcomes[name] for part in parts]) for name in names},
            longest_coast=max(part.longest_coast for part in parts),
            foreseen=parts[0].foreseen,
            adjustments={
                metric: np.concatenate([part.get_adjustments(metric) for part in parts]) for metric in metrics
            },
            flat_scales={
                metric: min(part.flat_scales.get(metric, 1.0) for part in parts) for metric in metrics
            },
        )

    def get_adjustments(self, metric: str) -> np.ndarray:
        """One for each episode; zeros if `metric` has none."""
        return self.adjustments.get(metric, np.zeros(len(self.seeds)))

    def with_outcomes(self, names: Iterable[str]) -> Episodes:
        """With a 0 for each of these outcomes that it lacks, as when no episode told of success."""
        blank = np.tile([0.0, 1.0], (len(self.seeds), 1))
        return replace(
            self, outcomes={name: self.outcomes.get(name, blank) for name in (*self.outcomes, *names)}
        )

    def ratio(self, numerator: str, denominator: str) -> float:
        return float(self.totals[numerator].sum() / self.totals[denominator].sum())

    @property
    def budget(self) -> float:
        return self.ratio("senses", "played_steps")

    @property
    def weighted_icv(self) -> float:
        return self.ratio("violated_interval_steps", "steps")


def find_intervals(opens: np.ndarray, violations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split a series of steps at each one that `opens` an interval, as the first must.

    Returns each interval's first index, and the index within it of its first violation, or infinity.
    """
    starts = np.flatnonzero(opens)
    first_violations = np.minimum.reduceat(np.where(violations, np.arange(len(opens)), np.inf), starts)
    return starts, first_violations - starts


@dataclass(frozen=True)
class Intervals:
    """The intervals of a `Recording`, episode by episode. Each array has an entry for each interval.

    A sense on an episode's last step opens no interval here.

    Attributes:
        episode: Its episode's column in the recording.
        cluster: Its episode's seed, or its trace if the task replays traces.
        coasted: The number of its coasting steps.
        first_violation: Its first violated coasting step, counted from 1, or infinity.
        cue: The cue of the sense that opened it. If the episode ends before its delivery, the last cue.
        eventful: Whether the task's rare event struck on one of its coasting steps.
        risky: The true risk label if the task has one, or else whether it was violated.
        visible_cue: The cue that the scheduler saw on its first step. With a delay, an earlier sense's.

    Examples:
        >>> import sensegym
        >>> class Curious(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         print(set(data.rollout(episodes=2).intervals().episode.tolist()))
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> policy = sensegym.calibrate(Curious, "SenseGym/Linear-Coast-v0", 0.1, episodes=4)
        {0, 1}
    """

    episode: np.ndarray
    cluster: np.ndarray
    coasted: np.ndarray
    first_violation: np.ndarray
    cue: np.ndarray
    eventful: np.ndarray
    risky: np.ndarray
    visible_cue: np.ndarray


@dataclass(frozen=True)
class Recording:
    """Fitting episodes with their errors shown, as `data.rollout` returns them.

    Arrays have the shape (steps, episodes, ...). Index t holds the choice for step t + 1, and what followed.

    Attributes:
        obs: What the scheduler was handed.
        running: False past an episode's end, where the other arrays mean nothing.
        sensed: Whether the step sensed.
        misses: The same as `error`, but None if the env has no tolerance.
        delivered_cue: The `cue` of the last sense that was requested, which `obs` has only after the delay.
        event: Whether the task's rare event struck.
        risky: The open interval's true risk label, or None if the task has none.
        episodes: Each episode's seed, totals and outcomes.

    Examples:
        >>> import sensegym
        >>> class Curious(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         print(data.rollout(episodes=2).error.shape)
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> policy = sensegym.calibrate(Curious, "SenseGym/Linear-Coast-v0", 0.1, episodes=4)
        (999, 2)
    """

    obs: Observation
    running: np.ndarray
    sensed: np.ndarray
    misses: np.ndarray | None
    delivered_cue: np.ndarray
    event: np.ndarray
    risky: np.ndarray | None
    episodes: Episodes

    @property
    def error(self) -> np.ndarray:
        """The prediction's error; on a sensed step, what coasting would have given.

        With a delay of d steps, a choice takes effect d steps later, so this is the error of that step.
        """
        if self.misses is None:
            raise SenseGymError("this scheduler learns from errors, but the env has no tolerance")
        return self.misses

    @property
    def nbytes(self) -> int:
        """About how much memory it takes, in bytes."""
        return sum(array.nbytes for array in self.obs.values()) + 16 * self.running.size

    def intervals(self) -> Intervals:
        """The same episodes, summed up by interval."""
        episode, step = np.nonzero(self.running.T)
        age, coasting = self.obs["age"][step, episode, 0], ~self.sensed[step, episode]
        starts, first_violation = find_intervals(age == 1, coasting & ~(self.error[step, episode] <= 1))
        opening = step[starts], episode[starts]
        return Intervals(
            episode=episode[starts],
            cluster=self.episodes.clusters[episode[starts]],
            coasted=np.add.reduceat(coasting, starts, dtype=int),
            first_violation=first_violation + 1,
            cue=self.delivered_cue[opening],
            eventful=np.logical_or.reduceat(coasting & self.event[step, episode], starts),
            risky=np.isfinite(first_violation) if self.risky is None else self.risky[opening],
            visible_cue=self.obs["cue"][opening][:, 0],
        )
