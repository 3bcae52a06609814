"""The entry point: finds the commands, and turns a user's mistake into one line."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

import tyro

from sensegym.bundled import users_line
from sensegym.cli import commands
from sensegym.errors import SenseGymError
from sensegym.report.notices import shared_notice

INTERRUPTED = 130


@shared_notice()
def main(arguments: Sequence[str] | None = None) -> None:
    by_name = {
        module.name: importlib.import_module(f"{commands.__name__}.{module.name}").command
        for module in pkgutil.iter_modules(commands.__path__)
    }
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        options = [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]
        if repeated := [option for option in options if options.count(option) > 1]:
            raise SenseGymError(f"{repeated[0]} is given twice; give it once, with all of its values")
        tyro.extras.subcommand_cli_from_dict(
            by_name,
            prog="sensegym",
            description="A benchmark of when to pay for an observation.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        )
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (SenseGymError, OSError) as error:
        sys.exit(f"sensegym: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if (line := users_line(error)) is None:
            raise
        place = f"{Path(line.filename).name}:{line.lineno}"
        sys.exit(f"sensegym: {place} raised {type(error).__name__}: {' '.join(str(error).split())}")
