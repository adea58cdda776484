"""Reads Parquet files with a column of images, as Hugging Face stores its data sets."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.images import SPLITS
from fedweave.datasets.listing import Entry, Listing, NamedImages, Source
from fedweave.datasets.names import SPLIT_NAMES, split_named
from fedweave.datasets.notes import warn
from fedweave.datasets.sources.arrays import numbered_classes
from fedweave.datasets.sources.columns import (
    find_columns,
    is_usual,
    label_columns,
    may_have_role,
    report_columns,
)
from fedweave.datasets.sources.subjects import no_subject_column, subject_columns, with_subjects
from fedweave.datasets.sources.walking import walk
from fedweave.datasets.tables.table import Targets
from fedweave.errors import UsageError

ROWS_AT_A_TIME = 64


def find(path: Path, settings: DatasetSettings) -> Source[Listing]:
    shards = [path]
    if not path.is_file():
        found = (Path(file).relative_to(path) for file in walk(path, (".parquet",)))
        shards = [path / shard for shard in choose_subset(found, settings)]
    if not shards:
        raise UsageError(f"dataset.path={path} holds no .parquet file.")
    return Source(shards, lambda: _list_any_columns(shards, path, settings))


def find_benchmark(folder: Path, contents: list[Path]) -> Source[Listing] | None:
    shards = [file for file in contents if file.suffix.lower() == ".parquet"]
    return Source(shards, lambda: _list_benchmark(shards, folder)) if shards else None


def choose_subset(shards: Iterable[PurePath], settings: DatasetSettings) -> list[PurePath]:
    """Pick one subset's shards, named `subset/train-00000-of-00002` or `subset/train/0000`."""
    subsets = defaultdict(list)
    for shard in shards:
        is_in_split = shard.parent.name.lower() in SPLIT_NAMES or shard.stem.isdecimal()
        subsets[(shard.parent.parent if is_in_split else shard.parent).name].append(shard)
    if not subsets or (len(subsets) == 1 and not settings.subset):
        return next(iter(subsets.values()), [])
    if not settings.subset or settings.subset not in subsets:
        raise UsageError(
            f"{settings.repo or settings.path} has the subsets {', '.join(map(repr, subsets))}. "
            "Choose one with dataset.subset=NAME."
        )
    return subsets[settings.subset]


def _list_benchmark(shards: list[Path], folder: Path) -> Listing:
    """List the shards, inferring nothing: labels are class numbers, and no other column counts."""
    labels: list[int] = []
    splits, image_columns, names = [], {}, []
    for split in ("train", "test"):
        named = [shard for shard in shards if shard.name.lower().startswith(split)]
        _check_complete(named, split, folder)
        for shard in named:
            with _opened(shard) as file:
                image_columns[shard] = _first_column(file, ("img", "image"), shard)
                column = _first_column(file, ("label", "fine_label"), shard)
                values = file.read([column])[column].to_pylist()
                names.append(_class_names(file, column))
            if not all(type(value) is int for value in values):
                raise UsageError(
                    f"{shard}: column {column} should hold a whole number in every row."
                )
            labels += values
            splits += [split] * len(values)
    classes = names[0] or numbered_classes(labels)
    return Listing(list(map(Entry, labels, splits)), partial(_images, image_columns), classes)


def _first_column(file: Any, candidates: tuple[str, ...], shard: Path) -> str:
    header = file.schema_arrow.names
    if found := [name for name in candidates if name in header]:
        return found[0]
    raise UsageError(f"{shard} has no column {' or '.join(candidates)}, only {', '.join(header)}.")


