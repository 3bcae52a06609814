"""The process that imports and runs a submission. `isolation` starts it, and passes a directory to work in.

Its work comes through a pipe, so that no seed and no fresh episode lies in a file.
"""

import inspect
import json
import os
import pickle
import pkgutil
import shutil
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sensegym.board.plain_install import hide_other_modules, top_level
from sensegym.board.submission import (
    CLAIRVOYANT,
    MAX_DESCRIPTION_LENGTH,
    SHIPPED,
    Submission,
    find_task_reference,
    shipped_name,
)
from sensegym.bundled import describe_error
from sensegym.errors import SenseGymError
from sensegym.evaluation.protocol import AnyCell, Cell
from sensegym.scheduling.registry import (
    get_loaded_shipped_classes,
    is_pretrained,
    list_weight_patterns,
    make_scheduler,
    register_scheduler,
    scheduler_class,
    scheduler_name,
)
from sensegym.scheduling.scheduler import Scheduler
from sensegym.storage import write_archive, write_whole

if TYPE_CHECKING:  # `describe` does without its slow imports.
    from sensegym.board.fresh import Fresh

REPLY_FORMAT = "sensegym-reply"
REPLY_VERSION = 1


def report_stage(stage: str, scoring: bool) -> None:
    """Tell the parent what this process is about to do, and whether that is scoring."""
    with Path(sys.argv[1], "stages").open("ab") as file:  # Windows cannot replace a file that is being read.
        file.write(json.dumps([stage, scoring]).encode() + b"\n")


def _find_weight_files(cls: type[Scheduler], directory: Path) -> list[Path]:
    found = []
    for pattern in list_weight_patterns(cls):
        if Path(pattern).is_absolute() or ".." in Path(pattern).parts:
            raise SenseGymError(
                f"weight_files must lie in the source's directory or below it, got {pattern!r}"
            )
        if not (matches := sorted(path for path in directory.glob(pattern) if path.is_file())):
            raise SenseGymError(f"weight_files names {pattern!r}, which matches no file in {directory}")
        found += [path for path in matches if path.parent.name != "__pycache__"]
    return found


def describe(scheduler: str) -> dict[str, Any]:
    """The name, summary and files of a scheduler that is given as a path or a name."""
    if scheduler.endswith(".py") or scheduler in SHIPPED:
        own = Path(SHIPPED.get(scheduler, scheduler)).resolve()
        if own.is_file():
            os.chdir(own.parent)
        # A copy of a shipped file could not register its name, so the original stands in for it.
        cls = scheduler_class((own.is_file() and shipped_name(own.read_bytes())) or own)
        root, target, sources = own.parent, own.name, [own]
    else:
        cls = scheduler_class(scheduler)
        package, own = cls.__module__.partition(".")[0], Path(inspect.getfile(cls))
        modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
        sources = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
        target = f"{cls.__module__}:{cls.__qualname__}"
        root = own.parents[cls.__module__.count(".") + (own.name == "__init__.py")]
    listed = _find_weight_files(cls, own.parent)
    sources += [path for path in listed if path.suffix == ".py" and path not in sources]
    summary = " ".join((cls.__doc__ or "").strip().partition("\n")[0].split())
    return {
        "name": scheduler_name(object.__new__(cls)),
        "description": "".join(filter(str.isprintable, summary))[:MAX_DESCRIPTION_LENGTH],
        "task_specific": bool(cls.task_specific),
        "target": target,
        "root": str(root),
        "sources": sorted(path.relative_to(root).as_posix() for path in sources),
        "weights": [path.relative_to(root).as_posix() for path in listed if path not in sources],
    }


def _check_inherited_flags(submission: Submission, cls: type[Scheduler]) -> None:
    """Require the flags of every shipped scheduler that `cls` has loaded so far."""
    for name, shipped_class in get_loaded_shipped_classes().items():
        missing_flags = []
        if is_pretrained(shipped_class) and not (is_pretrained(cls) or submission.brings_weights):
            missing_flags.append("pretrained")
        is_task_specific = shipped_class.task_specific or find_task_reference(
            SHIPPED[name].read_text("utf-8")
        )
        if is_task_specific and not submission.task_specific_reason:
            missing_flags.append("task_specific")
        if missing_flags:
            declarations = " and ".join(f"{flag} = True" for flag in missing_flags)
            raise SenseGymError(
                f"it uses the shipped scheduler {name!r}, so its class must set {declarations}"
            )


def score(
    submission: Submission,
    cells: tuple[AnyCell, ...],
    check: bool,
    fresh: Fresh | None,
    modules: frozenset[str],
) -> dict[str, Any]:
    """Run as a verifier will: from a copy of the submission's files, with those and `modules` to import."""
    hide_other_modules(modules | top_level(submission.sources), Path(sys.argv[1], "hidden").resolve())
    from sensegym.evaluation.check import check_scheduler
    from sensegym.evaluation.checkpoints import Outcome
    from sensegym.evaluation.env_runner import EnvRunner
    from sensegym.evaluation.sweep import score_cell

    directory = Path(sys.argv[1], "files").resolve()
    directory.mkdir()
    for path, content in submission.files.items():
        write_whole(directory / path, content)
    os.chdir(directory)
    if submission.shipped:
        cls = scheduler_class(submission.name)
    elif submission.target.endswith(".py"):
        cls = scheduler_class(directory / submission.target)
    else:
        sys.path.insert(0, str(directory))
        cls = register_scheduler(submission.name)(pkgutil.resolve_name(submission.target))
    if (name := scheduler_name(make_scheduler(cls))) != submission.name:
        raise SenseGymError(f"its source names it {name!r}")
    if cls.task_specific and not submission.declares_task_specific:
        raise SenseGymError("its source sets task_specific = True, and its entry does not")
    outcomes = []
    for task in dict.fromkeys(cell.env for cell in cells):
        own = [cell for cell in cells if cell.env == task]
        budgets = [cell.budget for cell in own if isinstance(cell, Cell)]
        report_stage(f"in the check on {task}" if check and budgets else f"on {task}", False)
        if check and budgets and submission != CLAIRVOYANT:
            check_scheduler(cls, task, budgets[len(budgets) // 2])
        with EnvRunner(fresh.get_env(task) if fresh else task, shared=len(own) > 1) as env_runner:
            for cell in own:
                report_stage(str(cell), True)
                outcomes.append((fresh.score if fresh else score_cell)(name, cls, env_runner, cell))
                _check_inherited_flags(submission, cls)
    return asdict(Outcome.joined(outcomes))


def _end_with_parent(parent_pipe: int, directory: Path) -> None:
    os.read(parent_pipe, 1)  # It returns when the parent's end of the pipe closes, however the parent ended.
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)


def main() -> None:
    directory = Path(sys.argv[1])
    request, parent_pipe = pickle.load(sys.stdin.buffer), os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=_end_with_parent, args=(parent_pipe, directory), daemon=True).start()
    try:
        reply = request()
    except BaseException as error:
        reply = {"failure": describe_error(error)}
    write_archive(directory / "reply", REPLY_FORMAT, REPLY_VERSION, reply)
    sys.stdout.flush()
    os._exit(0)  # A thread that the submission left running must not keep the process alive.


if __name__ == "__main__":
    main()
