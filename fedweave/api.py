"""Runs an experiment from Python, and opens what it leaves. Import these from `fedweave`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedweave.prediction import Classifier, load_model
from fedweave.run_folder import RunFolder

__all__ = ["Classifier", "Run", "load_model", "open_run", "run"]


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
        round: Literal["last", "best"] = "last",
    ) -> Classifier:
        """The global model, or that of `client`. See `load_model`."""
        return load_model(self.path, client, trust, round)


def run(*overrides: str) -> Run:
    """Train as `fedweave run` does, from the same KEY=VALUE overrides, and wait for the end."""
    from fedweave.conf.compose import composing_new
    from fedweave.datasets.sources import listing_once
    from fedweave.engines.launch import execute, prepare_new

    with listing_once(), composing_new(overrides) as settings:
        execute(plan := prepare_new(settings))
    return Run(plan.folder.path)


def open_run(path: str | os.PathLike[str]) -> Run:
    return Run(RunFolder.open(Path(path)).path)
