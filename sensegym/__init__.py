"""Gymnasium environments that charge for every observation. Importing this registers their ids."""

import lazy_loader

from sensegym import tasks as tasks

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # They are in __init__.pyi.
