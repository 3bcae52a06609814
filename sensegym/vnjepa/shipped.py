"""The shipped checkpoints, tosses and traces. Each is read once per process."""

from functools import cache
from pathlib import Path

import numpy as np

from sensegym.core.seeds import Split
from sensegym.errors import check_choice
from sensegym.traces.format import Traces, join_traces, load_traces
from sensegym.vnjepa.frozen import FrozenModel
from sensegym.vnjepa.tosses import Tosses
from sensegym.vnjepa.tracing import with_senses

FOLDER = Path(__file__).parent / "data"
TRACED = ("vn-1", "vn-2")  # Architecture and training seed.
CHECKPOINTS = (*TRACED, "plain-1", "plain-2")


def file_name(*parts: str | Split) -> str:
    return "-".join(part.name.lower() if isinstance(part, Split) else part for part in parts) + ".npz"


@cache
def load_model(checkpoint: str = "vn-1") -> FrozenModel:
    """Load a shipped model of the tossed cube. It runs in numpy.

    A VN-JEPA uses vector neurons (Deng et al., 2021). Its encoder and predictor have 49,152 parameters.

    - Its input is 18 vectors: the eight corners about their centre, their moves since the last step, the
      height, and the up direction. The horizontal position is left out.
    - Its latent is 8 vectors in four blocks, and 8 numbers in two blocks that no rotation changes.
    - Its layers have 32 vector and 48 scalar channels. The encoder has two, and the residual predictor three.
      One definition of them serves both numpy and torch (`sensegym.vnjepa.training.JEPA`).
    - Its loss is smooth L1 over four predicted steps, against a moving average of the encoder. Variance and
      covariance terms keep the latent from collapsing, and a linear map must reconstruct the input.
    - It was trained by 4,000 AdamW updates of 96 clips, with the cube's 24 relabellings as augmentation.

    Args:
        checkpoint: "vn-1" and "vn-2" are two training seeds. "plain-1" and "plain-2" are residual MLPs with
            51,584 parameters, trained on the same data and loss.

    Returns:
        A model whose `encode`, `predict` and `decode` take batches. Its `norm` is the task's distance.

    Examples:
        >>> from sensegym.core.seeds import Split
        >>> from sensegym.vnjepa.shipped import load_model, load_tosses
        >>> model = load_model("vn-1")
        >>> latents = model.encode(load_tosses(Split.FIT).vectors()[:10])
        >>> model.norm(model.predict(latents[:-1]) - latents[1:]).shape  # One-step errors.
        (9,)
    """
    return FrozenModel.load(FOLDER / file_name(check_choice("checkpoint", checkpoint, CHECKPOINTS)))


@cache
def load_tosses(shard: Split) -> Tosses:
    """Load the fitting, calibration or test tosses of the VNJEPA task.

    They were simulated in MuJoCo. The cube is bouncy, with the size, mass and friction of ContactNets' real
    one. It is thrown at 0.6 to 1.6 m/s, from a height of 10 to 16 cm.

    Args:
        shard: `Split.FIT`, `Split.THRESHOLD` for the calibration tosses, or `Split.TEST`.

    Returns:
        The tosses, laid end to end. `lengths` has the steps of each, and `vectors()` the model's inputs.

    Examples:
        >>> from sensegym.core.seeds import Split
        >>> from sensegym.vnjepa.shipped import load_tosses
        >>> len(load_tosses(Split.TEST).lengths)
        1500
    """
    return Tosses.load(FOLDER / file_name("tosses", shard))


@cache
def load_shard(checkpoint: str, shard: Split) -> Traces:
    """Errors and predicted step lengths only."""
    return load_traces(FOLDER / file_name("traces", check_choice("checkpoint", checkpoint, TRACED), shard))


def cue_weights(checkpoint: str) -> np.ndarray:
    return load_shard(checkpoint, Split.FIT).about["cue_weights"]


def traces_with_test(checkpoint: str, tosses: Tosses, traces: Traces) -> Traces:
    """The shipped fitting and calibration tosses and these test tosses, with what each sense returns."""
    weights, model = cue_weights(checkpoint), load_model(checkpoint)
    shipped = [(load_shard(checkpoint, shard), load_tosses(shard)) for shard in (Split.FIT, Split.THRESHOLD)]
    return join_traces([with_senses(each, model, own, weights) for each, own in (*shipped, (traces, tosses))])


@cache
def task_traces(checkpoint: str) -> Traces:
    """All the shipped tosses, with what each sense returns."""
    return traces_with_test(checkpoint, load_tosses(Split.TEST), load_shard(checkpoint, Split.TEST))
