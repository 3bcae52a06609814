from pathlib import Path
from typing import Literal, get_args

Part = Literal["predictor", "decoder", "certificate"]


def command(
    model: Literal["reference", "self-supervised", "pusht-chunks", "half-cheetah", "hopper"] = "reference",
    /,
    out: Path = Path("runs/worldmodel"),
    parts: tuple[Part, ...] = ("predictor", "decoder", "certificate"),
    seed: int = 0,
    effort: float = 1.0,
    replace: bool = False,
) -> None:
    """Train a Push-T model or policy, or a robot's controller and ensemble. It needs the `learn` extra.

    The defaults give the shipped weights. That takes 7 CPU minutes for the reference model, 10 for the
    self-supervised one, 8 for pusht-chunks, 3 for half-cheetah and 5 for hopper.

    Args:
        model: Push-T's reference model, its model that learns without pose labels, its chunking policy, or a
            robot.
        out: The folder for the weights. The reference model's are OUT itself, and the others' OUT/MODEL.npz.
        parts: What to train of the reference model. Sensing the state needs no decoder. The certificate head
            is fitted to the predictor in OUT.
        seed: Fixes the data and the starting weights.
        effort: Multiplies the amount of data and the training steps.
        replace: Overwrite weights in OUT that were trained with another seed or effort.
    """
    from sensegym.errors import SenseGymError, check_count, check_positive
    from sensegym.pusht.real import import_gym_pusht
    from sensegym.report.output_files import claim_outputs
    from sensegym.report.progress import spinner
    from sensegym.worldmodel.training.pipeline import train_part, train_self_supervised

    if model != "reference" and set(parts) != set(get_args(Part)):
        raise SenseGymError(f"--parts is for the reference model; {model} is trained whole")
    arguments = {"seed": check_count("seed", seed, least=0), "effort": check_positive("effort", effort)}
    # The certificate head is trained after its predictor.
    names = sorted(set(parts), key=get_args(Part).index) if model == "reference" else [model]
    if "decoder" in names:
        import_gym_pusht()  # Fail before the predictor is trained.
    paths = {name: out / f"{name}.npz" for name in names}
    with claim_outputs([*paths.values()], arguments, replace):
        for name, path in paths.items():
            if model == "reference":
                with spinner(f"Training the {name}"):
                    train_part(name, out, seed, effort)
            elif model == "self-supervised":
                train_self_supervised(out, seed, effort)
            elif model == "pusht-chunks":
                from sensegym.tasks.pusht_chunks.training import train_policy

                train_policy(out, seed, effort)
            else:
                from sensegym.tasks.mujoco.training import train_robot

                train_robot(model, out, seed, effort)
            print(path)
