"""What another stopping rule would have done on recorded steps, without playing it.

A recorded coast also shows every earlier stop. So a rule's budget, its violations and the worth of each
choice can be read from old recordings, as far as its intervals start as theirs did.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from sensegym.core.compiled import kernel
from sensegym.core.records import Recording
from sensegym.core.world import Observation

FIRST = 1
"""In `Steps.outcome`: coasting this step would be the interval's first violation."""
ALREADY = 2
"""In `Steps.outcome`: the interval was violated before this step."""
LEVEL_MARGIN, LEVEL_PRECISION = 10.0, 0.03
HEAVIEST = 8.0  # The most that one step may weigh.


@kernel
def _reach(out: np.ndarray, chances: np.ndarray, played: np.ndarray, ages: np.ndarray) -> None:
    for step in range(len(out)):
        if ages[step] == 1:
            out[step] = 1
        else:
            odds = (1 - chances[step - 1]) / max(1 - played[step - 1], 1e-6)
            out[step] = min(out[step - 1] * odds, HEAVIEST) if out[step - 1] > 1e-9 else 0


@kernel
def _back_up(
    targets: np.ndarray,
    gains: np.ndarray,
    costs: np.ndarray,
    if_sensed: np.ndarray,
    if_coasted: np.ndarray,
    chances: np.ndarray,
    sensed: np.ndarray,
    last: np.ndarray,
    discount: float,
    trace: float,
) -> None:
    onward = within = 0.0  # The cost from the next step on: through later senses, and up to the first.
    for step in range(len(targets) - 1, -1, -1):
        kept, chance = 0.0 if last[step] else discount, chances[step]
        sensing, coasting = if_sensed[step], if_coasted[step]
        targets[step] = costs[step] + kept * onward
        if sensed[step]:
            onward = chance * (sensing + trace * (targets[step] - sensing)) + (1 - chance) * coasting
        else:
            onward = chance * sensing + (1 - chance) * targets[step]
            coasting = costs[step] + kept * within
        gains[step] = coasting - sensing
        within = chance * sensing + (1 - chance) * coasting


def crossing(too_low: Callable[[float], bool], urgency: np.ndarray) -> float:
    """Find a threshold by bisection, to within 0.03.

    Args:
        too_low: Says whether a threshold is too low.
        urgency: The urgencies. The search goes 10 beyond them on each side.

    Returns:
        About the highest threshold that is still too low.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import crossing
        >>> urgency = np.arange(10.0)
        >>> round(crossing(lambda threshold: np.mean(urgency >= threshold) > 0.2, urgency))
        7
    """
    low, high = float(urgency.min()) - LEVEL_MARGIN, float(urgency.max()) + LEVEL_MARGIN
    while high - low > LEVEL_PRECISION:
        middle = (low + high) / 2
        low, high = (middle, high) if too_low(middle) else (low, middle)
    return low


