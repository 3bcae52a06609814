"""The cache of compiled kernels follows their source, and may be absent."""

import gc
import os
import pickle
import subprocess
import sys
from functools import cache

import numba
import numpy as np
import pytest

from sensegym.core.compiled import COMPILING, compiled, inlined, kernel
from sensegym.core.draws import uniform

FILES = {
    "__init__.py": "",
    "sizes.py": "import numpy as np\nOFFSET = 1\nTABLE = np.array([10])\nUNUSED = 0",
    "callee.py": "from sensegym.core.compiled import kernel\nfrom toy.sizes import OFFSET\n"
    "@kernel\ndef inner(x):\n    return x * 2 + OFFSET",
    "caller.py": "from sensegym.core.compiled import kernel\nfrom toy import sizes\n"
    "from toy.callee import inner\n@kernel\ndef outer(x):\n    return inner(x) + sizes.TABLE[0]",
}


@pytest.fixture
def package(tmp_path):
    (tmp_path / "toy").mkdir()
    for name, source in FILES.items():
        (tmp_path / "toy" / name).write_text(source)
    return tmp_path / "toy"


def call(package, **variables):
    """The kernel's value in a new process, and how often it was compiled there."""
    script = "from toy.caller import outer; print(outer(1), len(outer.stats.cache_misses))"
    command = [sys.executable, "-B", "-c", script]
    printed = subprocess.check_output(command, cwd=package.parent, env=os.environ | variables)
    return tuple(map(int, printed.split()))


def test_a_kernel_is_compiled_again_when_and_only_when_what_it_uses_changes(package):
    assert call(package) == (13, 1)
    for name, old, new, expected in [
        ("sizes.py", "UNUSED = 0", "UNUSED = 1", (13, 0)),
        ("callee.py", "x * 2", "x * 3", (14, 1)),
        ("sizes.py", "OFFSET = 1", "OFFSET = 2", (15, 1)),
        ("sizes.py", "[10]", "[20]", (25, 1)),
    ]:
        (package / name).write_text((package / name).read_text().replace(old, new))
        assert call(package) == expected


def test_a_kernel_runs_where_no_folder_is_writable(package):
    blocked = package / "__pycache__"
    blocked.touch()  # Unlike a permission, a file in the way stops root too.
    assert call(package, HOME=str(blocked), XDG_CACHE_HOME=str(blocked), NUMBA_CACHE_DIR="") == (13, 1)


def test_the_shipped_kernels_are_found_in_the_cache():
    script = """
import gc, gymnasium, numba, sensegym
env = gymnasium.make("SenseGym/PushT-Coast-v0")
env.reset(seed=0), env.step(1)
kernels = [each for each in gc.get_objects() if issubclass(type(each), numba.core.registry.CPUDispatcher)]
print(*(sum(len(each.stats[kind]) for each in kernels) for kind in (1, 2)))
"""
    _, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    hits, misses = map(int, second.split())
    assert hits > 0
    assert misses == 0


def test_compiling_is_announced_once_and_a_filled_cache_is_silent(package):
    script = (
        "import sys; from toy.caller import inner, outer; print('imported', file=sys.stderr); "
        "outer(1), inner(1), outer(0.5)"
    )
    runs = [
        subprocess.run([sys.executable, "-c", script], cwd=package.parent, capture_output=True, text=True)
        for _ in range(2)
    ]
    assert [(run.stdout, run.stderr.splitlines()) for run in runs] == [
        ("", ["imported", COMPILING]),
        ("", ["imported"]),
    ]


@pytest.mark.parametrize(
    "start",
    [
        "[subprocess.run([sys.executable, '-c', each]) for each in calls]",
        "joblib.Parallel(2)(joblib.delayed(exec)(each) for each in calls)",
    ],
    ids=["children", "workers"],
)
def test_a_command_announces_compiling_once_for_all_of_its_processes(start, package):
    script = f"""
import subprocess, sys, joblib
from sensegym.cli import main
calls = [f"from toy.callee import inner; inner({{x}})" for x in (1, 0.5)]
main.tyro.extras.subcommand_cli_from_dict = lambda *_, **__: {start}
main.main([])
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=package.parent, capture_output=True, text=True)
    assert run.stderr.splitlines() == [COMPILING]


def uncached(function):
    """With source in no file, there is no cache to load it from."""
    function.__code__ = function.__code__.replace(co_filename="<test>")
    return function


def test_a_callee_is_typed_once_for_all_constants_and_takes_keywords_and_defaults():
    @inlined
    def shifted(x, by=1.0):
        return x + by

    @kernel
    def scaled(x, factor):
        return shifted(x) * factor + shifted(x, by=0.5)

    @compiled
    def doubled(values):
        return 2 * values

    @compiled
    @uncached
    def caller(values):
        return scaled(values[0], 2) + scaled(values[1], 3) + doubled(values).sum()

    assert caller(np.array([1.0, 2.0])) == 5.5 + 11.5 + 6
    assert len(scaled._subroutine.signatures) == 1
    assert scaled.signatures == []
    assert (scaled(1.0, 2), shifted(1)) == (5.5, 2)


def test_a_users_own_numba_code_can_call_the_draws():
    assert numba.njit(lambda seed: uniform(seed, 3, 4))(5) == uniform(5, 3, 4)


@pytest.mark.parametrize("collecting", [True, False])
def test_the_garbage_collector_is_left_as_found_even_by_a_failure(collecting):
    try:
        (gc.enable if collecting else gc.disable)()
        with pytest.raises(numba.TypingError):
            kernel(uncached(lambda x: x.missing))(1)
        assert gc.isenabled() == collecting
    finally:
        gc.enable()


ROLLOUT_SCRIPT = """
import pickle, sys, numba
numba.__version__ = sys.argv[1]
import gymnasium, sensegym
transitions = []
for task in sys.argv[2:]:
    envs = gymnasium.make_vec(f"SenseGym/{task}-Coast-v0", 3)
    envs.reset(seed=1), envs.action_space.seed(0)
    transitions += [envs.step(envs.action_space.sample()) for _ in range(30)]
pickle.dump((transitions, "sensegym.core.numba_internals" in sys.modules), sys.stdout.buffer)
"""


@cache
def run_rollouts(numba_version, disable_jit, tasks):
    """The transitions, whether numba's internals were imported, and stderr."""
    command = [sys.executable, "-c", ROLLOUT_SCRIPT, numba_version, *tasks]
    variables = os.environ | {"NUMBA_DISABLE_JIT": str(int(disable_jit))}
    run = subprocess.run(command, env=variables, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    return *pickle.loads(run.stdout), run.stderr.decode()


@pytest.mark.parametrize(("numba_version", "disable_jit"), [("9.0.0", False), (numba.__version__, True)])
def test_the_fallback_gives_the_same_bits_without_numbas_internals(numba_version, disable_jit):
    tasks = "PushT", "Switch", "HazardTrack"
    expected, imported_internals, _ = run_rollouts(numba.__version__, False, tasks)
    assert imported_internals
    transitions, imported_internals, stderr = run_rollouts(numba_version, disable_jit, tasks)
    assert not imported_internals
    np.testing.assert_equal(transitions, expected)
    assert ("not tested with numba 9.0.0" in stderr) == (not disable_jit)
    assert "Warning" not in stderr
