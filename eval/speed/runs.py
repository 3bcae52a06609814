"""Seconds for cold starts, commands and `evaluate`, and their growth with size: python eval/speed/runs.py"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sensegym
from sensegym.cli.output import emit
from sensegym.evaluation.protocol import load_protocol
from sensegym.evaluation.sweep_certificates import task_label
from sensegym.report.tables import Table

PUSHT = "SenseGym/PushT-Coast-v0"
EPISODES, SLOW_EPISODES = 2000, 100
README = Path(__file__).parents[2] / "README.md"
FIRST_STEP = f"import gymnasium as gym, sensegym; env = gym.make({PUSHT!r}); env.reset(); env.step(0)"
PROGRAMS = {
    "import gymnasium": "import gymnasium",
    "import sensegym": "import sensegym",
    "the first Push-T step": FIRST_STEP,
}
COMMANDS = (
    "--help",
    "list",
    "evaluate uniform --budget 0.1",
    "watch uniform",
    "leaderboard",
    "audit",
    "bench",
)


def cold(*arguments: str, repeats: int = 1, compiling: bool = False) -> list[str]:
    """The best wall time of a new Python process, and its peak memory in MB."""
    seconds = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            variables = os.environ | ({"NUMBA_CACHE_DIR": folder} if compiling else {})
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=folder, env=variables, stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds.append(time.perf_counter() - start)
        if status:
            raise RuntimeError(f"{arguments} failed")
    return [f"{min(seconds):.2f}", f"{usage.ru_maxrss / 1024:.0f}"]


def time_processes() -> None:
    rows = [[name, *cold("-c", code, repeats=5)] for name, code in PROGRAMS.items()]
    example = README.read_text("utf-8").split("```python")[1].split("```")[0]
    rows.append(["the README's example", *cold("-c", example, repeats=3)])
    rows.append(["the same, compiling", *cold("-c", example, repeats=3, compiling=True)])
    for index, command in enumerate(COMMANDS):
        rows.append(
            [f"sensegym {command}", *cold("-m", "sensegym", *command.split(), repeats=3 if index < 4 else 1)]
        )
    for episodes in (10_000, 100_000):
        command = f"evaluate conformal --budget 0.1 --episodes {episodes}"
        rows.append([f"sensegym {command}", *cold("-m", "sensegym", *command.split())])
    emit(False, None, Table("In a new process", ["what", "seconds", "peak MB"], rows))


def time_evaluate() -> None:
    protocol = load_protocol()
    episodes = {task: SLOW_EPISODES if task in protocol.slow else EPISODES for task in protocol.tasks}

    def seconds(name: str, task: str) -> str:
        budget = protocol.middle(task).budget
        sensegym.evaluate(name, task, budget, episodes=4)
        start = time.perf_counter()
        sensegym.evaluate(name, task, budget, episodes=episodes[task], seed=1)
        return f"{time.perf_counter() - start:.1f}"

    rows = [[name, *(seconds(name, task) for task in episodes)] for name in sensegym.list_schedulers()]
    headers = [f"{task_label(task)}, {count}" for task, count in episodes.items()]
    emit(
        False, None, Table("Seconds for evaluate on so many episodes, fitting included", ["", *headers], rows)
    )


if __name__ == "__main__":
    time_processes()
    time_evaluate()
