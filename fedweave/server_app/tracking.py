"""Copies the metrics to Weights & Biases. Whatever goes wrong there, the run goes on."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from fedweave.core.files import write_text
from fedweave.core.metrics import TASKS, WITHOUT_COPIES
from fedweave.core.settings.run import Settings, WandbSettings
from fedweave.errors import UsageError
from fedweave.federation.traffic import Traffic
from fedweave.server_app.costs import total_costs
from fedweave.server_app.shareable import shareable_settings, shareable_table
from fedweave.store.run_folder import RoundRecord, RunFolder

PATIENCE_SECONDS = 20
# The keys whose models are those that a record's "scored" names.
SCORES = {
    form.format(name)
    for task in TASKS.values()
    for name in task.names
    for form in ("{}", "validation_{}", "{}" + WITHOUT_COPIES)
}
# By default wandb sends the command line, the working folder, the host and more.
NOTHING_OF_THIS_MACHINE: dict[str, Any] = {
    "console": "off",
    "host": "",
    "program": "fedweave",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        run_id, config = _run_id(folder), shareable_settings(settings)
        name = f"{config['strategy'].get('name', 'run')}-seed{settings.seed}-{run_id[:6]}"
        self._run = _start(settings.wandb, folder.path, run_id, name, config=config)
        self._totals = total_costs(folder.read_metrics(), Traffic())
        if self._run is not None:
            self._run.define_metric("*", step_metric="round")

    def log(self, record: RoundRecord) -> None:
        if self._run is None:
            return
        numbers = {key: value for key, value in record.items() if type(value) in (int, float)}
        for key in numbers.keys() & SCORES:  # global and personal scores must not share a chart
            numbers[f"{record['scored']}/{key}"] = numbers.pop(key)
        for key in numbers.keys() & {"wire_up", "wire_down"}:
            if self._totals[key] is not None:
                numbers[f"total/{key}"] = self._totals[key] = self._totals[key] + numbers[key]
        run, self._run = self._run, None
        with _tolerating("wandb failed, so only the run folder has the later rounds"):
            run.log(numbers)
            self._run = run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._run is not None:
            with _tolerating("wandb did not finish cleanly"):
                self._run.finish(exit_code=1 if failure else 0)


def log_table(names: WandbSettings, folder: Path, records: list[dict[str, Any]]) -> None:
    """Log a comparison's results, as one more run in its group."""
    if names.mode != "disabled" and (
        run := _start(names, folder, None, "report", job_type="report")
    ):
        import wandb

        with _tolerating("wandb did not get the table"), run:
            records = shareable_table(records)
            rows: Any = [list(record.values()) for record in records]
            run.log({"results": wandb.Table(columns=list(records[0]), data=rows)})


def _start(
    names: WandbSettings, folder: Path, run_id: str | None, name: str, **details: Any
) -> Any:
    """Start a wandb run, offline if it cannot be online. Return None if neither works."""
    import wandb

    def start(mode: Literal["online", "offline"]) -> Any:
        return wandb.init(
            mode=mode,
            # wandb holds on to the id of a start that failed.
            id=run_id if mode == names.mode else None,
            # Offline too: `wandb sync` lets an unmarked file replace an earlier one of its id.
            resume="allow",
            dir=folder,
            project=names.project,
            entity=names.entity,
            group=names.group,
            name=names.name or name,
            reinit="create_new",
            settings=wandb.Settings(
                silent=mode == "offline",
                **NOTHING_OF_THIS_MACHINE,
                init_timeout=PATIENCE_SECONDS,
                login_timeout=PATIENCE_SECONDS,
                finish_timeout=3 * PATIENCE_SECONDS,
            ),
            **details,
        )

    if names.mode == "online":
        with _tolerating("wandb cannot be used online, so it logs offline for `wandb sync`"):
            _check_key()
            return start("online")
    with _tolerating("wandb could not start, so only the run folder has the metrics"):
        return start("offline")
    return None


def _check_key() -> None:
    """Refuse if there is no key, since `wandb.init` would ask for one.

    `wandb.login(prompt=False)` will not do: it says no whenever the caller has a run of its own.
    """
    import wandb
    from wandb.sdk.lib.wbauth import authenticate_session

    found = wandb.setup().settings
    if not authenticate_session(
        host=found.base_url, source="fedweave", relogin=found.relogin, prompt=False
    ):
        raise UsageError("there is no API key. Run `wandb login`, or set WANDB_API_KEY.")


def _run_id(folder: RunFolder) -> str:
    """Return the run's id, which is the same after a resume so that the curves continue."""
    path = folder.checkpoint.with_name("wandb-id")
    if not path.exists():
        write_text(path, secrets.token_hex(6))
    return path.read_text()


@contextmanager
def _tolerating(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", consequence, str(error).partition("\n")[0])
