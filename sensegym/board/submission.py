"""A scheduler as files: its sources and weights, which can be run anywhere and published."""

import ast
import hashlib
import re
import unicodedata
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import PureWindowsPath

from sensegym.errors import SenseGymError
from sensegym.evaluation.protocol import Protocol
from sensegym.scheduling import clairvoyant
from sensegym.scheduling.registry import SHIPPED

MAX_NAME_LENGTH = 60
MAX_DESCRIPTION_LENGTH = 200
CODE_SUFFIXES = (".py", ".pyw", ".pyc", ".pyd", ".so")
OPTIMUM = "optimum"
DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d")  # Windows allows no file of such a name.
# A task's id or name, or a module or class that simulates a task.
TASK_REFERENCE = re.compile(
    r"[\w/]{1,40}-Coast-v\d|\b(pusht\w*|pushing(filter|features)|hazardtrack|vnjepa|halfcheetah|hopper|mujoco"
    r"|make_world|(sensegym\.|from sensegym import (\w+( as \w+)?, )*)(tasks|worldmodel))\b"
    # Common words count only as a string or a keyword argument. The last two enable Push-T's inputs.
    r"|(?<=['/])(switch|navigation|pushing|filtering)(?=['-])|\b(pushing|filtering)(?==True)",
    re.IGNORECASE,
)
MAIN_BLOCK = re.compile(r"^if __name__ == '__main__':(\n .*|\n(?=\n ))*", re.MULTILINE)  # Never run.


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def normalize_name(name: str) -> str:
    """Names that differ only in case, width or spacing count as one."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def file_stem(name: str) -> str:
    """Lower-case letters, digits and hyphens only. A name that loses anything to that gains a hash."""
    plain = "-".join(re.findall("[a-z0-9]+", name.lower()))
    if plain == name and not DEVICE.fullmatch(name):
        return plain
    return f"{plain or 'entry'}-{sha256(name.encode())[:8]}"


@cache
def _normalize_source(source: str | bytes) -> str | None:
    """Return `source` without comments, docstrings and formatting, or None if it does not parse."""
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


def find_task_reference(source: str) -> str | None:
    """Return the first match of `TASK_REFERENCE` outside comments, docstrings and the `__main__` block."""
    match = TASK_REFERENCE.search(MAIN_BLOCK.sub("", _normalize_source(source) or source))
    return match[0] if match else None


def shipped_name(source: str | bytes) -> str | None:
    """The shipped scheduler that has the same code, if any."""
    code = _normalize_source(source)
    matches = (name for name, path in SHIPPED.items() if _normalize_source(path.read_bytes()) == code)
    return next(matches, None)


@dataclass(frozen=True)
class Submission:
    """`target` is the scheduler's file, or "module:Class" within a package. Paths are relative."""

    name: str
    description: str
    target: str
    sources: dict[str, str]
    weights: dict[str, bytes]
    declares_task_specific: bool = False  # The scheduler's `task_specific`.

    def __post_init__(self) -> None:
        for kind, text, longest in (
            ("name", self.name, MAX_NAME_LENGTH),
            ("description", self.description, MAX_DESCRIPTION_LENGTH),
        ):
            if not text.isprintable() or len(text) > longest:
                raise SenseGymError(f"a {kind} is at most {longest} printable characters, got {text!r}")
        if not self.name.strip():
            raise SenseGymError("a name cannot be blank")
        for path in map(PureWindowsPath, [*self.sources, *self.weights]):  # It knows both separators.
            if path.anchor or ".." in path.parts or not path.name:
                raise SenseGymError(f"{self.name!r} has a file outside its own directory: {path.as_posix()}")
        placed: dict[PureWindowsPath, bytes] = {}  # As keys, these paths ignore case too.
        texts = [(name, text.encode()) for name, text in self.sources.items()]
        for name, content in [*texts, *self.weights.items()]:
            if placed.setdefault(PureWindowsPath(name), content) != content:
                raise SenseGymError(f"{self.name!r} has two different files at {name!r}")
        if self.target.endswith(".py") and self.target not in self.sources:
            raise SenseGymError(f"{self.name!r} lacks its source, {self.target!r}")

    def check_rankable(self) -> None:
        """All code is there to be read, and a shipped scheduler's name goes with its own files alone."""
        for name in self.weights.keys() - self.sources.keys():
            if name.lower().endswith(CODE_SUFFIXES):
                raise SenseGymError(f"{self.name!r} has code among its weights, which nobody reads: {name!r}")
        if normalize_name(self.name) in (clairvoyant.NAME, OPTIMUM) and self != CLAIRVOYANT:
            raise SenseGymError(f"the name {self.name!r} is taken by a reference")
        if (path := SHIPPED.get(normalize_name(self.name))) is None:
            return
        weights = {name: file.read_bytes() for name in self.weights if (file := path.parent / name).is_file()}
        if [*map(shipped_name, self.sources.values())] != [self.name] or weights != self.weights:
            raise SenseGymError(
                f"the name {self.name!r} is taken by a shipped scheduler, and these are not its files"
            )

    def select_protocol(self, protocol: Protocol) -> Protocol:
        """The part of `protocol` that it is scored on."""
        return protocol.drop_delayed_tasks() if self == CLAIRVOYANT else protocol

    @property
    def shipped(self) -> bool:
        return self.name in SHIPPED or self == CLAIRVOYANT

    @property
    def brings_weights(self) -> bool:
        """Any file but Python source counts."""
        return bool(self.weights) or not all(path.endswith(".py") for path in self.sources)

    @cached_property
    def task_specific_reason(self) -> str | None:
        """Why it counts as task-specific, if it does. The sources are searched whatever it declares."""
        if self.declares_task_specific:
            return "it sets task_specific = True"
        for path, source in self.sources.items():
            if reference := find_task_reference(source):
                return f"the code in {path} refers to {reference!r}"
        return None

    @property
    def files(self) -> dict[str, bytes]:
        return {path: text.encode() for path, text in self.sources.items()} | self.weights

    @property
    def hashes(self) -> dict[str, str]:
        return {path: sha256(content) for path, content in self.files.items()}


# It is scored, stored and verified as an entry is, but has no files and is never ranked.
CLAIRVOYANT = Submission(
    clairvoyant.NAME, "Sees the coming step's error, which no scheduler may.", clairvoyant.NAME, {}, {}
)
