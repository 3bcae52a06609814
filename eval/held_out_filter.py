"""`hazard-clock` against the baselines on a filter task that no scheduler is tuned on.

A stirred-tank reactor consumes a reactant in an exothermic reaction. Its concentration is known only from a
laboratory assay, which is paid, noisy and late. The temperature and the flow are free. At hidden moments an
inhibitor in the feed lowers the catalyst's activity. That shows in the reaction's heat, but so does a drift
of the coolant. An extended Kalman filter estimates the concentration, the temperature, the activity and the
drift, and the coolant is set from its estimate.

The task was set with the baselines alone. Do not change it, or a scheduler, in response to its results.
Units are minutes, mol/L and kelvins from the nominal temperature. A step is one minute.
"""

from typing import Any

import numpy as np
import tyro
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import sensegym
from sensegym.bundled import named_files

Arrays = dict[str, np.ndarray]

CANDIDATE, BASELINES = "hazard-clock", tuple(named_files("baselines"))
BUDGET, FITTING_EPISODES = 0.1, 1000  # As many episodes as the protocol gives a fast task.
EPISODE_STEPS, DELAY, TOLERANCE = 120, 2, 0.03

CONCENTRATION, TEMPERATURE, ACTIVITY, COOLANT_OFFSET = range(4)
NOMINAL_STATE = np.array([0.5, 0.0, 1.0, 0.0])
INITIAL_STDS = np.array([0.02, 0.3, 0.02, 0.5])
RATE_CONSTANT, RATE_GROWTH = 0.02, 0.05  # Per minute, and its relative growth per kelvin.
REACTION_HEAT, COOLING_RATE, NOMINAL_COOLANT = 100.0, 0.3, -3.3  # K L/mol, per minute, and K.
FEED_CONCENTRATION = 1.0
FLOW_RANGE, FLOW_CHANGE_PROBABILITY = (0.01, 0.03), 0.03  # Tank volumes per minute.
INHIBITION_PROBABILITY, REMAINING_ACTIVITY_RANGE = 0.015, (0.3, 0.8)
ACTIVITY_RETENTION = 0.97  # The share of the lost activity that is still lost a step later.
COOLANT_RETENTION, COOLANT_DRIFT_STD = 0.98, 0.25
MIXING_STD, THERMOMETER_STD, ASSAY_STD = 0.001, 0.1, 0.005
ACTIVITY_DRIFT_STD = 0.025  # The filter's allowance, for each step.
CONTROL_GAIN, MAX_CONTROL = 20.0, 5.0  # K L/mol, and K.


def compute_rate_constant(states: np.ndarray) -> np.ndarray:
    return RATE_CONSTANT * np.exp(RATE_GROWTH * states[:, TEMPERATURE])


