"""Where episodes come from: a task's native batch, or copies of a user's env."""

import pickle
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from sensegym.bundled import import_file
from sensegym.core.env import SensingEnv
from sensegym.core.records import Recording
from sensegym.core.registry import changed_settings, make_world
from sensegym.core.rollout import Batch, NativeBatch, choose_every_step, run_rollout
from sensegym.core.sensing import Sensing
from sensegym.core.world import SCALAR_KEYS
from sensegym.errors import SenseGymError, check_choice
from sensegym.evaluation.scoring import RATIOS, SHARES
from sensegym.models.measured_world import MeasuredWorld
from sensegym.models.spec import TrackingSpec
from sensegym.wrappers.stack import (
    PASSIVE_WRAPPERS,
    EnvBatch,
    find_sensing_layer,
    get_time_limit,
    list_layers,
)
from sensegym.wrappers.trial import (
    MAX_TRIAL_STEPS,
    TRIAL_ROWS,
    check_controllers,
    check_endings,
    check_repeatable,
    find_unexplained_rows,
    measure_full_episode_steps,
    needs_trial,
)

EnvLike = str | Path | EnvSpec | Callable[..., gym.Env]

WRAPPED_ROWS = 32
MAX_CACHE_BYTES = 2**28  # Of the fitting rollouts that a shared runner keeps.


def resolve_env(env: EnvLike) -> Any:
    """A `.py` file stands for its `task`, or for the only one that it makes."""
    if not (isinstance(env, Path) or (isinstance(env, str) and env.endswith(".py"))):
        return env.removeprefix("sensegym:") if isinstance(env, str) else env
    names = vars(import_file(env))
    tasks = (
        [names["task"]]
        if "task" in names
        else [value for value in names.values() if isinstance(value, EnvSpec)]
    )
    if len(tasks) != 1:
        raise SenseGymError(
            f"{env} must define `task`, as in task = sensegym.make_task(...) or make_chunk_task(...)"
        )
    return tasks[0]


