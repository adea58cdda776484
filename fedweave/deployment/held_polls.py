"""Keeps a device's poll open until there is a message for it, so that waiting costs few bytes.

Meanwhile the gateway polls the SuperLink on loopback, and sends the device's heartbeats.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable

import httpx
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL
from flwr.proto.fleet_pb2 import PullMessagesRequest
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest

from fedweave.core.backoff import Backoff
from fedweave.deployment.incoming import Post

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.05, 3
BEAT_SECONDS = 15  # so that a device's own next heartbeat is never too late
LONGEST_HOLD_SECONDS = 60
# A device makes one of these next, once it has heard of a message or has forgotten it.
AFTER_A_POLL = ("get-run", "pull-object", "confirm-message-received", "activate-node")


class HeldPolls:
    def __init__(self) -> None:
        self._next_beat: dict[int, float] = {}
        self._pauses: dict[int, Backoff] = defaultdict(
            lambda: Backoff(SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS)
        )
        self._calls: Counter[int] = Counter()  # by which a poll sees that its device has moved on
        # The SuperLink tells of a message once, and a held connection may have died in silence.
        self._unheard: dict[int, httpx.Response] = {}

    def note_call(self, client: int, call: str) -> None:
        if call == "send-node-heartbeat":
            return
        self._calls[client] += 1
        if call in AFTER_A_POLL:
            self._unheard.pop(client, None)
        if call != "pull-messages":
            self._pauses[client].reset()

    async def answer(
        self,
        client: int,
        body: bytes,
        post: Post,
        seconds: float,
        has_left: Callable[[], Awaitable[bool]],
    ) -> httpx.Response:
        """Answer a poll when there is a message, or with none after so many seconds."""
        node = PullMessagesRequest.FromString(body).node
        beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL)
        end, nothing = time.monotonic() + min(seconds, LONGEST_HOLD_SECONDS), None
        number = self._calls[client]
        while True:
            unheard = self._unheard.get(client)
            # A heartbeat also proves that the caller holds the key.
            if unheard or time.monotonic() >= self._next_beat.get(client, 0):
                answer = await post("send-node-heartbeat", beat.SerializeToString())
                if not answer.is_success:
                    return nothing or answer
                self._next_beat[client] = time.monotonic() + BEAT_SECONDS
            answer = unheard or await post("pull-messages", body)
            if not answer.is_success:
                return nothing or answer  # its signature may have aged, so it is to ask anew
            if answer.content:
                self._unheard[client] = answer
                return answer
            nothing = answer
            await asyncio.sleep(min(self._pauses[client].seconds(), end - time.monotonic()))
            if time.monotonic() >= end or number != self._calls[client] or await has_left():
                return nothing
