"""The labels and values that tables show of a result."""

from typing import Any

from sensegym.core.ledger import LOST_DISTANCE
from sensegym.evaluation.scoring import Result

LABELS = {
    "weighted_icv": "weighted ICV",
    "icv": "ICV",
    "eventful_icv": "event ICV",
    "violated_time": "share of steps that are violations",
    "lost_time": f"share of steps over {LOST_DISTANCE:g} tolerances",
}


def metric_label(metric: str) -> str:
    return LABELS.get(metric, metric.replace("_", " "))


def _known(figures: dict[str, Any]) -> dict[str, Any]:
    """By label, those that have a value: without a tolerance, the shares have none."""
    return {
        metric_label(name): value for name, value in figures.items() if value is not None and value == value
    }


def score_columns(result: Result) -> dict[str, float | None]:
    return {
        LABELS["weighted_icv"]: result.weighted_icv,
        "upper bound": result.weighted_icv_u95,
        LABELS["icv"]: result.icv,
        LABELS["eventful_icv"]: result.eventful_icv,
    }


def result_columns(result: Result) -> dict[str, Any]:
    """The main figures, for a row among other schedulers."""
    certified = result.certified if result.target_budget is None else None
    return _known(
        {"budget": result.budget, "certified": certified, **score_columns(result), **result.outcomes}
    )


def result_figures(result: Result) -> dict[str, Any]:
    """Every figure, for a table of its own."""
    figures = {
        "budget": result.budget,
        "weighted_icv": result.weighted_icv,
        "upper bound on the weighted ICV": result.weighted_icv_u95,
        "icv": result.icv,
        "upper bound on the ICV": result.icv_u95,
        "eventful_icv": result.eventful_icv,
        "violated_time": result.violated_time,
        "lost_time": result.lost_time,
        "longest coast": result.longest_coast,
        **result.outcomes,
        "pretrained": result.pretrained,
        "certified": result.certified,
        "charged for overspending": result.overspent,
    }
    return _known(figures)


def result_title(result: Result) -> str:
    budget = "with no set budget" if result.target_budget is None else f"at budget {result.target_budget:g}"
    return f"{result.env} {budget}, {result.episodes:,} test episodes"
