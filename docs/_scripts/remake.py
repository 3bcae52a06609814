"""Run pages at full size, and renew their outputs and pictures: `python -m docs._scripts.remake PAGE...`."""

import shutil
import tempfile
import textwrap
from pathlib import Path

import tyro

from docs._scripts.examples import PICTURE, blocks
from docs._scripts.running import run_page


def _tidy(printed: str) -> str:
    lines = [line.rstrip() for line in printed.splitlines()]
    return textwrap.dedent("\n".join(lines)).strip("\n").replace("\n\n\n", "\n\n") + "\n"


def remake(pages: list[Path], /) -> None:
    """Rewrite each page's blocks marked `output`, and its images marked `picture`."""
    for page in pages:
        text = page.read_text("utf-8")
        last = max(text.rfind(mark) for mark in ("<!-- output", "<!-- picture"))
        found = [block for block in blocks(text) if block.start <= last]  # Nothing later is shown.
        with tempfile.TemporaryDirectory() as folder:
            printed = run_page(found, Path(folder), small=False)
            for written, shown in PICTURE.findall(text):
                shutil.copyfile(Path(folder, written), page.parent / shown)
        for index, block in reversed(list(enumerate(found))):
            if block.marked("output"):
                start, end = block.span
                text = text[:start] + _tidy(printed[index - 1]) + text[end:]
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    tyro.cli(remake)
