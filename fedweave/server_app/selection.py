"""Finds the round that validation selects, and counts the evaluations since."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from fedweave.core.metrics import METRICS, task_in
from fedweave.federation.exchanges.scores import SCORED_IMAGES
from fedweave.federation.score_sheet import NOT_FINITE
from fedweave.server_app.common_clients import Result, compare_on_common, have_same_clients
from fedweave.store.run_folder import RoundRecord

# Marks the record of a round that was evaluated only for being the last.
OFF_SCHEDULE = "off_schedule"
# In the record of a round whose clients were not those of the best one: how the two compared.
COMPARED = "compared"
# The share by which a loss must be lower to break a tie, so that noise does not.
LOSS_MARGIN = 1e-3


@dataclass
class Selection:
    ties: str  # `eval.ties`
    record: RoundRecord = field(default_factory=dict)  # of the selected round
    first: RoundRecord = field(default_factory=dict)  # of the first round that was considered
    previous: int = 0  # the round that was selected before it
    evaluations_since: int = 0  # the score last improved
    latest: int = 0  # the last round that was considered
    results: Counter[str] = field(default_factory=Counter)  # of comparisons on common clients
    open_since: int = 0  # the comparisons on end that the totals could not decide

    @classmethod
    def among(cls, records: Iterable[RoundRecord], ties: str, goes_on: bool = False) -> Self:
        """Select as an unbroken run would, for which only its end is evaluated off schedule."""
        selection, record = cls(ties), {}
        for record in records:
            if OFF_SCHEDULE not in record:
                selection.consider(record)
        if OFF_SCHEDULE in record and not goes_on:
            selection.consider(record)
        return selection

    @property
    def round(self) -> int:
        """Return the selected round, or 0 while there is none."""
        return int(self.record.get("round", 0))

    def compare(self, record: RoundRecord) -> RoundRecord:
        """Return what a new round's record must hold before it is considered.

        The result is stored, so that a resume selects the same after a site's scores are deleted.
        """
        if not (self.record and _may_be_selected(record)) or have_same_clients(record, self.record):
            return {}
        result, clients = compare_on_common(record, self.record, self._criteria(record))
        return {COMPARED: {"with_round": self.round, "common_clients": clients, "result": result}}

    def consider(self, record: RoundRecord) -> None:
        if not _may_be_selected(record):
            return
        self.first, self.latest = self.first or record, record["round"]
        if COMPARED in record:
            self.results[result := record[COMPARED]["result"]] += 1
            wins_tie = self.ties == "loss"  # the losses are of other clients, and tend to fall
        else:
            result = (
                _compare(record, self.record, self._criteria(record)) if self.record else "better"
            )
            wins_tie = self._wins_tie(record)
        self.open_since = self.open_since + 1 if result == "open" else 0
        # The best round keeps its place for as many open comparisons as it has withstood others.
        # So a short absence does not cost it, and a lasting one does not freeze the selection.
        if result == "better" or self.open_since > self.evaluations_since:
            self.evaluations_since = self.open_since = 0
            self.previous, self.record = self.round, record
        elif result != "open":
            self.evaluations_since += 1
            if result == "equal" and wins_tie:
                self.previous, self.record = self.round, record

    def summary(self) -> dict[str, Any]:
        """Say how many rounds were compared on common clients, if any were."""
        counts = {"on_common_clients": self.results.total(), "open": self.results["open"]}
        return {"comparisons": counts} if self.results else {}

    def _criteria(self, record: RoundRecord) -> list[str]:
        """List what to compare a round by. A resumed run keeps to the metrics it began with."""
        return [n for n in _criteria(record, self.record) if f"validation_{n}" in self.first]

    def _wins_tie(self, record: RoundRecord) -> bool:
        """Compare the losses, since a small site is often all right while it is barely trained."""
        loss, best = (each.get("validation_loss") for each in (record, self.record))
        if self.ties != "loss" or loss is None:
            return False
        return best is None or bool(loss < (1 - LOSS_MARGIN) * best)

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and self.evaluations_since >= patience


def _criteria(*records: RoundRecord) -> list[str]:
    """List the metrics that their task selects by, as far as all these rounds have them."""
    names = task.selects_by if (task := task_in(records[0])) else ()
    return [n for n in names if all(each.get(f"validation_{n}") is not None for each in records)]


def _compare(later: RoundRecord, best: RoundRecord, names: list[str]) -> Result:
    """Judge two rounds of the same clients, each by the worst of these metrics or by its loss."""

    def standing(record: RoundRecord, name: str) -> float:
        score = record.get(f"validation_{name}")
        return -math.inf if score is None else METRICS[name].sign * float(score)

    names = names or ["loss"]
    ours, theirs = (min(standing(each, name) for name in names) for each in (later, best))
    return "better" if ours > theirs else "equal" if ours == theirs else "worse"


def _may_be_selected(record: RoundRecord) -> bool:
    is_validated = _criteria(record) or record.get("validation_loss") is not None
    # Exact counts are outside a private run's ε, and so must not choose its model.
    if not is_validated or "epsilon" in record:
        return False
    if any(NOT_FINITE in reason for reason in record.get("unscored", {}).values()):
        return False  # that client's model of this round is of no use
    return SCORED_IMAGES in record or "unscored" not in record
