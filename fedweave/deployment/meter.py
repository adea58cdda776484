"""Notes how many bytes of each device's latest request, and of its reply, have passed the gateway.

The ServerApp sees only whole messages. From these notes it counts one that was cut short.
"""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from flwr.proto.fleet_pb2 import PullMessagesResponse

from fedweave.store.fleet_records import FleetRecords

NOTE_SECONDS = 0.5  # at least, between notes on one device


@dataclass
class Transfer:
    request: str  # its id
    down: int = 0
    up: int = 0


class Meter:
    def __init__(self, records: FleetRecords) -> None:
        self._records = records
        self._latest: dict[int, Transfer] = {}
        self._next_note: dict[int, float] = {}

    def count(self, client: int, call: str, body: bytes, answer: bytes) -> None:
        """Count a call that the SuperLink has accepted."""
        if call == "pull-messages":
            for request in PullMessagesResponse.FromString(answer).messages_list:
                self._latest[client] = Transfer(request.metadata.message_id)
        elif transfer := self._latest.get(client):
            is_downloaded = call == "confirm-message-received"
            if is_downloaded or call in ("pull-object", "push-object"):
                transfer.up += len(body)
                transfer.down += len(answer)
                if is_downloaded or time.monotonic() >= self._next_note.get(client, 0):
                    self._next_note[client] = time.monotonic() + NOTE_SECONDS
                    with suppress(OSError):  # a full disk must not stop the transfer
                        self._records.update_device(client, transfer=asdict(transfer))
