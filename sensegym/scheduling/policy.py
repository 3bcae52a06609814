"""A fitted scheduler frozen at one threshold."""

import copy
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sensegym.core.world import Observation
from sensegym.errors import SenseGymError
from sensegym.models.spec import TrackingSpec
from sensegym.scheduling.deployment import PolicyClock
from sensegym.scheduling.modules import pack, unpack
from sensegym.scheduling.registry import (
    SchedulerLike,
    import_adapter,
    is_adapter,
    list_schedulers,
    named_class,
    scheduler_class,
    scheduler_name,
)
from sensegym.scheduling.running import (
    Running,
    Threshold,
    are_urgencies_close,
    clone_scheduler,
    replay_urgencies,
)
from sensegym.scheduling.scheduler import Scheduler
from sensegym.scheduling.source_hash import compute_source_hash
from sensegym.stats.guarantee import guarantee
from sensegym.storage import read_archive, write_archive

FORMAT = "sensegym-policy"
VERSION = 3
URGENCY_TOLERANCE = 1e-2  # Relative. Another device rounds a network's output differently.


@dataclass(frozen=True)
class Proof:
    """That a policy passed the test at level `alpha`, on these episodes of this env, with this outcome.

    The last three fields recognize the scheduler's code when the policy is loaded. Version 2 lacks them.
    """

    alpha: float
    env: str
    seeds: np.ndarray
    digest: str
    recorded: bool  # Whether the env replays recorded actions.
    source_hash: str | None = None
    observations: Observation | None = None  # The first steps of the first episode, one in each row.
    urgencies: np.ndarray | None = None  # The scheduler's, on those.


