"""What a study is given, and what it hands back."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

import sensegym
from sensegym.evaluation.env_runner import EnvRunner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Value = float | str | None
SHARED_LABELS = {"U95": "upper bound", "ICV U95": "upper bound", "eventful ICV": "event ICV"}


def _plain(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Named values as JSON can hold them."""
    row = {name: value.item() if isinstance(value, np.generic) else value for name, value in pairs}
    return row | {name: None for name in row if isinstance(row[name], float) and not math.isfinite(row[name])}


@dataclass(frozen=True)
class Setup:
    seed: int = 0
    quick: bool = False

    def size[Size](self, full: Size, quick: Size) -> Size:
        """`full`, or `quick` on a smoke run."""
        return quick if self.quick else full

    def evaluate(
        self,
        scheduler: Any,
        env: Any,
        budget: float | None = None,
        env_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> sensegym.Result:
        """`sensegym.evaluate` on this seed, by the papers' rules: no watchdog, and only coasts violate."""
        with EnvRunner(env, env_kwargs, counts_sense_error=False) as env_runner:
            return sensegym.evaluate(scheduler, env_runner, budget, seed=self.seed, watchdog=False, **options)


@dataclass(frozen=True)
class Claim:
    """A paper's figure beside the measured one. `holds` says whether the measurement meets `criterion`.

    `paper` is None for a claim of our own, and `holds` for one that was not tested.
    """

    what: str
    paper: Value
    measured: Value
    criterion: str
    holds: bool | None
    forced: bool = False

    @classmethod
    def at_most(cls, what: str, paper: Value, measured: float, limit: float) -> Claim:
        return cls(what, paper, measured, f"at most {limit:.3g}", measured <= limit)

    @classmethod
    def at_least(cls, what: str, paper: Value, measured: float, limit: float) -> Claim:
        return cls(what, paper, measured, f"at least {limit:.3g}", measured >= limit)

    @classmethod
    def near(cls, what: str, paper: float, measured: float, margin: float) -> Claim:
        return cls(what, paper, measured, f"within {margin:.3g}", abs(measured - paper) <= margin)

    @classmethod
    def not_tested(cls, what: str, paper: Value, why: str) -> Claim:
        return cls(what, paper, None, why, None)

    def by_construction(self, why: str) -> Claim:
        """The same claim, where algebra, the protocol or a fit makes it hold, so that it is no evidence."""
        return replace(self, criterion=f"{self.criterion}; {why}", forced=True)

    @property
    def verdict(self) -> str:
        if self.holds is None:
            return "not tested"
        return "fails" if not self.holds else "by construction" if self.forced else "holds"


@dataclass(frozen=True)
class Evidence:
    """Measurements that support the claims. `headers` are JSON keys, which `labels` reword for print."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def printed_headers(self) -> list[str]:
        labels = {**SHARED_LABELS, **self.labels}
        return [labels.get(header, header) for header in self.headers]


@dataclass(frozen=True)
class Findings:
    """`draw` fills an empty matplotlib figure. `departures` are where the study differs from the paper.

    `about` is printed first. It says what the study does, and explains the terms in its tables.
    """

    title: str
    claims: Sequence[Claim]
    draw: Callable[[Figure], None]
    tables: Sequence[Evidence] = ()
    note: str = ""
    departures: Sequence[str] = ()
    about: str = ""

    def to_dict(self) -> dict[str, Any]:
        claims = [_plain(vars(claim).items()) | {"verdict": claim.verdict} for claim in self.claims]
        tables = [
            {"title": each.title, "rows": [_plain(zip(each.headers, row, strict=True)) for row in each.rows]}
            for each in self.tables
        ]
        remarks = {"about": self.about, "note": self.note, "departures": list(self.departures)}
        return {"title": self.title, "claims": claims, "tables": tables, **remarks}
