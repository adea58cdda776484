"""Defines a node's reply to each request, and checks one that the server reads.

A reply has a MetricRecord "metrics", a ConfigRecord "about" if it has text, and one ArrayRecord
for each part of its bundle. Under masks, a client sends only what `in_clear` returns, beside its
masked `contribution`.

Every `read` raises `BadReplyError` for one that cannot be right.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Protocol, Self

import torch
from flwr.app import ConfigRecord, ConfigRecordValues, Message, MetricRecord, RecordDict
from torch import Tensor

from fedweave.core.settings.values import MOST_CLIENTS
from fedweave.core.tensors import Bundle, Tensors
from fedweave.datasets.device_images import DeviceImages
from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError, read_count
from fedweave.federation.quantizer import Contribution
from fedweave.federation.refusals import short_text
from fedweave.federation.version import Release, version_mismatch
from fedweave.training.scoring import CERTAIN, CONFIDENCE_BINS

MOST_EXAMPLES = 10**9

# The models that a client scores. Each name also starts the names of that model's metrics.
OWN_MODEL, TRAINED_MODEL, GLOBAL_MODEL = "", "trained", "global"
MODELS = (OWN_MODEL, TRAINED_MODEL, GLOBAL_MODEL)

TALLIES = "tallies"  # the one part of an evaluation's sum
SPLITS = ("test", "validation")

PRIVATE = "keeps-scores"  # marks a reply whose site does not tell its own scores

NOT_FINITE = f"its model's scores are not finite{protocol.DIVERGED}"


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
    baseline: int | None = None  # its test images of its commonest training class, if asked
    shares_scores: bool = True

    def to_content(self) -> RecordDict:
        metrics = {
            "client-id": self.client,
            "train-examples": self.train,
            "validation-examples": self.validation,
            "test-examples": self.test,
        }
        metrics |= {} if self.baseline is None else {"baseline": self.baseline}
        metrics |= {} if self.shares_scores else {PRIVATE: 1}
        about = {"device": self.device, "hardware": self.hardware}
        return _content(metrics, self.statistics, about)

    def contribution(self) -> Contribution:
        return Contribution(self.statistics, self.train)

    def in_clear(self, share_scores: bool = True) -> Self:
        return replace(self, statistics={})

    @classmethod
    def read(cls, reply: Message, statistics_schema: Bundle) -> Self:
        train, validation, test = (
            read_count(reply, f"{split}-examples", most=MOST_EXAMPLES)
            for split in ("train", "validation", "test")
        )
        statistics = protocol.read_checked_bundle(reply, statistics_schema)
        device, hardware = (short_text(_about(reply).get(k, "")) for k in ("device", "hardware"))
        baseline = read_count(reply, "baseline", most=test) if _has(reply, "baseline") else None
        sizes = train, validation, test
        shares = not _has(reply, PRIVATE)
        return cls(read_client(reply), *sizes, statistics, device, hardware, baseline, shares)


@dataclass(frozen=True)
class Receipt:
    """Holds what a client says of its training beside the sum."""

    examples: int  # which the server knows from the handshake
    kept_state: bool

    def to_content(self) -> RecordDict:
        return _content({"num-examples": self.examples, "kept-state": int(self.kept_state)})

    @classmethod
    def read(cls, reply: Message, most_examples: int) -> Self:
        examples = read_count(reply, "num-examples", 1, most_examples)
        return cls(examples, bool(read_count(reply, "kept-state", most=1)))


@dataclass(frozen=True)
class Trained:
    """Answers a `Train`."""

    examples: int
    loss: float
    kept_state: bool
    upload: Bundle  # as it travels when it is sent, and decoded when it is read
    bases: dict[str, str] = field(default_factory=dict)  # of its coded parts; see `Packed`

    def to_content(self) -> RecordDict:
        metrics = {
            "num-examples": self.examples,
            "train-loss": self.loss,
            "kept-state": int(self.kept_state),
        }
        content = _content(metrics, self.upload)
        if self.bases:
            content[protocol.BASES] = ConfigRecord({**self.bases})
        return content

    def contribution(self) -> Contribution:
        return Contribution(self.upload, self.examples, self.loss)

    def in_clear(self, share_scores: bool = True) -> Receipt:
        return Receipt(self.examples, self.kept_state)

    @classmethod
    def read(cls, reply: Message, upload: Bundle, most_examples: int) -> Self:
        receipt, loss = (
            Receipt.read(reply, most_examples),
            protocol.read_finite(reply, "train-loss"),
        )
        return cls(receipt.examples, loss, receipt.kept_state, upload)


@dataclass(frozen=True)
class SplitScore:
    """Holds a client's counts on its test or its validation data."""

    examples: int
    loss: float  # summed over the examples; infinite if a right class is ruled out
    correct: dict[str, int]  # by model
    by_class: list[int]  # the images, then the answers, then the right answers; empty unless asked
    overconfidence: list[int] = field(default_factory=list)  # in each bin; likewise

    def tally(self) -> Tensor:
        """Lay the counts end to end, in a vector that can be added to other clients'."""
        loss = (0, 1) if math.isinf(self.loss) else (self.loss, 0)  # a sum holds no infinity
        correct = (self.correct.get(model, 0) for model in MODELS)
        values = [self.examples, *loss, *correct, *self.by_class, *self.overconfidence]
        return torch.tensor(values, dtype=torch.float64)

    @classmethod
    def of_tally(cls, tally: Tensor, classes: int) -> Self:
        examples, loss, infinite, *rest = tally.tolist()
        counts = map(int, rest)
        correct = {model: next(counts) for model in MODELS}
        by_class = list(islice(counts, 3 * classes))
        return cls(int(examples), math.inf if infinite else loss, correct, by_class, list(counts))


