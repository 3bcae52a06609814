"""Run entries again: on the protocol's seed, to confirm them, and on secret episodes, to expose cheating."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from sensegym.board.entry import Entry
from sensegym.board.fresh import Fresh
from sensegym.board.isolation import Limits, jobs_for, run_groups
from sensegym.board.ranking import linearised, on_task, relative_score
from sensegym.board.status import Verdict
from sensegym.evaluation.checkpoints import Outcome
from sensegym.evaluation.jobs import Runner
from sensegym.evaluation.protocol import Protocol
from sensegym.evaluation.scoring import Result, cluster_ratio
from sensegym.evaluation.sweep_certificates import Cheapest
from sensegym.stats.bounds import ratio_influence
from sensegym.stats.paired import paired_difference

LAST_BITS = 1e-6  # Relative; outcomes are sums of float32.
STANDARD_ERRORS = 4.0
# Fitting on other episodes moves an honest score too, which no test error measures.
MAX_TASK_LOSS, MAX_OVERALL_LOSS = 1.1, 1.05
CERTIFICATE_DRIFT = 1.15  # One flipped decision can end the search for a certificate a few thresholds sooner.
CERTIFIED_FIGURES = {"budget": "senses per step", "weighted_icv": "weighted ICV", "icv": "ICV"}


def _list_differences(claimed: Result, rerun: Result) -> Iterator[str]:
    theirs, ours = ({**each.to_dict(), "outcomes": None, **each.outcomes} for each in (claimed, rerun))
    for key in ours | theirs:
        claim, found = theirs.get(key), ours.get(key)
        if isinstance(claim, float) and isinstance(found, float):
            claim = found if math.isclose(claim, found, rel_tol=LAST_BITS) else claim
        if claim != found:
            yield f"it claims {key} {claim}, and the run gives {found}"
    claims, columns = (
        episodes.totals | episodes.adjustments | {"flat_scales": np.array([*episodes.flat_scales.values()])}
        for episodes in (claimed.per_episode, rerun.per_episode)
    )
    if claims.keys() != columns.keys() or not all(
        np.array_equal(claims[key], columns[key]) for key in columns
    ):
        yield "its per-episode data is not the run's"


def _is_within_noise(claimed: Result, rerun: Result) -> bool:
    """Whether a few flipped decisions could explain it: they move episodes both ways, and a score little."""
    ratios = [cluster_ratio(each.per_episode, adjusted=False) for each in (claimed, rerun)]
    if len(ratios[0][0]) != len(ratios[1][0]):
        return False
    paired = paired_difference(*ratios)
    for share in ("weighted_icv", "icv", "eventful_icv"):
        (value, bound), claims = (
            [getattr(each, share + end) for end in ("", "_u95")] for each in (rerun, claimed)
        )
        if (value is None) != (claims[0] is None):
            return False
        if value is not None and max(abs(claims[0] - value), abs(claims[1] - bound)) > bound - value:
            return False
    return abs(paired.value) <= STANDARD_ERRORS * paired.standard_error


def _find_certificate_difference(claimed: Cheapest, rerun: Cheapest) -> str | None:
    if claimed.result and rerun.result:
        return next(_list_differences(claimed.result, rerun.result), None)
    if claimed.result or rerun.result:
        return f"it claims {claimed}, and the run gives {rerun}"
    return None


def confirm(entry: Entry, rerun: Entry) -> Verdict:
    """Judge an entry against a second run on the public seed.

    It is *identical* if the per-episode data is equal, and every figure agrees to a relative 1e-6. Otherwise
    it is *refused*, unless all of these hold, which makes it *close*:

    - The entry's `versions` differ from the second run's.
    - On each task and budget, the paired difference is within 4 standard errors.
    - No ICV or upper bound is off by more than the distance from that ICV to its upper bound.
    - No certificate takes over 15% more senses than claimed.

    Args:
        entry: The entry as it was submitted.
        rerun: Its source, scored again.

    Returns:
        The verdict's `status` and `detail`. If it is close, `rerun` has the figures to publish.

    Examples:
        >>> from sensegym.board.entry import BUNDLED_ENTRIES, read_entry
        >>> from sensegym.board.verification import confirm
        >>> entry = read_entry(BUNDLED_ENTRIES / "uniform.json")
        >>> confirm(entry, entry).status
        'identical'
    """
    drifted = 0
    for claimed, result in zip(entry.results, rerun.results, strict=True):
        if what := next(_list_differences(claimed, result), None):
            if entry.versions == rerun.versions or not _is_within_noise(claimed, result):
                where = f"on {result.env} at budget {result.target_budget:g}"
                return Verdict(entry.name, "refused", f"its score does not reproduce: {where} {what}")
            drifted += 1
    for claim, found in zip(entry.certificates, rerun.certificates, strict=True):
        if what := _find_certificate_difference(claim, found):
            if entry.versions == rerun.versions or found.senses > CERTIFICATE_DRIFT * claim.senses:
                detail = f"its certificate does not reproduce: on {found.env} {what}"
                return Verdict(entry.name, "refused", detail)
            drifted += 1
    if drifted:
        count = len(entry.results) + len(entry.certificates)
        detail = f"{drifted} of {count} results differ within noise; this run's figures replace them"
        return Verdict(entry.name, "close", detail, rerun)
    return Verdict(entry.name, "identical", "every figure reproduces")


def _find_worse_figure(public: Result, fresh: Result) -> str | None:
    """One frozen policy played both sets of episodes, so only chance can part an honest entry's figures."""
    for name, label in CERTIFIED_FIGURES.items():
        influences = [ratio_influence(*cluster_ratio(each.per_episode, name)) for each in (public, fresh)]
        before, after = public.figure(name), fresh.figure(name)
        if after - before > STANDARD_ERRORS * np.linalg.norm(np.concatenate(influences)) + LAST_BITS:
            return f"{label} rose from {before:.4f} to {after:.4f}"
    return None


