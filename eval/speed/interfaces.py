"""What users call on their own work, beside a hand-written loop: python eval/speed/interfaces.py

Each bare loop does all that a score needs: it steps the env, runs the model and the controller, applies the
senses and measures the error.
"""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import sensegym
from sensegym.cli.output import emit
from sensegym.report.tables import Table

type Pair = tuple[Callable[[], object], Callable[[], object]]  # The bare loop, and SenseGym's.

ROUND_COUNT, PERIOD = 5, 5
TOKEN_COUNT, TOKEN_SIZE, LATENT_ENV_COUNT = 196, 384, 32
FILTER_ENV_COUNT, FILTER_DELAY, FILTER_STEPS = 256, 3, 100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class LatentModel(torch.nn.Module):
    """Its latent has the shape of a ViT-S's tokens. With no blocks, each call is one pass over memory."""

    batched = True

    def __init__(self, block_count: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Linear(3, TOKEN_SIZE)
        self.positions = torch.nn.Parameter(torch.randn(TOKEN_COUNT, TOKEN_SIZE))
        blocks = (
            torch.nn.TransformerEncoderLayer(TOKEN_SIZE, 6, 4 * TOKEN_SIZE, batch_first=True)
            for _ in range(block_count)
        )
        self.blocks = torch.nn.Sequential(*blocks)

    def encode(self, observations: torch.Tensor) -> torch.Tensor:
        return self.blocks(self.embedding(observations)[:, None] + self.positions)

    def predict(self, latents: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return self.blocks(latents + 0.01 * actions[:, :, None])


class LatentController(torch.nn.Linear):
    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return super().forward(latents[:, 0])


def make_latent_pair(block_count: int, step_count: int) -> Pair:
    model, controller = LatentModel(block_count).to(DEVICE).eval(), LatentController(TOKEN_SIZE, 1).to(DEVICE)
    task = sensegym.make_task("Pendulum-v1", model, controller, 10.0, max_episode_steps=step_count)

    @torch.no_grad()
    def play_bare() -> None:
        envs = gym.make_vec("Pendulum-v1", LATENT_ENV_COUNT, "sync")
        latents = model.encode(torch.as_tensor(envs.reset(seed=0)[0], device=DEVICE))
        for step in range(1, step_count + 1):
            actions = controller(latents)
            truths = model.encode(torch.as_tensor(envs.step(actions.cpu().numpy())[0], device=DEVICE))
            latents = model.predict(latents, actions)
            (latents - truths).flatten(1).norm(dim=1).cpu()
            if step % PERIOD == 0:
                latents = truths

    return play_bare, lambda: sensegym.evaluate(sensegym.Clock(PERIOD - 1), task, episodes=LATENT_ENV_COUNT)


def play_env(env: Any, choices: Any) -> None:
    env.reset(seed=0)
    for choice in choices:
        env.step(choice)


def make_pendulum_pair() -> Pair:
    def predict(belief: np.ndarray, action: np.ndarray) -> np.ndarray:
        return belief + 0.01 * action

    def control(beliefs: np.ndarray) -> np.ndarray:
        return -beliefs[..., 2:]

    bare_env, env = (
        gym.make("Pendulum-v1"),
        gym.make(sensegym.make_task("Pendulum-v1", predict, control, 0.5)),
    )
    choices = [int(step % PERIOD == 0) for step in range(200)]

    def play_bare() -> None:
        belief, _ = bare_env.reset(seed=0)
        for choice in choices:
            action = control(belief)
            observation, belief = bare_env.step(action)[0], predict(belief, action)
            np.linalg.norm(belief - observation)
            if choice:
                belief = observation

    return play_bare, lambda: play_env(env, choices)


def make_cheetah_pair() -> Pair:
    """Gymnasium's env replays the task's own actions, so that both simulate a running robot."""
    bare_env, env = gym.make("HalfCheetah-v5"), gym.make("SenseGym/HalfCheetah-Coast-v0")
    choices = [int(step % 3 == 0) for step in range(200)]
    actions = [env.reset(seed=0)[0]["action"], *(env.step(choice)[0]["action"] for choice in choices)]
    return lambda: play_env(bare_env, actions[:-1]), lambda: play_env(env, choices)


class PointMasses(gym.vector.VectorEnv):
    """Planar double integrators, with a paid position and a free velocity."""

    metadata = {"autoreset_mode": "Disabled"}
    single_action_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    single_observation_space = gym.spaces.Dict(position=single_action_space, velocity=single_action_space)
    max_episode_steps = FILTER_STEPS

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs

    def _observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        readings = self.states + 0.1 * self.np_random.standard_normal(self.states.shape)
        return {"position": readings[:, :2], "velocity": readings[:, 2:]}, {"position": self.states[:, :2]}

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.states = np.zeros((self.num_envs, 4))
        return self._observe()

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        self.states = self.states @ KalmanFilter.transition.T
        self.states[:, 2:] += 0.1 * (actions + self.np_random.standard_normal(actions.shape))
        (observations, infos), ended = self._observe(), np.zeros(self.num_envs, bool)
        return observations, np.zeros(self.num_envs), ended, ended, infos


class KalmanFilter:
    batched = True
    transition = np.eye(4) + 0.1 * np.eye(4, k=2)
    process_noise = np.diag([0, 0, 0.01, 0.01])

    def initialize_state(self, observation: Any) -> Any:
        means = np.hstack([observation["position"], observation["velocity"]])
        return means, np.tile(0.01 * np.eye(4), (len(means), 1, 1))

    def predict(self, state: Any, action: np.ndarray) -> Any:
        means = state[0] @ self.transition.T
        means[:, 2:] += 0.1 * action
        return means, self.transition @ state[1] @ self.transition.T + self.process_noise

    def update_state(self, state: Any, observation: Any) -> Any:
        means, covariances = state
        for key, indices in (("velocity", slice(2, 4)), ("position", slice(2))):
            if key in observation:
                innovation_covariances = covariances[:, indices, indices] + 0.01 * np.eye(2)
                gains = np.linalg.solve(innovation_covariances, covariances[:, indices]).mT
                means = means + np.matvec(gains, observation[key] - means[:, indices])
                covariances = covariances - gains @ covariances[:, indices]
        return means, covariances

    def decode(self, state: Any) -> np.ndarray:
        return state[0][:, :2]


def make_filter_pair() -> Pair:
    model, bare_envs = KalmanFilter(), PointMasses(FILTER_ENV_COUNT)
    senses = np.random.default_rng(0).random((FILTER_STEPS, FILTER_ENV_COUNT)) < 1 / PERIOD

    def control(state: Any) -> np.ndarray:
        return -state[0][:, :2] - state[0][:, 2:]

    def play_bare() -> None:
        state, history = model.initialize_state(bare_envs.reset(seed=0)[0]), []
        for step in range(FILTER_STEPS):
            actions = control(state)
            observation, *_, info = bare_envs.step(actions)
            history.append((model.predict(state, actions), actions, observation))
            state = model.update_state(history[-1][0], {"velocity": observation["velocity"]})
            if step >= FILTER_DELAY:
                rows = senses[step - FILTER_DELAY].nonzero()[0]
                (prior, _, captured), *later_steps = history[-1 - FILTER_DELAY :]
                replayed = model.update_state(
                    (prior[0][rows], prior[1][rows]), {key: values[rows] for key, values in captured.items()}
                )
                for prior, past_actions, past_observation in later_steps:
                    prior[0][rows], prior[1][rows] = replayed = model.predict(replayed, past_actions[rows])
                    replayed = model.update_state(replayed, {"velocity": past_observation["velocity"][rows]})
                state[0][rows], state[1][rows] = replayed
            np.linalg.norm(model.decode(state) - info["position"], axis=1)

    task = sensegym.make_task(
        PointMasses, model, control, 0.2, ground_truth="position", delay=FILTER_DELAY, free_keys=["velocity"]
    )
    envs = gym.make_vec(task, FILTER_ENV_COUNT)
    return play_bare, lambda: play_env(envs, senses)


def measure_seconds(pair: Pair, round_count: int = ROUND_COUNT) -> np.ndarray:
    """The least time of each loop, taken in turns: CPU time, or with a GPU the wall clock's."""
    clock = time.process_time if DEVICE == "cpu" else time.perf_counter
    seconds = np.zeros((round_count, len(pair)))
    for round_index, loop_index in np.ndindex(seconds.shape):
        start = clock()
        pair[loop_index]()
        seconds[round_index, loop_index] = clock() - start
    return seconds.min(axis=0)


CASES: dict[str, tuple[Callable[[], Pair], int]] = {  # With the number of rounds.
    "evaluate, a 196 x 384 latent with nearly free calls": (lambda: make_latent_pair(0, 200), 3),
    "gym.make(task), one Pendulum": (make_pendulum_pair, 50),
    "gym.make, HalfCheetah": (make_cheetah_pair, 20),
    "gym.make_vec(task), a delayed Kalman filter": (make_filter_pair, 10),
}
if DEVICE == "cuda":
    CASES["evaluate, a ViT-S-sized model"] = (lambda: make_latent_pair(12, 200), 3)

if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = []
    for name, (make_pair, round_count) in CASES.items():
        bare_seconds, seconds = measure_seconds(make_pair(), round_count)
        rows.append([name, f"{bare_seconds:.3f}", f"{seconds / bare_seconds:.2f}"])
    emit(False, None, Table(f"On the {DEVICE}", ["interface", "bare seconds", "times bare"], rows))
