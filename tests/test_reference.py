"""Every entry of the reference has a summary, its arguments, its result and an example that runs."""

import ast
import doctest
import importlib
import inspect
import pkgutil
import re
from functools import cache

import griffe
import pytest

from docs._scripts.commands import all_commands
from docs._scripts.docstrings import meanings, sections, settings
from docs._scripts.examples import ROOT, blocks, pages
from docs._scripts.reference import listed_names
from docs._scripts.tasks import shipped_tasks
from sensegym.scheduling.registry import named_class, shipped_schedulers

PUBLIC_MODULES = [
    "sensegym",
    "sensegym.sb3",
    "sensegym.toolkit",
    "sensegym.wrappers",
    "sensegym.wrappers.vector",
]
NAMES = listed_names()
BUILDERS = shipped_tasks() | {name: named_class(name) for name in [*shipped_schedulers(), "clairvoyant"]}


@cache
def package():
    """The source as the site reads it, where a constant's docstring is the string below it."""
    return griffe.load("sensegym", search_paths=[ROOT])


def source_of(name):
    return package()[name.removeprefix("sensegym.")]


def has_summary(source):
    """One line that ends in a full stop, and then a blank line or nothing."""
    return bool(source.docstring and re.match(r".+\.(\n\n|$)", source.docstring.value))


CALLABLES = [name for name in NAMES if not source_of(name).is_attribute]


@pytest.mark.parametrize("path", PUBLIC_MODULES)
def test_the_reference_lists_every_public_name(path):
    module = importlib.import_module(path)
    public = {
        f"{module.__name__}.{each}" for each in module.__all__ if not inspect.ismodule(getattr(module, each))
    }
    assert public - set(listed_names()) == set()


@pytest.mark.parametrize("name", NAMES)
def test_it_and_its_methods_have_a_summary(name):
    source = source_of(name)
    members = source.members.values() if source.is_class else []
    methods = [each for each in members if each.is_function or "property" in each.labels]
    public = [source, *(each for each in methods if not each.name.startswith("_"))]
    assert [each.name for each in public if not has_summary(each)] == []


@pytest.mark.parametrize("name", CALLABLES)
def test_its_arguments_and_result_are_described(name):
    value, source = pkgutil.resolve_name(name), source_of(name)
    arguments = {each.name.lstrip("*") for each in source.parameters} - {"self"}
    found = {section.kind: section.value for section in sections(value)}
    attributes = {each.name for each in found.get("attributes", [])}
    assert arguments - attributes <= set(meanings(value)) <= arguments
    if inspect.isfunction(value) and str(source.returns) != "None":
        assert "returns" in found or "yields" in found


@pytest.mark.parametrize("name", CALLABLES)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value = pkgutil.resolve_name(name)
    assert "examples" in [section.kind for section in sections(value)]
    members = vars(value).values() if inspect.isclass(value) else []
    for documented in [
        value,
        *(each for each in members if inspect.isfunction(each) or isinstance(each, property)),
    ]:
        run_example(documented, name)


def run_example(documented, name):
    """It starts with no names, so it must import all that it uses."""
    text = documented.__doc__ or ""
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0


@pytest.mark.parametrize("name", BUILDERS)
def test_a_task_or_scheduler_describes_its_settings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder = BUILDERS[name]
    assert builder.__doc__
    assert set(meanings(builder)) - {"num_envs"} == {each.name for each in settings(builder)}
    run_example(builder, name)


@pytest.mark.parametrize("name", all_commands())
def test_a_command_describes_its_options(name):
    command = all_commands()[name]
    assert set(meanings(command)) == set(inspect.signature(command).parameters)


@pytest.mark.parametrize("page", pages(), ids=lambda page: str(page.relative_to(ROOT)))
def test_what_a_page_imports_is_in_the_reference(page):
    examples = [block.code for block in blocks(page.read_text("utf-8")) if block.language in ("python", "py")]
    imports = [
        node for code in examples for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom)
    ]
    names = {f"{node.module}.{each.name}" for node in imports for each in node.names}
    ours = {name for name in names if name.startswith("sensegym.")}
    assert {name for name in ours if not inspect.ismodule(pkgutil.resolve_name(name))} - set(NAMES) == set()
