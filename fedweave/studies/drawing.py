"""What the pictures of all studies share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullLocator

from fedweave.reports.plots import COLOURS
from fedweave.studies.records import Records


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def draw_means(
    axes: Axes, records: Records, x: str, y: str, band: bool = True, **style: Any
) -> None:
    """The mean over seeds at each `x`, in a band that is its 95% interval."""
    points = [
        (at, found.mean, found.margin or 0)
        for (at,), rows in sorted(records.groups(x).items())
        if (found := rows.estimate(y))
    ]
    along, mean, margin = np.array(points).reshape(-1, 3).T
    (line,) = axes.plot(along, mean, marker="o", ms=3, **style)
    if band:
        tint = line.get_color()
        axes.fill_between(along, mean - margin, mean + margin, color=tint, alpha=0.15, lw=0)


def log_axis_at(axes: Axes, values: Sequence[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(values, labels=list(map(str, values)))
    axes.xaxis.set_minor_locator(NullLocator())


def log_scale(axes: Axes) -> None:
    """For the y axis. Matplotlib's own labels are mathtext, which the reports switch off."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter())


def legend_above(figure: Figure, across: int = 4) -> None:
    """One entry for each label, however many panels use it."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=across)
