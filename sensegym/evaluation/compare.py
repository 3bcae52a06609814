"""Several schedulers on the same episodes, with paired tests."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from sensegym.errors import SenseGymError, check_choice
from sensegym.evaluation.env_runner import EnvLike, EnvRunner
from sensegym.evaluation.evaluate import evaluate
from sensegym.evaluation.ranks import list_ratio_versions, result_ranks
from sensegym.evaluation.scoring import RATIOS, SHARES, Result, with_outcomes
from sensegym.evaluation.tables import metric_label, result_columns, result_title
from sensegym.report.progress import progress
from sensegym.report.tables import PAGE_WIDTH, Table, render_text
from sensegym.scheduling.policy import Policy
from sensegym.scheduling.registry import SHIPPED, SchedulerLike, make_scheduler, scheduler_name
from sensegym.stats.paired import SIGNIFICANCE, all_pairs

Entrant = SchedulerLike | Policy


@dataclass(frozen=True)
class PairedTest:
    """The metric of `first` minus that of `second`. `p_value` is Holm-adjusted over all pairs."""

    first: str
    second: str
    difference: float
    standard_error: float
    p_value: float

    @property
    def significant(self) -> bool:
        return self.p_value < SIGNIFICANCE


def comparable(results: Iterable[Result], metric: str | None) -> tuple[list[Result], str]:
    """The results with the same outcomes, as an env may tell only of a success; and the metric."""
    results = list(results)
    if successes := any("success" in result.per_episode.outcomes for result in results):
        results = [with_outcomes(result, ["success"]) for result in results]
    usual = "success" if successes else "return"
    return results, metric or (usual if math.isnan(results[0].weighted_icv) else "weighted_icv")


def is_higher_better(metric: str) -> bool:
    return metric not in RATIOS and not metric.startswith("-")


class Comparison:
    """Several schedulers' results on the same episodes, best first.

    Print it for a table, loop over it for the results, or index it by a scheduler's name.

    Args:
        results: One result per scheduler, all on the same test episodes.
        metric: What to rank by, as in `compare`.

    Attributes:
        tests (list): The paired test of every pair, as `test` returns it.
        higher_is_better (bool): Whether more of the metric is better.

    Examples:
        >>> import sensegym
        >>> comparison = sensegym.compare(["random", "uniform"], "SenseGym/Switch-Coast-v0", 0.1, episodes=50)
        >>> comparison.rank("uniform"), comparison["uniform"].budget
        (1, 0.1)
        >>> comparison.test("uniform", "random").significant
        True
    """

    def __init__(self, results: Iterable[Result], metric: str | None = None) -> None:
        results, metric = comparable(results, metric)
        self.metric = name = metric.removeprefix("-")
        self.higher_is_better = is_higher_better(metric)
        sign = -1 if self.higher_is_better else 1
        self.results = sorted(results, key=lambda result: (self._unfit(result), sign * result.figure(name)))
        self.tests = [
            PairedTest(*pair, difference.value, difference.standard_error, difference.p_value)
            for pair, difference in all_pairs(*list_ratio_versions(self.results, name)).items()
        ]

    def _unfit(self, result: Result) -> bool:
        """An outcome bought by overspending, or a budget without a certificate, comes after all others."""
        if self.metric == "budget":
            return not result.certified
        return result.overspent and self.metric not in SHARES  # A share has been charged for it.

    def __contains__(self, name: object) -> bool:
        return any(name in (result.scheduler, result) for result in self.results)

    def __getitem__(self, name: str) -> Result:
        by_name = {result.scheduler: result for result in self.results}
        return by_name[check_choice("scheduler", name, by_name)]

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def test(self, first: str, second: str) -> PairedTest:
        """Test whether two schedulers differ, by a paired t-test over episodes.

        Returns:
            The `difference` of the first's metric minus the second's, its `standard_error`, the `p_value`
                after Holm's correction over all pairs, and whether that is `significant` at 5%.
        """
        pair = self[first].scheduler, self[second].scheduler
        for test in self.tests:
            if (test.first, test.second) == pair:
                return test
            if (test.second, test.first) == pair:
                return replace(test, first=first, second=second, difference=-test.difference)
        raise SenseGymError(f"a paired test needs two different schedulers, got {first!r} twice")

    @cached_property
    def _ranks(self) -> dict[str, int]:
        ranked = [result for result in self if not result.per_episode.foreseen]
        ranks: dict[str, int] = {}
        for _, group in groupby(ranked, self._unfit):
            among = result_ranks(list(group), self.metric, self.higher_is_better)
            ranks |= {name: len(ranks) + rank for name, rank in among.items()}
        return ranks

    def rank(self, name: str) -> int | None:
        """A scheduler's rank, by the leaderboard's rule for ties, as in 1, 1, 3.

        The clairvoyant has no rank, and takes none away. When the metric is the budget, schedulers with no
        certificate come last. When it is an outcome, those that overspent do.
        """
        return self._ranks.get(self[name].scheduler)

    def to_dict(self) -> dict[str, Any]:
        """The results with their ranks, and the paired tests, ready for JSON."""
        return {
            "results": [result.to_dict() | {"rank": self.rank(result.scheduler)} for result in self.results],
            "tests": [asdict(test) for test in self.tests],
        }

    def _columns(self, result: Result) -> dict[str, Any]:
        """The metric leads, unless it is among the usual columns."""
        columns, label = result_columns(result), metric_label(self.metric)
        if self.metric in RATIOS and label in columns:
            return columns
        interval = "{:.4g} to {:.4g}".format(*result.interval(self.metric))
        return {label: result.figure(self.metric), "95% interval": interval} | columns

    def __repr__(self) -> str:
        columns = [self._columns(result) for result in self]
        headers = list(dict.fromkeys(header for column in columns for header in column))
        rows = [
            [
                self.rank(result.scheduler),
                result.scheduler + " (pretrained)" * bool(result.pretrained),
                *map(column.get, headers),
            ]
            for result, column in zip(self, columns, strict=True)
        ]
        table = Table(
            result_title(self.results[0]), ["rank", "scheduler", *headers], rows, keys=["scheduler"]
        )
        guarantees = dict.fromkeys(f"Certified: {result.guarantee}." for result in self if result.certified)
        return render_text(table, *(textwrap.fill(each, PAGE_WIDTH) for each in guarantees))


def by_name(schedulers: Iterable[Entrant] | Mapping[str, Entrant]) -> dict[str, Entrant]:
    """Each under its own name, or under a mapping's. A shipped one stays a name, and the others are built."""
    if isinstance(schedulers, str) or not isinstance(schedulers, Iterable):
        raise SenseGymError(f"give a list of schedulers, got {schedulers!r}")
    given = list(schedulers.values() if isinstance(schedulers, Mapping) else schedulers)
    built = [item if isinstance(item, Policy) else make_scheduler(item) for item in given]
    own_names = [item.name if isinstance(item, Policy) else scheduler_name(item) for item in built]
    names = list(map(str, schedulers)) if isinstance(schedulers, Mapping) else own_names
    if not names or len(set(names)) < len(names):
        raise SenseGymError(f"the schedulers need different names, got {names}; a dict can name them")
    shipped = (isinstance(item, str) and item in SHIPPED for item in given)
    return {
        name: item if keep else made
        for name, item, made, keep in zip(names, given, built, shipped, strict=True)
    }


