"""Confusion matrices as plots."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.ticker import PercentFormatter

from fedweave.comparisons.reports.drawing import Plot, make_panels
from fedweave.comparisons.reports.partition import LONGEST_NAME, MOST_NAMED_CLASSES
from fedweave.core.settings.values import shorten
from fedweave.datasets.images import Labels

MOST_CLASSES = 1000
MOST_PANELS = 30
MOST_WITH_COUNTS = 12  # classes, beyond which a cell has no room for its number

Group = tuple[str, Labels, Labels]
"""A client's name, its labels and its predictions."""


def confusion_plots(groups: Sequence[Group], classes: Sequence[str], noun: str) -> Iterator[Plot]:
    """Plot the confusion matrices. The first group is that of all clients together."""
    if len(classes) > MOST_CLASSES:
        return
    names = [shorten(name, LONGEST_NAME) for name in classes]
    figure, (axes,) = make_panels(1, 1, height=6.5)
    cells = _draw(axes, groups[0], names, MOST_NAMED_CLASSES, size=10)
    figure.colorbar(cells, label=f"share of the class's {noun}", format=PercentFormatter(1))
    axes.set(xlabel="predicted", ylabel="label")
    yield Plot("confusion", f"What the {noun} of each class are taken for.", figure)
    if len(clients := groups[1 : 1 + MOST_PANELS]) > 1:
        figure, panels = make_panels(len(clients), 3, height=2.8)
        for group, axes in zip(clients, panels, strict=True):
            _draw(axes, group, names, MOST_WITH_COUNTS, size=6)
            axes.set_title(shorten(group[0], LONGEST_NAME), fontsize=10)
        figure.supxlabel("predicted", fontsize=10)
        figure.supylabel("label", fontsize=10)
        which = (
            "each client" if len(groups) <= 1 + MOST_PANELS else f"the first {MOST_PANELS} clients"
        )
        yield Plot("confusion-by-client", f"The same for {which}.", figure)


def _draw(axes: Axes, group: Group, classes: list[str], most_named: int, size: int) -> AxesImage:
    counts = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(counts, group[1:], 1)
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.tick_params(labelsize=size)
    if len(classes) <= most_named:
        axes.set_xticks(
            range(len(classes)), classes, rotation=45, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(range(len(classes)), classes)
    for row, column in np.argwhere(counts) if len(classes) <= MOST_WITH_COUNTS else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(
            column, row, str(counts[row, column]), ha="center", va="center", c=colour, size=size
        )
    return axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
