"""Count violations in coasts that start anywhere, and sum them up as an envelope."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from sensegym.models.nested import take_rows
from sensegym.stats.bounds import by_cluster, padded_bound
from sensegym.stats.guarantee import episodes_needed
from sensegym.traces.coasts import ModelCoasts
from sensegym.traces.format import Traces

# Long windows overlap, so a random sample of about WINDOW_STEPS / age of them says as much as all would.
WINDOW_STEPS, MOST_WINDOWS, FEWEST_WINDOWS, FEWEST_VIOLATIONS = 1_000_000, 50_000, 2000, 200
POINTS_PER_DOUBLING = 32  # Of the envelope as it is plotted.
BATCH_ROWS = 65_536
SAMPLED_ROWS, SAMPLED_EPISODES, SAMPLED_MARGIN = (
    200_000,
    1000,
    3,
)  # The last in multiples of the episodes needed.


class RecordedCoasts:
    """Traces behind the face of `ModelCoasts`."""

    def __init__(self, traces: Traces) -> None:
        self.traces, self.errors = traces, traces.errors
        self.ends = traces.episode_ends.astype(np.int64)
        self.firsts, self.clusters = self.ends - traces.lengths, traces.clusters
        self.copies = traces.copies

    def begin(self, rows: np.ndarray) -> np.ndarray:
        return np.empty((len(rows), 0))

    def advance(self, beliefs: np.ndarray, starts: np.ndarray, age: int) -> tuple[np.ndarray, np.ndarray]:
        return beliefs, self.errors[starts, age - 1].astype(float)


@dataclass(frozen=True)
class Part:
    """Some stretches of the data: the rows `firsts[i]` to `ends[i] - 1`."""

    coasts: ModelCoasts | RecordedCoasts
    firsts: np.ndarray
    ends: np.ndarray
    clusters: np.ndarray

    def select(self, keep: np.ndarray) -> Part:
        return Part(self.coasts, self.firsts[keep], self.ends[keep], self.clusters[keep])

    @property
    def lengths(self) -> np.ndarray:
        return self.ends - self.firsts

    @property
    def episodes(self) -> int:
        return len(np.unique(self.clusters))

    def shuffled_clusters(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(np.unique(self.clusters))

    def sample(self, needed: int) -> Part:
        """As many of the episodes as a scheduler's replay can afford."""
        affordable = SAMPLED_ROWS * self.episodes // max(self.lengths.sum(), 1)
        count = max(min(affordable, SAMPLED_EPISODES), SAMPLED_MARGIN * needed)
        return self.select(np.isin(self.clusters, self.shuffled_clusters()[:count]))

    def violated(self, starts: np.ndarray, limits: np.ndarray, tolerance: float) -> np.ndarray:
        """Whether each coast passes the tolerance within its limit. Those from one row are run as one."""
        rows, index = np.unique(starts, return_inverse=True)
        longest, clean = np.zeros((2, len(rows)), np.int64)
        np.maximum.at(longest, index, limits)
        for offset in range(0, len(rows), BATCH_ROWS):
            batch = slice(offset, offset + BATCH_ROWS)
            for live, worst in self.running_maxima(rows[batch], longest[batch]):
                clean[batch][live] += worst <= tolerance
        return clean[index] < limits

    def running_maxima(
        self, starts: np.ndarray, limits: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For ages 1, 2, ...: the coasts whose limit reaches that far, and each one's worst error so far."""
        live = np.arange(len(starts))
        beliefs, worst = self.coasts.begin(starts), np.zeros(len(starts))
        for age in range(1, limits.max(initial=0) + 1):
            inside = limits[live] >= age
            if not inside.all():
                live, beliefs, worst = live[inside], take_rows(beliefs, np.flatnonzero(inside)), worst[inside]
            beliefs, errors = self.coasts.advance(beliefs, starts[live], age)
            worst = np.maximum(worst, np.where(np.isnan(errors), np.inf, errors))
            yield live, worst


@dataclass
class Envelope:
    """The running maximum of the error by age, over the windows that fit whole into their episode."""

    deadline: int = 0  # The last age up to which every bound is at most alpha.
    estimate: int = 0  # The same for the shares themselves.
    deadline_met_risk: bool = False  # Whether violations ended the search, and not a lack of data.
    estimate_met_risk: bool = False
    diverged: bool = False
    # Rows of age, median, 1 - alpha quantile, violated share and its upper bound.
    points: list[tuple[float, ...]] = field(default_factory=list)


def _windows(part: Part, horizon: int, alpha: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Start rows, their clusters and how far each is followed, all drawn without a look at the data."""
    counts, generator = part.lengths - 1, np.random.default_rng(0)
    totals, fewest = np.cumsum(counts), max(FEWEST_WINDOWS, int(FEWEST_VIOLATIONS / alpha))
    picks = np.sort(generator.choice(totals[-1], min(totals[-1], max(MOST_WINDOWS, fewest)), replace=False))
    stretch = np.searchsorted(totals, picks, side="right")
    room = totals[stretch] - picks
    rank = generator.permutation(len(picks)) + 1
    followed = np.where(rank <= fewest, horizon, np.minimum(WINDOW_STEPS // rank, horizon))
    return part.ends[stretch] - 1 - room, part.clusters[stretch], np.minimum(room, followed)


def error_envelope(part: Part, tolerance: float, alpha: float, horizon: int) -> Envelope:
    """Follow coasts from anywhere, a little past the first age at which too many are violated.

    A window that its episode cuts short drops out. Counted as clean, it would flatter long deadlines.
    """
    envelope, needed = Envelope(), episodes_needed(alpha)
    starts, clusters, limits = _windows(part, horizon, alpha)
    spans = part.lengths - 1
    for age, (live, worst) in enumerate(part.running_maxima(starts, limits), 1):
        violated = worst > tolerance
        share, spans = violated.mean(), spans[spans >= age]
        if envelope.estimate == age - 1:
            envelope.estimate_met_risk = bool(share > alpha)
            # A share of alpha cannot be seen in fewer than 1 / alpha separate windows.
            envelope.estimate += bool(share <= alpha and (spans // age).sum() * alpha >= 1)
        plotted = age % (1 + age // POINTS_PER_DOUBLING) == 0
        if plotted or envelope.deadline == age - 1:
            violations, windows = by_cluster(clusters[live], violated, np.ones(len(live)))
            bound = padded_bound(violations, windows)
            if envelope.deadline == age - 1:
                envelope.deadline_met_risk = bound > alpha and len(windows) >= needed
                envelope.deadline += bound <= alpha
            if plotted:
                envelope.points.append(
                    (age, *np.quantile(worst, [0.5, 1 - alpha], method="higher"), share, bound)
                )
        if age > 1.5 * max(envelope.estimate, envelope.deadline) + 3:
            break
        envelope.diverged |= age <= envelope.estimate + 1 and bool(np.isinf(worst).any())
    return envelope
