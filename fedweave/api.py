"""Runs an experiment from Python, and opens what it leaves. Import these from `fedweave`."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedweave.comparisons.reports.entries import MANIFEST, Manifest
from fedweave.comparisons.reports.records import overview_records, result_records
from fedweave.comparisons.reports.results import make_scenarios
from fedweave.comparisons.reports.sites import site_records
from fedweave.errors import require_extra
from fedweave.serving.prediction import Classifier, TrainedModel, load_model
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import RoundChoice

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = [
    "Classifier",
    "Comparison",
    "Run",
    "TrainedModel",
    "compare",
    "load_model",
    "open_run",
    "run",
]


@dataclass(frozen=True)
class Run:
    """A run folder. Each property reads its file anew, so it follows a run that is under way."""

    path: Path

    @property
    def settings(self) -> dict[str, Any]:
        return RunFolder(self.path).read_settings().as_dict()

    @property
    def summary(self) -> dict[str, Any]:
        return RunFolder(self.path).read_summary()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A record for each round."""
        return list(RunFolder(self.path).read_metrics())

    @property
    def mixing(self) -> NDArray[np.floating] | None:
        """Clients × clients weights, if the strategy has them."""
        return RunFolder(self.path).read_mixing()

    def model(
        self,
        client: int | str | None = None,
        trust: str | None = None,
        round: RoundChoice | None = None,
    ) -> TrainedModel:
        """Load the global model, or that of `client`. See `load_model`."""
        return load_model(self.path, client, trust, round)


@dataclass(frozen=True)
class Comparison:
    """The folder of a comparison. Each property reads its runs anew."""

    path: Path

    @property
    def table(self) -> "DataFrame":
        """A row for each strategy in each setting, as in `table.csv`."""
        return _frame(overview_records(make_scenarios(Manifest.load(self.path))))

    @property
    def results(self) -> "DataFrame":
        """A row for each run, as in `results.csv`. `open_run` opens its `folder`."""
        return _frame(result_records(make_scenarios(Manifest.load(self.path))))

    @property
    def sites(self) -> "DataFrame":
        """A row for each site, as in `sites.csv`."""
        return _frame(site_records(make_scenarios(Manifest.load(self.path))))


def run(*overrides: str) -> Run:
    """Train as `fedweave run` does, from the same KEY=VALUE overrides, and wait for the end."""
    from fedweave.conf.compose import composing_new
    from fedweave.datasets.loading import listing_once
    from fedweave.engines.launch import execute, prepare_new

    with listing_once(), composing_new(overrides) as settings:
        execute(plan := prepare_new(settings))
    return Run(plan.folder.path)


def compare(*overrides: str) -> Comparison:
    """Compare as `fedweave compare` does, from the same overrides, and wait for the end."""
    from fedweave.comparisons import comparison

    require_extra("pandas", "plots", "fedweave.compare")
    return Comparison(comparison.compare(overrides))


def open_run(path: str | os.PathLike[str]) -> Run | Any:
    """Open a `Run` or a `Comparison`. It is typed so that code which opens runs needs no check."""
    if ((folder := RunFolder(Path(path)).path) / MANIFEST).is_file():
        Manifest.load(folder)  # which refuses a damaged one
        return Comparison(folder)
    return Run(RunFolder.open(folder).path)


def _frame(records: list[dict[str, Any]]) -> "DataFrame":
    require_extra("pandas", "plots", "A comparison's table")
    from pandas import DataFrame

    # A metric that no run has would be a column of objects.
    return DataFrame([{key: math.nan if v is None else v for key, v in r.items()} for r in records])