def _list_any_columns(shards: list[Path], path: Path, settings: DatasetSettings) -> Listing:
    from fedweave.datasets.sources.image_targets import relabelled

    entries: list[Entry] = []
    image_columns: dict[Path, str] = {}
    declared: dict[str, None] = {}  # an ordered set
    cells: dict[str, list[str]] = defaultdict(list)
    subjects: dict[str, dict[int, str]] = defaultdict(dict)  # by column and row
    paths: list[str] = []
    labelled, targets = _find_targets(_with_splits(shards, path), settings)
    for shard, split in labelled:
        with _opened(shard) as file:
            columns = _columns(file, settings, shard, split)
            own_split = None if settings.split_column else split
            if found := _entries(file, columns, own_split, shard, has_classes=not targets):
                for name, texts in _cells_with_a_role(file, columns).items():
                    cells[name] += texts
                header, used = file.schema_arrow.names, columns
                for name, texts in _subject_cells(file, settings, shard, split).items():
                    subjects[name] |= dict(enumerate(texts, start=len(entries)))
                paths += _file_names(file, columns["image"])
                entries += found
                declared |= dict.fromkeys(_class_names(file, columns["label"]))
                image_columns[shard] = columns["image"]
    if targets:
        entries, targets = relabelled(entries, targets)
    if entries:
        whole = {name: texts for name, texts in cells.items() if len(texts) == len(entries)}
        report_columns(path.name, header, used, whole, settings)
        rows = range(len(entries))
        filled = {name: [given.get(row, "") for row in rows] for name, given in subjects.items()}
        entries = with_subjects(entries, filled, paths, settings)
    is_declared = {entry.label for entry in entries} <= declared.keys()
    classes = tuple(declared) if is_declared else ()
    return Listing(entries, partial(_images, image_columns), classes, targets=targets)


def _find_targets(
    shards: list[tuple[Path, str | None]], settings: DatasetSettings
) -> tuple[list[tuple[Path, str | None]], Targets | None]:
    """Return the shards to list, and their targets unless those are one column of classes."""
    import pyarrow as pa

    from fedweave.datasets.sources.image_targets import find_targets
    from fedweave.datasets.tables.typed import sheet_of

    sheets = {}
    for shard, split in shards:
        with _opened(shard) as file:
            first = _columns(file, settings, shard, split)["label"]
            table = file.read(label_columns(file.schema_arrow.names, first, settings, shard))
            if listed := _class_names(file, first, in_lists=True):
                rows = (
                    None if row is None else [listed[n] for n in row if 0 <= n < len(listed)]
                    for row in table[0].to_pylist()
                )
                table = table.set_column(0, first, pa.array(rows, pa.list_(pa.string())))
            elif _class_names(file, first) and table.num_columns == 1 and not settings.task:
                return shards, None
        is_unanswered = all(column.null_count == len(column) for column in table.columns)
        if len(table) and not (is_unanswered and split in ("validation", "test")):
            sheets[shard, split] = sheet_of(table, str(shard))
    if not sheets or not (targets := find_targets(list(sheets.values()), settings)):
        return shards, None
    for shard, _ in (each for each in shards if each not in sheets):
        warn(f"{shard} has no labels, and is left out.")
    return list(sheets), targets


def _with_splits(shards: list[Path], path: Path) -> list[tuple[Path, str | None]]:
    """Pair each shard with its split, or with None for all if their names say nothing."""
    found = defaultdict(list)
    for shard in shards if path.is_dir() else ():
        found[split_named(shard.stem) or SPLIT_NAMES.get(shard.parent.name.lower())].append(shard)
    if not found.keys() - {None}:
        return [(shard, None) for shard in shards]
    for shard in found.pop(None, ()):
        warn(f"{shard} is not of the train, validation or test split, and is left out.")
    for split, named in found.items():
        _check_complete(named, str(split), path)
    return [(shard, split) for split in SPLITS for shard in found[split]]


def _check_complete(shards: list[Path], split: str, folder: Path) -> None:
    if not shards:
        raise UsageError(f"{folder} has no {split}-*.parquet file.")
    _, numbered, total = shards[0].stem.partition("-of-")
    promised = total.split("-")[0]
    if numbered and promised.isdecimal() and int(promised) != len(shards):
        raise UsageError(
            f"{folder} has {len(shards)} {split} shards, but their names speak of {int(promised)}. "
            "Add the missing ones or remove the copies."
        )


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with shard.open("rb") as file:
            yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UsageError(f"{shard} is not a readable Parquet file: {error}") from error


def _class_names(file: Any, column: str, in_lists: bool = False) -> tuple[str, ...]:
    try:
        features = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return tuple(
            map(str, (features[column]["feature"] if in_lists else features[column])["names"])
        )
    except (KeyError, TypeError, ValueError):
        return ()