@dataclass(frozen=True)
class OwnScores:
    """Holds what a client says of its evaluation beside the sum."""

    examples: dict[str, int]  # by split; the server knows them from the handshake
    correct: dict[str, dict[str, int]]  # by split and model; empty if the site keeps them to itself

    def to_content(self) -> RecordDict:
        metrics = {f"{split}-examples": count for split, count in self.examples.items()}
        for split, correct in self.correct.items():
            metrics |= {_correct_key(model, split): count for model, count in correct.items()}
        return _content(metrics | ({} if self.correct else {PRIVATE: 1}))

    @staticmethod
    def are_withheld(reply: Message) -> bool:
        """Tell whether a reply to an `Evaluate` holds no scores."""
        metrics = reply.content.get("metrics")
        return isinstance(metrics, MetricRecord) and PRIVATE in metrics

    @classmethod
    def read(cls, reply: Message, sizes: Mapping[str, int], models: Sequence[str]) -> Self:
        _check_sizes(reply, sizes)
        if _has(reply, "diverged"):
            raise BadReplyError(NOT_FINITE)
        shared = {} if cls.are_withheld(reply) else sizes
        own = [model for model in models if model != GLOBAL_MODEL]
        return cls(dict(sizes), {s: _read_correct(reply, s, own, n) for s, n in shared.items()})


