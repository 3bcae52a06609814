"""The frozen protocol: which tasks are ranked, at which budgets and level, on how many episodes."""

import tomllib
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from sensegym.bundled import ROOT


@dataclass(frozen=True)
class Cell:
    """One task at one budget: the arguments of one `evaluate` call."""

    env: str
    budget: Any  # A float, or None for a frozen policy.
    episodes: int
    calibration_episodes: int | None
    seed: int

    def __str__(self) -> str:
        return f"on {self.env} at budget {self.budget:g}"


@dataclass(frozen=True)
class CertificateCell:
    """One task at the least budget that is certified: the arguments of one `evaluate` call."""

    env: str
    alpha: float
    episodes: int
    calibration_episodes: int
    seed: int

    def __str__(self) -> str:
        return f"on {self.env} at level {self.alpha:g}"


AnyCell = Cell | CertificateCell


@dataclass(frozen=True)
class Protocol:
    """The fields after `certificates` change no result. A group's tasks count as one in overall scores."""

    version: int
    cells: tuple[Cell, ...]
    certificates: tuple[CertificateCell, ...] = ()
    slow: tuple[str, ...] = field(default=(), compare=False)
    families: dict[str, str] = field(default_factory=dict, compare=False)
    groups: dict[str, str] = field(default_factory=dict, compare=False)
    delayed: tuple[str, ...] = field(default=(), compare=False)

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(cell.env for cell in self.cells))

    def cells_of(self, task: str) -> tuple[Cell, ...]:
        return tuple(cell for cell in self.cells if cell.env == task)

    def middle(self, task: str) -> Cell:
        cells = self.cells_of(task)
        return cells[len(cells) // 2]

    def drop_delayed_tasks(self) -> Protocol:
        """The part on which the clairvoyant can be scored."""
        return replace(
            self,
            cells=tuple(cell for cell in self.cells if cell.env not in self.delayed),
            certificates=tuple(cell for cell in self.certificates if cell.env not in self.delayed),
        )

    def family(self, task: str) -> str:
        """Tasks of one family run the same compiled code."""
        return self.families.get(task, task)


def parse_protocol(text: str, full: bool) -> Protocol:
    data = tomllib.loads(text)
    tasks, seed, size = data["tasks"], data["seed"], "full" if full else "quick"
    cells = tuple(
        Cell(env, budget, task["episodes"][size], task["calibration_episodes"][size], seed)
        for env, task in tasks.items()
        for budget in task["budgets"]
    )
    slow = tuple(env for env, task in tasks.items() if task.get("slow"))
    families = {env: task["family"] for env, task in tasks.items() if "family" in task}
    groups = {env: task["group"] for env, task in tasks.items() if "group" in task}
    delayed = tuple(env for env, task in tasks.items() if task.get("delayed"))
    protocol = Protocol(data["version"], cells, (), slow, families, groups, delayed)
    if not full:
        kept = (cell for cell in cells if cell.env not in slow or cell == protocol.middle(cell.env))
        return replace(protocol, cells=tuple(kept))
    certificates = (
        CertificateCell(
            env,
            data["alpha"],
            task["episodes"]["certificate"],
            task["calibration_episodes"]["certificate"],
            seed,
        )
        for env, task in tasks.items()
    )
    return replace(protocol, certificates=tuple(certificates))


@cache
def load_protocol(full: bool = True) -> Protocol:
    """The leaderboard's protocol, or its quick form: few episodes, no certificates, and one budget on slow
    tasks."""
    return parse_protocol((ROOT / "eval" / "protocol.toml").read_text("utf-8"), full)
