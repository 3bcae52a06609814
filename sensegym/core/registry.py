"""The task registry. It imports no task until one is built."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cloudpickle
import gymnasium as gym

from sensegym.bundled import origin
from sensegym.core.world import World
from sensegym.errors import SenseGymError, check_choice, check_count

DEFAULT_COST = 1.0
ENTRY_POINTS: dict[str, Any] = {
    "entry_point": "sensegym.core.env:SensingEnv",
    "vector_entry_point": "sensegym.core.vector:SensingVectorEnv",
}


@dataclass(frozen=True)
class Task:
    world: Callable[..., World] | str
    summary: str
    cost: float = DEFAULT_COST
    optimum: str | None = None


TASKS: dict[str, Task] = {}


class TaskId(str):
    """An id that holds its task, so that an `EnvSpec` works in a process that has not registered it."""

    _pickled_task: bytes

    @cached_property
    def task(self) -> Task:
        return cloudpickle.loads(self._pickled_task)

    def __getstate__(self) -> dict[str, bytes]:
        """An async vector env sends a spec with plain pickle, which cannot write a local class."""
        return {"_pickled_task": cloudpickle.dumps(self.task)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Gymnasium copies a spec for every env.


def register_task(
    id: str,
    world: Callable[..., World] | str,
    summary: str = "",
    cost: float = DEFAULT_COST,
    optimum: str | None = None,
) -> None:
    """Give a `World` an id, for `gym.make`, `gym.make_vec` and `evaluate`.

    A worker process of your own, which has not registered the id, needs `gym.spec(id)` instead.

    Args:
        id: A new Gymnasium id.
        world: It is called as `world(num_envs, **settings)`. A "module:Class" is imported on first use.
        summary: One line for `sensegym list`.
        cost: The default price of a sense.
        optimum: A "module:function", if the optimum is known. It maps a list of budgets to the least
            weighted ICV that any scheduler can expect at each, with default settings.

    Examples:
        >>> import sensegym
        >>> sensegym.register_task("Mine/Cheap-v0", "sensegym.tasks.linear:Linear", cost=0.1)
        >>> "Mine/Cheap-v0" in sensegym.list_tasks()
        True
    """
    if id in TASKS:
        if origin(TASKS[id].world) != origin(world):
            raise SenseGymError(f"the task {id!r} is already registered")
        del gym.registry[id]
    task_id = TaskId(id)
    task_id.task = TASKS[id] = Task(world, summary, cost, optimum)
    gym.register(id, **ENTRY_POINTS, kwargs={"task": task_id, "cost": cost})


def list_tasks() -> list[str]:
    """List the registered tasks.

    Returns:
        Their ids: the shipped ones, and then yours.

    Examples:
        >>> import sensegym
        >>> sensegym.list_tasks()[0]
        'SenseGym/PushT-Coast-v0'
    """
    return list(TASKS)


def _builder(id: Any) -> Callable[..., World]:
    if callable(id):  # A task from `make_task` carries its world, and needs no registry.
        return id
    if not isinstance(id, TaskId):
        if id not in gym.registry:
            check_choice("task", id, TASKS)
        if not isinstance(gym.registry[id].kwargs.get("task"), TaskId):
            raise SenseGymError(
                f"{id} does not charge for observations: "
                "pass sensegym.make_task(id, model, controller), or a function that wraps it in Coast"
            )
        id = gym.registry[id].kwargs["task"]
    world = id.task.world
    return pkgutil.resolve_name(world) if isinstance(world, str) else world


def changed_settings(id: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that differ from a task's defaults. An unknown one is refused."""
    _, *parameters = inspect.signature(_builder(id)).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        for name in settings:
            check_choice(f"{id} setting", name, defaults)
    return {
        name: value
        for name, value in settings.items()
        if name not in defaults or (value == defaults[name]) is not True
    }


def make_world(id: str, num_envs: int, **settings: Any) -> World:
    return _builder(id)(check_count("num_envs", num_envs), **changed_settings(id, settings))
