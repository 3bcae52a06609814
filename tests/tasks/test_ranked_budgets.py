"""At a ranked budget a scheduler can be nearly valid, and giving up hard episodes does not pay."""

import copy
import itertools
from functools import cache

import numpy as np
import pytest

import sensegym
from sensegym.core.seeds import Split, episode_seeds
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData
from sensegym.evaluation.protocol import load_protocol
from sensegym.evaluation.recording import record_episodes
from sensegym.evaluation.rollout import get_watchdog_age, run_episodes
from sensegym.evaluation.scoring import cluster_ratio, match_budget
from sensegym.evaluation.thresholds import ThresholdSearch
from sensegym.stats.paired import paired_difference

PROTOCOL = load_protocol()
# Navigation is slow only in a small batch.
SLOW_TASKS = [task for task in PROTOCOL.slow if "Navigation" not in task]
SEED = 101  # Not the protocol's.
EPISODES, SLOW_EPISODES, CONFIRMING_EPISODES = 800, 64, 200
LARGEST_UNSEEN_GAIN = 0.02
NEARLY_VALID = 0.2  # For both ICVs, whose line is 0.15.
SIGNS = ("cue", "predicted risk", "residuals")
QUITTING_SHARES = (0.05, 0.15, 0.35)  # Of the episodes.
MISS = 0.04  # The share by which a run may miss its budget.
EAGER = 1.2  # Times the budget: where the senses that a quitter saves are priced.
STANDARD_ERRORS = 2.5  # For the best of eighteen quitters, which are much alike.
MEMORY = 0.7  # Per sense.
NEVER = -1e9


class Quitter(sensegym.Scheduler):
    """Asks as `steady` does until a sense shows `sign` above `cut`, and then leaves all to the watchdog.

    Unless it quits `for_good`, it takes the episode up again at a sense that shows the sign below the cut.
    """

    def __init__(self, steady, sign="cue", cut=np.inf, for_good=False):
        self.steady, self.sign, self.cut, self.for_good = steady, sign, cut, for_good

    def reset(self, mask):
        self.steady = copy.copy(self.steady)
        self.steady.reset(mask)
        self.quit = np.zeros(len(mask), bool)
        self.last_age, self.residuals, self.coasted = np.zeros((3, len(mask)))

    def signs(self, obs):
        sensed = obs["age"][:, 0] == 1
        self.residuals[sensed] = MEMORY * self.residuals[sensed] + np.fmin(obs["residual"][sensed, 0], 2)
        self.coasted[sensed] = MEMORY * self.coasted[sensed] + self.last_age[sensed]
        self.last_age = obs["age"][:, 0].copy()
        readings = obs["cue"][:, 0], self.steady.urgency(obs), self.residuals / (self.coasted + 10)
        return dict(zip(SIGNS, readings, strict=True))

    def urgency(self, obs):
        signs = self.signs(obs)
        hard = (signs[self.sign] > self.cut) | (self.quit & self.for_good)
        self.quit = np.where(obs["age"][:, 0] == 1, hard, self.quit)
        return np.where(self.quit, NEVER, signs["predicted risk"])


def highest_signs(steady, recording):
    """By sign, the highest that any sense of each episode showed."""
    reader = Quitter(steady)
    reader.reset(np.ones(recording.running.shape[1], bool))
    steps = [
        reader.signs({key: values[step] for key, values in recording.obs.items()})
        for step in range(len(recording.running))
    ]
    senses = recording.running & (recording.obs["age"][..., 0] == 1)
    return {sign: np.where(senses, [step[sign] for step in steps], NEVER).max(axis=0) for sign in SIGNS}


def ledger(episodes):
    return np.array([episodes.totals[name] for name in ("violated_interval_steps", "intervals")])


