"""The robots as Gymnasium defines them: models, starts, observations, rewards and endings.

Each is drawn from the side, with no display or OpenGL.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from importlib.metadata import version
from importlib.resources import files
from itertools import combinations
from xml.etree import ElementTree

import mujoco
import numpy as np
from PIL import Image, ImageDraw

from sensegym.core.drawing import BELIEF, FAINT, PAPER, TRUTH
from sensegym.errors import SenseGymError, format_pip_command
from sensegym.report.notices import warn_once

REFERENCE_VERSIONS = {"mujoco": "4.2.0", "gymnasium": "1.4.0"}  # Those that the ranked scores come from.
REFERENCE_SUBSTEPS = 100  # The robot is on the ground for more than half of them.
REFERENCE_TOLERANCE = 2e-6  # The reference positions are rounded to six decimals.


def _add_contact_pairs(spec: mujoco.MjSpec) -> None:
    """List the geoms that can collide. The contacts are the same, and MuJoCo skips its broad phase."""
    for first, second in combinations(spec.geoms, 2):
        are_jointed = first.parent.name != "world" and first.parent.name == second.parent.parent.name
        if first.conaffinity & second.contype and not are_jointed:
            spec.add_pair(
                geomname1=first.name,
                geomname2=second.name,
                condim=max(first.condim, second.condim),
                friction=np.maximum(first.friction, second.friction)[[0, 0, 1, 2, 2]],
                margin=first.margin + second.margin,
                solref=first.solref,
                solimp=first.solimp,
            )
    for geom in spec.geoms:
        geom.contype = geom.conaffinity = 0


class Robot(ABC):
    """A state is MuJoCo's positions and then its velocities. Its first number is the distance run."""

    name: str
    reference_positions: tuple[float, ...]  # At the end of `check_dynamics`' rollout.
    substeps: int
    effort_cost: float
    total_mass: float | None = None  # Kilograms, if the masses in the XML file are to be rescaled.
    upright_bounds: np.ndarray  # The exclusive lower and upper bounds of a state whose episode goes on.
    upright_reward: float = 0.0
    top_speed: float = np.inf  # Observed velocities are clipped to it.

    @cached_property
    def model(self) -> mujoco.MjModel:
        xml = files("gymnasium") / "envs" / "mujoco" / "assets" / f"{self.name.replace('-', '_')}.xml"
        root = ElementTree.fromstring(xml.read_text("utf-8"))
        for compiler in root.iter("compiler"):
            compiler.attrib.pop("settotalmass", None)  # MuJoCo deprecates it. `total_mass` replaces it.
        spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, "unicode"))
        _add_contact_pairs(spec)
        model = spec.compile()
        if self.total_mass is not None:
            mujoco.mj_setTotalmass(model, self.total_mass)
            mujoco.mj_setConst(model, mujoco.MjData(model))
            model.stat.meaninertia = model.dof_M0.mean()  # It scales the solver's tolerance.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND  # One robot is one island anyway.
        return model

    @cached_property
    def scratch(self) -> mujoco.MjData:
        """For working out a pose to draw."""
        return mujoco.MjData(self.model)

    def check_dynamics(self) -> None:
        """Refuse a MuJoCo, or a Gymnasium XML file, under which a fixed rollout ends elsewhere.

        Another MuJoCo that passes gets a warning: it may round differently, and the cheetah is chaotic.
        """
        data = mujoco.MjData(self.model)
        data.qpos -= 0.01  # Off the joint limits, where a rounding error would decide a contact.
        for substep in range(REFERENCE_SUBSTEPS):
            data.ctrl = 0.5 * np.sin(0.1 * substep + np.arange(self.model.nu))
            mujoco.mj_step(self.model, data)
        deviation = np.abs(data.qpos - self.reference_positions).max()
        command = format_pip_command(*(f"{name}=={pin}" for name, pin in REFERENCE_VERSIONS.items()))
        if not deviation <= REFERENCE_TOLERANCE:
            installed = " and ".join(f"{name} {version(name)}" for name in REFERENCE_VERSIONS)
            raise SenseGymError(
                f"under {installed}, {self.name} deviates from its reference rollout by {deviation:.1e}, "
                f"so its scores would not match the leaderboard's. Install the reference versions: {command}"
            )
        if mujoco.__version__ != REFERENCE_VERSIONS["mujoco"]:
            warn_once(
                f"Under mujoco {mujoco.__version__}, rounding may move the robots' scores from the "
                f"leaderboard's. Install the reference versions: {command}"
            )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @abstractmethod
    def start(self, generator: np.random.Generator) -> np.ndarray: ...

    def observe(self, states: np.ndarray) -> np.ndarray:
        observations = states[:, 1:].copy()
        if self.top_speed < np.inf:
            velocities = observations[:, self.model.nq - 1 :]
            velocities.clip(-self.top_speed, self.top_speed, out=velocities)
        return observations


