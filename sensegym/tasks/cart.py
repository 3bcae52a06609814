"""The cart of HazardCart and HazardTrack, which drives on its belief towards hazard sites.

p' = p + v + noise and v' = v + u + noise, where the road's roughness scales both noises.
"""

import math
from abc import abstractmethod
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sensegym.core import drawing
from sensegym.core.compiled import kernel
from sensegym.core.draws import normal, normal_pair
from sensegym.core.world import Knowledge, World
from sensegym.errors import check_count, check_positive, check_range

_NOISE, _MONITOR = range(2)
STRONGEST_CONTROL = 0.5
STRETCH = 40.0  # The length of road that shares one roughness.
FAR = 1e4  # The distance reported once no zone is left.
ZONE_COLOUR = "#f9d9db"


RULES = np.dtype(
    [
        (name, "f8")
        for name in (
            *("position_noise", "velocity_noise", "monitor_noise", "tolerance", "reset_fraction"),
            *("goal", "goal_gain", "cruise", "cruise_gain", "zone_length"),
        )
    ]
    + [("cue_steps", "i8"), ("last_step", "i8")],
    align=True,
)
STATE = np.dtype(
    [
        ("seed", "i8"),
        ("step", "i8"),
        ("position", "f8"),
        ("velocity", "f8"),
        ("control", "f8"),
        ("predicted_position", "f8"),
        ("predicted_velocity", "f8"),
        ("covariance", "f8", (3,)),  # Of the prediction: position, cross term, velocity.
        # The first site that braking could still avoid, whose zone no sense has reached, and not yet passed.
        ("avoidable", "i8"),
        ("unseen", "i8"),
        ("ahead", "i8"),
    ],
    align=True,
)
# A row's sites in order, ending with one at infinity.
SITE = np.dtype([("position", "f8"), ("last_safe", "i8"), ("trigger", "i8")])
# The observation's keys and sizes, in the order of the `view` that the kernels write to.
VIEW = {"belief": 2, "action": 1, "prediction": 2, "variance": 1, "zone": 1, "road": 3, "monitor": 1}
View = tuple[np.ndarray, ...]


@kernel
def stopping_distance(velocity: float) -> float:
    steps = max(np.ceil(velocity / STRONGEST_CONTROL), 0.0)
    return steps * (velocity - STRONGEST_CONTROL * (steps - 1) / 2)


@kernel
def roughness_at(roads: np.ndarray, row: int, position: float) -> float:
    """The first and last stretches go on for ever."""
    return roads[row, int(min(max(position / STRETCH, 0.0), roads.shape[1] - 1.0))]


@kernel
def _spread(covariance: Any, roughness: float, rules: Any) -> tuple[float, float, float]:
    position, cross, velocity = covariance
    return (
        position + 2 * cross + velocity + (roughness * rules.position_noise) ** 2,
        cross + velocity,
        velocity + (roughness * rules.velocity_noise) ** 2,
    )


@kernel
def _forecast(position: float, rules: Any, roads: np.ndarray, row: int) -> float:
    """The error's standard deviation after cruising for `cue_steps` from a full sense, in tolerances."""
    covariance = (0.0, 0.0, 0.0)
    for step in range(rules.cue_steps):
        covariance = _spread(covariance, roughness_at(roads, row, position + step * rules.cruise), rules)
    return math.sqrt(covariance[0]) / rules.tolerance


@kernel
def _predict(
    cart: Any, rules: Any, report: Any, sites: np.ndarray, roads: np.ndarray, view: View, row: int
) -> None:
    """Take the prediction as the belief, choose the control, and predict the coming step."""
    position, velocity = cart.predicted_position, cart.predicted_velocity
    control = rules.goal_gain * (rules.goal - position) + rules.cruise_gain * (rules.cruise - velocity)
    cart.control = min(max(control, -STRONGEST_CONTROL), STRONGEST_CONTROL)
    cart.predicted_position = coming = position + velocity
    cart.predicted_velocity = velocity + cart.control
    held = cart.covariance
    held[0], held[1], held[2] = _spread(
        (held[0], held[1], held[2]), roughness_at(roads, row, position), rules
    )
    report.travel = abs(velocity) / rules.tolerance
    belief, action, prediction, variance, zone, road, _ = view
    belief[row, 0], belief[row, 1] = position, velocity
    action[row, 0] = cart.control
    prediction[row, 0], prediction[row, 1] = coming, cart.predicted_velocity
    variance[row, 0] = held[0] / rules.tolerance**2
    zone[row, 0] = min(sites[row, cart.unseen].position - rules.zone_length - coming, FAR)
    road[row, 0] = roughness_at(roads, row, coming)
    road[row, 1] = roughness_at(roads, row, coming + STRETCH)
    road[row, 2] = STRETCH * (np.floor(coming / STRETCH) + 1) - coming


