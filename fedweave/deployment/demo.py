"""Runs a server and real devices on this machine, from a partition: `fedweave deploy demo`."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import tomli_w
import torch

from fedweave.conf.compose import compose_settings
from fedweave.core.settings.run import Settings
from fedweave.datasets.batches.examples import Examples
from fedweave.datasets.batches.resident import ResidentData
from fedweave.datasets.images import ImageSet, Split
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.partitioners import client_names
from fedweave.deployment.demo_data import keys_of_server, write_device_data
from fedweave.deployment.kit import Kit, ServerSettings
from fedweave.deployment.status import online_clients
from fedweave.engines.launch import execute, prepare_new
from fedweave.engines.programs import LOOPBACK, flower_environment, free_port, is_listening, running
from fedweave.errors import RunError, UsageError
from fedweave.server_app.plan import validate_new_run
from fedweave.strategies.base.memory import check_memory

CONNECTION = "site"
NUMBERS_PER_DEVICE = 100e6  # the memory of a device with a small network, in float32
START_SECONDS = 300


def run_demo(settings: Settings) -> None:
    """Turn the clients of the simulation that `settings` describe into devices, and run on them."""
    if settings.partition.newcomers:
        raise UsageError("partition.newcomers is for simulations. Use `fedweave personalize`.")
    check_memory(int(settings.clients * NUMBERS_PER_DEVICE), f"{settings.clients} devices run here")
    plan, partition = validate_new_run(settings)
    if plan.data is None:
        raise UsageError("The demo makes its own devices. Leave out engine.connection.")
    out = Path(settings.out)
    on_devices = _on_devices(settings, plan.data, out / "run")
    validate_new_run(on_devices)
    server = ServerSettings.of(f"{LOOPBACK}:{free_port()}", CONNECTION, free_port())
    kit = Kit.create(out / "kit", server, settings.clients)
    _give_data(kit, plan.data, partition, settings)
    home = {"FLWR_HOME": str(kit.server.flower_home)}
    with ExitStack() as programs, patch.dict(os.environ, home):
        print(f"Starting a server and {settings.clients} devices from {kit.path}", flush=True)
        _start(programs, kit, [kit.server.path], wanted=0)
        devices = [kit.device_folder(client).path for client in kit.server.clients()]
        _start(programs, kit, devices, wanted=len(devices))
        execute(prepare_new(on_devices))
    print(f"Each device has its model, as in {devices[0] / 'runs' / 'latest'}")


def _on_devices(settings: Settings, data: ImageSet, out: Path) -> Settings:
    usual = compose_settings([f"engine.connection={CONNECTION}", f"clients={settings.clients}"])
    # Nothing is left to compose again, since these settings have followed the data already.
    shape = {"classes": list(data.classes), "task": data.task, "given": None}
    shape |= keys_of_server(data)
    changes = {"engine": usual.engine, "partition": usual.partition, "out": str(out)}
    return settings.model_copy(update=changes | {"dataset": usual.dataset.model_copy(update=shape)})


def _give_data(kit: Kit, data: ImageSet, partition: Partition, settings: Settings) -> None:
    names = client_names(data, partition, settings)
    clients = ResidentData(data, partition, settings, ((0,), (1,)), torch.device("cpu"))
    for client in range(settings.clients):
        folder, held = kit.device_folder(client), clients.of_client(client)
        splits = {
            "train": _as_split(held.train, data.train),
            "val": _as_split(held.validation, data.train),
            "test": _as_split(held.test, data.test),
        }
        own = {"device": settings.device, "threads": settings.threads}
        tables = folder.read_tables() | own | ({"name": names[client]} if names else {})
        tables["allow"] = f"{settings.strategy.client} {settings.model.name} {settings.transfer}"
        tables["dataset"] = write_device_data(folder.path, data, splits, settings.dataset)
        folder.config.write_text(tomli_w.dumps(tables), encoding="utf-8")


def _as_split(examples: Examples, source: Split) -> Split:
    """Return a client's raw examples, with the shift of its group."""
    rows, known = examples.rows.numpy(), source.identities
    identities = None if known is None else known[rows]
    return Split(examples.pixels(examples.rows).numpy(), source.labels[rows], identities=identities)


def _start(programs: ExitStack, kit: Kit, folders: Sequence[Path], wanted: int) -> None:
    """Start each folder's program with its own log, and wait until `wanted` devices are online."""
    # The devices are to find the modules that this command found in its working folder.
    modules = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
    environment, started = flower_environment({**os.environ, "PYTHONPATH": modules}), {}
    for folder in folders:
        command = [sys.executable, "-P", "-m", "fedweave", "deploy", "start", str(folder)]
        log = programs.enter_context((folder / "output.log").open("ab"))
        started[log.name] = programs.enter_context(running(command, environment, log))
    give_up = time.monotonic() + START_SECONDS
    while not _is_up(kit, wanted):
        ended = [log for log, program in started.items() if program.poll() is not None]
        if ended or time.monotonic() > give_up:
            raise RunError(f"The demo did not start. See {(ended or list(started))[0]}")
        time.sleep(0.3)


def _is_up(kit: Kit, wanted: int) -> bool:
    if not is_listening(kit.server.settings().port):
        return False
    return len(online_clients(kit.server) or ()) >= wanted
