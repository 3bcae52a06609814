"""Command lines of the manual, checked without running them."""

import ast
import functools
import importlib
import pkgutil
import re
import shlex
import tomllib
from collections.abc import Callable
from itertools import dropwhile
from pathlib import Path
from unittest import mock

from docs._scripts.examples import ROOT
from sensegym.cli import commands
from sensegym.cli.main import main


def all_commands() -> dict[str, Callable[..., None]]:
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    return {name: importlib.import_module(f"{commands.__name__}.{name}").command for name in names}


def words(line: str) -> list[str]:
    """The program and its arguments, without the variables that are set before it."""
    return list(dropwhile(lambda word: "=" in word, shlex.split(line, comments=True)))


def uses_sensegym(line: str) -> bool:
    """Whether it is one of our commands or scripts. Only those are ever run."""
    program, *arguments = words(line)
    return program == "sensegym" or (
        program == "python" and not {"pip", "venv", "http.server"} & {*arguments}
    )


def _parse_command(arguments: list[str]) -> None:
    """Go through the real entry point, with a command that does nothing."""
    command = all_commands()[arguments[0]]
    idle = functools.wraps(command)(lambda *_, **__: None)
    with mock.patch(f"{command.__module__}.command", idle):
        main(arguments)


def _unknown_options(script: Path, arguments: list[str]) -> list[str]:
    """A script's options are the arguments of its functions, or the fields of its classes."""
    nodes = list(ast.walk(ast.parse(script.read_bytes())))
    known = {node.arg for node in nodes if isinstance(node, ast.arg)}
    known |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
    options = [word.partition("=")[0] for word in arguments if word.startswith("--")]
    return [option for option in options if option[2:].replace("-", "_") not in known]


def parse(line: str) -> None:
    """Raise if the line names a command, an option, a script, a make target or an extra that is not ours."""
    unknown: list[str] = []
    match words(line):
        case ["sensegym", *arguments] | ["python", "-m", "sensegym", *arguments]:
            _parse_command(arguments)
        case ["python", "leaderboard/submit.py", *arguments]:
            _parse_command(["submit", *arguments])
        case ["python", "-m", module, *arguments] if uses_sensegym(line):
            path = ROOT / module.replace(".", "/")
            script = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
            unknown = _unknown_options(script, arguments)
        case ["python", name, *arguments] if "/" in name:
            unknown = _unknown_options(ROOT / name, arguments)
        case ["make", *arguments]:
            targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
            unknown = [word for word in arguments if word not in targets and "=" not in word]
        case ["pip", "install", *arguments]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
            asked = ",".join(re.findall(r"(?:\.|sensegym)\[(.*?)\]", " ".join(arguments)))
            unknown = [
                each for each in asked.split(",") if each and each not in project["optional-dependencies"]
            ]
    if unknown:
        raise ValueError(f"`{line}` names {', '.join(unknown)}, which we do not have")
