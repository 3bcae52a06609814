import ast
import re
import subprocess
import sys

import cloudpickle
import joblib
import pytest

import sensegym
from docs._scripts.reference import listed_names
from sensegym.cli.main import main
from sensegym.scheduling import registry
from sensegym.scheduling.mixture import MixtureScheduler

SOURCE = """
import sensegym

@sensegym.register_scheduler("mine")
class Mine(sensegym.Scheduler):
    version = {}
"""


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    for name in registry.shipped_schedulers():
        registry.named_class(name)
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))


def test_every_shipped_file_registers_its_own_name_and_has_a_summary():
    for name in registry.shipped_schedulers():
        scheduler = sensegym.make_scheduler(name)
        assert registry.scheduler_name(scheduler) == name
        assert registry.scheduler_summary(name) == scheduler.__doc__.splitlines()[0]


def test_an_edited_file_is_read_again(tmp_path):
    path = tmp_path / "mine.py"
    for version in (1, 2):
        path.write_text(SOURCE.format(version))
        assert sensegym.make_scheduler(path).version == sensegym.make_scheduler("mine").version == version
    assert "mine" in sensegym.list_schedulers()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (SOURCE.format(1).replace("mine", "uniform"), "'uniform' is already taken"),
        ("import numpy", "exactly one"),
        (SOURCE.format(1).replace('("mine")', ""), "needs a printable name"),
        (SOURCE.format(1).replace("(sensegym.Scheduler)", ""), "subclass"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, source, cause):
    (tmp_path / "faulty.py").write_text(source)
    with pytest.raises(sensegym.SenseGymError, match=cause) as raised:
        sensegym.make_scheduler(tmp_path / "faulty.py")
    assert raised.match("faulty.py")


@pytest.mark.parametrize(
    ("source", "error_type"), [("\ndef broken(:", SyntaxError), ("\n1 / 0", ZeroDivisionError)]
)
def test_a_failed_import_keeps_its_type_and_is_one_line_in_a_command(tmp_path, source, error_type):
    path = tmp_path / "faulty.py"
    path.write_text(source)
    with pytest.raises(error_type, match=r"while importing .*faulty\.py"):
        sensegym.make_scheduler(path)
    with pytest.raises(SystemExit, match=rf"^sensegym: faulty.py:2 raised {error_type.__name__}: [^\n]*$"):
        main(["bench", "--env", str(path), "--out", str(tmp_path)])


def test_importing_sensegym_installs_no_import_hook():
    assert not [finder for finder in sys.meta_path if finder.__module__.startswith("sensegym")]


def test_an_unknown_setting_is_named():
    with pytest.raises(sensegym.SenseGymError, match="alfa"):
        sensegym.make_scheduler("conformal", alfa=0.1)


@pytest.mark.parametrize("name", registry.shipped_schedulers())
def test_a_shipped_scheduler_imports_documented_names_only(name):
    listed = {each.rpartition(".")[2] for each in listed_names()}
    documented = listed | set(re.findall(r"`(\w+)`", MixtureScheduler.__doc__))
    for node in ast.walk(ast.parse(registry.SHIPPED[name].read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sensegym"):
            assert node.module in ("sensegym.toolkit", "sensegym.scheduling.mixture")
            assert [alias.name for alias in node.names if alias.name not in documented] == []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("sensegym", "data"):
            assert not node.attr.startswith("_")


def _beside(folder, gain):
    folder.mkdir()
    (folder / "sensing_gains.py").write_text(f"GAIN = {gain}")
    (folder / "my.clock.py").write_text(
        "import sensegym\nfrom sensing_gains import GAIN\nclass Geared(sensegym.Scheduler):\n"
        "    def urgency(self, obs): return obs['age'][:, 0] * (GAIN + obs['cue'][:, 0])"
    )
    return folder / "my.clock.py"


def test_policies_cross_processes(tmp_path):
    task, few = "SenseGym/Switch-Coast-v0", {"episodes": 16}
    own = _beside(tmp_path / "é @ v1.0", 0.3)
    policies = [sensegym.calibrate(each, task, 0.1, **few) for each in ("conformal", "mb-eig", own)]
    here = [sensegym.evaluate(policy, task, **few) for policy in policies]
    assert type(policies[0].scheduler).__module__ == "sensegym.bundled.baselines.conformal"
    score = joblib.delayed(sensegym.evaluate)
    assert joblib.Parallel(2)(score(policy, task, **few) for policy in policies) == here
    script = (
        "import pickle, sys; policies = pickle.load(sys.stdin.buffer); import sensegym; "
        f"print([sensegym.evaluate(policy, {task!r}, **{few}).icv for policy in policies])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=cloudpickle.dumps(policies))
    assert ast.literal_eval(printed.decode()) == [result.icv for result in here]
    with pytest.raises(sensegym.SenseGymError, match=r"'sensing_gains' beside .* is hidden"):
        sensegym.make_scheduler(_beside(tmp_path / "other", 0.5))


def test_an_undecorated_shipped_class_takes_its_file_name(tmp_path, monkeypatch, capsys):
    files = {"plain": 'import sensegym\nclass P(sensegym.Scheduler):\n    """Plain words."""', "empty": ""}
    for name, source in files.items():
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setitem(registry.SHIPPED, name, tmp_path / f"{name}.py")
    main(["list"])
    assert "Plain words." in capsys.readouterr().out
    assert registry.scheduler_name(sensegym.make_scheduler("plain")) == "plain"
