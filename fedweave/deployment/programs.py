"""Starts Flower's programs, and ends them in good order."""

import os
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fedweave.engines.descendants import Descendants
from fedweave.engines.supervisor import flower_variables

GRACE_SECONDS = 10
POLL_SECONDS = 1


@contextmanager
def running(
    command: Sequence[str], flower_home: Path, first_on_path: Path | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    environment = flower_variables(os.environ) | {"FLWR_HOME": str(flower_home)}
    if first_on_path:
        environment["PATH"] = f"{first_on_path}{os.pathsep}{environment['PATH']}"
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment) as process:
        descendants, is_over = Descendants(process.pid), threading.Event()

        def watch() -> None:
            while not is_over.wait(POLL_SECONDS):
                descendants.note()

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        try:
            yield process
        finally:
            process.terminate()  # a SuperNode that says goodbye can come back at once
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
            process.kill()
            is_over.set()
            watcher.join()
            descendants.end_all()  # a ServerApp that is left would keep its run from resuming
