import os
import subprocess
import sys
from collections import Counter, defaultdict
from enum import IntEnum
from pathlib import Path

import numpy as np
import pytest

import sensegym
from sensegym.scheduling.policy import FORMAT, VERSION
from sensegym.scheduling.running import Threshold
from sensegym.storage import read_archive, write_archive

torch = pytest.importorskip("torch")
nn = torch.nn

LEARNER = """
import gymnasium as gym, numpy as np, sensegym, torch

class Head(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner, self.squash = torch.nn.Linear(width, 1), torch.tanh
        self.register_buffer("scale", torch.rand(1), persistent=False)

    def forward(self, x):
        return self.squash(self.inner(x)) * self.scale

class Learner(sensegym.Scheduler):
    def __init__(self):
        self.body = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.ReLU()).eval()

    def fit(self, budget, data):
        self.heads = {"all": [Head(8), Head(8)]}

    def urgency(self, obs):
        with torch.no_grad():
            x = self.body(torch.tensor(np.hstack([obs["age"] / 9, obs["cue"]])))
            return sum(head(x) for head in self.heads["all"])[:, 0].numpy()

def play(policy):
    envs = gym.make_vec("SenseGym/Switch-Coast-v0", 8)
    obs, choices = envs.reset(seed=0)[0], ""
    for _ in range(60):
        chosen = policy(obs)
        choices += "".join(map(str, chosen.astype(int)))
        obs = envs.step(chosen)[0]
    print(choices, policy.scheduler.urgency(obs).tolist())

if __name__ == "__main__":
    torch.manual_seed(0)
    policy = sensegym.calibrate(Learner, "SenseGym/Switch-Coast-v0", 0.2, episodes=8)
    policy.save("policy.npz")
    play(policy)
"""


class Holder(sensegym.Scheduler):
    def __init__(self, held=None):
        self.held = held


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.npz"


def save(held, path):
    sensegym.Policy(Holder(held), Threshold(0)).save(path)


def through_a_file(held, path):
    save(held, path)
    return sensegym.load_policy(path, Holder).scheduler.held


def python(folder, *arguments):
    env = os.environ | {"PYTHONPATH": str(Path(sensegym.__file__).parents[1])}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_script_saves_its_networks_and_a_fresh_process_chooses_identically(tmp_path):
    (tmp_path / "learner.py").write_text(LEARNER)
    before = python(tmp_path, "learner.py")
    loading = "import sensegym, learner; learner.play(sensegym.load_policy('policy.npz', 'learner.py'))"
    assert set(before.split()[0]) == {"0", "1"}
    assert python(tmp_path, "-c", loading) == before


def test_a_policy_without_torch_loads_without_it(tmp_path):
    sensegym.calibrate("uniform", "Test/Process-v0", 0.1, episodes=1).save(tmp_path / "a")
    loading = "import sensegym, sys; sensegym.load_policy('a').save('b'); print('torch' in sys.modules)"
    assert python(tmp_path, "-c", loading) == "False\n"


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 3, 2),
        lambda: nn.GRU(4, 3).double(),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
        lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.LayerNorm(3), nn.Flatten()),
        lambda: nn.Linear(4, 2, bias=False).bfloat16(),
    ],
)
def test_torchs_own_layers_compute_the_same(make, path):
    module = make()
    inputs = torch.randn(5, 3, 4).to(next(module.parameters()).dtype)
    module(inputs)  # Moves any running statistics.
    loaded = through_a_file(module.eval(), path)
    assert repr(loaded) == repr(module)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(inputs), module(inputs), rtol=0, atol=0)


def test_sharing_modes_and_flags_survive(path):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3).eval()
    second.weight = first.weight
    second.bias.requires_grad_(False)
    first.family = [first, second]
    others = [torch.tensor(True), torch.zeros(0, 2), torch.tensor([1j]).conj(), torch.arange(6)[1::2]]
    held = {1: first, 2: second, "view": first.weight.detach().T, "others": others}
    loaded = through_a_file(held | {"kinds": (torch.half, torch.device("cpu"), first.weight.shape)}, path)
    assert loaded[1].weight is loaded[2].weight
    assert loaded[1].family == [loaded[1], loaded[2]]
    assert [(loaded[key].training, loaded[key].bias.requires_grad) for key in (1, 2)] == [(1, 1), (0, 0)]
    loaded[1].weight.data[0, 1] = 7
    assert loaded["view"][1, 0] == 7
    torch.testing.assert_close(loaded["others"], others, rtol=0, atol=0)
    assert loaded["kinds"] == (torch.half, torch.device("cpu"), torch.Size([3, 3]))


def altered(change):
    network = nn.Sequential(nn.Linear(2, 2))
    change(network[0])
    return network


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: altered(lambda layer: setattr(layer, "act", lambda x: x)), "'held.0.act'.*function"),
        (lambda: altered(lambda layer: layer.register_forward_hook(print)), "'held.0'.*hook"),
        (lambda: altered(nn.utils.parametrizations.spectral_norm), "'held.0'.*parametrized"),
        (lambda: torch.optim.SGD(nn.Linear(1, 1).parameters()), "'held'.*SGD"),
        (lambda: [torch.eye(2).to_sparse()], "'held.0'.*dense"),
        (lambda: torch.load, "'held'.*function"),
    ],
)
def test_what_cannot_be_saved_is_named(make, message, path):
    with pytest.raises(sensegym.SenseGymError, match=message) as caught:
        save(make(), path)
    assert "\n" not in str(caught.value)
    assert not path.exists()


def test_a_class_that_only_fitting_defines_is_refused_while_it_can_be_mended(path):
    class Inventor(sensegym.Scheduler):
        def fit(self, budget, data):
            class Net(nn.Module): ...

            self.net = Net()

    scheduler = Inventor()
    scheduler.fit(None, None)
    with pytest.raises(sensegym.SenseGymError, match="Net is defined in a method"):
        sensegym.Policy(scheduler, Threshold(0)).save(path)


@pytest.mark.parametrize("value", [defaultdict(float), Counter("ab"), IntEnum("Mode", "FAST").FAST])
def test_a_subclass_that_would_load_as_its_base_is_refused(value, path):
    with pytest.raises(sensegym.SenseGymError, match=f"its type is {type(value).__name__}"):
        save([value], path)


class Namesake(nn.Module): ...


def rewrite(path, kind, changes):
    save([nn.Linear(2, 2), torch.relu], path)
    content = read_archive(path, FORMAT, VERSION)
    for entry in content["torch"]:
        entry.update(changes if entry["kind"] == kind else {})
    write_archive(path, FORMAT, VERSION, content)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("module", {"home": "this", "name": "Absent"}, "class Absent of this: import"),
        ("module", {"home": "pathlib", "name": "Path"}, "class Path of pathlib"),
        ("module", {"home": "mine", "name": "Linear"}, "class Linear of mine"),
        ("module", {"home": "mine", "name": "Namesake"}, "class Namesake of mine"),
        ("constant", {"name": "torch.load"}, "damaged"),
        ("memory", {"bytes": np.zeros(4, np.uint8)}, "damaged"),
    ],
)
def test_a_file_cannot_name_anything_but_a_module_that_is_defined(kind, changes, message, path):
    rewrite(path, kind, changes)
    with pytest.raises(sensegym.SenseGymError, match=message):
        sensegym.load_policy(path, Holder)
    assert "this" not in sys.modules


def test_weights_from_an_absent_gpu_load_on_the_cpu(path):
    rewrite(path, "memory", {"device": "cuda:99"})
    assert sensegym.load_policy(path, Holder).scheduler.held[0].weight.device.type == "cpu"
