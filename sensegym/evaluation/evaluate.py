"""Fit a scheduler, set its threshold, and test it."""

import copy
import logging
from typing import Any

import numpy as np

from sensegym.core.records import Episodes
from sensegym.core.seeds import Split, check_seeds, episode_seeds
from sensegym.errors import (
    NoCertificateError,
    SenseGymError,
    check_choice,
    check_count,
    check_level,
    check_range,
)
from sensegym.evaluation.certificate_search import cheapest_certificate
from sensegym.evaluation.env_runner import EnvLike, EnvRunner, open_env_runner
from sensegym.evaluation.fitting import RunnerFittingData
from sensegym.evaluation.hypothesis_test import certified_here, guaranteed_ratios
from sensegym.evaluation.rollout import get_watchdog_age, run_episodes, run_with_watchdog
from sensegym.evaluation.scoring import Result, match_budget, score
from sensegym.evaluation.thresholds import ROUNDING, ThresholdSearch, check_reachable
from sensegym.scheduling.clairvoyant import UNDEPLOYABLE, Clairvoyant
from sensegym.scheduling.policy import Policy
from sensegym.scheduling.registry import SchedulerLike, make_scheduler, scheduler_name
from sensegym.scheduling.running import ALWAYS, clone_scheduler
from sensegym.scheduling.scheduler import CertifiedClock, Scheduler
from sensegym.stats.bounds import BOUNDS
from sensegym.stats.guarantee import episodes_needed, refutes

MIN_CALIBRATION_EPISODES, MAX_CALIBRATION_EPISODES = 32, 1000
CALIBRATION_SHORTFALL = 0.01


def check_target(budget: float | None, alpha: float | None, env_runner: EnvRunner) -> None:
    if alpha is not None:
        check_level("alpha", alpha)
        if budget is not None:
            raise SenseGymError("give a budget or alpha, not both: alpha finds the least certified budget")
    if budget is not None:
        check_range("budget (senses per step)", budget, high=1, low=0)
        if budget == 0:
            raise SenseGymError("budget 0 is below 1/T: the reset is always a sense")
        check_reachable(budget, env_runner.world.episode_steps or float("inf"))
        needed_period = 1 / budget - ROUNDING
        if (period := env_runner.world.find_max_period(needed_period)) < needed_period:
            raise SenseGymError(
                f"budget {budget:g} is below 1/H = {1 / period:.4g}: a sense is forced after at most "
                f"{period} actions, so that the policy's chunk does not run out"
            )
        env_runner.world.check_budget(budget)


def _fit(
    scheduler: Scheduler,
    env_runner: EnvRunner,
    budget: float | None,
    alpha: float | None,
    episodes: int,
    seed: int,
    watchdog: bool,
) -> Policy | None:
    """Fit in place. Return the frozen policy if it is a certificate that sets the threshold."""
    if alpha is not None:
        return cheapest_certificate(scheduler, env_runner, alpha, episodes, seed, watchdog)
    scheduler.fit(budget, RunnerFittingData(env_runner, budget, episodes, seed, Split.FIT, watchdog))
    if scheduler.threshold is not None:
        check_range("threshold", scheduler.threshold)
    elif budget is None:
        if not isinstance(scheduler, CertifiedClock):
            name = scheduler_name(scheduler)
            raise SenseGymError(f"{name!r} has no threshold of its own: give it a budget, or alpha")
        return RunnerFittingData(
            env_runner, None, episodes, seed, Split.THRESHOLD, watchdog
        ).certified_policy(scheduler)
    return None


def _freeze_within_budget(
    fitted: Scheduler, env_runner: EnvRunner, budget: float | None, seeds: np.ndarray, watchdog: bool
) -> Policy:
    if fitted.threshold is not None:
        threshold, run = run_with_watchdog(env_runner, fitted, fitted.threshold, seeds, budget, watchdog)
        if budget is not None and run.budget > budget + ROUNDING:
            raise SenseGymError(
                f"{scheduler_name(fitted)!r} has a fixed threshold, which spends {run.budget:.4g}: "
                f"more than the budget {budget:g}"
            )
        return Policy(fitted, threshold, run.budget)
    assert budget is not None
    search = ThresholdSearch(env_runner, fitted, seeds, get_watchdog_age(budget, watchdog))
    trial = search.at_most(budget, CALIBRATION_SHORTFALL)
    if trial.budget > budget + ROUNDING:
        raise SenseGymError(f"budget {budget:g} is below {trial.budget:.4g}, which forced senses alone spend")
    return Policy(fitted, trial.threshold, trial.budget)


