"""One request to each of some clients, and their replies."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.strategies.base.privacy import noisy_average, sample_in_secret
from fedweave.strategies.base.roster import needed_for, sample_clients, share_of_round
from fedweave.strategies.base.shelf import Shelf
from fedweave.tensors import Bundle, Parts, Tensors

if TYPE_CHECKING:
    from fedweave.strategies.base.server import ServerHalf

Parsed = TypeVar("Parsed")
Outcome = TypeVar("Outcome")

# Each metric, with the count in a reply that it comes from, and the split that was counted.
ACCURACIES = {
    "accuracy": ("test-correct", "test"),
    "validation_accuracy": ("validation-correct", "validation"),
}
TRAINED_ACCURACIES = {
    "trained_accuracy": ("trained-test-correct", "test"),
    "trained_validation_accuracy": ("trained-validation-correct", "validation"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upload:
    """One client's accepted answer to a training request."""

    client: int
    examples: int
    loss: float
    sent: Parts
    returned: Parts


class NoQuorumError(RunError):
    """Too few clients answered, and some that did not may do so if they are asked again."""


class Exchange(ABC, Generic[Outcome]):
    """Requests are made as they are asked for and replies are read as they come, so that only a
    few of either are in memory at a time."""

    kind: ClassVar[str]
    consequence: ClassVar[str]  # for a client that fails

    def __init__(
        self, half: "ServerHalf", server_round: int, clients: Sequence[int], config: ConfigRecord
    ) -> None:
        self.server_round = server_round
        self.attempt = 1
        self.failures: dict[int, str] = {}
        self._half, self._clients = half, clients
        self._config = {**config, protocol.SEED: half.seed, protocol.ROUND: server_round}
        self._config |= {protocol.TRANSFER: half.transfer}
        self._asked: dict[int, int] = {}  # the client at each node
        self._latest: dict[str, tuple[Tensors, ArrayRecord]] = {}

    @abstractmethod
    def requests(self) -> Iterator[Message]: ...

    @abstractmethod
    def collect(self, replies: Iterable[Message]) -> Outcome: ...

    def _largest_first(self) -> list[int]:
        """Or a round would end with one worker busy and the others waiting for it."""
        online = (client for client in self._clients if client not in self._half.offline)
        return sorted(online, key=lambda client: -self._half.members[client].train)

    def _request(self, client: int, bundle: Bundle) -> Message:
        half, content = self._half, RecordDict()
        for part, tensors in bundle.items():
            # A broadcast is encoded once.
            if part not in self._latest or self._latest[part][0] is not tensors:
                self._latest[part] = (
                    tensors,
                    protocol.to_record(protocol.narrow(tensors, half.transfer)),
                )
            content[part] = self._latest[part][1]
        turn = {
            protocol.ATTEMPT: self.attempt,
            protocol.STATE_VERSION: half.versions[client],
            protocol.COMMITTED_VERSION: half.committed_versions[client],
        }
        content["config"] = ConfigRecord(self._config | turn)
        node = half.members[client].node
        self._asked[node] = client
        return Message(content, node, self.kind, group_id=str(self.server_round))

    def _accept(
        self, replies: Iterable[Message], parse: Callable[[int, Message], Parsed], quorum: float = 0
    ) -> dict[int, Parsed]:
        """What `parse` makes of each good reply, in client order."""
        unanswered = set(self._clients)
        accepted, failures = {}, {}
        for reply in replies:
            # A reply that the SuperLink writes for a lost node names no client, and so is none.
            if (client := self._asked.pop(reply.metadata.src_node_id, None)) is not None:
                unanswered.discard(client)
                try:
                    accepted[client] = parse(client, protocol.check_answered(reply))
                except protocol.BadReplyError as error:
                    failures[client] = str(error)
        for client in unanswered:
            failures[client] = (
                protocol.OFFLINE if client in self._half.offline else protocol.TOO_LATE
            )
        self.failures = dict(sorted(failures.items()))
        self._check_quorum(len(accepted), quorum)
        for client, reason in self.failures.items():
            log.warning(
                "Round %d: client %d %s: %s", self.server_round, client, self.consequence, reason
            )
        return dict(sorted(accepted.items()))

    def _check_quorum(self, answered: int, quorum: float) -> None:
        needed = needed_for(quorum, len(self._clients))
        if answered >= needed or not self.failures:
            return
        client, reason = next(iter(self.failures.items()))
        shortfall = (
            f"{answered} of {len(self._clients)} answered, and quorum={quorum} needs {needed}"
            if answered
            else "every client failed"
        )
        absent = sum(reason in protocol.ABSENCES for reason in self.failures.values())
        error = NoQuorumError if answered + absent >= needed else RunError
        raise error(f"Round {self.server_round}: {shortfall}. Client {client}: {reason}")


