"""What all plots share: their style, their panels, and how they are saved."""

import math
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedweave.comparisons.reports.statistics import Estimate, Span

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
WIDTH = 8.0
STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}

Curve = Sequence[tuple[float, Estimate | Span]]


class Plot(NamedTuple):
    name: str
    caption: str
    figure: Figure


def save_plots(
    plots: Iterable[Plot], folder: Path, prefix: str = "", font_size: int = 10
) -> dict[Path, str]:
    """Draw and save each as PNG and PDF. Return the PNG files with their captions."""
    folder.mkdir(exist_ok=True)
    captions = {}
    with style.context(["default", STYLE, {"font.size": font_size}]), warnings.catch_warnings():
        # A name may be in a script that the font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, caption, figure in plots:
            png = folder / f"{prefix}{name}.png"
            figure.savefig(png, dpi=160)
            figure.set_layout_engine(None)  # the slow part, and already done
            figure.savefig(png.with_suffix(".pdf"))
            captions[png] = caption
    return captions


def make_panels(count: int, most_across: int, height: float) -> tuple[Figure, list[Axes]]:
    across = min(count, most_across)
    down = math.ceil(count / across)
    figure = Figure(figsize=(WIDTH, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, at + 1) for at in range(count)]


def draw_curve(
    axes: Axes, curve: Curve, band: bool = True, steps: bool = False, **line: Any
) -> None:
    """Draw the means in their bands. With `steps`, each holds until the next."""
    points = [(at, found.mean, *found.band) for at, found in curve]
    along, mean, low, high = np.array(points).reshape(-1, 4).T
    tint = axes.plot(along, mean, drawstyle="steps-post" if steps else "default", **line)[
        0
    ].get_color()
    if band:
        step: Literal["post"] | None = "post" if steps else None
        axes.fill_between(along, low, high, step=step, color=tint, alpha=0.12, lw=0)
