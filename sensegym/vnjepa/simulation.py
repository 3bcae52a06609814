"""Tosses of a bouncy cube in MuJoCo."""

from collections.abc import Iterable

import mujoco
import numpy as np

from sensegym.vnjepa.tosses import HALF_WIDTH, Tosses

# The size, mass, inertia and friction are those of the ContactNets cube (Pfrommer, Halm and Posa, 2020).
SCENE = f"""
<mujoco>
  <option timestep="{1 / 1480}" cone="elliptic"/>
  <default><geom friction="0.18" solref="0.01 0.2"/></default>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body>
      <freejoint/>
      <inertial pos="0 0 0" mass="0.37" diaginertia="0.00081 0.00081 0.00081"/>
      <geom type="box" size="{HALF_WIDTH} {HALF_WIDTH} {HALF_WIDTH}"/>
    </body>
  </worldbody>
</mujoco>
"""
SUBSTEPS = 10  # Frames come at 148 Hz.
MIN_FRAMES, MAX_FRAMES = 41, 440
RESTING_FRAMES, RESTING_SPEED, RESTING_SPIN = 10, 0.02, 0.3  # Metres and radians a second.


def _launch(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A pose and a velocity, in MuJoCo's layout for a free body."""
    generator = np.random.default_rng(seed)
    orientation = generator.normal(size=4)
    heading, speed = generator.uniform(0, 2 * np.pi), generator.uniform(0.6, 1.6)
    pose = np.r_[0, 0, generator.uniform(0.10, 0.16), orientation / np.linalg.norm(orientation)]
    velocity = np.r_[speed * np.cos(heading), speed * np.sin(heading), generator.uniform(-1, 0.2)]
    return pose, np.r_[velocity, generator.normal(0, 3.5, size=3)]


def simulate(seeds: Iterable[int]) -> list[np.ndarray]:
    """One toss per seed, until it rests: (frames, 7) positions in half-widths and wxyz quaternions."""
    model = mujoco.MjModel.from_xml_string(SCENE)
    state = mujoco.MjData(model)
    tosses = []
    for seed in seeds:
        mujoco.mj_resetData(model, state)
        state.qpos[:], state.qvel[:] = _launch(seed)
        poses, resting = [state.qpos.copy()], 0
        while len(poses) < (MIN_FRAMES if resting >= RESTING_FRAMES else MAX_FRAMES):
            mujoco.mj_step(model, state, SUBSTEPS)
            poses.append(state.qpos.copy())
            speed, spin = np.linalg.norm(state.qvel.reshape(2, 3), axis=1)
            resting = resting + 1 if speed < RESTING_SPEED and spin < RESTING_SPIN else 0
        tosses.append(np.array(poses) / np.r_[np.full(3, HALF_WIDTH), np.ones(4)])
    return tosses


def simulate_tosses(seeds: np.ndarray) -> Tosses:
    """One per seed, each from a random phase, and rounded as their file would be."""
    return Tosses.from_frames(simulate(seeds)).from_random_phases(seeds[0]).rounded()
