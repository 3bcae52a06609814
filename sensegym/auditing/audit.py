"""The audit, from a model to its measurements and the tables that show them."""

from typing import Any

import numpy as np

from sensegym.auditing import offline
from sensegym.auditing.closed_loop import drive_oracle, success_figures
from sensegym.auditing.fast_pusht import FastTable
from sensegym.auditing.interface import audited_model
from sensegym.auditing.offline import Figures
from sensegym.auditing.online import gated_loop, replay_gap
from sensegym.auditing.verdict import Audit, build_verdict_tables
from sensegym.errors import check_count, check_positive
from sensegym.report.progress import progress
from sensegym.report.tables import Table
from sensegym.worldmodel.corpus import HELD_OUT

MIN_EPISODES = 3  # Fewer give too few plans for a conformal bound.
PAPER_SEEDS, CALIBRATION_SEEDS, SEED_STRIDE = 7000, 500_000, 1_000_000


def audit(
    model: Any = None,
    *,
    obs_type: str | None = None,
    episodes: int = 50,
    tolerance: float = 100.0,
    seed: int = 0,
) -> Audit:
    """Test a Push-T world model against the six premises of *The Vacuity Barrier*, on real gym-pusht.

    Your model needs the members below, shown here for batches of up to about 1,200 rows. Lengths are in
    gym-pusht's pixels. A wrong shape, a NaN or an exception ends the audit with an error naming the method.

    | Member | Meaning |
    |---|---|
    | `obs_type` | "pixels", the default, or "state". |
    | `batched` | True if the members take batches. Otherwise each call gets one row, which is far slower. |
    | `encode(obs)` | The latents, of shape (n, ...). |
    | `predict(latents, actions)` | The next latents, under (n, 2) targets for the pusher. |
    | `decode(latents)` | The T's x, y and angle, of shape (n, 3). |
    | `radius(paths)` | Optional. A positive guess of the worst error along each path, of shape (n,). |

    `obs` has `agent_pos` and `agent_vel` of shape (n, 2), which tell nothing of the T. It also has either
    uint8 `pixels` of shape (n, 96, 96, 3), or `block_pose` of shape (n, 3). `paths` are predicted latents of
    shape (n, steps + 1, ...). The audit calibrates the scale of `radius`, which is the *certificate head*.

    Args:
        model: Your model, a `.py` file that defines `model`, weights from `sensegym train`, or
            "self-supervised". By default it is the shipped reference model.
        obs_type: What the reference model senses: "pixels", by default, or "state".
        episodes: The episodes behind each figure; at least 3. With few, the bands' coverage is mostly noise.
        tolerance: The largest acceptable error in pixels, the paper's τ_task. It sets both gates.
        seed: Selects the episodes. 0 takes the corpus's held-out episodes and the paper's seeds from 7000,
            so develop on another.

    Returns:
        The verdicts and the figures behind them. Print it to see the verdicts.

    Examples:
        >>> import sensegym
        >>> result = sensegym.audit(obs_type="state", episodes=3, seed=101)
        >>> result.premises["P1"].what, result.premises["P1"].passed
        ('decoder error, px', True)
    """
    episodes, seed = check_count("episodes", episodes, MIN_EPISODES), check_count("seed", seed, least=0)
    tolerance = check_positive("tolerance", tolerance)
    checked = audited_model(model, obs_type)
    generator, table = np.random.default_rng(seed), FastTable()
    test, calibration = (
        range(first, first + episodes)
        for first in np.add(seed * SEED_STRIDE, [PAPER_SEEDS, CALIBRATION_SEEDS])
    )
    held_out = range(HELD_OUT.start, HELD_OUT.start + episodes)
    windows = offline.held_out_windows(
        checked, progress(held_out, "Audit: predicting the corpus", announce=True), seed
    )
    test_seeds = progress(test, "Audit: planning with exact physics", announce=True)
    recordings = [drive_oracle(table, test_seed) for test_seed in test_seeds]
    figures = {
        "decoder": offline.decoder_floor(windows),
        "contact": offline.contact_selectivity(windows),
        "modes": offline.mode_errors(windows),
        "bands": offline.conformal_bands(windows, generator),
        "oracle": success_figures(recordings),
        **gated_loop(checked, calibration, test, tolerance),
        "replay": replay_gap(checked, recordings, generator),
    }
    return Audit(checked.obs_type, episodes, seed, tolerance, figures)


