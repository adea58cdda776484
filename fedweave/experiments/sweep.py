"""Runs a sweep: labelled runs, of which one that fails does not stop the others."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import as_completed
from contextlib import closing, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

from fedweave.engines.launch import execute
from fedweave.engines.process_pool import ProcessPool, Worker
from fedweave.engines.resources import check_sharing, room_for_workers, visible_gpus
from fedweave.errors import FedweaveError, UsageError, system_fault
from fedweave.federation.simulated import ray_cluster
from fedweave.run_folder import RunFolder
from fedweave.server_app.plan import create_run, reopen_run
from fedweave.settings.run import Settings


class Job(NamedTuple):
    label: str
    settings: Settings
    refusal: str = ""  # why it is never started


def run_side_by_side(sweep: Sequence[Job], jobs: int | None, kind: str = "runs") -> int:
    """Start or resume each unfinished run, whole in one worker. Return the number of failures.

    It shows no test accuracy, since some runs are candidates.
    """
    accepted = [job for job in sweep if not job.refusal]
    failures = len(sweep) - len(accepted)
    to_do = {job.settings.out: job for job in accepted if not is_finished(job.settings)}
    if sweep:
        print(f"{len(sweep)} {kind}, of which {len(to_do)} are to do.", flush=True)
    if not to_do:
        return failures
    pool, cores = _start_pool([job.settings for job in to_do.values()], jobs)
    with closing(pool):
        labels = {
            pool.submit(_run_on, pool, _with_workers(job.settings, cores)): job.label
            for job in to_do.values()
        }
        for number, future in enumerate(as_completed(labels), start=1):
            error = future.result()
            outcome = f"failed: {error}" if error else "done"
            print(f"[{number}/{len(to_do)}] {labels[future]}: {outcome}", flush=True)
            failures += bool(error)
    return failures


def is_finished(settings: Settings) -> bool:
    folder = RunFolder(settings.out)
    if not folder.summary.exists():
        return False
    # Someone may have added rounds to it by hand.
    if RunFolder.open(folder.path).read_settings().deciding() != settings.deciding():
        raise UsageError(f"{folder.path} was changed outside the comparison. Move it away.")
    return bool(folder.read_summary()["status"] == "finished")


def _start_pool(runs: list[Settings], jobs: int | None) -> tuple[ProcessPool, int]:
    """A worker for each run at a time, and the number of cores that each has."""
    gpus = [] if ray_cluster(runs[0]) else visible_gpus(runs[0])
    room = min(room_for_workers(settings, len(gpus)) for settings in runs)
    on_flower = any(settings.engine.name == "flower" for settings in runs)
    jobs = min(jobs or (1 if on_flower else room), len(runs))
    check_sharing(f"jobs={jobs}", jobs, len(gpus))
    # With fewer runs than GPUs, each run spreads its own workers over all of them.
    return ProcessPool(jobs, gpus if jobs >= len(gpus) else []), room // jobs


def _with_workers(settings: Settings, cores: int) -> Settings:
    """A run with one core needs no worker process, unless a deadline may have to stop one."""
    if settings.engine.workers is not None:
        return settings
    needs_process = settings.deadline or settings.engine.name == "flower"
    workers = cores if cores > 1 else int(bool(needs_process))
    return settings.model_copy(
        update={"engine": settings.engine.model_copy(update={"workers": workers})}
    )


def _run_on(worker: Worker, pool: ProcessPool, settings: Settings) -> str | None:
    error = worker.call(_start_or_resume, settings)
    if error is None and not pool.closed:
        error = _record_failure(settings, "its process died; is memory short?")
    if error:  # a CUDA error would fail every later run of this process
        pool.replace(worker)
    return error


def _start_or_resume(settings: Settings) -> str:
    """In a worker: bring one run to its end, and return its error or nothing."""
    logging.getLogger("fedweave").handlers = [logging.NullHandler()]  # keeps the screen quiet
    folder = RunFolder(settings.out)
    try:
        if folder.config.exists():
            with folder.locked():
                folder.write_settings(settings)  # the engine may have changed
                plan = reopen_run(settings)
        else:
            plan = create_run(settings)
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            execute(plan)
    except Exception as error:
        reason = str(error) if isinstance(error, FedweaveError) else system_fault(error)
        return _record_failure(settings, reason or repr(error))
    return ""


def _record_failure(settings: Settings, error: str) -> str:
    folder = RunFolder(settings.out)
    with suppress(OSError, UsageError):  # it may have no summary, or that may be what failed
        folder.write_summary(folder.read_summary() | {"status": "failed", "error": error})
    return error
