"""The plots of a scenario."""

from collections.abc import Iterator, Mapping
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from fedweave.comparisons.reports.curves import mean_curve
from fedweave.comparisons.reports.drawing import COLOURS, Curve, Plot, draw_curve, make_panels
from fedweave.comparisons.reports.entries import REAL, SIMULATED, Entry
from fedweave.comparisons.reports.partition import LONGEST_NAME, holdings_plot
from fedweave.comparisons.reports.results import Row, Scenario
from fedweave.comparisons.reports.sites import GAINS, LOSES, MOST_SITES, Site, sites_of
from fedweave.comparisons.reports.targets import VALIDATION, Target
from fedweave.core.settings.values import shorten

PANELS_ACROSS = 4  # more strategies than colours get a panel each
LEGEND_CHARACTERS = 100  # that fit across a figure, of which a line's sample takes 8
# What accuracy is plotted along, with the plot's name and the axis's label.
ALONG = {
    "round": ("round", "round"),
    SIMULATED: ("time", "simulated seconds"),
    REAL: ("time", "real seconds"),
    "bytes_up": ("bytes-up", "bytes sent up for training"),
    "bytes_down": ("bytes-down", "bytes sent down for training"),
}


def plots_of(scenario: Scenario) -> Iterator[Plot]:
    rows = scenario.scored_rows
    if not rows:
        return
    if sites := [site for site in sites_of(scenario)[:MOST_SITES] if site.gain]:
        caption = "Each site's gain over training alone, with its 95% interval."
        yield Plot("sites", caption, _gains(sites))
    several = any(len(row.runs) > 1 for row in rows)
    bands = (
        "Bands reach from the worst seed to the best."
        if several
        else "With one seed there are no bands."
    )
    for along in filter(None, ["round", scenario.clock, "bytes_up", "bytes_down"]):
        curves = {row.strategy: curve for row in rows if (curve := mean_curve(row, along))}
        if curves:
            name, label = ALONG[along]
            latest = " Each seed counts with its latest score." * (several and along != "round")
            caption = f"Test accuracy by {label}.{latest} {bands}"
            yield Plot(
                f"accuracy-by-{name}", caption, _curves(rows, curves, along, scenario.target)
            )
    yield Plot(
        "clients",
        f"Each client's accuracy in {scenario.round_words}, over all seeds. "
        "A box holds the middle half, and the whiskers reach from the worst client to the best.",
        _spread(rows),
    )
    first = rows[0].first
    caption = f"Who holds which labels, at seed {first.seed}."
    yield Plot("labels", caption, holdings_plot(*first.folder.read_holdings(), scenario.site_names))
    if mixers := [(row.first, row.first.mixing) for row in rows if row.first.mixing is not None]:
        caption = "How much of each column's model goes into each row's, after the last round."
        if first.similarity is not None:
            caption += (
                " The true similarity is the cosine of the angle between two clients' images, and"
                " r is its correlation with the weights on peers."
            )
        yield Plot("mixing", caption, _mixing(mixers, first.similarity))


def _curves(
    rows: list[Row], by_row: Mapping[str, Curve], along: str, target: Target | None
) -> Figure:
    # Given out before any row is dropped, so that a strategy has one colour in all plots.
    colours = dict(zip((row.strategy for row in rows), COLOURS, strict=False))
    has_personal = any(row.scored == "personal" for row in rows)
    on_one_panel = len(rows) <= len(COLOURS)
    rows = [row for row in rows if row.strategy in by_row]
    curves, steps = list(by_row.values()), along != "round"

    def draw(axes: Axes, row: Row, curve: Curve, colour: str) -> None:
        dashes = "--" if row.scored == "global" and has_personal else "-"
        marker = "o" if len(curve) < 5 else ""
        draw_curve(axes, curve, steps=steps, color=colour, ls=dashes, marker=marker, ms=4)

    if on_one_panel:
        figure, panels = make_panels(1, 1, height=4.2)
        for row, curve in zip(rows, curves, strict=True):
            draw(panels[0], row, curve, colours[row.strategy])
        labels = [row.label for row in rows]
        across = min(3, max(1, LEGEND_CHARACTERS // (max(map(len, labels)) + 8)))
        figure.legend(panels[0].lines, labels, loc="outside upper center", ncols=across)
    else:
        figure, panels = make_panels(len(rows), PANELS_ACROSS, height=1.6)
        for row, curve, axes in zip(rows, curves, panels, strict=True):
            for other in curves:
                draw_curve(axes, other, band=False, steps=steps, color="0.87", lw=0.6, zorder=0)
            draw(axes, row, curve, COLOURS[0])
            axes.set_title(row.label, fontsize=9)
            axes.tick_params(labelsize=8)
    means = [accuracy.mean for curve in curves for _, accuracy in curve]
    if target:
        means.append(_mark_target(panels, target))
    for axes in panels:
        axes.set_ylim(max(0, min(means) - 0.08), min(1, max(means) + 0.08))
        axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))  # no 97.5 as 98
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if along.startswith("bytes"):
            _scale_in_bytes(axes, ticks=6 if on_one_panel else 3)
        elif along == "round":
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        else:
            axes.set_xlim(left=0)
    figure.supxlabel(ALONG[along][1], fontsize=10)
    figure.supylabel("test accuracy", fontsize=10)
    return figure


