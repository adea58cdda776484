"""Tracks the SuperNodes that are connected, and the messages on their way to them."""

import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from flwr.app import Message
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedweave import __version__
from fedweave.core.backoff import Backoff
from fedweave.federation import protocol
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.refusals import refusal
from fedweave.federation.registry import client_label
from fedweave.federation.replies import Identity, OtherProtocolError
from fedweave.federation.requests import Identify
from fedweave.federation.traffic import Traffic, wire_bytes
from fedweave.federation.transports.batches import BatchReply
from fedweave.federation.transports.mailbox import mailbox_of
from fedweave.federation.transports.waiting import Waiting
from fedweave.store.fleet_records import NODE_NAME, FleetRecords

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.03, 0.5
MOST_OBSTACLES = 4  # in one message
LOOK_SECONDS = 0.5  # between looks at who is connected, while replies are awaited
ABSENCE_BY_CODE = {
    ErrorCode.MESSAGE_UNAVAILABLE: protocol.DROPPED_OUT,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: protocol.TOO_LATE,
    ErrorCode.NODE_UNAVAILABLE: protocol.OFFLINE,
    ErrorCode.CLIENT_APP_CRASHED: protocol.DROPPED_OUT,
}

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Node:
    """Stands for one connection of a SuperNode. When it connects again, it is another."""

    id: int
    connected_at: str
    client: int | None  # that its key is bound to; only a kit binds keys
    identity: Identity | None = None
    is_refused: bool = False
    obstacle: str = ""  # why it is connected and has not joined
    next_question: float = 0  # when it is to be asked who it is

    @property
    def name(self) -> str:
        return self.identity.name if self.identity else ""

    @property
    def number(self) -> int | None:
        """The client that its key is bound to, or else the one that it says it is."""
        return self.identity.client if self.client is None and self.identity else self.client

    def __str__(self) -> str:
        if self.client is None:
            return f"Node {self.id}"
        return f"Device {client_label(self.client, self.name)}"

    def explain(self, reason: str) -> str:
        """Add both versions of fedweave to a reason, where they differ."""
        theirs = self.identity.release.version if self.identity else __version__
        if reason in protocol.ABSENCES or theirs == __version__:
            return reason
        versions = f" (it has fedweave {theirs}, and the server {__version__})"
        return reason.removesuffix(versions) + versions


@dataclass(eq=False)
class Call:
    node: Node
    request: Message
    due: float
    reply: Message | None = None  # a refusal, if none can come
    down: int = 0  # the bytes that have travelled, once it has a reply
    up: int = 0

    def unpack(self, requests: Sequence[Message]) -> list[Message]:
        """Return a reply to each of the requests in this batch, even if it failed as a whole."""
        try:
            batch = BatchReply.read(protocol.check_answered(self.reply), len(requests))
        except BadReplyError as error:
            return [refusal(request, self.node.explain(str(error))) for request in requests]
        for notice in batch.notices:
            log.warning("%s: %s", self.node, notice)
        pairs = zip(batch.contents, requests, strict=True)
        return [Message(content, reply_to=request) for content, request in pairs]


