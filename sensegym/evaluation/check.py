"""A conformance check for schedulers, whose messages say how to mend each fault."""

import copy
from typing import Any

import numpy as np

from sensegym.bundled import describe_error
from sensegym.core.seeds import Split, episode_seeds
from sensegym.core.world import Observation
from sensegym.errors import SenseGymError, check_level
from sensegym.evaluation.env_runner import EnvLike, EnvRunner
from sensegym.evaluation.evaluate import MIN_CALIBRATION_EPISODES
from sensegym.evaluation.fitting import RunnerFittingData
from sensegym.evaluation.hypothesis_test import ROWS_DEPEND
from sensegym.evaluation.rollout import run_episodes
from sensegym.scheduling.registry import SchedulerLike, make_scheduler, scheduler_name
from sensegym.scheduling.running import Running, Threshold, are_urgencies_close
from sensegym.scheduling.scheduler import Scheduler, YesNo

ROWS = 7
MAX_STEP_COUNT = 1000
SEEDS = episode_seeds(0, Split.TRAIN, ROWS)


def _sample(env_runner: EnvRunner, budget: float) -> list[Observation]:
    """Each step's observations of a few episodes that sense at random."""
    generator = np.random.default_rng(0)
    steps: list[Observation] = []

    def choose(obs: Observation) -> np.ndarray:
        if len(steps) < MAX_STEP_COUNT:
            steps.append(obs)
        return generator.random(ROWS) < budget

    run_episodes(env_runner, YesNo(choose), Threshold(0.5), SEEDS)
    return steps


def _urgencies(running: Running, steps: list[Observation], rows: Any = slice(None)) -> np.ndarray:
    """(steps, rows): what a scheduler says when shown these rows of recorded observations."""
    said = []
    for obs in steps:
        handed = {key: values[rows].copy() for key, values in obs.items()}
        running.choose(handed)
        for key, values in obs.items():
            if key not in handed or np.asarray(handed[key]).tobytes() != values[rows].tobytes():
                raise SenseGymError(
                    f"it writes to the observation's {key!r}; work on a copy, as in obs[{key!r}].copy(), "
                    "and write x = x + y for x += y"
                )
        said.append(running.urgencies)
    return np.array(said)


def _start(scheduler: Scheduler, rows: Any = slice(None)) -> Running:
    return Running(scheduler, Threshold(0.0), SEEDS[rows])


def _check_reset(scheduler: Scheduler, steps: list[Observation], expected: np.ndarray) -> None:
    """Halfway through, start every other row's episode again."""
    half, mask = len(steps) // 2, np.arange(ROWS) % 2 == 0
    if not half:
        return
    running = _start(scheduler)
    _urgencies(running, steps[:half])
    running.restart(mask.copy(), SEEDS[mask])
    mixed = copy.deepcopy(steps[half : 2 * half])
    for obs, restarted in zip(mixed, steps, strict=False):
        for key, values in obs.items():
            values[mask] = restarted[key][mask]
    found = _urgencies(running, mixed)
    if not are_urgencies_close(found[:, mask], expected[:half, mask]):
        raise SenseGymError(
            "it remembers a row's last episode; clear that in reset(self, mask), as in self.memory[mask] = 0"
        )
    if not are_urgencies_close(found[:, ~mask], expected[half : 2 * half, ~mask]):
        raise SenseGymError(
            "its reset(mask) disturbs the other episodes; make a new array only if mask.all(), "
            "and otherwise write self.memory[mask] = 0"
        )


def _check(first: Scheduler, second: Scheduler, env_runner: EnvRunner, budget: float) -> None:
    def fit(scheduler: Scheduler) -> None:
        scheduler.fit(budget, RunnerFittingData(env_runner, budget, MIN_CALIBRATION_EPISODES, 0, Split.FIT))

    steps = _sample(env_runner, budget)
    fit(first)
    expected = _urgencies(_start(first), steps)
    if not np.array_equal(_urgencies(_start(first), steps), expected):
        raise SenseGymError(
            "it is not repeatable: the same episodes gave other urgencies the second time; draw with "
            "self.random(), and create any memory anew in reset(self, mask)"
        )
    for rows in ([5, 2, 0], [3]):
        if not are_urgencies_close(_urgencies(_start(first, rows), steps, rows), expected[:, rows]):
            raise SenseGymError(ROWS_DEPEND)
    _check_reset(first, steps, expected)
    fit(second)
    if not np.array_equal(_urgencies(_start(second), steps), expected):
        raise SenseGymError(
            "it is not repeatable: built and fitted again on the same episodes, it gave other urgencies; "
            "seed each generator in __init__ and fit, as in np.random.default_rng(0)"
        )


def check_scheduler(
    scheduler: SchedulerLike,
    env: EnvLike = "SenseGym/PushT-Coast-v0",
    budget: float = 0.1,
    *,
    env_kwargs: dict[str, Any] | None = None,
) -> None:
    """Check a scheduler for the common faults, as `sensegym submit` does on each task.

    It fits a copy on 32 episodes, and replays recorded observations to it. These must hold:

    - The urgency is one finite number per row.
    - A second run, and a second fit, give exactly the same urgencies.
    - The observation is left unchanged.
    - A row's urgency is the same, to a relative 1e-4, in a batch of another size and order.
    - `reset(mask)` clears the masked rows and no others.

    Args:
        scheduler: A name, a class, an instance or a `.py` file.
        env: A task's id, a task of your own, or a function that makes an env.
        budget: The senses per step to fit it for.
        env_kwargs: The task's settings.

    Raises:
        SenseGymError: It names the first fault, and says how to mend it.

    Examples:
        >>> import sensegym
        >>> sensegym.check_scheduler("uniform", "SenseGym/Switch-Coast-v0")
    """
    first, second = (copy.deepcopy(make_scheduler(scheduler)) for _ in range(2))
    check_level("budget (senses per step)", budget)
    with EnvRunner(env, env_kwargs) as env_runner:
        try:
            _check(first, second, env_runner, budget)
        except Exception as error:
            raise SenseGymError(
                f"{scheduler_name(first)!r} fails the check on {env_runner.name}: {describe_error(error)}"
            ) from error
