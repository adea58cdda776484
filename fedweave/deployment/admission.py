"""Tells the gateway which key is which device, and notes who comes, goes and is refused."""

import json
import time
from contextlib import suppress

import httpx

from fedweave.deployment.credentials import fingerprint
from fedweave.deployment.kit import ServerFolder
from fedweave.errors import UsageError
from fedweave.federation.refusals import short_text
from fedweave.store.fleet_records import timestamp

SEEN_SECONDS = 10  # between notes that a device is there
# Anyone can knock, and a device that is turned away does so without end.
REFUSAL_PERIOD_SECONDS, MOST_STRANGERS = 3600, 100
TOLD = ("name", "version", "away_until")  # by a device that connects


class Admission:
    def __init__(self, server: ServerFolder) -> None:
        self._server, self._records = server, server.records
        self._keys_as_of: tuple[int, bool] | None = None
        self._admitted: dict[str, int] = {}
        self._revoked: dict[str, int] = {}
        self._next_seen: dict[int, float] = {}
        self._refused: set[str | int] = set()  # the keys and devices of this period
        self._period, self._started = 0, time.monotonic()

    def client_of(self, key: str) -> int | None:
        """Find a device by its key's fingerprint. The SuperLink checks that the caller holds it."""
        changed = self._server.keys.stat().st_mtime_ns
        # A second change within the clock's tick would go unseen, so a fresh one is read twice.
        if (as_of := (changed, time.time_ns() - changed > 1e9)) != self._keys_as_of:
            with suppress(UsageError):  # a file that is half written
                self._admitted, self._revoked = (
                    {fingerprint(each): c for each, c in self._server.clients_by_key(gone).items()}
                    for gone in (False, True)
                )
                self._keys_as_of = as_of
        return self._admitted.get(key)

    def note_stranger(self, key: str, address: str) -> None:
        if (client := self._revoked.get(key)) is not None:
            if self._is_new_refusal(key):
                self._refuse(client, address, "its key is revoked")
        elif self._is_new_refusal(key, MOST_STRANGERS):
            self._records.audit("refused", key=key, address=address, reason="unknown key")

    def note_call(
        self, call: str, client: int, address: str, status: int, about: str | None
    ) -> None:
        if status != httpx.codes.OK:
            if call == "activate-node" and self._is_new_refusal(client):
                is_forged = status == httpx.codes.UNAUTHORIZED
                reason = "its signature or its clock is wrong" if is_forged else "its key is in use"
                self._refuse(client, address, reason)
            return
        if call == "activate-node":
            told = _read_about(about)
            self._records.audit("joined", device=client, address=address, **told)
            self._records.update_device(client, **{"away_until": ""} | told)
        elif call == "deactivate-node":
            self._records.audit("left", device=client)
        if time.monotonic() >= self._next_seen.get(client, 0):
            self._next_seen[client] = time.monotonic() + SEEN_SECONDS
            with suppress(OSError):  # a full disk must not stop the heartbeats
                self._records.update_device(client, last_seen=timestamp())

    def _refuse(self, client: int, address: str, reason: str) -> None:
        self._records.audit("refused", device=client, address=address, reason=reason)
        self._records.note_error(client, reason)

    def _is_new_refusal(self, who: str | int, most: float = float("inf")) -> bool:
        if (
            period := int((time.monotonic() - self._started) / REFUSAL_PERIOD_SECONDS)
        ) != self._period:
            self._period, self._refused = period, set()
        if who in self._refused or len(self._refused) >= most:
            return False
        self._refused.add(who)
        return True


def _read_about(header: str | None) -> dict[str, str]:
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        told = json.loads(header or "")
        return {key: short_text(told[key]) for key in TOLD if key in told}
    return {"version": ""}