class Nodes:
    def __init__(self, grid: Grid, deadline: float, traffic: Traffic, run: Path) -> None:
        self.online: dict[int, Node] = {}
        self.records = FleetRecords.of_this_server()
        self.last_warning = ""
        self.grid, self.deadline, self._traffic = grid, deadline, traffic
        self._calls: dict[str, Call] = {}  # those without a reply, by their messages' ids
        self._introductions: list[Call] = []
        self._next_look = 0.0
        self._mailbox, self._waiting = mailbox_of(grid), Waiting(run, self.records)

    @property
    def identified(self) -> list[Node]:
        """List the only nodes that are sent anything of the run."""
        return [node for node in self.online.values() if node.identity and not node.is_refused]

    @property
    def turned_away(self) -> list[Node]:
        return [node for node in self.online.values() if node.obstacle]

    def obstacles(self) -> str:
        """Say why the nodes that are connected have not joined."""
        lines = [f"{node} cannot join: {node.obstacle.rstrip('.')}." for node in self.turned_away]
        if len(lines) > MOST_OBSTACLES:
            lines[MOST_OBSTACLES:] = [f"Nor can {len(lines) - MOST_OBSTACLES} more."]
        return " ".join(lines) or self.last_warning

    @property
    def is_identifying(self) -> bool:
        return bool(self._introductions)

    def look(self) -> None:
        """Note who has come, gone or come back, and ask each new node who it is."""
        before, self.online = self.online, {}
        for info in sorted(self.grid.get_nodes(), key=lambda info: info.node_id):
            node = before.get(info.node_id)
            if not node or node.connected_at != info.last_activated_at:
                number = info.name.removeprefix(NODE_NAME)
                client = int(number) if number != info.name else None
                node = Node(info.node_id, info.last_activated_at, client)
            self.online[node.id] = node
            if node.next_question <= time.monotonic():
                self._ask_who(node)
        self._next_look = time.monotonic() + LOOK_SECONDS

    def send(self, nodes: Sequence[Node], requests: Sequence[Message]) -> list[Call]:
        due = time.monotonic() + self.deadline
        calls = [Call(node, request, due) for node, request in zip(nodes, requests, strict=True)]
        for call, key in zip(calls, self.grid.push_messages(requests), strict=True):
            if key:
                self._calls[key] = call
            else:  # it has just been revoked
                call.reply = refusal(call.request, protocol.OFFLINE)
        return calls

    def withdraw(self, calls: Collection[Call]) -> None:
        for key in [key for key, call in self._calls.items() if call in calls]:
            self._give_up(key, protocol.TOO_LATE)

    def wait_until(
        self, condition: Callable[[], bool], seconds: float = math.inf, awaited: Iterable[int] = ()
    ) -> None:
        """Take in replies until the condition holds. `awaited` are clients that should connect."""
        give_up = time.monotonic() + seconds
        pause = Backoff(SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS)
        self._poll()
        with self._waiting:
            while not condition() and time.monotonic() < give_up:
                there = {node.number for node in self.online.values()}
                self._waiting.note(self._calls, (each for each in awaited if each not in there))
                pause.sleep()
                self._poll()

    def _poll(self) -> None:
        """Take in the replies that have come, and give up on those that cannot."""
        if (now := time.monotonic()) >= self._next_look:
            self.look()
        # By the id of the request, since the SuperLink's own replies do not name the node.
        for key, reply in self._mailbox.pull(self._calls):
            if key not in self._calls:
                continue
            if reply is None:
                self._give_up(key, protocol.DROPPED_OUT)
            elif reply.has_error() and reply.error.code in ABSENCE_BY_CODE:
                self._give_up(key, ABSENCE_BY_CODE[reply.error.code])
            else:
                self._take(self._calls.pop(key), reply)
        for key, call in list(self._calls.items()):
            if (node := self.online.get(call.node.id)) is not call.node:
                self._give_up(key, protocol.DROPPED_OUT if node else protocol.OFFLINE)
            elif call.due <= now:
                self._give_up(key, protocol.TOO_LATE)
        for call in [each for each in self._introductions if each.reply]:
            self._introductions.remove(call)
            self._identify(call)

    def check_claim(self, node: Node, claim: int) -> None:
        """Refuse a node that says it is another client than the one that its key is bound to."""
        if node.client not in (None, claim):
            node.is_refused = True
            reason = f"it claims to be client {claim}, but its key is that of device {node.client}"
            if self.records:
                self.records.audit("refused", device=node.client, reason=reason)
            raise BadReplyError(f"{reason}. Correct partition-id in its device.toml")

    def turn_away(self, node: Node, error: Exception) -> None:
        reason = node.explain(str(error))
        node.obstacle = "" if reason in protocol.ABSENCES else reason
        if self.records and node.client is not None:
            self.records.note_error(node.client, reason)
        self.last_warning = f"{node} cannot join: {reason}"
        log.warning("%s", self.last_warning)

    def _ask_who(self, node: Node) -> None:
        request = Message(Identify().to_content(), node.id, Identify.kind, ttl=self.deadline)
        self._introductions += self.send([node], [request])
        node.next_question = math.inf

    def _identify(self, call: Call) -> None:
        node = call.node
        try:
            node.identity = Identity.read(protocol.check_answered(call.reply))
            self.check_claim(node, node.identity.client)
        except BadReplyError as error:
            is_absent = str(error) in protocol.ABSENCES
            if not is_absent:
                self.turn_away(node, error)
            # An upgrade restarts the device, which then connects as a new node.
            node.is_refused |= isinstance(error, OtherProtocolError)
            if not node.is_refused:
                node.next_question = 0 if is_absent else time.monotonic() + self.deadline

    def _take(self, call: Call, reply: Message) -> None:
        call.down = wire_bytes(call.request) + self._mailbox.overhead_down
        call.up = wire_bytes(reply) + self._mailbox.overhead_up
        if reply.has_error():
            reply = refusal(call.request, reply.error.reason or "it failed")
        self._end(call, reply)

    def _give_up(self, key: str, reason: str) -> None:
        """End a call without its reply, and stop its transfers."""
        call = self._calls.pop(key)
        self._mailbox.withdraw(key)
        if reason == protocol.DROPPED_OUT and time.monotonic() >= call.due:
            reason = protocol.TOO_LATE
        if self.records and call.node.client is not None:  # the gateway knows what became of it
            known = self.records.device(call.node.client)
            if known.get("refused_reply_to") == key:
                reason = known["last_error"]
            if (transfer := known.get("transfer", {})).get("request") == key:
                call.down, call.up = transfer["down"], transfer["up"]
        else:
            call.down = wire_bytes(call.request)
        self._end(call, refusal(call.request, reason))

    def _end(self, call: Call, reply: Message) -> None:
        call.reply = reply
        self._traffic.add(up=call.up, down=call.down)
