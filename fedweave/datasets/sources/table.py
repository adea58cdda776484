"""A CSV file with a row for each image: its path, its label, and perhaps its client and split."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fedweave.datasets.decoding import IMAGE_SUFFIXES
from fedweave.datasets.listing import Entry, Listing, Source
from fedweave.datasets.names import folded, split_named
from fedweave.datasets.sources.columns import find_columns, matching
from fedweave.errors import UsageError
from fedweave.settings.inputs import DatasetSettings

Row = tuple[int, list[str]]
"""A line number, and the cells."""

DELIMITERS = ",;\t|"
BLANKS = " \t\n\xa0\ufeff\u200b\x1a\0"
MOST_TITLE_ROWS = 30
NO_VALUE = re.compile(r"#?n/?a|nan|null|-?inf|[-?]|#.+[!?]", re.IGNORECASE)


def find(path: Path, settings: DatasetSettings) -> Source:
    lines: dict[str, int] = {}
    entries = []
    for line, image, entry in _records(path, settings):
        if (first := lines.setdefault(image, line)) != line:
            raise UsageError(f"{path} lists {image} on lines {first} and {line}. Remove one.")
        entries.append(entry)
    if not entries:
        raise UsageError(f"{path} lists no image below its header.")
    images = ((f"{image} (line {line} of {path})", image) for image, line in lines.items())
    return Source([path, *lines], lambda: Listing(entries, images))


def _records(path: Path, settings: DatasetSettings) -> Iterator[tuple[int, str, Entry]]:
    header, rows = _table(path, settings)
    columns = find_columns(header, settings, path)
    finder = FileFinder(path.parent / (settings.root or ""))
    for line, cells in rows:
        if cells == header:  # of files that were joined
            continue
        where = f"Line {line} of {path}"
        if any(map(_swallows_rows, cells)):
            raise UsageError(f"{where} has a quote that is not closed.")
        if len(cells) > len(header):
            raise UsageError(f"{where} has {len(cells)} cells for {len(header)} columns.")
        record = {role: cells[at] if at < len(cells) else "" for role, at in columns.items()}
        entry = _entry(record, where, settings)
        image = finder.find(record["image"])
        if not image and not settings.skip_corrupt:
            raise UsageError(
                f"{where} names {record['image']!r}, which is not a file in {finder.root}. "
                "Correct it, set dataset.root to where paths start, or add "
                "dataset.skip_corrupt=true."
            )
        yield line, image or str(finder.root / record["image"].replace("\0", "")), entry


def _entry(record: dict[str, str], where: str, settings: DatasetSettings) -> Entry:
    split = split_named(record.get("split", "train"))
    for role in ("image", "label", "split", *(() if split == "test" else ("client",))):
        if record.get(role) == "":
            raise UsageError(f"{where} has no {role}. Fill it in, or remove the line.")
    if not split:
        raise UsageError(f"{where} has the split {record['split']!r}, not train, val or test.")
    if NO_VALUE.fullmatch(record["label"]) and not settings.exact_names:
        raise UsageError(
            f"{where} has the label {record['label']!r}, which looks like a missing value. "
            "Correct it, or add dataset.exact_names=true if it is a class."
        )
    return Entry(record["label"], split, record.get("client", ""))


def _table(path: Path, settings: DatasetSettings) -> tuple[list[str], Iterator[Row]]:
    """The header, and the rows below it. The right delimiter is the one that reveals a header."""
    text = _read_text(path)
    openings = {}
    for delimiter in DELIMITERS:
        openings[delimiter] = list(islice(_rows(text, delimiter, path), MOST_TITLE_ROWS))
        for skip, (_, cells) in enumerate(openings[delimiter], start=1):
            if matching(cells, "image", settings) and matching(cells, "label", settings):
                return cells, islice(_rows(text, delimiter, path), skip, None)
    for delimiter, opening in openings.items():
        for skip, (_, cells) in enumerate(opening):
            if len(cells) > 1 and any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
                if skip:  # there is a header, and find_columns will say what it lacks
                    return opening[skip - 1][1], iter(())
                if cells[0].lower().endswith(IMAGE_SUFFIXES) and len(cells) <= 3:
                    third = "split" if split_named(cells[-1]) else "client"
                    return ["path", "label", third][: len(cells)], _rows(text, delimiter, path)
    raise UsageError(
        f"{path} has no header such as path,label or path,label,client. Add one, or name the "
        "columns with dataset.image_column and dataset.label_column."
    )


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeError:  # Excel's plain "CSV"
        return content.decode("cp1252", errors="backslashreplace")


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Without empty rows, empty cells at the end of a row, and spaces around cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip(BLANKS) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"Line {line} of {path} is not CSV: {error}.") from error


def _swallows_rows(cell: str) -> bool:
    """A note may run over several lines, but those do not name images."""
    rest = cell.partition("\n")[2].lower()
    return bool(rest) and any(suffix in rest for suffix in IMAGE_SUFFIXES)


class FileFinder:
    """Follows paths as Windows and macOS would, which ignore letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._names: dict[Path, dict[str, list[str]]] = {}

    def find(self, written: str) -> str | None:
        relative = os.path.normpath(written.replace("\\", "/"))
        exact = os.path.join(self.root, relative)  # noqa: PTH118 (Path is slow for long tables)
        if os.path.isfile(exact):  # noqa: PTH113
            return exact
        found = self.root
        for part in Path(relative).parts:
            names = [part] if part in ("/", "..") else self._names_in(found).get(folded(part), [])
            if len(names) != 1 and part not in names:
                return None
            found /= part if part in names else names[0]
        return str(found) if found.is_file() else None

    def _names_in(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._names:
            self._names[folder] = {}
            for entry in folder.iterdir() if folder.is_dir() else ():
                self._names[folder].setdefault(folded(entry.name), []).append(entry.name)
        return self._names[folder]
