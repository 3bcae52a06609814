"""Exact violation chances on the switch bench, and the best score that any honest scheduler can expect."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtr

from sensegym.errors import SenseGymError, check_count, check_range
from sensegym.tasks.switch import Switch

ERROR_CELLS = 201
CUE_CELLS = 400
BISECTIONS = 40


def _independent_intervals(**settings: Any) -> Switch:
    world = Switch(1, **settings)
    if world.rule("persistent") or world.rule("reset_fraction"):
        raise SenseGymError("exact values need independent intervals: no persistent, and no reset_fraction")
    return world


def violation_chances(horizon: int, **settings: Any) -> np.ndarray:
    """The chance of a violation on the Switch task, by the length of the coast.

    The error's density is carried forward on a grid over the tolerated range. What leaves it has violated.

    Args:
        horizon: The longest coast, in steps.
        **settings: Those of `SenseGym/Switch-Coast-v0`, apart from `persistent` and `reset_fraction`.

    Returns:
        An array of shape (2, horizon + 1). Column `h` is the chance of a violation within `h` coasting
            steps, for the safe type and for the risky one.

    Examples:
        >>> from sensegym.tasks.switch_optimum import violation_chances
        >>> violation_chances(19)[:, 19].round(3)
        array([0.044, 0.543])
    """
    world = _independent_intervals(**settings)
    noise = world.rule("noise") / world.rule("tolerance")
    edges = np.linspace(-1, 1, ERROR_CELLS + 1)
    centres = (edges[:-1] + edges[1:])[:, None] / 2
    calm_step, expansive_step = (
        np.diff(ndtr((edges - world.rule(name) * centres) / noise)) for name in ("growth", "expansive_growth")
    )
    switching = np.array([[0.0], [world.rule("switch_chance")]])
    calm, expansive = np.zeros((2, 2, ERROR_CELLS))
    calm[:, ERROR_CELLS // 2] = 1
    chances = np.zeros((2, check_count("horizon", horizon, least=0) + 1))
    for coasted in range(1, horizon + 1):
        calm, expansive = (1 - switching) * calm @ calm_step, (expansive + switching * calm) @ expansive_step
        chances[:, coasted] = 1 - (calm + expansive).sum(axis=1)
    return np.clip(chances, 0, 1)


def bayes_frontier(budgets: Sequence[float] | np.ndarray, **settings: Any) -> np.ndarray:
    """The optimum of the Switch task: the lowest weighted ICV that a scheduler can expect.

    A score significantly below it means that the truth has leaked to the scheduler. The tests check for that.

    Nothing is learned while coasting, so the best policy picks an interval's length from its cue. At a price
    per step, it picks the length that minimises violated steps minus that price times the length.

    Args:
        budgets: Senses per step.
        **settings: Those of `SenseGym/Switch-Coast-v0`, apart from `persistent` and `reset_fraction`.

    Returns:
        The optimum at each budget, by numerical integration.

    Examples:
        >>> from sensegym.tasks.switch_optimum import bayes_frontier
        >>> bayes_frontier([0.04, 0.068, 0.1]).round(3)
        array([0.135, 0.043, 0.012])
    """
    world = _independent_intervals(**settings)
    share, separation = world.rule("risky_share"), world.rule("cue_separation")
    edges = np.concatenate([[-np.inf], np.linspace(-5, separation + 5, CUE_CELLS - 1), [np.inf]])
    # (cue cells, 2): the joint chance of each cell and type.
    joint = np.diff(ndtr(edges[:, None] - [0, separation]), axis=0) * [1 - share, share]
    lengths = np.arange(1, world.episode_steps + 1)
    violated_steps = joint @ violation_chances(world.episode_steps - 1, **settings) * lengths
    steps = joint.sum(axis=1, keepdims=True) * lengths

    def best(price: float) -> tuple[float, float]:
        """The mean length of an interval, and its mean violated steps."""
        choice = np.arange(CUE_CELLS), np.argmin(violated_steps - price * steps, axis=1)
        return steps[choice].sum(), violated_steps[choice].sum()

    def score(budget: float) -> float:
        period = 1 / check_range("budget", budget, 1 / world.episode_steps, 1)
        low, high = 0.0, float(world.episode_steps)
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if best(middle)[0] < period else (low, middle)
        periods, violated = np.transpose([best(low), best(high)])
        return float(np.interp(period, periods, violated)) / period

    return np.array([score(budget) for budget in budgets])
