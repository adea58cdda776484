"""Starts and resumes runs on the engine that their settings name."""

import logging
from pathlib import Path
from typing import Any

from fedweave.core.metrics import task_in
from fedweave.core.settings.run import Settings
from fedweave.datasets.partitions.run_split import keep_split
from fedweave.engines.connection import check_connection
from fedweave.engines.flower import federation_config, run_on_flower
from fedweave.engines.local import check_local, run_locally
from fedweave.errors import UsageError
from fedweave.server_app.checkpoint import check_resumable
from fedweave.server_app.plan import Plan, create_run, reopen_run, validate_new_run
from fedweave.store.pruning import check_not_pruned
from fedweave.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def check_new(settings: Settings) -> None:
    check_engine(settings)
    validate_new_run(settings)


def prepare_new(settings: Settings) -> Plan:
    check_engine(settings)
    return create_run(settings)


def prepare_resume(path: Path, changes: dict[str, Any], trains: bool = True) -> Plan:
    """Check that a run can go on, and store `changes` to its top-level settings."""
    folder = RunFolder.open(path)
    with folder.locked():
        check_not_pruned(folder)
        settings = Settings.parse(folder.read_settings().as_dict() | changes)
        logged = list(folder.read_metrics())
        if settings.rounds < len(logged):
            raise UsageError(
                f"rounds={settings.rounds} is fewer than the {len(logged)} that the run has done."
            )
        if logged and settings.rounds == len(logged) and not task_in(logged[-1]):
            raise UsageError(
                f"Round {len(logged)} was not evaluated, so the run cannot end there. "
                f"Use rounds={len(logged) + 1} or more."
            )
        if (
            settings.rounds > (settings.train.schedule_rounds or settings.rounds)
            and "rounds" in changes
        ):
            log.warning(
                "The %s schedule ends at round %d, and later rounds keep its last rate. "
                "For a new schedule, start a run with init=%s.",
                *(settings.train.schedule, settings.train.schedule_rounds, folder.path),
            )
        if trains:
            check_engine(settings)
        check_resumable(plan := reopen_run(settings))
        if plan.source:
            keep_split(folder, plan.source, settings)
        if changes:
            folder.write_settings(settings)
    return plan


def execute(plan: Plan) -> None:
    if plan.settings.engine.name == "local":
        run_locally(plan)
    else:
        run_on_flower(plan.folder)


def check_engine(settings: Settings) -> None:
    if settings.dataset.is_on_devices != bool(settings.connection):
        raise UsageError(
            "dataset=devices and engine.connection=NAME go together: real devices bring their "
            "own data, and simulated clients have none."
        )
    if settings.engine.name == "local":
        check_local(settings)
    elif settings.connection:
        check_connection(settings.connection)
    else:
        federation_config(settings)