def _columns(
    file: Any, settings: DatasetSettings, shard: Path, split: str | None
) -> dict[str, str]:
    import pyarrow as pa

    # A column of file names would otherwise be taken for the one with the images.
    header = [
        column.name
        for column in file.schema_arrow
        if not (column.type in (pa.string(), pa.large_string()) and is_usual(column.name, "image"))
    ]
    return find_columns(header, settings, shard, split)


def _subject_cells(
    file: Any, settings: DatasetSettings, shard: Path, split: str | None
) -> dict[str, list[str]]:
    names = subject_columns(header := file.schema_arrow.names, settings)
    if settings.group_column and not names and split in (None, "train"):
        raise no_subject_column(shard, header, settings.group_column)
    return {name: list(map(str, cells)) for name, cells in file.read(names).to_pydict().items()}


def _file_names(file: Any, image_column: str) -> list[str]:
    """Read the names that the images had as files, without reading the images."""
    import pyarrow as pa

    for column in file.schema_arrow:
        if column.type in (pa.string(), pa.large_string()) and is_usual(column.name, "image"):
            return [name or "" for name in file.read([column.name])[0].to_pylist()]
    kind = file.schema_arrow.field(image_column).type
    if not (pa.types.is_struct(kind) and kind.get_field_index("path") >= 0):
        return [""] * int(file.metadata.num_rows)
    cells = file.read([f"{image_column}.path"])[0].to_pylist()
    return [(cell or {}).get("path") or "" for cell in cells]


def _cells_with_a_role(file: Any, columns: dict[str, str]) -> dict[str, list[str]]:
    """Read the columns that are used, and those that look as if they should be."""
    import pyarrow as pa

    kinds = ("integer", "boolean", "string", "large_string", "dictionary")
    plain = [
        column.name
        for column in file.schema_arrow
        if any(getattr(pa.types, f"is_{kind}")(column.type) for kind in kinds)
    ]
    first = next(file.iter_batches(1, columns=plain)).to_pydict()
    names = [n for n in plain if n in columns.values() or may_have_role(n, str(first[n][0]))]
    return {name: list(map(str, cells)) for name, cells in file.read(names).to_pydict().items()}


def _entries(
    file: Any, columns: dict[str, str], split: str | None, shard: Path, has_classes: bool
) -> list[Entry]:
    labels = (
        _texts(file, columns["label"], shard) if has_classes else ["-"] * file.metadata.num_rows
    )
    if split in ("validation", "test") and not any(labels):  # published without its answers
        warn(f"{shard} has no labels, and is left out.")
        return []
    if "" in labels:
        raise UsageError(f"Row {labels.index('')} of {shard} has no label.")
    splits = [split or "train"] * len(labels)
    if "split" in columns and not split:
        texts = _texts(file, columns["split"], shard)
        meanings = {text: split_named(text) or "" for text in set(texts)}
        if unknown := sorted(text for text in meanings if not meanings[text]):
            raise UsageError(f"{shard} has the split {unknown[0]!r}, not train, val or test.")
        splits = [meanings[text] for text in texts]
    sites = _texts(file, columns["client"], shard) if "client" in columns else [""] * len(labels)
    return list(map(Entry, labels, splits, sites))


def _texts(file: Any, column: str, shard: Path) -> list[str]:
    """Read a column as names, with an empty one where a row has none."""
    names = _class_names(file, column)

    def text(value: object) -> str:
        match value:
            case None:
                return ""
            case int() if names and value < len(names):
                return names[value] if value >= 0 else ""
            case int() | str() if not names:
                return str(value).strip()
            case float() if value.is_integer():
                return text(int(value))
        raise UsageError(f"{shard}: column {column} holds {value!r:.40}, which names nothing.")

    return list(map(text, file.read([column])[column].to_pylist()))


def _images(image_columns: dict[Path, str]) -> NamedImages:
    for shard, column in image_columns.items():
        with _opened(shard) as file:
            batches = file.iter_batches(ROWS_AT_A_TIME, columns=[column], use_threads=False)
            cells = (cell for batch in batches for cell in batch[column].to_pylist())
            for row, cell in enumerate(cells):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                if content is not None and not isinstance(content, bytes):
                    raise UsageError(
                        f"{shard}: column {column} holds no image files. "
                        "With dataset=hub, dataset.image_column=NAME chooses another."
                    )
                yield f"Row {row} of {shard}", content or b""
