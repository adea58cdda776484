"""Holds the runs of one strategy in one setting."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from fedweave.comparisons.reports.entries import Entry
from fedweave.comparisons.reports.folds import results_by_seed
from fedweave.comparisons.reports.names import strategy_name, title_of
from fedweave.comparisons.reports.statistics import Estimate, estimate


@dataclass(frozen=True)
class Row:
    strategy: str  # with its variant
    entries: list[Entry]  # of the chosen candidate, failed ones included
    candidates: dict[str, float | None]  # with their score on validation data
    names: Mapping[str, str] | None = None  # the user's, for this report

    @cached_property
    def title(self) -> str:
        """The name that the strategy's own file gives it, if any."""
        return title_of(self.first.settings.strategy) if self.runs else ""

    @cached_property
    def name(self) -> str:
        return strategy_name(self.strategy, self.names, self.title)

    @cached_property
    def runs(self) -> dict[int, Entry]:
        """The runs that have a result, by seed. A seed's folds are pooled into one."""
        return results_by_seed(self.entries)

    @property
    def seeds(self) -> set[int]:
        return {entry.seed for entry in self.entries}

    @property
    def status(self) -> str:
        """The status of the first run that has not finished, if there is one."""
        return str(min(self.entries, key=lambda entry: entry.finished).summary["status"])

    @property
    def chosen(self) -> list[str]:
        """The candidate that was chosen, or that of each fold."""
        return list({entry.fold: entry.candidate for entry in self.entries}.values())

    @property
    def first(self) -> Entry:
        return next(iter(self.runs.values()))

    @property
    def is_federated(self) -> bool:
        return all(entry.is_federated for entry in self.entries)

    @property
    def scored(self) -> str:
        return str(self.first.summary["scored"]) if self.runs else ""

    @property
    def epsilon(self) -> float | None:
        """The largest ε that one of its runs has spent, if they are private."""
        spent = (entry.metrics.get("epsilon") for entry in self.entries)
        return max((each for each in spent if each is not None), default=None)

    @property
    def lost_share(self) -> float:
        """The largest share of its updates that one of its runs lost."""
        runs = (each.summary for each in self.entries if each.summary.get("lost_updates"))
        return max((run["lost_updates"] / run["requested_updates"] for run in runs), default=0)

    @property
    def leaves_clients_out(self) -> bool:
        return any(run.summary.get("unscored_clients") for run in self.runs.values())

    @property
    def numbers(self) -> set[str]:
        return {key for run in self.runs.values() for key in run.numbers}

    def by_seed(self, metric: str) -> dict[int, float]:
        found = {seed: run.metrics.get(metric) for seed, run in self.runs.items()}
        return {seed: value for seed, value in found.items() if value is not None}

    def of_client(self, client: int) -> dict[int, float]:
        """Return one client's main score on test data, by seed."""
        found = {s: run.by_client[client] for s, run in self.runs.items()}
        return {seed: share for seed, share in found.items() if share is not None}

    def mean(self, metric: str) -> float:
        return fmean(self.by_seed(metric).values())

    def estimate(self, metric: str) -> Estimate | None:
        return estimate(list(self.by_seed(metric).values()))


Columns = dict[str, Callable[[Row], str]]
"""How to fill a row's cell, by the column's heading."""
