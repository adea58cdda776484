"""The transport to real devices, which may come late, vanish and return."""

import json
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedweave.device_folder import Assignment
from fedweave.errors import RunError, UsageError
from fedweave.federation import batches, protocol
from fedweave.federation.discovery import complete_settings
from fedweave.federation.exchange import Exchange
from fedweave.federation.polling import poll
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.registry import (
    NODE_PATIENCE_SECONDS,
    DuplicateClientError,
    handshake,
    needed_for,
)
from fedweave.federation.state import RunState
from fedweave.files import write_text
from fedweave.models.model import Model
from fedweave.run_folder import RunFolder
from fedweave.settings.run import Settings

DEADLINE_SECONDS = 600  # unless the run sets one
POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class DeviceTransport:
    rounds_are_cheap = clients_read_folder = False

    def __init__(self, settings: Settings) -> None:
        self._settings, self._folder = settings, RunFolder(settings.out)
        self._deadline = settings.deadline or DEADLINE_SECONDS
        model = settings.model
        self._sends_weights = bool(
            model.pretrained or model.is_backbone or model.tune != "all" or settings.init
        )
        self._next_handshake: dict[int, float] = {}  # by node; one that is not listed is due
        self._handshakes: dict[str, Message] = {}  # those in flight, by their batches' ids
        self._replies: dict[Exchange[Any], list[Message]] = {}

    def check(self) -> None:
        faults = self._settings.faults
        if faults.dropout or faults.corrupt or self._settings.eval.sign_stability:
            raise UsageError(
                "faults.* and eval.sign_stability are for simulations. Leave them out on devices."
            )

    def discover(self, grid: Grid) -> Settings:
        if not self._settings.awaits_devices:
            return self._settings
        self._grid, label = grid, self._make_label()
        self._wait_for_nodes(self._settings.dataset.devices or 1)
        requests = [
            Message(batches.pack([], label), node, protocol.LIST_CLASSES, ttl=self._deadline)
            for node in grid.get_node_ids()
        ]
        return complete_settings(self._settings, self._ask(requests), asked=bool(requests))

    def connect(self, grid: Grid, run: RunState, model: Model) -> None:
        self._grid, self._run, self._model = grid, run, model
        self._label, clients = self._make_label(model.mean, model.std), self._settings.clients
        self._wait_for_nodes(clients)
        self._send_handshakes(grid.get_node_ids())
        give_up = time.monotonic() + self._deadline
        while self._handshakes and time.monotonic() < give_up:
            time.sleep(POLL_SECONDS)
            self._read_handshakes(tolerated=(BadReplyError,))
        joined, needed = len(run.registry.joined), needed_for(self._settings.quorum, clients)
        if joined < needed:
            raise RunError(f"{joined} of {clients} devices joined, and the run needs {needed}.")
        if joined < clients:
            log.warning("The run starts with %d of %d devices.", joined, clients)

    def refresh(self, awaited: Iterable[int] = ()) -> None:
        registry, give_up = self._run.registry, time.monotonic() + NODE_PATIENCE_SECONDS
        # Such a device may have new data, or have lost the starting weights.
        while registry.stale:
            self._next_handshake.pop(registry.clients[registry.stale.pop()].node, None)
        while True:
            # Unlike at the start, it is known which of two claimants came first.
            self._read_handshakes(tolerated=(BadReplyError, DuplicateClientError))
            online = set(self._grid.get_node_ids())
            self._send_handshakes(online)
            registry.offline = {
                client for client, info in enumerate(registry.clients) if info.node not in online
            }
            if registry.offline.isdisjoint(awaited) or time.monotonic() >= give_up:
                return
            time.sleep(POLL_SECONDS)

    def send(self, exchange: Exchange[Any], upcoming: Exchange[Any] | None = None) -> list[Message]:
        if exchange not in self._replies:
            self._send_together([exchange, upcoming] if upcoming else [exchange])
        return self._replies.pop(exchange)

    def state_files(self, versions: Sequence[int], after: int = 0) -> list[Path]:
        return []

    def _send_together(self, exchanges: Sequence[Exchange[Any]]) -> None:
        by_node: dict[int, list[tuple[Exchange[Any], Message]]] = defaultdict(list)
        for exchange in exchanges:
            self._replies[exchange] = []
            for request in exchange.requests():
                by_node[request.metadata.dst_node_id].append((exchange, request))
        sent = [self._batch([request for _, request in asked]) for asked in by_node.values()]
        for node, batch in self._ask(sent):
            owners, requests = zip(*by_node[node], strict=True)
            replies = batches.unpack_replies(batch, requests)
            for exchange, reply in zip(owners, replies, strict=True):
                self._replies[exchange].append(reply)

    def _send_handshakes(self, online: Iterable[int]) -> None:
        now, weights = time.monotonic(), RecordDict()
        due = sorted(node for node in online if self._next_handshake.get(node, now) <= now)
        if due and self._sends_weights:
            weights["pretrained"] = protocol.to_record(self._model.starting_weights())
            weights["facts"] = ConfigRecord({"json": json.dumps(self._model.backbone_facts())})
        for node in due:
            request = handshake(node, self._run.config_for(0))
            batch = self._batch([request])
            batch.content.update(weights)
            self._next_handshake[node] = now + self._deadline
            for key in filter(None, self._grid.push_messages([batch])):
                self._handshakes[key] = request

    def _read_handshakes(self, tolerated: tuple[type[Exception], ...]) -> None:
        clients = self._settings.clients
        for batch in self._grid.pull_messages(list(self._handshakes)) if self._handshakes else ():
            request = self._handshakes.pop(batch.metadata.reply_to_message_id)
            node, (reply,) = request.metadata.dst_node_id, batches.unpack_replies(batch, [request])
            try:
                if (client := self._run.registry.register(reply, self._grid)) >= clients:
                    raise BadReplyError(f"it is client {client}, and the run has clients={clients}")
                self._next_handshake[node] = math.inf
            except tolerated as error:
                log.warning("Node %d cannot join: %s", node, error)

    def _batch(self, requests: Sequence[Message]) -> Message:
        content, first = batches.pack(requests, self._label), requests[0].metadata
        # It expires, so that a slow device does not work through rounds that are long over.
        return Message(
            content, first.dst_node_id, protocol.BATCH, ttl=self._deadline, group_id=first.group_id
        )

    def _ask(self, requests: list[Message]) -> Iterator[tuple[int, Message]]:
        """Each reply with the node that was asked, which the SuperLink's own replies lack."""
        replies = list(poll(self._grid, iter(requests), self._deadline, math.inf, POLL_SECONDS))
        nodes = {request.metadata.message_id: request.metadata.dst_node_id for request in requests}
        return ((nodes[reply.metadata.reply_to_message_id], reply) for reply in replies)

    def _wait_for_nodes(self, wanted: int) -> None:
        give_up = time.monotonic() + min(self._deadline, NODE_PATIENCE_SECONDS)
        while len(list(self._grid.get_node_ids())) < wanted and time.monotonic() < give_up:
            time.sleep(POLL_SECONDS)

    def _name_of_init(self) -> str | None:
        """As the devices know that run, if they took part in it."""
        file = RunFolder(self._settings.init).name_on_devices if self._settings.init else None
        return file.read_text().strip() if file and file.exists() else None

    def _make_label(self, mean: Sequence[float] = (), std: Sequence[float] = ()) -> dict[str, str]:
        """What every message to a device says of the run."""
        settings, name = self._settings, self._folder.name_on_devices
        if not name.exists():
            write_text(name, f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(4)}")
        start = {"pretrained": None, "mean": list(mean) or None, "std": list(std) or None}
        assignment = Assignment(
            run=name.read_text().strip(),
            strategy=settings.strategy,
            model=settings.model.model_copy(update=start),
            is_pretrained=self._sends_weights,
            init=self._name_of_init(),
            dataset=settings.dataset.model_copy(update={"reading": 1}),
            train=settings.train,
            validation=settings.validation,
            seed=settings.seed,
        )
        # Beside the assignment, in which the devices of fedweave 0.1 refuse a key that is new.
        reading = str(settings.dataset.reading)
        return {"assignment": assignment.model_dump_json(), "reading": reading}
