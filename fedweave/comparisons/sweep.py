"""Runs a sweep: labelled runs, of which one that fails does not stop the others."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from contextlib import closing, redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from fedweave.comparisons.catalogue import Digests
from fedweave.comparisons.execution import Execution
from fedweave.comparisons.forecast import Forecast, workload
from fedweave.core.settings.run import Settings
from fedweave.datasets.loading import listing_once
from fedweave.engines.launch import check_engine, execute
from fedweave.engines.process_pool import ProcessPool, Worker
from fedweave.engines.resources import check_sharing, room_for_workers, visible_gpus
from fedweave.errors import FedweaveError, UsageError, system_fault
from fedweave.federation.transports.simulated import ray_cluster
from fedweave.server_app.plan import Plan, create_run, make_plan, reopen_run
from fedweave.store.digests import first_change
from fedweave.store.run_folder import RunFolder

LOOK_SECONDS = 2
HERE = Execution()


class Job(NamedTuple):
    label: str
    settings: Settings
    digests: Digests  # of the inputs that it was placed by
    refusal: str = ""  # why it is never started
    split_of: RunFolder | None = None  # the stored run whose split it takes


def run_side_by_side(
    sweep: Sequence[Job],
    jobs: int | None,
    kind: str = "runs",
    later: Sequence[Settings] = (),
    execution: Execution = HERE,
) -> dict[str, str]:
    """Start or resume each unfinished run, whole in one worker or job. Return errors by folder.

    It shows no test accuracy, since some runs are candidates. The time that it foretells includes
    the runs that come `later`.
    """
    accepted = [job for job in sweep if not job.refusal]
    failures = {job.settings.out: job.refusal for job in sweep if job.refusal}
    to_do = {job.settings.out: job for job in accepted if not is_finished(job.settings)}
    if sweep:
        announce(len(sweep), len(to_do), kind)
    if not to_do:
        return failures
    tell = telling_of_ends({out: job.label for out, job in to_do.items()})
    if not execution.launcher:
        return failures | _run_in_workers(to_do, jobs, later, execution, tell)
    work = {out: partial(_run_in_job, job, execution) for out, job in to_do.items()}
    return failures | execution.launcher.run(work, tell)


def announce(total: int, to_do: int, kind: str = "runs") -> None:
    """Print how many runs there are, and how many of them have not finished."""
    if total == 1:
        print(f"1 {kind.removesuffix('s')}, which is {'to do' if to_do else 'done'}.", flush=True)
    else:
        print(
            f"{total} {kind}, of which {to_do} {'is' if to_do == 1 else 'are'} to do.", flush=True
        )


def telling_of_ends(labels: dict[str, str]) -> Callable[..., None]:
    """Make a function that prints a numbered line for the run that has ended in some folder."""

    def tell(out: str, error: str | None, time_left: str = "") -> None:
        outcome = f"failed: {error}" if error else "done" + (time_left and f", {time_left} left")
        print(f"[{next(numbers)}/{len(labels)}] {labels[out]}: {outcome}", flush=True)

    numbers = count(1)
    return tell


def _run_in_workers(
    to_do: dict[str, Job],
    jobs: int | None,
    later: Sequence[Settings],
    execution: Execution,
    tell: Callable[..., None],
) -> dict[str, str]:
    runs = [job.settings for job in to_do.values()]
    failures: dict[str, str] = {}
    pool, at_a_time, cores = _start_pool(runs, jobs)
    forecast = Forecast([*later, *runs], at_a_time)
    with closing(pool):
        started = {
            pool.submit(_run_on, pool, _on_cores(to_do[run.out], cores), execution): run.out
            for run in _each_workload_first(runs)
        }
        for future in _foretelling(started, forecast):
            error, out = future.result(), started[future]
            forecast.note_end(out)
            tell(out, error, forecast.time_left())
            failures |= {out: error} if error else {}
    return failures


def _each_workload_first(runs: list[Settings]) -> list[Settings]:
    """Put one run of each workload first, so that the forecast knows the slow ones early."""
    firsts = {workload(run): run.out for run in reversed(runs)}.values()
    return sorted(runs, key=lambda run: run.out not in firsts)


def _foretelling(futures: Iterable[Future[Any]], forecast: Forecast) -> Iterator[Future[Any]]:
    """Yield the futures as they complete, and print the time left as soon as it is known."""
    pending, said = set(futures), ""
    while pending and not said.startswith("about"):
        done, pending = wait(pending, LOOK_SECONDS, FIRST_COMPLETED)
        if (left := forecast.time_left()) and (not said or left.startswith("about")):
            print(f"Going by the first rounds, all this takes {(said := left)} more.", flush=True)
        yield from done
    yield from as_completed(pending)


def is_finished(settings: Settings) -> bool:
    return RunFolder(settings.out).is_finished()


def _start_pool(runs: list[Settings], jobs: int | None) -> tuple[ProcessPool, int, int]:
    """Start a worker for each run at a time. Return the pool, its size, and the cores of each."""
    gpus = [] if ray_cluster(runs[0]) else visible_gpus(runs[0])
    room = min(room_for_workers(settings, len(gpus)) for settings in runs)
    on_flower = any(settings.engine.name == "flower" for settings in runs)
    jobs = min(jobs or (1 if on_flower else room), len(runs))
    check_sharing(f"jobs={jobs}", jobs, len(gpus))
    # With fewer runs than GPUs, each run spreads its own workers over all of them.
    return ProcessPool(jobs, gpus if jobs >= len(gpus) else []), jobs, room // jobs


def _on_cores(job: Job, cores: int) -> Job:
    """Give a run its share of the cores. With one, it needs a process only for a deadline."""
    if (settings := job.settings).engine.workers is not None:
        return job
    needs_process = settings.real_deadline or settings.engine.name == "flower"
    workers = cores if cores > 1 else int(bool(needs_process))
    engine = settings.engine.model_copy(update={"workers": workers})
    return job._replace(settings=settings.model_copy(update={"engine": engine}))


def _run_on(worker: Worker, pool: ProcessPool, job: Job, execution: Execution) -> str | None:
    error = worker.call(_run_quietly, job, execution)
    if error is None and not pool.closed:
        error = _record_failure(job.settings, "its process died; is memory short?")
    if error:  # a CUDA error would fail every later run of this process
        pool.replace(worker)
    return error


def _run_quietly(job: Job, execution: Execution) -> str:
    logging.getLogger("fedweave").handlers = [logging.NullHandler()]
    return _start_or_resume(job, execution)


def _run_in_job(job: Job, execution: Execution) -> str:
    """Train on the cores and GPUs that a launcher's job has got."""
    if is_finished(job.settings):  # by a job of an earlier command
        return ""
    try:
        check_engine(job.settings)
    except UsageError as error:
        return str(error)
    return _start_or_resume(job, execution)


def _start_or_resume(job: Job, execution: Execution) -> str:
    """Bring one run to its end, and return its error or nothing."""
    try:
        plan = _open_run(job)
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            execute(plan)
        execution.tidy(job.settings)
    except Exception as error:
        reason = str(error) if isinstance(error, FedweaveError) else system_fault(error)
        return _record_failure(job.settings, reason or repr(error))
    return ""


@listing_once()
def _open_run(job: Job) -> Plan:
    """Create or reopen a run, unless its inputs have changed while it waited for its turn."""
    now = make_plan(settings := job.settings, job.split_of)
    if changed := first_change(job.digests, now.digests(now.make_partition())):
        raise UsageError(f"{changed} has changed since the command began. Give it again.")
    del now  # or two networks would be in memory
    if not (folder := RunFolder(settings.out)).config.exists():
        return create_run(settings, job.split_of)
    with folder.locked():
        folder.write_settings(settings)  # the engine or a path may have changed
        return reopen_run(settings)


def _record_failure(settings: Settings, error: str) -> str:
    folder = RunFolder(settings.out)
    with suppress(OSError, UsageError):  # it may have no summary, or that may be what failed
        folder.write_summary(folder.read_summary() | {"status": "failed", "error": error})
    return error
