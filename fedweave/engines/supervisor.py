"""Runs a SuperLink and one `flwr run`, then ends every process that they started.

`python -m fedweave.engines.supervisor PORT FLWR_RUN_ARGUMENT...` also does so when its standard
input closes, so that nothing outlives the launcher, even one that is killed outright.
"""

import os
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Mapping

from fedweave.engines.descendants import Descendants

SUPERLINK_PATIENCE_SECONDS = 120
POLL_SECONDS = 0.25


class Supervisor:
    def __init__(self) -> None:
        self.dismissed = threading.Event()
        self.descendants = Descendants(os.getpid())

    def run(self, port: int, run_arguments: list[str]) -> int:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        superlink = _start(
            *("flower-superlink", "--insecure", "--simulation", *address),
            *("--control-api-address", "127.0.0.1:0"),
            "--disable-runtime-dependency-installation",
        )
        give_up = time.monotonic() + SUPERLINK_PATIENCE_SECONDS
        while not is_listening(port):
            if not self._watch(superlink) or time.monotonic() > give_up:
                return 1
        flwr_run = _start("flwr", "run", *run_arguments)
        while self._watch(superlink, flwr_run):
            pass
        return 1 if flwr_run.poll() is None else flwr_run.returncode

    def _watch(self, *processes: subprocess.Popen[bytes]) -> bool:
        """Wait a moment, and tell whether to go on."""
        self.descendants.note()
        dismissed = self.dismissed.wait(POLL_SECONDS)
        return not dismissed and all(process.poll() is None for process in processes)


def _start(*command: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, stdin=subprocess.DEVNULL)


def flower_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """`environment`, with what Flower's programs need to find each other and to stay quiet."""
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
    return {
        **quiet,
        **environment,
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        # Flower starts its own programs by name, and the virtual environment may not be active.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), environment.get("PATH", "")]),
        "PYTHONUNBUFFERED": "1",
    }


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> int:
    supervisor = Supervisor()

    def wait_for_dismissal() -> None:
        os.read(sys.stdin.fileno(), 1)
        supervisor.dismissed.set()

    threading.Thread(target=wait_for_dismissal, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: supervisor.dismissed.set())
    try:
        return supervisor.run(int(sys.argv[1]), sys.argv[2:])
    finally:
        supervisor.descendants.end_all()


if __name__ == "__main__":
    raise SystemExit(main())
