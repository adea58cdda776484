"""Notes how many bytes of each device's latest request, and of its reply, have passed the gateway.

The ServerApp sees only whole messages. From these notes it counts one that was cut short, and
shows how far each is.
"""

import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from flwr.proto.fleet_pb2 import PullMessagesResponse

from fedweave.store.fleet_records import FleetRecords

NOTE_SECONDS = 0.5  # at least, between notes on one device in one stage
NEXT_STAGE = {"confirm-message-received": "working", "push-messages": "sending"}  # by the call


@dataclass
class Transfer:
    request: str  # its id
    down: int = 0
    up: int = 0
    stage: str = "receiving"  # then "working", and then "sending"
    reply: int = 0  # its bytes, by the device's word


class Meter:
    def __init__(self, records: FleetRecords) -> None:
        self._records = records
        self._latest: dict[int, Transfer] = {}
        self._next_note: dict[int, float] = {}

    def count(self, client: int, call: str, body: bytes, answer: bytes, reply: int) -> None:
        """Count a call that the SuperLink has accepted."""
        if call == "pull-messages":
            for request in PullMessagesResponse.FromString(answer).messages_list:
                self._latest[client] = Transfer(request.metadata.message_id)
                self._note(client)
        elif transfer := self._latest.get(client):
            if call in ("pull-object", "confirm-message-received", "push-object"):
                transfer.up += len(body)
                transfer.down += len(answer)
            if call in NEXT_STAGE:
                transfer.stage, transfer.reply = NEXT_STAGE[call], reply
                self._note(client)
            elif call.endswith("-object") and time.monotonic() >= self._next_note[client]:
                self._note(client)

    def _note(self, client: int) -> None:
        self._next_note[client] = time.monotonic() + NOTE_SECONDS
        with suppress(OSError):  # a full disk must not stop the transfer
            self._records.update_device(client, transfer=asdict(self._latest[client]))
