import numpy as np
import pytest
from gymnasium import spaces

from sensegym.errors import SenseGymError
from sensegym.models.layout import flatten
from sensegym.wrappers.chunk_policy import ChunkPolicy

WHOLE = [
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([[2, 5], [3, 4]], start=[[0, -2], [1, 0]]),
    spaces.MultiBinary((2, 3)),
    spaces.Box(-3, 2, (2,), np.int16),
]


@pytest.mark.parametrize("space", WHOLE, ids=str)
def test_a_batch_is_flattened_as_gymnasium_flattens_each_row(space):
    space.seed(0)
    rows = np.array([space.sample() for _ in range(30)])
    assert np.array_equal(flatten(space, rows), [spaces.flatten(space, row) for row in rows])


@pytest.mark.parametrize("space", WHOLE, ids=str)
def test_a_chunk_is_refused_exactly_where_the_space_refuses_an_action(space):
    space.seed(0)
    for value in range(-5, 7):
        chunk = np.array([space.sample() for _ in range(5)])
        chunk.flat[-1] = value
        policy = ChunkPolicy(lambda observation: observation, space, history=None, batched=False)
        if space.contains(chunk[-1]):
            assert np.array_equal(policy(chunk[np.newaxis], None, 0)[0, 0], chunk)
        else:
            with pytest.raises(SenseGymError, match="must be in"):
                policy(chunk[np.newaxis], None, 0)
