"""A scheduler's cheapest certificate on a task, or why it has none."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from sensegym.errors import SenseGymError
from sensegym.evaluation.compare import Entrant
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.evaluate import evaluate
from sensegym.evaluation.protocol import CertificateCell
from sensegym.evaluation.scoring import Result
from sensegym.report.tables import Table

EVERY_STEP = 1.0  # What is left to do without a certificate.
NOT_CERTIFIED = "not certified"
MAX_REASON_LENGTH = 400


@dataclass(frozen=True)
class Cheapest:
    """`result` is the certified policy's, on the test episodes. Without a certificate there is a `reason`."""

    scheduler: str
    env: str
    result: Result | None = None
    reason: str | None = None

    @property
    def senses(self) -> float:
        """Per step, as they count in a ranking. So failing never scores better than any certificate."""
        return self.result.budget if self.result else EVERY_STEP

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"result": self.result and self.result.to_dict()}

    def __str__(self) -> str:
        return f"{self.result.budget:.4f} ({self.result.weighted_icv:.3f})" if self.result else NOT_CERTIFIED


def find_cheapest(name: str, scheduler: Entrant, env_runner: EnvRunner, cell: CertificateCell) -> Cheapest:
    try:
        result = evaluate(
            scheduler,
            env_runner,
            alpha=cell.alpha,
            episodes=cell.episodes,
            calibration_episodes=cell.calibration_episodes,
            seed=cell.seed,
        )
    except SenseGymError as error:
        reason = "".join(filter(str.isprintable, " ".join(str(error).split())))
        return Cheapest(name, cell.env, reason=reason[:MAX_REASON_LENGTH])
    if result.certified:
        return Cheapest(name, cell.env, replace(result, scheduler=name))
    reason = (
        f"it fails level {cell.alpha:g} on the calibration or the test episodes; at {result.budget:.4f} "
        f"senses per step its weighted ICV is {result.weighted_icv:.3f}, and its ICV {result.icv:.3f}"
    )
    return Cheapest(name, cell.env, reason=reason)


def task_label(task: str) -> str:
    return task.removeprefix("SenseGym/").partition("-Coast-")[0]


def certificates_title(alpha: float) -> str:
    return f"Senses per step when certified at level {alpha:g} (and the weighted ICV on the test episodes)"


def certificates_tables(
    certificates: Iterable[Cheapest], alpha: float, optima: Mapping[str, float | None]
) -> list[Table]:
    """One row per scheduler. `optima` has each task to show."""
    shown: dict[str, dict[str, str]] = {}
    for each in certificates:
        shown.setdefault(each.scheduler, {})[each.env] = str(each)
    rows = [[name, *map(by_task.get, optima)] for name, by_task in shown.items()]
    optimum: list[Any] = [["optimum", *optima.values()]] if any(optima.values()) else []
    columns = ["scheduler", *map(task_label, optima)]
    return [Table(certificates_title(alpha), columns, rows, optimum, keys=["scheduler"], compact=True)]