def _explain_no_certificate(
    policy: Policy, env_runner: EnvRunner, alpha: float, episodes: int, seed: int
) -> str:
    message = f"no certificate: {policy.name!r} fails level {alpha:g}"
    if policy.scheduler.threshold is not None:
        return f"{message} at its fixed threshold"
    seeds = episode_seeds(seed, Split.THRESHOLD, episodes)
    run = run_episodes(env_runner, clone_scheduler(policy.scheduler), ALWAYS, seeds)
    if run.weighted_icv <= alpha:
        cause = f"a proof of that takes more than {episodes} episodes"
    elif run.ratio("played_steps", "steps") < 1 - alpha:
        cause = "episodes fail before their end"
    else:
        cause = "the sensor is too noisy or too late for this tolerance"
    share = f"{run.weighted_icv:.1%} of the steps are then violated"
    return f"{message} even when it senses on every step: {share}, and {cause}"


def calibrate(
    scheduler: SchedulerLike,
    env: EnvLike,
    budget: float | None = None,
    *,
    alpha: float | None = None,
    episodes: int = 500,
    seed: int = 0,
    watchdog: bool = True,
    env_kwargs: dict[str, Any] | None = None,
) -> Policy:
    """Fit a scheduler and freeze it with a threshold, to use in your own loop.

    Give a budget or `alpha`. With neither, a certified clock or a fixed policy keeps its own threshold.

    Args:
        scheduler: A name, a class, an instance or a `.py` file. A copy of it is fitted.
        env: A task's id, a task of your own, or a function that makes an env.
        budget: The most senses per step that it may spend on the calibration episodes. It can fall well
            short of that where the urgency drops as a coast goes on.
        alpha: Find the least budget that can be certified at this level.
        episodes: The number of fitting episodes, and of calibration episodes.
        seed: Picks both sets of episodes.
        watchdog: Whether the policy forces a sense at the age of 3 / budget.
        env_kwargs: The task's settings.

    Returns:
        A policy, which answers yes or no on each step.

    Raises:
        NoCertificateError: If `alpha` cannot be certified, or needs more episodes.

    Examples:
        >>> import sensegym
        >>> policy = sensegym.calibrate("uniform", "SenseGym/Switch-Coast-v0", budget=0.1, episodes=8)
        >>> policy.budget <= 0.1
        True
    """
    fitted = copy.deepcopy(make_scheduler(scheduler))
    if isinstance(fitted, Clairvoyant):
        raise SenseGymError(UNDEPLOYABLE)
    check_count("episodes", episodes)
    with open_env_runner(env, env_kwargs) as env_runner:
        check_target(budget, alpha, env_runner)
        policy = _fit(fitted, env_runner, budget, alpha, episodes, seed, watchdog)
        if policy is None:
            seeds = episode_seeds(seed, Split.THRESHOLD, episodes)
            policy = _freeze_within_budget(fitted, env_runner, budget, seeds, watchdog)
        elif alpha is not None and not policy.certified:
            raise NoCertificateError(_explain_no_certificate(policy, env_runner, alpha, episodes, seed))
        policy.tracking = env_runner.describe_tracking()
    return policy


def _check_clairvoyant(env_runner: EnvRunner) -> None:
    env_runner.require_errors("the clairvoyant")
    if delay := env_runner.world.delay:
        raise SenseGymError(f"the clairvoyant sees one step ahead, which is of no use with delay={delay}")


def _run_at_budget(
    fitted: Scheduler, env_runner: EnvRunner, budget: float | None, seeds: np.ndarray, watchdog: bool
) -> Episodes:
    """The usual case: search for the threshold that spends `budget`, unless the scheduler has its own."""
    if fitted.threshold is None:
        assert budget is not None
        return ThresholdSearch(env_runner, fitted, seeds, get_watchdog_age(budget, watchdog)).match_budget(
            budget
        )
    _, run = run_with_watchdog(env_runner, fitted, fitted.threshold, seeds, budget, watchdog)
    return match_budget([run], budget)


