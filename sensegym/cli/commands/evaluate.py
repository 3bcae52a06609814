from typing import Literal

from sensegym.cli.settings import DEFAULT_TASK, parse_settings


def command(
    scheduler: str,
    /,
    env: str = DEFAULT_TASK,
    budget: float | None = None,
    alpha: float | None = None,
    episodes: int = 2000,
    calibration_episodes: int | None = None,
    seed: int = 0,
    bound: Literal["padded", "bootstrap"] = "padded",
    settings: tuple[str, ...] = (),
    json: bool = False,
) -> None:
    """Score one scheduler at a matched budget, or at the least budget that can be certified.

    Args:
        scheduler: A name from `sensegym list`, or a .py file.
        env: The task's id, or a .py file that defines `task`.
        budget: Senses per step. With neither this nor --alpha, a certified clock runs at its own threshold.
        alpha: Find the least budget that can be certified at this level, such as 0.1.
        episodes: Test episodes.
        calibration_episodes: Episodes to fit on, and as many to certify on; more certify a lower budget. By
            default as many as --episodes, within 32 to 1,000.
        seed: Picks the fitting, calibration and test episodes.
        bound: How the upper bounds are computed; bootstrap is the paper's.
        settings: The task's settings, each as name=value.
        json: Print only JSON.
    """
    import sensegym
    from sensegym.cli.output import emit, working
    from sensegym.evaluation.tables import result_figures, result_title
    from sensegym.report.tables import Table

    with working("Evaluating"):
        result = sensegym.evaluate(
            scheduler,
            env,
            budget,
            alpha=alpha,
            episodes=episodes,
            calibration_episodes=calibration_episodes,
            seed=seed,
            bound=bound,
            env_kwargs=parse_settings(settings),
        )
    figures = Table("", ["", result.scheduler], result_figures(result).items())
    guarantee = [f"Certified: {result.guarantee}."] * result.certified
    emit(json, result.to_dict(), result_title(result), figures, *guarantee)