# The figures whose keys do not explain themselves.
WORDS = {
    "corner_median": "worst corner, median",
    "corner_p90": "worst corner, 90th percentile",
    "corner_p99": "worst corner, 99th percentile",
    "position_median": "position, median",
    "contact_rate": "share in contact",
    "contact_median": "median move in contact",
    "free_median": "median move without contact",
    "selectivity": "selectivity, the ratio of moves",
    "contact_skill": "skill in contact, by position",
    "corner_skill": "skill in contact, by worst corner",
    "free_skill": "skill without contact, by position",
    "contact_coverage": "coverage in contact",
    "contact_width": "width in contact",
    "free_width": "width without contact",
    "horizon_weight": "last step's width over the first's",
    "rate": "success rate",
    "lower_95": "success rate, lower bound",
    "upper_95": "success rate, upper bound",
    "median_steps": "median steps to success",
    "abstained": "share of steps held still by the gate",
    "executed": "share of plans passed",
    "accepted": "share of plans passed",
    "violations": "share passed and then violated",
    "decoder_slack": "share whose decoded start is beyond the tolerance",
    "gap_quantile": "real cost above the model's, calibrated",
    "mean_gap": "real cost above the model's, mean",
    "median_model_cost": "median cost by the model",
    "shift": "shift between calibration and test plans",
    "cost_range": "range of real costs",
    "lead": "plan's lead over the recording",
    "planner_wins": "share in which the plan leads",
    "planned_model_cost": "plan's cost by the model",
    "replayed_model_cost": "recording's cost by the model",
    "replay_gap": "plan's real cost",
    "action_distance": "distance between their targets",
}
BAND_HEADERS = {
    "horizon": "steps",
    "method": "method",
    "split": "split",
    "coverage": "coverage",
    "contact_coverage": "coverage\nin contact",
    "width": "width",
    "contact_width": "width\nin contact",
    "free_width": "width\nno contact",
}
CONTACTS = {"pusher": "the pusher's touch", "n_contacts": "gym-pusht's n_contacts"}


def _figures(title: str, columns: dict[str, Figures]) -> Table:
    """A row for each figure that any column has."""
    keys = dict.fromkeys(key for figures in columns.values() for key in figures)
    rows = [
        [WORDS.get(key, key.replace("_", " ")), *(each.get(key) for each in columns.values())] for key in keys
    ]
    return Table(title, ["figure", *columns], rows)


def _contact_table(name: str, figures: Figures) -> Table:
    shared = {key: value for key, value in figures.items() if key not in ("model", "truth")}
    title = f"One-step moves of the T in px, with contact by {name}"
    return _figures(title, {"model": figures["model"] | shared, "truth": figures["truth"]})


def build_audit_tables(audit: Audit) -> list[Table]:
    """The measurements first and the verdicts last, where a terminal leaves them in view."""
    figures = audit.figures
    bands = [[band[key] for key in BAND_HEADERS] for band in figures["bands"]]
    loops = {"exact physics": figures["oracle"], "model, gated": figures["closed_loop"]}
    return [
        _figures("Decoder error on held-out episodes, in px", {"value": figures["decoder"]}),
        *(_contact_table(CONTACTS[label], each) for label, each in figures["contact"].items()),
        Table("Bands that should hold 90% of predicted paths; widths in px", [*BAND_HEADERS.values()], bands),
        _figures(
            "The mondrian band on the planner's own plans; widths in px", {"value": figures["plan_band"]}
        ),
        _figures("Planning on gym-pusht", loops),
        _figures(
            f"Certificate gate: passes a plan whose band is within {audit.tolerance:g} px",
            {"value": figures["certificate_gate"]},
        ),
        _figures(
            f"Exploitability gate: passes a plan that should come within {audit.tolerance:g} px of the goal",
            {"value": figures["exploitability_gate"]},
        ),
        _figures(
            "Plans against recorded actions, by the length of the search; medians in px", figures["replay"]
        ),
        *build_verdict_tables(audit),
    ]
