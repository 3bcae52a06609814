"""Train the networks of `ppo` with Stable-Baselines3.

Each network plays several budgets at once and is told which. The price of a sense at each budget is
adjusted until the policy spends that budget, so no task needs its price tuned.
"""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import tyro
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

import sensegym
from sensegym.core.seeds import Split, episode_seeds
from sensegym.errors import check_choice, check_count
from sensegym.evaluation.env_runner import EnvRunner
from sensegym.evaluation.fitting import RunnerFittingData
from sensegym.report.output_files import claim_outputs
from sensegym.report.progress import progress
from sensegym.sb3 import ModelScheduler
from sensegym.sb3.network import describe, save_network
from sensegym.sb3.vec_env import BatchedVecEnv

GENERAL = "general"
BUDGETS = {
    "PushT-Coast-v0": (0.05, 0.1, 0.15),
    "PushTLatent-Coast-v0": (0.05, 0.1, 0.15),
    "Switch-Coast-v0": (0.04, 0.068, 0.1),
    "HazardTrack-Coast-v0": (0.05, 0.06, 0.07),
    "VNJEPA-Coast-v0": (0.1, 0.15, 0.25),
    "PushTPixels-Coast-v0": (0.075, 0.1, 0.15),
    "HalfCheetah-Coast-v0": (0.15, 0.18, 0.22),
    "Hopper-Coast-v0": (0.08, 0.1, 0.14),
    "Navigation-Coast-v0": (0.06, 0.08, 0.12),
}
FRAMES, ENVS = 20_000_000, 2048
# A slow task gets fewer frames, and fewer envs in proportion, which keeps the number of updates.
SLOW_FRAMES = {
    "PushTPixels-Coast-v0": 10_000_000,
    "HalfCheetah-Coast-v0": 4_000_000,
    "Hopper-Coast-v0": 4_000_000,
    "Navigation-Coast-v0": 10_000_000,
}
ROLLOUT_STEPS = 64
DISCOUNT = 0.99
SPENDING_STEPS = 150  # The span of the running mean of the spending.
# The log price is a PI controller on the log of spending over budget. Without P, it swings to and fro.
PROPORTIONAL, INTEGRAL = 2.0, 0.002


@dataclass(frozen=True)
class Settings:
    """Train the networks of `ppo`. Score them with `make_scheduler("ppo", weights=OUT)`."""

    networks: tuple[str, ...] = ()
    """Which to train, such as PushT-Coast-v0 or general. By default, all."""
    frames: int | None = None
    """Steps of experience for each network. By default 20 million, and fewer on a slow task."""
    envs: int | None = None
    seed: int = 0
    out: Path = Path("runs/ppo")
    replace: bool = False
    """Overwrite networks in OUT that were trained with other arguments."""


class Market:
    """Some rows of one task, and the price at which they spend one budget."""

    def __init__(self, network: str, task: str, budget: float, rows: int, seed: int) -> None:
        self.budget = self.spending = budget
        self.price, self.integral = 1.0, 0.0
        self.env = BatchedVecEnv(task, rows, cost=0.0)
        self.env.seed(int(episode_seeds(seed, Split.TRAIN, 1)[0]))
        self.agent = cast(Any, sensegym.make_scheduler("ppo"))
        with EnvRunner(task) as env_runner:
            data = RunnerFittingData(env_runner, budget, 1000, seed, Split.TRAIN)
            self.agent.prepare(network, data)
        self.episode_steps = data.episode_steps or 0

    def reset(self, phase: float) -> np.ndarray:
        """Start part of the way into an episode, so that no rollout holds only beginnings or only ends."""
        self.agent.reset(np.ones(self.env.num_envs, bool))
        inputs = self.agent.inputs(self.env.reset()).T
        for _ in range(int(phase * self.episode_steps)):
            inputs = self.agent.inputs(self.env.step(np.ones(self.env.num_envs, int))[0]).T
        return inputs

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        obs, rewards, dones, infos = self.env.step(actions)
        spent = (np.count_nonzero(actions) + np.count_nonzero(dones)) / len(actions)
        self.spending += (spent - self.spending) / SPENDING_STEPS
        excess = min(max(math.log(self.spending / self.budget), -1), 1)
        self.integral += excess
        self.price = math.exp(PROPORTIONAL * excess + INTEGRAL * self.integral)
        for row in np.flatnonzero(dones):
            # No bootstrapping, even on truncation: the score ends there, and so does the return.
            del infos[row]["terminal_observation"]
        # Paying only for the excess keeps values still while the price moves; the root evens out the markets.
        rewards = (rewards - self.price * (actions - self.budget)) / math.sqrt(self.price)
        return self.agent.inputs(obs).T, rewards, dones, infos


