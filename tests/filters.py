"""Small systems with noisy sensors, their filters, and a plain loop that scores them independently."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 24
TRANSITION, GAIN = np.array([[1.0, 0.5], [0.0, 0.8]]), np.array([0.0, 0.5])
PROCESS_VARIANCE = np.diag([0.01, 0.04])
SENSOR_VARIANCE = {"fix": 0.04, "odometry": 0.09}  # They read the position and the velocity.


class Cart(gym.Env):
    """It falls off beyond `edge`. Its info has the true position."""

    action_space = spaces.Box(-1, 1, (1,), float)
    observation_space = spaces.Dict(
        {key: spaces.Box(-np.inf, np.inf, (1,), float) for key in SENSOR_VARIANCE}
    )

    def __init__(self, edge=np.inf):
        self.edge = edge

    def observe(self):
        noisy = self.state + self.np_random.normal(0, np.sqrt(list(SENSOR_VARIANCE.values())))
        true = {"fix": self.state[:1], "odometry": self.state[1:]}
        return {"fix": noisy[:1], "odometry": noisy[1:]}, {"position": self.state[:1], "true": true}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(0, 0.3, 2)
        return self.observe()

    def step(self, action):
        noise = self.np_random.normal(0, np.sqrt(np.diag(PROCESS_VARIANCE)))
        self.state = TRANSITION @ self.state + GAIN * action[0] + noise
        observation, info = self.observe()
        return observation, -abs(self.state[0]), bool(abs(self.state[0]) > self.edge), False, info


CART = "Test/Cart-v0"
if CART not in gym.registry:
    gym.register(CART, Cart, max_episode_steps=STEPS, disable_env_checker=True)


class KalmanFilter:
    def initialize_state(self, observation):
        mean = np.concatenate([observation["fix"], observation["odometry"]])
        return {"mean": mean, "covariance": np.diag(list(SENSOR_VARIANCE.values()))}

    def predict(self, state, action):
        covariance = TRANSITION @ state["covariance"] @ TRANSITION.T + PROCESS_VARIANCE
        return {"mean": TRANSITION @ state["mean"] + GAIN * action[0], "covariance": covariance}

    def update_state(self, state, observation):
        mean, covariance = state["mean"], state["covariance"]
        for index, key in enumerate(SENSOR_VARIANCE):
            if key in observation:
                gain = covariance[:, index] / (covariance[index, index] + SENSOR_VARIANCE[key])
                mean = mean + gain * (observation[key][0] - mean[index])
                covariance = covariance - np.outer(gain, covariance[index])
        return {"mean": mean, "covariance": covariance}

    def decode(self, state):
        return state["mean"][:1]

    def uncertainty(self, state):
        return np.sqrt(state["covariance"][0, 0])


def predict_without_state(belief, action):
    return {
        "fix": belief["fix"] + 0.5 * belief["odometry"],
        "odometry": 0.8 * belief["odometry"] + 0.5 * action,
    }


def control(state):
    """For one row or a batch, of either model."""
    mean = state["mean"] if "mean" in state else np.concatenate([state["fix"], state["odometry"]], axis=-1)
    return np.clip(-0.4 * mean[..., :1] - 0.8 * mean[..., 1:], -1, 1)


def rerun_from_start(model, observations, actions, sensed_steps, delay, free_keys):
    """The state at the last step, from the start of the episode, with every observation that has arrived."""
    is_filter, now = hasattr(model, "update_state"), len(actions)
    state = model.initialize_state(observations[0]) if is_filter else observations[0]
    for step in range(1, now + 1):
        state = (model.predict if is_filter else model)(state, actions[step - 1])
        keys = observations[step] if step in sensed_steps and step + delay <= now else free_keys
        arrived = {key: observations[step][key] for key in keys}
        if arrived:
            state = model.update_state(state, arrived) if is_filter else state | arrived
    return state


def play_plain_episode(model, seed, period, tolerance, delay=0, free_keys=(), ground_truth=None, edge=np.inf):
    """Return the totals of an episode that senses every `period` steps, and its log."""
    env, is_filter = gym.make(CART, edge=edge), hasattr(model, "update_state")
    observation, info = env.reset(seed=int(seed))
    observations, truths, actions, sensed_steps, intervals, ended = [observation], [], [], {0}, [], False
    while True:
        step = len(actions)
        state = rerun_from_start(model, observations, actions, sensed_steps, delay, free_keys)
        truths.append(observation if ground_truth is None else info[ground_truth])
        if is_filter:
            error = abs(model.decode(state) - truths[-1])[0]
        else:
            error = np.linalg.norm([state[key] - truths[-1][key] for key in state])
        if step == 0 or (step > delay and step - delay in sensed_steps):
            intervals.append([])
        intervals[-1].append(error > tolerance)
        actions.append(control(state))
        if ended:
            break
        observation, _, terminated, truncated, info = env.step(actions[-1])
        observations.append(observation)
        ended = terminated or truncated
        if (step + 1) % period == 0:
            sensed_steps.add(step + 1)
    intervals[-1] += [True] * (STEPS - step)
    violated = [interval for interval in intervals if any(interval)]
    totals = {
        "steps": STEPS + 1,
        "senses": len(sensed_steps),
        "intervals": len(intervals),
        "violated_intervals": len(violated),
        "violated_interval_steps": sum(map(len, violated)),
        "violated_steps": sum(map(sum, violated)),
    }
    log = {key: np.array([row[key] for row in observations]) for key in SENSOR_VARIANCE} | {
        "action": np.array(actions)
    }
    return totals, log | ({"position": np.array(truths)} if is_filter else {})
