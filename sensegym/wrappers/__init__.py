"""Paid sensing for any Gymnasium env."""

from sensegym.wrappers import vector
from sensegym.wrappers.budget import SensingBudget
from sensegym.wrappers.chunked import Chunked
from sensegym.wrappers.coast import Coast, RecordTotals
from sensegym.wrappers.lerobot import LeRobotPolicy
from sensegym.wrappers.partial_action import WithController, WithScheduler

__all__ = [
    "Chunked",
    "Coast",
    "LeRobotPolicy",
    "RecordTotals",
    "SensingBudget",
    "WithController",
    "WithScheduler",
    "vector",
]