def _mark_target(panels: list[Axes], target: Target) -> float:
    """Draw the target across each panel, name it in the first, and return its level."""
    level = fmean(target.levels.values())
    for axes in panels:
        axes.axhline(level, color="0.3", ls=":", lw=1)
    name = f"target {target}" + " (validation)" * (target.key == VALIDATION)
    place = panels[0].get_yaxis_transform()
    panels[0].text(0.01, level, name, transform=place, va="bottom", color="0.3", fontsize=8)
    return level


def _scale_in_bytes(axes: Axes, ticks: int) -> None:
    """Make the axis logarithmic, with labels whether it spans one decade or five."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    places, digits = np.geomspace(low, high, 2 * ticks + 1)[1::2], 1 if high > 10 * low else 2
    round_numbers = [float(f"{value:.{digits}g}") for value in places]
    axes.set_xticks(sorted({value for value in round_numbers if low <= value <= high}))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.minorticks_off()


def _spread(rows: list[Row]) -> Figure:
    figure, (axes,) = make_panels(1, 1, height=1.0 + 0.3 * len(rows))
    axes.boxplot(
        [[value for run in row.runs.values() for value in run.client_accuracies()] for row in rows],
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


def _gains(sites: list[Site]) -> Figure:
    figure, (axes,) = make_panels(1, 1, height=1.0 + 0.3 * len(sites))
    for place, site in enumerate(sites):
        assert site.gain
        colour = {GAINS: COLOURS[0], LOSES: COLOURS[1]}.get(site.outcome, "0.5")
        reach = 100 * (site.gain.margin or 0)
        axes.errorbar(100 * site.gain.mean, place, xerr=reach, fmt="o", color=colour, capsize=3)
    axes.axvline(0, color="black", lw=0.8)
    axes.set_yticks(range(len(sites)), [shorten(site.name, LONGEST_NAME) for site in sites])
    axes.set(ylim=(len(sites) - 0.5, -0.5), xlabel="gain in test accuracy, in points")
    return figure


def _mixing(
    mixers: list[tuple[Entry, NDArray[np.floating]]], similarity: NDArray[np.floating] | None
) -> Figure:
    figure, panels = make_panels(len(mixers) + (similarity is not None), 2, height=3.4)
    figure.set_layout_engine("compressed")  # keeps square panels together
    for (run, weights), axes in zip(mixers, panels, strict=False):
        # Scaled to the peers, which a client's own weight would otherwise wash out.
        top = (weights - np.diag(weights.diagonal())).max() or 1
        cells = axes.imshow(weights, cmap="Blues", vmin=0, vmax=top)
        figure.colorbar(
            cells, ax=axes, shrink=0.85, extend="max" if weights.max() > top else "neither"
        )
        title = f"{run.row}, seed {run.seed}"
        if (correlation := run.metrics.get("similarity_correlation")) is not None:
            title += f", r = {correlation:.2f}"
        axes.set(title=title, xlabel="from client", ylabel="to client")
    if similarity is not None:
        cells = panels[-1].imshow(similarity, cmap="Blues", vmin=-1, vmax=1)
        figure.colorbar(cells, ax=panels[-1], shrink=0.85)
        panels[-1].set(title="true similarity", xlabel="client", ylabel="client")
    for axes in panels:
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
    return figure
