"""Schedulers by name: the shipped files, those that users register, and installed packages' entry points."""

import ast
import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from sensegym.bundled import import_file, named_files, origin
from sensegym.errors import SenseGymError, check_choice
from sensegym.scheduling import clairvoyant
from sensegym.scheduling.scheduler import Scheduler

ENTRY_POINT_GROUP = "sensegym.schedulers"

SchedulerLike = str | Path | type[Scheduler] | Scheduler

_REGISTERED: dict[str, type[Scheduler]] = {}
SHIPPED = named_files("baselines") | named_files("agents")
# These take a user's weights, so they cannot be built by name. `load_policy` finds them here.
ADAPTER_MODULES = {"ModelScheduler": "sensegym.sb3.models", "NetworkScheduler": "sensegym.sb3.network"}


def register_scheduler[Subclass: type[Scheduler]](
    name: str,
) -> Callable[[Subclass], Subclass]:
    """Give a scheduler class a name, which then works wherever a scheduler is asked for.

    Running the same definition again, as a notebook does, replaces it.

    Args:
        name: A printable name that no other scheduler has.

    Returns:
        A class decorator.

    Examples:
        >>> import sensegym
        >>> @sensegym.register_scheduler("oldest-first")
        ... class OldestFirst(sensegym.Scheduler):
        ...     def urgency(self, obs):
        ...         return obs["age"][:, 0]
        >>> "oldest-first" in sensegym.list_schedulers()
        True
    """
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise SenseGymError(
            f'a scheduler needs a printable name, as in @register_scheduler("mine"), got {name!r}'
        )

    def register(cls: Subclass) -> Subclass:
        if not (inspect.isclass(cls) and issubclass(cls, Scheduler)):
            raise SenseGymError(f"{cls!r} must be a subclass of sensegym.Scheduler")
        if name in SHIPPED:
            import_file(SHIPPED[name])  # The shipped class claims its name first.
        if name == clairvoyant.NAME or origin(_REGISTERED.get(name, cls)) != origin(cls):
            raise SenseGymError(f"the scheduler name {name!r} is already taken")
        _REGISTERED[name] = cls
        cls._registered_name = name  # type: ignore[attr-defined]
        return cls

    return register


def shipped_schedulers() -> list[str]:
    return sorted(SHIPPED)


def get_loaded_shipped_classes() -> dict[str, type[Scheduler]]:
    """The shipped schedulers that this process has imported, by name."""
    return {name: cls for name, cls in _REGISTERED.items() if name in SHIPPED}


def get_user_scheduler(name: str) -> type[Scheduler] | None:
    """The class that is registered under `name`, unless it is a shipped one."""
    return None if name in SHIPPED else _REGISTERED.get(name)


def list_schedulers() -> list[str]:
    """List the schedulers that are shipped, registered, or added by an installed package.

    Returns:
        Their names, in alphabetical order.

    Examples:
        >>> import sensegym
        >>> "uniform" in sensegym.list_schedulers()
        True
    """
    return sorted({*SHIPPED, *_REGISTERED, *entry_points(group=ENTRY_POINT_GROUP).names})


def scheduler_name(scheduler: Scheduler) -> str:
    """The name that its class is registered under, or else the class's own."""
    return vars(type(scheduler)).get("_registered_name", type(scheduler).__name__)


def list_weight_patterns(scheduler: Scheduler | type[Scheduler]) -> list[str]:
    """Its `weight_files`, which may also be a single pattern."""
    patterns = scheduler.weight_files
    return [*map(str, [patterns] if isinstance(patterns, str | Path) else patterns)]


def is_pretrained(scheduler: Scheduler | type[Scheduler]) -> bool:
    if scheduler.pretrained is not None:
        return bool(scheduler.pretrained)
    return any(not pattern.endswith(".py") for pattern in list_weight_patterns(scheduler))


def is_adapter(scheduler: Scheduler) -> bool:
    """Whether its class is in `ADAPTER_MODULES`. A user's class may have the same name."""
    return ADAPTER_MODULES.get(scheduler_name(scheduler)) == type(scheduler).__module__


def import_adapter(name: str) -> type[Scheduler]:
    return getattr(import_module(ADAPTER_MODULES[check_choice("adapter", name, ADAPTER_MODULES)]), name)


def _class_in_file(path: Path) -> type[Scheduler]:
    module = import_file(path)
    classes = [
        cls
        for cls in dict.fromkeys(value for value in vars(module).values() if inspect.isclass(value))
        if issubclass(cls, Scheduler) and cls.__module__ == module.__name__
    ]
    classes = [cls for cls in classes if "_registered_name" in vars(cls)] or classes
    if len(classes) != 1:
        found = ", ".join(cls.__name__ for cls in classes) or "none"
        raise SenseGymError(
            f"{path} must define, or register, exactly one sensegym.Scheduler; it has {found}"
        )
    return classes[0]


def named_class(name: str) -> type[Scheduler]:
    if name == clairvoyant.NAME:
        return clairvoyant.Clairvoyant
    if name in SHIPPED:
        cls = _class_in_file(SHIPPED[name])
        return cls if "_registered_name" in vars(cls) else register_scheduler(name)(cls)
    if name not in _REGISTERED:
        check_choice("scheduler", name, list_schedulers())
        register_scheduler(name)(entry_points(group=ENTRY_POINT_GROUP)[name].load())
    return _REGISTERED[name]


def scheduler_class(scheduler: SchedulerLike) -> type[Scheduler]:
    if isinstance(scheduler, Path) or (isinstance(scheduler, str) and scheduler.endswith(".py")):
        return _class_in_file(Path(scheduler))
    if isinstance(scheduler, str):
        return named_class(scheduler)
    cls = scheduler if inspect.isclass(scheduler) else type(scheduler)
    if not issubclass(cls, Scheduler):
        hint = "; wrap it in sensegym.sb3.ModelScheduler" * cls.__module__.startswith("stable_baselines3")
        raise SenseGymError(
            f"a scheduler is a name, a .py path or a sensegym.Scheduler, got {scheduler!r}{hint}"
        )
    return cls


def make_scheduler(scheduler: SchedulerLike, **settings: Any) -> Scheduler:
    """Build a scheduler, with settings of your choice.

    Args:
        scheduler: A name, a class, or a `.py` file that defines one scheduler. An instance is returned as
            it is, unless settings are given.
        **settings: Arguments for its class.

    Returns:
        The scheduler, not yet fitted.

    Examples:
        >>> import sensegym
        >>> sensegym.make_scheduler("conformal", alpha=0.05).alpha
        0.05
    """
    if isinstance(scheduler, Scheduler) and not settings:
        return scheduler
    cls = scheduler_class(scheduler)
    try:
        inspect.signature(cls).bind(**settings)
    except TypeError as error:
        raise SenseGymError(f"cannot build {cls.__name__}: {error}") from error
    return cls(**settings)


def scheduler_summary(name: str) -> str:
    """The first line of its docstring. A shipped file is read, not imported, so that listing is quick."""
    if name not in SHIPPED:
        return (named_class(name).__doc__ or "").strip().partition("\n")[0]
    classes = [node for node in ast.parse(SHIPPED[name].read_bytes()).body if isinstance(node, ast.ClassDef)]
    classes = [node for node in classes if "register_scheduler" in ast.dump(node)] or classes
    return (ast.get_docstring(classes[-1]) or "").partition("\n")[0] if classes else ""
