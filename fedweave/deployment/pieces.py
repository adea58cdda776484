"""Moves the parts of a device's messages in pieces that its link can carry.

Flower moves up to 5 MiB in one call, and begins again if 30 s pass without an answer. Behind a
slow proxy that buffers, that never ends. Here a piece takes a few seconds, and a transfer that
is cut goes on where it stopped. The gateway cuts and joins the pieces at the other end.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
from flwr.proto.message_pb2 import (
    PullObjectRequest,
    PullObjectResponse,
    PushObjectRequest,
    PushObjectResponse,
)

from fedweave.core.flower_internals import FleetCall

SMALLEST_BYTES, FIRST_BYTES, LARGEST_BYTES = 2**13, 2**16, 6 * 2**20
PIECE_SECONDS = 4
GROWTH, WARY_GROWTH = 8, 1.2  # of one piece over the last: before any has failed, and after
PASSING_STATUSES = (408, 502, 503, 504)  # by which a proxy says that the link failed


class DroppedError(Exception):
    """Ends a transfer, and says why in the device's log."""


@dataclass
class PieceSize:
    """Fits the pieces of one direction to the link's speed and to a proxy's limit."""

    bytes: int = FIRST_BYTES
    most: int = LARGEST_BYTES
    growth: float = GROWTH

    def note_time(self, moved: int, seconds: float) -> None:
        if moved >= self.bytes or seconds > PIECE_SECONDS:  # a short piece times only the delay
            self._set(moved * min(self.growth, PIECE_SECONDS / seconds))

    def note_limit(self, refused: int) -> None:
        self.most = min(self.most, refused // 2)
        self._set(self.bytes)

    @contextmanager
    def shrinking_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (httpx.TransportError, httpx.HTTPStatusError) as error:
            if isinstance(error, httpx.HTTPStatusError) and not _is_passing(error):
                raise
            self.growth = WARY_GROWTH
            self._set(min(self.bytes // 2, FIRST_BYTES))
            # Flower calls again after this error, but not after one that mentions TLS or a proxy.
            raise httpx.ReadError("the link failed") from error

    def _set(self, size: float) -> None:
        self.bytes = max(SMALLEST_BYTES, min(int(size), self.most))


class Begun(threading.local):
    """Holds how far a thread has come with its part, for when Flower calls again."""

    part, sent = "", 0

    def of(self, part: str) -> "Begun":
        if part != self.part:
            self.part, self.sent, self.received = part, 0, bytearray()
        return self


class Pieces:
    def __init__(self) -> None:
        self._up, self._down, self._begun = PieceSize(), PieceSize(), Begun()

    def push(self, part: PushObjectRequest, call: FleetCall) -> PushObjectResponse:
        begun, content = self._begun.of(part.object_id), part.object_content
        piece = PushObjectRequest(
            node=part.node, run_id=part.run_id, session_id=part.session_id, object_id=part.object_id
        )
        while begun.sent < len(content):
            piece.object_content = content[begun.sent : begun.sent + self._up.bytes]
            size, started = len(piece.object_content), time.perf_counter()
            try:
                with self._up.shrinking_on_failure():
                    answer = call(piece, offset=begun.sent, total=len(content))
            except httpx.HTTPStatusError as error:
                if error.response.status_code != httpx.codes.REQUEST_ENTITY_TOO_LARGE:
                    raise
                self._note_limit(piece, call)
                continue
            if not answer.stored:
                raise DroppedError("the server has dropped it as late, too large or not needed")
            self._up.note_time(size, time.perf_counter() - started)
            begun.sent += size
        begun.part = ""
        return PushObjectResponse(stored=True)

    def pull(self, part: PullObjectRequest, call: FleetCall) -> PullObjectResponse:
        begun = self._begun.of(part.object_id)
        while True:
            asked, started = self._down.bytes, time.perf_counter()
            with self._down.shrinking_on_failure():
                piece: PullObjectResponse = call(part, offset=len(begun.received), length=asked)
            if not piece.object_found:
                raise DroppedError("the server has withdrawn it")
            begun.received += (content := piece.object_content)
            self._down.note_time(len(content), time.perf_counter() - started)
            if len(content) != asked:
                piece.object_content, begun.part = bytes(begun.received), ""
                return piece

    def _note_limit(self, piece: PushObjectRequest, call: FleetCall) -> None:
        """Send smaller pieces from now on, or tell the gateway why this reply cannot come."""
        size = len(piece.object_content)
        if size <= SMALLEST_BYTES:
            piece.ClearField("object_content")
            call(piece, refused=size)
            raise DroppedError(proxy_refuses(size))
        self._up.note_limit(size)
        print(f"A proxy refused {size / 1e3:.0f} kB as too large. Pieces shrink.", flush=True)


def proxy_refuses(size: int) -> str:
    return (
        f"a proxy on the way to the server refuses a body of {size / 1e3:.0f} kB as too large "
        "(HTTP 413). Raise its limit"
    )


def _is_passing(error: httpx.HTTPStatusError) -> bool:
    return error.response.status_code in PASSING_STATUSES
