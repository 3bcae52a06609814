"""The vacuity-barrier paper's Table 7, and the terms of its Theorem 7, which it leaves unmeasured."""

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

from sensegym.auditing.interface import Checked, audited_model
from sensegym.auditing.offline import (
    ALPHA,
    HORIZONS,
    Windows,
    chronological_split,
    predict_windows,
    random_halves,
)
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.pusht.geometry import GOAL
from sensegym.pusht.simulator import roll_out
from sensegym.stats.certificates import conformal_quantile
from sensegym.worldmodel.corpus import HELD_OUT, TRAINING, Corpus
from sensegym.worldmodel.table import corner_errors

PAPER_WIDTHS = {0: (125.9, 178.0, 251.7), 64: (129.3, 182.8, 258.5), 128: (139.4, 197.1, 278.7)}  # By rank.
TOLERANCE = 100.0
ABOUT = (
    "A width is the radius that should hold 90% of the errors in the T's predicted position. It is vacuous, "
    "or too wide to use, above 100 px. The paper's proxy is the one-step width times the square root of the "
    "number of steps. Coverage is the share of other errors that the one-step width holds. The rank is the "
    "number of latents that the prediction loss may train."
)
LABELS = {
    "floor": "decoder error",
    **{f"{kind} {steps}": f"{kind}, {steps} steps" for kind in ("proxy", "measured") for steps in HORIZONS},
    "random": "coverage, random split",
    "chronological": "coverage, chronological split",
    "G": "G, steepest pair",
    "delta": "delta, steepest pair",
    "usual distance": "median latent distance, all pairs",
    "half the range": "half the range of costs",
}


def compute_position_widths(windows: Windows, generator: np.random.Generator) -> dict[str, float]:
    """Split-conformal widths of the position error: by the paper's proxy, and as measured at each horizon."""
    errors = np.linalg.norm((windows.predicted - windows.true)[..., :2], axis=2)
    one_step = errors[:, 1]

    def coverage(fit: np.ndarray, test: np.ndarray) -> float:
        return float(np.mean(one_step[test] <= conformal_quantile(one_step[fit], ALPHA)))

    used, early = chronological_split(windows)
    return {
        "floor": float(np.median(errors[:, 0])),
        **{f"proxy {steps}": conformal_quantile(one_step, ALPHA) * steps**0.5 for steps in HORIZONS},
        **{f"measured {steps}": conformal_quantile(errors[:, steps], ALPHA) for steps in HORIZONS},
        "random": float(
            np.mean([coverage(half, ~half) for half in random_halves(windows.episode, generator)])
        ),
        "chronological": coverage(early, used & ~early),
    }


def measure_contact_blindness(model: Checked, corpus: Corpus) -> dict[str, float]:
    """Theorem 7's terms. Each state in pusher contact is paired with the free one nearest in the latent.

    A value is the distance to the goal after one step, so the true one is exact. L is the steepest slope of
    the model's value across the pairs. G and delta are those of the pair across which the true value is
    steepest, and the bound is the highest of any pair's.
    """
    states = {
        key: np.concatenate(array[:, 1:-1])
        for key, array in corpus.items()
        if key in (*model.keys, "block_pose")
    }
    touched, actions = corpus["pushed"][:, :-1].ravel(), np.concatenate(corpus["action"][:, 1:])
    latents = model.encode(states)
    contact, free = np.flatnonzero(touched), np.flatnonzero(~touched)
    distances = cdist(latents[contact], latents[free])
    deltas, targets = distances.min(axis=1), actions[contact, None]

    def values(rows: np.ndarray) -> np.ndarray:
        """The true and the model's, under the contact state's action."""
        starts = np.column_stack([states["agent_pos"][rows], states["block_pose"][rows]])
        steps = zip(starts, states["agent_vel"][rows], targets[:, None], strict=True)
        true = np.array([roll_out(*step)[0, 0, 2:] for step in steps])
        return corner_errors(np.array([true, model.poses(latents[rows], targets)[:, 1]]), np.array(GOAL))

    gaps, model_gaps = np.abs(values(contact) - values(free[distances.argmin(axis=1)]))
    slopes, model_slopes = np.array([gaps, model_gaps]) / np.maximum(deltas, 1e-12)
    blindest, slope = slopes.argmax(), model_slopes.max()
    return {
        "G": float(gaps[blindest]),
        "delta": float(deltas[blindest]),
        "L": float(slope),
        "bound": float(np.max(gaps - slope * deltas)) / 2,
        "median G": float(np.median(gaps)),
        "median delta": float(np.median(deltas)),
        "usual distance": float(np.median(distances)),
        "half the range": float(np.ptp(corner_errors(states["block_pose"], np.array(GOAL)))) / 2,
    }