def judge_fresh(entry: Entry, fresh: Entry) -> Verdict:
    """Judge an entry against a run on secret episodes, which exposes tuning to the public ones, or a look-up.

    Each test episode has a 63-bit seed of its own, which SHAKE-256 derives from the verifier's key.

    Each budget is fitted anew, on other episodes. The entry is *refused* if some task's score is more than
    10% worse, or its overall score more than 5%, and that is more than 4 standard errors. The percentages
    allow for another fit.

    Each certified policy runs exactly as the public seed certified it, so only the test episodes differ. The
    entry is refused if its senses, its weighted ICV or its ICV is more than 4 standard errors higher on any
    task. Chance alone fails one of these tests for fewer than 1 entry in 1,000.

    For VN-JEPA, test tosses are simulated from such seeds. Its other tosses stay the shipped ones.

    Args:
        entry: The entry on the public seed.
        fresh: Its source, scored on secret episodes.

    Returns:
        The verdict's `status`, "holds" or "refused", and its `detail`.

    Examples:
        >>> from sensegym.board.entry import BUNDLED_ENTRIES, read_entry
        >>> from sensegym.board.verification import judge_fresh
        >>> entry = read_entry(BUNDLED_ENTRIES / "uniform.json")
        >>> judge_fresh(entry, entry).status
        'holds'
    """
    scopes = [
        (f"on {task}", on_task(entry, task), on_task(fresh, task), MAX_TASK_LOSS)
        for task in entry.protocol.tasks
    ]
    scopes.append(("overall", entry.results, fresh.results, MAX_OVERALL_LOSS))
    for scope, public, secret, max_loss in scopes:
        loss = relative_score(secret, public)
        error = math.hypot(*ratio_influence(*linearised(public)), *ratio_influence(*linearised(secret)))
        if loss > max_loss and math.log(loss) > STANDARD_ERRORS * error:
            detail = f"it depends on the public episodes: {scope}, secret ones score {loss - 1:.0%} worse"
            return Verdict(entry.name, "refused", detail)
    for new in fresh.certificates:
        old = entry.certificate(new.env)
        if old.result and new.result and (what := _find_worse_figure(old.result, new.result)):
            detail = f"its certificate on {new.env} does not hold on secret episodes: its {what}"
            return Verdict(entry.name, "refused", detail)
    overall = relative_score(fresh.results, entry.results)
    return Verdict(entry.name, "holds", f"on secret episodes its overall score moves by {overall - 1:+.1%}")


def _judge_outcome(
    entry: Entry, run: Protocol, outcome: Outcome, judge: Callable[[Entry, Entry], Verdict]
) -> Verdict:
    if outcome.failure:
        return Verdict(entry.name, "refused", outcome.failure)
    rerun = Entry.scored_here(entry.submission, run, outcome.results, outcome.certificates)
    if fault := rerun.find_impossible_score():
        return Verdict(entry.name, "refused", fault)
    return judge(entry, rerun)


def _drop_missing_certificates(entry: Entry, protocol: Protocol) -> Protocol:
    """Keep only the certificate cells for which `entry` has a policy. The clairvoyant's cannot be frozen."""
    cells = (cell for cell in protocol.certificates if entry.ranked and entry.certificate(cell.env).result)
    return replace(protocol, certificates=tuple(cells))


def verify(
    entries: Sequence[Entry], protocol: Protocol, runner: Runner, limits: Limits, key: int
) -> list[Verdict]:
    """Return two verdicts per entry: on the public episodes, and on those derived from `key`."""
    fresh, groups = Fresh.from_key(protocol, key), []
    secret_protocols = [_drop_missing_certificates(entry, protocol) for entry in entries]
    for entry, secret_protocol in zip(entries, secret_protocols, strict=True):
        groups.append(jobs_for(entry.submission, protocol, limits))
        groups.append(jobs_for(entry.submission, secret_protocol, limits, check=False, fresh=fresh))
    outcomes, verdicts = iter(run_groups(groups, runner, keep_going=True)), []
    for entry, secret_protocol in zip(entries, secret_protocols, strict=True):
        public = _judge_outcome(entry, protocol, next(outcomes), confirm)
        # Against this machine's run, where that differs: another's may certify another threshold.
        secret = _judge_outcome(public.rerun or entry, secret_protocol, next(outcomes), judge_fresh)
        # "close" vouches for this run's figures, and not for the claimed ones.
        checksum = public.rerun.checksum if public.rerun and secret.status == "holds" else entry.checksum
        verdicts.append(replace(public, checksum=checksum))
        verdicts.append(replace(secret, checksum=checksum, fresh=True))
    return verdicts