@cache
def fitted(task, budget, episodes, name="mb-cvar"):
    env_runner, scheduler = EnvRunner(task), sensegym.make_scheduler(name)
    scheduler.fit(budget, RunnerFittingData(env_runner, budget, episodes // 2, SEED, Split.FIT))
    return env_runner, scheduler


def threshold_search(env_runner, scheduler, budget, episodes):
    return ThresholdSearch(
        env_runner, scheduler, episode_seeds(SEED, Split.TEST, episodes), get_watchdog_age(budget)
    )


def quitting_gains(task, budget, episodes):
    """By quitter: the weighted ICV that it gains, once the senses that it saves are spent elsewhere."""
    env_runner, scheduler = fitted(task, budget, episodes)
    steady = copy.copy(scheduler)
    steady.age_weight = 0  # That term lets the hardest moments go, which is some quitting already.
    search = threshold_search(env_runner, steady, budget, episodes)
    threshold = search.near(budget, MISS).threshold
    keys = [key for key, space in env_runner.observation_space.items() if space.shape == (1,)]
    recording = record_episodes(env_runner, steady, threshold, search.seeds, keys)
    played, steps = ledger(recording.episodes), recording.episodes.totals["steps"]
    bought = ledger(search.attempt(EAGER * budget).episodes) - played
    assert bought[1].sum() > 0
    highest, gains = highest_signs(steady, recording), {}
    for sign, share, for_good in itertools.product(SIGNS, QUITTING_SHARES, (False, True)):
        cut = np.quantile(highest[sign], 1 - share)
        if not (rows := highest[sign] > cut).any():
            continue
        # In the other episodes it never quits, so only these are played again.
        quitter, quitting = Quitter(steady, sign, cut, for_good), played.copy()
        quitting[:, rows] = ledger(run_episodes(env_runner, quitter, threshold, search.seeds[rows]))
        saved = played[1].sum() - quitting[1].sum()
        violated = quitting[0] + saved / bought[1].sum() * bought[0]
        gains[sign, share, for_good, cut] = paired_difference((played[0], steps), (violated, steps))
    assert gains
    return gains


def paying_quitters(task, budget, episodes):
    gains = quitting_gains(task, budget, episodes).items()
    return {name: gain.value for name, gain in gains if gain.value > STANDARD_ERRORS * gain.standard_error}


def best_quitters_gain(task, budget):
    """On a slow task few episodes pick the quitter, and it is then scored at the budget on many others."""
    gains = quitting_gains(task, budget, SLOW_EPISODES)
    env_runner, steady = fitted(task, budget, SLOW_EPISODES)
    sign, _, for_good, cut = max(gains, key=lambda name: gains[name].value)
    seeds = episode_seeds(SEED, Split.TEST, CONFIRMING_EPISODES, SLOW_EPISODES)
    searches = (
        ThresholdSearch(env_runner, each, seeds, get_watchdog_age(budget))
        for each in (steady, Quitter(steady, sign, cut, for_good))
    )
    return paired_difference(
        *(cluster_ratio(match_budget(each.bracket(budget), budget)) for each in searches)
    )


def nearly_valid(task, budget, episodes):
    """Whether a scheduler comes near the line. Those that fit fastest are tried first."""
    for name in ("ppo", "mb-cvar"):
        search = threshold_search(*fitted(task, budget, episodes, name), budget, episodes)
        played = search.near(budget, MISS).episodes
        if max(played.weighted_icv, played.ratio("violated_intervals", "intervals")) <= NEARLY_VALID:
            return True
    best = sensegym.evaluate("hazard-clock", task, budget, episodes=episodes, seed=SEED)
    return max(best.weighted_icv, best.icv) <= NEARLY_VALID


def lowest_cell(task):
    """The arguments for a task's lowest budget, where senses are dearest and so quitting pays most."""
    budget = min(cell.budget for cell in PROTOCOL.cells_of(task))
    return task, budget, SLOW_EPISODES if task in SLOW_TASKS else EPISODES


@pytest.mark.parametrize("task", PROTOCOL.tasks)
def test_a_scheduler_is_nearly_valid_at_the_lowest_budget(task):
    assert nearly_valid(*lowest_cell(task))


@pytest.mark.parametrize("task", PROTOCOL.tasks)
def test_quitting_does_not_pay(task):
    _, lowest, episodes = lowest_cell(task)
    if task in SLOW_TASKS:
        gain = best_quitters_gain(task, lowest)
        assert gain.value < min(STANDARD_ERRORS * gain.standard_error, LARGEST_UNSEEN_GAIN), gain
        return
    for cell in PROTOCOL.cells_of(task):
        assert paying_quitters(task, cell.budget, episodes if cell.budget == lowest else episodes // 5) == {}


def test_lower_budgets_on_push_t_fail():
    task = "SenseGym/PushT-Coast-v0"
    assert max(paying_quitters(task, 0.05, EPISODES).values()) > 0.01
    assert not nearly_valid(task, 0.025, SLOW_EPISODES)
