"""The vacuity-barrier paper's Tables 5 to 7: does coupling the encoder to the prediction loss help?"""

from typing import Any

import joblib
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import wilcoxon

from sensegym.auditing import offline
from sensegym.auditing.interface import audited_model
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.stats.certificates import conformal_quantile
from sensegym.stats.paired import SIGNIFICANCE, holm
from sensegym.worldmodel.corpus import HELD_OUT, TRAINING, Corpus

RANKS = (0, 8, 16, 32, 64, 128)
PAPER_SELECTIVITY = (0.9997, 0.9994, 1.0004, 1.009, 1.018, 1.040)
SWEEP = [("coordinate", rank) for rank in RANKS]
CONTROLS = [(coupling, rank) for coupling in ("shuffled", "random") for rank in (16, 64)]
SEEDS, STEPS = 8, 800
ABOUT = (
    "The rank is the number of latents that the prediction loss may train. As controls, shuffled trains "
    "them on mismatched targets, and random trains a random subspace. Selectivity is the T's predicted move "
    "in contact, divided by that without contact. Skill is the share of error that the model removes from "
    "the guess that the T stays still. A width is the radius that should hold 90% of the errors. Contact is "
    "gym-pusht's n_contacts, which also counts walls, unless the pusher is named."
)
LABELS = {
    "by pusher": "selectivity, pusher",
    "contact skill": "skill",
    "pusher skill": "skill, pusher",
    "floor": "decoder error, px",
    "corner floor": "at the worst corner",
    "width": "width, px",
    "p, selectivity": "p-value against rank 0",
}


def measure_run(
    training: Corpus, held_out: Corpus, coupling: str, rank: int, seed: int, steps: int
) -> dict[str, Any]:
    from sensegym.worldmodel.training.baseline import train_baseline

    windows = offline.predict_windows(
        audited_model(train_baseline(training, rank, coupling, seed, steps)), held_out
    )
    contact, floor = offline.contact_selectivity(windows), offline.decoder_floor(windows)
    flagged, pushed = contact["n_contacts"], contact["pusher"]
    one_step = np.linalg.norm((windows.predicted - windows.true)[:, 1, :2], axis=1)
    return {
        "selectivity": flagged["model"]["selectivity"],
        "by pusher": pushed["model"]["selectivity"],
        "contact skill": flagged["contact_skill"],
        "pusher skill": pushed["contact_skill"],
        "floor": floor["position_median"],
        "corner floor": floor["corner_median"],
        "width": conformal_quantile(one_step, offline.ALPHA) * np.sqrt(16),  # The paper's proxy for H = 16.
        "true": flagged["truth"]["selectivity"],
        "true by pusher": pushed["truth"]["selectivity"],
    }


def against_uncoupled(values: np.ndarray) -> np.ndarray:
    """Paired Wilcoxon tests of each later row of (conditions, seeds) values against the first.

    As in the paper, Holm's adjustment is over the ranks, and then over the controls. On 8 seeds, no test in
    one family of all nine could be significant.
    """
    p_values = wilcoxon(values[1:] - values[0], axis=1).pvalue
    return np.concatenate([holm(family) for family in np.split(p_values, [len(SWEEP) - 1])])


def study(setup: Setup) -> Findings:
    from sensegym.worldmodel.training.baseline import DEPARTURES, small_corpus

    training = small_corpus(setup.size(TRAINING, quick=TRAINING[:2]), setup.seed)
    held_out = small_corpus(setup.size(HELD_OUT, quick=HELD_OUT[:2]), setup.seed)
    seeds, steps = setup.size((SEEDS, STEPS), quick=(2, 3))
    conditions = SWEEP + CONTROLS
    runs = joblib.Parallel(setup.size(-1, quick=2))(
        joblib.delayed(measure_run)(training, held_out, *condition, setup.seed * SEEDS + seed, steps)
        for condition in conditions
        for seed in range(seeds)
    )
    values = {key: np.array([run[key] for run in runs], float).reshape(-1, seeds) for key in runs[0]}
    means = {key: value.mean(axis=1) for key, value in values.items()}
    sweep, p_values = slice(len(SWEEP)), against_uncoupled(values["selectivity"])
    gains = (p_values < SIGNIFICANCE) & (means["selectivity"][1:] > means["selectivity"][0])
    moves = np.linalg.norm(np.diff(training["block_pose"][..., :2], axis=1), axis=-1)
    claims = [
        Claim.near("training data: share of steps in contact", 0.364, training["flagged"].mean(), 0.05),
        Claim.near(
            "training data: share that move the T over 1 px", 0.08, np.mean(moves > offline.MOVED), 0.02
        ),
        Claim.at_most("best selectivity of any rank", 1.04, means["selectivity"][sweep].max(), 2.0),
        Claim.at_most(
            "the same, counting only the pusher's contact", None, means["by pusher"][sweep].max(), 2.0
        ),
        Claim.at_most("selectivity of the true dynamics", None, means["true"][0], 2.0),
        Claim.at_most("ranks that raise selectivity significantly", 0, int(gains[: len(SWEEP) - 1].sum()), 0),
        Claim.at_most("controls that raise it significantly", 0, int(gains[len(SWEEP) - 1 :].sum()), 0),
        Claim.near("best skill in contact", 0.0119, means["contact skill"][sweep].max(), 0.05),
        Claim.near("lowest decoder error, px", 40.7, means["floor"][sweep].min(), 10.0),
        Claim.at_least("narrowest width at 16 steps, px", 251.7, means["width"][sweep].min(), 100.0),
        Claim.not_tested("predictor's median condition number", 1.5, "ours is not built to bound it"),
        Claim.not_tested("predictor's conditioning over a whole plan", 0.5, "ours is not built to bound it"),
    ]
    shown = [key for key in means if not key.startswith("true")]
    rows = [
        [*condition, *(means[key][index] for key in shown), p_values[index - 1] if index else None]
        for index, condition in enumerate(conditions)
    ]
    rows.append(
        ["true dynamics", None, means["true"][0], means["true by pusher"][0], *[None] * (len(shown) - 1)]
    )

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        places = np.arange(len(RANKS))
        for axes, key, label in (
            (left, "selectivity", "n_contacts"),
            (left, "by pusher", "pusher"),
            (right, "floor", "here"),
        ):
            axes.errorbar(
                places, means[key][sweep], values[key][sweep].std(axis=1, ddof=1), fmt="o-", label=label
            )
        left.plot(places, PAPER_SELECTIVITY, "k.:", label="paper")
        right.plot([0, 4, 5], [42.24, 40.91, 40.67], "k.:", label="paper")
        for axes, label, gate in ((left, "selectivity", 2), (right, "decoder floor, px", 20)):
            axes.axhline(gate, color="grey", linestyle="--", label="gate")
            axes.set(xlabel="coupling rank", ylabel=label, xticks=places, xticklabels=RANKS, ylim=0)
            axes.legend()

    return Findings(
        "Training the encoder on the prediction loss (the paper's tables 5 to 7)",
        claims,
        draw,
        [
            Evidence(
                f"Means over {seeds} paired seeds",
                ["coupling", "rank", *shown, "p, selectivity"],
                rows,
                LABELS,
            )
        ],
        "The study vacuity-bounds gives the widths at 4 and 8 steps.",
        [*DEPARTURES, f"{seeds} paired seeds, where the paper has 30."],
        about=ABOUT,
    )