class Markets(VecEnvWrapper):
    """Markets of equal size, side by side."""

    def __init__(self, markets: list[Market]) -> None:
        width = markets[0].reset(0).shape[1]
        super().__init__(markets[0].env, spaces.Box(-np.inf, np.inf, (width,)))
        self.markets = markets
        self.num_envs *= len(markets)

    def reset(self) -> np.ndarray:
        return np.concatenate([each.reset(i / len(self.markets)) for i, each in enumerate(self.markets)])

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions.reshape(len(self.markets), -1)

    def step_wait(self) -> VecEnvStepReturn:
        inputs, rewards, dones, infos = zip(
            *map(Market.step, self.markets, self.actions, strict=True), strict=True
        )
        return np.concatenate(inputs), np.concatenate(rewards), np.concatenate(dones), sum(infos, [])  # noqa: RUF017


def training_cells(network: str) -> list[tuple[str, float]]:
    """A task's own network also gets one budget beyond either end."""
    if network == GENERAL:
        quick = (task for task in BUDGETS if task not in SLOW_FRAMES)
        return [(f"SenseGym/{task}", budget) for task in quick for budget in BUDGETS[task]]
    budgets = BUDGETS[network]
    return [(f"SenseGym/{network}", budget) for budget in (budgets[0] / 1.5, *budgets, budgets[-1] * 1.5)]


def train(network: str, settings: Settings) -> None:
    cells = training_cells(network)
    usual_frames = SLOW_FRAMES.get(network, FRAMES)
    frames = usual_frames if settings.frames is None else check_count("frames", settings.frames)
    envs = ENVS * usual_frames // FRAMES if settings.envs is None else check_count("envs", settings.envs)
    rows = math.ceil(envs / len(cells))
    markets = [Market(network, *cell, rows, settings.seed * len(cells) + i) for i, cell in enumerate(cells)]
    env = VecNormalize(Markets(markets), gamma=DISCOUNT)
    rollout = env.num_envs * ROLLOUT_STEPS
    # With hidden layers, the general policy takes on its few training tasks' quirks, and fails elsewhere.
    hidden = [] if network == GENERAL else [32, 32]
    torch.manual_seed(settings.seed)
    np.random.seed(settings.seed)  # noqa: NPY002 (it shuffles PPO's minibatches)
    model = PPO(
        "MlpPolicy",
        env,
        learning_rate=LinearSchedule(6e-3, 1e-4, 1),
        n_steps=ROLLOUT_STEPS,
        batch_size=rollout // 32,
        n_epochs=2,
        gamma=DISCOUNT,
        gae_lambda=0.8,
        ent_coef=0.01,
        policy_kwargs={"net_arch": {"pi": hidden, "vf": [32, 32]}, "activation_fn": torch.nn.ReLU},
        device="cpu",
    )
    actor: Any = model.policy.action_net
    actor.bias.data[1] = math.log(np.mean([budget for _, budget in cells]))
    start = time.process_time()
    model.learn(frames)
    seconds = time.process_time() - start
    weights = ModelScheduler(model).network() | {"trained_on": describe(markets[0].env.observation_space)}
    save_network(settings.out / f"{network}.npz", weights)
    print(f"{network}: {model.num_timesteps / seconds:,.0f} frames a second for {seconds:.0f} CPU seconds")


def main(settings: Settings) -> None:
    torch.set_num_threads(1)  # More are slower on a network this small.
    known = [*BUDGETS, GENERAL]
    networks = [check_choice("network", name, known) for name in settings.networks or known]
    paths = [settings.out / f"{network}.npz" for network in networks]
    arguments = {"frames": settings.frames, "envs": settings.envs, "seed": settings.seed}
    with claim_outputs(paths, arguments, settings.replace):
        for network in progress(networks, "Training"):
            train(network, settings)


if __name__ == "__main__":
    main(tyro.cli(Settings))
