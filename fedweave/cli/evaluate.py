"""`fedweave evaluate` scores a run's models on labelled data."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from fedweave.comparisons.reports.evaluation import PREDICTIONS_FILE, write_evaluation
from fedweave.comparisons.reports.report import PAGE
from fedweave.conf.compose import parse_overrides
from fedweave.conf.overrides import key_of, separate_text
from fedweave.core.settings.inputs import OWN_SOURCES
from fedweave.core.settings.run import Settings
from fedweave.datasets.inputs import noun_of
from fedweave.errors import UsageError
from fedweave.serving.evaluation import evaluate_run, has_own_data
from fedweave.serving.model_files import client_as_typed, client_number, run_at
from fedweave.serving.other_data import Request, evaluate_other_data
from fedweave.serving.readers.images import source_of_images
from fedweave.store.pruning import check_not_pruned
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round

# The model decides the first three, and every example that may be scored is.
NOT_TAKEN = ("size", "channels", "max_size", "test_share", "train_limit", "test_limit", "kind")


def main(options: Namespace) -> None:
    folder, keys = run_at(options.folder), _dataset_keys(options.overrides)
    if folder.path.is_dir():
        check_not_pruned(folder)
    if not (folder.path.is_file() or folder.global_model.parent.is_dir()):
        RunFolder.open(folder.path)  # which says what is wrong with it
    out = _out(folder, separate_text(options.overrides)[1].get("out"))
    typed = client_as_typed(folder.path, options.client)
    client = client_number(folder, typed) if isinstance(typed, str) else typed
    if settings := _simulation(folder, keys, options):
        served = served_round(folder, options.round)
        evaluation, summary = (
            evaluate_run(served, settings, options.trust, client),
            folder.read_summary(),
        )
        about = [
            f"{summary['strategy']}, with its {summary['scored']} models of round {served.number}."
        ]
    else:
        request = Request(
            folder, keys, client, options.round, options.trust, options.include_seen, options.absent
        )
        evaluation = evaluate_other_data(request)
        data = keys.get("path") or keys.get("repo") or f"the device's {evaluation.noun}"
        about = [f"{folder.path.resolve()}, on {data}.", *request.notes]
    out.make()
    write_evaluation(evaluation, " ".join(about), out.path)


def _dataset_keys(overrides: list[str]) -> dict[str, Any]:
    """Return the values of the `dataset` keys that were typed."""
    typed = [each for each in overrides if key_of(each) != "out"]
    names = [key_of(each).removeprefix("dataset.") for each in typed]
    for key, name in zip(map(key_of, typed), names, strict=True):
        if key.partition(".")[0] != "dataset" or name in NOT_TAKEN:
            raise UsageError(f"evaluate takes no {key}. See `fedweave evaluate --help`.")
    # Any source that takes these keys will do, since only their values are used.
    source = "table" if set(names) <= set(OWN_SOURCES["table"]) else "folder"
    dataset = parse_overrides([f"dataset={source}", *typed]).dataset if typed else None
    names = ["name" if name == "dataset" else name for name in names]
    return {name: getattr(dataset, name) for name in names}


def _simulation(folder: RunFolder, keys: dict[str, Any], options: Namespace) -> Settings | None:
    """Return a simulation's settings if its own test examples are meant, wherever they are now."""
    if not folder.path.is_dir() or not folder.config.exists():
        return None
    settings = RunFolder.open(folder.path).read_settings()
    if (own := settings.dataset).is_on_devices:
        if not keys:
            raise UsageError(
                f"The test {noun_of(own)} are on the devices. There, use `fedweave evaluate "
                "runs/latest`. Or name some here with dataset.path=PATH."
            )
        return None
    if options.include_seen or options.absent or keys.keys() - {"path"}:
        return None
    if not keys.get("path"):
        return settings
    moved = settings.model_copy(update={"dataset": own.model_copy(update=keys)})
    if own.name not in OWN_SOURCES and not (source_of_images(keys["path"]) or own.name == "digits"):
        return moved
    return moved if has_own_data(folder, moved) else None


def _out(run: RunFolder, given: str | None) -> RunFolder:
    """Return the folder to write into, and refuse a bad one before the long work."""
    if not given and run.path.is_file():
        raise UsageError(f"{run.path} is a model file. Say where to write with out=DIR.")
    out = RunFolder(given or run.evaluation)
    existing = next(filter(Path.exists, (out.path, *out.path.parents)))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(f"{out.path} cannot be written. Name another folder with out=DIR.")
    if (out.path / PAGE).exists() and not (out.path / PREDICTIONS_FILE).exists():
        raise UsageError(f"{out.path} holds another report. Name another folder with out=DIR.")
    return out
