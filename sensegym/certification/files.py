"""A certificate's JSON file, and the checks that keep a damaged one from loading as another clock."""

from __future__ import annotations  # Some names are imported only for type checking.

import hashlib
import json
import zipfile
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sensegym.errors import NoCertificateError, SenseGymError, check_count, check_level
from sensegym.scheduling.online import OnlineClock
from sensegym.stats.guarantee import PLAINLY_REFUTED
from sensegym.storage import check_header

if TYPE_CHECKING:
    from sensegym.scheduling.deployment import SensingClock
    from sensegym.scheduling.registry import SchedulerLike

KIND, VERSION = "sensegym-certificate", 3
ROUNDING = 1e-9
BUILT_IN_HISTORY = {"hold": 1, "velocity": 2}  # As of 0.1.0.

Content = dict[str, Any]


def _checksum(content: Content) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def file_text(fields: Content) -> str:
    content = {"format": KIND, "version": VERSION} | fields
    return json.dumps(content | {"checksum": _checksum(content)}, indent=2) + "\n"


def _most_read(saved: Content, period: int) -> float:
    """A limit on the share of rows that a clock reads: beyond its rate, each episode adds at most one sense.

    The number of rows was not stored, but it is at least the denominator of the senses per row.
    """
    own_clusters = not saved["columns"] and saved["model"] not in BUILT_IN_HISTORY
    if own_clusters or any("no coast runs across" in note for note in saved["notes"]):
        return 1.0  # An episode may then be in any number of pieces.
    rows = Fraction(saved["estimate"]["budget"]).limit_denominator().denominator
    return saved["history"] * (1 / period + saved["held_out_episodes"] / rows)


def _agrees_with_itself(saved: Content) -> bool:
    """Whether the clock in a file of 0.1.0, which has no checksum, fits the file's other figures."""
    estimate, deadline, history = (
        saved["estimate"],
        saved["deadline"],
        check_count("history", saved["history"]),
    )
    if "guarantee" in saved or "reason" in saved or saved["certified"] is not (deadline is not None):
        return False
    if deadline is None:
        return True
    period, read = check_count("deadline", deadline, least=0) + 1, 1 - saved["sensing_saved"]
    figures = saved["held_out_icv"], saved["held_out_icv_u95"], saved["sensing_saved"]
    same_figures = figures == (estimate["icv"], estimate["icv_u95"], estimate["sensing_saved"])
    reads_once = abs(1 - estimate["sensing_saved"] - estimate["budget"]) < ROUNDING
    return (
        (deadline < estimate["deadline"] or (deadline == estimate["deadline"] and same_figures))
        and (reads_once == (history == 1) or estimate["deadline"] == 0)
        and min(history / period, 1) - ROUNDING <= read <= _most_read(saved, period) + ROUNDING
        and history <= BUILT_IN_HISTORY.get(saved["model"], history)
        and (history >= period) == (read == 1)
    )


def _fault(saved: Content) -> str | None:
    if "checksum" in saved:
        intact = saved["checksum"] == _checksum({key: saved[key] for key in saved if key != "checksum"})
        return None if intact else "is damaged or was edited: its checksum does not match"
    if not _agrees_with_itself(saved):
        return "is damaged or was edited: its clock does not fit its other figures"
    return None


def _old_reason(saved: Content) -> str | None:
    """Why a file of 0.1.0 gives no clock, if it gives none."""
    if saved["deadline"] is None:
        return "there were too few episodes"
    icv, alpha = saved["held_out_icv"], check_level("alpha", saved["alpha"])
    if icv > PLAINLY_REFUTED * alpha:
        return f"its own held-out ICV of {icv:.3f} refutes alpha {alpha:g}; certify again"
    return None


def refusal(fields: Content) -> str | None:
    """Why these fields of a certificate give no certified clock, if they give none."""
    reason = fields["reason"] if "reason" in fields else _old_reason(fields)
    advice = "" if fields.get("replayed") else ". With online=True you get the online clock, which needs none"
    return reason and f"no certificate: {reason}{advice}"


