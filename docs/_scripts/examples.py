"""A page's examples, and the comments above them that say how each is tested.

    <!-- run -->                 Run this shell block as it stands. A `python` block needs no mark.
    <!-- small: OLD => NEW -->   Run it, and in tests replace OLD by NEW. Repeat the mark for more.
    <!-- parse: REASON -->       It cannot run in a test, so only parse it.
    <!-- file: NAME -->          Save the block as this file, for later blocks.
    <!-- output -->              This block is what the last example printed. `remake.py` rewrites it.
    <!-- picture: NAME -->       This image is the file that the page wrote. `remake.py` copies it.

A `python` block between the lines `<!-- hidden` and `-->` runs unseen, to write a file that an example needs.
"""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHELLS = ("sh", "bash", "console")
MARK = r"<!-- (\w+)(?:: (.*?))? -->\n"
BLOCK = re.compile(rf"^(?P<marks>(?:{MARK}\n?)*)```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
PICTURE = re.compile(r"<!-- picture: (\S+) -->\n+!\[[^\]]*\]\((\S+)\)")
BLOCK_MARKS = ("run", "small", "parse", "file", "output")


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    marks: list[tuple[str, str]]
    start: int  # Where its marks begin in the page.
    span: tuple[int, int]  # Where its code lies in the page.

    def marked(self, name: str) -> list[str]:
        return [value for mark, value in self.marks if mark == name]

    @property
    def runs(self) -> bool:
        if self.marked("parse") or self.marked("file"):
            return False
        return self.language == "python" or bool(self.marked("run") or self.marked("small"))

    def shrunk(self) -> str:
        code = self.code
        for change in self.marked("small"):
            old, new = (part.strip() for part in change.split("=>"))
            if old not in code:
                raise ValueError(f"the block marked `small: {change}` has no {old!r}")
            code = code.replace(old, new)
        return code


def pages() -> list[Path]:
    return [ROOT / "README.md", ROOT / "leaderboard/SUBMITTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(text: str) -> list[Block]:
    found = [
        Block(
            match["language"],
            match["code"],
            re.findall(MARK, match["marks"]),
            match.start(),
            match.span("code"),
        )
        for match in BLOCK.finditer(text)
    ]
    if unknown := {mark for block in found for mark, _ in block.marks} - set(BLOCK_MARKS):
        raise ValueError(f"unknown marks {sorted(unknown)}; a block takes {', '.join(BLOCK_MARKS)}")
    if len(re.findall(r"^ *```", text, re.MULTILINE)) != 2 * len(found):
        raise ValueError("a code block is indented, unclosed, or has more than a language after its fence")
    return found


def command_lines(language: str, code: str) -> list[str]:
    """A shell block's commands. In a `console` block those start with a dollar, and the rest is output."""
    lines = code.replace("\\\n", " ").splitlines()
    if language == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [line for line in lines if line.strip() and not line.startswith("#")]