@kernel
def _pass_sites(cart: Any, sites: np.ndarray, row: int) -> None:
    while cart.position + stopping_distance(cart.velocity) >= sites[row, cart.avoidable].position:
        sites[row, cart.avoidable].last_safe = cart.step - 1
        cart.avoidable += 1
    while cart.position >= sites[row, cart.ahead].position:
        cart.ahead += 1


@kernel
def _sense(cart: Any, rules: Any, report: Any, sites: np.ndarray, roads: np.ndarray, row: int) -> None:
    kept_position = rules.reset_fraction * (cart.predicted_position - cart.position)
    kept_velocity = rules.reset_fraction * (cart.predicted_velocity - cart.velocity)
    cart.predicted_position = cart.position + kept_position
    cart.predicted_velocity = cart.velocity + kept_velocity
    held = cart.covariance
    held[0], held[1], held[2] = kept_position**2, kept_position * kept_velocity, kept_velocity**2
    report.residual = report.miss
    report.sense_error = rules.reset_fraction * report.miss
    report.cue = _forecast(cart.predicted_position, rules, roads, row)
    while cart.position >= sites[row, cart.unseen].position - rules.zone_length:
        sites[row, cart.unseen].trigger = cart.step
        cart.unseen += 1


@kernel
def reset_carts(
    rows: np.ndarray,
    carts: np.ndarray,
    settings: np.ndarray,
    reports: np.ndarray,
    sites: np.ndarray,
    roads: np.ndarray,
    view: View,
) -> None:
    """Start zeroed carts at position 0 and speed 1."""
    for row in rows:
        cart = carts[row]
        cart.velocity = cart.predicted_velocity = 1.0
        reports[row].cue = _forecast(0.0, settings[0], roads, row)
        view[-1][row, 0] = 0.0
        _pass_sites(cart, sites, row)
        _predict(cart, settings[0], reports[row], sites, roads, view, row)


@kernel
def step_carts(
    sense: np.ndarray,
    carts: np.ndarray,
    settings: np.ndarray,
    reports: np.ndarray,
    sites: np.ndarray,
    roads: np.ndarray,
    view: View,
) -> None:
    rules = settings[0]
    for row in range(len(carts)):
        cart, report = carts[row], reports[row]
        if cart.step == rules.last_step:
            continue
        cart.step += 1
        roughness = roughness_at(roads, row, cart.position)
        slip, jolt = normal_pair(cart.seed, cart.step, _NOISE)
        cart.position += cart.velocity + roughness * rules.position_noise * slip
        cart.velocity += cart.control + roughness * rules.velocity_noise * jolt
        report.miss = abs(cart.position - cart.predicted_position) / rules.tolerance
        _pass_sites(cart, sites, row)
        if sense[row]:
            _sense(cart, rules, report, sites, roads, row)
        if rules.monitor_noise:
            gap = (cart.position - cart.predicted_position) / rules.monitor_noise
            view[-1][row, 0] = gap + normal(cart.seed, cart.step, _MONITOR)
        _predict(cart, rules, report, sites, roads, view, row)


