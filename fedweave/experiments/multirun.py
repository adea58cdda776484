"""A `--multirun`: its runs train in turn, and the same command carries on after a stop."""

import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from fedweave.engines.launch import check_new, execute, prepare_new, prepare_resume
from fedweave.errors import FedweaveError, RunError
from fedweave.experiments.marker import Marker
from fedweave.run_folder import RunFolder
from fedweave.server_app.progress import describe_accuracy
from fedweave.settings.run import Settings

MAY_CHANGE = ("engine", "device", "cuda", "wandb")  # when a multirun is carried on


def run_in_turn(runs: Sequence[tuple[str, Settings]], out: Path) -> None:
    """Train the labelled runs in this process, where their progress shows, and print a table."""
    marker = Marker(out, "multirun", f"{len(runs)} runs", {"digest": _digest(runs)})
    marker.check()
    for _, settings in runs:
        if not RunFolder(settings.out).config.exists():
            check_new(settings)
    with marker.claiming():
        outcomes = [_outcome(settings) for _, settings in runs]
    width = max(len(label) for label, _ in runs)
    for (label, _), outcome in zip(runs, outcomes, strict=True):
        print(f"{label:{width}}  {outcome}")
    if failures := outcomes.count("failed"):
        raise RunError(f"{failures} of {len(runs)} runs failed.")


def _digest(runs: Sequence[tuple[str, Settings]]) -> str:
    deciding = [(label, settings.deciding(), settings.dataset.path) for label, settings in runs]
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()


def _outcome(settings: Settings) -> str:
    try:
        _start_or_resume(settings)
        outcome = describe_accuracy(RunFolder(settings.out))
    except FedweaveError as error:
        print(f"Error: {error}", file=sys.stderr)
        outcome = "failed"
    print()
    return outcome


def _start_or_resume(settings: Settings) -> None:
    folder = RunFolder(settings.out)
    if not folder.config.exists():
        execute(prepare_new(settings))
    elif folder.summary.exists() and folder.read_summary().get("status") == "finished":
        prepare_resume(folder.path, {})  # which refuses data that has changed since
        print(f"{folder.path} is finished already, and is not run again.")
    else:
        execute(prepare_resume(folder.path, {key: settings.as_dict()[key] for key in MAY_CHANGE}))
