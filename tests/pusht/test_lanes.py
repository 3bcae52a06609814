import platform

import numba
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sensegym.pusht import lanes
from sensegym.pusht.scene import SCENE
from sensegym.pusht.simulator import Simulator


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, lanes.LANES), st.sampled_from([15, 60, 400]), st.booleans())
@example(0, lanes.LANES, 15, True)
@example(0, lanes.LANES, 400, False)
def test_lanes_leave_every_bit_as_single_tables_do(seed, rows, spread, hidden):
    """Gentle pushes stay in the lanes. Inner corners, walls and hard blows leave them midway."""
    generator, single, scenes = np.random.default_rng(seed), Simulator(rows), np.zeros(rows, SCENE)
    single.reset(
        generator.uniform(0, (512, 512, 512, 512, 7), (rows, 5)), generator.normal((0, 45), 15, (rows, 2))
    )
    own, other = ("truth", "model") if hidden else ("model", "truth")
    scenes[own] = single.blocks
    for _ in range(40):
        targets = single.states[:, 2:4] + generator.normal(0, spread, (rows, 2))
        scenes["pusher"] = single.pushers
        scenes["pusher"]["target_x"], scenes["pusher"]["target_y"] = targets.T
        lanes.advance_blocks(scenes, generator.permutation(rows), np.bool_(hidden))
        single.step(targets)
        assert np.array_equal(scenes[own], single.blocks)
    assert not scenes[other]["clock"].any()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="LLVM weighs each processor anew")
def test_the_plain_substep_is_vectorised():
    """A small edit can stop that, and halve the speed with no other sign."""

    @numba.njit(error_model="numpy")
    def substeps(record, width):
        for index in range(width):
            lanes._plain_substep(lanes.get_lane(record, index), 0)

    substeps(np.zeros(1, lanes.LANE)[0], lanes.VECTOR)
    assert "llvm.sqrt.v" in substeps.inspect_llvm(substeps.signatures[0])
