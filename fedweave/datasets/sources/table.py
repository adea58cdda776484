"""A table with a row for each image, or several tables that a pattern names."""

import os
import re
import shlex
from pathlib import Path

from fedweave.datasets.listing import Listing, Source
from fedweave.datasets.names import SPLIT_NAMES, is_split, some_of, split_named
from fedweave.datasets.notes import warn
from fedweave.datasets.sources.label_files import has_telling_name
from fedweave.datasets.sources.locating import locate
from fedweave.datasets.sources.records import Record, read_records
from fedweave.datasets.walking import visible
from fedweave.errors import UsageError
from fedweave.settings.inputs import DatasetSettings

SPLIT_WORD = re.compile("|".join(sorted(SPLIT_NAMES, key=len, reverse=True)), re.IGNORECASE)


def is_pattern(path: Path) -> bool:
    return "*" in path.name and not path.exists()


def find(path: Path, settings: DatasetSettings) -> Source:
    tables = _matching_tables(path) if is_pattern(path) else {path: "train"}
    records = [
        each for table, split in tables.items() for each in read_records(table, settings, split)
    ]
    files = _files_of(records, path.parent / (settings.root or ""), settings)
    if all(record.entry.split == "train" for record in records):
        _warn_of_split_folders(files, path)
    if not is_pattern(path):
        _warn_of_other_tables(path)
    elif not any(record.entry.site for record in records):
        _warn_of_pooling(list(tables))
    images = ((f"{file} (line {each.line} of {each.table})", file) for file, each in files.items())
    return Source([*tables, *files], lambda: Listing([each.entry for each in records], images))


def _matching_tables(pattern: Path) -> dict[Path, str]:
    """Each with the split that its name says."""
    found = [
        file for file in visible(pattern.parent) if file.match(pattern.name) and file.is_file()
    ]
    if not found:
        raise UsageError(f"dataset.path={pattern} matches no file.")
    named = {file: split for file in found if (split := split_named(file.stem))}
    if named and (others := [file.name for file in found if file not in named]):
        warn(f"These are not of the train, val or test split, and are left out: {some_of(others)}.")
    return named or dict.fromkeys(found, "train")


def _files_of(records: list[Record], root: Path, settings: DatasetSettings) -> dict[str, Record]:
    located = locate(records, root, settings)
    files: dict[str, Record] = {}
    for record, file in zip(records, located, strict=True):
        if not file and not settings.skip_corrupt:
            remedy = "Set dataset.root to the folder that holds the images"
            if any(located):
                remedy = "Correct it, or add dataset.skip_corrupt=true"
            raise UsageError(
                f"{record.where} names {record.image!r}, which is not a file in {root}. {remedy}."
            )
        file = file or str(root / record.image.replace("\0", ""))
        if (first := files.setdefault(file, record)) is not record:
            other = "" if first.table == record.table else f" of {record.table.name}"
            raise UsageError(
                f"{first.table} lists {file} on lines {first.line} and {record.line}{other}. "
                "Remove one."
            )
    return files


def _warn_of_split_folders(files: dict[str, Record], path: Path) -> None:
    folders = {file.rpartition(os.sep)[0] for file in files}
    parts = [set(Path(folder).parts) for folder in folders]
    names = sorted(filter(is_split, set.union(*parts) - set.intersection(*parts)))
    if len(set(map(split_named, names))) > 1:
        warn(
            f"The images of {path.name} lie in the folders {some_of(names)}, which are not used as "
            "splits. To use them, add a column split that says train, val or test."
        )


def _warn_of_other_tables(path: Path) -> None:
    others = [file for file in visible(path.parent) if file != path and has_telling_name(file)]
    pattern = path.with_name(SPLIT_WORD.sub("*", path.stem) + path.suffix)
    splits = [file for file in others if file.match(pattern.name) and split_named(file.stem)]
    if splits:
        warn(
            f"Only {path.name} is read, and not {some_of([file.name for file in splits])}. If they "
            f"have labels too, read them all with {shlex.quote(f'dataset.path={pattern}')}."
        )
    if rest := [file.name for file in others if file not in splits]:
        warn(
            f"These files beside {path.name} look as if they hold labels, sites or splits, and are "
            f"not used: {some_of(rest)}. To use one, add its content to the table as a column."
        )


def _warn_of_pooling(tables: list[Path]) -> None:
    if len({SPLIT_WORD.sub("", table.stem) for table in tables}) > 1:
        warn(
            f"The rows of {some_of([table.name for table in tables])} are pooled. If the files are "
            "of different sites, give each a column client."
        )