def study(setup: Setup) -> Findings:
    from sensegym.worldmodel.training.baseline import DEPARTURES, small_corpus, train_baseline

    training = small_corpus(setup.size(TRAINING, quick=TRAINING[:2]), setup.seed)
    held_out = small_corpus(setup.size(HELD_OUT, quick=HELD_OUT[:2]), setup.seed)
    widths, terms = {}, {}
    for rank in PAPER_WIDTHS:
        model = audited_model(train_baseline(training, rank, seed=setup.seed, steps=setup.size(800, quick=3)))
        widths[rank] = compute_position_widths(
            predict_windows(model, held_out), np.random.default_rng(setup.seed)
        )
        terms[rank] = measure_contact_blindness(model, held_out)

    def least(figures: dict[int, dict[str, float]], key: str) -> float:
        return min(row[key] for row in figures.values())

    def narrowest(kind: str, steps: int, paper: float | None) -> Claim:
        what = f"vacuous at {steps} steps: narrowest {kind} width, px"
        return Claim.at_least(what, paper, least(widths, f"{kind} {steps}"), TOLERANCE)

    claims = [
        *(narrowest("proxy", *pair) for pair in zip(HORIZONS, PAPER_WIDTHS[0], strict=True)),
        *(narrowest("measured", steps, None) for steps in HORIZONS),
        Claim.near("lowest coverage, random split", 0.8995, least(widths, "random"), 0.03).by_construction(
            "conformal calibration"
        ),
        Claim.near("lowest coverage, chronological split", 0.862, least(widths, "chronological"), 0.03),
        Claim.at_least(
            "theorem 7's bound on the value error, lowest of any rank, px",
            "above 0",
            least(terms, "bound"),
            0.01,
        ),
        Claim.at_least(
            "that bound divided by half the range of costs",
            "above 1",
            min(row["bound"] / row["half the range"] for row in terms.values()),
            1,
        ),
        Claim.not_tested("theorem 7 with the whole task's optimal value", "not run", "that value is unknown"),
    ]

    def draw(figure: Figure) -> None:
        panels = figure.subplots(1, len(widths), sharey=True)
        for axes, (rank, row) in zip(panels, widths.items(), strict=True):
            for kind in ("proxy", "measured"):
                axes.plot(HORIZONS, [row[f"{kind} {steps}"] for steps in HORIZONS], "o-", label=kind)
            axes.plot(HORIZONS, PAPER_WIDTHS[rank], "k.:", label="paper's proxy")
            axes.axhline(TOLERANCE, color="grey", linestyle="--", label="tolerance")
            axes.set(title=f"rank {rank}", xlabel="horizon", xticks=HORIZONS)
        panels[0].set(ylabel="width, px", ylim=0)
        figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside right center")

    return Findings(
        "Error bounds of the paper's model (its table 7 and theorem 7)",
        claims,
        draw,
        [
            Evidence(
                title, ["rank", *figures[0]], [[rank, *row.values()] for rank, row in figures.items()], LABELS
            )
            for title, figures in (("Widths in px, and coverage", widths), ("Theorem 7's terms", terms))
        ],
        "Theorem 7 says that a model's value must be wrong by (G - L * delta) / 2, if two states are delta "
        "apart in the latent and G apart in value. L is the steepest slope that we saw in the model's value. "
        "The true slope is larger, so the true bound is lower.",
        [
            *DEPARTURES,
            "One seed at each rank, where the paper has 30.",
            "In theorem 7, our value is the distance to the goal after one step, on the compiled physics.",
        ],
        about=ABOUT,
    )
