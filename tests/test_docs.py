"""The manual's examples run, and its links lead somewhere. docs/_scripts/examples.py describes the marks."""

import ast
import re

import gymnasium as gym
import numpy as np
import pytest

import sensegym
from docs._scripts import drawing
from docs._scripts.commands import parse
from docs._scripts.examples import ROOT, SHELLS, blocks, command_lines, pages
from docs._scripts.remake import remake
from docs._scripts.running import run_page

EXAMPLES = {page: blocks(page.read_text("utf-8")) for page in pages()}


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in EXAMPLES if any(b.runs for b in EXAMPLES[page])], ids=name)
def test_examples_run(page, tmp_path):
    found = EXAMPLES[page]
    printed = run_page(found, tmp_path, small=True)
    for index, block in enumerate(found):
        if block.marked("small"):
            break  # From here on, the page shows a larger run.
        if block.marked("output"):
            assert block.code.split() == printed[index - 1].split()
    for picture in re.findall(r"<!-- picture: (\S+) -->", page.read_text("utf-8")):
        assert (tmp_path / picture).is_file()


@pytest.mark.parametrize("page", [page for page in EXAMPLES if EXAMPLES[page]], ids=name)
def test_examples_parse(page):
    for block in EXAMPLES[page]:
        if block.language in SHELLS:
            for line in command_lines(block.language, block.code):
                parse(line)
        elif block.language in ("python", "py"):
            ast.parse(block.code)


@pytest.mark.parametrize("page", sorted({*pages(), *ROOT.glob("leaderboard/*.md")}), ids=name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "line",
    [
        "sensegym evaluate uniform --budgets 0.1",
        "sensegym evaluate uniform --budget much",
        "sensegym rank",
        "python eval/missing.py",
        "OMP_NUM_THREADS=1 python agents/training/train_ppo.py --folder runs",
        "make sight",
        "pip install '.[learn,lessons]'",
    ],
)
def test_a_wrong_command_line_is_caught(line):
    with pytest.raises((SystemExit, KeyError, OSError, ValueError)):
        parse(line)


def test_blocks_run_in_order_and_shrink_only_in_tests(tmp_path):
    text = (
        "<!-- file: size.py -->\n```python\nprint(open('size').read())\n```\n"
        "<!-- small: 100 => 2 -->\n```python\nopen('size', 'w').write('100')\n```\n"
        "<!-- hidden\n```python\nprint('unseen')\n```\n-->\n"
        "<!-- parse: it fails -->\n```python\n1 / 0\n```\n"
        "<!-- run -->\n```sh\npip install never-run\npython size.py\n```\n"
        "<!-- output -->\n```text\nstale\n```\n"
    )
    assert run_page(blocks(text), tmp_path, small=True) == ["", "", "unseen\n", "", "2\n", ""]
    (tmp_path / "page.md").write_text(text, "utf-8")
    remake([tmp_path / "page.md"])
    assert (tmp_path / "page.md").read_text("utf-8") == text.replace("stale", "100")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<!-- run -->\n```sh\npython missing.py\n```\n", "missing.py"),
        ("<!-- small: 100 => 2 -->\n```python\nprint(50)\n```\n", "has no '100'"),
        ("<!-- skip -->\n```python\n```\n", "unknown marks"),
        ("- item\n  ```python\n  1 / 0\n  ```\n", "indented"),
    ],
)
def test_a_broken_example_is_caught(text, message, tmp_path):
    with pytest.raises((RuntimeError, ValueError), match=message):
        run_page(blocks(text), tmp_path, small=True)


class Drawn(sensegym.World):
    errors = np.concatenate(drawing.INTERVALS)
    episode_steps = len(errors)

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.expose("belief", (1,))
        self.expose("prediction", (1,))

    def reset(self, rows, seeds):
        self.steps = 0

    def step(self, sense):
        self.steps += 1
        self.report["miss"] = self.errors[self.steps]


def test_the_worked_count_is_what_an_env_makes_of_the_drawing():
    env = gym.make("SenseGym/Linear-Coast-v0", task=Drawn)
    env.reset(seed=0)
    *_, info = (env.step(int(error == 0))[-1] for error in Drawn.errors[1:])
    page = (ROOT / "docs/concepts.md").read_text("utf-8")
    for figure, part, whole in [
        ("Budget", info["intervals"], info["steps"]),
        ("ICV", info["violated_intervals"], info["intervals"]),
        ("Weighted ICV", info["violated_interval_steps"], info["steps"]),
    ]:
        assert re.search(rf"^\| {figure} \|.*\| {part} / {whole} = {part / whole:g} \|$", page, re.MULTILINE)
    assert drawing.PATH.read_text("utf-8") == drawing.drawing()
