"""The cost of measuring a chunking policy: python eval/speed/chunks.py"""

import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch

import sensegym
from sensegym.cli.output import emit
from sensegym.report.tables import Table

ENV_COUNT, ROUND_COUNT = 64, 5
CHUNK_LENGTH, HORIZON, DELAY = 32, 8, 4
DENOISING_STEPS = 10
CASES = [("Pendulum-v1", 64), ("Pendulum-v1", 512), ("Reacher-v5", 64), ("Reacher-v5", 512)]
HORIZONS, DELAYS, EPISODES = [2, 4, 6, 8, 12, 16, 20, 24], [0, 2, 4], 1000


class FlowPolicy(torch.nn.Module):
    """An untrained flow-matching policy with three hidden layers."""

    def __init__(self, observation_size: int, action_size: int, width: int) -> None:
        super().__init__()
        self.chunk_size = CHUNK_LENGTH * action_size
        sizes = [observation_size + self.chunk_size, width, width, width]
        hidden = [part for size in sizes[:-1] for part in (torch.nn.Linear(size, width), torch.nn.SiLU())]
        self.velocity = torch.nn.Sequential(*hidden, torch.nn.Linear(width, self.chunk_size))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        chunks = torch.randn(len(observations), self.chunk_size)
        for _ in range(DENOISING_STEPS):
            chunks = chunks + self.velocity(torch.cat([observations, chunks], 1)) / DENOISING_STEPS
        return chunks.view(len(observations), CHUNK_LENGTH, -1).tanh()


def play_bare(envs: gym.vector.VectorEnv, policy: FlowPolicy, step_count: int) -> None:
    observations, _ = envs.reset(seed=0)
    timeline = np.zeros((step_count + CHUNK_LENGTH, *(envs.action_space.shape or ())), np.float32)
    for step in range(step_count):
        if step % HORIZON == 0:
            with torch.no_grad():
                chunks = policy(torch.as_tensor(observations, dtype=torch.float32)).numpy()
            start = DELAY if step else 0
            timeline[step + start : step + CHUNK_LENGTH] = chunks.swapaxes(0, 1)[start:]
        observations = envs.step(timeline[step])[0]


def measure_cpu_seconds(*runs: Callable[[], object]) -> np.ndarray:
    """The least CPU time of each run, taken in turns."""
    seconds = np.zeros((ROUND_COUNT, len(runs)))
    for round_index, run_index in np.ndindex(seconds.shape):
        start = time.process_time()
        runs[run_index]()
        seconds[round_index, run_index] = time.process_time() - start
    return seconds.min(axis=0)


def compare_with_bare_loop(env_id: str, width: int) -> list[object]:
    envs = gym.make_vec(env_id, ENV_COUNT, "sync")
    sizes = gym.spaces.flatdim(envs.single_observation_space), gym.spaces.flatdim(envs.single_action_space)
    policy, step_count = FlowPolicy(*sizes, width).eval(), gym.spec(env_id).max_episode_steps or 0
    task_envs = gym.make_vec(sensegym.make_chunk_task(env_id, policy, DELAY), ENV_COUNT)

    def play_task() -> None:
        task_envs.reset(seed=0)
        for step in range(1, step_count + 1):
            task_envs.step(np.full(ENV_COUNT, step % HORIZON == 0))

    bare_seconds, task_seconds = measure_cpu_seconds(lambda: play_bare(envs, policy, step_count), play_task)
    return [
        env_id,
        width,
        f"{ENV_COUNT * step_count / bare_seconds:,.0f}",
        f"{task_seconds / bare_seconds:.2f}",
    ]


def time_shipped_sweep() -> str:
    task = "SenseGym/PushTChunks-Coast-v0"
    sensegym.sweep_horizons(task, horizons=[8], episodes=2)  # Compiles.
    start = time.perf_counter()
    sensegym.sweep_horizons(task, horizons=HORIZONS, delays=DELAYS, episodes=EPISODES, workers=2)
    seconds = time.perf_counter() - start
    return f"{len(HORIZONS)} x {len(DELAYS)} cells, {EPISODES} episodes, 2 workers: {seconds:.0f} s"


if __name__ == "__main__":
    torch.set_num_threads(1)
    headers = ["env", "policy width", "bare steps a CPU second", "make_chunk_task, times bare"]
    emit(False, None, Table(f"{ENV_COUNT} envs", headers, [compare_with_bare_loop(*case) for case in CASES]))
    print(time_shipped_sweep())
