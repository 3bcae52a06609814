"""A deadline that follows the errors which senses reveal, after adaptive conformal inference.

Gibbs and Candès (2021) move a level by rate * (alpha - missed) after each outcome. Here that moves the log
of the period, and a *credit* as well, which starts at 0 and is kept within `MOST_CREDIT` of that:

    credit += alpha - passed,

where `passed` is 1 if the sense found the tolerance passed. Call such a sense *late* if it ends a coast. One
that follows another at once ends none: no prediction stood in for the sensor, and no clock could be earlier.

The clock coasts only on a credit of at least 1 - alpha, so a late sense leaves at least 0. The floor thus
never forgives one, and every sense adds at most alpha - late. Among any n senses in a row, sum up to the
last late one:

    late senses <= alpha n + (credit before) - (credit after) <= alpha n + (credit before).

That is alpha n from the clock's start, and at most alpha n + MOST_CREDIT from anywhere, on any sequence.
"""

import math
from numbers import Real
from typing import Any

import numpy as np

from sensegym.errors import SenseGymError, check_count, check_level, check_positive
from sensegym.stats.certificates import DEFAULT_ALPHA

RATE = 0.2
MOST_CREDIT = 5
# A calm stretch may stretch the first period this many times, or to this many steps, and no further.
MOST_GROWTH, LEAST_CEILING = 3, 30
ROUNDING = 1e-9


def longest_deadline(deadline: int) -> int:
    """The usual limit on an adaptive deadline, which a calm stretch would otherwise grow without end.

    Args:
        deadline: The first deadline, in coasting steps.

    Returns:
        The deadline whose intervals are three times as long, and at least 30.

    Examples:
        >>> from sensegym.toolkit import longest_deadline
        >>> longest_deadline(4), longest_deadline(19)
        (30, 59)
    """
    return max(MOST_GROWTH * (deadline + 1) - 1, LEAST_CEILING)


def online_guarantee(alpha: float) -> str:
    return (
        f"Whatever the errors, at most {100 * alpha:g}% of the senses so far are late. A sense is late if it "
        "ends a coast and finds the error above the tolerance."
    )


class AdaptiveDeadlines:
    """The online clock's rule, for many episodes at once.

    Each sense has a gain of `alpha - 1` if it finds the error above the tolerance, and else of `alpha`. The
    gain is added to a credit, which starts at 0 and stays between -5 and 5. While the credit is below
    `1 - alpha`, the deadline is 0. Otherwise it is the period's whole part less 1, and `rate` times the gain
    is added to the logarithm of the period. The period stays between just under 2 steps and `longest + 1`.

    Args:
        rows: The number of episodes.
        alpha: The acceptable share of late senses.
        deadline: The first deadline, in coasting steps.
        longest: The longest deadline.
        rate: How fast the period moves.

    Examples:
        >>> import numpy as np
        >>> from sensegym.toolkit import AdaptiveDeadlines
        >>> rule = AdaptiveDeadlines(rows=2, alpha=0.5, deadline=4, longest=30)
        >>> rule.update(sensed=True, passed=np.array([False, True]))
        >>> rule.deadlines
        array([4., 0.])
    """

    def __init__(self, rows: int, alpha: float, deadline: float, longest: int, rate: float = RATE) -> None:
        self.alpha, self.rate = alpha, rate
        self._highest = math.log(longest + 1)
        self._lowest = min(math.log(2) - rate, self._highest)  # A little short of one coasting step.
        self._first = min(max(math.log(deadline + 1), self._lowest), self._highest)
        self._log_periods, self._credits = np.full(rows, self._first), np.zeros(rows)

    def reset(self, mask: np.ndarray) -> None:
        """Start the rows of this mask again, with the first deadline and no credit."""
        self._log_periods[mask], self._credits[mask] = self._first, 0

    @property
    def periods(self) -> np.ndarray:
        """The steps from one sense to the next, before rounding down and whatever the credit."""
        return np.exp(self._log_periods)

    @property
    def _in_credit(self) -> np.ndarray:
        return self._credits >= 1 - self.alpha

    @property
    def deadlines(self) -> np.ndarray:
        """The coasting steps that each row is allowed now."""
        return np.where(self._in_credit, np.floor(self.periods + ROUNDING) - 1, 0)

    def update(self, sensed: Any, passed: Any, on_credit: bool = True) -> None:
        """Learn from the rows that have just `sensed`, and whether their error `passed` the tolerance.

        Set `on_credit` to False if the rows ran on `periods` and not on `deadlines`.
        """
        gains = sensed * (self.alpha - passed)
        tried = self._in_credit if on_credit else True  # A period that was not in use has shown nothing.
        self._log_periods = (self._log_periods + self.rate * gains * tried).clip(self._lowest, self._highest)
        self._credits = (self._credits + gains).clip(-MOST_CREDIT, MOST_CREDIT)

    def halve(self) -> None:
        """Halve every row's period."""
        self._log_periods = np.maximum(self._log_periods - math.log(2), self._lowest)


