"""How the shipped models are made. Everything here needs the `learn` extra."""

from sensegym.errors import import_extra

import_extra("torch", "learn")
