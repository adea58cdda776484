"""Carries out the runs of a comparison side by side, each whole in one process."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Generator, Sequence
from concurrent.futures import as_completed
from contextlib import closing, redirect_stdout
from pathlib import Path

from fedweave import __version__
from fedweave.conf.overrides import key_of
from fedweave.datasets.partitioners import make_partition
from fedweave.engines.launch import check_engine, execute
from fedweave.engines.process_pool import ProcessPool, Worker
from fedweave.engines.resources import check_sharing, room_for_workers, visible_gpus
from fedweave.errors import FedweaveError, UsageError
from fedweave.run_folder import RunFolder
from fedweave.server_app.plan import create_run, make_plan, ray_cluster, vet
from fedweave.settings.run import Settings


def place_run(
    settings: Settings, parent: Path, tuned: bool, words: Sequence[str]
) -> tuple[Settings, str]:
    """The settings with their own folder under `parent`, and the strategy's refusal if it has one.

    The folder is named by all that decides the result, so changed settings never meet an old run.
    Unless `words` set `train.native`, a run that is there already keeps the kernels that it has.
    """
    if settings.dataset.is_on_devices:
        raise UsageError(
            "A comparison is simulated. On devices, use `fedweave run --multirun` and then "
            "`fedweave report`."
        )
    check_engine(settings)
    plan = make_plan(settings)
    partition = make_partition(plan.data, settings)
    if tuned and not any(map(len, partition.validation)):
        raise UsageError(
            f"Tuning {settings.strategy.name} needs validation data. "
            "Set validation=0.1, or list some in the partition file."
        )
    inputs: list[object] = [plan.inputs(), partition.to_json()]
    placed = _in_own_folder(settings, parent, inputs)
    if "train.native" not in map(key_of, words) and not Path(placed.out).exists():
        for native in (False, True, "all"):
            recipe = settings.train.model_copy(update={"native": native})
            other = _in_own_folder(settings.model_copy(update={"train": recipe}), parent, inputs)
            placed = other if Path(other.out).exists() else placed
    try:
        vet(plan)
    except UsageError as refusal:
        return placed, str(refusal)
    return placed, ""


def _in_own_folder(settings: Settings, parent: Path, inputs: list[object]) -> Settings:
    deciding = [__version__, settings.deciding(), *inputs]
    digest = hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:10]
    name = re.sub(r"[^\w-]", "_", settings.strategy.name)
    folder = parent / f"{name}-seed{settings.seed}-{digest}"
    return settings.model_copy(update={"out": str(folder)})


def is_finished(settings: Settings) -> bool:
    folder = RunFolder(settings.out)
    if not folder.summary.exists():
        return False
    # Someone may have added rounds to it by hand.
    if RunFolder.open(folder.path).read_settings().deciding() != settings.deciding():
        raise UsageError(f"{folder.path} was changed outside the comparison. Move it away.")
    return bool(folder.read_summary()["status"] == "finished")


def run_side_by_side(
    runs: list[Settings], jobs: int | None
) -> Generator[tuple[Settings, str], None, None]:
    """Start or resume each run, and yield it as it ends, with its error if it failed."""
    if not runs:
        return
    gpus = [] if ray_cluster(runs[0]) else visible_gpus(runs[0])
    room = min(room_for_workers(settings, len(gpus)) for settings in runs)
    on_flower = any(settings.engine.name == "flower" for settings in runs)
    jobs = min(jobs or (1 if on_flower else room), len(runs))
    check_sharing(f"jobs={jobs}", jobs, len(gpus))
    # With fewer runs than GPUs, each run spreads its own workers over all of them.
    pool = ProcessPool(jobs, gpus if jobs >= len(gpus) else [])

    def run(worker: Worker, settings: Settings) -> tuple[Settings, str]:
        error = worker.call(_carry_out, _with_workers(settings, room // jobs))
        if error is None and not pool.closed:
            error = _record_failure(settings, "its process died; is memory short?")
        if error:  # a CUDA error would fail every later run of this process
            pool.replace(worker)
        return settings, error or ""

    with closing(pool):
        for future in as_completed([pool.submit(run, settings) for settings in runs]):
            yield future.result()


def _with_workers(settings: Settings, cores: int) -> Settings:
    """A run with one core needs no worker process, unless a deadline may have to stop one."""
    if settings.engine.workers is not None:
        return settings
    needs_process = settings.deadline or settings.engine.name == "flower"
    workers = cores if cores > 1 else int(bool(needs_process))
    return settings.model_copy(
        update={"engine": settings.engine.model_copy(update={"workers": workers})}
    )


def _carry_out(settings: Settings) -> str:
    """In a worker process: bring one run to its end, and return its error or nothing."""
    logging.getLogger("fedweave").handlers = [logging.NullHandler()]  # keeps the screen quiet
    folder = RunFolder(settings.out)
    try:
        if folder.config.exists():
            with folder.locked():
                folder.write_settings(settings)  # the engine may have changed
        else:
            create_run(settings)
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            execute(folder)
    except Exception as error:
        return _record_failure(
            settings, str(error) if isinstance(error, FedweaveError) else repr(error)
        )
    return ""


def _record_failure(settings: Settings, error: str) -> str:
    folder = RunFolder(settings.out)
    if folder.summary.exists():
        folder.write_summary(folder.read_summary() | {"status": "failed", "error": error})
    return error
