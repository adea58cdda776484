"""Draws a chart, so that it can be read in black and white at the width of a column."""

import math
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from fedweave.comparisons.reports.charts import Chart, Line, Panel
from fedweave.comparisons.reports.drawing import COLOURS, LETTER, Plot, make_panels, wrapped
from fedweave.comparisons.reports.options import Display

MARKERS = "osD^vPX<"  # one more than the colours, so that 56 lines differ
MARKS_ON_A_CURVE = 6
MOST_BANDS = 3  # in a panel; more would hide each other, and become error bars
MOST_LINES = 10  # in a lone panel; more get a panel each
MOST_TICKS = 7
WIDE_RANGE = 10  # of the largest value to the smallest, from which an axis is logarithmic
NARROWEST_PANEL = 1.6  # inches
Y_AXIS = 0.75  # inches, for its title and its labels
LEGEND_LINE, LEGEND_SAMPLE = 0.15, 0.4  # inches


def plot_chart(chart: Chart, order: list[str], display: Display, width: float) -> Plot:
    """Draw a chart. A line's place in `order` gives its style, which is the same in all charts."""
    names = list(dict.fromkeys(line.name for line in chart.lines))
    order = list(dict.fromkeys([*order, *names] if set(names) <= set(order) else names))
    has_dashes = any(line.is_dashed for line in chart.lines)
    styles = {line.name: _style(order.index(line.name), line.is_dashed) for line in chart.lines}
    panels, is_split = chart.panels, len(chart.panels) == 1 and len(names) > MOST_LINES
    if is_split:
        panels = [Panel(line.name, [line], panels[0].target) for line in chart.lines]
    across = _panels_across(len(panels), width)
    height = min(0.68 * width / across + 0.45 * (len(panels) > 1), 2.7)
    figure, grid = make_panels(len(panels), across, height, width, shared=True)
    for at, (axes, panel) in enumerate(zip(grid, panels, strict=True)):
        for other in chart.lines if is_split else ():
            axes.plot(*_values(chart, other)[:2], color="0.87", lw=0.5, zorder=0)
        for place, line in enumerate(panel.lines):
            _draw(axes, chart, line, styles[line.name], place, len(panel.lines))
        if panel.target:
            _mark_level(axes, chart.y.scale * fmean(panel.target.levels.values()), "0.3")
        axes.set_title(wrapped(panel.title, (width - 0.5) / across), fontsize="medium")
        axes.tick_params(labelleft=at % across == 0, labelbottom=at + across >= len(panels))
    for ticks in range(max(3, min(MOST_TICKS, int(2.2 * width / across))), 1, -1):
        _scale_x(grid[0], chart, ticks)
        if _labels_fit(grid[0], (width - Y_AXIS) / across):
            break
    _scale_y(grid[0], chart)
    x_title = chart.x.key if chart.x.words == chart.x.key and "." in chart.x.key else chart.x.title
    if len(panels) == 1:
        grid[0].set(xlabel=wrapped(x_title, width), ylabel=wrapped(chart.y.title, height))
    else:
        figure.supxlabel(wrapped(x_title, width), fontsize="medium")
        figure.supylabel(wrapped(chart.y.title, figure.get_figheight()), fontsize="medium")
    if not is_split:
        _add_legend(figure, styles)
    return Plot(chart.name, _caption(chart, display, has_dashes), figure, chart.records())


def _style(place: int, is_dashed: bool) -> dict[str, Any]:
    colour, marker = COLOURS[place % len(COLOURS)], MARKERS[place % len(MARKERS)]
    line = {"ls": (0, (3, 1.5)) if is_dashed else "-", "lw": 1.1}
    return line | {"color": colour, "marker": marker, "ms": 4.2, "mew": 0}


def _panels_across(count: int, width: float) -> int:
    """Fill as few rows as the width allows, and fill them evenly."""
    return math.ceil(count / math.ceil(count / int(width / NARROWEST_PANEL)))


def _values(chart: Chart, line: Line) -> np.ndarray:
    """Return a line's x, its means and their spreads, in the units that are shown."""
    points = [(at, found.mean, found.margin or 0) for at, found in line.points]
    return np.transpose(np.reshape(points, (-1, 3)) * [chart.x.scale, chart.y.scale, chart.y.scale])


def _draw(axes: Axes, chart: Chart, line: Line, style: dict[str, Any], place: int, of: int) -> None:
    x, mean, spread = _values(chart, line)
    is_curve, colour = chart.kind == "curves", style["color"]
    marked = _marked(x, _is_logarithmic(chart), (place + 0.5) / of) if is_curve else slice(None)
    has_steps = is_curve and chart.x.key != "round"
    axes.plot(x, mean, drawstyle="steps-post" if has_steps else None, markevery=marked, **style)
    bounds = (0, 100) if chart.y.is_share else (-np.inf, np.inf)
    low, high = np.clip([mean - spread, mean + spread], *bounds)
    if spread.any() and is_curve and of <= MOST_BANDS:
        step: Any = "post" if has_steps else None
        axes.fill_between(x, low, high, step=step, fc=colour, alpha=0.16, lw=0)
    elif spread.any():
        bars: dict[str, Any] = {"fmt": "none", "elinewidth": 0.7, "capsize": 1.5, "capthick": 0.7}
        reach = np.abs([mean - low, high - mean])[:, marked]
        axes.errorbar(x[marked], mean[marked], reach, ecolor=colour, zorder=1.5, **bars)
    if line.level:
        _mark_level(axes, chart.y.scale * line.level.mean, colour)