class EnvRunner:
    """Builds and reuses batches of one env. `shared` among schedulers, it reuses fitting rollouts too.

    `counts_sense_error=False` scores a task by the papers' definition, as `Sensing` describes.
    """

    def __init__(
        self,
        env: EnvLike,
        env_kwargs: dict[str, Any] | None = None,
        shared: bool = False,
        counts_sense_error: bool = True,
    ) -> None:
        self._counts_sense_error = counts_sense_error
        self._full_episode_steps = 0  # Of a factory's episodes, where its trial has settled that.
        self._has_checked_endings = False
        env, settings = resolve_env(env), dict(env_kwargs or {})
        self._rollouts: dict[Any, IO[bytes]] | None = {} if shared else None
        self._envs: list[gym.Env] = []
        self._native: dict[int, NativeBatch] = {}
        self.settings: dict[str, Any] | None = None  # None where the env is a user's own stack.
        if isinstance(env, str):
            self._use_task(env, settings)
        elif isinstance(env, EnvSpec):
            self._use_task(env.kwargs.get("task", env.id), env.kwargs | settings)
        elif callable(env):
            self._make_env = lambda: env(**settings)
            self._use_factory()
        else:
            raise SenseGymError(f"env must be an id, a task, or a function that makes the env, got {env!r}")

    def _use_task(self, task: Any, settings: dict[str, Any]) -> None:
        self._task, self.name = task, str(task)
        ignored = ("task", "cost", "reveal", "render_mode")
        self.settings = changed_settings(task, {key: settings[key] for key in settings if key not in ignored})
        self.world = make_world(task, 1, **self.settings)
        self.max_batch_size = self.world.max_batch_size
        self.observation_space: gym.Space = Sensing(self.world).observation_space
        if self.world.control_space is not None:
            raise SenseGymError(
                f"{task} needs control too: pass lambda: WithController(gym.make(id), controller)"
            )

    def _use_factory(self) -> None:
        env = self._make_env()
        self.world = find_sensing_layer(env).sensing.world
        *wrappers, base = list_layers(env)
        if (
            type(base) is SensingEnv
            and base.spec
            and all(type(layer) in PASSIVE_WRAPPERS for layer in wrappers)
        ):
            self._use_task(base.spec.kwargs["task"], base.spec.kwargs)
            return
        if env.action_space != gym.spaces.Discrete(2):
            raise SenseGymError(
                f"the env's action must be Discrete(2), got {env.action_space}: add WithController"
            )
        keys = getattr(env.observation_space, "spaces", {})
        if not all(key in keys and keys[key].shape == (1,) for key in SCALAR_KEYS):
            needed = ", ".join(SCALAR_KEYS)
            raise SenseGymError(
                f"a scheduler needs the keys {needed} as they are, but a wrapper changed them"
            )
        self.name = base.spec.id if base.spec else type(base).__name__
        self.observation_space = env.observation_space
        self.max_batch_size = WRAPPED_ROWS
        self._envs.append(env)
        time_limit = get_time_limit(env)
        self._full_episode_steps = time_limit or MAX_TRIAL_STEPS
        pair = self.get_batch(2)
        check_controllers(self._envs)
        if isinstance(self.world, MeasuredWorld):
            check_repeatable(pair)
        self._full_episode_steps = time_limit or 0
        if needs_trial(self.world, time_limit):
            self._full_episode_steps = measure_full_episode_steps(self.get_batch(TRIAL_ROWS), time_limit)

    def check_early_endings(self, batch: Batch, seeds: np.ndarray) -> None:
        """Once, replay with every step sensed some episodes of `batch` that ended early for no stated reason.

        The trial may have missed a rare goal. Those with the fewest violations are the likeliest to be one.
        """
        world = batch.sensings[0].world
        if self._has_checked_endings or not (isinstance(world, MeasuredWorld) and world.has_tolerance):
            return
        rows = find_unexplained_rows(batch, world.full_episode_steps)
        if len(rows):
            self._has_checked_endings = True
            violations = batch.gather(
                lambda sensing: sensing.ledger["violated_steps"] - sensing.world.report["forfeited"]
            )
            replayed_seeds = seeds[rows[np.argsort(violations[rows], kind="stable")[:TRIAL_ROWS]]]
            replay = self.get_batch(len(replayed_seeds))
            run_rollout(replay, replayed_seeds, choose_every_step)
            check_endings(replay, world.full_episode_steps)

    @property
    def identity(self) -> str:
        """What a certificate is tied to."""
        settings = "wrapped" if self.settings is None else sorted(self.settings.items())
        return f"{self.name} {settings} {self.world.data_digest()}"

    def require_errors(self, what: str) -> None:
        if not self.world.has_tolerance:
            raise SenseGymError(
                f"{what} needs errors, and so a model and a tolerance; {self.name} has no tolerance"
            )

    def check_metric(self, metric: str | None) -> None:
        """Refuse before any long work. An env tells of success only once an episode has ended."""
        if (name := (metric or "").removeprefix("-")) in SHARES or name == "lost_time":
            self.require_errors(f"the metric {name!r}")
        elif metric is not None:
            check_choice("metric", name, dict.fromkeys([*RATIOS, *self.world.outcomes(), "success"]))

    def get_cached_recording(self, key: Any, play: Callable[[], Recording]) -> Recording:
        """What `play` records, played only once for a key other than None, within `MAX_CACHE_BYTES`.

        Recordings are cached in temporary files, so that sharing them adds nothing to the peak memory.
        """
        files = self._rollouts
        if files is None or key is None:
            return play()
        if key in files:
            files[key] = file = files.pop(key)  # The least recently used is first.
            file.seek(0)
            return pickle.load(file)
        recording = play()
        if recording.nbytes <= MAX_CACHE_BYTES:
            files[key] = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it.
            pickle.dump(recording, files[key], pickle.HIGHEST_PROTOCOL)
            while sum(file.tell() for file in files.values()) > MAX_CACHE_BYTES:
                files.pop(next(iter(files))).close()
        return recording

    @property
    def shared(self) -> bool:
        return self._rollouts is not None

    def get_batch(self, rows: int) -> Batch:
        if self.settings is not None:
            if rows not in self._native:
                world = make_world(self._task, rows, **self.settings)
                self._native[rows] = NativeBatch(Sensing(world, counts_sense_error=self._counts_sense_error))
            return self._native[rows]
        self._envs += [self._make_env() for _ in range(rows - len(self._envs))]
        if len({id(env.unwrapped) for env in self._envs}) < len(self._envs):
            raise SenseGymError("the env factory must make a new env on every call")
        batch = EnvBatch(self._envs[:rows])
        for sensing in batch.sensings:
            if isinstance(sensing.world, MeasuredWorld):
                sensing.world.full_episode_steps = self._full_episode_steps
        return batch

    def describe_tracking(self) -> TrackingSpec | None:
        """After a rollout: what a clock needs to build these observations, if a user's model suffices."""
        batch = next(iter(self._native.values())) if self.settings is not None else self.get_batch(1)
        sensing = batch.sensings[0]
        if isinstance(sensing.world, MeasuredWorld) and dict(sensing.spaces) == dict(self.observation_space):  # type: ignore[call-overload]
            return sensing.world.describe_tracking()
        return None

    def __enter__(self) -> EnvRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for file in (self._rollouts or {}).values():
            file.close()
        for env in self._envs:
            env.close()
        for world in (self.world, *(batch.sensing.world for batch in self._native.values())):
            world.close()


def open_env_runner(
    env: EnvLike | EnvRunner, env_kwargs: dict[str, Any] | None
) -> AbstractContextManager[EnvRunner]:
    return nullcontext(env) if isinstance(env, EnvRunner) else EnvRunner(env, env_kwargs)
