from functools import partial
from pathlib import Path


def command(
    study: str, /, out: Path = Path("runs/studies"), seed: int = 0, quick: bool = False, json: bool = False
) -> None:
    """Test a paper's claims, and print its figures beside ours with a verdict on each.

    A claim holds, fails, is not tested, or is true by construction. The last means that algebra, the
    method or a fit makes it true, so that it is no evidence.

    Args:
        study: The study to run, such as reactive-contrast. An unknown name lists them all.
        out: The folder in which to save the plot, as STUDY.png. The name gets a number if it would replace
            another plot.
        seed: Chooses the episodes. The manual's figures are from seed 0.
        quick: Play only a few episodes, to check that the study runs. Do not trust its verdicts.
        json: Print JSON instead of tables.
    """
    from sensegym.cli.output import emit, working
    from sensegym.papers.running import run_study, save_plot
    from sensegym.report.output_files import save_outputs
    from sensegym.report.tables import Table

    with working(f"Running {study}"):
        findings = run_study(study, seed=seed, quick=quick)
        (plot,) = save_outputs(out, {study + "{}.png": partial(save_plot, findings)})
    claims = [
        [claim.what, _figure(claim.paper), _figure(claim.measured), claim.criterion, claim.verdict]
        for claim in findings.claims
    ]
    notes = [findings.note, "A quick run: too few episodes to trust the verdicts." * quick, f"Plot: {plot}"]
    departures = Table("Departures from the paper", ["", ""], enumerate(findings.departures, 1))
    emit(
        json,
        {"study": study, "seed": seed, "quick": quick, **findings.to_dict(), "plot": str(plot)},
        findings.about,
        Table(findings.title, ["claim", "paper", "measured", "criterion", "verdict"], claims),
        *(
            Table(
                extra.title, extra.printed_headers, extra.rows, keys=extra.printed_headers[:1], compact=True
            )
            for extra in findings.tables
        ),
        *filter(None, [departures if findings.departures else None, *notes]),
    )


def _figure(value: float | str | None) -> str | None:
    return f"{value:.3g}" if isinstance(value, float) else None if value is None else str(value)
