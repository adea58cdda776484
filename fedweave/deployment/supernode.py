"""Runs the SuperNode of the device in the working folder, as `python -m` starts it.

It never imports torch, so it keeps up its heartbeat however slowly the ClientApp starts. Given
a time as its argument, it only tells the server that the device is away until then.
"""

import json
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from flwr.app import Message
from flwr.proto.fleet_pb2 import PullMessagesResponse

from fedweave import __version__
from fedweave.core.backoff import Backoff
from fedweave.core.files import write_text
from fedweave.core.flower_internals import FleetCall, run_supernode
from fedweave.deployment.credentials import read_private_key
from fedweave.deployment.pieces import Pieces
from fedweave.deployment.resident import ResidentApp
from fedweave.deployment.route import Route
from fedweave.errors import UsageError
from fedweave.federation.refusals import refusal
from fedweave.federation.traffic import wire_bytes
from fedweave.federation.version import sender_mismatch
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.fleet_records import ABOUT_HEADER
from fedweave.store.sent_log import record_refusal

SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.05, 3  # if the server does not hold a poll
SHORTEST_HOLD_SECONDS, LONGEST_HOLD_SECONDS = 8, 45  # most proxies close a quiet line after 60 s
SPARE_SECONDS = 15  # for the answer to a held poll


class DeviceNode(Pieces):
    def __init__(self, folder: DeviceFolder, away_until: str = "") -> None:
        super().__init__()
        self.is_polling, self.reply_bytes = False, 0
        self._hold, self._away_until = LONGEST_HOLD_SECONDS, away_until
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
        about = {"version": __version__, "name": self._config.name}
        away = {"away_until": self._away_until} if self._away_until else {}
        client.headers[ABOUT_HEADER] = json.dumps(about | away)
        return client

    def poll(self, request: object, call: FleetCall) -> PullMessagesResponse:
        """Ask for a message, and let the gateway hold the call for as long as the line allows."""
        if self._away_until:
            raise SystemExit  # on which Flower signs off
        self._app.keep_alive()
        hold, started, self.is_polling = self._hold, time.monotonic(), True
        try:
            answer: PullMessagesResponse = call(request, timeout=hold + SPARE_SECONDS, wait=hold)
        except httpx.HTTPError:
            if time.monotonic() - started > SHORTEST_HOLD_SECONDS:  # a proxy may have tired of it
                self._hold = max(SHORTEST_HOLD_SECONDS, hold // 2)
            raise
        finally:
            self.is_polling = False
        if time.monotonic() - started >= hold:
            self._hold = min(LONGEST_HOLD_SECONDS, hold + 1)
            self._pause.reset()
        return answer

    def earlier_node(self) -> int | None:
        with suppress(OSError, ValueError, KeyError):
            return int(json.loads(self._last_node.read_bytes())[self._place])
        return None

    def on_joined(self, node: int) -> None:
        write_text(self._last_node, json.dumps({self._place: node}))
        self._pause.reset()

    def on_idle(self) -> None:
        self._pause.sleep()

    def answer(self, request: Message, has_ended: Callable[[], bool]) -> Message:
        # Here, since the ClientApp may not even know another protocol's types of messages.
        if mismatch := sender_mismatch(request):
            print(f"A message is refused: {mismatch}.", flush=True)
            record_refusal(self._folder, request, mismatch)
            return refusal(request, mismatch)
        reply = self._app.answer(request, has_ended)
        self._pause.reset()
        self.reply_bytes = wire_bytes(reply)
        return reply


if __name__ == "__main__":
    try:
        DeviceNode(DeviceFolder(Path.cwd()), *sys.argv[1:]).run()
    except (UsageError, OSError) as error:
        sys.exit(f"Error: {error}")
