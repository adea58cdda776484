"""Real devices as the round loop reaches them. They may come late, vanish and return."""

import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedweave.device_folder import Assignment
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.files import write_text
from fedweave.run_folder import RunFolder
from fedweave.server_app.courier import poll
from fedweave.server_app.plan import Plan
from fedweave.settings.run import Settings
from fedweave.strategies.base import parcel
from fedweave.strategies.base.exchange import Exchange
from fedweave.strategies.base.roster import (
    NO_NODE,
    NODE_PATIENCE_SECONDS,
    Member,
    needed_for,
    read_member,
    rival_claims,
)

DEADLINE_SECONDS = 600  # unless the run sets one
POLL_SECONDS = 0.5
ABSENCE_BY_CODE = {
    ErrorCode.MESSAGE_UNAVAILABLE: protocol.TOO_LATE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: protocol.TOO_LATE,
    ErrorCode.NODE_UNAVAILABLE: protocol.OFFLINE,
    ErrorCode.CLIENT_APP_CRASHED: protocol.DROPPED_OUT,
}

log = logging.getLogger(__name__)


class Devices:
    def __init__(self, grid: Grid, folder: RunFolder, plan: Plan) -> None:
        self._grid, self._plan, self._strategy = grid, plan, plan.strategy
        model = plan.model
        self._label = label_for(folder, plan.settings, model.mean, model.std)
        self._deadline = plan.settings.deadline or DEADLINE_SECONDS
        statistics = self._strategy.statistics_form()
        self._members = [Member(NO_NODE, 0, 0, 0, statistics)] * plan.settings.clients
        self._greet_at: dict[int, float] = {}  # by node; one that is not listed is due
        self._greetings: dict[str, Message] = {}  # the queries under way, by their parcels' ids
        self._early: dict[Exchange[Any], list[Message]] = {}
        self.config = ConfigRecord()

    def open(self) -> None:
        settings = self._plan.settings
        wait_for_devices(self._grid, settings.clients, self._deadline)
        self._greet(set(self._grid.get_node_ids()))
        give_up = time.monotonic() + self._deadline
        while self._greetings and time.monotonic() < give_up:
            time.sleep(POLL_SECONDS)
            self._read_greetings()
        joined = sum(member.node != NO_NODE for member in self._members)
        if joined < (needed := needed_for(settings.quorum, settings.clients)):
            raise RunError(
                f"{joined} of {settings.clients} devices joined, and the run needs {needed}."
            )
        if joined < settings.clients:
            log.warning("The run starts with %d of %d devices.", joined, settings.clients)
        self._strategy.begin(self._plan.model.initial, list(self._members))

    def look_around(self) -> None:
        """Take in the devices that have come, and pass over those that have gone. Never waits."""
        self._read_greetings()
        online = set(self._grid.get_node_ids())
        self._greet(online)
        self._strategy.seat(list(self._members))
        self._strategy.offline = {
            client for client, member in enumerate(self._members) if member.node not in online
        }

    def wait_for(self, clients: Iterable[int]) -> None:
        """Give those that a round fell short of the time to come back."""
        awaited, give_up = set(clients), time.monotonic() + NODE_PATIENCE_SECONDS
        self.look_around()
        while awaited & self._strategy.offline and time.monotonic() < give_up:
            time.sleep(POLL_SECONDS)
            self.look_around()

    def send_together(self, *exchanges: Exchange[Any]) -> None:
        """Carry these out with one message to each device. `deliver` then has their replies."""
        by_node: dict[int, list[tuple[Exchange[Any], Message]]] = defaultdict(list)
        for exchange in exchanges:
            self._early[exchange] = []
            for request in exchange.requests():
                by_node[request.metadata.dst_node_id].append((exchange, request))
        parcels = [self._wrap([request for _, request in asked]) for asked in by_node.values()]
        for node, reply in ask_devices(self._grid, parcels, self._deadline):
            owners, requests = zip(*by_node[node], strict=True)
            for exchange, each in zip(owners, self._unwrap(reply, requests), strict=True):
                self._early[exchange].append(each)

    def deliver(self, exchange: Exchange[Any]) -> Iterable[Message]:
        if exchange not in self._early:
            self.send_together(exchange)
        return self._early.pop(exchange)

    def note_failures(self, failures: dict[int, str]) -> None:
        """A device whose reply was refused may have new data, or have lost the starting weights."""
        for client, reason in failures.items():
            if reason not in protocol.ABSENCES:
                self._greet_at.pop(self._members[client].node, None)

    def _greet(self, online: set[int]) -> None:
        model, now = self._plan.model, time.monotonic()
        due = sorted(node for node in online if self._greet_at.get(node, now) <= now)
        sends_weights = due and model.settings.pretrained
        weights = (
            {"pretrained": protocol.to_record(model.stock_weights({}))} if sends_weights else {}
        )
        for node in due:
            config = self._strategy.opening_query(self.config)
            query = Message(RecordDict({"config": config}), node, protocol.DESCRIBE)
            greeting = self._wrap([query])
            greeting.content.update(weights)
            self._greet_at[node] = now + self._deadline
            for key in filter(None, self._grid.push_messages([greeting])):
                self._greetings[key] = query

    def _read_greetings(self) -> None:
        for reply in self._grid.pull_messages(list(self._greetings)) if self._greetings else ():
            query = self._greetings.pop(reply.metadata.reply_to_message_id)
            node = query.metadata.dst_node_id
            try:
                self._admit(self._unwrap(reply, [query])[0])
                self._greet_at[node] = math.inf
            except protocol.BadReplyError as error:
                log.warning("Node %d cannot join: %s", node, error)

    def _admit(self, reply: Message) -> None:
        clients = len(self._members)
        client, member = read_member(reply, clients, self._strategy.statistics_form())
        if member is None:
            raise protocol.BadReplyError(
                f"it is client {client}, and the run has clients={clients}"
            )
        if held := [
            k for k, each in enumerate(self._members) if each.node == member.node and k != client
        ]:
            raise protocol.BadReplyError(f"it joined as client {held[0]}, and now says {client}")
        holder = self._members[client].node
        if holder != member.node and holder in self._grid.get_node_ids():
            if not self._strategy.members:  # at the start, nothing tells which is the right one
                raise RunError(rival_claims(client, holder, member.node))
            raise protocol.BadReplyError(rival_claims(client, holder, member.node))
        self._members[client] = member

    def _wrap(self, requests: Sequence[Message]) -> Message:
        content, first = parcel.pack(requests, self._label), requests[0].metadata
        # It expires, so that a slow device does not work through rounds that are long over.
        return Message(
            content, first.dst_node_id, protocol.PARCEL, ttl=self._deadline, group_id=first.group_id
        )

    def _unwrap(self, reply: Message, requests: Sequence[Message]) -> list[Message]:
        if reply.has_error():
            reason = ABSENCE_BY_CODE.get(reply.error.code) or reply.error.reason or "it failed"
            return [protocol.refusal(request, reason) for request in requests]
        if notice := parcel.read_label(reply).get("notice"):
            log.warning("Node %d: %s", reply.metadata.src_node_id, protocol.printable(str(notice)))
        return parcel.unpack_replies(reply, requests)


