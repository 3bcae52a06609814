"""The drawing in docs/concepts.md: `python -m docs._scripts.drawing` writes it."""

from collections.abc import Iterator

from docs._scripts.examples import ROOT

PATH = ROOT / "docs/figures/concepts.svg"
# Each interval's errors, in tolerances. Its first step is the sense.
INTERVALS = (
    (0, 0.15, 0.3, 0.5),
    (0, 0.12, 0.28, 0.42, 0.62, 0.84, 1.16, 1.42),
    (0, 0.2, 0.34, 0.55, 0.72),
    (0, 0.16, 0.38),
)
LEFT, STEP_WIDTH, FLOOR, TOLERANCE_HEIGHT = 20, 17, 170, 90
RIGHT = LEFT + STEP_WIDTH * sum(map(len, INTERVALS))
# It has a background of its own, so it can be read on a page of either colour.
STYLE = """
svg { --paper: #fff; --ink: #24292f; --faint: #6e7781; --sense: #0969da; --wrong: #cf222e }
@media (prefers-color-scheme: dark) {
  svg { --paper: #1e2129; --ink: #e6edf3; --faint: #9ba4ae; --sense: #6cb6ff; --wrong: #ff7b72 }
}
text { font: 13px sans-serif; text-anchor: middle }
text, circle, rect { fill: currentColor }
path { fill: none; stroke: currentColor; stroke-width: 1.3 }
svg { color: var(--ink) }
.paper { color: var(--paper) } .faint { color: var(--faint) }
.sense { color: var(--sense) } .wrong { color: var(--wrong) }
"""


def _text(x: float, y: float, words: str, kind: str = "ink", anchor: str = "middle") -> str:
    return f'<text class="{kind}" x="{x:g}" y="{y:g}" style="text-anchor: {anchor}">{words}</text>'


def _mark(x: float, y: float, kind: str) -> str:
    if kind == "sense":
        return f'<rect class="sense" x="{x - 5:g}" y="{y - 5:g}" width="10" height="10"/>'
    if kind == "wrong":
        return f'<path class="wrong" style="stroke-width: 2.6" d="M{x - 5:g} {y - 5:g}l10 10m0 -10l-10 10"/>'
    return f'<circle cx="{x:g}" cy="{y:g}" r="3.2"/>'


def _interval(start: int, errors: tuple[float, ...]) -> Iterator[str]:
    left, width, violated = LEFT + STEP_WIDTH * start, STEP_WIDTH * len(errors), max(errors) > 1
    kind, middle = "wrong" if violated else "ink", left + width / 2
    points = [
        (left + STEP_WIDTH * (age + 0.5), FLOOR - TOLERANCE_HEIGHT * error)
        for age, error in enumerate(errors)
    ]
    if violated:
        yield f'<rect class="wrong" opacity="0.11" x="{left}" y="32" width="{width}" height="{FLOOR - 32}"/>'
        yield _text(middle, FLOOR + 52, "a violated interval", kind)
    yield f'<path class="faint" d="M{" ".join(f"{x:g} {y:g}" for x, y in points)}"/>'
    for age, point in enumerate(points):
        yield _mark(*point, "sense" if age == 0 else "wrong" if errors[age] > 1 else "coast")
    yield f'<path class="{kind}" d="M{left + 2} {FLOOR + 12}v7h{width - 4}v-7"/>'
    yield _text(middle, FLOOR + 35, f"{len(errors)} steps", kind)


def drawing() -> str:
    line = FLOOR - TOLERANCE_HEIGHT
    parts = [
        "<title>The error over twenty steps. Four senses open four intervals, and one is violated.</title>",
        f"<style>{STYLE}</style>",
        '<rect class="paper" width="380" height="266" rx="6"/>',
        f'<path class="faint" d="M{LEFT} 28V{FLOOR}H{RIGHT}"/>',
        f'<path stroke-dasharray="5 4" d="M{LEFT} {line}H{RIGHT}"/>',
        _text(LEFT - 8, 20, "error", anchor="start"),
        _text(RIGHT, line - 7, "tolerance", anchor="end"),
    ]
    for index, errors in enumerate(INTERVALS):
        parts += _interval(sum(map(len, INTERVALS[:index])), errors)
    for x, kind, words in ((70, "sense", "sense"), (155, "coast", "coast"), (240, "wrong", "violation")):
        parts += [_mark(x, 246, kind), _text(x + 11, 250, words, kind, "start")]
    opening = '<svg xmlns="http://www.w3.org/2000/svg" width="570" height="399" viewBox="0 0 380 266">'
    return "\n".join([opening, *parts, "</svg>\n"])


if __name__ == "__main__":
    PATH.write_text(drawing(), "utf-8")
