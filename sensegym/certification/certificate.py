"""What `certify` found: as fields, as text, as a file and as a clock."""

from __future__ import annotations  # Some names are imported only for type checking.

import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sensegym.certification.deadlines import Score
from sensegym.certification.files import file_text, online_clock, refusal
from sensegym.certification.online_replay import MAX_STEP_COUNT, Replayed
from sensegym.datasets.trajectories import Reading, counted, listed
from sensegym.errors import NoCertificateError
from sensegym.scheduling.online import online_guarantee
from sensegym.stats.bounds import CONFIDENCE
from sensegym.stats.guarantee import guarantee
from sensegym.storage import write_whole

if TYPE_CHECKING:
    from sensegym.certification.packing import Scheduled
    from sensegym.scheduling.deployment import SensingClock

_PLAIN_FIELDS = (
    *("certified", "deadline", "guarantee", "reason", "sensing_saved", "held_out_icv", "held_out_icv_u95"),
    *("episodes", "calibration_episodes", "held_out_episodes", "episodes_needed"),
    *(
        "tolerance",
        "alpha",
        "model",
        "history",
        "delay",
        "replayed",
        "scheduler",
        "fitting_episodes",
        "budget",
    ),
)


def _claim(path: Path, text: str) -> bool:
    """Whether the path is free or holds this very text. Of two commands that run at once, one gets it."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return path.is_file() and path.read_bytes() == text.encode()
    return True


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """What `certify` found.

    Test `certified` to see whether there is a certificate, and print the object for a summary. `score`,
    `fixed` and `estimate` each have a `deadline`, `budget`, `sensing_saved`, `icv`, `icv_u95` and
    `weighted_icv`. The last three are None if no episode was held out.

    Attributes:
        deadline: The coasting steps allowed after a sense, where 0 means a sense on every step. It is None
            if there is no certificate, and for a scheduler.
        reason: Why there is no certificate, or None.
        score: What the calibrated deadline or scheduler scored, even if it was then refuted.
        scheduled: The fitted scheduler, if there is one. Use it through `clock()`.
        fixed: Beside a scheduler, what the certified deadline scores on the same held-out episodes.
        online: Where there is no certificate, what the online clock scored on the log's episodes in order,
            or on their last 20,000 steps. It has `late_share`, `passed_share`, `icv`, `weighted_icv` and
            `sensing_saved`.
        estimate: The score of the longest coast whose measured violated share is at most `alpha`. It is
            checked on the held-out episodes, or on the last quarter of a single one. It has no guarantee.
        tolerance: The largest acceptable error, in the data's units.
        alpha: The level.
        model: The model's name.
        history: The readings in a row that one sense takes.
        delay: The steps from a sense to its delivery.
        replayed: Whether the model was run through the episodes, as a filter or a real sensor needs.
        tracked_deadline: The deadline with its tracking, where the model was replayed. Use it through
            `clock()`.
        episodes: The number of independent episodes.
        calibration_episodes: Those that the certificate was proved on.
        held_out_episodes: Those that were set aside to check it.
        episodes_needed: The fewest episodes that can certify this level.
        reading: How the log was read: its `columns`, `episode`, `time`, `step` and `actions`, any `notes`,
            and `main_error`, the coordinate that causes most of the worst tenth of the errors.
        envelope: What `plot` draws, from coasts that start at up to 50,000 random steps and fit into their
            episode. A row holds the age, the median and the `1 - alpha` quantile of the largest error so
            far, the violated share, and its upper bound. Where the model was replayed, a row is of the
            intervals of one deadline.

    Examples:
        >>> import numpy as np
        >>> import sensegym
        >>> walks = np.random.default_rng(0).normal(0, 0.1, (10, 100, 2)).cumsum(axis=1)
        >>> certificate = sensegym.certify(walks, tolerance=1.0)
        >>> certificate.certified, certificate.reason
        (False, 'too few independent episodes: 10, and level 0.1 needs at least 30')
    """

    deadline: int | None
    reason: str | None
    score: Score | None
    scheduled: Scheduled | None
    fixed: Score | None
    online: Replayed | None
    estimate: Score
    tolerance: float
    alpha: float
    model: str
    history: int
    delay: int
    replayed: bool
    tracked_deadline: Scheduled | None
    episodes: int
    calibration_episodes: int
    held_out_episodes: int
    episodes_needed: int
    reading: Reading
    envelope: np.ndarray

    @property
    def certified(self) -> bool:
        """Whether there is a certificate."""
        return self.reason is None

    @property
    def scheduler(self) -> str | None:
        """The scheduler's name, or None for a fixed deadline."""
        return self.scheduled.name if self.scheduled else None

    @property
    def fitting_episodes(self) -> int:
        """The number of episodes that the scheduler was fitted on."""
        return self.scheduled.fitting_episodes if self.scheduled else 0

    @property
    def budget(self) -> float | None:
        """The senses per step, if certified."""
        return self.score.budget if self.score and self.certified else None

    @property
    def guarantee(self) -> str | None:
        """What is guaranteed, in words, if certified."""
        return guarantee(self.alpha, recorded=True) if self.certified else None

    @property
    def sensing_saved(self) -> float | None:
        """The share of the sensor's readings that are saved, if certified."""
        return self.score.sensing_saved if self.score and self.certified else None

    @property
    def held_out(self) -> Score | None:
        """The score on the held-out episodes, if there are any."""
        return self.score if self.held_out_episodes else None

    @property
    def held_out_icv(self) -> float | None:
        """The ICV on the held-out episodes, if there are any."""
        return self.held_out.icv if self.held_out else None

    @property
    def held_out_icv_u95(self) -> float | None:
        """The 95% upper bound on that ICV."""
        return self.held_out.icv_u95 if self.held_out else None

    def clock(self, online: bool = False, model: Any = None) -> SensingClock:
        """The clock that `load_clock` would make of the saved file. A scheduler's needs no `model`."""
        if online:
            return online_clock(self.to_dict())
        if not self.certified:
            raise NoCertificateError(refusal(self.to_dict()))
        if self.scheduled:
            return self.scheduled.clock(model)
        if self.tracked_deadline and model is not None:
            return self.tracked_deadline.clock(model)
        from sensegym.scheduling.clock import Clock

        assert self.deadline is not None
        return Clock(self.deadline, self.history)

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain data, which `sensegym certify --json` prints."""
        plain = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        scores = {name: getattr(self, name) for name in ("estimate", "fixed", "online")}
        return (
            plain | {name: score and asdict(score) for name, score in scores.items()} | asdict(self.reading)
        )

    def _file_text(self, **more: str) -> str:
        scheduled = self.scheduled or self.tracked_deadline
        policy = scheduled.packed() if scheduled and self.certified else {}
        return file_text(self.to_dict() | more | policy)

    def save(self, path: str | Path) -> None:
        """Write the JSON file that `sensegym.load_clock` reads.

        It holds the fields of `to_dict`, any fitted scheduler, `"format": "sensegym-certificate"`,
        `"version": 3` and a `checksum`. It holds no code.
        """
        write_whole(path, self._file_text())

    def save_in(self, folder: Path, source: Path) -> Path:
        """Save under the source's name, numbered if need be, so that no other certificate is replaced."""
        source = source.resolve()
        text = self._file_text(source=str(source))
        folder.mkdir(parents=True, exist_ok=True)
        path, number = folder / f"{source.stem}-certificate.json", 1
        while not _claim(path, text):
            number += 1
            path = folder / f"{source.stem}-certificate-{number}.json"
        write_whole(path, text)
        return path

    def plot(self, path: str | Path) -> None:
        """Save an image of how the error and the violated share grow during a coast."""
        from sensegym.certification.envelope_plot import DEADLINE, envelope_figure
        from sensegym.report.plots import save

        own = self.fixed if self.scheduled else self.score
        deadline = (own or self.estimate).deadline
        verdict = "Certified deadline"
        if self.scheduled:
            verdict = f"Without {self.scheduler}, the {'certified' if own else 'estimated'} deadline"
        elif not self.certified:
            verdict = f"No certificate. {'Refuted deadline' if self.score else 'Uncertified estimate'}"
        figure = envelope_figure(self.envelope, self.tolerance, self.alpha, deadline, self.certified)
        figure.suptitle(f"{verdict}: {counted(deadline, 'coasting step')}", color=DEADLINE)
        save(figure, Path(path))

    def __repr__(self) -> str:
        return _format_summary(self)


