"""The pictures of `pretraining`."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedweave.reports.plots import Picture, make_panels
from fedweave.studies.drawing import colour, legend_above
from fedweave.studies.pretraining.results import MEASURES, uneven_splits
from fedweave.studies.records import Records

MARKERS = "os^D"


def pictures_of(results: Records, signs: Records) -> Iterator[Picture]:
    if not signs:
        return
    caption = "The last round's test accuracy. Lines join the means, and dots are seeds."
    yield Picture("accuracy", caption, _accuracy(results))
    split = uneven_splits(results)[0]
    for (model,), rows in signs.where(split=split).groups("model").items():
        caption = (
            f"Sign stability of {model} at {split}: the share of each layer's filters that are "
            "misaligned with the final model, as a mean over seeds."
        )
        yield Picture(f"sign-stability-{model}", caption, _layers(rows))
    caption = f"Each measure against the non-IID gap at {split}. A dot is a seed."
    yield Picture("prediction", caption, _prediction(results.where(split=split)))


def _accuracy(results: Records) -> Figure:
    splits, starts = results.levels("split"), list(results.groups("model", "start"))
    figure, panels = make_panels(len(results.levels("model")), 2, height=3.1)
    for model, axes in zip(results.levels("model"), panels, strict=True):
        for (start,), rows in results.where(model=model).groups("start").items():
            tint = colour(starts.index((model, start)))
            means = [rows.where(split=split).mean("accuracy") for split in splits]
            axes.plot(means, color=tint, label=start)
            places = [splits.index(row["split"]) for row in rows]
            axes.plot(places, np.array([row["accuracy"] for row in rows], float), ".", color=tint)
        axes.set_xticks(range(len(splits)), labels=splits)
        axes.set(title=model, ylabel="test accuracy", ylim=(0, None))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.legend()
    return figure


def _layers(signs: Records) -> Figure:
    layers, rounds = signs.levels("layer"), sorted(signs.levels("round"))
    shares = {}
    for (start,), rows in signs.groups("start").items():
        cells = rows.groups("layer", "round")
        shares[start] = [
            [cells.get((layer, at), Records()).mean("misaligned") for at in rounds]
            for layer in layers
        ]
    top = float(np.nanmax(list(shares.values()))) or 1
    figure, panels = make_panels(len(shares), 4, height=1.0 + 0.13 * len(layers))
    for (start, table), axes in zip(shares.items(), panels, strict=True):
        image = axes.imshow(table, cmap="Blues", vmin=0, vmax=top, aspect="auto")
        every = 1 + len(rounds) // 7
        axes.set_xticks(range(0, len(rounds), every), labels=list(map(str, rounds[::every])))
        axes.set_yticks(range(len(layers)), labels=layers, fontsize=7)
        axes.set(title=start, xlabel="round")
        axes.label_outer()
    figure.colorbar(image, ax=panels, format=PercentFormatter(1), label="misaligned filters")
    return figure


def _prediction(results: Records) -> Figure:
    figure, panels = make_panels(len(MEASURES), len(MEASURES), height=3.2)
    models = results.levels("model")
    for (measure, name), axes in zip(MEASURES.items(), panels, strict=True):
        for index, ((model, start), rows) in enumerate(results.groups("model", "start").items()):
            x, y = np.array([[row[measure], row["gap"]] for row in rows], float).T
            marker = MARKERS[models.index(model)]
            axes.plot(x, 100 * y, marker, ms=5, color=colour(index), label=f"{model}, {start}")
        axes.set(xlabel=name, ylabel="gap in points")
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.label_outer()
    legend_above(figure, across=3)
    return figure
