"""The ServerApp."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedweave.conf.compose import composing_new
from fedweave.datasets.sources import listing_once
from fedweave.errors import DamagedFileError, FedweaveError, RunError, UsageError, system_fault
from fedweave.federation.discovery import check_nodes, count_nodes
from fedweave.federation.transport import transport_for
from fedweave.run_folder import RunFolder
from fedweave.server_app.checkpoint import check_resumable
from fedweave.server_app.console import LogFileHandler, also_warning, show_warnings
from fedweave.server_app.loop import RoundLoop
from fedweave.server_app.plan import Plan, create_run, record_holdings, reopen_run
from fedweave.server_app.progress import show_result
from fedweave.server_app.summary import write_summary
from fedweave.settings.run import Settings
from fedweave.training.threads import using_threads

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    show_warnings()
    try:
        serve(grid, *_run_to_serve(grid, context))
    except FedweaveError as error:
        # Flower records a failure only if this raises, and then prints the traceback.
        raise error.with_traceback(None) from None


def serve(grid: Grid, folder: RunFolder, plan: Plan | None = None) -> None:
    """Carry the run in `folder` on to its last round. A caller that has its plan passes it."""
    with folder.locked(), also_warning(LogFileHandler(folder.warnings)), using_threads(1):
        settings = _complete_settings(grid, folder)
        if plan is None or plan.settings != settings:
            plan = reopen_run(settings)
        else:
            plan.transport.check()  # again, so that its warnings reach the log
        check_resumable(plan)
        with _recording_the_end(plan):
            record_holdings(plan)
            RoundLoop(plan).run(grid)
    show_result(folder)


@contextmanager
def _recording_the_end(plan: Plan) -> Iterator[None]:
    try:
        yield
        write_summary(plan, "finished")
    except KeyboardInterrupt:
        with suppress(OSError):
            write_summary(plan, "interrupted")
        raise
    except Exception as error:
        reason = str(error) or repr(error)
        if fault := system_fault(error):
            reason = f"The run stopped, and `fedweave resume` carries it on. Cause: {fault}"
        with suppress(OSError, DamagedFileError):  # the first error is the one to show
            write_summary(plan, "failed", error=reason)
        if fault:
            raise RunError(reason) from error
        raise


@listing_once()
def _run_to_serve(grid: Grid, context: Context) -> tuple[RunFolder, Plan | None]:
    overrides, resume = (str(context.run_config.get(key, "")) for key in ("overrides", "resume"))
    if resume and overrides:
        raise UsageError("The run config takes resume or overrides, not both.")
    if resume:
        folder = RunFolder.open(resume)
        check_nodes(grid, folder.read_settings())
        return folder, None
    try:
        given = ["engine=flower", *shlex.split(overrides)]
    except ValueError as error:
        raise UsageError(f"overrides={overrides!r} cannot be split into words: {error}.") from error
    nodes = 0 if "dataset=devices" in given else count_nodes(grid)
    with composing_new(given if nodes else ["dataset=devices", *given], nodes) as settings:
        check_nodes(grid, settings)
        plan = create_run(settings)
    print(f"Writing to {plan.folder.path}", flush=True)
    return plan.folder, plan


def _complete_settings(grid: Grid, folder: RunFolder) -> Settings:
    """What the settings leave to the clients is asked once, and then written in."""
    stored = folder.read_settings()
    try:
        settings = transport_for(stored).discover(grid)
    except RunError as error:
        folder.write_summary({"status": "failed", "error": str(error), "rounds": 0})
        raise
    if settings != stored:
        folder.partition.unlink(missing_ok=True)  # it is written again, for these clients
        folder.write_settings(settings)
    return settings
