import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Literal


def command(
    model: Path | None = None,
    /,
    obs_type: Literal["pixels", "state"] | None = None,
    episodes: int = 50,
    tolerance: float = 100.0,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Test a Push-T world model against the six premises of the paper The Vacuity Barrier.

    A failed premise is a result, so the exit status is still 0.

    Args:
        model: The name self-supervised, a .py file that defines `model`, or weights from `sensegym train`.
            By default, the shipped reference model.
        obs_type: What the reference model senses; pixels by default.
        episodes: The episodes behind each figure; at least 3.
        tolerance: The largest acceptable error in pixels, which decides whether a plan is trusted.
        seed: Selects the episodes. 0 gives the paper's, so develop on another.
        json: Print only JSON.
    """
    from sensegym.auditing.audit import audit, build_audit_tables
    from sensegym.cli.output import emit

    with redirect_stdout(sys.stderr):  # Whatever a user's model prints is no result.
        result = audit(model, obs_type=obs_type, episodes=episodes, tolerance=tolerance, seed=seed)
    emit(json, result.to_dict(), *build_audit_tables(result))
