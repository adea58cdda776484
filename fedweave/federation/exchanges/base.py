"""Asks some clients one thing, and sorts their replies into the accepted and the failed.

Requests are made as a transport asks for them and replies are read as they come, so that only a
few of either are in memory at a time.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from flwr.app import Message

from fedweave.core.tensors import Bundle, Tensors
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.codecs.downlink import Delivery, Part
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.registry import needed_for
from fedweave.federation.requests import RoundRequest
from fedweave.federation.state import RunState

Outcome = TypeVar("Outcome")

log = logging.getLogger(__name__)


class ShortfallError(RunError):
    """Too few clients gave a good reply, and nothing was made of those that did."""


class NoQuorumError(ShortfallError):
    """Too few clients answered, and some that did not may do so if they are asked again."""


class Exchange(ABC, Generic[Outcome]):
    consequence: ClassVar[str]  # for a client that fails
    is_training: ClassVar[bool] = False

    def __init__(self, run: RunState, server_round: int, clients: Sequence[int]) -> None:
        self.server_round = server_round
        self.attempt = 1
        self.failures: dict[int, str] = {}
        self._run, self._strategy, self._registry = run, run.strategy, run.registry
        self._clients = clients
        self._asked: dict[int, int] = {}  # the client at each node
        self._accepted: dict[int, Any] = {}  # what `_read` made of each good reply
        self._refused: dict[int, str] = {}
        self._encoded: dict[str, tuple[Tensors, Part]] = {}  # the latest of each part
        self._spared: dict[int, int] = {}  # by client; see `Delivery`

    def requests(self) -> Iterator[Message]:
        """Make a request for each client that is online, from the strategy's state as it is now.

        Whatever was taken in before is forgotten.
        """
        self._forget_replies()
        return self._requests()

    def take(self, reply: Message) -> bool:
        """Read a reply at once, ahead of `collect`, and say whether it is accepted.

        Neither the reply is kept, nor does the strategy's state change.
        """
        # A reply that the SuperLink writes for a lost node names no client, and so is none.
        if (client := self._asked.pop(reply.metadata.src_node_id, None)) is None:
            return False
        try:
            self._accepted[client] = self._read(client, protocol.check_answered(reply))
        except BadReplyError as error:
            self._refused[client] = str(error)
        return client in self._accepted

    def reject(self, client: int, reason: str) -> None:
        """Leave out a client whose reply has added nothing to a sum, even if it was accepted."""
        self._asked = {node: each for node, each in self._asked.items() if each != client}
        self._accepted.pop(client, None)
        self._refused[client] = reason

    @property
    def refused(self) -> dict[int, str]:
        """Say why each reply that was taken or rejected so far is left out."""
        return dict(self._refused)

    def needed(self) -> int:
        """Count the accepted replies that the exchange insists on."""
        return 1

    def replace_offline(self) -> bool:
        """Put others in the place of offline clients before another try. Tell if any came in."""
        return False

    @abstractmethod
    def collect(self, replies: Iterable[Message]) -> Outcome:
        """Check the replies, note the clients that failed, and return what the others gave."""

    @abstractmethod
    def _requests(self) -> Iterator[Message]: ...

    @abstractmethod
    def _read(self, client: int, reply: Message) -> Any:
        """Return what is to be kept of a reply, or raise `BadReplyError`."""

    def _forget_replies(self) -> None:
        self._accepted, self._refused = {}, {}

    def _largest_first(self) -> list[int]:
        """Order the clients by size, so that no worker is left with a large one at the end."""
        online = (client for client in self._clients if client not in self._registry.offline)
        return sorted(online, key=lambda client: -self._registry.clients[client].train)

    def _message(
        self, client: int, bundle: Bundle, kind: type[RoundRequest], **own: Any
    ) -> Message:
        """Address a request of this `kind` to the client. `own` has the fields that it adds."""
        run, info = self._run, self._registry.clients[client]
        parts = {part: self._encode(part, tensors) for part, tensors in bundle.items()}
        if run.downlink:
            delivery = run.downlink.deliver(client, self.server_round, parts, self.is_training)
        else:
            delivery = Delivery({part: each.plain for part, each in parts.items()})
        self._spared[client] = delivery.spared
        request = kind(
            run=run.options,
            server_round=self.server_round,
            state=run.versions_of(client),
            device=info.device,
            held=delivery.held,
            **own,
        )
        content = request.to_content(run.extra_config)
        content.update(delivery.records)
        self._asked[info.node] = client
        return Message(content, info.node, request.kind, group_id=str(self.server_round))

    def _encode(self, part: str, tensors: Tensors) -> Part:
        """Encode a part, only once if it goes to one client after another."""
        if part not in self._encoded or self._encoded[part][0] is not tensors:
            if downlink := self._run.downlink:
                self._encoded[part] = tensors, downlink.prepare(part, tensors)
            else:
                narrowed = protocol.narrow(tensors, self._strategy.transfer)
                self._encoded[part] = tensors, Part(protocol.to_record(narrowed))
        return self._encoded[part][1]

    def _accept(self, replies: Iterable[Message]) -> dict[int, Any]:
        """Return what was read of each good reply, of these and those taken, in client order."""
        for reply in replies:
            self.take(reply)
        accepted, failures = self._accepted, dict(self._refused)
        for client in set(self._clients) - accepted.keys() - failures.keys():
            is_offline = client in self._registry.offline
            failures[client] = protocol.OFFLINE if is_offline else protocol.TOO_LATE
        self.failures = {c: self._registry.explain(c, failures[c]) for c in sorted(failures)}
        for client in self.failures:
            if self._run.downlink:
                self._run.downlink.note_failure(client, failures[client], self.is_training)
            self._registry.on_failure(client, failures[client])
        self._check_quorum(len(accepted), sum(r in protocol.ABSENCES for r in failures.values()))
        for client, reason in self.failures.items():
            who = self._registry.label(client)
            log.warning(
                "Round %d: client %s %s: %s", self.server_round, who, self.consequence, reason
            )
        return dict(sorted(accepted.items()))

    def _check_quorum(self, answered: int, absent: int) -> None:
        needed, quorum = self.needed(), self._strategy.quorum
        if answered >= needed or not self.failures:
            return
        client, reason = next(iter(self.failures.items()))
        is_quorum = needed == needed_for(quorum, len(self._clients))
        rule = f"quorum={quorum}" if is_quorum else "the strategy"
        shortfall = (
            f"{answered} of {len(self._clients)} answered, and {rule} needs {needed}"
            if answered
            else "every client failed"
        )
        error = NoQuorumError if answered + absent >= needed else ShortfallError
        who = self._registry.label(client)
        raise error(f"Round {self.server_round}: {shortfall}. Client {who}: {reason}")
