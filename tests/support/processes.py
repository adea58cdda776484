"""Runs fedweave and Flower as real processes."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from fedweave.engines.programs import free_port

PROJECT = Path(__file__).parents[2]
SITE = PROJECT / "tests/support/site"
PATIENCE = 300


def python_path(*folders):
    """Put the folders first. The dependencies may be on the path that the tests were given."""
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, [*folders, SITE, *given]))}


def flower_environment(home):
    """Keeps Flower and Ray on this machine, and away from the user's own SuperLink."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
    return os.environ | {
        **python_path(PROJECT),  # this checkout, whichever is installed
        "HOME": str(home),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "FLWR_HOME": str(home / "flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "FLWR_LOCAL_CONTROL_API_PORT": str(free_port()),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_ADDRESS": "local",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it would end an actor for other tests' memory
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextmanager
def started(*arguments, **options):
    """A fedweave process, whose output is in `process.log` in the working folder."""
    with Path("process.log").open("w") as log:
        command = [sys.executable, "-m", "fedweave", *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def fedweave(*arguments, **options):
    command = [sys.executable, "-m", "fedweave", *map(str, arguments)]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        stdin=subprocess.DEVNULL,
        **options,
    )


def copy_project(folder):
    """The checkout's Flower app. `flwr run` would look at every file of the .venv beside it."""
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PROJECT / "fedweave", Path(folder, "fedweave"), ignore=unwanted)
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(PROJECT / name, folder)
    return Path(folder).absolute()


def flwr_run(*arguments, env):
    command = ["flwr", "run", *map(str, arguments), "--stream"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=2 * PATIENCE)
    return done.stdout + done.stderr


def kill_all(env):
    while processes := started_with(env):
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def started_with(env):
    """The living processes that were given this test's temporary home, and their descendants."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == env["HOME"]:
                found += [process, *process.children(recursive=True)]
    return living(found)


def living(processes):
    def is_alive(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return list(filter(is_alive, processes))


def wait_until(condition, pause=0.005):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "waited in vain"
        time.sleep(pause)


def wait_for_round(process, folder, number):
    def reached():
        assert process.poll() is None, Path("process.log").read_text()
        log = Path(folder, "metrics.jsonl")
        return log.exists() and log.read_bytes().count(b"\n") >= number

    wait_until(reached)