class OnlineClock:
    """A clock for your own loop that adapts its deadline to the errors that senses reveal.

    A sense is late if it ends a coast and finds the error above the tolerance. Whatever the errors, at most
    `alpha` of the senses so far are late. To keep that promise, a new clock senses on about `1 / alpha` steps
    in a row before it first coasts. `sensegym.toolkit.AdaptiveDeadlines` has the rule.

    Args:
        tolerance: The largest acceptable error.
        alpha: The acceptable share of late senses.
        deadline: The first deadline, in coasting steps.
        longest: The longest deadline. By default it allows three of the first intervals, or 30 steps if
            that is more.
        history: The readings in a row that the model starts from. `tick` is true that many times in a row.

    Attributes:
        senses: The senses so far, without the first of each episode, which reveals no error.
        passed: Those that found the error above the tolerance.
        late: Those that found it so at the end of a coast.

    Examples:
        >>> import sensegym
        >>> clock = sensegym.OnlineClock(tolerance=1.0, deadline=4)
        >>> for _ in range(100):
        ...     if clock.tick():
        ...         clock.observe(0.2)
        >>> clock.late, clock.deadline > 4
        (0, True)
    """

    belief = None  # It leaves the model to you.

    def __init__(
        self,
        tolerance: float,
        alpha: float = DEFAULT_ALPHA,
        deadline: int = 1,
        longest: int | None = None,
        history: int = 1,
    ) -> None:
        self.tolerance, self.alpha = check_positive("tolerance", tolerance), check_level("alpha", alpha)
        check_count("deadline", deadline, least=0)
        longest = longest_deadline(deadline) if longest is None else longest
        self.longest = check_count("longest", longest, least=deadline)
        self.history = check_count("history", history)
        self.senses = self.passed = self.late = 0
        self._rule = AdaptiveDeadlines(1, alpha, deadline, self.longest)
        self._unchecked = False  # Whether the episode is in its first coast.
        self.reset()

    @property
    def deadline(self) -> int:
        """The coasting steps that it would allow after a sense now."""
        return int(self._rule.deadlines[0])

    @property
    def guarantee(self) -> str:
        """What it guarantees, in words."""
        return online_guarantee(self.alpha)

    def reset(self) -> None:
        """Start an episode: the next tick senses.

        What the clock has learned stays. If the last episode ended in its first coast, the period is halved,
        since that coast may have been what ended it.
        """
        if self._unchecked:  # Else a deadline so long that it ends every episode would never be found out.
            self._rule.halve()
        self.steps_to_sense = self.history  # 0 on the step of a sense's last reading.
        self._owed = self._coasts = self._checked = self._unchecked = self._reading = False

    def tick(self, action: Any = None) -> bool:
        """Call once a step: True means sense now, and False that the model's prediction will do."""
        if self.steps_to_sense == 0:
            if self._owed:
                self.observe(math.inf)
            self.steps_to_sense = self.deadline + 1
            self._owed, self._coasts = True, self.steps_to_sense > 1
        self.steps_to_sense -= 1
        self._reading = self.steps_to_sense < self.history
        self._unchecked |= not (self._reading or self._checked)
        return self._reading

    def observe(self, error: float) -> None:
        """After a reading, give its distance from the prediction.

        A NaN counts as above the tolerance, and so does a sense without this call. With a history, the first
        reading of a sense is the one that counts.
        """
        if not self._reading:
            raise SenseGymError("observe(error) goes after a tick() that returned True")
        if not self._owed:
            return
        error = error.item() if np.size(error) == 1 and hasattr(error, "item") else error
        if not isinstance(error, Real) or error < 0:
            raise SenseGymError(f"the error must be one distance, of at least 0, got {error!r:.60}")
        passed = not error <= self.tolerance
        self._rule.update(True, passed)
        self.senses += 1
        self.passed += passed
        self.late += passed and self._coasts
        self._checked |= self._unchecked
        self._owed = self._unchecked = False

    def __repr__(self) -> str:
        return f"<OnlineClock at deadline {self.deadline}: {self.late:,} of {self.senses:,} senses were late>"
