"""Task settings given on the command line."""

import ast
from collections.abc import Sequence
from typing import Any

from sensegym.errors import SenseGymError

DEFAULT_TASK = "SenseGym/PushT-Coast-v0"


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except ValueError, SyntaxError:
        return text


def parse_settings(pairs: Sequence[str]) -> dict[str, Any]:
    """Read `name=value` pairs. A value is a Python literal, or else text."""
    for pair in pairs:
        if "=" not in pair:
            raise SenseGymError(f"a setting is written name=value, got {pair!r}")
    return {name: _value(text) for name, _, text in (pair.partition("=") for pair in pairs)}
