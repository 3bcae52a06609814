"""A certified scheduler as plain data in the certificate's file, and its clock made of that again."""

import base64
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sensegym.certification.clocks import LogClock, Shown, TraceClock
from sensegym.datasets.trajectories import Trajectories
from sensegym.errors import NoCertificateError, SenseGymError
from sensegym.models.belief_world import TrackingConfig
from sensegym.models.model import BUILT_IN, Model, load_model
from sensegym.models.spec import TrackingSpec, decode_metric, encode_metric
from sensegym.scheduling.clock import Clock
from sensegym.scheduling.deployment import SensingClock
from sensegym.scheduling.policy import Policy, load_policy
from sensegym.scheduling.registry import ADAPTER_MODULES, SchedulerLike, list_schedulers, scheduler_name
from sensegym.traces.coasts import ModelCoasts
from sensegym.traces.episodes import convert_log

PROBES, AGREEMENT = 4, 1e-3


def _build_coasts(config: TrackingConfig, sample: dict[str, Any]) -> ModelCoasts:
    values, actions = np.array(sample["values"]), sample["actions"] and np.array(sample["actions"])
    ends = np.arange(0, len(values), sample["rows"]) + sample["rows"]
    log = Trajectories(values, ends, np.zeros(len(values), bool), actions, decode_metric(sample["metric"]))
    return ModelCoasts(config, convert_log(log))


def model_sample(coasts: ModelCoasts, rows: np.ndarray) -> dict[str, Any]:
    """A few steps from these rows, by which the model and its distance are known again."""
    rows, data = rows[np.linspace(0, len(rows) - 1, PROBES).astype(int)], coasts.data.steps
    assert coasts.data.metric is not None
    errors, again = (coasts.advance(coasts.begin(rows), rows, 1)[1] for _ in range(2))
    steps = (rows[:, None] + np.arange(1 - coasts.history, 2)).ravel()
    return {
        "rows": coasts.history + 1,
        "values": data.observations[steps].tolist(),
        "actions": None if data.actions is None else data.actions[steps].tolist(),
        "metric": encode_metric(coasts.data.metric),
        # A missing row or a model that draws gives nothing to compare.
        "errors": np.where(np.isfinite(errors) & (errors == again), errors, -1).tolist(),
    }


@dataclass(frozen=True)
class Scheduled:
    """A frozen scheduler, and all that its clock needs. Traces bring no model."""

    policy: Policy
    shown: Shown | None  # None if the model was replayed, so that the policy can make its own clock.
    fitting_episodes: int
    model: Model | None = None
    sample: Any = None  # From `model_sample`.

    @property
    def name(self) -> str:
        return scheduler_name(self.policy.scheduler)

    def clock(self, model: Any = None, distance: Any = None, cue: Any = None) -> SensingClock:
        if self.shown is None:
            return self.policy.make_clock(model, distance=distance, cue=cue)
        clock = TraceClock(self.policy, self.shown)
        if self.model is None:
            return clock
        return LogClock(
            clock, self.model, decode_metric(self.sample["metric"]), np.shape(self.sample["values"])[1:]
        )

    def packed(self) -> dict[str, Any]:
        with TemporaryDirectory() as directory:
            path = Path(directory) / "policy.npz"
            self.policy.save(path)
            policy = base64.b64encode(path.read_bytes()).decode()
        return {"shown": self.shown and asdict(self.shown), "sample": self.sample, "policy": policy}


def _load_certified_model(saved: dict[str, Any], model: Any, distance: Any) -> Model:
    if model is None and saved["model"] not in BUILT_IN:
        raise SenseGymError(
            f"this clock runs the model {saved['model']}: pass it as load_clock(path, model=...)"
        )
    config = TrackingConfig(saved["model"] if model is None else model, distance=distance)
    loaded, expected = load_model(config.model), np.array(saved["sample"]["errors"])
    if loaded.history == saved["history"] and not loaded.is_filter:
        coasts, known = _build_coasts(config, saved["sample"]), expected >= 0
        errors = coasts.advance(coasts.begin(coasts.firsts), coasts.firsts, 1)[1]
        if np.allclose(errors[known], expected[known], AGREEMENT, AGREEMENT * saved["tolerance"]):
            return coasts.model
    raise SenseGymError(
        f"these are not the errors that were certified: pass load_clock the model {saved['model']} "
        "as it was, and any distance= that certify got"
    )


def unpacked(saved: dict[str, Any], model: Any, distance: Any, scheduler: SchedulerLike | None) -> Scheduled:
    name = saved["scheduler"]
    if scheduler is None and name is not None and name not in (*list_schedulers(), *ADAPTER_MODULES):
        raise SenseGymError(
            f"this clock runs the scheduler {name}: pass it as load_clock(path, scheduler=...)"
        )
    with TemporaryDirectory() as directory:
        path = Path(directory) / "policy.npz"
        path.write_bytes(base64.b64decode(saved["policy"]))
        try:
            policy = load_policy(path, scheduler)
        except SenseGymError as error:
            raise SenseGymError(str(error).replace(str(path), "the certificate's policy")) from error
    if name is not None and not policy.certified:
        raise NoCertificateError(f"no certificate: the code of {name!r} has changed since it was certified")
    loaded = _load_certified_model(saved, model, distance) if saved["sample"] else None
    shown = saved["shown"] and Shown(**saved["shown"])
    return Scheduled(policy, shown, saved["fitting_episodes"], loaded, saved["sample"])


def track_deadline(deadline: int, spec: TrackingSpec) -> Scheduled:
    clock = Clock(deadline)
    return Scheduled(Policy(clock.scheduler, clock.threshold, clock.budget, tracking=spec), None, 0)
