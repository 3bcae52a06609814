"""A task that a script registers, under its `__main__` guard, works in any worker that gets its spec."""

import subprocess
import sys

SCRIPT = """
import gymnasium as gym, joblib, numpy as np, sensegym

ID = "Mine/Short-v0"

def length(env):
    env.reset(seed=0)
    return next(step for step in range(1, 100) if any(env.step(0)[2:4]))

def register(steps):
    from sensegym.tasks.switch import Switch

    class Short(Switch):
        def __init__(self, num_envs):
            super().__init__(num_envs, episode_steps=steps)

    sensegym.register_task(ID, Short, cost=0.25)

def in_joblib(function):
    return joblib.Parallel(2)([joblib.delayed(function)()])[0]

if __name__ == "__main__":
    in_joblib(int)  # These workers are older than the task.
    register(20)
    expected = length(gym.make(ID))
    spawn = {"vectorization_mode": "async", "vector_kwargs": {"context": "spawn"}}
    envs = gym.make_vec(ID, 1, **spawn)
    assert envs.get_attr("spec")[0].kwargs["cost"] == 0.25
    envs.reset(seed=0)
    assert next(step for step in range(1, 100) if np.any(envs.step([0])[2:4])) == expected
    envs.close()

    spec = gym.spec(ID)
    result = in_joblib(lambda: sensegym.evaluate("uniform", spec, 0.2, episodes=8))
    assert result == sensegym.evaluate("uniform", ID, 0.2, episodes=8)
    register(30)  # As a notebook's cell that is run again.
    spec = gym.spec(ID)
    assert in_joblib(lambda: length(gym.make(spec))) == expected + 10

    from stable_baselines3.common.vec_env import SubprocVecEnv

    envs = SubprocVecEnv([lambda: gym.make(spec)])
    envs.reset()
    assert next(step for step in range(1, 100) if envs.step([0])[2][0]) == expected + 10
    envs.close()
"""


def test_a_task_of_the_main_script_reaches_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
