"""A fixed deadline, as a policy like any other and as a clock for a user's own control loop."""

from typing import Any

from sensegym.errors import check_count
from sensegym.scheduling.policy import Policy
from sensegym.scheduling.registry import make_scheduler
from sensegym.scheduling.running import Threshold


class Clock(Policy):
    """A fixed deadline, which says on which steps to read the sensor.

    It is also a `Policy`, so `evaluate` and `WithScheduler` take it.

    Args:
        deadline: The coasting steps allowed after a sense.
        history: The readings in a row that the model starts from. `tick` is true that many times in a row.

    Examples:
        >>> import sensegym
        >>> clock = sensegym.Clock(deadline=2)
        >>> [clock.tick() for _ in range(6)]
        [True, False, False, True, False, False]
    """

    belief = None  # It leaves the model to you.

    def __init__(self, deadline: int, history: int = 1) -> None:
        self.deadline = check_count("deadline", deadline, least=0)
        self.history = check_count("history", history)
        super().__init__(make_scheduler("drift-clock"), Threshold(deadline + 1), 1 / (deadline + 1))
        self.reset()

    def reset(self) -> None:
        """Start an episode: the next tick senses."""
        self._phase = 0

    def observe(self, observation: Any) -> None:
        """A fixed deadline needs no observation, so this does nothing."""

    def tick(self, action: Any = None) -> bool:
        """Call once a step: True means sense now, and False that the model's prediction will do."""
        due = self._phase < self.history
        self._phase = (self._phase + 1) % (self.deadline + 1)
        return due

    def __repr__(self) -> str:
        return f"Clock(deadline={self.deadline}, history={self.history})"

    @property
    def name(self) -> str:
        """Its name in a table of results."""
        return f"deadline {self.deadline}"
