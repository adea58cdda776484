"""The pictures of a section."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from fedweave.reports.entries import Entry
from fedweave.reports.partition import holdings_picture
from fedweave.reports.results import Row, Section, client_accuracies
from fedweave.reports.statistics import estimate

# Okabe and Ito's colours, which stay apart for colour-blind readers. More strategies than
# colours get a panel each.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
WIDTH = 8.0
PANELS_ACROSS = 4

STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure

    def save(self, png: Path) -> bytes:
        """Write the PNG file and a PDF beside it, and return the PNG's content."""
        self.figure.savefig(png, dpi=160)
        self.figure.set_layout_engine("none")  # the slow part, and already done
        self.figure.savefig(png.with_suffix(".pdf"))
        return png.read_bytes()


def pictures_of(section: Section) -> Iterator[Picture]:
    rows = [row for row in section.rows if row.runs]
    if not rows:
        return
    several = any(len(row.runs) > 1 for row in rows)
    bands = (
        "Bands are 95% intervals over seeds." if several else "With one seed there are no bands."
    )
    yield Picture("accuracy-by-round", f"Test accuracy by round. {bands}", _curves(rows, "round"))
    if any(map(_sends_bytes, rows)):
        caption = (
            f"Test accuracy by the bytes of training, up and down, where any are sent. {bands}"
        )
        yield Picture("accuracy-by-bytes", caption, _curves(rows, "bytes"))
    yield Picture(
        "clients",
        "The last round's accuracy of each client, over all seeds. A box holds the middle half, "
        "and the whiskers reach from the worst client to the best.",
        _spread(rows),
    )
    first = next(iter(rows[0].runs.values()))
    caption = f"Who holds which labels, at seed {first.seed}."
    yield Picture("labels", caption, holdings_picture(*first.folder.read_holdings()))
    firsts = (next(iter(row.runs.values())) for row in rows)
    if mixers := [(run, run.mixing) for run in firsts if run.mixing is not None]:
        caption = "How much of each column's model goes into each row's, after the last round."
        yield Picture("mixing", caption, _mixing(mixers))


@dataclass(frozen=True)
class Curve:
    along: list[float]
    mean: list[float]
    margin: list[float]

    def draw(self, axes: Axes, colour: str, dashed: bool) -> None:
        mean, margin = np.array(self.mean), np.array(self.margin)
        marker = "o" if len(mean) < 5 else ""
        axes.plot(self.along, mean, color=colour, ls="--" if dashed else "-", marker=marker, ms=4)
        axes.fill_between(self.along, mean - margin, mean + margin, color=colour, alpha=0.15, lw=0)


def mean_curve(row: Row, along: str) -> Curve:
    """Over the rounds that every seed evaluated."""
    by_round = [{each["round"]: each for each in run.evaluations} for run in row.runs.values()]
    curve = Curve([], [], [])
    for number in sorted(set(by_round[0]).intersection(*by_round)):
        if accuracy := estimate([records[number]["accuracy"] for records in by_round]):
            curve.along.append(float(np.mean([records[number][along] for records in by_round])))
            curve.mean.append(accuracy.mean)
            curve.margin.append(accuracy.margin or 0)
    return curve


def _curves(rows: list[Row], along: str) -> Figure:
    # Given out before any row is dropped, so that a strategy has one colour in all pictures.
    colours = dict(zip((row.strategy for row in rows), COLOURS, strict=False))
    on_one_panel = len(rows) <= len(COLOURS)
    rows = [row for row in rows if along == "round" or _sends_bytes(row)]
    curves = [mean_curve(row, along) for row in rows]
    if on_one_panel:
        figure, panels = make_panels(1, 1, height=4.2)
        for row, curve in zip(rows, curves, strict=True):
            curve.draw(panels[0], colours[row.strategy], dashed=row.scored == "global")
        figure.legend(
            panels[0].lines, [row.label for row in rows], loc="outside upper center", ncols=3
        )
    else:
        figure, panels = make_panels(len(rows), PANELS_ACROSS, height=1.6)
        for row, curve, axes in zip(rows, curves, panels, strict=True):
            for other in curves:
                axes.plot(other.along, other.mean, color="0.87", lw=0.6, zorder=0)
            curve.draw(axes, COLOURS[0], dashed=row.scored == "global")
            axes.set_title(row.label, fontsize=9)
            axes.tick_params(labelsize=8)
    lowest = min(min(curve.mean) for curve in curves)
    highest = max(max(curve.mean) for curve in curves)
    for axes in panels:
        axes.set_ylim(max(0, lowest - 0.08), min(1, highest + 0.08))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if along == "bytes":
            _scale_in_bytes(axes, ticks=6 if on_one_panel else 3)
        else:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    figure.supxlabel("round" if along == "round" else "bytes moved", fontsize=10)
    figure.supylabel("test accuracy", fontsize=10)
    return figure


def _scale_in_bytes(axes: Axes, ticks: int) -> None:
    """Logarithmic, with labels whether the curves span one decade or five."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    round_numbers = [
        float(f"{value:.1g}") for value in np.geomspace(low, high, 2 * ticks + 1)[1::2]
    ]
    axes.set_xticks(sorted({value for value in round_numbers if low <= value <= high}))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.minorticks_off()


def _sends_bytes(row: Row) -> bool:
    return all(run.evaluations[0]["bytes"] for run in row.runs.values())


def _spread(rows: list[Row]) -> Figure:
    figure, (axes,) = make_panels(1, 1, height=1.0 + 0.3 * len(rows))
    axes.boxplot(
        [[value for run in row.runs.values() for value in client_accuracies(run)] for row in rows],
        tick_labels=[row.label for row in rows],
        orientation="horizontal",
        whis=(0, 100),
        widths=0.6,
        patch_artist=True,
        boxprops={"facecolor": "#cfe3f1"},
        medianprops={"color": COLOURS[0], "linewidth": 2},
    )
    axes.invert_yaxis()
    axes.set(xlim=(-0.02, 1.02), xlabel="a client's test accuracy")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def _mixing(mixers: list[tuple[Entry, NDArray[np.floating]]]) -> Figure:
    figure, panels = make_panels(len(mixers), 2, height=3.4)
    figure.set_layout_engine("compressed")  # keeps square panels together
    for (run, weights), axes in zip(mixers, panels, strict=True):
        # Scaled to the peers, which a client's own weight would otherwise wash out.
        top = (weights - np.diag(weights.diagonal())).max() or 1
        cells = axes.imshow(weights, cmap="Blues", vmin=0, vmax=top)
        figure.colorbar(
            cells, ax=axes, shrink=0.85, extend="max" if weights.max() > top else "neither"
        )
        axes.set(title=f"{run.strategy}, seed {run.seed}", xlabel="from client", ylabel="to client")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
    return figure


def make_panels(count: int, most_across: int, height: float) -> tuple[Figure, list[Axes]]:
    across = min(count, most_across)
    down = math.ceil(count / across)
    figure = Figure(figsize=(WIDTH, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, at + 1) for at in range(count)]