def _run_policy(
    policy: Policy, env_runner: EnvRunner, budget: float | None, seeds: np.ndarray, watchdog: bool
) -> tuple[Episodes, bool]:
    """Play a frozen policy, and say whether it has a certificate that still holds.

    A certificate lapses if these episodes refute it, or if a stricter watchdog changed the policy.
    """
    age = min(get_watchdog_age(budget, watchdog), policy.threshold.watchdog)
    threshold = policy.threshold._replace(watchdog=age)
    run = run_episodes(env_runner, clone_scheduler(policy.scheduler), threshold, seeds)
    overruled = age < policy.threshold.watchdog and run.longest_coast + 1 >= age
    holds = policy.alpha is not None and not overruled and not refutes(guaranteed_ratios(run), policy.alpha)
    return match_budget([run], budget), holds


def evaluate(
    scheduler: SchedulerLike | Policy,
    env: EnvLike | EnvRunner,
    budget: float | None = None,
    *,
    alpha: float | None = None,
    episodes: int = 2000,
    seed: int = 0,
    calibration_episodes: int | None = None,
    bound: str = "padded",
    watchdog: bool = True,
    env_kwargs: dict[str, Any] | None = None,
    test_seeds: np.ndarray | None = None,
) -> Result:
    """Score a scheduler at a budget, or at the least budget that can be certified.

    Give a budget or `alpha`. With neither, a certified clock or a fixed policy runs at its own threshold.

    A `Policy` is reported as certified only on the task, settings and recordings that it was calibrated on,
    and only if its calibration episodes replay exactly. So another model, tolerance or wrapper voids that.
    So does an env that ignores its seed, and so may another machine's rounding.

    Args:
        scheduler: A name, a class, a `.py` file, an instance or a `Policy`. An instance is fitted in
            place, and a policy is run as it is.
        env: A task's id, a task of your own, or a function that makes an env.
        budget: Senses per step, from one an episode up to 1.
        alpha: Find the least budget that can be certified at this level.
        episodes: The number of test episodes.
        seed: Picks the fitting, calibration and test episodes. The leaderboard uses 0.
        calibration_episodes: The number of fitting episodes, and of calibration episodes for a
            certificate. By default it is `episodes`, kept within 32 to 1,000, or as many as `alpha` needs.
        bound: How upper bounds are computed: "padded", which `Result` describes, or the paper's
            "bootstrap", which is often too low with few episodes or rare violations.
        watchdog: Whether a sense is forced at the age of 3 / budget.
        env_kwargs: The task's settings.
        test_seeds: An int64 seed for each of the `episodes`, in place of those that `seed` picks.

    Returns:
        Its figures on the test episodes.

    Examples:
        >>> import sensegym
        >>> result = sensegym.evaluate("uniform", "SenseGym/Switch-Coast-v0", budget=0.1, episodes=20)
        >>> result.budget, result.weighted_icv < result.weighted_icv_u95
        (0.1, True)
    """
    seeds = episode_seeds(seed, Split.TEST, check_count("episodes", episodes))
    if test_seeds is not None:
        seeds = check_seeds("test_seeds", test_seeds, episodes)
    if calibration_episodes is None:
        min_episodes = max(MIN_CALIBRATION_EPISODES, 0 if alpha is None else episodes_needed(alpha))
        calibration_episodes = max(min(episodes, MAX_CALIBRATION_EPISODES), min_episodes)
    check_count("calibration_episodes", calibration_episodes)
    check_choice("bound", bound, BOUNDS)
    given = scheduler if isinstance(scheduler, Policy) else None
    if given and alpha not in (None, given.alpha):
        raise SenseGymError(
            f"a policy is frozen: to certify it at level {alpha!r}, pass its scheduler instead"
        )
    fitted = scheduler.scheduler if isinstance(scheduler, Policy) else make_scheduler(scheduler)
    with open_env_runner(env, env_kwargs) as env_runner:
        check_target(budget, alpha, env_runner)
        if isinstance(fitted, Clairvoyant):
            _check_clairvoyant(env_runner)
        policy = given or _fit(fitted, env_runner, budget, alpha, calibration_episodes, seed, watchdog)
        proved = None
        if policy is None:
            run = _run_at_budget(fitted, env_runner, budget, seeds, watchdog)
        else:
            run, holds = _run_policy(policy, env_runner, budget, seeds, watchdog)
            if holds and (not given or certified_here(given, env_runner)):
                proved = policy.guarantee
            elif not (given or alpha is None or policy.certified):
                reason = _explain_no_certificate(policy, env_runner, alpha, calibration_episodes, seed)
                logging.getLogger("sensegym").warning(reason)
        if budget is None and proved is None:
            env_runner.world.check_budget(run.budget)
    return score(run, budget, bound, fitted, env_runner.name, proved, env_runner.world.has_tolerance)
