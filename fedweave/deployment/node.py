"""Runs a device's SuperNode during the site's hours, and starts it again whenever it ends."""

import os
import subprocess
import sys
import time
from contextlib import chdir, suppress
from datetime import UTC, datetime

from fedweave.client_app.strategy_names import check_names
from fedweave.core.backoff import Backoff
from fedweave.core.files import locked
from fedweave.core.settings.hours import Hours
from fedweave.deployment.route import Route
from fedweave.engines.programs import Program, flower_environment, running
from fedweave.errors import UsageError
from fedweave.store.device_folder import DeviceFolder

SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 60
HEALTHY_SECONDS = 60  # a SuperNode that lasted so long was not turned away
LOCK_PATIENCE_SECONDS = 15  # for one that is just ending
LOOK_SECONDS = 1  # between looks at the clock, which may be set at any time
FAREWELL_SECONDS = 60  # for telling the server that the device is away


def run_device(folder: DeviceFolder) -> None:
    config = folder.read_config()
    check_names(config.policy)
    hours = Hours.parse(config.hours)
    print(f"Connecting to {Route(folder)}.", flush=True)
    folder.close()
    folder.flower_home.mkdir(exist_ok=True)
    environment = flower_environment(os.environ, folder.flower_home)
    command = [sys.executable, "-P", "-m", "fedweave.deployment.supernode"]
    pause = Backoff(SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
    in_use = UsageError(f"The device in {folder.path} is running already.")
    with locked(folder.flower_home / "lock", in_use, LOCK_PATIENCE_SECONDS), chdir(folder.path):
        while True:
            if not hours.include(_now()):
                until = hours.next_opening(_now())
                print(f"The device is outside its hours until {until:%H:%M %Z}.", flush=True)
                with running([*command, until.isoformat()], environment) as farewell:
                    _wait(farewell, FAREWELL_SECONDS)
                while not hours.include(_now()):
                    time.sleep(LOOK_SECONDS)
            started = time.monotonic()
            with running(command, environment) as supernode:
                while supernode.poll() is None and hours.include(_now()):
                    _wait(supernode, LOOK_SECONDS)
            if not hours.include(_now()):
                continue
            if time.monotonic() - started > HEALTHY_SECONDS:
                pause.reset()
            print(
                f"The SuperNode ended with code {supernode.returncode}, and starts again in "
                f"{pause.seconds():.0f} s. If this goes on, run `fedweave deploy check`.",
                flush=True,
            )
            pause.sleep()


def _wait(program: Program, seconds: float) -> None:
    with suppress(subprocess.TimeoutExpired):
        program.wait(seconds)


def _now() -> datetime:
    return datetime.now(UTC)
