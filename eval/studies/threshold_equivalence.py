"""Proposition 2 of the sensing-clocks paper and its corollary: certified and epistemic triggers coincide."""

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtri

import sensegym
from sensegym.core.seeds import Split
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.scheduling.parts.switch_model import variance_path
from sensegym.scheduling.scheduler import YesNo

from _recording import record_policy

LINEAR, TRACK = "SenseGym/Linear-Coast-v0", "SenseGym/HazardTrack-Coast-v0"
ALPHA = 0.1
QUANTILE = ndtri(1 - ALPHA / 2)
SENSOR_VARIANCE = 0.01
GROWTH, NOISE = 1.1, 0.05
OFFSET = NOISE**2 / (GROWTH**2 - 1)  # The corollary's kappa.
HORIZON = 60
TOLERANCES = np.geomspace(0.2, 20, 60)
ABOUT = (
    "The certified rule senses when the next step's chance of a violation passes 0.1. The information rule "
    "senses when a sense is expected to tell enough. The paper proves that they agree, and its corollary "
    "predicts their step from the error's growth rate. ICV is the share of violated intervals."
)


def certified_trigger(variances: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    return QUANTILE**2 * variances > np.square(tolerance)


def epistemic_trigger(variances: np.ndarray, tolerance: np.ndarray | float) -> np.ndarray:
    """Expected information gain against the proposition's threshold c(tolerance)."""
    threshold = 0.5 * np.log1p(np.square(tolerance) / (QUANTILE**2 * SENSOR_VARIANCE))
    return 0.5 * np.log1p(variances / SENSOR_VARIANCE) > threshold


def first_step(triggered: np.ndarray) -> np.ndarray:
    return np.where(triggered.any(axis=-1), triggered.argmax(axis=-1) + 1, np.inf)


def differing_episodes(setup: Setup) -> int:
    """Run both triggers on the track, whose variance follows the road, and compare every episode's totals."""

    def totals(policy: YesNo) -> np.ndarray:
        result = setup.evaluate(policy, TRACK, episodes=setup.size(1000, 20))
        return np.array(list(result.per_episode.totals.values()))

    certified = totals(YesNo(lambda obs: certified_trigger(obs["variance"][:, 0].astype(float), 1.0)))
    epistemic = totals(YesNo(lambda obs: epistemic_trigger(obs["variance"][:, 0].astype(float), 1.0)))
    return int((certified != epistemic).any(axis=0).sum())


def interval_row(growth: float, noise: float, setup: Setup) -> list[float]:
    """The certified trigger bounds each step's chance of a violation, and not the interval's."""
    deadline = int(first_step(certified_trigger(variance_path(growth, noise, 1000), 1.0))) - 1
    settings = {"growth": growth, "noise": noise}
    episodes = setup.size(1000, 50)
    result = setup.evaluate(sensegym.Clock(deadline), LINEAR, episodes=episodes, env_kwargs=settings)
    return [growth, noise, deadline, result.icv]


def study(setup: Setup) -> Findings:
    generator, count = np.random.default_rng(setup.seed), setup.size(100_000, 1000)
    paths = np.exp(generator.normal(0.05, 0.4, (count, HORIZON)).cumsum(axis=1) - 4)
    tolerances = generator.choice(TOLERANCES, (count, 1))
    differing = first_step(certified_trigger(paths, tolerances)) != first_step(
        epistemic_trigger(paths, tolerances)
    )

    settings = {"growth": GROWTH, "noise": NOISE, "episode_steps": HORIZON + 1}
    errors = record_policy(
        sensegym.Clock(HORIZON), LINEAR, Split.TEST, setup.size(50_000, 10_000), setup.seed, **settings
    ).error
    measured = np.mean(errors**2, axis=1)
    closed_form = OFFSET * (GROWTH ** (2 * np.arange(1, HORIZON + 1)) - 1)
    certified = first_step(certified_trigger(measured, TOLERANCES[:, None]))
    epistemic = first_step(epistemic_trigger(measured, TOLERANCES[:, None]))
    spectral = np.log(TOLERANCES / (QUANTILE * np.sqrt(OFFSET))) / np.log(GROWTH)
    gaps = np.abs(certified - np.ceil(spectral))
    offset_is_small = np.square(TOLERANCES / QUANTILE) >= 10 * OFFSET

    def draw(figure: Figure) -> None:
        left, right = figure.subplots(1, 2)
        left.plot(np.arange(1, HORIZON + 1), closed_form, color="grey", label="closed form")
        left.plot(np.arange(1, HORIZON + 1), measured, ".", label="measured")
        left.set(xlabel="coasting step", ylabel="error variance", yscale="log")
        right.plot(TOLERANCES, certified, "o", fillstyle="none", label="certified rule")
        right.plot(TOLERANCES, epistemic, ".", label="information rule")
        right.plot(TOLERANCES, spectral, color="grey", label="predicted from the growth rate")
        right.set(xlabel="tolerance", ylabel="step of the sense", xscale="log")
        left.legend(frameon=False)
        right.legend(frameon=False)

    rows = [
        interval_row(growth, noise, setup) for growth, noise in ((1.3, NOISE), (GROWTH, NOISE), (1.0, 0.1))
    ]
    return Findings(
        "Two rules that sense on the same step (the paper's proposition 2)",
        [
            Claim.at_most(
                f"of {count:,} random variance sequences, those where they differ", 0, int(differing.sum()), 0
            ).by_construction("equal by algebra"),
            Claim.at_most(
                "track episodes on which they differ", 0, differing_episodes(setup), 0
            ).by_construction("equal by algebra"),
            Claim.at_most(
                "corollary: largest relative error of the variance",
                "exact",
                np.abs(measured / closed_form - 1).max(),
                0.05,
            ),
            Claim.at_most(
                "corollary: largest gap from the predicted step, rounded up",
                "about 0",
                gaps[offset_is_small].max(),
                1,
            ),
        ],
        draw,
        [Evidence(f"The certified rule at level {ALPHA}", ["growth", "noise", "deadline", "ICV"], rows)],
        "The first two claims check only the paper's formula for the information rule's threshold.",
        [
            "The constants are ours.",
            "The corollary neglects a constant in the variance. We test it where that constant is at most "
            "a tenth of the variance that causes a sense.",
        ],
        about=ABOUT,
    )
