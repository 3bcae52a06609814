"""What "certified at level alpha" means, and the one test that proves it.

Independent episodes each have a share x in [0, 1]. If E[x] >= alpha, then for any bet b in [0, 1] the factor

    1 + b (alpha - x) / (1 - alpha)

is at least 0 and has expectation at most 1. So has its product over the episodes, and so has a weighted mean
of such products, the *evidence*. By Markov's inequality the evidence reaches 20 with chance at most 5%
(testing by betting: Waudby-Smith and Ramdas, 2024). Any further condition only lowers that chance.

Where the episodes are drawn alike, the evidence so far is a supermartingale. By Ville's inequality the chance
that it *ever* reaches 20 is at most 5% too, so the test may stop as soon as it does.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp, ndtri

from sensegym.errors import NoCertificateError, check_level
from sensegym.stats.bounds import CONFIDENCE, padded_bound, ratio_influence
from sensegym.stats.paired import Ratio

# The whole bet is best while no episode is lost outright, and the smaller ones survive those that are.
BETS = np.array([1.0, 0.8, 0.55, 0.3, 0.15, 0.07])
BET_WEIGHTS = np.array([0.85, 0.03, 0.03, 0.03, 0.03, 0.03])
ENOUGH_LOG_EVIDENCE = -math.log(1 - CONFIDENCE)
MAX_HEADROOM = 8.0
PLAINLY_REFUTED = 2.0  # A held-out share of this many times alpha refutes, however few the episodes.


def log_evidence(shares: np.ndarray, alpha: float, sequential: bool = False) -> float:
    """The log of the evidence that the expectation of these independent shares is below `alpha`.

    If `sequential`, it is the most that the evidence has been, after any number of them.
    """
    factors = 1 + BETS[:, None] * (alpha - shares) / (1 - alpha)
    with np.errstate(divide="ignore"):
        logs = np.log(np.maximum(factors, 0))
    log_products = logs.cumsum(axis=1) if sequential else logs.sum(axis=1, keepdims=True)
    return float(np.logaddexp.reduce(log_products + np.log(BET_WEIGHTS)[:, None]).max())


def proves(ratios: Sequence[Ratio], alpha: float, sequential: bool = False) -> bool:
    """Whether calibration episodes certify a policy that was chosen without them.

    `ratios` holds (violated, all) per independent episode: once for its steps, and once for its intervals.
    The betting test weighs episodes alike, so the pooled bound is asked for too: it heeds long, bad ones.
    Only a `sequential` test may be repeated as episodes come in. It needs them to be drawn alike, which
    those of a log need not be: its easy ones may come first.
    """
    return all(
        log_evidence(violated / whole, alpha, sequential) >= ENOUGH_LOG_EVIDENCE
        and padded_bound(violated, whole) <= alpha
        for violated, whole in ratios
    )


def headroom(ratios: Sequence[Ratio], alpha: float, episodes: int) -> float:
    """About the factor by which these violations could grow, for so many such episodes still to pass."""
    repeated = [(np.resize(violated, episodes), np.resize(whole, episodes)) for violated, whole in ratios]
    low, high = 1 / MAX_HEADROOM, MAX_HEADROOM
    while high > 1.01 * low:
        factor = math.sqrt(low * high)
        grown = [(np.minimum(factor * violated, whole), whole) for violated, whole in repeated]
        low, high = (factor, high) if proves(grown, alpha) else (low, factor)
    return math.sqrt(low * high)


def refutes(ratios: Sequence[Ratio], alpha: float) -> bool:
    """Whether held-out episodes put a share, pooled or by episode, significantly or far above `alpha`."""
    by_episode = [(violated / whole, np.ones(len(whole))) for violated, whole in ratios]
    for violated, whole in (*ratios, *by_episode):
        share = violated.sum() / whole.sum()
        standard_error = math.sqrt(np.sum(ratio_influence(violated, whole) ** 2))
        if share > min(alpha + ndtri(CONFIDENCE) * standard_error, PLAINLY_REFUTED * alpha) + 1e-12:
            return True
    return False


def episodes_needed(alpha: float) -> int:
    """The fewest independent episodes that can certify `alpha`, even with no violation among them."""
    growths = np.log1p(BETS * check_level("alpha", alpha) / (1 - alpha))
    count = math.ceil(ENOUGH_LOG_EVIDENCE / growths.max())
    while logsumexp(count * growths, b=BET_WEIGHTS) < ENOUGH_LOG_EVIDENCE:
        count += 1 + count // 10_000
    return count


def require_episodes(count: int, needed: int, alpha: float) -> None:
    if count < needed:
        raise NoCertificateError(
            f"no certificate: level {alpha:g} needs at least {needed} independent calibration episodes, "
            f"got {count}"
        )


def guarantee(alpha: float, recorded: bool) -> str:
    """What `proves` establishes, in words. Where actions are `recorded`, sensing could not change them."""
    scope = "under recorded actions (not in closed loop)" if recorded else "in closed loop"
    return (
        f"{scope} and with {CONFIDENCE:.0%} confidence, the expected share of a new episode's steps that lie "
        f"in violated intervals is at most {alpha:g}, and so is the expected share of its intervals"
    )
