"""Defines what the round loop needs of a way to pace its rounds."""

import math
from typing import Any, Protocol

from flwr.app import MetricRecord

from fedweave.federation.exchanges.base import Exchange
from fedweave.federation.requests import BestRounds
from fedweave.store.run_folder import RoundRecord


class Scoring(Protocol):
    """Stands for an evaluation that is under way."""

    @property
    def exchange(self) -> Exchange[Any]: ...

    def result(self) -> MetricRecord: ...


class Pacing(Protocol):
    def queue(self, server_round: int) -> None:
        """Queue a round's training. The strategy's state stays as it is until `aggregate`."""

    def gather(self) -> None:
        """Wait until the round has its updates."""

    def aggregate(self) -> RoundRecord:
        """Update the strategy, and return the round's metrics."""

    def score(self, server_round: int, best_rounds: BestRounds | None) -> Scoring:
        """Queue the evaluation of the round that has just been aggregated."""

    def stop(self) -> None:
        """Note that no further round is played."""


def as_json(metrics: MetricRecord) -> RoundRecord:
    """Replace the numbers that JSON lacks, such as NaN, by None."""

    def or_none(number: float) -> float | None:
        return number if math.isfinite(number) else None

    return {
        key: list(map(or_none, value)) if isinstance(value, list) else or_none(value)
        for key, value in metrics.items()
    }
