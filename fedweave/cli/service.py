"""`fedweave deploy models`, `promote`, `rollback` and `prune`: look after a fleet's models."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fedweave.cli.asking import confirm
from fedweave.core.metrics import METRICS
from fedweave.deployment.kit import Kit, ServerFolder
from fedweave.errors import UsageError
from fedweave.store.device_folder import DeviceFolder
from fedweave.store.pruning import DevicePruner, ServerPruner
from fedweave.store.run_folder import RunFolder
from fedweave.store.service import Service
from fedweave.store.tensor_files import is_intact, load_metadata

STATES = {"promoted": "served before", "worse": "held back", "unjudged": "held back"}
OF_DECISION = ("metric", "score", "right", "images", "verdict", "reason", "time")


def models(options: Namespace) -> None:
    service = _service(options.folder)
    runs = [_describe(service, name) for name in service.names()]
    if options.json:
        print(json.dumps(runs, indent=2))
    elif not runs:
        print("This device has been in no run yet.")
    else:
        headers = ("Run", "State", "Round", "Outputs", "Validation", "Settings")
        table = tabulate(map(_row, runs), headers, disable_numparse=True)
        said = [f"{run['run']}: {run['verdict']}. {run['reason']}" for run in runs if run["reason"]]
        _show([*table.splitlines(), *([""] if said else []), *said])


def promote(options: Namespace) -> None:
    service = _service(options.folder)
    name = service.find(options.run)
    with service.locked():
        service.serve(name)
    print(f"The model of run {name} is in service.")


def rollback(options: Namespace) -> None:
    service = _service(options.folder)
    with service.locked():
        left, name = service.in_service(), service.roll_back()
    undo = f" To undo: fedweave deploy promote {left}" if left else ""
    print(f"The model of run {name} is in service again.{undo}")


def prune(options: Namespace) -> None:
    path, named = RunFolder(options.folder).path, (options.keep, options.abandon)
    pruner: DevicePruner | ServerPruner
    if _is_device(path):
        pruner = DevicePruner(path, *named)
    elif ServerFolder(path).config.exists() or Kit(path).server.config.exists():
        server = ServerFolder(path) if ServerFolder(path).config.exists() else Kit(path).server
        pruner = ServerPruner(server.records, *named)
    else:
        raise UsageError(f"{path} is neither a kit nor a device's folder.")
    plan = pruner.plan()
    _show([f"Keep    {run}: {reason}" for run, reason in sorted(plan.kept.items())])
    _show(
        [f"Delete  {run}: {len(files)} tensor files" for run, files in sorted(plan.freed.items())]
    )
    size = f"{plan.gain() / 1e6:,.1f} MB"
    if not plan.freed:
        print("There is nothing to delete.")
        pruner.free(plan)  # which still gives up the runs that are abandoned
    elif confirm(f"Delete those models and states, and free {size}?", options.yes):
        pruner.free(plan)
        print(f"Freed {size}.")


def _show(lines: list[str]) -> None:
    for line in lines:
        print(_as_text(line))


def _as_text(text: str) -> str:
    """Make text fit for this terminal. The server has chosen some of it."""
    shown = "".join(each if each.isprintable() else " " for each in text)
    return shown.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def _is_device(path: Path) -> bool:
    """Tell a device's folder. Under Flower's own SuperNode, it has no device.toml."""
    return DeviceFolder(path).config.exists() or DeviceFolder(path).sent_log.exists()


def _service(folder: Path) -> Service:
    path = RunFolder(folder).path
    return Service((DeviceFolder(path) if _is_device(path) else DeviceFolder.open(path)).runs)


def _describe(service: Service, name: str) -> dict[str, Any]:
    note, file = service.note(name), service.model(name)
    metadata = load_metadata(file) if file and is_intact(file) else {}
    decision = note.decision.model_dump() if note.decision else {}
    if decision.get("images") and decision["right"] is not None:
        decision["score"] = decision["right"] / decision["images"]
    states = {
        "damaged": file and not metadata,
        "in service": name == service.in_service(),
        "for rollback": name == service.previous(),
        "unfinished": note.is_under_way,
        "no model": not file,
        STATES[decision.get("verdict", "promoted")]: True,
    }
    settings = {"model": metadata.get("model")} | note.settings | {"init": note.init}
    return {
        "run": name,
        "state": next(state for state, holds in states.items() if holds),
        **{key: metadata.get(key) for key in ("round", "classes")},
        **{key: decision.get(key) for key in OF_DECISION},
        "settings": {key: value for key, value in settings.items() if value is not None},
    }


def _row(run: dict[str, Any]) -> list[object]:
    score = None
    if run["score"] is not None:
        score = f"{METRICS[run['metric']].describe(run['score'])} on {run['images']}"
    settings = _as_text(" ".join(f"{key}={value}" for key, value in run["settings"].items()))
    classes = run["classes"] and len(run["classes"])
    return [run["run"], run["state"], run["round"], classes, score, settings]