class Steps(NamedTuple):
    """Recorded steps, from which to work out what another rule would have done.

    A recorded coast also shows every earlier stop. So a rule's budget and violations can be estimated without
    playing it. A rule is given as its chance of a sense on each step. Every array has one entry per step,
    episode after episode.

    Attributes:
        features: The inputs for a network.
        error: The error, had the step coasted.
        outcome: What coasting would have met: 0 for no violation, `FIRST` or `ALREADY`.
        age: The step's age.
        sensed: Whether it sensed.
        last: Whether it ends its episode.
        played: The recorded rule's chance of a sense.

    Examples:
        >>> import sensegym
        >>> from sensegym.toolkit import Steps
        >>> class Curious(sensegym.Scheduler):
        ...     def fit(self, budget, data):
        ...         steps = Steps.of(data.rollout(), lambda obs: obs["age"].T, played=budget)
        ...         print(round(steps.budget(steps.age >= 5), 1))
        ...
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> policy = sensegym.calibrate(Curious, "SenseGym/Switch-Coast-v0", 0.1, episodes=8)
        0.2
    """

    features: np.ndarray
    error: np.ndarray
    outcome: np.ndarray
    age: np.ndarray
    sensed: np.ndarray
    last: np.ndarray
    played: np.ndarray

    @classmethod
    def of(cls, recording: Recording, features: Callable[[Observation], np.ndarray], played: float) -> Steps:
        """Lay out a recording in which each step sensed with the chance `played`.

        `features` is called on each step's observations in turn, for a (width, episodes) array.
        """
        running, violation = recording.running, ~(recording.error <= 1)
        lengths, violated = running.sum(axis=0), np.zeros(running.shape[1], bool)
        columns, outcomes = [], []
        for step, sensed in enumerate(recording.sensed):
            columns.append(features({key: values[step] for key, values in recording.obs.items()}).T)
            outcomes.append(np.where(violated, ALREADY, violation[step]))
            violated = (violated | violation[step]) & ~sensed
        last = np.arange(len(running))[:, None] == lengths - 1
        grids = columns, recording.error, outcomes, recording.obs["age"][..., 0], recording.sensed, last
        seen, error, outcome, age, sensed, last = (np.swapaxes(grid, 0, 1)[running.T] for grid in grids)
        return cls(seen, error, outcome, age, sensed, last, np.full(len(age), played, np.float32))

    def select(self, mask: np.ndarray) -> Steps:
        """The steps that `mask` marks."""
        return Steps(*(column[mask] for column in self))

    def joined(self, other: Steps) -> Steps:
        """These steps, and then the other's."""
        return Steps(*map(np.concatenate, zip(self, other, strict=True)))

    def some(self, count: int, generator: np.random.Generator) -> Steps:
        """Whole episodes at random, of about `count` steps in all."""
        episodes = int(self.last.sum())
        kept = generator.permutation(episodes) < episodes * count / len(self.last)
        return self if kept.all() else self.select(kept[np.cumsum(self.last) - self.last])

    def reach(self, chances: np.ndarray) -> np.ndarray:
        """How much likelier a rule with these chances of a sense is to come to each step of an interval."""
        weights = np.empty(len(chances), np.float32)
        _reach(weights, np.asarray(chances, np.float32), self.played, self.age)
        return weights

    def budget(self, chances: np.ndarray) -> float:
        """That rule's senses per step, each episode's reset included."""
        resets = self.last.mean()
        return float((np.average(chances, weights=self.reach(chances)) + resets) / (1 + resets))

    def per_step(self, chances: np.ndarray, costs: np.ndarray) -> float:
        """Its mean cost per step, where `costs` are met by coasting."""
        return float(np.average((1 - chances) * costs, weights=self.reach(chances)) / (1 + self.last.mean()))

    def shares(self, chances: np.ndarray) -> tuple[float, float]:
        """Its weighted ICV and its ICV."""
        first = self.outcome == FIRST
        weighted = self.per_step(chances, (self.outcome == ALREADY) + (self.age + 1) * first)
        return weighted, self.per_step(chances, first) / self.budget(chances)

    def level(self, urgency: np.ndarray, budget: float) -> float:
        """The threshold at which these urgencies, with logistic noise, would spend a budget."""
        return crossing(lambda level: self.budget(expit(urgency - level)) > budget, urgency)

    def backed_up(
        self,
        chances: np.ndarray,
        costs: np.ndarray,
        if_sensed: np.ndarray,
        if_coasted: np.ndarray,
        discount: float,
        trace: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rule's cost to go after each recorded choice, and what a sense would gain over a coast.

        `costs` are those of the recorded choices. `if_sensed` and `if_coasted` are guesses of the cost to go,
        which stand in for the choice that was not made (tree backup: Precup, Sutton and Singh, 2000).
        """
        targets, gains = np.empty((2, len(costs)), np.float32)
        guesses = if_sensed, if_coasted
        _back_up(targets, gains, costs, *guesses, chances, self.sensed, self.last, discount, trace)
        return targets, gains
