"""Starts Flower's programs, each under a supervisor that ends all that it leaves behind."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fedweave.core.proxies import direct_to_this_machine
from fedweave.errors import RunError, UsageError

SUPERVISOR = "fedweave.engines.supervisor"
SUPERLINK = "fedweave.engines.superlink"
LOOPBACK = "127.0.0.1"
START_SECONDS = 120
SHUTDOWN_SECONDS = 10

Program = subprocess.Popen[bytes]


def flower_environment(base: Mapping[str, str], home: Path | None = None) -> dict[str, str]:
    """Add to `base` what Flower's programs need to find each other and to stay quiet."""
    return {
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ADDRESS": "local",
        "RAY_enable_worker_prestart": "0",  # Flower's actors cannot use prestarted workers
        "RAY_prestart_worker_first_driver": "0",
        **direct_to_this_machine(base),
        **({"FLWR_HOME": str(home)} if home else {}),
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        # Flower starts its own programs by name, and the virtual environment may not be active.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), base.get("PATH", "")]),
        "PYTHONUNBUFFERED": "1",
    }


@contextmanager
def running(
    command: Sequence[str],
    environment: Mapping[str, str],
    log: IO[bytes] | None = None,
    shutdown_seconds: float = SHUTDOWN_SECONDS,
) -> Iterator[Program]:
    """Run a program, which ends with the block or with this process, descendants and all.

    It first has `shutdown_seconds` to end in good order: a SuperNode that signs off can come
    back at once.
    """
    if not shutil.which(command[0], path=environment["PATH"]):
        raise UsageError(f"{command[0]} is not on the PATH.")
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-m", SUPERVISOR, str(shutdown_seconds), *command],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=environment,
        start_new_session=True,  # Ctrl-C is for the launcher
    )
    try:
        yield supervisor
    finally:
        supervisor.communicate()  # closes its input, and waits


@contextmanager
def running_superlink(
    port: int,
    options: Sequence[str],
    environment: Mapping[str, str],
    log: IO[bytes] | None = None,
    shutdown_seconds: float = SHUTDOWN_SECONDS,
) -> Iterator[Program]:
    """Start a SuperLink on loopback, for this user alone, and yield it once it listens."""
    command = [
        *(sys.executable, "-P", "-m", SUPERLINK),
        *("flower-superlink", "--host", LOOPBACK, "--port", str(port), *options),
        "--disable-runtime-dependency-installation",
    ]
    with running(command, environment, log, shutdown_seconds) as superlink:
        give_up = time.monotonic() + START_SECONDS
        while not is_listening(port):
            if superlink.poll() is not None or time.monotonic() > give_up:
                raise RunError("The SuperLink did not start.")
            time.sleep(0.1)
        yield superlink


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
