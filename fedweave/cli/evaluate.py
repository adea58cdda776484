"""`fedweave evaluate` scores a run's models on each class of some labelled images."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from fedweave.comparisons.reports.classes import PREDICTIONS_FILE, write_evaluation
from fedweave.comparisons.reports.report import PAGE
from fedweave.conf.compose import parse_overrides
from fedweave.conf.overrides import key_of, separate_text
from fedweave.core.settings.inputs import OWN_SOURCES
from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.serving.evaluation import has_own_data, predict_test_images
from fedweave.serving.model_files import client_as_typed, client_number, run_at
from fedweave.serving.other_data import Request, predict_other_images, source_at
from fedweave.store.pruning import check_not_pruned
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round

# The model decides the first three, and every image that may be scored is.
NOT_TAKEN = ("size", "channels", "max_size", "test_share", "train_limit", "test_limit")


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
        if not (clients := list(predict_test_images(served, settings, options.trust, client))):
            whose = "" if client is None else f" of client {client}"
            raise UsageError(f"{folder.path} has no test images{whose}.")
        summary, classes = folder.read_summary(), folder.read_holdings()[0]
        about = [
            f"{summary['strategy']}, with its {summary['scored']} models of round {served.number}."
        ]
    else:
        request = Request(folder, keys, client, options.round, options.trust, options.include_seen)
        clients, classes = predict_other_images(request)
        data = keys.get("path") or keys.get("repo") or "the device's images"
        about = [f"{folder.path.resolve()}, on {data}.", *request.notes]
    out.make()
    write_evaluation(clients, classes, " ".join(about), out.path)


def _dataset_keys(overrides: list[str]) -> dict[str, Any]:
    """Return the values of the `dataset` keys that were typed."""
    typed = [each for each in overrides if key_of(each) != "out"]
    names = [key_of(each).removeprefix("dataset.") for each in typed]
    for key, name in zip(map(key_of, typed), names, strict=True):
        if key.partition(".")[0] != "dataset" or name in NOT_TAKEN:
            raise UsageError(f"evaluate takes no {key}. See `fedweave evaluate --help`.")
    dataset = parse_overrides(["dataset=folder", *typed]).dataset if typed else None
    names = ["name" if name == "dataset" else name for name in names]
    return {name: getattr(dataset, name) for name in names}


def _simulation(folder: RunFolder, keys: dict[str, Any], options: Namespace) -> Settings | None:
    """Return a simulation's settings if its own test images are meant, wherever they are now."""
    if not folder.path.is_dir() or not folder.config.exists():
        return None
    settings = RunFolder.open(folder.path).read_settings()
    if (own := settings.dataset).is_on_devices:
        if not keys:
            raise UsageError(
                "The test images are on the devices. There, use `fedweave evaluate runs/latest`. "
                "Or name images here with dataset.path=DIR."
            )
        return None
    if options.include_seen or keys.keys() - {"path"}:
        return None
    if not keys.get("path"):
        return settings
    moved = settings.model_copy(update={"dataset": own.model_copy(update=keys)})
    if own.name not in OWN_SOURCES and not (source_at(keys["path"]) or own.name == "digits"):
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
