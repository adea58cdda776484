"""Carries requests over a Grid, a few at a time, and hands on the replies as they come."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import psutil
from flwr.app import Message
from flwr.serverapp import Grid

from fedweave.federation import protocol

POLL_SECONDS = 0.03
# Flower's simulation holds a request, and then its reply, in the server's memory.
MEMORY_SHARE_UNDER_WAY = 1 / 16


class StreamingGrid(Grid):
    """A grid whose `send_and_receive` does all this by itself."""


@dataclass(frozen=True)
class UnderWay:
    size: int
    due: float


def deliver(grid: Grid, requests: Iterable[Message], deadline: float | None) -> Iterable[Message]:
    if isinstance(grid, StreamingGrid):
        return grid.send_and_receive(requests, timeout=deadline)
    room = psutil.virtual_memory().total * MEMORY_SHARE_UNDER_WAY
    return poll(grid, iter(requests), deadline, room, POLL_SECONDS)


def poll(
    grid: Grid, requests: Iterator[Message], deadline: float | None, room: float, pause: float
) -> Iterator[Message]:
    """Keep requests of up to `room` bytes under way, each for at most `deadline` seconds."""
    under_way: dict[str, UnderWay] = {}
    while True:
        free = room - sum(request.size for request in under_way.values())
        while free > 0 and (request := next(requests, None)) is not None:
            sent = UnderWay(
                protocol.count_bytes(request), time.monotonic() + (deadline or math.inf)
            )
            under_way |= dict.fromkeys(filter(None, grid.push_messages([request])), sent)
            free -= sent.size
        if not under_way:
            return
        time.sleep(pause)
        asked_at = time.monotonic()
        for reply in grid.pull_messages(list(under_way)):
            if under_way.pop(reply.metadata.reply_to_message_id, None):
                yield reply
        under_way = {key: request for key, request in under_way.items() if request.due > asked_at}
