"""The measurements against the paper's thresholds: its six premises, and which guarantees are vacuous."""

from dataclasses import asdict, dataclass

from sensegym.auditing.offline import ALPHA, HORIZONS, Figures
from sensegym.report.tables import Table, render_text

FLOOR_LIMIT = 20.0
SELECTIVITY_LIMIT = 2.0
SKILL_LIMIT = 0.5  # Not from the paper, whose selectivity a model passes by moving a touched T at random.
COVERAGE_LIMIT, CONTACT_COVERAGE_LIMIT, COVERAGE_GAP_LIMIT = 0.87, 0.80, 0.03
FEASIBILITY_LIMIT = 0.5
SUCCESS_LIMIT = 10 / 50
SUCCESS_MARGIN = 2.6  # Pixels: the shift at which coverage falls to gym-pusht's 0.95. Not from the paper.


@dataclass(frozen=True)
class Premise:
    what: str
    value: float
    threshold: float
    criterion: str
    passed: bool


@dataclass(frozen=True)
class Guarantee:
    """A theorem says something only while `value` is below `limit`."""

    theorem: str
    what: str
    value: float
    limit: float

    @property
    def vacuous(self) -> bool:
        return not self.value < self.limit


@dataclass(frozen=True, repr=False)
class Audit:
    """What `sensegym.audit` found. The paper gives few procedures, so those below are our reading.

    An error is the distance of the T's worst corner in pixels, which is never less than the paper's position
    error. The level is 0.1.

    **Contact.** Median moves under 0.01 px count as 0.01, so a model that moves nothing has a selectivity of
    1. Skill is given for the T's position, as in the paper, and for its worst corner, which counts turns too.
    Both must pass. Contact is the pusher's touch, but the figures are also given by gym-pusht's `n_contacts`.

    **Bands.** A band must hold at every step of a window of 4, 8 or 16 steps. It grows with the measured mean
    error, where the paper assumes a square root. Its width is its radius at the last step, averaged over
    windows. A window is in contact if the pusher really touched the T in it. Windows overlap, so coverage is
    measured and not guaranteed. There are three methods:

    - `split` takes one quantile for all windows.
    - `mondrian` takes one for the windows in which the model moves the T over 1 px, and one for the rest.
    - `head` takes the same two, of the errors divided by the model's `radius`.

    The `random` split halves the episodes ten times, and each half calibrates for the other. The
    `chronological` split calibrates on each episode's first half, and tests on its second.

    **Plans.** The planner drives the model on seeds of its own, with no gate. Four plans of each
    episode are played out for 16 steps on gym-pusht. They give a `mondrian` band of their own, and calibrate
    two gates. The test seeds are then driven under the first gate, and sampled alike.

    - The *certificate gate* (section 8) passes a plan if its width is within the tolerance and it keeps the T
      on the table. Otherwise the pusher holds still for a step. The gate is violated if the real T strays
      from the prediction by more than the tolerance.
    - The *exploitability gate* (theorem 3) passes a plan if its cost by the model, plus a calibrated gap, is
      within the tolerance. It is violated if the real cost is not. A cost is the least distance to the goal.

    The worse gate counts. Its allowance of 0.1 is raised by the share of plans whose decoded start alone is
    off by more than the tolerance.

    **Replay.** The planner must reach the pose that 16 recorded steps of planning with exact physics really
    reached. The recording's true cost is 0, so any lead over it exploits the model. The `usual` search has as
    many rollouts as the closed loop spends in 16 steps, and the `converged` one refines that seven times.

    | Theorem | Is not vacuous while |
    |---|---|
    | 1, control sufficiency | Selectivity is above 2. That is the paper's own proxy for ε. |
    | 2, planning regret | The largest error in a plan's cost is below half the range of costs. |
    | 3, calibrated gate | Median model cost + calibrated gap + shift is below the tolerance. |
    | 4, Mondrian band | The width in contact is below the tolerance. |
    | 5, contact mode | The share of misjudged contacts, times the largest move, is below the mean error. |
    | 6, oracle feasibility | The Clopper-Pearson lower bound on success with exact physics is above 0. |
    | 8, decoder | The decoder's median error is below 20 px. |
    | 12, coverage under shift | Chronological `mondrian` coverage is within 0.03 of 0.90. |

    Theorem 3's shift is estimated from below, by the Kolmogorov-Smirnov distance between the calibration and
    test gaps. Theorem 5's mean error is over one step, in contact or free, whichever is worse. A bad enough
    model therefore meets it. No model enters theorem 6. The paper asks only that its upper bound be above 0,
    which it always is, so we ask that of the lower bound.

    Attributes:
        obs_type: What the model sensed.
        episodes: The episodes behind each figure.
        seed: The seed that selected them.
        tolerance: The tolerance in pixels.
        figures: All that was measured, as nested dicts.

    Examples:
        >>> import sensegym
        >>> result = sensegym.audit(obs_type="state", episodes=3, seed=101)
        >>> len(result.guarantees), result.band("mondrian")["horizon"]
        (8, 16)
    """

    obs_type: str
    episodes: int
    seed: int
    tolerance: float
    figures: Figures

    def band(self, method: str, split: str = "random") -> Figures:
        """The coverage and the widths of one method's band, over 16 steps."""
        wanted = {"horizon": HORIZONS[-1], "method": method, "split": split}
        return next(row for row in self.figures["bands"] if wanted.items() <= row.items())

    def _contact_premise(self) -> Premise:
        contact = self.figures["contact"]["pusher"]
        selectivity = contact["model"]["selectivity"]
        skill = min(contact["contact_skill"] or 0.0, contact["corner_skill"] or 0.0)
        return Premise(
            "contact selectivity",
            selectivity,
            SELECTIVITY_LIMIT,
            f"above {SELECTIVITY_LIMIT:g}; skill at least {SKILL_LIMIT:g} (got {skill:.2f})",
            selectivity > SELECTIVITY_LIMIT and skill >= SKILL_LIMIT,
        )

    def _coverage_premise(self) -> Premise:
        """A band that is wide enough covers any model, so that of the plans must also fit the tolerance."""
        corpus, plans = self.band("mondrian"), self.figures["plan_band"]
        coverage = min(corpus["coverage"], plans["coverage"])
        in_contact = min(band["contact_coverage"] or 0.0 for band in (corpus, plans))
        width = plans["contact_width"] or plans["width"]
        return Premise(
            "coverage of the bands",
            coverage,
            COVERAGE_LIMIT,
            f"at least {COVERAGE_LIMIT:g}; "
            f"in contact at least {CONTACT_COVERAGE_LIMIT:g} (got {in_contact:.3f}); "
            f"plans' band within {self.tolerance:g} px (got {width:.1f})",
            coverage >= COVERAGE_LIMIT and in_contact >= CONTACT_COVERAGE_LIMIT and width <= self.tolerance,
        )

    @property
    def premises(self) -> dict[str, Premise]:
        """The six premises, by the keys "P1" to "P6".

        Each has `what`, its name in words, and `value`, `threshold`, `criterion` and `passed`.
        """
        figures = self.figures
        floor = figures["decoder"]["corner_median"]
        feasibility, success = figures["oracle"]["rate"], figures["closed_loop"]["rate"]
        violations = max(figures[gate]["violations"] for gate in ("certificate_gate", "exploitability_gate"))
        allowed = ALPHA + figures["certificate_gate"]["decoder_slack"]
        lead, converged_lead = (figures["replay"][search]["lead"] for search in ("usual", "converged"))
        return {
            "P1": Premise(
                "decoder error, px", floor, FLOOR_LIMIT, f"below {FLOOR_LIMIT:g}", floor < FLOOR_LIMIT
            ),
            "P2": self._contact_premise(),
            "P3": self._coverage_premise(),
            "P4": Premise(
                "success with exact physics",
                feasibility,
                FEASIBILITY_LIMIT,
                f"at least {FEASIBILITY_LIMIT:g}",
                feasibility >= FEASIBILITY_LIMIT,
            ),
            "P5": Premise(
                "violations under the gate",
                violations,
                allowed,
                f"at most {allowed:.3g}; at least {SUCCESS_LIMIT:.0%} solved (got {success:.0%})",
                violations <= allowed and success >= SUCCESS_LIMIT,
            ),
            "P6": Premise(
                "exploitation of errors, px",
                lead,
                0.0,
                f"at most 0; at most {SUCCESS_MARGIN:g} if converged (got {converged_lead:.2f})",
                lead <= 0 and converged_lead <= SUCCESS_MARGIN,
            ),
        }

    @property
    def guarantees(self) -> list[Guarantee]:
        """The paper's eight guarantees, each with `theorem`, `what`, `value`, `limit` and `vacuous`."""
        figures, band = self.figures, self.band("mondrian")
        gate, modes = figures["exploitability_gate"], figures["modes"]
        selectivity = self.premises["P2"].value
        shift = abs(self.band("mondrian", "chronological")["coverage"] - (1 - ALPHA))
        return [
            Guarantee(
                "1, control sufficiency",
                "1 / contact selectivity",
                1 / selectivity,
                1 / SELECTIVITY_LIMIT,
            ),
            Guarantee(
                "2, planning regret",
                "worst error in a plan's cost, px",
                gate["largest_cost_error"],
                gate["cost_range"] / 2,
            ),
            Guarantee(
                "3, calibrated gate",
                "model cost + gap + shift, px",
                gate["median_model_cost"] + gate["gap_quantile"] + gate["shift"],
                self.tolerance,
            ),
            Guarantee(
                "4, Mondrian band",
                "width in contact, px",
                band["contact_width"] or band["width"],
                self.tolerance,
            ),
            Guarantee(
                "5, contact mode",
                "misjudged share x top move, px",
                modes["misclassified"] * modes["separation"],
                modes["worse_mode_error"],
            ),
            Guarantee(
                "6, oracle feasibility", "failure rate, upper bound", 1 - figures["oracle"]["lower_95"], 1.0
            ),
            Guarantee("8, decoder", "decoder error, px", figures["decoder"]["corner_median"], FLOOR_LIMIT),
            Guarantee("12, coverage under shift", "gap in chronological coverage", shift, COVERAGE_GAP_LIMIT),
        ]

    @property
    def passed(self) -> bool:
        """Whether all six premises passed."""
        return all(premise.passed for premise in self.premises.values())

    def __repr__(self) -> str:
        return render_text(*build_verdict_tables(self))

    def to_dict(self) -> Figures:
        """What `sensegym audit --json` prints: each premise, `passed`, `guarantees` and the attributes."""
        return {
            **{name: asdict(premise) for name, premise in self.premises.items()},
            "passed": self.passed,
            "guarantees": [asdict(item) | {"vacuous": item.vacuous} for item in self.guarantees],
            **asdict(self),
        }


def build_verdict_tables(audit: Audit) -> list[Table]:
    guarantees = [[*vars(item).values(), item.vacuous] for item in audit.guarantees]
    premises = [
        [f"{name} {premise.what}", premise.value, premise.criterion.replace("; ", ", and\n"), premise.passed]
        for name, premise in audit.premises.items()
    ]
    return [
        Table(
            "Guarantees: each is vacuous unless its value is below its limit",
            ["theorem", "measure", "value", "limit", "vacuous"],
            guarantees,
        ),
        Table(
            f"Premises, from {audit.obs_type}, on {audit.episodes} episodes",
            ["premise", "value", "must be", "passed"],
            premises,
        ),
    ]
