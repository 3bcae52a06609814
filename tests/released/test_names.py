"""Every name that a released manual shows still resolves."""

import inspect
import pkgutil
from pathlib import Path

import pytest

NAME_LISTS = Path(__file__).parent.glob("*/names.txt")
NAMES = sorted({name for path in NAME_LISTS for name in path.read_text("utf-8").split()})


@pytest.mark.parametrize("name", NAMES)
def test_a_name_of_a_released_manual_resolves(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", NAMES)
def test_its_signatures_can_be_inspected(name):
    """Python evaluates the annotations for that, so each must resolve or be text."""
    value = pkgutil.resolve_name(name)
    members = vars(value).items() if isinstance(value, type) else [(name, value)]
    for member_name, member in members:
        if inspect.isfunction(member) and (member_name == "__init__" or not member_name.startswith("_")):
            assert inspect.signature(member) is not None