class HalfCheetah(Robot):
    name = "half-cheetah"
    substeps, effort_cost, total_mass = 5, 0.1, 14.0
    # The tilt is bounded. Gymnasium's plays on upside down, where it would be all too easy to predict.
    upright_bounds = np.outer((-1, 1), (np.inf, np.inf, np.pi / 2, *[np.inf] * 15))
    reference_positions = (
        0.091451,
        -0.172983,
        0.179423,
        0.075365,
        -0.132545,
        -0.164869,
        -0.330273,
        -0.307795,
        -0.310527,
    )

    def start(self, generator: np.random.Generator) -> np.ndarray:
        positions = self.model.qpos0 + generator.uniform(-0.1, 0.1, self.model.nq)
        return np.append(positions, 0.1 * generator.standard_normal(self.model.nv))


class Hopper(Robot):
    name = "hopper"
    reference_positions = (-0.068280, 1.206160, -0.273150, -0.211417, -0.126346, 0.130940)
    substeps, effort_cost, upright_reward, top_speed = 4, 0.001, 1.0, 10.0
    upright_bounds = np.array([(-np.inf, 0.7, -0.2, *[-100] * 9), (np.inf, np.inf, 0.2, *[100] * 9)])

    def start(self, generator: np.random.Generator) -> np.ndarray:
        rest = np.append(self.model.qpos0, np.zeros(self.model.nv))
        return rest + generator.uniform(-0.005, 0.005, len(rest))


ROBOTS = {robot.name: robot for robot in (HalfCheetah(), Hopper())}


WIDTH, HEIGHT, GROUND = 420, 300, 24  # Pixels.
PIXELS_PER_METRE = 140
OVERSAMPLING = 2


def compute_capsules(robot: Robot, observation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (limbs, 2 ends, forward and up) positions of the limbs' axes about the torso, and their radii."""
    model, data = robot.model, robot.scratch
    data.qpos = np.append(0, observation[: model.nq - 1])
    mujoco.mj_kinematics(model, data)
    limbs = model.geom_type == mujoco.mjtGeom.mjGEOM_CAPSULE
    centres, halves = data.geom_xpos[limbs], data.geom_xmat[limbs, 2::3] * model.geom_size[limbs, 1:2]
    return np.stack([centres - halves, centres + halves], axis=1)[..., ::2], model.geom_size[limbs, 0]


def draw_robot(robot: Robot, truth: np.ndarray, belief: np.ndarray) -> np.ndarray:
    image = Image.new("RGB", (OVERSAMPLING * WIDTH, OVERSAMPLING * HEIGHT), PAPER)
    pen, floor, zoom = (
        ImageDraw.Draw(image),
        OVERSAMPLING * (HEIGHT - GROUND),
        OVERSAMPLING * PIXELS_PER_METRE,
    )
    pen.rectangle((0, floor, *image.size), FAINT)
    for observation, colour, thickness in ((truth, TRUTH, 1.0), (belief, BELIEF, 0.3)):
        limbs, radii = compute_capsules(robot, observation)
        pixels = (limbs * (zoom, -zoom) + (image.width / 2, floor)).clip(-image.width, 2 * image.width)
        for ends, radius in zip(pixels, thickness * zoom * radii, strict=True):
            pen.line(ends.ravel().tolist(), colour, round(2 * radius))
            for end in ends:
                pen.circle(end.tolist(), radius, colour)
    return np.asarray(image.reduce(OVERSAMPLING))
