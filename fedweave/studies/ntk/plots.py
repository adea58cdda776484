"""The pictures of `ntk`."""

from collections.abc import Iterator
from statistics import median_low

from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from fedweave.reports.plots import Picture, make_panels
from fedweave.studies.drawing import colour, draw_means, legend_above, log_axis_at, log_scale
from fedweave.studies.ntk.experiments import Grams
from fedweave.studies.ntk.findings import DISTANCES
from fedweave.studies.records import Records


def pictures_of(
    results: Records, curves: Records, drift: Records, generalization: Records, grams: Grams | None
) -> Iterator[Picture]:
    steps, seed = median_low(results.levels("local_steps")), results[0]["seed"]
    shown = {"loss": "sum", "local_steps": steps, "seed": seed}
    yield Picture(
        "convergence",
        f"The squared residual with {steps} local steps, at seed {seed}. The claim of linear "
        "convergence is that each curve stays below its dashed line.",
        _residuals(results.where(**shown), curves.where(**shown)),
    )
    yield Picture(
        "rates",
        "The share of the squared residual that a round removes, and dashed the claimed least.",
        _rates(results.where(loss="sum")),
    )
    if grams:
        caption = f"Gram matrices on {results[0]['data']}, at seed {seed} and the smallest width."
        yield Picture("gram", caption, _grams(grams))
    if drift:
        yield Picture("drift", "Relative distances between Gram matrices.", _drift(drift))
    caption = "The generalization term beside what the networks score on test data."
    yield Picture("generalization", caption, _generalization(generalization))


def _residuals(results: Records, curves: Records) -> Figure:
    figure, panels = make_panels(len(results.levels("data")), 2, height=2.9)
    for data, axes in zip(results.levels("data"), panels, strict=True):
        for index, row in enumerate(results.where(data=data)):
            curve = curves.where(data=data, clients=row["clients"])
            rounds, tint = curve.column("round"), colour(index)
            axes.plot(rounds, curve.column("residual"), c=tint, label=f"{row['clients']} clients")
            claimed = [max(0, 1 - row["claimed_rate"]) ** at for at in rounds]
            axes.plot(rounds, claimed, c=tint, ls="--", lw=1)
        axes.set(title=data, xlabel="round", ylabel="squared residual")
        log_scale(axes)
    legend_above(figure)
    return figure


def _rates(results: Records) -> Figure:
    figure, panels = make_panels(len(results.levels("data")), 2, height=2.9)
    for data, axes in zip(results.levels("data"), panels, strict=True):
        for index, steps in enumerate(results.levels("local_steps")):
            rows, tint = results.where(data=data, local_steps=steps), colour(index)
            draw_means(axes, rows, "clients", "rate", band=False, c=tint, label=f"K = {steps}")
            draw_means(axes, rows, "clients", "claimed_rate", band=False, c=tint, ls="--", lw=1)
        axes.set(title=data, xlabel="clients", ylabel="rate")
        log_scale(axes)
        log_axis_at(axes, results.levels("clients"))
    legend_above(figure)
    return figure


def _grams(grams: Grams) -> Figure:
    matrices = {
        "closed form": grams.infinite,
        "federated": grams.federated,
        "federated − its transpose": grams.federated - grams.federated.T,
    }
    figure, panels = make_panels(3, 3, height=2.4)
    for (title, matrix), axes in zip(matrices.items(), panels, strict=True):
        cells = axes.imshow(matrix.numpy(), cmap="RdBu_r", norm=CenteredNorm())
        figure.colorbar(cells, ax=axes, shrink=0.75)
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def _drift(drift: Records) -> Figure:
    figure, panels = make_panels(len(drift.levels("data")), 2, height=2.9)
    for ((data,), rows), axes in zip(drift.groups("data").items(), panels, strict=True):
        for index, (key, name) in enumerate(DISTANCES.items()):
            draw_means(axes, rows, "width", key, band=False, c=colour(index), label=name.lower())
        axes.set(title=data, xlabel="width", ylabel="relative distance")
        log_scale(axes)
        log_axis_at(axes, drift.levels("width"))
    legend_above(figure)
    return figure


def _generalization(generalization: Records) -> Figure:
    figure, panels = make_panels(len(generalization.levels("data")), 2, height=3.1)
    lines = (("term", "term", "--"), ("test_loss", "test loss", ":"), ("test_error", "error", "-"))
    for data, axes in zip(generalization.levels("data"), panels, strict=True):
        for index, labels in enumerate(("true", "random")):
            rows = generalization.where(data=data, labels=labels)
            for key, name, dashes in lines:
                style = {"c": colour(index), "ls": dashes, "label": f"{name}, {labels} labels"}
                draw_means(axes, rows, "samples", key, band=False, **style)
        axes.axhline(1, color="0.8", lw=0.8, zorder=0)
        axes.set(title=data, xlabel="samples", ylim=(0, None))
        log_axis_at(axes, generalization.levels("samples"))
    legend_above(figure, across=2)
    return figure
