"""Which episodes are fitted on, calibrated on and held out."""

import math
from dataclasses import replace

import numpy as np

from sensegym.certification.windows import Part
from sensegym.core.seeds import Split
from sensegym.traces.coasts import spans_to_rows
from sensegym.traces.format import Traces, deal_shards

HELD_OUT_SHARE, HELD_OUT_ROWS = 0.2, 0.25  # Of the episodes; of the rows of a single recording.
AMPLE = 1.5  # Times the episodes needed. With fewer to calibrate on, deadlines are far shorter.
MIN_FITTING_COUNT = 8  # Episodes, beside those that calibration needs.


def hold_out(whole: Part, needed: int, marked: np.ndarray | None) -> tuple[Part, Part]:
    """Calibration and held-out episodes. `marked` is a split to keep, if it leaves ample to calibrate on."""
    if marked is not None and marked.any() and whole.select(~marked).episodes >= AMPLE * needed:
        return whole.select(~marked), whole.select(marked)
    labels = whole.shuffled_clusters()
    if len(labels) == 1 < needed:
        rows = spans_to_rows(whole.firsts, whole.lengths)
        middle = max(rows[int((1 - HELD_OUT_ROWS) * len(rows))], rows[0] + 2)
        early = replace(whole, ends=np.minimum(whole.ends, middle))
        late = replace(whole, firsts=np.maximum(whole.firsts, min(middle, whole.ends[-1] - 1)))
        return early.select(early.lengths > 0), late.select(late.lengths > 0)
    count = math.ceil(HELD_OUT_SHARE * len(labels))
    if len(labels) >= needed:
        count = min(count, len(labels) - needed)
    held = np.isin(whole.clusters, labels[:count])
    return whole.select(~held), whole.select(held)


def set_aside_fitting(calibration: Part, needed: int) -> tuple[Part, Part]:
    """Fitting and calibration episodes: a third to fit on, unless that leaves calibration less than ample."""
    labels = calibration.shuffled_clusters()
    count = max(min(len(labels) // 3, len(labels) - math.ceil(AMPLE * needed)), MIN_FITTING_COUNT)
    fitting = np.isin(calibration.clusters, labels[:count])
    return calibration.select(fitting), calibration.select(~fitting)


def marked_for_test(traces: Traces, fits: bool) -> np.ndarray:
    """The test split, over the episodes that are no copies.

    Unless a user chose the splits, it is half of them all. Where a scheduler must be fitted too, only the
    usual share is held out of that.
    """
    marked = traces.shards == Split.TEST
    if fits and np.array_equal(traces.shards, deal_shards(traces.clusters)):
        count = math.ceil(HELD_OUT_SHARE * len(np.unique(traces.clusters)))
        labels = np.random.default_rng(0).permutation(np.unique(traces.clusters[marked]))
        marked = np.isin(traces.clusters, labels[:count])
    return marked[~traces.copies]
