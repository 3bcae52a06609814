import copy
from pathlib import Path

import numpy as np

import sensegym
from sensegym.toolkit import CENTRE, forward, has_keys, load_network, rotate, select

WEIGHTS = Path(__file__).parent / "weights" / "ppo"
GENERAL = "general"
WEIGHING_EPISODES = 200
TRUSTS = (0.0, 0.25, 0.5, 1.0)  # How far the general policy heeds anything but the age.
RISK_KEYS = ("age", "motion", "residual", "cue")
NAVIGATION_STEP_SECONDS = 0.2


def _risks(obs: sensegym.Observation) -> np.ndarray:
    """What any task tells of the risk ahead, with long tails drawn in: (4, rows)."""
    return np.arcsinh(np.stack([obs[key][:, 0] for key in RISK_KEYS]))


def _moved(start: np.ndarray, end: np.ndarray) -> list[np.ndarray]:
    """How far the T shifts and turns between two (5, rows) Push-T states, in pixels."""
    dx, dy, turn = end[2:] - start[2:]
    return [np.sqrt(dx * dx + dy * dy), 120 * np.abs(np.sin(turn / 2))]


@sensegym.register_scheduler("ppo")
class PPO(sensegym.Scheduler):
    """A small network, trained beforehand with PPO: one for each ranked task, and one for any other env.

    The budget is one of its inputs, and the difference of its two logits is the urgency.

    Args:
        weights: A folder that `agents/training/train_ppo.py` wrote, in place of the shipped one.
    """

    weight_files = ("weights/ppo/*.npz",)

    def __init__(self, weights: str | Path | None = None) -> None:
        self.weights = weights and str(weights)

    def fit(self, budget: float | None, data: sensegym.FittingData) -> None:
        folder = Path(self.weights or WEIGHTS)
        trained = {f"SenseGym/{path.stem}": path for path in folder.glob("*.npz")}
        own = load_network(trained[data.task]) if data.task in trained else None
        specialist = None
        if own and has_keys(own["trained_on"], data.observation_space):
            self.network = own
            self.prepare(trained[data.task].stem, data)
            if data.settings == {}:
                return
            specialist = copy.copy(self)
        self.network = load_network(folder / f"{GENERAL}.npz")
        self.prepare(GENERAL, data)
        data.tune(self, trust=TRUSTS)
        # Under other settings or wrappers, the task's own network stays only if it still does better.
        if specialist and data.score(specialist) < data.score(self):
            vars(self).update(vars(specialist))

    def prepare(self, name: str, data: sensegym.FittingData) -> None:
        """Set up the inputs of the network of that name, for training as for scoring."""
        self.name = name
        self.budget = data.budget
        self.episode_steps = data.episode_steps or np.inf
        if name == GENERAL:
            self._weigh_risks(data)

    def _weigh_risks(self, data: sensegym.FittingData) -> None:
        """Regress the error on each risk, so that neither its unit nor its sign matters to the network."""
        recording = data.rollout(episodes=min(data.episodes, WEIGHING_EPISODES), keys=RISK_KEYS)
        obs = {key: values[recording.running] for key, values in recording.obs.items()}
        self.cue_quantiles = np.unique(np.quantile(obs["cue"], np.linspace(0, 1, 33)))
        risks = self._ranked_risks(obs).astype(float)
        means = risks.mean(axis=1, keepdims=True)
        errors = np.fmin(recording.error[recording.running], 1.5) ** 2
        slopes = np.linalg.lstsq((risks - means).T, errors - errors.mean(), rcond=1e-6)[0][:, None]
        slopes /= (slopes * (risks - means)).sum(axis=0).std() + 1e-9
        self.means, self.slopes, self.trust = means.astype(np.float32), slopes.astype(np.float32), 1.0

    def _ranked_risks(self, obs: sensegym.Observation) -> np.ndarray:
        risks = _risks(obs)
        risks[-1] = np.interp(obs["cue"][:, 0], self.cue_quantiles, np.arange(len(self.cue_quantiles)) / 32)
        return risks

    def reset(self, mask: np.ndarray) -> None:
        if mask.all():
            self.sensed_state = np.zeros((5, len(mask)), np.float32)
            self.surprises = np.zeros((3, len(mask)), np.float32)

    def inputs(self, obs: sensegym.Observation) -> np.ndarray:
        """(width, rows). Time is in mean sensing periods, so that one network serves every budget."""
        waited = np.log(obs["age"][:, 0] * self.budget)
        if self.name == GENERAL:
            _, motion, residual, cue = (self._ranked_risks(obs) - self.means) * (self.trust * self.slopes)
            return np.vstack([waited, motion, residual + cue])
        left = np.minimum((self.episode_steps - obs["step"][:, 0]) * self.budget, 2)
        budget = np.full_like(waited, np.log(self.budget))
        return np.vstack([budget, waited, left, _risks(obs), *self._own_inputs(obs)])

    def _own_inputs(self, obs: sensegym.Observation) -> list[np.ndarray]:
        match self.name:
            case "PushT-Coast-v0" | "PushTLatent-Coast-v0":
                return self._pushing(obs)
            case "PushTPixels-Coast-v0":
                return [*self._pushing(obs), np.log(obs["uncertainty"].T + 1e-3)]
            case "HalfCheetah-Coast-v0" | "Hopper-Coast-v0":
                return self._running(obs)
            case "Switch-Coast-v0":
                cue = obs["cue"].T
                return [np.log((cue + 1e-3) / (1.001 - cue))]
            case "HazardTrack-Coast-v0":
                road = obs["road"].T
                return [np.log(np.vstack([obs["variance"].T, obs["cue"].T, road[:2]]) + 1e-3), road[2]]
            case "VNJEPA-Coast-v0":
                return [obs["age"].T, obs["features"].T]
            case "Navigation-Coast-v0":
                return self._compute_slip_inputs(obs)
        return []

    def _pushing(self, obs: sensegym.Observation) -> list[np.ndarray]:
        """Where the pusher is and aims in the T's frame, and how the T moves now and has since the sense."""
        belief, prediction, action, innovation = (
            np.ascontiguousarray(obs[key].T) for key in ("belief", "prediction", "action", "innovation")
        )
        np.copyto(self.sensed_state, belief, where=obs["age"][:, 0] == 1)
        cos, sin = np.cos(belief[4]), -np.sin(belief[4])
        x, y = rotate(cos, sin, *(belief[:2] - belief[2:4]))
        ahead_x, ahead_y = rotate(cos, sin, *(action - belief[:2]))
        side, y = np.sign(x), y - CENTRE[1]  # The T is its own mirror image.
        moves = [
            *_moved(belief, prediction),
            *_moved(self.sensed_state, prediction),
            60 * np.abs(innovation[2]),
        ]
        return [side * x, y, np.sqrt(x * x + y * y), side * ahead_x, ahead_y, np.sqrt(moves)]

    def _running(self, obs: sensegym.Observation) -> list[np.ndarray]:
        """The believed gait, the ensemble's spread, and the last and the mean residual for its age."""
        (last_age, last, mean), age = self.surprises, obs["age"][:, 0]
        self.surprises[:, obs["step"][:, 0] == 1] = 0
        rows = (age == 1) & (last_age > 0)
        last[rows] = np.sqrt(obs["residual"][rows, 0] / last_age[rows])
        mean[rows] += 0.3 * (last - mean)[rows]
        last_age[:] = age
        return [last, mean, np.log(obs["uncertainty"].T + 1e-3), obs["prediction"].T, obs["action"].T]

    def _compute_slip_inputs(self, obs: sensegym.Observation) -> list[np.ndarray]:
        """The speed, the filter's signals, and leaky integrals of the acceleration that odometry misses."""
        (previous_speed, fast_integral, slow_integral), speed = self.surprises, obs["odometry"][:, 0]
        self.surprises[:, obs["step"][:, 0] == 1] = 0
        speed_change = NAVIGATION_STEP_SECONDS * obs["imu"][:, 1] - (speed - previous_speed)
        fast_integral[:] = 0.7 * fast_integral + speed_change
        slow_integral[:] = 0.93 * slow_integral + speed_change
        previous_speed[:] = speed
        signals = [np.log(obs[key].T + 1e-3) for key in ("uncertainty", "free_residual")]
        return [speed, speed_change, fast_integral, slow_integral, *signals]

    def urgency(self, obs: sensegym.Observation) -> np.ndarray:
        if self.name != GENERAL:
            obs = select(obs, self.network["trained_on"]["shapes"])
        return forward(self.network, self.inputs(obs))[0]
