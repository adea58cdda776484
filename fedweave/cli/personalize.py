"""`fedweave personalize`: trains a newcomer's model from a run's shared parts."""

import math
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from fedweave.conf.compose import parse_overrides
from fedweave.conf.default_out import claiming_out
from fedweave.conf.overrides import key_of
from fedweave.core.metrics import TASKS
from fedweave.core.settings.inputs import OWN_SOURCES, DatasetSettings
from fedweave.core.settings.run import Recipe
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.description import MOST_NAMES, describe, log_warnings, show
from fedweave.datasets.encoded import encoded
from fedweave.datasets.for_model import load_for, settings_for
from fedweave.datasets.names import some_of
from fedweave.datasets.notes import refuse_doubts
from fedweave.errors import UsageError
from fedweave.serving.personalizing import Newcomer, Score
from fedweave.serving.readers import reader_for
from fedweave.serving.readers.base import Reader
from fedweave.serving.shared_parts import RunMetadata, SharedParts
from fedweave.store.device_folder import foreign_code
from fedweave.store.run_folder import RunFolder
from fedweave.training.accelerators import prepare_device, warn_of_unused_gpu
from fedweave.training.newcomers import newcomer_recipe
from fedweave.training.tasks import task_of
from fedweave.training.threads import using_threads

KEYS = ("dataset", "train", "device", "threads", "out")
SET_BY_THE_RUN = (
    "dataset.size",
    "dataset.channels",
    "dataset.kind",
    "train.schedule",
    "train.decay",
)


def main(options: Namespace) -> None:
    if options.pack:
        _pack(options)
        return
    keys = set(map(key_of, options.overrides))
    for key in sorted(keys):
        if key.partition(".")[0] not in KEYS or key.startswith(SET_BY_THE_RUN):
            raise UsageError(f"personalize takes no {key}. See `fedweave personalize --help`.")
    shared = _open(options.folder, options.round, options.trust)
    reader = reader_for(shared.metadata, shared.metadata.model.framing).expecting(options.absent)
    given = parse_overrides([f"dataset={reader.source}", *options.overrides])
    with claiming_out(given.out, "newcomer") as path, using_threads(given.threads):
        (out := RunFolder(path)).check_unused()
        data = _read(given.dataset, reader, shared.metadata, keys)
        recipe = _recipe(shared, given.train, keys, len(data.train))
        warn_of_unused_gpu(given.device)
        newcomer = Newcomer(shared, data, recipe, prepare_device(given.device, recipe))
        if not shared.sent:
            print(f"strategy={shared.metadata.strategy.name} has nothing to share with a newcomer.")
        scores = {"validation": newcomer.validate()}
        predictor, scores["test"] = newcomer.train()
        out.make()
        with out.locked():  # so that of two commands given the same folder only one gets it
            out.check_unused()
            newcomer.save(predictor, out)
            _report(scores, out, shared.metadata)


def _pack(options: Namespace) -> None:
    if options.overrides:
        raise UsageError(f"--pack takes no {key_of(options.overrides[0])}.")
    if options.pack.exists():
        raise UsageError(f"--pack {options.pack} exists already. Choose another name.")
    try:
        SharedParts.of_run(RunFolder.open(options.folder), options.round).save(options.pack)
    except OSError as error:
        raise UsageError(f"--pack {options.pack} cannot be written: {error.strerror}.") from error
    print(f"Wrote {options.pack}, which `fedweave personalize` takes in place of the run.")


def _open(path: Path, wanted: str | None, trust: str | None) -> SharedParts:
    if not path.is_file():
        return SharedParts.of_run(RunFolder.open(path), wanted)
    if wanted:
        raise UsageError(f"{path} holds one round already. Leave --round out.")
    shared = SharedParts.load(path)
    needed = foreign_code(shared.metadata.strategy, shared.metadata.model)
    if not set(needed) <= set((trust or "").split(",")):
        paths = ",".join(needed)
        raise UsageError(f"{path} runs {paths!a}. If you trust that code, add --trust {paths!a}.")
    return shared


def _read(own: DatasetSettings, reader: Reader, run: RunMetadata, keys: set[str]) -> CachedSet:
    """Read a newcomer's examples as the run did. They are few, so none is a test by default."""
    if own.name not in OWN_SOURCES:
        raise UsageError(f"A newcomer's dataset is one of {', '.join(OWN_SOURCES)}.")
    typed = [key.removeprefix("dataset.") for key in keys]
    usual = {"test_share": 0.0, "pixel_range": run.pixel_range, **run.reading}
    own = own.model_copy(update={key: value for key, value in usual.items() if key not in typed})
    own = reader.checked(settings_for(own, run.data, run.model.framing), typed)
    data = load_for(own, run.data)
    refuse_doubts(data.notes)
    log_warnings(data)
    show(describe(data, own))
    if unknown := data.classes[len(run.classes) :]:
        output, known = TASKS[run.task].output, some_of(run.classes, MOST_NAMES)
        raise UsageError(f"The run has no {output} {unknown[0]!r}. It has {known}.")
    train, test = data.train.first(own.train_limit), data.test.first(own.test_limit)
    if len(train) < 2:
        raise UsageError(f"A newcomer needs at least two {data.inputs.noun}, to validate with one.")
    return encoded(replace(data, train=train, test=test), run.encoding)


def _recipe(shared: SharedParts, given: Recipe, keys: set[str], examples: int) -> Recipe:
    changes = {key: value for key, value in given if f"train.{key}" in keys}
    if "optimizer" in changes:  # each has its own usual rate
        changes["lr"] = given.lr
    recipe = shared.metadata.train.model_copy(
        update={"schedule": "constant", "steps": None, "min_steps": None, **changes}
    )
    if changes.keys() & {"epochs", "steps"}:
        return recipe
    return newcomer_recipe(recipe, examples, is_alone=not shared.sent)


def _report(scores: dict[str, Score], out: RunFolder, run: RunMetadata) -> None:
    summary: dict[str, object] = {"status": "finished", "strategy": run.strategy.name}
    summary["round"] = run.round
    task, noun = task_of(run.data), run.data.inputs.noun
    metric = task.metric
    for split, score in scores.items():
        if not (count := score.examples):
            continue
        own, alone = (task.metrics(each)[metric.name] for each in (score.personalized, score.alone))
        summary[split] = {noun: count}
        if math.isnan(own):
            print(f"The {count} {split} {noun} give no {metric.label}: no label has both values.")
            continue
        summary[split] = {noun: count, metric.name: own, f"{metric.name}_alone": alone}
        print(f"{split} {metric.describe(own)}, and {metric.show(alone)} alone, on {count} {noun}")
    out.write_summary(summary)
    show([f"The model, made from round {run.round} of the run, is in {out.path}"])