class Policy:
    """A scheduler frozen with its threshold, which answers yes or no.

    `calibrate` and `load_policy` return one. Call it once a step, with one observation or a batch. It clears
    a row's memory by itself whenever that row's `step` reads 1.

    Args:
        scheduler: The fitted scheduler.
        threshold: The urgency at which it senses, with the watchdog's age.
        budget: The senses per step that it spent on its calibration episodes.
        proof: The record of its certificate, if it has one.
        tracking: How its task tracked the belief, if that was with a model of yours.

    Examples:
        >>> import gymnasium as gym
        >>> import sensegym
        >>> policy = sensegym.calibrate("uniform", "SenseGym/Switch-Coast-v0", 0.1, episodes=8)
        >>> obs, info = gym.make("SenseGym/Switch-Coast-v0").reset(seed=0)
        >>> policy(obs)
        False
    """

    def __init__(
        self,
        scheduler: Scheduler,
        threshold: Threshold,
        budget: float | None = None,
        proof: Proof | None = None,
        tracking: TrackingSpec | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.threshold = threshold
        self.budget = budget
        self.proof = proof
        self.tracking = tracking
        self.seed(0)

    @property
    def name(self) -> str:
        """Its scheduler's name."""
        return scheduler_name(self.scheduler)

    @property
    def certified(self) -> bool:
        """Whether its calibration episodes certified it."""
        return self.proof is not None

    @property
    def alpha(self) -> float | None:
        """The level of its certificate, or None."""
        return self.proof.alpha if self.proof else None

    @property
    def guarantee(self) -> str | None:
        """What its certificate proves, in words, or None."""
        return guarantee(self.proof.alpha, self.proof.recorded) if self.proof else None

    def __repr__(self) -> str:
        spending = "" if self.budget is None else f", {self.budget:.4g} senses per step"
        verdict = f"certified: {self.guarantee}" if self.certified else "not certified"
        return f"<Policy {scheduler_name(self.scheduler)!r}{spending}, {verdict}>"

    def seed(self, seed: int | None) -> None:
        """Restart the policy's own random draws, and forget every episode."""
        self._generator = np.random.default_rng(seed)
        self._running: Running | None = None

    def __call__(self, obs: Observation) -> Any:
        if not isinstance(obs, dict) or "step" not in obs:
            raise SenseGymError("a policy needs the Dict observation of a SenseGym env or of Coast")
        single = obs["step"].ndim == 1
        if single:
            obs = {key: value[None] for key, value in obs.items()}
        starting = obs["step"][:, 0] == 1
        if self._running is None or self._running.rows != len(starting):
            self._running = Running(self.scheduler, self.threshold, self._episode_keys(len(starting)))
        elif count := int(np.count_nonzero(starting)):
            self._running.restart(starting, self._episode_keys(count))
        choices = self._running.choose(obs)
        return bool(choices[0]) if single else choices

    def _episode_keys(self, count: int) -> np.ndarray:
        return self._generator.integers(2**62, size=count)

    def fork(self) -> Policy:
        """The same policy, with a memory of its own."""
        twin = copy.copy(self)
        twin.scheduler = clone_scheduler(self.scheduler)
        twin.seed(0)
        return twin

    def make_clock(self, model: Any = None, *, distance: Any = None, cue: Any = None) -> PolicyClock:
        """A clock that runs this policy and its model in your own control loop.

        A policy that was loaded from a file needs the `model` that it was calibrated with, and the `distance`
        and `cue` if its task was given them. They are refused if their results differ on a stored step.
        """
        if self.tracking is None:
            raise SenseGymError(
                f"the policy {self.name!r} does not know how to build its observation: calibrate it on a "
                "task from make_task, or on Coast with no wrapper that adds keys"
            )
        return PolicyClock(self.fork(), self.tracking.bind(model, distance, cue, "this policy"))

    def save(self, path: str | Path) -> None:
        """Write it to an `.npz` file, which holds no code and no pickle.

        The file (format `sensegym-policy`, version 3) has the scheduler's name and attributes, the threshold,
        the watchdog, any certificate, and what `make_clock` needs beside the model. The attributes may be
        arrays, numbers, strings, spaces, tensors, torch modules, or lists, sets and dicts of these. A module
        is stored as its class's name and its attributes, with its dtypes, eval mode and shared weights.

        Optimisers, hooks, parametrizations, and functions other than torch's usual activations cannot be
        saved. The error then names the attribute.
        """
        attributes, entries = pack(self.scheduler)
        content = {
            "scheduler": scheduler_name(self.scheduler),
            "is_adapter": is_adapter(self.scheduler),
            "attributes": attributes,
            "torch": entries,
            "threshold": list(self.threshold),
            "budget": self.budget,
            "proof": self.proof and asdict(self.proof),
            "tracking": self.tracking and self.tracking.to_dict(),
        }
        write_archive(path, FORMAT, VERSION, content)


def _is_certified_code(scheduler: Scheduler, threshold: Threshold, proof: Proof) -> bool:
    source_hash = compute_source_hash(type(scheduler))
    if None not in (source_hash, proof.source_hash) and source_hash != proof.source_hash:
        return False
    if proof.observations is None or proof.urgencies is None:
        return True
    urgencies = replay_urgencies(scheduler, threshold, proof.seeds[0], proof.observations)
    return are_urgencies_close(urgencies, proof.urgencies, URGENCY_TOLERANCE)


def load_policy(path: str | Path, scheduler: SchedulerLike | None = None) -> Policy:
    """Read a policy that `Policy.save` wrote.

    Loading runs no constructor, and imports nothing that the file names. So your own torch module classes
    must be defined by then, as they are if they sit beside the scheduler. Tensors return to their device, or
    to the CPU where there is no such device.

    If the scheduler's code has changed since the policy was certified, the policy loads without its
    certificate.

    A file of version 1 chooses as it always did. It has no watchdog, and does not count as certified.

    Args:
        path: The `.npz` file.
        scheduler: The scheduler's class or `.py` file, if it is neither registered nor from `sensegym.sb3`.

    Returns:
        The policy.

    Examples:
        >>> import sensegym
        >>> sensegym.calibrate("uniform", "SenseGym/Switch-Coast-v0", 0.1, episodes=8).save("policy.npz")
        >>> sensegym.load_policy("policy.npz").name
        'uniform'
    """
    content = read_archive(path, FORMAT, VERSION)
    name = content["scheduler"]
    if scheduler is None and content.get("is_adapter"):
        scheduler = import_adapter(name)
    if scheduler is None and name not in list_schedulers():
        raise SenseGymError(f"{path} needs the scheduler {name!r}: register it, or pass scheduler=")
    cls = named_class(name) if scheduler is None else scheduler_class(scheduler)
    fitted = cls.__new__(cls)
    if scheduler_name(fitted) != name:
        raise SenseGymError(f"{path} was saved from {name!r}, not from {scheduler_name(fitted)!r}")
    try:
        vars(fitted).update(unpack(content["attributes"], content.get("torch", []), cls))
    except SenseGymError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise SenseGymError(f"{path} is damaged: its torch modules cannot be rebuilt") from error
    # Version 1 has no watchdog in its threshold, and its certificates were not proved.
    proof = Proof(**content["proof"]) if content.get("proof") else None
    threshold = Threshold(*content["threshold"])
    if proof and not _is_certified_code(fitted, threshold, proof):
        logging.getLogger("sensegym").warning(f"{name!r} is no longer certified: its code has changed since.")
        proof = None
    tracking = TrackingSpec.from_dict(content["tracking"]) if content.get("tracking") else None
    return Policy(fitted, threshold, content["budget"], proof, tracking)
