"""Lists the images of a table with a row for each, or of several tables that a pattern names."""

import os
import re
import shlex
from itertools import groupby
from pathlib import Path

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.listing import Entry, Listing, NamedImages, Source
from fedweave.datasets.names import SPLIT_NAMES, is_split, name_key, some_of, split_named
from fedweave.datasets.notes import doubt, how_to_ignore, ignored, note, warn
from fedweave.datasets.sources.label_files import find_label_files, has_telling_name
from fedweave.datasets.sources.layout import sounds_like_site
from fedweave.datasets.sources.locating import locate
from fedweave.datasets.sources.records import Record, check_class, read_records
from fedweave.datasets.sources.subject_tables import (
    doubt_unread_columns,
    doubt_unread_subjects,
    find_subject_tables,
    read_side_tables,
)
from fedweave.datasets.sources.subjects import with_subjects
from fedweave.datasets.sources.walking import visible
from fedweave.datasets.tables.table import Targets
from fedweave.errors import UsageError

SPLIT_WORD = re.compile("|".join(sorted(SPLIT_NAMES, key=len, reverse=True)), re.IGNORECASE)


def is_pattern(path: Path) -> bool:
    return "*" in path.name and not path.exists()


def find(path: Path, settings: DatasetSettings) -> Source[Listing]:
    tables = _matching_tables(path) if is_pattern(path) else {path: "train"}
    records = [
        each for table, split in tables.items() for each in read_records(table, settings, split)
    ]
    entries, targets = _labelled(records, settings)
    files = _files_of(records, path.parent / (settings.root or ""), settings)
    paths = _below_common_folder(list(files))
    if all(entry.split == "train" for entry in entries) and not settings.split_column:
        entries = _split_by_folders(entries, paths, path, settings)
    columns = dict.fromkeys(name for record in records for name in record.subjects)
    cells = {name: [record.subjects.get(name, "") for record in records] for name in columns}
    others = _other_label_files(path, list(tables))
    beside = [each for each in read_side_tables(others, settings) if each.names_any(paths)]
    used: list[Path] = []
    if not cells:
        used, cells = find_subject_tables(beside, paths, path.parent, settings)
    entries = with_subjects(entries, cells, paths, settings)
    doubt_unread_columns(beside, paths, entries, settings, labels=path)
    doubt_unread_subjects(others, entries, settings)
    if not is_pattern(path):
        _warn_of_other_tables(path, used)
    elif not any(record.entry.site for record in records):
        _doubt_pooling(list(tables), settings)

    def images() -> NamedImages:
        return (
            (f"{file} (line {each.line} of {each.table})", file) for file, each in files.items()
        )

    return Source([*tables, *used, *files], lambda: Listing(entries, images, targets=targets))


def _labelled(
    records: list[Record], settings: DatasetSettings
) -> tuple[list[Entry], Targets | None]:
    from fedweave.datasets.sources import image_targets  # other sources need no Arrow

    tables = (list(own) for _, own in groupby(records, lambda record: record.table))
    sheets = [
        image_targets.sheet_of_labels(
            str(own[0].table), [each.line for each in own], [each.labels for each in own]
        )
        for own in tables
    ]
    entries = [record.entry for record in records]
    if targets := image_targets.find_targets(sheets, settings):
        return image_targets.relabelled(entries, targets)
    for record in records:
        check_class(record, settings)
    return entries, None


def _matching_tables(pattern: Path) -> dict[Path, str]:
    """Find the tables that match, each with the split that its name says."""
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
    located = locate(records, root)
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


def _below_common_folder(files: list[str]) -> list[str]:
    """Drop the folders that all the files share, which say only where the data is kept."""
    start = os.path.commonprefix(files).rfind(os.sep) + 1  # noqa: RUF071
    return [file[start:] for file in files]


def _split_by_folders(
    entries: list[Entry], paths: list[str], table: Path, settings: DatasetSettings
) -> list[Entry]:
    """Take the splits from folders such as train/ and test/, if the images lie in several."""
    if ignored("split_folders", settings):
        return entries
    folders = [path.rpartition(os.sep)[0] for path in paths]
    labelled = set(zip(folders, (str(entry.label) for entry in entries), strict=True))
    # The class `train` is a vehicle.
    ends_in_class = all(name_key(Path(each).name) == name_key(label) for each, label in labelled)
    splits = {
        folder: _split_of(Path(folder).parent if ends_in_class else Path(folder))
        for folder, _ in labelled
    }
    if not set(splits.values()) - {None, "train"}:
        return entries
    or_ignore = how_to_ignore("split_folders", settings)
    if None in splits.values() or "train" not in splits.values():
        shown = [each or "." for each in sorted(splits, key=lambda each: (not splits[each], each))]
        doubt(
            f"The images of {table.name} lie in {some_of(shown)}, so it is unclear which are "
            f"for training. Add a column split that says train, val or test, or {or_ignore}."
        )
        return entries
    note(f"The splits are from the folders in the paths of {table.name} (unless {or_ignore}).")
    return [
        entry._replace(split=str(splits[folder]))
        for entry, folder in zip(entries, folders, strict=True)
    ]


def _split_of(folder: Path) -> str | None:
    """Return the split that the innermost such folder names."""
    return next((split_named(name) for name in reversed(folder.parts) if is_split(name)), None)


def _other_label_files(path: Path, read: list[Path]) -> list[Path]:
    """List the files beside the table that may say more about its own images."""
    others = (file for file in visible(path.parent) if file not in read)
    return find_label_files(str(file) for file in others if not _is_other_split(file, path))


def _pattern_of_splits(table: Path) -> Path:
    return table.with_name(SPLIT_WORD.sub("*", table.stem) + table.suffix)


def _is_other_split(file: Path, table: Path) -> bool:
    return file.match(_pattern_of_splits(table).name) and bool(split_named(file.stem))


def _warn_of_other_tables(path: Path, used: list[Path]) -> None:
    others = [f for f in visible(path.parent) if f not in (path, *used) and has_telling_name(f)]
    pattern, splits = _pattern_of_splits(path), [f for f in others if _is_other_split(f, path)]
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


def _doubt_pooling(tables: list[Path], settings: DatasetSettings) -> None:
    # Numbered parts of one table are no sites, unless their names say so.
    names = {re.sub(r"\d+", "", SPLIT_WORD.sub("", table.stem)) for table in tables}
    stems = {SPLIT_WORD.sub("", table.stem) for table in tables}
    are_sites = len(names) > 1 or (len(stems) > 1 and any(map(sounds_like_site, names)))
    if are_sites and not ignored("table_names", settings):
        doubt(
            f"The rows of {some_of([table.name for table in tables])} would be pooled. If the "
            "files are of different sites, give each a column client. If not, add "
            f"{how_to_ignore('table_names', settings)}."
        )
