"""The best that any scheduler can expect, on the tasks that declare it to `register_task`."""

import pkgutil
from functools import cache

from scipy.optimize import brentq

from sensegym.core.registry import TASKS

BUDGET_PRECISION = 1e-5


@cache
def optimal_score(task: str, budget: float) -> float | None:
    """The least expected weighted ICV at this budget, with default settings. None where it is unknown."""
    optimum = TASKS[task].optimum
    return None if optimum is None else float(pkgutil.resolve_name(optimum)([budget])[0])


@cache
def optimal_senses(task: str, alpha: float) -> float | None:
    """The budget below which no scheduler's expected weighted ICV is at most `alpha`.

    A true certificate costs at least this, and more for the margin that finite episodes call for.
    """
    if TASKS[task].optimum is None:
        return None

    def excess(budget: float) -> float:
        return (optimal_score(task, budget) or 0.0) - alpha

    budget = 0.5
    while excess(budget) <= 0:
        budget /= 2
    return float(brentq(excess, budget, 2 * budget, xtol=BUDGET_PRECISION))
