"""The plots of a report, of which the first is the main one."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedweave.comparisons.reports.charts import charts_of
from fedweave.comparisons.reports.drawing import COLOURS, Plot, make_panels, wrapped
from fedweave.comparisons.reports.lines import plot_chart
from fedweave.comparisons.reports.partition import MOST_NAMED_CLASSES, holdings_plot
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.sites import GAINS, LOSES, UNCLEAR, sites_of
from fedweave.core.settings.values import shorten

WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as ICML has them
LINE_OF_NAMES = 0.16  # inches
LONGEST_NAME = 22
MOST_NAMED_SITES = 30
MOST_MATRICES = 8
MOST_LISTED_CLIENTS = 1000  # in the CSV file of a matrix; a run's mixing.npy has any number
OUTCOMES = {GAINS: (COLOURS[0], "^"), LOSES: (COLOURS[1], "v"), UNCLEAR: ("0.5", "o")}


def plots_of(scenarios: list[Scenario]) -> Iterator[Plot]:
    """Draw the charts. Several settings share each figure, and have no plots of single clients."""
    if not (scenarios := [each for each in scenarios if each.scored_rows]):
        return
    display, order = scenarios[0].display, [row.name for each in scenarios for row in each.rows]
    width = WIDTHS[display.width]
    for chart in charts_of(scenarios):
        yield plot_chart(chart, order, display, width)
    for draw in (_gains, _clients, _labels) if len(scenarios) == 1 else ():
        yield from draw(scenarios[0], width)
    yield from _mixing(scenarios, width)


def _gains(scenario: Scenario, width: float) -> Iterator[Plot]:
    if not (gains := [(site, site.gain) for site in sites_of(scenario) if site.gain]):
        return
    metric, is_named = scenario.main, len(gains) <= MOST_NAMED_SITES
    if not is_named:
        gains.sort(key=lambda pair: -pair[1].mean)
    height = 0.8 + LINE_OF_NAMES * min(len(gains), MOST_NAMED_SITES if is_named else 14)
    figure, (axes,) = make_panels(1, 1, height, width)
    for outcome, (colour, marker) in OUTCOMES.items():
        own = [
            (at, g.mean, g.margin or 0) for at, (s, g) in enumerate(gains) if s.outcome == outcome
        ]
        if own:
            place, mean, reach = (np.array(own) * [1, metric.scale, metric.scale]).T
            size = {"ms": 4, "lw": 1} if is_named else {"ms": 2, "lw": 0.3}
            axes.errorbar(mean, place, xerr=reach, fmt=marker, c=colour, label=outcome, **size)
    axes.axvline(0, color="black", lw=0.6)
    names = [shorten(site.name, LONGEST_NAME) for site, _ in gains if is_named]
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(gains) - 0.5, -0.5)
    axes.set_xlabel(f"Gain in test {metric.words}" + " (points)" * metric.is_share)
    axes.set_ylabel("" if is_named else f"The {len(gains)} sites, by their gain")
    figure.legend(loc="outside upper center", ncols=3, columnspacing=1)
    data = [{"site": s.name, "gain": g.mean, "gain_margin": g.margin} for s, g in gains]
    caption = "Each site's gain over training alone, with its 95% interval. Right is better."
    yield Plot("sites", caption, figure, data)


def _clients(scenario: Scenario, width: float) -> Iterator[Plot]:
    metric, rows = scenario.main, scenario.scored_rows
    data = [
        {"name": row.name, "seed": seed, "client": client, metric.key: score}
        for row in rows
        for seed, run in row.runs.items()
        for client, score in enumerate(run.by_client)
        if score is not None
    ]
    if not data:
        return
    names = [wrapped(row.name, width / 2.5) for row in rows]
    lines = len(rows) * max(name.count("\n") + 1.4 for name in names)
    figure, (axes,) = make_panels(1, 1, 0.5 + LINE_OF_NAMES * lines, width)
    axes.boxplot(
        [
            [metric.scale * s for run in row.runs.values() for s in run.client_scores]
            for row in rows
        ],
        tick_labels=names,
        orientation="horizontal",
        whis=(0, 100),
        widths=0.6,
        patch_artist=True,
        boxprops={"facecolor": "#cfe3f1"},
        medianprops={"color": COLOURS[0], "linewidth": 1.5},
    )
    axes.invert_yaxis()
    axes.set_xlabel(f"{metric.title} of a client")
    caption = (
        f"Each client's {metric.words} in {scenario.round_words}, over all seeds. "
        "A box holds the middle half, and the whiskers reach from the worst client to the best."
    )
    yield Plot("clients", caption, figure, data)


def _labels(scenario: Scenario, width: float) -> Iterator[Plot]:
    first = scenario.scored_rows[0].first
    classes, counts = first.folder.read_holdings()
    if not (scenario.has_classes and np.any(counts)):  # devices do not tell
        return
    sites = scenario.site_names if len(counts) <= 3 * width else ()
    classes = [shorten(name, LONGEST_NAME) for name in classes]
    figure = holdings_plot(classes, counts, [shorten(name, LONGEST_NAME) for name in sites])
    lines = max(8, len(classes)) if len(classes) <= MOST_NAMED_CLASSES else 12
    figure.set_size_inches(width, 0.5 + 0.4 * bool(sites) + LINE_OF_NAMES * lines)
    if not sites:
        figure.axes[0].xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    data = [
        {"client": client, "class": classes[label], "examples": counts[client][label]}
        for client, label in np.argwhere(counts).tolist()
    ]
    yield Plot("labels", f"Who holds which classes, at seed {first.seed}.", figure, data)


def _mixing(scenarios: list[Scenario], width: float) -> Iterator[Plot]:
    matrices: dict[str, np.ndarray] = {}
    similarity = None
    for scenario, row in ((each, row) for each in scenarios for row in each.scored_rows):
        if row.first.mixing is not None and len(matrices) < MOST_MATRICES:
            correlation = row.first.metrics.get("similarity_correlation")
            words = row.name, scenario.name, "" if correlation is None else f"r = {correlation:.2f}"
            matrices[", ".join(filter(None, words))] = row.first.mixing
            similarity = row.first.similarity if len(scenarios) == 1 else None
    if not matrices:
        return
    caption = "How much of each column's model goes into each row's, at the end of the first seed."
    if similarity is not None:
        matrices["True similarity"] = similarity
        caption += (
            " The true similarity is the cosine of the angle between two clients' images, and"
            " r is its correlation with the weights on peers."
        )
    across = int(width / 3)
    figure, panels = make_panels(len(matrices), across, 2.6, width)
    figure.set_layout_engine("compressed")  # keeps square panels together
    for (title, weights), axes in zip(matrices.items(), panels, strict=True):
        # Scaled to the peers, which a client's own weight would otherwise wash out.
        peers = (weights - np.diag(weights.diagonal())).max() or 1
        low, top = (-1, 1) if weights is similarity else (0, peers)
        cells = axes.imshow(weights, cmap="Blues", vmin=low, vmax=top)
        figure.colorbar(cells, ax=axes, extend="max" if weights.max() > top else "neither")
        axes.set_title(wrapped(title, width / across - 1), fontsize="medium")
        axes.set(xlabel="From client", ylabel="To client")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
    data = [
        {"name": title, "to": client} | {str(peer): weight for peer, weight in enumerate(line)}
        for title, weights in matrices.items()
        if len(weights) <= MOST_LISTED_CLIENTS
        for client, line in enumerate(weights.tolist())
    ]
    yield Plot("mixing", caption, figure, data)
