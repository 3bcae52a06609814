"""The reference's entries for commands and schedulers, and the public names that it lists."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from docs._scripts.commands import all_commands
from docs._scripts.docstrings import description, meanings, settings_table, table
from docs._scripts.examples import ROOT
from sensegym.scheduling.registry import named_class, shipped_schedulers


def listed_names() -> list[str]:
    """Each line `::: NAME` of the reference becomes that name's entry."""
    texts = [page.read_text("utf-8") for page in sorted(ROOT.glob("docs/reference/*.md"))]
    return re.findall(r"^::: (\S+)", "\n".join(texts), re.MULTILINE)


def _spelling(parameter: inspect.Parameter) -> str:
    """As it is typed, with the values that it takes."""
    kind, name = parameter.annotation, parameter.name.upper()
    value = f"{name} ..." if get_origin(kind) is tuple else name
    if get_origin(kind) is Literal:
        value = "{" + ",".join(get_args(kind)) + "}"
    if parameter.kind is parameter.POSITIONAL_ONLY:
        return value
    option = f"--{parameter.name.replace('_', '-')}"
    return option if kind is bool else f"{option} {value}"


def _default(parameter: inspect.Parameter) -> str:
    if parameter.default is parameter.empty:
        return "required"
    unset = parameter.default is None or parameter.default is False or parameter.default == ()
    return "" if unset else f"`{parameter.default}`"


def commands() -> Iterator[str]:
    for name, command in all_commands().items():
        parameters, said = inspect.signature(command, eval_str=True).parameters.values(), meanings(command)
        positional = [_spelling(each) for each in parameters if each.kind is each.POSITIONAL_ONLY]
        yield f"## {name}"
        yield f"```text\n{' '.join(['sensegym', name, *positional])} [OPTIONS]\n```"
        yield description(command)
        rows = [(f"`{_spelling(each)}`", _default(each), said[each.name]) for each in parameters]
        yield table(["Option", "Default", "Meaning"], rows)


def source_link(defined: object) -> str:
    path = Path(inspect.getfile(defined)).relative_to(ROOT).as_posix()  # type: ignore[arg-type]
    return f"Source: [{path}](../../{path})"


def schedulers() -> Iterator[str]:
    for name in [*shipped_schedulers(), "clairvoyant"]:
        scheduler = named_class(name)
        yield from (f"## {name}", description(scheduler), settings_table(scheduler), source_link(scheduler))
