import re
from functools import partial
from pathlib import Path

from sensegym.cli.settings import DEFAULT_TASK, parse_settings

CALIBRATION_EPISODES = 300


def command(
    scheduler: str,
    /,
    env: str = DEFAULT_TASK,
    budget: float = 0.1,
    seed: int = 0,
    settings: tuple[str, ...] = (),
    out: Path = Path("runs"),
    json: bool = False,
) -> None:
    """Save a GIF of one episode, with its timeline of error and senses.

    Args:
        scheduler: A name from `sensegym list`, or a .py file.
        env: The task's id, or a .py file that defines `task`.
        budget: Senses per step.
        seed: The episode's seed.
        settings: The task's settings, each as name=value.
        out: The folder for the GIF, whose name gets a number if it would replace another. A path that ends in
            .gif is written as given.
        json: Print only JSON.
    """
    import sensegym
    from sensegym.cli.output import emit, working
    from sensegym.evaluation.animation import play, save_gif
    from sensegym.report.output_files import save_outputs
    from sensegym.scheduling.registry import scheduler_name

    env_kwargs = parse_settings(settings)
    with working("Calibrating and drawing"):
        policy = sensegym.calibrate(
            scheduler, env, budget, episodes=CALIBRATION_EPISODES, env_kwargs=env_kwargs
        )
        episode = play(env, policy, seed, env_kwargs)
        stem = re.sub(
            r"[^\w.-]+",
            "_",
            f"{Path(env).name.removesuffix('.py')}-{scheduler_name(policy.scheduler)}-{seed}",
        )
        if out.suffix == ".gif":
            path = out
            save_gif(episode, path)
        else:
            (path,) = save_outputs(out, {stem + "{}.gif": partial(save_gif, episode)})
    counts = {key: episode.totals[key] for key in ("steps", "intervals", "violated_intervals")}
    summary = "{steps} steps, {intervals} senses, {violated_intervals} violated intervals".format(**counts)
    emit(json, {"path": str(path), **counts}, f"{summary}: {path}")
