"""Stage 2B of the sensing-clocks paper, a null result, and the same question on the hazard track."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri

import sensegym
from sensegym.core.seeds import Split, episode_seeds
from sensegym.core.sensing import Sensing
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.report.plots import line_styles
from sensegym.scheduling.scheduler import YesNo
from sensegym.tasks.hazard_track import ZONE_LENGTH, HazardTrack

CART, TRACK = "SenseGym/HazardCart-Coast-v0", "SenseGym/HazardTrack-Coast-v0"
CART_BUDGET = 0.5
PAPER_TIMELY = {"eq-spec": 0.955, "uniform": 0.957, "cusum": 0.947}
MARGIN = 0.015
TRACK_BUDGETS = (0.06, 0.045, 0.08, 0.1)  # The claims are about the first.
AIM = 1.5  # How far into a zone to sense. Past about 2.5, it is too late to brake.
ABOUT = (
    "A cart must sense inside the zone before a hazard, while it can still brake. Lead time is the number "
    "of steps that it had to spare, and a sense is in time if that is above 0. The map clock senses when "
    "the cart may have entered a zone. The four conditions are what the paper's appendix 12 asks of a "
    "better task than its cart."
)
QUANTILE = ndtri(0.95)  # Of the paper's certified trigger, at level 0.1.
STEPS, SITE = 400, 4  # The site that is approached, by when the start is forgotten.


@dataclass(frozen=True)
class Approaches:
    """The track in the terms of the paper's appendix 12.

    An approach opens with the last sense before a site's zone, and its steps count from there.
    """

    budget: float
    deadlines: np.ndarray  # Of every interval.
    last_safe: np.ndarray
    onset: np.ndarray  # When the error would pass the tolerance with no further sense, or infinity.


def _simulate_track(seeds: np.ndarray, choose: Callable[[int, np.ndarray], np.ndarray]) -> tuple[Any, ...]:
    """The sites; then the senses, positions and errors, each (STEPS, episodes)."""
    track = HazardTrack(len(seeds), episode_steps=STEPS)
    sensing = Sensing(track)
    sensing.reset(np.arange(len(seeds)), seeds)
    rows = [(np.ones(len(seeds), bool), track.carts["position"].copy(), np.zeros(len(seeds)))]
    for step in range(1, STEPS):
        sensing.step(sense := choose(step, track.arrays["variance"][:, 0]))
        rows.append((sense, track.carts["position"].copy(), track.report["miss"].copy()))
    return track.sites[:, SITE], *map(np.array, zip(*rows, strict=True))


def simulate_approaches(episodes: int, seed: int) -> Approaches:
    """Drive under the certified trigger, and then again with no sense after the approach opens."""
    seeds, steps = episode_seeds(seed, Split.TEST, episodes), np.arange(STEPS)[:, None]
    site, sensed, positions, _ = _simulate_track(seeds, lambda step, variance: QUANTILE**2 * variance > 1)
    opening = (steps * (sensed & (positions < site["position"] - ZONE_LENGTH))).max(axis=0)
    *_, errors = _simulate_track(seeds, lambda step, variance: sensed[step] & (step <= opening))
    onset = np.where((steps > opening) & (errors > 1), steps, np.inf).min(axis=0)
    deadlines = np.concatenate([np.diff(np.flatnonzero(column)) - 1 for column in sensed.T])
    return Approaches(float(sensed.mean()), deadlines, site["last_safe"] - opening, onset - opening)


class MapClock(sensegym.Scheduler):
    """Senses once the cart could be, by some number of standard deviations, as far into a zone as `AIM`."""

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        return -(obs["zone"][:, 0] + AIM) / np.sqrt(obs["variance"][:, 0])


def timely(result: sensegym.Result) -> float:
    return result.outcomes["timely"]


def table(title: str, results: dict[str, sensegym.Result]) -> Evidence:
    rows = [
        [name, result.budget, timely(result), result.outcomes["lead_time"], result.weighted_icv]
        for name, result in results.items()
    ]
    labels = {"P(L_safe > 0)": "share in time", "mean L_safe": "mean lead time"}
    return Evidence(title, ["scheduler", "budget", *labels, "weighted ICV"], rows, labels)


def gate_claims(setup: Setup) -> list[Claim]:
    """Whether the track is the bench that appendix 12 searched for, in vain."""
    found = simulate_approaches(setup.size(2000, 200), setup.seed)
    last_safe, (short, long) = float(np.median(found.last_safe)), np.quantile(found.deadlines, (0.1, 0.9))
    return [
        Claim.at_most(
            "track, condition 1: budget of a certified scheduler", "0.5 on the cart", found.budget, 0.2
        ),
        Claim(
            "track, condition 2: median last step to brake",
            "2 to 4 on the cart",
            last_safe,
            "6 to 12",
            6 <= last_safe <= 12,
        ),
        Claim.at_least("track, condition 3: long deadlines divided by short", "2 at best", long / short, 3),
        Claim.at_least(
            "track, condition 4: share of violations too late to warn",
            "0.69 at best",
            (found.onset > found.last_safe).mean(),
            0.8,
        ),
    ]


def study(setup: Setup) -> Findings:
    runs, laps = setup.size(50_000, 2000), setup.size(500, 32)
    cart = {name: setup.evaluate(name, CART, CART_BUDGET, episodes=runs) for name in PAPER_TIMELY}
    spread = float(np.ptp([timely(result) for result in cart.values()]))
    early = setup.evaluate(YesNo(lambda obs: obs["step"][:, 0] == 1), CART, episodes=runs)
    budgets = setup.size(TRACK_BUDGETS, TRACK_BUDGETS[:1])
    curves = {
        name: [
            setup.evaluate(MapClock if name == "map clock" else name, TRACK, budget, episodes=laps)
            for budget in budgets
        ]
        for name in (*PAPER_TIMELY, "mb-eig", "map clock")
    }
    track = {name: curve[0] for name, curve in curves.items()}
    uniform = track["uniform"]

    def draw(figure: Figure) -> None:
        figure.set_size_inches(11, 3.6)
        bars, lead, violations = figure.subplots(1, 3)
        places = np.arange(len(cart))
        bars.bar(places - 0.2, list(PAPER_TIMELY.values()), 0.4, color="grey", label="paper")
        bars.bar(places + 0.2, [timely(result) for result in cart.values()], 0.4, label="measured")
        bars.set(
            xticks=places, xticklabels=list(cart), ylabel="share in time", ylim=(0, 1.15), title="the cart"
        )
        bars.legend(frameon=False, ncols=2, loc="upper center")
        for name, results in curves.items():
            curve, style = sorted(results, key=lambda result: result.budget), line_styles(curves)[name]
            lead.plot(sorted(budgets), [timely(result) for result in curve], label=name, **style)
            violations.plot(sorted(budgets), [result.weighted_icv for result in curve], **style)
        lead.set(xlabel="budget", ylabel="share in time", ylim=(0, 1.05), title="the track: lead time")
        violations.set(xlabel="budget", ylabel="weighted ICV", title="the track: violations")
        figure.legend(*lead.get_legend_handles_labels(), frameon=False, loc="outside right center")

    return Findings(
        "Sensing in time to brake (the paper's stage 2B)",
        [
            *(
                Claim.near(f"cart: share in time, {name}", paper, timely(cart[name]), MARGIN).by_construction(
                    "the cart was fitted to it"
                )
                for name, paper in PAPER_TIMELY.items()
            ),
            Claim.at_most("cart: spread between the three", 0.01, spread, MARGIN).by_construction(
                "all sense every second step"
            ),
            Claim.at_least("cart: share in time, with one sense at step 1", None, timely(early), 0.99),
            Claim.at_least(
                "track: share in time, map clock divided by uniform",
                None,
                timely(track["map clock"]) / timely(uniform),
                2,
            ),
            Claim.at_most(
                "track: weighted ICV, mb-eig divided by uniform",
                None,
                track["mb-eig"].weighted_icv / uniform.weighted_icv,
                0.5,
            ),
            *gate_claims(setup),
        ],
        draw,
        [table("The cart", cart | {"one sense at step 1": early}), table("The track", track)],
        departures=[
            "The cart's constants were fitted to the paper's table. The track is our own.",
            "eq-spec runs at level 0.15, the paper's limit for validity. The paper aims for 0.1.",
            "The paper does not define its conditions' terms. We count steps from the last sense before a "
            "zone. Long and short deadlines are the 90th and 10th percentiles. A violation is too late to "
            "warn if it comes after the last step to brake.",
        ],
        about=ABOUT,
    )
