# The public names. Each is imported on first use.
from . import sb3 as sb3, tasks as tasks, wrappers as wrappers
from .auditing.audit import audit as audit
from .certification.certificate import Certificate as Certificate
from .certification.certify import certify as certify
from .certification.files import load_clock as load_clock
from .core.registry import list_tasks as list_tasks, register_task as register_task
from .core.world import Observation as Observation, World as World
from .errors import NoCertificateError as NoCertificateError, SenseGymError as SenseGymError
from .evaluation.check import check_scheduler as check_scheduler
from .evaluation.compare import Comparison as Comparison, compare as compare
from .evaluation.evaluate import calibrate as calibrate, evaluate as evaluate
from .scheduling.scheduler import FittingData as FittingData
from .evaluation.scoring import Result as Result
from .models.model import Ensemble as Ensemble
from .scheduling.clock import Clock as Clock
from .scheduling.online import OnlineClock as OnlineClock
from .scheduling.parts.rehearsal import Rehearsal as Rehearsal
from .scheduling.policy import Policy as Policy, load_policy as load_policy
from .scheduling.registry import (
    list_schedulers as list_schedulers,
    make_scheduler as make_scheduler,
    register_scheduler as register_scheduler,
)
from .scheduling.scheduler import CertifiedClock as CertifiedClock, Scheduler as Scheduler
from .traces.format import Traces as Traces, load_traces as load_traces
from .traces.recording import record_traces as record_traces

__version__: str
from .scheduling.deployment import PolicyClock as PolicyClock, SensingClock as SensingClock
from .wrappers.chunk_task import make_chunk_task as make_chunk_task
from .wrappers.task import make_task as make_task
from .evaluation.horizon_table import HorizonSweep as HorizonSweep
from .evaluation.horizons import sweep_horizons as sweep_horizons
from .evaluation.sweep import sweep as sweep
from .evaluation.sweep_table import Sweep as Sweep
