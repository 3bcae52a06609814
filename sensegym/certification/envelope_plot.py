"""The error envelope, and the bound that caps the deadline."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sensegym.report.plots import panels

ERROR, LIMIT, DEADLINE = "tab:orange", "tab:red", "tab:blue"
HEADROOM = 2.5  # Each axis ends at this multiple of its limit.


def envelope_figure(
    envelope: np.ndarray, tolerance: float, alpha: float, deadline: int, certified: bool
) -> Figure:
    figure, (left, right) = panels(2)
    ages, median, high, share, bound = np.vstack([np.zeros(5), envelope]).T
    top = max(HEADROOM * tolerance, 1.5 * np.nan_to_num(high[1], posinf=0))
    median, high = np.minimum(median, 10 * top), np.minimum(high, 10 * top)
    left.fill_between(ages, median, high, color=ERROR, alpha=0.15, linewidth=0)
    left.plot(ages, high, color=ERROR, label=f"{100 * (1 - alpha):g}% of coasts stay below")
    left.plot(ages, median, color=ERROR, linestyle=":", label="median")
    left.axhline(tolerance, color=LIMIT, linewidth=1, label=f"tolerance {tolerance:g}")
    left.set(ylabel="largest error so far", ylim=(0, top))
    if certified:
        right.plot(ages[1:], bound[1:], color="black", marker=".", label="95% upper bound")
    right.plot(ages, share, color=ERROR, label="measured")
    right.axhline(alpha, color=LIMIT, linewidth=1, label=f"level {alpha:g}")
    right.set(ylabel="share of coasts violated", ylim=(0, min(1, max(HEADROOM * alpha, 1.5 * share[1]))))
    for axis in (left, right):
        axis.axvline(deadline, color=DEADLINE, linestyle="-" if certified else "--")
        axis.set(xlabel="coasting steps", xlim=(0, max(ages[-1], deadline + 1)))
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        axis.legend(loc="upper left", fontsize="small")
    return figure
