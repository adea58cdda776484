"""Shakes hands with each device when it connects, and again when a reply of it is refused."""

import json
import math
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary, WeakSet

from flwr.app import ConfigRecord, Message, RecordDict

from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.registry import DuplicateClientError
from fedweave.federation.replies import read_client
from fedweave.federation.state import RunState
from fedweave.federation.transports.batches import WEIGHTS, WEIGHTS_METADATA
from fedweave.federation.transports.nodes import Call, Node, Nodes
from fedweave.federation.transports.vouching import Rosters
from fedweave.models.model import Model

MakeBatch = Callable[[Node, list[Message], RecordDict], Message]


class Handshakes:
    def __init__(
        self, nodes: Nodes, run: RunState, out: str, start: Model | None, make_batch: MakeBatch
    ) -> None:
        self._nodes, self._run, self._registry, self._out = nodes, run, run.registry, out
        self._start = start  # the model whose weights go with a first handshake, if any do
        self._make_batch = make_batch
        self.rosters = Rosters(len(run.registry.clients))
        self.in_flight: dict[Call, Message] = {}
        self._joined: WeakSet[Node] = WeakSet()
        self._due: WeakKeyDictionary[Node, float] = WeakKeyDictionary()  # at once, if not listed
        self._has_weights: set[int] = set()  # by node id, which outlasts a restart

    def ready(self) -> dict[int, Node]:
        """Return the nodes that can be sent a round, by their ids."""
        return {node.id: node for node in self._nodes.identified if node in self._joined}

    def advance(self, is_start: bool = False) -> None:
        """Register the nodes that have answered, and send the handshakes that are due."""
        # Only after the start is it known which of two claimants came first.
        tolerated = (BadReplyError,) if is_start else (BadReplyError, DuplicateClientError)
        for call in [each for each in self.in_flight if each.reply]:
            (reply,) = call.unpack([self.in_flight.pop(call)])
            try:
                self._register(call.node, reply)
            except tolerated as error:
                if call.node.id in self._has_weights and not call.node.is_refused:
                    self._repeat(call.node)
                else:
                    self._nodes.turn_away(call.node, error)
        self._note_turned_away()
        for node in self._nodes.identified:
            if self._due.get(node, 0) <= time.monotonic():
                request = self._run.handshake(node.id)
                batch = self._make_batch(node, [request], self._weights_for(node))
                (call,) = self._nodes.send([node], [batch])
                self.in_flight[call], self._due[node] = request, call.due

    def note_failure(self, client: int, reason: str) -> None:
        node = self._nodes.online.get(self._registry.clients[client].node)
        if node and reason not in protocol.ABSENCES:
            self._repeat(node)
        if self._nodes.records and reason != protocol.OFFLINE:
            self._nodes.records.note_error(client, reason)

    def _note_turned_away(self) -> None:
        self._registry.turned_away.clear()
        for node in self._nodes.turned_away:
            claim = node.identity.client if node.identity else node.client
            if claim is not None and node.client in (None, claim):  # a false claim is neither's
                self._registry.note_turned_away(claim, node.name, node.obstacle)

    def _repeat(self, node: Node) -> None:
        """Shake hands again, since it may have new data, or have lost the starting weights."""
        self._due[node] = 0
        self._has_weights.discard(node.id)

    def _register(self, node: Node, reply: Message) -> None:
        registry, clients = self._registry, len(self._registry.clients)
        self._nodes.check_claim(node, client := read_client(protocol.check_answered(reply)))
        if client >= clients:
            node.is_refused = True
            raise BadReplyError(f"it is client {client}, and the run has clients={clients}")
        is_first = client not in registry.joined
        key = self.rosters.read_key(client, reply) if self._run.options.is_masked else b""
        registry.register(reply, self._nodes.grid, node.name)
        self.rosters.note(client, key)
        self._joined.add(node)
        node.obstacle = ""
        self._due[node] = math.inf
        if self._start:
            self._has_weights.add(node.id)
        if records := self._nodes.records:
            info = registry.clients[client]
            images = {"train": info.train, "validation": info.validation, "test": info.test}
            records.update_device(client, images=images)
            if is_first:
                records.audit("took_part", device=client, name=info.name, run=self._out)

    def _weights_for(self, node: Node) -> RecordDict:
        weights = RecordDict()
        if self._start and node.id not in self._has_weights:
            weights[WEIGHTS] = protocol.to_record(self._start.starting_weights())
            metadata = json.dumps(self._start.backbone_metadata())
            weights[WEIGHTS_METADATA] = ConfigRecord({"json": metadata})
        return weights