WIDTH = 80

Lines = dict[str, str]


def _coast(steps: int) -> str:
    if steps == 0:
        return "Sense on every step, and never coast."
    return f"Sense every {steps + 1} steps, and coast for {steps}."


def _guarantee(found: Certificate) -> Lines:
    level = f"{100 * found.alpha:g}%"
    return {
        "Guarantee": f"With {CONFIDENCE:.0%} confidence, new episodes have on average at most {level} of "
        f"their intervals violated, and at most {level} of their steps in those intervals.",
        "Holds for": "Episodes like these, under the recorded actions. It does not cover a controller that "
        "acts on the predictions.",
    }


def _verdict(found: Certificate) -> Lines:
    if found.reason is not None:
        lines = {"No certificate": f"{found.reason[0].upper()}{found.reason[1:]}."}
        if not found.held_out:
            lines["Uncertified estimate"] = _coast(found.estimate.deadline)
        return lines
    if found.deadline is None:
        spending = f"{found.scheduler}, which senses on {found.budget:.1%} of the steps."
        return {"Certified scheduler": spending} | _guarantee(found)
    return {"Certified deadline": _coast(found.deadline)} | _guarantee(found)


def _saving(score: Score, history: int) -> str:
    saved = f"{score.sensing_saved:.1%} of the sensor's readings."
    if history == 1 or score.budget == 1:
        return saved
    return (
        f"{saved} Each sense takes {history} readings, because the model starts from {history} in a row. "
        f"If it needed only one, the saving would be {1 - score.budget:.1%}."
    )


