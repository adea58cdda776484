"""`engine=flower`: `flwr run`, on a SuperLink of its own or a named one, and its progress."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import tomli_w

import fedweave
from fedweave.engines.cluster import cluster_gpus
from fedweave.engines.connection import submitted
from fedweave.engines.fork_server import child_environment
from fedweave.engines.resources import WORKERS_PER_GPU, count_workers, gpu_share, visible_gpus
from fedweave.engines.supervisor import flower_variables, free_port
from fedweave.errors import RunError, UsageError, require_extra
from fedweave.run_folder import RunFolder
from fedweave.server_app.plan import ray_cluster
from fedweave.server_app.progress import show_result, showing_progress
from fedweave.settings.run import FlowerEngine, Settings

POLL_SECONDS = 0.2

log = logging.getLogger(__name__)


def federation_config(settings: Settings) -> dict[str, int | float]:
    """Also refuses what this machine cannot give, since Flower would hang on it."""
    assert isinstance(settings.engine, FlowerEngine)
    require_extra("ray", "ray", "engine=flower")
    config: dict[str, int | float] = {
        "num-supernodes": settings.clients,
        "client-resources-num-cpus": settings.threads,
    }
    # Flower starts as many workers as Ray has room for.
    if address := ray_cluster(settings):
        gpus = cluster_gpus(address) if settings.device in ("auto", "cuda") else 0
        if settings.device == "cuda" and not gpus:
            raise UsageError(f"device=cuda, but the Ray cluster at {address} has no GPU.")
        workers = settings.engine.workers or WORKERS_PER_GPU * gpus
    else:
        gpus = len(visible_gpus(settings))
        workers = count_workers(settings, gpus)
        config |= {"init-args-num-cpus": workers * settings.threads, "init-args-num-gpus": gpus}
    return config | {"client-resources-num-gpus": gpu_share(settings.engine, workers, gpus)}


def run_on_flower(folder: RunFolder) -> None:
    settings = folder.read_settings()
    with folder.locked():
        before = folder.read_summary() if folder.summary.exists() else {}
        before.pop("error", None)
        # `flwr run` exits with 0 whatever happens, so only a new "finished" proves success.
        folder.write_summary(before | {"status": "starting"})
    try:
        with (
            tempfile.TemporaryDirectory(prefix="fedweave-") as scratch,
            _launch(folder, settings, Path(scratch)) as flower,
        ):
            _follow(folder, flower)
    except KeyboardInterrupt:
        _record_end(folder, "interrupted")
        raise
    summary = folder.read_summary()
    if summary["status"] != "finished":
        error = summary.get("error") or f"Flower ended before the run did. See {folder.flower_log}"
        _record_end(folder, "failed", error=error)
        raise RunError(error)
    show_result(folder)


def _record_end(folder: RunFolder, status: str, **details: str) -> None:
    rounds = sum(1 for _ in folder.read_metrics())
    folder.write_summary(folder.read_summary() | {"status": status, "rounds": rounds, **details})


def _launch(
    folder: RunFolder, settings: Settings, scratch: Path
) -> AbstractContextManager[subprocess.Popen[bytes]]:
    app, run_config = scratch / "app", {"resume": str(folder.path)}
    _write_app(app)
    if name := settings.connection:
        _write_toml(scratch / "run.toml", run_config)
        return submitted(app, scratch / "run.toml", name, folder)
    federation = federation_config(settings)
    return _supervising(
        folder, *supervised_run(app, run_config, federation, scratch, child_environment())
    )


@contextmanager
def _supervising(
    folder: RunFolder, command: list[str], environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with folder.flower_log.open("ab") as output:
        supervisor = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the launcher
        )
    try:
        yield supervisor
    finally:
        supervisor.communicate()  # closes its input, on which it ends every process


def supervised_run(
    app: Path,
    run_config: Mapping[str, str],
    federation: Mapping[str, float],
    scratch: Path,
    environment: Mapping[str, str],
) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that simulate `app` on a SuperLink of its own."""
    port = free_port()
    connection = {"superlink": {"own": {"address": f"127.0.0.1:{port}", "insecure": True}}}
    _write_toml(scratch / "home" / "config.toml", connection)
    _write_toml(scratch / "run.toml", run_config)
    command = [
        *(sys.executable, "-P", "-m", "fedweave.engines.supervisor", str(port)),
        *(str(app), "own", "--stream", "-c", str(scratch / "run.toml")),
        *("--federation-config", " ".join(f"{key}={value}" for key, value in federation.items())),
    ]
    return command, flower_variables(environment) | {"FLWR_HOME": str(scratch / "home")}


def _write_app(app: Path) -> None:
    """A Flower project around a copy of this package, which may have come from a wheel."""
    package = Path(fedweave.__file__).parent
    shutil.copytree(package, app / "fedweave", ignore=shutil.ignore_patterns("__pycache__"))
    about = {"description": fedweave.__doc__ or "", "license": "Apache-2.0"}
    flower_app = {
        "publisher": "fedweave",
        "fab-include": ["fedweave/**/*.py", "fedweave/**/*.yaml"],
        "components": {
            "serverapp": "fedweave.server_app.app:app",
            "clientapp": "fedweave.client_app.app:app",
        },
        "config": {"overrides": "", "resume": ""},
    }
    project = {"name": "fedweave", "version": fedweave.__version__, **about}
    _write_toml(app / "pyproject.toml", {"project": project, "tool": {"flwr": {"app": flower_app}}})


def _write_toml(path: Path, content: Mapping[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(tomli_w.dumps(content), encoding="utf-8")


def _follow(folder: RunFolder, flower: subprocess.Popen[bytes]) -> None:
    """Show rounds and warnings as the ServerApp writes them, until Flower is done."""
    warnings, metrics = Tail(folder.warnings), Tail(folder.metrics)
    warnings.new_lines()
    shown = len(metrics.new_lines())

    def ticks() -> Iterator[None]:
        running = True
        while running:
            time.sleep(POLL_SECONDS)
            running = flower.poll() is None
            for line in warnings.new_lines():
                log.warning("%s", line)
            yield

    if folder.read_settings().awaits_survey:
        print("Asking the devices which classes they hold.", flush=True)
        if all(folder.read_settings().awaits_survey for _ in ticks()):
            return
    # The start line names the clients' hardware, which the ServerApp learns from them.
    if all(folder.read_summary()["status"] == "starting" for _ in ticks()):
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
