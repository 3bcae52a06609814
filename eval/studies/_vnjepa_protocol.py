"""The sensing-clocks paper's own protocol and spectral audit, shared by the studies of its VN-JEPA."""

from dataclasses import dataclass, replace

import numpy as np

from sensegym.core.seeds import Split
from sensegym.evaluation.evaluate import evaluate
from sensegym.evaluation.scoring import Result
from sensegym.scheduling.registry import SchedulerLike
from sensegym.scheduling.scheduler import YesNo
from sensegym.traces.format import Traces
from sensegym.vnjepa.frozen import FrozenModel
from sensegym.vnjepa.networks import LATENT
from sensegym.vnjepa.shipped import load_model, load_tosses, task_traces

ALPHA, ENVELOPE_LEVEL = 0.1, 0.95
TOLERANCE_STEP = 0.25
GRID = (
    ("vn-2", "A"),
    ("vn-1", "A"),
    ("vn-2", "B"),
)  # Checkpoint and half of the test tosses, as its Table 2.
AUDIT_WINDOW = 24
DEPARTURES = (
    "The models and their tosses are re-creations.",
    "The paper has two sets of test tosses. We split our one set into halves A and B.",
)


@dataclass(frozen=True)
class FixedClock:
    tolerance: float
    deadline: int


def select_half(count: int, half: str, size: int, seed: int) -> np.ndarray:
    """A mask of `size` among `count` tosses. Halves "A" and "B" of one seed share none."""
    indices = np.random.default_rng(seed).permutation(count)
    return (indices % 2 == "AB".index(half)) & (indices < 2 * size)


def load_grid_traces(checkpoint: str, half: str, size: int, seed: int) -> Traces:
    """The task's traces, keeping `size` tosses from one half of the test tosses."""
    traces = task_traces(checkpoint)
    keep = traces.shards != Split.TEST
    keep[~keep] = select_half(len(keep[~keep]), half, size, seed)
    return traces.select(keep)


def compute_envelope(traces: Traces, level: float = ENVELOPE_LEVEL) -> np.ndarray:
    """A quantile of the error at each horizon on its own, which says nothing of a whole interval."""
    steps_left = np.repeat(traces.episode_ends, traces.lengths) - np.arange(len(traces.errors)) - 1
    columns = traces.errors.T.astype(float)
    return np.array([np.quantile(errors[steps_left > index], level) for index, errors in enumerate(columns)])


def replay(
    scheduler: SchedulerLike, traces: Traces, tolerance: float, budget: float | None = None, seed: int = 0
) -> Result:
    """Score on each test toss once, with the paper's bootstrap bound."""
    return evaluate(
        scheduler,
        "SenseGym/Trace-Coast-v0",
        budget,
        episodes=int(np.count_nonzero(traces.shards == Split.TEST)),
        seed=seed,
        bound="bootstrap",
        watchdog=False,
        env_kwargs={"path": traces, "tolerance": tolerance},
    )


def replay_clock(clock: FixedClock, traces: Traces) -> Result:
    """Score a fixed deadline on every toss of `traces`."""
    traces = replace(traces, shards=np.full_like(traces.shards, Split.TEST))
    return replay(YesNo(lambda obs: obs["age"][:, 0] > clock.deadline), traces, clock.tolerance)


def choose_clock(calibration: Traces, largest_tolerance: float = np.inf) -> FixedClock | None:
    """The smallest tolerance whose deadline is above 1, below the horizon, and valid on these tosses."""
    bounds = compute_envelope(calibration)
    for tolerance in np.arange(TOLERANCE_STEP, min(largest_tolerance, bounds[-1]), TOLERANCE_STEP):
        clock = FixedClock(float(tolerance), int(max(np.flatnonzero(bounds <= tolerance) + 1, default=0)))
        if clock.deadline > 1 and replay_clock(clock, calibration).icv_u95 <= ALPHA:
            return clock
    return None


def choose_shipped_clock(checkpoint: str) -> FixedClock:
    """Chosen on the calibration tosses."""
    traces = task_traces(checkpoint)
    clock = choose_clock(traces.select(traces.shards == Split.THRESHOLD))
    assert clock is not None
    return clock


def compute_expansion_rates(model: FrozenModel, paths: np.ndarray) -> np.ndarray:
    """Along (steps, n, 32) latents, for each window from the start: the median growth rate of a small error.

    That is the log of the top singular value of the product of Jacobians, over the window's length.
    """
    product, rates = np.eye(LATENT), []
    for window, latents in enumerate(paths, start=1):
        product = model.jacobians(latents) @ product
        rates.append(np.median(np.log(np.linalg.norm(product, 2, axis=(1, 2)))) / window)
    return np.array(rates)


def audit_expansion(checkpoint: str, starts: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The expansion rates along true latents, and along the model's own rollouts from the same starts."""
    model, tosses = load_model(checkpoint), load_tosses(Split.THRESHOLD)
    steps = np.random.default_rng(seed).choice(np.flatnonzero(tosses.steps_left >= AUDIT_WINDOW), starts)
    true = np.array([model.encode(tosses.vectors(steps + age)) for age in range(AUDIT_WINDOW)])
    free = [true[0]]
    while len(free) < AUDIT_WINDOW:
        free.append(model.predict(free[-1]))
    return compute_expansion_rates(model, true), compute_expansion_rates(model, np.array(free))
