"""`fedweave predict`: gives a saved model's answers for images, rows or signals."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedweave.core.files import replacing
from fedweave.core.spreadsheets import write_rows
from fedweave.datasets.decoding.image import IMAGE_SUFFIXES
from fedweave.errors import UsageError, describe_os_error, system_fault
from fedweave.serving.model_files import client_as_typed
from fedweave.serving.prediction import TrainedModel, load_model
from fedweave.serving.readers.base import Columns

KEYS = ("types", "missing", "encoding")  # of `dataset`, which say how a table is written
FILES = {
    "image": ("an image", IMAGE_SUFFIXES),
    "table": ("a table", (".csv", ".parquet", ".tsv", ".xlsx")),
    "signal": ("arrays", (".npy", ".npz")),
}


def main(options: Namespace) -> None:
    typed = [word for word in options.overrides if _is_key(word)]
    if not (paths := [word for word in options.overrides if word not in typed]):
        raise UsageError("Name a file or a folder to predict for.")
    client = client_as_typed(options.folder, options.client)
    model = load_model(options.folder, client, options.trust, options.round)
    _check_kinds(paths, model)
    if options.pixel_range:
        model = model.with_pixel_range(*options.pixel_range)
    model = replace(model, reader=model.reader.expecting(options.absent, **_keys(typed)))
    has_lines = model.reader.has_files and model.restored.task.has_classes and not options.out
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file name need not be valid UTF-8
        sys.stdout.reconfigure(encoding=None if has_lines else "utf-8", errors="surrogateescape")
    if has_lines:
        _print_best(model, paths, options.top or 1)
    elif options.top:
        raise UsageError("This output is CSV, with every answer. Leave --top out.")
    elif options.out:
        _check_out(options.out, paths)
        _write(options.out, _rows(_answers(model, paths)))
    else:
        write_rows(sys.stdout, _rows(_answers(model, paths)))


def _check_kinds(paths: list[str], model: TrainedModel) -> None:
    """Refuse a file whose name says that it holds another kind of input than the model takes."""
    inputs = model.reader.model.inputs
    for path in filter(os.path.isfile, paths):
        for kind, (content, suffixes) in FILES.items():
            if kind != inputs.kind and path.lower().endswith(suffixes):
                raise UsageError(
                    f"{path} holds {content}, and this model takes {inputs.noun}, "
                    f"from files such as {' or '.join(FILES[inputs.kind][1][:2])}."
                )


def _is_key(word: str) -> bool:
    return word.startswith(("dataset.", "out=")) and "=" in word and not Path(word).exists()


def _keys(typed: list[str]) -> dict[str, Any]:
    if not typed:
        return {}
    from fedweave.conf.compose import parse_overrides

    names = [word.partition("=")[0].removeprefix("dataset.") for word in typed]
    if unknown := [word for word, name in zip(typed, names, strict=True) if name not in KEYS]:
        raise UsageError(f"predict takes no {unknown[0]}. See `fedweave predict --help`.")
    dataset = parse_overrides(["dataset=table", *typed]).dataset
    return {name: getattr(dataset, name) for name in names}


def _print_best(model: TrainedModel, paths: list[str], top: int) -> None:
    for names, batches in model.reader.open(paths):
        for file, shares in zip(*names.values(), model.answers(batches), strict=True):
            best = np.argsort(-shares, kind="stable")[:top]
            print(file, *(f"{model.classes[n]}\t{shares[n]:.4f}" for n in best), sep="\t")


def _answers(model: TrainedModel, paths: list[str]) -> list[tuple[Columns, Columns]]:
    """Return the names and the answers of each file's examples. Nothing is written before."""
    parts = []
    for group in [paths] if model.reader.has_files else [[path] for path in paths]:
        for names, batches in model.reader.open(group):
            answers = model.answers(batches)
            source: Columns = {"file": group * len(answers)} if group != paths else {}
            parts.append((source | names, model.wording.columns(answers)))
    return parts


def _rows(parts: list[tuple[Columns, Columns]]) -> Iterator[Sequence[object]]:
    """Join the parts under one header. Only some may have a column of identifiers."""
    naming = list(dict.fromkeys(chain.from_iterable(names for names, _ in parts)))
    yield [*naming, *parts[0][1]]
    for names, answers in parts:
        blank = [""] * len(next(iter(answers.values())))
        yield from zip(*(names.get(name, blank) for name in naming), *answers.values(), strict=True)


def _check_out(out: Path, paths: list[str]) -> None:
    if out.suffix.lower() != ".csv":
        raise UsageError(f"--out {out} should end in .csv.")
    if not out.is_file():
        return
    with out.open("rb") as file:
        holds_data = (header := file.readline()) and b",predicted" not in header
    if holds_data or any(out.resolve().is_relative_to(Path(each).resolve()) for each in paths):
        raise UsageError(f"--out {out} holds other data. Choose another name.")


def _write(out: Path, rows: Iterator[Sequence[object]]) -> None:
    try:
        with (
            replacing(out) as scratch,
            scratch.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
        ):
            write_rows(file, rows)
    except OSError as error:
        if system_fault(error):
            raise
        raise UsageError(f"--out {out} cannot be written: {describe_os_error(error)}.") from error