@dataclass(frozen=True)
class Scored:
    """Answers an `Evaluate`."""

    splits: dict[str, SplitScore]
    copies: int = 0  # test images of which training has a copy, or the subject
    correct_without_copies: int = 0  # if there are copies
    has_diverged: bool = False  # a model that it would serve gives scores that are not finite
    baseline: int | None = None  # as in an `Introduction`, for a sum; it never travels by itself
    is_private: bool = False  # the scores leave only inside a masked sum
    triggered: tuple[int, int] = (0, 0)  # test examples with a trigger, and those that it fooled

    def to_content(self) -> RecordDict:
        metrics: dict[str, float | list[int]] = {"diverged": 1} if self.has_diverged else {}
        if self.is_private:
            sizes = {f"{split}-examples": score.examples for split, score in self.splits.items()}
            return _content(metrics | sizes | {PRIVATE: 1})
        for split, score in self.splits.items():
            metrics |= {f"{split}-examples": score.examples, f"{split}-loss": score.loss}
            metrics |= {_correct_key(model, split): n for model, n in score.correct.items()}
            metrics |= {f"{split}-classes": score.by_class} if score.by_class else {}
            metrics |= {f"{split}-bins": score.overconfidence} if score.overconfidence else {}
        if self.copies:
            metrics |= {
                "copies": self.copies,
                "correct-without-copies": self.correct_without_copies,
            }
        if any(self.triggered):
            metrics |= dict(zip(("triggered", "triggered-correct"), self.triggered, strict=True))
        return _content(metrics)

    def contribution(self) -> Contribution:
        if self.has_diverged:
            raise BadReplyError(NOT_FINITE)
        tallies = {split: score.tally() for split, score in self.splits.items()}
        right = (
            self.correct_without_copies if self.copies else self.splits["test"].correct[OWN_MODEL]
        )
        tallies["copies"] = torch.tensor([self.copies, right], dtype=torch.float64)
        # With the test images that it is of, since a sum that leaves some out is no baseline.
        baseline = (
            (0, 0) if self.baseline is None else (self.baseline, self.splits["test"].examples)
        )
        tallies["baseline"] = torch.tensor(baseline, dtype=torch.float64)
        tallies["triggered"] = torch.tensor(self.triggered, dtype=torch.float64)
        return Contribution({TALLIES: tallies}, sum(s.examples for s in self.splits.values()))

    def in_clear(self, share_scores: bool = True) -> OwnScores:
        shared = self.splits if share_scores and not self.is_private else {}
        return OwnScores(
            {split: score.examples for split, score in self.splits.items()},
            {
                split: {model: n for model, n in score.correct.items() if model != GLOBAL_MODEL}
                for split, score in shared.items()
            },
        )

    @classmethod
    def of_sums(cls, tallies: Tensors, classes: int) -> Self:
        """Read a sum of contributions as the scores of one client that has all the examples."""
        copies, right = map(int, tallies["copies"])
        splits = {split: SplitScore.of_tally(tallies[split], classes) for split in SPLITS}
        baseline, covered = map(int, tallies["baseline"])
        is_whole = 0 < covered == splits["test"].examples
        tried, fooled = map(int, tallies["triggered"])
        whole = baseline if is_whole else None
        return cls(splits, copies, right, baseline=whole, triggered=(tried, fooled))

    @classmethod
    def nothing(cls, classes: int) -> Self:
        """Return the scores of a client without examples."""
        bins = [0] * CONFIDENCE_BINS if classes else []
        score = SplitScore(0, 0.0, dict.fromkeys(MODELS, 0), [0] * 3 * classes, bins)
        return cls(dict.fromkeys(SPLITS, score))

    @classmethod
    def read(
        cls, reply: Message, sizes: Mapping[str, int], models: Sequence[str], classes: int
    ) -> Self:
        """Read the scores of `models`. `classes` is 0 unless their counts were asked for."""
        _check_sizes(reply, sizes)
        splits = {}
        for split, size in sizes.items():
            correct = _read_correct(reply, split, models, size)
            by_class = _read_by_class(reply, split, classes, size, correct[OWN_MODEL])
            loss = protocol.read_number(reply, f"{split}-loss")
            if math.isnan(loss) or _has(reply, "diverged"):
                raise BadReplyError(NOT_FINITE)
            bins = _read_bins(reply, split, size) if classes else []
            splits[split] = SplitScore(size, loss, correct, by_class, bins)
        tried = read_count(reply, "triggered", 1, sizes["test"]) if _has(reply, "triggered") else 0
        triggered = tried, tried and read_count(reply, "triggered-correct", most=tried)
        if not _has(reply, "copies"):
            return cls(splits, triggered=triggered)
        copies = read_count(reply, "copies", 1, sizes["test"])
        right = read_count(reply, "correct-without-copies", most=sizes["test"] - copies)
        return cls(splits, copies, right, triggered=triggered)


