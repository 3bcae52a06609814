import pytest

from sensegym.core.global_generators import seed_global_generators

torch = pytest.importorskip("torch")


def test_the_mps_generator_is_seeded_and_restored(monkeypatch):
    """A CPU generator stands in for the device's."""
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    state = generator.get_state()
    with seed_global_generators(7):
        assert generator.initial_seed() == 7
    assert torch.equal(generator.get_state(), state)
