"""Runs a device: a SuperNode and its SuperExec, which are started again if either ends."""

import os
import sys
import time
from contextlib import chdir

import tomli_w
from flwr.common.constant import HEARTBEAT_DEFAULT_INTERVAL, HEARTBEAT_PATIENCE

from fedweave.device_folder import DeviceFolder
from fedweave.engines.programs import flower_environment, free_port, running
from fedweave.files import write_text

# The server learns that a message died with a SuperNode only by seeing that node offline. So stay
# away until its last heartbeat has expired, and then for several of the server's polls.
RESTART_SECONDS = HEARTBEAT_PATIENCE * HEARTBEAT_DEFAULT_INTERVAL + 5
POLL_SECONDS = 0.5


def run_device(folder: DeviceFolder) -> None:
    home = folder.path / "flower"
    environment, node_config = flower_environment(os.environ, home), home / "node-config.toml"
    while True:
        write_text(node_config, tomli_w.dumps(folder.read_tables()))
        port = str(free_port())
        superexec_command = [sys.executable, "-P", "-m", "fedweave.deployment.superexec", port]
        supernode_command = [
            *("flower-supernode", "--superlink", folder.read_config().superlink),
            *("--root-certificates", str(folder.authority)),
            *("--auth-supernode-private-key", str(folder.key)),
            *("--node-config", str(node_config), "--port", port, "--isolation", "process"),
        ]
        with (
            chdir(folder.path),
            running(superexec_command, environment, shutdown_seconds=0) as superexec,
            running(supernode_command, environment) as supernode,
        ):
            while supernode.poll() is None and superexec.poll() is None:
                time.sleep(POLL_SECONDS)
        print(
            f"The SuperNode ended with code {supernode.returncode}, and starts again in "
            f"{RESTART_SECONDS} seconds. If this goes on, run `fedweave deploy check`.",
            flush=True,
        )
        time.sleep(RESTART_SECONDS)