@dataclass(frozen=True)
class Saved:
    """Answers a `SaveModel`."""

    has_best: bool  # whether models/best now holds its model of the selected round

    def to_content(self) -> RecordDict:
        return _content({"kept-best": int(self.has_best)})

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
        return _content({"nodes": self.nodes, "client-id": self.client}, about=about)

    @classmethod
    def read(cls, reply: Message) -> Self:
        release, name = Release.of(about := _about(reply)), short_text(about.get("name", ""))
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
    images: DeviceImages = field(default_factory=DeviceImages)

    def to_content(self) -> RecordDict:
        about: dict[str, ConfigRecordValues] = {"classes": self.classes}
        about["images"] = self.images.model_dump_json()
        return _content({"client-id": self.client}, about=about)

    @classmethod
    def read(cls, reply: Message, most_classes: int) -> Self:
        client, classes = read_client(reply), protocol.read_texts(_about(reply), "classes")
        if len(classes) > most_classes:
            raise BadReplyError(f"it names {len(classes)} classes")
        try:
            images = DeviceImages.model_validate_json(str(_about(reply).get("images")))
        except ValueError:
            raise BadReplyError("it describes its images in a way that cannot be right") from None
        return cls(client, classes, images)


def read_client(reply: Message) -> int:
    """Return the number of the client that a node says it is."""
    return read_count(reply, "client-id", most=MOST_CLIENTS - 1)


def _content(
    metrics: Mapping[str, float | list[int]],
    bundle: Bundle | None = None,
    about: Mapping[str, ConfigRecordValues] | None = None,
) -> RecordDict:
    content = RecordDict({part: protocol.to_record(each) for part, each in (bundle or {}).items()})
    content["metrics"] = MetricRecord({**metrics})
    if about:
        content["about"] = ConfigRecord({**about})
    return content


def _about(reply: Message) -> ConfigRecord:
    about = reply.content.get("about")
    return about if isinstance(about, ConfigRecord) else ConfigRecord()


def _has(reply: Message, key: str) -> bool:
    """Tell whether a reply whose metrics have been read before has this optional one."""
    return key in reply.content["metrics"]


def _check_sizes(reply: Message, sizes: Mapping[str, int]) -> None:
    if any(read_count(reply, f"{split}-examples") != sizes[split] for split in sizes):
        raise BadReplyError("its data has changed since it joined")


def _read_correct(reply: Message, split: str, models: Sequence[str], size: int) -> dict[str, int]:
    return {model: read_count(reply, _correct_key(model, split), most=size) for model in models}


def _read_bins(reply: Message, split: str, size: int) -> list[int]:
    sent = reply.content["metrics"].get(f"{split}-bins")
    sums = [each for each in sent if type(each) is int] if isinstance(sent, list) else []
    if len(sums) != CONFIDENCE_BINS or sum(map(abs, sums)) > CERTAIN * size:
        raise BadReplyError("its sums for the calibration cannot be")
    return sums


def _correct_key(model: str, split: str) -> str:
    return f"{model}-{split}-correct".removeprefix("-")


def _read_by_class(reply: Message, split: str, classes: int, size: int, correct: int) -> list[int]:
    if not classes:
        return []
    sent = reply.content["metrics"].get(f"{split}-classes")
    counts = [each for each in sent if type(each) is int] if isinstance(sent, list) else []
    images, answers, right = (counts[at * classes : (at + 1) * classes] for at in range(3))
    if (
        len(counts) == 3 * classes
        and (sum(images), sum(right)) == (size, correct)
        and sum(answers) <= size
        and all(0 <= r <= min(i, a) for i, a, r in zip(images, answers, right, strict=True))
    ):
        return counts
    raise BadReplyError("its counts for each class cannot be")