def ask_devices(
    grid: Grid, requests: list[Message], deadline: float
) -> Iterator[tuple[int, Message]]:
    """Each reply with the node that was asked, which the SuperLink's own replies do not name."""
    replies = list(poll(grid, iter(requests), deadline, math.inf, POLL_SECONDS))
    nodes = {request.metadata.message_id: request.metadata.dst_node_id for request in requests}
    return ((nodes[reply.metadata.reply_to_message_id], reply) for reply in replies)


def wait_for_devices(grid: Grid, wanted: int, deadline: float) -> None:
    give_up = time.monotonic() + min(deadline, NODE_PATIENCE_SECONDS)
    while len(list(grid.get_node_ids())) < wanted and time.monotonic() < give_up:
        time.sleep(POLL_SECONDS)


def label_for(
    folder: RunFolder, settings: Settings, mean: Sequence[float] = (), std: Sequence[float] = ()
) -> dict[str, str]:
    """What every message to a device says of the run."""
    if not folder.name_on_devices.exists():
        name = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
        write_text(folder.name_on_devices, name)
    start = {"pretrained": None, "mean": list(mean) or None, "std": list(std) or None}
    assignment = Assignment(
        run=folder.name_on_devices.read_text(),
        strategy=settings.strategy,
        model=settings.model.model_copy(update=start),
        is_pretrained=bool(settings.model.pretrained),
        dataset=settings.dataset,
        train=settings.train,
        validation=settings.validation,
        seed=settings.seed,
    )
    return {"assignment": assignment.model_dump_json()}
