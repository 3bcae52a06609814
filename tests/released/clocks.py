"""A user's control loop around each kind of stored certificate, as the manual of 0.2.0 gives it."""

import numpy as np

import sensegym


def run_clock(path, own_model):
    """Return the ticks of the certificate at `path` on the release's new episode."""
    episode, kind = np.load(path.parents[1] / "new_episode.npz"), path.stem
    clock = sensegym.load_clock(
        path, online=kind == "online", model=own_model if kind == "own-model" else None
    )
    truths = episode["driven_path" if kind == "own-model" else "path"]
    clock.reset()
    ticks, belief = [], truths[0]
    for step, truth in enumerate(truths):
        ticks.append(bool(clock.tick(episode["actions"][step - 1]) if kind == "own-model" else clock.tick()))
        if not ticks[-1] or kind == "deadline":
            continue
        error, belief = float(np.linalg.norm(truth - belief)), truth
        if kind == "online":
            clock.observe(error)
        elif kind == "traces":
            clock.observe(error if step else None, belief=truth)
        else:
            clock.observe(truth)
    return ticks


class CartFilter:
    """A user's Kalman filter, with a paid `fix` and a free `jolt`, as the manual of 0.3.0 gives it."""

    batched = True

    def initialize_state(self, observation):
        return observation["fix"], np.full_like(observation["fix"], 0.01)

    def predict(self, state, action):
        return state[0] + 0.2 * action, state[1] + 0.001

    def update_state(self, state, observation):
        mean, variance = state[0], state[1] + np.maximum(observation["jolt"] - 0.25, 0)
        gain = variance / (variance + 0.01) if "fix" in observation else 0.0
        return mean + gain * (observation.get("fix", mean) - mean), (1 - gain) * variance

    def decode(self, state):
        return state[0]


def run_filter_clock(path):
    """Return the ticks of the policy or certificate at `path` on the release's new drive."""
    drive, clock = np.load(path.parents[1] / "new_drive.npz"), sensegym.load_clock(path, model=CartFilter())
    ticks, arrivals = [], {}
    clock.reset()
    for step, (fix, jolt) in enumerate(zip(drive["fix"], drive["jolt"], strict=True)):
        ticks.append(bool(clock.tick(drive["action"][step - 1] if step else None)))
        if ticks[-1]:
            arrivals[step + clock.delay if step else 0] = fix
        clock.observe({"jolt": jolt})
        if step in arrivals:
            clock.observe({"fix": arrivals[step]})
    return ticks
