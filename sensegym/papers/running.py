"""Find a study by name, run it and save its plot."""

from pathlib import Path

from sensegym.bundled import import_file, named_files
from sensegym.errors import check_choice, check_count
from sensegym.papers.findings import Findings, Setup

FOLDER = "eval/studies"


def run_study(name: str, *, seed: int = 0, quick: bool = False) -> Findings:
    """Call `study(setup)` in the study's file."""
    files = named_files(FOLDER)
    setup = Setup(check_count("seed", seed, least=0), quick)
    return import_file(files[check_choice("study", name, files)]).study(setup)


def save_plot(findings: Findings, path: Path) -> None:
    from matplotlib.figure import Figure

    from sensegym.report.plots import save

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    findings.draw(figure)
    for axis in figure.axes:
        axis.spines[["top", "right"]].set_visible(False)
    save(figure, path)
