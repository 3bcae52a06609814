"""How many of a chunk's actions to play on Push-T: horizons by delays, and triggers against a horizon."""

from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

import sensegym
from sensegym.evaluation.scoring import cluster_ratio
from sensegym.papers import Claim, Evidence, Findings, Setup
from sensegym.report.progress import progress
from sensegym.stats.paired import paired_interval

TASK = "SenseGym/PushTChunks-Coast-v0"
HORIZONS, DELAYS = (2, 4, 6, 8, 12, 16, 20, 24), (0, 2, 4)
# The shipped schedulers that need no tolerance and are no fixed horizon, with the samples that each needs.
TRIGGERS = {"self-triggered": 1, "disagreement": 4, "random": 1}
# The (delay, horizon) of each comparison. Without delay, shorter horizons leave no success to gain.
COMPARED_CELLS = ((0, 20), (4, 8), (4, 16))
ABOUT = (
    "A trained flow-matching policy returns 32 targets in one call. The horizon is the number of steps "
    "between calls, and the delay is the number until a chunk arrives. A trigger chooses when to call. "
    "These claims are ours, and come from no paper."
)


class HorizonRow(NamedTuple):
    delay: int
    horizon: int
    success: float
    success_low: float
    success_high: float
    best: bool


class TriggerRow(NamedTuple):
    """`gain` is the trigger's success minus the fixed horizon's, with a paired 95% interval."""

    delay: int
    horizon: int
    trigger: str
    call_ratio: float  # The trigger's calls per step, over the fixed horizon's.
    gain: float
    gain_low: float
    gain_high: float


def compare_trigger(setup: Setup, name: str, delay: int, horizon: int, episodes: int) -> TriggerRow:
    evaluate = partial(sensegym.evaluate, env=TASK, episodes=episodes, seed=setup.seed)
    fixed = evaluate(sensegym.Clock(horizon - 1), env_kwargs={"delay": delay})
    triggered = evaluate(
        name,
        budget=fixed.budget,
        calibration_episodes=setup.size(500, quick=1),
        env_kwargs={"delay": delay, "samples": TRIGGERS[name]},
    )
    first, second = (cluster_ratio(result.per_episode, "success") for result in (triggered, fixed))
    interval = paired_interval(first, second)
    return TriggerRow(delay, horizon, name, triggered.budget / fixed.budget, *interval)


def draw_figure(horizon_rows: list[HorizonRow], trigger_rows: list[TriggerRow], figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    for delay in dict.fromkeys(row.delay for row in horizon_rows):
        _, horizons, successes, lows, highs, _ = zip(
            *(row for row in horizon_rows if row.delay == delay), strict=True
        )
        left.plot(horizons, successes, "o-", markersize=4, label=f"delay {delay}")
        left.fill_between(horizons, lows, highs, alpha=0.15)
    left.set(xlabel="horizon (steps between calls)", ylabel="success", xticks=horizons)
    left.legend(frameon=False)
    for index, name in enumerate(TRIGGERS):
        rows = [row for row in trigger_rows if row.trigger == name]
        positions, color = [cell + 0.15 * (index - 1) for cell in range(len(rows))], f"C{index + 3}"
        right.vlines(positions, [row.gain_low for row in rows], [row.gain_high for row in rows], color)
        right.plot(positions, [row.gain for row in rows], "sD^"[index], color=color, markersize=4, label=name)
    right.axhline(0, color="gray", linewidth=0.8)
    right.set_xticks(range(len(rows)), [f"horizon {row.horizon}\ndelay {row.delay}" for row in rows])
    right.set_ylabel("success minus the fixed horizon's")
    right.legend(frameon=False)


def study(setup: Setup) -> Findings:
    episodes = setup.size(1000, quick=2)
    horizons = setup.size(HORIZONS, quick=(8, 20))
    sweep = sensegym.sweep_horizons(
        TASK, horizons=horizons, delays=DELAYS, episodes=episodes, seed=setup.seed
    )
    horizon_rows = [HorizonRow(*row) for row in sweep.to_frame().select(HorizonRow._fields).rows()]
    cells = setup.size(COMPARED_CELLS, quick=COMPARED_CELLS[-1:])
    runs = [(name, delay, horizon) for delay, horizon in cells for name in TRIGGERS]
    trigger_rows = [compare_trigger(setup, *run, episodes) for run in progress(runs, "Comparing triggers")]
    success = next(row.success for row in horizon_rows if (row.delay, row.horizon) == (0, 8))
    win_count = sum(row.gain_low > 0 for row in trigger_rows)
    labels = {
        "success_low": "95% interval: from",
        "success_high": "to",
        "best": "best or tied",
        "call_ratio": "call ratio",
        "gain_low": "95% interval: from",
        "gain_high": "to",
    }
    return Findings(
        "Action chunks on Push-T",
        [
            Claim.at_least("success at horizon 8 with no delay", None, success, 0.98),
            Claim.at_least("comparisons in which a trigger beats the fixed horizon", None, win_count, 1),
        ],
        partial(draw_figure, horizon_rows, trigger_rows),
        [
            Evidence(f"Fixed horizons, on {episodes} episodes", HorizonRow._fields, horizon_rows, labels),
            Evidence("Paired gain over the fixed horizon", TriggerRow._fields, trigger_rows, labels),
        ],
        "The gain is in success, and the call ratio is of calls per step. Triggers are tuned on fitting "
        "episodes. Their intervals are not adjusted for multiple comparisons.",
        about=ABOUT,
    )
