"""Runs a device's one ClientApp process, which keeps torch, the data and the model loaded.

It runs the ClientApp that is installed, and never the code that comes with a run.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import psutil
from flwr.app import Context, Message, RecordDict

from fedweave.core.flower_internals import assume_identity
from fedweave.core.startup import importing_torch
from fedweave.federation.refusals import refusal, worker_failure
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.sent_log import record_refusal

MODULE = "fedweave.deployment.resident"
TRIES = 2  # for a message, each in another process
SETTLING_MESSAGES = 8  # by which it has opened a run, trained and been scored
MOST_GROWTH = 1.5  # over its memory then
RETRY_SECONDS = 60  # between starts of one that dies without a message
ASK_SECONDS = 10  # between questions whether the run that it works for has ended


class ResidentApp:
    """Passes the SuperNode's messages to that process, and replaces it when it fails or grows."""

    def __init__(self, node_config: dict[str, Any]) -> None:
        self._node_config = node_config
        self._process: subprocess.Popen[bytes] | None = None
        self._next_start = 0.0

    def keep_alive(self) -> None:
        """Start the process if it is due, so that torch is imported before a message comes."""
        if time.monotonic() >= self._next_start:
            self._running()

    def answer(self, request: Message, has_ended: Callable[[], bool]) -> Message:
        run, node = request.metadata.run_id, request.metadata.dst_node_id
        context = Context(run, node, self._node_config, RecordDict(), {})
        for attempt in range(1, TRIES + 1):
            process = self._running()
            try:
                self._pipe.send((request, context))
                while not self._pipe.poll(ASK_SECONDS):
                    if has_ended():
                        return self._drop(request)
                reply: Message = self._pipe.recv()
            except (EOFError, OSError):
                self._end("died")
                reason = f"its ClientApp died with code {process.returncode}; is memory short?"
                if attempt == TRIES:
                    record_refusal(DeviceFolder(Path.cwd()), request, reason)
                reply = refusal(request, reason)
                continue
            if not (failure := worker_failure(reply)):
                self._watch_memory(process)
                break
            self._end(f"failed ({failure})")  # CUDA does not recover from an error
        return reply

    def _drop(self, request: Message) -> Message:
        """Stop work that no run will use.

        Work that is only late goes on, or a device that is slow to start would never get further.
        """
        self._end("worked for a run that has ended")
        self._next_start, reason = 0, "its run has ended"
        record_refusal(DeviceFolder(Path.cwd()), request, reason)
        return refusal(request, reason)

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process and self._process.poll() is not None:
            self._end("died")
        if not self._process:
            self._pipe, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", MODULE, str(theirs.fileno())]
                self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
            self._answered = self._settled_bytes = 0
            self._next_start = time.monotonic() + RETRY_SECONDS
        return self._process

    def _watch_memory(self, process: subprocess.Popen[bytes]) -> None:
        self._answered, self._next_start = self._answered + 1, 0
        with suppress(psutil.NoSuchProcess):
            held = psutil.Process(process.pid).memory_info().rss
            if self._answered <= SETTLING_MESSAGES:
                self._settled_bytes = max(self._settled_bytes, held)
            elif held > MOST_GROWTH * self._settled_bytes:
                self._end(f"grew from {self._settled_bytes / 1e6:.0f} to {held / 1e6:.0f} MB")

    def _end(self, cause: str) -> None:
        assert self._process
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self._process = None
        print(f"The ClientApp {cause}, and is replaced.", flush=True)


def serve(pipe: Connection) -> None:
    """Answer the messages in the pipe until the SuperNode ends."""
    with importing_torch():
        from fedweave.engines.worker import handle
    sys.path.append(str(Path.cwd()))  # for the owner's own modules, where `allow` names them
    with suppress(EOFError, ConnectionError):
        while True:
            request, context = pipe.recv()
            assume_identity(context.run_id, context.node_id)
            pipe.send(handle(request, context))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
