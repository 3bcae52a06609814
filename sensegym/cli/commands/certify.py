from pathlib import Path


def command(
    file: Path,
    /,
    tolerance: float | None = None,
    alpha: float = 0.1,
    scheduler: str | None = None,
    columns: tuple[str, ...] = (),
    episode: tuple[str, ...] = (),
    time: str | None = None,
    model: str | None = None,
    actions: tuple[str, ...] = (),
    angles: tuple[str, ...] = (),
    topic: str | None = None,
    ground_truth: tuple[str, ...] = (),
    free_keys: tuple[str, ...] = (),
    delay: int = 0,
    out: Path = Path("runs"),
    json: bool = False,
) -> None:
    """Certify how long your own model may coast, from your own logs.

    Args:
        file: A log (CSV, TSV, spaced text, xlsx, Parquet, npz, HDF5, zarr, a ROS bag, MCAP), a folder with
            one per episode, a LeRobot or Minari dataset's folder, or a trace file.
        tolerance: The largest acceptable error, in the data's units. Only a trace file can do without.
        alpha: The level: the acceptable share of violated intervals, and of steps in them.
        scheduler: A scheduler's name, such as hazard-clock, or its .py file, in place of a fixed deadline.
        columns: The coordinates to measure the error on, by name or by number from 1.
        episode: The column, or columns, that tell episodes apart; or none.
        time: The column that orders and spaces the rows; or none.
        model: hold (the default) repeats the last reading, and velocity continues the last two in a straight
            line. Or give a .py file that defines predict(belief, action).
        actions: The columns that your model gets as its action.
        angles: The coordinates that wrap around, in radians or degrees; or the four of a quaternion.
        topic: The topic of a bag or an MCAP file, or the sheet of a workbook. For /tf, add the frame, as in
            /tf:base_link.
        ground_truth: The columns that the error is measured against, in place of the readings.
        free_keys: The columns that arrive unbilled on every row. It needs --columns.
        delay: The rows from a sense to its delivery.
        out: The folder for the certificate and its plot. A name that is taken gets a number. A path that
            ends in .json is written as given.
        json: Print only JSON.
    """
    from sensegym.certification.certify import certify
    from sensegym.cli.answers import offering_commands
    from sensegym.cli.output import emit, working

    with offering_commands("certify", command, locals()), working("Certifying"):
        certificate = certify(
            file,
            tolerance,
            alpha=alpha,
            scheduler=scheduler,
            model=model,
            columns=columns,
            episode=episode,
            time=time,
            actions=actions,
            angles=angles,
            topic=topic,
            ground_truth=ground_truth,
            free_keys=free_keys,
            delay=delay,
        )
        if out.suffix == ".json":
            certificate.save(path := out)
        else:
            path = certificate.save_in(out, file)
        plot = path.with_suffix(".png")
        certificate.plot(plot)
    payload = certificate.to_dict() | {"path": str(path), "plot": str(plot)}
    emit(json, payload, str(certificate), f"\nSaved {path} and {plot}")
