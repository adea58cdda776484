"""Lays out the sums of an evaluation, in a reply and in a total, whatever the task.

A *row* holds the task's sums for one model on some examples. In a reply, its values are called
"ROW-NAME", as in "global-test-correct".
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
from flwr.app import Message

from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError, read_count
from fedweave.federation.reply_content import about_of
from fedweave.federation.requests import RunOptions
from fedweave.training.tasks import Sums, Task
from fedweave.training.tasks.ranking import Histogram

# The models that a client scores. Each name also starts the names of that model's metrics.
OWN_MODEL, TRAINED_MODEL, GLOBAL_MODEL = "", "trained", "global"
SPLITS = ("test", "validation")
# Further rows, of test examples: those of which training has no copy and not the subject, those
# with an attacker's trigger, and all of them as the trivial baseline answers.
UNSEEN, TRIGGERED, BASELINE = "unseen", "triggered", "baseline"

NOT_FINITE = f"its model's scores are not finite{protocol.DIVERGED}"

Rows = dict[str, Sums]


def row_of(model: str, split: str) -> str:
    return f"{model}-{split}" if model else split


@dataclass(frozen=True)
class ScoreSheet:
    """Names the rows and sums of an evaluation. The server and all its clients have the same."""

    task: Task
    is_detailed: bool  # it has the sums that show something of the targets
    models: Sequence[str] = (OWN_MODEL,)
    sums_baseline: bool = False  # or else a client that may tell it does so in the handshake

    @classmethod
    def of(cls, task: Task, run: RunOptions, models: Sequence[str] = (OWN_MODEL,)) -> Self:
        is_detailed = run.per_class or (run.is_masked and task.masks_hide_details)
        return cls(task, is_detailed, models, is_detailed and run.is_masked and not run.simulation)

    @cached_property
    def shared(self) -> Sums:
        """The sums of no examples, for any model but a client's own."""
        return self.task.shared(self.task.schema(self.is_detailed))

    @cached_property
    def rows(self) -> Rows:
        """The sums of no examples, for each row of a total."""
        rows = {row_of(model, split): self.shared for model in self.models for split in SPLITS}
        rows |= dict.fromkeys(SPLITS, self.task.schema(self.is_detailed)) | {UNSEEN: self.shared}
        if self.task.has_classes:  # only their accuracy is recorded
            rows |= {row: {"examples": 0, "correct": 0} for row in (UNSEEN, TRIGGERED)}
        return rows | ({BASELINE: self.shared} if self.sums_baseline else {})

    def told(self, rows: Rows) -> Rows:
        """Keep what a client may tell of itself beside a masked sum."""
        return {row: self.task.brief(rows[row]) for row in self._told_rows}

    def read_row(self, reply: Message, row: str, schema: Sums, examples: int) -> Sums:
        """Read sums that are shaped like `schema`, or raise `BadReplyError`."""
        sums = {
            name: examples if name == "examples" else _read(reply, f"{row}-{name}", like, examples)
            for name, like in schema.items()
        }
        if fault := self.task.fault_in(sums):
            raise BadReplyError(f"its {fault} cannot be")
        return sums

    def numbers(self, rows: Rows) -> list[float]:
        """Lay all sums but the histograms end to end, so that they can be added to others'."""
        numbers: list[float] = []
        for row, schema in self.rows.items():
            sums = rows.get(row, schema)
            for name in schema:
                if type(value := sums[name]) is list:
                    numbers += value
                elif name == "loss":  # infinite if a right answer is ruled out, which no sum holds
                    numbers += (0, 1) if math.isinf(value) else (value, 0)
                elif type(value) is not Histogram:
                    numbers.append(value)
        return numbers

    def histograms(self, rows: Rows) -> Iterator[tuple[str, Histogram]]:
        """Yield each row of a total that has a histogram, with that of `rows` or an empty one."""
        for row, schema in self.rows.items():
            if "histogram" in schema:
                yield row, rows.get(row, schema)["histogram"]

    def rows_of(self, numbers: Sequence[float], histograms: Mapping[str, Histogram]) -> Rows:
        """Undo `numbers` and `histograms`."""
        rest = iter(numbers)

        def take(row: str, name: str, like: Any) -> Any:
            if isinstance(like, Histogram):
                return histograms.get(row, like)
            if isinstance(like, list):
                return list(map(type(like[0]), islice(rest, len(like))))
            value = type(like)(next(rest))
            return math.inf if name == "loss" and next(rest) else value

        return {
            row: {name: take(row, name, like) for name, like in schema.items()}
            for row, schema in self.rows.items()
        }

    @cached_property
    def _told_rows(self) -> list[str]:
        return [row_of(m, split) for m in self.models if m != GLOBAL_MODEL for split in SPLITS]


def written(rows: Rows) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the rows' numbers, and their histograms as bytes. Neither counts the examples."""
    numbers, histograms = {}, {}
    for row, sums in rows.items():
        for name, value in sums.items():
            if type(value) is Histogram:
                histograms[f"{row}-{name}"] = np.array([value.cells, value.counts], "<i4").tobytes()
            elif name != "examples":
                numbers[f"{row}-{name}"] = value
    return numbers, histograms


def _read(reply: Message, key: str, like: Any, examples: int) -> Any:
    if type(like) is int:
        return read_count(reply, key, most=examples)
    if type(like) is float:
        if math.isnan(value := protocol.read_number(reply, key)):
            raise BadReplyError(NOT_FINITE)
        return value
    if type(like) is Histogram:
        return _read_histogram(reply, key, like.size)
    values: Any = reply.content["metrics"].get(key)
    if not isinstance(values, list):
        raise BadReplyError(f"its reply has no {key}")
    kinds = set(map(type, values))
    if len(values) != len(like) or kinds != {type(like[0])} or not math.isfinite(sum(values)):
        raise BadReplyError(f"its {key} cannot be")
    return values


def _read_histogram(reply: Message, key: str, size: int) -> Histogram:
    if not isinstance(sent := about_of(reply).get(key), bytes) or len(sent) % 8:
        raise BadReplyError(f"its reply has no {key}")
    cells, counts = np.frombuffer(sent, "<i4").reshape(2, -1)
    if (np.diff(cells, prepend=-1, append=size) <= 0).any() or (counts <= 0).any():
        raise BadReplyError(f"its {key} cannot be")
    return Histogram(size, cells, counts)
