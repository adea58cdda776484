"""Defines a client's reply to an `Evaluate`, and checks one that the server reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict

from fedweave.federation.protocol import BadReplyError, read_count
from fedweave.federation.quantizer import Contribution
from fedweave.federation.reply_content import PRIVATE, content_of, has_metric
from fedweave.federation.score_sheet import (
    NOT_FINITE,
    SPLITS,
    TRIGGERED,
    UNSEEN,
    Rows,
    ScoreSheet,
    row_of,
    written,
)

# The parts of an evaluation's sum: one vector, and a histogram for each row that has one.
TALLIES, HISTOGRAMS = "tallies", "histograms"


@dataclass(frozen=True)
class OwnScores:
    """Holds what a client says of its evaluation beside the sum."""

    examples: dict[str, int]  # by split; the server knows them from the handshake
    rows: Rows  # empty if the site keeps its scores to itself

    def to_content(self) -> RecordDict:
        numbers, _ = written(self.rows)
        return content_of(_counted(self.examples) | (numbers or {PRIVATE: 1}))

    @staticmethod
    def are_withheld(reply: Message) -> bool:
        """Tell whether a reply to an `Evaluate` holds no scores."""
        metrics = reply.content.get("metrics")
        return isinstance(metrics, MetricRecord) and PRIVATE in metrics

    @classmethod
    def read(cls, reply: Message, sizes: Mapping[str, int], sheet: ScoreSheet) -> Self:
        _check_reply(reply, sizes)
        schemas = {} if cls.are_withheld(reply) else sheet.told(sheet.rows)
        return cls(dict(sizes), _read_splits(reply, sizes, sheet, schemas))


@dataclass(frozen=True)
class Scored:
    """Answers an `Evaluate`."""

    sheet: ScoreSheet
    rows: Rows  # the further ones only if it has such examples; the baseline only for a masked sum
    has_diverged: bool = False  # a model that it would serve gives scores that are not finite
    is_private: bool = False  # the scores leave only inside a masked sum

    @property
    def examples(self) -> dict[str, int]:
        return {split: self.rows[split]["examples"] for split in SPLITS}

    def to_content(self) -> RecordDict:
        metrics = _counted(self.examples) | ({"diverged": 1} if self.has_diverged else {})
        if self.is_private:
            return content_of(metrics | {PRIVATE: 1})
        further = {
            row: self.rows[row]["examples"] for row in (UNSEEN, TRIGGERED) if row in self.rows
        }
        numbers, histograms = written(self.rows)
        return content_of(metrics | _counted(further) | numbers, about=histograms)

    def summed_rows(self) -> Rows:
        """Return the rows that go into a total. Without copies, all test examples are unseen."""
        return {UNSEEN: self.rows["test"]} | self.rows

    def contribution(self, with_histograms: bool = True) -> Contribution:
        """Return what it adds to a sum. Without masks, histograms are quicker to add apart."""
        if self.has_diverged:
            raise BadReplyError(NOT_FINITE)
        rows = self.summed_rows()
        tensors = {TALLIES: {"scores": np.array(self.sheet.numbers(rows), np.float64)}}
        if with_histograms and (histograms := dict(self.sheet.histograms(rows))):
            tensors[HISTOGRAMS] = {row: each.dense() for row, each in histograms.items()}
        return Contribution(tensors, sum(self.examples.values()))

    def in_clear(self, share_scores: bool = True) -> OwnScores:
        shares = share_scores and not self.is_private
        return OwnScores(self.examples, self.sheet.told(self.rows) if shares else {})

    @classmethod
    def read(cls, reply: Message, sizes: Mapping[str, int], sheet: ScoreSheet) -> Self:
        _check_reply(reply, sizes)
        rows = _read_splits(reply, sizes, sheet, sheet.rows)
        for row in (UNSEEN, TRIGGERED):
            if row in sheet.rows and has_metric(reply, key := f"{row}-examples"):
                examples = read_count(reply, key, most=sizes["test"])
                rows[row] = sheet.read_row(reply, row, sheet.rows[row], examples)
        return cls(sheet, rows)


def _counted(examples: Mapping[str, int]) -> dict[str, int]:
    return {f"{row}-examples": count for row, count in examples.items()}


def _check_reply(reply: Message, sizes: Mapping[str, int]) -> None:
    if any(read_count(reply, f"{split}-examples") != sizes[split] for split in sizes):
        raise BadReplyError("its data has changed since it joined")
    if has_metric(reply, "diverged"):
        raise BadReplyError(NOT_FINITE)


def _read_splits(
    reply: Message, sizes: Mapping[str, int], sheet: ScoreSheet, schemas: Rows
) -> Rows:
    """Read each model's row for each split, as far as `schemas` has them."""
    return {
        row: sheet.read_row(reply, row, schemas[row], size)
        for split, size in sizes.items()
        for model in sheet.models
        if (row := row_of(model, split)) in schemas
    }