def _performance(found: Certificate) -> Lines:
    score, estimate = found.score or found.estimate, found.estimate
    refuted = found.score and not found.certified
    lines = {
        "Violated": "An interval is a sense and the coast after it. It is violated if the error ever exceeds "
        f"{found.tolerance:g}."
    }
    if not refuted:
        lines["Sensing saved"] = _saving(score, found.history)
    if score.icv is None or estimate.icv is None:
        return lines | {"Held-out ICV": f"None: all {found.episodes:,} episodes were needed to calibrate."}
    checked = counted(found.held_out_episodes, "episode") if found.episodes > 1 else "the log's last quarter"
    lines["Held-out ICV"] = f"{score.icv:.1%} of intervals were violated in {checked}, set aside as a check."
    if found.held_out:
        lines["Held-out ICV"] += f" The upper bound from that check alone is {score.icv_u95:.1%}."
    if score.icv > found.alpha and found.certified:
        lines["Warning"] = "That is above the level, but by too little to refute the certificate."
    elif score.icv > found.alpha and not refuted:
        lines["Warning"] = "That is above the level, so do not run the estimate as a fixed deadline."
    elif found.deadline is not None and estimate.deadline > score.deadline and estimate.icv <= found.alpha:
        lines["With more episodes"] = f"The coast may grow to about {counted(estimate.deadline, 'step')}."
    return lines


def _comparison(fixed: Score, score: Score) -> Lines:
    text = f"{_coast(fixed.deadline)} That is certified too, and saves {fixed.sensing_saved:.1%}."
    if fixed.sensing_saved >= score.sensing_saved:
        text += " The scheduler saves no more, so certify without it."
    return {"Fixed deadline": text}


def _online(online: Replayed, alpha: float) -> Lines:
    steps = f"{'the last' if online.steps == MAX_STEP_COUNT else 'all'} {counted(online.steps, 'step')}"
    late = f"{online.late_share:.1%} of its {counted(online.senses, 'sense')} were late."
    if (at_once := online.passed_share - online.late_share) > 0:
        late += f" Another {at_once:.1%} found the error too large only one step after a sense."
    return {
        "Online clock": "This adapts its deadline as it runs, and needs no certificate. Get it with "
        "load_clock(path, online=True).",
        "Its guarantee": online_guarantee(alpha),
        "Its replay": f"Over {steps} of the log, it saved {online.sensing_saved:.1%} of the readings. {late} "
        f"{online.icv:.1%} of its intervals were violated, and they held {online.weighted_icv:.1%} of "
        "the steps.",
    }


def _data(found: Certificate) -> Lines:
    reading = found.reading
    episodes = f"{found.episodes:,}"
    if reading.episode:
        episodes += f", told apart by {listed(reading.episode)}"
    if found.scheduled:
        episodes += (
            f": {found.fitting_episodes:,} to fit, {found.calibration_episodes:,} to calibrate and "
            f"{found.held_out_episodes:,} held out"
        )
    lines = {"Model": found.model, "Episodes": episodes}
    if reading.columns:
        lines["Coordinates"] = listed(reading.columns)
    if reading.ground_truth:
        lines["Ground truth"] = listed(reading.ground_truth)
    if reading.free_keys:
        lines["Free"] = listed(reading.free_keys)
    if found.delay:
        lines["Delay"] = counted(found.delay, "step")
    if reading.actions:
        lines["Actions"] = listed(reading.actions)
    if reading.main_error:
        lines["Most error from"] = reading.main_error
    if reading.step:
        lines["Time column"] = (
            f"{reading.time}, in steps of {reading.step:.4g}{' s' * reading.step_in_seconds}"
        )
    return lines


def _wrapped(label: str, text: str) -> str:
    lines = textwrap.wrap(text, WIDTH - len(label), break_long_words=False, break_on_hyphens=False)
    return label + f"\n{' ' * len(label)}".join(lines)


def _format_summary(found: Certificate) -> str:
    """The answer, and below it how the log was read."""
    answer = _verdict(found) | _performance(found)
    if found.fixed and found.score:
        answer |= _comparison(found.fixed, found.score)
    if found.online:
        answer |= _online(found.online, found.alpha)
    blocks = [[*answer.items()], [*_data(found).items(), *(("Note", note) for note in found.reading.notes)]]
    width = max(len(label) for block in blocks for label, _ in block) + 2
    return "\n\n".join(
        "\n".join(_wrapped(label.ljust(width), text) for label, text in block) for block in blocks
    )
