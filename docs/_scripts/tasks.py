"""The reference's entry for each shipped task, with a picture that the task draws itself."""

import io
import pkgutil
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

import sensegym
from docs._scripts.docstrings import description, settings_table, table
from docs._scripts.reference import source_link
from sensegym.core.registry import TASKS
from sensegym.core.world import SCALAR_KEYS
from sensegym.evaluation.protocol import load_protocol

SEED = 101
STEPS = 35
PERIOD = 12  # So that the picture shows a belief late in a coast.


def shipped_tasks() -> dict[str, Any]:
    """What builds each one's world."""
    worlds = {id: task.world for id, task in TASKS.items() if id.startswith("SenseGym/")}
    return {id: pkgutil.resolve_name(str(world)) for id, world in worlds.items()}


def _short(id: str) -> str:
    return id.removeprefix("SenseGym/")


def _make(id: str) -> gym.Env:
    if id != "SenseGym/Trace-Coast-v0":
        return gym.make(id, render_mode="rgb_array")
    traces = sensegym.record_traces("hold", "Pendulum-v1", tolerance=2.0, episodes=5, seed=SEED)
    return gym.make(id, render_mode="rgb_array", path=traces)


def _picture(env: gym.Env) -> bytes:
    """A PNG from the first steps of an episode. Where the agent acts too, it acts at random."""
    env.reset(seed=SEED)
    env.action_space.seed(SEED)
    for step in range(1, STEPS + 1):
        only_senses = isinstance(env.action_space, gym.spaces.Discrete)
        if any(env.step(int(step % PERIOD == 0) if only_senses else env.action_space.sample())[2:4]):
            break
    png = io.BytesIO()
    Image.fromarray(np.asarray(env.render())).save(png, "PNG")
    return png.getvalue()


def _facts(id: str, env: Any) -> str:
    budgets = ", ".join(f"{cell.budget:g}" for cell in load_protocol().cells if cell.env == id)
    spaces = env.observation_space.spaces
    keys = [f"`{key}` {space.shape}" for key, space in spaces.items() if key not in SCALAR_KEYS]
    rows = [
        ("Ranked", f"Yes, at budgets {budgets}" if budgets else "No"),
        ("Steps", str(env.unwrapped.sensing.world.episode_steps or "Varies")),
        ("Action", f"`{env.action_space}`"),
        ("Observation", ", ".join([*keys, *(f"`{key}`" for key in SCALAR_KEYS if key in spaces)])),
    ]
    return table(["Id", f"`{id}`"], rows)


def tasks(pictures: dict[str, bytes]) -> Iterator[str]:
    """Their pictures are put into `pictures`, by path from the page."""
    ranked = load_protocol().tasks
    rows = [
        (f"[{_short(id)}](#{_short(id).lower()})", TASKS[id].summary, "Yes" if id in ranked else "No")
        for id in shipped_tasks()
    ]
    yield table(["Task", "What", "Ranked"], rows)
    for id, world in shipped_tasks().items():
        path = f"tasks/{_short(id)}.png"
        with _make(id) as env:
            pictures[path] = _picture(env)
            yield from (f"## {_short(id)}", f"![{TASKS[id].summary}]({path})", description(world))
            yield from (_facts(id, env), settings_table(world), source_link(world))
