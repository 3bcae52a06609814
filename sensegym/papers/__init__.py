"""Paper studies: each file of `eval/studies/` measures some of a paper's claims."""

from sensegym.papers.findings import Claim, Evidence, Findings, Setup
from sensegym.papers.running import run_study

__all__ = ["Claim", "Evidence", "Findings", "Setup", "run_study"]
