"""Train with Stable-Baselines3 on the native batches, and score what it learns."""

import lazy_loader

from sensegym.errors import import_extra

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in ("ModelScheduler", "make_vec_env"):  # Scoring an exported network needs no torch.
        import_extra("stable_baselines3", "learn")
    return _load(name)
