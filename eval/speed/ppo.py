"""Frames a second of one PPO training, on the native batch and on gym-pusht: python eval/speed/ppo.py"""

import time
from collections.abc import Callable

import torch
from stable_baselines3 import PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sensegym.cli.output import emit
from sensegym.pusht.real import import_gym_pusht
from sensegym.report.tables import Table
from sensegym.sb3 import make_vec_env

PUSHT = "SenseGym/PushT-Coast-v0"
ENVS, ROLLOUT_STEPS = 256, 64
SECONDS = 5.0

DOORS: dict[str, Callable[[], VecEnv]] = {
    "gym-pusht, DummyVecEnv": lambda: env_util.make_vec_env("gym_pusht/PushT-v0", ENVS),
    "PushT-Coast, DummyVecEnv": lambda: env_util.make_vec_env(PUSHT, ENVS),
    "PushT-Coast, sensegym.sb3": lambda: make_vec_env(PUSHT, ENVS),
}


def frames_a_second(env: VecEnv) -> float:
    """Whole rounds of rollout and update, with the settings of the PPO example in docs/guides/learning.md."""
    policy = "MlpPolicy" if env.observation_space.shape else "MultiInputPolicy"
    settings = {"n_steps": ROLLOUT_STEPS, "batch_size": 2048, "n_epochs": 3, "device": "cpu", "seed": 0}
    model = PPO(policy, VecNormalize(env), **settings)  # type: ignore[arg-type]
    model.learn(0)  # Resets the envs, and loads what is compiled.
    start = time.process_time()
    while (elapsed := time.process_time() - start) < SECONDS:
        model.learn(ENVS * ROLLOUT_STEPS, reset_num_timesteps=False)
    return model.num_timesteps / elapsed


def main() -> None:
    import_gym_pusht()
    torch.set_num_threads(1)
    rates = [frames_a_second(make_env()) for make_env in DOORS.values()]
    rows = [[door, f"{rate:,.0f}", f"{rate / rates[0]:.1f}"] for door, rate in zip(DOORS, rates, strict=True)]
    emit(False, None, Table("PPO on one core", ["env", "frames a CPU second", "times gym-pusht"], rows))


if __name__ == "__main__":
    main()
