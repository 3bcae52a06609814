"""A scalar plant, held where it is believed to be, behind the switch and linear benches."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sensegym.core import drawing
from sensegym.core.compiled import kernel
from sensegym.core.draws import normal, uniform
from sensegym.core.world import Knowledge, World
from sensegym.errors import check_count, check_positive, check_range

_NOISE, _SWITCH, _REDRAW, _TYPE, _CUE = range(5)
LARGEST_ERROR = 1e6  # Tolerances. A runaway plant stops here, so that beliefs stay finite.

RULES = np.dtype(
    [
        (name, "f8")
        for name in (
            *("growth", "noise", "tolerance", "reset_fraction"),
            *("expansive_growth", "switch_chance", "risky_share", "cue_separation", "redraw_chance"),
        )
    ]
    + [("persistent", "?")],
    align=True,
)
STATE = np.dtype(
    [("seed", "i8"), ("step", "i8"), ("truth", "f8"), ("belief", "f8"), ("risky", "?"), ("expansive", "?")],
    align=True,
)


@kernel
def _draw_type(plant: Any, rules: Any) -> None:
    plant.risky = uniform(plant.seed, plant.step, _TYPE) < rules.risky_share


@kernel
def _cue(plant: Any, rules: Any) -> float:
    """The chance of the risky type, given one noisy reading of it."""
    reading = rules.cue_separation * plant.risky + normal(plant.seed, plant.step, _CUE)
    safe_odds = math.exp(min(rules.cue_separation * (rules.cue_separation / 2 - reading), 700.0))
    if rules.risky_share == 0:
        return 0.0
    return rules.risky_share / (rules.risky_share + (1 - rules.risky_share) * safe_odds)


@kernel
def _reset(
    rows: np.ndarray, seeds: np.ndarray, plants: np.ndarray, settings: np.ndarray, reports: np.ndarray
) -> None:
    for index, row in enumerate(rows):
        plant = plants[row]
        plant.seed = seeds[index]
        _draw_type(plant, settings[0])
        reports[row].cue = _cue(plant, settings[0])
        reports[row].risky = plant.risky


@kernel
def _step(
    sense: np.ndarray,
    plants: np.ndarray,
    settings: np.ndarray,
    reports: np.ndarray,
    beliefs: np.ndarray,
    predictions: np.ndarray,
) -> None:
    rules = settings[0]
    limit = LARGEST_ERROR * rules.tolerance
    for row in range(len(plants)):
        plant, report = plants[row], reports[row]
        plant.step += 1
        seed, step = plant.seed, plant.step
        if rules.persistent and uniform(seed, step, _REDRAW) < rules.redraw_chance:
            _draw_type(plant, rules)
        report.event = plant.risky & ~plant.expansive & (uniform(seed, step, _SWITCH) < rules.switch_chance)
        plant.expansive |= report.event
        growth = rules.expansive_growth if plant.expansive else rules.growth
        error = growth * (plant.truth - plant.belief) + rules.noise * normal(seed, step, _NOISE)
        error = min(max(error, -limit), limit)
        plant.truth = plant.belief + error
        report.miss = abs(error) / rules.tolerance
        if sense[row]:
            plant.belief = plant.truth - rules.reset_fraction * error
            beliefs[row, 0] = predictions[row, 0] = plant.belief
            plant.expansive = False
            if not rules.persistent:
                _draw_type(plant, rules)
            report.residual = report.miss
            report.sense_error = rules.reset_fraction * report.miss
            report.cue = _cue(plant, rules)
            report.risky = plant.risky


class Plant(World):
    """The error follows e' = a e + noise N(0, 1), where a is `growth` until a switch makes it expansive."""

    episode_steps: int

    def __init__(
        self,
        num_envs: int,
        growth: float,
        noise: float,
        tolerance: float,
        reset_fraction: float,
        episode_steps: int,
    ) -> None:
        super().__init__(num_envs)
        self.episode_steps = check_count("episode_steps", episode_steps, least=2)
        self.rules = np.zeros(1, RULES)
        self.set_rules(
            growth=check_positive("growth", growth),
            expansive_growth=growth,
            noise=check_positive("noise", noise),
            tolerance=check_positive("tolerance", tolerance),
            reset_fraction=check_range("reset_fraction", reset_fraction, 0, 1),
        )
        self.plants = np.zeros(num_envs, STATE)
        self.beliefs = self.expose("belief", (1,))
        self.predictions = self.expose("prediction", (1,))

    def set_rules(self, **rules: float) -> None:
        for name, value in rules.items():
            self.rules[name] = value

    def rule(self, name: str) -> float:
        return float(self.rules[name][0])

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.plants[rows] = self.beliefs[rows] = self.predictions[rows] = 0
        _reset(rows, seeds, self.plants, self.rules, self.report)

    def step(self, sense: np.ndarray) -> None:
        _step(sense, self.plants, self.rules, self.report, self.beliefs, self.predictions)

    def onsets(self) -> np.ndarray:
        """(2, T): the chance that the switch falls on coasting step 1, 2, ..., if safe and if risky."""
        return np.zeros((2, self.episode_steps))

    def knowledge(self) -> Knowledge:
        if kept := self.rule("reset_fraction"):
            return {"reset_fraction": kept}  # The switch model takes a sense to clear the error.
        model = {
            "growth": self.rule("growth"),
            "expansive_growth": self.rule("expansive_growth"),
            "noise": self.rule("noise") / self.rule("tolerance"),
            "onsets": self.onsets(),
        }
        return {"switch_model": model}

    def draw(self, row: int) -> Image.Image:
        """A gauge centred on the belief, with the tolerance as a band."""
        plant = self.plants[row]
        image = Image.new("RGB", (480, 160), drawing.PAPER)
        pen = ImageDraw.Draw(image)
        centre, band = 240, 90
        pen.rectangle((centre - band, 56, centre + band, 120), drawing.GOAL)
        pen.line((16, 88, 464, 88), drawing.FAINT, 2)
        pen.line((centre, 48, centre, 128), drawing.BELIEF, 4)
        error = (plant["truth"] - plant["belief"]) / self.rule("tolerance")
        truth = centre + band * float(np.clip(error, -2.4, 2.4))
        pen.ellipse((truth - 12, 76, truth + 12, 100), drawing.TRUTH)
        pen.text((centre, 142), f"belief {plant['belief']:.2f}", drawing.BELIEF, drawing.font(), anchor="mm")
        pen.text((464, 24), f"truth {plant['truth']:.2f}", drawing.TRUTH, drawing.font(), anchor="rm")
        if self.has_risk_labels:
            mode = "expansive" if plant["expansive"] else "risky, not switched" if plant["risky"] else "safe"
            colour = drawing.VIOLATION if plant["expansive"] else drawing.INK
            pen.text((16, 24), f"cue {self.report['cue'][row]:.2f}   {mode}", colour, drawing.font(), "lm")
        return image
