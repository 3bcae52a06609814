"""What does each part of `hazard-clock` contribute? Scores it with some parts removed."""

import contextlib
import sys
from typing import Any
from unittest import mock

import numpy as np
import tyro

import sensegym
from sensegym.cli.output import emit
from sensegym.errors import check_choice
from sensegym.evaluation.protocol import load_protocol
from sensegym.report.progress import progress
from sensegym.report.tables import Table
from sensegym.scheduling.parts import training

# The test and fitting episodes of each task.
EPISODES = {
    "PushT": (2000, 1000),
    "VNJEPA": (1500, 1000),
    "Navigation": (1000, 1000),
    "HalfCheetah": (250, 250),
    "Hopper": (250, 250),
}
method: Any = sys.modules[type(sensegym.make_scheduler("hazard-clock")).__module__]
compute_hazard_gradient, input_choices = method.compute_hazard_gradient, method.input_choices


def compute_gradient_without_log_error(*arguments: Any) -> np.ndarray:
    gradient = compute_hazard_gradient(*arguments)
    gradient[method.LOG_ERROR] = 0
    return gradient


def choose_inputs_without_displacements(*arguments: Any, **keywords: Any) -> list[dict[str, Any]]:
    choices = input_choices(*arguments, **keywords)
    for inputs in choices:
        inputs.pop("displacements", None)
    return choices


def compute_identity_basis(covariance: np.ndarray) -> np.ndarray:
    """In this basis, SOAP is AdamW."""
    return np.eye(len(covariance), dtype=np.float32)


# For each part, the scheduler's attributes to set or the function to replace, so that it is removed.
REMOVALS: dict[str, dict[str, Any] | tuple[Any, str, Any]] = {
    "rounds": {"rounds": 0},
    "correction": {"trust": 0.0},
    "memory": (method, "add_memory", lambda network, generator: network),
    "displacements": (method, "input_choices", choose_inputs_without_displacements),
    "log-error": (method, "compute_hazard_gradient", compute_gradient_without_log_error),
    "soap": (training, "compute_eigenbasis", compute_identity_basis),
}
# The last three parts are small, and easier to see through the noise of a fit when they go together.
VARIANTS = ("rounds", "correction", "memory", "displacements+log-error+soap")


def score_without(parts: list[str], task: str, seed: int) -> float:
    scheduler, cell = (
        sensegym.make_scheduler("hazard-clock"),
        load_protocol().middle(f"SenseGym/{task}-Coast-v0"),
    )
    episodes, fitting_episodes = EPISODES[task]
    with contextlib.ExitStack() as patches:
        for part in parts:
            removal = REMOVALS[check_choice("part", part, REMOVALS)]
            if isinstance(removal, dict):
                vars(scheduler).update(removal)
            else:
                patches.enter_context(mock.patch.object(*removal))
        return sensegym.evaluate(
            scheduler,
            cell.env,
            cell.budget,
            episodes=episodes,
            calibration_episodes=fitting_episodes,
            seed=seed,
        ).weighted_icv


def main(
    tasks: tuple[str, ...] = tuple(EPISODES), variants: tuple[str, ...] = VARIANTS, seed: int = 113
) -> None:
    """Print each variant's weighted ICV over the complete scheduler's, at each task's middle budget.

    Args:
        tasks: Any of PushT, VNJEPA, Navigation, HalfCheetah and Hopper.
        variants: What to remove: rounds, correction, memory, displacements, log-error or soap, or several
            of them joined by +.
        seed: A development seed. The leaderboard's is 0.
    """
    columns: list[list[float]] = []
    for task in progress(tasks, "Scoring"):
        complete_score = score_without([], check_choice("task", task, EPISODES), seed)
        columns.append([])
        for variant in variants:
            is_unchanged = variant == "memory" and task != "Navigation"  # Only free keys bring a memory.
            score = complete_score if is_unchanged else score_without(variant.split("+"), task, seed)
            columns[-1].append(score / complete_score)
    rows = ([variant, *ratios] for variant, *ratios in zip(variants, *columns, strict=True))
    emit(False, None, Table("Weighted ICV over the complete scheduler's", ["without", *tasks], rows))


if __name__ == "__main__":
    tyro.cli(main)
