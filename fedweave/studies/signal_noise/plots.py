"""The pictures of `signal_noise`."""

from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedweave.reports.plots import Picture, make_panels
from fedweave.studies.drawing import colour, draw_means, legend_above, log_axis_at
from fedweave.studies.records import Records


def pictures_of(grid: Records, filters: Records, angles: Records) -> Iterator[Picture]:
    yield Picture(
        "test-error",
        "Test error at equal training loss, with 95% intervals over seeds. Below each panel is "
        "the paper's bound, up to constants: one factor in its exponent is fitted to these errors.",
        _errors(grid),
    )
    yield Picture(
        "decomposition",
        "Signal learning Γ, and noise memorization P summed over the samples of the filter's own "
        "class. Each line is a filter, at the first seed.",
        _decomposition(filters),
    )
    yield Picture("angles", "After pre-training on a signal at an angle.", _angles(angles))


def _errors(grid: Records) -> Figure:
    hs = sorted(grid.levels("h"))
    figure, panels = make_panels(2 * len(hs), len(hs), height=2.3)
    measured, bounds = panels[: len(hs)], panels[len(hs) :]
    for row, column, label in (
        (measured, "test_error", "test error"),
        (bounds, "fitted_bound", "bound, up to constants"),
    ):
        for h, axes in zip(hs, row, strict=True):
            for index, share in enumerate(sorted(grid.levels("misaligned"))):
                rows, name = grid.where(h=h, misaligned=share), f"{share:.0%} misaligned"
                draw_means(axes, rows, "tau", column, color=colour(index), label=name)
            log_axis_at(axes, grid.levels("tau"))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        top = max(axes.get_ylim()[1] for axes in row)
        for axes in row:
            axes.set_ylim(0, top)
            axes.label_outer()
        row[0].set_ylabel(label)
    for h, axes in zip(hs, measured, strict=True):
        axes.set_title(f"h = {h:g}")
    figure.supxlabel("local steps τ", fontsize=9)
    legend_above(figure, across=5)
    return figure


def _decomposition(filters: Records) -> Figure:
    corners = filters.groups("h", "tau")
    figure, panels = make_panels(2 * len(corners), len(corners), height=2.1)
    for at, (column, label) in enumerate((("gamma", "signal Γ"), ("p_own_class", "noise Σ P"))):
        row = panels[at * len(corners) : (at + 1) * len(corners)]
        for ((h, tau), records), axes in zip(corners.items(), row, strict=True):
            for (_, _, aligned), rows in records.groups("side", "filter", "aligned").items():
                name = "aligned at the start" if aligned else "misaligned at the start"
                lines = axes.plot(rows.column("round"), rows.column(column), label=name)
                lines[0].set(color=colour(not aligned), lw=0.8 if aligned else 1.8)
            axes.set(
                xlabel="round", ylabel=label, ylim=(0, 1.05 * max(filters.column(column)) or 1)
            )
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.set_title("" if at else f"h = {h:g}, τ = {tau}")
            axes.label_outer()
    legend_above(figure)
    return figure


def _angles(angles: Records) -> Figure:
    figure, (aligned, error) = make_panels(2, 2, height=3.0)
    draw_means(aligned, angles.where(start="pretrained"), "angle", "misaligned", color=colour(0))
    for index, (start, label) in enumerate(
        (("pretrained", "pretrained"), ("shrunk", "pretrained, then shrunk"))
    ):
        rows = angles.where(start=start)
        draw_means(error, rows, "angle", "test_error", color=colour(index), label=label)
    for axes, column, label in (
        (aligned, "misaligned", "misaligned filters"),
        (error, "test_error", "test error"),
    ):
        random = angles.where(start="random").mean(column)
        axes.axhline(random, color="0.4", ls="--", lw=1, label="random start")
        axes.set(xlabel="angle in degrees", ylabel=label, xticks=range(0, 181, 45))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_above(figure)
    return figure
