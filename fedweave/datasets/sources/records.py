"""Reads what a table says of each image: its name, its label, and perhaps its client and split."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.decoding.image import IMAGE_SUFFIXES
from fedweave.datasets.listing import Entry
from fedweave.datasets.names import NO_VALUE, some_of, split_named
from fedweave.datasets.notes import note
from fedweave.datasets.sources.columns import (
    USUAL_NAMES,
    Cells,
    client_named,
    find_columns,
    find_split_by_cells,
    label_columns,
    matching,
    may_have_role,
    report_columns,
)
from fedweave.datasets.sources.rows import Row, read_table
from fedweave.datasets.sources.subjects import no_subject_column, subject_columns
from fedweave.errors import UsageError

ONE = re.compile(r"1([.,]0*)?(e\+?0+)?|true", re.IGNORECASE)
ZERO = re.compile(r"0([.,]0*)?(e\+?0+)?|false", re.IGNORECASE)


class Record(NamedTuple):
    table: Path
    line: int
    image: str  # as it is written
    entry: Entry
    subjects: dict[str, str]  # its cells in the columns that may name its subject
    labels: dict[str, str]  # and those in its label columns

    @property
    def where(self) -> str:
        return f"Line {self.line} of {self.table}"


def read_records(path: Path, settings: DatasetSettings, split: str = "train") -> list[Record]:
    """Read a table's records. `split` is that of all rows, unless a column says otherwise."""
    header, rows = read_table(path, settings)
    rows = _checked(header, rows, path)
    if not (settings.label_column or matching(header, "label", settings)):
        rows = iter(listed := list(rows))
        if several := _several_labels(header, listed, settings):
            settings = settings.model_copy(update={"label_column": several})
        else:
            header, rows = _with_one_hot_label(header, listed, path)
    columns = find_columns(header, settings, path, split)
    of_label = label_columns(header, columns["label"], settings, path)
    of_subject = subject_columns(header, settings)
    if settings.group_column and not of_subject and split == "train":
        raise no_subject_column(path, header, settings.group_column)
    if not (first := next(rows, None)):
        raise UsageError(f"{path} lists no image below its header.")
    kept = [
        name
        for name, cell in zip(header, first[1], strict=True)
        if name in (*columns.values(), *of_label, *of_subject) or may_have_role(name, cell)
    ]
    lines, cells = _by_column(header, chain([first], rows), kept)
    columns = find_split_by_cells(columns, cells, settings)
    report_columns(path.name, header, columns, cells, settings)
    records = []
    for row, line in enumerate(lines):
        given = {"split": split} | {role: cells[name][row] for role, name in columns.items()}
        entry = _entry(given, f"Line {line} of {path}", settings)
        subjects = {name: cells[name][row] for name in of_subject}
        labels = {name: cells[name][row] for name in of_label}
        records.append(Record(path, line, given["image"], entry, subjects, labels))
    return records


def check_class(record: Record, settings: DatasetSettings) -> None:
    if not (label := str(record.entry.label)):
        raise UsageError(f"{record.where} has no label. Fill it in, or remove the line.")
    if NO_VALUE.fullmatch(label) and not settings.exact_names:
        raise UsageError(
            f"{record.where} has the label {label!r}, which looks like a missing value. "
            "Correct it, or add dataset.exact_names=true if it is a class."
        )


def _checked(header: list[str], rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """Yield the rows with a cell for every column, and refuse a malformed one."""
    for line, cells in rows:
        if cells == header:  # of files that were joined
            continue
        if any(map(_swallows_rows, cells)):
            raise UsageError(f"Line {line} of {path} has a quote that is not closed.")
        if len(cells) > len(header):
            raise UsageError(
                f"Line {line} of {path} has {len(cells)} cells for {len(header)} columns."
            )
        yield line, cells + [""] * (len(header) - len(cells))


def _swallows_rows(cell: str) -> bool:
    """Tell whether a cell has taken in further rows. The lines of a long note name no images."""
    rest = cell.partition("\n")[2].lower()
    return bool(rest) and any(suffix in rest for suffix in IMAGE_SUFFIXES)


def _several_labels(header: list[str], rows: list[Row], settings: DatasetSettings) -> list[str]:
    """Return the columns of 0 and 1, if they are labels that an image may have several of."""
    roles = {at for role in USUAL_NAMES for at in matching(header, role, settings)}
    taken = {*subject_columns(header, settings), *(settings.ignore or ())}
    free = [at for at, name in enumerate(header) if at not in roles and name not in taken]
    bits = [at for at in free if all(_is_bit(row[at]) for _, row in rows)]
    is_one_hot = _most(sum(bool(ONE.fullmatch(row[at])) for at in bits) == 1 for _, row in rows)
    # Beside other columns, a 0 or 1 may as well be the patient's sex.
    are_labels = len(bits) == len(free) > 1 and not is_one_hot
    return [header[at] for at in bits] if are_labels or settings.task == "labels" else []


def _with_one_hot_label(
    header: list[str], rows: list[Row], path: Path
) -> tuple[list[str], Iterator[Row]]:
    """Put a label column in place of a column for each class, if the table has such."""
    classes = [at for at in range(len(header)) if _most(_is_bit(row[at]) for _, row in rows)]
    marked = [[header[at] for at in classes if not ZERO.fullmatch(row[at])] for _, row in rows]
    if len(classes) < 2 or not _most(len(names) == 1 for names in marked):
        return header, iter(rows)
    for (line, row), names in zip(rows, marked, strict=True):
        if len(names) != 1 or not ONE.fullmatch(row[header.index(names[0])]):
            raise UsageError(
                f"Line {line} of {path} should have one 1 and otherwise 0 in the columns "
                f"{some_of([header[at] for at in classes])}. Correct it, or, if those are not the "
                "classes, set dataset.label_column. If an image can have several, add task=labels."
            )
    note(f"{path.name} has a column for each class: {some_of([header[at] for at in classes])}.")
    others = [at for at in range(len(header)) if at not in classes]
    return [*(header[at] for at in others), "label"], (
        (line, [*(row[at] for at in others), *label])
        for (line, row), label in zip(rows, marked, strict=True)
    )


def _is_bit(cell: str) -> bool:
    return bool(ZERO.fullmatch(cell) or ONE.fullmatch(cell))


def _most(flags: Iterable[bool]) -> bool:
    return sum(1 if flag else -1 for flag in flags) > 0


def _by_column(header: list[str], rows: Iterator[Row], kept: list[str]) -> tuple[list[int], Cells]:
    lines = []
    columns: dict[int, list[str]] = {header.index(name): [] for name in kept}
    for line, cells in rows:
        lines.append(line)
        for at, column in columns.items():
            column.append(cells[at])
    return lines, {header[at]: column for at, column in columns.items()}


def _entry(given: dict[str, str], where: str, settings: DatasetSettings) -> Entry:
    split = split_named(given["split"])
    for role in ("image", "split", *(() if split == "test" else ("client",))):
        if given.get(role) == "":
            raise UsageError(f"{where} has no {role}. Fill it in, or remove the line.")
    if not split:
        raise UsageError(f"{where} has the split {given['split']!r}, not train, val or test.")
    return Entry(
        given["label"], split, client_named(given.get("client", ""), split, where, settings)
    )
