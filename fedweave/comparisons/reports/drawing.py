"""What all plots share: their style, their panels, and how they are saved."""

import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedweave.comparisons.reports.formats import as_csv, one_line
from fedweave.comparisons.reports.statistics import Estimate
from fedweave.core.files import write_text

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
WIDTH = 8.0  # inches, of a figure for the screen
IN_PRINT = 8  # points, of the text in a figure for a paper
LETTER = 0.064  # inches, at that size
STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.3,
    "legend.borderaxespad": 0.1,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}

Curve = Sequence[tuple[float, Estimate]]


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure
    data: Sequence[dict[str, Any]] = ()  # what it shows


def save_plots(
    plots: Iterable[Plot], folder: Path, prefix: str = "", font_size: int = 10
) -> dict[Path, str]:
    """Draw and save each as PNG, PDF and CSV. Return the PNG files with their captions."""
    folder.mkdir(exist_ok=True)
    captions = {}
    with style.context(["default", STYLE, {"font.size": font_size}]), warnings.catch_warnings():
        # A name may be in a script that the font lacks, or too long for a tidy layout.
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        for name, caption, figure, data in plots:
            png = folder / f"{prefix}{name}.png"
            figure.savefig(png, dpi=160 if figure.get_figwidth() >= WIDTH else 200)
            figure.set_layout_engine(None)  # the slow part, and already done
            figure.savefig(png.with_suffix(".pdf"))
            if data:
                write_text(png.with_suffix(".csv"), as_csv(list(data)))
            captions[png] = caption
    return captions


def make_panels(
    count: int, most_across: int, height: float, width: float = WIDTH, shared: bool = False
) -> tuple[Figure, list[Axes]]:
    """Make a figure of panels, each of this height. If `shared`, all have the same axes."""
    across = min(count, most_across)
    down = math.ceil(count / across)
    figure = Figure(figsize=(width, height * down), layout="constrained")
    first = figure.add_subplot(down, across, 1)
    like = {"sharex": first, "sharey": first} if shared else {}
    others = (figure.add_subplot(down, across, at + 1, **like) for at in range(1, count))
    return figure, [first, *others]


def wrapped(text: str, inches: float) -> str:
    return textwrap.fill(one_line(text), max(8, int(inches / LETTER)), max_lines=3, placeholder="…")


def draw_curve(axes: Axes, curve: Curve, band: bool = True, **style: Any) -> None:
    """Draw the means in their bands."""
    points = [(at, found.mean, *found.band) for at, found in curve]
    along, mean, low, high = np.array(points).reshape(-1, 4).T
    (line,) = axes.plot(along, mean, **style)
    if band:
        axes.fill_between(along, low, high, color=line.get_color(), alpha=0.12, lw=0)
