"""Docstrings and signatures as Markdown, for what is used by name: commands, schedulers and tasks."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import griffe

from docs._scripts.examples import ROOT


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing at all if there are no rows."""
    lines = [" | ".join(" ".join(entry.split()) for entry in row) for row in rows]
    head = [" | ".join(headers), " | ".join("---" for _ in headers)]
    return "\n".join(f"| {line} |" for line in [*head, *lines]) if lines else ""


def sections(documented: Any) -> list[Any]:
    return griffe.Docstring(inspect.cleandoc(documented.__doc__ or "")).parse("google", warnings=False)


def description(documented: Any) -> str:
    """The docstring's prose and examples."""
    parts = []
    for section in sections(documented):
        if section.kind == "text":
            parts.append(section.value)
        elif section.kind == "examples":
            parts += [text if kind == "text" else f"```pycon\n{text}\n```" for kind, text in section.value]
    return "\n\n".join(parts)


def meanings(documented: Any) -> dict[str, str]:
    """What its `Args:` section says of each argument."""
    listed = [section.value for section in sections(documented) if section.kind == "parameters"]
    return {each.name.lstrip("*"): each.description for arguments in listed for each in arguments}


def settings(builder: Callable[..., Any]) -> list[inspect.Parameter]:
    """The arguments that a user may give to a scheduler or a task."""
    parameters = inspect.signature(builder).parameters.values()
    return [each for each in parameters if each.name != "num_envs" and each.default is not each.empty]


def _format_default(value: Any) -> str:
    """Return the repr of `value`. A path is relative to the repository root, so that builds are identical."""
    return repr(value.relative_to(ROOT).as_posix() if isinstance(value, Path) else value)


def settings_table(builder: Callable[..., Any]) -> str:
    said = meanings(builder)
    rows = [
        (f"`{each.name}`", f"`{_format_default(each.default)}`", said.get(each.name, ""))
        for each in settings(builder)
    ]
    return table(["Setting", "Default", "Meaning"], rows)