class Cart(World):
    """The error is the position's. Lead time is read off the unbraked run, so a sense never stops the cart.

    A site's lead time L_safe is the last step from which full braking stops short of it, minus the step of
    the first sense at or past the start of its zone.
    """

    episode_steps: int
    own_key: str  # Of "road" and "monitor", the one that the task shows.
    drawn_length: float

    def __init__(
        self, num_envs: int, tolerance: float, reset_fraction: float, episode_steps: int, **rules: float
    ) -> None:
        super().__init__(num_envs)
        self.episode_steps = check_count("episode_steps", episode_steps, least=2)
        rules["tolerance"] = check_positive("tolerance", tolerance)
        rules["reset_fraction"] = check_range("reset_fraction", reset_fraction, 0, 1)
        rules["last_step"] = episode_steps - 1
        self.rules = np.zeros(1, RULES)
        for name, value in rules.items():
            self.rules[name] = value
        self.carts = np.zeros(num_envs, STATE)
        self.view = tuple(map(self._view_array, VIEW))
        self.sites = np.zeros((num_envs, self.site_count() + 1), SITE)
        self.sites["position"] = np.inf
        self.roads = np.ones((num_envs, int(2 * episode_steps / STRETCH) + 2))

    def _view_array(self, key: str) -> np.ndarray:
        if key in ("road", "monitor") and key != self.own_key:
            return np.zeros((self.num_envs, VIEW[key]), np.float32)
        limits = (-STRONGEST_CONTROL, STRONGEST_CONTROL) if key == "action" else ()
        return self.expose(key, (VIEW[key],), *limits)

    @abstractmethod
    def site_count(self) -> int: ...

    @abstractmethod
    def lay_out(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        """Write the rows' site positions and roads."""

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> None:
        self.carts[rows] = 0
        self.carts["seed"][rows] = seeds
        self.sites["trigger"][rows] = self.episode_steps  # Where no sense ever comes.
        self.lay_out(rows, seeds)
        reset_carts(rows, self.carts, self.rules, self.report, self.sites, self.roads, self.view)

    def step(self, sense: np.ndarray) -> None:
        step_carts(sense, self.carts, self.rules, self.report, self.sites, self.roads, self.view)

    def outcomes(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Over the sites passed: the share with L_safe > 0, and the mean L_safe."""
        passed = self.carts["ahead"]
        counted = np.arange(self.sites.shape[1]) < passed[:, None]
        leads = (self.sites["last_safe"] - self.sites["trigger"]) * counted
        return {"timely": ((leads > 0).sum(axis=1), passed), "lead_time": (leads.sum(axis=1), passed)}

    def knowledge(self) -> Knowledge:
        return {
            "variance_key": "variance",
            "reset_fraction": float(self.rules["reset_fraction"][0]),
            "zone_length": float(self.rules["zone_length"][0]),
        }

    def left_edge(self, row: int) -> float:
        """The position at which the picture starts."""
        return self.carts["position"][row] - self.drawn_length / 3

    def draw(self, row: int) -> Image.Image:
        """A side view: the road's teeth show its roughness, and each site is a wall behind a tinted zone."""
        width, ground = 640, 110
        image = Image.new("RGB", (width, 160), drawing.PAPER)
        pen = ImageDraw.Draw(image)
        cart, rules, left = self.carts[row], self.rules[0], self.left_edge(row)

        def pixel(position: float) -> float:
            return min(max((position - left) / self.drawn_length, -1), 2) * width

        for index, site in enumerate(self.sites["position"][row, :-1].tolist()):
            colour = drawing.GOAL if index < cart["unseen"] else ZONE_COLOUR
            pen.rectangle((pixel(site - rules["zone_length"]), 40, pixel(site), ground), colour)
            pen.line((pixel(site), 40, pixel(site), ground), drawing.VIOLATION, 3)
        pitch = self.drawn_length / 100
        for tooth in (np.arange(left // pitch, left // pitch + 102) * pitch).tolist():
            depth = min(250 * rules["velocity_noise"] * roughness_at(self.roads, row, tooth), 44)
            pen.line((pixel(tooth), ground, pixel(tooth), ground + depth), drawing.FAINT, 3)
        pen.line((0, ground, width, ground), drawing.INK, 2)
        truth, belief = pixel(cart["position"]), pixel(self.arrays["belief"][row, 0])
        pen.rectangle((truth - 30, ground - 24, truth, ground - 4), drawing.TRUTH)
        pen.rectangle((belief - 30, ground - 28, belief, ground - 2), outline=drawing.BELIEF, width=3)
        timely, passed = (counts[row] for counts in self.outcomes()["timely"])
        drawing.write(image, 16, 20, f"sensed in time: {timely} of {passed} sites", drawing.INK)
        return image
