"""No example of the manual goes unrun without a reason. docs/_scripts/examples.py describes the marks."""

import pytest

from docs._scripts.commands import uses_sensegym
from docs._scripts.examples import ROOT, SHELLS, blocks, command_lines, pages


def could_run(block):
    if block.language in SHELLS:
        return any(map(uses_sensegym, command_lines(block.language, block.code)))
    return block.language in ("python", "py")


@pytest.mark.parametrize("page", pages(), ids=lambda page: str(page.relative_to(ROOT)))
def test_every_example_runs_or_says_why_not(page):
    examples = [block for block in blocks(page.read_text("utf-8")) if could_run(block)]
    unrun = [block for block in examples if not (block.runs or block.marked("file"))]
    assert [block.code for block in unrun if not any(block.marked("parse"))] == []
