"""A world with its ledger: the batch behind single envs, vector envs, `Coast` and the evaluator."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from sensegym.core import ledger
from sensegym.core.lazy_observation import LazyObservation
from sensegym.core.world import FLOAT32_MAX, SCALAR_KEYS, Observation, World
from sensegym.errors import check_range

# The keys that follow from the control, and so are missing while the agent has yet to choose it.
PLANNED_KEYS = ("action", "prediction", "motion", "uncertainty")
INFO_TOTALS = ledger.TOTALS[:5]
# What `info` has before an episode's last step. Zero violations could be taken for a result.
UNKNOWN_VIOLATIONS = {name: -1 for name in INFO_TOTALS if name.startswith("violated")}
UNKNOWN_TOTALS = dict.fromkeys(INFO_TOTALS, 0) | UNKNOWN_VIOLATIONS
_RUNNING_INFO: dict[str, Any] = {"sensed": False, "cost": 0.0, **UNKNOWN_TOTALS}


def _read_rows(reader: Callable[[], np.ndarray], rows: int | slice) -> np.ndarray:
    return reader()[rows]


class Sensing:
    """Steps a world, and keeps count of what was sensed, paid and violated.

    `counts_sense_error=False` is the papers' definition, in which only a coasting step can be a violation.
    Whoever hands the observations to a scheduler sets `is_lazy`, so that wide keys are read on demand.
    """

    is_lazy = False

    def __init__(
        self, world: World, cost: float = 0.0, reveal: bool = False, counts_sense_error: bool = True
    ) -> None:
        self.world = world
        self.cost = check_range("cost", cost, low=0)
        self.reveal, self.counts_sense_error = reveal, counts_sense_error
        self.ledger = np.zeros(world.num_envs, ledger.LEDGER)
        self.status = np.zeros(world.num_envs, ledger.STATUS)
        self.status["done"] = True
        self.ended_count = world.num_envs
        self.has_control = world.control_space is not None
        self.has_goal = self.has_control and "success" in world.outcomes()
        self._scalars = np.zeros((len(SCALAR_KEYS), world.num_envs), np.float32)
        violation_cost = 0.0 if self.has_control else 1.0
        self._rules = self.cost, violation_cost, world.episode_steps or 0, world.delay > 0, counts_sense_error
        self.spaces = world.spaces | {
            key: spaces.Box(-FLOAT32_MAX if key == "cue" else 0, FLOAT32_MAX, (1,), np.float32)
            for key in SCALAR_KEYS
        }
        self.planned_keys = [
            key
            for key in self.spaces
            if self.has_control and (key in PLANNED_KEYS or key.startswith("prediction_"))
        ]
        self.observation_space: Any = spaces.Dict(
            {key: space for key, space in self.spaces.items() if key not in self.planned_keys}
        )
        self._link_views()

    def _link_views(self) -> None:
        self.arrays = self.world.arrays | dict(zip(SCALAR_KEYS, self._scalars[:, :, None], strict=True))
        self._views = [(key, self.arrays[key]) for key in self.observation_space]
        self._first_views = [(key, array[0]) for key, array in self._views]
        self._planned_views = [(key, self.arrays[key]) for key in self.planned_keys]
        self._first_planned_views = [(key, array[0]) for key, array in self._planned_views]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link_views()  # Copying or pickling cuts a view from its array.

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        for records in (self.world.report, self.ledger, self.status):
            records[rows] = 0
        self.world.reset(rows, seeds)
        ledger.record_reset(
            rows, self.ledger, self.status, self.world.report, self._scalars, self.counts_sense_error
        )
        self.ended_count = int(np.count_nonzero(self.status["done"]))

    def plan(self, control: Any) -> None:
        self.world.plan(control)
        ledger.record_plan(self.ledger, self.world.report, self._scalars)

    def step(self, sense: np.ndarray) -> None:
        world = self.world
        world.step(sense)
        self.ended_count = ledger.record_step(
            sense, self.ledger, self.status, world.report, self._scalars, *self._rules
        )

    def _copy_views(self, views: list[tuple[str, np.ndarray]], rows: int | slice) -> Observation:
        readers = self.world.readers
        if not readers:
            return {key: array.copy() for key, array in views}
        obs = LazyObservation(
            (key, partial(_read_rows, readers[key], rows) if key in readers else array.copy())
            for key, array in views
        )
        return obs if self.is_lazy else dict(obs)

    def observe(self) -> Observation:
        return self._copy_views(self._views, slice(None))

    def observe_planned(self) -> Observation:
        """The `planned_keys`."""
        return self._copy_views(self._planned_views, slice(None))

    def observe_first_planned(self) -> Observation:
        """The `planned_keys` of a batch of one."""
        return self._copy_views(self._first_planned_views, 0)

    def _get_succeeded(self) -> np.ndarray:
        return self.status["done"] & (self.world.outcomes()["success"][0] > 0)

    def get_endings(self) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have terminated, and which are truncated: by a timeout, or by the end of a recording."""
        done = self.status["done"]
        if self.has_goal and self.ended_count:
            truncated = (self.ledger["steps"] == self.world.episode_steps) & ~self._get_succeeded()
        else:
            truncated = done & (self.world.report["truncated"] | self.world.replays)
        return done & ~truncated, truncated

    def get_first_totals(self) -> dict[str, int]:
        """The totals so far of a batch of one."""
        totals = {name: int(self.ledger[name][0]) for name in INFO_TOTALS}
        return totals if self.world.has_tolerance else totals | UNKNOWN_VIOLATIONS

    def get_first_row(self) -> tuple[Observation, float, bool, dict[str, Any]]:
        """The observation, reward, end flag and info of a batch of one."""
        status: Any = self.status.item(0)
        reward, cost, error, sensed, done = status
        info = _RUNNING_INFO | self.get_first_totals() if done else _RUNNING_INFO.copy()
        info["sensed"], info["cost"] = sensed, cost
        if self.world.forces_senses:
            info["forced"] = bool(self.world.report["forced"][0])
        if self.has_goal:
            info["is_success"] = done and bool(self._get_succeeded()[0])
        if self.reveal:
            info["error"] = error
        return self._copy_views(self._first_views, 0), reward, done, info

    def get_infos(self) -> dict[str, np.ndarray]:
        """What `get_first_row` gives as info, for every row."""
        status = self.status
        infos = {"sensed": status["sensed"].copy(), "cost": status["cost"].copy()}
        for name, unknown in UNKNOWN_TOTALS.items():
            if self.ended_count and (self.world.has_tolerance or name not in UNKNOWN_VIOLATIONS):
                infos[name] = np.where(status["done"], self.ledger[name], unknown)
            else:
                infos[name] = np.full(len(status), unknown)
        if self.world.forces_senses:
            infos["forced"] = self.world.report["forced"].copy()
        if self.has_goal:
            infos["is_success"] = self._get_succeeded()
        if self.reveal:
            infos["error"] = status["error"].copy()
        return infos
