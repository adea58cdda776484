"""The keys of `compare` and `report` that say how results are shown."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from fedweave.comparisons.reports.statistics import Spread
from fedweave.core.settings.values import Section
from fedweave.store.served_round import RoundChoice

ATTACK = "attack_success"

Name = Annotated[str, StringConstraints(min_length=1)]


class Display(Section):
    metric: Name | None = None  # which ranks; by default the task's main one
    better: Literal["higher", "lower"] | None = None  # of `metric`
    columns: list[Name] | None = None  # beside the metric
    plots: list[Name] | None = None  # each Y:X, or X alone for the metric against it
    width: Literal["column", "page"] = "column"  # of the figures
    names: dict[str, Name] | None = None  # to show, by strategy or variant
    round: RoundChoice = "best"  # by validation; a run without any has only its last
    rows: list[str] | None = None  # the axes whose values share a table
    spread: Spread = "std"  # what ±, bands and error bars are
    best_test_round: bool = False
    caption: str | None = None
    label: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9:._-]+$")] = "tab:comparison"

    @property
    def shown(self) -> list[str]:
        """The numbers beside the metric. Unless others are asked for, a backdoor shows."""
        return [ATTACK] if self.columns is None else self.columns

    @property
    def plotted(self) -> list[tuple[str, str]]:
        """The Y and the X of each plot that was asked for. Y is empty for the metric."""
        parts = (each.rpartition(":") for each in self.plots or ())
        return [(y.strip(), x.strip()) for y, _, x in parts]

    @property
    def spread_words(self) -> str:
        return "the standard deviation" if self.spread == "std" else "half the 95% t-interval"
