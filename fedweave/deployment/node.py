"""Runs a device: a SuperNode that is started again whenever it ends."""

import os
import shlex
import sys
import time
from contextlib import chdir
from pathlib import Path

import tomli_w
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE
from flwr.supercore.constant import TASK_TYPE_TO_COMMAND, TaskType

from fedweave.device_folder import DeviceFolder
from fedweave.engines.programs import flower_environment, free_port, running
from fedweave.errors import UsageError
from fedweave.files import write_text

# The server learns that a message died with a SuperNode only by seeing that node offline. So stay
# away until its last heartbeat has expired, and then for several of the server's polls.
PAUSE_SECONDS = HEARTBEAT_PATIENCE * HEARTBEAT_DEFAULT_INTERVAL + 5


def run_device(folder: DeviceFolder) -> None:
    if os.pathsep in str(folder.path):
        raise UsageError(f"{folder.path} cannot go on the PATH. Take the {os.pathsep} out of it.")
    programs = _pin_programs(folder.path / "flower" / "programs")
    node_config = programs.with_name("node-config.toml")
    environment = flower_environment(os.environ, programs.parent)
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    while True:
        write_text(node_config, tomli_w.dumps(folder.read_tables()))
        command = [
            *("flower-supernode", "--superlink", folder.read_config().superlink),
            *("--root-certificates", str(folder.authority)),
            *("--auth-supernode-private-key", str(folder.key)),
            *("--node-config", str(node_config), "--port", str(free_port())),
        ]
        with chdir(folder.path), running(command, environment) as supernode:
            code = supernode.wait()
        print(
            f"The SuperNode ended with code {code}, and starts again in {PAUSE_SECONDS} seconds. "
            "If this goes on, run `fedweave deploy check`.",
            flush=True,
        )
        time.sleep(PAUSE_SECONDS)


def _pin_programs(folder: Path) -> Path:
    """Stand-ins for the programs with which a SuperNode would run the code that it is sent."""
    folder.mkdir(parents=True, exist_ok=True)
    ours = f'exec {shlex.quote(sys.executable)} -P -m fedweave.deployment.pinned "$@"'
    for task, name in TASK_TYPE_TO_COMMAND.items():
        line = ours if task == TaskType.CLIENT_APP else "exit 1"
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o700)
        if not os.access(folder / name, os.X_OK):  # or the PATH would go on to Flower's own
            raise UsageError(f"{folder} is on a file system that runs no programs. Move it.")
    return folder
