"""Lets real devices arrive as they finish, and notes how long each takes."""

import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from flwr.app import Message

from fedweave.federation import protocol
from fedweave.federation.pacing.dispatch import Dispatch
from fedweave.federation.pacing.in_flight import InFlight, Update
from fedweave.federation.registry import NODE_PATIENCE_SECONDS
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Posting


@dataclass(frozen=True)
class Turn:
    dispatch: Dispatch
    since: float


class DeviceTrainers:
    def __init__(self, transport: Posting, run: RunState, in_flight: InFlight) -> None:
        self._transport, self._run, self._in_flight = transport, run, in_flight
        self.busy: dict[int, Turn] = {}  # a device trains on even when it has been left out
        self.seconds: dict[int, float] = {}  # that each device's latest turn took
        self.on_poll: Callable[[], None] = lambda: None
        self._awaited: set[int] = set()
        self._arrived: deque[Update] = deque()
        self._prepared: dict[int, tuple[Dispatch, Message]] = {}
        self._dispatches: list[Dispatch] = []  # those that may have more bytes to tell

    @property
    def training(self) -> Collection[int]:
        return self._awaited

    def idle(self, server_round: int = 0) -> list[int]:
        away = self._run.registry.offline | self.busy.keys() | self._awaited
        return [client for client in self._run.candidates() if client not in away]

    def prepare(self, dispatch: Dispatch) -> None:
        requests = {request.metadata.dst_node_id: request for request in dispatch.requests()}
        for client in dispatch.cohort.clients:
            self._prepared[client] = dispatch, requests[self._run.registry.clients[client].node]
        self._dispatches.append(dispatch)

    def start(self, client: int) -> None:
        dispatch, request = self._prepared.pop(client)
        self._awaited.add(client)
        self.busy[client] = Turn(dispatch, time.monotonic())
        self._transport.post(partial(self._take, client), request)

    def next_update(self) -> Update | None:
        before = set(self.idle())
        self._wait(lambda: bool(self._arrived) or not before.issuperset(self.idle()))
        if not self._arrived:
            return None
        self._awaited.remove((update := self._arrived.popleft()).client)
        return update

    def wait_for_any(self, server_round: int, clients: list[int]) -> bool:
        def is_any_idle() -> bool:
            return not set(clients).isdisjoint(self.idle())

        self._wait(lambda: is_any_idle() or self.busy.keys().isdisjoint(clients))
        if clients:
            self._transport.wait(is_any_idle, NODE_PATIENCE_SECONDS)
        return is_any_idle()

    def abandon(self) -> None:
        self._awaited.clear()
        while self._arrived:
            self._in_flight.discard(self._arrived.pop())

    def end_round(self) -> tuple[int, int]:
        """A resume starts the work in flight anew, so there is none to note."""
        counts = [dispatch.settle(self.busy) for dispatch in self._dispatches]
        self._dispatches = list({turn.dispatch for turn in self.busy.values()})
        return sum(up for up, _ in counts), sum(down for _, down in counts)

    def stop(self) -> None:
        """Call off all training, since no round is left to use it."""
        self.abandon()
        self._transport.recall()
        self.busy.clear()

    def _wait(self, until: Callable[[], bool]) -> None:
        def is_done() -> bool:
            self.on_poll()
            return until()

        self._transport.wait(is_done)

    def _take(self, client: int, reply: Message) -> None:
        turn = self.busy.pop(client)
        turn.dispatch.take(reply)
        update = turn.dispatch.update_of(client)
        if update.failure in (None, protocol.TOO_LATE):
            self.seconds[client] = time.monotonic() - turn.since
        if client in self._awaited:
            self._arrived.append(update)
        else:
            self._in_flight.discard(update)
