import numpy as np

from sensegym.core.seeds import Split, episode_seeds
from sensegym.vnjepa.__main__ import get_shipped_test_seed
from sensegym.vnjepa.shipped import TRACED, load_model, load_shard, load_tosses
from sensegym.vnjepa.simulation import simulate_tosses
from sensegym.vnjepa.tracing import RESOLUTION, trace


def test_the_shipped_seed_gives_the_start_of_the_shipped_test_shard():
    tosses = simulate_tosses(episode_seeds(get_shipped_test_seed(), Split.TEST, 3))
    np.testing.assert_allclose(tosses.poses, load_tosses(Split.TEST).poses[: len(tosses.poses)], atol=0.01)
    for checkpoint in TRACED:
        errors = trace(load_model(checkpoint), tosses).errors
        assert np.abs(errors - load_shard(checkpoint, Split.TEST).errors[: len(errors)]).mean() < RESOLUTION
