"""Runs a device's SuperNode, and starts it again whenever it ends."""

import os
import sys
import time
from contextlib import chdir

from fedweave.client_app.strategy_names import check_names
from fedweave.core.backoff import Backoff
from fedweave.core.files import locked
from fedweave.deployment.route import Route
from fedweave.engines.programs import flower_environment, running
from fedweave.errors import UsageError
from fedweave.store.device_folder import DeviceFolder

SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 60
HEALTHY_SECONDS = 60  # a SuperNode that lasted so long was not turned away
LOCK_PATIENCE_SECONDS = 15  # for one that is just ending


def run_device(folder: DeviceFolder) -> None:
    check_names(folder.read_config().policy)
    print(f"Connecting to {Route(folder)}.", flush=True)
    folder.close()
    folder.flower_home.mkdir(exist_ok=True)
    environment = flower_environment(os.environ, folder.flower_home)
    command = [sys.executable, "-P", "-m", "fedweave.deployment.supernode"]
    pause = Backoff(SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
    in_use = UsageError(f"The device in {folder.path} is running already.")
    with locked(folder.flower_home / "lock", in_use, LOCK_PATIENCE_SECONDS), chdir(folder.path):
        while True:
            started = time.monotonic()
            with running(command, environment) as supernode:
                supernode.wait()
            if time.monotonic() - started > HEALTHY_SECONDS:
                pause.reset()
            print(
                f"The SuperNode ended with code {supernode.returncode}, and starts again in "
                f"{pause.seconds():.0f} s. If this goes on, run `fedweave deploy check`.",
                flush=True,
            )
            pause.sleep()
