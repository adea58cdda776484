"""The keys of `compare` and `report` that say how results are shown."""

from typing import Annotated, Literal

from pydantic import StringConstraints

from fedweave.comparisons.reports.metrics import MetricName
from fedweave.core.settings.values import Section
from fedweave.store.served_round import RoundChoice


class Display(Section):
    metric: MetricName | None = None
    round: RoundChoice = "best"  # by validation; a run without any has only its last
    rows: list[str] | None = None  # the axes whose values share a table
    spread: Literal["std", "interval"] = "std"
    best_test_round: bool = False
    caption: str | None = None
    label: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9:._-]+$")] = "tab:comparison"
