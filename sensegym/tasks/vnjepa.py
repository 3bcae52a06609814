"""A frozen VN-JEPA coasting through tosses of a cube."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageDraw

from sensegym.core import drawing
from sensegym.core.seeds import Split
from sensegym.core.world import Knowledge
from sensegym.errors import check_range
from sensegym.traces.format import Traces
from sensegym.traces.replay import UNRECORDED_MISS, Replay
from sensegym.vnjepa.shipped import load_model, task_traces, traces_with_test
from sensegym.vnjepa.tosses import CORNERS, Tosses
from sensegym.vnjepa.tracing import trace

WIDTH, HEIGHT = 384, 288
FLOOR = 3  # Half-widths drawn on each side of the cube.
# Half-widths to pixels, for a camera that looks slightly down.
PROJECTION = 46 * np.array([[0.92, 0.12], [0.39, -0.28], [0, -0.95]])
ORIGIN = np.array([WIDTH / 2, HEIGHT - 66])
EDGES = [pair for pair in itertools.combinations(range(8), 2) if np.dot(*CORNERS[list(pair)]) == 1]

CHECKPOINT = "vn-1"


def draw_cubes(truth: np.ndarray, belief: np.ndarray) -> Image.Image:
    """Each is (8, 3) corners. The camera follows the cube, as the latent holds no horizontal position."""
    image = Image.new("RGB", (WIDTH, HEIGHT), drawing.PAPER)
    pen = ImageDraw.Draw(image)

    def line(points: np.ndarray, colour: str, width: int) -> None:
        pen.line((points @ PROJECTION + ORIGIN).ravel().tolist(), colour, width)

    for offset in range(-FLOOR, FLOOR + 1):
        across = np.array([[offset, -FLOOR, 0], [offset, FLOOR, 0]])
        line(across, drawing.FAINT, 1)
        line(across[:, [1, 0, 2]], drawing.FAINT, 1)
    for index, (name, corners, colour, width) in enumerate(
        [("truth", truth, drawing.TRUTH, 4), ("belief", belief, drawing.BELIEF, 2)]
    ):
        for edge in EDGES:
            line(corners[list(edge)], colour, width)
        pen.text((12, 10 + 18 * index), name, colour, drawing.font())
    return image


class VNJEPA(Replay):
    """A learned model predicts a tossed cube. It does well in flight and at rest, and badly at a bounce.

    The task replays traces: from every step of every toss, the model's error on each of the next 16 steps. A
    17th coasting step is a violation, whatever the tolerance.

    - An episode is one toss, until the cube rests, in steps of 1/74 s. It starts at a random step, among
      those that leave at least 20, and lasts about 42.
    - A sense encodes the cube's exact pose on this step and the one before.
    - The distance is the paper's *block norm*. The latent has six blocks, and each one's distance is divided
      by its median one-step move in training. The largest counts.
    - There are 2,500 fitting tosses, 1,000 calibration tosses and 1,500 test tosses, so more test episodes
      than that only repeat them. An ordinary seed replays a fitting toss.

    | Key | Meaning |
    |---|---|
    | `belief`, `prediction` | Both hold the last sensed latent. Only `motion` follows the predictions. |
    | `features` | 28 numbers from the last sense. Unlike the latent, they ignore the cube's heading. |
    | `cue` | A guess of the share of the next 16 steps that lie at or after the first violation. |

    The cue is a logistic model on `features`, fitted on the fitting tosses at tolerance 7.

    | Columns of `features` | Meaning |
    |---|---|
    | 0 to 3 | The decoded heights of the four lowest corners, in half-widths of the cube. |
    | 4 to 7 | Their vertical speeds. |
    | 8 to 11 | The centre's height, vertical speed and horizontal speed, and the spin. |
    | 12 to 19 | The latent's numbers that no rotation changes. |
    | 20 to 27 | log(1 + length) of the predicted steps 1, 2, 3, 4, 6, 8, 12 and 16. |

    Args:
        checkpoint: "vn-1", or "vn-2" from a second training seed.
        tolerance: In the block norm. By default it is 7, which a tenth of the 3-step coasts in the fitting
            tosses exceed. Stored distances are rounded up to 1/16, so a multiple of that is exact.
        reset_fraction: The share of the error that a sense leaves in the belief. Above 0 the model really
            runs, some 35 times slower, and `belief` and `prediction` are its own latents. `cue` and
            `features` still describe the exact pose.
    """

    def __init__(
        self,
        num_envs: int,
        checkpoint: str = CHECKPOINT,
        tolerance: float | None = None,
        reset_fraction: float = 0.0,
    ) -> None:
        self.reset_fraction = check_range("reset_fraction", reset_fraction, 0, 1)
        super().__init__(num_envs, self._traces_of(checkpoint), tolerance)
        self.model = load_model(checkpoint)
        if self.reset_fraction:
            self.expose("prediction", self.spaces["belief"].shape)
            # In float64, so that the rounding of a matrix product, which varies with the batch, stays unseen.
            self._predictions = np.zeros(self.arrays["belief"].shape)

    def _traces_of(self, checkpoint: str) -> Traces:
        return task_traces(checkpoint)

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        super().reset(rows, seeds)
        if self.reset_fraction:
            self._predict_from(rows, self.traces.belief[self.cursors["now"][rows]].astype(float))

    def step(self, sense: np.ndarray) -> None:
        if self.reset_fraction:
            self._step_with_model(sense)
        else:
            super().step(sense)

    def _step_with_model(self, sense: np.ndarray) -> None:
        cursors, report = self.cursors, self.report
        rows = np.flatnonzero(cursors["now"] < cursors["last"])
        unrecorded = (cursors["now"] - cursors["sensed"])[rows] >= self.traces.horizon
        super().step(sense)
        truths = self.traces.belief[cursors["now"][rows]]
        errors = self._predictions[rows] - truths
        misses = self.model.norm(errors) / self.tolerance
        report["miss"][rows] = np.maximum(misses, UNRECORDED_MISS * unrecorded)
        report["residual"][rows] = misses
        report["sense_error"][rows] = self.reset_fraction * misses
        self._predict_from(rows, truths + np.where(sense[rows, None], self.reset_fraction, 1) * errors)

    def _predict_from(self, rows: np.ndarray, beliefs: np.ndarray) -> None:
        predictions = self.model.predict(beliefs)
        self.arrays["belief"][rows] = beliefs
        self.arrays["prediction"][rows] = self._predictions[rows] = predictions
        self.report["travel"][rows] = self.model.norm(predictions - beliefs) / self.tolerance

    def data_digest(self) -> str:
        return ""  # The shipped tosses are named by the settings.

    def knowledge(self) -> Knowledge:
        return super().knowledge() | {"reset_fraction": self.reset_fraction}

    def draw(self, row: int) -> Image.Image:
        _, _, sensed, now = self.cursors.item(row)
        belief = self.arrays["belief"][[row]]
        for _ in range(0 if self.reset_fraction else now - sensed):
            belief = self.model.predict(belief)
        corners, _ = self.model.decode(np.vstack([self.traces.belief[now], belief]))
        return draw_cubes(*corners)


class _GivenTraces(VNJEPA):
    def __init__(self, num_envs: int, traces: Traces) -> None:
        self.traces = traces
        super().__init__(num_envs)

    def _traces_of(self, checkpoint: str) -> Traces:
        return self.traces

    def data_digest(self) -> str:
        return self.traces.digest


@dataclass(frozen=True, eq=False)
class NewTosses:
    """Builds the task, with its default settings, on other test tosses. The shipped task is unchanged."""

    name: str
    tosses: Tosses
    test_traces: Traces

    @classmethod
    def simulated(cls, name: str, seeds: np.ndarray) -> NewTosses:
        from sensegym.vnjepa.simulation import simulate_tosses  # It loads MuJoCo.

        tosses = simulate_tosses(seeds)
        return cls(name, tosses, trace(load_model(CHECKPOINT), tosses, Split.TEST))

    @cached_property
    def _traces(self) -> Traces:
        return traces_with_test(CHECKPOINT, self.tosses, self.test_traces)

    def __call__(self, num_envs: int) -> VNJEPA:
        return _GivenTraces(num_envs, self._traces)

    def __str__(self) -> str:
        return self.name
