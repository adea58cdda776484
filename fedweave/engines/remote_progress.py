"""Shows the progress of a run whose ServerApp is in another process, from its folder."""

import json
import logging
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedweave.engines.programs import Program
from fedweave.server_app.progress import showing_progress
from fedweave.store.run_folder import RunFolder
from fedweave.store.waits import WaitReporter, read_waits

POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


def show_progress(folder: RunFolder, programs: Sequence[Program]) -> None:
    """Show rounds and warnings as the ServerApp writes them, until one of `programs` ends."""
    warnings, metrics = Tail(folder.warnings), Tail(folder.metrics)
    warnings.new_lines()
    shown, waits = len(metrics.new_lines()), WaitReporter()

    def ticks() -> Iterator[None]:
        running = True
        while running:
            time.sleep(POLL_SECONDS)
            running = all(program.poll() is None for program in programs)
            for line in warnings.new_lines():
                log.warning("%s", line)
            waits.report(read_waits(folder.path))
            yield

    if folder.read_settings().awaits_devices:
        print("Asking the devices which classes they hold.", flush=True)
        if all(folder.read_settings().awaits_devices for _ in ticks()):
            return
    # The start line names the clients' hardware, which the ServerApp learns from them.
    if all(folder.read_summary()["status"] == "starting" for _ in ticks()):
        return
    if "hardware" not in folder.read_summary():  # it failed before that
        return
    with showing_progress(folder, done=shown) as show:
        for _ in ticks():
            for record in map(json.loads, metrics.new_lines()):
                if record["round"] > shown:
                    shown = record["round"]
                    show(record)


class Tail:
    """Reads a growing file. When the file is replaced, it starts again from the top."""

    def __init__(self, path: Path) -> None:
        self._path, self._inode, self._position = path, 0, 0

    def new_lines(self) -> list[str]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            if (inode := os.fstat(file.fileno()).st_ino) != self._inode:
                self._inode, self._position = inode, 0
            file.seek(self._position)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._position += len(whole_lines + newline)
        return whole_lines.decode().splitlines()
