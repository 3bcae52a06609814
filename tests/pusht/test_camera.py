import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensegym import SenseGymError
from sensegym.pusht.camera import frames
from sensegym.worldmodel.corpus import record_corpus


def test_frames_are_gym_pushts_under_pygame():
    """The file holds gym-pusht 0.1.8's own frames under pygame 2.6.1, which `frames` reproduces."""
    recorded = np.load(Path(__file__).with_name("pygame_frames.npz"))
    gaps = np.abs(frames(recorded["play_states"]).astype(int) - recorded["play_frames"])
    assert gaps.mean() < 0.06
    assert (gaps.max(axis=3) > 30).sum() < 5 * len(gaps)
    gaps = np.abs(frames(recorded["edge_states"]).astype(int) - recorded["edge_frames"])
    assert gaps.mean(axis=(1, 2, 3)).max() < 0.06


def test_frames_under_pygame_ce_differ_less_than_by_a_shift_of_one_arena_pixel():
    """pygame-ce rasterises thick slanted lines differently. An arena pixel is a fifth of a frame's."""
    corpus = record_corpus(range(2), 100)
    states = np.dstack([corpus["agent_pos"], corpus["block_pose"]]).reshape(-1, 5)
    expected = corpus["pixels"].reshape(-1, 96, 96, 3).astype(int)
    gap = np.abs(frames(states) - expected).mean()
    assert gap < 0.1
    for shift in np.vstack([np.eye(5)[:4], -np.eye(5)[:4]]):
        assert gap < np.abs(frames(states + shift) - expected).mean()


@given(
    st.lists(st.lists(st.floats(-600, 1100) | st.floats(-1e300, 1e300), min_size=5, max_size=5), min_size=1)
)
def test_a_frame_depends_on_its_own_state_alone(states):
    assert np.array_equal(frames(states)[-1], frames(states[-1:])[0])


def test_bad_states_are_named():
    assert frames(np.empty((0, 5))).shape == (0, 96, 96, 3)
    for states, message in [(np.zeros(5), "shape"), ([[np.nan] * 5], "finite"), ([["a"] * 5], "numbers")]:
        with pytest.raises(SenseGymError, match=message):
            frames(states)


def test_it_needs_neither_opencv_nor_pygame():
    script = (
        "import sys; from sensegym.pusht.camera import frames; frames([[1, 2, 3, 4, 5]]);"
        "assert not {'cv2', 'pygame'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
