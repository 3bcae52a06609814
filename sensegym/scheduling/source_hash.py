"""A hash of a scheduler's source, which ignores comments, docstrings, layout and unrelated code."""

import ast
import hashlib
import inspect
import textwrap

from sensegym.bundled import FILE_MODULE
from sensegym.scheduling.scheduler import Scheduler

DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def _list_names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {
        item.id for item in ast.walk(node) if isinstance(item, ast.Name) and isinstance(item.ctx, context)
    }


def _format_without_docstrings(node: ast.AST) -> str:
    for item in ast.walk(node):
        if isinstance(item, DEFINITIONS) and ast.get_docstring(item) is not None:
            item.body = item.body[1:] or [ast.Pass()]
    return ast.unparse(node)


def _collect_source(cls: type) -> list[str]:
    """The class, and the functions, classes and constants of its module that it uses, however indirectly."""
    definitions: dict[str, list[ast.stmt]] = {}
    for statement in ast.parse(inspect.getsource(inspect.getmodule(cls) or cls)).body:
        if isinstance(statement, DEFINITIONS):
            definitions.setdefault(statement.name, []).append(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for name in _list_names(statement, ast.Store):
                definitions.setdefault(name, []).append(statement)
    pending: list[ast.AST] = [ast.parse(textwrap.dedent(inspect.getsource(cls)))]
    texts = set()
    while pending:
        node = pending.pop()
        texts.add(_format_without_docstrings(node))
        for name in _list_names(node, ast.Load):
            pending += definitions.pop(name, [])
    return sorted(texts)


def _is_users_module(name: str) -> bool:
    return name.startswith(FILE_MODULE) or name.partition(".")[0] != "sensegym"


def compute_source_hash(cls: type[Scheduler]) -> str | None:
    """Over the class and its bases outside SenseGym. None if there is no such source to read."""
    own_classes = [base for base in cls.__mro__[:-1] if _is_users_module(base.__module__)]
    try:
        texts = [text for own_class in own_classes for text in _collect_source(own_class)]
    except OSError, TypeError, SyntaxError:  # As in a notebook.
        return None
    return hashlib.sha256("\n".join(texts).encode()).hexdigest() if texts else None
