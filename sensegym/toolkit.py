"""The parts that the shipped schedulers are built from, for yours too."""

from sensegym.core.network import Network, forward
from sensegym.core.records import Intervals, Recording
from sensegym.errors import check_count, check_level, check_positive, check_range
from sensegym.evaluation.scoring import VALIDITY_LINE
from sensegym.pusht.features import PushingFeatures
from sensegym.pusht.filtering import PushingFilter
from sensegym.pusht.geometry import CENTRE, rotate
from sensegym.sb3.network import has_keys, load_network, select
from sensegym.scheduling.online import AdaptiveDeadlines, longest_deadline
from sensegym.scheduling.parts.features import EXACT_FEATURES, Features, input_choices
from sensegym.scheduling.parts.memory import RecurrentRunner, forward_episodes
from sensegym.scheduling.parts.signals import (
    DeliveryQueue,
    FreeResidualHistory,
    pair_residuals,
    record_windows,
)
from sensegym.scheduling.parts.spectrum import LARGEST_ERROR, audit_recording
from sensegym.scheduling.parts.stopping import ALREADY, FIRST, Steps, crossing
from sensegym.scheduling.parts.switch_model import SwitchModel, union_deadline, variance_path
from sensegym.scheduling.parts.training import BATCH, Trainer, add_memory, new_network, trained
from sensegym.stats.certificates import DEFAULT_ALPHA, conformal_risk, quantile_edges
from sensegym.storage import read_archive, write_archive

__all__ = [
    "ALREADY",
    "BATCH",
    "CENTRE",
    "DEFAULT_ALPHA",
    "EXACT_FEATURES",
    "FIRST",
    "LARGEST_ERROR",
    "VALIDITY_LINE",
    "AdaptiveDeadlines",
    "DeliveryQueue",
    "Features",
    "FreeResidualHistory",
    "Intervals",
    "Network",
    "PushingFeatures",
    "PushingFilter",
    "Recording",
    "RecurrentRunner",
    "Steps",
    "SwitchModel",
    "Trainer",
    "add_memory",
    "audit_recording",
    "check_count",
    "check_level",
    "check_positive",
    "check_range",
    "conformal_risk",
    "crossing",
    "forward",
    "forward_episodes",
    "has_keys",
    "input_choices",
    "load_network",
    "longest_deadline",
    "new_network",
    "pair_residuals",
    "quantile_edges",
    "read_archive",
    "record_windows",
    "rotate",
    "select",
    "trained",
    "union_deadline",
    "variance_path",
    "write_archive",
]