def compute_next_states(states: np.ndarray, flows: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """One Euler step of the mass and heat balances. The feed enters at the nominal temperature."""
    concentration, temperature, activity, coolant_offset = states.T
    rate = activity * compute_rate_constant(states) * concentration
    cooling = COOLING_RATE * (temperature - NOMINAL_COOLANT - actions[:, 0] - coolant_offset)
    return np.column_stack(
        [
            concentration + flows * (FEED_CONCENTRATION - concentration) - rate,
            temperature - flows * temperature + REACTION_HEAT * rate - cooling,
            1 - ACTIVITY_RETENTION * (1 - activity),
            COOLANT_RETENTION * coolant_offset,
        ]
    )


class ReactorEnv(VectorEnv):
    """An action changes the coolant's temperature. The key `flow` is that of the coming step."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED, "seeds_each_row": True}
    max_episode_steps = EPISODE_STEPS
    single_action_space = spaces.Box(-MAX_CONTROL, MAX_CONTROL, (1,), np.float64)
    single_observation_space = spaces.Dict(
        {key: spaces.Box(-np.inf, np.inf, (1,), np.float64) for key in ("assay", "temperature", "flow")}
    )

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.states, self.flows = np.zeros((num_envs, 4)), np.zeros(num_envs)
        self.steps = np.zeros(num_envs, int)
        self.normals, self.uniforms = np.zeros((2, num_envs, EPISODE_STEPS + 1, 4))

    def _get_draws(self, table: np.ndarray) -> np.ndarray:
        return table[np.arange(self.num_envs), self.steps].T

    def _observe(self) -> tuple[Arrays, Arrays]:
        assay_noise, thermometer_noise = self._get_draws(self.normals)[:2, :, None]
        concentration = self.states[:, [CONCENTRATION]]
        observation = {
            "assay": concentration + ASSAY_STD * assay_noise,
            "temperature": self.states[:, [TEMPERATURE]] + THERMOMETER_STD * thermometer_noise,
            "flow": self.flows[:, None],
        }
        return observation, {"concentration": concentration}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Arrays, Arrays]:
        for row in np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs, bool))):
            self.steps[row] = 0
            if seed is None:  # The row has ended, and is ignored until it gets a seed.
                continue
            generator = np.random.default_rng(seed[row])
            self.states[row] = generator.normal(NOMINAL_STATE, INITIAL_STDS)
            self.flows[row] = generator.uniform(*FLOW_RANGE)
            generator.standard_normal(out=self.normals[row])
            generator.random(out=self.uniforms[row])
        return self._observe()

    def step(self, actions: Any) -> tuple[Arrays, np.ndarray, np.ndarray, np.ndarray, Arrays]:
        self.steps += 1
        mixing_noise, coolant_noise = self._get_draws(self.normals)[2:]
        inhibition, activity_draw, flow_change, flow_draw = self._get_draws(self.uniforms)
        self.states = states = compute_next_states(self.states, self.flows, actions)
        states[:, CONCENTRATION] += MIXING_STD * mixing_noise
        states[:, COOLANT_OFFSET] += COOLANT_DRIFT_STD * coolant_noise
        is_inhibited = inhibition < INHIBITION_PROBABILITY
        states[is_inhibited, ACTIVITY] *= np.interp(
            activity_draw[is_inhibited], (0, 1), REMAINING_ACTIVITY_RANGE
        )
        new_flows = np.interp(flow_draw, (0, 1), FLOW_RANGE)
        self.flows = np.where(flow_change < FLOW_CHANGE_PROBABILITY, new_flows, self.flows)
        rewards = -np.abs(states[:, CONCENTRATION] - NOMINAL_STATE[CONCENTRATION])
        observation, info = self._observe()
        return observation, rewards, np.zeros(self.num_envs, bool), self.steps == EPISODE_STEPS, info


class ReactorFilter:
    """An extended Kalman filter, which takes the activity's jumps for Gaussian noise."""

    batched = True
    process_covariance = np.diag([MIXING_STD, 0, ACTIVITY_DRIFT_STD, COOLANT_DRIFT_STD]) ** 2

    def initialize_state(self, observation: Arrays) -> Arrays:
        row_count = len(observation["flow"])
        mean = np.tile(NOMINAL_STATE, (row_count, 1))
        covariance = np.tile(np.diag(INITIAL_STDS**2), (row_count, 1, 1))
        return self.update_state({"mean": mean, "covariance": covariance}, observation)

    def predict(self, state: Arrays, action: np.ndarray) -> Arrays:
        mean, flows = state["mean"], state["flow"][:, 0]
        concentration, _, activity, _ = mean.T
        rate_gradient = compute_rate_constant(mean)[:, None] * np.column_stack(
            [activity, RATE_GROWTH * activity * concentration, concentration, np.zeros(len(mean))]
        )
        jacobian = np.zeros_like(state["covariance"])
        jacobian[:, CONCENTRATION], jacobian[:, TEMPERATURE] = -rate_gradient, REACTION_HEAT * rate_gradient
        jacobian[:, CONCENTRATION, CONCENTRATION] += 1 - flows
        jacobian[:, TEMPERATURE, TEMPERATURE] += 1 - flows - COOLING_RATE
        jacobian[:, TEMPERATURE, COOLANT_OFFSET] = COOLING_RATE
        jacobian[:, ACTIVITY, ACTIVITY] = ACTIVITY_RETENTION
        jacobian[:, COOLANT_OFFSET, COOLANT_OFFSET] = COOLANT_RETENTION
        covariance = jacobian @ state["covariance"] @ jacobian.mT.copy() + self.process_covariance
        return state | {"mean": compute_next_states(mean, flows, action), "covariance": covariance}

    def update_state(self, state: Arrays, observation: Arrays) -> Arrays:
        mean, covariance = state["mean"], state["covariance"]
        for key, index, std in [
            ("temperature", TEMPERATURE, THERMOMETER_STD),
            ("assay", CONCENTRATION, ASSAY_STD),
        ]:
            if key in observation:
                gain = covariance[:, index] / (covariance[:, index, index, None] + std**2)
                mean = mean + gain * (observation[key] - mean[:, index, None])
                covariance = covariance - gain[:, :, None] * covariance[:, None, index]
        return {"mean": mean, "covariance": covariance, "flow": observation["flow"]}

    def decode(self, state: Arrays) -> np.ndarray:
        return state["mean"][:, [CONCENTRATION]]

    def uncertainty(self, state: Arrays) -> np.ndarray:
        return np.sqrt(state["covariance"][:, CONCENTRATION, CONCENTRATION])


def control_coolant(state: Arrays) -> np.ndarray:
    """Warm the reactor while too much reactant is left."""
    excess = state["mean"][:, [CONCENTRATION]] - NOMINAL_STATE[CONCENTRATION]
    return np.clip(CONTROL_GAIN * excess, -MAX_CONTROL, MAX_CONTROL)


def make_reactor_task() -> EnvSpec:
    return sensegym.make_task(
        ReactorEnv,
        ReactorFilter(),
        control_coolant,
        TOLERANCE,
        ground_truth="concentration",
        delay=DELAY,
        free_keys=["temperature", "flow"],
        termination="failure",
        num_envs=2048,
        name="reactor",
    )


def main(
    schedulers: tuple[str, ...] = (CANDIDATE, *BASELINES),
    episodes: int = 1500,
    fitting_episodes: int = FITTING_EPISODES,
    seed: int = 0,
) -> None:
    """Score the schedulers at one budget, and divide each other one's weighted ICV by the best baseline's."""
    results = sensegym.compare(
        schedulers,
        make_reactor_task(),
        BUDGET,
        episodes=episodes,
        calibration_episodes=fitting_episodes,
        seed=seed,
    )
    print(results)
    best = next((result for result in results if result.scheduler in BASELINES), None)
    for result in results:
        if best is not None and result.scheduler not in BASELINES:
            ratio, test = (
                result.weighted_icv / best.weighted_icv,
                results.test(result.scheduler, best.scheduler),
            )
            print(f"{result.scheduler} / {best.scheduler} = {ratio:.3f} (p = {test.p_value:.2g})")


if __name__ == "__main__":
    tyro.cli(main)
