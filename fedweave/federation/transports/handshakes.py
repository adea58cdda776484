"""Shakes hands with each device when it connects, and again when a reply of it is refused."""

import math
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakSet

from flwr.app import Message, RecordDict

from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.registry import DuplicateClientError
from fedweave.federation.replies import read_client
from fedweave.federation.state import RunState
from fedweave.federation.transports.nodes import Call, Node, Nodes
from fedweave.federation.transports.starts import Start, read_lacking
from fedweave.federation.transports.vouching import Rosters

MakeBatch = Callable[[Node, list[Message], RecordDict | None], Message]


class Handshakes:
    def __init__(
        self, nodes: Nodes, run: RunState, out: str, start: Start | None, make_batch: MakeBatch
    ) -> None:
        self._nodes, self._run, self._registry, self._out = nodes, run, run.registry, out
        self._start = start  # unless the devices draw the starting weights themselves
        self._make_batch = make_batch
        self.rosters = Rosters(len(run.registry.clients))
        self.in_flight: dict[Call, Message] = {}
        self._joined: WeakSet[Node] = WeakSet()
        self._due: WeakKeyDictionary[Node, float] = WeakKeyDictionary()  # at once, if not listed
        self._lacking: WeakKeyDictionary[Node, set[str]] = WeakKeyDictionary()  # of the start

    @property
    def is_supplying(self) -> bool:
        """Tell whether starting weights are on their way to a device."""
        return any(call.node in self._lacking for call in self.in_flight)

    def ready(self) -> dict[int, Node]:
        """Return the nodes that can be sent a round, by their ids."""
        return {node.id: node for node in self._nodes.identified if node in self._joined}

    def advance(self, is_start: bool = False) -> None:
        """Register the nodes that have answered, and send the handshakes that are due."""
        # Only after the start is it known which of two claimants came first.
        tolerated = (BadReplyError,) if is_start else (BadReplyError, DuplicateClientError)
        for call in [each for each in self.in_flight if each.reply]:
            (reply,) = call.unpack([self.in_flight.pop(call)])
            sent = self._lacking.pop(call.node, set())
            try:
                if lacking := read_lacking(protocol.check_answered(reply).content):
                    self._supply(call.node, lacking, sent)
                else:
                    self._register(call.node, reply)
            except tolerated as error:
                self._nodes.turn_away(call.node, error)
        self._note_turned_away()
        for node in self._nodes.identified:
            if self._due.get(node, 0) <= time.monotonic():
                request = self._run.handshake(node.id)
                offer = self._start.offer(self._lacking.get(node, ())) if self._start else None
                batch = self._make_batch(node, [request], offer)
                (call,) = self._nodes.send([node], [batch])
                self.in_flight[call], self._due[node] = request, call.due

    def note_failure(self, client: int, reason: str) -> None:
        node = self._nodes.online.get(self._registry.clients[client].node)
        if node and reason not in protocol.ABSENCES:
            self._due[node] = 0  # it may have new data, or have lost the starting weights
        if self._nodes.records and reason != protocol.OFFLINE:
            self._nodes.records.note_error(client, reason)

    def _note_turned_away(self) -> None:
        self._registry.turned_away.clear()
        for node in self._nodes.turned_away:
            claim = node.identity.client if node.identity else node.client
            if claim is not None and node.client in (None, claim):  # a false claim is neither's
                self._registry.note_turned_away(claim, node.name, node.obstacle)

    def _supply(self, node: Node, lacking: set[str], sent: set[str]) -> None:
        """Shake hands again, and bring the starting tensors that the device has not found."""
        assert node.identity
        self._check_claim(node, node.identity.client)
        known = self._start.body.keys() | self._start.rest.keys() if self._start else set()
        if not (lacking & known) - sent:
            raise BadReplyError(
                "it asks for starting weights that it was sent, or for unknown ones"
            )
        self._lacking[node], self._due[node] = lacking | sent, 0

    def _check_claim(self, node: Node, client: int) -> None:
        self._nodes.check_claim(node, client)
        if client >= (clients := len(self._registry.clients)):
            node.is_refused = True
            raise BadReplyError(f"it is client {client}, and the run has clients={clients}")

    def _register(self, node: Node, reply: Message) -> None:
        registry = self._registry
        self._check_claim(node, client := read_client(reply))
        is_first = client not in registry.joined
        key = self.rosters.read_key(client, reply) if self._run.options.is_masked else b""
        registry.register(reply, self._nodes.grid, node.name)
        self.rosters.note(client, key)
        self._joined.add(node)
        node.obstacle = ""
        self._due[node] = math.inf
        if records := self._nodes.records:
            info = registry.clients[client]
            images = {"train": info.train, "validation": info.validation, "test": info.test}
            records.update_device(client, images=images)
            if is_first:
                records.audit("took_part", device=client, name=info.name, run=self._out)
