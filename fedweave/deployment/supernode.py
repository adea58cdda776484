"""Runs the SuperNode of the device in the working folder, as `python -m` starts it.

It never imports torch, so it keeps up its heartbeat however slowly the ClientApp starts.
"""

import json
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from flwr.app import Message

from fedweave import __version__
from fedweave.core.backoff import Backoff
from fedweave.core.files import write_text
from fedweave.core.flower_internals import run_supernode
from fedweave.deployment.credentials import read_private_key
from fedweave.deployment.pieces import Pieces
from fedweave.deployment.resident import ResidentApp
from fedweave.deployment.route import Route
from fedweave.errors import UsageError
from fedweave.federation.refusals import refusal
from fedweave.federation.version import sender_mismatch
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.fleet_records import ABOUT_HEADER
from fedweave.store.sent_log import record_refusal

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.05, 3


class DeviceNode(Pieces):
    def __init__(self, folder: DeviceFolder) -> None:
        super().__init__()
        self._folder, self._config = folder, folder.read_config()
        self._app = ResidentApp(folder.read_node_config())
        self._pause = Backoff(SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS)
        self._last_node = folder.flower_home / "last-node.json"
        # A copy of the folder must not sign off its original, which may be running.
        self._place = f"{socket.gethostname()}:{folder.path}"

    def run(self) -> None:
        key = read_private_key(self._folder.key)
        run_supernode(self._config.superlink, self._folder.authority, key, self)

    def connect(self) -> httpx.Client:
        client = Route(self._folder).connect()
        client.headers[ABOUT_HEADER] = json.dumps(
            {"version": __version__, "name": self._config.name}
        )
        return client

    def earlier_node(self) -> int | None:
        with suppress(OSError, ValueError, KeyError):
            return int(json.loads(self._last_node.read_bytes())[self._place])
        return None

    def on_joined(self, node: int) -> None:
        write_text(self._last_node, json.dumps({self._place: node}))
        self._pause.reset()

    def on_idle(self) -> None:
        self._app.keep_alive()
        self._pause.sleep()

    def answer(self, request: Message, has_ended: Callable[[], bool]) -> Message:
        # Here, since the ClientApp may not even know another protocol's types of messages.
        if mismatch := sender_mismatch(request):
            print(f"A message is refused: {mismatch}.", flush=True)
            record_refusal(self._folder, request, mismatch)
            return refusal(request, mismatch)
        reply = self._app.answer(request, has_ended)
        self._pause.reset()
        return reply


if __name__ == "__main__":
    try:
        DeviceNode(DeviceFolder(Path.cwd())).run()
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")