def online_clock(fields: Content) -> OnlineClock:
    """It starts from the estimate, with the ceiling that it was replayed under, if it was."""
    if fields.get("replayed"):
        raise SenseGymError(
            "online=True needs senses that reveal the error at once, which a filter, a delay, free_keys or "
            "a ground_truth rule out"
        )
    start = fields.get("online") or fields["estimate"]
    return OnlineClock(
        fields["tolerance"], fields["alpha"], start["deadline"], start.get("longest"), fields["history"]
    )


def load_clock(
    path: str | Path,
    *,
    online: bool = False,
    model: Any = None,
    distance: Any = None,
    cue: Any = None,
    scheduler: SchedulerLike | None = None,
) -> SensingClock:
    """Load a saved policy or certificate as a clock for your own control loop.

    Call `reset()` at the start of each episode, and `tick()` once a step. Read the sensor when it is true.
    The rest depends on the file:

    - **A policy** gives the `PolicyClock` of its `make_clock`. So does a scheduler that was certified with
      `update_state`, `ground_truth`, `delay` or `free_keys`, and such a deadline if you pass its `model`.
    - **Any other deadline** gives a `Clock`, which needs nothing more.
    - **Any other scheduler, on a log,** gives a clock that runs the model and keeps its `belief`. If the
      model takes actions, call `tick(action)` with the one that led to this step. Pass each reading to
      `observe(reading)`. After a reading with a NaN, the clock starts as in a new episode.
    - **Any other scheduler, on traces,** leaves the model to you. When `completes_sense` is true, as it is
      after every true tick with a history of 1, call `observe(error, belief=, features=, cue=, travel=)`.
      `error` is the prediction's distance from the reading, and an episode's first sense has none. `travel`
      holds the lengths of the coming predicted steps. If they depend on actions, pass each to `tick(travel)`
      instead. Leave out what the traces did not have: the clock names anything that is missing.

    In those two, a scheduler sees what it saw when it was certified: `age`, `step`, `senses`, `motion`,
    `residual` and the last sense's `belief`. Only a missing reading differs, which the replay showed as a
    lost prediction. With a history of k, it decides k - 1 steps ahead, so `motion` is 0 if the model also
    takes actions.

    A file that was damaged or edited is refused. A file from 0.1.0 has no checksum, and its guarantee was not
    proved, so certify again if you can. It still loads, unless its held-out ICV is above twice its level or
    its clock contradicts its other figures. That check misses an edit which those figures allow.

    Args:
        path: The certificate's JSON file, or the policy's `.npz`.
        online: Return an `OnlineClock` that starts from the file's estimate. It needs no certificate.
        model: Your own model, if the clock runs it. It is tried on steps that the file keeps, and refused if
            its results differ.
        distance: Your own distance, if the file was made with it.
        cue: Your own cue, if the file was made with it.
        scheduler: Your own scheduler's class or `.py` file, if its name is not registered.

    Returns:
        The clock.

    Raises:
        NoCertificateError: If the file certifies nothing, and `online` is false.

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> walks = np.random.default_rng(0).normal(0, 0.1, (60, 100, 2)).cumsum(axis=1)
        >>> sensegym.certify(walks, tolerance=1.0).save("certificate.json")
        >>> clock = sensegym.load_clock("certificate.json")
        >>> clock.tick(), clock.tick()
        (True, False)
    """
    if not (path := Path(path)).is_file():
        raise SenseGymError(f"{path} is not a file")
    if zipfile.is_zipfile(path):
        if online:
            raise SenseGymError(f"online=True needs a file from certify, and {path} is none")
        from sensegym.scheduling.policy import load_policy

        return load_policy(path, scheduler).make_clock(model, distance=distance, cue=cue)
    try:
        saved = json.loads(path.read_bytes())
        check_header(path, saved, KIND, VERSION)
        if fault := _fault(saved):
            raise SenseGymError(f"{path} {fault}")
        if online:
            return online_clock(saved)
        if refused := refusal(saved):
            raise NoCertificateError(refused)
    except SenseGymError:
        raise
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise SenseGymError(f"{path} is damaged, or is not a {KIND} file") from error
    # These load numba, which certifying a deadline does without.
    if "policy" in saved and (saved["deadline"] is None or model is not None):
        from sensegym.certification.packing import unpacked

        return unpacked(saved, model, distance, scheduler).clock(model, distance, cue)
    from sensegym.scheduling.clock import Clock

    return Clock(saved["deadline"], saved["history"])