class Training(Exchange[list[Upload]]):
    kind, consequence = protocol.TRAIN, "is left out"

    def __init__(self, half: "ServerHalf", server_round: int, config: ConfigRecord) -> None:
        self.rate = share_of_round(half.participation, half.seed, server_round)
        sampled = (
            sample_in_secret(half.trainers, self.rate)
            if half.privacy.noise_multiplier
            else sample_clients(half.trainers, half.participation, half.seed, server_round)
        )
        super().__init__(half, server_round, sampled, config)
        self._shelf = Shelf(half.scratch)
        self._sent: dict[int, Parts] = {}
        self._kept_state: dict[int, bool] = {}
        self._bytes_down = self._bytes_up = 0

    def requests(self) -> Iterator[Message]:
        self._half.server_round = self.server_round
        previous: Bundle = {}
        shelved: Parts = {}
        for block in self._half.in_blocks(self._largest_first()):
            for client, bundle in zip(block, self._half.send_to_each(block), strict=True):
                if not _same_parts(bundle, previous):
                    previous, shelved = bundle, self._shelf.keep(self._as_received(bundle))
                self._sent[client] = shelved
                request = self._request(client, bundle)
                self._bytes_down += protocol.count_bytes(request)
                yield request

    def collect(self, replies: Iterable[Message]) -> list[Upload]:
        """The good uploads in client order. The strategy's state is not yet touched."""
        form, members = self._half.upload_form(), self._half.members

        def parse(client: int, reply: Message) -> Upload:
            returned = protocol.read_checked_bundle(reply, form, self._half.transfer)
            examples = protocol.read_count(reply, "num-examples", 1, members[client].train)
            loss = protocol.read_number(reply, "train-loss")
            self._kept_state[client] = bool(protocol.read_count(reply, "kept-state", most=1))
            self._bytes_up += protocol.count_bytes(reply)
            return Upload(client, examples, loss, self._sent[client], self._shelf.keep(returned))

        try:
            return list(self._accept(replies, parse, self._half.quorum).values())
        except NoQuorumError:
            if self._half.privacy.noise_multiplier and not self._half.quorum:
                return []  # a private round can do without clients
            raise

    def apply(self, uploads: Sequence[Upload]) -> MetricRecord:
        half = self._half
        half.server_round = self.server_round
        half.update([self._in_private(uploads)] if half.privacy.noise_multiplier else uploads)
        self._shelf.close()
        self._sent, self._latest = {}, {}
        for upload in uploads:
            kept = self._kept_state[upload.client]
            half.versions[upload.client] = self.server_round if kept else 0
        examples = sum(upload.examples for upload in uploads)
        return MetricRecord(
            {
                "train_loss": _share(sum(up.loss * up.examples for up in uploads), examples),
                "bytes_up": self._bytes_up,
                "bytes_down": self._bytes_down,
                "sampled": len(self._clients),
                "failed": len(self.failures),
                **half.figures(),
            }
        )

    def _as_received(self, bundle: Bundle) -> Bundle:
        return {
            part: protocol.as_received(each, self._half.transfer) for part, each in bundle.items()
        }

    def _in_private(self, uploads: Sequence[Upload]) -> Upload:
        """The one upload that the strategy sees, so that all it does is post-processing."""
        half = self._half
        sent = self._as_received(half.send(0))
        trained = (upload.returned["model"] for upload in uploads)
        mean = noisy_average(sent["model"], trained, self.rate * half.clients, half.privacy)
        return Upload(0, 1, math.nan, sent, {"model": mean})


class Scoring(Exchange[MetricRecord]):
    kind, consequence = protocol.SCORE, "is not scored"

    def __init__(self, half: "ServerHalf", server_round: int, config: ConfigRecord) -> None:
        super().__init__(half, server_round, range(half.clients), config)

    def requests(self) -> Iterator[Message]:
        self._half.server_round = self.server_round
        for client in self._largest_first():
            yield self._request(client, self._half.send_for_scoring(client))

    def collect(self, replies: Iterable[Message]) -> MetricRecord:
        """Accuracy pooled over the clients, and for each client, with NaN where there is none."""
        reported = ACCURACIES | (
            TRAINED_ACCURACIES if protocol.AFTER_TRAINING in self._config else {}
        )

        def parse(client: int, reply: Message) -> dict[str, tuple[int, int]]:
            member = self._half.members[client]
            sizes = {"test": member.test, "validation": member.validation}
            if any(
                protocol.read_count(reply, f"{split}-examples") != sizes[split] for split in sizes
            ):
                raise protocol.BadReplyError("its data has changed since it joined")
            return {
                name: (protocol.read_count(reply, count, most=sizes[split]), sizes[split])
                for name, (count, split) in reported.items()
            }

        scores = self._accept(replies, parse)
        metrics = MetricRecord()
        for name in reported:
            counts = [scores[c][name] if c in scores else (0, 0) for c in self._clients]
            correct, sizes = zip(*counts, strict=True)
            metrics[name] = _share(sum(correct), sum(sizes))
            metrics[f"client_{name}"] = [_share(*count) for count in counts]
        return metrics


class Saving(Scoring):
    """Has each client write the model that it is scored with."""

    kind, consequence = protocol.SAVE_MODEL, "has not saved its model"

    def collect(self, replies: Iterable[Message]) -> MetricRecord:
        return MetricRecord({"saved": len(self._accept(replies, lambda client, reply: None))})


def _same_parts(bundle: Bundle, other: Bundle) -> bool:
    return bundle.keys() == other.keys() and all(bundle[part] is other[part] for part in bundle)


def _share(part: float, whole: int) -> float:
    return part / whole if whole else math.nan
