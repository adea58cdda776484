"""Works out what each awaited device is doing, from what the gateway has noted of it."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fedweave.federation.registry import client_label
from fedweave.federation.traffic import wire_bytes
from fedweave.store.fleet_records import FleetRecords, why_away
from fedweave.store.waits import Wait, WaitReporter, write_waits

if TYPE_CHECKING:
    from fedweave.federation.transports.nodes import Call

NOTE_SECONDS = 1


class Waiting:
    """Keeps the run's waiting.json up to date during a wait, and reports one that is long."""

    def __init__(self, run: Path, records: FleetRecords | None) -> None:
        self._run, self._records, self._reporter = run, records, WaitReporter()
        self._since = self._noted_at = 0.0

    def __enter__(self) -> None:
        self._since = self._noted_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        if self._noted_at > self._since:
            write_waits(self._run, [])

    def note(self, calls: Mapping[str, "Call"], absent: Iterable[int]) -> None:
        """Note the calls without a reply, by their ids, and the clients that are yet to connect."""
        if (now := time.monotonic()) < self._noted_at + NOTE_SECONDS:
            return
        self._noted_at, seconds = now, int(now - self._since)
        waits = [self._for_reply(key, call, seconds) for key, call in calls.items()]
        waits += [self._for_connection(client, seconds) for client in absent]
        write_waits(self._run, waits)
        self._reporter.report(waits)

    def _for_reply(self, key: str, call: "Call", seconds: int) -> Wait:
        node = call.node
        name = f"on node {node.id}" if node.number is None else client_label(node.number, node.name)
        if not self._records or node.client is None:  # only a kit's gateway sees the transfers
            return Wait(name, "yet to answer", seconds)
        transfer = self._records.device(node.client).get("transfer", {})
        if transfer.get("request") != key:
            return Wait(name, "yet to fetch its request", seconds)
        if transfer["stage"] == "receiving":
            return Wait(name, "receiving", seconds, transfer["down"], wire_bytes(call.request))
        if transfer["stage"] == "sending":
            return Wait(name, "sending", seconds, transfer["up"], transfer["reply"])
        return Wait(name, "working", seconds)

    def _for_connection(self, client: int, seconds: int) -> Wait:
        noted = self._records.device(client) if self._records else {}
        name = client_label(client, noted.get("name", ""))
        return Wait(name, why_away(noted) or "not connected", seconds)
