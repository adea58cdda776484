"""Works out what a server and its devices must agree on before they mask: a roster and a recipe."""

import os
from pathlib import Path

from flwr.app import ConfigRecord, Message, RecordDict

from fedweave.federation.protocol import BadReplyError
from fedweave.federation.requests import Assignment
from fedweave.federation.signing.identities import server_roster
from fedweave.federation.signing.roster import Roster
from fedweave.federation.signing.without_kit import told_roster
from fedweave.federation.version import KEY_PREFIX
from fedweave.store.fleet_records import SERVER_VARIABLE

SIGNER = f"{KEY_PREFIX}signer"  # a record beside a device's introduction
MOST_KEY_BYTES = 200


def tell_key(introduction: RecordDict, key: bytes) -> None:
    introduction[SIGNER] = ConfigRecord({"public-key": key})


def kit_of_this_server() -> Path | None:
    """Return the server's folder, if a kit started this ServerApp."""
    return Path(folder) if (folder := os.environ.get(SERVER_VARIABLE)) else None


class Rosters:
    """Gives a server its kit's latest roster, or without a kit, one of the devices' own keys."""

    def __init__(self, clients: int) -> None:
        self._clients, self._kit = clients, kit_of_this_server()
        self._told: dict[int, bytes] = {}

    def latest(self) -> Roster:
        if self._kit:
            return server_roster(self._kit)
        return told_roster(self._told, self._clients)

    def read_key(self, client: int, introduction: Message) -> bytes:
        """Return the key that a device tells in a masked run."""
        record = introduction.content.config_records.get(SIGNER, ConfigRecord())
        key = record.get("public-key")
        if not isinstance(key, bytes) or not 0 < len(key) <= MOST_KEY_BYTES:
            raise BadReplyError("it told no key to sign masked sums with")
        others = told_roster(self._told, self._clients).keys.items()
        if holders := [other for other, theirs in others if theirs == key and other != client]:
            raise BadReplyError(f"its key for masked sums is that of client {holders[0]}")
        return key

    def note(self, client: int, key: bytes) -> None:
        self._told[client] = key


def recipe_of(assignment: Assignment) -> str:
    """Put together all that a device gets apart from its requests, or a digest that it checks.

    It is in every mask. Otherwise a server could stop all devices but one from learning, with a
    learning rate of zero or a dead frozen body, and the sum would be that one's update.
    """
    return assignment.model_dump_json()
