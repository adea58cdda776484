"""Defines a node's reply to each request, and checks one that the server reads.

A reply has a MetricRecord "metrics", a ConfigRecord "about" if it has text, and one ArrayRecord
for each part of its bundle. Under masks, a client sends only what `in_clear` returns, beside its
masked `contribution`. The reply to an `Evaluate` is in `scored.py`.

Every `read` raises `BadReplyError` for one that cannot be right.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from flwr.app import ConfigRecord, ConfigRecordValues, Message, RecordDict

from fedweave.core.settings.values import MOST_CLIENTS
from fedweave.core.tensors import Bundle
from fedweave.datasets.device_metadata import DeviceData
from fedweave.federation import protocol
from fedweave.federation.figures import Figures, as_metrics, read_figures
from fedweave.federation.protocol import BadReplyError, read_count
from fedweave.federation.quantizer import Contribution
from fedweave.federation.refusals import short_text
from fedweave.federation.reply_content import PRIVATE, about_of, content_of, has_metric
from fedweave.federation.score_sheet import BASELINE, ScoreSheet, written
from fedweave.federation.version import Release, version_mismatch
from fedweave.training.tasks import Sums

MOST_EXAMPLES = 10**9


class Reply(Protocol):
    def to_content(self) -> RecordDict: ...


@dataclass(frozen=True)
class Introduction:
    """Answers a `Handshake`."""

    client: int
    train: int = 0
    validation: int = 0
    test: int = 0
    statistics: Bundle = field(default_factory=dict)
    device: str = "cpu"
    hardware: str = "CPU"
    baseline: Sums | None = None  # of the trivial baseline on its test examples, if asked
    shares_scores: bool = True

    def to_content(self) -> RecordDict:
        metrics = {
            "client-id": self.client,
            "train-examples": self.train,
            "validation-examples": self.validation,
            "test-examples": self.test,
        }
        numbers, histograms = written({BASELINE: self.baseline or {}})
        metrics |= numbers | ({} if self.shares_scores else {PRIVATE: 1})
        about: dict[str, Any] = {"device": self.device, "hardware": self.hardware, **histograms}
        return content_of(metrics, self.statistics, about)

    def contribution(self) -> Contribution:
        return Contribution(self.statistics, self.train)

    def in_clear(self, share_scores: bool = True) -> Self:
        return replace(self, statistics={})

    @classmethod
    def read(cls, reply: Message, statistics_schema: Bundle, sheet: ScoreSheet) -> Self:
        train, validation, test = (
            read_count(reply, f"{split}-examples", most=MOST_EXAMPLES)
            for split in ("train", "validation", "test")
        )
        statistics = protocol.read_checked_bundle(reply, statistics_schema)
        device, hardware = (short_text(about_of(reply).get(k, "")) for k in ("device", "hardware"))
        baseline = None
        if any(has_metric(reply, f"{BASELINE}-{name}") for name in sheet.shared):
            baseline = sheet.read_row(reply, BASELINE, sheet.shared, test)
        sizes = train, validation, test
        shares = not has_metric(reply, PRIVATE)
        return cls(read_client(reply), *sizes, statistics, device, hardware, baseline, shares)


@dataclass(frozen=True)
class Receipt:
    """Holds what a client says of its training beside the sum."""

    examples: int  # which the server knows from the handshake
    kept_state: bool
    figures: Figures = field(default_factory=dict)  # only read, from a reply without masks

    def to_content(self) -> RecordDict:
        return content_of({"num-examples": self.examples, "kept-state": int(self.kept_state)})

    @classmethod
    def read(cls, reply: Message, most_examples: int) -> Self:
        examples = read_count(reply, "num-examples", 1, most_examples)
        return cls(examples, bool(read_count(reply, "kept-state", most=1)), read_figures(reply))


@dataclass(frozen=True)
class Trained:
    """Answers a `Train`."""

    examples: int
    loss: float
    kept_state: bool
    upload: Bundle  # as it travels when it is sent, and decoded when it is read
    bases: dict[str, str] = field(default_factory=dict)  # of its coded parts; see `Packed`
    figures: Figures = field(default_factory=dict)

    def to_content(self) -> RecordDict:
        metrics = {
            "num-examples": self.examples,
            "train-loss": self.loss,
            "kept-state": int(self.kept_state),
        }
        content = content_of(metrics | as_metrics(self.figures), self.upload)
        if self.bases:
            content[protocol.BASES] = ConfigRecord({**self.bases})
        return content

    def contribution(self) -> Contribution:
        return Contribution(self.upload, self.examples, self.loss)

    def in_clear(self, share_scores: bool = True) -> Receipt:
        return Receipt(self.examples, self.kept_state, self.figures)

    @classmethod
    def read(cls, reply: Message, upload: Bundle, most_examples: int) -> Self:
        receipt, loss = (
            Receipt.read(reply, most_examples),
            protocol.read_finite(reply, "train-loss"),
        )
        return cls(receipt.examples, loss, receipt.kept_state, upload, figures=receipt.figures)


@dataclass(frozen=True)
class Saved:
    """Answers a `SaveModel`."""

    has_best: bool  # whether models/best now holds its model of the selected round

    def to_content(self) -> RecordDict:
        return content_of({"kept-best": int(self.has_best)})

    @classmethod
    def read(cls, reply: Message) -> Self:
        return cls(bool(read_count(reply, "kept-best", most=1)))


@dataclass(frozen=True)
class Identity:
    """Answers an `Identify`."""

    release: Release
    nodes: int = 0  # in the simulation; a device cannot know of the others
    client: int = 0  # that a device says it is
    name: str = ""  # that a device gives itself

    def to_content(self) -> RecordDict:
        about = {**self.release.as_dict(), "name": self.name}
        return content_of({"nodes": self.nodes, "client-id": self.client}, about=about)

    @classmethod
    def read(cls, reply: Message) -> Self:
        release, name = Release.of(about := about_of(reply)), short_text(about.get("name", ""))
        if mismatch := version_mismatch(device=release, server=Release.here()):
            raise OtherProtocolError(mismatch)
        return cls(release, read_count(reply, "nodes"), read_client(reply), name)


class OtherProtocolError(BadReplyError):
    """The node speaks another protocol, so nothing else that it says can be read."""


@dataclass(frozen=True)
class ClassList:
    """Answers a `ListClasses`."""

    client: int
    classes: list[str]
    data: DeviceData = field(default_factory=DeviceData)

    def to_content(self) -> RecordDict:
        about: dict[str, ConfigRecordValues] = {"classes": self.classes}
        about["data"] = self.data.model_dump_json()
        return content_of({"client-id": self.client}, about=about)

    @classmethod
    def read(cls, reply: Message, most_classes: int) -> Self:
        client, classes = read_client(reply), protocol.read_texts(about_of(reply), "classes")
        if len(classes) > most_classes:
            raise BadReplyError(f"it names {len(classes)} classes")
        try:
            data = DeviceData.model_validate_json(str(about_of(reply).get("data")))
        except ValueError:
            raise BadReplyError("it describes its data in a way that cannot be right") from None
        return cls(client, classes, data)


def read_client(reply: Message) -> int:
    """Return the number of the client that a node says it is."""
    return read_count(reply, "client-id", most=MOST_CLIENTS - 1)