def _marked(x: np.ndarray, is_logarithmic: bool, shift: float) -> Any:
    """Choose a few points, evenly spaced on the page and beside those of the other curves."""
    if len(x) <= MARKS_ON_A_CURVE:
        return slice(None)
    places = np.log(x) if is_logarithmic else x
    shares = (np.arange(MARKS_ON_A_CURVE) + shift) / MARKS_ON_A_CURVE
    return np.unique(np.searchsorted(places, places[0] + shares * np.ptp(places)))


def _mark_level(axes: Axes, level: float, colour: str) -> None:
    axes.axhline(level, color=colour, ls=":", lw=1)


def _is_logarithmic(chart: Chart) -> bool:
    """Tell whether the x axis needs it: by where the curves end, or by where the points lie."""
    if chart.x.key == "round" or chart.x.is_share:
        return False
    tail = slice(-1 if chart.kind == "curves" else 0, None)
    places = [at for line in chart.lines for at, _ in line.points[tail] if at]
    return len(places) > 1 and min(places) > 0 and max(places) >= WIDE_RANGE * min(places)


def _scale_x(axes: Axes, chart: Chart, ticks: int) -> None:
    places = sorted({chart.x.scale * at for line in chart.lines for at, _ in line.points})
    if not _is_logarithmic(chart):
        is_whole = chart.x.key == "round"
        axes.xaxis.set_major_locator(MaxNLocator(ticks - 1, integer=is_whole, steps=[1, 2, 5, 10]))
        if chart.kind == "curves":
            axes.set_xlim(left=0)
    elif places[0]:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(numticks=ticks))
    else:
        axes.set_xscale("symlog", linthresh=places[1], linscale=0.5)
    if chart.kind == "across" and len(places) <= MOST_TICKS and _are_apart(axes, places, ticks):
        axes.set_xticks(places)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:,g}")


def _are_apart(axes: Axes, places: list[float], ticks: int) -> bool:
    """Tell whether labels at these places leave each other room."""
    on_page = axes.xaxis.get_transform().transform(np.array(places))
    return len(places) < 2 or bool(np.diff(on_page).min() >= np.ptp(on_page) / (ticks + 1))


def _labels_fit(axes: Axes, inches: float) -> bool:
    """Tell whether the labels along an x axis of this length stay a letter apart."""
    left, right = axes.get_xlim()
    ticks = [at for at in axes.get_xticks() if left <= at <= right]
    on_page = axes.xaxis.get_transform().transform(np.array([left, *ticks, right]))
    gaps = np.diff(on_page[1:-1]) / np.ptp(on_page) * inches
    letters = np.array([len(f"{at:,g}") + 1 for at in ticks])
    return bool((gaps >= LETTER * (letters[1:] + letters[:-1]) / 2).all())


def _scale_y(axes: Axes, chart: Chart) -> None:
    """Fit the axis to the means, since one wide band would flatten all the lines."""
    means = [mean for line in chart.lines for mean in _values(chart, line)[1]]
    means += [chart.y.scale * line.level.mean for line in chart.lines if line.level]
    targets = filter(None, (panel.target for panel in chart.panels))
    means += [chart.y.scale * fmean(target.levels.values()) for target in targets]
    low, high = axes.get_ylim()
    if room := (max(means) - min(means)) * (0.3 if chart.kind == "curves" else 1):
        low, high = max(low, min(means) - room), min(high, max(means) + room)
    axes.set_ylim((max(low, -2), min(high, 102)) if chart.y.is_share else (low, high))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))


def _add_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    """Put the legend above, and make the figure taller by as much."""
    width = figure.get_figwidth()
    labels = [wrapped(name, width - LEGEND_SAMPLE) for name in styles]
    room = max(1, int(width / (LETTER * max(map(len, labels)) + LEGEND_SAMPLE)))
    down = math.ceil(len(labels) / room)
    samples = [Line2D([], [], **style) for style in styles.values()]
    across = math.ceil(len(labels) / down)
    figure.legend(samples, labels, loc="outside upper center", ncols=across, columnspacing=1)
    breaks = sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + LEGEND_LINE * (down + breaks))


def _caption(chart: Chart, display: Display, has_dashes: bool) -> str:
    sentences = [f"{chart.y.title} against {chart.x.words}."]
    if any(found.margin for line in chart.lines for _, found in line.points):
        sentences.append(f"Bands and bars are ± {display.spread_words} over the seeds.")
        if chart.kind == "curves" and chart.x.key != "round":
            sentences.append("Each seed counts with its latest value.")
    if has_dashes:
        sentences.append("Dashed lines are scored with one global model.")
    if any(line.level for line in chart.lines):
        sentences.append(f"A dotted line is of the runs that have no {chart.x.words}.")
    if targets := dict.fromkeys(str(each.target) for each in chart.panels if each.target):
        sentences.append(f"The dotted line marks the target of {' or '.join(targets)}.")
    return " ".join(sentences)
