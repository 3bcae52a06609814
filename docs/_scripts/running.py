"""Runs a page as a reader would: its blocks in order, in one Python process and one empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

from docs._scripts.commands import uses_sensegym
from docs._scripts.examples import ROOT, SHELLS, Block, command_lines

DIVIDER = "--- end of block ---\n"


def _shell_line(line: str, small: bool) -> str:
    """Our scripts are found in the clone. At the small size, commands get a small protocol too."""
    line = re.sub(r"python (?=(agents|eval|leaderboard)/)", lambda _: f"python '{ROOT}'/", line)
    line = line.replace(f"python '{ROOT}'/leaderboard/submit.py", "sensegym submit")
    module = "docs._scripts.small_protocol" if small else "sensegym"
    return re.sub(r"^((?:\w+=\S+ )*)sensegym ", rf"\1python -m {module} ", line)


def _statements(block: Block, small: bool) -> str:
    """The block as Python. It imports no name, so that a page must import all that it uses."""
    code = block.shrunk() if small else block.code
    if names := block.marked("file"):
        return f"__import__('pathlib').Path({names[0]!r}).write_text({code!r}, 'utf-8')"
    if not block.runs:
        return ""
    if block.language not in SHELLS:
        return code
    lines = [_shell_line(line, small) for line in command_lines(block.language, code) if uses_sensegym(line)]
    return "\n".join(f"__import__('subprocess').run({line!r}, shell=True, check=True)" for line in lines)


def run_page(blocks: list[Block], folder: Path, small: bool) -> list[str]:
    """What each block printed."""
    script = "".join(f"{_statements(block, small)}\nprint(end={DIVIDER!r})\n" for block in blocks)
    (folder / "example.py").write_text(script, "utf-8")
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "PYTHONUTF8": "1",
    }
    done = subprocess.run(
        [sys.executable, "-u", "example.py"], cwd=folder, env=variables, capture_output=True, encoding="utf-8"
    )
    if done.returncode:
        raise RuntimeError(f"an example failed:\n{done.stderr}")
    return done.stdout.split(DIVIDER)[:-1]
