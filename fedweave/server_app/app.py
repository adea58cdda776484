"""The ServerApp, which starts or resumes a run and records how it ends."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedweave.conf.compose import composing_new
from fedweave.conf.found import with_defaults_for_data
from fedweave.conf.run_config import RunConfig
from fedweave.core.settings.run import Settings
from fedweave.datasets.loading import listing_once
from fedweave.errors import DamagedFileError, FedweaveError, RunError, system_fault
from fedweave.federation.discovery import count_nodes
from fedweave.federation.transports.base import transport_for
from fedweave.server_app.agreeing import agree_on_encoding
from fedweave.server_app.checkpoint import check_resumable
from fedweave.server_app.checks import validate
from fedweave.server_app.console import LogFileHandler, also_warning, show_warnings
from fedweave.server_app.flower_log import reported_in_one_line
from fedweave.server_app.flower_nodes import chosen_nodes, grid_for
from fedweave.server_app.loop import RoundLoop
from fedweave.server_app.plan import Plan, create_run, make_plan, record_holdings, reopen_run
from fedweave.server_app.progress import show_result
from fedweave.server_app.summary import write_summary
from fedweave.store.pruning import check_not_pruned
from fedweave.store.run_folder import RunFolder
from fedweave.training.threads import using_threads

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Start or resume the run that Flower's run config asks for."""
    show_warnings()
    try:
        asked = RunConfig.parse(context.run_config)
        if asked.has_relative_paths:
            print(f"Relative paths start at {Path.cwd()}, where Flower's SuperLink runs.")
        with asked.naming_keys_as_typed():
            (_resume if asked.resume else _start)(grid, asked)
    except FedweaveError as error:
        raise reported_in_one_line(error) from None
    except Exception as error:
        if fault := system_fault(error):
            raise reported_in_one_line(RunError(fault)) from error
        raise


def _start(grid: Grid, asked: RunConfig) -> None:
    given = ["engine=flower", *asked.overrides]
    # Devices may come later, so a run that names them does not wait for one.
    nodes = 0 if asked.value_of("dataset") == "devices" else count_nodes(grid)
    if not nodes:
        given.insert(0, "dataset=devices")
    with listing_once(), composing_new(given, chosen_nodes(nodes)) as settings:
        grid = grid_for(settings, grid)
        plan = create_run(settings)
    print(f"Writing to {plan.folder.path}", flush=True)
    serve(grid, plan.folder, plan)


def _resume(grid: Grid, asked: RunConfig) -> None:
    folder = RunFolder.open(asked.resume)
    try:
        grid = grid_for(folder.read_settings(), grid)
    except FedweaveError as error:
        # `engine=flower` waits for the summary to tell how the run ended.
        if folder.summary.exists() and (summary := folder.read_summary())["status"] == "starting":
            folder.write_summary(summary | {"status": "failed", "error": str(error)})
        raise
    serve(grid, folder)


def serve(grid: Grid, folder: RunFolder, plan: Plan | None = None) -> None:
    """Carry the run in `folder` on to its last round. A caller that has its plan passes it."""
    with folder.locked(), also_warning(LogFileHandler(folder.warnings)), using_threads(1):
        check_not_pruned(folder)
        settings = _complete_settings(grid, folder, plan)
        if plan is None or plan.settings != settings:
            plan = reopen_run(settings)
        else:
            plan.transport.check()  # again, so that its warnings reach the log
        check_resumable(plan)
        plan = _complete_encoding(grid, plan)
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


@contextmanager
def _recording_a_false_start(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except FedweaveError as error:
        folder.write_summary({"status": "failed", "error": str(error), "rounds": 0})
        raise


def _complete_settings(grid: Grid, folder: RunFolder, plan: Plan | None) -> Settings:
    """Ask the clients for what the settings leave to them, once, and store it."""
    stored = folder.read_settings()
    if not stored.awaits_devices:
        return stored
    with _recording_a_false_start(folder):
        before = plan or make_plan(stored)
        settings = with_defaults_for_data(transport_for(stored).discover(grid, before.is_masked))
        was_tried = before.model.settings == settings.model and not settings.dataset.kind
        if not (was_tried and settings.task == "classes"):
            validate(make_plan(settings))
    if settings != stored:
        folder.partition.unlink(missing_ok=True)  # it is written again, for these clients
        folder.write_settings(settings)
    return settings


def _complete_encoding(grid: Grid, plan: Plan) -> Plan:
    """Agree on the encoding if that is still open, and check the model that follows from it."""
    is_late = plan.draft and (plan.settings.privacy.is_on or not plan.data)
    if not is_late or plan.folder.checkpoint.exists():
        return plan
    with _recording_a_false_start(plan.folder):
        if plan.awaits_agreement:
            agree_on_encoding(grid, plan)
            plan = replace(reopen_run(plan.settings), traffic=plan.traffic)
        validate(plan)
    return plan