def compare(
    schedulers: Iterable[Entrant] | Mapping[str, Entrant],
    env: EnvLike,
    budget: float | None = None,
    *,
    metric: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Comparison:
    """Score several schedulers on the same episodes, and rank them.

    Args:
        schedulers: A list of anything that `evaluate` takes. A dict gives them names of your choice.
        env: A task's id, a task of your own, or a function that makes an env.
        budget: Senses per step.
        metric: What to rank by. For "weighted_icv", "icv", "eventful_icv", "violated_time", "lost_time"
            and "budget", less is better. For an outcome such as "return", more is better, unless you
            put a minus before it, as in "-steps". The default is the weighted ICV; with `alpha` it is
            the budget, and without a tolerance it is success or else return.
        env_kwargs: The task's settings.
        **options: Other arguments of `evaluate`, such as `alpha`, `episodes` and `seed`.

    Returns:
        The results, their ranks and the paired tests.

    Examples:
        >>> import sensegym
        >>> comparison = sensegym.compare(["random", "uniform"], "SenseGym/Switch-Coast-v0", 0.1, episodes=50)
        >>> [result.scheduler for result in comparison]
        ['uniform', 'random']
    """
    named = by_name(schedulers)
    with EnvRunner(env, env_kwargs, shared=True) as env_runner:
        env_runner.check_metric(metric)
        results = [
            replace(evaluate(scheduler, env_runner, budget, **options), scheduler=name)
            for name, scheduler in progress(named.items(), "Comparing", logged=False)
        ]
    return Comparison(results, metric or ("budget" if options.get("alpha") is not None else None))
